/* Rounds, messages and descriptors among living ranks. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include "bootstrap/internal.h"
#include "support/bootstrap_job.h"
#include "support/cmocka_all.h"

static wb_status agree(job_rank *self, const char *what, wb_status status, size_t bytes,
                       int timeout_ms)
{
    char mine[8] = "", all[8 * JOB_MAX_RANKS];
    return wb_bootstrap_agree(self->bootstrap, what, status, mine, all, bytes, timeout_ms);
}

static void a_round_succeeds_although_ranks_leave_right_after(void **state)
{
    (void)state;
    for (int nranks = 2; nranks <= 20; nranks++) {
        bootstrap_job *job = job_new(nranks, job_barrier);
        job->repeats = nranks <= 5 ? 40 : 5;
        job_expect(job, WB_OK, "");
    }
}

static wb_status fail_on_odd_ranks(job_rank *self)
{
    const wb_status own = self->rank % 2 ? wb_fail(WB_ERR_NOMEM, "no room %d", self->rank) : WB_OK;
    int all = -1;
    const wb_status status = wb_bootstrap_agree(self->bootstrap, "alloc", own, own ? NULL : &all,
                                                own ? NULL : &all, sizeof all, JOB_PATIENCE_MS);
    JOB_CHECK(status == WB_ERR_NOMEM && all == -1);
    JOB_CHECK(strcmp(wb_last_error(), "rank 1: no room 1") == 0);
    return WB_OK;
}

static void a_failure_reaches_all_although_ranks_leave_right_after(void **state)
{
    (void)state;
    for (int nranks = 2; nranks <= 20; nranks += 3) {
        bootstrap_job *job = job_new(nranks, fail_on_odd_ranks);
        job->repeats = 5;
        job_expect(job, WB_OK, "");
    }
}

static wb_status disagree(job_rank *self)
{
    const bool odd_one = self->rank == 2;
    JOB_CHECK(agree(self, odd_one ? "free" : "alloc", WB_OK, 0, JOB_PATIENCE_MS) ==
              WB_ERR_MISMATCH);
    JOB_CHECK(strstr(wb_last_error(), "rank 2 called free, but rank 0 called alloc"));
    JOB_CHECK(agree(self, "alloc", WB_OK, odd_one ? 8 : 4, JOB_PATIENCE_MS) == WB_ERR_MISMATCH);
    JOB_CHECK(strstr(wb_last_error(), "rank 2 brought 8 bytes"));
    return job_barrier(self);
}

static void different_calls_are_a_mismatch(void **state)
{
    (void)state;
    job_expect(job_new(3, disagree), WB_OK, "");
}

static wb_status be_late(job_rank *self, int late, const char *name, int stage)
{
    if (self->rank == late)
        JOB_AWAIT(self->job->stage == stage);
    JOB_CHECK(agree(self, "alloc", WB_OK, 4, 300) == WB_ERR_TIMEOUT);
    JOB_CHECK(strstr(wb_last_error(), name));
    self->job->stage++;
    return job_barrier(self);
}

static wb_status be_late_in_turn(job_rank *self)
{
    WB_TRY(be_late(self, 5, "alloc timed out after 300 ms waiting for rank 5", self->nranks - 1));
    return be_late(self, 0, "waiting for rank 0", 2 * self->nranks - 1);
}

static void a_timeout_fails_one_round_for_latecomers_too(void **state)
{
    (void)state;
    job_expect(job_new(8, be_late_in_turn), WB_OK, "");
}

static wb_status race_the_deadline(job_rank *self)
{
    char outcomes[200], all[JOB_MAX_RANKS][sizeof outcomes];
    for (size_t i = 0; i < sizeof outcomes; i++) {
        wb_sleep_us((int64_t)(i * 37 + (size_t)self->rank * 411) % 1200);
        outcomes[i] = (char)agree(self, "race", WB_OK, 1, (int)(i % 3));
        JOB_CHECK(outcomes[i] == WB_OK || outcomes[i] == WB_ERR_TIMEOUT);
    }
    WB_TRY(wb_bootstrap_agree(self->bootstrap, "compare", WB_OK, outcomes, all, sizeof outcomes,
                              JOB_PATIENCE_MS));
    JOB_CHECK(memcmp(all[0], outcomes, sizeof outcomes) == 0);
    return WB_OK;
}

static void all_ranks_see_one_outcome_when_deadlines_race(void **state)
{
    (void)state;
    job_expect(job_new(6, race_the_deadline), WB_OK, "");
}

static unsigned char pattern(int round, int rank, size_t at)
{
    return (unsigned char)((size_t)(round * 31 + rank * 7) + at % 251);
}

/* Frames many times the size of a socket's buffer leave in pieces, while others overtake them. */
static wb_status exchange_in_fragments(job_rank *self)
{
    enum { RANKS = 6, LARGEST = 9001 };
    unsigned char mine[LARGEST], all[RANKS * LARGEST];
    const int tiny = 1;
    pthread_mutex_lock(&self->bootstrap->lock);
    for (wb_connection *c = NULL; wb_next_open(self->bootstrap, WB_ROLE_NEIGHBOUR, &c);)
        setsockopt(c->fd, SOL_SOCKET, SO_SNDBUF, &tiny, sizeof tiny);
    pthread_mutex_unlock(&self->bootstrap->lock);

    for (int round = 0; round < 24; round++) {
        const size_t bytes = round % 4 < 2 ? LARGEST : 3;
        for (size_t i = 0; i < bytes; i++)
            mine[i] = pattern(round, self->rank, i);
        if (round % RANKS == self->rank)
            wb_sleep_us(2000);
        WB_TRY(wb_bootstrap_agree(self->bootstrap, "exchange", WB_OK, mine, all, bytes,
                                  JOB_PATIENCE_MS));
        for (size_t i = 0; i < bytes * RANKS; i++)
            JOB_CHECK(all[i] == pattern(round, (int)(i / bytes), i % bytes));
    }
    return WB_OK;
}

