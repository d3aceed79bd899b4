/* Ranks that die, fall silent, abort or leave. */
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/bootstrap_job.h"
#include "support/cmocka_all.h"
#include "support/silence.h"

static int victim;

static bootstrap_job *job_with_victim(int nranks, int rank, job_body body)
{
    bootstrap_job *job = job_new(nranks, body);
    victim = rank;
    job->ranks[victim].forked = true;
    return job;
}

static void start_all(bootstrap_job *job)
{
    for (int forked = 1; forked >= 0; forked--)
        for (int i = 0; i < job->nranks; i++)
            if (job->ranks[i].forked == forked)
                job_start(&job->ranks[i]);
    JOB_AWAIT(job->stage == job->nranks);
    assert_int_equal(job->stage, job->nranks);
}

static void stop(const job_rank *rank)
{
    assert_int_equal(kill(rank->pid, SIGSTOP), 0);
    assert_int_equal(waitpid(rank->pid, NULL, WUNTRACED), rank->pid);
}

static void report_and_await(job_rank *self, int stage)
{
    self->job->stage++;
    JOB_AWAIT(self->job->stage >= stage);
}

static wb_status outlive_the_victim(job_rank *self)
{
    report_and_await(self, self->nranks);
    if (self->rank == victim) {
        JOB_AWAIT(self->job->stage > 2 * self->nranks);
        return job_barrier(self);
    }
    char name[32];
    snprintf(name, sizeof name, "barrier: rank %d ", victim);
    JOB_CHECK(job_barrier(self) == WB_ERR_PEER && strstr(wb_last_error(), name));
    for (int rank = 0; rank < self->nranks; rank++)
        JOB_CHECK(self->losses[rank] == (rank == victim));
    JOB_CHECK(wb_bootstrap_send(self->bootstrap, victim, 0, NULL, 0, JOB_PATIENCE_MS) ==
              WB_ERR_PEER);
    /* A survivor that has given up the step offers nothing, and must not be waited for. */
    const int neighbour = (victim + 1) % self->nranks;
    int fd;
    JOB_CHECK(self->rank == neighbour || wb_bootstrap_fetch_fd(self->bootstrap, neighbour, 1, &fd,
                                                               JOB_PATIENCE_MS) == WB_ERR_PEER);

    for (int peer = 0; peer < self->nranks; peer++)
        if (peer != victim)
            WB_TRY(wb_bootstrap_send(self->bootstrap, peer, 0, NULL, 0, JOB_PATIENCE_MS));
    for (int peer = 0; peer < self->nranks; peer++)
        if (peer != victim)
            WB_TRY(wb_bootstrap_recv(self->bootstrap, peer, 0, NULL, 0, JOB_PATIENCE_MS));
    report_and_await(self, 2 * self->nranks - 1);
    return job_barrier(self);
}

static void expect_survivors(bootstrap_job *job, const char *part)
{
    for (int i = 0; i < job->nranks; i++)
        if (i != victim) {
            job_join(&job->ranks[i]);
            job_expect_rank(&job->ranks[i], WB_ERR_PEER, part);
        }
}

static void every_survivor_notices_a_killed_rank(void **state)
{
    (void)state;
    const int cases[][2] = {{2, 0}, {2, 1}, {8, 0}, {8, 7}, {20, 11}};
    for (size_t i = 0; i < WB_COUNT(cases); i++) {
        bootstrap_job *job = job_with_victim(cases[i][0], cases[i][1], outlive_the_victim);
        start_all(job);
        assert_int_equal(kill(job->ranks[victim].pid, SIGKILL), 0);
        expect_survivors(job, "closed its connection");
        job_run(job);
        job_free(job);
    }
}

/* The news that it is lost reaches it from its other neighbours. */
static wb_status fall_silent_to_one_rank(job_rank *self)
{
    if (self->rank != victim)
        return outlive_the_victim(self);
    report_and_await(self, self->nranks);
    JOB_CHECK(silence_links_to(self->bootstrap, victim + 1));
    raise(SIGSTOP);
    return job_barrier(self);
}

static void a_rank_whose_host_fell_silent_is_lost_and_learns_it(void **state)
{
    (void)state;
    skip_unless_sockets_can_be_silenced();
    bootstrap_job *job = job_with_victim(8, 3, fall_silent_to_one_rank);
    for (int i = 0; i < job->nranks; i++)
        job->ranks[i].settings.heartbeat_ms = 100;
    start_all(job);
    expect_survivors(job, "rank 3 fell silent");
    assert_int_equal(kill(job->ranks[victim].pid, SIGCONT), 0);
    job_run(job);
    job_expect_rank(&job->ranks[victim], WB_ERR_PEER, "gave up on this rank");
    job_free(job);
}

enum { CHILD_STARTED = 1, CHILD_SAW_THE_END };

