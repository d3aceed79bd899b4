/* The roll call before a regroup. Neighbours pass on who has come, so every rank sees who is
 * missing although the collective calls have ended. */
#include <string.h>

#include "bootstrap/internal.h"

void wb_roll_on_news(wb_bootstrap *b, const wb_frame *frame)
{
    for (size_t rank = 0; rank < frame->header.bytes / sizeof *b->roll; rank++) {
        uint32_t heard;
        memcpy(&heard, frame->payload + rank * sizeof heard, sizeof heard);
        if (heard > b->roll[rank]) {
            b->roll[rank] = heard;
            b->roll_has_news = true;
        }
    }
}

void wb_roll_tell(wb_bootstrap *b, wb_connection *c)
{
    int rank = 0;
    while (rank < b->nranks && !b->roll[rank])
        rank++;
    if (rank == b->nranks)
        return;
    wb_frame *frame =
        wb_frame_new(b, WB_FRAME_ROLL, 0, b->roll, (size_t)b->nranks * sizeof *b->roll);
    if (c)
        wb_connection_send(b, c, frame);
    else
        wb_bootstrap_flood(b, frame, NULL);
    b->roll_has_news &= c != NULL;
    wb_frame_drop(frame);
}

wb_status wb_bootstrap_check_standing(const wb_bootstrap *b)
{
    WB_TRY(wb_outcome_get(&b->failure));
    if (b->expelled)
        return wb_fail(WB_ERR_PEER, "the other ranks have given up on this one, which is shut out; "
                                    "it can come back only as a newcomer, with an invitation");
    return WB_OK;
}

static bool is_missing(const wb_bootstrap *b, int rank)
{
    return !b->losses[rank] && b->roll[rank] % 2 == 0;
}

/* How many more have come than are missing. */
static int majority(const wb_bootstrap *b, int *missing)
{
    int living = *missing = 0;
    for (int rank = 0; rank < b->nranks; rank++) {
        living += !b->losses[rank];
        *missing += is_missing(b, rank);
    }
    return living - 2 * *missing;
}

static void come_or_go(wb_bootstrap *b)
{
    b->roll[b->rank]++;
    wb_roll_tell(b, NULL);
}

/* The time for which this process was stopped does not count, or it would blame the others. */
static wb_status call_roll(wb_bootstrap *b, const char *what, int timeout_ms)
{
    enum { LOOK_MS = 50 };
    const int64_t started_ms = b->awake_ms;
    int missing;
    come_or_go(b);
    while (majority(b, &missing),
           missing && b->awake_ms - started_ms <= timeout_ms && b->failure.status == WB_OK)
        wb_bootstrap_await_change(b, wb_now_ms() + LOOK_MS);
    WB_TRY(wb_bootstrap_check_standing(b));
    if (majority(b, &missing) < 0) {
        char names[WB_ERROR_BYTES / 2];
        wb_bootstrap_format_ranks(b, is_missing, names, sizeof names);
        come_or_go(b);
        return wb_fail(WB_ERR_TIMEOUT,
                       "%s timed out after %d ms waiting for %s; those are more than half of the "
                       "ranks, so none was given up on",
                       what, timeout_ms, names);
    }
    for (int rank = 0; rank < b->nranks; rank++)
        if (is_missing(b, rank))
            wb_bootstrap_lose(b, rank, WB_LOSS_GIVEN_UP);
    return WB_OK;
}

wb_status wb_bootstrap_call_roll(wb_bootstrap *b, const char *what, int timeout_ms)
{
    pthread_mutex_lock(&b->lock);
    const wb_status status = call_roll(b, what, timeout_ms);
    pthread_mutex_unlock(&b->lock);
    return status;
}
