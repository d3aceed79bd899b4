#include "support/cmocka_all.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/os.h"
#include "support/command.h"

enum { DEADLINE_MS = 20000 };

#define WARPBELL(...) STRINGS(warpbell, __VA_ARGS__)
#define TWO_RANKS(script) WARPBELL("run", "-n", "2", "sh", "-c", script)
#define MPS_RANK(script) WARPBELL("run", "-n", "1", "--mps", "sh", "-c", script)

static char warpbell[PATH_MAX], scratch[] = "/tmp/warpbell-test-XXXXXX";
static char scratch_variable[64], fake_path[64], fake_control[64];
static command job;

/* Its daemon takes a moment to leave after "quit", and reports being signalled. */
static const char fake_control_script[] =
    "#!/bin/sh\n"
    "cd \"$CUDA_MPS_PIPE_DIRECTORY\" || exit 9\n"
    "if [ \"$1\" != -d ]; then echo \"control: $(cat)\"; rm -f up; exit; fi\n"
    "echo \"folder=$PWD\"\n"
    "[ -z \"$FAIL_TO_START\" ] || exit 3\n"
    "[ -z \"$SLOW_TO_START\" ] || sleep 0.3\n"
    "touch up \"$CUDA_MPS_LOG_DIRECTORY/control.log\"\n"
    "(trap 'echo daemon signalled; exit' TERM; while [ -e up ]; do sleep 0.02; done) &\n";

static int set_up(void **state)
{
    (void)state;
    build_path(warpbell, "bin/warpbell");
    assert_non_null(mkdtemp(scratch));
    snprintf(scratch_variable, sizeof scratch_variable, "SCRATCH=%s", scratch);
    snprintf(fake_path, sizeof fake_path, "PATH=%s:/usr/bin:/bin", scratch);
    snprintf(fake_control, sizeof fake_control, "%s/nvidia-cuda-mps-control", scratch);
    const int fd = open(fake_control, O_WRONLY | O_CREAT, 0700);
    assert_true(dprintf(fd, "%s", fake_control_script) > 0);
    return close(fd);
}

static int tear_down(void **state)
{
    (void)state;
    return command_run(&job, STRINGS("rm", "-r", scratch), NULL, DEADLINE_MS);
}

static int run(const char *const *argv)
{
    return command_run(&job, argv, STRINGS(fake_path, scratch_variable), DEADLINE_MS);
}

static void start(const char *const *argv, const char *input)
{
    command_start(&job, argv, STRINGS(fake_path), input);
}

static void await(const char *text)
{
    if (!command_await_output(&job, text, DEADLINE_MS)) {
        command_finish(&job, 0);
        fail_msg("no \"%s\" in \"%s\"; stderr has \"%s\"", text, job.out, job.err);
    }
}

/* The rest of the output's line after `label`; valid until the next call. */
static const char *printed(const char *label)
{
    static char value[256];
    const char *found = strstr(job.out, label);
    assert_non_null(found);
    const char *rest = found ? found + strlen(label) : "";
    snprintf(value, sizeof value, "%.*s", (int)strcspn(rest, "\n"), rest);
    return value;
}

static bool vanishes(const char *path)
{
    const int64_t deadline = wb_now_ms() + DEADLINE_MS;
    while (access(path, F_OK) == 0 && wb_now_ms() < deadline)
        wb_sleep_us(2000);
    return access(path, F_OK) != 0;
}

static void help_version_and_bad_usage(void **state)
{
    (void)state;
    assert_int_equal(run(WARPBELL("--help")), 0);
    assert_contains(job.out, "  run ");
    assert_int_equal(run(WARPBELL("run", "--help")), 0);
    assert_contains(job.out, "--mps");
    char version[32];
    snprintf(version, sizeof version, "warpbell %d.%d.%d\n", WB_VERSION_MAJOR, WB_VERSION_MINOR,
             WB_VERSION_PATCH);
    assert_int_equal(run(WARPBELL("--version")), 0);
    assert_string_equal(job.out, version);

    const char *const *const mistakes[] = {
        STRINGS(warpbell),
        WARPBELL("walk"),
        WARPBELL("run", "true"),
        WARPBELL("run", "-n", "2"),
        WARPBELL("run", "-n", "0", "true"),
        WARPBELL("run", "-n", "2x", "true"),
        WARPBELL("run", "-n", "4294967297", "true"),
        WARPBELL("run", "-n", "1", "--fast", "true"),
    };
    for (size_t i = 0; i < WB_COUNT(mistakes); i++) {
        assert_int_equal(run(mistakes[i]), 2);
        assert_contains(job.err, "usage: warpbell");
    }
}