static void delayed_and_fragmented_rounds_do_not_swap(void **state)
{
    (void)state;
    job_expect(job_new(6, exchange_in_fragments), WB_OK, "");
}

static wb_status message_everyone(job_rank *self)
{
    wb_bootstrap *b = self->bootstrap;
    for (int peer = 0; peer < self->nranks; peer++)
        for (int i = 0; i < 6; i++) {
            const int value = self->rank * 100 + i;
            WB_TRY(
                wb_bootstrap_send(b, peer, (uint32_t)i % 2, &value, sizeof value, JOB_PATIENCE_MS));
        }
    const int order[] = {1, 3, 0, 5, 2, 4};
    int value;
    for (int peer = 0; peer < self->nranks; peer++) {
        JOB_CHECK(wb_bootstrap_recv(b, peer, 0, &value, 1, JOB_PATIENCE_MS) == WB_ERR_MISMATCH);
        for (size_t i = 0; i < WB_COUNT(order); i++) {
            WB_TRY(wb_bootstrap_recv(b, peer, (uint32_t)order[i] % 2, &value, sizeof value,
                                     JOB_PATIENCE_MS));
            JOB_CHECK(value == peer * 100 + order[i]);
        }
    }
    JOB_CHECK(wb_bootstrap_recv(b, self->rank, 9, NULL, 0, 1) == WB_ERR_TIMEOUT);
    JOB_CHECK(wb_bootstrap_send(b, self->nranks, 0, NULL, 0, JOB_PATIENCE_MS) == WB_ERR_ARG);
    JOB_CHECK(wb_bootstrap_recv(b, -1, 0, NULL, 0, 1) == WB_ERR_ARG);
    return WB_OK;
}

static void messages_keep_their_order_within_a_tag(void **state)
{
    (void)state;
    job_expect(job_new(1, message_everyone), WB_OK, "");
    job_expect(job_new(8, message_everyone), WB_OK, "");
}

static void ignore_signal(int number)
{
    (void)number;
}

static wb_status send_much_and_leave(job_rank *self)
{
    static unsigned char data[8 << 20];
    const struct itimerval often = {{0, 500}, {0, 500}};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    setitimer(ITIMER_REAL, &often, NULL);
    if (self->rank == 0) {
        for (size_t i = 0; i < sizeof data; i++)
            data[i] = pattern(0, 0, i);
        return wb_bootstrap_send(self->bootstrap, 1, 4, data, sizeof data, JOB_PATIENCE_MS);
    }
    JOB_AWAIT(self->losses[0]);
    WB_TRY(wb_bootstrap_recv(self->bootstrap, 0, 4, data, sizeof data, 0));
    for (size_t i = 0; i < sizeof data; i++)
        JOB_CHECK(data[i] == pattern(0, 0, i));
    return wb_bootstrap_recv(self->bootstrap, 0, 4, data, sizeof data, JOB_PATIENCE_MS);
}

static void a_large_message_survives_signals_and_its_sender(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, send_much_and_leave);
    job->ranks[0].forked = job->ranks[1].forked = true;
    job_run(job);
    job_expect_rank(&job->ranks[0], WB_OK, "");
    job_expect_rank(&job->ranks[1], WB_ERR_PEER, "rank 0 destroyed its communicator");
    job_free(job);
}

