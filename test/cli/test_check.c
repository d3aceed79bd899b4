/* `warpbell check`, as a command and in this process on the model, and the page of messages. */
#include <ctype.h>
#include <ftw.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cli/check.h"
#include "cli/check_kernel.h"
#include "rdma/loader.h"
#include "support/boundary.h"
#include "support/command.h"
#include "support/machines.h"
#include "support/verbs_driver.h"
#include "support/worlds.h"

enum { TIMEOUT_MS = 120000 };

#define ON_CPU "CUDA_VISIBLE_DEVICES="
#define TWO_HOSTS "WB_HOST_ID=$((WB_RANK / 2))"

static command run;
static char printed[1 << 16], printed_json[1 << 16];

static int count_of(const char *text, const char *part)
{
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

/* Skips the rest of the test where there is no Python. */
static void assert_valid_json(const char *text)
{
    static command python;
    const int status = command_run(
        &python, STRINGS("sh", "-c", "printf %s \"$0\" | python3 -m json.tool >/dev/null", text),
        NULL, TIMEOUT_MS);
    if (status == 127)
        skip();
    if (status != 0)
        fail_msg("%s in\n%s", python.err, text);
}

/* In `script`, $0 is the command. The host's own adapters stay out of it. */
static void assert_script(int status, const char *script)
{
    char path[PATH_MAX];
    if (command_run(&run, STRINGS("sh", "-c", script, build_path(path, "bin/warpbell")),
                    STRINGS("SYSFS_PATH=/nonexistent"), TIMEOUT_MS) != status)
        fail_msg("%s gave %d:\n%s%s", script, run.status, run.err, run.out);
}

static void alone_it_verifies_both_routes(void **state)
{
    (void)state;
    assert_script(0, ON_CPU " $0 check");
    assert_contains(run.out, "CUDA driver       skipped  ranks 0-1: ");
    assert_contains(run.out, "doorbell mapping  skipped  ranks 0-1: ");
    assert_contains(run.out, "Pairs with WB_P2P=0\n");
    assert_int_equal(count_of(run.out, "mapped         verified"), 2);
    assert_int_equal(count_of(run.out, "queued, copy   verified"), 2);
    assert_int_equal(count_of(run.out, "GB/s  CPU ranks\n"), 4);
    assert_contains(run.out, "Result: pass\n");
    assert_script(0, ON_CPU " WB_P2P=0 $0 check --json");
    assert_int_equal(count_of(run.out, "\"verified\": true"), 2);
    assert_valid_json(run.out);
}

static void bad_usage_and_settings_are_named(void **state)
{
    (void)state;
    assert_script(0, "$0 check --help");
    assert_script(2, "$0 check --jsn");
    assert_contains(run.err, "check does not take \"--jsn\"");
    assert_script(2, "$0 check --js");
    assert_script(2, "$0 check -hx");
    assert_script(2, "$0 check --json --");
    assert_contains(run.err, "check does not take \"--\"");
    assert_script(2, "$0 check word --help");
    assert_contains(run.err, "check does not take \"word\"");
    assert_script(1, "WB_CHANNELS=many $0 check --json");
    assert_contains(run.out, "\"problem\": \"WB_CHANNELS is ");
    assert_valid_json(run.out);
}

static void under_a_launcher_rank_0_prints(void **state)
{
    (void)state;
    assert_script(0, ON_CPU " $0 run -n 3 sh -c '" TWO_HOSTS " exec $0 check' $0");
    assert_int_equal(count_of(run.out, "Prerequisites"), 1);
    assert_contains(run.out, "skipped  ranks 0-2: ");
    assert_contains(run.out, "1    0  mapped ");
    assert_int_equal(count_of(run.out, "mapped         verified"), 2);
    assert_int_equal(count_of(run.out, "queued, copy   verified"), 4);
    assert_script(0, ON_CPU " $0 run -n 3 sh -c '" TWO_HOSTS " exec $0 check --json' $0");
    assert_int_equal(count_of(run.out, "\"verified\": true"), 6);
    assert_valid_json(run.out);
    assert_script(0, ON_CPU " $0 run -n 3 sh -c '" TWO_HOSTS " WB_CONNECT=rail exec $0 check' $0");
    assert_int_equal(count_of(run.out, "queued, copy   verified"), 2);
    assert_int_equal(count_of(run.out, "verified"), 4);
}

static void without_a_communicator_each_rank_prints(void **state)
{
    (void)state;
    assert_script(0, ON_CPU " WB_ENGINE=mlx5 $0 run -n 3 sh -c '" TWO_HOSTS
                            " $0 check; echo status $?' $0");
    assert_int_equal(count_of(run.out, "fail: ranks 0 and 2 are queued, but"), 3);
    assert_contains(run.out, "skipped  rank 2: ");
    assert_int_equal(count_of(run.out, "status 1\n"), 3);
}

static void all_ranks_share_rank_0s_failure(void **state)
{
    (void)state;
    assert_script(0, ON_CPU " $0 run -n 2 sh -c '$0 check >/dev/full; echo status $?' $0");
    assert_int_equal(count_of(run.err, "cannot write the results"), 1);
    assert_int_equal(count_of(run.out, "status 1\n"), 2);
}

static void it_runs_on_a_gpu(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_script(0, "WB_DEVICE=0 $0 check");
    assert_contains(run.out, "CUDA driver       pass     ranks 0-1: CUDA ");
    assert_int_equal(count_of(run.out, "GB/s  both on one GPU\n"), 4);
    assert_script(0, "WB_DEVICE=0 $0 run -n 2 --mps $0 check");
    assert_int_equal(count_of(run.out, "GB/s  both on one GPU\n"), 2);
    assert_script(0, "WB_DEVICE=0 $0 run -n 2 $0 check");
    assert_int_equal(count_of(run.out, "GB/s  both on one GPU"), 2);
}

static void every_pair_meets_once(void **state)
{
    (void)state;
    for (int n = 2; n <= 17; n++)
        for (int rank = 0; rank < n; rank++) {
            unsigned met = 0;
            assert_in_range(check_rounds(n), n - 1, n);
            for (int round = 0; round < check_rounds(n); round++) {
                const int peer = check_partner(n, round, rank);
                assert_in_range(peer, 0, n - 1);
                assert_int_equal(check_partner(n, round, peer), rank);
                assert_false(met >> peer & 1);
                met |= 1u << peer;
            }
            assert_int_equal(met | 1u << rank, (1u << n) - 1);
        }
}

static void start_model(model_profile profile)
{
    setenv("WB_DEVICE", "cpu", 1);
    model_start(&(model_config){.adapters = 1, .profiles = {profile}});
    boundary_install(false, false);
}

static int stop_model(void **state)
{
    (void)state;
    const bool clean = model_trap_count() == 0 && model_read_counters(-1).live_objects == 0;
    boundary_refuse_doorbells(false);
    verbs_driver_pose_as_another_maker(false);
    boundary_remove();
    model_stop();
    unsetenv("WB_DEVICE");
    unsetenv("WB_TIMEOUT_MS");
    unsetenv("WB_LINK_TIMEOUT_MS");
    unsetenv("WB_DOORBELL");
    unsetenv("WB_ENGINE");
    return !clean;
}

static bool passes_alone(void)
{
    check_results results;
    FILE *to = fmemopen(printed, sizeof printed, "w");
    check_alone(&results);
    check_print_text(&results, to);
    fclose(to);
    to = fmemopen(printed_json, sizeof printed_json, "w");
    check_print_json(&results, to);
    fclose(to);
    const bool passed = check_passed(&results);
    check_free(&results);
    return passed;
}

enum { ADAPTER_ITEMS = CHECK_ITEMS - CHECK_PORT }; /* the others are skipped on CPU ranks */

static void a_sound_adapter_passes(void **state)
{
    (void)state;
    start_model((model_profile){.roce = true, .no_peermem = true});
    if (!passes_alone())
        fail_msg("%s", printed);
    assert_int_equal(count_of(printed, " pass     ranks 0-1: "), ADAPTER_ITEMS);
    assert_int_equal(count_of(printed, "registers as a dma-buf"), 2);
    assert_int_equal(count_of(printed, "link-local"), 0);
    assert_contains(printed, "rank 1: CPU, mlx5 engine: mlx5_0 port 1 (RoCE");
    assert_int_equal(count_of(printed, "queued, mlx5   verified"), 2);
}

static void both_of_two_adapters_are_named(void **state)
{
    (void)state;
    setenv("WB_DEVICE", "cpu", 1);
    setenv("WB_ADAPTERS", "2", 1);
    model_start(&(model_config){.adapters = 2});
    boundary_install(false, false);
    const bool passed = passes_alone();
    unsetenv("WB_ADAPTERS");
    assert_true(passed);
    assert_int_equal(count_of(printed, "MTU 4096) and mlx5_1 port 1 ("), 2);
}

static void a_step_down_still_fails(void **state)
{
    (void)state;
    start_model((model_profile){0});
    boundary_refuse_doorbells(true); /* rank 0 runs on this thread */
    assert_false(passes_alone());
    assert_contains(printed, "doorbell mapping  fail     rank 0: ");
    assert_contains(printed, "PeerMappingOverride=1");
    assert_contains(printed, "doorbell mapping  pass     rank 1: ");
    assert_contains(printed, "stepped down: a host thread rings rank 0's doorbells");
    assert_int_equal(count_of(printed, "queued, mlx5   verified"), 2);
}

/* No prerequisite shows these faults. */
static void assert_stepped_down(bool passed, const char *reason, const char *pairs)
{
    assert_false(passed);
    assert_int_equal(count_of(printed, " pass     ranks 0-1: "), ADAPTER_ITEMS);
    assert_contains(printed, "fail: the job stepped down: the mlx5 engine cannot start: ");
    assert_contains(printed, reason);
    assert_int_equal(count_of(printed, pairs), 2);
    assert_contains(printed_json, "\"step_down\": \"the mlx5 engine cannot start: ");
}

static void ignored_doorbells_fail(void **state)
{
    (void)state;
    start_model((model_profile){0});
    setenv("WB_LINK_TIMEOUT_MS", "2000", 1);
    model_ignore_doorbells(0, 2);
    assert_stepped_down(passes_alone(), "the start-up probe failed", "queued, mlx5   verified");
    model_ignore_doorbells(0, 4);
    assert_stepped_down(passes_alone(), "with CPU doorbells", "queued, verbs  verified");
}

static struct mlx5dv_devx_obj *refuse_object(struct ibv_context *context, const void *in,
                                             size_t in_bytes, void *out, size_t out_bytes)
{
    (void)context, (void)in, (void)in_bytes, (void)out, (void)out_bytes;
    errno = EPERM;
    return NULL;
}

static void a_refused_queue_fails(void **state)
{
    (void)state;
    start_model((model_profile){0});
    assert_int_equal(wb_mlx5_load(), WB_OK);
    const __typeof__(wb_mlx5.mlx5dv_devx_obj_create) real = wb_mlx5.mlx5dv_devx_obj_create;
    wb_mlx5.mlx5dv_devx_obj_create = refuse_object;
    const bool passed = passes_alone();
    wb_mlx5.mlx5dv_devx_obj_create = real;
    assert_stepped_down(passed, "CREATE_CQ", "queued, verbs  verified");
}

static void host_doorbells_that_were_asked_for_pass(void **state)
{
    (void)state;
    start_model((model_profile){0});
    setenv("WB_DOORBELL", "cpu", 1);
    if (!passes_alone())
        fail_msg("%s", printed);
    assert_contains(printed, "host threads ring");
}

/* `verdicts` has a letter for each item that needs no communicator: pass, fail or skipped. */
static void assert_findings(const wb_platform *platform, const char *verdicts, const char *cure)
{
    check_finding findings[CHECK_ITEMS];
    wb_settings settings;
    assert_int_equal(wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings), WB_OK);
    check_prerequisites(&settings, platform, 0, findings);
    for (int item = 0; item < CHECK_ITEMS; item++) {
        const int wanted = item >= CHECK_PORT     ? verdicts[1 + item - CHECK_PORT]
                           : item == CHECK_DRIVER ? *verdicts
                                                  : 's';
        if ("spf"[findings[item].verdict] != wanted)
            fail_msg("item %d of %s: %s", item, verdicts, findings[item].detail);
        if (wanted == 'f')
            assert_contains(findings[item].detail, cure);
    }
}

