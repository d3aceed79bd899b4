/* A rank that has run out of file descriptors answers its peers on the one it keeps in reserve. */
#include <poll.h>

#include "bootstrap/internal.h"
#include "comm/comm.h"
#include "support/descriptors.h"
#include "support/stderr_capture.h"
#include "support/worlds.h"

enum { CALLER, FULL, SHORT_MS = 300 };

static const world two_processes = {.nranks = 2, .processes = true};

/* The descriptors stay open until the process ends. */
static void take_every_free_descriptor(void)
{
    while (dup(STDOUT_FILENO) >= 0)
        ;
    expect(errno == EMFILE);
}

static struct rlimit run_out(world_rank *rank)
{
    expect_ok(wb_comm_barrier(rank->comm));
    const struct rlimit usual = limit_descriptors(rank->rank == FULL, 0);
    world_meet(rank);
    return usual;
}

static bool has_reserve(wb_bootstrap *b)
{
    pthread_mutex_lock(&b->lock);
    const bool has = b->reserve >= 0;
    pthread_mutex_unlock(&b->lock);
    return has;
}

static void receive_while_full(world_rank *rank)
{
    const struct rlimit usual = run_out(rank);
    for (int round = 0; round < 3; round++) {
        int received = -1;
        if (rank->rank == CALLER)
            expect_ok(wb_comm_send(rank->comm, FULL, 0, &round, sizeof round));
        world_meet(rank);
        if (rank->rank == FULL) {
            expect_ok(wb_comm_recv(rank->comm, CALLER, 0, &received, sizeof received));
            expect(received == round);
            expect_eventually(has_reserve(rank->comm->job.bootstrap));
            take_every_free_descriptor();
        }
        world_meet(rank);
    }
    expect(setrlimit(RLIMIT_NOFILE, &usual) == 0);
}

static void the_reserve_is_taken_back_after_each_answer(void **state)
{
    (void)state;
    assert_world(two_processes, receive_while_full);
}

static void dial_and_say_nothing(world_rank *rank)
{
    const struct rlimit usual = run_out(rank);
    wb_bootstrap *b = rank->comm->job.bootstrap;
    if (rank->rank == CALLER) {
        const wb_address *full = &b->directory->contacts[FULL].address;
        struct pollfd call = {.fd = socket(full->any.sa_family, SOCK_STREAM, 0), .events = POLLIN};
        expect(call.fd >= 0 && connect(call.fd, &full->any, wb_address_bytes(full)) == 0);
        expect(poll(&call, 1, SHORT_MS) == 0);
        close(call.fd);
    }
    world_meet(rank);
    expect(setrlimit(RLIMIT_NOFILE, &usual) == 0);
}

/* A peer's first frame may come after its connection. */
static void a_slow_caller_is_not_sent_away_while_nobody_else_waits(void **state)
{
    (void)state;
    assert_world(two_processes, dial_and_say_nothing);
}

static bool has_warned(void)
{
    const char *text = captured_stderr();
    return strstr(text, "rank 1 keeps a peer waiting") && strstr(text, "(see ulimit -n)");
}

static void lose_the_reserve(world_rank *rank)
{
    capture_stderr();
    const struct rlimit usual = run_out(rank);
    /* Below the reserve's number, so that closing it gains nothing. */
    const struct rlimit none = {STDERR_FILENO + 1, usual.rlim_max};
    expect(rank->rank == CALLER || setrlimit(RLIMIT_NOFILE, &none) == 0);
    world_meet(rank);
    int word = 7;
    if (rank->rank == CALLER) {
        expect_ok(wb_comm_send(rank->comm, FULL, 0, &word, sizeof word));
    } else {
        expect_eventually(has_warned());
        expect(setrlimit(RLIMIT_NOFILE, &usual) == 0);
        word = 0;
        expect_ok(wb_comm_recv(rank->comm, CALLER, 0, &word, sizeof word));
        expect(word == 7);
    }
    release_stderr();
    world_meet(rank);
}

static void without_it_the_rank_warns_and_answers_once_it_can(void **state)
{
    (void)state;
    assert_world(two_processes, lose_the_reserve);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reserve_is_taken_back_after_each_answer),
        cmocka_unit_test(a_slow_caller_is_not_sent_away_while_nobody_else_waits),
        cmocka_unit_test(without_it_the_rank_warns_and_answers_once_it_can),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
