/* How ranks find each other, and what each is told when they cannot. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "bootstrap/internal.h"
#include "support/bootstrap_job.h"
#include "support/cmocka_all.h"
#include "support/resources.h"

static wb_status gather_ranks(job_rank *self)
{
    int all[JOB_MAX_RANKS];
    WB_TRY(wb_bootstrap_agree(self->bootstrap, "gather", WB_OK, &self->rank, all, sizeof(int),
                              JOB_PATIENCE_MS));
    for (int i = 0; i < self->nranks; i++)
        JOB_CHECK(all[i] == i);
    return WB_OK;
}

static bootstrap_job *job_with_id(int nranks, const wb_id *id)
{
    bootstrap_job *job = job_new(nranks, gather_ranks);
    for (int i = 0; i < nranks; i++)
        job->ranks[i].options.id = id;
    return job;
}

static pthread_barrier_t callback_barrier;

static int allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    static char board[JOB_MAX_RANKS * 1024];
    const job_rank *self = arg;
    memcpy(board + bytes * (size_t)self->rank, mine, bytes);
    pthread_barrier_wait(&callback_barrier);
    memcpy(all, board, bytes * (size_t)self->nranks);
    pthread_barrier_wait(&callback_barrier);
    return self->job->stage;
}

static bootstrap_job *job_with_allgather(int nranks)
{
    bootstrap_job *job = job_new(nranks, gather_ranks);
    pthread_barrier_init(&callback_barrier, NULL, (unsigned)nranks);
    for (int i = 0; i < nranks; i++) {
        job->ranks[i].options.allgather = allgather;
        job->ranks[i].options.allgather_arg = &job->ranks[i];
        strcpy(job->ranks[i].settings.ifname, "=lo");
    }
    return job;
}

static void ranks_meet_in_all_three_ways(void **state)
{
    (void)state;
    const int sizes[] = {1, 2, 3, 8, 33};
    for (size_t i = 0; i < WB_COUNT(sizes); i++) {
        wb_id id;
        assert_int_equal(wb_id_create(&id), WB_OK);
        job_expect(job_with_id(sizes[i], &id), WB_OK, "");
        job_expect(job_new(sizes[i], gather_ranks), WB_OK, "");
        job_expect(job_with_allgather(sizes[i]), WB_OK, "");
    }
}

static bootstrap_job *job_at(const char *host)
{
    bootstrap_job *job = job_new(3, gather_ranks);
    for (int i = 0; i < job->nranks; i++)
        snprintf(job->ranks[i].settings.address, WB_SETTING_TEXT_BYTES, "%s:%d", host, job->port);
    return job;
}

static void an_address_may_be_a_name_or_ipv6(void **state)
{
    (void)state;
    job_expect(job_at("localhost"), WB_OK, "");
    wb_address probe = {.v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    int listener;
    if (wb_socket_listen(&probe, &listener) != WB_OK)
        skip();
    wb_socket_stop_listening(&listener);
    job_expect(job_at("[::1]"), WB_OK, "");
}

static void bad_addresses_are_explained(void **state)
{
    (void)state;
    const char *const bad[] = {"127.0.0.1",       "127.0.0.1:",   ":80",    "127.0.0.1:0",
                               "127.0.0.1:65536", "127.0.0.1:8x", "::1:80", "[::1]80"};
    for (size_t i = 0; i < WB_COUNT(bad); i++) {
        wb_rendezvous rendezvous;
        assert_int_equal(wb_rendezvous_from_address(bad[i], &rendezvous), WB_ERR_ARG);
        assert_contains(wb_last_error(), "host:port");
    }
}

static void exactly_one_way_to_meet_is_needed(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, NULL);
    job->ranks[0].settings.address[0] = '\0';
    job->ranks[1].options.address = job->ranks[1].settings.address;
    job->ranks[1].options.allgather = allgather;
    job_run(job);
    job_expect_rank(&job->ranks[0], WB_ERR_ARG, "set WB_ADDRESS");
    job_expect_rank(&job->ranks[1], WB_ERR_ARG, "only one of");
    job_free(job);
}

static void bad_ids_are_explained(void **state)
{
    (void)state;
    wb_id id = {{0}};
    assert_int_equal(wb_id_create(NULL), WB_ERR_ARG);
    job_expect(job_with_id(2, &id), WB_ERR_ARG, "did not come from wb_id_create");

    assert_int_equal(wb_id_create(&id), WB_OK);
    bootstrap_job *job = job_with_id(1, &id);
    job->ranks[0].forked = true;
    job_expect(job, WB_ERR_ARG, "another process");

    job_expect(job_with_id(2, &id), WB_OK, "");
    job = job_with_id(2, &id);
    job_run(job);
    job_expect_rank(&job->ranks[0], WB_ERR_ARG, "used up");
    job_expect_rank(&job->ranks[1], WB_ERR_PEER, "used up");
    job_free(job);
}

static void an_id_that_makes_no_communicator_gives_its_socket_back(void **state)
{
    (void)state;
    const int descriptors = count_entries("/proc/self/fd");
    wb_id id = {{0}};
    assert_int_equal(wb_id_destroy(NULL), WB_ERR_ARG);
    assert_int_equal(wb_id_destroy(&id), WB_ERR_ARG);
    assert_int_equal(wb_id_create(&id), WB_OK);
    for (int i = 0; i < 2; i++)
        assert_int_equal(wb_id_destroy(&id), WB_OK);
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
    job_expect(job_with_id(1, &id), WB_ERR_ARG, "used up");

    wb_comm *comm;
    wb_options options = WB_OPTIONS_INIT;
    options.id = &id;
    options.nranks = 1;
    options.address = "127.0.0.1:7"; /* refused beside an id, so never dialled */
    assert_int_equal(wb_id_create(&id), WB_OK);
    for (options.rank = 1; options.rank >= 0; options.rank--) {
        assert_int_equal(wb_comm_create(&options, &comm), WB_ERR_ARG);
        assert_int_equal(count_entries("/proc/self/fd"), descriptors + options.rank);
    }
    assert_contains(wb_last_error(), "only one of");
}

