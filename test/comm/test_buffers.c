/* Buffers: when one rank goes wrong, all hear why and nothing is left. */
#include <sys/resource.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "support/descriptors.h"
#include "support/resources.h"
#include "support/worlds.h"

#define SHORT_MS 300

static void expect_usable(world_rank *rank)
{
    wb_buffer buffer;
    uint64_t word = 1;
    expect_ok(wb_alloc(rank->comm, 4099, &buffer));
    char *memory = wb_buffer_ptr(rank->comm, buffer);
    expect((uintptr_t)memory % 4096 == 0);
    world_copy(rank, &word, memory + 4088, sizeof word);
    expect(word == 0);
    word = ~word;
    world_copy(rank, memory + 4088, &word, sizeof word);
    int numbers[WORLD_MAX_RANKS];
    const int number = wb_buffer_number(rank->comm, buffer);
    expect_ok(wb_comm_allgather(rank->comm, &number, numbers, sizeof number));
    expect(number && number == numbers[0] && wb_buffer_bytes(rank->comm, buffer) == 4099);
    expect_ok(wb_free(rank->comm, buffer));
    expect(!wb_buffer_ptr(rank->comm, buffer));
    expect(!wb_buffer_number(rank->comm, buffer) && !wb_buffer_bytes(rank->comm, buffer));
}

static void allocate_badly(world_rank *rank)
{
    wb_buffer buffer, other;
    const bool odd_one = rank->rank == 2;
    expect_error(wb_alloc(rank->comm, odd_one ? 8192 : 4096, &buffer), WB_ERR_MISMATCH,
                 "rank 0 gave 4096 bytes, rank 2 gave 8192");
    expect(!buffer);
    expect_error(wb_alloc(rank->comm, odd_one ? 0 : 4096, &buffer), WB_ERR_ARG,
                 "rank 2: wb_alloc: a buffer cannot have 0 bytes");
    expect_error(wb_alloc(rank->comm, 4096, odd_one ? NULL : &buffer), WB_ERR_ARG, "`buf` is NULL");
    expect_error(wb_alloc(rank->comm, (size_t)1 << 43, &buffer), WB_ERR_NOMEM, "cannot allocate");
    expect_error(wb_alloc(rank->comm, SIZE_MAX, &buffer), WB_ERR_NOMEM, "cannot allocate");
    expect_error(odd_one ? wb_comm_barrier(rank->comm) : wb_alloc(rank->comm, 64, &buffer),
                 WB_ERR_MISMATCH, "wb_comm_barrier");

    expect_ok(wb_alloc(rank->comm, 64, &buffer));
    expect_ok(wb_alloc(rank->comm, 64, &other));
    expect(wb_buffer_number(rank->comm, other) != wb_buffer_number(rank->comm, buffer));
    expect_error(wb_free(rank->comm, odd_one ? other : buffer), WB_ERR_MISMATCH,
                 "different handles");
    expect_ok(wb_free(rank->comm, buffer));
    expect_error(wb_free(rank->comm, odd_one ? buffer : other), WB_ERR_ARG, "freed already");
    expect(wb_buffer_ptr(rank->comm, other));
    expect_usable(rank);
}

static void unequal_sizes_and_other_bad_calls_fail_on_all_and_lose_nothing(void **state)
{
    (void)state;
    assert_world_everywhere((world){.nranks = 3}, allocate_badly);
    assert_world((world){.nranks = 3, .processes = true, .engine = "copy"}, allocate_badly);
}

static _Thread_local int failing_step; /* 1: allocating; 2: mapping a peer's copy */
static wb_platform_ops real_ops;

static wb_status allocate_or_fail(const wb_platform *platform, size_t bytes, wb_mapping *mapping)
{
    return failing_step == 1 ? wb_fail(WB_ERR_NOMEM, "no room")
                             : real_ops.allocate(platform, bytes, mapping);
}

static wb_status grant_or_fail(const wb_platform *platform, const wb_mapping *mapping)
{
    return failing_step == 2 ? wb_fail(WB_ERR_SYSTEM, "no way") : real_ops.grant(platform, mapping);
}

static void allocate_failing_on_rank_1(world_rank *rank)
{
    wb_platform_ops *ops = (wb_platform_ops *)rank->comm->job.platform.ops;
    wb_buffer buffer;
    world_meet(rank);
    if (rank->rank == 1) {
        real_ops = *ops;
        ops->allocate = allocate_or_fail;
        ops->grant = grant_or_fail;
    }
    world_meet(rank);
    failing_step = rank->rank == 1;
    expect_error(wb_alloc(rank->comm, 4096, &buffer), WB_ERR_NOMEM,
                 "rank 1: cannot allocate 4096 bytes: no room");
    failing_step *= 2;
    expect_error(wb_alloc(rank->comm, 4096, &buffer), WB_ERR_SYSTEM,
                 "rank 1: cannot map rank 0's memory: no way");
    failing_step = 0;
    world_meet(rank);
    if (rank->rank == 1) {
        ops->allocate = real_ops.allocate;
        ops->grant = real_ops.grant;
    }
    world_meet(rank);
    expect_usable(rank);
}

