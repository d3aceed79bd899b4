/* Tries, with the engines' own functions, each thing that an adapter's engine needs of a host. */
#include <linux/capability.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <warpbell/impl/wqe.h>

#include "cli/check.h"
#include "engine/fabric/pool_sizes.h"
#include "engine/mlx5/queue_memory.h"
#include "engine/mlx5/uar.h"
#include "engine/verbs/device.h"
#include "platform/gpu_list.h"
#include "rdma/registration.h"

enum {
    TRIAL_BYTES = 64 << 10,
    PINNED_BESIDE_QUEUES = 4 << 20, /* an allowance for libmlx5 and for our buffers */
    PINNED_BY_A_PROVIDER = 56 << 20 /* ofi_rxm's pools grow by over 16 MiB at a time */
};

/* Returns whether it is a pass. */
static WB_PRINTF(3) bool find(check_finding *finding, check_verdict verdict, const char *format,
                              ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(finding->detail, sizeof finding->detail, format, args);
    va_end(args);
    finding->verdict = verdict;
    return verdict == CHECK_PASS;
}

static bool fail(check_finding *finding)
{
    return find(finding, CHECK_FAIL, "%s", wb_last_error());
}

static bool skip_from(check_finding *findings, check_item first, const char *reason)
{
    for (int item = first; item < CHECK_ITEMS; item++)
        find(&findings[item], CHECK_SKIPPED, "%s", reason);
    return false;
}

static bool try_driver(const wb_settings *settings, const wb_platform *platform,
                       check_finding *finding)
{
    if (settings->device == WB_DEVICE_CPU)
        return find(finding, CHECK_SKIPPED, "WB_DEVICE asks for a CPU rank");
    wb_gpu_list list;
    const wb_status status = wb_gpu_list_read(&list);
    if (status == WB_ERR_UNSUPPORTED)
        return find(finding, CHECK_SKIPPED, "%s", wb_last_error());
    if (status != WB_OK)
        return find(finding, CHECK_FAIL,
                    "%s; install a driver for CUDA 12.3 or later whose libcuda matches its kernel "
                    "module, and give this process /dev/nvidia*",
                    wb_last_error());
    if (!wb_platform_is_gpu(platform))
        return find(finding, CHECK_FAIL,
                    "the driver works, but this rank got no GPU; WB_DEVICE must name a free one of "
                    "compute capability 8.0 or later");
    return find(finding, CHECK_PASS, "CUDA %d.%d, %s", list.driver_version / 1000,
                list.driver_version % 1000 / 10, list.gpus[platform->device].name);
}

static bool lacks_gid(const wb_listed_port *listed)
{
    return listed->verdict == WB_PORT_NO_GID || listed->verdict == WB_PORT_BAD_GID_INDEX;
}

/* The last error says what is wrong with each port. */
static bool blame_ports(const wb_port_list *list, bool mlx5, check_finding *findings)
{
    const wb_listed_port *active = NULL;
    bool has_adapter = false;
    for (int i = 0; i < list->count; i++) {
        const bool eligible = list->ports[i].mlx5 || !mlx5;
        has_adapter |= eligible;
        if (!active && eligible && lacks_gid(&list->ports[i]))
            active = &list->ports[i];
    }
    skip_from(findings, CHECK_PORT, has_adapter ? "needs a usable port" : wb_last_error());
    if (active)
        find(&findings[CHECK_PORT], CHECK_PASS, "%s:%d is active", active->port.adapter,
             active->port.number);
    return has_adapter && fail(&findings[active ? CHECK_GID : CHECK_PORT]);
}

