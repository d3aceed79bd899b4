/* Gets registered memory back from the ranks that have it mapped. */
#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"

enum {
    /* For ranks that no collective call waits for: time to let go if they are about to. */
    GRACE_MS = 1000,
    PARTING = WBI_SCRATCH_BUFFER + WBI_MAX_BUFFERS /* no registered buffer's number */
};

static bool is_far_mapper(const wb_job *job, int peer)
{
    const wb_facts *facts = job->cluster.facts;
    return !wb_job_queues(job, peer) && facts[peer].machine != facts[job->rank].machine;
}

typedef struct roll_call {
    int late;            /* a living rank that has not answered, or -1 */
    bool far_peers_done; /* none on another machine writes any more */
} roll_call;

/* Collective calls fail once a rank is lost, but messages between the survivors do not. */
static roll_call call_roll(wb_job *job, bool far_only, uint32_t number, int timeout_ms)
{
    const uint32_t tag = WB_TAG_UNMAPPED + number;
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    for (int peer = 0; peer < job->nranks; peer++) {
        /* A stopped peer may use up the time, but the others must still hear from us. */
        const int64_t left_ms = deadline_ms - wb_now_ms();
        const int least_ms = timeout_ms < GRACE_MS ? timeout_ms : GRACE_MS;
        if (peer != job->rank && (!far_only || is_far_mapper(job, peer)))
            wb_bootstrap_send(job->bootstrap, peer, tag, NULL, 0,
                              left_ms > least_ms ? (int)left_ms : least_ms);
    }
    roll_call heard = {-1, true};
    for (int peer = 0; peer < job->nranks; peer++) {
        if (peer == job->rank || (far_only && !is_far_mapper(job, peer)))
            continue;
        const int64_t left_ms = deadline_ms - wb_now_ms();
        const wb_status status =
            wb_bootstrap_recv(job->bootstrap, peer, tag, NULL, 0, left_ms > 0 ? (int)left_ms : 0);
        if (status == WB_ERR_TIMEOUT && heard.late < 0)
            heard.late = peer;
        if (status != WB_OK && is_far_mapper(job, peer))
            heard.far_peers_done &= wb_bootstrap_has_left(job->bootstrap, peer);
    }
    return heard;
}

static bool end_in_time(const wb_loan *loans, int count)
{
    const int64_t deadline_ms = wb_now_ms() + GRACE_MS;
    for (int i = 0; i < count; i++)
        for (; wb_loan_is_out(loans[i]); wb_sleep_us(1000))
            if (wb_now_ms() >= deadline_ms)
                return false;
    return true;
}

/* Ranks come here once they have unmapped the buffer that they all know by `number`. */
wb_status wb_reclaim_await_unmapping(wb_job *job, const char *what, wb_loan loan, uint32_t number)
{
    const int timeout_ms = job->timeout_ms;
    const wb_status status = wb_job_agree(job, what, WB_OK, NULL, NULL, 0);
    if (status != WB_OK && status != WB_ERR_PEER && status != WB_ERR_ABORTED)
        return status;
    const roll_call heard =
        status == WB_OK ? (roll_call){-1, true} : call_roll(job, false, number, timeout_ms);
    if (heard.far_peers_done)
        wb_loan_clear_far_peers(loan);
    if (heard.late >= 0)
        return wb_fail(WB_ERR_TIMEOUT,
                       "%s timed out after %d ms waiting for rank %d, which may still write to the "
                       "registered memory; keep it until wb_reclaim succeeds",
                       what, timeout_ms, heard.late);
    if (end_in_time(&loan, 1))
        return WB_OK;
    const bool aborted = status == WB_ERR_ABORTED;
    return wb_fail(aborted ? WB_ERR_ABORTED : WB_ERR_PEER,
                   "%s: %s may still write to the registered memory; keep it until wb_reclaim "
                   "succeeds",
                   what, aborted ? "this rank has aborted, and its peers" : "a lost rank");
}

/* A rank that has begun to destroy its communicator has no kernels left to write with. Its word
 * cannot reach us once we have left, so it has the whole timeout. An abort ends that at once. */
void wb_reclaim_from_far_peers(wb_job *job, const wb_loan *loans, int count)
{
    if (count && call_roll(job, true, PARTING, job->timeout_ms).far_peers_done)
        for (int i = 0; i < count; i++)
            wb_loan_clear_far_peers(loans[i]);
}

wb_status wb_reclaim_await_loans(const wb_loan *loans, int count)
{
    if (end_in_time(loans, count))
        return WB_OK;
    return wb_fail(WB_ERR_TIMEOUT,
                   "other ranks may still write to registered memory; keep it until "
                   "wb_reclaim succeeds");
}
