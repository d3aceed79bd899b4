/* Ranks leave, are given up on, and join. A world's last rank stays out at first, as the newcomer.
 */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/other_secret.h"
#include "support/resources.h"
#include "support/stopping.h"
#include "support/worlds.h"

enum { RANKS = 3, ROOM = 4, NEWCOMER = RANKS, DATA = 4096, BYTES = 1 << 16, KEEPSAKE = 8192 };

/* Shared with forked ranks. */
typedef struct noticeboard {
    wb_id invitation;
    uint32_t is_invited, has_gone, has_woken;
    uint32_t victim, process;
} noticeboard;

static noticeboard *board;

/* Each member puts to each and fetches that back, behind a barrier.
 * values: the team, a bit for each member, a seed. */
KERNEL(all_to_all)
{
    const int rank = wb_rank(k.ctx);
    words_at(k, DATA)[0] = pattern(k.values[2], (uint64_t)rank);
    for (int peer = 0; peer < ROOM; peer++) {
        CHECK(wb_alive(k.ctx, peer) == (k.values[1] >> peer & 1));
        if (!(k.values[1] >> peer & 1))
            continue;
        const wb_link link = wb_link_to(k.ctx, peer, peer);
        const wb_ref mine = wb_at(k.buffer, 8 * (size_t)rank);
        CHECK_OK(wb_put(link, mine, wb_at(k.buffer, DATA), 8, WB_THREAD));
        words_at(k, DATA)[1] = 0;
        CHECK_OK(wb_fetch_add64(link, mine, 0, wb_at(k.buffer, DATA + 8)));
        CHECK_OK(wb_flush(link, WB_THREAD));
        CHECK(words_at(k, DATA)[1] == words_at(k, DATA)[0]);
    }
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_THREAD));
    for (int peer = 0; peer < ROOM; peer++)
        CHECK(!(k.values[1] >> peer & 1) || words_at(k, 0)[peer] == pattern(k.values[2], peer));
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_THREAD));
    CHECK_OK(wb_flush_all(k.ctx, WB_THREAD));
}

static uint64_t keepsake_of(world_rank *rank)
{
    uint64_t word;
    world_copy(rank, &word, (char *)wb_buffer_ptr(rank->comm, rank->buffer) + KEEPSAKE,
               sizeof word);
    return word;
}

/* The job's ranks free a buffer first, so that a newcomer's would get other numbers by itself. */
static wb_team start_up(world_rank *rank, size_t bytes)
{
    const uint64_t keepsake = 77;
    wb_team team;
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    if (rank->rank != NEWCOMER) {
        expect_ok(wb_alloc(rank->comm, 64, &rank->buffer));
        expect_ok(wb_free(rank->comm, rank->buffer));
    }
    expect_ok(wb_alloc(rank->comm, bytes, &rank->buffer));
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    world_copy(rank, (char *)wb_buffer_ptr(rank->comm, rank->buffer) + KEEPSAKE, &keepsake, 8);
    kernels_report(rank);
    return team;
}

static wb_team found_the_job(world_rank *rank)
{
    rank->options.nranks = RANKS;
    rank->options.max_ranks = ROOM;
    const wb_team team = start_up(rank, BYTES);
    expect(wb_comm_epoch(rank->comm) == 0 && wb_comm_max_ranks(rank->comm) == ROOM);
    expect_ok(wb_comm_barrier(rank->comm));
    RUN(rank, all_to_all, 1, 1, (uint64_t)team, 7, 1);
    expect_ok(wb_comm_barrier(rank->comm));
    return team;
}

static void invite(world_rank *rank)
{
    expect_ok(wb_comm_invite(rank->comm, &board->invitation));
    wb_store32(&board->is_invited, 1);
}

static wb_team knock_as(world_rank *rank, int number, size_t bytes)
{
    expect_eventually(wb_load32(&board->is_invited));
    rank->options.id = &board->invitation;
    rank->options.rank = number;
    rank->options.nranks = RANKS;
    const wb_team team = start_up(rank, bytes);
    expect(wb_comm_epoch(rank->comm) == -1 && wb_comm_max_ranks(rank->comm) == ROOM);
    return team;
}