/* A spare port that is down is normal, but a GPU that has lost its own is slow. */
static void blame_nearer_port(const wb_port_list *list, bool mlx5, const wb_listed_port *chosen,
                              const char *pci, check_finding *findings)
{
    const wb_place gpu = wb_place_of_pci(pci);
    for (wb_listed_port *listed = list->ports; listed < list->ports + list->count; listed++) {
        if ((mlx5 && !listed->mlx5) || listed->verdict == WB_PORT_USABLE ||
            listed->verdict == WB_PORT_FILTERED ||
            wb_distance_between(&gpu, &listed->place) >= wb_distance_between(&gpu, &chosen->place))
            continue;
        wb_port_list_explain(&(wb_port_list){1, listed}, mlx5);
        find(&findings[lacks_gid(listed) ? CHECK_GID : CHECK_PORT], CHECK_FAIL,
             "%s:%d stands in, since nearer to the GPU %s", chosen->port.adapter,
             chosen->port.number, wb_last_error());
        return;
    }
}

static bool choose_port(const wb_port_list *list, bool mlx5, const char *pci, int local_rank,
                        check_finding *findings, wb_port *port)
{
    const wb_listed_port *chosen = NULL;
    if (mlx5 && list->count && wb_mlx5_load() != WB_OK) {
        skip_from(findings, CHECK_PORT, "needs libmlx5");
        return fail(&findings[CHECK_PORT]);
    }
    if (wb_port_for(list, mlx5, pci, local_rank, &chosen) != WB_OK)
        return blame_ports(list, mlx5, findings);
    *port = chosen->port;
    find(&findings[CHECK_PORT], CHECK_PASS, "%s:%d is active, %g Gb/s, MTU %d", port->adapter,
         port->number, chosen->megabits / 1000.0, 128 << port->address.mtu);
    find(&findings[CHECK_GID], CHECK_PASS, "index %d (%s)%s", port->gid_index,
         wb_gid_kind_name(chosen->port.address.gid_kind),
         wb_gid_caveat(port->address.gid_kind, port->foreign_gid));
    blame_nearer_port(list, mlx5, chosen, pci, findings);
    return true;
}

static bool try_port(const wb_settings *settings, const char *pci, int local_rank,
                     check_finding *findings, wb_port *port, bool *mlx5)
{
    wb_port_list list;
    const bool listed = wb_port_list_read(settings, false, &list) == WB_OK;
    *mlx5 = wb_expects_mlx5(settings, &list);
    const bool found = listed ? choose_port(&list, *mlx5, pci, local_rank, findings, port)
                              : skip_from(findings, CHECK_PORT, wb_last_error());
    wb_port_list_free(&list);
    return found;
}

static bool may_exceed_memlock(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    return syscall(SYS_capget, &header, sets) == 0 && sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK);
}

static size_t most_pinned_bytes(const wb_settings *settings)
{
    const size_t peers = (size_t)settings->nranks - 1;
    const char *provider = getenv("FI_PROVIDER");
    if (settings->engine == WB_ENGINE_FABRIC && !(provider && strcmp(provider, "tcp") == 0)) {
        const wb_pool_sizes pools = wb_pool_sizes_for(peers);
        return (2 * pools.sends + pools.receives) * WB_EAGER_MSG_BYTES + PINNED_BY_A_PROVIDER;
    }
    /* The worst case: a ring and a CQ in host memory for every channel to every peer. */
    const size_t queues = peers * (size_t)settings->channels;
    return queues * ((size_t)settings->queue_depth * WBI_WQE_BYTES + WB_UMEM_PAGE) +
           PINNED_BESIDE_QUEUES;
}

static bool try_memlock(const wb_settings *settings, check_finding *finding)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        return find(finding, CHECK_PASS, "unlimited");
    if (may_exceed_memlock())
        return find(finding, CHECK_PASS, "lifted by CAP_IPC_LOCK");
    const size_t needed = most_pinned_bytes(settings);
    const bool enough = limit.rlim_cur >= needed;
    return find(finding, enough ? CHECK_PASS : CHECK_FAIL,
                "%zu KiB, and this job may pin %zu KiB a rank%s", (size_t)limit.rlim_cur >> 10,
                needed >> 10,
                enough ? ""
                       : "; raise it with `ulimit -l unlimited`, or a container's with "
                         "`--ulimit memlock=-1`");
}

static wb_status offer_no_dmabuf(const wb_platform *platform, void *pages, size_t bytes, int *fd)
{
    (void)platform, (void)pages, (void)bytes, (void)fd;
    return wb_fail(WB_ERR_UNSUPPORTED, "not tried");
}

