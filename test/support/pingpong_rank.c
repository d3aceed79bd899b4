#include "support/pingpong_rank.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "base/os.h"
#include "support/kernels.h"

enum { RANKS = PINGPONG_RANKS, BALL_WORDS = 4096, ROUNDS_AFTER_THE_CUT = 10, SLACK_MS = 5000 };

/* The buffer has one for each rank. */
typedef struct court {
    char signal[WB_SIGNAL_BYTES];
    uint64_t is_last_round, padding[3];
    uint64_t in[BALL_WORDS], out[BALL_WORDS];
} court;

static struct {
    wb_comm *comm;
    wb_buffer buffer;
    const char *hosts;
    int rank, cut_host, timeout_ms;
    bool hears_of_losses; /* before the deadline */
    atomic_int pingpongs_begun, pingpongs_across_the_cut;
} self;

#define require(condition) ((condition) ? (void)0 : give_up(#condition))

static void give_up(const char *condition)
{
    char last_error[512];
    snprintf(last_error, sizeof last_error, "%s", wb_last_error());
    fprintf(stderr, "not true: %s (%s)\n", condition,
            self.comm && wb_comm_status(self.comm) ? wb_last_error() : last_error);
    _Exit(1);
}

static void say(const char *line)
{
    puts(line);
    fflush(stdout);
}

static bool is_across_the_cut(int peer)
{
    return (self.hosts[peer] - '0' == self.cut_host) !=
           (self.hosts[self.rank] - '0' == self.cut_host);
}

static court *court_of(int rank)
{
    return (court *)wb_buffer_ptr(self.comm, self.buffer) + rank;
}

static wb_status hit(int peer, uint64_t round, bool is_last)
{
    const wb_link link = wb_link_to(wb_comm_ctx(self.comm), peer, 0);
    const court *there = court_of(self.rank);
    uint64_t *out = court_of(peer)->out;
    for (size_t i = 0; i < BALL_WORDS; i++)
        out[i] = pattern(round * RANKS + (uint64_t)self.rank, i);
    const wb_status status = wb_put64(link, wb_ref_of(self.buffer, &there->is_last_round), is_last);
    return status ? status
                  : wb_put_signal(link, wb_ref_of(self.buffer, there->in),
                                  wb_ref_of(self.buffer, out), sizeof there->in,
                                  wb_ref_of(self.buffer, there->signal), WB_SET, round, WB_THREAD);
}

static wb_status receive(int peer, uint64_t round, bool *is_last)
{
    const court *here = court_of(peer);
    const wb_status status = wb_wait(wb_link_to(wb_comm_ctx(self.comm), peer, 0),
                                     wb_ref_of(self.buffer, here->signal), round, NULL, WB_THREAD);
    for (size_t i = 0; !status && i < BALL_WORDS; i++)
        require(here->in[i] == pattern(round * RANKS + (uint64_t)peer, i));
    *is_last = here->is_last_round;
    return status;
}

/* The lower rank serves, and says which round is the last. */
static wb_status play_round(int peer, uint64_t round, bool *is_last)
{
    const bool serves = self.rank < peer;
    const wb_status status = serves ? hit(peer, round, *is_last) : receive(peer, round, is_last);
    return status ? status : serves ? receive(peer, round, is_last) : hit(peer, round, *is_last);
}

static void *pingpong(void *arg)
{
    const int peer = (int)(intptr_t)arg;
    wb_status status = WB_OK;
    bool is_last = false;
    for (uint64_t round = 1, after_the_cut = 0; !status && !is_last; round++) {
        after_the_cut += self.pingpongs_across_the_cut == 0;
        is_last = after_the_cut > ROUNDS_AFTER_THE_CUT;
        const int64_t started_ms = wb_now_ms();
        status = play_round(peer, round, &is_last);
        require(wb_now_ms() - started_ms < self.timeout_ms + SLACK_MS);
        if (round == 2 && ++self.pingpongs_begun == RANKS - 1)
            say("playing");
    }
    if (is_across_the_cut(peer)) {
        require(status == (self.hears_of_losses ? WB_ERR_PEER : WB_ERR_TIMEOUT));
        self.pingpongs_across_the_cut--;
    } else {
        require(status == WB_OK && wb_comm_alive(self.comm, peer));
    }
    return NULL;
}

int pingpong_rank_main(const char *hosts, int cut_host, bool hears_of_losses)
{
    sigset_t leave;
    sigemptyset(&leave);
    sigaddset(&leave, SIGUSR1);
    sigprocmask(SIG_BLOCK, &leave, NULL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    require(wb_comm_create(NULL, &self.comm) == WB_OK);
    require(wb_alloc(self.comm, RANKS * sizeof(court), &self.buffer) == WB_OK);
    require(strcmp(wb_comm_engine(self.comm), "fabric") == 0);
    self.rank = wb_comm_rank(self.comm);
    self.hosts = hosts;
    self.cut_host = cut_host;
    self.hears_of_losses = hears_of_losses;
    self.timeout_ms = hears_of_losses ? 20000 : 2000;
    for (int peer = 0; peer < RANKS; peer++) {
        require(wb_comm_route(self.comm, peer) ==
                (self.hosts[peer] == self.hosts[self.rank] ? WB_ROUTE_MAPPED : WB_ROUTE_QUEUED));
        self.pingpongs_across_the_cut += is_across_the_cut(peer);
    }
    require(wb_comm_barrier(self.comm) == WB_OK);
    require(wb_comm_set_timeouts(self.comm, self.timeout_ms, 0) == WB_OK);
    pthread_t threads[RANKS];
    for (intptr_t peer = 0; peer < RANKS; peer++)
        require(peer == self.rank || !pthread_create(&threads[peer], NULL, pingpong, (void *)peer));
    for (int peer = 0; peer < RANKS; peer++)
        require(peer == self.rank || !pthread_join(threads[peer], NULL));
    say("finished");
    sigwait(&leave, &(int){0}); /* so that no rank sees another leave */
    require(!hears_of_losses || wb_free(self.comm, self.buffer) == WB_OK);
    wb_comm_destroy(self.comm);
    return 0;
}
