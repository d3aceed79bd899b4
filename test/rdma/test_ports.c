/* Which port a rank gets, on machines of real shapes, and what it is told when there is none. */
#include <stdlib.h>

#include "base/error.h"
#include "rdma/port_choice.h"
#include "support/cmocka_all.h"
#include "support/command.h"
#include "support/machines.h"

static machine m;

/* As a process that knows of no other rank's GPU. `pci` is "" for a CPU rank. */
static wb_status choose(const char *pci, int local_rank, const char *setting, wb_port *port)
{
    wb_facts facts = {.is_gpu = *pci != '\0', .local_rank = local_rank};
    snprintf(facts.gpu.pci, sizeof facts.gpu.pci, "%s", pci);
    wb_job job = {.nranks = 1, .cluster = {.nranks = 1, .facts = &facts}};
    wb_options options = WB_OPTIONS_INIT;
    options.settings = STRINGS(setting);
    assert_int_equal(wb_settings_load(&options, &job.settings), WB_OK);
    const wb_status status = wb_port_choose(&job, true, port);
    assert_int_equal(model_read_counters(-1).live_objects, 0);
    return status;
}

static char adapter_digit(const char *pci, int local_rank, const char *setting)
{
    wb_port port;
    if (choose(pci, local_rank, setting, &port) != WB_OK)
        fail_msg("%s", wb_last_error());
    return port.adapter[strlen("mlx5_")];
}

/* A digit for each GPU's adapter. Every process has local rank 0, as in separate jobs. */
static const char *gpu_map(const char *setting)
{
    static char map[9];
    memset(map, 0, sizeof map);
    machine_start(&m);
    for (int gpu = 0; gpu < m.gpus; gpu++)
        map[gpu] = adapter_digit(gpu_address(&m, gpu), 0, setting);
    return map;
}

static const char *rank_map(const char *pci, int ranks)
{
    static char map[16];
    memset(map, 0, sizeof map);
    machine_start(&m);
    for (int rank = 0; rank < ranks; rank++)
        map[rank] = adapter_digit(pci, rank, NULL);
    return map;
}

static const char *refusal(const char *setting)
{
    wb_port port;
    assert_int_equal(choose("", 0, setting, &port), WB_ERR_UNSUPPORTED);
    return wb_last_error();
}

static void each_gpu_takes_its_rail_and_storage_stays_unused(void **state)
{
    (void)state;
    eight_rails(&m);
    assert_string_equal(gpu_map(NULL), "02345689");
    assert_string_equal(rank_map("", 10), "0234568902");
    wb_port port;
    assert_int_equal(choose(gpu_address(&m, 7), 0, NULL, &port), WB_OK);
    assert_int_equal(port.numa_node, 1);
    assert_int_equal(port.number, 1);
}

/* The digits of each GPU's adapters, and a space after each GPU. */
static const char *shares(const char *setting)
{
    static char map[64];
    char *end = map;
    wb_settings settings;
    wb_options options = WB_OPTIONS_INIT;
    options.settings = STRINGS(setting);
    assert_int_equal(wb_settings_load(&options, &settings), WB_OK);
    machine_start(&m);
    for (int gpu = 0; gpu < m.gpus; gpu++) {
        wb_port_list list;
        const wb_listed_port *ports[4];
        int count = 0;
        assert_int_equal(wb_port_list_read(&settings, false, &list), WB_OK);
        assert_int_equal(wb_port_for(&list, false, gpu_address(&m, gpu), 0, ports), WB_OK);
        assert_int_equal(wb_ports_beside(&list, gpu_address(&m, gpu), 0, 4, ports, &count), WB_OK);
        for (int i = 0; i < count; i++)
            *end++ = ports[i]->port.adapter[strlen("mlx5_")];
        *end++ = ' ';
        wb_port_list_free(&list);
    }
    *end = '\0';
    model_stop();
    return map;
}

static void further_ports_are_as_near_and_shared_with_no_neighbour(void **state)
{
    (void)state;
    eight_rails(&m);
    assert_string_equal(shares(NULL), "0 2 3 4 5 6 8 9 ");
    m = (machine){0};
    for (int i = 0; i < 8; i++) /* four on each of two switches */
        add_adapter(&m, 0x10 * (i / 4 + 1), 2 + i % 4, i / 4);
    add_gpu(&m, 0x10, 0, 0);
    add_gpu(&m, 0x20, 0, 1);
    assert_string_equal(shares(NULL), "0123 4567 ");
    assert_memory_equal(shares("WB_HCA=mlx5_0,mlx5_1,mlx5_2"), "012 ", 4);
    add_gpu(&m, 0x20, 1, 1);
    assert_string_equal(shares(NULL), "0123 46 57 ");
}

static void gpus_on_one_switch_take_distinct_adapters(void **state)
{
    (void)state;
    two_to_a_switch(&m);
    assert_string_equal(gpu_map(NULL), "0123");
    assert_string_equal(gpu_map("WB_HCA=mlx5_2,mlx5_3"), "2323");
}

