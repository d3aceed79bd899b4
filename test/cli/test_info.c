/* `warpbell info`, in this process on the model and as a command, and its JSON writer. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/info.h"
#include "cli/json.h"
#include "support/cmocka_all.h"
#include "support/command.h"
#include "support/machines.h"

enum { TIMEOUT_MS = 60000 };

static char printed[1 << 16];
static command run;

static void print_info(void (*print)(const host_info *info, FILE *to))
{
    static host_info info;
    FILE *to = fmemopen(printed, sizeof printed, "w");
    info_gather(&info);
    print(&info, to);
    info_free(&info);
    assert_int_equal(fclose(to), 0);
}

/* Skips the rest of the test where there is no Python. */
static void assert_valid_json(const char *text)
{
    static command python;
    char path[] = "/tmp/warpbell-json-XXXXXX";
    const int fd = mkstemp(path);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    close(fd);
    const int status = command_run(
        &python, STRINGS("python3", "-m", "json.tool", path, "/dev/null"), NULL, TIMEOUT_MS);
    unlink(path);
    if (status == COMMAND_NOT_STARTED || status == 127)
        skip();
    if (status != 0)
        fail_msg("%s in\n%s", python.err, text);
}

static void start_mixed_machine(void)
{
    static machine m;
    two_to_a_switch(&m);
    add_adapter(&m, 0x30, 0, 1);
    m.config.profiles[4].roce = m.config.profiles[4].port_down = true;
    machine_start(&m);
}

static void the_text_shows_the_map(void **state)
{
    (void)state;
    start_mixed_machine();
    setenv("NCCL_IB_SL", "3", 1);
    print_info(info_print_text);
    unsetenv("NCCL_IB_SL");
    for (const char *const *part = STRINGS(
             "0000:13:00.0  -> mlx5_0:1, GID 0, distance: same switch\n",
             "0000:14:00.0  -> mlx5_1:1", "0000:23:00.0  -> mlx5_2:1", "0000:24:00.0  -> mlx5_3:1",
             "0000:24:00.0  same switch: mlx5_2 mlx5_3\n", "same NUMA node: mlx5_4\n",
             "mlx5_0:1  0000:15:00.0  NUMA node 0  active, InfiniBand, 400 Gb/s, MTU 4096",
             "skipped: down\n", "RoCE v2, IPv4  (chosen)\n",
             "WB_SERVICE_LEVEL    3                     NCCL_IB_SL\n");
         *part; part++)
        assert_contains(printed, *part);
    assert_null(strstr(printed, "  and  ")); /* the other near adapter is a neighbour's */
    assert_int_equal(model_read_counters(-1).live_objects, 0);
}

static void the_json_shows_the_same(void **state)
{
    (void)state;
    start_mixed_machine();
    print_info(info_print_json);
    assert_contains(printed, "\"uses\": {\n        \"adapter\": \"mlx5_3\"");
    assert_contains(printed, "\"mlx5_4\": \"across NUMA nodes\"");
    assert_contains(printed, "\"skipped\": \"down\"");
    assert_contains(printed, "\"gid\": \"::ffff:192.0.2.5\"");
    assert_valid_json(printed);
}

static void a_gpu_with_two_near_adapters_uses_both(void **state)
{
    (void)state;
    static machine m;
    for (int gpu = 0; gpu < 2; gpu++) {
        add_gpu(&m, 0x10 * (gpu + 1), 0, gpu);
        for (int slot = 1; slot <= 2 - gpu; slot++)
            add_adapter(&m, 0x10 * (gpu + 1), slot, gpu);
    }
    machine_start(&m);
    print_info(info_print_text);
    assert_contains(printed, "0000:13:00.0  -> mlx5_0:1, GID 0, distance: same switch\n"
                             "  and           -> mlx5_1:1, GID 0, distance: same switch\n"
                             "  0000:23:00.0  -> mlx5_2:1, GID 0, distance: same switch\n"
                             "  CPU rank 0");
    print_info(info_print_json);
    assert_contains(printed, "\"also_uses\": {\n        \"adapter\": \"mlx5_1\"");
    assert_contains(printed, "\"also_uses\": null");
    setenv("WB_ADAPTERS", "1", 1);
    print_info(info_print_text);
    unsetenv("WB_ADAPTERS");
    assert_null(strstr(printed, "  and  "));
}

