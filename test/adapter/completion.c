/* Writes CQEs (rules 24 and 25), and checks that the WQEs they cover stayed unchanged (rule 13). */
#include <string.h>

#include "nic.h"

enum { BODY = 32, LAST_WORD = 60, REQUESTER_ERROR = 13, CONSUMER_MASK = 0xffffff };

void nic_read_ring(const nic_qp *qp, uint8_t *copy, uint64_t from, uint64_t to)
{
    while (from < to) {
        uint64_t slot = from % qp->depth;
        uint64_t blocks = to - from < qp->depth - slot ? to - from : qp->depth - slot;
        uint64_t offset = slot * NIC_BLOCK_BYTES;
        nic_memory_read(copy + offset, nic_slice(qp->ring, offset, blocks * NIC_BLOCK_BYTES));
        from += blocks;
    }
}

void nic_compare_reported_wqes(nic_qp *qp)
{
    for (uint64_t index = qp->sq.compared; index < qp->sq.reported; index++) {
        uint64_t offset = index % qp->depth * NIC_BLOCK_BYTES;
        if (memcmp(qp->snapshot + offset, qp->second_look + offset, NIC_BLOCK_BYTES) != 0) {
            nic_trap(13, "block %u of QP 0x%x changed before a CQE covered it", (uint16_t)index,
                     qp->object.id);
            break;
        }
    }
    qp->sq.compared = qp->sq.reported;
}

static bool overruns(const nic_cq *cq)
{
    if (cq->ignores_overrun)
        return false;
    uint8_t consumer[4];
    nic_memory_read(consumer, nic_slice(cq->dbrec, 0, sizeof consumer));
    nic_memory_sync();
    uint64_t unread = (cq->produced - nic_load_be(consumer, sizeof consumer)) & CONSUMER_MASK;
    return unread >= cq->entries.bytes / NIC_CQE_BYTES;
}

/* In words on the host, where a poller may be reading the syndrome that this replaces. */
static void write_body(nic_cq *cq, nic_span entry, const uint8_t *body)
{
    if (cq->collapsed && memcmp(cq->last_body, body, sizeof cq->last_body) == 0)
        return;
    memcpy(cq->last_body, body, sizeof cq->last_body);
    size_t step = entry.on_gpu ? sizeof cq->last_body : 4;
    for (size_t at = 0; at < sizeof cq->last_body; at += step)
        nic_memory_write(nic_slice(entry, BODY + at, step), body + at);
}

static void write_cqe(const nic_qp *qp, const nic_completion *completion)
{
    nic_cq *cq = qp->cq;
    uint64_t size = cq->entries.bytes / NIC_CQE_BYTES;
    uint64_t slot = cq->collapsed ? 0 : cq->produced % size;
    bool owner = cq->collapsed && nic.seeded ? nic_one_in(2) : cq->produced / size % 2;
    cq->produced++;
    qp->object.adapter->counters.completions++;

    uint8_t cqe[NIC_CQE_BYTES] = {0};
    nic_store_be(cqe + 32, 4, qp->user_index);
    nic_store_be(cqe + 44, 4, completion->bytes);
    cqe[54] = completion->syndrome ? MODEL_VENDOR_SYNDROME + completion->syndrome : 0;
    cqe[55] = completion->syndrome;
    cqe[56] = completion->opcode;
    nic_store_be(cqe + 57, 3, qp->object.id);
    nic_store_be(cqe + 60, 2, completion->index);
    cqe[63] = (uint8_t)((completion->syndrome ? REQUESTER_ERROR << 4 : 0) | owner);

    nic_span entry = nic_slice(cq->entries, slot * NIC_CQE_BYTES, NIC_CQE_BYTES);
    write_body(cq, entry, cqe + BODY);
    nic_memory_write(nic_slice(entry, LAST_WORD, 4), cqe + LAST_WORD);
}

static void report(nic_qp *qp)
{
    nic_send_queue *sq = &qp->sq;
    sq->has_unreported = false;
    if (overruns(qp->cq)) {
        if (qp->state != NIC_ERR)
            nic_trap(25, "CQ 0x%x overran, and does not ignore that", qp->cq->object.id);
        qp->state = NIC_ERR;
        return;
    }
    /* Before the CQE, which frees these blocks. After a failure nothing is promised about them. */
    if (qp->state == NIC_ERR)
        sq->compared = sq->unreported.end;
    else
        nic_read_ring(qp, qp->second_look, sq->reported, sq->unreported.end);
    sq->reported = sq->unreported.end;
    write_cqe(qp, &sq->unreported);
}

/* A collapsed CQ shows only the latest completion, but the first error does appear for a moment. */
void nic_complete(nic_qp *qp, const nic_completion *completion)
{
    nic_send_queue *sq = &qp->sq;
    bool is_first_error = completion->syndrome && qp->state != NIC_ERR;
    if (!sq->has_unreported)
        sq->report_due = nic_now_or_later();
    sq->has_unreported = true;
    sq->unreported = *completion;
    if (is_first_error)
        qp->first_syndrome = completion->syndrome;
    if (completion->syndrome) {
        qp->state = NIC_ERR;
        qp->object.adapter->counters.error_completions++;
    }
    if (is_first_error || !qp->cq->collapsed)
        report(qp);
}

void nic_report_if_due(nic_qp *qp)
{
    if (qp->sq.has_unreported && qp->sq.report_due <= nic.sweep)
        report(qp);
}