static void allgather_failures_reach_every_rank(void **state)
{
    (void)state;
    bootstrap_job *job = job_with_allgather(3);
    strcpy(job->ranks[0].settings.ifname, "=absent0");
    job_expect(job, WB_ERR_ARG, "rank 0: no running network interface");

    job = job_with_allgather(3);
    job->stage = 7;
    job_expect(job, WB_ERR_SYSTEM, "callback failed with 7");

    job = job_with_allgather(3);
    job->ranks[2].settings.rank = 0;
    job_expect(job, WB_ERR_MISMATCH, "rank 0 in place 2");
}

static void absent_ranks_are_named_at_the_earliest_deadline(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(5, NULL);
    job->nranks = 3;
    job->ranks[1].settings.timeout_ms = 500;
    job_expect(job, WB_ERR_TIMEOUT, "waiting for rank 3, rank 4, which never arrived");
}

static void a_late_rank_0_is_not_blamed_for_an_absent_rank(void **state)
{
    (void)state;
    wb_id id;
    assert_int_equal(wb_id_create(&id), WB_OK);
    bootstrap_job *job = job_with_id(3, &id);
    job->nranks = 2;
    job->ranks[1].settings.timeout_ms = 1300;
    job_start(&job->ranks[1]);
    wb_sleep_us(1100000); /* longer than a rank waits for rank 0's last word */
    job_expect(job, WB_ERR_TIMEOUT, "waiting for rank 2, which never arrived");
}

/* Each conflict ends a meeting slowly, so all of them run at once. */
static void conflicts_are_named_on_every_rank(void **state)
{
    (void)state;
    bootstrap_job *jobs[5];
    for (size_t i = 0; i < WB_COUNT(jobs); i++)
        jobs[i] = job_new(4, NULL);
    jobs[0]->ranks[3].settings.rank = 1;
    jobs[1]->ranks[3].settings.rank = 0;
    jobs[2]->ranks[2].settings.nranks = 6;
    jobs[3]->ranks[1].options.layout = 99;
    strcpy(jobs[4]->ranks[2].settings.ifname, "absent0");
    for (size_t i = 0; i < WB_COUNT(jobs); i++) {
        job_start(&jobs[i]->ranks[0]);
        close(job_connect(jobs[i]->port));
        for (int rank = 1; rank < 4; rank++)
            job_start(&jobs[i]->ranks[rank]);
    }
    job_expect(jobs[0], WB_ERR_MISMATCH, "two ranks claim to be rank 1");
    job_expect(jobs[1], WB_ERR_MISMATCH, "two ranks claim to be rank 0");
    job_expect(jobs[2], WB_ERR_MISMATCH, "rank 2 has nranks 6, but rank 0 has nranks 4");
    job_expect(jobs[3], WB_ERR_MISMATCH, "layout version 99, but rank 0 has");
    job_expect(jobs[4], WB_ERR_ARG, "rank 2: no running network interface");
}

