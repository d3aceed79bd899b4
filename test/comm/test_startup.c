/* An adapter's engine starts, steps down with a reason, or names its error: on all ranks alike. */
#include <errno.h>
#include <numaif.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/os.h"
#include "comm/comm.h"
#include "comm/probe.h"
#include "support/boundary.h"
#include "support/command.h"
#include "support/resources.h"
#include "support/stderr_capture.h"
#include "support/stopping.h"
#include "support/worlds.h"

#define SHORT_PROBE "WB_LINK_TIMEOUT_MS=1000"
#define ENDLESS_LINKS "WB_LINK_TIMEOUT_MS=3600000"

/* Beyond the harness's alarm, so that only the probe's own deadline can end a wait. */
enum { ENDLESS_MS = 3600000 };

static wb_status create(world_rank *rank)
{
    return wb_comm_create(&rank->options, &rank->comm);
}

/* Each communicator has passed the probe, so its links carry data. */
typedef struct expectation {
    const char *engine;
    unsigned cpu_doorbell;  /* a bit for each rank */
    unsigned deaf_contexts; /* of adapter 1 */
    bool discard;
    const char *error;
} expectation;

static void start_as_expected(world_rank *rank)
{
    const expectation *expected = rank->setup->arg;
    rank->options.timeout_ms = ENDLESS_MS;
    if (rank->rank == 1)
        model_ignore_doorbells(1, expected->deaf_contexts);
    if (expected->error) {
        expect(create(rank) != WB_OK);
        expect_words(expected->error);
        return;
    }
    expect_ok(create(rank));
    expect(strcmp(wb_comm_engine(rank->comm), expected->engine) == 0);
    expect(world_has_cpu_doorbell(rank) == (expected->cpu_doorbell >> rank->rank & 1));
    expect_ok(wb_comm_status(rank->comm));
}

/* Three ranks, of which rank 1 has the odd adapter. Returns the log. */
static const char *start_job(world setup, model_profile odd, expectation expected, bool also_on_gpu)
{
    const model_config model = {
        .adapters = 3, .profiles = {[1] = odd}, .discard = expected.discard};
    setup.nranks = 3;
    setup.model = &model;
    setup.bare = true;
    setup.arg = &expected;
    capture_stderr();
    const world_outcome outcome = world_run(&setup, start_as_expected);
    const char *log = release_stderr();
    assert_string_equal(outcome.failure, "");
    if (also_on_gpu)
        assert_world_on_gpu(setup, start_as_expected);
    return log;
}

static void an_unmappable_doorbell_costs_one_line_and_only_that_ranks_speed(void **state)
{
    (void)state;
    const char *log = start_job((world){.engine = "auto", .unmappable_doorbells = 6},
                                (model_profile){0}, (expectation){"mlx5", .cpu_doorbell = 6}, true);
    assert_int_equal(count_occurrences(log, "\n"), 1);
    assert_contains(log, "PeerMappingOverride=1");
    start_job((world){.engine = "mlx5", .unmappable_doorbells = 2, .settings = {"WB_DOORBELL=gpu"}},
              (model_profile){0},
              (expectation){.error = "rank 1: the GPU may not map the doorbell page"}, false);
}

static void the_probe_notices_ignored_doorbells_and_all_ranks_step_down_together(void **state)
{
    (void)state;
    const world setup = {.engine = "auto", .settings = {SHORT_PROBE}};
    const char *log =
        start_job(setup, (model_profile){0}, (expectation){"mlx5", 7, .deaf_contexts = 1}, true);
    assert_contains(log, "host threads ring the doorbells");
    assert_contains(log, "lost packets can cause that too");
    assert_contains(log, "rank 1: the start-up probe failed: wb_flush with rank");
    log = start_job(setup, (model_profile){0}, (expectation){"verbs", 7, .deaf_contexts = 2}, true);
    assert_int_equal(count_occurrences(log, "\n"), 1);
    assert_contains(log, "the mlx5 engine cannot start with CPU doorbells");
    log = start_job(setup, (model_profile){0}, (expectation){"copy", 7, .deaf_contexts = 3}, false);
    assert_contains(log, "the verbs engine cannot start: ");
    start_job((world){.engine = "mlx5", .settings = {ENDLESS_LINKS, "WB_DOORBELL=gpu"}},
              (model_profile){0},
              (expectation){.deaf_contexts = 1, .error = "rank 1: the start-up probe failed"},
              false);
}

