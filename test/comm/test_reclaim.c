/* Memory that another rank can still write, lost or not, is never declared free. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <warpbell/device.h>

#include "base/os.h"
#include "comm/comm.h"
#include "support/resources.h"
#include "support/worlds.h"

enum { BYTES = 4096, LONG_MS = 20000 };

/* A part of the world's buffer, since other processes can map no other memory of a CPU rank. */
static char *register_memory(world_rank *rank, wb_buffer *buffer)
{
    char *memory = (char *)wb_buffer_ptr(rank->comm, rank->buffer) + BYTES;
    expect_ok(wb_register(rank->comm, memory, BYTES, buffer));
    expect_error(wb_reclaim(memory + BYTES - 1, 8, LONG_MS), WB_ERR_ARG, "still registered");
    expect_ok(wb_reclaim(memory - 8, 8, 0));
    expect_ok(wb_reclaim(memory + BYTES, 8, 0));
    world_meet(rank);
    return memory;
}

static wb_status destroy(world_rank *rank)
{
    wb_comm *comm = rank->comm;
    rank->comm = NULL;
    return wb_comm_destroy(comm);
}

static void as_threads_and_processes(void (*rank_main)(world_rank *rank))
{
    assert_world((world){.nranks = 2, .engine = "copy", .buffer_bytes = 3 * BYTES}, rank_main);
    assert_world_everywhere((world){.nranks = 2, .processes = true, .buffer_bytes = 3 * BYTES},
                            rank_main);
}

static void free_beside_a_rank_that_aborted(world_rank *rank)
{
    wb_buffer buffer;
    const char *memory = register_memory(rank, &buffer);
    if (rank->rank == 1) {
        expect_ok(wb_comm_abort(rank->comm));
    } else {
        expect_error(wb_free(rank->comm, buffer), WB_ERR_PEER, "a lost rank may still write");
        expect(!wb_buffer_ptr(rank->comm, buffer));
        expect_error(wb_reclaim(memory, BYTES, 10), WB_ERR_TIMEOUT, "mapped by another rank");
    }
    world_meet(rank);
    if (rank->rank == 1)
        expect_ok(wb_free(rank->comm, buffer));
    expect_ok(wb_reclaim(memory, BYTES, LONG_MS));
}

static void a_lost_rank_that_still_runs_keeps_registered_memory_out(void **state)
{
    (void)state;
    as_threads_and_processes(free_beside_a_rank_that_aborted);
}

static void free_after_aborting(world_rank *rank)
{
    wb_buffer buffer;
    const char *memory = register_memory(rank, &buffer);
    if (rank->rank == 0) {
        expect_ok(wb_comm_abort(rank->comm));
        expect_error(wb_free(rank->comm, buffer), WB_ERR_ABORTED, "its peers may still write");
    }
    world_meet(rank);
    if (rank->rank == 1)
        expect_ok(wb_free(rank->comm, buffer));
    expect_ok(wb_reclaim(memory, BYTES, LONG_MS));
}

static void an_abort_does_not_bring_registered_memory_back(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2, .buffer_bytes = 3 * BYTES}, free_after_aborting);
}

static void free_after_a_death(world_rank *rank)
{
    wb_buffer buffer;
    register_memory(rank, &buffer);
    if (rank->rank == 1)
        world_die(rank);
    expect_ok(wb_free(rank->comm, buffer));
}

static void a_dead_rank_holds_nothing(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2, .processes = true, .buffer_bytes = 3 * BYTES},
                 free_after_a_death);
}

/* arg: a file's name. Its lock stands for a GPU's driver: it ends when the dying process closes
 * its files, and the large files on either side of it make that slow. */
static void reclaim_from_a_slow_death(world_rank *rank)
{
    wb_buffer buffer;
    const char *memory = register_memory(rank, &buffer);
    int driver = -1;
    for (int i = 0; i < 2; i++) {
        if (rank->rank == 1)
            expect(posix_fallocate(memfd_create("ballast", MFD_CLOEXEC), 0, 128 << 20) == 0);
        if (driver < 0)
            driver = open(rank->setup->arg, O_RDONLY | O_CLOEXEC);
    }
    if (rank->rank == 1)
        expect(flock(driver, LOCK_EX) == 0);
    else
        expect_ok(wb_comm_abort(rank->comm));
    if (rank->rank == 0)
        expect_error(wb_free(rank->comm, buffer), WB_ERR_ABORTED, "may still write");
    world_meet(rank);
    if (rank->rank == 1)
        world_die(rank);
    expect_ok(wb_reclaim(memory, BYTES, LONG_MS));
    expect(flock(driver, LOCK_EX | LOCK_NB) == 0);
}

