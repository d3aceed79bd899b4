#include "engine/verbs/transport.h"

#include <errno.h>

#include <warpbell/impl/primitives.h>

enum { LONGEST_CHAIN = 64, COMPLETIONS_A_POLL = 16 };

typedef struct chain {
    struct ibv_send_wr work[LONGEST_CHAIN];
    struct ibv_sge pieces[LONGEST_CHAIN];
    wb_verbs_position after[LONGEST_CHAIN];
    uint32_t length;
} chain;

/* One queue, and all that serves it. */
typedef struct sender {
    const wb_verbs_proxy *verbs;
    wb_proxy_queue *queue;
    wb_verbs_link *link;
} sender;

static sender sender_of(wb_proxy *proxy, wb_proxy_queue *queue)
{
    const wb_verbs_proxy *verbs = (const wb_verbs_proxy *)proxy;
    return (sender){verbs, queue, &verbs->links[queue - proxy->queues]};
}

static uint32_t smaller(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

static const wb_verbs_rank_info *far_adapter(sender from)
{
    return &from.verbs->rank_infos[from.queue->peer].on[from.link->adapter];
}

uint32_t wb_verbs_submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    const sender from = sender_of(proxy, queue);
    if (from.link->accepted - queue->finished == from.verbs->ring_size)
        return 0;
    const uint32_t at = from.link->accepted++ & (from.verbs->ring_size - 1);
    from.link->requests[at] = *request;
    if (request->kind == WB_REQUEST_SET)
        from.link->words[at] = request->value;
    const uint32_t longest = smaller(from.verbs->devices[from.link->adapter].rank_info.max_message,
                                     far_adapter(from)->max_message);
    return from.link->requests[at].bytes = smaller(request->bytes, longest);
}

/* Fails the queue, unless it has failed already. Returns false, for the caller to return. */
static bool fail(wb_proxy_queue *queue, wb_syndrome syndrome)
{
    if (!queue->syndrome)
        queue->syndrome = syndrome;
    return false;
}

static wb_syndrome syndrome_of(enum ibv_wc_status status)
{
    switch (status) {
    case IBV_WC_LOC_LEN_ERR:
        return WB_SYNDROME_LOCAL_LENGTH;
    case IBV_WC_LOC_QP_OP_ERR:
        return WB_SYNDROME_BAD_WQE;
    case IBV_WC_LOC_PROT_ERR:
        return WB_SYNDROME_LOCAL_PROTECTION;
    case IBV_WC_WR_FLUSH_ERR:
        return WB_SYNDROME_FLUSHED;
    case IBV_WC_BAD_RESP_ERR:
        return WB_SYNDROME_BAD_RESPONSE;
    case IBV_WC_LOC_ACCESS_ERR:
        return WB_SYNDROME_LOCAL_ACCESS;
    case IBV_WC_REM_INV_REQ_ERR:
        return WB_SYNDROME_REMOTE_INVALID_REQUEST;
    case IBV_WC_REM_ACCESS_ERR:
        return WB_SYNDROME_REMOTE_ACCESS;
    case IBV_WC_REM_OP_ERR:
        return WB_SYNDROME_REMOTE_OPERATION;
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RESP_TIMEOUT_ERR:
        return WB_SYNDROME_RETRIES_EXHAUSTED;
    case IBV_WC_RNR_RETRY_EXC_ERR:
        return WB_SYNDROME_RNR_RETRIES_EXHAUSTED;
    case IBV_WC_REM_ABORT_ERR:
        return WB_SYNDROME_REMOTE_ABORT;
    default:
        return WB_SYNDROME_ADAPTER;
    }
}

/* A completion covers all earlier work requests. Its wr_id holds the counts of requests and of work
 * requests up to it. Returns false after a failure. */
