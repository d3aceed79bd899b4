/* How rows stream. Read common/exchange.h first.
 *
 * A *ring* is an array of *cells* with one writer, used over and over. The writer *fills* a cell
 * and its readers *take* it; each says so in the cell's moe_mark, with a number that only rises.
 *
 *     mapped reader   The ring lies at the writer, and the reader pulls. Each side writes only its
 *                     own marks, and polls the other's.
 *     queued reader   The ring lies at the reader. The writer puts the cell and a signal, and the
 *                     reader puts back a credit. Cells take turns on the channels.
 *
 * A kernel's work is a list of *tasks*, which its warps draw in order from one counter. All ranks
 * order their tasks by *step*, and a task waits only for tasks that come earlier in that order. So
 * the earliest unfinished task of the job can always run, however few warps a rank has. A reader's
 * task comes some steps after the writer's, so that it seldom waits; that *lag* must be less than
 * the ring's depth. test/spin/rings.pml checks this.
 *
 * No rank writes where another's rows could be, so a masked rank's late writes do no harm. But a
 * writer does not wait for a reader that it has masked. So a reader checks *after* reading that it
 * is still not masked there; see moe_was_dropped_by.
 *
 * A rank that cannot go on with one sender's tokens *leaves* them, and says so. Ranks that wait for
 * its part in those tokens then stop, without masking it. */
#ifndef WB_MOE_CELLS_H
#define WB_MOE_CELLS_H

#include "common/receive.h"

/* Whether a wait checks its link and its deadline after this many polls. On a GPU that reads the
 * link's CQE, which a proxy keeps in host memory; from every poll of every warp, those reads would
 * crowd out the proxy's own copies. */
WB_DEVICE_FN bool moe_checks_after(uint32_t polls)
{
    return MOE_WARP == 1 || polls == 32 || polls % 1024 == 0;
}

/* Polls slow down to this many naps, since those of all warps share the links with the rows. */
#define MOE_LONGEST_PAUSE 32u

WB_DEVICE_FN moe_flow *moe_flow_of(const moe_call *call, uint32_t rank)
{
    return (moe_flow *)(call->base + call->plan.flows_at) + rank;
}

WB_DEVICE_FN moe_pass *moe_pass_of(const moe_call *call)
{
    return &moe_state_of(call)->pass;
}

/* Where a rank keeps its mark for a cell of the ring that `about` names. */
WB_DEVICE_FN uint64_t moe_mark_at(const moe_call *call, moe_turn turn, uint32_t about,
                                  uint32_t cell)
{
    const uint32_t ring = moe_min(turn.slot, MOE_MARK_SETS - 1) * call->plan.nranks + about;
    return call->plan.marks_at + ((uint64_t)ring * call->plan.most_cells + cell) * sizeof(moe_mark);
}

/* `keeper` is this rank or a mapped one. */
WB_DEVICE_FN moe_mark *moe_mark_of(const moe_call *call, moe_turn turn, uint32_t keeper,
                                   uint32_t about, uint32_t cell)
{
    char *base = keeper == call->rank ? call->base : moe_peer_of(call, keeper)->mapped;
    return (moe_mark *)(base + moe_mark_at(call, turn, about, cell));
}

/* What a mark says for the nth filling of its ring in an exchange. */
WB_DEVICE_FN uint64_t moe_serial(moe_turn turn, uint32_t nth)
{
    return (moe_exchange_of(turn) + 1) << 24 | (nth + 1);
}

/* A signal is set from one link only, so this depends on nothing that changes between calls. */
WB_DEVICE_FN uint32_t moe_channel_of(const moe_call *call, uint32_t rank, uint32_t cell)
{
    return call->rank + rank + cell;
}

WB_DEVICE_FN wb_link moe_cell_link(const moe_call *call, uint32_t rank, uint32_t cell)
{
    return wb_link_to(call->ctx, (int)rank, (int)moe_channel_of(call, rank, cell));
}

/* Whether we masked `rank` for being lost or late, and not by choice or in return. */
WB_DEVICE_FN bool moe_found_late(const moe_call *call, uint32_t rank)
{
    return wb_load32(moe_given_up_of(call, rank)) && !moe_has_masked_us(call, rank);
}

/* A `left` word is twice the exchange's number + 1, plus this. */
#define MOE_LEFT_AS_LATE 1u

MOE_RARE_FN void moe_leave(const moe_call *call, moe_turn turn, uint32_t sender)
{
    wb_store64(&moe_peer_of(call, sender)->left[turn.slot],
               2 * (moe_exchange_of(turn) + 1) + moe_found_late(call, sender));
}

