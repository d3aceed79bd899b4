/* warpbell-moe-bench, run as a user would. Its times are not judged. */
#include "support/command.h"
#include "support/worlds.h"

enum { TIMEOUT_MS = 120000 };

static command run;
static char launcher[PATH_MAX], bench[PATH_MAX];

/* Later options beat this small shape. */
#define SMALL bench, "--experts", "8", "--top-k", "3", "--hidden", "272", "--tokens", "1,20"
#define TWO_RANKS(...) STRINGS(launcher, "run", "-n", "2", __VA_ARGS__)
#define ON_CPUS STRINGS("WB_DEVICE=cpu", "WB_P2P=1")

static void assert_checked(const char *const *argv, const char *const *settings)
{
    if (command_run(&run, argv, settings, TIMEOUT_MS) != 0)
        fail_msg("it ended with %d: %s", run.status, run.err);
    assert_contains(run.out, "Every row and every sum was right");
}

static void assert_refused(const char *const *argv, const char *words)
{
    assert_int_equal(command_run(&run, argv, ON_CPUS, TIMEOUT_MS), 2);
    assert_contains(run.err, words);
    assert_string_equal(run.out, "");
}

static void every_layout_and_format_is_checked(void **state)
{
    (void)state;
    for (const char *const *layout = STRINGS("by-expert", "by-rank", "padded"); *layout; layout++)
        for (const char *const *format = STRINGS("fp8", "bf16", "quantise"); *format; format++)
            assert_checked(TWO_RANKS(SMALL, "--layout", *layout, "--format", *format), ON_CPUS);
}

static void the_header_describes_the_job(void **state)
{
    (void)state;
    assert_checked(TWO_RANKS(SMALL, "--tokens", "300", "--in-place", "--skew", "1.5"), ON_CPUS);
    assert_contains(run.out, "ranks 2, hosts 1, GPUs 0");
    assert_contains(run.out, "2 mapped, 0 queued; engine none");
    assert_contains(run.out, "WARNING: 2 of 2 ranks run on CPUs");
    assert_contains(run.out, "--hidden 272 --layout by-expert --format fp8 --skew 1.5 --in-place");
    assert_contains(run.out, "\n    300 ");

    assert_checked(STRINGS(SMALL), ON_CPUS);
    assert_contains(run.out, "WARNING: a lone rank");
}

static void a_rank_may_get_no_rows(void **state)
{
    (void)state;
    assert_checked(TWO_RANKS(SMALL, "--skew", "2"), ON_CPUS);
}

static void queued_ranks_are_checked(void **state)
{
    (void)state;
    if (!PROXIES_IN_PROCESSES)
        skip();
    assert_checked(TWO_RANKS(SMALL), STRINGS("WB_DEVICE=cpu", "WB_P2P=0", "WB_ENGINE=copy"));
    assert_contains(run.out, "0 mapped, 2 queued; engine copy");
}

static void ranks_that_share_a_gpu_are_warned(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_checked(TWO_RANKS("--mps", SMALL, "--tokens", "1,300", "--in-place"),
                   STRINGS("WB_DEVICE=0", "WB_P2P=1"));
    assert_contains(run.out, "ranks 2, hosts 1, GPUs 1");
    assert_contains(run.out, "no wire and no NVLink");
}

static void help_lists_the_options(void **state)
{
    (void)state;
    assert_int_equal(command_run(&run, STRINGS(bench, "--help"), NULL, TIMEOUT_MS), 0);
    assert_contains(run.out, "--tokens N,...");
}

static void bad_arguments_are_named(void **state)
{
    (void)state;
    assert_refused(STRINGS(bench, "--fast"), "\"--fast\" is not an option");
    assert_refused(STRINGS(bench, "128"), "\"128\" is not an option");
    assert_refused(STRINGS(bench, "--hidden"), "--hidden needs a value");
    assert_refused(STRINGS(bench, "--hidden", "24"), "--hidden 24 is not a multiple of 16");
    assert_refused(STRINGS(bench, "--tokens", "1,4k"), "from 1 to 262144, not \"4k\"");
    assert_refused(STRINGS(bench, "--tokens", "1,"), "--tokens takes a whole number");
    assert_refused(STRINGS(bench, "--top-k", "33"), "--top-k takes a whole number from 1 to 32");
    assert_refused(STRINGS(bench, "--layout", "flat"), "by-rank or padded, not \"flat\"");
    assert_refused(STRINGS(bench, "--skew", "nan"), "--skew takes a number from 1 up");
}

static void a_shape_that_does_not_fit_the_job_is_named(void **state)
{
    (void)state;
    assert_refused(TWO_RANKS(bench, "--experts", "9"), "9 is not a multiple of the 2 ranks");
    assert_refused(TWO_RANKS(bench, "--experts", "4"), "--top-k 8 is more than the 4 experts");
    assert_refused(TWO_RANKS(bench, "--skew", "3"), "--skew 3 is more than the number of ranks");
    assert_refused(TWO_RANKS(bench, "--experts", "8", "--skew", "2"), "than its 4 experts");
}

int main(void)
{
    build_path(launcher, "bin/warpbell");
    build_path(bench, "bin/warpbell-moe-bench");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_and_format_is_checked),
        cmocka_unit_test(the_header_describes_the_job),
        cmocka_unit_test(a_rank_may_get_no_rows),
        cmocka_unit_test(queued_ranks_are_checked),
        cmocka_unit_test(ranks_that_share_a_gpu_are_warned),
        cmocka_unit_test(help_lists_the_options),
        cmocka_unit_test(bad_arguments_are_named),
        cmocka_unit_test(a_shape_that_does_not_fit_the_job_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
