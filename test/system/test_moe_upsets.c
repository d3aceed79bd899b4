/* Ranks are stopped, woken, killed, stalled and masked at random instants, through MoE layers,
 * resets and barriers. After every receive, a rank's arrays must be right by the ranks that its
 * mask names. Half of the runs have large batches, all layouts, and relays where hosts allow. Ranks
 * on a GPU are threads, and so sleep between calls where others are stopped, and are not killed.
 *
 * test_moe_upsets [RUNS [SEED]]. Run n uses SEED + n, so `test_moe_upsets 1 N` repeats the plan of
 * seed N. */
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <warpbell/device.h>

#include "../../lib/moe/moe.h"
#include "base/os.h"
#include "moe/moe_mixes.h"
#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/seeded_runs.h"
#include "support/worlds.h"

enum { MAX_RANKS = 5, STEPS = 40, TOP_K = 4, HIDDEN = 1024, TOKENS = 12 };
enum { RING_HIDDEN = 256, SMALL_TOKENS = 20, LARGE_TOKENS = 60, RING_BYTES = 60000 };

/* Stops last up to a few MoE deadlines, and now and then longer than the communicator's. */
enum { MOE_DEADLINE_US = 20000, COMM_DEADLINE_MS = 400, LONGEST_AIM_NS = 300000 };

typedef enum call {
    DISPATCH_SEND,
    DISPATCH_RECEIVE,
    COMBINE_SEND,
    COMBINE_RECEIVE,
    RESET,
    BARRIER,
    CALLS
} call;

/* Shared with the ranks. */
typedef struct job {
    uint64_t seed;
    atomic_bool has_death;
    atomic_int processes[MAX_RANKS]; /* 0 between runs */
    _Atomic uint64_t barriers_entered[MAX_RANKS];
    _Atomic uint64_t stops, stalls, kills, masks, resets, failed_resets, barriers, failed_barriers;
    _Atomic uint64_t whole_sums, shrunk_sums, failed_sums;
    _Atomic uint64_t large_batches, blanked_senders, failed_relays;
} job;

typedef struct member {
    moe_rank self;
    job *job;
    wb_team team;
    uint64_t common, own; /* random states; the first is the same on all ranks */
    unsigned chosen;      /* the ranks that this one has masked itself */
    timer_t stop, wake, death;
    int64_t last_ns[CALLS];
    uint64_t barriers;
    bool relay_failed;  /* in this layer */
    bool fuses;         /* in this layer: each call launches both halves, when the receive is due */
    int stalled_layers; /* for which this rank's engine stays paused */
} member;

static seeded_runs runs = {.count = 16, .first_seed = 1};
static member *dying;

static void die(int signal_number)
{
    (void)signal_number;
    dying->job->has_death = true;
    dying->job->kills++;
    world_die(dying->self.rank); /* NOLINT(bugprone-signal-handler): it only raises SIGKILL */
}

static timer_t timer_for(int signal_number)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal_number};
    timer_t timer;
    expect(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    return timer;
}

static void arm(timer_t timer, int64_t ns)
{
    const struct itimerspec when = {.it_value = {ns / 1000000000, ns % 1000000000}};
    expect(timer_settime(timer, 0, &when, NULL) == 0);
}

/* The rank's own timers upset it, since only they can aim within a call of some microseconds. */
static void maybe_upset(member *m, call next)
{
    const uint64_t dice = draw(&m->own, 2000);
    const int64_t aim_ns = 1 + m->last_ns[next] * (int64_t)draw(&m->own, 1000) / 1000;
    const int64_t stop_us =
        (int64_t)draw(&m->own, next >= RESET ? 2000 * COMM_DEADLINE_MS : 4 * MOE_DEADLINE_US);
    const int peer = (int)draw(&m->own, (uint64_t)m->self.shape.nranks);
    const bool on_gpu = m->self.rank->setup->gpu;
    if (dice == 0 && !on_gpu) {
        arm(m->death, aim_ns);
    } else if (dice < 10 && peer != m->self.shape.rank) {
        moe_mask(&m->self, peer);
        m->chosen |= 1u << peer;
        m->job->masks++;
    } else if (dice <
               (next == COMBINE_SEND || (next == DISPATCH_SEND && m->self.shape.rows) ? 120 : 40)) {
        m->job->stops++;
        if (on_gpu) {
            wb_sleep_us((long)stop_us);
            return;
        }
        arm(m->wake, aim_ns + 1000 * stop_us);
        arm(m->stop, aim_ns);
    }
}

