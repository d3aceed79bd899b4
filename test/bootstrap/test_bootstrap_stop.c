/* Ranks that are only stopped: they stay in the job, and calls that gave up on them leave no trace.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#include "bootstrap/internal.h"
#include "support/bootstrap_job.h"
#include "support/cmocka_all.h"
#include "support/silence.h"

enum { PAST_THE_SILENCE_LIMIT_US = 4000000, MORE_THAN_A_WINDOW = 1 << 20, SHORT_MS = 20 };

/* Its hosts are lost after the shortest silence that there is. */
static bootstrap_job *forked_job(int nranks, job_body body)
{
    bootstrap_job *job = job_new(nranks, body);
    for (int i = 0; i < nranks; i++) {
        job->ranks[i].forked = true;
        job->ranks[i].settings.heartbeat_ms = 100;
    }
    return job;
}

static void start_all(bootstrap_job *job)
{
    for (int i = 0; i < job->nranks; i++)
        job_start(&job->ranks[i]);
}

static void await_stop(const job_rank *rank)
{
    int how;
    assert_int_equal(waitpid(rank->pid, &how, WUNTRACED), rank->pid);
    if (!WIFSTOPPED(how))
        fail_msg("rank %d ended with \"%s\"", rank->rank, rank->error);
}

static void stop(const job_rank *rank)
{
    assert_int_equal(kill(rank->pid, SIGSTOP), 0);
    await_stop(rank);
}

static void wake_all(const bootstrap_job *job)
{
    for (int i = 0; i < job->nranks; i++)
        if (job->ranks[i].pid)
            assert_int_equal(kill(job->ranks[i].pid, SIGCONT), 0);
}

static void await_stage(const bootstrap_job *job, int stage)
{
    JOB_AWAIT(job->stage >= stage);
}

/* The test goes on at stage `nranks`, and lets the ranks go on with one more. */
static void check_in(job_rank *self)
{
    self->job->stage++;
    await_stage(self->job, self->nranks + 1);
}

static int count_losses(const job_rank *self)
{
    int count = 0;
    for (int rank = 0; rank < self->nranks; rank++)
        count += self->losses[rank];
    return count;
}

static wb_status gather_too_much_for_a_window(job_rank *self)
{
    check_in(self);
    char *all = calloc((size_t)self->nranks + 1, MORE_THAN_A_WINDOW);
    JOB_CHECK(all);
    char *mine = all + (size_t)self->nranks * MORE_THAN_A_WINDOW;
    mine[MORE_THAN_A_WINDOW - 1] = (char)self->rank;
    const wb_status status = wb_bootstrap_agree(self->bootstrap, "gather", WB_OK, mine, all,
                                                MORE_THAN_A_WINDOW, JOB_PATIENCE_MS);
    const char last = mine[-1];
    free(all);
    WB_TRY(status);
    JOB_CHECK(last == self->nranks - 1);
    return job_barrier(self);
}

static void stopped_ranks_are_not_lost_though_their_windows_fill(void **state)
{
    (void)state;
    const char *const stopped[] = {"x.", ".x", "x.x", "xx"};
    bootstrap_job *jobs[WB_COUNT(stopped)];
    for (size_t i = 0; i < WB_COUNT(jobs); i++) {
        jobs[i] = forked_job((int)strlen(stopped[i]), gather_too_much_for_a_window);
        start_all(jobs[i]);
        await_stage(jobs[i], jobs[i]->nranks);
        for (int rank = 0; rank < jobs[i]->nranks; rank++)
            if (stopped[i][rank] == 'x')
                stop(&jobs[i]->ranks[rank]);
        jobs[i]->stage++;
    }
    wb_sleep_us(PAST_THE_SILENCE_LIMIT_US);
    for (size_t i = 0; i < WB_COUNT(jobs); i++)
        wake_all(jobs[i]);
    for (size_t i = 0; i < WB_COUNT(jobs); i++)
        job_expect(jobs[i], WB_OK, "");
}

/* The verdict goes to every neighbour, and keepalive pauses while data is unacknowledged. */
static wb_status fall_silent_before_a_verdict(job_rank *self)
{
    wb_bootstrap *b = self->bootstrap;
    if (self->rank == 1) {
        await_stage(self->job, 1);
        JOB_CHECK(silence_bootstrap(b, true));
        return raise(SIGSTOP) ? WB_ERR_SYSTEM : WB_OK;
    }
    check_in(self);
    JOB_CHECK(wb_bootstrap_agree(b, "barrier", WB_OK, NULL, NULL, 0, SHORT_MS) == WB_ERR_TIMEOUT);
    return job_barrier(self);
}

static void a_silent_host_is_lost_though_data_waits_for_it(void **state)
{
    (void)state;
    skip_unless_sockets_can_be_silenced();
    bootstrap_job *job = forked_job(2, fall_silent_before_a_verdict);
    start_all(job);
    await_stop(&job->ranks[1]);
    job->stage += 2;
    job_join(&job->ranks[0]);
    assert_int_equal(kill(job->ranks[1].pid, SIGKILL), 0);
    job_run(job);
    job_expect_rank(&job->ranks[0], WB_ERR_PEER, "barrier: rank 1 fell silent");
    job_free(job);
}

