/* Launchers' variables in their documented forms. Only 127.0.0.1 is ever dialled. */
#include "support/cmocka_all.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "bootstrap/net.h"
#include "support/command.h"

#define TORCHRUN                                                                                \
    "TORCHELASTIC_RUN_ID=none", "RANK=5", "WORLD_SIZE=8", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=4", \
        "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"
#define OPEN_MPI                                                                        \
    "OMPI_COMM_WORLD_RANK=2", "OMPI_COMM_WORLD_SIZE=6", "OMPI_COMM_WORLD_LOCAL_RANK=2", \
        "OMPI_COMM_WORLD_LOCAL_SIZE=6", "PMIX_NAMESPACE=1939668993"
#define HYDRA "PMI_RANK=3", "PMI_SIZE=4", "MPI_LOCALRANKID=3", "MPI_LOCALNRANKS=4"
#define SBATCH                                                                 \
    "SLURM_JOB_ID=77", "SLURM_NTASKS=32", "SLURM_PROCID=0", "SLURM_LOCALID=0", \
        "SLURM_JOB_NODELIST=gpu[01-03,07]"
#define SRUN                                                                                   \
    SBATCH, "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=16", "SLURM_PROCID=9", "SLURM_LOCALID=1", \
        "SLURM_STEP_NODELIST=gpu[03,07]"

static wb_settings settings;
static char home[] = "/tmp/warpbell-home-XXXXXX";

/* Later entries win, and an empty value is as good as none. */
static void use_environment(const char *const *entries)
{
    clearenv();
    setenv("HOME", home, 1);
    for (; *entries; entries++) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entries, "="), *entries);
        setenv(name, strchr(*entries, '=') + 1, 1);
    }
}

static wb_status load(const char *const *entries)
{
    use_environment(entries);
    return wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings);
}

static void assert_rank(const char *const *entries, const char *origin, int rank, int nranks,
                        int local_rank)
{
    assert_int_equal(load(entries), WB_OK);
    assert_string_equal(wb_settings_describe(&settings, 1).origin_name, origin);
    assert_int_equal(settings.rank, rank);
    assert_int_equal(settings.nranks, nranks);
    assert_int_equal(settings.launch.local_rank, local_rank);
}

static wb_launch_root root_of(const char *const *entries)
{
    wb_launch_root root;
    assert_int_equal(load(entries), WB_OK);
    assert_int_equal(wb_launch_find_root(&settings.launch, &root), WB_OK);
    return root;
}

static wb_rendezvous rendezvous_of(const char *const *entries)
{
    wb_rendezvous rendezvous;
    assert_int_equal(load(entries), WB_OK);
    assert_int_equal(wb_rendezvous_find(&(wb_options)WB_OPTIONS_INIT, &settings, 0, &rendezvous),
                     WB_OK);
    return rendezvous;
}

static void host_lists_give_their_first_host(void **state)
{
    (void)state;
    static const struct {
        const char *text, *first;
        bool several;
    } lists[] = {{"gpu[01-03,07]", "gpu01", true},
                 {"gpu[07,01-03]", "gpu07", true},
                 {"gpu[098-101]", "gpu098", true},
                 {"gpu[7]", "gpu7", false},
                 {"gpu[7-7]", "gpu7", false},
                 {"gpu-a.example", "gpu-a.example", false},
                 {"login,gpu[1-2]", "login", true},
                 {"a[1,3],b[2-4]", "a1", true},
                 {"rack[0-1]_blade[08-15]", "rack0_blade08", true},
                 {"n[1-4]-ib", "n1-ib", true},
                 {"r[2]n[5]x", "r2n5x", false}};
    for (size_t i = 0; i < WB_COUNT(lists); i++) {
        wb_host_list list;
        assert_true(wb_host_list_parse(lists[i].text, &list));
        assert_string_equal(list.first, lists[i].first);
        assert_int_equal(list.has_several, lists[i].several);
    }
}

static void malformed_host_lists_are_refused(void **state)
{
    (void)state;
    char too_long[WB_HOST_NAME_BYTES + 1] = "";
    memset(too_long, 'a', WB_HOST_NAME_BYTES);
    wb_host_list list;
    const char *const bad[] = {
        "",       ",a",    "a,",   "a,,b", "a[",     "a[]", "a[1",  "a[1-]",
        "a[3-1]", "a[1,]", "a[x]", "a]",   "a[[1]]", "a b", "a,b[", "a[9999999999999999999]",
        too_long};
    for (size_t i = 0; i < WB_COUNT(bad); i++)
        if (wb_host_list_parse(bad[i], &list))
            fail_msg("\"%s\" was accepted", bad[i]);
}

