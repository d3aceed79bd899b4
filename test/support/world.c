#include "support/world.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "engine/proxy/proxy.h"
#include "support/address_handles.h"
#include "support/boundary.h"
#include "support/crashes.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"
#endif

enum { HANG_SECONDS = 240 };
#ifdef __SANITIZE_THREAD__ /* which makes the longest scenarios ten times as long */
enum { USUAL_DEADLINE_MS = 80000 };
#else
enum { USUAL_DEADLINE_MS = 20000 };
#endif

/* Shared with forked ranks. */
typedef struct shared_state {
    atomic_bool has_id;
    atomic_size_t failure_bytes;
    char failure[sizeof((world_outcome *)0)->failure];
    wb_id id;
    model_counters at_start;
    atomic_int cpu_doorbell_ranks;
    atomic_int meetings[WORLD_MAX_RANKS];
    atomic_bool meant_to_die[WORLD_MAX_RANKS];
} shared_state;

typedef struct rank_state {
    world_rank rank;
    void (*rank_main)(world_rank *rank);

    jmp_buf way_out;
    pthread_t thread;
    pid_t process;
    char texts[3][32];
    bool engine_paused;
} rank_state;

static shared_state *shared;
static _Thread_local rank_state *current;

static int deadline_ms(void)
{
    const char *chosen = getenv("TEST_DEADLINE_MS"); /* for an emulated machine */
    return chosen ? (int)strtol(chosen, NULL, 10) : USUAL_DEADLINE_MS;
}

/* Every rank's, because the first to notice is often not the cause. */
static void record(const char *failure)
{
    const size_t length = strlen(failure),
                 at = atomic_fetch_add(&shared->failure_bytes, length + 1);
    if (at + length + 1 < sizeof shared->failure) {
        memcpy(shared->failure + at, failure, length);
        shared->failure[at + length] = '\n';
    }
}

void world_fail(const char *file, int line, const char *format, ...)
{
    char failure[sizeof shared->failure / 2];
    const int used =
        snprintf(failure, sizeof failure, "%s:%d: rank %d: ", file, line, current->rank.rank);
    va_list args;
    va_start(args, format);
    vsnprintf(failure + used, sizeof failure - (size_t)used, format, args);
    va_end(args);
    record(failure);
    longjmp(current->way_out, 1);
}

void world_expect_status(const char *file, int line, const char *call, wb_status got,
                         wb_status wanted, const char *words)
{
    if (got != wanted)
        world_fail(file, line, "%s gave %s, not %s: %s", call, wb_status_name(got),
                   wb_status_name(wanted), wb_last_error());
    if (!strstr(wb_last_error(), words))
        world_fail(file, line, "%s: \"%s\" does not contain \"%s\"", call, wb_last_error(), words);
}

bool world_keep_waiting(int64_t *started_ms)
{
    if (!*started_ms)
        *started_ms = wb_now_ms();
    wb_sleep_us(200);
    return wb_now_ms() - *started_ms < deadline_ms() && !shared->failure_bytes;
}

void world_meet(world_rank *rank)
{
    const int meeting = ++shared->meetings[rank->rank];
    for (int other = 0; other < rank->nranks; other++)
        expect_eventually(shared->meetings[other] >= meeting);
}

void world_die(world_rank *rank)
{
    shared->meant_to_die[rank->rank] = true;
    shared->meetings[rank->rank] = INT32_MAX;
    raise(SIGKILL);
    abort();
}

void world_add_setting(world_rank *rank, const char *setting)
{
    const size_t name_length = strcspn(setting, "=") + 1;
    size_t at = 0;
    while (rank->settings[at] && strncmp(rank->settings[at], setting, name_length) != 0)
        at++;
    expect(at + 1 < WB_COUNT(rank->settings));
    rank->settings[at] = setting;
}

bool world_has_cpu_doorbell(const world_rank *rank)
{
    return rank->comm->engine && rank->comm->engine->link_flags & WBI_LINK_CPU_DOORBELL;
}

bool world_has_two_adapters(const world_rank *rank)
{
    return rank->comm->engine && rank->comm->engine->has_two_adapters;
}

bool world_use_fabric_handles(world_rank *rank)
{
    wb_platform *platform = &rank->comm->job.platform;
    wb_mapping trial;
    platform->uses_fabric_handles = true;
    wb_comm_enter(rank->comm);
    platform->uses_fabric_handles = platform->ops->allocate(platform, 1, &trial) == WB_OK;
    if (platform->uses_fabric_handles)
        platform->ops->unmap(&trial);
    wb_comm_leave(rank->comm);
    return platform->uses_fabric_handles;
}

