/* A peer or a link of the tcp provider's is lost with RMA under way. */
#include <sys/mman.h>

#include "base/os.h"
#include "comm/comm.h"
#include "engine/fabric/wire.h"
#include "engine/proxy/proxy.h"
#include "support/fabric_worlds.h"

enum { ARRIVED };
enum { SHARE = WB_EAGER_MSG_WINDOW * WB_EAGER_MSG_BYTES };

/* Rank 1 dies with long puts on their way to it and from it. */
static void outlive_a_peer(world_rank *rank)
{
    enum { VICTIM = 1, BOUND_MS = 10000 };
    const int partner = rank->rank ^ 1;
    const wb_link link = link_to(rank, partner, 0);
    fill_outbox(rank);
    world_meet(rank);
    if (rank->rank == VICTIM) {
        expect_ok(wb_wait(link, nth_signal(rank, ARRIVED), 2, NULL, WB_THREAD));
        for (int i = 0; i < 32; i++)
            expect_ok(put_part(rank, link, BOX_BYTES / 2, BOX_BYTES / 2));
        expect_ok(wb_wait(link, nth_signal(rank, ARRIVED), 4, NULL, WB_THREAD));
        world_die(rank);
    }
    wb_status status = WB_OK;
    while (partner == VICTIM && !status && !(status = put_part(rank, link, 0, BOX_BYTES)))
        status = wb_signal(link, nth_signal(rank, ARRIVED), WB_ADD, 1);
    expect(status == (partner == VICTIM ? WB_ERR_PEER : WB_OK));
    while (partner != VICTIM && wb_comm_alive(rank->comm, VICTIM))
        fetch_part(rank, partner, 0, 0, LONG_BYTES);
    expect_eventually(!wb_comm_alive(rank->comm, VICTIM));
    for (int peer = 0; peer < rank->nranks; peer++)
        if (peer != VICTIM && peer != rank->rank)
            fetch_part(rank, peer, 0, 0, BOX_BYTES / 2);
    world_meet(rank);
    const int64_t started_ms = wb_now_ms();
    expect_ok(wb_free(rank->comm, rank->buffer));
    wb_comm_destroy(rank->comm);
    rank->comm = NULL;
    expect(wb_now_ms() - started_ms < BOUND_MS); /* well short of any deadline */
}

static void a_killed_peer_fails_its_links_and_holds_up_nothing(void **state)
{
    (void)state;
    world setup = fabric_world(4);
    setup.processes = true;
    if (!PROXIES_IN_PROCESSES) {
        print_message("ThreadSanitizer cannot follow proxies in several processes.\n");
        skip();
    }
    assert_world(setup, outlive_a_peer);
}

static void set_transport(world_rank *rank, const wb_transport *transport)
{
    world_pause_engine(rank, true);
    ((wb_proxy *)rank->comm->engine)->transport = transport;
    world_pause_engine(rank, false);
}

/* The target's socket fills in the middle of a write, and the rest stays with the sender. */
static void time_out_in_the_middle_of_a_write(world_rank *rank,
                                              const wb_transport *without_progress)
{
    if (rank->rank == 1)
        world_pause_engine(rank, true);
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_comm_set_timeouts(rank->comm, 0, 100));
        for (int channel = 0; channel < rank->setup->channels; channel++)
            while (put_part(rank, link_to(rank, 1, channel), 0, BOX_BYTES) == WB_OK)
                ;
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "stayed full");
        set_transport(rank, without_progress);
    }
    world_meet(rank);
    for (int idle_sweeps = 0; rank->rank == 1 && idle_sweeps < 1000;)
        idle_sweeps += !world_step_proxy(rank);
    world_pause_engine(rank, false);
}

static void free_behind_a_failed_link(world_rank *rank)
{
    static wb_transport without_progress;
    const wb_transport *real = ((wb_proxy *)rank->comm->engine)->transport;
    void *const inbox = words_of(rank, INBOX);
    if (rank->rank == 0)
        without_progress = (wb_transport){.submit = real->submit, .progress = real->progress};
    fill_outbox(rank);
    time_out_in_the_middle_of_a_write(rank, &without_progress);
    expect_ok(wb_free(rank->comm, rank->buffer));
    /* The program's next allocation may well get that address, unless the engine has kept it. */
    void *next = mmap(inbox, BOX_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect(next != MAP_FAILED);
    world_meet(rank);
    set_transport(rank, real);
    wb_sleep_us(200000); /* for the rest of the write */
    world_meet(rank);
    world_pause_engine(rank, true);
    expect(is_zero(next, BOX_BYTES));
    munmap(next, BOX_BYTES);
}

static void a_write_that_a_failed_link_began_misses_what_replaces_its_buffer(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    setup.channels = 2;
    setup.queue_depth = 8;
    assert_world(setup, free_behind_a_failed_link);
}

/* Long messages may take a receive each as soon as they are announced, and keep it until their
 * sender moves again. Here every rank but the first and the last stops with a window of them. */
static void pass_peers_that_stop_while_sending(world_rank *rank)
{
    const int last = rank->nranks - 1;
    const bool stops = rank->rank != 0 && rank->rank != last;
    fill_outbox(rank);
    world_meet(rank);
    if (rank->rank != 0) /* connects */
        fetch_part(rank, 0, 0, 0, 8);
    world_meet(rank);
    world_pause_engine(rank, rank->rank != last);
    world_meet(rank);
    if (stops) {
        expect_ok(wb_put(link_to(rank, 0, 0), ref_at(rank, INBOX + (size_t)rank->rank * SHARE),
                         ref_at(rank, OUTBOX), SHARE, WB_THREAD));
        for (int idle_sweeps = 0; idle_sweeps < 100;)
            idle_sweeps += !world_step_proxy(rank);
    }
    world_meet(rank);
    for (int idle_sweeps = 0; rank->rank == 0 && idle_sweeps < 1000;)
        idle_sweeps += !world_step_proxy(rank);
    world_pause_engine(rank, stops);
    world_meet(rank);
    if (rank->rank == last)
        fetch_part(rank, 0, 0, 0, LONG_BYTES);
    world_meet(rank);
    world_pause_engine(rank, false);
    expect_ok(wb_flush_all(wb_comm_ctx(rank->comm), WB_THREAD));
}

static void peers_that_stop_while_sending_leave_receives_for_the_others(void **state)
{
    (void)state;
    world setup = fabric_world(6);
    setup.buffer_bytes = INBOX + (size_t)setup.nranks * SHARE;
    setup.settings[0] = "WB_FABRIC_RMA=0";
    assert_world(setup, pass_peers_that_stop_while_sending);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_killed_peer_fails_its_links_and_holds_up_nothing),
        cmocka_unit_test(a_write_that_a_failed_link_began_misses_what_replaces_its_buffer),
        cmocka_unit_test(peers_that_stop_while_sending_leave_receives_for_the_others)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