static bool take_completions(sender from)
{
    struct ibv_wc completions[COMPLETIONS_A_POLL];
    for (int count = COMPLETIONS_A_POLL;
         count == COMPLETIONS_A_POLL && from.link->completed != from.link->posted.work_requests;) {
        count = ibv_poll_cq(from.link->pair.cq, COMPLETIONS_A_POLL, completions);
        if (count < 0)
            return fail(from.queue, WB_SYNDROME_ADAPTER);
        for (int i = 0; i < count; i++) {
            if (completions[i].status != IBV_WC_SUCCESS) {
                from.queue->vendor_syndrome = (uint8_t)completions[i].vendor_err;
                return fail(from.queue, syndrome_of(completions[i].status));
            }
            from.queue->finished = (uint32_t)(completions[i].wr_id >> 32);
            from.link->completed = (uint32_t)completions[i].wr_id;
        }
    }
    return true;
}

static const wb_copy_of *peers_copy(sender from, int buffer_index)
{
    return &from.verbs->proxy.buffers[buffer_index].memory->copies[from.queue->peer];
}

static void aim(sender from, struct ibv_send_wr *work, enum ibv_wr_opcode opcode,
                const wb_copy_of *copy, uint64_t offset)
{
    work->opcode = opcode;
    work->wr.rdma.remote_addr = copy->address + offset;
    work->wr.rdma.rkey = (uint32_t)copy->network_keys[from.link->adapter];
}

static struct ibv_sge word_at(sender from, uint32_t index, uint32_t bytes)
{
    return (struct ibv_sge){(uint64_t)&from.link->words[index], bytes, from.link->words_key};
}

static struct ibv_sge sink_of(sender from)
{
    return word_at(from, from.verbs->ring_size, sizeof(uint64_t));
}

static struct ibv_sge local_end(sender from, const wb_request *request)
{
    return (struct ibv_sge){(uint64_t)request->local, request->bytes,
                            from.verbs->regions[from.link->adapter][request->local_buffer]->lkey};
}

static void describe_transfer(sender from, const wb_request *request, struct ibv_send_wr *work,
                              wb_verbs_position *at)
{
    aim(from, work, request->kind == WB_REQUEST_READ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
        peers_copy(from, request->remote_buffer), request->remote_offset);
    *work->sg_list = local_end(from, request);
    at->writes_unconfirmed |= request->kind == WB_REQUEST_WRITE;
    at->requests++;
}

/* A set may pass earlier writes under adaptive routing, and an atomic with relaxed keys. Plain
 * verbs can neither detect these nor ask for strong order. But a READ passes no write, and a fence
 * holds the word back until the READ is answered. */
static void describe_word(sender from, const wb_request *request, struct ibv_send_wr *work,
                          wb_verbs_position *at)
{
    const bool may_pass = request->kind == WB_REQUEST_SET || far_adapter(from)->relaxed_keys;
    if (may_pass && at->writes_unconfirmed) {
        aim(from, work, IBV_WR_RDMA_READ, peers_copy(from, WBI_SCRATCH_BUFFER),
            WBI_SCRATCH_CONSTANT);
        *work->sg_list = sink_of(from);
        at->writes_unconfirmed = false;
        return;
    }
    const wb_copy_of *copy = peers_copy(from, request->remote_buffer);
    work->send_flags = may_pass ? IBV_SEND_FENCE : 0;
    if (request->kind == WB_REQUEST_SET) {
        aim(from, work, IBV_WR_RDMA_WRITE, copy, request->remote_offset);
        work->send_flags |= from.link->pair.inlines_words ? IBV_SEND_INLINE : 0;
        *work->sg_list = word_at(from, at->requests & (from.verbs->ring_size - 1), request->bytes);
        at->writes_unconfirmed = true;
    } else {
        const bool compares = request->kind == WB_REQUEST_COMPARE_SWAP;
        work->opcode = compares ? IBV_WR_ATOMIC_CMP_AND_SWP : IBV_WR_ATOMIC_FETCH_AND_ADD;
        work->wr.atomic.remote_addr = copy->address + request->remote_offset;
        work->wr.atomic.rkey = (uint32_t)copy->network_keys[from.link->adapter];
        work->wr.atomic.compare_add = compares ? request->expected : request->value;
        work->wr.atomic.swap = compares ? request->value : 0;
        *work->sg_list =
            wb_request_kind_fetches(request->kind) ? local_end(from, request) : sink_of(from);
    }
    at->requests++;
}

