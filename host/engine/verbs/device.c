#include "engine/verbs/device.h"

#include "base/error.h"

enum { MOST_READS = 128 }; /* a QP's attribute has 8 bits */

static int smaller(int a, int b)
{
    return a < b ? a : b;
}

/* Some Mellanox firmware gives every memory key relaxed ordering, and older kernels do not say so
 * by refusing a strict one. */
static bool may_relax_keys(const struct ibv_device_attr *limits)
{
    enum { MELLANOX_OUI = 0x02c9, MELLANOX_PCI_VENDOR = 0x15b3 };
    return limits->vendor_id == MELLANOX_OUI || limits->vendor_id == MELLANOX_PCI_VENDOR;
}

static wb_status read_limits(wb_verbs_device *device)
{
    const char *name = device->port.adapter;
    struct ibv_device_attr limits = {0};
    struct ibv_port_attr port;
    int error = wb_verbs.ibv_query_device(device->context, &limits);
    if (!error)
        error = wb_verbs_query_port(device->context, device->port.number, &port);
    if (error)
        return wb_fail_errno(error, "cannot query %s", name);
    const char *missing =
        limits.atomic_cap == IBV_ATOMIC_NONE ? "atomic operations"
        : device->context->device->transport_type != IBV_TRANSPORT_IB
            ? "InfiniBand's transport (it is neither InfiniBand nor RoCE)"
        : limits.max_qp_rd_atom < 1 || limits.max_qp_init_rd_atom < 1 ? "RDMA reads"
        : limits.max_qp_wr < 1 || limits.max_cqe < 1 || port.max_msg_sz < sizeof(uint64_t)
            ? "usable send queues"
            : NULL;
    if (missing)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "%s lacks %s; choose another adapter with WB_HCA, or another engine", name,
                       missing);
    device->rank_info =
        (wb_verbs_rank_info){.address = device->port.address,
                             .reads_served = (uint8_t)smaller(limits.max_qp_rd_atom, MOST_READS),
                             .relaxed_keys = may_relax_keys(&limits),
                             .max_message = port.max_msg_sz};
    device->reads_issued = (uint8_t)smaller(limits.max_qp_init_rd_atom, MOST_READS);
    device->max_queue = (uint32_t)smaller(limits.max_qp_wr, limits.max_cqe);
    device->max_queue_pairs = smaller(limits.max_qp, limits.max_cq);
    return WB_OK;
}

static int try_to_make_key(const wb_domain *domain)
{
    uint64_t word;
    struct ibv_mr *region =
        wb_verbs.ibv_reg_mr_iova2(domain->pd, &word, sizeof word, (uint64_t)&word,
                                  IBV_ACCESS_LOCAL_WRITE | wb_domain_ordering(domain));
    return region ? wb_verbs.ibv_dereg_mr(region) : errno;
}

/* No query says that an adapter has only relaxed keys. Any other failure is left to the first real
 * registration, which has advice for it. */
static void learn_key_ordering(wb_verbs_device *device)
{
    const int error = try_to_make_key(&device->domain);
    device->domain.relaxed_only = (error == EOPNOTSUPP || error == EINVAL || error == EREMOTEIO) &&
                                  try_to_make_key(&(wb_domain){device->domain.pd, true}) == 0;
    device->rank_info.relaxed_keys |= device->domain.relaxed_only;
}

wb_status wb_verbs_device_open(wb_verbs_device *device, const wb_port *port)
{
    device->port = *port;
    const int error =
        wb_verbs_open_named(port->adapter, wb_verbs.ibv_open_device, &device->context);
    if (!device->context)
        return wb_fail_errno(error, "cannot open %s (see /dev/infiniband's permissions)",
                             port->adapter);
    WB_TRY(read_limits(device));
    wb_events_open(&device->events, device->context, &device->port, false);
    device->domain.pd = wb_verbs.ibv_alloc_pd(device->context);
    if (!device->domain.pd)
        return wb_fail_errno(errno, "cannot allocate a protection domain on %s", port->adapter);
    learn_key_ordering(device);
    return WB_OK;
}

void wb_verbs_device_close(wb_verbs_device *device)
{
    wb_events_close(&device->events);
    if (device->domain.pd)
        wb_verbs.ibv_dealloc_pd(device->domain.pd);
    if (device->context)
        wb_verbs.ibv_close_device(device->context);
}