static void an_allocation_that_fails_on_one_rank_fails_on_all(void **state)
{
    (void)state;
    assert_world_everywhere((world){.nranks = 3}, allocate_failing_on_rank_1);
    assert_world((world){.nranks = 3, .processes = true}, allocate_failing_on_rank_1);
}

static void allocate_while_rank_1_dawdles(world_rank *rank)
{
    wb_buffer buffer;
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    if (rank->rank != 1)
        expect_error(wb_alloc(rank->comm, 64, &buffer), WB_ERR_TIMEOUT, "rank 1");
    world_meet(rank);
    expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
    if (rank->rank == 1)
        expect_error(wb_alloc(rank->comm, 64, &buffer), WB_ERR_TIMEOUT, "rank 1");
    expect_usable(rank);
}

static void a_collective_that_times_out_fails_for_the_latecomer_too(void **state)
{
    (void)state;
    assert_world((world){.nranks = 3}, allocate_while_rank_1_dawdles);
}

static void use_every_index(world_rank *rank)
{
    wb_buffer first = NULL, buffer;
    for (int made = 1; made < WBI_MAX_BUFFERS; made++)
        expect_ok(wb_alloc(rank->comm, 64, made == 1 ? &first : &buffer));
    expect_error(wb_alloc(rank->comm, 64, &buffer), WB_ERR_NOMEM, "at most 1023 buffers");
    expect_ok(wb_free(rank->comm, first));
    expect_ok(wb_alloc(rank->comm, 64, &buffer));
    expect(wb_buffer_ptr(rank->comm, buffer) && !wb_buffer_ptr(rank->comm, first));
}

static void an_index_used_again_does_not_revive_its_old_handle(void **state)
{
    (void)state;
    struct rlimit files; /* a CPU rank keeps a descriptor for each buffer */
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    files.rlim_cur = files.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
    assert_world((world){.nranks = 1}, use_every_index);
}

enum { ENOUGH_DESCRIPTORS = 7 };

typedef struct shortage {
    unsigned ranks; /* as bits */
    int spare;
} shortage;

static void allocate_with_few_descriptors(world_rank *rank)
{
    const shortage *test = rank->setup->arg;
    expect_ok(wb_comm_barrier(rank->comm));
    const struct rlimit usual = limit_descriptors(test->ranks >> rank->rank & 1, test->spare);
    wb_buffer buffer;
    const wb_status status = wb_alloc(rank->comm, 4096, &buffer);
    expect(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    if (test->spare == ENOUGH_DESCRIPTORS)
        expect_ok(status);
    else if (status != WB_OK || test->spare == 0)
        expect_error(status, WB_ERR_SYSTEM, "Too many open files (see ulimit -n)");
    expect_usable(rank);
}

/* A rank that has none left must still answer its peers, or they would wait out the deadline. */
static void every_shortage_of_descriptors_is_named_on_all_and_loses_nothing(void **state)
{
    (void)state;
    for (shortage test = {0, 0}; test.spare <= ENOUGH_DESCRIPTORS; test.spare++)
        for (test.ranks = 1; test.ranks <= 7; test.ranks += 6)
            assert_world((world){.nranks = 3, .processes = true, .arg = &test},
                         allocate_with_few_descriptors);
}

static void free_registered_memory_after_a_loss(world_rank *rank)
{
    static _Alignas(WB_SIGNAL_BYTES) char memory[3][2][4096];
    static atomic_bool has_put;
    wb_buffer first, second;
    if (rank->rank == 1)
        has_put = false;
    expect_ok(wb_register(rank->comm, memory[rank->rank][0], 4096, &first));
    expect_ok(wb_register(rank->comm, memory[rank->rank][1], 4096, &second));
    world_meet(rank);
    if (rank->rank == 2)
        expect_ok(wb_comm_abort(rank->comm));
    expect_eventually(rank->rank == 2 || !wb_comm_alive(rank->comm, 2));
    if (rank->rank == 1) {
        const wb_location signal = {first, 0};
        wb_sleep_us(SHORT_MS * 1000);
        expect_ok(wb_stream_put_signal(rank->comm, 0, 0, signal, signal, 0, signal, NULL));
        has_put = true;
    }
    expect_ok(wb_free(rank->comm, first));
    expect(rank->rank == 2 || has_put);

    if (rank->rank == 0) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_error(wb_free(rank->comm, second), WB_ERR_TIMEOUT, "rank 1, which may still write");
        expect(!wb_buffer_ptr(rank->comm, second));
    }
    world_meet(rank);
    if (rank->rank != 0)
        expect_ok(wb_free(rank->comm, second));
    world_meet(rank);
}