static wb_syndrome objection_to(const wb_proxy *proxy, const wb_request *request)
{
    if (!wb_request_buffers_live(request, proxy->buffers))
        return WB_SYNDROME_REMOTE_ACCESS;
    /* Kernels post no 32-bit atomic on links without WBI_LINK_MASKED_ATOMICS. */
    return request->kind >= WB_REQUEST_ADD && request->bytes != sizeof(uint64_t)
               ? WB_SYNDROME_BAD_WQE
               : WB_SYNDROME_NONE;
}

/* Builds the next chain of work requests. The last one asks for a completion, and so does one in
 * every half of the send queue, so that the queue drains even if the driver refuses the end of a
 * chain. Returns the syndrome of an invalid request that ended the chain, if one did. */
static wb_syndrome build_chain(sender from, chain *batch)
{
    const wb_verbs_link *link = from.link;
    wb_verbs_position at = link->posted;
    const uint32_t room =
        smaller(link->pair.capacity - (at.work_requests - link->completed), LONGEST_CHAIN);
    const uint32_t signal_every = (link->pair.capacity + 1) / 2;
    wb_syndrome objection = WB_SYNDROME_NONE;
    for (batch->length = 0; batch->length < room && at.requests != link->accepted;) {
        const wb_request *next = &link->requests[at.requests & (from.verbs->ring_size - 1)];
        objection = objection_to(&from.verbs->proxy, next);
        if (objection)
            break;
        struct ibv_send_wr *work = &batch->work[batch->length];
        *work = (struct ibv_send_wr){
            .next = work + 1, .sg_list = &batch->pieces[batch->length], .num_sge = 1};
        if (wb_request_is_transfer(next))
            describe_transfer(from, next, work, &at);
        else
            describe_word(from, next, work, &at);
        at.work_requests++;
        work->wr_id = (uint64_t)at.requests << 32 | at.work_requests;
        work->send_flags |= at.work_requests % signal_every ? 0 : IBV_SEND_SIGNALED;
        batch->after[batch->length++] = at;
    }
    if (batch->length) {
        batch->work[batch->length - 1].next = NULL;
        batch->work[batch->length - 1].send_flags |= IBV_SEND_SIGNALED;
    }
    return objection;
}

/* Returns whether another chain may follow at once. What the driver did not take is built again
 * later. */
static bool post_chain(sender from)
{
    chain batch;
    const wb_syndrome objection = build_chain(from, &batch);
    if (!batch.length)
        return fail(from.queue, objection);
    struct ibv_send_wr *refused = batch.work;
    const int result = ibv_post_send(from.link->pair.qp, batch.work, &refused);
    const ptrdiff_t taken = !result ? batch.length : refused ? refused - batch.work : 0;
    if (taken)
        from.link->posted = batch.after[taken - 1];
    /* Drivers return an errno value, its negative, or -1 with errno set. */
    const int error = result == -1 ? errno : result < 0 ? -result : result;
    if (!result || error == ENOMEM || error == EAGAIN)
        return !result;
    take_completions(from); /* some refuse posts to a QP that has failed, and its CQ says why */
    return fail(from.queue, WB_SYNDROME_ADAPTER);
}

/* Checks the cut word too: when a stopped process resumes, this thread may run before the one that
 * cuts the queue pair. */
void wb_verbs_progress(wb_proxy *proxy, wb_proxy_queue *queue)
{
    const sender from = sender_of(proxy, queue);
    for (bool more = take_completions(from);
         more && from.link->posted.requests != from.link->accepted && !wb_load32(queue->cut);)
        more = post_chain(from);
}
