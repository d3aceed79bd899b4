/* The variables and files with which a site has set up NCCL or NVSHMEM. */
#include "support/cmocka_all.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/os.h"
#include "config/settings.h"
#include "support/stderr_capture.h"

static char home[] = "/tmp/warpbell-home-XXXXXX";
static char users_file[64], systems_file[64], named_file[64];
static wb_settings settings;

static char *home_of_entry;

/* Keeps the real user's file out. */
int getpwuid_r(uid_t uid, struct passwd *resultbuf, char *buffer, size_t buflen,
               struct passwd **result)
{
    (void)uid, (void)buffer, (void)buflen;
    *resultbuf = (struct passwd){.pw_dir = home_of_entry};
    *result = home_of_entry ? resultbuf : NULL;
    return 0;
}

static int make_home(void **state)
{
    (void)state;
    if (!mkdtemp(home))
        return -1;
    snprintf(users_file, sizeof users_file, "%s/.nccl.conf", home);
    snprintf(systems_file, sizeof systems_file, "%s/system.conf", home);
    snprintf(named_file, sizeof named_file, "%s/named.conf", home);
    wb_nccl_system_conf = systems_file;
    return 0;
}

static int start_clean(void **state)
{
    (void)state;
    home_of_entry = NULL;
    unlink(users_file);
    unlink(systems_file);
    unlink(named_file);
    return clearenv() || setenv("HOME", home, 1);
}

static int remove_home(void **state)
{
    return start_clean(state) || rmdir(home);
}

static void write_bytes(const char *path, const char *bytes, size_t count)
{
    FILE *file = fopen(path, "w");
    assert_int_equal(fwrite(bytes, 1, count, file), count);
    assert_int_equal(fclose(file), 0);
}

static void write_file(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

/* Returns the warnings. */
static const char *load(void)
{
    capture_stderr();
    const wb_status status = wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings);
    const char *warnings = release_stderr();
    if (status != WB_OK)
        fail_msg("%s", wb_last_error());
    return warnings;
}

static void assert_source(const char *setting, const char *variable, const char *file)
{
    char expected[128];
    snprintf(expected, sizeof expected, "%s%s%s", variable, *file ? " in " : "", file);
    assert_string_equal(wb_settings_source(&settings, setting), expected);
}

static void files_count_in_nccls_order(void **state)
{
    (void)state;
    write_file(systems_file, "NCCL_IB_SL=1\nNCCL_IB_TC=4\nNCCL_IB_GID_INDEX=7\nNCCL_IB_PKEY=2\n");
    write_file(users_file, "NCCL_IB_SL=2\nNCCL_IB_TC=8\nNCCL_IB_TC=12\n");
    write_file(named_file, "NCCL_IB_GID_INDEX=5\n");
    setenv("NCCL_IB_SL", "3", 1);
    assert_string_equal(load(), "");
    assert_int_equal(settings.service_level, 3);
    assert_int_equal(settings.traffic_class, 8);
    assert_int_equal(settings.gid_index, 7);
    assert_int_equal(settings.pkey_index, 2);
    assert_source("WB_SERVICE_LEVEL", "NCCL_IB_SL", "");
    assert_source("WB_TRAFFIC_CLASS", "NCCL_IB_TC", users_file);
    assert_source("WB_GID_INDEX", "NCCL_IB_GID_INDEX", systems_file);
    assert_source("WB_HCA", "WB_HCA", "");

    setenv("NCCL_CONF_FILE", named_file, 1); /* in place of the user's file */
    setenv("NCCL_IB_PKEY", "", 1);           /* hides the files' entries, as it does from NCCL */
    load();
    assert_int_equal(settings.traffic_class, 4);
    assert_int_equal(settings.gid_index, 5);
    assert_int_equal(settings.pkey_index, -1);
}

