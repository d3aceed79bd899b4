/* Seeded random operations, checked against a sequential replay on plain arrays.
 *
 * test_random OPERATIONS [SEED] makes one long run under WB_CHAOS instead of the tests. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "support/kernels.h"
#include "support/replay.h"
#include "support/worlds.h"

#define SIGNALS_AT ((sizeof(layout) + 63) / 64 * 64)
#define BUFFER_BYTES (SIGNALS_AT + SIGNALS * WB_SIGNAL_BYTES)

WB_DEVICE_FN layout *layout_of(kernel_args k)
{
    return (layout *)bytes_at(k, 0);
}

WB_DEVICE_FN wb_ref signal_at(kernel_args k, uint32_t number)
{
    return wb_at(k.buffer, SIGNALS_AT + number * WB_SIGNAL_BYTES);
}

WB_DEVICE_FN bool same_cell(const uint8_t *a, const uint8_t *b)
{
    uint64_t difference = 0;
    for (int i = 0; i < CELL / 8; i++)
        difference |= ((const uint64_t *)a)[i] ^ ((const uint64_t *)b)[i];
    return !difference;
}

/* For each peer, the steps below which this thread has checked. */
typedef struct progress {
    uint32_t heard[RANKS], flushed[RANKS];
} progress;

WB_DEVICE_FN void check_promise(kernel_args k, progress *done, const step *s, uint64_t seen)
{
    const layout *memory = layout_of(k);
    const uint64_t base = k.values[0] * STEPS;
    CHECK(seen >= s->amount && seen <= memory->expected.signals[s->signal]);
    CHECK(!done->heard[s->peer] || seen >= base + done->heard[s->peer]);
    for (uint32_t *at = &done->heard[s->peer]; base + *at < seen && *at < STEPS; ++*at)
        CHECK(same_cell(memory->actual.landed[s->peer][k.block][*at],
                        memory->expected.landed[s->peer][k.block][*at]));
}

/* Spoils the sources too, so that a put that is still to run shows. */
WB_DEVICE_FN void check_flushed(kernel_args k, progress *done, int peer, uint32_t now)
{
    layout *memory = layout_of(k);
    for (uint32_t at = done->flushed[peer]; at < now; at++) {
        if (memory->work.scripts[k.block][at].peer != peer)
            continue;
        CHECK(
            same_cell(memory->actual.fetched[k.block][at], memory->expected.fetched[k.block][at]));
        for (int i = 0; i < CELL / 8; i++)
            ((uint64_t *)memory->sources[k.block][at])[i] = 0;
    }
    done->flushed[peer] = now;
}

WB_DEVICE_FN void send_data(kernel_args k, wb_link link, const step *s)
{
    const wb_ref remote = wb_at(k.buffer, s->remote), local = wb_at(k.buffer, s->local);
    uint8_t *source = bytes_at(k, s->local);
    for (uint32_t i = 0; s->kind != PUT_WORD && i < s->bytes; i++)
        source[i] = PAYLOAD_BYTE(s->data, i);
    if (s->kind == PUT_SIGNAL)
        CHECK_OK(wb_put_signal(link, remote, local, s->bytes, signal_at(k, s->signal),
                               s->adds ? WB_ADD : WB_SET, s->amount, WB_THREAD));
    else if (s->kind != PUT_WORD)
        CHECK_OK(wb_put(link, remote, local, s->bytes, WB_THREAD));
    if (s->word_bytes == 4)
        CHECK_OK(wb_put32(link, wb_at(k.buffer, s->word), (uint32_t)~s->data));
    else if (s->word_bytes == 8)
        CHECK_OK(wb_put64(link, wb_at(k.buffer, s->word), ~s->data));
}

