/* Communicators: when one rank goes wrong, all hear why and nothing is left. */
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/internal.h"
#include "comm/comm.h"
#include "support/resources.h"
#include "support/worlds.h"

#define SHORT_MS 300

static wb_status create(world_rank *rank)
{
    return wb_comm_create(&rank->options, &rank->comm);
}

typedef struct spoiler {
    const char *setting; /* for rank 1 */
    size_t field;        /* or an int of its options ... */
    int value;           /* ... and its value */
    wb_status status;
    const char *words;
} spoiler;

static void create_with_one_rank_spoilt(world_rank *rank)
{
    const spoiler *bad = rank->setup->arg;
    if (rank->rank == 1 && bad->setting)
        world_add_setting(rank, bad->setting);
    else if (rank->rank == 1)
        *(int *)((char *)&rank->options + bad->field) = bad->value;
    expect_error(create(rank), bad->status, bad->words);
    expect(!rank->comm);
}

static void a_bad_option_on_one_rank_is_named_on_all(void **state)
{
    (void)state;
#define FIELD(name, value) NULL, offsetof(wb_options, name), value
    static spoiler spoilers[] = {
        {FIELD(queue_depth, 12), WB_ERR_ARG, "a power of two"},
        {FIELD(channels, -3), WB_ERR_ARG, "channels"},
        {FIELD(timeout_ms, -1), WB_ERR_ARG, "timeout_ms"},
        {FIELD(device, -7), WB_ERR_ARG, "device"},
        {FIELD(channels, 7), WB_ERR_MISMATCH, "rank 0 has 4, rank 1 has 7"},
        {FIELD(layout, 99), WB_ERR_MISMATCH, "layout version 99"},
        {"WB_ENGINE=warp", 0, 0, WB_ERR_ARG, "mlx5"},
        {"WB_ENGINE=copy", 0, 0, WB_ERR_MISMATCH, "rank 0 has auto, rank 1 has copy"},
    };
    for (size_t i = 0; i < WB_COUNT(spoilers); i++)
        assert_world((world){.nranks = 3, .bare = true, .processes = i % 2, .arg = &spoilers[i]},
                     create_with_one_rank_spoilt);
}

static void create_with_a_missing_gpu(world_rank *rank)
{
    if (rank->rank == 2)
        rank->options.device = 99;
    expect(create(rank) != WB_OK);
    expect_words("GPU 99");
}

static void a_gpu_that_is_not_there_is_named_on_all(void **state)
{
    (void)state;
    assert_world((world){.nranks = 3, .bare = true, .processes = true}, create_with_a_missing_gpu);
}

static void null_and_unstamped_arguments_are_refused(void **state)
{
    (void)state;
    wb_comm *comm = (wb_comm *)&comm;
    wb_buffer buffer;
    const wb_options unstamped = {0};
    assert_int_equal(wb_comm_create(&unstamped, &comm), WB_ERR_ARG);
    assert_contains(wb_last_error(), "WB_OPTIONS_INIT");
    assert_null(comm);
    assert_int_equal(wb_comm_create(NULL, NULL), WB_ERR_ARG);
    assert_int_equal(wb_alloc(NULL, 1, &buffer), WB_ERR_ARG);
    assert_contains(wb_last_error(), "wb_alloc: `comm` is NULL");
    assert_null(wb_buffer_ptr(NULL, NULL));
    wb_comm_destroy(NULL);
}

static void options_from_a_newer_header_work_unless_they_set_a_new_field(void **state)
{
    (void)state;
    struct {
        wb_options known;
        uint64_t newer;
    } options = {WB_OPTIONS_INIT, 0};
    options.known.size = sizeof options;
    options.known.device = WB_DEVICE_CPU;
    wb_comm *comm;
    assert_int_equal(wb_comm_create(&options.known, &comm), WB_OK);
    assert_true(wb_comm_rank(comm) == 0 && wb_comm_nranks(comm) == 1);
    wb_comm_destroy(comm);
    options.newer = 1;
    assert_int_equal(wb_comm_create(&options.known, &comm), WB_ERR_UNSUPPORTED);
}

