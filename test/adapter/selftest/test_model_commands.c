/* The model's control path (rules 1 to 8): each way to spoil set-up, and what comes of it. */
#include <errno.h>

#include "adapter/fixture.h"

enum { BAD_PARAMETER = 3, BAD_RESOURCE = 5, OVER_LIMIT = 8, BAD_STATE = 0x10 };

typedef enum step { CREATE_CQ, CREATE_QP, TO_INIT, TO_RTR, TO_RTS, STEPS } step;

static rig_command command_for(step which)
{
    switch (which) {
    case CREATE_CQ:
        return rig_create_cq_command(&a);
    case CREATE_QP:
        return rig_create_qp_command(&a);
    case TO_INIT:
        return rig_init_command(&a);
    case TO_RTR:
        return rig_rtr_command(&a, &b);
    default:
        return rig_rts_command(&a);
    }
}

static int submit(step which, rig_command command)
{
    if (which == CREATE_CQ)
        return rig_create_cq(&a, command);
    return which == CREATE_QP ? rig_create_qp(&a, command) : rig_modify(&a, command);
}

static void take_steps(step first, step end)
{
    for (step which = first; which < end; which++)
        assert_int_equal(submit(which, command_for(which)), 0);
}

static void start_before(step which, model_profile profile)
{
    start(profile, 0);
    assert_true(rig_open(&a, 0) && rig_open(&b, 1) && rig_create_queues(&b));
    take_steps(CREATE_CQ, which);
}

static int submit_flipped(step which, size_t byte, uint32_t bits)
{
    rig_command command = command_for(which);
    rig_store(command.bytes + byte, 4, rig_load(command.bytes + byte, 4) ^ bits);
    return submit(which, command);
}

static void spoiled_fields_trap(void **state)
{
    static const struct {
        uint16_t step, byte;
        uint32_t flipped;
        int outcome, rule;
        const char *words;
        model_profile profile;
    } rows[] = {
        {CREATE_CQ, 0, 0x05000000, -EINVAL, 1, "wrong call", {0}},
        {TO_INIT, 0, 0x00090000, -EINVAL, 1, "wrong call", {0}},
        {TO_INIT, 8, 1, -EINVAL, 1, "handle's own", {0}},
        {CREATE_CQ, 200, 1, 0, 1, "in no field", {0}},
        {TO_RTR, 168, 0x4000, 0, 1, "in no field", {0}},      /* rwe without its mask bit */
        {TO_RTS, 44, 1, 0, 1, "in no field", {0}},            /* a field of the step before */
        {TO_RTR, 52, 7, 0, 1, "in no field", {.roce = true}}, /* a LID */
        {CREATE_CQ, 20, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_CQ, 28, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_CQ, 36, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_CQ, 88, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_QP, 28, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_QP, 36, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_QP, 148, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_QP, 180, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_QP, 252, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_QP, 264, 1, BAD_RESOURCE, 3, "not this context's", {0}},
        {CREATE_CQ, 84, RIG_QUEUE_BYTES, BAD_PARAMETER, 4, "queue does not fit", {0}},
        {CREATE_QP, 188, 0x1000, BAD_PARAMETER, 4, "record does not fit", {0}},
        {CREATE_QP, 260, 32, BAD_PARAMETER, 4, "no multiple", {0}},
        {CREATE_QP, 188, 4, BAD_PARAMETER, 4, "8-aligned", {0}},
        {CREATE_QP, 260, RIG_RING, BAD_PARAMETER, 4, "overlaps", {0}},
        {CREATE_QP, 188, RIG_DBREC ^ RIG_RING, BAD_PARAMETER, 4, "overlaps", {0}},
        {CREATE_QP, 188, RIG_DBREC ^ RIG_CQ_DBREC, BAD_PARAMETER, 4, "overlaps", {0}},
        {CREATE_CQ, 16, 0x00200000, BAD_PARAMETER, 5, "not 64 bytes", {0}},
        {CREATE_CQ, 28, 0x13000000, OVER_LIMIT, 5, "log_cq_size", {0}},
        {CREATE_QP, 24, 0x00010000, BAD_PARAMETER, 5, "not RC", {0}},
        {CREATE_QP, 24, 0x1800, BAD_PARAMETER, 5, "pm_state", {0}},
        {CREATE_QP, 196, 0x02000000, BAD_PARAMETER, 5, "rq_type", {0}},
        {CREATE_QP, 220, 0x1100, BAD_PARAMETER, 5, "cs_req", {0}},
        {CREATE_QP, 32, 0x40, BAD_PARAMETER, 5, "ts_format", {.real_time_clock_only = true}},
        {TO_INIT, 24, 0x1800, BAD_PARAMETER, 5, "pm_state", {0}},
        {TO_INIT, 84, 0x00010000, BAD_PARAMETER, 5, "no such port", {0}},
        {TO_INIT, 168, 0x00040000, OVER_LIMIT, 5, "atomic_mode", {0}},
        {TO_RTR, 84, 0x00020000, BAD_PARAMETER, 5, "no such port", {0}},
        {TO_RTR, 32, 0xc0000000, BAD_PARAMETER, 5, "MTU", {.mtu = 1024}},
        {TO_RTR, 32, 0x01000000, OVER_LIMIT, 5, "log_msg_max", {0}},
        {TO_RTR, 168, 0x00200000, OVER_LIMIT, 5, "log_rra_max", {0}},
        {TO_RTS, 136, 0x00200000, OVER_LIMIT, 5, "log_sra_max", {0}},
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_before(row->step, row->profile);
        assert_int_equal(submit_flipped(row->step, row->byte, row->flipped), row->outcome);
        expect_trap(row->rule, row->words);
        stop(state);
    }
}

