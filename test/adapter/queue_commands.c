/* The commands that make CQs and QPs and move a QP between states (rules 2 to 5). Bits count from
 * the start of the command. */
#include <rdma/ib_user_ioctl_verbs.h>
#include <string.h>

#include "command.h"

enum { PATH_MIGRATED = 3, NO_RECEIVE_QUEUE = 3, CLOCK_FREE_RUNNING = 0, CLOCK_REAL_TIME = 2 };
enum { OPTIONAL_READ = 2, OPTIONAL_ATOMIC = 4, OPTIONAL_WRITE = 8, ATOMICS_UP_TO_8_BYTES = 3 };
enum { EXTENDED_QUERY_BYTES = 464 };

/* Where a queue lies: its entries or ring, and its doorbell record. */
typedef struct placement {
    nic_umem *umem, *dbrec_umem;
    uint64_t offset, bytes, dbrec_offset;
    nic_span entries, dbrec;
} placement;

static uint32_t take32(nic_command *command, unsigned bit, unsigned width)
{
    return (uint32_t)nic_take(command, bit, width);
}

static void *take_object(nic_command *command, nic_kind kind, unsigned bit, unsigned width)
{
    return nic_find_id(command->context, kind, take32(command, bit, width));
}

static void take_bytes(nic_command *command, unsigned bit, uint8_t *to, unsigned bytes)
{
    for (unsigned i = 0; i < bytes; i++)
        to[i] = (uint8_t)nic_take(command, bit + 8 * i, 8);
}

static const char *place(placement *at)
{
    if (!nic_fits(at->umem->memory, at->offset, at->bytes))
        return "the queue does not fit its umem";
    if (!nic_fits(at->dbrec_umem->memory, at->dbrec_offset, NIC_DBREC_BYTES))
        return "the doorbell record does not fit its umem";
    at->entries = nic_slice(at->umem->memory, at->offset, at->bytes);
    at->dbrec = nic_slice(at->dbrec_umem->memory, at->dbrec_offset, NIC_DBREC_BYTES);
    if (at->offset % at->umem->offset_unit != 0 || at->entries.address % NIC_BLOCK_BYTES != 0)
        return "the queue's offset is no multiple of 1/64 of the umem's largest page";
    if (at->dbrec.address % NIC_DBREC_BYTES != 0)
        return "the doorbell record is not 8-aligned";
    if (nic_overlap(at->entries, at->dbrec) || nic_queue_in(at->entries) || nic_queue_in(at->dbrec))
        return "the queue or its record overlaps another";
    return NULL;
}

static bool is_filled_with(nic_span memory, uint8_t value)
{
    uint8_t bytes[NIC_CQE_BYTES];
    nic_memory_read(bytes, memory);
    nic_memory_sync();
    for (size_t i = 0; i < memory.bytes; i++)
        if (bytes[i] != value)
            return false;
    return true;
}

static void finish_creation(nic_command *command, nic_object *queue, const placement *at,
                            nic_uar *uar)
{
    if (!is_filled_with(at->dbrec, 0))
        nic_trap(5, "%s: the doorbell record is not zero", command->name);
    nic_depend(queue, &at->umem->object);
    nic_depend(queue, &at->dbrec_umem->object);
    nic_depend(queue, &uar->object);
    command->created = queue;
}

nic_status nic_create_cq(nic_command *command)
{
    nic_take(command, 0x86, 1);  /* dbr_umem_valid: the kernel sets it anyway */
    nic_take(command, 0x2e0, 1); /* cq_umem_valid: likewise */
    nic_take(command, 0x143, 5); /* log_page_size: the umem decides */
    uint32_t entry_size = take32(command, 0x88, 3);
    uint32_t log_size = take32(command, 0xe3, 5);
    uint32_t eqn = take32(command, 0x138, 8);
    nic_uar *uar = take_object(command, NIC_UAR, 0xe8, 24);
    placement at = {.bytes = (uint64_t)NIC_CQE_BYTES << log_size};
    at.dbrec_umem = take_object(command, NIC_UMEM, 0xa0, 32);
    at.dbrec_offset = nic_take(command, 0x240, 64);
    at.offset = nic_take(command, 0x280, 64);
    at.umem = take_object(command, NIC_UMEM, 0x2c0, 32);

    if (!uar || !at.umem || !at.dbrec_umem || eqn != nic_eqn(command->context->object.adapter))
        return nic_refuse(command, 3, NIC_BAD_RESOURCE, "a UAR, umem or EQ is not this context's");
    if (entry_size != 0)
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "entries are not 64 bytes");
    if (log_size > NIC_LOG_MAX_CQ_SIZE)
        return nic_refuse(command, 5, NIC_OVER_LIMIT, "log_cq_size is over the limit");
    const char *fault = place(&at);
    if (fault)
        return nic_refuse(command, 4, NIC_BAD_PARAMETER, fault);

    nic_cq *cq = nic_create(command->context, NIC_CQ, sizeof *cq);
    cq->entries = at.entries;
    cq->dbrec = at.dbrec;
    cq->collapsed = nic_take(command, 0x8b, 1);
    cq->ignores_overrun = nic_take(command, 0x8e, 1);
    if (cq->collapsed && !is_filled_with(nic_slice(cq->entries, 0, NIC_CQE_BYTES), 0xff))
        nic_trap(5, "CREATE_CQ: the collapsed CQE is not filled with 0xff");
    finish_creation(command, &cq->object, &at, uar);
    return NIC_OK;
}