static void work_together(world_rank *rank, wb_team team, uint64_t members)
{
    const int own = wb_comm_rank(rank->comm) + 1;
    int all[ROOM] = {0};
    wb_buffer another;
    expect(keepsake_of(rank) == 77);
    expect_ok(wb_comm_allgather(rank->comm, &own, all, sizeof own));
    for (int peer = 0; peer < ROOM; peer++)
        expect(all[peer] == (members >> peer & 1 ? peer + 1 : 0) &&
               wb_comm_alive(rank->comm, peer) == (members >> peer & 1));
    expect_ok(wb_alloc(rank->comm, 64, &another));
    expect_ok(wb_comm_barrier(rank->comm));
    RUN(rank, all_to_all, 1, 1, (uint64_t)team, members, 2 + (uint64_t)wb_comm_epoch(rank->comm));
    expect_ok(wb_free(rank->comm, another));
    expect_ok(wb_comm_status(rank->comm));
    expect_ok(wb_comm_barrier(rank->comm));
}

static void go(world_rank *rank)
{
    wb_store32(&board->has_gone, rank->setup->processes);
    if (rank->setup->processes)
        world_die(rank);
    expect_ok(wb_comm_abort(rank->comm));
    wb_comm_destroy(rank->comm); /* a thread can write to its peers until then */
    rank->comm = NULL;
    wb_store32(&board->has_gone, 1);
}

static void lose_and_replace(world_rank *rank)
{
    const int victim = (int)board->victim, inviter = (victim + 2) % RANKS;
    wb_team team;
    if (rank->rank == NEWCOMER) {
        team = knock_as(rank, victim, BYTES);
    } else {
        team = found_the_job(rank);
        if (rank->rank == victim) {
            go(rank);
            return;
        }
        const int note = 5;
        int received = 0;
        expect_ok(wb_comm_send(rank->comm, RANKS - victim - rank->rank, 9, &note, sizeof note));
        expect_error(wb_comm_barrier(rank->comm), WB_ERR_PEER, "");
        expect_ok(wb_comm_regroup(rank->comm, 0));
        expect(wb_comm_epoch(rank->comm) == 1 && wb_comm_nranks(rank->comm) == RANKS);
        expect_ok(wb_comm_recv(rank->comm, RANKS - victim - rank->rank, 9, &received, sizeof note));
        expect(received == note);
        work_together(rank, team, 7u ^ 1u << victim);
        expect_eventually(wb_load32(&board->has_gone));
        if (rank->rank == inviter)
            invite(rank);
    }
    expect_ok(wb_comm_regroup(rank->comm, 1));
    expect(wb_comm_epoch(rank->comm) == 2 && wb_comm_nranks(rank->comm) == RANKS);
    work_together(rank, team, 7);
    expect_ok(wb_team_destroy(rank->comm, team));
    expect_ok(wb_free(rank->comm, rank->buffer));
}

static void run_world(world setup, void (*rank_main)(world_rank *rank), bool on_gpu_too)
{
    const uint32_t victim = board->victim;
    setup.nranks = RANKS + 1;
    setup.bare = true;
    for (int gpu = 0; gpu <= on_gpu_too; gpu++) {
        memset(board, 0, sizeof *board);
        board->victim = victim;
        gpu ? assert_world_on_gpu(setup, rank_main) : (void)assert_world(setup, rank_main);
    }
}

static void on_every_route(void (*rank_main)(world_rank *rank))
{
    static const model_config model = {.adapters = 4, .seed = 2};
    const world worlds[] = {{0},
                            {.processes = true},
                            {.processes = PROXIES_IN_PROCESSES, .engine = "copy"},
                            {.engine = "mlx5", .model = &model},
                            {.engine = "verbs", .hosts = "aabb", .model = &model},
                            {.processes = PROXIES_IN_PROCESSES, .engine = "fabric"}};
    for (int i = 0; i < 5 + HAS_LIBFABRIC; i++)
        run_world(worlds[i], rank_main, board->victim == 0);
}

static void any_rank_is_left_out_and_replaced_while_the_others_keep_their_handles(void **state)
{
    (void)state;
    for (board->victim = 0; board->victim < RANKS; board->victim += 2)
        on_every_route(lose_and_replace);
}

static void grow(world_rank *rank)
{
    const wb_team team =
        rank->rank == NEWCOMER ? knock_as(rank, RANKS, BYTES) : found_the_job(rank);
    if (rank->rank == 1) {
        invite(rank);
        expect_eventually(wb_comm_applicants(rank->comm) == 1);
    }
    expect_error(wb_comm_regroup(rank->comm, ROOM), WB_ERR_ARG, "max_ranks is 4");
    expect_ok(wb_comm_regroup(rank->comm, 1));
    expect(wb_comm_nranks(rank->comm) == ROOM && wb_comm_applicants(rank->comm) == 0);
    work_together(rank, team, 15);
}

