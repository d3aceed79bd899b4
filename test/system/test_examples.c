/* The examples, run as a user would. */
#include "support/command.h"
#include "support/worlds.h"

enum { TIMEOUT_MS = 120000 };

static command run;
static char launcher[PATH_MAX], pingpong[PATH_MAX], moe[PATH_MAX];

static void assert_pingpong(const char *const *argv, const char *device, const char *kind)
{
    assert_int_equal(command_run(&run, argv, STRINGS(device, "WB_P2P=1"), TIMEOUT_MS), 0);
    assert_contains(run.out, kind);
    assert_contains(run.out, "route mapped, engine none");
    assert_contains(run.out, "Every payload was right");
    assert_string_equal(run.err, "");
    if (argv[0] == launcher && !PROXIES_IN_PROCESSES)
        return;
    assert_int_equal(
        command_run(&run, argv, STRINGS(device, "WB_P2P=0", "WB_ENGINE=copy"), TIMEOUT_MS), 0);
    assert_contains(run.out, "route queued, engine copy");
    assert_contains(run.out, "4194304");
    assert_contains(run.out, "Every payload was right");
}

static void pingpong_passes_on_cpu_ranks_as_threads_and_as_processes(void **state)
{
    (void)state;
    assert_pingpong(STRINGS(pingpong), "WB_DEVICE=cpu", "CPU ranks");
    assert_pingpong(STRINGS(launcher, "run", "-n", "2", pingpong), "WB_DEVICE=cpu", "CPU ranks");
}

static void pingpong_passes_on_a_gpu_as_threads_and_as_processes(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_pingpong(STRINGS(pingpong), "WB_DEVICE=0", "GPU ranks");
    assert_pingpong(STRINGS(launcher, "run", "-n", "2", "--mps", pingpong), "WB_DEVICE=0",
                    "GPU ranks");
}

static void pingpong_says_why_it_cannot_run(void **state)
{
    (void)state;
    assert_int_equal(command_run(&run, STRINGS(pingpong), STRINGS("WB_QUEUE_DEPTH=12"), TIMEOUT_MS),
                     1);
    assert_contains(run.err, "WB_QUEUE_DEPTH");
}

static void assert_moe_run(const char *const *argv, const char *const *settings, const char *kind,
                           const char *route)
{
    assert_int_equal(command_run(&run, argv, settings, TIMEOUT_MS), 0);
    assert_contains(run.out, kind);
    assert_contains(run.out, route);
    assert_contains(run.out, "Every sum of 20 rounds was right");
}

static void assert_moe(const char *const *argv, const char *device, const char *kind)
{
    assert_moe_run(argv, STRINGS(device, "WB_P2P=1"), kind, "route mapped, engine none");
    assert_string_equal(run.err, "");
    if (argv[0] == launcher && !PROXIES_IN_PROCESSES)
        return;
    assert_moe_run(argv, STRINGS(device, "WB_P2P=0", "WB_ENGINE=copy"), kind,
                   "route queued, engine copy");
    assert_moe_run(argv, STRINGS(device, "WB_P2P=0", "WB_ENGINE=copy", "WB_CHAOS=1"), kind,
                   "route queued, engine copy");
}

static void moe_passes_on_cpu_ranks_as_threads_and_as_processes(void **state)
{
    (void)state;
    assert_moe(STRINGS(moe), "WB_DEVICE=cpu", "4 CPU ranks");
    assert_moe(STRINGS(launcher, "run", "-n", "3", moe), "WB_DEVICE=cpu", "3 CPU ranks");
}

static void moe_passes_on_a_gpu_as_threads_and_as_processes(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_moe(STRINGS(moe), "WB_DEVICE=0", "4 GPU ranks");
    assert_moe(STRINGS(launcher, "run", "-n", "3", "--mps", moe), "WB_DEVICE=0", "3 GPU ranks");
}

int main(void)
{
    build_path(launcher, "bin/warpbell");
    build_path(pingpong, "bin/pingpong");
    build_path(moe, "bin/moe");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pingpong_passes_on_cpu_ranks_as_threads_and_as_processes),
        cmocka_unit_test(pingpong_passes_on_a_gpu_as_threads_and_as_processes),
        cmocka_unit_test(pingpong_says_why_it_cannot_run),
        cmocka_unit_test(moe_passes_on_cpu_ranks_as_threads_and_as_processes),
        cmocka_unit_test(moe_passes_on_a_gpu_as_threads_and_as_processes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