static void create_without_rank_2(world_rank *rank)
{
    world_meet(rank);
    rank->options.timeout_ms = SHORT_MS;
    if (rank->rank != 2)
        expect_error(create(rank), WB_ERR_TIMEOUT, "rank 2, which never arrived");
}

static void a_rank_that_never_arrives_is_named_on_all(void **state)
{
    (void)state;
    assert_world((world){.nranks = 4, .bare = true}, create_without_rank_2);
}

static void create_with_rank_1_twice(world_rank *rank)
{
    if (rank->rank == 2)
        rank->options.rank = 1;
    expect_error(create(rank), WB_ERR_MISMATCH, "two ranks claim to be rank 1");
}

static void two_ranks_with_one_number_are_named_on_all(void **state)
{
    (void)state;
    assert_world((world){.nranks = 4, .bare = true}, create_with_rank_1_twice);
}

static void gather_send_and_receive(world_rank *rank)
{
    const int next = (rank->rank + 1) % rank->nranks,
              previous = (rank->rank + rank->nranks - 1) % rank->nranks;
    int all[3], got = 0;
    expect_ok(wb_comm_allgather(rank->comm, &next, all, sizeof next));
    expect(all[0] == 1 && all[1] == 2 && all[2] == 0);
    expect_error(wb_comm_allgather(rank->comm, rank->rank ? &next : NULL, all, sizeof next),
                 WB_ERR_ARG, "rank 0: ");
    for (int tag = 0; tag < 2; tag++)
        expect_ok(wb_comm_send(rank->comm, next, tag, &(int){rank->rank * 10 + tag}, sizeof(int)));
    for (int tag = 1; tag >= 0; tag--) {
        expect_ok(wb_comm_recv(rank->comm, previous, tag, &got, sizeof got));
        expect(got == previous * 10 + tag);
    }
    expect_error(wb_comm_send(rank->comm, next, -1, &got, sizeof got), WB_ERR_ARG, "negative");
    expect_error(wb_comm_recv(rank->comm, 3, 0, &got, sizeof got), WB_ERR_ARG, "3 is not a rank");
}

static void programs_can_use_the_bootstrap(void **state)
{
    (void)state;
    assert_world((world){.nranks = 3, .processes = true}, gather_send_and_receive);
}

static void exchange_too_much(world_rank *rank)
{
    const size_t most = WB_MAX_MESSAGE_BYTES;
    char byte = 0;
    for (int peer = 0; peer < rank->nranks; peer++) {
        expect_error(wb_comm_send(rank->comm, peer, 0, &byte, SIZE_MAX), WB_ERR_ARG,
                     "18446744073709551615 bytes");
        expect_error(wb_comm_send(rank->comm, peer, 0, &byte, most + 1), WB_ERR_ARG,
                     "1073741825 bytes is too much; WB_MAX_MESSAGE_BYTES is 1073741824");
        expect_error(wb_comm_recv(rank->comm, peer, 0, &byte, most + 1), WB_ERR_ARG, "too much");
    }
    expect_error(wb_comm_allgather(rank->comm, &byte, &byte, most / 3 + 1), WB_ERR_ARG,
                 "357913942 bytes from each of 3 ranks");
    expect_words("allows 357913941 from each");
    const size_t wraps_around = SIZE_MAX / 3 + 1;
    expect_error(wb_comm_allgather(rank->comm, &byte, &byte, rank->rank == 1 ? wraps_around : 0),
                 WB_ERR_ARG, "rank 1: wb_comm_allgather: ");
    gather_send_and_receive(rank);
}

static void too_large_a_message_is_refused_and_loses_nothing(void **state)
{
    (void)state;
    assert_world((world){.nranks = 3}, exchange_too_much);
}