static void a_port_that_is_down_fails(void **state)
{
    (void)state;
    start_model((model_profile){.port_down = true});
    assert_findings(NULL, "sfssssss", "mlx5_0:1: down (check the cable");
}

static void only_the_gpus_own_port_must_be_up(void **state)
{
    (void)state;
    static machine m;
    eight_rails(&m);
    m.config.profiles[0].port_down = true;
    setenv("WB_DEVICE", "cpu", 1);
    machine_start(&m);
    boundary_install(false, false);
    wb_platform platform = wb_cpu_platform();
    snprintf(platform.gpu.pci, sizeof platform.gpu.pci, "%s", gpu_address(&m, 0));
    assert_findings(&platform, "sfpppppp", "mlx5_0:1: down (check the cable");
    snprintf(platform.gpu.pci, sizeof platform.gpu.pci, "%s", gpu_address(&m, 1));
    assert_findings(&platform, "sppppppp", "");
}

/* Rank 2 has no address to meet at. As local rank 2 it would get the sound adapter. */
static check_finding devx_without_a_communicator(int local_rank)
{
    wb_options options = WB_OPTIONS_INIT;
    options.rank = 2;
    options.nranks = 3;
    check_results results = {.count = 1};
    assert_null(check_run_rank(&options, local_rank, results.reports));
    const check_finding finding = results.reports[0].ranks[2].findings[CHECK_DEVX];
    check_free(&results);
    return finding;
}

