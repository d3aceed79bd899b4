/* What the mlx5 and verbs engines put on the wire, as the model adapter has been told it. */
#include "base/os.h"
#include "support/command.h"
#include "support/cpu_calls.h"
#include "support/worlds.h"

enum { CHANNELS = 4, MOST_WIRES = 4 * CHANNELS };

static const char *const engines[] = {"mlx5", "verbs"};

static model_wire wires[MOST_WIRES]; /* rank 0's */
static int wire_count;

static void exchange_and_look(world_rank *rank)
{
    const int next = (rank->rank + 1) % rank->nranks;
    fill_outbox(rank);
    world_meet(rank);
    for (int channel = 0; channel < CHANNELS; channel++)
        fetch_part(rank, next, channel, (size_t)channel * 64, 64);
    if (rank->rank == 0)
        wire_count = model_read_wires(0, wires, MOST_WIRES);
}

static world world_on(const char *engine, const model_config *model)
{
    return (world){.nranks = model->adapters,
                   .engine = engine,
                   .model = model,
                   .channels = CHANNELS,
                   .buffer_bytes = BOXES_END};
}

static void connect_ranks(const char *engine, model_config model, const char *setting,
                          const char *another)
{
    world setup = world_on(engine, &model);
    setup.settings[0] = setting;
    setup.settings[1] = another;
    wire_count = 0;
    assert_world(setup, exchange_and_look);
    assert_int_equal(wire_count, (model.adapters - 1) * CHANNELS);
}

static model_config pair_of(model_profile first, model_profile second)
{
    return (model_config){.adapters = 2, .profiles = {first, second}};
}

#define assert_every_wire(field, value)              \
    for (int wire_ = 0; wire_ < wire_count; wire_++) \
    assert_int_equal(wires[wire_].field, value)

static void fail_to_start(world_rank *rank)
{
    expect(wb_comm_create(&rank->options, &rank->comm) != WB_OK);
    for (const char *const *words = rank->setup->arg; *words; words++)
        expect_words(*words);
}

static void assert_refused(model_config model, const char *setting, const char *const *words)
{
    for (size_t i = 0; i < WB_COUNT(engines); i++) {
        world setup = world_on(engines[i], &model);
        setup.bare = true;
        setup.settings[0] = setting;
        setup.arg = (void *)words;
        assert_world(setup, fail_to_start);
    }
}

/* A DSCP is a class's upper six bits. InfiniBand has a class only in a GRH. */
static void the_class_and_service_level_reach_every_kind_of_path(void **state)
{
    (void)state;
    const struct {
        model_profile profile;
        int traffic_class, hop_limit;
    } cases[] = {{{.roce = true}, 104, 255}, {{.grh_required = true}, 104, 255}, {{0}, 0, 0}};
    for (size_t i = 0; i < WB_COUNT(engines) * WB_COUNT(cases); i++) {
        const model_profile profile = cases[i / 2].profile;
        connect_ranks(engines[i % 2], pair_of(profile, profile), "WB_TRAFFIC_CLASS=104",
                      "WB_SERVICE_LEVEL=5");
        assert_every_wire(traffic_class, cases[i / 2].traffic_class);
        assert_every_wire(hop_limit, cases[i / 2].hop_limit);
        assert_every_wire(service_level, 5);
    }
}

static void roce_v1_has_a_class_and_no_udp_port(void **state)
{
    (void)state;
    const model_profile roce = {.roce = true};
    connect_ranks("mlx5", pair_of(roce, roce), "WB_TRAFFIC_CLASS=106", "WB_GID_INDEX=2");
    assert_every_wire(traffic_class, 106);
    assert_every_wire(udp_port, 0);
}

static void the_ports_own_class_serves_unless_a_setting_gives_one(void **state)
{
    (void)state;
    const model_profile lossless = {.roce = true, .port_traffic_class = 160};
    for (size_t i = 0; i < WB_COUNT(engines); i++) {
        connect_ranks(engines[i], pair_of(lossless, lossless), NULL, NULL);
        assert_every_wire(traffic_class, 160);
        connect_ranks(engines[i], pair_of(lossless, lossless), "WB_TRAFFIC_CLASS=0", NULL);
        assert_every_wire(traffic_class, 0);
    }
}