static bool registers(const wb_domain *domain, const wb_platform *platform,
                      const wb_mapping *mapping)
{
    struct ibv_mr *region;
    if (wb_register_buffer(domain, platform, mapping->base, mapping->bytes, &region) != WB_OK)
        return false;
    wb_verbs.ibv_dereg_mr(region);
    return true;
}

static bool pass_memory(check_finding *finding, const wb_platform *platform, bool as_dmabuf)
{
    const bool gpu = wb_platform_is_gpu(platform);
    return find(finding, CHECK_PASS, "%s memory registers %s%s", gpu ? "GPU" : "a CPU rank's",
                as_dmabuf ? "as a dma-buf" : "by address",
                gpu && !as_dmabuf ? " (nvidia-peermem)" : "");
}

static bool try_data_memory(const wb_domain *domain, const wb_platform *platform,
                            check_finding *finding)
{
    wb_memory *memory;
    if (wb_memory_create(platform, TRIAL_BYTES, &memory) != WB_OK)
        return fail(finding);
    /* The engine does not say which way it took, so the second way is tried by itself. */
    wb_platform_ops ops = *platform->ops;
    wb_platform by_address = *platform;
    ops.export_dmabuf = offer_no_dmabuf;
    by_address.ops = &ops;
    const bool passed =
        registers(domain, platform, &memory->mapping)
            ? pass_memory(finding, platform, !registers(domain, &by_address, &memory->mapping))
            : fail(finding);
    wb_memory_release(memory);
    return passed;
}

static bool try_queue_memory(const wb_adapter *adapter, const wb_platform *platform,
                             check_finding *finding)
{
    wb_queue_memory memory;
    if (wb_queue_memory_create(&memory, adapter, platform, TRIAL_BYTES, false) != WB_OK)
        return fail(finding);
    const bool as_dmabuf = memory.as_dmabuf;
    wb_queue_memory_destroy(&memory, platform);
    return pass_memory(finding, platform, as_dmabuf);
}

static void try_doorbell(const wb_adapter *adapter, const wb_platform *platform,
                         check_finding *finding)
{
    wb_uars uars = {0};
    if (wb_uars_allocate(&uars, adapter, 1) == WB_OK && wb_uars_map(&uars, platform) == WB_OK)
        find(finding, CHECK_PASS, "%s maps a %s page",
             wb_platform_is_gpu(platform) ? "the GPU" : "a CPU rank", uars.kind);
    else
        fail(finding);
    wb_uars_free(&uars, platform);
}

/* An adapter of a kind that the verbs engine cannot use has nothing to cure. */
static void try_verbs(const wb_port *port, const wb_platform *platform, check_finding *finding)
{
    wb_verbs_device device = {0};
    const wb_status status = wb_verbs_device_open(&device, port);
    if (status == WB_OK)
        try_data_memory(&device.domain, platform, finding);
    else
        find(finding, status == WB_ERR_UNSUPPORTED ? CHECK_SKIPPED : CHECK_FAIL, "%s",
             wb_last_error());
    wb_verbs_device_close(&device);
}

static void try_adapter(const wb_port *port, const wb_platform *platform, check_finding *findings)
{
    wb_adapter adapter = {0};
    if (wb_adapter_open(&adapter, port) == WB_OK) {
        find(&findings[CHECK_DEVX], CHECK_PASS, "the adapter takes our commands");
        try_data_memory(&adapter.domain, platform, &findings[CHECK_DATA_MEMORY]);
        try_queue_memory(&adapter, platform, &findings[CHECK_QUEUE_MEMORY]);
        try_doorbell(&adapter, platform, &findings[CHECK_DOORBELL]);
    } else {
        skip_from(findings, CHECK_DEVX, "needs DEVX");
        fail(&findings[CHECK_DEVX]);
        try_verbs(port, platform, &findings[CHECK_DATA_MEMORY]);
    }
    wb_adapter_close(&adapter);
}

