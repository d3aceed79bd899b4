/* Gets registered memory back from the ranks that have it mapped. The operating system tracks the
 * mappings on this machine (see memory/loan.h). A "far" peer maps the memory from another machine,
 * over NVLink, so only a message from it shows that it has finished. */
#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"

enum {
    /* How long to wait for a rank that no collective call waits for, in case it is about to
     * unmap. */
    GRACE_MS = 1000,
    /* The roll call of wb_comm_destroy. It is a number of the scratch buffer, which is never
     * registered memory. */
    PARTING = WBI_SCRATCH_BUFFER + WBI_MAX_BUFFERS
};

static bool is_far_mapper(const wb_job *job, int peer)
{
    const wb_facts *facts = job->cluster.facts;
    return wb_job_maps(job, peer) && facts[peer].machine != facts[job->rank].machine;
}

typedef struct roll_call {
    int late;            /* a living rank that has not answered, or -1 */
    bool far_peers_done; /* none on another machine writes any more */
} roll_call;

/* Sends every peer, or every far one, an empty message and waits for theirs. This stands in for a
 * barrier, since collective calls fail after a loss but messages between survivors still work. */
static roll_call call_roll(wb_job *job, bool far_only, uint32_t number, int timeout_ms)
{
    const uint32_t tag = WB_TAG_UNMAPPED + number;
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    for (int peer = 0; peer < job->nranks; peer++) {
        /* A stopped peer may use up the time, but the others must still hear from us. */
        const int64_t left_ms = deadline_ms - wb_now_ms();
        const int least_ms = timeout_ms < GRACE_MS ? timeout_ms : GRACE_MS;
        if (peer != job->rank && wb_job_has(job, peer) && (!far_only || is_far_mapper(job, peer)))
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

/* Each rank calls this after it has unmapped the buffer. `number` names the buffer on all ranks. */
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

/* Waits until the far peers are in wb_comm_destroy too, and so have no kernels that could write.
 * Their messages cannot reach this rank once it has left the job, so they get the whole timeout
 * here. An abort ends the wait at once. */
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
