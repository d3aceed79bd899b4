#include "support/cmocka_all.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/os.h"
#include "config/settings.h"
#include "job/job.h"
#include "support/stderr_capture.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

static wb_options options;
static wb_settings settings;

static int start_clean(void **state)
{
    (void)state;
    options = (wb_options)WB_OPTIONS_INIT;
    wb_nccl_system_conf = "/nonexistent/nccl.conf";
    return clearenv();
}

static wb_status load(void)
{
    return wb_settings_load(&options, &settings);
}

static void assert_refused(const char *sentence, bool can_meet)
{
    assert_int_equal(load(), WB_ERR_ARG);
    assert_contains(wb_last_error(), sentence);
    assert_int_equal(settings.can_meet, can_meet);
}

static void assert_listed(const char *name, const char *value, const char *origin_name)
{
    for (int i = 0; i < WB_SETTING_COUNT; i++) {
        const wb_setting_info info = wb_settings_describe(&settings, i);
        if (strcmp(info.name, name) == 0) {
            assert_string_equal(info.value, value);
            assert_string_equal(info.origin_name, origin_name);
            return;
        }
    }
    fail_msg("%s is not listed", name);
}

/* Runs first, since only a process's first load warns. */
static void unknown_variables_warn_once(void **state)
{
    (void)state;
    setenv("WB_CHANELS", "2", 1);
    setenv("WB_TOKN", "sesame", 1);
    setenv("WB_CHANNELS", "2", 1);
    capture_stderr();
    const wb_status first = load(), second = load();
    const char *text = release_stderr();
    assert_int_equal(first, WB_OK);
    assert_int_equal(second, WB_OK);
    assert_string_equal(
        text, "warpbell: warning: WB_CHANELS is not a setting; the nearest is WB_CHANNELS\n"
              "warpbell: warning: WB_TOKN is not a setting; the nearest is WB_TOKEN\n");
}

static void the_manual_matches_the_table(void **state)
{
    (void)state;
    static char manual[16384];
    FILE *file = fopen("docs/settings.md", "r");
    assert_non_null(file);
    assert_in_range(fread(manual, 1, sizeof manual - 1, file), 1, sizeof manual - 2);
    fclose(file);
    assert_int_equal(load(), WB_OK);
    assert_true(settings.can_meet);
    int rows = 0;
    for (char *rest = manual, *row; (row = strsep(&rest, "\n"));) {
        if (strncmp(row, "| `WB_", 6) != 0)
            continue;
        assert_true(rows < WB_SETTING_COUNT);
        const wb_setting_info info = wb_settings_describe(&settings, rows++);
        char start[512];
        snprintf(start, sizeof start, *info.value ? "| `%s` | `%s` |" : "| `%s` | unset%s |",
                 info.name, info.value);
        assert_contains(row, start);
        assert_contains(row, info.help);
        for (int nth = 0; wb_inherited_name(info.name, nth); nth++)
            assert_contains(row, wb_inherited_name(info.name, nth));
    }
    assert_int_equal(rows, WB_SETTING_COUNT);
}

static void every_setting_reaches_its_field(void **state)
{
    (void)state;
    options.settings =
        LIST("WB_RANK=2", "WB_NRANKS= 3 ", "WB_ADDRESS=[::1]:99", "WB_TOKEN= Sesame=1\n",
             "WB_IFNAME=lo", "WB_DEVICE=CPU", "WB_P2P=Off", "WB_ENGINE=\tMLX5", "WB_DOORBELL=cpu",
             "WB_HCA==mlx5_1", "WB_GID_INDEX=5", "WB_TRAFFIC_CLASS=255", "WB_SERVICE_LEVEL=15",
             " WB_CHANNELS = 010", "WB_QUEUE_DEPTH=32768", "WB_TIMEOUT_MS=6",
             "WB_LINK_TIMEOUT_MS=7", "WB_HEARTBEAT_MS=8", "WB_LOG=none", "WB_HOST_ID=Left");
    assert_int_equal(load(), WB_OK);
    const wb_settings *s = &settings;
    const int numbers[][2] = {
        {s->rank, 2},
        {s->nranks, 3},
        {s->device, WB_DEVICE_CPU},
        {s->p2p, 0},
        {s->engine, WB_ENGINE_MLX5},
        {s->doorbell, WB_DOORBELL_CPU},
        {s->gid_index, 5},
        {s->traffic_class, 255},
        {s->service_level, 15},
        {s->channels, 10},
        {s->queue_depth, 32768},
        {s->timeout_ms, 6},
        {s->link_timeout_ms, 7},
        {s->heartbeat_ms, 8},
        {s->log, WB_LOG_NONE},
    };
    for (size_t i = 0; i < WB_COUNT(numbers); i++)
        assert_int_equal(numbers[i][0], numbers[i][1]);
    assert_string_equal(s->address, "[::1]:99");
    assert_string_equal(s->token, "Sesame=1");
    assert_string_equal(s->ifname, "lo");
    assert_string_equal(s->hca, "=mlx5_1");
    assert_string_equal(s->host_id, "Left");
    assert_string_equal(wb_engine_name(WB_ENGINE_MLX5), "mlx5");
    assert_listed("WB_TOKEN", "(hidden)", "wb_options.settings");
}