static void send_to_a_rank_that_cannot_answer(world_rank *rank)
{
    pthread_mutex_t *lock = &rank->comm->job.bootstrap->lock;
    if (rank->rank == 1)
        pthread_mutex_lock(lock);
    world_meet(rank);
    wb_status status = wb_comm_set_timeouts(rank->comm, SHORT_MS, 0);
    if (rank->rank == 0)
        status = wb_comm_send(rank->comm, 1, 0, NULL, 0);
    world_meet(rank);
    if (rank->rank == 1)
        pthread_mutex_unlock(lock);
    else
        expect_error(status, WB_ERR_TIMEOUT, "rank 1 did not answer within 300 ms");
}

static void a_send_follows_a_change_of_the_timeout(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2}, send_to_a_rank_that_cannot_answer);
}

static void create_without_adapters(world_rank *rank)
{
    expect_error(create(rank), WB_ERR_UNSUPPORTED, "the mlx5 engine cannot start");
}

static void create_with_any_engine(world_rank *rank)
{
    expect(strcmp(wb_comm_engine(rank->comm), "copy") == 0);
}

static void without_an_adapter_the_job_steps_down_unless_the_engine_is_forced(void **state)
{
    (void)state;
    const model_config one_adapter = {.adapters = 1};
    const world setup = {
        .nranks = 2, .engine = "auto", .model = &one_adapter, .settings = {"WB_HCA=none"}};
    assert_world(setup, create_with_any_engine);
    world forced = setup;
    forced.engine = "mlx5";
    forced.bare = true;
    assert_world(forced, create_without_adapters);
}

static void signal_one_round_late(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0};
    expect_ok(wb_comm_set_timeouts(rank->comm, 20, 0));
    expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, 1, NULL));
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wanted 1, seen 0");
    expect_ok(wb_comm_clear_status(rank->comm));

    expect_ok(wb_stream_put_signal(rank->comm, 0, 0, signal, signal, 0, signal, NULL));
    expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, 1, NULL));
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wanted 2, seen 1");
    expect_ok(wb_comm_clear_status(rank->comm));

    expect_ok(wb_stream_put_signal(rank->comm, 0, 0, signal, signal, 0, signal, NULL));
    expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, 0, NULL));
    expect_ok(wb_comm_status(rank->comm));
}

static void a_late_signal_does_not_satisfy_the_next_stream_wait(void **state)
{
    (void)state;
    assert_world((world){.nranks = 1, .buffer_bytes = 4096}, signal_one_round_late);
}

static wb_status refuse_to_copy(const wb_platform *platform, void *to, const void *from,
                                size_t bytes)
{
    (void)platform, (void)to, (void)from, (void)bytes;
    return wb_fail(WB_ERR_SYSTEM, "the copy failed");
}

static void clear_while_copies_fail(world_rank *rank)
{
    expect_ok(wb_comm_set_timeouts(rank->comm, 20, 0));
    expect_ok(wb_stream_wait(rank->comm, 0, 0, (wb_location){rank->buffer, 0}, 1, NULL));
    wb_platform_ops *ops = (wb_platform_ops *)rank->comm->job.platform.ops;
    const wb_platform_ops working = *ops;
    ops->copy = refuse_to_copy;
    const wb_status cleared = wb_comm_clear_status(rank->comm);
    ops->copy = working.copy;
    expect_error(cleared, WB_ERR_SYSTEM, "the copy failed");
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wanted 1, seen 0");
    expect_ok(wb_comm_clear_status(rank->comm));
    expect_ok(wb_comm_status(rank->comm));
}

static void a_status_that_cannot_be_cleared_stays(void **state)
{
    (void)state;
    assert_world((world){.nranks = 1, .buffer_bytes = 4096}, clear_while_copies_fail);
}