/* 0 unless `keeper`, which is mapped, has left `sender`'s tokens in this exchange. */
WB_DEVICE_FN uint64_t moe_has_left(const moe_call *call, moe_turn turn, uint32_t keeper,
                                   uint32_t sender)
{
    const char *base = keeper == call->rank ? call->base : moe_peer_of(call, keeper)->mapped;
    const uint64_t left =
        wb_load64(base + MOE_PEER_FIELD(call->plan, sender, left) + 8 * turn.slot);
    return left / 2 == moe_exchange_of(turn) + 1 ? left : 0;
}

/* What one thread waits for. */
typedef struct moe_need {
    const uint64_t *word; /* or NULL for the signal that `rank` sets on our mark for `cell` */
    uint64_t serial;
    uint32_t rank, cell;
    uint32_t sender; /* the wait ends if `rank` leaves this one's tokens; or MOE_NOBODY */
} moe_need;

WB_DEVICE_FN void moe_note_heartbeat(const moe_call *call, uint32_t rank, uint64_t now)
{
    moe_peer *peer = moe_peer_of(call, rank);
    wb_store64(&peer->heard_at, now);
    wb_release_rank(); /* a waiter that sees this heartbeat must not see an older time */
    wb_store64(&peer->heard, wb_load64(&peer->heartbeat));
}

MOE_RARE_FN void moe_exchange_heartbeats(const moe_call *call, uint64_t now)
{
    moe_send_heartbeat(call, MOE_NOBODY, now);
    MOE_ROLLED
    for (uint32_t rank = 0; rank < call->plan.nranks; rank++)
        if (wb_load64(&moe_peer_of(call, rank)->heartbeat) !=
            wb_load64(&moe_peer_of(call, rank)->heard))
            moe_note_heartbeat(call, rank, now);
}

/* A late rank holds up everyone's rings, so ranks come to wait for each other. All through a pass,
 * each therefore tells all that it lives, twice in a deadline. */
WB_DEVICE_FN void moe_beat(const moe_call *call)
{
    const uint64_t now = wb_clock_ns();
    if (moe_is_beat_due(call, now))
        moe_exchange_heartbeats(call, now);
}

/* A rank's deadline runs from when it fell silent. If it ran from when we first need that rank,
 * ranks that hold each other up would wait out their deadlines one after another. Each wait still
 * gets a grace, short enough that those of all ranks add up to half a deadline. */
WB_DEVICE_FN moe_wait moe_begin_wait_in_pass(const moe_call *call, uint32_t rank)
{
    const moe_peer *peer = moe_peer_of(call, rank);
    moe_wait wait = moe_begin_wait(call, rank, false);
    if (wait.heartbeat != wb_load64(&peer->heard))
        return wait;
    wb_acquire_rank(); /* orders that heartbeat before its time */
    const uint64_t heard_at = wb_load64(&peer->heard_at), silence = wait.started - heard_at;
    if (MOE_SELDOM(wait.started > heard_at && silence > call->timeout_ns / 2)) {
        const uint64_t most = call->timeout_ns - call->timeout_ns / 2 / call->plan.nranks;
        wait.started -= silence < most ? silence : most;
    }
    return wait;
}

WB_DEVICE_FN bool moe_is_met(const moe_call *call, moe_turn turn, moe_need need)
{
    const uint64_t seen =
        need.word ? wb_load64(need.word)
                  : moe_read_signal(
                        call, wb_at(call->buffer, moe_mark_at(call, turn, need.rank, need.cell)));
    return seen >= need.serial;
}

/* A wait for a task of our own has no deadline, since that task's waits do. An abort ends it. */
WB_DEVICE_FN bool moe_keep_waiting_for(const moe_call *call, moe_turn turn, uint32_t rank,
                                       moe_wait *wait)
{
    uint64_t signal;
    moe_beat(call);
    if (rank != call->rank)
        return moe_keep_waiting(call, rank, turn.slot, wait, &signal);
    wb_pause(0, false);
    return wb_test(moe_link(call, rank), moe_arrival_signal(call, rank, turn.slot), NULL) == WB_OK;
}

MOE_RARE_FN bool moe_await_slowly(const moe_call *call, moe_turn turn, moe_need need)
{
    moe_wait wait = moe_begin_wait_in_pass(call, need.rank);
    bool patient = need.rank == call->rank || !moe_is_masked(call, need.rank);
    for (uint32_t polls = 1; patient; polls++) {
        bool left = false;
        if (moe_checks_after(polls)) {
            patient = moe_keep_waiting_for(call, turn, need.rank, &wait);
            left = need.sender != MOE_NOBODY && moe_has_left(call, turn, need.rank, need.sender);
        } else {
            wb_pause(moe_min(1 + polls / 8, MOE_LONGEST_PAUSE), false);
        }
        if (moe_is_met(call, turn, need))
            return true;
        if (left)
            return false;
    }
    moe_give_up(call, need.rank);
    wb_release_system(); /* orders the mask before our next stores into the rank's cells */
    return false;
}