static void wrong_lengths_trap(void **state)
{
    start_before(TO_INIT, (model_profile){0});
    rig_command command = command_for(TO_INIT);
    command.length -= 16;
    assert_int_equal(rig_modify(&a, command), 0x50);
    expect_trap(1, "input length");
    stop(state);

    start_before(CREATE_CQ, (model_profile){0});
    uint8_t query[16] = {0x01, [7] = 1}, reply[64] = {0};
    assert_int_equal(mlx5dv_devx_general_cmd(a.context, query, 16, reply, sizeof reply), EREMOTEIO);
    assert_int_equal(reply[0], 0x51);
    assert_int_equal(rig_load(reply + 4, 4), 1);
    expect_trap(1, "does not fit");
}

static void commands_need_a_devx_context(void **state)
{
    (void)state;
    start((model_profile){.no_devx = true}, 0);
    assert_false(rig_open(&a, 0));
    struct ibv_device **devices = ibv_get_device_list(NULL);
    a.context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    assert_non_null(a.context);
    assert_int_equal(rig_capability(&a, 1, 0x108, 8), UINT32_MAX);
}

static void states_go_only_in_order(void **state)
{
    for (step reached = TO_INIT; reached <= STEPS; reached++) {
        for (step tried = TO_INIT; tried < STEPS; tried++) {
            if (tried == reached)
                continue;
            start_before(reached, (model_profile){0});
            assert_int_equal(submit(tried, command_for(tried)), BAD_STATE);
            expect_trap(2, "wrong state");
            assert_int_equal(rig_qp_state(&a), reached - TO_INIT);
            stop(state);
        }
    }
}

static void any_state_goes_to_error_and_reset(void **state)
{
    for (step reached = TO_INIT; reached <= STEPS; reached++) {
        start_before(reached, (model_profile){0});
        rig_command command = rig_error_command(&a);
        assert_int_equal(rig_modify(&a, command), 0);
        assert_int_equal(rig_qp_state(&a), ERR);
        rig_store(command.bytes, 2, 0x50a);
        assert_int_equal(rig_modify(&a, command), 0);
        assert_int_equal(rig_qp_state(&a), RST);
        assert_true(rig_connect(&a, &b) && rig_connect(&b, &a));
        assert_int_equal(rig_run(&a, rig_write(&a, 0, &b, 0, 8)), 0);
        stop(state);
    }
}

