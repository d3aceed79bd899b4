/* MoE under WB_CONNECT=rail, where ranks without a link reach each other through boxes. */
#include "moe/moe_small_rings.h"

static int links_of(const world_rank *rank)
{
    int count = 0;
    for (int peer = 0; peer < rank->nranks; peer++)
        count += wb_comm_route(rank->comm, peer) == WB_ROUTE_QUEUED &&
                 wb_comm_connected(rank->comm, peer);
    return count;
}

static void sum_on_relays(moe_rank *self, uint64_t first_seed)
{
    for (uint64_t seed = first_seed; seed < first_seed + MOE_LAYOUTS * MOE_FORMATS; seed++) {
        moe_batch batch = moe_mixed_batch(&self->shape, seed, seed % 2 ? LARGE : SMALL);
        batch.sum = WB_MOE_EARLY;
        moe_round_trip(self->exchanges, batch);
        if (seed % 4 == 0)
            moe_round_trip(self->exchanges, moe_replay_of(batch));
    }
    expect_ok(moe_status(self));
    expect_ok(wb_comm_status(self->rank->comm));
}

static void keep_two_in_flight(moe_rank *self)
{
    for (int i = 0; i < 2; i++) {
        moe_load(&self->exchanges[i], batch_of(70 + (uint64_t)i, WB_MOE_BY_RANK, SMALL));
        expect_ok(moe_dispatch(&self->exchanges[i], WB_MOE_SEND));
    }
    for (int i = 0; i < 2; i++)
        expect_ok(moe_dispatch(&self->exchanges[(i + self->shape.rank) % 2], WB_MOE_RECEIVE));
    for (int i = 0; i < 2; i++) {
        expect_ok(moe_combine(&self->exchanges[i], WB_MOE_BOTH));
        moe_check_combined(&self->exchanges[i]);
    }
}

static void stay_on_the_rail(world_rank *rank)
{
    moe_rank self;
    const int links = links_of(rank);
    open_with(&self, rank, false);
    sum_on_relays(&self, 0);
    keep_two_in_flight(&self);
    recover(&self, 80);
    kernels_finish(rank);
    world_meet(rank);
    expect_ok(wb_comm_regroup(rank->comm, 0));
    world_meet(rank);
    sum_on_relays(&self, 100);
    expect(links_of(rank) == links);
    moe_close(&self);
}

static void relays_need_the_rail_alone(void **state)
{
    (void)state;
    static const model_config cut = {
        .adapters = 3, .profiles = {{.network = 1}, {.network = 2}, {.network = 3}}, .seed = 5};
    world setup = {.nranks = 6,
                   .engine = "mlx5",
                   .hosts = "aaabbb",
                   .model = &cut,
                   .settings = {"WB_CONNECT=rail"}};
    assert_world_everywhere(setup, stay_on_the_rail);
    setup.nranks = 9;
    setup.hosts = "aaabbbccc";
    setup.engine = "verbs";
    assert_world(setup, stay_on_the_rail);
}

static void connect_what_is_needed(world_rank *rank)
{
    moe_rank self;
    int queued = 0;
    for (int peer = 0; peer < rank->nranks; peer++)
        queued += wb_comm_route(rank->comm, peer) == WB_ROUTE_QUEUED;
    open_with(&self, rank, false);
    sum_on_relays(&self, 0);
    expect(rank->rank != 0 || links_of(rank) < queued);
    for (uint64_t seed = 0; seed < 12; seed++)
        moe_round_trip(self.exchanges,
                       moe_mixed_batch(&self.shape, seed, seed % 3 ? SMALL : LARGE));
    expect(links_of(rank) == queued);
    expect_ok(moe_status(&self));
    expect_ok(wb_comm_status(rank->comm));
    moe_close(&self);
}

static void unequal_nodes_and_other_sums_get_the_links_that_they_need(void **state)
{
    (void)state;
    const char *const hosts[] = {"aabb", "aaabb", "aaabbbbbc"};
    for (int i = 0; i < 3; i++) {
        const world setup = {.nranks = (int)strlen(hosts[i]),
                             .engine = "copy",
                             .hosts = hosts[i],
                             .settings = {"WB_CONNECT=rail"}};
        (i ? (void)assert_world(setup, connect_what_is_needed)
           : assert_world_everywhere(setup, connect_what_is_needed));
    }
}

