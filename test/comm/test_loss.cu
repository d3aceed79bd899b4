/* A rank dies, falls silent or leaves: the others go on, and can start afresh. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/silence.h"
#include "support/stopping.h"
#include "support/worlds.h"

#define BYTES 16384
#define OUT 4096
#define IN 8192
#define WORDS 64
#define NOBODY 99

enum { NEVER_SET, ROUNDS };

/* Shared with forked ranks. */
typedef struct board {
    int victim;
    bool stops;
    pid_t process;
    int64_t lost_at_us;
    wb_id id;
} board;

static board *board_of(const world_rank *rank)
{
    return (board *)rank->setup->arg;
}

static void run_with_board(world setup, int victim, bool stops, bool on_gpu_too,
                           void (*rank_main)(world_rank *rank))
{
    board *shared = (board *)mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    shared->victim = victim;
    shared->stops = stops;
    setup.arg = shared;
    setup.buffer_bytes = BYTES;
    assert_world(setup, rank_main);
    if (on_gpu_too)
        assert_world_on_gpu(setup, rank_main);
    munmap(shared, sizeof *shared);
}

WB_DEVICE_FN wb_ref inbox_of(kernel_args k, int sender)
{
    return wb_at(k.buffer, IN + (size_t)sender * WORDS * 8);
}

/* Puts to every rank but `absent`, with no flush. */
WB_DEVICE_FN void scatter(kernel_args k, int absent, uint64_t seed)
{
    const int self = wb_rank(k.ctx);
    for (uint32_t i = k.lane; i < WORDS; i += k.lanes)
        words_at(k, OUT)[i] = pattern(seed + (uint64_t)self, i);
    for (int peer = 0; peer < wb_nranks(k.ctx); peer++)
        if (peer != absent)
            CHECK_OK(wb_put(wb_link_to(k.ctx, peer, 1), inbox_of(k, self), wb_at(k.buffer, OUT),
                            (size_t)WORDS * 8, WB_BLOCK));
}

WB_DEVICE_FN void check_inboxes(kernel_args k, int absent, uint64_t seed)
{
    for (int peer = 0; peer < wb_nranks(k.ctx); peer++)
        for (uint32_t i = k.lane; peer != absent && i < WORDS; i += k.lanes)
            CHECK(((uint64_t *)wb_local(inbox_of(k, peer)))[i] ==
                  pattern(seed + (uint64_t)peer, i));
}

/* values: the rank that is left out, the team. */
KERNEL(exchange)
{
    scatter(k, (int)k.values[0], 10);
    CHECK_OK(wb_barrier((wb_team)k.values[1], WB_BLOCK));
    check_inboxes(k, (int)k.values[0], 10);
    CHECK_OK(wb_barrier((wb_team)k.values[1], WB_BLOCK));
}

KERNEL(prove_that_kernels_run)
{
    mark_block(k, RETURNED);
}

/* Destroys the communicator, and makes one of all ranks but `absent`. */
static void start_afresh(world_rank *rank, int absent)
{
    world_meet(rank);
    wb_comm_destroy(rank->comm);
    rank->comm = NULL;
    forget_blocks(rank);
    RUN(rank, prove_that_kernels_run, 2, 32, 0);
    expect(blocks_that(rank, RETURNED) == 2);

    wb_options options = rank->options;
    options.rank -= rank->rank > absent;
    options.nranks -= absent != NOBODY;
    options.id = &board_of(rank)->id;
    if (options.rank == 0)
        expect_ok(wb_id_create(&board_of(rank)->id));
    world_meet(rank);
    wb_team team;
    expect_ok(wb_comm_create(&options, &rank->comm));
    expect_ok(wb_alloc(rank->comm, BYTES, &rank->buffer));
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    RUN(rank, exchange, 1, 64, NOBODY, (uint64_t)team);
    expect_ok(wb_comm_status(rank->comm));
}