static void output_that_cannot_be_written_is_a_failure(void **state)
{
    (void)state;
    const char *const *lines =
        STRINGS("--help", "--version", "run --help", "info --help", "info", "check --help");
    for (; *lines; lines++) {
        assert_int_equal(run(STRINGS("sh", "-c", "\"$0\" $1 >/dev/full", warpbell, *lines)), 1);
        assert_contains(job.err, "cannot write the ");
    }
}

static void ranks_share_an_address_and_a_fresh_token(void **state)
{
    (void)state;
    const char *script = "echo \"$WB_RANK of $WB_NRANKS on $WB_IFNAME: $WB_TOKEN $WB_ADDRESS\"";
    assert_int_equal(run(TWO_RANKS(script)), 0);
    assert_string_equal(job.err, "");
    char first[256];
    snprintf(first, sizeof first, "%s", printed("0 of 2 on lo: "));
    assert_string_equal(first, printed("1 of 2 on lo: "));
    assert_int_equal(strspn(first, "0123456789abcdef"), 32);
    assert_contains(first, " 127.0.0.1:");
    assert_int_equal(run(TWO_RANKS(script)), 0);
    assert_memory_not_equal(first, printed("0 of 2 on lo: "), 32);
}

static void arguments_stay_as_typed(void **state)
{
    (void)state;
    assert_int_equal(run(WARPBELL("run", "-n1", "printf", "[%s]", "a b", "$HOME;*", "", "-n")), 0);
    assert_string_equal(job.out, "[a b][$HOME;*][][-n]");
}

