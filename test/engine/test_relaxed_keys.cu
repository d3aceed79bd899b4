/* Why buffers are never registered with relaxed ordering: on an adapter that relaxes them anyway, a
 * signal overtakes its payload. The conformance suite shows that strict keys keep the order. */
#include "support/kernels.h"
#include "support/worlds.h"

#define PAYLOAD 8192
#define ROUNDS 200

/* Rank 1 counts the rounds whose payload was late. */
KERNEL(send_and_look)
{
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        const wb_ref payload = wb_at(k.buffer, round * PAYLOAD);
        uint64_t first = 0, last = 0;
        if (k.rank == 0) {
            words_at(k, round * PAYLOAD)[0] = words_at(k, (round + 1) * PAYLOAD - 8)[0] = round;
            CHECK_OK(wb_put_signal(link, payload, payload, PAYLOAD, wb_at(k.buffer, 0), WB_SET,
                                   round, WB_THREAD));
        }
        CHECK_OK(wb_wait(link, wb_at(k.buffer, 0), round, NULL, WB_THREAD));
        if (k.rank == 1) {
#ifndef __CUDA_ARCH__
            model_peek(&first, bytes_at(k, round * PAYLOAD), 8);
            model_peek(&last, bytes_at(k, (round + 1) * PAYLOAD - 8), 8);
#endif
            k.report->results[0] += first != round || last != round;
            CHECK_OK(wb_signal(link, wb_at(k.buffer, 0), WB_SET, round));
        }
    }
}

static void count_late_payloads(world_rank *rank)
{
    wb_buffer buffer;
    if (wb_comm_create(&rank->options, &rank->comm) != WB_OK) { /* the probe may see it first */
        expect_words("signal came without its data");
        if (rank->rank == 1)
            *(uint64_t *)rank->setup->arg = 1;
        return;
    }
    expect_ok(wb_alloc(rank->comm, (ROUNDS + 1) * PAYLOAD, &buffer));
    rank->buffer = buffer;
    RUN(rank, send_and_look, 1, 1, 0);
    if (rank->rank == 1)
        *(uint64_t *)rank->setup->arg = kernels_report(rank)->results[0];
}

static uint64_t late_payloads(bool relaxed)
{
    uint64_t late = 0;
    model_config model = {.adapters = 2, .seed = 5};
    model.profiles[0].force_relaxed_keys = model.profiles[1].force_relaxed_keys = relaxed;
    const world setup = {
        .nranks = 2, .bare = true, .engine = "mlx5", .model = &model, .arg = &late};
    assert_int_equal(assert_world(setup, count_late_payloads).relaxed_registrations, 0);
    return late;
}

static void signals_pass_their_payload_only_when_keys_are_forced_to_be_relaxed(void **state)
{
    (void)state;
    assert_int_equal(late_payloads(false), 0);
    assert_true(late_payloads(true) > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(signals_pass_their_payload_only_when_keys_are_forced_to_be_relaxed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
