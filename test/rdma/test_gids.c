/* Ranks whose ports have unlike GID tables exchange data on the model. */
#include "support/command.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum { SIGNAL = 0, SENT = 64, RECEIVED = 128 };

KERNEL(pass_a_word_on)
{
    *words_at(k, SENT) = pattern(1, (uint64_t)k.rank);
    const wb_link next = wb_link_to(k.ctx, next_rank(k), 0);
    const wb_ref signal = wb_at(k.buffer, SIGNAL);
    CHECK_OK(wb_put_signal(next, wb_at(k.buffer, RECEIVED), wb_at(k.buffer, SENT), 8, signal,
                           WB_SET, 1, WB_THREAD));
    CHECK_OK(wb_wait(wb_link_to(k.ctx, previous_rank(k), 0), signal, 1, NULL, WB_THREAD));
    CHECK(*words_at(k, RECEIVED) == pattern(1, (uint64_t)previous_rank(k)));
    CHECK_OK(wb_flush(next, WB_THREAD));
}

static void exchange(world_rank *rank)
{
    RUN(rank, pass_a_word_on, 1, 1, 0);
}

static void assert_exchange(const model_config *model)
{
    const world setup = {
        .nranks = model->adapters, .engine = "mlx5", .model = model, .buffer_bytes = 4096};
    const model_counters counters = assert_world(setup, exchange);
    assert_true(counters.doorbells >= (uint64_t)model->adapters);
    assert_int_equal(counters.error_completions, 0);
}

#define ROCE(...)                                  \
    {                                              \
        .roce = true, .gids = STRINGS(__VA_ARGS__) \
    }

static void ipv4_at_differing_indices(void **state)
{
    (void)state;
    assert_exchange(&(model_config){
        .adapters = 3,
        .profiles = {
            ROCE("v1 fe80::1", "v2 fe80::1", "v1 ::ffff:10.0.0.1", "v2 ::ffff:10.0.0.1"),
            ROCE("v1 fe80::2", "v2 fd00::2", "", "", "", "", "v1 ::ffff:10.0.1.2",
                 "v2 ::ffff:10.0.1.2"),
            ROCE("", "v2 ::ffff:10.0.2.3", "v2 fe80::3"),
        }});
}

static void ipv6_only(void **state)
{
    (void)state;
    assert_exchange(
        &(model_config){.adapters = 2,
                        .profiles = {
                            ROCE("v1 fe80::1", "v2 fe80::1", "v1 2001:db8::1", "v2 2001:db8::1"),
                            ROCE("v2 ::ffff:169.254.0.2", "", "", "", "", "v2 fd00::2"),
                        }});
}

static void two_infiniband_subnets(void **state)
{
    (void)state;
    assert_exchange(&(model_config){.adapters = 2,
                                    .profiles = {{.subnet_prefix = 0xfec0000000000001},
                                                 {.subnet_prefix = 0xfec0000000000002}}});
}

/* Ranks 0 and 1 share a subnet, and so use each other's own LIDs. */
static void routers_need_the_forwarding_lid(void **state)
{
    (void)state;
    assert_exchange(&(model_config){
        .adapters = 3,
        .profiles = {{.subnet_prefix = 0xfec0000000000001, .forwarding_lid = 0xa001},
                     {.subnet_prefix = 0xfec0000000000001, .forwarding_lid = 0xa002},
                     {.subnet_prefix = 0xfec0000000000002, .forwarding_lid = 0xb003}}});
}

static void find_no_route(world_rank *rank)
{
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_SYSTEM,
                 "no route from GID 0 of mlx5_0, which is link-local and cannot cross a router");
}

static void a_link_local_gid_without_a_route_is_named(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2,
                                .profiles = {ROCE("v2 fe80::1"), ROCE("v2 fd00::2")}};
    assert_world((world){.nranks = 2, .engine = "mlx5", .model = &model, .bare = true},
                 find_no_route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ipv4_at_differing_indices),
        cmocka_unit_test(ipv6_only),
        cmocka_unit_test(two_infiniband_subnets),
        cmocka_unit_test(routers_need_the_forwarding_lid),
        cmocka_unit_test(a_link_local_gid_without_a_route_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