static void a_gpu_whose_port_is_down_shares_a_neighbours(void **state)
{
    (void)state;
    eight_rails(&m);
    m.config.profiles[2].port_down = m.config.profiles[3].port_down = true;
    assert_string_equal(gpu_map(NULL), "00445689");
}

static void without_a_tree_ranks_take_turns(void **state)
{
    (void)state;
    m = (machine){.config = {.adapters = 4, .profiles[1].port_down = true}};
    assert_string_equal(rank_map("0001:00:00.0", 7), "0230230");
    assert_string_equal(rank_map("", 4), "0230");
}

static void two_adapters_beat_two_ports_of_one(void **state)
{
    (void)state;
    m = (machine){0};
    for (int i = 0; i < 4; i++)
        add_adapter(&m, 0x10, 2 + i / 2, 0);
    m.adapter_paths[1][strlen(m.adapter_paths[1]) - 1] = '1';
    m.adapter_paths[3][strlen(m.adapter_paths[3]) - 1] = '1';
    add_gpu(&m, 0x10, 0, 0);
    add_gpu(&m, 0x10, 1, 0);
    assert_string_equal(gpu_map(NULL), "02");
}

static void a_host_lands_on_one_gid_kind(void **state)
{
    (void)state;
    m = (machine){.config = {.adapters = 4, .profiles = {{.roce = true}, {0}, {.roce = true}}}};
    assert_string_equal(rank_map("", 4), "1313");
    m.config.profiles[1].quarter_speed = true;
    assert_string_equal(rank_map("", 2), "33");
    m.config.profiles[3].quarter_speed = true;
    assert_string_equal(rank_map("", 2), "02");

    eight_rails(&m); /* one GPU's nearest port has another kind of GID than the rest */
    m.config.profiles[0].roce = true;
    assert_string_equal(gpu_map(NULL), "22345689");

    eight_rails(&m); /* InfiniBand for storage alone */
    for (int i = 0; i < 10; i++)
        m.config.profiles[i].roce = i != STORAGE_A && i != STORAGE_B;
    assert_string_equal(gpu_map(NULL), "02345689");
}

static void a_pod_takes_the_adapters_on_which_it_has_an_address(void **state)
{
    (void)state;
    m = (machine){
        .config = {
            .adapters = 3,
            .profiles = {{.roce = true, .foreign_gids = 0xff}, {.roce = true}, {.roce = true}}}};
    assert_string_equal(rank_map("", 4), "1212");
}

static void a_faster_port_takes_only_its_share(void **state)
{
    (void)state;
    m = (machine){.config = {.adapters = 2, .profiles = {{.quarter_speed = true}}}};
    assert_string_equal(rank_map("", 10), "1111011110");
}

static void filters_follow_nccl(void **state)
{
    (void)state;
    two_to_a_switch(&m);
    assert_string_equal(gpu_map("WB_HCA=^mlx5_0,mlx5_3"), "1122");
    assert_string_equal(gpu_map("WB_HCA=^=mlx5_0:1"), "1123");
    assert_string_equal(gpu_map("WB_HCA=^mlx5_0:2"), "0123");
    assert_string_equal(gpu_map("WB_HCA=mlx5_0:2,mlx5_1:1:0:3"), "1111");
    assert_string_equal(gpu_map("WB_HCA=mlx5"), "0123");
    assert_contains(refusal("WB_HCA==mlx5"), "filtered by WB_HCA=\"=mlx5\"");

    setenv("NCCL_IB_HCA", "=mlx5_3:1", 1);
    assert_string_equal(gpu_map(NULL), "3333");
    assert_int_equal(model_read_counters(0).calls, 0);
    assert_string_equal(gpu_map("WB_HCA=mlx5_0"), "0000");
    setenv("NCCL_IB_HCA", "mlx4", 1);
    assert_contains(refusal(NULL), "filtered by NCCL_IB_HCA=\"mlx4\"");
    unsetenv("NCCL_IB_HCA");
}

static void other_makers_serve_only_when_allowed(void **state)
{
    (void)state;
    model_start(&(model_config){0});
    static wb_listed_port efa = {.port = {.adapter = "efa_0", .number = 1}};
    const wb_port_list list = {1, &efa};
    const wb_listed_port *chosen = NULL;
    assert_int_equal(wb_port_for(&list, true, "", 0, &chosen), WB_ERR_UNSUPPORTED);
    assert_string_equal(wb_last_error(), "this host has no ConnectX adapter");
    assert_int_equal(wb_port_for(&list, false, "", 0, &chosen), WB_OK);
    assert_ptr_equal(chosen, &efa);
    assert_string_equal(refusal(NULL), "this host has no ConnectX adapter");
}

static struct ibv_context *(*real_open)(struct ibv_device *device);