void world_copy(world_rank *rank, void *to, const void *from, size_t bytes)
{
    const wb_platform *platform = &rank->comm->job.platform;
    wb_comm_enter(rank->comm);
    const wb_status status = platform->ops->copy(platform, to, from, bytes);
    wb_comm_leave(rank->comm);
    expect_ok(status);
}

static int adapter_of(const world_rank *rank, int nth)
{
    return (rank->setup->two_adapters ? 2 * rank->rank + nth : rank->rank) %
           rank->setup->model->adapters;
}

void world_pause_engine(world_rank *rank, bool paused)
{
    rank_state *state = (rank_state *)rank;
    if (state->engine_paused == paused)
        return;
    state->engine_paused = paused;
    wb_engine *engine = rank->comm->engine;
    if (engine->ops == &wb_mlx5_engine && rank->setup->model)
        for (int nth = 0; nth <= rank->setup->two_adapters; nth++)
            model_pause(adapter_of(rank, nth), paused);
    else
        (paused ? wb_poller_pause : wb_poller_resume)(&((wb_proxy *)engine)->poller);
}

bool world_step_proxy(world_rank *rank)
{
    const wb_poller *poller = &((wb_proxy *)rank->comm->engine)->poller;
    expect(((rank_state *)rank)->engine_paused);
    return poller->sweep(poller->arg);
}

void world_drain(world_rank *rank)
{
    wb_comm_enter(rank->comm);
    const wb_status status = wb_context_drain(&rank->comm->context, deadline_ms());
    wb_comm_leave(rank->comm);
    expect_ok(status);
}

static uint64_t read_cursor(world_rank *rank, int peer, int channel)
{
    const wb_context *context = &rank->comm->context;
    const wbi_route_entry *route = &context->routes[wb_context_route(context, peer, channel)];
    uint64_t cursor = 0;
    world_copy(rank, &cursor, &route->cursor, sizeof cursor);
    return cursor;
}

uint32_t world_pending_slots(world_rank *rank, int peer, int channel)
{
    return (uint32_t)read_cursor(rank, peer, channel);
}

uint32_t world_posted_slots(world_rank *rank, int peer, int channel)
{
    return (uint32_t)(read_cursor(rank, peer, channel) >> 32) - WBI_FIRST_INDEX;
}

/* Ranks take the GPUs in turn. Each makes its own current, as a program does with cudaSetDevice. */
static int take_gpu(const world_rank *rank)
{
    int device = 0;
#ifdef WB_CUDA
    int count;
    CUcontext context;
    expect_ok(wb_cuda_load());
    expect_ok(WB_CUDA_CALL(cuDeviceGetCount, &count));
    device = rank->setup->one_gpu ? 0 : rank->rank % count;
    expect_ok(WB_CUDA_CALL(cuDevicePrimaryCtxRetain, &context, device));
    expect_ok(WB_CUDA_CALL(cuCtxPushCurrent, context));
#endif
    (void)rank;
    return device;
}

static void prepare_options(rank_state *state)
{
    world_rank *rank = &state->rank;
    const world *setup = rank->setup;
    if (rank->rank == 0) {
        expect_ok(wb_id_create(&shared->id));
        shared->has_id = true;
    }
    expect_eventually(shared->has_id);
    rank->options = (wb_options)WB_OPTIONS_INIT;
    rank->options.rank = rank->rank;
    rank->options.nranks = rank->nranks;
    rank->options.device = setup->gpu ? take_gpu(rank) : WB_DEVICE_CPU;
    rank->options.max_ranks = setup->max_ranks;
    rank->options.channels = setup->channels;
    rank->options.queue_depth = setup->queue_depth;
    rank->options.timeout_ms = deadline_ms();
    rank->options.id = &shared->id;
    rank->options.settings = rank->settings;

    world_add_setting(rank, "WB_LINK_TIMEOUT_MS=20000");
    world_add_setting(rank, setup->engine && !setup->hosts ? "WB_P2P=0" : "WB_P2P=1");
    snprintf(state->texts[0], sizeof state->texts[0], "WB_ENGINE=%s",
             setup->engine ? setup->engine : "auto");
    world_add_setting(rank, state->texts[0]);
    if (setup->hosts) {
        snprintf(state->texts[1], sizeof state->texts[1], "WB_HOST_ID=%c",
                 setup->hosts[rank->rank]);
        world_add_setting(rank, state->texts[1]);
    }
    if (setup->model && setup->model->adapters) {
        snprintf(state->texts[2], sizeof state->texts[2], "WB_HCA==mlx5_%d,mlx5_%d",
                 adapter_of(rank, 0), adapter_of(rank, 1));
        world_add_setting(rank, state->texts[2]);
        if (setup->two_adapters) /* the model's adapters are not near any GPU */
            world_add_setting(rank, "WB_ADAPTERS=2");
    }
    for (int i = 0; i < WORLD_MAX_SETTINGS && setup->settings[i]; i++)
        world_add_setting(rank, setup->settings[i]);
}

