/* The model's ordinary CQs and QPs refuse what the kernel refuses, and notice an overrun. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include "adapter/adapter.h"
#include "support/cmocka_all.h"
#include "support/command.h"

enum {
    TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
             IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
    INLINE_BYTES = 200 /* four blocks */
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_qp_attr loopback;

static struct ibv_qp *create_qp(uint32_t depth)
{
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = depth, .max_send_sge = 1, .max_inline_data = INLINE_BYTES},
        .qp_type = IBV_QPT_RC};
    return ibv_create_qp(pd, &wanted);
}

static void start(model_profile profile)
{
    model_start(&(model_config){.adapters = 1, .profiles = {profile}, .seed = 9});
    struct ibv_device **devices = ibv_get_device_list(NULL);
    assert_non_null(context = ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    assert_non_null(pd = ibv_alloc_pd(context));
    assert_non_null(cq = ibv_create_cq(context, 3, NULL, NULL, 0));
    assert_non_null(qp = create_qp(8));
    struct ibv_port_attr port;
    assert_int_equal(ibv_query_port(context, 1, &port), 0);
    loopback = (struct ibv_qp_attr){.port_num = 1,
                                    .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                                    .ah_attr = {.dlid = port.lid, .port_num = 1},
                                    .path_mtu = IBV_MTU_1024,
                                    .dest_qp_num = qp->qp_num,
                                    .max_dest_rd_atomic = 4,
                                    .max_rd_atomic = 4};
}

static int stop(void **state)
{
    (void)state;
    const bool failed =
        ibv_destroy_qp(qp) || ibv_destroy_cq(cq) || ibv_dealloc_pd(pd) || ibv_close_device(context);
    const bool leaked = model_read_counters(-1).live_objects;
    model_stop();
    return failed || leaked;
}

static int move_to(enum ibv_qp_state state, int mask)
{
    loopback.qp_state = state;
    return ibv_modify_qp(qp, &loopback, mask);
}

static void each_step_takes_exactly_its_attributes(void **state)
{
    (void)state;
    static const int masks[] = {
        [IBV_QPS_INIT] = TO_INIT, [IBV_QPS_RTR] = TO_RTR, [IBV_QPS_RTS] = TO_RTS};
    start((model_profile){0});
    assert_int_equal(move_to(IBV_QPS_RTR, TO_RTR), EINVAL);
    assert_contains(model_first_trap(), "rule 29: MODIFY_QP: the QP is in the wrong state");
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
        for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1)
            if (masks[next] & bit)
                assert_int_equal(move_to(next, masks[next] & ~bit), EINVAL);
        assert_int_equal(move_to(next, masks[next] | IBV_QP_QKEY), EINVAL);
        assert_int_equal(move_to(next, masks[next]), 0);
    }
    assert_int_equal(ibv_destroy_cq(cq), EBUSY);
}

static void the_profiles_limits_hold(void **state)
{
    static const struct {
        model_profile profile;
        const char *trap;
    } rows[] = {{{.mtu = 512}, "the MTU"},
                {{.max_reads = 2}, "a read depth"},
                {{.grh_required = true}, "needs a GRH"},
                {{.roce = true}, "needs a GRH"}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        start(rows[i].profile);
        assert_int_equal(move_to(IBV_QPS_INIT, TO_INIT), 0);
        assert_int_equal(move_to(IBV_QPS_RTR, TO_RTR), EINVAL);
        assert_contains(model_first_trap(), rows[i].trap);
        assert_int_equal(stop(state), 0);
    }
    start((model_profile){.max_qp_wr = 8, .max_cqe = 3});
    assert_null(create_qp(9));
    assert_null(ibv_create_cq(context, 4, NULL, NULL, 0));
    assert_int_equal(model_trap_count(), 2);
}

#define assert_soon(condition)               \
    for (int naps = 0; !(condition); naps++) \
    assert_true(naps < 100000 && usleep(100) == 0)

static void long_inline_writes_wrap_the_ring_and_unread_completions_overrun(void **state)
{
    (void)state;
    static uint8_t target[INLINE_BYTES];
    uint8_t source[INLINE_BYTES], seen[INLINE_BYTES];
    start((model_profile){0});
    assert_false(move_to(IBV_QPS_INIT, TO_INIT) || move_to(IBV_QPS_RTR, TO_RTR) ||
                 move_to(IBV_QPS_RTS, TO_RTS));
    struct ibv_mr *region =
        ibv_reg_mr(pd, target, sizeof target, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_sge piece = {.addr = (uint64_t)source};
    struct ibv_send_wr work = {.sg_list = &piece,
                               .num_sge = 1,
                               .opcode = IBV_WR_RDMA_WRITE,
                               .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
                               .wr.rdma = {(uint64_t)target, region->rkey}},
                       *refused;
    for (piece.length = 1; piece.length <= INLINE_BYTES; piece.length += 3) {
        for (uint32_t i = 0; i < piece.length; i++)
            source[i] = (uint8_t)(piece.length + i);
        work.wr_id = piece.length;
        assert_int_equal(ibv_post_send(qp, &work, &refused), 0);
        struct ibv_wc completion;
        assert_soon(ibv_poll_cq(cq, 1, &completion) == 1);
        assert_true(completion.status == IBV_WC_SUCCESS && completion.wr_id == piece.length);
        assert_soon((model_peek(seen, target, piece.length), !memcmp(seen, source, piece.length)));
    }
    assert_string_equal(model_first_trap(), "");
    piece.length = 8;
    for (int i = 0; i < 5; i++)
        assert_int_equal(ibv_post_send(qp, &work, &refused), 0);
    assert_soon(model_trap_count() > 0);
    assert_contains(model_first_trap(), "rule 25");
    assert_int_equal(ibv_dereg_mr(region), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(each_step_takes_exactly_its_attributes, stop),
        cmocka_unit_test_teardown(the_profiles_limits_hold, stop),
        cmocka_unit_test_teardown(long_inline_writes_wrap_the_ring_and_unread_completions_overrun,
                                  stop)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