static void optional_mask_changes_access_later(void **state)
{
    (void)state;
    start_before(TO_RTR, (model_profile){0});
    assert_int_equal(submit_flipped(TO_RTR, 16, 8), 0); /* rwe, now 0 */
    take_steps(TO_RTS, STEPS);
    assert_true(rig_connect(&b, &a));
    assert_int_equal(rig_run(&b, rig_read(&b, 0, &a, 0, 8)), 0);
    assert_int_equal(rig_run(&b, rig_write(&b, 0, &a, 0, 8)), 0x13);
}

static void ids_are_unrelated_and_bound_to_their_context(void **state)
{
    (void)state;
    start_before(CREATE_QP, (model_profile){0});
    assert_true(b.qpn > 0xffff);
    assert_int_not_equal(a.mr->lkey, a.mr->rkey);
    assert_true(rig_open(&c, 0));
    a.pdn = c.pdn;
    assert_int_equal(submit(CREATE_QP, command_for(CREATE_QP)), BAD_RESOURCE);
    expect_trap(3, "not this context's");
}

static void register_queues_again(uint32_t access, uint64_t page_sizes)
{
    struct mlx5dv_devx_umem_in wanted = {a.queues, RIG_QUEUE_BYTES, access, page_sizes, 0, 0};
    assert_int_equal(mlx5dv_devx_umem_dereg(a.umem), 0);
    a.umem = mlx5dv_devx_umem_reg_ex(a.context, &wanted);
    assert_non_null(a.umem);
}

static void unsuitable_umems_trap(void **state)
{
    start_before(CREATE_CQ, (model_profile){0});
    register_queues_again(0, 4096);
    expect_trap(4, "not writable");
    stop(state);

    start_before(CREATE_CQ, (model_profile){0});
    register_queues_again(IBV_ACCESS_LOCAL_WRITE, 4096 | 2 << 20);
    take_steps(CREATE_CQ, CREATE_QP);
    assert_int_equal(submit(CREATE_QP, command_for(CREATE_QP)), BAD_PARAMETER);
    expect_trap(4, "largest page");
}

static void unprepared_memory_traps(void **state)
{
    static const struct {
        size_t byte;
        const char *words;
    } rows[] = {{RIG_CQ + 61, "0xff"},
                {RIG_CQ_DBREC, "CREATE_CQ: the doorbell record"},
                {RIG_DBREC + 7, "CREATE_QP: the doorbell record"}};
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_before(CREATE_CQ, (model_profile){0});
        a.queues[row->byte] = 1;
        take_steps(CREATE_CQ, TO_INIT);
        expect_trap(5, row->words);
        stop(state);
    }
}

static void infiniband_has_no_roce_page(void **state)
{
    (void)state;
    start_before(CREATE_CQ, (model_profile){0});
    assert_int_equal(rig_capability(&a, 0x9, 0x9e, 2), UINT32_MAX);
    expect_trap(5, "RoCE page");
}

static void nothing_in_use_may_go(void **state)
{
    static const char *const words[] = {"CQ", "umem", "PD", "under queue", "under key"};
    for (int i = 0; i < 5; i++) {
        start_before(TO_INIT, (model_profile){0});
        if (i == 0)
            assert_int_equal(mlx5dv_devx_obj_destroy(a.cq), EBUSY);
        else if (i == 1)
            assert_int_equal(mlx5dv_devx_umem_dereg(a.umem), EBUSY);
        else if (i == 2)
            assert_int_equal(ibv_dealloc_pd(a.pd), EBUSY);
        else
            model_memory_freed(i == 3 ? a.queues + RIG_RING : a.data, 1);
        expect_trap(6, words[i]);
        stop(state);
    }
}

static void connect_flipped(model_profile profile, step which, size_t byte, uint32_t bits)
{
    start_before(which, profile);
    assert_int_equal(submit_flipped(which, byte, bits), 0);
    take_steps(which + 1, STEPS);
    assert_true(rig_connect(&b, &a));
}