/* values: the victim, the team. One block waits for it, and the other is in a barrier. */
KERNEL(outlive)
{
    const int victim = (int)k.values[0];
    CHECK(wb_alive(k.ctx, victim));
    mark_block(k, ENTERED);
    if (k.block == 0)
        CHECK(wb_wait(wb_link_to(k.ctx, victim, 1), signal_at(k, NEVER_SET), 1, NULL, WB_BLOCK) ==
              WB_ERR_PEER);
    else
        CHECK_OK(wb_barrier((wb_team)k.values[1], WB_BLOCK));
    CHECK(!wb_alive(k.ctx, victim));
}

/* values: the victim. */
KERNEL(find_only_it_lost)
{
    const wb_ref data = wb_at(k.buffer, OUT), sig = signal_at(k, NEVER_SET);
    for (int peer = 0; peer < k.nranks; peer++)
        CHECK(wb_alive(k.ctx, peer) == (peer != (int)k.values[0]));
    for (int channel = 0; channel < wb_channels(k.ctx); channel++) {
        const wb_link link = wb_link_to(k.ctx, (int)k.values[0], channel);
        CHECK(!wb_peer_ptr(link, data));
        CHECK(wb_put(link, data, data, 8, WB_BLOCK) == WB_ERR_PEER);
        CHECK(wb_get(link, data, data, 8, WB_BLOCK) == WB_ERR_PEER);
        CHECK(wb_signal(link, sig, WB_ADD, 1) == WB_ERR_PEER);
        CHECK(wb_test(link, sig, NULL) == WB_ERR_PEER);
        CHECK(wb_flush(link, WB_BLOCK) == WB_ERR_PEER);
    }
}

KERNEL(scatter_again)
{
    scatter(k, (int)k.values[0], 20);
}

KERNEL(check_again)
{
    check_inboxes(k, (int)k.values[0], 20);
}

KERNEL(flush_all)
{
    CHECK(wb_flush_all(k.ctx, WB_BLOCK) == (wb_status)k.values[0]);
}

/* Over messages, because collective calls fail once a rank is lost. */
static void meet_survivors(world_rank *rank)
{
    char byte = 0;
    for (int peer = 0; peer < rank->nranks; peer++)
        if (peer != rank->rank && peer != board_of(rank)->victim)
            expect_ok(wb_comm_send(rank->comm, peer, 0, &byte, 1));
    for (int peer = 0; peer < rank->nranks; peer++)
        if (peer != rank->rank && peer != board_of(rank)->victim)
            expect_ok(wb_comm_recv(rank->comm, peer, 0, &byte, 1));
}

static void flush_the_living(world_rank *rank, uint64_t victim)
{
    const bool all_queued = rank->setup->engine && !rank->setup->hosts;
    meet_survivors(rank);
    if (all_queued)
        world_pause_engine(rank, true);
    RUN(rank, scatter_again, 1, 64, victim);
    if (all_queued) { /* the lost link must not end it early */
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        RUN(rank, flush_all, 1, 1, WB_ERR_TIMEOUT);
        expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
        world_pause_engine(rank, false);
    }
    RUN(rank, flush_all, 1, 64, WB_ERR_PEER);
    meet_survivors(rank);
    RUN(rank, check_again, 1, 64, victim);
}

static void be_the_victim(world_rank *rank)
{
    board *shared = board_of(rank);
    shared->process = getpid();
    world_meet(rank);
    sleep_ms(SHORT_MS);
    __atomic_store_n(&shared->lost_at_us, (int64_t)(clock_ms() * 1000), __ATOMIC_RELEASE);
    if (shared->stops) {
        wake_up_in_any_case();
        expect(silence_comm(rank->comm, true));
        raise(SIGSTOP);
        expect(silence_comm(rank->comm, false));
        for (int peer = 0; peer < rank->nranks; peer++)
            expect_eventually(peer == rank->rank || !wb_comm_alive(rank->comm, peer));
    }
    world_die(rank);
}

