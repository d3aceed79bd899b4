#include "engine/mlx5/queue_pairs.h"

#include <stdlib.h>
#include <string.h>

#include <warpbell/impl/wqe.h>

#include "base/error.h"
#include "base/os.h"
#include "engine/syndrome.h"

enum {
    /* Each QP has three cache lines: its doorbell record, its CQ's doorbell record, and the offer,
     * where kernels leave their index for the CPU doorbell. */
    DBREC_STRIDE = 192,
    SND_DBR_OFFSET = 4,
    CQ_DBREC_OFFSET = 64,
    OFFER_OFFSET = 128,
    CQ_STRIDE = WB_UMEM_OFFSET_UNIT, /* a collapsed CQ has one entry */
    FIRST_UDP_PORT = 0xc000
};

/* The size of one send queue. A chunk's memory holds all the send queues, then all the CQs, then
 * the doorbell records. With the CPU doorbell, the records in its host_dbrecs are used instead. */
static size_t queue_stride(uint32_t depth)
{
    return wb_round_up((size_t)depth * WBI_WQE_BYTES, WB_UMEM_PAGE);
}

/* Turns a failure to give kernels the doorbell into the CPU doorbell, if WB_DOORBELL allows. */
static wb_status fall_back_to_cpu_doorbell(wb_queue_pairs *set, wb_doorbell doorbell,
                                           wb_status status)
{
    if (status == WB_OK || doorbell == WB_DOORBELL_GPU)
        return status;
    wb_warn_once("a host thread rings the doorbells (WB_DOORBELL=cpu hides this): %s",
                 wb_last_error());
    set->cpu_doorbell = true;
    return WB_OK;
}

size_t wb_queue_pair_bytes(uint32_t depth)
{
    return queue_stride(depth) + CQ_STRIDE + DBREC_STRIDE;
}

/* Kernels before Linux 6.1 register a dma-buf for data, but not for queues. */
static wb_status find_place(wb_queue_pairs *set, wb_doorbell doorbell)
{
    wb_queue_memory trial;
    const wb_status status =
        wb_queue_memory_create(&trial, set->adapter, set->platform, WB_UMEM_PAGE, false);
    set->on_host = status != WB_OK;
    if (set->on_host)
        return fall_back_to_cpu_doorbell(
            set, doorbell, wb_fail(status, "queues cannot be in GPU memory: %s", wb_last_error()));
    set->as_dmabuf = trial.as_dmabuf;
    wb_queue_memory_destroy(&trial, set->platform);
    return WB_OK;
}

static wb_status prepare_memory(const wb_queue_pairs *set, wb_queue_chunk *chunk)
{
    const size_t count = (size_t)chunk->count;
    WB_TRY(wb_queue_memory_create(&chunk->queues, set->adapter, set->platform,
                                  count * wb_queue_pair_bytes(set->depth), set->on_host));
    if (set->cpu_doorbell)
        WB_TRY(wb_queue_memory_create(&chunk->host_dbrecs, set->adapter, set->platform,
                                      count * DBREC_STRIDE, true));
    /* Each CQE starts with a counter of -1 and an invalid opcode. Zeros would say that WQE 0 has
     * succeeded. */
    char *cqs = chunk->queues.base + count * queue_stride(set->depth);
    if (chunk->queues.on_device)
        return set->platform->ops->fill(set->platform, cqs, 0xff, count * CQ_STRIDE);
    memset(cqs, 0xff, count * CQ_STRIDE);
    return WB_OK;
}