static void try_all(const wb_settings *of_host, const wb_platform *platform, int local_rank,
                    check_finding findings[CHECK_ITEMS])
{
    wb_settings of_rank = *of_host;
    const wb_settings *settings = &of_rank;
    wb_settings_for_local_rank(&of_rank, local_rank);
    wb_platform own = wb_cpu_platform();
    if (!platform) { /* if this fails, `own` is the CPU and try_driver says so */
        wb_platform_open(settings->device, local_rank, &own);
        platform = &own;
    }
    platform->ops->enter(platform);
    try_driver(settings, platform, &findings[CHECK_DRIVER]);
    skip_from(findings, CHECK_NVLINK, "needs a communicator of GPU ranks");
    wb_port port;
    bool mlx5;
    if (try_port(settings, platform->gpu.pci, local_rank, findings, &port, &mlx5)) {
        try_memlock(settings, &findings[CHECK_MEMLOCK]);
        if (mlx5) {
            try_adapter(&port, platform, findings);
        } else {
            skip_from(findings, CHECK_DEVX, "only the mlx5 engine needs it");
            try_verbs(&port, platform, &findings[CHECK_DATA_MEMORY]);
        }
    }
    platform->ops->leave(platform);
    own.ops->close(&own);
}

/* Local ranks take the GPUs in turn, and CPU ranks the ports. */
static int count_local_ranks(const wb_settings *settings)
{
    wb_gpu_list gpus;
    if (settings->device != WB_DEVICE_CPU && wb_gpu_list_read(&gpus) == WB_OK && gpus.count)
        return settings->device == WB_DEVICE_AUTO ? gpus.count : 1;
    wb_port_list ports;
    const int count = wb_port_list_read(settings, false, &ports) == WB_OK ? ports.count : 0;
    wb_port_list_free(&ports);
    return count;
}

void check_communicator(const wb_comm *comm, check_finding findings[CHECK_ITEMS])
{
    const wb_job *job = &comm->job;
    const wb_helper *helper = comm->engine ? comm->engine->helper : NULL;
    if (!wb_platform_is_gpu(&job->platform))
        return;
    bool has_other_gpu = false;
    for (int peer = 0; peer < job->nranks; peer++)
        has_other_gpu |= job->cluster.facts[peer].is_gpu &&
                         memcmp(job->cluster.facts[peer].gpu.uuid, job->platform.gpu.uuid,
                                sizeof job->platform.gpu.uuid) != 0;
    if (!has_other_gpu)
        find(&findings[CHECK_NVLINK], CHECK_SKIPPED,
             "no rank has another GPU; start the check as the job is started");
    else
        find(&findings[CHECK_NVLINK], *job->lost_nvlink ? CHECK_FAIL : CHECK_PASS, "%s",
             *job->lost_nvlink ? job->lost_nvlink
                               : "nothing keeps these ranks' GPUs from using their links");
    if (!helper || !job->settings.helper)
        find(&findings[CHECK_HELPER], CHECK_SKIPPED, "this rank uses none");
    else if (helper->has_process)
        find(&findings[CHECK_HELPER], CHECK_PASS, "it makes the proxy's copies");
    else
        find(&findings[CHECK_HELPER], CHECK_FAIL,
             "there is none, so CUDA calls can stall the proxy; the start-up warning says why");
}

void check_prerequisites(const wb_settings *settings, const wb_platform *platform, int local_rank,
                         check_finding findings[CHECK_ITEMS])
{
    const bool known = local_rank != CHECK_ANY_LOCAL_RANK;
    try_all(settings, platform, known ? local_rank : 0, findings);
    const int count = known ? 1 : count_local_ranks(settings);
    for (int other = 1; other < count; other++) {
        check_finding its[CHECK_ITEMS];
        try_all(settings, platform, other, its);
        for (int item = 0; item < CHECK_ITEMS; item++)
            if (its[item].verdict == CHECK_FAIL && findings[item].verdict != CHECK_FAIL)
                find(&findings[item], CHECK_FAIL, "as this host's local rank %d: %s", other,
                     its[item].detail);
    }
}
