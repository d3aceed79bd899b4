/* The default share of a GPU's SMs. CPU ranks stand in: they count as on one GPU, unless given ids.
 */
#include "../../lib/moe/moe.h"
#include "moe/moe_rank.h"
#include "support/worlds.h"

enum { SMS = 132 };

static void waiting_ranks_leave_half_of_the_gpu_free(void **state)
{
    (void)state;
    static const unsigned shares[] = {132, 66, 33, 22, 16, 13, 11, 9};
    for (unsigned sharers = 1; sharers <= 8; sharers++)
        assert_int_equal(moe_share_of_sms(SMS, sharers), shares[sharers - 1]);
}

typedef struct growth {
    int max_ranks, max_sms;
    bool own_gpus;
    unsigned shares[2]; /* of the lone rank and of the newcomer */
    wb_id invitation;
} growth;

static wb_moe *start_up(world_rank *rank, const growth *plan)
{
    wb_moe *moe;
    wb_moe_config config = moe_config_of(plan->max_ranks, 1, 8, 1);
    config.max_sms = plan->max_sms;
    rank->options.nranks = 1;
    rank->options.max_ranks = plan->max_ranks;
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect_ok(wb_moe_create(rank->comm, &config, &moe));
    moe->launcher.sms = moe->launcher.gpu_sms = SMS;
    if (plan->own_gpus)
        memset(moe->launcher.gpu_uuid, 1 + rank->rank, sizeof moe->launcher.gpu_uuid);
    return moe;
}

static void join_a_lone_rank(world_rank *rank)
{
    growth *plan = rank->setup->arg;
    wb_moe *moe = NULL;
    if (rank->rank == 0) {
        moe = start_up(rank, plan);
        expect_ok(wb_comm_regroup(rank->comm, 0));
        expect(moe->launcher.sms == (unsigned)(plan->max_sms ? plan->max_sms : SMS));
        expect_ok(wb_comm_invite(rank->comm, &plan->invitation));
    }
    world_meet(rank);
    if (!moe) {
        rank->options.id = &plan->invitation;
        moe = start_up(rank, plan);
    }
    expect_ok(wb_comm_regroup(rank->comm, 1));
    expect(moe->launcher.sms == plan->shares[rank->rank]);
    expect_ok(wb_comm_regroup(rank->comm, 0));
    expect(moe->launcher.sms == plan->shares[rank->rank]);
    expect_ok(wb_moe_destroy(moe));
}

static void a_newcomer_lowers_a_lone_ranks_share_once(void **state)
{
    (void)state;
    growth plans[] = {{.max_ranks = 2, .shares = {66, 66}},
                      {.max_ranks = 4, .shares = {66, 22}},
                      {.max_ranks = 68, .shares = {66, 1}},
                      {.max_ranks = 4, .max_sms = 40, .shares = {40, 40}}};
    for (size_t i = 0; i < sizeof plans / sizeof *plans; i++)
        assert_world((world){.nranks = 2, .bare = true, .arg = &plans[i]}, join_a_lone_rank);
}

static void a_newcomer_on_another_gpu_lowers_no_share(void **state)
{
    (void)state;
    growth plan = {.max_ranks = 4, .own_gpus = true, .shares = {SMS, SMS}};
    assert_world((world){.nranks = 2, .bare = true, .arg = &plan}, join_a_lone_rank);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(waiting_ranks_leave_half_of_the_gpu_free),
        cmocka_unit_test(a_newcomer_lowers_a_lone_ranks_share_once),
        cmocka_unit_test(a_newcomer_on_another_gpu_lowers_no_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
