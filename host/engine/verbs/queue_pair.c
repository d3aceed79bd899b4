#include "engine/verbs/queue_pair.h"

#include "base/error.h"

static bool create_qp(wb_verbs_pair *pair, const wb_verbs_device *device, uint32_t inline_bytes)
{
    /* Nothing is ever received, but not every driver makes an empty receive queue. */
    struct ibv_qp_init_attr wanted = {.send_cq = pair->cq,
                                      .recv_cq = pair->cq,
                                      .cap = {.max_send_wr = pair->capacity,
                                              .max_recv_wr = 1,
                                              .max_send_sge = 1,
                                              .max_recv_sge = 1,
                                              .max_inline_data = inline_bytes},
                                      .qp_type = IBV_QPT_RC};
    pair->qp = wb_verbs.ibv_create_qp(device->domain.pd, &wanted);
    pair->inlines_words = wanted.cap.max_inline_data >= sizeof(uint64_t);
    return pair->qp;
}

static wb_status creation_failed(const wb_verbs_device *device, const char *what)
{
    const wb_status status =
        wb_fail_errno(errno, "cannot create a %s on %s", what, device->port.adapter);
    return wb_fail(status, "%s%s", wb_last_error(),
                   status == WB_ERR_NOMEM
                       ? "; raise the memlock limit (ulimit -l), or lower WB_CHANNELS"
                       : "");
}

wb_status wb_verbs_pair_create(wb_verbs_pair *pair, const wb_verbs_device *device,
                               uint32_t capacity)
{
    pair->capacity = capacity < device->max_queue ? capacity : device->max_queue;
    pair->cq = wb_verbs.ibv_create_cq(device->context, (int)pair->capacity, NULL, NULL, 0);
    if (!pair->cq)
        return creation_failed(device, "completion queue");
    /* No query gives the inline limit: an adapter refuses what it cannot do. */
    return create_qp(pair, device, sizeof(uint64_t)) || create_qp(pair, device, 0)
               ? WB_OK
               : creation_failed(device, "queue pair");
}

void wb_verbs_pair_destroy(wb_verbs_pair *pair)
{
    if (pair->qp)
        wb_verbs.ibv_destroy_qp(pair->qp);
    if (pair->cq)
        wb_verbs.ibv_destroy_cq(pair->cq);
}

static wb_status move_to(const wb_verbs_pair *pair, const wb_verbs_device *device,
                         struct ibv_qp_attr *attributes, enum ibv_qp_state state, int mask)
{
    static const char *const names[] = {[IBV_QPS_INIT] = "INIT",
                                        [IBV_QPS_RTR] = "RTR",
                                        [IBV_QPS_RTS] = "RTS",
                                        [IBV_QPS_ERR] = "ERR"};
    attributes->qp_state = state;
    const int error = wb_verbs.ibv_modify_qp(pair->qp, attributes, IBV_QP_STATE | mask);
    if (state == IBV_QPS_RTR && device->port.address.roce &&
        (error == ETIMEDOUT || error == ENETUNREACH || error == EHOSTUNREACH || error == ENODEV))
        return wb_path_unresolved(&device->port, error);
    return error ? wb_fail_errno(error, "cannot move a queue pair of %s to %s",
                                 device->port.adapter, names[state])
                 : WB_OK;
}

wb_status wb_verbs_pair_connect(const wb_verbs_pair *pair, const wb_verbs_device *device,
                                uint32_t remote_qpn, const wb_verbs_rank_info *remote,
                                const wb_path *path)
{
    struct ibv_qp_attr attributes = {
        .port_num = path->port,
        .pkey_index = path->pkey_index,
        .qp_access_flags =
            IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
        .ah_attr = wb_path_attributes(path),
        .path_mtu = (enum ibv_mtu)path->mtu,
        .dest_qp_num = remote_qpn,
        .max_dest_rd_atomic = device->rank_info.reads_served,
        .min_rnr_timer = WB_MIN_RNR_NAK,
        .max_rd_atomic = device->reads_issued < remote->reads_served ? device->reads_issued
                                                                     : remote->reads_served,
        .timeout = WB_LOG_ACK_TIMEOUT,
        .retry_cnt = WB_MOST_RETRIES,
        .rnr_retry = WB_MOST_RETRIES};
    WB_TRY(move_to(pair, device, &attributes, IBV_QPS_INIT,
                   IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    WB_TRY(move_to(pair, device, &attributes, IBV_QPS_RTR,
                   IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    return move_to(pair, device, &attributes, IBV_QPS_RTS,
                   IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                       IBV_QP_RNR_RETRY);
}

wb_status wb_verbs_pair_cut(const wb_verbs_pair *pair, const wb_verbs_device *device)
{
    return move_to(pair, device, &(struct ibv_qp_attr){0}, IBV_QPS_ERR, 0);
}