/* The child lasts until the survivors have finished. */
static wb_status fork_a_child(job_rank *self)
{
    if (self->rank == victim) {
        const pid_t child = fork();
        if (child == 0) {
            wb_bootstrap_abort(self->bootstrap);
            wb_bootstrap_destroy(self->bootstrap);
            self->job->other_stage = CHILD_STARTED;
            JOB_AWAIT(self->job->stage >= 2 * self->nranks - 1);
            self->job->other_stage += self->job->stage >= 2 * self->nranks - 1;
            _exit(0);
        }
        JOB_AWAIT(self->job->other_stage);
    }
    WB_TRY(job_barrier(self));
    WB_TRY(wb_bootstrap_send(self->bootstrap, victim, 1, NULL, 0, JOB_PATIENCE_MS));
    WB_TRY(job_barrier(self));
    return outlive_the_victim(self);
}

static void a_forked_child_neither_harms_its_parent_nor_hides_its_death(void **state)
{
    (void)state;
    bootstrap_job *job = job_with_victim(3, 0, fork_a_child);
    start_all(job);
    assert_int_equal(kill(job->ranks[victim].pid, SIGKILL), 0);
    expect_survivors(job, "closed its connection");
    job_run(job);
    JOB_AWAIT(job->other_stage == CHILD_SAW_THE_END);
    assert_int_equal(job->other_stage, CHILD_SAW_THE_END);
    job_free(job);
}

static wb_status time_out_then_meet(job_rank *self)
{
    report_and_await(self, self->nranks + 1);
    const wb_status status =
        wb_bootstrap_agree(self->bootstrap, "alloc", WB_OK, NULL, NULL, 0, 500);
    self->job->stage++;
    JOB_CHECK(status == WB_ERR_TIMEOUT);
    JOB_CHECK(strcmp(wb_last_error(), "alloc timed out after 500 ms waiting for rank 7") == 0);
    return job_barrier(self);
}

static void a_stopped_relay_gets_nobody_else_blamed(void **state)
{
    (void)state;
    bootstrap_job *job = job_with_victim(8, 7, time_out_then_meet);
    start_all(job);
    stop(&job->ranks[victim]);
    job->stage++;
    JOB_AWAIT(job->stage == 2 * job->nranks);
    assert_int_equal(kill(job->ranks[victim].pid, SIGCONT), 0);
    job_expect(job, WB_OK, "");
}

static wb_status wait_until_aborted(job_rank *self)
{
    self->job->stage++;
    const wb_status status = wb_bootstrap_recv(self->bootstrap, 1, 0, NULL, 0, JOB_PATIENCE_MS);
    JOB_CHECK(status == (self->rank == 1 ? WB_ERR_ABORTED : WB_ERR_PEER));
    report_and_await(self, 2 * self->nranks + 1);
    return job_barrier(self);
}

static void an_abort_releases_local_and_remote_waiters(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(3, wait_until_aborted);
    start_all(job);
    wb_bootstrap_abort(job->ranks[1].bootstrap);
    job->stage++;
    victim = 1;
    expect_survivors(job, "rank 1 aborted");
    job_run(job);
    job_expect_rank(&job->ranks[1], WB_ERR_ABORTED, "aborted");
    job_free(job);
}

/* Of 33 ranks, 3 and 14 are not neighbours, so nothing joins them once the others have left. */
static wb_status remain_as_a_pair(job_rank *self)
{
    if (self->rank != 3 && self->rank != victim)
        return WB_OK;
    const int other = 3 + victim - self->rank;
    for (int rank = 0; rank < self->nranks; rank++)
        if (rank != self->rank && rank != other) {
            JOB_AWAIT(self->losses[rank]);
            JOB_CHECK(self->losses[rank] == 1);
        }
    WB_TRY(wb_bootstrap_send(self->bootstrap, other, 0, NULL, 0, JOB_PATIENCE_MS));
    WB_TRY(wb_bootstrap_recv(self->bootstrap, other, 0, NULL, 0, JOB_PATIENCE_MS));
    JOB_CHECK(!wb_bootstrap_loss(self->bootstrap, other));
    self->job->stage++;
    return wb_bootstrap_recv(self->bootstrap, other, 1, NULL, 0, JOB_PATIENCE_MS);
}

static void the_last_two_ranks_still_watch_each_other(void **state)
{
    (void)state;
    bootstrap_job *job = job_with_victim(33, 14, remain_as_a_pair);
    job_start(&job->ranks[victim]);
    for (int i = 0; i < job->nranks; i++)
        if (i != victim)
            job_start(&job->ranks[i]);
    JOB_AWAIT(job->stage == 2);
    assert_int_equal(kill(job->ranks[victim].pid, SIGKILL), 0);
    job_run(job);
    job_expect_rank(&job->ranks[3], WB_ERR_PEER, "rank 14 ");
    assert_int_equal(job->stage, 2);
    job_free(job);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(every_survivor_notices_a_killed_rank),
        leak_checked_test(a_rank_whose_host_fell_silent_is_lost_and_learns_it),
        leak_checked_test(a_forked_child_neither_harms_its_parent_nor_hides_its_death),
        leak_checked_test(a_stopped_relay_gets_nobody_else_blamed),
        leak_checked_test(an_abort_releases_local_and_remote_waiters),
        leak_checked_test(the_last_two_ranks_still_watch_each_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