static void registered_memory_is_not_returned_while_a_survivor_can_write_to_it(void **state)
{
    (void)state;
    assert_world((world){.nranks = 3}, free_registered_memory_after_a_loss);
    assert_world((world){.nranks = 3, .engine = "copy"}, free_registered_memory_after_a_loss);
}

static atomic_bool has_detached;

static wb_status refuse_to_attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                                  wb_keys *keys)
{
    (void)engine, (void)buffer_index, (void)memory, (void)keys;
    return wb_fail(WB_ERR_SYSTEM, "no keys are left");
}

static void detach_slowly(wb_engine *engine, int buffer_index)
{
    wb_sleep_us(SHORT_MS * 1000);
    wb_copy_engine.detach(engine, buffer_index);
    has_detached = true;
}

static void register_while_one_engine_refuses(world_rank *rank)
{
    static _Alignas(WB_SIGNAL_BYTES) char memory[2][4096];
    static wb_engine_ops refusing;
    if (rank->rank == 1) {
        refusing = wb_copy_engine;
        refusing.attach = refuse_to_attach;
        refusing.detach = detach_slowly;
        rank->comm->engine->ops = &refusing;
    }
    wb_buffer buffer;
    expect_error(wb_register(rank->comm, memory[rank->rank], 4096, &buffer), WB_ERR_SYSTEM,
                 "rank 1: no keys are left");
    rank->comm->engine->ops = &wb_copy_engine;
    expect(has_detached);
    expect_ok(wb_comm_barrier(rank->comm));
}

static void a_failed_registration_waits_for_the_peers_to_let_go(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2, .engine = "copy"}, register_while_one_engine_refuses);
}

static void allocate_while_a_fetch_waits(world_rank *rank)
{
    const wb_job *job = &rank->comm->job;
    wb_memory *memory;
    world_meet(rank);
    if (rank->rank == 0) {
        wb_piece never_offered = {.kind = WB_PIECE_FD};
        expect_error(wb_memory_open(job, &job->platform, 1, (wb_memory_name){0, 1}, &never_offered,
                                    1, &memory),
                     WB_ERR_PEER, "rank 1 aborted");
        return;
    }
    wb_sleep_us(SHORT_MS * 1000);
    expect_ok(wb_memory_create(&job->platform, 4096, &memory));
    wb_memory_release(memory);
    expect_ok(wb_comm_abort(rank->comm));
}

static void a_wait_for_a_descriptor_holds_up_no_other_rank_of_the_process(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2}, allocate_while_a_fetch_waits);
}

/* Peers know memory by its name, so pages that may have been replaced need a new one. */
static void a_part_does_not_keep_the_name_of_a_freed_whole(void **state)
{
    (void)state;
    static char pages[3 * 4096];
    const wb_platform platform = wb_cpu_platform();
    wb_memory *whole, *part, *same_part, *later;
    assert_int_equal(wb_memory_borrow(&platform, pages, sizeof pages, &whole), WB_OK);
    assert_int_equal(wb_memory_borrow(&platform, pages, 4096, &part), WB_OK);
    assert_int_equal(wb_memory_borrow(&platform, pages, 4096, &same_part), WB_OK);
    const uint64_t freed = whole->name.serial;
    wb_memory_release(whole);
    assert_int_equal(wb_memory_borrow(&platform, pages + 4096, 4096, &later), WB_OK);
    assert_ptr_equal(part, same_part);
    assert_int_not_equal(later->name.serial, freed);
    wb_memory_release(part);
    wb_memory_release(same_part);
    wb_memory_release(later);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(unequal_sizes_and_other_bad_calls_fail_on_all_and_lose_nothing),
        leak_checked_test(an_allocation_that_fails_on_one_rank_fails_on_all),
        leak_checked_test(a_collective_that_times_out_fails_for_the_latecomer_too),
        leak_checked_test(an_index_used_again_does_not_revive_its_old_handle),
        leak_checked_test(every_shortage_of_descriptors_is_named_on_all_and_loses_nothing),
        leak_checked_test(registered_memory_is_not_returned_while_a_survivor_can_write_to_it),
        leak_checked_test(a_failed_registration_waits_for_the_peers_to_let_go),
        leak_checked_test(a_part_does_not_keep_the_name_of_a_freed_whole),
        leak_checked_test(a_wait_for_a_descriptor_holds_up_no_other_rank_of_the_process),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