static void a_job_grows_to_max_ranks(void **state)
{
    (void)state;
    board->victim = 0;
    on_every_route(grow);
    const world first_queued_peer = {.engine = "copy", .hosts = "aaab"};
    run_world(first_queued_peer, grow, true);
}

KERNEL(meet_on_host_and_rail)
{
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_THREAD));
    CHECK_OK(wb_barrier((wb_team)k.values[1], WB_THREAD));
}

static void start_on_the_rail(world_rank *rank, wb_team teams[2])
{
    const int far = rank->rank ^ 3;
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect_ok(wb_team_create(rank->comm, NULL, WB_HOST_RANKS, &teams[0]));
    expect_ok(wb_team_create(rank->comm, NULL, WB_RAIL_RANKS, &teams[1]));
    expect_ok(wb_comm_connect(rank->comm, &far, 1));
}

/* Host "b" goes, and rank 3 comes back before rank 2. */
static void come_back_in_another_order(world_rank *rank)
{
    wb_team teams[2];
    int rail[ROOM];
    start_on_the_rail(rank, teams);
    world_meet(rank);
    if (rank->rank >= 2) {
        wb_comm_destroy(rank->comm);
        expect_eventually(wb_load32(&board->is_invited) == 4u - (uint32_t)rank->rank);
        rank->options.id = &board->invitation;
        start_on_the_rail(rank, teams);
        expect(wb_comm_host_ranks(rank->comm, rail, ROOM) == 0);
        expect_ok(wb_comm_regroup(rank->comm, 1));
    } else {
        expect_eventually(!wb_comm_alive(rank->comm, 2) && !wb_comm_alive(rank->comm, 3));
        expect_ok(wb_comm_regroup(rank->comm, 0));
    }
    for (int epoch; (epoch = wb_comm_epoch(rank->comm)) < 3;) {
        if (rank->rank == 0) {
            expect_ok(wb_comm_invite(rank->comm, &board->invitation));
            wb_store32(&board->is_invited, (uint32_t)epoch);
        }
        expect_ok(wb_comm_regroup(rank->comm, 1));
    }
    expect(wb_comm_rail_ranks(rank->comm, rail, ROOM) == 2 && rail[0] == rank->rank % 2 &&
           rail[1] == rank->rank % 2 + 2);
    expect(wb_comm_connected(rank->comm, rank->rank ^ 3));
    RUN(rank, meet_on_host_and_rail, 1, 1, (uint64_t)teams[0], (uint64_t)teams[1]);
    expect_ok(wb_comm_barrier(rank->comm));
}

static void replacements_get_their_predecessors_rails_teams_and_links(void **state)
{
    (void)state;
    const world setup = {.engine = "copy", .hosts = "aabb", .settings = {"WB_CONNECT=rail"}};
    run_world(setup, come_back_in_another_order, false);
}

enum { OTHER_SIZE, TAKEN_NUMBER, OTHER_CHANNELS, DIES, WITHDRAWN, FORGED, STOPS, MISFITS };

static void *stop_once_it_has_applied(void *unused)
{
    while (!wb_load32(&board->has_gone))
        usleep(1000);
    wb_store32(&board->process, (uint32_t)getpid());
    wake_up_in_any_case();
    raise(SIGSTOP);
    return unused;
}

static void be_a_misfit(world_rank *rank, uint32_t how, const char *words)
{
    if (how == OTHER_CHANNELS)
        rank->options.channels = 3;
    if (how == FORGED) {
        expect_eventually(wb_load32(&board->is_invited));
        change_secret(&board->invitation);
    }
    knock_as(rank, how == TAKEN_NUMBER ? 1 : RANKS, how == OTHER_SIZE ? 2 * BYTES : BYTES);
    if (how == DIES)
        go(rank);
    pthread_t stopper;
    if (how == STOPS)
        expect(pthread_create(&stopper, NULL, stop_once_it_has_applied, NULL) == 0 &&
               pthread_detach(stopper) == 0);
    const bool is_ignored = how == WITHDRAWN || how == FORGED;
    expect_ok(wb_comm_set_timeouts(rank->comm, is_ignored ? 300 : how == STOPS ? 3000 : 0, 0));
    expect(wb_comm_regroup(rank->comm, 1) != WB_OK && wb_comm_epoch(rank->comm) == -1);
    expect_words(is_ignored ? "did not admit this rank" : how == STOPS ? "" : words);
}

