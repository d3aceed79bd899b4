/* Doorbells and doorbell records: how far a queue may be fetched (rules 9 to 13). */
#include <string.h>

#include "nic.h"

enum { FIRST_REGISTER = 0x800, REGISTER_STRIDE = 0x100, REGISTERS = 4, HALF_RANGE = 1 << 15 };

/* The store that was found may have hidden others, so it also stands for every QP that may use
 * the same register (rule 10). libmlx5 rings a verbs QP through two registers in turn. */
static void wake_sharers(const nic_uar *uar, const uint64_t *doorbell_register)
{
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        if (qp->uar == uar && qp->state >= NIC_RTS &&
            (qp->object.verbs || !qp->sq.doorbell_register ||
             qp->sq.doorbell_register == doorbell_register))
            qp->sq.dbrec_wanted = true;
}

static void take_doorbell(const nic_uar *uar, const uint64_t *doorbell_register, uint64_t stored)
{
    uint8_t bytes[8];
    memcpy(bytes, &stored, sizeof bytes);
    uint32_t qpn = (uint32_t)nic_load_be(bytes + 4, 3);
    nic_qp *qp = nic_find_id(NULL, NIC_QP, qpn);
    uar->object.adapter->counters.doorbells++;
    wake_sharers(uar, doorbell_register);

    if (qpn == 0) {
        nic_trap(9, "a doorbell names no QP: it was not one 8-byte store");
    } else if (!qp) {
        nic_trap(9, "a doorbell names the unknown QP 0x%x", qpn);
    } else if (qp->uar != uar) {
        nic_trap(9, "QP 0x%x is rung through a UAR page that is not its own", qpn);
    } else if (qp->state < NIC_RTS) {
        nic_trap(9, "QP 0x%x is rung before RTS", qpn);
    } else {
        /* libmlx5 rings with the last WQE's index and size, a GPU with the next index and 0. */
        qp->sq.doorbell_index = (uint16_t)(nic_load_be(bytes + 1, 2) + ((bytes[7] & 0x3f) + 3) / 4);
        qp->sq.doorbell_register = doorbell_register;
        qp->sq.doorbell_seen = qp->sq.dbrec_wanted = true;
    }
}

void nic_poll_doorbells(void)
{
    for (nic_uar *uar = nic_first(NIC_UAR); uar; uar = nic_after(uar)) {
        if (uar->object.context->deaf)
            continue;
        for (size_t i = 0; i < REGISTERS; i++) {
            uint64_t *word = (uint64_t *)(uar->page + FIRST_REGISTER + i * REGISTER_STRIDE);
            if (__atomic_load_n(word, __ATOMIC_ACQUIRE) != 0)
                take_doorbell(uar, word, __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE));
        }
    }
}

/* On the host the send word is loaded alone: ThreadSanitizer pairs an acquire only with a release
 * at the same address. */
void nic_read_dbrec(nic_qp *qp)
{
    size_t step = qp->dbrec.on_gpu ? NIC_DBREC_BYTES : 4;
    for (size_t at = 0; at < NIC_DBREC_BYTES; at += step)
        nic_memory_read(qp->sq.dbrec_bytes + at, nic_slice(qp->dbrec, at, step));
}

static bool accept_dbrec(nic_qp *qp)
{
    nic_send_queue *sq = &qp->sq;
    uint16_t index = (uint16_t)nic_load_be(sq->dbrec_bytes + 6, 2);
    uint16_t advance = (uint16_t)(index - sq->dbrec);
    if (nic_load_be(sq->dbrec_bytes, 6) != 0) {
        nic_trap(11, "the record of QP 0x%x has bits set outside bytes 6 and 7", qp->object.id);
    } else if (advance > HALF_RANGE) {
        nic_trap(11, "the record of QP 0x%x went back from %u to %u", qp->object.id,
                 (uint16_t)sq->dbrec, index);
    } else if (sq->dbrec + advance - sq->reported > qp->depth) {
        nic_trap(13, "QP 0x%x of depth %u is posted up to %u, but completed only up to %u",
                 qp->object.id, qp->depth, index, (uint16_t)sq->reported);
    } else {
        sq->dbrec += advance;
        return true;
    }
    return false;
}

static bool accept_doorbell(nic_qp *qp, uint64_t *index)
{
    nic_send_queue *sq = &qp->sq;
    uint16_t behind = (uint16_t)(sq->dbrec - sq->doorbell_index);
    if (behind > HALF_RANGE || behind > sq->dbrec) {
        nic_trap(11, "QP 0x%x is rung for %u while its record says %u", qp->object.id,
                 sq->doorbell_index, (uint16_t)sq->dbrec);
        return false;
    }
    *index = sq->dbrec - behind;
    if (*index < sq->last_doorbell)
        qp->object.adapter->counters.stale_doorbells += !qp->object.verbs;
    else
        sq->last_doorbell = *index;
    return true;
}

/* The record was read after the doorbell. A queue that breaks a rule fails, to end its waiters. */
void nic_follow_dbrec(nic_qp *qp)
{
    nic_send_queue *sq = &qp->sq;
    bool was_rung = sq->doorbell_seen;
    uint64_t limit = 0;
    sq->doorbell_seen = sq->dbrec_wanted = false;
    if (!accept_dbrec(qp) || (was_rung && !accept_doorbell(qp, &limit)))
        qp->state = NIC_ERR;
    /* A stale doorbell may have hidden the newest one, and a poll cannot tell which of a verbs QP's
     * two registers was written last. */
    if (!was_rung || qp->object.verbs || limit < sq->last_doorbell || qp->state == NIC_ERR ||
        nic_one_in(2))
        limit = sq->dbrec;
    if (limit <= sq->rung)
        return;
    if (sq->fetched == sq->rung)
        sq->fetch_due = nic_now_or_later();
    sq->rung = limit;
}