static void the_port_is_held_for_rank_0(void **state)
{
    (void)state;
    start(TWO_RANKS("echo \"$WB_ADDRESS\"; exec sleep 60"), NULL);
    await("\n");
    const struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((uint16_t)strtol(printed("127.0.0.1:"), NULL, 10)),
        .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    const bool held = bind(fd, (const struct sockaddr *)&address, sizeof address) != 0;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    const bool usable =
        bind(fd, (const struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0;
    close(fd);
    kill(job.pid, SIGTERM);
    assert_int_equal(command_finish(&job, DEADLINE_MS), 128 + SIGTERM);
    assert_true(held);
    assert_true(usable);
}

static void a_command_that_cannot_run_gives_one_message(void **state)
{
    (void)state;
    assert_int_equal(run(WARPBELL("run", "-n", "4", "--", "-absent")), 127);
    assert_string_equal(job.err, "warpbell: cannot run -absent: No such file or directory\n");
    assert_int_equal(run(WARPBELL("run", "-n", "4", scratch)), 126);
}

static void the_first_failure_counts_and_others_may_explain(void **state)
{
    (void)state;
    const char *script = "cd $SCRATCH; if [ $WB_RANK = 1 ]; then echo $$ > pid; kill -9 $$; fi;"
                         "until [ -s pid ]; do sleep 0.01; done;"
                         "while kill -0 $(cat pid); do sleep 0.01; done; exit 5";
    assert_int_equal(run(TWO_RANKS(script)), 128 + SIGKILL);
    assert_contains(job.err, "rank 1 was killed by signal 9");
    assert_contains(job.err, "rank 0 exited with status 5");
}

static void a_failure_ends_stubborn_ranks_and_their_children(void **state)
{
    (void)state;
    const char *script = "cd $SCRATCH; if [ $WB_RANK = 1 ]; then"
                         "  until [ -e ready ]; do sleep 0.01; done; exit 7; fi;"
                         "(trap '' TERM; setsid sleep 60 & echo orphan=/proc/$!);"
                         "trap 'echo warned' TERM; echo rank=/proc/$$; touch ready;"
                         "while :; do sleep 1; done";
    assert_int_equal(run(TWO_RANKS(script)), 7);
    assert_contains(job.err, "rank 1 exited with status 7");
    assert_contains(job.out, "warned");
    assert_int_equal(access(printed("rank="), F_OK), -1);
    assert_int_equal(access(printed("orphan="), F_OK), -1);
}

static void signals_reach_every_rank(void **state)
{
    (void)state;
    const char *script = "for s in 1 2 3 10 12; do trap \"echo $WB_RANK got $s.\" $s; done;"
                         "trap 'exit 0' TERM; echo $WB_RANK up; while :; do sleep 0.02; done";
    start(TWO_RANKS(script), NULL);
    await("0 up");
    await("1 up");
    const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2};
    for (size_t i = 0; i < WB_COUNT(signals); i++) {
        kill(job.pid, signals[i]);
        for (int rank = 0; rank < 2; rank++) {
            char line[32];
            snprintf(line, sizeof line, "%d got %d.", rank, signals[i]);
            await(line);
        }
    }
    kill(job.pid, SIGTERM);
    assert_int_equal(command_finish(&job, DEADLINE_MS), 0);
}

static void rank_0_reads_the_terminal_and_ctrl_c_ends_the_job(void **state)
{
    (void)state;
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    assert_int_equal(unlockpt(terminal), 0);
    start(TWO_RANKS("read line; echo \"$WB_RANK read [$line]\"; read line; exec sleep 60"),
          ptsname(terminal));
    await("1 read []");
    assert_int_equal(write(terminal, "hello\n", 6), 6);
    await("0 read [hello]");
    assert_int_equal(write(terminal, "\003", 1), 1);
    assert_int_equal(command_finish(&job, DEADLINE_MS), 128 + SIGINT);
    close(terminal);
}

static void killing_the_launcher_leaves_nothing(void **state)
{
    (void)state;
    start(MPS_RANK("sleep 60 & echo rank=/proc/$$; echo child=/proc/$!; echo up.; wait"), NULL);
    await("up.");
    kill(job.pid, SIGKILL);
    await("control: quit");
    assert_int_equal(command_finish(&job, DEADLINE_MS), 128 + SIGKILL);
    assert_int_equal(access(printed("rank="), F_OK), -1);
    assert_int_equal(access(printed("child="), F_OK), -1);
    assert_true(vanishes(printed("folder=")));
}

static void assert_mps_is_gone(void)
{
    assert_contains(job.out, "control: quit\n");
    assert_null(strstr(job.out, "daemon signalled"));
    assert_int_equal(access(printed("folder="), F_OK), -1);
}

static void mps_lasts_as_long_as_the_job(void **state)
{
    (void)state;
    assert_int_equal(run(MPS_RANK("cd $CUDA_MPS_PIPE_DIRECTORY && stat -c mode=%a . && ls up")), 0);
    assert_string_equal(printed("mode="), "700");
    assert_string_equal(job.err, "");
    assert_mps_is_gone();

    assert_int_equal(run(MPS_RANK("exit 4")), 4);
    assert_mps_is_gone();

    start(MPS_RANK("echo up.; exec sleep 60"), NULL);
    await("up.");
    kill(job.pid, SIGHUP);
    assert_int_equal(command_finish(&job, DEADLINE_MS), 128 + SIGHUP);
    assert_mps_is_gone();
}

static void ctrl_c_while_mps_starts_is_not_lost(void **state)
{
    (void)state;
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    assert_int_equal(unlockpt(terminal), 0);
    command_start(&job, WARPBELL("run", "-n", "2", "--mps", "sleep", "60"),
                  STRINGS(fake_path, "SLOW_TO_START=1"), ptsname(terminal));
    await("folder=");
    assert_int_equal(write(terminal, "\003", 1), 1);
    assert_int_equal(command_finish(&job, DEADLINE_MS), 128 + SIGINT);
    close(terminal);
    assert_mps_is_gone();
}

static void no_rank_starts_without_mps(void **state)
{
    (void)state;
    const char *const *argv = WARPBELL("run", "-n", "1", "--mps", "/bin/echo", "started");
    assert_int_equal(command_run(&job, argv, STRINGS("PATH=/nonexistent"), DEADLINE_MS), 1);
    assert_contains(job.err, "--mps needs nvidia-cuda-mps-control");
    assert_string_equal(job.out, "");

    assert_int_equal(command_run(&job, argv, STRINGS(fake_path, "FAIL_TO_START=1"), DEADLINE_MS),
                     1);
    assert_contains(job.err, "cannot start MPS: nvidia-cuda-mps-control ended with status 3");
    assert_null(strstr(job.out, "started"));
    assert_mps_is_gone();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(help_version_and_bad_usage),
        cmocka_unit_test(output_that_cannot_be_written_is_a_failure),
        cmocka_unit_test(ranks_share_an_address_and_a_fresh_token),
        cmocka_unit_test(arguments_stay_as_typed),
        cmocka_unit_test(the_port_is_held_for_rank_0),
        cmocka_unit_test(a_command_that_cannot_run_gives_one_message),
        cmocka_unit_test(the_first_failure_counts_and_others_may_explain),
        cmocka_unit_test(a_failure_ends_stubborn_ranks_and_their_children),
        cmocka_unit_test(signals_reach_every_rank),
        cmocka_unit_test(rank_0_reads_the_terminal_and_ctrl_c_ends_the_job),
        cmocka_unit_test(killing_the_launcher_leaves_nothing),
        cmocka_unit_test(mps_lasts_as_long_as_the_job),
        cmocka_unit_test(ctrl_c_while_mps_starts_is_not_lost),
        cmocka_unit_test(no_rank_starts_without_mps),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