static void a_rank_that_does_not_know_its_place_examines_them_all(void **state)
{
    (void)state;
    setenv("WB_DEVICE", "cpu", 1);
    model_start(&(model_config){.adapters = 2, .profiles = {[1] = {.no_devx = true}}});
    boundary_install(false, false);
    assert_int_equal(devx_without_a_communicator(0).verdict, CHECK_PASS);
    assert_int_equal(devx_without_a_communicator(1).verdict, CHECK_FAIL);
    const check_finding finding = devx_without_a_communicator(CHECK_ANY_LOCAL_RANK);
    assert_int_equal(finding.verdict, CHECK_FAIL);
    assert_contains(finding.detail, "local rank 1: cannot open mlx5_1 for DEVX");
}

static void a_link_local_gid_passes_with_a_caveat(void **state)
{
    (void)state;
    start_model((model_profile){.roce = true, .gids = STRINGS("v2 ::ffff:169.254.0.1")});
    assert_true(passes_alone());
    assert_contains(printed, "IPv4), which is link-local and cannot cross a router");
}

static void no_gid_fails(void **state)
{
    (void)state;
    start_model((model_profile){.roce = true, .gids = STRINGS("v1 fe80::1")});
    assert_findings(NULL, "spfsssss", "give its interface an IP address");
}

