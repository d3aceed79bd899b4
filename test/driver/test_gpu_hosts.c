/* The library on hosts of 8 GPUs, which a stand-in driver shows it (driver/host.h). */
#include "support/worlds.h"

#ifdef WB_CUDA
#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/check.h"
#include "comm/flush_kernel.h"
#include "comm/probe.h"
#include "comm/stream_calls.h"
#include "driver/host.h"
#include "engine/proxy/copy_kernel.h"
#include "platform/cuda_driver.h"
#include "support/command.h"
#include "support/stderr_capture.h"

enum {
    RANKS = STAND_IN_GPUS,
    BYTES = 1001,
    SOURCE = 4096,
    INBOX = 8192,
    END = INBOX + RANKS * 1024
};

/* Strings have a digit for each rank, or a space for "unset". */
typedef struct cluster {
    const char *name;
    const char *gpus;    /* that the ranks must get */
    const char *islands; /* equal for ranks that must be mapped */
    const char *engine, *warning;
    const char *visible, *cgroups, *hosts, *pods, *channels;
    const char *labels;   /* WB_HOST_ID */
    const char *variable; /* NAME=value, on all ranks */
    bool is_domain, threads, is_exclusive;
    bool refuses_tensors; /* memory from cudaMalloc cannot be registered */
} cluster;

#define EACH "01234567"
#define TWO_HOSTS .gpus = "01230123", .hosts = "00001111"
#define RACK TWO_HOSTS, .is_domain = true
#define ALL_MAPPED .islands = "00000000", .engine = "none"
#define NONE_MAPPED .gpus = EACH, .islands = EACH
#define HOSTS_MAPPED .islands = "00001111", .engine = "fabric"

static const cluster clusters[] = {
    {.name = "nvlink", .gpus = EACH, ALL_MAPPED},
    {.name = "nvlink_between_threads", .gpus = EACH, ALL_MAPPED, .threads = true},
    {.name = "nvlink_with_one_visible_gpu", .gpus = EACH, ALL_MAPPED, .visible = EACH},
    {.name = "pcie", NONE_MAPPED, .engine = "copy", .variable = "STAND_IN_LINK=1"},
    {.name = "pcie_between_threads",
     NONE_MAPPED,
     .engine = "copy",
     .variable = "STAND_IN_LINK=1",
     .threads = true},
    {.name = "pcie_with_one_visible_gpu",
     NONE_MAPPED,
     .engine = "copy",
     .visible = EACH,
     .variable = "STAND_IN_LINK=1"},
    {.name = "pcie_in_exclusive_mode",
     NONE_MAPPED,
     .engine = "copy",
     .warning = "helper process cannot start",
     .variable = "STAND_IN_LINK=1",
     .is_exclusive = true},
    {.name = "no_peer_access", NONE_MAPPED, .engine = "fabric", .variable = "STAND_IN_LINK=2"},
    {.name = "mig_instances",
     NONE_MAPPED,
     .engine = "fabric",
     .visible = EACH,
     .variable = "STAND_IN_MIG=1"},
    {.name = "a_device_cgroup",
     NONE_MAPPED,
     .engine = "fabric",
     .warning = "--gres-flags=allow-task-sharing",
     .cgroups = EACH},
    {.name = "one_visible_gpu_and_no_nvml",
     NONE_MAPPED,
     .engine = "fabric",
     .warning = "no libnvidia-ml.so.1",
     .visible = EACH,
     .variable = "STAND_IN_NO_NVML=1"},
    {.name = "a_pod_for_each_gpu",
     NONE_MAPPED,
     .engine = "fabric",
     .warning = "give one pod",
     .cgroups = EACH,
     .pods = EACH},
    {.name = "two_hosts", TWO_HOSTS, HOSTS_MAPPED},
    {.name = "a_rack_with_imex", RACK, ALL_MAPPED, .channels = "00000000", .refuses_tensors = true},
    {.name = "a_rack_without_imex", RACK, HOSTS_MAPPED, .warning = "nvidia-imex"},
    {.name = "a_rack_with_one_rank_on_another_channel",
     RACK,
     HOSTS_MAPPED,
     .warning = "operation not permitted",
     .channels = "00000010"},
    {.name = "a_rack_with_one_rank_on_no_channel",
     RACK,
     HOSTS_MAPPED,
     .warning = "rank 5: cuMemCreate",
     .channels = "00000 00"},
    {.name = "a_rack_with_wb_mnnvl_off",
     RACK,
     HOSTS_MAPPED,
     .channels = "00000000",
     .variable = "WB_MNNVL=0"},
    {.name = "a_rack_with_nccl_mnnvl_off", RACK, HOSTS_MAPPED, .variable = "NCCL_MNNVL_ENABLE=0"},
    {.name = "a_rack_whose_hosts_have_labels",
     RACK,
     HOSTS_MAPPED,
     .channels = "00000000",
     .labels = "00001111"},
};

static void *driver;

