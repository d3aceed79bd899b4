/* Carries out one WQE (rules 15 to 21). Keys and the peer are looked up afresh at every step,
 * since either may be destroyed while the WQE waits. */
#include <rdma/ib_user_ioctl_verbs.h>
#include <string.h>

#include "wqe.h"

enum { RETRY_NS = 20 * 1000 * 1000, MASKED_ATOMIC_MODE = 3, SPLIT_ATOMIC_ODDS = 8 };
enum { SAMPLE_BYTES = 16 << 10 };

/* A WQE's keys and addresses, turned into memory. */
typedef struct resolved {
    nic_adapter *target; /* NULL when nothing leaves the adapter */
    nic_qp *refuser;     /* the responder, if the failure is its answer */
    nic_span remote;
    bool relaxed; /* may pass earlier relaxed writes, and be passed */
    nic_span local[NIC_MAX_SEGMENTS];
} resolved;

static const nic_mr *translate(const nic_qp *qp, bool remote, uint32_t key, uint64_t address,
                               uint64_t bytes, uint32_t access, nic_span *memory)
{
    const nic_mr *mr = nic_find_id(NULL, NIC_MR, key >> 8);
    if (!mr || key != (remote ? mr->rkey : mr->lkey) || mr->pd != qp->pd ||
        (mr->access & access) != access || address < mr->iova ||
        !nic_fits(mr->memory, address - mr->iova, bytes))
        return NULL;
    *memory = nic_slice(mr->memory, address - mr->iova, bytes);
    return mr;
}

static bool has_response(const nic_wqe *wqe)
{
    return wqe->opcode == NIC_OP_READ || wqe->operands;
}

static bool is_masked(const nic_wqe *wqe)
{
    return wqe->opcode == NIC_OP_MASKED_ADD || wqe->opcode == NIC_OP_MASKED_COMPARE_SWAP;
}

static uint8_t resolve_local(const nic_qp *qp, const nic_wqe *wqe, resolved *to)
{
    uint32_t access = has_response(wqe) ? IB_UVERBS_ACCESS_LOCAL_WRITE : 0;
    if (wqe->bytes > UINT64_C(1) << qp->log_max_message ||
        (wqe->operands && wqe->segments[0].bytes != wqe->bytes))
        return NIC_SYNDROME_LOCAL_LENGTH;
    for (unsigned i = 0; i < wqe->segment_count; i++) {
        const nic_segment *from = &wqe->segments[i];
        if (!translate(qp, false, from->lkey, from->address, from->bytes, access, &to->local[i]))
            return NIC_SYNDROME_LOCAL_PROTECTION;
    }
    return 0;
}

static uint8_t resolve_at_responder(const nic_qp *peer, const nic_wqe *wqe, resolved *to)
{
    bool allowed = peer->allows_write;
    uint32_t access = IB_UVERBS_ACCESS_REMOTE_WRITE;
    if (wqe->opcode == NIC_OP_READ) {
        allowed = peer->allows_read;
        access = IB_UVERBS_ACCESS_REMOTE_READ;
    } else if (wqe->operands) {
        allowed = peer->allows_atomic;
        access = IB_UVERBS_ACCESS_REMOTE_ATOMIC;
    }
    if (!allowed)
        return NIC_SYNDROME_REMOTE_ACCESS;
    if (peer->object.verbs && wqe->bytes > UINT64_C(1) << peer->log_max_message)
        return NIC_SYNDROME_INVALID_REQUEST;
    to->target = peer->object.adapter;
    if (wqe->operands && (peer->atomic_mode == 0 || wqe->remote_address % wqe->bytes != 0))
        return NIC_SYNDROME_INVALID_REQUEST;
    if (is_masked(wqe) &&
        (peer->atomic_mode < MASKED_ATOMIC_MODE || to->target->profile.no_masked_atomics))
        return NIC_SYNDROME_INVALID_REQUEST;
    if (wqe->bytes == 0)
        return 0;
    const nic_mr *mr =
        translate(peer, true, wqe->rkey, wqe->remote_address, wqe->bytes, access, &to->remote);
    if (!mr)
        return NIC_SYNDROME_REMOTE_ACCESS;
    const bool routed_adaptively =
        wqe->opcode == NIC_OP_WRITE && to->target->profile.placement != MODEL_IN_ORDER;
    to->relaxed = (mr->access & IB_UVERBS_ACCESS_RELAXED_ORDERING || routed_adaptively) &&
                  wqe->fence != NIC_FENCE_STRONG;
    return 0;
}