static void what_a_site_has_set_on_its_ports_is_shown(void **state)
{
    (void)state;
    model_start(&(model_config){
        .adapters = 2,
        .profiles = {{.double_speed = true, .pkeys = {0x7fff, 0x8123}},
                     {.roce = true,
                      .port_traffic_class = 106,
                      .foreign_gids = 1,
                      .gids = STRINGS("v2 ::ffff:198.51.100.1", "v2 ::ffff:198.51.100.7")}}});
    setenv("NVSHMEM_HCA_PE_MAPPING", "mlx5_1:1:1,mlx5_0:1:1", 1);
    print_info(info_print_text);
    unsetenv("NVSHMEM_HCA_PE_MAPPING");
    for (const char *const *part =
             STRINGS("InfiniBand, 800 Gb/s", "partition 0x8123 at index 1",
                     "its own traffic class 106", "IPv4  (not in this network namespace)\n",
                     "CPU rank 0    -> mlx5_1:1, GID 1", "NVSHMEM_HCA_PE_MAPPING\n");
         *part; part++)
        assert_contains(printed, *part);
}

static void json_keeps_any_bytes(void **state)
{
    (void)state;
    char every_byte[256] = "";
    for (int i = 1; i < 256; i++)
        every_byte[i - 1] = (char)i;
    json_writer json = {.to = fmemopen(printed, sizeof printed, "w")};
    json_begin_object(&json, NULL);
    json_string(&json, every_byte, every_byte);
    json_string(&json, "good", "\"\\\n\xc3\xa9\xf0\x9f\x94\x94");
    json_string(&json, "bad", "\xc0\xaf \xed\xa0\x80 \xf4\x90\x80\x80 \xe2\x82");
    json_begin_array(&json, "reals");
    json_real(&json, NULL, 1.5);
    json_real(&json, NULL, NAN);
    json_end_array(&json);
    json_end_object(&json);
    fclose(json.to);
    assert_contains(printed, "\"\\\"\\\\\\u000a\xc3\xa9\xf0\x9f\x94\x94\"");
    assert_contains(
        printed,
        "\"\\\\xc0\\\\xaf \\\\xed\\\\xa0\\\\x80 \\\\xf4\\\\x90\\\\x80\\\\x80 \\\\xe2\\\\x82\"");
    assert_contains(printed, "[\n    1.5,\n    null\n  ]");
    assert_valid_json(printed);
}

static int run_info(const char *option, const char *setting)
{
    char path[PATH_MAX];
    return command_run(
        &run, STRINGS(build_path(path, "bin/warpbell"), "info", option),
        STRINGS("SYSFS_PATH=/nonexistent", "CUDA_VISIBLE_DEVICES=", "WB_TOKEN=swordfish", setting),
        TIMEOUT_MS);
}

static void a_bare_host_is_no_failure(void **state)
{
    (void)state;
    assert_int_equal(run_info("--help", NULL), 0);
    assert_int_equal(run_info("--jsn", NULL), 2);
    assert_contains(run.err, "info does not take \"--jsn\"");
    assert_int_equal(run_info(NULL, "WB_HOST_ID=\x1b[2J"), 0);
    assert_contains(run.out, wb_version());
    assert_contains(run.out, "WB_HOST_ID          ?[2J");
    assert_null(strstr(run.out, "swordfish"));
    assert_int_equal(run_info("--json", "WB_HOST_ID=\xff\"\x01"), 0);
    assert_null(strstr(run.out, "swordfish"));
    assert_valid_json(run.out);
}

static void a_bad_setting_does_not_hide_the_rest(void **state)
{
    (void)state;
    assert_int_equal(run_info(NULL, "WB_CHANNELS=many"), 1);
    assert_contains(run.out, "WB_CHANNELS is \"many\"");
    assert_contains(run.out, "WB_HOST_ID");
    assert_int_equal(run_info("--json", "WB_CHANNELS=\xfe"), 1);
    assert_contains(run.out, "\"settings\": \"WB_CHANNELS is ");
    assert_valid_json(run.out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MACHINE_TEST(the_text_shows_the_map),
        MACHINE_TEST(the_json_shows_the_same),
        MACHINE_TEST(a_gpu_with_two_near_adapters_uses_both),
        MACHINE_TEST(what_a_site_has_set_on_its_ports_is_shown),
        cmocka_unit_test(json_keeps_any_bytes),
        cmocka_unit_test(a_bare_host_is_no_failure),
        cmocka_unit_test(a_bad_setting_does_not_hide_the_rest),
    };
    setenv("CUDA_VISIBLE_DEVICES", "", 1); /* real GPUs have no place in the model's tree */
    for (const char *const *name =
             STRINGS("WB_HCA", "NCCL_IB_HCA", "WB_GID_INDEX", "NCCL_IB_GID_INDEX");
         *name; name++)
        unsetenv(*name);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
