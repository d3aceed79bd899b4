/* The conformance suite on physical adapters, and what its result says about the questions that no
 * model can answer. Ranks are threads of this host, so traffic loops back through its adapters. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "comm/comm.h"
#include "conformance/variants.h"
#include "rdma/port_choice.h"

typedef struct findings {
    bool no_port, patched_libc;
    bool started, kernels_ring, flushes_arrivals, strong_order;
    char text[WB_ERROR_BYTES]; /* the engine's summary, or why it did not start */
} findings;

static bool no_port_qualifies(const wb_options *options, bool mlx5_only)
{
    wb_settings settings;
    wb_port_list list;
    const wb_listed_port *port;
    wb_settings_load(options, &settings); /* a bad one leaves the others loaded */
    const bool none = wb_port_list_read(&settings, false, &list) != WB_OK ||
                      wb_port_for(&list, mlx5_only, "", 0, &port) != WB_OK;
    wb_port_list_free(&list);
    return none;
}

/* libfabric's default monitor overwrites the start of this function, among others. */
static char pristine_munmap[16];

static const void *munmap_code(void)
{
    return dlsym(RTLD_NEXT, "munmap");
}

static void start_and_look(world_rank *rank)
{
    const wb_status status = wb_comm_create(&rank->options, &rank->comm);
    findings *found = rank->setup->arg;
    if (rank->rank != 0)
        return;
    const wb_engine *engine = status == WB_OK ? rank->comm->engine : NULL;
    const uint32_t flags = engine ? engine->link_flags : WBI_LINK_CPU_DOORBELL;
    *found = (findings){.patched_libc =
                            memcmp(munmap_code(), pristine_munmap, sizeof pristine_munmap) != 0,
                        .started = engine != NULL,
                        .kernels_ring = !(flags & WBI_LINK_CPU_DOORBELL),
                        .flushes_arrivals = flags & WBI_LINK_FLUSH_ARRIVALS,
                        .strong_order = flags & WBI_LINK_STRONG_ORDER};
    snprintf(found->text, sizeof found->text, "%s", engine ? engine->summary : wb_last_error());
    found->no_port =
        !engine && no_port_qualifies(&rank->options, strcmp(rank->setup->engine, "mlx5") == 0);
}

static findings look(const char *engine, bool gpu, bool model)
{
    static const model_config adapters = {.adapters = 2};
    findings *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const world setup = {.nranks = 2,
                         .gpu = gpu,
                         .engine = engine,
                         .model = model ? &adapters : NULL,
                         .bare = true,
                         .arg = shared};
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        memcpy(pristine_munmap, munmap_code(), sizeof pristine_munmap);
        world_run(&setup, start_and_look);
        _exit(0);
    }
    waitpid(child, NULL, 0);
    const findings found = *shared;
    munmap(shared, sizeof *shared);
    return found;
}

typedef struct results {
    bool order, queues, errors, rest;
} results;

static pass mlx5_pass(const variant *on, bool gpu, bool cpu_doorbells)
{
    pass which = {on, gpu, cpu_doorbells, ""};
    snprintf(which.name, sizeof which.name, "%s/hardware/%s", gpu ? "gpu" : "cpu",
             cpu_doorbells ? "cpu-doorbell" : "gpu-doorbell");
    return which;
}

static bool run_mode(const variant *on, bool gpu, bool cpu_doorbells, results *so_far)
{
#define ORDER "*covers*|*after*|*implies*"
#define QUEUES "*posters*|*indices*"
#define ERRORS "*error_completion*"
    const pass which = mlx5_pass(on, gpu, cpu_doorbells);
    so_far->order &= pass_succeeds(which, "@(" ORDER ")");
    so_far->queues &= pass_succeeds(which, "@(" QUEUES ")");
    so_far->errors &= pass_succeeds(which, ERRORS);
    so_far->rest &= pass_succeeds(which, "!(" ORDER "|" QUEUES "|" ERRORS ")");
    return so_far->order && so_far->queues && so_far->errors && so_far->rest;
}

static void say(const char *question, const char *answer)
{
    printf("  %-44s %s\n", question, answer);
}