static void lose_a_rank(world_rank *rank)
{
    board *shared = board_of(rank);
    const uint64_t victim = (uint64_t)shared->victim;
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    expect_ok(wb_team_tolerate_loss(rank->comm, team));
    RUN(rank, exchange, 1, 64, NOBODY, (uint64_t)team);
    if (rank->rank == shared->victim)
        be_the_victim(rank);
    START(rank, outlive, 2, 64, victim, (uint64_t)team);
    expect_eventually(blocks_that(rank, ENTERED) == 2);
    world_meet(rank);
    kernels_finish(rank);
    for (int peer = 0; peer < rank->nranks; peer++)
        expect(wb_comm_alive(rank->comm, peer) == (peer != shared->victim));
    const double taken =
        clock_ms() - (double)__atomic_load_n(&shared->lost_at_us, __ATOMIC_ACQUIRE) / 1000;
    print_time(rank, shared->stops ? "noticed the silence in" : "noticed the kill in", taken);
    expect(taken < 5000);
    char words[64];
    snprintf(words, sizeof words, "rank %d %s", shared->victim,
             shared->stops ? "fell silent" : "closed its connection");
    expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, words);

    RUN(rank, find_only_it_lost, 1, 64, victim);
    flush_the_living(rank, victim);
    meet_survivors(rank);
    RUN(rank, exchange, 1, 64, victim, (uint64_t)team);
    snprintf(words, sizeof words, "rank %d", shared->victim);
    expect_error(wb_comm_barrier(rank->comm), WB_ERR_PEER, words);
    expect_ok(wb_team_destroy(rank->comm, team));
    expect_ok(wb_free(rank->comm, rank->buffer));
    expect(!wb_buffer_ptr(rank->comm, rank->buffer));
    meet_survivors(rank);
    if (shared->stops && rank->rank == !shared->victim)
        kill(shared->process, SIGCONT);
    start_afresh(rank, shared->victim);
}

static void survivors_of_a_kill_go_on_and_start_afresh(void **state)
{
    (void)state;
    world setup = {.nranks = 3, .processes = true, .channels = 2};
    run_with_board(setup, 1, false, true, lose_a_rank);
    setup.engine = "copy";
    run_with_board(setup, 0, false, true, lose_a_rank);
    setup.nranks = 5;
    setup.hosts = "aabbb";
    run_with_board(setup, 2, false, false, lose_a_rank);
}

static void survivors_of_a_silent_host_go_on_and_start_afresh(void **state)
{
    (void)state;
    skip_unless_sockets_can_be_silenced();
    world setup = {
        .nranks = 3, .processes = true, .channels = 2, .settings = {"WB_HEARTBEAT_MS=200"}};
    run_with_board(setup, 0, true, false, lose_a_rank);
    setup.engine = "copy";
    run_with_board(setup, 2, true, false, lose_a_rank);
    setup.hosts = "aab";
    run_with_board(setup, 1, true, true, lose_a_rank);
}

static void wait_for_a_stopped_rank(world_rank *rank)
{
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    world_meet(rank);
    if (rank->rank == board_of(rank)->victim) {
        wake_up_after(4); /* a silent host is lost after 3 s here */
        raise(SIGSTOP);
    }
    RUN(rank, exchange, 1, 64, NOBODY, (uint64_t)team);
    for (int peer = 0; peer < rank->nranks; peer++)
        expect(wb_comm_alive(rank->comm, peer));
    expect_ok(wb_comm_status(rank->comm));
    expect_ok(wb_comm_barrier(rank->comm));
}

static void mapped_and_queued_peers_wait_for_a_rank_that_is_only_stopped(void **state)
{
    (void)state;
    world setup = {
        .nranks = 3, .processes = true, .channels = 2, .settings = {"WB_HEARTBEAT_MS=200"}};
    setup.engine = "copy";
    setup.hosts = "aab";
    run_with_board(setup, 0, true, false, wait_for_a_stopped_rank);
}