static void refuse_on_rank_1(world_rank *rank)
{
    wb_buffer buffer;
    expect_error(rank->rank == 1 ? wb_comm_refuse(rank->comm, "not today")
                                 : wb_alloc(rank->comm, 64, &buffer),
                 WB_ERR_ARG, "rank 1: not today");
    expect_ok(wb_comm_barrier(rank->comm));
}

static void refuse_to_create_on_rank_1(world_rank *rank)
{
    rank->options.refusal = rank->rank == 1 ? "not today" : NULL;
    expect_error(create(rank), WB_ERR_ARG, "not today");
}

static void a_librarys_refusal_reaches_every_rank(void **state)
{
    (void)state;
    assert_world((world){.nranks = 3}, refuse_on_rank_1);
    assert_world((world){.nranks = 3, .bare = true}, refuse_to_create_on_rank_1);
}

static void limit_file_size(rlim_t bytes)
{
    struct rlimit limit;
    expect(getrlimit(RLIMIT_FSIZE, &limit) == 0);
    limit.rlim_cur = bytes;
    expect(setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

static void create_under_a_file_size_limit(world_rank *rank)
{
    if (rank->rank == 1)
        limit_file_size(1024);
    expect_error(create(rank), WB_ERR_SYSTEM, "1024 bytes (see ulimit -f)");
}

static void allocate_under_a_file_size_limit(world_rank *rank)
{
    enum { LIMIT = 1 << 20 };
    wb_buffer buffer;
    if (rank->rank == 1)
        limit_file_size(LIMIT);
    expect_error(wb_alloc(rank->comm, LIMIT + 1, &buffer), WB_ERR_SYSTEM, "(see ulimit -f)");
    expect_ok(wb_alloc(rank->comm, LIMIT, &buffer));
}

static void a_file_size_limit_is_named_on_all(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2, .processes = true, .bare = true},
                 create_under_a_file_size_limit);
    assert_world((world){.nranks = 2, .processes = true}, allocate_under_a_file_size_limit);
}

static void write_where_nothing_fits(world_rank *rank)
{
    int ends[2];
    expect(signal(SIGPIPE, SIG_DFL) != SIG_ERR && signal(SIGXFSZ, SIG_DFL) != SIG_ERR);
    expect(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    FILE *closed = fdopen(ends[1], "w"), *full = tmpfile();
    limit_file_size(0);
    wb_log(WB_LOG_WARN, "nobody reads this");
    expect_error(wb_comm_report(rank->comm, closed), WB_ERR_SYSTEM, "Broken pipe");
    expect_error(wb_comm_report(rank->comm, full), WB_ERR_SYSTEM, "File too large");
    fclose(closed);
    fclose(full);
}

static void a_closed_pipe_or_a_full_file_kills_no_rank(void **state)
{
    (void)state;
    assert_world((world){.nranks = 1, .processes = true}, write_where_nothing_fits);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(a_bad_option_on_one_rank_is_named_on_all),
        leak_checked_test(a_gpu_that_is_not_there_is_named_on_all),
        leak_checked_test(null_and_unstamped_arguments_are_refused),
        leak_checked_test(options_from_a_newer_header_work_unless_they_set_a_new_field),
        leak_checked_test(a_rank_that_never_arrives_is_named_on_all),
        leak_checked_test(two_ranks_with_one_number_are_named_on_all),
        leak_checked_test(programs_can_use_the_bootstrap),
        leak_checked_test(too_large_a_message_is_refused_and_loses_nothing),
        leak_checked_test(a_send_follows_a_change_of_the_timeout),
        leak_checked_test(without_an_adapter_the_job_steps_down_unless_the_engine_is_forced),
        leak_checked_test(a_late_signal_does_not_satisfy_the_next_stream_wait),
        leak_checked_test(a_status_that_cannot_be_cleared_stays),
        leak_checked_test(a_librarys_refusal_reaches_every_rank),
        leak_checked_test(a_file_size_limit_is_named_on_all),
        leak_checked_test(a_closed_pipe_or_a_full_file_kills_no_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