static uint8_t resolve(nic_qp *qp, const nic_wqe *wqe, resolved *to)
{
    to->target = NULL;
    to->refuser = NULL;
    to->remote = to->local[0] = (nic_span){0};
    to->relaxed = false;
    uint8_t syndrome = resolve_local(qp, wqe, to);
    if (syndrome || wqe->opcode == NIC_OP_NOP || wqe->opcode == NIC_OP_DUMP)
        return syndrome;
    nic_qp *peer = nic_reachable_peer(qp);
    if (!peer)
        return NIC_SYNDROME_RETRIES_EXHAUSTED;
    syndrome = resolve_at_responder(peer, wqe, to);
    if (syndrome && peer != qp) /* its own failure stops a QP that is its own peer */
        to->refuser = peer;
    return syndrome;
}

static bool keeps_retrying(nic_next_wqe *next)
{
    uint64_t now_ns = nic_clock_ns();
    if (next->give_up_ns == 0)
        next->give_up_ns = now_ns + RETRY_NS;
    return now_ns < next->give_up_ns;
}

static void read_now(void *to, nic_span from)
{
    nic_memory_read(to, from);
    nic_memory_sync();
}

static uint64_t digest_sample(const nic_next_wqe *next, const resolved *at)
{
    static uint64_t words[SAMPLE_BYTES / sizeof(uint64_t)];
    size_t count = (next->sample_bytes + sizeof words[0] - 1) / sizeof words[0];
    words[count - 1] = 0;
    read_now(words,
             nic_slice(at->local[next->sample_segment], next->sample_offset, next->sample_bytes));
    uint64_t digest = 0;
    for (size_t i = 0; i < count; i++) {
        digest = (digest ^ words[i]) * 0x9e3779b97f4a7c15;
        digest ^= digest >> 32;
    }
    return digest;
}

/* Rule 19, on a sample: a WRITE may be 1 GiB long. */
static void sample_source(nic_next_wqe *next, const nic_wqe *wqe, const resolved *at)
{
    next->sample_segment = (unsigned)nic_random_below(wqe->segment_count);
    uint64_t bytes = at->local[next->sample_segment].bytes;
    next->sample_bytes = bytes < SAMPLE_BYTES ? bytes : SAMPLE_BYTES;
    next->sample_offset = nic_random_below(bytes - next->sample_bytes + 1);
    next->sample_digest = digest_sample(next, at);
}

static void admit(nic_qp *qp, const nic_wqe *wqe, const resolved *at, bool is_valid)
{
    nic_adapter *adapter = qp->object.adapter;
    nic_next_wqe *next = &qp->sq.next;
    next->admitted = true;
    next->due = nic_now_or_later();
    if (adapter->wqes_until_failure > 0 && --adapter->wqes_until_failure == 0)
        next->injected_syndrome = adapter->failure_syndrome;
    if (!is_valid || nic.discard || wqe->opcode != NIC_OP_WRITE || wqe->segment_count == 0)
        return;
    for (unsigned i = 0; i < wqe->segment_count; i++) /* an adapter sees its own writes */
        nic_flush_overlapping(adapter, at->local[i]);
    if (next->due > nic.sweep && !nic.sources_may_change)
        sample_source(next, wqe, at);
}

static void send_write(nic_qp *qp, const nic_wqe *wqe, const resolved *at)
{
    const nic_next_wqe *next = &qp->sq.next;
    if (next->sample_bytes > 0 && digest_sample(next, at) != next->sample_digest)
        nic_trap(19, "the source of WQE %u of QP 0x%x changed before it was sent",
                 (uint16_t)qp->sq.started, qp->object.id);
    nic_write write = {.target = at->target,
                       .destination = at->remote,
                       .bytes = wqe->inline_data,
                       .relaxed = at->relaxed,
                       .is_payload = wqe->bytes > sizeof(uint64_t)};
    if (wqe->inline_data && wqe->bytes > 0)
        nic_deliver_write(qp, write);
    uint64_t offset = 0;
    for (unsigned i = 0; i < wqe->segment_count; offset += at->local[i++].bytes) {
        write.source = at->local[i];
        write.destination = nic_slice(at->remote, offset, write.source.bytes);
        nic_deliver_write(qp, write);
    }
}

