/* Four ranks meet on three hosts whose networks mislead, with no setting but the job's secret.
 * With arguments, this program is one of those ranks. */
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/os.h"
#include "support/network.h"
#include "support/worlds.h"

enum { RANKS = 4, TIMEOUT_MS = 60000 };

static const char hosts[] = "0012";

static command ranks[RANKS];
static char this_program[PATH_MAX], folder[PATH_MAX];

static FILE *open_in_folder(const char *name, const char *mode)
{
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, mode);
}

/* The name "leader" resolves to what the file of that name holds, and no name reaches a server. */
__attribute__((visibility("default"))) int getaddrinfo(const char *name, const char *service,
                                                       const struct addrinfo *req,
                                                       struct addrinfo **pai)
{
    char address[64] = "";
    if (name && strcmp(name, "leader") == 0) {
        FILE *file = open_in_folder("leader", "r");
        name = file ? fgets(address, sizeof address, file) : NULL;
        if (file)
            fclose(file);
        if (!name)
            return EAI_NONAME;
    }
    return ((__typeof__(getaddrinfo) *)dlsym(RTLD_NEXT, "getaddrinfo"))(name, service, req, pai);
}

static void publish(const char *name, const void *bytes, size_t count)
{
    FILE *file = open_in_folder(name, "w");
    fwrite(bytes, 1, count, file);
    fclose(file);
}

static bool read_id(wb_id *id)
{
    FILE *file = open_in_folder("id", "r");
    const bool whole = file && fread(id, sizeof *id, 1, file) == 1;
    if (file)
        fclose(file);
    return whole;
}

/* Creation probes every link, so it shows that all pairs of ranks reach each other. */
static int rank_main(bool with_id)
{
    wb_options options = WB_OPTIONS_INIT;
    wb_comm *comm = NULL;
    wb_id id;
    const char *rank = getenv("RANK");
    if (with_id && rank && *rank == '0' && wb_id_create(&id) == WB_OK)
        publish("id", &id, sizeof id);
    for (int tries = 0; with_id && tries < TIMEOUT_MS && !read_id(&id); tries++)
        wb_sleep_us(1000);
    options.id = with_id ? &id : NULL;
    const bool met = wb_comm_create(&options, &comm) == WB_OK && wb_comm_barrier(comm) == WB_OK;
    if (!met)
        fprintf(stderr, "%s\n", wb_last_error());
    wb_comm_destroy(comm);
    return !met;
}

static int make_folder(void **state)
{
    (void)state;
    build_path(folder, "test/meeting-XXXXXX");
    return !mkdtemp(folder);
}

static int clean_up(void **state)
{
    (void)state;
    return command_run(&ranks[0], STRINGS("rm", "-r", folder), NULL, TIMEOUT_MS);
}

static void create_network(void)
{
    skip_unless_libfabric();
    if (!PROXIES_IN_PROCESSES)
        skip();
    network_create();
}

/* An interface that leads to no other host. `address` may use $1, the host's number. */
static void add_dead_ends(const char *name, const char *address)
{
    for (int host = 0; host < NETWORK_HOSTS; host++) {
        char script[512];
        snprintf(script, sizeof script,
                 "set -- %d; ip link add name %s up type veth peer name other-%s; "
                 "ip link set other-%s up; ip address add %s dev %s; "
                 "until ip link show %s | grep -q 'state UP'; do sleep 0.01; done",
                 host + 1, name, name, name, address, name, name);
        network_configure(host, script);
    }
}