static void a_file_may_be_typed_like_a_shell_script(void **state)
{
    (void)state;
    static const char *const spellings[] = {
        "NCCL_IB_HCA==mlx5_1,mlx5_2\nNCCL_IB_TC=106",
        "NCCL_IB_HCA==mlx5_1,mlx5_2\rNCCL_IB_TC=106\r",
        "\xef\xbb\xbfNCCL_IB_HCA==mlx5_1,mlx5_2\r\n\r\nNCCL_IB_TC=0x6a\r\n",
        ("# NCCL_IB_TC=1\n  #NCCL_IB_TC=2\n[site]\nexport NCCL_IB_HCA=\"=mlx5_1,mlx5_2\"\n"
         "\tNCCL_IB_TC = 106  # lossless\n"),
        "NCCL_IB_TC_OTHER=3\nNCCL_IB_HCA='=mlx5_1,mlx5_2' # rails\nNCCL_IB_TC='106'\n"};
    for (size_t i = 0; i < WB_COUNT(spellings); i++) {
        write_file(users_file, spellings[i]);
        assert_string_equal(load(), "");
        assert_string_equal(settings.hca, "=mlx5_1,mlx5_2");
        assert_int_equal(settings.traffic_class, 106);
    }
}

static void a_bad_value_gets_a_warning_that_names_its_file(void **state)
{
    (void)state;
    write_file(users_file, "NCCL_IB_TC=lossless\nexport\tNCCL_IB_GID_INDEX=3;\n");
    const char *warnings = load();
    assert_contains(warnings, "/.nccl.conf is \"lossless\"; it must be auto, -1 or a number");
    assert_contains(warnings, "is \"3;\", of which only the number counts");
    assert_int_equal(settings.traffic_class, -1);
    assert_int_equal(settings.gid_index, 3);
    assert_string_equal(load(), "");
}

static void the_users_entry_names_the_home_folder_first(void **state)
{
    (void)state;
    write_file(users_file, "NCCL_IB_TC=104\n");
    home_of_entry = home;
    unsetenv("HOME");
    load();
    assert_int_equal(settings.traffic_class, 104);
    setenv("HOME", "/nonexistent", 1);
    load();
    assert_int_equal(settings.traffic_class, 104);
}

static void a_file_that_cannot_be_used_gets_one_warning(void **state)
{
    (void)state;
    write_bytes(users_file, "\xff\xfeN\0C\0C\0L\0\n\0", 12);
    assert_contains(load(), "save it as UTF-8");
    assert_string_equal(load(), "");
    setenv("NCCL_CONF_FILE", named_file, 1);
    assert_contains(load(), "named.conf are not used: No such file");
    setenv("NCCL_CONF_FILE", home, 1);
    assert_contains(load(), "Is a directory");
}

static void nvshmems_variables_outrank_nccls(void **state)
{
    (void)state;
    write_file(users_file, "NCCL_IB_SL=1\nNCCL_IB_TC=4\nNCCL_IB_GID_INDEX=7\nNCCL_IB_HCA=mlx5_9\n"
                           "NCCL_SOCKET_IFNAME=eth9\n");
    setenv("NVSHMEM_IB_SL", "2", 1);
    setenv("NVSHMEM_IB_TRAFFIC_CLASS", "104", 1);
    setenv("NVSHMEM_IB_GID_INDEX", "-1", 1);
    setenv("NVSHMEM_HCA_PREFIX", "mlx5", 1);
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "eth0", 1);
    assert_string_equal(load(), "");
    assert_int_equal(settings.service_level, 2);
    assert_int_equal(settings.traffic_class, 104);
    assert_int_equal(settings.gid_index, 7);
    assert_string_equal(settings.hca, "mlx5_9");
    assert_string_equal(settings.ifname, "eth0");
    assert_source("WB_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "");
    setenv("WB_SERVICE_LEVEL", "0", 1);
    load();
    assert_int_equal(settings.service_level, 0);
}

/* For each of six local ranks, a bit for each of mlx5_0, mlx5_1 and mlx5_10 that it may use. */
static const char *adapters_of_local_ranks(void)
{
    static char masks[7];
    load();
    for (int local_rank = 0; local_rank < 6; local_rank++) {
        wb_settings of_rank = settings;
        wb_settings_for_local_rank(&of_rank, local_rank);
        masks[local_rank] = (char)('0' + wb_name_filter_accepts(of_rank.hca, "mlx5_0", 1) +
                                   2 * wb_name_filter_accepts(of_rank.hca, "mlx5_1", 1) +
                                   4 * wb_name_filter_accepts(of_rank.hca, "mlx5_10", 1));
    }
    return masks;
}

