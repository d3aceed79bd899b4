/* A child that a rank forks neither hangs nor harms the job. */
#include <sys/wait.h>
#include <unistd.h>

#include <warpbell/moe.h>

#include "support/cpu_calls.h"
#include "support/worlds.h"

/* Ends the child at a failure, which world_fail would turn into the rank's own clean-up. */
#define CHILD_NEEDS(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "not true: %s\n", #condition), _exit(1)))
#define REFUSED(call) CHILD_NEEDS((call) == WB_ERR_ARG && strstr(wb_last_error(), "forked child"))

static const wb_moe_config moe_config = {sizeof moe_config, .experts = 2, .top_k = 1, .hidden = 8,
                                         .max_tokens = 1};

static void try_every_moe_call(wb_comm *comm, wb_moe *moe)
{
    wb_moe *another;
    REFUSED(wb_moe_create(comm, &moe_config, &another));
    REFUSED(wb_moe_dispatch(moe, NULL, WB_MOE_BOTH, NULL));
    REFUSED(wb_moe_combine(moe, NULL, WB_MOE_BOTH, NULL));
    REFUSED(wb_moe_status(moe, NULL));
    REFUSED(wb_moe_poll(moe));
    REFUSED(wb_moe_mask_rank(moe, 0, NULL));
    REFUSED(wb_moe_reset(moe, NULL));
    CHILD_NEEDS(!wb_moe_mask(moe) && wb_moe_destroy(moe) == WB_OK);
}

static void try_every_call(const world_rank *rank, wb_team team)
{
    wb_comm *comm = rank->comm;
    const wb_location at = {rank->buffer, 0};
    _Alignas(WB_SIGNAL_BYTES) char bytes[64] = {0};
    wb_buffer buffer;
    REFUSED(wb_alloc(comm, 64, &buffer));
    REFUSED(wb_register(comm, bytes, sizeof bytes, &buffer));
    REFUSED(wb_free(comm, rank->buffer));
    REFUSED(wb_stream_put_signal(comm, 0, 0, at, at, 0, at, NULL));
    REFUSED(wb_stream_wait(comm, 0, 0, at, 1, NULL));
    REFUSED(wb_stream_barrier(comm, team, NULL));
    REFUSED(wb_team_destroy(comm, team));
    REFUSED(wb_team_create(comm, NULL, WB_ALL_RANKS, &team));
    REFUSED(wb_comm_allgather(comm, bytes, bytes + 8, 1));
    REFUSED(wb_comm_send(comm, 0, 0, bytes, 1));
    REFUSED(wb_comm_recv(comm, 0, 0, bytes, 1));
    REFUSED(wb_comm_barrier(comm));
    REFUSED(wb_comm_refuse(comm, "no"));
    REFUSED(wb_comm_flush(comm));
    REFUSED(wb_comm_status(comm));
    REFUSED(wb_comm_clear_status(comm));
    REFUSED(wb_comm_set_timeouts(comm, 1, 1));
    REFUSED(wb_comm_report(comm, stderr));
    REFUSED(wb_comm_abort(comm));
    CHILD_NEEDS(!wb_comm_ctx(comm) && !wb_buffer_ptr(comm, rank->buffer));
    CHILD_NEEDS(!wb_comm_alive(comm, 0) && wb_comm_rank(comm) == rank->rank);
    CHILD_NEEDS(wb_comm_destroy(comm) == WB_OK);
}

static void make_a_communicator_of_its_own(void)
{
    wb_options alone = WB_OPTIONS_INIT;
    alone.device = WB_DEVICE_CPU;
    wb_comm *own;
    wb_buffer buffer;
    CHILD_NEEDS(wb_comm_create(&alone, &own) == WB_OK && wb_alloc(own, 64, &buffer) == WB_OK);
    CHILD_NEEDS(wb_comm_destroy(own) == WB_OK);
}

static void fork_a_meddler(world_rank *rank)
{
    wb_ctx ctx = wb_comm_ctx(rank->comm);
    uint64_t *outbox = words_of(rank, OUTBOX);
    wb_team team;
    wb_moe *moe;
    fill_outbox(rank);
    expect_ok(wb_moe_create(rank->comm, &moe_config, &moe));
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    fflush(NULL);
    const pid_t child = rank->rank == 1 ? fork() : -1;
    if (child == 0) {
        alarm(20);
        CHILD_NEEDS(outbox[1] == pattern(1, 1));
        memset(outbox, 0, BOX_BYTES);
        CHILD_NEEDS(wb_put64(wb_link_to(ctx, 0, 0), nth_signal(rank, 0), 1) == WB_ERR_ABORTED);
        try_every_moe_call(rank->comm, moe);
        try_every_call(rank, team);
        if (PROXIES_IN_PROCESSES) /* ThreadSanitizer lets no such child start a thread */
            make_a_communicator_of_its_own();
        _exit(0);
    }
    int status = 0;
    expect(rank->rank == 0 || (waitpid(child, &status, 0) == child && status == 0));
    world_meet(rank);
    send_part(rank, !rank->rank, 0, 0, BOX_BYTES);
    expect_ok(wb_comm_barrier(rank->comm));
    expect(inbox_has(rank, !rank->rank, 0, BOX_BYTES) && *words_of(rank, 0) == 0);
    expect_ok(wb_moe_reset(moe, NULL));
    expect_ok(wb_moe_destroy(moe));
    expect_ok(wb_comm_status(rank->comm));
}

static void a_child_is_refused_and_its_parent_goes_on(void **state)
{
    (void)state;
    static const char *const engines[] = {NULL, "copy", "fabric"};
    for (int i = 0; i < 2 + HAS_LIBFABRIC; i++)
        for (int processes = 0; processes <= (!i || PROXIES_IN_PROCESSES); processes++)
            assert_world((world){.nranks = 2,
                                 .processes = processes,
                                 .engine = engines[i],
                                 .buffer_bytes = BOXES_END},
                         fork_a_meddler);
}

static void free_while_a_child_lives(world_rank *rank)
{
    wb_buffer buffer;
    int lifeline[2];
    expect_ok(wb_register(rank->comm, words_of(rank, OUTBOX), 4096, &buffer));
    expect(pipe(lifeline) == 0);
    const pid_t child = fork();
    if (child == 0) {
        char byte;
        close(lifeline[1]);
        _exit((int)read(lifeline[0], &byte, 1));
    }
    expect_ok(wb_free(rank->comm, buffer));
    world_meet(rank);
    close(lifeline[0]);
    close(lifeline[1]);
    expect(waitpid(child, NULL, 0) == child);
}

static void a_child_holds_no_peers_registered_memory(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2, .processes = true, .buffer_bytes = BOXES_END},
                 free_while_a_child_lives);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_child_is_refused_and_its_parent_goes_on),
        cmocka_unit_test(a_child_holds_no_peers_registered_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