/* values: the epoch. Counts its calls in results[block]. */
KERNEL(run_script)
{
    progress done = {{0}, {0}};
    uint64_t calls = 0, seen = 0;
    for (uint32_t at = 0; at < STEPS; at++) {
        const step *s = &layout_of(k)->work.scripts[k.block][at];
        const wb_link link = wb_link_to(k.ctx, s->peer, s->channel);
        const wb_ref sig = signal_at(k, s->signal);
        calls += s->kind == PUT_THEN_WORD ? 2 : 1;
        switch (s->kind) {
        case GET:
            CHECK_OK(wb_get(link, wb_at(k.buffer, s->local), wb_at(k.buffer, s->remote), s->bytes,
                            WB_THREAD));
            break;
        case ADD32:
            CHECK_OK(wb_add32(link, wb_at(k.buffer, s->word), (uint32_t)s->data));
            break;
        case ADD64:
            CHECK_OK(wb_add64(link, wb_at(k.buffer, s->word), s->data));
            break;
        case SIGNAL:
            CHECK_OK(wb_signal(link, sig, s->adds ? WB_ADD : WB_SET, s->amount));
            break;
        case WAIT:
        case TEST:
            CHECK_OK(s->kind == TEST ? wb_test(link, sig, &seen)
                                     : wb_wait(link, sig, s->amount, &seen, WB_THREAD));
            check_promise(k, &done, s, seen);
            break;
        case FLUSH:
            CHECK_OK(wb_flush(link, WB_THREAD));
            check_flushed(k, &done, s->peer, at);
            break;
        case FLUSH_ALL:
            CHECK_OK(wb_flush_all(k.ctx, WB_THREAD));
            for (int peer = 0; peer < RANKS; peer++)
                check_flushed(k, &done, peer, at);
            break;
        default:
            send_data(k, link, s);
        }
        if (at % 32 == 31 && kernel_has_failed(k))
            break;
    }
    k.report->results[k.block] += calls;
}

/* values: the team. Counts its calls in results[THREADS]. */
KERNEL(open_epoch)
{
    for (uint32_t i = 0; i < SIGNALS; i++) {
        if (layout_of(k)->work.resets >> i & 1) {
            wb_signal_reset(signal_at(k, i));
            k.report->results[THREADS]++;
        }
    }
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_THREAD));
    k.report->results[THREADS]++;
}

KERNEL(close_epoch)
{
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_THREAD));
    k.report->results[THREADS]++;
    for (uint32_t i = 0; i < SIGNALS; i++)
        CHECK_OK(wb_test(wb_link_to(k.ctx, WB_ANY_PEER, 0), signal_at(k, i),
                         &layout_of(k)->actual.signals[i]));
}

static void compare(reference *ref, const image *expected, uint64_t seed)
{
    for (int route = 0; route < 2; route++) /* the other half belongs to the add */
        for (int i = 0; i < WORDS; i++)
            ref->found.sums32[route][i][1 - i % 2] = 0;
    if (memcmp(&ref->found, expected, sizeof *expected) == 0)
        return;
    const uint8_t *found = (const uint8_t *)&ref->found, *wanted = (const uint8_t *)expected;
    size_t at = 0;
    while (found[at] == wanted[at])
        at++;
    world_fail(__FILE__, __LINE__, "seed %llu, epoch %llu: byte %zu (%s) is 0x%02x, not 0x%02x",
               (unsigned long long)seed, (unsigned long long)ref->epoch, at,
               at < offsetof(image, fetched)   ? "puts"
               : at < offsetof(image, sums64)  ? "gets"
               : at < offsetof(image, signals) ? "adds"
                                               : "signals",
               found[at], wanted[at]);
}

typedef struct run {
    uint64_t seed, operations, gpu_operations;
    uint64_t made[RANKS];
} run;

static void run_epochs(world_rank *rank)
{
    static reference references[RANKS];
    reference *ref = &references[rank->rank];
    run *job = (run *)rank->setup->arg;
    layout *memory = (layout *)wb_buffer_ptr(rank->comm, rank->buffer);
    const image *expected = &ref->images[rank->rank];
    wb_team team;
    uint8_t queued[RANKS];
    replay_start(ref, job->seed);
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    for (int peer = 0; peer < RANKS; peer++)
        queued[peer] = wb_comm_route(rank->comm, peer) == WB_ROUTE_QUEUED;
    expect_ok(wb_comm_allgather(rank->comm, queued, ref->queued, sizeof queued));
    world_copy(rank, memory->actual.table, expected->table, TABLE);

    const uint64_t operations = rank->setup->gpu ? job->gpu_operations : job->operations;
    for (uint64_t planned = 0; planned < operations; ref->epoch++) {
        planned += replay_epoch(ref, (uint32_t)rank->rank);
        world_copy(rank, &memory->work, &ref->work, sizeof ref->work);
        world_copy(rank, &memory->expected, expected, sizeof *expected);
        RUN(rank, open_epoch, 1, 1, (uint64_t)team);
        RUN(rank, run_script, THREADS, 1, ref->epoch);
        RUN(rank, close_epoch, 1, 1, (uint64_t)team);
        world_copy(rank, &ref->found, &memory->actual, sizeof ref->found);
        compare(ref, expected, job->seed);
    }
    for (int i = 0; i <= THREADS; i++)
        job->made[rank->rank] += kernels_report(rank)->results[i];
    expect_ok(wb_team_destroy(rank->comm, team));
}