static wb_status create_pair(wb_queue_pairs *set, wb_queue_chunk *chunk, int index)
{
    const uint32_t depth = set->depth;
    const wb_adapter *adapter = set->adapter;
    const wb_uar *uar = &set->uars.all[set->count++ % set->uars.count];
    const wb_queue_memory *dbrecs = set->cpu_doorbell ? &chunk->host_dbrecs : &chunk->queues;
    const uint32_t umem = chunk->queues.umem->umem_id, log_size = wbi_trailing_zeros(depth);
    const size_t cqs_at = (size_t)chunk->count * queue_stride(depth),
                 dbrecs_at = cqs_at + (size_t)chunk->count * CQ_STRIDE;
    const size_t sq_at = (size_t)index * queue_stride(depth),
                 cq_at = cqs_at + (size_t)index * CQ_STRIDE;
    const size_t dbrec_at = (set->cpu_doorbell ? 0 : dbrecs_at) + (size_t)index * DBREC_STRIDE;
    uint32_t *counter = (uint32_t *)(dbrecs->base + dbrec_at + SND_DBR_OFFSET);
    wb_queue_pair *pair = &chunk->pairs[index];
    pair->adapter_doorbell = (wbi_doorbell){counter, uar->devx->reg_addr};
    pair->queue = (wb_send_queue){.sq = {.wqes = chunk->queues.base + sq_at, .depth = depth},
                                  .doorbell = {counter, uar->for_kernels},
                                  .cqe = chunk->queues.base + cq_at};
    if (set->cpu_doorbell)
        pair->queue.doorbell =
            (wbi_doorbell){(uint32_t *)(dbrecs->base + dbrec_at + OFFER_OFFSET), NULL};
    const wb_cq_spec cq = {.cq_umem = {umem, cq_at},
                           .dbr_umem = {dbrecs->umem->umem_id, dbrec_at + CQ_DBREC_OFFSET},
                           .uar_page = uar->devx->page_id,
                           .c_eqn = adapter->eqn};
    wb_qp_spec qp = {.wq_umem = {umem, sq_at},
                     .dbr_umem = {dbrecs->umem->umem_id, dbrec_at},
                     .log_sq_size = log_size,
                     .uar_page = uar->devx->page_id,
                     .pd = adapter->pdn,
                     .default_ts_format = adapter->caps.default_ts_format};
    WB_TRY(wb_adapter_create(adapter, wb_command_create_cq(&cq), &pair->cq, &qp.cqn));
    WB_TRY(wb_adapter_create(adapter, wb_command_create_qp(&qp), &pair->qp, &pair->queue.sq.qpn));
    wb_events_subscribe(&adapter->events, pair->qp, pair->queue.sq.qpn);
    return WB_OK;
}

wb_status wb_queue_pairs_open(wb_queue_pairs *set, int most, wb_doorbell doorbell)
{
    const wb_adapter *adapter = set->adapter;
    if (most == 0)
        return WB_OK;
    if (wbi_trailing_zeros(set->depth) > adapter->caps.log_max_qp_sz)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "%s's queues hold at most %u entries; lower WB_QUEUE_DEPTH",
                       adapter->port.adapter, 1u << adapter->caps.log_max_qp_sz);
    set->cpu_doorbell = doorbell == WB_DOORBELL_CPU;
    WB_TRY(wb_uars_allocate(&set->uars, adapter, most));
    if (!set->cpu_doorbell)
        WB_TRY(fall_back_to_cpu_doorbell(set, doorbell, wb_uars_map(&set->uars, set->platform)));
    return find_place(set, doorbell);
}

wb_status wb_queue_pairs_add(wb_queue_pairs *set, int count)
{
    wb_queue_chunk *chunk = calloc(1, sizeof *chunk + (size_t)count * sizeof *chunk->pairs);
    if (!chunk)
        return wb_fail_nomem("the queue pairs");
    chunk->next = set->chunks;
    chunk->count = count;
    set->chunks = chunk;
    WB_TRY(prepare_memory(set, chunk));
    for (int index = 0; index < count; index++)
        WB_TRY(create_pair(set, chunk, index));
    return WB_OK;
}