/* Each rank answers the other's message, until one does not come. */
KERNEL(pingpong_until_it_stalls)
{
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    wb_status status = WB_OK;
    for (uint64_t round = 1; !status; round++) {
        status = wb_put_signal(link, inbox_of(k, k.rank), wb_at(k.buffer, OUT), (size_t)WORDS * 8,
                               signal_at(k, ROUNDS), WB_ADD, 1, WB_BLOCK);
        status = status ? status : wb_wait(link, signal_at(k, ROUNDS), round, NULL, WB_BLOCK);
        if (round == 20 + (uint64_t)k.rank) /* so rank 0 is there before rank 1 stops */
            mark_block(k, ENTERED);
    }
    CHECK(status == WB_ERR_TIMEOUT || status == WB_ERR_PEER);
}

/* Rank 1 stays frozen until rank 0 has nothing left of the communicator. */
static void leave_a_frozen_peer(world_rank *rank)
{
    board *shared = board_of(rank);
    if (rank->rank == 1)
        shared->process = getpid();
    world_meet(rank);
    START(rank, pingpong_until_it_stalls, 1, 64, 0);
    expect_eventually(blocks_that(rank, ENTERED));
    if (rank->rank == 1) {
        wake_up_in_any_case();
        raise(SIGSTOP);
        kernels_finish(rank);
        world_die(rank);
    }
    expect_eventually(is_stopped(shared->process));
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    kernels_finish(rank);
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "with rank 1");
    const double began = clock_ms();
    expect_ok(wb_comm_abort(rank->comm));
    wb_comm_destroy(rank->comm);
    rank->comm = NULL;
    print_time(rank, "left a frozen peer in", clock_ms() - began);
    forget_blocks(rank);
    RUN(rank, prove_that_kernels_run, 2, 32, 0);
    expect(blocks_that(rank, RETURNED) == 2 && is_stopped(shared->process));
    kill(shared->process, SIGCONT);
    start_afresh(rank, 1);
}

static void a_rank_times_out_aborts_and_destroys_beside_a_frozen_peer(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .processes = true, .engine = "copy"};
    run_with_board(setup, 1, true, true, leave_a_frozen_peer);
}

/* values: the team, the status. */
KERNEL(meet)
{
    CHECK(wb_barrier((wb_team)k.values[0], WB_BLOCK) == (wb_status)k.values[1]);
}

/* Rank 2 arrives and dies; rank 0 was there before, and rank 1 comes after. */
static void die_inside_a_barrier(world_rank *rank)
{
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    expect_ok(wb_team_tolerate_loss(rank->comm, team));
    if (rank->rank == 0)
        START(rank, meet, 1, 64, (uint64_t)team, WB_OK);
    world_meet(rank);
    if (rank->rank == 2) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        RUN(rank, meet, 1, 64, (uint64_t)team, WB_ERR_TIMEOUT);
        world_die(rank);
    }
    expect_eventually(!wb_comm_alive(rank->comm, 2));
    if (rank->rank == 1)
        START(rank, meet, 1, 64, (uint64_t)team, WB_OK);
    kernels_finish(rank);
    RUN(rank, exchange, 1, 64, 2, (uint64_t)team);
    expect_ok(wb_comm_status(rank->comm));
}

static void a_barrier_leaves_out_a_member_that_arrived_and_died(void **state)
{
    (void)state;
    const world setup = {.nranks = 3, .processes = true, .engine = "copy", .hosts = "aba"};
    run_with_board(setup, 2, false, true, die_inside_a_barrier);
}

KERNEL(break_the_link)
{
    const wb_link link = wb_link_to(k.ctx, 2, 0);
    CHECK_OK(wb_put64(link, wb_at(k.buffer, OUT), 1));
    CHECK(wb_flush(link, WB_THREAD) == WB_ERR_PEER && wb_alive(k.ctx, 2));
}

/* One kernel, because the leaver's frees may hold up a launch. values: the team. */
KERNEL(send_until_it_has_left)
{
    const wb_link link = wb_link_to(k.ctx, 2, 0);
    wb_status status = WB_OK;
    mark_block(k, ENTERED);
    while (!status) {
        status = wb_put(link, inbox_of(k, k.rank), wb_at(k.buffer, OUT), 8, WB_BLOCK);
        status = status ? status : wb_flush(link, WB_BLOCK);
    }
    CHECK(status == WB_ERR_PEER);
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_BLOCK));
    CHECK(!wb_alive(k.ctx, 2));
    scatter(k, 2, 30);
    CHECK_OK(wb_barrier((wb_team)k.values[0], WB_BLOCK));
    check_inboxes(k, 2, 30);
}

