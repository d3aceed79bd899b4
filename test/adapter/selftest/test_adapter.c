/* The model adapter, driven by hand through the real libibverbs and libmlx5. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "adapter/fixture.h"

enum { GENERAL_PAGE = 0x1, ATOMIC_PAGE = 0x7, ROCE_PAGE = 0x9 };

static void each_start_lists_its_own_adapters(void **state)
{
    (void)state;
    static const int counts[] = {3, 1, MODEL_MAX_ADAPTERS, 0};
    for (size_t i = 0; i < sizeof counts / sizeof counts[0]; i++) {
        model_start(&(model_config){.adapters = counts[i]});
        int count = -1;
        ibv_free_device_list(ibv_get_device_list(&count));
        assert_int_equal(count, counts[i]);
        char tree[256];
        snprintf(tree, sizeof tree, "%s", getenv("SYSFS_PATH"));
        model_stop();
        assert_int_equal(access(tree, F_OK), -1);
    }
}

static void every_link_type_carries_a_write(void **state)
{
    static const model_profile profiles[] = {
        {.real_time_clock_only = true},
        {.grh_required = true},
        {.roce = true, .mtu = 1024},
        {.no_dedicated_uar = true, .no_blueflame_uar = true},
    };
    for (size_t i = 0; i < sizeof profiles / sizeof profiles[0]; i++) {
        start_pair(profiles[i], 0);
        assert_int_equal(rig_qp_state(&a), RTS);
        assert_int_equal(a.port.active_mtu, profiles[i].mtu ? IBV_MTU_1024 : IBV_MTU_4096);
        memcpy(a.data + 3, "over the wire", 14);
        assert_int_equal(rig_run(&a, rig_write(&a, 3, &b, 101, 14)), 0);
        assert_string_equal((char *)b.data + 101, "over the wire");
        stop(state);
    }
}

static void roce_port_has_the_usual_gids_and_capabilities(void **state)
{
    (void)state;
    start((model_profile){.roce = true, .no_masked_atomics = true, .relaxed_only_keys = true}, 0);
    assert_true(rig_open(&a, 1));
    struct ibv_gid_entry entries[8];
    assert_int_equal(ibv_query_gid_table(a.context, entries, 8, 0), 4);
    for (int i = 0; i < 4; i++) {
        assert_int_equal(entries[i].gid_type, i % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1);
        assert_int_equal(entries[i].gid.raw[0], i < 2 ? 0xfe : 0);
    }
    assert_int_equal(ibv_query_gid_ex(a.context, 1, 4, entries, 0), ENODATA);
    assert_int_equal(rig_capability(&a, GENERAL_PAGE, 0x236, 2), 1);
    assert_int_equal(rig_capability(&a, GENERAL_PAGE, 0x429, 1), 1);
    assert_int_equal(rig_capability(&a, ATOMIC_PAGE, 0x110, 16), 3);
    assert_int_equal(rig_capability(&a, ROCE_PAGE, 0x150, 16), 0xc000);
}

static void each_opcode_runs_and_is_counted(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    uint64_t word = UINT64_C(0x11223344fffffffe);
    assert_int_equal(rig_run(&a, rig_write_inline(&b, 0, &word, sizeof word)), 0);
    assert_int_equal(rig_run(&a, rig_masked_add32(&a, 8, &b, 0, 3)), 0);
    assert_int_equal(rig_load(a.data + 8, 4), 0xfffffffe);
    assert_int_equal(rig_run(&a, rig_fetch_add(&a, 16, &b, 0, 4)), 0);
    assert_int_equal(word_at(&a, 16), 0x1122334400000001);
    assert_int_equal(rig_run(&a, rig_read(&a, 24, &b, 0, 8)), 0);
    assert_int_equal(word_at(&a, 24), 0x1122334400000005);
    assert_int_equal(rig_run(&a, rig_write(&a, 0, &b, 64, 32)), 0);
    assert_memory_equal(b.data + 64, a.data, 32);
    assert_int_equal(rig_run(&a, rig_dump(&a)), 0);
    assert_int_equal(rig_run(&a, rig_nop()), 0);

    model_counters expected = {.doorbells = 7,
                               .writes = 1,
                               .inline_writes = 1,
                               .reads = 1,
                               .atomics = 1,
                               .masked_atomics = 1,
                               .dumps = 1,
                               .bytes_written = 40,
                               .qps_created = 1,
                               .completions = 7,
                               .plain_registrations = 2};
    model_counters counted = model_read_counters(0);
    counted.live_objects = counted.calls = counted.umem_bytes = 0;
    assert_memory_equal(&counted, &expected, sizeof counted);
    assert_int_equal(model_read_counters(-1).qps_created, 2);
}

static void old_firmware_returns_atomic_results_big_endian(void **state)
{
    (void)state;
    start_pair((model_profile){.big_endian_atomic_results = true}, 0);
    assert_int_equal(rig_run(&a, rig_fetch_add(&a, 0, &b, 0, 5)), 0);
    assert_int_equal(rig_run(&a, rig_fetch_add(&a, 0, &b, 0, 1)), 0);
    assert_int_equal(rig_load(a.data, 8), 5);
    assert_int_equal(word_at(&b, 0), 6);
}

static void expect_failure(rig_wqe wqe, int syndrome, int responder_state)
{
    assert_int_equal(rig_run(&a, wqe), syndrome);
    assert_int_equal(rig_qp_state(&a), ERR);
    assert_int_equal(rig_qp_state(&b), responder_state);
    assert_int_equal(rig_run(&a, rig_nop()), 0x05);
    assert_int_equal(model_read_counters(0).error_completions, 2);
    stop(NULL);
}

static void bad_ranges_complete_with_their_syndromes(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    expect_failure(rig_write(&a, RIG_DATA_BYTES - 8, &b, 0, 9), 0x04, RTS);
    start_pair((model_profile){0}, 0);
    expect_failure(rig_read(&a, 0, &b, RIG_DATA_BYTES - 8, 9), 0x13, ERR);
    start_pair((model_profile){0}, 0);
    expect_failure(rig_write(&a, 0, &b, 0, 0), 0x01, RTS);
    start_pair((model_profile){0}, 0);
    expect_failure(rig_fetch_add(&a, 0, &b, 4, 1), 0x12, ERR);
}

static void chosen_wqe_fails(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    model_fail_wqe(0, 2, 0x14);
    assert_int_equal(rig_run(&a, rig_nop()), 0);
    expect_failure(rig_nop(), 0x14, RTS);
}

static void dead_peer_exhausts_the_retries(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    rig_wqe write = rig_write(&a, 0, &b, 0, 8);
    assert_int_equal(rig_run(&a, write), 0);
    assert_true(rig_close(&b));
    assert_int_equal(rig_run(&a, write), 0x15);
}

static void paused_adapter_answers_but_does_not_send(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    model_pause(0, true);
    rig_post(&a, rig_fetch_add(&a, 0, &b, 8, 1));
    assert_int_equal(rig_wait(&a, BRIEF_MS), RIG_TIMED_OUT);
    assert_int_equal(rig_run(&b, rig_fetch_add(&b, 0, &a, 8, 1)), 0);
    model_pause(0, false);
    assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0);

    model_pause(0, true);
    rig_post(&a, rig_fetch_add(&a, 0, &b, 8, 1));
    assert_int_equal(rig_modify(&a, rig_error_command(&a)), 0);
    model_pause(0, false);
    assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0x05);
    assert_int_equal(word_at(&b, 8), 1);
}

static void dbrec_alone_starts_nothing(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    rig_place(&a, rig_nop());
    rig_write_dbrec(&a, a.posted);
    assert_int_equal(rig_wait(&a, BRIEF_MS), RIG_TIMED_OUT);
    rig_ring(&a, a.posted);
    assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0);
}

static void shared_register_loses_no_doorbell(void **state)
{
    (void)state;
    start((model_profile){0}, 0);
    assert_true(rig_open(&a, 0));
    connect_to_itself(&a);
    rig_end twin = a;
    uint8_t *queues = aligned_alloc(4096, RIG_QUEUE_BYTES);
    assert_non_null(queues);
    twin.queues = memcpy(queues, a.queues, RIG_QUEUE_BYTES);
    struct mlx5dv_devx_umem_in umem = {queues, RIG_QUEUE_BYTES, IBV_ACCESS_LOCAL_WRITE, 4096, 0, 0};
    twin.umem = mlx5dv_devx_umem_reg_ex(a.context, &umem);
    connect_to_itself(&twin);
    for (int i = 0; i < 1000; i++) {
        rig_post(&a, rig_nop());
        assert_int_equal(rig_run(&twin, rig_nop()), 0);
        assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0);
    }
    assert_int_equal(mlx5dv_devx_obj_destroy(twin.qp), 0);
    assert_int_equal(mlx5dv_devx_obj_destroy(twin.cq), 0);
    assert_int_equal(mlx5dv_devx_umem_dereg(twin.umem), 0);
    free(queues);
}

static void unordered_payload_waits_for_a_dump(void **state)
{
    (void)state;
    start_pair((model_profile){.unordered_gpu_writes = true}, 0);
    assert_true(rig_open(&c, 1));
    connect_to_itself(&c);
    memset(a.data, 7, 64);
    rig_post(&a, rig_write(&a, 0, &b, 0, 64));
    assert_int_equal(rig_run(&a, rig_fetch_add(&a, 64, &b, 64, 1)), 0);
    assert_int_equal(word_at(&b, 64), 1);
    assert_int_equal(word_at(&b, 0), 0);
    assert_int_equal(rig_run(&c, rig_dump(&c)), 0);
    assert_memory_equal(b.data, a.data, 64);
}

static void exported_memory_registers_only_as_the_profile_allows(void **state)
{
    (void)state;
    model_start(
        &(model_config){.adapters = 2, .profiles = {{.no_dmabuf = true}, {.no_peermem = true}}});
    assert_true(rig_open_pair(&a, 0, &b, 1));
    int fd = model_export_dmabuf(b.data, RIG_DATA_BYTES);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    assert_null(ibv_reg_dmabuf_mr(a.pd, 0, 4096, 0, fd, access));
    assert_null(ibv_reg_mr(b.pd, b.data, 4096, IBV_ACCESS_LOCAL_WRITE));
    struct mlx5dv_devx_umem_in wanted = {
        NULL, 4096, IBV_ACCESS_LOCAL_WRITE, 4096, MLX5DV_UMEM_MASK_DMABUF, fd};
    struct mlx5dv_devx_umem *umem = mlx5dv_devx_umem_reg_ex(b.context, &wanted);
    assert_non_null(umem);
    assert_int_equal(mlx5dv_devx_umem_dereg(umem), 0);
    assert_int_equal(ibv_dereg_mr(b.mr), 0);
    b.mr = ibv_reg_dmabuf_mr(b.pd, 4096, 4096, (uintptr_t)b.data, fd, access);
    close(fd);
    assert_non_null(b.mr);
    assert_int_equal(rig_run(&a, rig_write_inline(&b, 5, "shifted", 8)), 0);
    assert_string_equal((char *)b.data + 4096 + 5, "shifted");
    assert_int_equal(model_read_counters(1).dmabuf_registrations, 2);
}

static void any_call_can_fail_and_leave_nothing_behind(void **state)
{
    start_pair((model_profile){.roce = true}, 0);
    uint64_t calls = model_read_counters(0).calls, failures = 0;
    for (uint64_t nth = 1; nth <= calls; nth++) {
        stop(state);
        start((model_profile){.roce = true}, 0);
        model_fail_call(0, nth);
        failures += !rig_open_pair(&a, 0, &b, 1);
    }
    assert_in_range(failures, 10, calls);
}

static void discarding_completes_without_moving_data(void **state)
{
    (void)state;
    model_start(&(model_config){.adapters = 1, .discard = true});
    assert_true(rig_open_pair(&a, 0, &b, 0));
    assert_int_equal(rig_run(&a, rig_write_inline(&b, 0, "nothing", 8)), 0);
    assert_int_equal(word_at(&b, 0), 0);
    assert_int_equal(model_read_counters(0).inline_writes, 1);
}

static void seeded_run_keeps_promised_order_across_the_counter_wrap(void **state)
{
    (void)state;
    enum { BYTES = 200, SIGNAL = 256, SINK = 264, ECHO = 512 };
    start_pair((model_profile){0}, 1);
    for (uint64_t round = 1; a.posted < 70000; round++) {
        memset(a.data, (int)round, BYTES);
        rig_place(&a, rig_with_flags(rig_write(&a, 0, &b, 0, BYTES), 0));
        rig_post(&a, rig_with_flags(rig_fetch_add(&a, SINK, &b, SIGNAL, 1), 0));
        assert_int_equal(rig_run(&a, rig_read(&a, ECHO, &b, 0, BYTES)), 0);
        assert_memory_equal(a.data + ECHO, a.data, BYTES);
        assert_int_equal(word_at(&a, SINK), round - 1);
    }
}

/* How often, in many rounds, a READ sees the WRITE posted after it. */
static int count_overtaken_reads(uint8_t write_flags)
{
    int overtaken = 0;
    for (int round = 0; round < 1000; round++) {
        uint64_t mark = a.posted + 1;
        rig_place(&a, rig_read(&a, 0, &b, 0, 8));
        rig_wqe write = rig_with_flags(rig_write_inline(&b, 0, &mark, 8), write_flags);
        assert_int_equal(rig_run(&a, write), 0);
        overtaken += word_at(&a, 0) == mark;
    }
    return overtaken;
}