static wb_status make_call(member *m, call next, moe_exchange *one)
{
    if (m->fuses && (next == DISPATCH_SEND || next == COMBINE_SEND))
        return WB_OK;
    maybe_upset(m, m->fuses && next < RESET ? next - 1 : next);
    const uint64_t started = wb_clock_ns();
    const wb_moe_phases half = m->fuses ? WB_MOE_BOTH : next % 2 ? WB_MOE_RECEIVE : WB_MOE_SEND;
    const wb_status status = next == BARRIER        ? wb_barrier(m->team, WB_THREAD)
                             : next == RESET        ? wb_moe_reset(m->self.moe, m->self.stream)
                             : next >= COMBINE_SEND ? moe_combine(one, half)
                                                    : moe_dispatch(one, half);
    const int64_t took_ns = (int64_t)(wb_clock_ns() - started);
    m->last_ns[next] = took_ns < LONGEST_AIM_NS ? took_ns : LONGEST_AIM_NS;
    return status;
}

/* A bit for each rank that has a word set in the mask, or in the `nth` such array behind it. */
static unsigned read_ranks(member *m, int nth)
{
    const int nranks = m->self.shape.nranks;
    int32_t words[MAX_RANKS];
    unsigned ranks = 0;
    kernels_finish(m->self.rank);
    world_copy(m->self.rank, words, wb_moe_mask(m->self.moe) + nth * nranks,
               (size_t)nranks * sizeof *words);
    for (int rank = 0; rank < nranks; rank++)
        ranks |= (unsigned)(words[rank] != 0) << rank;
    return ranks;
}

/* A rank that is masked against the caller's will must be an error, and nothing else may be. */
static unsigned read_mask(member *m, unsigned *missing)
{
    const unsigned mask = read_ranks(m, 0);
    *missing = m->self.shape.config.shrink ? 0 : mask & ~m->chosen;
    expect_error(wb_moe_poll(m->self.moe), *missing ? WB_ERR_PEER : WB_OK, "");
    expect_error(moe_status(&m->self), mask ? WB_ERR_PEER : WB_OK, "");
    expect((mask & m->chosen) == m->chosen);
    return mask;
}

/* The experts' results are worked out anew for the rows that must have come. */
static void check_rows(member *m, moe_exchange *one)
{
    if (one->batch.masked | one->batch.blanked | one->batch.zeroed) {
        reference_prepare(&m->self.shape, &one->batch, &one->seen, &one->wanted);
        world_copy(m->self.rank, one->own.expert_x, one->seen.expert_x,
                   (size_t)((char *)one->own.recv_x - (char *)one->own.expert_x));
    }
    moe_check_dispatched(one);
}

static void receive_rows(member *m, moe_exchange *one)
{
    expect_ok(make_call(m, DISPATCH_RECEIVE, one));
    one->batch.masked = read_mask(m, &one->batch.missing);
    check_rows(m, one);
}

static void receive_sums(member *m, moe_exchange *one)
{
    expect_ok(make_call(m, COMBINE_RECEIVE, one));
    one->batch.masked_late = read_mask(m, &one->batch.missing);
    moe_check_combined(one);
    ++*(one->batch.missing       ? &m->job->failed_sums
        : one->batch.masked_late ? &m->job->shrunk_sums
                                 : &m->job->whole_sums);
}

/* One or two batches. The pauses give late writes time to land on rows that wait to be read. */
static void run_layer(member *m)
{
    moe_exchange *all = m->self.exchanges, *end = all + 1 + draw(&m->common, 2);
    m->fuses = draw(&m->own, 2);
    for (moe_exchange *one = all; one < end; one++) {
        moe_batch batch = {.tokens = TOKENS, .timeout_us = MOE_DEADLINE_US};
        batch.timeout_us *= draw(&m->own, 3) ? 1 : 8; /* so that a masked rank may still wait */
        batch.seed = draw(&m->common, UINT32_MAX);
        batch.format = (wb_moe_format)(batch.seed % 4);
        batch.routing = (moe_routing)draw(&m->common, ROUTE_WITH_REPEATS + 1);
        batch.tokens /= batch.routing == ROUTE_WITH_REPEATS ? 2 : 1;
        batch.ragged = draw(&m->common, 4) == 0;
        moe_load(one, batch);
        expect_ok(make_call(m, DISPATCH_SEND, one));
    }
    for (moe_exchange *one = all; one < end; one++) {
        receive_rows(m, one);
        expect_ok(make_call(m, COMBINE_SEND, one));
    }
    wb_sleep_us((long)draw(&m->own, 4000));
    for (moe_exchange *one = all; one < end; one++)
        receive_sums(m, one);
}

