/* Runs every scenario on every variant: conformance [VARIANT-PATTERN [SCENARIO-PATTERN]]
 * Variants are named like cpu/copy/processes; patterns are the shell's. */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "conformance/scenario.h"
#include "os.h"
#include "support/cmocka_all.h"

#define MAX_SCENARIOS 64

#if defined(__SANITIZE_THREAD__)
#define SHADOW_MEMORY true /* gigabytes would take tens of gigabytes */
#else
#define SHADOW_MEMORY false
#endif

typedef struct variant {
    const char *name;
    const char *engine;
    bool processes, gigabytes;
    bool model;
    model_profile profile;
    uint64_t seed;
} variant;

static const variant variants[] = {
    {"mapped/threads", NULL, .gigabytes = true},
    {"mapped/processes", NULL, .processes = true},
    {"copy/threads", "copy", .gigabytes = true},
    {"copy/processes", "copy", .processes = true},
    {"mlx5/infiniband", "mlx5", .gigabytes = true, .model = true},
    {"mlx5/roce", "mlx5", .model = true, .profile = {.roce = true, .mtu = 1024}, .seed = 1},
};

static const variant *running;
static bool on_gpu;

static bool applies(const scenario *test)
{
    return (running->engine || !(test->traits & NEEDS_QUEUES)) &&
           (on_gpu || !(test->traits & NEEDS_GPU)) &&
           ((running->gigabytes && !SHADOW_MEMORY) || !(test->traits & NEEDS_GIGABYTES));
}

/* Shows that kernels drove the adapter, from the memory where the queues belong. */
static void check_counters(const scenario *test, const model_counters *counters)
{
    const uint64_t in_gpu_memory = on_gpu ? counters->qps_created : 0;
    assert_true(counters->qps_created > 0);
    assert_int_equal(counters->gpu_rings, in_gpu_memory);
    assert_int_equal(counters->gpu_records, in_gpu_memory);
    assert_int_equal(counters->gpu_cqs, in_gpu_memory);
    assert_int_equal(counters->doorbells > 0, !(test->traits & SENDS_NOTHING));
}

static void run_scenario(void **state)
{
    const scenario *test = *state;
    model_config model = {.adapters = test->nranks, .seed = running->seed};
    for (int adapter = 0; adapter < model.adapters; adapter++)
        model.profiles[adapter] = running->profile;
    const world setup = {.nranks = test->nranks,
                         .gpu = on_gpu,
                         .processes = running->processes,
                         .engine = running->engine,
                         .model = running->model ? &model : NULL,
                         .queue_depth = test->queue_depth,
                         .buffer_bytes = test->buffer_bytes};
    const int64_t started_ms = wb_now_ms();
    const world_outcome outcome = world_run(&setup, test->run);
    const model_counters *counters = &outcome.counters;
    print_message("             %lld ms", (long long)(wb_now_ms() - started_ms));
    if (running->model)
        print_message(", %llu doorbells, %llu of %llu rings in GPU memory",
                      (unsigned long long)counters->doorbells,
                      (unsigned long long)counters->gpu_rings,
                      (unsigned long long)counters->qps_created);
    print_message("\n");
    if (*outcome.failure)
        fail_msg("%s", outcome.failure);
    if (running->model)
        check_counters(test, counters);
}

static void skip_without_gpu(void **state)
{
    (void)state;
    print_message("This variant needs a GPU and a build with CUDA.\n");
    skip();
}

static int run_variant(const char *name, const char *wanted)
{
    static const scenario *const lists[] = {transfer_scenarios, order_scenarios, queue_scenarios,
                                            failure_scenarios};
    struct CMUnitTest tests[MAX_SCENARIOS] = {{.name = name, .test_func = skip_without_gpu}};
    size_t count = 0;
    print_message("\n%s\n", name);
    if (on_gpu && !world_has_gpu())
        return _cmocka_run_group_tests(name, tests, 1, NULL, NULL);
    for (size_t list = 0; list < WB_COUNT(lists); list++)
        for (const scenario *test = lists[list]; test->name; test++) {
            if (count == MAX_SCENARIOS)
                abort();
            if (applies(test) && fnmatch(wanted, test->name, FNM_EXTMATCH) == 0)
                tests[count++] =
                    (struct CMUnitTest){test->name, run_scenario, NULL, NULL, (void *)test};
        }
    if (!count)
        print_error("No scenario matches.\n");
    return !count || _cmocka_run_group_tests(name, tests, count, NULL, NULL);
}

/* In a process of its own: one that has used CUDA cannot fork ranks. */
static bool passes(const char *name, const char *wanted)
{
    if (on_gpu)
        world_has_gpu();
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0)
        exit(run_variant(name, wanted) != 0);
    int status = -1;
    waitpid(child, &status, 0);
    if (status != 0)
        print_error("FAILED: %s (wait status 0x%x)\n", name, status);
    return status == 0;
}

int main(int argc, char **argv)
{
    int ran = 0, failed = 0;
    for (int gpu = 0; gpu <= 1; gpu++)
        for (running = variants; running < variants + WB_COUNT(variants); running++) {
            char name[96];
            on_gpu = gpu;
            snprintf(name, sizeof name, "%s/%s", gpu ? "gpu" : "cpu", running->name);
            if (argc > 1 && fnmatch(argv[1], name, FNM_EXTMATCH) != 0)
                continue;
            ran++;
            failed += !passes(name, argc > 2 ? argv[2] : "*");
        }
    if (!ran)
        print_error("No variant matches.\n");
    return failed || !ran;
}