static wb_status pass_descriptors(job_rank *self)
{
    wb_bootstrap *b = self->bootstrap;
    const int own = memfd_create("test", MFD_CLOEXEC);
    int fd, value;
    JOB_CHECK(write(own, &self->rank, sizeof(int)) == sizeof(int));
    JOB_CHECK(wb_bootstrap_offer_fd(b, 1, -1) == WB_ERR_ARG);
    WB_TRY(wb_bootstrap_offer_fd(b, 1ULL << 40, own));
    for (int peer = 0; peer < self->nranks; peer++) {
        WB_TRY(wb_bootstrap_fetch_fd(b, peer, 1ULL << 40, &fd, JOB_PATIENCE_MS));
        JOB_CHECK(pread(fd, &value, sizeof value, 0) == sizeof value && value == peer);
        JOB_CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC);
        close(fd);
    }
    WB_TRY(job_barrier(self));
    wb_bootstrap_withdraw_fds(b);
    uint64_t machines[JOB_MAX_RANKS], machine = wb_machine_id();
    WB_TRY(wb_bootstrap_agree(b, "machines", WB_OK, &machine, machines, sizeof machine,
                              JOB_PATIENCE_MS));
    JOB_CHECK(machines[0] == machine);
    JOB_CHECK(wb_bootstrap_fetch_fd(b, (self->rank + 1) % self->nranks, 1ULL << 40, &fd, 30) ==
              WB_ERR_TIMEOUT);
    close(own);
    return job_barrier(self);
}

static void descriptors_cross_processes_until_withdrawn(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(4, pass_descriptors);
    job->ranks[0].forked = job->ranks[2].forked = true;
    job_expect(job, WB_OK, "");
}

static wb_status announce_too_much(job_rank *self)
{
    static const struct {
        wb_frame_type type;
        uint64_t bytes;
    } claims[] = {{WB_FRAME_MESSAGE, WB_MAX_MESSAGE_BYTES + 1},
                  {WB_FRAME_MESSAGE, UINT64_MAX},
                  {WB_FRAME_ENTRY, WB_MAX_MESSAGE_BYTES},
                  {WB_FRAME_VERDICT, UINT64_MAX},
                  {WB_FRAME_PING, 1}};
    const wb_directory *directory = self->bootstrap->directory;
    const wb_address *own = &directory->contacts[self->rank].address;
    for (size_t i = 0; i < WB_COUNT(claims); i++) {
        wb_frame_header header = {claims[i].type, 0, 0, claims[i].bytes};
        const struct timeval spin = {.tv_sec = JOB_PATIENCE_MS / 1000};
        const int fd = socket(own->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        JOB_CHECK(fd >= 0);
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &spin, sizeof spin);
        JOB_CHECK(connect(fd, &own->any, wb_address_bytes(own)) == 0);
        JOB_CHECK(job_prove(fd, &self->bootstrap->secret, self->rank));
        JOB_CHECK(write(fd, &header, sizeof header) == sizeof header);
        JOB_CHECK(read(fd, &header, 1) < 0 && errno == ECONNRESET);
        close(fd);
    }
    return job_barrier(self);
}

static void a_frame_that_is_too_large_ends_only_its_connection(void **state)
{
    (void)state;
    job_expect(job_new(2, announce_too_much), WB_OK, "");
}

static int inherited_before;

static int count_inherited(void)
{
    int count = 0;
    for (int fd = 0; fd < 1024; fd++)
        count += fcntl(fd, F_GETFD) == 0;
    return count;
}

static wb_status count_connections(job_rank *self)
{
    int open = 0;
    pthread_mutex_lock(&self->bootstrap->lock);
    for (const wb_connection *c = self->bootstrap->connections; c; c = c->next)
        open += c->fd >= 0 && c->listener != WB_LISTENER_RENDEZVOUS;
    pthread_mutex_unlock(&self->bootstrap->lock);
    self->job->stage++;
    JOB_AWAIT(self->job->stage == self->nranks);
    JOB_CHECK(open >= 6 && open <= 12); /* 33 ranks have six distances, each in two directions */
    JOB_CHECK(self->rank != 0 || count_inherited() == inherited_before);
    return job_barrier(self);
}

static void connections_are_few_and_close_on_exec(void **state)
{
    (void)state;
    inherited_before = count_inherited();
    job_expect(job_new(33, count_connections), WB_OK, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(a_round_succeeds_although_ranks_leave_right_after),
        leak_checked_test(a_failure_reaches_all_although_ranks_leave_right_after),
        leak_checked_test(different_calls_are_a_mismatch),
        leak_checked_test(a_timeout_fails_one_round_for_latecomers_too),
        leak_checked_test(all_ranks_see_one_outcome_when_deadlines_race),
        leak_checked_test(delayed_and_fragmented_rounds_do_not_swap),
        leak_checked_test(messages_keep_their_order_within_a_tag),
        leak_checked_test(a_large_message_survives_signals_and_its_sender),
        leak_checked_test(descriptors_cross_processes_until_withdrawn),
        leak_checked_test(a_frame_that_is_too_large_ends_only_its_connection),
        leak_checked_test(connections_are_few_and_close_on_exec),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