static bool nothing_is_stranded(const world_rank *rank)
{
    const model_stranded first = model_find_stranded(adapter_of(rank, 0)),
                         second = model_find_stranded(adapter_of(rank, 1));
    return !first.unrung && !first.unsignalled && !second.unrung && !second.unsignalled;
}

static void *run_rank(void *arg)
{
    current = arg;
    world_rank *rank = &current->rank;
    if (setjmp(current->way_out) == 0) {
        prepare_options(current);
        boundary_refuse_doorbells(rank->setup->unmappable_doorbells >> rank->rank & 1);
        if (!rank->setup->bare) {
            expect_ok(wb_comm_create(&rank->options, &rank->comm));
            if (rank->setup->buffer_bytes)
                expect_ok(wb_alloc(rank->comm, rank->setup->buffer_bytes, &rank->buffer));
            if (rank->setup->model) {
                if (rank->rank == 0)
                    shared->at_start = model_read_counters(-1);
                world_meet(rank);
            }
            shared->cpu_doorbell_ranks += world_has_cpu_doorbell(rank);
        }
        current->rank_main(rank);
        if (rank->setup->model && rank->setup->model->adapters < rank->nranks && !rank->setup->bare)
            world_meet(rank); /* the search below reads the rings of all who share the adapter */
        if (rank->setup->model && !rank->setup->bare && rank->comm &&
            wb_comm_status(rank->comm) == WB_OK)
            expect_eventually(nothing_is_stranded(rank));
        world_meet(rank); /* so that no rank sees another leave */
    } else if (rank->comm) {
        wb_comm_abort(rank->comm);
    }
    shared->meetings[rank->rank] = INT32_MAX;
    if (rank->launcher)
        rank->close_launcher(rank);
    if (rank->comm)
        world_pause_engine(rank, false);
    wb_comm_destroy(rank->comm);
    return NULL;
}

static void start_rank(rank_state *state)
{
    if (!state->rank.setup->processes) {
        pthread_create(&state->thread, NULL, run_rank, state);
        return;
    }
    fflush(NULL);
    state->process = fork();
    if (state->process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_rank(state);
        exit(0);
    }
}

static void finish_rank(const rank_state *state)
{
    if (!state->rank.setup->processes) {
        pthread_join(state->thread, NULL);
        return;
    }
    int status = -1;
    waitpid(state->process, &status, 0);
    if (status != 0 && !shared->meant_to_die[state->rank.rank]) {
        char failure[64];
        snprintf(failure, sizeof failure, "rank %d ended with wait status 0x%x", state->rank.rank,
                 status);
        record(failure);
    }
}

static void check_model(world_outcome *outcome)
{
    outcome->counters = model_read_counters(-1);
    outcome->at_start = shared->at_start;
    outcome->cpu_doorbell_ranks = shared->cpu_doorbell_ranks;
    if (model_trap_count())
        record(model_first_trap());
    if (outcome->counters.live_objects)
        record("objects are left in the model adapter");
}

world_outcome world_run(const world *setup, void (*rank_main)(world_rank *rank))
{
    static rank_state states[WORLD_MAX_RANKS];
    world_outcome outcome = {0};
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    setenv("WB_IFNAME", "lo", 1);
    if (!setup->processes && setup->nranks > 1) { /* as wb_comm_create tells threads on one GPU */
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
        setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    }
    alarm(HANG_SECONDS);
    crashes_report();
    if (setup->model) {
        model_start(setup->model);
        address_handles_take_turns();
        boundary_install(setup->gpu, setup->model->profiles[0].unordered_gpu_writes);
    }
    for (int rank = 0; rank < setup->nranks; rank++) {
        states[rank] = (rank_state){.rank = {.setup = setup, .rank = rank, .nranks = setup->nranks},
                                    .rank_main = rank_main};
        start_rank(&states[rank]);
    }
    for (int rank = 0; rank < setup->nranks; rank++)
        finish_rank(&states[rank]);
    if (setup->model) {
        check_model(&outcome);
        boundary_remove();
        model_stop();
    }
    alarm(0);
    memcpy(outcome.failure, shared->failure, sizeof outcome.failure);
    munmap(shared, sizeof *shared);
    return outcome;
}

bool world_has_gpu(void)
{
    static int known = -1;
    if (known < 0) {
        fflush(NULL);
        const pid_t child = fork();
        if (child == 0) {
            wb_platform platform;
            _exit(wb_platform_open(0, 0, &platform) != WB_OK);
        }
        int status = -1;
        waitpid(child, &status, 0);
        known = status == 0;
    }
    return known;
}