static const char *take_qp_kind(nic_command *command)
{
    const model_profile *profile = &command->context->object.adapter->profile;
    uint32_t clock = take32(command, 0x118, 2);
    if (take32(command, 0xc8, 8) != 0)
        return "the transport is not RC";
    if (take32(command, 0xd3, 2) != PATH_MIGRATED)
        return "pm_state is not 3";
    if (take32(command, 0x625, 3) != NO_RECEIVE_QUEUE || take32(command, 0x109, 4) != 0)
        return "rq_type is not 3, or log_rq_size not 0";
    if (take32(command, 0x6f0, 8) != 0 || take32(command, 0x6f8, 8) != 0)
        return "cs_req or cs_res would put results in the CQE";
    if (clock > CLOCK_REAL_TIME || (clock == CLOCK_FREE_RUNNING && profile->real_time_clock_only))
        return "ts_format names a clock that this adapter lacks";
    return NULL;
}

static void deafen_if_asked(nic_context *context)
{
    nic_adapter *adapter = context->object.adapter;
    if (!context->has_made_qp && adapter->contexts_to_deafen > 0) {
        adapter->contexts_to_deafen--;
        context->deaf = true;
    }
    context->has_made_qp = true;
}

void nic_finish_qp(nic_qp *qp, nic_object *pd, nic_object *receive_cq)
{
    qp->snapshot = nic_allocate(qp->ring.bytes);
    qp->second_look = nic_allocate(qp->ring.bytes);
    nic_depend(&qp->object, pd);
    nic_depend(&qp->object, &qp->cq->object);
    if (receive_cq)
        nic_depend(&qp->object, receive_cq);
}

void nic_count_qp(const nic_qp *qp)
{
    deafen_if_asked(qp->object.context);
    model_counters *counters = &qp->object.adapter->counters;
    counters->qps_created++;
    counters->verbs_qps += qp->object.verbs;
    counters->gpu_rings += qp->ring.on_gpu;
    counters->gpu_dbrecs += qp->dbrec.on_gpu;
    counters->gpu_cqs += qp->cq->entries.on_gpu;
}

nic_status nic_create_qp(nic_command *command)
{
    nic_take(command, 0x743, 1); /* dbr_umem_valid */
    nic_take(command, 0x860, 1); /* wq_umem_valid */
    nic_take(command, 0x163, 5); /* log_page_size */
    nic_object *pd = take_object(command, NIC_PD, 0xe8, 24);
    nic_uar *uar = take_object(command, NIC_UAR, 0x128, 24);
    nic_cq *cq = take_object(command, NIC_CQ, 0x4a8, 24);
    uint32_t receive_cqn = take32(command, 0x5a8, 24);
    nic_object *receive_cq = nic_find_id(command->context, NIC_CQ, receive_cqn);
    uint32_t depth = 1u << take32(command, 0x111, 4);
    placement at = {.bytes = (uint64_t)depth * NIC_BLOCK_BYTES};
    at.dbrec_offset = nic_take(command, 0x5c0, 64);
    at.dbrec_umem = take_object(command, NIC_UMEM, 0x7e0, 32);
    at.offset = nic_take(command, 0x800, 64);
    at.umem = take_object(command, NIC_UMEM, 0x840, 32);

    if (!pd || !uar || !cq || (receive_cqn != 0 && !receive_cq) || !at.umem || !at.dbrec_umem)
        return nic_refuse(command, 3, NIC_BAD_RESOURCE,
                          "a PD, UAR, CQ or umem is not this context's");
    const char *fault = take_qp_kind(command);
    if (fault)
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, fault);
    fault = place(&at);
    if (fault)
        return nic_refuse(command, 4, NIC_BAD_PARAMETER, fault);

    nic_qp *qp = nic_create(command->context, NIC_QP, sizeof *qp);
    qp->pd = pd;
    qp->uar = uar;
    qp->cq = cq;
    qp->ring = at.entries;
    qp->dbrec = at.dbrec;
    qp->depth = depth;
    qp->user_index = take32(command, 0x148, 24);
    nic_finish_qp(qp, pd, receive_cq);
    nic_count_qp(qp);
    finish_creation(command, &qp->object, &at, uar);
    return NIC_OK;
}