static void the_probe_notices_wqes_that_complete_without_their_data(void **state)
{
    (void)state;
    const char *log =
        start_job((world){.engine = "auto", .settings = {SHORT_PROBE}}, (model_profile){0},
                  (expectation){"copy", 7, .discard = true}, false);
    assert_contains(log, "the start-up probe failed: wb_wait with rank");
}

static void (*usual_probe)(const void *args);

static void stop_and_probe(const void *args)
{
    wb_probe_kernel.on_cpu = usual_probe;
    wake_up_after(2);
    raise(SIGSTOP);
    usual_probe(args);
}

static void start_with_a_stop(world_rank *rank)
{
    if (rank->rank == 1) {
        usual_probe = wb_probe_kernel.on_cpu;
        wb_probe_kernel.on_cpu = stop_and_probe;
    }
    expect_ok(create(rank));
    expect(!*rank->comm->step_downs);
    expect_ok(wb_comm_status(rank->comm));
}

static void a_rank_that_is_stopped_past_the_probes_deadline_fails_no_engine(void **state)
{
    (void)state;
    const char *const engines[] = {NULL, "copy", "fabric"};
    for (size_t i = 0; i < (PROXIES_IN_PROCESSES ? 2 + HAS_LIBFABRIC : 1); i++)
        assert_world((world){.nranks = 3,
                             .processes = true,
                             .bare = true,
                             .engine = engines[i],
                             .settings = {SHORT_PROBE}},
                     start_with_a_stop);
}

static void one_rank_without_a_capability_moves_the_whole_job_down(void **state)
{
    (void)state;
    static const struct {
        model_profile profile;
        const char *reason, *next;
    } cases[] = {
        {{.no_devx = true}, "rank 1: cannot open mlx5_1 for DEVX", "verbs"},
        {{.no_dmabuf = true, .no_peermem = true}, "modprobe nvidia-peermem", "copy"},
        {{.roce = true}, "one port is InfiniBand and the other Ethernet", "copy"},
        {{.port_down = true}, "down", "copy"},
    };
    for (size_t i = 0; i < WB_COUNT(cases); i++) {
        assert_contains(start_job((world){.engine = "auto"}, cases[i].profile,
                                  (expectation){cases[i].next, .cpu_doorbell = 7}, i <= 1),
                        cases[i].reason);
        start_job((world){.engine = "mlx5"}, cases[i].profile,
                  (expectation){.error = cases[i].reason}, false);
        if (strcmp(cases[i].next, "verbs") != 0)
            start_job((world){.engine = "verbs"}, cases[i].profile,
                      (expectation){.error = cases[i].reason}, false);
        assert_string_equal(
            start_job((world){0}, cases[i].profile, (expectation){.engine = "none"}, false), "");
    }
}

static void an_adapter_without_atomics_cannot_serve_verbs(void **state)
{
    (void)state;
    assert_contains(start_job((world){.engine = "auto"},
                              (model_profile){.no_devx = true, .no_atomics = true},
                              (expectation){"copy", .cpu_doorbell = 7}, false),
                    "the verbs engine cannot start: rank 1: mlx5_1 lacks atomic operations");
}