static void timers_depths_and_counters_are_as_documented(void **state)
{
    (void)state;
    for (size_t i = 0; i < WB_COUNT(engines); i++) {
        connect_ranks(engines[i],
                      pair_of((model_profile){0}, (model_profile){.max_reads = 4, .mtu = 2048}),
                      NULL, NULL);
        assert_every_wire(reads_issued, 4);
        assert_every_wire(reads_served, 16);
        assert_every_wire(mtu, 2048);
        assert_every_wire(ack_timeout, 20);
        assert_every_wire(retries, 7);
        assert_every_wire(rnr_retries, 7);
        assert_every_wire(rnr_timer, 12);
        assert_every_wire(counted, true);
        connect_ranks(engines[i], pair_of((model_profile){.max_reads = 2}, (model_profile){0}),
                      NULL, NULL);
        assert_every_wire(reads_issued, 2);
        assert_every_wire(reads_served, 2);
    }
}

static void a_collapsed_cq_has_one_entry(void **state)
{
    (void)state;
    connect_ranks("mlx5", (model_config){.adapters = 2}, NULL, NULL);
    assert_every_wire(cq_bytes, 64);
}

/* The ports are a hash of the QPs' numbers, so two of them may be equal. */
static void queue_pairs_spread_over_udp_ports(void **state)
{
    (void)state;
    const model_profile roce = {.roce = true};
    connect_ranks("mlx5", (model_config){.adapters = 3, .profiles = {roce, roce, roce}}, NULL,
                  NULL);
    int equal_pairs = 0;
    for (int i = 0; i < wire_count; i++)
        for (int other = 0; other < i; other++)
            equal_pairs += wires[i].udp_port == wires[other].udp_port;
    assert_in_range(equal_pairs, 0, 2);
}

static void udp_ports_stay_in_the_adapters_range(void **state)
{
    (void)state;
    const model_profile narrow = {.roce = true, .first_udp_port = 0xf000, .last_udp_port = 0xf00f};
    connect_ranks("mlx5", pair_of(narrow, narrow), NULL, NULL);
    for (int i = 0; i < wire_count; i++)
        assert_in_range(wires[i].udp_port, 0xf000, 0xf00f);
}

static void what_either_adapter_needs_or_lacks_is_heeded(void **state)
{
    (void)state;
    const model_profile odd = {
        .grh_required = true, .no_masked_atomics = true, .real_time_clock_only = true};
    connect_ranks("mlx5", pair_of(odd, (model_profile){0}), NULL, NULL);
    assert_every_wire(hop_limit, 255);
    assert_every_wire(masked_atomics, false);
    connect_ranks("mlx5", pair_of((model_profile){0}, odd), NULL, NULL);
    assert_every_wire(hop_limit, 255);
    assert_every_wire(masked_atomics, true);
}

static void connect_over_bonds(model_profile bond)
{
    bond.roce = true;
    connect_ranks("mlx5", (model_config){.adapters = 3, .profiles = {bond, bond, bond}}, NULL,
                  NULL);
}

static void one_channel_and_one_peer_each_fill_a_bond(void **state)
{
    (void)state;
    for (int late = 0; late <= 1; late++) {
        connect_over_bonds(
            (model_profile){.bond_ports = 2, .late_bond_port = late, .early_bond_port = !late});
        char ports[MOST_WIRES + 1] = "";
        for (int i = 0; i < wire_count; i++)
            ports[i] = (char)('0' + wires[i].bond_port);
        assert_string_equal(ports, "12122121");
    }
    connect_over_bonds((model_profile){.bond_ports = 2, .bond_hashes = true});
    assert_every_wire(bond_port, 0);
    connect_over_bonds((model_profile){0});
    assert_every_wire(bond_port, 0);
}

static const model_profile tenant = {.pkeys = {0x7fff, 0, 0x8123, 0x8456}};