static void nvshmems_lists_hold_whole_names_and_may_be_dealt_to_local_ranks(void **state)
{
    (void)state;
    setenv("NVSHMEM_HCA_PE_MAPPING", "mlx5_1:1:2, mlx5_0:1:1,mlx5_10:1", 1);
    assert_string_equal(adapters_of_local_ranks(), "221422");
    setenv("NVSHMEM_HCA_LIST", "mlx5_0:1,mlx5_1:1", 1);
    assert_string_equal(adapters_of_local_ranks(), "333333");
    setenv("NVSHMEM_ENABLE_NIC_PE_MAPPING", "1", 1);
    assert_string_equal(adapters_of_local_ranks(), "121212");
    setenv("NVSHMEM_HCA_LIST", "^mlx5_1", 1);
    assert_string_equal(adapters_of_local_ranks(), "555555");
    setenv("WB_HCA", "mlx5_1:1:1,mlx5_0:1:1", 1);
    assert_string_equal(adapters_of_local_ranks(), "777777");
}

static void either_library_can_turn_multi_node_nvlink_off(void **state)
{
    static const struct {
        const char *name, *value;
        int mnnvl;
    } cases[] = {{"NCCL_MNNVL_ENABLE", "0", 0},     {"NCCL_MNNVL_ENABLE", "2", 1},
                 {"NVSHMEM_DISABLE_MNNVL", "1", 0}, {"NVSHMEM_DISABLE_MNNVL", "True", 0},
                 {"NVSHMEM_DISABLE_MNNVL", "0", 1}, {"NVSHMEM_DISABLE_MNNVL", "false", 1}};
    for (size_t i = 0; i < WB_COUNT(cases); i++) {
        start_clean(state);
        setenv(cases[i].name, cases[i].value, 1);
        load();
        assert_int_equal(settings.mnnvl, cases[i].mnnvl);
    }
}

static void a_choice_that_is_not_followed_gets_one_warning(void **state)
{
    (void)state;
    setenv("NCCL_IB_ADDR_FAMILY", "AF_INET", 1);
    setenv("NCCL_IB_DISABLE", "0", 1);
    assert_string_equal(load(), "");
    setenv("NVSHMEM_IB_ADDR_RANGE", "10.1.0.0/16", 1);
    write_file(systems_file, "NCCL_IB_ROCE_VERSION_NUM=1\n");
    const char *warnings = load();
    assert_int_equal(count_occurrences(warnings, "\n"), 2);
    assert_contains(warnings, "NVSHMEM_IB_ADDR_RANGE is \"10.1.0.0/16\", which Warpbell does not");
    assert_contains(warnings, "system.conf is \"1\"");
    assert_string_equal(load(), "");
}

static void many_warnings_are_each_given_once(void **state)
{
    (void)state;
    capture_stderr();
    for (int i = 0; i < 200; i++)
        wb_warn_once("%d", i % 100);
    assert_int_equal(count_occurrences(release_stderr(), "\n"), 100);
}

#define TEST(name) cmocka_unit_test_setup(name, start_clean)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(files_count_in_nccls_order),
        TEST(a_file_may_be_typed_like_a_shell_script),
        TEST(a_bad_value_gets_a_warning_that_names_its_file),
        TEST(the_users_entry_names_the_home_folder_first),
        TEST(a_file_that_cannot_be_used_gets_one_warning),
        TEST(nvshmems_variables_outrank_nccls),
        TEST(nvshmems_lists_hold_whole_names_and_may_be_dealt_to_local_ranks),
        TEST(either_library_can_turn_multi_node_nvlink_off),
        TEST(a_choice_that_is_not_followed_gets_one_warning),
        TEST(many_warnings_are_each_given_once)};
    return cmocka_run_group_tests(tests, make_home, remove_home);
}