static void a_dying_rank_holds_memory_until_it_has_closed_its_files(void **state)
{
    (void)state;
    char name[32];
    const int file = memfd_create("driver", MFD_CLOEXEC);
    snprintf(name, sizeof name, "/proc/self/fd/%d", file);
    assert_world((world){.nranks = 2, .processes = true, .buffer_bytes = 3 * BYTES, .arg = name},
                 reclaim_from_a_slow_death);
    close(file);
}

static void destroy_one_after_the_other(world_rank *rank)
{
    wb_buffer buffer;
    const char *memory = register_memory(rank, &buffer);
    if (rank->rank == 0) {
        expect_error(destroy(rank), WB_ERR_TIMEOUT, "may still write to registered memory");
        expect_error(wb_reclaim(memory, BYTES, 0), WB_ERR_TIMEOUT, "mapped by another rank");
    }
    world_meet(rank);
    if (rank->rank == 1)
        expect_ok(destroy(rank));
    expect_ok(wb_reclaim(memory, BYTES, LONG_MS));
}

static void destroy_together(world_rank *rank)
{
    wb_buffer buffer;
    register_memory(rank, &buffer);
    expect_ok(destroy(rank));
}

static void destroy_succeeds_only_once_peers_have_let_go(void **state)
{
    (void)state;
    as_threads_and_processes(destroy_one_after_the_other);
    assert_world((world){.nranks = 3, .buffer_bytes = 3 * BYTES}, destroy_together);
}

/* As with NVLink between hosts, where no lease can be had. */
static void register_across_machines(world_rank *rank)
{
    static _Alignas(WB_SIGNAL_BYTES) char memory[2][2][BYTES];
    wb_cluster *cluster = &rank->comm->job.cluster;
    for (int each = 0; each < 2; each++) {
        cluster->facts[each].machine += (uint64_t)each;
        cluster->facts[each].is_gpu = true;
        cluster->facts[each].nvlink_domain = 1;
    }
    expect(wb_comm_route(rank->comm, !rank->rank) == WB_ROUTE_MAPPED);
    wb_buffer freed, left;
    expect_ok(wb_register(rank->comm, memory[rank->rank][0], BYTES, &freed));
    expect_ok(wb_register(rank->comm, memory[rank->rank][1], BYTES, &left));
    expect_ok(wb_free(rank->comm, freed));
    expect_ok(wb_reclaim(memory[rank->rank][0], BYTES, 0));
    if (rank->rank == 1)
        wb_sleep_us(1500000); /* longer than ranks of one machine are waited for */
    expect_ok(destroy(rank));
    expect_ok(wb_reclaim(memory[rank->rank][1], BYTES, 0));
}

static void peers_on_other_machines_say_when_they_are_done(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2}, register_across_machines);
}

static void allocate_again_beside_a_lost_writer(world_rank *rank)
{
    char *theirs =
        wb_peer_ptr(wb_link_to(wb_comm_ctx(rank->comm), !rank->rank, 0), wb_at(rank->buffer, 0));
    world_meet(rank);
    if (rank->rank == 1) {
        expect_ok(wb_comm_abort(rank->comm));
    } else {
        expect_ok(wb_free(rank->comm, rank->buffer));
        expect_ok(destroy(rank));
        wb_options alone = WB_OPTIONS_INIT;
        alone.device = WB_DEVICE_CPU;
        expect_ok(wb_comm_create(&alone, &rank->comm));
        expect_ok(wb_alloc(rank->comm, BYTES, &rank->buffer));
    }
    world_meet(rank);
    if (rank->rank == 1)
        memset(theirs, 1, BYTES);
    world_meet(rank);
    expect(!memchr(wb_buffer_ptr(rank->comm, rank->buffer), 1, BYTES));
}

static void a_lost_ranks_writes_miss_later_allocations(void **state)
{
    (void)state;
    for (int processes = 0; processes < 2; processes++)
        assert_world((world){.nranks = 2, .processes = processes, .buffer_bytes = BYTES},
                     allocate_again_beside_a_lost_writer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(a_lost_rank_that_still_runs_keeps_registered_memory_out),
        leak_checked_test(an_abort_does_not_bring_registered_memory_back),
        leak_checked_test(a_dead_rank_holds_nothing),
        leak_checked_test(a_dying_rank_holds_memory_until_it_has_closed_its_files),
        leak_checked_test(destroy_succeeds_only_once_peers_have_let_go),
        leak_checked_test(peers_on_other_machines_say_when_they_are_done),
        leak_checked_test(a_lost_ranks_writes_miss_later_allocations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