static void stronger_sources_win(void **state)
{
    (void)state;
    setenv("WB_DEVICE", "1", 1);
    options.settings = LIST("WB_DEVICE= ");
    assert_int_equal(load(), WB_OK);
    assert_listed("WB_DEVICE", "1", "environment");
    assert_listed("WB_CHANNELS", "4", "default");

    setenv("WB_DEVICE", "bad, but never read", 1);
    options.settings = LIST("WB_DEVICE=2", "WB_DEVICE=3");
    assert_int_equal(load(), WB_OK);
    assert_listed("WB_DEVICE", "3", "wb_options.settings");

    options.device = WB_DEVICE_CPU;
    options.address = "localhost:1";
    assert_int_equal(load(), WB_OK);
    assert_listed("WB_DEVICE", "cpu", "wb_options.device");
    assert_listed("WB_ADDRESS", "localhost:1", "wb_options.address");
}

static void the_link_timeout_outlasts_the_deadline_unless_it_is_chosen(void **state)
{
    (void)state;
    const int cases[][2] = {{0, 120000}, {5, 120000}, {600000, 600000}};
    for (size_t i = 0; i < WB_COUNT(cases); i++) {
        options.timeout_ms = cases[i][0];
        assert_int_equal(load(), WB_OK);
        assert_int_equal(settings.link_timeout_ms, cases[i][1]);
    }
    wb_job job = {.has_link_timeout = settings.has_link_timeout};
    assert_int_equal(wb_job_set_timeouts(&job, 900000, 0), 900000);
    assert_int_equal(wb_job_set_timeouts(&job, 0, 0), 0);
    assert_int_equal(wb_job_set_timeouts(&job, 0, 7), 7);
    assert_int_equal(wb_job_set_timeouts(&job, 900000, 0), 0);
    setenv("WB_LINK_TIMEOUT_MS", "7", 1);
    assert_int_equal(load(), WB_OK);
    assert_int_equal(settings.link_timeout_ms, 7);
    assert_true(settings.has_link_timeout);
}

static void nccl_variables_fill_the_gaps(void **state)
{
    (void)state;
    setenv("NCCL_IB_HCA", "^mlx5_0", 1);
    setenv("WB_HCA", "", 1);
    setenv("NCCL_IB_TC", "0x6a", 1);
    setenv("NCCL_IB_GID_INDEX", "-1", 1);
    setenv("NCCL_SOCKET_IFNAME", "eth", 1);
    setenv("WB_IFNAME", "lo", 1);
    assert_int_equal(load(), WB_OK);
    assert_listed("WB_HCA", "^mlx5_0", "NCCL_IB_HCA");
    assert_listed("WB_TRAFFIC_CLASS", "106", "NCCL_IB_TC");
    assert_listed("WB_GID_INDEX", "auto", "default");
    assert_listed("WB_IFNAME", "lo", "environment");
    setenv("NCCL_IB_SL", "16", 1); /* gets a warning */
    assert_int_equal(wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings), WB_OK);
    assert_int_equal(settings.service_level, 0);
}

static void bad_values_list_the_good_ones(void **state)
{
    static const struct {
        const char *name, *value, *good;
        bool can_meet;
    } cases[] = {
        {"WB_ENGINE", "verbz", "auto, mlx5, verbs, copy or fabric", true},
        {"WB_ENGINE", "0", "auto, mlx5, verbs, copy or fabric", true},
        {"WB_P2P", "2", "0, 1, off, on, false, true, no or yes", true},
        {"WB_DEVICE", "-2", "auto, cpu or a number from 0", true},
        {"WB_QUEUE_DEPTH", "24", "a power of two from 8 to 32768", true},
        {"WB_QUEUE_DEPTH", "4", "a power of two", true},
        {"WB_QUEUE_DEPTH", "-99999999999999999999", "a power of two", true},
        {"WB_CHANNELS", "4294967297", "a number from 1 to 256", true},
        {"WB_TIMEOUT_MS", "5s", "a number from 1", true},
        {"WB_RANK", "one", "a number from 0", false},
        {"WB_NRANKS", "16385", "a number from 1 to 16384", false},
        {"WB_ADDRESS", "localhost", "host:port", false},
        {"WB_ADDRESS", ":80", "host:port", false},
        {"WB_ADDRESS", "localhost:65536", "host:port", false},
    };
    for (size_t i = 0; i < WB_COUNT(cases); i++) {
        start_clean(state);
        setenv(cases[i].name, cases[i].value, 1);
        char sentence[256];
        snprintf(sentence, sizeof sentence, "%s is \"%s\"; it must be %s", cases[i].name,
                 cases[i].value, cases[i].good);
        assert_refused(sentence, cases[i].can_meet);
    }
}

