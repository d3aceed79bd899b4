/* Ranks with a proxy are stopped, killed and aborted at random instants. The others go on. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/stopping.h"
#include "support/worlds.h"

enum { TARGET, SURVIVOR, VICTIM, RANKS };
typedef enum fate { WAKES, IS_KILLED, ABORTS, FATES } fate;

/* Shared with forked ranks. */
typedef struct board {
    fate end;
    unsigned seed;
    pid_t victim;
    uint64_t flushed[RANKS]; /* each sender's adds */
} board;

static board *board_of(const world_rank *rank)
{
    return (board *)rank->setup->arg;
}

static void run_on_each_proxy(world setup, fate end, unsigned seed, bool on_gpu_too,
                              void (*rank_main)(world_rank *rank))
{
    if (!PROXIES_IN_PROCESSES) {
        print_message("ThreadSanitizer cannot follow proxies in several processes.\n");
        skip();
    }
    board *shared = (board *)mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    setup.nranks = RANKS;
    setup.processes = true;
    setup.arg = shared;
    for (int run = 0; run < (HAS_LIBFABRIC ? 3 : 2); run++) {
        const board fresh = {end, seed, 0, {0}};
        *shared = fresh;
        setup.engine = run == 2 ? "fabric" : "copy";
        if (run != 1)
            assert_world(setup, rank_main);
        else if (on_gpu_too)
            assert_world_on_gpu(setup, rank_main);
    }
    munmap(shared, sizeof *shared);
}

static void meet_knowing_the_victim(world_rank *rank)
{
    kernels_report(rank);
    if (rank->rank == VICTIM)
        board_of(rank)->victim = getpid();
    world_meet(rank);
}

/* Both senders add to one word, each in its own half. */
enum { SUM = 0, BURST = 24, STOPS = 12 };
enum { FLUSHED }; /* in the report's results */

KERNEL(add_until_told)
{
    const wb_link link = wb_link_to(k.ctx, TARGET, 0);
    const uint64_t deadline = wb_clock_ns() + (uint64_t)LONG_MS * 1000000;
    wb_status status = WB_OK;
    for (uint64_t added = BURST; !status && !wb_load32(&k.report->go); added += BURST) {
        for (int i = 0; i < BURST && !status; i++)
            status = wb_add64(link, wb_at(k.buffer, SUM), (uint64_t)1 << (k.rank == VICTIM) * 32);
        status = status ? status : wb_flush(link, WB_THREAD);
        if (!status)
            wb_store64(&k.report->results[FLUSHED], added);
        status = wb_clock_ns() < deadline ? status : WB_ERR_TIMEOUT;
    }
    CHECK(status == WB_OK || (status == WB_ERR_ABORTED && k.rank == VICTIM));
}

static uint64_t post_flushed(world_rank *rank)
{
    const uint64_t flushed = wb_load64(&kernels_report(rank)->results[FLUSHED]);
    wb_store64(&board_of(rank)->flushed[rank->rank], flushed);
    return flushed;
}

static void pause_at_random(world_rank *rank)
{
    usleep((unsigned)rand_r(&board_of(rank)->seed) % 2000);
}

/* The survivor must get on while the victim is stopped. */
static void stop_the_victim_again_and_again(world_rank *rank)
{
    for (int stop = 0; stop < STOPS; stop++) {
        pause_at_random(rank);
        kill(board_of(rank)->victim, SIGSTOP);
        const uint64_t before = post_flushed(rank);
        int64_t started_ms = 0;
        while (post_flushed(rank) < before + 3 * BURST && world_keep_waiting(&started_ms))
            ;
        kill(board_of(rank)->victim, SIGCONT);
        expect(post_flushed(rank) >= before + 3 * BURST);
    }
}

static void add_beside_a_victim(world_rank *rank)
{
    board *shared = board_of(rank);
    meet_knowing_the_victim(rank);
    if (rank->rank != TARGET) {
        START(rank, add_until_told, 1, 1, 0);
        expect_eventually(post_flushed(rank));
    }
    world_meet(rank);
    if (rank->rank == SURVIVOR)
        stop_the_victim_again_and_again(rank);
    world_meet(rank);
    if (rank->rank == VICTIM && shared->end != WAKES) {
        pause_at_random(rank);
        post_flushed(rank);
        if (shared->end == IS_KILLED)
            world_die(rank);
        expect_ok(wb_comm_abort(rank->comm));
    } else if (rank->rank == SURVIVOR && shared->end != WAKES) {
        expect_eventually(!wb_comm_alive(rank->comm, VICTIM));
    }
    wb_store32(&kernels_report(rank)->go, 1);
    kernels_finish(rank);
    post_flushed(rank);
    world_meet(rank);
    if (rank->rank != TARGET)
        return;
    uint32_t halves[2];
    world_copy(rank, halves, wb_buffer_ptr(rank->comm, rank->buffer), sizeof halves);
    expect(halves[0] == shared->flushed[SURVIVOR] && halves[1] >= shared->flushed[VICTIM]);
    if (shared->end != IS_KILLED) /* which may have flushed more than it could tell */
        expect(halves[1] <= shared->flushed[VICTIM] + (shared->end == ABORTS ? BURST : 0));
}