/* A load and a later store, with only the same adapter's atomics kept out between (rule 18). */
static bool try_atomic(nic_qp *qp, const nic_wqe *wqe, const resolved *at)
{
    nic_next_wqe *next = &qp->sq.next;
    if (!next->atomic_loaded) {
        if (nic.sweep < at->target->atomics_resume_at)
            return false;
        nic_land_earlier_writes(qp, at->relaxed);
        nic_flush_overlapping(at->target, at->remote);
        read_now(&next->old_value, at->remote);
        next->atomic_loaded = true;
        if (nic_one_in(SPLIT_ATOMIC_ODDS)) {
            next->due = nic.sweep + 1;
            at->target->atomics_resume_at = next->due + 1;
            return false;
        }
    }
    uint64_t value = nic_apply_atomic(wqe, next->old_value);
    nic_memory_write(at->remote, &value);
    return true;
}

static void count(model_counters *counters, const nic_wqe *wqe)
{
    if (wqe->opcode == NIC_OP_WRITE) {
        counters->inline_writes += wqe->inline_data != NULL;
        counters->writes += wqe->inline_data == NULL;
        counters->bytes_written += wqe->bytes;
    }
    counters->reads += wqe->opcode == NIC_OP_READ;
    counters->dumps += wqe->opcode == NIC_OP_DUMP;
    counters->atomics += wqe->operands && !is_masked(wqe);
    counters->masked_atomics += is_masked(wqe);
}

bool nic_try_to_start(nic_qp *qp, const nic_wqe *wqe, nic_operation *operation)
{
    nic_next_wqe *next = &qp->sq.next;
    unsigned awaited = qp->sq.responses_awaited;
    if ((wqe->fence >= NIC_FENCE && awaited > 0) ||
        (has_response(wqe) && awaited >= 1u << qp->log_reads_issued))
        return false;

    resolved at;
    uint8_t syndrome = resolve(qp, wqe, &at);
    if (!next->admitted)
        admit(qp, wqe, &at, syndrome == 0);
    if (next->injected_syndrome)
        syndrome = next->injected_syndrome;
    else if (syndrome == NIC_SYNDROME_RETRIES_EXHAUSTED && keeps_retrying(next))
        return false;
    if (at.refuser) {
        if (awaited > 0) /* it answers earlier requests before it stops */
            return false;
        nic_refuse_request(at.refuser, syndrome);
    }
    operation->completion.syndrome = syndrome;
    if (syndrome)
        return true;
    if (nic.sweep < next->due)
        return false;

    if (!nic.discard) {
        if (wqe->operands && !try_atomic(qp, wqe, &at))
            return false;
        if (wqe->opcode == NIC_OP_WRITE)
            send_write(qp, wqe, &at);
        else if (wqe->opcode == NIC_OP_DUMP)
            nic_flush_by_reading(qp->object.adapter, at.local[0]);
    }
    count(&qp->object.adapter->counters, wqe);
    qp->object.adapter->counters.verbs_wqes += qp->object.verbs;
    operation->old_value = next->old_value;
    operation->awaits_response = has_response(wqe);
    operation->completion.bytes = has_response(wqe) ? (uint32_t)wqe->bytes : 0;
    return true;
}

static uint8_t take_atomic_result(const nic_qp *qp, const nic_wqe *wqe, uint64_t old_value)
{
    resolved at = {.target = NULL};
    uint8_t syndrome = resolve_local(qp, wqe, &at);
    if (syndrome)
        return syndrome;
    uint8_t result[sizeof old_value];
    memcpy(result, &old_value, sizeof result);
    if (wqe->bytes == 4 || qp->object.adapter->profile.big_endian_atomic_results)
        nic_store_be(result, wqe->bytes, old_value);
    nic_flush_overlapping(qp->object.adapter, at.local[0]);
    nic_memory_write(at.local[0], result);
    return 0;
}

/* A READ looks at the remote memory only now, so unfenced later writes overtake it (rule 21). */
static uint8_t take_read_result(nic_qp *qp, const nic_wqe *wqe)
{
    resolved at;
    uint8_t syndrome = resolve(qp, wqe, &at);
    if (at.refuser)
        nic_refuse_request(at.refuser, syndrome);
    if (syndrome)
        return syndrome;
    nic_land_earlier_writes(qp, false);
    if (wqe->bytes > 0) /* an empty one never reaches memory, so it flushes nothing */
        nic_flush_by_reading(at.target, at.remote);
    uint64_t offset = 0;
    for (unsigned i = 0; i < wqe->segment_count; offset += at.local[i++].bytes)
        nic_deliver_read(qp->object.adapter, at.local[i],
                         nic_slice(at.remote, offset, at.local[i].bytes));
    return 0;
}

void nic_take_response(nic_qp *qp, const nic_wqe *wqe, nic_operation *operation)
{
    if (nic.discard)
        return;
    operation->completion.syndrome = wqe->operands
                                         ? take_atomic_result(qp, wqe, operation->old_value)
                                         : take_read_result(qp, wqe);
}