static wb_status hear_of_rank_4_alone(job_rank *self)
{
    check_in(self);
    JOB_CHECK(job_barrier(self) == WB_ERR_PEER && strstr(wb_last_error(), "barrier: rank 4 "));
    JOB_CHECK(count_losses(self) == 1);
    self->job->stage++;
    await_stage(self->job, 2 * self->nranks);
    return WB_OK;
}

static void a_death_is_noticed_though_all_its_neighbours_are_stopped(void **state)
{
    (void)state;
    const int neighbours[] = {0, 2, 3, 5, 6};
    bootstrap_job *job = forked_job(8, hear_of_rank_4_alone);
    start_all(job);
    await_stage(job, 8);
    for (size_t i = 0; i < WB_COUNT(neighbours); i++)
        stop(&job->ranks[neighbours[i]]);
    assert_int_equal(kill(job->ranks[4].pid, SIGKILL), 0);
    job_join(&job->ranks[4]);
    job->stage++;
    await_stage(job, 11);
    const int stage_while_stopped = job->stage;
    wake_all(job);
    job_expect(job, WB_OK, "");
    assert_int_equal(stage_while_stopped, 11);
}

static bool has_reached_the_host_of(wb_bootstrap *b, int peer)
{
    bool reached = false;
    pthread_mutex_lock(&b->lock);
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);)
        reached |= c->peer == peer && c->segments;
    pthread_mutex_unlock(&b->lock);
    return reached;
}

static wb_status fill_the_backlog_of_rank_3(job_rank *self)
{
    check_in(self);
    if (self->rank == 0) {
        for (int i = 0; i < WB_MAX_RANKS + 2; i++)
            JOB_CHECK(wb_bootstrap_send(self->bootstrap, 3, 0, NULL, 0, 0) == WB_ERR_TIMEOUT);
        self->job->stage++;
        JOB_AWAIT(has_reached_the_host_of(self->bootstrap, 3) || count_losses(self));
        self->job->stage++;
    }
    return job_barrier(self);
}

static void unanswered_sends_keep_no_new_neighbour_from_a_stopped_rank(void **state)
{
    (void)state;
    skip_unless_sockets_can_be_silenced(); /* a kernel without them counts no segments either */
    bootstrap_job *job = forked_job(6, fill_the_backlog_of_rank_3);
    start_all(job);
    await_stage(job, 6);
    stop(&job->ranks[3]);
    job->stage++;
    await_stage(job, 8);
    stop(&job->ranks[1]);
    stop(&job->ranks[2]);
    await_stage(job, 9);
    wake_all(job);
    job_expect(job, WB_OK, "");
}

static wb_status gather_numbers(job_rank *self, int number, int timeout_ms)
{
    int all[JOB_MAX_RANKS];
    WB_TRY(wb_bootstrap_agree(self->bootstrap, "gather", WB_OK, &number, all, sizeof number,
                              timeout_ms));
    for (int rank = 0; rank < self->nranks; rank++)
        JOB_CHECK(all[rank] == number);
    return WB_OK;
}

static wb_status time_out_thrice_then_gather(job_rank *self)
{
    check_in(self);
    for (int number = 0; number < 3; number++) {
        const int timeout_ms = self->rank == 0 ? JOB_PATIENCE_MS : SHORT_MS;
        JOB_CHECK(gather_numbers(self, number, timeout_ms) == WB_ERR_TIMEOUT);
        JOB_CHECK(strstr(wb_last_error(), "waiting for rank 0"));
    }
    self->job->stage++;
    JOB_CHECK(count_losses(self) == 0);
    return gather_numbers(self, 3, JOB_PATIENCE_MS);
}

static void rounds_that_time_out_on_a_stopped_rank_0_fail_for_it_too(void **state)
{
    (void)state;
    bootstrap_job *job = forked_job(6, time_out_thrice_then_gather);
    start_all(job);
    await_stage(job, 6);
    stop(&job->ranks[0]);
    job->stage++;
    await_stage(job, 12);
    wake_all(job);
    job_expect(job, WB_OK, "");
}

static void listen_to_neighbours(wb_bootstrap *b, uint32_t events)
{
    pthread_mutex_lock(&b->lock);
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);)
        epoll_ctl(b->epoll, EPOLL_CTL_MOD, c->fd, &(struct epoll_event){events, {.ptr = c}});
    pthread_mutex_unlock(&b->lock);
}