static struct ibv_context *open_all_but_mlx5_4(struct ibv_device *device)
{
    errno = EACCES;
    return strcmp(device->name, "mlx5_4") == 0 ? NULL : real_open(device);
}

static void a_refusal_names_every_port_and_cure(void **state)
{
    (void)state;
    model_start(&(model_config){.adapters = 7,
                                .profiles = {{.port_down = true},
                                             {.roce = true, .gids = STRINGS("v1 fe80::1")},
                                             {.port_down = true},
                                             {.port_unmanaged = true}}});
    assert_int_equal(wb_verbs_load(), WB_OK);
    real_open = wb_verbs.ibv_open_device;
    wb_verbs.ibv_open_device = open_all_but_mlx5_4;
    const char *sentence = refusal("WB_HCA=^mlx5_5,mlx5_6:1");
    wb_verbs.ibv_open_device = real_open;
    assert_string_equal(
        sentence,
        "no RDMA port can be used: "
        "mlx5_4: cannot be opened: Permission denied "
        "(check that this process may use /dev/infiniband); "
        "mlx5_0:1, mlx5_2:1: down "
        "(check the cable, the switch port and that the interface is up); "
        "mlx5_3:1: linked but not active (start a subnet manager); "
        "mlx5_1:1: no usable GID (give its interface an IP address, which makes a RoCE v2 GID); "
        "mlx5_5, mlx5_6:1: filtered by WB_HCA=\"^mlx5_5,mlx5_6:1\" (change or unset it); "
        "see `warpbell info`");
}

static int gid_index_in(const char *const *table, const char *setting)
{
    model_start(&(model_config){.adapters = 1, .profiles = {{.roce = true, .gids = table}}});
    wb_port port;
    return choose("", 0, setting, &port) == WB_OK ? port.gid_index : -1;
}

static void the_gid_is_a_routable_v2_entry(void **state)
{
    (void)state;
    const char *table[] = {"v1 ::ffff:10.0.0.1", "v2 ::ffff:169.254.0.1",
                           "v2 fe80::1",         "",
                           "v2 fd00::1",         "",
                           "v2 ::ffff:10.0.0.1", NULL};
    assert_int_equal(gid_index_in(table, "WB_GID_INDEX=0"), 0);
    assert_int_equal(gid_index_in(table, "WB_GID_INDEX=3"), -1);
    assert_contains(wb_last_error(), "mlx5_0:1: no usable GID: WB_GID_INDEX=3 is an empty entry");
    assert_int_equal(gid_index_in(table, "WB_GID_INDEX=8"), -1);
    assert_contains(wb_last_error(), "WB_GID_INDEX=8 is beyond its table of 8");
    static const int best_first[] = {6, 4, 2, 1};
    for (int i = 0; i < 4; i++) {
        assert_int_equal(gid_index_in(table, NULL), best_first[i]);
        table[best_first[i]] = "";
    }
    assert_int_equal(gid_index_in(table, NULL), -1);
}

static void a_failed_query_never_changes_the_gid(void **state)
{
    (void)state;
    assert_int_equal(gid_index_in(NULL, NULL), 3);
    const uint64_t calls = model_read_counters(0).calls;
    int failures = 0;
    for (uint64_t nth = 1; nth <= calls; nth++) {
        wb_port port;
        model_fail_call(0, nth);
        if (choose("", 0, NULL, &port) == WB_OK) {
            assert_int_equal(port.gid_index, 3);
        } else {
            assert_contains(wb_last_error(), " cannot be ");
            failures++;
        }
    }
    assert_true(failures > 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MACHINE_TEST(each_gpu_takes_its_rail_and_storage_stays_unused),
        cmocka_unit_test(further_ports_are_as_near_and_shared_with_no_neighbour),
        MACHINE_TEST(gpus_on_one_switch_take_distinct_adapters),
        MACHINE_TEST(a_gpu_whose_port_is_down_shares_a_neighbours),
        MACHINE_TEST(without_a_tree_ranks_take_turns),
        MACHINE_TEST(two_adapters_beat_two_ports_of_one),
        MACHINE_TEST(a_host_lands_on_one_gid_kind),
        MACHINE_TEST(a_pod_takes_the_adapters_on_which_it_has_an_address),
        MACHINE_TEST(a_faster_port_takes_only_its_share),
        MACHINE_TEST(filters_follow_nccl),
        MACHINE_TEST(other_makers_serve_only_when_allowed),
        MACHINE_TEST(a_refusal_names_every_port_and_cure),
        MACHINE_TEST(the_gid_is_a_routable_v2_entry),
        MACHINE_TEST(a_failed_query_never_changes_the_gid),
    };
    for (const char *const *name =
             STRINGS("WB_HCA", "NCCL_IB_HCA", "WB_GID_INDEX", "NCCL_IB_GID_INDEX");
         *name; name++)
        unsetenv(*name);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
