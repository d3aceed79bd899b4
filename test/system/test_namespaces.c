/* Six ranks on three hosts with only Ethernet, started as a launcher would, with no WB_ENGINE.
 * With arguments, this program is one of those ranks. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/network.h"
#include "support/pingpong_rank.h"
#include "support/worlds.h"

enum { RANKS = PINGPONG_RANKS, TIMEOUT_MS = 120000 };

/* Each rank's host. Ping-pong pairs rank 0 with 1, 2 with 3, and 4 with 5. */
static const char in_blocks[] = "001122", in_turn[] = "012012";

static command ranks[RANKS];
static bool running[RANKS];
static char this_program[PATH_MAX], pingpong[PATH_MAX], moe[PATH_MAX];
static char sysfs[PATH_MAX], sysfs_setting[PATH_MAX + 16];

/* The hosts show none of this machine's adapters. */
static int make_sysfs(void **state)
{
    (void)state;
    build_path(sysfs, "test/sysfs-XXXXXX");
    if (!mkdtemp(sysfs))
        return -1;
    snprintf(sysfs_setting, sizeof sysfs_setting, "SYSFS_PATH=%s", sysfs);
    return 0;
}

static int clean_up(void **state)
{
    (void)state;
    for (int rank = 0; rank < RANKS; rank++)
        if (running[rank])
            command_finish(&ranks[rank], 0);
    memset(running, 0, sizeof running);
    return command_run(&ranks[0], STRINGS("rm", "-r", sysfs), NULL, TIMEOUT_MS);
}

static void start_job(const char *hosts, const char *const *argv, const char *setting)
{
    skip_unless_libfabric();
    if (!PROXIES_IN_PROCESSES) {
        print_message("ThreadSanitizer cannot follow proxies in several processes.\n");
        skip();
    }
    network_create();
    for (int rank = 0; rank < RANKS; rank++) {
        char rank_setting[32];
        snprintf(rank_setting, sizeof rank_setting, "WB_RANK=%d", rank);
        static const char address[] = "WB_ADDRESS=" NETWORK_FIRST_HOST ":29400";
        network_start(hosts[rank] - '0', &ranks[rank], argv,
                      STRINGS(rank_setting, "WB_NRANKS=6", address, "WB_TOKEN=a secret of this job",
                              "WB_DEVICE=cpu", "WB_ENGINE", "WB_P2P", "WB_IFNAME",
                              "NCCL_SOCKET_IFNAME", "FI_PROVIDER", sysfs_setting, setting));
        running[rank] = true;
    }
}

static void assert_ranks_exit_with(int status, int timeout_ms)
{
    int wrong = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        running[rank] = false;
        if (command_finish(&ranks[rank], wrong ? 100 : timeout_ms) == status)
            continue;
        wrong++;
        print_error("rank %d ended with %d:\n%s%s", rank, ranks[rank].status, ranks[rank].out,
                    ranks[rank].err);
    }
    assert_int_equal(wrong, 0);
}

static void await_ranks(const char *word)
{
    for (int rank = 0; rank < RANKS; rank++)
        if (!command_await_output(&ranks[rank], word, TIMEOUT_MS / 2)) {
            assert_ranks_exit_with(0, 100);
            fail_msg("rank %d never said \"%s\"", rank, word);
        }
}

static void pingpong_passes_between_hosts(void **state)
{
    (void)state;
    start_job(in_turn, STRINGS(pingpong), NULL);
    assert_ranks_exit_with(0, TIMEOUT_MS);
    assert_contains(ranks[0].out, "route queued, engine fabric");
    assert_contains(ranks[0].out, "Every payload was right");
}

static void moe_passes_within_and_between_hosts(void **state)
{
    (void)state;
    start_job(in_blocks, STRINGS(moe), NULL);
    assert_ranks_exit_with(0, TIMEOUT_MS);
    assert_contains(ranks[0].out, "6 CPU ranks, route queued, engine fabric");
    assert_contains(ranks[0].out, "Every sum of 20 rounds was right");
}

static void hosts_with_adapters_do_not_drop_to_tcp_unasked(void **state)
{
    (void)state;
    char adapter[PATH_MAX + 64];
    snprintf(adapter, sizeof adapter, "%s/class/infiniband/broken_0", sysfs);
    assert_int_equal(command_run(&ranks[0], STRINGS("mkdir", "-p", adapter), NULL, TIMEOUT_MS), 0);
    start_job(in_blocks, STRINGS(moe), NULL);
    assert_ranks_exit_with(1, TIMEOUT_MS);
    for (int rank = 0; rank < RANKS; rank++)
        assert_contains(ranks[rank].err, "has RDMA adapters; WB_ENGINE=fabric allows that");
    start_job(in_blocks, STRINGS(moe), "WB_ENGINE=fabric");
    assert_ranks_exit_with(0, TIMEOUT_MS);
}

static void assert_others_outlive_a_cut(int host, bool heartbeats_tell)
{
    start_job(in_blocks,
              STRINGS(this_program, (char[]){(char)('0' + host), '\0'},
                      heartbeats_tell ? "loss" : "deadline"),
              heartbeats_tell ? "WB_HEARTBEAT_MS=300" : "WB_HEARTBEAT_MS=60000");
    await_ranks("playing");
    network_cut(host);
    await_ranks("finished");
    for (int rank = 0; rank < RANKS; rank++)
        kill(ranks[rank].pid, SIGUSR1);
    assert_ranks_exit_with(0, 15000);
}

static void a_cut_of_rank_0s_host_is_a_loss_and_other_pairs_finish(void **state)
{
    (void)state;
    assert_others_outlive_a_cut(0, true);
}

static void a_cut_that_no_heartbeat_has_shown_is_a_timeout_and_other_pairs_finish(void **state)
{
    (void)state;
    assert_others_outlive_a_cut(2, false);
}

int main(int argc, char **argv)
{
    if (argc == 3)
        return pingpong_rank_main(in_blocks, *argv[1] - '0', strcmp(argv[2], "loss") == 0);
    build_path(this_program, "test/test_namespaces");
    build_path(pingpong, "bin/pingpong");
    build_path(moe, "bin/moe");
#define TEST(name) cmocka_unit_test_setup_teardown(name, make_sysfs, clean_up)
    const struct CMUnitTest tests[] = {
        TEST(pingpong_passes_between_hosts), TEST(moe_passes_within_and_between_hosts),
        TEST(hosts_with_adapters_do_not_drop_to_tcp_unasked),
        TEST(a_cut_of_rank_0s_host_is_a_loss_and_other_pairs_finish),
        TEST(a_cut_that_no_heartbeat_has_shown_is_a_timeout_and_other_pairs_finish)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