static void write_overtakes_a_read_unless_fenced(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 2);
    assert_int_not_equal(count_overtaken_reads(RIG_SIGNALLED), 0);
    assert_int_equal(count_overtaken_reads(RIG_SIGNALLED | RIG_FENCE), 0);
}

/* How often a WRITE is still invisible after the atomic behind it has completed. */
static int count_late_writes(uint8_t atomic_flags)
{
    int late = 0;
    for (int round = 0; round < 5000; round++) {
        uint64_t mark = a.posted + 1;
        rig_place(&a, rig_with_flags(rig_write_inline(&b, 0, &mark, 8), 0));
        assert_int_equal(rig_run(&a, rig_with_flags(rig_fetch_add(&a, 0, &b, 8, 1), atomic_flags)),
                         0);
        late += word_at(&b, 0) != mark;
    }
    return late;
}

static void relaxed_keys_need_the_strong_fence(void **state)
{
    start_pair((model_profile){0}, 3);
    assert_int_equal(count_late_writes(RIG_SIGNALLED), 0);
    stop(state);
    start_pair((model_profile){.relaxed_only_keys = true}, 3);
    assert_int_equal(count_late_writes(RIG_SIGNALLED | RIG_STRONG_ORDER), 0);
    int late = 0;
    for (int attempt = 0; attempt < 20 && late == 0; attempt++)
        late = count_late_writes(RIG_SIGNALLED);
    assert_int_not_equal(late, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_start_lists_its_own_adapters),
        TEST(every_link_type_carries_a_write),
        TEST(roce_port_has_the_usual_gids_and_capabilities),
        TEST(each_opcode_runs_and_is_counted),
        TEST(old_firmware_returns_atomic_results_big_endian),
        TEST(bad_ranges_complete_with_their_syndromes),
        TEST(chosen_wqe_fails),
        TEST(dead_peer_exhausts_the_retries),
        TEST(paused_adapter_answers_but_does_not_send),
        TEST(dbrec_alone_starts_nothing),
        TEST(shared_register_loses_no_doorbell),
        TEST(unordered_payload_waits_for_a_dump),
        TEST(exported_memory_registers_only_as_the_profile_allows),
        TEST(any_call_can_fail_and_leave_nothing_behind),
        TEST(discarding_completes_without_moving_data),
        TEST(seeded_run_keeps_promised_order_across_the_counter_wrap),
        TEST(write_overtakes_a_read_unless_fenced),
        TEST(relaxed_keys_need_the_strong_fence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