/* Joins by hand, and returns once rank 0 has admitted the rank. */
static int join_as(const bootstrap_job *job, int rank, uint32_t major)
{
    const wb_settings *settings = &job->ranks[0].settings;
    wb_rendezvous rendezvous;
    assert_int_equal(wb_rendezvous_from_address(settings->address, &rendezvous), WB_OK);
    assert_int_equal(wb_secret_at_address(settings, &rendezvous.secret), WB_OK);
    wb_frame_header header = {WB_FRAME_JOIN, (uint32_t)rank, 0, sizeof(wb_join)};
    const wb_join join = {
        .version = {major, WB_VERSION_MINOR, WB_VERSION_PATCH},
        .layout = WB_LAYOUT_VERSION,
        .nranks = settings->nranks,
        .contact = {.address = rendezvous.addresses.each[0],
                    .neighbour_port = *wb_address_port(rendezvous.addresses.each)}};
    const int fd = job_connect(job->port);
    assert_true(job_prove(fd, &rendezvous.secret, 0));
    assert_int_equal(write(fd, &header, sizeof header), sizeof header);
    assert_int_equal(write(fd, &join, sizeof join), sizeof join);
    assert_int_equal(recv(fd, &header, sizeof header, MSG_WAITALL), sizeof header);
    assert_int_equal(header.type, WB_FRAME_ADMITTED);
    return fd;
}

static void a_straggler_hears_of_both_versions(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(3, NULL);
    job->nranks = 2;
    job_start(&job->ranks[0]);
    close(join_as(job, 2, 77));
    job_run(job);
    char ours[32];
    snprintf(ours, sizeof ours, "rank 0 has %d.%d.%d", WB_VERSION_MAJOR, WB_VERSION_MINOR,
             WB_VERSION_PATCH);
    assert_contains(job->ranks[1].error, ours);
    job_expect(job, WB_ERR_MISMATCH, "rank 2 has Warpbell 77.");
}

static void a_death_during_set_up_is_named(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(3, NULL);
    job->nranks = 2;
    job_start(&job->ranks[0]);
    close(join_as(job, 2, WB_VERSION_MAJOR));
    job_expect(job, WB_ERR_PEER, "rank 2 closed its connection during set-up");

    /* This one is in the directory, but nothing listens at its address. */
    job = job_new(8, NULL);
    job->nranks = 7;
    job_start(&job->ranks[0]);
    const int fd = join_as(job, 7, WB_VERSION_MAJOR);
    for (int i = 1; i < job->nranks; i++)
        job_start(&job->ranks[i]);
    assert_int_equal(poll(&(struct pollfd){fd, POLLIN, 0}, 1, JOB_PATIENCE_MS), 1);
    close(fd);
    job_expect(job, WB_ERR_PEER, "rank 7 is gone");
}

static void a_rank_0_that_never_listens_is_named(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, NULL);
    job->nranks = 1;
    job->ranks[0].settings.rank = 1;
    job_set_timeout(job, 100);
    job_expect(job, WB_ERR_TIMEOUT, "waiting for rank 0 to listen at 127.0.0.1:");
}

static void a_port_in_use_is_named(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, NULL);
    assert_int_equal(listen(job->port_holder, 4), 0);
    job_set_timeout(job, 100);
    job_run(job);
    job_expect_rank(&job->ranks[0], WB_ERR_SYSTEM, "Address already in use");
    job_expect_rank(&job->ranks[1], WB_ERR_TIMEOUT, "another program has the port");
    job_free(job);
}

static void a_wrong_token_is_hinted_at_and_disturbs_nothing(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, gather_ranks);
    job_rank *outsider = &job->ranks[2];
    outsider->job = job;
    outsider->options = job->ranks[1].options;
    outsider->settings = job->ranks[1].settings;
    outsider->settings.timeout_ms = 100;
    strcpy(outsider->settings.token, "open barley, open");
    job_start(&job->ranks[0]);
    close(job_connect(job->port));
    job_start(outsider);
    job_join(outsider);
    job_expect_rank(outsider, WB_ERR_TIMEOUT, "WB_TOKEN");
    job_expect(job, WB_OK, "");
}