/* As torchrun would start them. `masters` has each host's MASTER_ADDR. */
static void start_ranks(const char *way, const char *const *masters, const char *setting)
{
    for (int rank = 0; rank < RANKS; rank++) {
        char number[16], master[64], sysfs[PATH_MAX + 16];
        snprintf(number, sizeof number, "RANK=%d", rank);
        snprintf(master, sizeof master, "MASTER_ADDR=%s", masters[hosts[rank] - '0']);
        snprintf(sysfs, sizeof sysfs, "SYSFS_PATH=%s", folder);
        network_start(hosts[rank] - '0', &ranks[rank], STRINGS(this_program, way, folder),
                      STRINGS(number, master, sysfs, "WORLD_SIZE=4", "MASTER_PORT=29500",
                              "TORCHELASTIC_RUN_ID=none", "WB_TOKEN=a secret of this job",
                              "WB_DEVICE=cpu", "WB_IFNAME", "NCCL_SOCKET_IFNAME", "FI_PROVIDER",
                              setting));
    }
}

static void assert_ranks_exit_with(int status)
{
    int wrong = 0;
    for (int rank = 0; rank < RANKS; rank++)
        if (command_finish(&ranks[rank], wrong ? 100 : TIMEOUT_MS) != status) {
            wrong++;
            print_error("rank %d ended with %d:\n%s", rank, ranks[rank].status, ranks[rank].err);
        }
    assert_int_equal(wrong, 0);
}

#define EVERYWHERE(master) STRINGS(master, master, master)

static void an_id_finds_the_one_network_among_dead_ends(void **state)
{
    (void)state;
    create_network();
    add_dead_ends("ib0", "192.168.7.$1/24"); /* the first choice, on which nobody answers */
    add_dead_ends("ib1", "172.18.0.1/16");   /* the same on every host, like a bridge */
    add_dead_ends("usb0", "169.254.3.1/24");
    start_ranks("id", EVERYWHERE(""), NULL);
    assert_ranks_exit_with(0);
}

static void an_id_takes_a_network_that_all_hosts_share(void **state)
{
    (void)state;
    create_network();
    network_configure(0, "ip link add name ib0 up type veth peer name ib0 netns $HOST1; "
                         "ip address add 192.168.7.1/24 dev ib0");
    network_configure(1, "ip link set ib0 up; ip address add 192.168.7.2/24 dev ib0");
    network_configure(0, "until ip link show ib0 | grep -q 'state UP'; do sleep 0.01; done");
    start_ranks("id", EVERYWHERE(""), NULL);
    assert_ranks_exit_with(0);
}

static void a_rank_that_reaches_no_address_lists_them(void **state)
{
    (void)state;
    create_network();
    add_dead_ends("ib0", "192.168.7.$1/24");
    network_configure(2, "ip address flush dev eth0");
    start_ranks("id", EVERYWHERE(""), "WB_TIMEOUT_MS=2000");
    assert_ranks_exit_with(1);
    assert_contains(ranks[0].err, "rank 3, which never arrived");
    assert_contains(ranks[3].err, "tried 192.168.7.1:");
    assert_contains(ranks[3].err, ", 10.0.0.1:");
    assert_contains(ranks[3].err, "(Network is unreachable)");
}

static void each_host_may_spell_master_addr_in_its_own_way(void **state)
{
    (void)state;
    create_network();
    add_dead_ends("usb0", "169.254.3.1/24");
    for (const char *const *own = STRINGS("localhost", "127.0.1.1", "169.254.3.1"); *own; own++) {
        start_ranks("launcher", STRINGS(*own, NETWORK_FIRST_HOST, NETWORK_FIRST_HOST), NULL);
        assert_ranks_exit_with(0);
    }
}

static void a_filter_leaves_the_choice_among_what_it_allows(void **state)
{
    (void)state;
    create_network();
    add_dead_ends("ib0", "192.168.7.$1/24");
    start_ranks("launcher", EVERYWHERE(NETWORK_FIRST_HOST), "NCCL_SOCKET_IFNAME=^docker0,lo");
    assert_ranks_exit_with(0);
    network_configure(0, "ip address flush dev eth0; ip address add 10.50.0.1/32 dev eth0; "
                         "ip address add " NETWORK_FIRST_HOST "/24 dev eth0");
    start_ranks("id", EVERYWHERE(""), "NCCL_SOCKET_IFNAME=eth0");
    assert_ranks_exit_with(0);
}