/* Rank 1 repeats the call that failed, while rank 0 goes on to its next. */
static wb_status miss_a_good_verdict(job_rank *self)
{
    /* A late event from the start-up would have rank 1 read the verdict after all. */
    WB_TRY(job_barrier(self));
    if (self->rank == 0) {
        self->job->stage++;
        WB_TRY(gather_numbers(self, 0, JOB_PATIENCE_MS));
    } else {
        listen_to_neighbours(self->bootstrap, EPOLLET);
        await_stage(self->job, 1);
        JOB_CHECK(gather_numbers(self, 0, 500) == WB_ERR_TIMEOUT);
        listen_to_neighbours(self->bootstrap, EPOLLIN | EPOLLOUT | EPOLLET);
    }
    JOB_CHECK(gather_numbers(self, self->rank == 0, JOB_PATIENCE_MS) == WB_ERR_MISMATCH);
    return job_barrier(self);
}

static void ranks_that_fell_out_of_step_pair_no_later_calls(void **state)
{
    (void)state;
    job_expect(forked_job(2, miss_a_good_verdict), WB_ERR_MISMATCH,
               "rank 1: a collective call timed out here but succeeded on other ranks");
}

enum { SENDS = 300 };

/* Deadlines of 0 and 1 ms end sends at every step. */
static wb_status repeat_sends_that_time_out(job_rank *self)
{
    wb_bootstrap *b = self->bootstrap;
    check_in(self);
    if (self->rank == 0) {
        JOB_CHECK(wb_bootstrap_send(b, 1, 0, &(int){-1}, sizeof(int), SHORT_MS) == WB_ERR_TIMEOUT);
        self->job->stage++;
    }
    for (int number = 0; number < SENDS; number++) {
        int received = number;
        wb_status status = WB_ERR_TIMEOUT;
        for (int tries = 0; self->rank == 0 && status == WB_ERR_TIMEOUT; tries++)
            status = wb_bootstrap_send(b, 1, 0, &number, sizeof number, tries);
        if (self->rank == 1)
            status = wb_bootstrap_recv(b, 0, 0, &received, sizeof received, JOB_PATIENCE_MS);
        JOB_CHECK(status == WB_OK && received == number);
    }
    return self->rank == 0 ? WB_OK : wb_bootstrap_recv(b, 0, 0, NULL, 0, JOB_PATIENCE_MS);
}

static void a_send_that_fails_is_never_delivered(void **state)
{
    (void)state;
    bootstrap_job *job = forked_job(2, repeat_sends_that_time_out);
    start_all(job);
    await_stage(job, 2);
    stop(&job->ranks[1]);
    job->stage++;
    await_stage(job, 4);
    wake_all(job);
    job_run(job);
    job_expect_rank(&job->ranks[0], WB_OK, "");
    job_expect_rank(&job->ranks[1], WB_ERR_PEER, "rank 0 destroyed its communicator");
    job_free(job);
}

/* Answers a message on this thread, and stops before the commit can be read. */
static void stop_before_the_commit(job_rank *self)
{
    wb_bootstrap *b = self->bootstrap;
    wb_connection *c = NULL;
    pthread_mutex_lock(&b->lock);
    self->job->stage++;
    JOB_AWAIT(c || (c = wb_connection_add(b, wb_socket_accept(b->listeners[WB_LISTENER_MESSAGES]),
                                          WB_ROLE_UNVERIFIED, WB_LISTENER_MESSAGES, -1)));
    for (bool ended = false; c && !c->message && !ended;) {
        wb_frame *frame = wb_connection_read(b, c, &ended);
        if (frame && c->trusted)
            wb_messages_on_message(b, c, frame);
        else if (frame)
            wb_handshake_on_frame(b, c, frame);
        wb_frame_drop(frame);
    }
    raise(SIGSTOP);
    pthread_mutex_unlock(&b->lock);
}

static wb_status send_and_leave(job_rank *self)
{
    int word = self->rank == 0 ? 7 : 0;
    if (self->rank == 0) {
        await_stage(self->job, 1);
        return wb_bootstrap_send(self->bootstrap, 1, 0, &word, sizeof word, 500);
    }
    stop_before_the_commit(self);
    WB_TRY(wb_bootstrap_recv(self->bootstrap, 0, 0, &word, sizeof word, JOB_PATIENCE_MS));
    JOB_CHECK(word == 7);
    return WB_OK;
}

static void a_send_that_succeeds_reaches_a_rank_that_wakes_after_the_sender_has_gone(void **state)
{
    (void)state;
    bootstrap_job *job = forked_job(2, send_and_leave);
    start_all(job);
    await_stop(&job->ranks[1]);
    job_join(&job->ranks[0]);
    wake_all(job);
    job_expect(job, WB_OK, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(stopped_ranks_are_not_lost_though_their_windows_fill),
        leak_checked_test(a_silent_host_is_lost_though_data_waits_for_it),
        leak_checked_test(a_death_is_noticed_though_all_its_neighbours_are_stopped),
        leak_checked_test(unanswered_sends_keep_no_new_neighbour_from_a_stopped_rank),
        leak_checked_test(rounds_that_time_out_on_a_stopped_rank_0_fail_for_it_too),
        leak_checked_test(ranks_that_fell_out_of_step_pair_no_later_calls),
        leak_checked_test(a_send_that_fails_is_never_delivered),
        leak_checked_test(a_send_that_succeeds_reaches_a_rank_that_wakes_after_the_sender_has_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
