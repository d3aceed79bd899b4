/* Kills one rank of a job at a random moment between set-up and teardown. The others must end in
 * time, and what they sent each other must arrive once and in order.
 *
 * test_kill [RUNS [SEED]]. Run n uses SEED + n, so `test_kill 1 N` repeats the plan of seed N. */
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "support/cmocka_all.h"
#include "support/crashes.h"
#include "support/kernels.h"
#include "support/seeded_runs.h"

enum { MAX_RANKS = 5, ROUNDS = 12, BURST = 12, MESSAGE_WORDS = 48 };

/* The meeting can only time out on a rank that died before it arrived. Nothing else may, so the
 * other deadline lies beyond the bound. */
enum { MEETING_MS = 2000, BOUND_MS = 20000, NEVER_MS = 100000 };

typedef enum phase { CREATE, ALLOC, TEAM, TRAFFIC, FREE, DESTROY, DONE, PHASES } phase;
static const char *const phase_names[] = {"create", "alloc",   "team", "traffic",
                                          "free",   "destroy", "done"};

typedef enum routes { MAPPED, COPY, MIXED, ROUTES } routes;
static const char *const route_names[] = {"mapped", "copy", "mixed"};

typedef struct mailbox {
    _Alignas(WB_SIGNAL_BYTES) char signal[WB_SIGNAL_BYTES];
    uint64_t latest, sum;
    uint64_t in[BURST][MESSAGE_WORDS], out[BURST][MESSAGE_WORDS];
} mailbox;

#define FIELD(rank, field) ((size_t)(rank) * sizeof(mailbox) + offsetof(mailbox, field))

/* Shared with the ranks. */
typedef struct job {
    int nranks, victim;
    routes routes;
    wb_id id;
    atomic_bool has_id, killed, gave_up[MAX_RANKS];
    _Atomic int64_t entered_us[MAX_RANKS][PHASES];
    _Atomic uint64_t verified;
} job;

typedef struct member {
    job *job;
    int rank;
    wb_comm *comm;
    wb_buffer buffer;
    wb_team team;
    bool lost[MAX_RANKS];
} member;

static seeded_runs runs = {.count = 20, .first_seed = 1};

static void demand_at(const member *self, bool condition, const char *text, int line)
{
    if (condition)
        return;
    fprintf(stderr, "%s:%d: rank %d: not true: %s; last error: %s\n", __FILE__, line, self->rank,
            text, wb_last_error());
    if (self->comm)
        wb_comm_report(self->comm, stderr);
    _exit(1);
}
#define demand(condition) demand_at(self, condition, #condition, __LINE__)

static void enter(const member *self, phase next)
{
    self->job->entered_us[self->rank][next] = wb_now_us();
}

/* Only the victim may be lost, or a rank whose set-up the kill has ended. */
static bool reached(member *self, int peer, wb_status status)
{
    if (status == WB_OK)
        return !self->lost[peer];
    demand(status == WB_ERR_PEER && self->job->killed);
    demand(peer == self->job->victim || self->job->gave_up[peer]);
    self->lost[peer] = true;
    return false;
}

static uint64_t word_of(int from, int to, uint64_t number, int word)
{
    return pattern((uint64_t)from * MAX_RANKS + (uint64_t)to,
                   number * MESSAGE_WORDS + (uint64_t)word);
}

static mailbox *mailbox_of(const member *self, int peer)
{
    return (mailbox *)wb_buffer_ptr(self->comm, self->buffer) + peer;
}

static void send_message(member *self, int peer, uint64_t number)
{
    const wb_link link = wb_link_to(wb_comm_ctx(self->comm), peer, 0);
    const wb_buffer buffer = self->buffer;
    const size_t slot = number % BURST, bytes = MESSAGE_WORDS * sizeof(uint64_t);
    uint64_t *out = mailbox_of(self, peer)->out[slot];
    for (int word = 0; word < MESSAGE_WORDS; word++)
        out[word] = word_of(self->rank, peer, number, word);
    reached(self, peer, wb_put64(link, wb_at(buffer, FIELD(self->rank, latest)), number));
    reached(self, peer, wb_add64(link, wb_at(buffer, FIELD(self->rank, sum)), number));
    reached(self, peer,
            wb_put_signal(link, wb_at(buffer, FIELD(self->rank, in) + slot * bytes),
                          wb_ref_of(buffer, out), bytes, wb_at(buffer, FIELD(self->rank, signal)),
                          WB_ADD, 1, WB_THREAD));
}