/* Hosts "aaabbb": rank 0 has no link to rank 4, and its relay there is rank 3. */
static void mask_across_rails(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, true);
    moe_batch batch = batch_of(1, WB_MOE_BY_EXPERT, LARGE);
    moe_round_trip(self.exchanges, batch);
    if (rank->rank == 0)
        moe_mask(&self, 4);
    batch.masked = rank->rank == 0 ? 1 << 4 : rank->rank == 4 ? 1 << 0 : 0;
    batch.timeout_us = 100000000; /* rank 4 hears of it, and does not wait */
    for (; batch.seed < 5; batch.seed++) {
        batch.tokens = batch.shape.max_tokens = batch.seed % 2 ? LARGE : SMALL;
        moe_round_trip(self.exchanges, batch);
    }
    moe_load(self.exchanges, batch_of(6, WB_MOE_PADDED, SMALL));
    expect_error(moe_combine(self.exchanges, WB_MOE_BOTH), WB_ERR_PEER, "it has masked rank 4");
    recover(&self, 7);
    moe_round_trip(self.exchanges, batch_of(8, WB_MOE_PADDED, SMALL));
    moe_close(&self);
}

static void leave(moe_rank *self)
{
    moe_release_arrays(self);
    wb_moe_abandon(self->moe);
    wb_comm_destroy(self->rank->comm);
    self->rank->comm = NULL;
}

/* Rank 3 is lost. Rank 0 then needs links to other relays, which the regroup connects. The others
 * stay on their rails. */
static void lose_a_relay(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, true);
    moe_batch batch = batch_of(1, WB_MOE_BY_EXPERT, LARGE);
    moe_round_trip(self.exchanges, batch);
    world_meet(rank);
    if (rank->rank == 3) {
        leave(&self);
        return;
    }
    expect_eventually(!wb_comm_alive(rank->comm, 3));
    expect(links_of(rank) == 1);
    expect_ok(wb_comm_regroup(rank->comm, 0));
    expect(links_of(rank) == (rank->rank == 0 || rank->rank > 3 ? 2 : 1));
    batch.masked = 1 << 3;
    for (batch.seed = 2; batch.seed < 5; batch.seed++)
        moe_round_trip(self.exchanges, batch);
    expect_ok(wb_moe_poll(self.moe));
    expect_ok(wb_comm_barrier(rank->comm));
    leave(&self);
}

/* Rank 3 comes back as a newcomer, and the links that stood in for it go. */
static wb_id invitation;
static uint32_t is_invited;

static void replace_a_relay(world_rank *rank)
{
    const wb_moe_config config = small_rings_config(rank, true);
    wb_moe *moe;
    expect_ok(wb_moe_create(rank->comm, &config, &moe));
    world_meet(rank);
    if (rank->rank == 3) {
        wb_moe_abandon(moe);
        wb_comm_destroy(rank->comm);
        expect_eventually(wb_load32(&is_invited));
        rank->options.id = &invitation;
        expect_ok(wb_comm_create(&rank->options, &rank->comm));
        expect_ok(wb_moe_create(rank->comm, &config, &moe));
    } else {
        expect_eventually(!wb_comm_alive(rank->comm, 3));
        expect_ok(wb_comm_regroup(rank->comm, 0));
    }
    if (rank->rank == 0) {
        expect_ok(wb_comm_invite(rank->comm, &invitation));
        wb_store32(&is_invited, 1);
    }
    expect_ok(wb_comm_regroup(rank->comm, 1));
    expect(links_of(rank) == 1);
    expect_ok(wb_moe_destroy(moe));
}

static void masks_cross_rails_and_a_regroup_replaces_a_relay(void **state)
{
    (void)state;
    const world setup = {
        .nranks = 6, .engine = "copy", .hosts = "aaabbb", .settings = {"WB_CONNECT=rail"}};
    assert_world_everywhere(setup, mask_across_rails);
    assert_world(setup, lose_a_relay);
    assert_world(setup, replace_a_relay);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(relays_need_the_rail_alone),
        cmocka_unit_test(unequal_nodes_and_other_sums_get_the_links_that_they_need),
        cmocka_unit_test(masks_cross_rails_and_a_regroup_replaces_a_relay),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