static nic_status take_access(nic_command *command, uint64_t which)
{
    nic_qp *qp = command->qp;
    if (which & OPTIONAL_READ)
        qp->allows_read = nic_take(command, 0x550, 1);
    if (which & OPTIONAL_WRITE)
        qp->allows_write = nic_take(command, 0x551, 1);
    if (which & OPTIONAL_ATOMIC) {
        qp->allows_atomic = nic_take(command, 0x552, 1);
        qp->atomic_mode = take32(command, 0x54c, 4);
    }
    if (qp->atomic_mode > ATOMICS_UP_TO_8_BYTES)
        return nic_refuse(command, 5, NIC_OVER_LIMIT, "atomic_mode is over the limit");
    return NIC_OK;
}

static nic_status refuse_state(nic_command *command)
{
    return nic_refuse(command, 2, NIC_BAD_QP_STATE, "the QP is in the wrong state");
}

unsigned nic_log_max_reads(const nic_adapter *adapter)
{
    return (unsigned)__builtin_ctz(nic_verbs_limits(adapter).max_reads);
}

/* Without its bit in the option mask, or off a bond, the field is left and so traps. */
static nic_status take_bond_port(nic_command *command, bool heeded)
{
    const model_profile *profile = &command->qp->object.adapter->profile;
    if (!profile->bond_ports || !nic_take(command, 0x90, 1))
        return NIC_OK;
    const uint32_t port = take32(command, 0xc4, 4);
    if (port > profile->bond_ports)
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "the bond has no such port");
    if (heeded)
        command->qp->bond_port = (uint8_t)port;
    return NIC_OK;
}

nic_status nic_qp_to_init(nic_command *command)
{
    if (command->qp->state != NIC_RST)
        return refuse_state(command);
    if (take32(command, 0xd3, 2) != PATH_MIGRATED)
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "pm_state is not 3");
    command->qp->pkey_index = (uint16_t)take32(command, 0x190, 16);
    command->qp->counter_set = (uint8_t)take32(command, 0x120, 8);
    if (take32(command, 0x2a8, 8) != 1 ||
        !nic_pkey_at(command->qp->object.adapter, command->qp->pkey_index))
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "no such port or pkey_index");
    nic_status status = take_access(command, OPTIONAL_READ | OPTIONAL_WRITE | OPTIONAL_ATOMIC);
    if (status != NIC_OK)
        return status;
    command->qp->state = NIC_INIT;
    return NIC_OK;
}

/* Fields of another link layer or RoCE version are left, and so trap as unknown bits. */
static void take_path(nic_command *command, nic_path *path)
{
    *path = (nic_path){0};
    path->gid_index = (uint8_t)nic_take(command, 0x1c8, 8);
    path->hop_limit = (uint8_t)nic_take(command, 0x1d8, 8);
    nic_take(command, 0x1ec, 20); /* flow_label */
    take_bytes(command, 0x200, path->gid, sizeof path->gid);
    nic_gid source;
    if (nic_gid_at(command->qp->object.adapter, path->gid_index, &source) &&
        source.type == IB_UVERBS_GID_TYPE_ROCE_V2) {
        path->traffic_class = (uint8_t)(nic_take(command, 0x28a, 6) << 2); /* dscp */
        path->udp_port = (uint16_t)nic_take(command, 0x290, 16);
    } else {
        path->traffic_class = (uint8_t)nic_take(command, 0x1e4, 8);
    }
    if (command->qp->object.adapter->profile.roce) {
        path->service_level = (uint8_t)nic_take(command, 0x2a1, 3); /* eth_prio */
        take_bytes(command, 0x2b0, path->mac, sizeof path->mac);
    } else {
        path->service_level = (uint8_t)nic_take(command, 0x2a4, 4);
        path->grh = nic_take(command, 0x1a8, 1);
        path->lid = (uint16_t)nic_take(command, 0x1b0, 16);
    }
}