static world world_for(run *job, const char *engine, const char *hosts, const char *setting)
{
    const world setup = {.nranks = RANKS,
                         .engine = engine,
                         .hosts = hosts,
                         .channels = CHANNELS,
                         .queue_depth = 16,
                         .buffer_bytes = BUFFER_BYTES,
                         .settings = {setting},
                         .arg = job};
    return setup;
}

static void assert_random(uint64_t seed, const char *engine, const char *hosts, const char *setting)
{
    run job = {.seed = seed, .operations = 60000, .gpu_operations = 6000};
    assert_world_everywhere(world_for(&job, engine, hosts, setting), run_epochs);
}

static void mapped_peers_match_the_replay(void **state)
{
    (void)state;
    assert_random(1, NULL, NULL, NULL);
}

static void queued_peers_match_the_replay(void **state)
{
    (void)state;
    assert_random(2, "copy", NULL, NULL);
}

static void queued_peers_match_the_replay_in_chaos(void **state)
{
    (void)state;
    assert_random(3, "copy", NULL, "WB_CHAOS=3");
}

static void mixed_routes_match_the_replay_in_chaos(void **state)
{
    (void)state;
    assert_random(4, "copy", "aabb", "WB_CHAOS=4");
}

static void a_reordering_adapter_matches_the_replay(void **state)
{
    (void)state;
    run job = {.seed = 5, .operations = 30000, .gpu_operations = 3000};
    const model_config model = {.adapters = 2, .seed = 5};
    world setup = world_for(&job, "mlx5", "abbc", NULL);
    setup.model = &model;
    assert_world_everywhere(setup, run_epochs);
}

static void verbs_on_a_reordering_adapter_match_the_replay(void **state)
{
    (void)state;
    run job = {.seed = 6, .operations = 15000, .gpu_operations = 3000};
    const model_config model = {.adapters = 2, .seed = 6};
    world setup = world_for(&job, "verbs", "abbc", NULL);
    setup.model = &model;
    assert_world_everywhere(setup, run_epochs);
}

static void the_fabric_engine_matches_the_replay(void **state)
{
    (void)state;
#ifndef WB_LIBFABRIC
    skip();
#endif
    assert_random(3, "fabric", "abb", NULL);
}

static int run_long(const char *operations, const char *seed)
{
    char *end, *seed_end, chaos[32];
    run job = {.seed = strtoull(seed, &seed_end, 10), .operations = strtoull(operations, &end, 10)};
    if (*end || *seed_end || (int64_t)job.operations <= 0) {
        fprintf(stderr, "usage: test_random [OPERATIONS [SEED]]\n");
        return 2;
    }
    const time_t started = time(NULL);
    const uint64_t wanted = job.operations, first_seed = job.seed;
    uint64_t made = 0;
    /* In several worlds, each with the next seed, since a world has a time limit. */
    for (; made < wanted; job.seed++) {
        snprintf(chaos, sizeof chaos, "WB_CHAOS=%d", (int)(job.seed & INT32_MAX));
        job.operations = wanted - made < 2000000 ? wanted - made : 2000000;
        world setup = world_for(&job, "copy", NULL, chaos);
        setup.queue_depth = 128;
        const world_outcome outcome = world_run(&setup, run_epochs);
        if (*outcome.failure) {
            fprintf(stderr, "with seed %llu:\n%s", (unsigned long long)job.seed, outcome.failure);
            return 1;
        }
        made = 0;
        for (int rank = 0; rank < RANKS; rank++)
            made += job.made[rank];
        printf("%llu operations match the replay: seeds %llu to %llu, %.0f s\n",
               (unsigned long long)made, (unsigned long long)first_seed,
               (unsigned long long)job.seed, difftime(time(NULL), started));
        fflush(stdout);
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return run_long(argv[1], argc > 2 ? argv[2] : "1");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mapped_peers_match_the_replay),
        cmocka_unit_test(queued_peers_match_the_replay),
        cmocka_unit_test(queued_peers_match_the_replay_in_chaos),
        cmocka_unit_test(mixed_routes_match_the_replay_in_chaos),
        cmocka_unit_test(a_reordering_adapter_matches_the_replay),
        cmocka_unit_test(verbs_on_a_reordering_adapter_match_the_replay),
        cmocka_unit_test(the_fabric_engine_matches_the_replay)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