static void a_name_that_resolves_amiss_is_shown_with_its_address(void **state)
{
    (void)state;
    create_network();
    publish("leader", "127.0.1.1", 9);
    start_ranks("launcher", EVERYWHERE("leader"), "WB_TIMEOUT_MS=600");
    assert_ranks_exit_with(1);
    assert_contains(ranks[3].err, "; tried 127.0.1.1:");
}

static void a_name_may_come_to_resolve_and_may_move(void **state)
{
    (void)state;
    create_network();
    start_ranks("launcher", STRINGS("localhost", "leader", "leader"), NULL);
    wb_sleep_us(1000000);
    publish("leader", "10.0.0.3", 8); /* a record that is out of date */
    wb_sleep_us(1000000);
    publish("leader", NETWORK_FIRST_HOST, 8);
    assert_ranks_exit_with(0);
}

static void a_name_that_never_resolves_is_named_with_its_variable(void **state)
{
    (void)state;
    create_network();
    start_ranks("launcher", EVERYWHERE("leader"), "WB_TIMEOUT_MS=600");
    assert_ranks_exit_with(1);
    assert_contains(ranks[1].err, "warning: trying again until WB_TIMEOUT_MS");
    assert_contains(ranks[1].err, "timed out: torchrun puts rank 0 on leader (MASTER_ADDR)");
}

static void a_master_addr_on_another_host_is_named(void **state)
{
    (void)state;
    create_network();
    start_ranks("launcher", EVERYWHERE("10.0.0.2"), "WB_TIMEOUT_MS=1000");
    assert_ranks_exit_with(1);
    assert_contains(ranks[0].err, "never arrived; MASTER_ADDR is not an address of rank 0's host");
    assert_contains(ranks[3].err, "the address is from MASTER_ADDR");
}

static void an_address_that_is_spelt_as_loopback_stays_private(void **state)
{
    (void)state;
    create_network();
    setenv("WB_TIMEOUT_MS", "1000", 1);
    start_ranks("launcher", EVERYWHERE(""), "WB_ADDRESS=localhost:29400");
    unsetenv("WB_TIMEOUT_MS");
    assert_ranks_exit_with(1);
    assert_contains(ranks[0].err, "no other host can reach the address in WB_ADDRESS");
}

static void a_filter_that_matches_nothing_is_named_as_it_was_set(void **state)
{
    (void)state;
    create_network();
    start_ranks("launcher", EVERYWHERE(NETWORK_FIRST_HOST), "NCCL_SOCKET_IFNAME=nosuch0");
    assert_ranks_exit_with(1);
    assert_contains(ranks[0].err, "matches NCCL_SOCKET_IFNAME=\"nosuch0\"");
}

int main(int argc, char **argv)
{
    if (argc == 3) {
        snprintf(folder, sizeof folder, "%s", argv[2]);
        return rank_main(strcmp(argv[1], "id") == 0);
    }
    build_path(this_program, "test/test_meeting_networks");
#define TEST(name) cmocka_unit_test_setup_teardown(name, make_folder, clean_up)
    const struct CMUnitTest tests[] = {TEST(an_id_finds_the_one_network_among_dead_ends),
                                       TEST(an_id_takes_a_network_that_all_hosts_share),
                                       TEST(a_rank_that_reaches_no_address_lists_them),
                                       TEST(each_host_may_spell_master_addr_in_its_own_way),
                                       TEST(a_filter_leaves_the_choice_among_what_it_allows),
                                       TEST(a_name_that_resolves_amiss_is_shown_with_its_address),
                                       TEST(a_name_may_come_to_resolve_and_may_move),
                                       TEST(a_name_that_never_resolves_is_named_with_its_variable),
                                       TEST(a_master_addr_on_another_host_is_named),
                                       TEST(an_address_that_is_spelt_as_loopback_stays_private),
                                       TEST(a_filter_that_matches_nothing_is_named_as_it_was_set)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
