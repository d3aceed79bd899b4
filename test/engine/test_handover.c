/* The copy engine's adds, which the target's proxy makes. */
#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "comm/comm.h"
#include "engine/copy/handover.h"
#include "support/cpu_calls.h"
#include "support/worlds.h"

enum { SUM = 1024, FLAG = SUM + 8, PUT_BYTES = 256, TARGET = 1, BRIEFLY_NS = 20000000 };

static world copy_world(int nranks)
{
    return (world){.nranks = nranks, .engine = "copy", .channels = 2, .buffer_bytes = BOXES_END};
}

static wb_proxy *proxy_of(const world_rank *rank)
{
    return (wb_proxy *)rank->comm->engine;
}

static void add_to_a_paused_target(world_rank *rank)
{
    enum { ADDS = 2 * WB_HANDOVER_RING_WORDS };
    const wb_link link = link_to(rank, TARGET, 0);
    fill_outbox(rank);
    world_pause_engine(rank, rank->rank == TARGET);
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_add64(link, ref_at(rank, SUM), 1));
        expect_ok(wb_put64(link, ref_at(rank, FLAG), 7));
        expect(wb_flush_within(link, BRIEFLY_NS, WB_THREAD) == WB_ERR_TIMEOUT);
        for (int i = 1; i < ADDS; i++)
            expect_ok(wb_add64(link, ref_at(rank, SUM), 1));
        send_part(rank, TARGET, 1, 0, PUT_BYTES);
        expect_ok(wb_add64(link_to(rank, 2, 0), ref_at(rank, SUM), 1));
        expect_ok(wb_flush(link_to(rank, 2, 0), WB_THREAD));
    }
    world_meet(rank);
    expect(*words_of(rank, SUM) == (rank->rank == 2) && *words_of(rank, FLAG) == 0);
    world_pause_engine(rank, false);
    if (rank->rank == 0)
        expect_ok(wb_flush(link, WB_THREAD));
    world_meet(rank);
    if (rank->rank == TARGET)
        expect(*words_of(rank, SUM) == ADDS && *words_of(rank, FLAG) == 7);
}

static void later_words_and_flushes_of_its_link_alone_wait_for_an_add(void **state)
{
    (void)state;
    assert_world(copy_world(3), add_to_a_paused_target);
}

/* The sender's proxy takes the put and the add, but its copy batch does not run. */
static void add_behind_a_slow_put(world_rank *rank)
{
    static wb_transport without_poll;
    const wb_transport *real = proxy_of(rank)->transport;
    const wb_link link = link_to(rank, TARGET, 0);
    world_pause_engine(rank, true);
    if (rank->rank == 0) {
        fill_outbox(rank);
        without_poll = (wb_transport){.submit = real->submit, .progress = real->progress};
        proxy_of(rank)->transport = &without_poll;
        expect_ok(wb_put_signal(link, ref_at(rank, INBOX), ref_at(rank, OUTBOX), PUT_BYTES,
                                nth_signal(rank, 0), WB_ADD, 1, WB_THREAD));
        while (world_step_proxy(rank))
            ;
        proxy_of(rank)->transport = real;
    }
    world_meet(rank);
    while (rank->rank == TARGET && world_step_proxy(rank))
        ;
    expect(is_zero(words_of(rank, 0), WB_SIGNAL_BYTES));
    world_meet(rank);
    world_pause_engine(rank, false);
    if (rank->rank == TARGET) {
        expect_ok(wb_wait(link_to(rank, 0, 0), nth_signal(rank, 0), 1, NULL, WB_THREAD));
        expect(inbox_has(rank, 0, 0, PUT_BYTES));
    }
}

static void an_add_waits_for_the_puts_before_it(void **state)
{
    (void)state;
    assert_world(copy_world(2), add_behind_a_slow_put);
}

static void add_to_a_freed_buffer(world_rank *rank)
{
    static _Alignas(WB_SIGNAL_BYTES) uint64_t memory[3][WB_SIGNAL_BYTES / 8];
    const wb_link link = link_to(rank, TARGET, 0);
    wb_buffer freed;
    expect_ok(wb_register(rank->comm, memory[rank->rank], sizeof *memory, &freed));
    if (rank->rank == TARGET) /* as its wb_free does */
        rank->comm->engine->ops->detach(rank->comm->engine, wb_buffer_index(rank->comm, freed));
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_add64(link, wb_at(freed, 0), 1));
        expect_ok(wb_add64(link, ref_at(rank, SUM), 1));
        expect_ok(wb_flush(link, WB_THREAD));
    }
    world_meet(rank);
    expect(memory[rank->rank][0] == 0 && *words_of(rank, SUM) == (rank->rank == TARGET));
    expect_ok(wb_free(rank->comm, freed));
}

static void an_add_to_a_freed_buffer_writes_nothing_and_spares_its_link(void **state)
{
    (void)state;
    assert_world(copy_world(2), add_to_a_freed_buffer);
}

/* The target's own thread sleeps in its proxy's place, and for much longer. */
static void add_to_a_sleeper(world_rank *rank)
{
    wb_proxy *proxy = proxy_of(rank);
    if (rank->rank == TARGET) {
        wb_poller_stop(&proxy->poller);
        *proxy->asleep = 1;
    }
    world_meet(rank);
    if (rank->rank == 0) {
        wb_sleep_us(20000);
        expect_ok(wb_add64(link_to(rank, TARGET, 0), ref_at(rank, SUM), 1));
        expect_ok(wb_flush(link_to(rank, TARGET, 0), WB_THREAD));
    } else {
        expect(syscall(SYS_futex, proxy->asleep, FUTEX_WAIT, 1, &(struct timespec){10, 0}) == 0 ||
               errno == EAGAIN);
        expect_ok(wb_proxy_run(proxy));
    }
}

static void an_add_wakes_its_target(void **state)
{
    (void)state;
    assert_world(copy_world(2), add_to_a_sleeper);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(later_words_and_flushes_of_its_link_alone_wait_for_an_add),
        cmocka_unit_test(an_add_waits_for_the_puts_before_it),
        cmocka_unit_test(an_add_to_a_freed_buffer_writes_nothing_and_spares_its_link),
        cmocka_unit_test(an_add_wakes_its_target)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