static void adapters_that_differ_still_connect(void **state)
{
    (void)state;
    static const model_profile profiles[] = {{.mtu = 512},
                                             {.grh_required = true},
                                             {.relaxed_only_keys = true},
                                             {.no_masked_atomics = true}};
    for (size_t i = 0; i < WB_COUNT(profiles); i++)
        start_job(
            (world){.engine = "mlx5", .settings = {"WB_SERVICE_LEVEL=3", "WB_TRAFFIC_CLASS=106"}},
            profiles[i], (expectation){.engine = "mlx5"}, false);
}

static void the_probe_sends_an_add_on_each_link_and_a_set_to_each_peer(void **state)
{
    (void)state;
    const model_config model = {.adapters = 3, .profiles[1].placement = MODEL_OUT_OF_ORDER};
    expectation expected = {.engine = "mlx5"};
    const world setup = {.nranks = 3,
                         .engine = "mlx5",
                         .model = &model,
                         .channels = 2,
                         .bare = true,
                         .arg = &expected};
    const model_counters counters = assert_world(setup, start_as_expected);
    assert_int_equal(counters.atomics, 3 * 2 * 2);
    assert_int_equal(counters.inline_writes, 3 * 2);
}

typedef struct sweep {
    uint64_t nth;
    int error;
    char outcomes[3][1100];
    atomic_int in_host_memory;
    bool out_of_calls;
} sweep;

static void start_and_allocate(world_rank *rank, sweep *run)
{
    wb_buffer buffer;
    wb_status status = create(rank);
    if (status == WB_OK && strcmp(wb_comm_engine(rank->comm), "mlx5") == 0)
        run->in_host_memory += world_has_cpu_doorbell(rank);
    if (status == WB_OK)
        status = wb_alloc(rank->comm, 4096, &buffer);
    snprintf(run->outcomes[rank->rank], sizeof run->outcomes[0], "%s %s", wb_status_name(status),
             status ? wb_last_error() : wb_comm_engine(rank->comm));
}

static void start_with_one_call_failing(world_rank *rank)
{
    sweep *run = rank->setup->arg;
    if (rank->rank == 1)
        model_fail_call_with(1, run->nth, run->error);
    start_and_allocate(rank, run);
}

static void sweep_calls(const char *engine, model_profile profile, const char *doorbell, int error)
{
    const model_config model = {.adapters = 3, .profiles = {profile, profile, profile}};
    sweep run = {.error = error};
    const world setup = {.nranks = 3,
                         .engine = engine,
                         .model = &model,
                         .channels = 2,
                         .bare = true,
                         .settings = {"WB_LOG=none", doorbell},
                         .arg = &run};
    const uint64_t calls = assert_world(setup, start_with_one_call_failing).calls / 3;
    const bool forced = strcmp(engine, "auto") != 0;
    char first_choice[32];
    snprintf(first_choice, sizeof first_choice, "WB_OK %s", forced ? engine : "mlx5");
    int worked_around = 0, stepped_down = 0, failed = 0;
    for (run.nth = 1; run.nth <= calls + 8; run.nth++) {  /* adapter 1 may get more than a third */
        assert_world(setup, start_with_one_call_failing); /* also finds no object left */
        assert_string_equal(run.outcomes[0], run.outcomes[1]);
        assert_string_equal(run.outcomes[0], run.outcomes[2]);
        if (strcmp(run.outcomes[0], first_choice) == 0) {
            worked_around++;
        } else if (strcmp(run.outcomes[0], "WB_OK verbs") == 0) {
            stepped_down++;
        } else {
            assert_contains(run.outcomes[0], "rank 1: ");
            failed++;
        }
    }
    assert_true(model_read_counters(1).calls <
                run.nth); /* the last runs had no call left to fail */
    print_message("             %d runs went on, %d stepped down, %d named an error\n",
                  worked_around, stepped_down, failed);
    assert_true(forced ? failed > 20 && !stepped_down : stepped_down > 20);
    assert_true(profile.no_dmabuf == (run.in_host_memory > 0) || strstr(doorbell, "cpu"));
}

