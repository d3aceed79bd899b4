/* One sweep over all queues. It goes in phases, so that queues in GPU memory share each sync. */
#include <string.h>

#include "wqe.h"

enum { WQES_PER_TURN = 256 };

static bool window_is_empty(const nic_send_queue *sq)
{
    return sq->window_head == sq->window_tail;
}

static bool fetch(nic_qp *qp)
{
    nic_send_queue *sq = &qp->sq;
    if (sq->fetched == sq->rung || qp->object.adapter->paused || nic.sweep < sq->fetch_due)
        return false;
    nic_read_ring(qp, qp->snapshot, sq->fetched, sq->rung);
    sq->fetched = sq->rung;
    return true;
}

static bool is_well_formed(const nic_qp *qp, nic_wqe *wqe)
{
    if (!nic_decode_wqe(qp, qp->sq.started, wqe))
        return false;
    if (qp->sq.started + wqe->blocks <= qp->sq.fetched)
        return true;
    nic_trap(13, "QP 0x%x is rung for only a part of WQE %u", qp->object.id,
             (uint16_t)qp->sq.started);
    return false;
}

static bool start_next(nic_qp *qp)
{
    nic_send_queue *sq = &qp->sq;
    bool flushing = qp->state == NIC_ERR;
    if (sq->started == sq->fetched || sq->window_tail - sq->window_head == NIC_WINDOW ||
        (qp->object.adapter->paused && !sq->next.atomic_loaded) ||
        (!flushing && (sq->halted || nic.sweep < sq->next.due)))
        return false;

    nic_wqe wqe;
    nic_copy_wqe(qp, sq->started, &wqe);
    nic_operation operation = {.completion = {.index = sq->started, .opcode = wqe.opcode},
                               .signalled = wqe.signalled};
    if (flushing)
        operation.completion.syndrome = NIC_SYNDROME_FLUSHED;
    else if (!is_well_formed(qp, &wqe))
        operation.completion.syndrome = NIC_SYNDROME_BAD_WQE;
    else if (!nic_try_to_start(qp, &wqe, &operation))
        return false;

    sq->started = sq->started + wqe.blocks < sq->fetched ? sq->started + wqe.blocks : sq->fetched;
    operation.completion.end = sq->started;
    if (operation.awaits_response)
        operation.due = nic_one_in(2) ? nic_some_sweeps_later() : nic.sweep;
    else if (!qp->cq->collapsed) /* a collapsed CQ has its own delay, in which it skips values */
        operation.due = nic_now_or_later();
    sq->responses_awaited += operation.awaits_response;
    sq->halted = operation.completion.syndrome != 0;
    sq->window[sq->window_tail++ % NIC_WINDOW] = operation;
    memset(&sq->next, 0, sizeof sq->next);
    return true;
}

static bool finish_oldest(nic_qp *qp)
{
    nic_send_queue *sq = &qp->sq;
    nic_operation *operation = &sq->window[sq->window_head % NIC_WINDOW];
    if (window_is_empty(sq) || nic.sweep < operation->due)
        return false;
    if (qp->state == NIC_ERR) {
        if (!operation->completion.syndrome)
            operation->completion.syndrome = NIC_SYNDROME_FLUSHED;
    } else if (operation->awaits_response) {
        nic_wqe wqe;
        nic_copy_wqe(qp, operation->completion.index, &wqe);
        if (nic_decode_wqe(qp, operation->completion.index, &wqe))
            nic_take_response(qp, &wqe, operation);
    }
    sq->responses_awaited -= operation->awaits_response;
    sq->window_head++;
    if (operation->signalled || operation->completion.syndrome)
        nic_complete(qp, &operation->completion);
    return true;
}

static void trap_if_stuck(const nic_qp *qp)
{
    const nic_send_queue *sq = &qp->sq;
    if (qp->state == NIC_RTS && sq->started - sq->reported == qp->depth && window_is_empty(sq) &&
        !sq->has_unreported)
        nic_trap(27, "QP 0x%x is full of WQEs that ask for no completion", qp->object.id);
}

static bool take_turn(nic_qp *qp)
{
    uint64_t budget = nic.seeded ? 1 + nic_random_below(WQES_PER_TURN) : WQES_PER_TURN;
    bool worked = false;
    for (; budget > 0; budget--) {
        bool moved = start_next(qp);
        while (finish_oldest(qp))
            moved = true;
        if (!moved)
            break;
        worked = true;
    }
    if (worked)
        trap_if_stuck(qp);
    nic_land_due_writes(qp);
    nic_report_if_due(qp);
    return worked;
}

static bool has_work(const nic_qp *qp)
{
    const nic_send_queue *sq = &qp->sq;
    return (sq->started < sq->rung && (!qp->object.adapter->paused || sq->next.atomic_loaded)) ||
           !window_is_empty(sq) || sq->has_unreported || sq->on_the_wire.first;
}

nic_activity nic_sweep(void)
{
    bool worked = false, waiting = false;
    nic.sweep++;
    nic_poll_doorbells();
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp)) {
        if (qp->sq.dbrec_wanted)
            nic_read_dbrec(qp);
        waiting |= qp->sq.dbrec_wanted || has_work(qp);
    }
    if (!waiting)
        return NIC_IDLE;
    nic_memory_sync();

    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp)) {
        if (qp->sq.dbrec_wanted)
            nic_follow_dbrec(qp);
        worked |= fetch(qp);
    }
    nic_memory_sync();

    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        if (has_work(qp))
            worked |= take_turn(qp);
    nic_memory_sync();

    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        nic_compare_reported_wqes(qp);
    return worked ? NIC_WORKED : NIC_WAITING;
}