/* As read_mask, but a relay may have failed too. */
static unsigned read_failures(member *m, unsigned *missing)
{
    kernels_finish(m->self.rank);
    if (wb_moe_poll(m->self.moe) == WB_ERR_PEER && strstr(wb_last_error(), "a relay failed")) {
        expect(m->self.rank->setup->hosts);
        expect_error(moe_status(&m->self), WB_ERR_PEER, "a relay failed");
        m->relay_failed = true;
        m->job->failed_relays++;
    }
    return read_mask(m, missing);
}

/* A row that the dispatch gave to `sender`, or -1. */
static int64_t some_row_of(const moe_exchange *one, int sender)
{
    const moe_shape view = reference_view(&one->owner->shape, &one->batch);
    const int32_t *ends = one->seen.rank_end;
    if (one->batch.shape.layout == WB_MOE_BY_RANK)
        return ends[sender] > (sender ? ends[sender - 1] : 0) ? ends[sender] - 1 : -1;
    const int64_t padded =
        one->batch.shape.layout == WB_MOE_PADDED ? view.nranks * view.config.max_tokens : 0;
    for (int expert = 0; expert < reference_local_experts(&view); expert++) {
        const int64_t range = one->seen.layout_range[expert * view.nranks + sender];
        if ((int32_t)range)
            return expert * padded + (range >> 32);
    }
    return -1;
}

/* A failure may meet a streamed dispatch halfway. So a masked sender's rows are absent, whole or
 * blank, and those behind a failed relay may be blank. They are zero only by the caller's choice.
 */
static void receive_streamed_rows(member *m, moe_exchange *one)
{
    moe_batch *batch = &one->batch;
    unsigned missing;
    expect_ok(make_call(m, DISPATCH_RECEIVE, one));
    const unsigned mask = read_failures(m, &missing);
    world_copy(m->self.rank, one->seen.base, one->own.base, one->own.bytes);
    for (int sender = 0; sender < m->self.shape.nranks; sender++) {
        const int64_t row = some_row_of(one, sender);
        if (row < 0)
            batch->masked |= mask & 1u << sender;
        else if (one->seen.src_info[row] < 0)
            *(one->seen.recv_x[row * reference_row_bytes(&m->self.shape, batch)]
                  ? &batch->blanked
                  : &batch->zeroed) |= 1u << sender;
    }
    expect(!(batch->zeroed & ~(mask & ~missing)));
    expect(m->relay_failed || !(batch->blanked & ~(m->self.shape.config.shrink ? 0 : mask)));
    m->job->blanked_senders += (uint64_t)__builtin_popcount(batch->blanked | batch->zeroed);
    check_rows(m, one);
}

/* A rank that was masked beforehand is in no sum. One that is masked meanwhile may be in some. */
static void combine_streamed_rows(member *m, moe_exchange *one)
{
    moe_batch *batch = &one->batch;
    unsigned missing;
    const unsigned before = read_failures(m, &missing), chosen_before = m->chosen;
    expect_ok(make_call(m, COMBINE_SEND, one));
    wb_sleep_us((long)draw(&m->own, 2000));
    expect_ok(make_call(m, COMBINE_RECEIVE, one));
    const unsigned mask = read_failures(m, &missing);
    batch->masked_late = before;
    batch->missing = before & missing;
    batch->maybe_out = mask & ~missing;
    batch->maybe_nan = m->relay_failed               ? ~0u
                       : m->self.shape.config.shrink ? 0
                                                     : mask & ~chosen_before;
    moe_check_combined(one);
    ++*(missing || m->relay_failed ? &m->job->failed_sums
        : mask                     ? &m->job->shrunk_sums
                                   : &m->job->whole_sums);
}