static void a_sender_that_stops_dies_or_aborts_erases_and_delays_no_other_add(void **state)
{
    (void)state;
    const world setup = {.buffer_bytes = 4096};
    for (unsigned seed = 0; seed < 2 * FATES; seed++)
        run_on_each_proxy(setup, (fate)(seed % FATES), seed, seed < FATES, add_beside_a_victim);
}

/* Far more than sockets and the proxy's windows hold. Puts go by turns in eager messages and by
 * RMA. */
enum { CHANNELS = 4, PUTS = 96, EXCHANGES = 20 };
enum { PILED_UP, EXCHANGED };
#define SHORT_PUT ((size_t)8 << 10)
#define LONG_PUT ((size_t)256 << 10)
#define SOURCE ((size_t)4096)
#define INBOXES (SOURCE + LONG_PUT)
#define END (INBOXES + LONG_PUT * RANKS * CHANNELS)

WB_DEVICE_FN size_t inbox_of(int sender, uint32_t channel)
{
    return INBOXES + ((size_t)sender * CHANNELS + channel) * LONG_PUT;
}

/* Block b uses channel b. values: the peer, the signal, how many puts. */
KERNEL(send_puts)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], (int)k.block);
    for (uint64_t i = 0; i < k.values[2]; i++)
        CHECK_OK(wb_put_signal(link, wb_at(k.buffer, inbox_of(k.rank, k.block)),
                               wb_at(k.buffer, SOURCE), i % 2 ? LONG_PUT : SHORT_PUT,
                               signal_at(k, (int)k.values[1]), WB_ADD, 1, WB_THREAD));
}

/* values: the peer, the status. */
KERNEL(flush_peer)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], (int)k.block);
    CHECK(wb_flush_within(link, (uint64_t)(k.values[1] ? SHORT_MS : LONG_MS) * 1000000,
                          WB_THREAD) == (wb_status)k.values[1]);
}

KERNEL(fill_source)
{
    for (size_t i = k.lane; i < LONG_PUT / 8; i += k.lanes)
        words_at(k, SOURCE)[i] = pattern((uint64_t)k.rank, i);
}

/* values: the sender, the signal, its value. */
KERNEL(check_puts)
{
    const int sender = (int)k.values[0];
    uint64_t seen = 0;
    CHECK_OK(wb_test(wb_link_to(k.ctx, sender, 0), signal_at(k, (int)k.values[1]), &seen));
    CHECK(seen == k.values[2]);
    for (size_t i = k.lane; i < LONG_PUT / 8; i += k.lanes)
        CHECK(words_at(k, inbox_of(sender, k.block))[i] == pattern((uint64_t)sender, i));
}

/* The victim stops with its own puts under way, too. */
static void pile_up_for_a_stopped_rank(world_rank *rank)
{
    const uint64_t partner = rank->rank == TARGET ? SURVIVOR : TARGET;
    RUN(rank, fill_source, 1, 256, 0);
    meet_knowing_the_victim(rank);
    if (rank->rank == VICTIM) {
        RUN(rank, send_puts, CHANNELS, 1, TARGET, PILED_UP, PUTS);
        wake_up_in_any_case();
        raise(SIGSTOP);
    } else {
        expect_eventually(is_stopped(board_of(rank)->victim));
        RUN(rank, send_puts, CHANNELS, 1, VICTIM, PILED_UP, PUTS);
        RUN(rank, flush_peer, CHANNELS, 1, VICTIM, WB_ERR_TIMEOUT);
        RUN(rank, send_puts, CHANNELS, 1, partner, EXCHANGED, EXCHANGES);
        RUN(rank, flush_peer, CHANNELS, 1, partner, WB_OK);
        char byte = 0;
        expect_ok(wb_comm_send(rank->comm, (int)partner, 0, &byte, 1));
        expect_ok(wb_comm_recv(rank->comm, (int)partner, 0, &byte, 1));
        RUN(rank, check_puts, CHANNELS, 256, partner, EXCHANGED, CHANNELS * EXCHANGES);
        if (rank->rank == TARGET) {
            expect(is_stopped(board_of(rank)->victim));
            kill(board_of(rank)->victim, SIGCONT);
        }
    }
    RUN(rank, flush_peer, CHANNELS, 1, (uint64_t)(rank->rank == VICTIM ? TARGET : VICTIM), WB_OK);
    world_meet(rank);
    if (rank->rank == TARGET)
        RUN(rank, check_puts, CHANNELS, 256, VICTIM, PILED_UP, CHANNELS * PUTS);
    for (uint64_t sender = 0; rank->rank == VICTIM && sender < VICTIM; sender++)
        RUN(rank, check_puts, CHANNELS, 256, sender, PILED_UP, 2 * CHANNELS * PUTS);
}

static void a_stopped_rank_holds_up_no_other_and_gets_everything_when_it_wakes(void **state)
{
    (void)state;
    const world setup = {.channels = CHANNELS, .buffer_bytes = END};
    run_on_each_proxy(setup, WAKES, 0, true, pile_up_for_a_stopped_rank);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sender_that_stops_dies_or_aborts_erases_and_delays_no_other_add),
        cmocka_unit_test(a_stopped_rank_holds_up_no_other_and_gets_everything_when_it_wakes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