static void no_devx_fails(void **state)
{
    (void)state;
    start_model((model_profile){.no_devx = true});
    assert_findings(NULL, "spppfpss", "firmware that allow DEVX");
    assert_false(passes_alone());
    assert_int_equal(count_of(printed, "queued, verbs  verified"), 2);
    setenv("WB_ENGINE", "verbs", 1);
    if (!passes_alone())
        fail_msg("%s", printed);
}

static void another_makers_adapter_passes_on_verbs_alone(void **state)
{
    (void)state;
    start_model((model_profile){0});
    verbs_driver_pose_as_another_maker(true);
    assert_findings(NULL, "spppspss", "");
    if (!passes_alone())
        fail_msg("%s", printed);
    assert_int_equal(count_of(printed, "queued, verbs  verified"), 2);
    setenv("WB_LINK_TIMEOUT_MS", "1000", 1);
    model_ignore_doorbells(0, 2);
    assert_false(passes_alone());
    assert_contains(printed, "the verbs engine cannot start: ");
}

static void an_adapter_that_no_rdma_engine_can_use_is_no_failure(void **state)
{
    (void)state;
    start_model((model_profile){.no_atomics = true});
    verbs_driver_pose_as_another_maker(true);
    if (!passes_alone())
        fail_msg("%s", printed);
    assert_contains(printed, "mlx5_0 lacks atomic operations");
}