/* One or two batches of any kind, and then perhaps the first one's backward pass. */
static void run_streamed_layer(member *m)
{
    moe_exchange *all = m->self.exchanges, *end = all + 1 + draw(&m->common, 2);
    m->relay_failed = false;
    m->fuses = end == all + 1 && draw(&m->own, 2);
    for (moe_exchange *one = all; one < end; one++) {
        const int bound = draw(&m->common, 3) ? LARGE_TOKENS : SMALL_TOKENS;
        moe_batch batch = moe_mixed_batch(&m->self.shape, draw(&m->common, UINT32_MAX), bound);
        batch.no_optional_outputs = false;
        batch.timeout_us = draw(&m->own, 3) ? MOE_DEADLINE_US : 8 * MOE_DEADLINE_US;
        m->job->large_batches += bound == LARGE_TOKENS;
        moe_load(one, batch);
        expect_ok(make_call(m, DISPATCH_SEND, one));
    }
    for (moe_exchange *one = all; one < end; one++)
        receive_streamed_rows(m, one);
    const moe_batch first = all->batch;
    for (moe_exchange *one = all; one < end; one++)
        combine_streamed_rows(m, one);
    if (draw(&m->common, 3))
        return;
    moe_batch replay = moe_replay_of(first);
    replay.blanked = replay.zeroed = 0;
    moe_load(all, replay);
    expect_ok(make_call(m, DISPATCH_SEND, all));
    receive_streamed_rows(m, all);
    combine_streamed_rows(m, all);
}

/* The rank runs on while its puts stay in their queues. */
static void maybe_stall(member *m, bool in_layer)
{
    world_rank *rank = m->self.rank;
    if (!rank->setup->engine)
        return;
    m->stalled_layers = in_layer && m->stalled_layers ? m->stalled_layers - 1 : 0;
    if (draw(&m->own, 60) == 0 && in_layer) {
        m->stalled_layers = 3;
        m->job->stalls++;
    }
    world_pause_engine(rank, m->stalled_layers != 0);
}

/* A stop may outlast a deadline, but only a death makes a rank lost. */
static void expect_excuse(const member *m, wb_status status)
{
    if (status != WB_ERR_TIMEOUT)
        expect_error(status, m->job->has_death ? WB_ERR_PEER : WB_OK, "");
}

static void reset(member *m)
{
    const wb_status status = make_call(m, RESET, NULL);
    ++*(status ? &m->job->failed_resets : &m->job->resets);
    if (status != WB_OK)
        expect_excuse(m, status);
    /* One that fails after its first step leaves every rank given up. */
    m->chosen &= status == WB_OK ? 0 : ~read_ranks(m, 1);
}

static void meet(member *m)
{
    const world_rank *rank = m->self.rank;
    const uint64_t number = ++m->barriers;
    m->job->barriers_entered[rank->rank] = number;
    for (int peer = 0; peer < rank->nranks; peer++)
        wb_put64(wb_link_to(wb_comm_ctx(rank->comm), peer, 1),
                 wb_at(rank->buffer, 8 * (size_t)rank->rank), number);
    wb_status status = make_call(m, BARRIER, NULL);
    expect_eventually(status != WB_ERR_TIMEOUT ||
                      (status = wb_barrier(m->team, WB_THREAD)) != WB_ERR_TIMEOUT);
    ++*(status ? &m->job->failed_barriers : &m->job->barriers);
    if (status != WB_OK)
        expect_excuse(m, status);
    const uint64_t *words = wb_buffer_ptr(rank->comm, rank->buffer);
    for (int peer = 0; status == WB_OK && peer < rank->nranks; peer++)
        expect(m->job->barriers_entered[peer] >= number && wb_load64(&words[peer]) >= number);
}

static void live(world_rank *rank)
{
    member m = {.job = rank->setup->arg};
    m.common = m.job->seed << 8;
    m.own = m.common + 1 + (uint64_t)rank->rank;
    const bool streams = m.job->seed / 4 % 2;
    wb_moe_config config = moe_config_of(2 * rank->nranks, TOP_K, streams ? RING_HIDDEN : HIDDEN,
                                         streams ? LARGE_TOKENS : TOKENS);
    config.shrink = (int)draw(&m.own, 2);
    config.small_tokens = SMALL_TOKENS;
    config.ring_bytes = RING_BYTES;
    moe_open_for_rows(&m.self, rank, config, 2,
                      streams ? moe_rows_for_mixes(&config, rank->nranks, LARGE_TOKENS) : 0);
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &m.team));
    expect_ok(wb_comm_set_timeouts(rank->comm, COMM_DEADLINE_MS, 0));
    m.self.moe->launcher.sms = 1 + (unsigned)draw(&m.own, 4); /* blocks, which may disagree */
    const bool on_cpu = !rank->setup->gpu;
    if (on_cpu) {
        m.job->processes[rank->rank] = getpid();
        dying = &m;
        signal(SIGUSR1, die);
    }
    m.stop = timer_for(SIGSTOP), m.wake = timer_for(SIGCONT), m.death = timer_for(SIGUSR1);
    world_meet(rank);
    for (int step = 0; step < STEPS; step++) {
        const uint64_t dice = draw(&m.common, 16);
        maybe_stall(&m, dice < 12);
        (dice >= 15 && on_cpu ? meet
         : dice >= 12         ? reset
         : streams            ? run_streamed_layer
                              : run_layer)(&m);
    }
    maybe_stall(&m, false);
    signal(SIGUSR1, SIG_IGN);
    arm(m.stop, 0);
    /* At exit LeakSanitizer stops the process, and waits for ever if a SIGCONT cancels that. */
    arm(m.wake, 0);
    m.job->processes[rank->rank] = 0;
    world_meet(rank);
    moe_release_arrays(&m.self);
    wb_moe_abandon(m.self.moe); /* after a collective call has timed out, others may fail too */
}

