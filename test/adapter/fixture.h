/* What the model's own cmocka tests share: up to four ends, and assertions about traps. */
#ifndef WB_TEST_ADAPTER_FIXTURE_H
#define WB_TEST_ADAPTER_FIXTURE_H

#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "rig.h"
#include "support/cmocka_all.h"

#define TEST(name) cmocka_unit_test_teardown(name, stop)
#define ROWS(table) (sizeof(table) / sizeof((table)[0]))

enum { BRIEF_MS = 10, RST = 0, INIT = 1, RTR = 2, RTS = 3, ERR = 6 };
enum {
    ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC
};

static rig_end a, b, c, d;
static bool trap_was_expected;

static inline void start(model_profile profile, uint64_t seed)
{
    trap_was_expected = false;
    model_start(&(model_config){.adapters = 2, .profiles = {profile, profile}, .seed = seed});
}

static inline void start_pair(model_profile profile, uint64_t seed)
{
    start(profile, seed);
    assert_true(rig_open_pair(&a, 0, &b, 1));
}

static inline int stop(void **state)
{
    (void)state;
    bool closed = rig_close(&d);
    closed &= rig_close(&c);
    closed &= rig_close(&b);
    closed &= rig_close(&a);
    model_stop();
    assert_true(closed);
    if (!trap_was_expected)
        assert_string_equal(model_first_trap(), "");
    assert_int_equal(model_read_counters(-1).live_objects, 0);
    return 0;
}

/* Waits for the first trap, which must be of `rule` and contain `words`. */
static inline void expect_trap(int rule, const char *words)
{
    int64_t deadline = rig_now_ms() + RIG_TIMEOUT_MS;
    while (model_trap_count() == 0 && rig_now_ms() < deadline)
        sched_yield();
    char prefix[32];
    snprintf(prefix, sizeof prefix, "rule %d: ", rule);
    const char *trap = model_first_trap();
    trap_was_expected = true;
    if (strncmp(trap, prefix, strlen(prefix)) != 0 || !strstr(trap, words))
        fail_msg("expected \"%s...%s\", got \"%s\"", prefix, words, trap);
}

static inline uint64_t word_at(const rig_end *end, size_t offset)
{
    return __atomic_load_n((uint64_t *)(end->data + offset), __ATOMIC_ACQUIRE);
}

static inline void connect_to_itself(rig_end *end)
{
    assert_true(rig_create_queues(end));
    assert_true(rig_connect(end, end));
}

static inline void register_again(rig_end *end, void *memory, unsigned access)
{
    assert_int_equal(ibv_dereg_mr(end->mr), 0);
    end->mr = ibv_reg_mr_iova2(end->pd, memory, RIG_DATA_BYTES, (uintptr_t)end->data, access);
    assert_non_null(end->mr);
}

static inline void ring_all(rig_end *end)
{
    rig_write_dbrec(end, end->posted);
    rig_ring(end, end->posted);
}

static inline int run_placed(rig_end *end)
{
    ring_all(end);
    return rig_wait(end, RIG_TIMEOUT_MS);
}

#endif