/* A stand-in host has a kernel of its own, and a pod a network namespace. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
uint64_t __wrap_wb_kernel_id(void)
{
    return 100 + (uint64_t)stand_in_number("STAND_IN_HOST");
}

uint64_t __wrap_wb_machine_id(void)
{
    return 100 * __wrap_wb_kernel_id() + (uint64_t)stand_in_number("STAND_IN_POD");
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void set_digit(const char *variable, const char *digits, int rank)
{
    if (digits && digits[rank] != ' ')
        setenv(variable, (char[]){digits[rank], '\0'}, 1);
}

static void enter_host(const cluster *where, int rank)
{
    char process[16];
    snprintf(process, sizeof process, "%d", getpid());
    set_digit("CUDA_VISIBLE_DEVICES", where->visible, rank);
    set_digit("STAND_IN_CGROUP", where->cgroups, rank);
    set_digit("STAND_IN_HOST", where->hosts, rank);
    set_digit("STAND_IN_POD", where->pods, rank);
    set_digit("STAND_IN_IMEX", where->channels, rank);
    set_digit("WB_HOST_ID", where->labels, rank);
    set_digit("STAND_IN_DOMAIN", where->is_domain ? "1" : NULL, 0);
    if (where->is_exclusive)
        setenv("STAND_IN_EXCLUSIVE", process, 1);
}

static void exchange_with_all(world_rank *rank, wb_buffer buffer)
{
    char *own = wb_buffer_ptr(rank->comm, buffer), data[BYTES], wanted[BYTES];
    const size_t me = (size_t)rank->rank;
    memset(data, 'a' + rank->rank, BYTES);
    world_copy(rank, own + SOURCE, data, BYTES);
    for (int peer = 0; peer < RANKS; peer++)
        expect_ok(wb_stream_put_signal(
            rank->comm, peer, 0, (wb_location){buffer, INBOX + 1024 * me},
            (wb_location){buffer, SOURCE}, BYTES, (wb_location){buffer, 32 * me}, NULL));
    for (int peer = 0; peer < RANKS; peer++) {
        expect_ok(
            wb_stream_wait(rank->comm, peer, 0, (wb_location){buffer, 32 * (size_t)peer}, 1, NULL));
        expect_ok(wb_comm_status(rank->comm));
        memset(wanted, 'a' + peer, BYTES);
        world_copy(rank, data, own + INBOX + 1024 * (size_t)peer, BYTES);
        expect(memcmp(data, wanted, BYTES) == 0);
        /* A kernel's access is checked for its process, and a copy's for its very GPU. */
        if (wb_comm_route(rank->comm, peer) == WB_ROUTE_MAPPED)
            world_copy(rank, data, (char *)wb_buffer_peer_ptr(rank->comm, buffer, peer) + SOURCE,
                       BYTES);
        expect(memcmp(data, wanted, BYTES) == 0);
    }
    expect_ok(wb_comm_flush(rank->comm));
    expect_ok(wb_free(rank->comm, buffer));
}

static void exchange_in_both_memories(world_rank *rank, const cluster *where)
{
    wb_buffer buffer;
    expect_error(wb_alloc(rank->comm, 0, &buffer), WB_ERR_ARG, "0 bytes"); /* must do no harm */
    expect_ok(wb_alloc(rank->comm, END, &buffer));
    exchange_with_all(rank, buffer);
    CUdeviceptr tensor = 0;
    wb_comm_enter(rank->comm);
    expect(((__typeof__(&cuMemAlloc))dlsym(driver, "cuMemAlloc_v2"))(&tensor, END) == CUDA_SUCCESS);
    wb_comm_leave(rank->comm);
    if (where->refuses_tensors) {
        expect_error(wb_register(rank->comm, (void *)tensor, END, &buffer), WB_ERR_UNSUPPORTED,
                     "WB_MNNVL=0");
        return;
    }
    expect_ok(wb_register(rank->comm, (void *)tensor, END, &buffer));
    exchange_with_all(rank, buffer);
}

static void expect_findings(const world_rank *rank, const cluster *where)
{
    check_finding findings[CHECK_ITEMS] = {0};
    check_communicator(rank->comm, findings);
    const bool loses_nvlink = where->warning && !where->is_exclusive;
    expect(findings[CHECK_NVLINK].verdict == (loses_nvlink ? CHECK_FAIL : CHECK_PASS));
    expect(!loses_nvlink || strstr(findings[CHECK_NVLINK].detail, where->warning));
    expect(findings[CHECK_HELPER].verdict == (!rank->comm->engine   ? CHECK_SKIPPED
                                              : where->is_exclusive ? CHECK_FAIL
                                                                    : CHECK_PASS));
}