static void report(const findings *found, results seen, bool gpu)
{
    const char *const held = "no failure seen, which is evidence and not proof",
                      *const broke = "A SCENARIO FAILED";
    const char *const needs_gpu = "not settled: needs a GPU";
    printf("\nWhat this run settled, on %s:\n", found->text);
    say("Firmware accepts our commands", "yes");
    say("A GPU may map and ring the doorbell page", !gpu                  ? needs_gpu
                                                    : found->kernels_ring ? "yes"
                                                                          : "no");
    say("GPU-scope fences suffice for the adapter", !gpu || !found->kernels_ring
                                                        ? "not settled: needs a GPU that rings"
                                                    : seen.queues ? held
                                                                  : broke);
    say("Doorbells and records under load", seen.queues ? held : broke);
    say("A collapsed CQ shows an error's syndrome", seen.errors ? "yes" : broke);
    say("Signals stay behind their data", seen.order ? held : broke);
    say("  with relaxed-only keys",
        found->strong_order ? "so it ran" : "not settled: this firmware has strict keys");
    say("  on a GPU that needs the arrival flush",
        found->flushes_arrivals ? "so it ran" : "not settled: not needed here");
    say("Atomics and every other call", seen.rest ? "passed" : broke);
    say("GPU memory can be registered", gpu ? "yes" : needs_gpu);
    say("Switches, routing, congestion", "not settled: run `warpbell check` across hosts");
    say("Speed", "not settled: see `warpbell check`");
}

static bool mlx5_passes(const findings *found, bool gpu, bool model, const char *pattern)
{
    const variant on = {"hardware", "mlx5", .gigabytes = !model, .model = model, .in_order = true};
    if (pattern) { /* a part of the suite settles nothing, so there is no report */
        const bool rung =
            !found->kernels_ring || pass_succeeds(mlx5_pass(&on, gpu, false), pattern);
        return pass_succeeds(mlx5_pass(&on, gpu, true), pattern) && rung;
    }
    results seen = {true, true, true, true};
    if (found->kernels_ring)
        run_mode(&on, gpu, false, &seen);
    const bool passed = run_mode(&on, gpu, true, &seen);
    report(found, seen, gpu);
    return passed;
}

/* The model has variants of its own for the rest. */
static bool verbs_passes(bool gpu, bool model, const char *pattern)
{
    const variant on = {"hardware", "verbs", .gigabytes = !model, .model = model, .in_order = true};
    pass which = {&on, gpu, false, ""};
    snprintf(which.name, sizeof which.name, "%s/hardware/verbs", gpu ? "gpu" : "cpu");
    return pass_succeeds(which, pattern ? pattern : model ? ERRORS : "*");
}

static const char *text_of(const findings *found)
{
    return *found->text ? found->text : "the ranks ended without a result";
}

static const char *verdict_on(const findings *found, bool passed)
{
    return !found->started ? "DID NOT START" : passed ? "passed" : "FAILED A SCENARIO";
}

/* Another maker's adapter has only the verbs engine to pass, and a ConnectX has both. */
int hardware_main(bool model, const char *pattern)
{
    const bool gpu = world_has_gpu();
    const findings mlx5 = look("mlx5", gpu, model), verbs = look("verbs", gpu, model);
    if (!mlx5.started && !verbs.started) {
        fprintf(stderr, "%s: %s\n%s\n",
                verbs.no_port ? "There is no adapter to test"
                              : "The engine did not start on the adapter",
                text_of(&mlx5), text_of(&verbs));
        return 1;
    }
    const bool verbs_passed = verbs.started && verbs_passes(gpu, model, pattern);
    const bool mlx5_passed = mlx5.started && mlx5_passes(&mlx5, gpu, model, pattern);
    if (!mlx5.started)
        printf("\nThe mlx5 engine DID NOT START: %s\n", text_of(&mlx5));
    printf("\nThe verbs engine %s: %s\n", verdict_on(&verbs, verbs_passed), text_of(&verbs));
    return !verbs_passed || (!mlx5_passed && !mlx5.no_port);
}

int hardware_fabric_main(const char *pattern)
{
    const variant on = {"hardware", "fabric", .gigabytes = true};
    pass which = {&on, world_has_gpu(), false, ""};
    snprintf(which.name, sizeof which.name, "%s/hardware/fabric", which.gpu ? "gpu" : "cpu");
    const findings fabric = look("fabric", which.gpu, false);
    if (fabric.patched_libc) {
        printf("The fabric engine PATCHED LIBC, which can crash other threads: %s\n", fabric.text);
        return 1;
    }
    const bool passed = fabric.started && pass_succeeds(which, pattern ? pattern : "*");
    printf("\nThe fabric engine %s: %s\n", verdict_on(&fabric, passed), text_of(&fabric));
    return !passed;
}
