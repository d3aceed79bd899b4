/* The kernel's side of ordinary CQs and RC QPs, whose memory libmlx5 lays out (rules 28 and 29). */
#include <errno.h>
#include <infiniband/verbs.h>
#include <string.h>

#include "request.h"

enum { STANDARD_ATOMICS = 1, LARGEST_TIMER = 31, MOST_RETRIES = 7, LARGEST_24_BITS = 0xffffff };

static int refuse(int rule, const char *call, const char *reason)
{
    nic_trap(rule, "%s: %s", call, reason);
    return EINVAL;
}

static void *object_at(const nic_request *request, nic_kind kind, uint16_t attribute)
{
    return nic_find_handle(request->context, kind, nic_number(request, attribute));
}

int nic_create_verbs_cq(const nic_request *request)
{
    struct mlx5_ib_create_cq wanted;
    nic_input(request, UVERBS_ATTR_UHW_IN, &wanted, sizeof wanted);
    uint32_t usable = (uint32_t)nic_number(request, UVERBS_ATTR_CREATE_CQ_CQE);
    if (usable > nic_verbs_limits(request->context->object.adapter).max_cqe)
        return refuse(28, "CREATE_CQ", "it has more entries than max_cqe");
    if (usable & (usable + 1) || wanted.cqe_size != NIC_CQE_BYTES || wanted.cqe_comp_en)
        return refuse(28, "CREATE_CQ", "it is not a power of two of plain 64-byte entries");

    nic_cq *cq = nic_create(request->context, NIC_CQ, sizeof *cq);
    cq->object.verbs = true;
    cq->entries = (nic_span){wanted.buf_addr, (usable + UINT64_C(1)) * NIC_CQE_BYTES, false};
    cq->dbrec = (nic_span){wanted.db_addr, NIC_DBREC_BYTES, false};
    struct mlx5_ib_create_cq_resp reply = {.cqn = cq->object.id};
    nic_output_handle(request, UVERBS_ATTR_CREATE_CQ_HANDLE, cq->object.handle);
    nic_output(request, UVERBS_ATTR_CREATE_CQ_RESP_CQE, &usable, sizeof usable);
    nic_output(request, UVERBS_ATTR_UHW_OUT, &reply, sizeof reply);
    nic_show_order_to_sanitizer(
        (const struct ibv_cq *)nic_number(request, UVERBS_ATTR_CREATE_CQ_USER_HANDLE));
    return 0;
}

int nic_create_verbs_qp(const nic_request *request)
{
    nic_adapter *adapter = request->context->object.adapter;
    struct mlx5_ib_create_qp wanted;
    struct ib_uverbs_qp_cap cap;
    nic_input(request, UVERBS_ATTR_UHW_IN, &wanted, sizeof wanted);
    nic_input(request, UVERBS_ATTR_CREATE_QP_CAP, &cap, sizeof cap);
    nic_object *pd = object_at(request, NIC_PD, UVERBS_ATTR_CREATE_QP_PD_HANDLE);
    nic_cq *cq = object_at(request, NIC_CQ, UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE);
    nic_object *receive_cq = object_at(request, NIC_CQ, UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE);
    nic_uar *uar = nic_find_id(request->context, NIC_UAR, wanted.bfreg_index);
    if (!pd || !cq || !receive_cq || !uar || !(wanted.flags & MLX5_QP_FLAG_UAR_PAGE_INDEX))
        return refuse(3, "CREATE_QP", "a PD, UAR or CQ is not this context's");
    if (nic_number(request, UVERBS_ATTR_CREATE_QP_TYPE) != IB_UVERBS_QPT_RC ||
        nic_number(request, UVERBS_ATTR_CREATE_QP_FLAGS) &
            ~(uint64_t)IB_UVERBS_QP_CREATE_SQ_SIG_ALL)
        return refuse(28, "CREATE_QP", "it is not a plain RC QP");
    if (cap.max_send_wr > nic_verbs_limits(adapter).max_qp_wr || wanted.sq_wqe_count == 0 ||
        wanted.sq_wqe_count & (wanted.sq_wqe_count - 1))
        return refuse(28, "CREATE_QP", "its send queue is empty, or longer than max_qp_wr");

    nic_qp *qp = nic_create(request->context, NIC_QP, sizeof *qp);
    qp->object.verbs = true;
    qp->pd = pd;
    qp->uar = uar;
    qp->cq = cq;
    qp->depth = wanted.sq_wqe_count;
    /* The receive ring comes first. */
    qp->ring = (nic_span){wanted.buf_addr + ((uint64_t)wanted.rq_wqe_count << wanted.rq_wqe_shift),
                          (uint64_t)qp->depth * NIC_BLOCK_BYTES, false};
    qp->dbrec = (nic_span){wanted.db_addr, NIC_DBREC_BYTES, false};
    qp->user_index = wanted.uidx;
    qp->cookie = nic_number(request, UVERBS_ATTR_CREATE_QP_USER_HANDLE);
    nic_finish_qp(qp, pd, receive_cq);
    nic_depend(&qp->object, &uar->object);

    if (adapter->profile.no_inline)
        cap.max_inline_data = 0;
    struct mlx5_ib_create_qp_resp reply = {0};
    nic_output_handle(request, UVERBS_ATTR_CREATE_QP_HANDLE, qp->object.handle);
    nic_output(request, UVERBS_ATTR_CREATE_QP_RESP_CAP, &cap, sizeof cap);
    nic_output(request, UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &qp->object.id, sizeof qp->object.id);
    nic_output(request, UVERBS_ATTR_UHW_OUT, &reply, sizeof reply);
    return 0;
}

