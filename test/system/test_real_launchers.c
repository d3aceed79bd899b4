/* Unchanged programs under real launchers, on this host. Each test skips without its launcher. */
#include "support/cmocka_all.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/command.h"

/* Words for a shell. */
#define OPEN_MPI                                                                                  \
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include " \
    "lo -H localhost -n 2"
#define MPICH "mpiexec.mpich -launcher fork -hosts 127.0.0.1 -iface lo -n 2"
#define TORCHRUN                                                                                \
    "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr " \
    "127.0.0.1 --no-python"

enum { TIMEOUT_MS = 120000 };

static command first, second;
static char scratch[] = "/tmp/warpbell-launchers-XXXXXX";

/* The script finds `argument` in $0. */
static void start(command *c, const char *script, const char *argument)
{
    command_start(c, STRINGS("sh", "-c", script, argument), NULL, NULL);
}

static void finish(command *c, const char *expected)
{
    if (command_finish(c, TIMEOUT_MS) != 0)
        fail_msg("status %d: %s%s", c->status, c->out, c->err);
    assert_contains(c->out, expected);
}

static void skip_without(const char *program)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    print_message("%s is left to the plain build\n", program);
    skip();
#else
    start(&first, "command -v \"$0\"", program);
    if (command_finish(&first, TIMEOUT_MS) != 0) {
        print_message("%s is not on PATH\n", program);
        skip();
    }
#endif
}

/* The first job's rank 0 waits for its rank 1 for as long as the whole second job takes. */
static void assert_two_jobs_pass(const char *held_job, const char *other_job,
                                 const char *other_argument)
{
    char gate[PATH_MAX];
    snprintf(gate, sizeof gate, "%s/gate", scratch);
    unlink(gate);
    start(&first, held_job,
          "if [ \"$RANK$OMPI_COMM_WORLD_RANK$PMI_RANK\" = 1 ]; then echo held;"
          " while [ -d \"$SCRATCH\" ] && [ ! -e \"$SCRATCH/gate\" ]; do sleep 0.02; done; fi;"
          "\"$BUILT/bin/pingpong\"; exit");
    const bool held = command_await_output(&first, "held", TIMEOUT_MS);
    start(&second, other_job, other_argument);
    command_await_output(&second, "CPU ranks", TIMEOUT_MS / 4);
    FILE *file = fopen(gate, "w");
    assert_non_null(file);
    fclose(file);
    command *const jobs[] = {&first, &second};
    for (int i = 0; i < 2; i++) {
        finish(jobs[i], "Every payload was right");
        /* Processes that took no notice of the launcher would each print a table. */
        assert_null(strstr(strstr(jobs[i]->out, "Every payload") + 1, "Every payload"));
    }
    assert_true(held);
}

static void two_pingpongs_pass_at_once_under_open_mpi(void **state)
{
    (void)state;
    skip_without("mpirun.openmpi");
    assert_two_jobs_pass(OPEN_MPI " sh -c \"$0\"", OPEN_MPI " \"$BUILT/bin/pingpong\"", "");
}

static void two_pingpongs_pass_at_once_under_mpich(void **state)
{
    (void)state;
    skip_without("mpiexec.mpich");
    assert_two_jobs_pass(MPICH " sh -c \"$0\"", MPICH " \"$BUILT/bin/pingpong\"", "");
}

static void two_pingpongs_pass_at_once_under_torchrun_and_one_restarts(void **state)
{
    (void)state;
    skip_without("torchrun");
    assert_two_jobs_pass(
        TORCHRUN " sh -c \"$0\"", TORCHRUN " --max-restarts 1 sh -c \"$0\"",
        "if [ $RANK.$TORCHELASTIC_RESTART_COUNT = 1.0 ]; then sleep 0.2; echo failing; exit 1; fi;"
        "exec \"$BUILT/bin/pingpong\"");
    assert_contains(second.out, "failing");
}

static void the_command_knows_that_it_is_launched(void **state)
{
    (void)state;
    skip_without("mpiexec.mpich");
    start(&first, MPICH " \"$BUILT/bin/warpbell\" info", "");
    finish(&first, "MPICH");
    start(&first, MPICH " \"$BUILT/bin/warpbell\" check --json", "");
    finish(&first, "\"passed\"");
    assert_null(strstr(strstr(first.out, "\"passed\"") + 1, "\"passed\""));
}

static void the_manuals_mpi_program_meets_by_its_allgather(void **state)
{
    (void)state;
    skip_without("mpicc.mpich");
    skip_without("mpiexec.mpich");
    start(&first,
          "sed -n '/^```c$/,/^```$/{/^```/!p}' docs/launching.md >\"$SCRATCH/mpi.c\" &&"
          " mpicc.mpich -Wall -Werror \"$SCRATCH/mpi.c\" -I\"$BUILT/include\" -L\"$BUILT/lib\""
          " -Wl,-rpath,\"$BUILT/lib\" -lwarpbell -o \"$SCRATCH/mpi\" &&"
          " UCX_TLS=self,sm WB_IFNAME=lo " MPICH " \"$SCRATCH/mpi\"",
          "");
    finish(&first, "rank 0 of 2");
    assert_contains(first.out, "rank 1 of 2");
}

static int make_scratch(void **state)
{
    (void)state;
    char built[PATH_MAX];
    return !mkdtemp(scratch) || setenv("SCRATCH", scratch, 1) || setenv("TMPDIR", scratch, 1) ||
           setenv("BUILT", build_path(built, "."), 1) || setenv("WB_DEVICE", "cpu", 1);
}

static int remove_scratch(void **state)
{
    (void)state;
    return command_run(&first, STRINGS("rm", "-rf", scratch), NULL, TIMEOUT_MS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_pingpongs_pass_at_once_under_open_mpi),
        cmocka_unit_test(two_pingpongs_pass_at_once_under_mpich),
        cmocka_unit_test(two_pingpongs_pass_at_once_under_torchrun_and_one_restarts),
        cmocka_unit_test(the_command_knows_that_it_is_launched),
        cmocka_unit_test(the_manuals_mpi_program_meets_by_its_allgather),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