nic_status nic_qp_to_rtr(nic_command *command)
{
    nic_qp *qp = command->qp;
    if (qp->state != NIC_INIT)
        return refuse_state(command);
    qp->mtu = take32(command, 0x100, 3);
    qp->log_max_message = take32(command, 0x103, 5);
    qp->remote_qpn = take32(command, 0x168, 24);
    qp->log_reads_served = take32(command, 0x548, 3);
    qp->receive_psn = take32(command, 0x568, 24);
    qp->rnr_timer = (uint8_t)nic_take(command, 0x563, 5);
    take_path(command, &qp->path);
    nic_status status = take_access(command, nic_take(command, 0x9c, 3) << 1); /* opt_param_mask */
    if (status == NIC_OK)
        status = take_bond_port(command, !qp->object.adapter->profile.late_bond_port);
    if (status != NIC_OK)
        return status;
    if (take32(command, 0x2a8, 8) > 1)
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "no such port");
    if (qp->mtu == 0 || qp->mtu > nic_mtu_code(qp->object.adapter))
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "the MTU is 0 or above the port's");
    if (qp->log_max_message > NIC_LOG_MAX_MESSAGE ||
        qp->log_reads_served > nic_log_max_reads(qp->object.adapter))
        return nic_refuse(command, 5, NIC_OVER_LIMIT, "log_msg_max or log_rra_max is too large");
    qp->state = NIC_RTR;
    return NIC_OK;
}

nic_status nic_qp_to_rts(nic_command *command)
{
    nic_qp *qp = command->qp;
    if (qp->state != NIC_RTR)
        return refuse_state(command);
    qp->ack_timeout = (uint8_t)nic_take(command, 0x1c0, 5);
    nic_take(command, 0x440, 4); /* log_ack_req_freq */
    qp->retries = (uint8_t)nic_take(command, 0x44d, 3);
    qp->rnr_retries = (uint8_t)nic_take(command, 0x450, 3);
    qp->log_reads_issued = take32(command, 0x448, 3);
    qp->send_psn = take32(command, 0x488, 24);
    nic_status status = take_access(command, nic_take(command, 0x9c, 3) << 1); /* opt_param_mask */
    if (status != NIC_OK)
        return status;
    if (qp->log_reads_issued > nic_log_max_reads(qp->object.adapter))
        return nic_refuse(command, 5, NIC_OVER_LIMIT, "log_sra_max is too large");
    qp->state = NIC_RTS;
    return NIC_OK;
}

nic_status nic_qp_stay_in_rts(nic_command *command)
{
    return command->qp->state == NIC_RTS ? take_bond_port(command, true) : refuse_state(command);
}

nic_status nic_qp_to_error(nic_command *command)
{
    command->qp->state = NIC_ERR;
    return NIC_OK;
}

void nic_reset_qp(nic_qp *qp)
{
    nic_land_earlier_writes(qp, false);
    memset(&qp->sq, 0, sizeof qp->sq);
    memset(qp->cq->last_body, 0, sizeof qp->cq->last_body);
    qp->first_syndrome = 0;
    qp->state = NIC_RST;
}

nic_status nic_qp_to_reset(nic_command *command)
{
    nic_reset_qp(command->qp);
    return NIC_OK;
}

nic_status nic_query_qp(nic_command *command)
{
    const nic_qp *qp = command->qp;
    nic_reply(command, 0xc0, 4, qp->state);
    nic_reply(command, 0x100, 3, qp->mtu);
    nic_reply(command, 0x168, 24, qp->remote_qpn);
    nic_reply(command, 0x660, 16, qp->sq.started); /* hw_sq_wqebb_counter */
    nic_reply(command, 0x670, 16, qp->sq.rung);    /* sw_sq_wqebb_counter */
    nic_reply(command, 0x120, 8, qp->counter_set);
    if (qp->object.adapter->profile.forgets_first_syndrome || !nic_take(command, 0x40, 1))
        return NIC_OK;
    if (command->out_bytes < EXTENDED_QUERY_BYTES)
        return nic_refuse(command, 1, NIC_BAD_OUTPUT_LENGTH, "the extension does not fit");
    nic_reply(command, 0x8f0, 8,
              qp->first_syndrome ? MODEL_VENDOR_SYNDROME + qp->first_syndrome : 0);
    nic_reply(command, 0x8f8, 8, qp->first_syndrome);
    return NIC_OK;
}