static void the_first_mistake_is_reported_and_the_rest_still_loads(void **state)
{
    (void)state;
    options.channels = -1;
    options.timeout_ms = 9;
    options.settings = LIST("WB_LOG=loud");
    assert_refused("wb_options.channels is \"-1\"", true);
    assert_int_equal(settings.channels, 4);
    assert_int_equal(settings.timeout_ms, 9);
    options.nranks = 2;
    assert_refused("wb_options.channels", false);
}

static void bad_list_entries_are_errors(void **state)
{
    (void)state;
    options.settings = LIST("WB_LOG=loud");
    assert_refused("WB_LOG in wb_options.settings is \"loud\"", true);
    options.settings = LIST("wb_timeout=5");
    assert_refused("is not a setting; the nearest is WB_TIMEOUT_MS", true);
    options.settings = LIST("WB_P2P=1", "WB_TOKEN sesame");
    assert_refused("wb_options.settings[1] must look like WB_NAME=value", true);
    assert_null(strstr(wb_last_error(), "sesame"));
}

static void rank_and_count_go_together(void **state)
{
    (void)state;
    options.rank = 0;
    assert_refused("wb_options.rank is 0, but neither WB_NRANKS", false);
    options.rank = WB_RANK_AUTO;
    setenv("WB_NRANKS", "1", 1);
    assert_int_equal(load(), WB_OK);
    setenv("WB_NRANKS", "2", 1);
    assert_refused("WB_NRANKS is 2, but neither WB_RANK", false);
    options.rank = 2;
    assert_refused("wb_options.rank is 2; it must be from 0 to 1, since WB_NRANKS is 2", false);
}

static void long_text_is_refused_unquoted(void **state)
{
    (void)state;
    char token[WB_SETTING_TEXT_BYTES + 1] = "";
    memset(token, 'x', WB_SETTING_TEXT_BYTES);
    setenv("WB_TOKEN", token + 1, 1);
    assert_int_equal(load(), WB_OK);
    assert_string_equal(settings.token, token + 1);
    setenv("WB_TOKEN", token, 1);
    assert_refused("WB_TOKEN is longer than 255 bytes", false);
    assert_null(strstr(wb_last_error(), "xx"));
}

static void filters_follow_nccl(void **state)
{
    (void)state;
    assert_true(wb_name_filter_accepts("", "eth0", 0));
    assert_true(wb_name_filter_accepts("ib, eth", "eth0", 0));
    assert_false(wb_name_filter_accepts("ib,,", "eth0", 0));
    assert_false(wb_name_filter_accepts("eth00", "eth0", 0));
    assert_true(wb_name_filter_accepts("=mlx5_1", "mlx5_1", 1));
    assert_false(wb_name_filter_accepts("=mlx5_1", "mlx5_10", 1));
    assert_true(wb_name_filter_accepts("mlx5_0:2:7", "mlx5_0", 2));
    assert_false(wb_name_filter_accepts("mlx5_0:2", "mlx5_0", 1));
    assert_true(wb_name_filter_accepts("^docker,lo", "eth0", 0));
    assert_false(wb_name_filter_accepts("^docker,lo", "docker0", 0));
    assert_true(wb_name_filter_accepts("^=mlx5_1", "mlx5_10", 1));
    assert_false(wb_name_filter_accepts("^=mlx5_1", "mlx5_1", 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(unknown_variables_warn_once, start_clean),
        cmocka_unit_test_setup(the_manual_matches_the_table, start_clean),
        cmocka_unit_test_setup(every_setting_reaches_its_field, start_clean),
        cmocka_unit_test_setup(stronger_sources_win, start_clean),
        cmocka_unit_test_setup(the_link_timeout_outlasts_the_deadline_unless_it_is_chosen,
                               start_clean),
        cmocka_unit_test_setup(nccl_variables_fill_the_gaps, start_clean),
        cmocka_unit_test_setup(bad_values_list_the_good_ones, start_clean),
        cmocka_unit_test_setup(the_first_mistake_is_reported_and_the_rest_still_loads, start_clean),
        cmocka_unit_test_setup(bad_list_entries_are_errors, start_clean),
        cmocka_unit_test_setup(rank_and_count_go_together, start_clean),
        cmocka_unit_test_setup(long_text_is_refused_unquoted, start_clean),
        cmocka_unit_test(filters_follow_nccl),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