static world world_for(uint64_t seed)
{
    static const world routes[] = {
        {0},
        {.engine = "copy"},
        {.engine = "copy", .hosts = "aabba", .settings = {"WB_CHAOS=1"}},
#ifdef WB_LIBFABRIC
        {.engine = "fabric", .hosts = "abacc"},
#endif
    };
    world setup = routes[PROXIES_IN_PROCESSES ? seed % WB_COUNT(routes) : 0];
    setup.nranks = 3 + (int)draw(&seed, MAX_RANKS - 2);
    setup.processes = true;
    setup.buffer_bytes = 8 * MAX_RANKS;
    return setup;
}

/* For a rank whose own waking came just before its stop. */
static pid_t start_waker(job *all)
{
    const pid_t waker = fork();
    assert_true(waker >= 0);
    if (waker)
        return waker;
    for (prctl(PR_SET_PDEATHSIG, SIGKILL);; sleep(2))
        for (int rank = 0; rank < MAX_RANKS; rank++) {
            const pid_t process = all->processes[rank];
            if (process)
                kill(process, SIGCONT);
        }
}

static void run_plans(bool on_gpu)
{
    job *all = mmap(NULL, sizeof *all, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(all != MAP_FAILED);
    const pid_t waker = start_waker(all);
    for (uint64_t run = 0; run < runs.count; run++) {
        all->seed = runs.first_seed + run;
        all->has_death = false;
        memset(all->barriers_entered, 0, sizeof all->barriers_entered);
        world setup = world_for(all->seed);
        setup.arg = all;
        if (on_gpu) {
            setup.processes = false;
            assert_world_on_gpu(setup, live);
            continue;
        }
        const world_outcome outcome = world_run(&setup, live);
        for (int rank = 0; rank < MAX_RANKS; rank++)
            all->processes[rank] = 0;
        if (*outcome.failure)
            fail_msg("the plan of seed %" PRIu64 ":\n%s", all->seed, outcome.failure);
    }
    kill(waker, SIGKILL);
    waitpid(waker, NULL, 0);
    print_message("%" PRIu64 " runs with %" PRIu64 " stops, %" PRIu64 " stalls, %" PRIu64
                  " kills and %" PRIu64 " masks\n",
                  runs.count, all->stops, all->stalls, all->kills, all->masks);
    print_message("Combines: %" PRIu64 " whole, %" PRIu64 " without ranks by choice, %" PRIu64
                  " with an error\n",
                  all->whole_sums, all->shrunk_sums, all->failed_sums);
    print_message("Resets: %" PRIu64 " passed, %" PRIu64 " failed. Barriers: %" PRIu64
                  " passed, %" PRIu64 " failed\n",
                  all->resets, all->failed_resets, all->barriers, all->failed_barriers);
    print_message("Rings: %" PRIu64 " large batches, %" PRIu64 " senders' rows blanked, %" PRIu64
                  " reports of a failed relay\n",
                  all->large_batches, all->blanked_senders, all->failed_relays);
    /* Masking everyone at once would be right by the mask too. */
    assert_true(runs.count < 4 || (all->whole_sums && all->shrunk_sums && all->failed_sums));
    assert_true(runs.count < 8 || all->large_batches);
    munmap(all, sizeof *all);
}

static void what_a_rank_gets_is_right_by_its_mask(void **state)
{
    (void)state;
    run_plans(false);
}

static void so_is_what_a_gpu_rank_gets(void **state)
{
    (void)state;
    skip_unless_gpu();
    run_plans(true);
}

int main(int argc, char **argv)
{
    if (!read_seeded_runs(argc, argv, &runs))
        return 2;
    const struct CMUnitTest tests[] = {cmocka_unit_test(what_a_rank_gets_is_right_by_its_mask),
                                       cmocka_unit_test(so_is_what_a_gpu_rank_gets)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
