#include "mlx5/queue_pairs.h"

#include <stdlib.h>

#include <warpbell/wqe.h>

#include "error.h"
#include "os.h"
#include "registration.h"

enum {
    /* With larger pages the adapter would want every ring at offset 0 of its own registration. */
    UMEM_PAGE = 4096,
    RECORD_STRIDE = 128, /* the QP's record, and the CQ's in the second half */
    SEND_COUNTER = 4,    /* in the QP's record */
    FIRST_UDP_PORT = 0xc000
};

/* All the CQs, then all the rings, then all the records. */
typedef struct memory_plan {
    size_t stride, rings_at, records_at, bytes;
} memory_plan;

static memory_plan plan_memory(size_t count, uint32_t depth)
{
    const size_t stride = wb_round_up((size_t)depth * WB_WQE_BYTES, UMEM_PAGE);
    return (memory_plan){stride, count * stride, 2 * count * stride,
                         count * (2 * stride + RECORD_STRIDE)};
}

static void *register_umem(void *context, const wb_registration *what)
{
    const bool dmabuf = what->dmabuf >= 0;
    struct mlx5dv_devx_umem_in request = {.addr =
                                              dmabuf ? (void *)what->dmabuf_offset : what->address,
                                          .size = what->bytes,
                                          .access = IBV_ACCESS_LOCAL_WRITE,
                                          .pgsz_bitmap = UMEM_PAGE,
                                          .comp_mask = dmabuf ? MLX5DV_UMEM_MASK_DMABUF : 0,
                                          .dmabuf_fd = what->dmabuf};
    return wb_mlx5.mlx5dv_devx_umem_reg_ex(context, &request);
}

static wb_status prepare_memory(wb_queue_pairs *set, memory_plan plan)
{
    const wb_platform *platform = set->platform;
    WB_TRY(wb_memory_create(platform, plan.bytes, &set->memory));
    const wb_mapping *mapping = &set->memory->mapping;
    /* A counter of -1 and an invalid opcode; zeros would claim that WQE 0 has succeeded. */
    WB_TRY(platform->ops->fill(platform, mapping->base, 0xff, plan.rings_at));
    void *umem = NULL;
    const wb_status status = wb_register_with(register_umem, set->adapter->context, platform,
                                              mapping->base, mapping->bytes, &umem);
    set->umem = umem;
    return status;
}

static wb_status create_pair(wb_queue_pairs *set, int index, memory_plan plan, uint32_t depth)
{
    const wb_adapter *adapter = set->adapter;
    const wb_doorbell_register *bell = &set->doorbells.registers[index % set->doorbells.count];
    const uint32_t umem = set->umem->umem_id, log_size = wb_trailing_zeros(depth);
    const size_t cq_at = (size_t)index * plan.stride, ring_at = plan.rings_at + cq_at;
    const size_t record_at = plan.records_at + (size_t)index * RECORD_STRIDE;
    char *base = set->memory->mapping.base;
    wb_queue_pair *pair = &set->pairs[index];
    pair->queue =
        (wb_send_queue){.ring = {.blocks = base + ring_at, .depth = depth},
                        .bell = {(uint32_t *)(base + record_at + SEND_COUNTER), bell->for_kernels},
                        .cqe = base + cq_at};
    const wb_cq_spec cq = {.entries = {umem, cq_at},
                           .record = {umem, record_at + RECORD_STRIDE / 2},
                           .log_size = log_size,
                           .uar_page = bell->uar->page_id,
                           .eqn = adapter->eqn};
    wb_qp_spec qp = {.ring = {umem, ring_at},
                     .record = {umem, record_at},
                     .log_size = log_size,
                     .uar_page = bell->uar->page_id,
                     .pdn = adapter->pdn,
                     .default_timestamps = adapter->caps.default_timestamps};
    WB_TRY(wb_adapter_create(adapter, wb_command_create_cq(&cq), &pair->cq, &qp.cqn));
    return wb_adapter_create(adapter, wb_command_create_qp(&qp), &pair->qp, &pair->queue.ring.qpn);
}

wb_status wb_queue_pairs_create(wb_queue_pairs *set, int count, uint32_t depth)
{
    const wb_adapter *adapter = set->adapter;
    if (count == 0)
        return WB_OK;
    if (wb_trailing_zeros(depth) > adapter->caps.log_max_queue)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "%s's queues hold at most %u entries; lower WB_QUEUE_DEPTH",
                       adapter->port.adapter, 1u << adapter->caps.log_max_queue);
    set->pairs = calloc((size_t)count, sizeof *set->pairs);
    if (!set->pairs)
        return wb_fail_nomem("the queue pairs");
    set->count = count;
    const memory_plan plan = plan_memory((size_t)count, depth);
    WB_TRY(prepare_memory(set, plan));
    WB_TRY(wb_doorbells_allocate(&set->doorbells, adapter, count));
    WB_TRY(wb_doorbells_map(&set->doorbells, set->platform));
    for (int index = 0; index < count; index++)
        WB_TRY(create_pair(set, index, plan, depth));
    return WB_OK;
}

void wb_queue_pairs_destroy(wb_queue_pairs *set)
{
    for (int index = 0; index < set->count; index++) {
        const wb_queue_pair *pair = &set->pairs[index];
        if (pair->qp) {
            wb_adapter_modify(set->adapter, pair->qp, wb_command_to_error(pair->queue.ring.qpn));
            wb_mlx5.mlx5dv_devx_obj_destroy(pair->qp);
        }
        if (pair->cq)
            wb_mlx5.mlx5dv_devx_obj_destroy(pair->cq);
    }
    wb_doorbells_free(&set->doorbells, set->platform);
    if (set->umem)
        wb_mlx5.mlx5dv_devx_umem_dereg(set->umem);
    wb_memory_release(set->memory);
    free(set->pairs);
}

/* Differs between QPs, so that switches spread them over their equal paths. */
static uint16_t udp_port_for(const wb_capabilities *caps, uint32_t qpn, uint32_t remote_qpn)
{
    const uint32_t first =
        caps->min_udp_port > FIRST_UDP_PORT ? caps->min_udp_port : FIRST_UDP_PORT;
    const uint32_t last = caps->max_udp_port >= first ? caps->max_udp_port : 0xffff;
    const uint32_t hash = (qpn * 0x9e3779b1u + remote_qpn * 0x85ebca6bu) >> 12;
    return (uint16_t)(first + hash % (last - first + 1));
}

wb_status wb_queue_pair_connect(const wb_adapter *adapter, const wb_queue_pair *pair,
                                uint32_t remote_qpn, const wb_adapter_card *remote, wb_path path)
{
    const wb_capabilities *caps = &adapter->caps;
    const uint32_t qpn = pair->queue.ring.qpn;
    const uint32_t log_reads = caps->log_reads_issued < remote->log_reads_served
                                   ? caps->log_reads_issued
                                   : remote->log_reads_served;
    path.udp_port = udp_port_for(caps, qpn, remote_qpn);
    WB_TRY(wb_adapter_modify(adapter, pair->qp,
                             wb_command_reset_to_init(qpn, path.port, caps->masked_add32)));
    WB_TRY(wb_adapter_modify(adapter, pair->qp, wb_command_init_to_rtr(qpn, remote_qpn, &path)));
    return wb_adapter_modify(adapter, pair->qp, wb_command_rtr_to_rts(qpn, log_reads));
}