/* False if the rank is masked, or has left. Follow it with moe_acquire_cells. */
WB_DEVICE_FN bool moe_await(const moe_call *call, moe_turn turn, moe_need need)
{
    if (need.word && !moe_is_masked(call, need.rank) && wb_load64(need.word) >= need.serial)
        return true;
    return moe_await_slowly(call, turn, need);
}

/* Orders the waits of a warp's lanes before all lanes' loads and stores in the cells. */
WB_DEVICE_FN void moe_acquire_cells(void)
{
    wb_acquire_system();
    wb_scope_sync(WB_WARP);
}

/* Orders all lanes' loads and stores in the cells before the marks that any lane sets next. */
WB_DEVICE_FN void moe_release_cells(void)
{
    wb_scope_sync(WB_WARP);
    wb_release_system();
}

WB_DEVICE_FN bool moe_await_signal(const moe_call *call, moe_turn turn, uint32_t writer,
                                   uint32_t nth, uint32_t cell)
{
    const moe_need need = {NULL, moe_serial(turn, nth), writer, cell, MOE_NOBODY};
    return moe_await_slowly(call, turn, need);
}

/* Waits until a queued reader has room for the nth filling. */
WB_DEVICE_FN bool moe_await_cell_credit(const moe_call *call, moe_turn turn, uint32_t reader,
                                        uint32_t nth, uint32_t depth)
{
    if (nth < depth)
        return !moe_is_masked(call, reader);
    const moe_need need = {&moe_mark_of(call, turn, call->rank, reader, nth % depth)->credit,
                           moe_serial(turn, nth - depth), reader, 0, MOE_NOBODY};
    return moe_await(call, turn, need);
}

/* Waits until the caller's puts to a queued reader's cell have landed; false if it is masked. Warps
 * share their flushes, so that a link has one poller of its CQE. A word counts the link's flushes
 * twice: as each begins, and as it ends. */
MOE_RARE_FN bool moe_await_landing(const moe_call *call, moe_turn turn, uint32_t reader,
                                   uint32_t cell)
{
    uint64_t *flushes =
        &moe_mark_of(call, turn, call->rank, reader, cell % (uint32_t)wb_channels(call->ctx))->sent;
    wb_release_rank(); /* orders our puts before any flush that begins after this reading */
    const uint64_t wanted = (wb_rank_fetch_add(flushes, 0) + 1) / 2 * 2 + 2;
    /* This needs no deadline, since the flush has one. */
    for (uint64_t count; (count = wb_load64(flushes)) < wanted;) {
        if (count % 2 || !wb_compare_swap64(flushes, count, count + 1)) {
            wb_pause(2, false);
            continue;
        }
        wb_acquire_rank(); /* orders the other warps' puts before our flush */
        if (!moe_is_masked(call, reader))
            moe_await_flush(call, reader, moe_channel_of(call, reader, cell));
        wb_release_rank(); /* orders the flush, or its mask, before the count */
        wb_rank_fetch_add(flushes, 1);
    }
    wb_acquire_rank(); /* orders that count before the mask, and before the signal that follows */
    return !moe_is_masked(call, reader);
}

/* These three are for queued ranks, and mask the rank if its link fails. */

MOE_RARE_FN void moe_put_into_cell(const moe_call *call, uint32_t reader, uint32_t cell,
                                   uint64_t to, wb_buffer source, uint64_t from, uint32_t bytes)
{
    if (!moe_is_masked(call, reader) &&
        wb_put(moe_cell_link(call, reader, cell), wb_at(call->buffer, to), wb_at(source, from),
               bytes, WB_THREAD) != WB_OK)
        moe_give_up(call, reader);
}

MOE_RARE_FN void moe_signal_cell(const moe_call *call, moe_turn turn, uint32_t reader, uint32_t nth,
                                 uint32_t cell)
{
    if (!moe_is_masked(call, reader) &&
        wb_signal(moe_cell_link(call, reader, cell),
                  wb_at(call->buffer, moe_mark_at(call, turn, call->rank, cell)), WB_SET,
                  moe_serial(turn, nth)) != WB_OK)
        moe_give_up(call, reader);
}

MOE_RARE_FN void moe_credit_cell(const moe_call *call, moe_turn turn, uint32_t writer, uint32_t nth,
                                 uint32_t cell)
{
    const uint64_t at = moe_mark_at(call, turn, call->rank, cell) + offsetof(moe_mark, credit);
    if (!moe_is_masked(call, writer) &&
        wb_put64(moe_cell_link(call, writer, cell), wb_at(call->buffer, at),
                 moe_serial(turn, nth)) != WB_OK)
        moe_give_up(call, writer);
}

#endif