/* Rank 0 has the adapter's error before the news for certain. For rank 1 they race. */
static void leave_under_traffic(world_rank *rank, bool destroys)
{
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    expect_ok(wb_team_tolerate_loss(rank->comm, team));
    if (rank->rank == 0) {
        model_fail_wqe(0, 1, 0x15);
        RUN(rank, break_the_link, 1, 1, 0);
    }
    world_meet(rank);
    if (rank->rank != 2) {
        START(rank, send_until_it_has_left, 1, 64, (uint64_t)team);
        expect_eventually(blocks_that(rank, ENTERED));
    }
    world_meet(rank);
    if (rank->rank != 2) {
        kernels_finish(rank);
        expect(!wb_comm_alive(rank->comm, 2) && wb_comm_alive(rank->comm, 1 - rank->rank));
        expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, "with rank 2 on channel 0");
    } else if (destroys) {
        wb_comm_destroy(rank->comm);
        rank->comm = NULL;
    } else {
        expect_ok(wb_comm_abort(rank->comm));
    }
    start_afresh(rank, NOBODY);
}

static void abort_under_traffic(world_rank *rank)
{
    leave_under_traffic(rank, false);
}

static void destroy_under_traffic(world_rank *rank)
{
    leave_under_traffic(rank, true);
}

static void a_rank_that_leaves_is_left_out_even_if_the_adapter_notices_first(void **state)
{
    (void)state;
    const model_config model = {.adapters = 3};
    const world setup = {.nranks = 3, .engine = "mlx5", .model = &model, .channels = 2};
    run_with_board(setup, 2, false, true, abort_under_traffic);
    /* On a GPU the leaver's frees wait for the other threads' kernels and hold up the CUDA copies
     * by which the model serves them. An adapter needs no such copies. */
    run_with_board(setup, 2, false, false, destroy_under_traffic);
}

/* values: the status. */
KERNEL(wait_in_vain)
{
    mark_block(k, ENTERED);
    CHECK(wb_wait(wb_link_to(k.ctx, WB_ANY_PEER, 0), signal_at(k, NEVER_SET), 1, NULL, WB_BLOCK) ==
          (wb_status)k.values[0]);
}

static void time_out_and_then_abort(world_rank *rank)
{
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    RUN(rank, wait_in_vain, 4, 64, WB_ERR_TIMEOUT);
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wb_wait for any peer");
    start_afresh(rank, NOBODY);

    world_meet(rank);
    forget_blocks(rank);
    START(rank, wait_in_vain, 4, 64, WB_ERR_ABORTED);
    expect_eventually(blocks_that(rank, ENTERED) == 4);
    expect_ok(wb_comm_abort(rank->comm));
    kernels_finish(rank);
    expect_error(wb_comm_status(rank->comm), WB_ERR_ABORTED, "wb_comm_abort");
    start_afresh(rank, NOBODY);
}

static void processes_start_afresh_after_a_timeout_and_after_an_abort(void **state)
{
    (void)state;
    const world setup = {.nranks = 3, .processes = true, .engine = "copy", .hosts = "aab"};
    run_with_board(setup, NOBODY, false, true, time_out_and_then_abort);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_of_a_kill_go_on_and_start_afresh),
        cmocka_unit_test(survivors_of_a_silent_host_go_on_and_start_afresh),
        cmocka_unit_test(mapped_and_queued_peers_wait_for_a_rank_that_is_only_stopped),
        cmocka_unit_test(a_rank_times_out_aborts_and_destroys_beside_a_frozen_peer),
        cmocka_unit_test(a_barrier_leaves_out_a_member_that_arrived_and_died),
        cmocka_unit_test(processes_start_afresh_after_a_timeout_and_after_an_abort),
        cmocka_unit_test(a_rank_that_leaves_is_left_out_even_if_the_adapter_notices_first)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