/* The barrier keeps the sender from going past `last`. */
static void receive_message(member *self, int peer, uint64_t number, uint64_t last)
{
    const mailbox *box = mailbox_of(self, peer);
    uint64_t seen = 0;
    if (!reached(self, peer,
                 wb_wait(wb_link_to(wb_comm_ctx(self->comm), peer, 0),
                         wb_ref_of(self->buffer, box->signal), number, &seen, WB_THREAD)))
        return;
    demand(seen >= number && seen <= last);
    demand(wb_rank_load(&box->latest) >= seen && wb_rank_load(&box->latest) <= last);
    for (int word = 0; word < MESSAGE_WORDS; word++)
        demand(box->in[number % BURST][word] == word_of(peer, self->rank, number, word));
    if (number == last)
        demand(wb_rank_load(&box->sum) == last * (last + 1) / 2);
    self->job->verified++;
}

static void exchange(member *self)
{
    for (uint64_t last = BURST; last <= (uint64_t)ROUNDS * BURST; last += BURST) {
        for (uint64_t number = last - BURST + 1; number <= last; number++)
            for (int peer = 0; peer < self->job->nranks; peer++)
                if (peer != self->rank)
                    send_message(self, peer, number);
        for (uint64_t number = last - BURST + 1; number <= last; number++)
            for (int peer = 0; peer < self->job->nranks; peer++)
                if (peer != self->rank)
                    receive_message(self, peer, number, last);
        demand(wb_barrier(self->team, WB_THREAD) == WB_OK);
    }
}

static wb_status set_up(member *self)
{
    const job *plan = self->job;
    const char *const settings[] = {
        plan->routes == COPY ? "WB_P2P=0" : "WB_P2P=1",
        plan->routes == MAPPED ? "WB_ENGINE=auto" : "WB_ENGINE=copy",
        plan->routes == MIXED && self->rank % 2 ? "WB_HOST_ID=b" : "WB_HOST_ID=a", NULL};
    wb_options options = WB_OPTIONS_INIT;
    options.rank = self->rank;
    options.nranks = plan->nranks;
    options.device = WB_DEVICE_CPU;
    options.channels = 1;
    options.queue_depth = 32;
    options.timeout_ms = MEETING_MS;
    options.id = &plan->id;
    options.settings = settings;
    enter(self, CREATE);
    wb_status status = wb_comm_create(&options, &self->comm);
    if (status != WB_OK)
        return status;
    demand(wb_comm_set_timeouts(self->comm, NEVER_MS, NEVER_MS) == WB_OK);
    enter(self, ALLOC);
    status = wb_alloc(self->comm, MAX_RANKS * sizeof(mailbox), &self->buffer);
    if (status != WB_OK)
        return status;
    enter(self, TEAM);
    status = wb_team_create(self->comm, NULL, WB_ALL_RANKS, &self->team);
    return status == WB_OK ? wb_team_tolerate_loss(self->comm, self->team) : status;
}

static void live(member *self)
{
    job *plan = self->job;
    if (self->rank == 0) {
        demand(wb_id_create(&plan->id) == WB_OK);
        plan->has_id = true;
    }
    while (!plan->has_id)
        wb_sleep_us(50);
    const wb_status status = set_up(self);
    if (status == WB_OK) {
        enter(self, TRAFFIC);
        exchange(self);
        enter(self, FREE);
        demand(wb_team_destroy(self->comm, self->team) == WB_OK);
        demand(wb_free(self->comm, self->buffer) == WB_OK);
    } else {
        demand(plan->killed && strstr(wb_last_error(), "rank "));
        demand(status == WB_ERR_PEER || (status == WB_ERR_TIMEOUT && !self->comm));
        plan->gave_up[self->rank] = true;
    }
    enter(self, DESTROY);
    wb_comm_destroy(self->comm);
    enter(self, DONE);
    while (self->rank == plan->victim)
        pause();
}

static void start_ranks(job *plan, pid_t *processes)
{
    fflush(NULL);
    for (int rank = 0; rank < plan->nranks; rank++) {
        processes[rank] = fork();
        assert_true(processes[rank] >= 0);
        if (processes[rank])
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        crashes_report();
        live(&(member){.job = plan, .rank = rank});
        _exit(0);
    }
}

