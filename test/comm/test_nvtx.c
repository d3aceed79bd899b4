/* The ranges that a profiler sees, through test/nvtx/recorder.c. */
#include "support/cmocka_all.h"
#include "support/command.h"

#include <dlfcn.h>
#include <stdlib.h>

#include <warpbell/moe.h>

#ifdef WB_NVTX

static char *recorded;

/* Everything recorded since the last look lies within one range, `name`. */
static void assert_one_range(const char *name)
{
    char opening[64];
    const int length = snprintf(opening, sizeof opening, "Warpbell:%s(", name);
    if (strncmp(recorded, opening, (size_t)length) != 0)
        fail_msg("expected %s...), but the profiler saw \"%s\"", opening, recorded);
    const char *at = recorded + length;
    int depth = 1;
    for (; *at && depth; at++)
        depth += (*at == '(') - (*at == ')');
    if (depth || *at)
        fail_msg("\"%s\" is not one closed range", recorded);
    recorded[0] = '\0';
}

#define assert_traced(status, call, ...)             \
    do {                                             \
        assert_int_equal(call(__VA_ARGS__), status); \
        assert_one_range(#call);                     \
    } while (0)

static int attach_recorder(void **state)
{
    (void)state;
    char path[PATH_MAX];
    setenv("NVTX_INJECTION64_PATH", build_path(path, "test/nvtx_recorder.so"), 1);
    void *recorder = dlopen(path, RTLD_NOW);
    recorded = recorder ? dlsym(recorder, "recorded_ranges") : NULL;
    return recorded ? 0 : -1;
}

static wb_comm *create_lone_rank(void)
{
    wb_id id;
    setenv("WB_IFNAME", "lo", 1);
    assert_int_equal(wb_id_create(&id), WB_OK);
    wb_options options = WB_OPTIONS_INIT;
    options.id = &id;
    options.rank = 0;
    options.nranks = 1;
    options.device = WB_DEVICE_CPU;
    wb_comm *comm;
    assert_traced(WB_OK, wb_comm_create, &options, &comm);
    return comm;
}

static void destroy(wb_comm *comm)
{
    wb_comm_destroy(comm);
    assert_one_range("wb_comm_destroy");
}

static void each_host_call_is_one_range(void **state)
{
    (void)state;
    wb_comm *comm = create_lone_rank();
    int mine = 0, all;
    assert_traced(WB_OK, wb_comm_barrier, comm);
    assert_traced(WB_OK, wb_comm_allgather, comm, &mine, &all, sizeof mine);
    assert_traced(WB_ERR_ARG, wb_comm_send, comm, 1, 0, &mine, sizeof mine);
    assert_traced(WB_ERR_ARG, wb_comm_recv, comm, 1, 0, &mine, sizeof mine);

    wb_buffer buffer;
    wb_team team;
    assert_traced(WB_ERR_ARG, wb_register, comm, NULL, 4096, &buffer);
    assert_traced(WB_OK, wb_alloc, comm, 4096, &buffer);
    assert_traced(WB_OK, wb_team_create, comm, &mine, 1, &team);
    const wb_location signal = {buffer, 0}, from = {buffer, 64}, to = {buffer, 128};
    assert_traced(WB_OK, wb_stream_put_signal, comm, 0, 0, to, from, 8, signal, NULL);
    assert_traced(WB_OK, wb_stream_wait, comm, 0, 0, signal, 1, NULL);
    assert_traced(WB_OK, wb_stream_barrier, comm, team, NULL);
    assert_traced(WB_OK, wb_team_destroy, comm, team);
    assert_traced(WB_OK, wb_free, comm, buffer);
    destroy(comm);
}

static void each_moe_call_is_one_range(void **state)
{
    (void)state;
    wb_comm *comm = create_lone_rank();
    const wb_moe_config config = {
        .size = sizeof config, .experts = 2, .top_k = 1, .max_tokens = 4, .hidden = 512};
    wb_moe *moe;
    assert_traced(WB_OK, wb_moe_create, comm, &config, &moe);
    assert_traced(WB_ERR_ARG, wb_moe_dispatch, moe, NULL, WB_MOE_SEND, NULL);
    assert_traced(WB_ERR_ARG, wb_moe_combine, moe, NULL, WB_MOE_SEND, NULL);
    assert_traced(WB_OK, wb_moe_status, moe, NULL);
    assert_traced(WB_OK, wb_moe_reset, moe, NULL);
    assert_traced(WB_OK, wb_moe_destroy, moe);
    destroy(comm);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_host_call_is_one_range),
        cmocka_unit_test(each_moe_call_is_one_range),
    };
    return cmocka_run_group_tests(tests, attach_recorder, NULL);
}

#else

static void host_calls_are_ranges(void **state)
{
    (void)state;
    print_message("This build has no NVTX.\n");
    skip();
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(host_calls_are_ranges)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#endif