static void wrong_paths_exhaust_the_retries(void **state)
{
    static const struct {
        step step;
        unsigned byte, flipped;
        model_profile profile;
    } rows[] = {
        {TO_RTR, 44, 1, {0}},                          /* remote_qpn */
        {TO_RTS, 144, 1, {0}},                         /* next_send_psn */
        {TO_RTR, 52, 1, {0}},                          /* LID */
        {TO_RTR, 52, 1 << 23, {.grh_required = true}}, /* grh */
        {TO_RTR, 76, 0x80, {.grh_required = true}},    /* GID */
        {TO_RTR, 56, 2 << 16, {.roce = true}},         /* GID index */
        {TO_RTR, 56, 255, {.roce = true}},             /* hop limit */
        {TO_RTR, 76, 0x80, {.roce = true}},            /* GID */
        {TO_RTR, 80, 0xc000, {.roce = true}},          /* UDP port */
        {TO_RTR, 88, 0x80, {.roce = true}},            /* MAC */
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        connect_flipped(row->profile, row->step, row->byte, row->flipped);
        int64_t began = rig_now_ms();
        assert_int_equal(rig_run(&a, rig_write(&a, 0, &b, 0, 8)), 0x15);
        assert_true(rig_now_ms() - began >= BRIEF_MS);
        stop(state);
    }
}

static void peer_must_have_reached_rtr(void **state)
{
    (void)state;
    start_before(STEPS, (model_profile){0});
    assert_int_equal(rig_modify(&b, rig_init_command(&b)), 0);
    assert_int_equal(rig_run(&a, rig_write(&a, 0, &b, 0, 8)), 0x15);
}

static void ends_that_disagree_trap(void **state)
{
    connect_flipped((model_profile){0}, TO_RTR, 32, 0x20000000);
    rig_post(&a, rig_write(&a, 0, &b, 0, 8));
    expect_trap(7, "MTU 2048");
    stop(state);
    connect_flipped((model_profile){0}, TO_RTR, 168, 0x00800000);
    rig_post(&b, rig_write(&b, 0, &a, 0, 8));
    expect_trap(7, "serves 1");
}

static void responder_allows_only_what_it_was_told(void **state)
{
    static const struct {
        uint32_t flipped;
        int read, write, add, masked_add;
    } rows[] = {{0x8000, 0x13, 0, 0, 0},
                {0x4000, 0, 0x13, 0, 0},
                {0x2000, 0, 0, 0x13, 0x13},
                {0x20000, 0, 0, 0, 0x12},
                {0x30000, 0, 0, 0x12, 0x12}};
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        int syndromes[] = {row->read, row->write, row->add, row->masked_add};
        for (int i = 0; i < 4; i++) {
            connect_flipped((model_profile){0}, TO_INIT, 168, row->flipped);
            rig_wqe wqes[] = {rig_read(&b, 0, &a, 0, 8), rig_write(&b, 0, &a, 0, 8),
                              rig_fetch_add(&b, 0, &a, 0, 1), rig_masked_add32(&b, 0, &a, 0, 1)};
            assert_int_equal(rig_run(&b, wqes[i]), syndromes[i]);
            stop(state);
        }
    }
}

static void each_command_fails_with_the_chosen_error(void **state)
{
    (void)state;
    start_before(CREATE_CQ, (model_profile){0});
    for (step which = CREATE_CQ; which < STEPS; which++) {
        rig_command command = command_for(which);
        model_fail_call(0, 1);
        assert_int_equal(submit(which, command), -EPERM);
        model_fail_call_with(0, 1, ENOMEM);
        assert_int_equal(submit(which, command), -ENOMEM);
        model_fail_call_with(0, 1, EREMOTEIO);
        assert_int_equal(submit(which, command), MODEL_FAILED_STATUS);
        assert_int_equal(submit(which, command), 0);
    }
    uint8_t query[16] = {0x01, [7] = 1}, reply[4112] = {0};
    model_fail_call_with(0, 1, EREMOTEIO);
    assert_int_equal(mlx5dv_devx_general_cmd(a.context, query, 16, reply, sizeof reply), EREMOTEIO);
    assert_int_equal(rig_load(reply + 4, 4), MODEL_FAILED_SYNDROME);
}