static void no_dmabuf_and_no_peermem_fails(void **state)
{
    (void)state;
    start_model((model_profile){.no_dmabuf = true, .no_peermem = true});
    assert_findings(NULL, "sppppffp", "modprobe nvidia-peermem");
}

static void a_low_memlock_limit_fails(void **state)
{
    (void)state;
    start_model((model_profile){0});
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    assert_int_equal(syscall(SYS_capget, &header, sets), 0);
    sets[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    assert_int_equal(syscall(SYS_capset, &header, sets), 0);
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){32 << 10, limit.rlim_max}), 0);
    assert_findings(NULL, "sppfpppp", "ulimit -l unlimited");
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 << 20, limit.rlim_max}) != 0)
        skip(); /* the hard limit is below Linux's default */
    assert_findings(NULL, "sppppppp", "");
    setenv("WB_ENGINE", "fabric", 1);
    assert_findings(NULL, "sppfpppp", "ulimit -l unlimited");
    setenv("FI_PROVIDER", "tcp", 1);
    assert_findings(NULL, "sppppppp", "");
    unsetenv("FI_PROVIDER");
    unsetenv("WB_ENGINE");
    setrlimit(RLIMIT_MEMLOCK, &limit);
}

static void (*real_kernel)(const void *args);

/* Rank 0 gives the patterns' signals without the patterns. */
static void send_stale_data(const void *given)
{
    check_args args = *(const check_args *)given;
    if (args.task == CHECK_SEND_PATTERNS && args.peer == 1)
        args = (check_args){args.ctx, args.buffer, CHECK_ROUND_TRIPS, 1, 0, CHECK_PATTERNS};
    real_kernel(&args);
}

static void never_answer_rank_0(const void *given)
{
    const check_args *args = given;
    if (args->task != CHECK_RECEIVE || args->peer != 0)
        real_kernel(args);
}

static void assert_one_direction_fails(void (*kernel)(const void *args), const char *sentence)
{
    real_kernel = check_kernel.on_cpu;
    check_kernel.on_cpu = kernel;
    const bool passed = passes_alone();
    check_kernel.on_cpu = real_kernel;
    assert_false(passed);
    assert_int_equal(count_of(printed, sentence), 2);
    assert_contains(printed, "1    0  mapped         verified");
    assert_contains(printed, "1    0  queued, mlx5   verified");
}

static void wrong_data_fails_its_pair_alone(void **state)
{
    (void)state;
    start_model((model_profile){0});
    assert_one_direction_fails(send_stale_data, "fail: rank 1: wrong data in a message of");
}

static void silence_fails_its_pair_alone(void **state)
{
    (void)state;
    start_model((model_profile){0});
    setenv("WB_TIMEOUT_MS", "2000", 1);
    assert_one_direction_fails(never_answer_rank_0, "fail: rank 0: wb_wait with rank 1");
}