static void the_first_full_membership_is_the_default_partition(void **state)
{
    (void)state;
    for (size_t i = 0; i < WB_COUNT(engines); i++) {
        connect_ranks(engines[i], pair_of(tenant, (model_profile){.pkeys = {0x8123}}), NULL, NULL);
        assert_every_wire(pkey, 0x8123);
        connect_ranks(engines[i], pair_of(tenant, tenant), "WB_PKEY_INDEX=3", NULL);
        assert_every_wire(pkey, 0x8456);
        connect_ranks(engines[i], pair_of((model_profile){.pkeys = {0x7fff}}, (model_profile){0}),
                      NULL, NULL);
        assert_every_wire(pkey, 0x7fff);
    }
}

static void partitions_that_cannot_talk_are_named(void **state)
{
    (void)state;
    assert_refused(pair_of(tenant, tenant), "WB_PKEY_INDEX=0",
                   STRINGS("0x7fff", "both are limited members", "WB_PKEY_INDEX"));
    assert_refused(pair_of(tenant, (model_profile){0}), NULL,
                   STRINGS("0x8123", "0xffff", "different partitions"));
    assert_refused(pair_of(tenant, tenant), "WB_PKEY_INDEX=1",
                   STRINGS("in no partition at index 1, from WB_PKEY_INDEX"));
}

/* The host's entries come first. */
#define POD                                                                                       \
    {                                                                                             \
        .roce = true, .foreign_gids = 0xf,                                                        \
        .gids =                                                                                   \
            STRINGS("v1 fe80::1", "v2 fe80::1", "v1 ::ffff:198.51.100.1",                         \
                    "v2 ::ffff:198.51.100.1", "v1 ::ffff:198.51.100.7", "v2 ::ffff:198.51.100.7") \
    }

static void a_pod_sends_from_its_own_gid(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2, .profiles = {POD, {.roce = true}}};
    for (size_t i = 0; i < WB_COUNT(engines); i++)
        connect_ranks(engines[i], model, NULL, NULL);
    assert_refused(model, "WB_GID_INDEX=3",
                   STRINGS("GID 3 of mlx5_0, whose address is not in this network namespace"));
}

static void gids_of_two_families_are_both_named(void **state)
{
    (void)state;
    assert_refused(pair_of((model_profile){.roce = true},
                           (model_profile){.roce = true, .gids = STRINGS("v2 fe80::2")}),
                   NULL,
                   STRINGS("::ffff:192.0.2.1 (RoCE v2, IPv4)", "fe80::2 (RoCE v2, link-local"));
}

static void queues_register_on_a_kernel_with_pages_of_64_kib(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2, .page_bytes = 64 << 10};
    connect_ranks("mlx5", model, "WB_DOORBELL=gpu", NULL);
    connect_ranks("mlx5", model, "WB_DOORBELL=cpu", "WB_QUEUE_DEPTH=8");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_class_and_service_level_reach_every_kind_of_path),
        cmocka_unit_test(roce_v1_has_a_class_and_no_udp_port),
        cmocka_unit_test(the_ports_own_class_serves_unless_a_setting_gives_one),
        cmocka_unit_test(timers_depths_and_counters_are_as_documented),
        cmocka_unit_test(a_collapsed_cq_has_one_entry),
        cmocka_unit_test(queue_pairs_spread_over_udp_ports),
        cmocka_unit_test(udp_ports_stay_in_the_adapters_range),
        cmocka_unit_test(what_either_adapter_needs_or_lacks_is_heeded),
        cmocka_unit_test(one_channel_and_one_peer_each_fill_a_bond),
        cmocka_unit_test(the_first_full_membership_is_the_default_partition),
        cmocka_unit_test(partitions_that_cannot_talk_are_named),
        cmocka_unit_test(a_pod_sends_from_its_own_gid),
        cmocka_unit_test(gids_of_two_families_are_both_named),
        cmocka_unit_test(queues_register_on_a_kernel_with_pages_of_64_kib)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