#define ASSERT_REFUSED(error) (model_fail_call(0, 1), assert_int_equal(error, EPERM))
#define ASSERT_NOT_MADE(object) ASSERT_REFUSED((object) ? 0 : errno)

static void each_verb_can_be_refused(void **state)
{
    (void)state;
    start_before(TO_INIT, (model_profile){.roce = true});
    struct ibv_device_attr device;
    struct ibv_gid_entry gids[8];
    struct ibv_ah_attr path = {
        .grh = {.dgid = b.gid, .sgid_index = 3}, .is_global = 1, .port_num = 1};
    struct mlx5dv_context_attr devx = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    ASSERT_NOT_MADE(mlx5dv_open_device(a.context->device, &devx));
    ASSERT_REFUSED(ibv_query_device(a.context, &device));
    ASSERT_REFUSED(ibv_query_port(a.context, 1, &c.port));
    ASSERT_REFUSED(ibv_query_gid_ex(a.context, 1, 0, gids, 0));
    ASSERT_REFUSED(-ibv_query_gid_table(a.context, gids, 8, 0));
    ASSERT_REFUSED(mlx5dv_devx_query_eqn(a.context, 0, &c.eqn));
    ASSERT_REFUSED(-rig_qp_state(&a));
    ASSERT_NOT_MADE(ibv_alloc_pd(a.context));
    ASSERT_NOT_MADE(ibv_reg_mr(a.pd, a.data, 4096, 0));
    ASSERT_NOT_MADE(ibv_reg_dmabuf_mr(a.pd, 0, 4096, 0, -1, 0));
    ASSERT_NOT_MADE(mlx5dv_devx_umem_reg(a.context, a.data, 4096, IBV_ACCESS_LOCAL_WRITE));
    struct mlx5dv_devx_uar *last_of_page =
        mlx5dv_devx_alloc_uar(a.context, MLX5DV_UAR_ALLOC_TYPE_BF);
    ASSERT_NOT_MADE(mlx5dv_devx_alloc_uar(a.context, MLX5DV_UAR_ALLOC_TYPE_BF));
    mlx5dv_devx_free_uar(last_of_page);

    uint64_t before = model_read_counters(0).calls;
    assert_int_equal(ibv_destroy_ah(ibv_create_ah(a.pd, &path)), 0);
    model_fail_call(0, model_read_counters(0).calls - before); /* its queries come first */
    assert_null(ibv_create_ah(a.pd, &path));
    assert_int_equal(errno, EPERM);
}

static void uar_pages_run_out(void **state)
{
    (void)state;
    start((model_profile){.max_uar_pages = 2}, 0);
    assert_true(rig_open(&a, 0) && rig_open(&b, 0));
    struct mlx5dv_devx_uar *second = mlx5dv_devx_alloc_uar(a.context, MLX5DV_UAR_ALLOC_TYPE_BF);
    assert_non_null(second);
    assert_int_equal(second->page_id, a.uar->page_id);
    assert_null(mlx5dv_devx_alloc_uar(a.context, MLX5DV_UAR_ALLOC_TYPE_BF));
    assert_int_equal(errno, ENOMEM);
    mlx5dv_devx_free_uar(second);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(spoiled_fields_trap),
        TEST(wrong_lengths_trap),
        TEST(commands_need_a_devx_context),
        TEST(states_go_only_in_order),
        TEST(any_state_goes_to_error_and_reset),
        TEST(optional_mask_changes_access_later),
        TEST(ids_are_unrelated_and_bound_to_their_context),
        TEST(unsuitable_umems_trap),
        TEST(unprepared_memory_traps),
        TEST(infiniband_has_no_roce_page),
        TEST(nothing_in_use_may_go),
        TEST(wrong_paths_exhaust_the_retries),
        TEST(peer_must_have_reached_rtr),
        TEST(ends_that_disagree_trap),
        TEST(responder_allows_only_what_it_was_told),
        TEST(each_command_fails_with_the_chosen_error),
        TEST(each_verb_can_be_refused),
        TEST(uar_pages_run_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