/* Returns how many ranks failed or hung. */
static int collect_ranks(const job *plan, const pid_t *processes)
{
    const int64_t deadline_ms = wb_now_ms() + BOUND_MS;
    int failures = 0;
    for (int rank = 0; rank < plan->nranks; rank++) {
        int status = -1;
        while (!waitpid(processes[rank], &status, WNOHANG)) {
            if (wb_now_ms() > deadline_ms)
                kill(processes[rank], SIGKILL);
            wb_sleep_us(500);
        }
        if (status != (rank == plan->victim ? SIGKILL : 0)) {
            print_error("rank %d %s, wait status 0x%x\n", rank,
                        status == SIGKILL ? "hung" : "failed", status);
            failures++;
        }
    }
    return failures;
}

static job *new_job(int nranks, routes kind, int victim)
{
    job *plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(plan != MAP_FAILED);
    plan->nranks = nranks;
    plan->routes = kind;
    plan->victim = victim;
    return plan;
}

/* A run in which nobody dies tells how long each phase takes here. */
static void time_phases(routes kind, int64_t *lengths_us)
{
    pid_t processes[MAX_RANKS] = {0};
    job *plan = new_job(4, kind, -1);
    start_ranks(plan, processes);
    assert_int_equal(collect_ranks(plan, processes), 0);
    assert_int_equal(plan->verified, 4 * 3 * ROUNDS * BURST);
    for (int at = CREATE; at < DONE; at++)
        lengths_us[at] = plan->entered_us[0][at + 1] - plan->entered_us[0][at] + 1;
    munmap(plan, sizeof *plan);
}

typedef struct tally {
    int kills[PHASES], of_rank_0;
    int64_t slowest_ms;
    uint64_t verified;
} tally;

static void kill_one(uint64_t seed, int64_t lengths_us[ROUTES][PHASES], tally *total)
{
    uint64_t state = seed;
    const int nranks = 3 + (int)draw(&state, MAX_RANKS - 2);
    const routes kind = (routes)draw(&state, ROUTES);
    const int victim = (int)draw(&state, (uint64_t)nranks);
    const phase aim = (phase)draw(&state, DONE);
    const int64_t delay_us = lengths_us[kind][aim] * (int64_t)draw(&state, 1000) / 1000;
    pid_t processes[MAX_RANKS] = {0};
    job *plan = new_job(nranks, kind, victim);
    start_ranks(plan, processes);
    const int64_t deadline_ms = wb_now_ms() + BOUND_MS;
    const _Atomic int64_t *entered_us = plan->entered_us[victim];
    while ((!entered_us[aim] || wb_now_us() < entered_us[aim] + delay_us) &&
           wb_now_ms() < deadline_ms)
        wb_sleep_us(10);
    plan->killed = true;
    const int64_t killed_ms = wb_now_ms();
    kill(processes[victim], SIGKILL);
    const int failures = collect_ranks(plan, processes) + !entered_us[aim];
    int hit = DONE;
    while (hit > CREATE && !entered_us[hit])
        hit--;
    if (failures)
        fail_msg("seed %" PRIu64 ": rank %d of %d (%s) was killed in %s", seed, victim, nranks,
                 route_names[kind], phase_names[hit]);
    total->kills[hit]++;
    total->of_rank_0 += victim == 0;
    total->verified += plan->verified;
    if (wb_now_ms() - killed_ms > total->slowest_ms)
        total->slowest_ms = wb_now_ms() - killed_ms;
    munmap(plan, sizeof *plan);
}

static void survivors_end_in_time_with_their_traffic_intact(void **state)
{
    (void)state;
    int64_t lengths_us[ROUTES][PHASES];
    tally total = {0};
    for (int kind = 0; kind < ROUTES; kind++)
        time_phases((routes)kind, lengths_us[kind]);
    for (uint64_t run = 0; run < runs.count; run++)
        kill_one(runs.first_seed + run, lengths_us, &total);
    print_message("%" PRIu64 " kills, %d of rank 0:", runs.count, total.of_rank_0);
    for (int at = 0; at < PHASES; at++)
        print_message(" %s %d", phase_names[at], total.kills[at]);
    print_message("\n%" PRIu64 " messages verified; survivors ended within %" PRId64 " ms\n",
                  total.verified, total.slowest_ms);
}

int main(int argc, char **argv)
{
    if (!read_seeded_runs(argc, argv, &runs))
        return 2;
    setenv("WB_IFNAME", "lo", 1);
    prctl(PR_SET_TIMERSLACK, 1000); /* the shortest phases last about as long as the default */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_end_in_time_with_their_traffic_intact)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