static void start_and_exchange(world_rank *rank)
{
    const cluster *where = rank->setup->arg;
    const bool listens = rank->rank == 0 && !where->threads;
    if (!where->threads)
        enter_host(where, rank->rank);
    if (where->variable && !where->threads)
        putenv((char *)where->variable);
    rank->options.device = WB_DEVICE_GPU;
    if (listens)
        capture_stderr();
    const wb_status status = wb_comm_create(&rank->options, &rank->comm);
    const char *said = listens ? release_stderr() : "";
    expect_ok(status);
    if (listens && (where->warning ? count_occurrences(said, where->warning) != 1
                                   : strstr(said, "NVLink") || strstr(said, "one GPU")))
        world_fail(__FILE__, __LINE__, "it said: %s", said);
    expect(strcmp(wb_comm_engine(rank->comm), where->engine) == 0);
    for (int peer = 0; peer < RANKS; peer++)
        expect((wb_comm_route(rank->comm, peer) == WB_ROUTE_MAPPED) ==
               (where->islands[peer] == where->islands[rank->rank]));
    expect_findings(rank, where);
    exchange_in_both_memories(rank, where);

    CUdevice current;
    const unsigned contexts = ((stand_in_contexts_fn *)dlsym(driver, "stand_in_contexts"))();
    expect(contexts == (where->threads ? 0xffu : 1u << (where->gpus[rank->rank] - '0')));
    expect(wb_cuda.cuCtxGetDevice(&current) == CUDA_ERROR_INVALID_CONTEXT);
}

/* In a child process, since threads' variables and contexts would stay. */
static void run_cluster(void **state)
{
    const cluster *where = *state;
    if (strcmp(where->engine, "fabric") == 0)
        skip_unless_libfabric();
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        if (where->variable && where->threads)
            putenv((char *)where->variable);
        const world setup = {.nranks = RANKS,
                             .processes = !where->threads,
                             .bare = true,
                             .channels = 1,
                             .arg = *state};
        const world_outcome outcome = world_run(&setup, start_and_exchange);
        fputs(outcome.failure, stderr);
        _exit(*outcome.failure != 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
}

static void expect_own_gpu(world_rank *rank)
{
    CUdevice current;
    expect_ok(WB_CUDA_CALL(cuCtxGetDevice, &current));
    expect(current == rank->rank % STAND_IN_GPUS && wb_comm_device(rank->comm) == current);
}

static void the_suites_spread_their_ranks_over_the_gpus(void **state)
{
    (void)state;
    assert_world((world){.nranks = STAND_IN_GPUS + 1, .gpu = true, .processes = true},
                 expect_own_gpu);
}

static void knock_without_a_device(world_rank *rank)
{
    wb_id invitation;
    wb_comm *newcomer;
    rank->options.max_ranks = 2;
    rank->options.device = WB_DEVICE_GPU;
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect_ok(wb_comm_invite(rank->comm, &invitation));
    wb_options options = rank->options;
    options.id = &invitation;
    options.rank = 1;
    expect_error(wb_comm_create(&options, &newcomer), WB_ERR_ARG, "which of 8 GPUs");
    options.device = 5;
    expect_ok(wb_comm_create(&options, &newcomer));
    expect(wb_comm_device(newcomer) == 5);
    expect_ok(wb_comm_destroy(newcomer));
}

static void a_newcomer_does_not_guess_its_gpu(void **state)
{
    (void)state;
    assert_world((world){.nranks = 1, .processes = true, .bare = true}, knock_without_a_device);
}

/* Once loaded by their paths, they are what the library finds by name. */
static int load_stand_ins(void **state)
{
    (void)state;
    char path[PATH_MAX];
    build_path(path, "test/driver/libcuda.so.1");
    driver = dlopen(path, RTLD_NOW);
    build_path(path, "test/driver/libnvidia-ml.so.1");
    if (!driver || !dlopen(path, RTLD_NOW))
        return -1;
    const wb_builtin_kernel *const kernels[] = {&wb_probe_kernel, &wb_flush_kernel,
                                                &wb_stream_kernel, &wb_copy_kernel};
    for (size_t i = 0; i < WB_COUNT(kernels); i++)
        ((stand_in_add_kernel_fn *)dlsym(driver, "stand_in_add_kernel"))(kernels[i]->image,
                                                                         kernels[i]->on_cpu);
    /* The stand-in hosts have all their GPUs, and none of this machine's adapters. */
    return unsetenv("CUDA_VISIBLE_DEVICES") || setenv("SYSFS_PATH", "/nonexistent", 1);
}

int main(void)
{
    struct CMUnitTest tests[WB_COUNT(clusters) + 2] = {
        cmocka_unit_test(a_newcomer_does_not_guess_its_gpu),
        cmocka_unit_test(the_suites_spread_their_ranks_over_the_gpus)};
    for (size_t i = 0; i < WB_COUNT(clusters); i++)
        tests[i + 2] =
            (struct CMUnitTest){clusters[i].name, run_cluster, NULL, NULL, (void *)&clusters[i]};
    return cmocka_run_group_tests(tests, load_stand_ins, NULL);
}
#else
static void needs_the_drivers_header(void **state)
{
    (void)state;
    print_message("The stand-in driver needs a build with CUDA.\n");
    skip();
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(needs_the_drivers_header)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#endif