/* libibverbs waits until it has acknowledged as many events as the reply counts. The caller may
 * have read any number of them, and its own count of that stands in for the kernel's. */
static int destroy(const nic_request *request, nic_kind kind, uint16_t handle, uint16_t reply)
{
    nic_object *object = object_at(request, kind, handle);
    const bool is_qp = kind == NIC_QP && object && object->verbs;
    const uint64_t events =
        is_qp ? ((const struct ibv_qp *)((const nic_qp *)object)->cookie)->events_completed : 0;
    nic_output(request, reply, &events, sizeof events);
    return object && object->verbs ? nic_destroy(object) : ENOENT;
}

int nic_destroy_verbs_cq(const nic_request *request)
{
    return destroy(request, NIC_CQ, UVERBS_ATTR_DESTROY_CQ_HANDLE, UVERBS_ATTR_DESTROY_CQ_RESP);
}

int nic_destroy_verbs_qp(const nic_request *request)
{
    return destroy(request, NIC_QP, UVERBS_ATTR_DESTROY_QP_HANDLE, UVERBS_ATTR_DESTROY_QP_RESP);
}

/* Without alternate paths and drained send queues, which the model lacks. */
static const struct {
    nic_qp_state from, to;
    uint32_t required, optional;
} steps[] = {
    {NIC_RST, NIC_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {NIC_INIT, NIC_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
    {NIC_INIT, NIC_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {NIC_RTR, NIC_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    {NIC_RTS, NIC_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
};

static const char *fault_in_step(nic_qp_state from, nic_qp_state to, uint32_t mask)
{
    uint32_t required = 0, optional = 0;
    bool exists = to == NIC_RST || (to == NIC_ERR && from != NIC_RST);
    for (size_t i = 0; i < NIC_COUNT(steps); i++)
        if (steps[i].from == from && steps[i].to == to) {
            exists = true;
            required = steps[i].required;
            optional = steps[i].optional;
        }
    return !exists                                        ? "the QP is in the wrong state"
           : required & ~mask                             ? "a required attribute is missing"
           : mask & ~(required | optional | IBV_QP_STATE) ? "an attribute is not this step's"
                                                          : NULL;
}

/* libibverbs sends zero for what the mask leaves out. */
static const char *fault_in_values(const nic_adapter *adapter,
                                   const struct ib_uverbs_modify_qp *wanted)
{
    const nic_limits limits = nic_verbs_limits(adapter);
    const uint32_t mask = wanted->attr_mask;
    nic_gid source;
    if ((mask & IBV_QP_PORT && wanted->port_num != 1) ||
        !nic_pkey_at(adapter, wanted->pkey_index) ||
        (mask & IBV_QP_AV && wanted->dest.port_num != 1))
        return "no such port or pkey_index";
    if (mask & IBV_QP_PATH_MTU &&
        (wanted->path_mtu == 0 || wanted->path_mtu > nic_mtu_code(adapter)))
        return "the MTU is 0 or above the port's";
    if (wanted->max_rd_atomic > limits.max_reads || wanted->max_dest_rd_atomic > limits.max_reads)
        return "a read depth is over the limit";
    if (wanted->timeout > LARGEST_TIMER || wanted->min_rnr_timer > LARGEST_TIMER ||
        wanted->retry_cnt > MOST_RETRIES || wanted->rnr_retry > MOST_RETRIES ||
        wanted->dest_qp_num > LARGEST_24_BITS)
        return "a timer, retry count or QP number is too large";
    if (mask & IBV_QP_AV && !wanted->dest.is_global &&
        (adapter->profile.roce || adapter->profile.grh_required))
        return "this port needs a GRH";
    if (wanted->dest.is_global && !nic_gid_at(adapter, wanted->dest.sgid_index, &source))
        return "the source GID does not exist";
    return NULL;
}

/* On RoCE the kernel finds the next hop and picks the UDP port. */
static bool take_path(nic_qp *qp, const struct ib_uverbs_qp_dest *to)
{
    const nic_adapter *adapter = qp->object.adapter;
    nic_path path = {.grh = to->is_global && !adapter->profile.roce,
                     .lid = to->dlid,
                     .udp_port = (uint16_t)(NIC_MIN_UDP_PORT | qp->object.id),
                     .gid_index = to->sgid_index,
                     .service_level = to->sl,
                     .traffic_class = to->traffic_class,
                     .hop_limit = to->hop_limit};
    memcpy(path.gid, to->dgid, sizeof path.gid);
    nic_gid source;
    if (adapter->profile.roce && !(nic_gid_at(adapter, path.gid_index, &source) &&
                                   nic_resolve_mac(&source, path.gid, path.mac)))
        return false;
    qp->path = path;
    return true;
}

static uint32_t log_of(uint32_t value)
{
    return value ? 31 - (uint32_t)__builtin_clz(value) : 0;
}

static void take_attributes(nic_qp *qp, const struct ib_uverbs_modify_qp *wanted)
{
    if (wanted->attr_mask & IBV_QP_ACCESS_FLAGS) {
        qp->allows_read = wanted->qp_access_flags & IBV_ACCESS_REMOTE_READ;
        qp->allows_write = wanted->qp_access_flags & IBV_ACCESS_REMOTE_WRITE;
        qp->allows_atomic = wanted->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC;
        qp->atomic_mode = STANDARD_ATOMICS;
    }
    if (wanted->attr_mask & IBV_QP_PKEY_INDEX) {
        qp->pkey_index = wanted->pkey_index;
        qp->counter_set = nic_counter_set(qp->object.adapter);
    }
    if (wanted->attr_mask & IBV_QP_AV) {
        nic_count_qp(qp);
        qp->rnr_timer = wanted->min_rnr_timer;
        qp->mtu = wanted->path_mtu;
        qp->log_max_message = log_of(nic_verbs_limits(qp->object.adapter).max_message);
        qp->remote_qpn = wanted->dest_qp_num;
        qp->receive_psn = wanted->rq_psn & LARGEST_24_BITS;
        qp->log_reads_served = log_of(wanted->max_dest_rd_atomic);
        if (wanted->max_dest_rd_atomic == 0)
            qp->allows_read = qp->allows_atomic = false;
    }
    if (wanted->attr_mask & IBV_QP_SQ_PSN) {
        qp->ack_timeout = wanted->timeout;
        qp->retries = wanted->retry_cnt;
        qp->rnr_retries = wanted->rnr_retry;
        qp->send_psn = wanted->sq_psn & LARGEST_24_BITS;
        qp->log_reads_issued = log_of(wanted->max_rd_atomic);
    }
}

/* The plain command is a prefix of the extended one. */
int nic_modify_verbs_qp(const nic_request *request)
{
    struct ib_uverbs_modify_qp wanted;
    nic_input(request, UVERBS_ATTR_CORE_IN, &wanted, sizeof wanted);
    nic_qp *qp = nic_find_handle(request->context, NIC_QP, wanted.qp_handle);
    if (!qp || !qp->object.verbs)
        return refuse(3, "MODIFY_QP", "the QP is not this context's");
    nic_qp_state state = wanted.attr_mask & IBV_QP_STATE ? wanted.qp_state : qp->state;
    const char *fault = fault_in_step(qp->state, state, wanted.attr_mask);
    if (!fault)
        fault = fault_in_values(qp->object.adapter, &wanted);
    if (fault)
        return refuse(29, "MODIFY_QP", fault);
    if (wanted.attr_mask & IBV_QP_AV &&
        nic_is_foreign_gid(qp->object.adapter, wanted.dest.sgid_index))
        return ENODEV;
    if (wanted.attr_mask & IBV_QP_AV && !take_path(qp, &wanted.dest))
        return ETIMEDOUT;
    take_attributes(qp, &wanted);
    if (state == NIC_RST)
        nic_reset_qp(qp);
    qp->state = state;
    nic_forget_peers();
    return 0;
}