static void refuse_a_misfit(world_rank *rank)
{
    const uint32_t how = board->victim;
    const char *const words[MISFITS] = {"of 131072 bytes",   "that number is taken", "WB_CHANNELS",
                                        "only 0 of 1",       "only 0 invitations",   "only 0 of 1",
                                        "lost on its way in"};
    if (rank->rank == NEWCOMER) {
        be_a_misfit(rank, how, words[how]);
        return;
    }
    const wb_team team = found_the_job(rank);
    if (rank->rank == 0) {
        expect_ok(wb_comm_invite(rank->comm, &board->invitation));
        if (how == WITHDRAWN)
            expect_ok(wb_comm_uninvite(rank->comm, &board->invitation));
        wb_store32(&board->is_invited, 1);
    }
    if (rank->rank == 0 && how == STOPS) {
        expect_eventually(wb_comm_applicants(rank->comm) == 1);
        wb_store32(&board->has_gone, 1);
        expect_eventually(wb_load32(&board->process) && is_stopped((pid_t)board->process));
    }
    expect_ok(wb_comm_barrier(rank->comm));
    expect_ok(wb_comm_set_timeouts(rank->comm, how >= DIES ? 1000 : 0, 0));
    expect_error(wb_comm_regroup(rank->comm, 1),
                 how == WITHDRAWN || how == STOPS ? WB_ERR_PEER
                 : how >= DIES                    ? WB_ERR_TIMEOUT
                                                  : WB_ERR_MISMATCH,
                 words[how]);
    expect_words("the other ranks have regrouped");
    if (rank->rank == 0 && how == STOPS)
        kill((pid_t)board->process, SIGCONT);
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    expect(wb_comm_epoch(rank->comm) == 1 && wb_comm_nranks(rank->comm) == RANKS);
    work_together(rank, team, 7);
}

static void a_newcomer_that_differs_dies_or_has_no_invitation_leaves_the_job_working(void **state)
{
    (void)state;
    const world processes = {.processes = true};
    for (board->victim = 0; board->victim < MISFITS; board->victim++)
        run_world(processes, refuse_a_misfit, false);
}

/* Its stores go to the mappings that it had before it was stopped. */
static void sleep_through_a_regroup(world_rank *rank)
{
    const uint64_t junk = 13;
    char *theirs = (char *)wb_buffer_peer_ptr(rank->comm, rank->buffer, 1);
    wb_store32(&board->process, (uint32_t)getpid());
    wake_up_in_any_case();
    raise(SIGSTOP);
    if (theirs)
        world_copy(rank, theirs + KEEPSAKE, &junk, sizeof junk);
    const wb_location keepsake = {rank->buffer, KEEPSAKE}, signal = {rank->buffer, DATA + 64};
    const wb_location source = {rank->buffer, DATA};
    (void)wb_stream_put_signal(rank->comm, 2, 0, keepsake, source, 8, signal, NULL);
    expect_error(wb_comm_regroup(rank->comm, 0), WB_ERR_PEER, "which is shut out");
    expect(wb_comm_epoch(rank->comm) == 0 && !wb_comm_alive(rank->comm, 1));
    expect_error(wb_comm_barrier(rank->comm), WB_ERR_PEER, "gave up on this rank");
    wb_store32(&board->has_woken, 1);
}

static void shut_out_a_sleeper(world_rank *rank)
{
    wb_team team;
    world_add_setting(rank, "WB_LINK_TIMEOUT_MS=1000");
    if (rank->rank == NEWCOMER) {
        team = knock_as(rank, 0, BYTES);
    } else {
        team = found_the_job(rank);
        if (rank->rank == 0) {
            sleep_through_a_regroup(rank);
            return;
        }
        expect_eventually(wb_load32(&board->process) && is_stopped((pid_t)board->process));
        if (rank->rank == 1)
            invite(rank);
        expect_ok(wb_comm_set_timeouts(rank->comm, 1500, 0));
    }
    expect_ok(wb_comm_regroup(rank->comm, 1));
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    if (rank->rank == 1)
        kill((pid_t)board->process, SIGCONT);
    expect_eventually(wb_load32(&board->has_woken));
    work_together(rank, team, 7);
}

static void a_rank_that_was_given_up_on_is_shut_out_and_told_so(void **state)
{
    (void)state;
    const world mapped = {.processes = true}, queued = {.processes = true, .engine = "copy"};
    run_world(mapped, shut_out_a_sleeper, false);
    if (PROXIES_IN_PROCESSES)
        run_world(queued, shut_out_a_sleeper, false);
}

static wb_status follow(void *arg, wb_regroup_step step)
{
    (void)arg;
    (void)step;
    return WB_OK;
}

/* Ranks are threads, so rank 0's mappings keep the others' memory from moving. It stays away from
 * the first regroup, and rank 2 leaves before the second. */