static void failing_any_one_set_up_call_ends_alike_on_all_ranks_and_leaves_nothing(void **state)
{
    (void)state;
    sweep_calls("auto", (model_profile){0}, "WB_DOORBELL=auto", EPERM);
    sweep_calls("mlx5", (model_profile){.roce = true}, "WB_DOORBELL=cpu", EREMOTEIO);
    sweep_calls("mlx5", (model_profile){.no_dmabuf = true, .unordered_gpu_writes = true},
                "WB_DOORBELL=auto", ENOMEM);
    sweep_calls("verbs", (model_profile){.unordered_gpu_writes = true}, "WB_DOORBELL=auto", ENOMEM);
}

static void start_with_one_platform_call_failing(world_rank *rank)
{
    sweep *run = rank->setup->arg;
    if (rank->rank == 1)
        boundary_fail_call((unsigned)run->nth);
    start_and_allocate(rank, run);
    if (rank->rank == 1)
        run->out_of_calls = boundary_fail_call(0);
}

static void sweep_platform_calls(const char *engine, model_profile profile)
{
    const model_config model = {.adapters = 3, .profiles = {profile, profile, profile}};
    sweep run = {0};
    const world setup = {.nranks = 3,
                         .engine = engine,
                         .model = &model,
                         .channels = 2,
                         .bare = true,
                         .settings = {"WB_LOG=none"},
                         .arg = &run};
    int failed = 0;
    for (run.nth = 1; !run.out_of_calls; run.nth++) {
        assert_world(setup, start_with_one_platform_call_failing);
        assert_string_equal(run.outcomes[0], run.outcomes[1]);
        assert_string_equal(run.outcomes[0], run.outcomes[2]);
        if (strncmp(run.outcomes[0], "WB_OK ", strlen("WB_OK ")) != 0) {
            assert_contains(run.outcomes[0], "rank 1: ");
            assert_contains(run.outcomes[0], "was made to fail");
            failed++;
        }
    }
    print_message("             %d of %d runs named an error\n", failed, (int)run.nth - 1);
    assert_contains(run.outcomes[0], "WB_OK ");
    assert_true(failed > 5);
}

static void failing_any_one_platform_call_ends_alike_on_all_ranks_and_leaves_nothing(void **state)
{
    (void)state;
    sweep_platform_calls("auto", (model_profile){0});
    sweep_platform_calls("mlx5", (model_profile){.no_umem_dmabuf = true, .no_peermem = true});
    sweep_platform_calls("verbs", (model_profile){0});
    sweep_platform_calls("copy", (model_profile){0});
    sweep_platform_calls(NULL, (model_profile){0});
}

static void count_allocations_on_node_0(world_rank *rank)
{
    expect(world_has_cpu_doorbell(rank));
    expect(boundary_pinned_on_node(0) == (rank->rank == 0 ? 2 : 0)); /* queues, and records */
}

/* Node 0 is the only one that every machine has; adapter 1's is unknown. */
static void host_queues_are_allocated_on_the_adapters_node(void **state)
{
    (void)state;
    if (set_mempolicy(MPOL_DEFAULT, NULL, 0) != 0)
        skip(); /* containers often forbid it */
    const model_profile profile = {.no_umem_dmabuf = true, .no_peermem = true};
    model_config model = {.adapters = 2, .profiles = {profile, profile}};
    model.profiles[0].pci_path = "pci0000:10/0000:10:01.0/0000:11:00.0";
    assert_world(
        (world){.nranks = 2, .engine = "mlx5", .model = &model, .settings = {"WB_LOG=none"}},
        count_allocations_on_node_0);
}

