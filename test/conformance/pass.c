/* Runs the scenarios on one variant, as a cmocka group. */
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "conformance/picky_pass.h"
#include "conformance/variants.h"
#include "support/worlds.h"

#define MAX_SCENARIOS 96

#if defined(__SANITIZE_THREAD__)
#define SHADOW_MEMORY true /* gigabytes would take tens of gigabytes */
#else
#define SHADOW_MEMORY false
#endif

static pass running;

static bool applies(const scenario *test)
{
    const variant *on = running.variant;
    const bool physical = uses_engine(on, "mlx5") && !on->model;
    const unsigned lacking =
        (on->engine ? 0 : NEEDS_QUEUES) | (physical ? NEEDS_PAUSE : 0) |
        (running.gpu ? 0 : NEEDS_GPU) |
        (on->gigabytes && !running.cpu_doorbells && !SHADOW_MEMORY ? 0 : NEEDS_GIGABYTES);
    return !(test->traits & lacking) &&
           (!on->only || fnmatch(on->only, test->name, FNM_EXTMATCH) == 0);
}

/* Shows who rang, and that the queues were where they belong. */
static void check_counters(const scenario *test, const world_outcome *outcome)
{
    const model_counters *counters = &outcome->counters;
    const int cpu_doorbell = running.cpu_doorbells || running.variant->host_queues
                                 ? test->nranks
                                 : __builtin_popcount(running.variant->unmappable_doorbells);
    const bool on_gpu = running.gpu && !running.variant->host_queues;
    const uint64_t in_gpu_memory = on_gpu ? counters->qps_created : 0;
    assert_int_equal(outcome->cpu_doorbell_ranks, cpu_doorbell);
    assert_true(counters->qps_created > 0);
    assert_int_equal(counters->relaxed_registrations > 0,
                     running.variant->profile.relaxed_only_keys);
    assert_int_equal(counters->gpu_rings, in_gpu_memory);
    assert_int_equal(counters->gpu_cqs, in_gpu_memory);
    assert_int_equal(counters->gpu_dbrecs == in_gpu_memory, !on_gpu || cpu_doorbell == 0);
    assert_int_equal(counters->gpu_dbrecs == 0, !on_gpu || cpu_doorbell == test->nranks);
    assert_true(!counters->masked_atomics || !running.variant->profile.no_masked_atomics);
    assert_int_equal(counters->doorbells > outcome->at_start.doorbells,
                     !(test->traits & SENDS_NOTHING));
    assert_int_equal(counters->dumps > 0, running.variant->profile.unordered_gpu_writes);
}

/* Shows that ordinary QPs carried it all, with nothing that only a ConnectX has. */
static void check_verbs_counters(const scenario *test, const world_outcome *outcome)
{
    const model_counters *counters = &outcome->counters;
    const model_profile *profile = &running.variant->profile;
    assert_int_equal(outcome->cpu_doorbell_ranks, test->nranks);
    assert_true(counters->verbs_qps > 0);
    assert_int_equal(counters->verbs_qps, counters->qps_created);
    assert_int_equal(counters->verbs_wqes, counters->writes + counters->inline_writes +
                                               counters->reads + counters->atomics);
    assert_int_equal(counters->verbs_wqes > outcome->at_start.verbs_wqes,
                     !(test->traits & SENDS_NOTHING));
    assert_int_equal(counters->masked_atomics + counters->dumps, 0);
    assert_int_equal(counters->relaxed_registrations > 0, profile->relaxed_only_keys);
    assert_int_equal(counters->dmabuf_registrations == 0, profile->no_dmabuf);
    assert_true(!counters->inline_writes || !profile->no_inline);
}

/* Making a stream may wait for the kernel of another rank in this process. */
static void make_streams_and_run(world_rank *rank)
{
    kernels_report(rank);
    expect(world_has_two_adapters(rank) == running.variant->two_adapters);
    world_meet(rank);
    ((const scenario *)rank->setup->arg)->run(rank);
}