static void keep_memory_from_moving(world_rank *rank)
{
    if (rank->rank == NEWCOMER) {
        knock_as(rank, 0, BYTES);
        expect_error(wb_comm_regroup(rank->comm, 1), WB_ERR_PEER, "end that rank first");
        return;
    }
    found_the_job(rank);
    if (rank->rank == 0) {
        expect_eventually(wb_load32(&board->has_woken));
        go(rank);
        return;
    }
    expect_ok(wb_comm_set_timeouts(rank->comm, 1000, 0));
    expect_ok(wb_comm_regroup(rank->comm, 0));
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    expect_ok(wb_comm_barrier(rank->comm));
    if (rank->rank == 2) {
        wb_comm_destroy(rank->comm);
        rank->comm = NULL;
        return;
    }
    expect_eventually(!wb_comm_alive(rank->comm, 2));
    invite(rank);
    expect_error(wb_comm_regroup(rank->comm, 1), WB_ERR_PEER, "no newcomer was admitted");
    expect_ok(wb_buffer_follow_regroups(rank->comm, rank->buffer, follow, NULL));
    expect_error(wb_comm_regroup(rank->comm, 0), WB_ERR_PEER, "end that rank first");
    expect(wb_comm_epoch(rank->comm) == 2);
    wb_store32(&board->has_woken, 1);
    expect_eventually(wb_load32(&board->has_gone));
    expect_ok(wb_comm_regroup(rank->comm, 0));
}

static void memory_that_a_sleeper_can_write_is_not_taken_into_new_use(void **state)
{
    (void)state;
    const world threads = {0};
    run_world(threads, keep_memory_from_moving, false);
}

static void free_before_and_after(world_rank *rank)
{
    wb_buffer extra;
    if (rank->rank == NEWCOMER)
        return;
    const wb_team team = found_the_job(rank);
    expect_ok(wb_alloc(rank->comm, 64, &extra));
    expect_ok(wb_comm_barrier(rank->comm));
    if (rank->rank == 0) {
        wb_comm_destroy(rank->comm);
        rank->comm = NULL;
        return;
    }
    if (rank->rank == 1)
        expect_ok(wb_free(rank->comm, extra));
    expect_error(wb_comm_regroup(rank->comm, 0), WB_ERR_MISMATCH, "buffers, teams and wb_moes");
    if (rank->rank == 2)
        expect_ok(wb_free(rank->comm, extra));
    expect_ok(wb_comm_regroup(rank->comm, 0));
    work_together(rank, team, 6);
}

static void survivors_that_have_freed_other_buffers_can_catch_up(void **state)
{
    (void)state;
    const world threads = {0};
    run_world(threads, free_before_and_after, false);
}

static void regroup_alone(world_rank *rank)
{
    if (rank->rank == NEWCOMER)
        return;
    const wb_team team = found_the_job(rank);
    if (rank->rank == 2) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_error(wb_comm_regroup(rank->comm, 0), WB_ERR_TIMEOUT, "none was given up on");
        expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
        wb_store32(&board->has_woken, 1);
    }
    expect_eventually(wb_load32(&board->has_woken));
    expect(wb_comm_epoch(rank->comm) == 0);
    work_together(rank, team, 7);
    expect_ok(wb_comm_regroup(rank->comm, 0));
    work_together(rank, team, 7);
}

static void a_minority_gives_up_on_nobody(void **state)
{
    (void)state;
    const world threads = {0};
    run_world(threads, regroup_alone, false);
}

static void ask_for_too_little_room(world_rank *rank)
{
    rank->options.max_ranks = rank->rank ? 1 : 2;
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_ARG, "max_ranks is 1");
}

static void max_ranks_must_hold_the_ranks(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .bare = true};
    assert_world(setup, ask_for_too_little_room);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_rank_is_left_out_and_replaced_while_the_others_keep_their_handles),
        leak_checked_test(a_job_grows_to_max_ranks),
        cmocka_unit_test(a_newcomer_that_differs_dies_or_has_no_invitation_leaves_the_job_working),
        cmocka_unit_test(a_rank_that_was_given_up_on_is_shut_out_and_told_so),
        leak_checked_test(replacements_get_their_predecessors_rails_teams_and_links),
        leak_checked_test(memory_that_a_sleeper_can_write_is_not_taken_into_new_use),
        leak_checked_test(survivors_that_have_freed_other_buffers_can_catch_up),
        leak_checked_test(a_minority_gives_up_on_nobody),
        cmocka_unit_test(max_ranks_must_hold_the_ranks),
    };
    board = (noticeboard *)mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