static char sources[4 << 20];
static size_t source_bytes;

/* Joins adjacent string literals, as the compiler does. */
static int add_source(const char *path, const struct stat *status, int kind)
{
    (void)status;
    FILE *file = kind == FTW_F ? fopen(path, "r") : NULL;
    if (!file)
        return 0;
    for (int c; (c = getc(file)) != EOF && source_bytes + 1 < sizeof sources;) {
        size_t at = source_bytes;
        while (c == '"' && at && isspace((unsigned char)sources[at - 1]))
            at--;
        if (c == '"' && at && at < source_bytes && sources[at - 1] == '"')
            source_bytes = at - 1;
        else
            sources[source_bytes++] = (char)c;
    }
    return fclose(file);
}

/* Tests run in the repository's root. */
static void the_manual_quotes_real_messages(void **state)
{
    (void)state;
    assert_int_equal(ftw("host", add_source, 8), 0);
    assert_int_equal(ftw("lib/moe", add_source, 8), 0);
    assert_int_equal(ftw("lib/python/warpbell/triton.py", add_source, 8), 0);
    FILE *page = fopen("docs/troubleshooting.md", "r");
    assert_non_null(page);
    int quoted = 0;
    for (char line[1024]; fgets(line, sizeof line, page);) {
        if (strncmp(line, "| `", 3) != 0 && line[0] != '`')
            continue;
        char *rest = line + (line[0] == '|');
        rest[strcspn(rest, "|")] = 0;
        for (const char *message; strsep(&rest, "`") && (message = strsep(&rest, "`")); quoted++)
            if (!strstr(sources, message))
                fail_msg("nothing in host/ or lib/ says \"%s\"", message);
    }
    fclose(page);
    assert_true(quoted >= 30);
}

#define MODEL_TEST(name) cmocka_unit_test_teardown(name, stop_model)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(alone_it_verifies_both_routes),
        cmocka_unit_test(bad_usage_and_settings_are_named),
        cmocka_unit_test(under_a_launcher_rank_0_prints),
        cmocka_unit_test(without_a_communicator_each_rank_prints),
        cmocka_unit_test(all_ranks_share_rank_0s_failure),
        cmocka_unit_test(it_runs_on_a_gpu),
        cmocka_unit_test(every_pair_meets_once),
        MODEL_TEST(a_sound_adapter_passes),
        MODEL_TEST(both_of_two_adapters_are_named),
        MODEL_TEST(a_step_down_still_fails),
        MODEL_TEST(ignored_doorbells_fail),
        MODEL_TEST(a_refused_queue_fails),
        MODEL_TEST(host_doorbells_that_were_asked_for_pass),
        MODEL_TEST(a_port_that_is_down_fails),
        MODEL_TEST(only_the_gpus_own_port_must_be_up),
        MODEL_TEST(a_rank_that_does_not_know_its_place_examines_them_all),
        MODEL_TEST(a_link_local_gid_passes_with_a_caveat),
        MODEL_TEST(no_gid_fails),
        MODEL_TEST(no_devx_fails),
        MODEL_TEST(another_makers_adapter_passes_on_verbs_alone),
        MODEL_TEST(an_adapter_that_no_rdma_engine_can_use_is_no_failure),
        MODEL_TEST(no_dmabuf_and_no_peermem_fails),
        MODEL_TEST(wrong_data_fails_its_pair_alone),
        MODEL_TEST(silence_fails_its_pair_alone),
        MODEL_TEST(a_low_memlock_limit_fails), /* last, as it drops a capability */
        cmocka_unit_test(the_manual_quotes_real_messages),
    };
    for (const char *const *name =
             STRINGS("WB_HCA", "NCCL_IB_HCA", "WB_GID_INDEX", "NCCL_IB_GID_INDEX");
         *name; name++)
        unsetenv(*name);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