static void the_innermost_launcher_gives_every_value(void **state)
{
    (void)state;
    assert_rank(STRINGS(SRUN, HYDRA, OPEN_MPI, TORCHRUN), "torchrun", 5, 8, 1);
    assert_rank(STRINGS(TORCHRUN, "TORCHELASTIC_RUN_ID="), "torchrun", 5, 8, 1);
    assert_rank(STRINGS(SRUN, HYDRA, OPEN_MPI), "Open MPI", 2, 6, 2);
    assert_rank(STRINGS(SRUN, OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_RANK="), "Open MPI", 2, 6, -1);
    assert_rank(STRINGS(SRUN, HYDRA), "MPICH", 3, 4, 3);
    assert_rank(STRINGS(SRUN), "Slurm", 9, 16, 1);
    assert_rank(STRINGS(SRUN, "SLURM_STEP_NUM_TASKS="), "Slurm", 9, 32, 1);
    assert_rank(STRINGS(SRUN, "PMI_RANK=9", "PMI_SIZE=16"), "Slurm", 9, 16, 1);
}

static void what_only_looks_like_a_launch_is_one_process(void **state)
{
    (void)state;
    assert_rank(STRINGS(SBATCH), "default", 0, 1, 0);
    assert_rank(STRINGS(SBATCH, "SLURM_STEP_ID=4294967290"), "default", 0, 1, 0);
    assert_rank(STRINGS(SBATCH, "SLURM_STEP_ID=-5"), "default", 0, 1, 0);
    assert_rank(STRINGS(TORCHRUN, "TORCHELASTIC_RUN_ID=", "LOCAL_RANK="), "default", 0, 1, 0);
}

static void an_explicit_rank_or_size_hides_the_launcher(void **state)
{
    (void)state;
    assert_rank(STRINGS(SRUN, "WB_NRANKS=1"), "environment", 0, 1, 0);
    assert_int_equal(load(STRINGS(SRUN, "WB_RANK=1")), WB_ERR_ARG);
    assert_contains(wb_last_error(), "neither WB_NRANKS");
    use_environment(STRINGS(TORCHRUN, "RANK=bad"));
    wb_options options = WB_OPTIONS_INIT;
    options.rank = 1;
    options.nranks = 2;
    assert_int_equal(wb_settings_load(&options, &settings), WB_OK);
    assert_null(settings.launch.launcher);
}

static void assert_refused(const char *const *entries, const char *cause, const char *cure)
{
    wb_launch_root root;
    assert_int_equal(load(entries) ? WB_ERR_ARG : wb_launch_find_root(&settings.launch, &root),
                     WB_ERR_ARG);
    assert_contains(wb_last_error(), cause);
    assert_contains(wb_last_error(), cure);
}

static void bad_and_partial_variables_are_named(void **state)
{
    (void)state;
    assert_refused(STRINGS(SRUN, TORCHRUN, "WORLD_SIZE="), "WORLD_SIZE is not set", "WB_NRANKS");
    assert_refused(STRINGS(HYDRA, "PMI_RANK=4"), "PMI_RANK is \"4\", not a number from 0 to 3",
                   "WB_RANK");
    assert_refused(STRINGS(SRUN, "SLURM_LOCALID=1x"), "SLURM_LOCALID is \"1x\"", "WB_RANK");
    assert_refused(STRINGS(TORCHRUN, "MASTER_ADDR="), "MASTER_ADDR is not set", "WB_ADDRESS");
    assert_refused(STRINGS(TORCHRUN, "MASTER_PORT=0"), "MASTER_PORT is \"0\"", "WB_ADDRESS");
    assert_refused(STRINGS(OPEN_MPI, "PMIX_NAMESPACE="), "PMIX_NAMESPACE", "WB_ADDRESS");
    assert_refused(STRINGS(SRUN, "SLURM_STEP_NODELIST=a[1"), "SLURM_STEP_NODELIST is \"a[1\"",
                   "WB_ADDRESS");
}

static void mpi_across_hosts_needs_an_address(void **state)
{
    (void)state;
    assert_refused(STRINGS(SRUN, OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=3"), "spans hosts",
                   "set WB_ADDRESS");
    assert_refused(STRINGS(HYDRA, "MPI_LOCALNRANKS=2"), "spans hosts", "set WB_ADDRESS");
    const wb_rendezvous rendezvous =
        rendezvous_of(STRINGS(HYDRA, "MPI_LOCALNRANKS=2", "WB_ADDRESS=127.0.0.1:7", "WB_TOKEN=a"));
    assert_string_equal(rendezvous.name, "127.0.0.1:7");
}

static void slurm_puts_rank_0_on_the_steps_first_host(void **state)
{
    (void)state;
    wb_launch_root root = root_of(STRINGS(SRUN));
    assert_string_equal(root.host, "gpu03");
    root = root_of(STRINGS(SRUN, "SLURM_STEP_NODELIST="));
    assert_string_equal(root.host, "gpu01");
    root = root_of(STRINGS(SRUN, "SLURM_STEP_NODELIST=gpu07"));
    assert_string_equal(root.host, "");
    assert_int_equal(root_of(STRINGS(SRUN, "SLURM_PROCID=0")).job, root.job);
    assert_int_not_equal(root_of(STRINGS(SRUN, "SLURM_STEP_ID=1")).job, root.job);
    assert_int_not_equal(root_of(STRINGS(SRUN, "SLURM_JOB_ID=78")).job, root.job);
}

static void ports_avoid_torchs_store_and_secrets_differ(void **state)
{
    (void)state;
    wb_rendezvous last = {0};
    for (int store = 20000; store < 29600; store++) {
        char entry[32];
        snprintf(entry, sizeof entry, "MASTER_PORT=%d", store);
        const wb_rendezvous rendezvous = rendezvous_of(STRINGS(TORCHRUN, entry));
        wb_address address;
        int count = 0;
        for (; wb_rendezvous_candidate(&rendezvous, count, &address); count++) {
            assert_in_range(ntohs(*wb_address_port(&address)), 20000, 28999);
            assert_int_not_equal(ntohs(*wb_address_port(&address)), store);
        }
        assert_int_equal(count, 4);
        assert_int_not_equal(rendezvous.secret.words[0], last.secret.words[0]);
        last = rendezvous;
    }
    assert_int_not_equal(rendezvous_of(STRINGS(TORCHRUN, "WB_TOKEN=a")).secret.words[0],
                         rendezvous_of(STRINGS(TORCHRUN)).secret.words[0]);
}

static bool create_communicators(int count)
{
    for (wb_comm *comm; count--; wb_comm_destroy(comm))
        if (wb_comm_create(NULL, &comm) != WB_OK || wb_comm_nranks(comm) != 2 ||
            wb_comm_barrier(comm) != WB_OK) {
            fprintf(stderr, "%s\n", wb_last_error());
            return false;
        }
    return true;
}

static void assert_two_ranks_meet(const char *rank_variable, int times)
{
    setenv("WB_DEVICE", "cpu", 1);
    setenv("WB_TIMEOUT_MS", "8000", 1);
    pid_t pids[2];
    for (int rank = 0; rank < 2; rank++) {
        setenv(rank_variable, rank ? "1" : "0", 1);
        pids[rank] = fork();
        if (pids[rank] == 0)
            _exit(!create_communicators(times));
    }
    int statuses[2] = {-1, -1};
    for (int rank = 0; rank < 2; rank++)
        assert_int_equal(waitpid(pids[rank], &statuses[rank], 0), pids[rank]);
    assert_int_equal(statuses[0] | statuses[1], 0);
}

static void a_slurm_step_on_one_host_makes_communicators_in_a_row(void **state)
{
    (void)state;
    char job[32];
    snprintf(job, sizeof job, "SLURM_JOB_ID=%d", getpid());
    use_environment(STRINGS(SRUN, job, "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NODELIST=gpu07"));
    assert_two_ranks_meet("SLURM_PROCID", 5);
}

/* Finds a run whose ports are all free, so that its ranks dial nothing but this test's sockets. */
static void hold_ports_of_a_run(int listeners[4])
{
    for (int attempt = 0; attempt < 100; attempt++) {
        char run[64];
        snprintf(run, sizeof run, "TORCHELASTIC_RUN_ID=%d.%d", getpid(), attempt);
        const wb_rendezvous rendezvous =
            rendezvous_of(STRINGS(TORCHRUN, run, "RANK=1", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=1"));
        wb_address address;
        int held = 0;
        while (held < 4 && wb_rendezvous_candidate(&rendezvous, held, &address) &&
               wb_socket_listen(&address, &listeners[held]) == WB_OK)
            held++;
        if (held == 4)
            return;
        while (held--)
            wb_socket_stop_listening(&listeners[held]);
    }
    fail_msg("no free ports");
}

static void ranks_across_hosts_pass_over_a_taken_port(void **state)
{
    (void)state;
    int listeners[4] = {-1, -1, -1, -1};
    hold_ports_of_a_run(listeners);
    for (int i = 1; i < 4; i++)
        wb_socket_stop_listening(&listeners[i]);
    assert_two_ranks_meet("RANK", 1);
    wb_socket_stop_listening(&listeners[0]);
    assert_two_ranks_meet("RANK", 3);
}

static int make_home(void **state)
{
    (void)state;
    return mkdtemp(home) ? 0 : -1;
}

static int remove_home(void **state)
{
    (void)state;
    return chdir(home) || remove(WB_KEY_FILE) || rmdir(home);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(host_lists_give_their_first_host),
        cmocka_unit_test(malformed_host_lists_are_refused),
        cmocka_unit_test(the_innermost_launcher_gives_every_value),
        cmocka_unit_test(what_only_looks_like_a_launch_is_one_process),
        cmocka_unit_test(an_explicit_rank_or_size_hides_the_launcher),
        cmocka_unit_test(bad_and_partial_variables_are_named),
        cmocka_unit_test(mpi_across_hosts_needs_an_address),
        cmocka_unit_test(slurm_puts_rank_0_on_the_steps_first_host),
        cmocka_unit_test(ports_avoid_torchs_store_and_secrets_differ),
        cmocka_unit_test(a_slurm_step_on_one_host_makes_communicators_in_a_row),
        cmocka_unit_test(ranks_across_hosts_pass_over_a_taken_port),
    };
    return cmocka_run_group_tests(tests, make_home, remove_home);
}