static void run_scenario(void **state)
{
    const scenario *test = *state;
    const variant *on = running.variant;
    model_config model = {
        .adapters = test->nranks * (1 + on->two_adapters),
        .seed = on->in_order ? 0 : (uint64_t)(on - variants) * 2 + running.cpu_doorbells};
    for (int adapter = 0; adapter < model.adapters; adapter++) {
        model.profiles[adapter] = on->profile;
        model.profiles[adapter].network = on->two_adapters && adapter % 2;
        if (adapter % 2 && on->odd_ranks_mtu)
            model.profiles[adapter].mtu = on->odd_ranks_mtu;
        if (adapter % 2 && on->odd_ranks_placement)
            model.profiles[adapter].placement = on->odd_ranks_placement;
    }
    const world setup = {.nranks = test->nranks,
                         .gpu = running.gpu,
                         .processes = on->processes,
                         .engine = on->engine,
                         .hosts = test->hosts,
                         .model = on->model ? &model : NULL,
                         .two_adapters = on->two_adapters,
                         .queue_depth = test->queue_depth,
                         .unmappable_doorbells = on->unmappable_doorbells,
                         .buffer_bytes = test->buffer_bytes,
                         .arg = *state,
                         .settings = {running.cpu_doorbells ? "WB_DOORBELL=cpu"
                                      : on->unmappable_doorbells || on->host_queues
                                          ? "WB_DOORBELL=auto"
                                          : "WB_DOORBELL=gpu",
                                      on->setting}};
    const int64_t started_ms = wb_now_ms();
    const world_outcome outcome = on->picky
                                      ? picky_scenario_run(&setup, test->name, make_streams_and_run)
                                      : world_run(&setup, make_streams_and_run);
    const model_counters *counters = &outcome.counters;
    print_message("             %" PRId64 " ms", wb_now_ms() - started_ms);
    if (on->model)
        print_message(", %" PRIu64 " doorbells, %d ranks with CPU doorbells, %" PRIu64
                      " of %" PRIu64 " rings in GPU memory",
                      counters->doorbells - outcome.at_start.doorbells, outcome.cpu_doorbell_ranks,
                      counters->gpu_rings, counters->qps_created);
    print_message("\n");
    if (*outcome.failure)
        fail_msg("%s", outcome.failure);
    if (on->model)
        (uses_engine(on, "verbs") ? check_verbs_counters : check_counters)(test, &outcome);
}

static void skip_variant(void **state)
{
    (void)state;
    if (uses_engine(running.variant, "fabric"))
        skip_unless_libfabric();
    skip_unless_gpu();
}

static int run_group(const char *pattern)
{
    static const scenario *const lists[] = {
        transfer_scenarios,    order_scenarios,   queue_scenarios,     failure_scenarios,
        get_and_add_scenarios, barrier_scenarios, fast_path_scenarios, coalesced_scenarios,
        fetch_scenarios,       list_scenarios};
    struct CMUnitTest tests[MAX_SCENARIOS + 1] = {
        {.name = running.name, .test_func = skip_variant}};
    size_t count = 0;
    print_message("\n%s\n", running.name);
    if ((running.gpu && !world_has_gpu()) ||
        (uses_engine(running.variant, "fabric") && !HAS_LIBFABRIC))
        return _cmocka_run_group_tests(running.name, tests, 1, NULL, NULL);
    for (size_t list = 0; list < WB_COUNT(lists); list++)
        for (const scenario *test = lists[list]; test->name; test++) {
            if (count == MAX_SCENARIOS)
                abort();
            if (applies(test) && fnmatch(pattern, test->name, FNM_EXTMATCH) == 0)
                tests[count++] =
                    (struct CMUnitTest){test->name, run_scenario, NULL, NULL, (void *)test};
        }
    if (running.variant->picky && strcmp(pattern, "*") == 0)
        tests[count++] = (struct CMUnitTest)cmocka_unit_test(the_provider_took_every_liberty);
    if (!count && running.variant->only && strcmp(pattern, "*") != 0)
        return 0;
    if (!count)
        print_error("No scenario matches.\n");
    return !count || _cmocka_run_group_tests(running.name, tests, count, NULL, NULL);
}

/* A process that has used CUDA cannot fork ranks, so each pass has its own. */
bool pass_succeeds(pass which, const char *pattern)
{
    if (which.variant->processes && which.variant->engine && !PROXIES_IN_PROCESSES) {
        print_message("\n%s: skipped under ThreadSanitizer\n", which.name);
        return true;
    }
    running = which;
    if (which.gpu)
        world_has_gpu(); /* asks once for all children */
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0)
        exit(run_group(pattern) != 0);
    int status = -1;
    waitpid(child, &status, 0);
    if (status != 0)
        print_error("FAILED: %s (wait status 0x%x)\n", which.name, status);
    return status == 0;
}