/* `stand_in` takes the place of `library`. */
static void assert_pingpong_survives(const char *library, const char *stand_in, const char *reason)
{
    char folder[] = "/tmp/warpbell-libraries-XXXXXX", link[PATH_MAX], search[PATH_MAX],
         pingpong[PATH_MAX];
    static command run;
    assert_non_null(mkdtemp(folder));
    snprintf(link, sizeof link, "%s/%s", folder, library);
    snprintf(search, sizeof search, "LD_LIBRARY_PATH=%s", folder);
    assert_int_equal(symlink(stand_in, link), 0);
    build_path(pingpong, "bin/pingpong");
    const int mapped =
        command_run(&run, STRINGS(pingpong), STRINGS(search, "WB_DEVICE=cpu"), 60000);
    const bool silent = !*run.err;
    command_run(&run, STRINGS(pingpong), STRINGS(search, "WB_DEVICE=cpu", "WB_P2P=0"), 60000);
    unlink(link);
    rmdir(folder);
    assert_true(mapped == 0 && silent);
    assert_int_equal(run.status, 0);
    assert_contains(run.out, "engine copy");
    assert_contains(run.err, reason);
    assert_contains(run.err, "install rdma-core 44 or later");
}

static void a_broken_or_old_verbs_library_troubles_no_mapped_job(void **state)
{
    (void)state;
    char other_library[PATH_MAX];
    assert_pingpong_survives("libibverbs.so.1", "/dev/null", "libibverbs.so.1");
    assert_pingpong_survives("libmlx5.so.1", build_path(other_library, "lib/libwarpbell.so"),
                             "libmlx5.so.1 is too old: it lacks mlx5dv_");
}

static void the_hardware_suite_reports_on_the_model_and_fails_without_an_adapter(void **state)
{
    (void)state;
    char conformance[PATH_MAX];
    static command run;
    build_path(conformance, "test/conformance");
    assert_int_equal(command_run(&run, STRINGS(conformance, "--hardware"),
                                 STRINGS("SYSFS_PATH", "WB_HCA==absent"), 60000),
                     1);
    assert_contains(run.err, "There is no adapter to test");
    assert_int_equal(command_run(&run, STRINGS(conformance, "--hardware", "--on-the-model"),
                                 STRINGS("WB_QUEUE_DEPTH=3"), 60000),
                     1);
    assert_contains(run.err, "The engine did not start on the adapter: ");
    assert_contains(run.err, "WB_QUEUE_DEPTH");
    assert_int_equal(
        command_run(&run, STRINGS(conformance, "--hardware", "--on-the-model"), NULL, 200000), 0);
    assert_contains(run.out, "What this run settled, on mlx5_0 port 1 (InfiniBand");
    assert_contains(run.out, "The verbs engine passed: mlx5_0 port 1 (InfiniBand");
    assert_int_equal(command_run(&run,
                                 STRINGS(conformance, "--hardware", "--on-the-model", "*implies*"),
                                 NULL, 60000),
                     0);
    assert_contains(run.out, "implies");
    assert_null(strstr(run.out, "error_completion"));
    assert_null(strstr(run.out, "What this run settled"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(an_unmappable_doorbell_costs_one_line_and_only_that_ranks_speed),
        leak_checked_test(the_probe_notices_ignored_doorbells_and_all_ranks_step_down_together),
        leak_checked_test(the_probe_notices_wqes_that_complete_without_their_data),
        leak_checked_test(a_rank_that_is_stopped_past_the_probes_deadline_fails_no_engine),
        leak_checked_test(one_rank_without_a_capability_moves_the_whole_job_down),
        leak_checked_test(an_adapter_without_atomics_cannot_serve_verbs),
        leak_checked_test(adapters_that_differ_still_connect),
        leak_checked_test(the_probe_sends_an_add_on_each_link_and_a_set_to_each_peer),
        leak_checked_test(failing_any_one_set_up_call_ends_alike_on_all_ranks_and_leaves_nothing),
        leak_checked_test(failing_any_one_platform_call_ends_alike_on_all_ranks_and_leaves_nothing),
        leak_checked_test(host_queues_are_allocated_on_the_adapters_node),
        leak_checked_test(a_broken_or_old_verbs_library_troubles_no_mapped_job),
        leak_checked_test(the_hardware_suite_reports_on_the_model_and_fails_without_an_adapter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