enum { STRANGERS = 150 };

/* A third are silent, a third stop within a header, and a third send garbage. */
static void crowd(int port, int fds[STRANGERS])
{
    char garbage[300];
    memset(garbage, 0xff, sizeof garbage);
    for (int i = 0; i < STRANGERS; i++) {
        const size_t lengths[] = {0, 7, sizeof garbage};
        fds[i] = job_connect(port);
        send(fds[i], garbage, lengths[i % 3], MSG_NOSIGNAL);
    }
}

static int count_answers(const int fds[STRANGERS])
{
    int answers = 0;
    for (int i = 0; i < STRANGERS; i++) {
        char byte;
        answers += fds[i] < 0 || recv(fds[i], &byte, 1, MSG_DONTWAIT) > 0;
        close(fds[i]);
    }
    return answers;
}

static wb_status work_in_a_crowd(job_rank *self)
{
    int fds[STRANGERS], value = 0;
    if (self->rank == 0) {
        WB_TRY(job_barrier(self));
        WB_TRY(wb_bootstrap_send(self->bootstrap, 1, 0, &value, sizeof value, JOB_PATIENCE_MS));
        return job_barrier(self);
    }
    crowd(ntohs(*wb_address_port(&self->bootstrap->self.contact.address)), fds);
    WB_TRY(job_barrier(self));
    WB_TRY(wb_bootstrap_recv(self->bootstrap, 0, 0, &value, sizeof value, JOB_PATIENCE_MS));
    JOB_CHECK(count_answers(fds) == 0);
    return job_barrier(self);
}

static void strangers_learn_nothing_and_disturb_nothing(void **state)
{
    (void)state;
    int fds[STRANGERS];
    bootstrap_job *job = job_new(2, work_in_a_crowd);
    job_start(&job->ranks[0]);
    crowd(job->port, fds);
    job_expect(job, WB_OK, "");
    assert_int_equal(count_answers(fds), 0);
}

static void every_shortage_of_descriptors_fails_cleanly(void **state)
{
    (void)state;
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    for (int spare = 0; spare < 6; spare++) {
        bootstrap_job *job = job_new(2, NULL);
        job->nranks = 1;
        job_set_timeout(job, 1);
        const struct rlimit tight = {(rlim_t)(job->port_holder + 1 + spare), usual.rlim_max};
        wb_bootstrap *bootstrap;
        assert_int_equal(setrlimit(RLIMIT_NOFILE, &tight), 0);
        const wb_status status = wb_bootstrap_create(
            &job->ranks[0].options, &job->ranks[0].settings, NULL, NULL, &bootstrap);
        assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
        assert_int_equal(status, WB_ERR_SYSTEM);
        assert_contains(wb_last_error(), "Too many open files");
        job_free(job);
    }
}

int main(void)
{
    setenv("WB_IFNAME", "lo", 1);
    const struct CMUnitTest tests[] = {
        leak_checked_test(ranks_meet_in_all_three_ways),
        leak_checked_test(an_address_may_be_a_name_or_ipv6),
        leak_checked_test(bad_addresses_are_explained),
        leak_checked_test(exactly_one_way_to_meet_is_needed),
        leak_checked_test(bad_ids_are_explained),
        leak_checked_test(an_id_that_makes_no_communicator_gives_its_socket_back),
        leak_checked_test(allgather_failures_reach_every_rank),
        leak_checked_test(absent_ranks_are_named_at_the_earliest_deadline),
        leak_checked_test(a_late_rank_0_is_not_blamed_for_an_absent_rank),
        leak_checked_test(conflicts_are_named_on_every_rank),
        leak_checked_test(a_straggler_hears_of_both_versions),
        leak_checked_test(a_death_during_set_up_is_named),
        leak_checked_test(a_rank_0_that_never_listens_is_named),
        leak_checked_test(a_port_in_use_is_named),
        leak_checked_test(a_wrong_token_is_hinted_at_and_disturbs_nothing),
        leak_checked_test(strangers_learn_nothing_and_disturb_nothing),
        leak_checked_test(every_shortage_of_descriptors_fails_cleanly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