void wb_queue_pairs_destroy(wb_queue_pairs *set)
{
    for (wb_queue_chunk *chunk; (chunk = set->chunks); free(chunk)) {
        set->chunks = chunk->next;
        for (const wb_queue_pair *pair = chunk->pairs; pair < chunk->pairs + chunk->count; pair++) {
            if (pair->qp) {
                wb_adapter_modify(set->adapter, pair->qp, wb_command_2err_qp(pair->queue.sq.qpn));
                wb_mlx5.mlx5dv_devx_obj_destroy(pair->qp);
            }
            if (pair->cq)
                wb_mlx5.mlx5dv_devx_obj_destroy(pair->cq);
        }
        wb_queue_memory_destroy(&chunk->queues, set->platform);
        wb_queue_memory_destroy(&chunk->host_dbrecs, set->platform);
    }
    wb_uars_free(&set->uars, set->platform);
    set->uars.count = 0;
}

/* Differs between QPs, so that switches spread them over their equal paths. */
static uint16_t udp_sport_for(const wb_capabilities *caps, uint32_t qpn, uint32_t remote_qpn)
{
    const uint32_t first = caps->r_roce_min_src_udp_port > FIRST_UDP_PORT
                               ? caps->r_roce_min_src_udp_port
                               : FIRST_UDP_PORT;
    const uint32_t last =
        caps->r_roce_max_src_udp_port >= first ? caps->r_roce_max_src_udp_port : 0xffff;
    const uint32_t hash = (qpn * 0x9e3779b1u + remote_qpn * 0x85ebca6bu) >> 12;
    return (uint16_t)(first + hash % (last - first + 1));
}

wb_status wb_queue_pair_connect(const wb_adapter *adapter, const wb_queue_pair *pair,
                                uint32_t remote_qpn, const wb_adapter_rank_info *remote,
                                wb_path path, uint32_t turn)
{
    const wb_capabilities *caps = &adapter->caps;
    const uint32_t qpn = pair->queue.sq.qpn;
    const uint32_t log_sra_max = caps->log_max_ra_req_qp < remote->log_max_ra_res_qp
                                     ? caps->log_max_ra_req_qp
                                     : remote->log_max_ra_res_qp;
    path.udp_sport = udp_sport_for(caps, qpn, remote_qpn);
    const uint32_t bond_port = adapter->bond_ports ? 1 + turn % adapter->bond_ports : 0;
    path.bond_port = caps->init2_lag_tx_port_affinity ? (uint8_t)bond_port : 0;
    WB_TRY(wb_adapter_modify(
        adapter, pair->qp,
        wb_command_rst2init_qp(qpn, &path, adapter->counter_set, caps->masked_atomics)));
    WB_TRY(wb_adapter_modify(adapter, pair->qp, wb_command_init2rtr_qp(qpn, remote_qpn, &path)));
    WB_TRY(wb_adapter_modify(adapter, pair->qp, wb_command_rtr2rts_qp(qpn, log_sra_max)));
    /* Some firmware heeds the bond's port only now. If it refuses, the link works all the same. */
    if (bond_port && caps->lag_tx_port_affinity)
        (void)wb_adapter_modify(adapter, pair->qp, wb_command_rts2rts_qp(qpn, bond_port));
    return WB_OK;
}

/* The WQEs behind a failed one complete as "flushed", and overwrite the cause in the CQ. */
void wb_queue_pair_explain(const wb_adapter *adapter, const wb_queue_pair *pair)
{
    const wb_command command = wb_command_query_qp(pair->queue.sq.qpn, true);
    uint32_t reply[WB_EXTENDED_QP_REPLY_BYTES / 4] = {0};
    unsigned syndrome = 0, vendor = 0;
    if (adapter->caps.keeps_first_syndrome &&
        wb_mlx5.mlx5dv_devx_obj_query(pair->qp, command.words, command.bytes, reply,
                                      sizeof reply) == 0)
        wb_reply_first_syndromes(reply, &syndrome, &vendor);
    if (syndrome == WB_SYNDROME_NONE || syndrome == WB_SYNDROME_FLUSHED)
        return;
    wb_extend_error("%s", "; its first error:");
    wb_syndrome_append(syndrome, vendor);
}
