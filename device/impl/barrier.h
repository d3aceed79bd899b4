/* A team's barrier. Barriers are numbered in rounds, and each member has a signal of its own in
 * every member's copy of the team (layout.h). In a round, a member
 *
 *   1. flushes its links to all members                     wbi_barrier_flush
 *   2. sets its signal on all members to the round          wbi_barrier_tell
 *   3. waits until all members' signals have reached it     wbi_barrier_await
 *   4. checks that no member has abandoned the round        wbi_accept_arrival
 *   5. flushes the words of step 2                          wbi_deliver_arrivals
 *
 * Setting a signal twice does no harm, so a failed round can be resumed. And with a signal for
 * each, a missing member can be named. A member that abandons a round says so before it arrives at
 * a later one, so a higher round is never mistaken for an arrival at the one that it skipped. */
#ifndef WARPBELL_IMPL_BARRIER_H
#define WARPBELL_IMPL_BARRIER_H

#include "cut.h"
#include "send.h"
#include "wait.h"

/* An adapter can notice a member's death before the bootstrap does: allow that about a second. */
#define WBI_LOSS_GRACE_TICKS 1024

/* After a link has failed: whether its peer is declared lost within that grace. */
WB_DEVICE_FN bool wbi_turns_out_lost(wb_link link)
{
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    while (wb_alive((wb_ctx)link.ctx, (int)wbi_link_peer(link))) {
        if (spin.checked - spin.started > WBI_LOSS_GRACE_TICKS)
            return false;
        if (wbi_spin(&spin, 1)) {
            wbi_reason_to_stop(link, &spin, false); /* refreshes what wb_alive reads */
            if (WBI_FAULT_STATUS(wb_load32(&wbi_route_of(link)->fault)) == WB_ERR_ABORTED)
                return false;
        }
    }
    return true;
}

/* The barrier's status after a send. A send to a lost member does not fail the barrier, because the
 * member may have arrived before it left. Step 3 decides. */
WB_DEVICE_FN wb_status wbi_judge_send(wb_link link, wbi_fault fault)
{
    if (WBI_FAULT_STATUS(fault) == WB_ERR_PEER && wbi_turns_out_lost(link))
        return WB_OK;
    return wbi_finish(link, WBI_OP_BARRIER, fault, 0, 0, WB_THREAD);
}

WB_DEVICE_FN wb_ref wbi_team_signal(wb_team team, wb_ctx ctx, int rank, uint32_t which)
{
    return wb_at((wb_buffer)team, WBI_TEAM_SIGNAL_OFFSET(wbi_max_ranks(ctx), rank) + which);
}

WB_DEVICE_FN uint32_t wbi_team_link_count(const wbi_team_state *state)
{
    return (uint32_t)state->size * (uint32_t)wb_channels(state->ctx);
}

WB_DEVICE_FN wb_link wbi_team_link(const wbi_team_state *state, uint32_t nth)
{
    const uint32_t channels = (uint32_t)wb_channels(state->ctx);
    return wb_link_to(state->ctx, wbi_team_members(state)[nth / channels], (int)(nth % channels));
}

/* If a member's loss leaves puts or gets unfinished, the barrier fails even if that member had
 * arrived. A team that tolerates loss cuts the link instead. */
WB_DEVICE_FN wb_status wbi_flush_to_member(const wbi_team_state *state, wb_link link,
                                           wbi_spin_state *spin)
{
    if (wbi_is_settled(link))
        return wbi_judge_send(link, wb_load32(&wbi_route_of(link)->fault));
    const wbi_fault fault = wbi_flush_unless_mapped(link, spin);
    if (WBI_FAULT_STATUS(fault) != WB_ERR_PEER || !wbi_turns_out_lost(link) ||
        !wb_load32(&state->tolerates_loss))
        return wbi_finish(link, WBI_OP_BARRIER, fault, 0, 0, WB_THREAD);
    wbi_spin_state for_cut = {0, 0, 0, 0, 0};
    wbi_begin_cut(link); /* a lost member may still be running */
    wbi_await_cut(link, &for_cut);
    return WB_OK;
}

WB_DEVICE_FN wb_status wbi_barrier_flush(const wbi_team_state *state, wbi_spin_state *spin,
                                         wb_scope scope)
{
    const uint32_t links = wbi_team_link_count(state);
    wb_status status = WB_OK;
    WBI_NO_UNROLL
    for (uint32_t i = wbi_scope_lane(scope); i < links && !status; i += wbi_scope_lanes(scope))
        status = wbi_flush_to_member(state, wbi_team_link(state, i), spin);
    wbi_fence_stores_before_return();
    return wbi_scope_worst_status(status, scope);
}

/* Sets `sig` on one member to `round`. A lost member is told nothing: it may still be running, and
 * would take the word as proof of puts that may have been dropped. */
WB_DEVICE_FN wbi_fault wbi_barrier_tell(wb_link link, wb_ref sig, uint64_t round)
{
    const wbi_transfer none = {0, {0, 0}, {0, 0}, 0};
    wbi_word word = {WBI_WORD_SET64, sig, round};
    if (!wb_alive((wb_ctx)link.ctx, (int)wbi_link_peer(link)))
        return 0;
    if (link.bits & WBI_LINK_QUEUED) {
        word.ref.local += WBI_SIGNAL_ENGINE_WORD;
        uint64_t *known = &wbi_route_of(link)->known;
        const uint64_t before = wb_rank_load(known);
        const wbi_fault fault = wbi_queued_send(link, none, word, WB_THREAD);
        /* Count this word in `known`, so that the link stays settled. The member may see the word,
         * pass the barrier and exit, and that must not look like a loss of unflushed puts. */
        if (!fault && before & WBI_KNOWN_FLUSHED)
            wb_compare_swap64(known, before, before + WBI_KNOWN_BARRIER_WORD);
        return fault;
    }
    if (link.bits & WBI_LINK_MAPPED)
        wbi_mapped_send(link, none, word, WB_THREAD);
    return wb_load32(&wbi_route_of(link)->fault);
}

WB_DEVICE_FN bool wbi_is_left_out(const wbi_team_state *state, int member)
{
    return wb_load32(&state->tolerates_loss) && !wb_alive(state->ctx, member);
}

WB_DEVICE_FN uint64_t wbi_last_arrival(wb_team team, const wbi_team_state *state, int member)
{
    return wbi_signal_value(wbi_team_signal(team, state->ctx, member, WBI_TEAM_ARRIVED));
}

WB_DEVICE_FN bool wbi_is_awaited(wb_team team, const wbi_team_state *state, int member,
                                 uint64_t round)
{
    return wbi_last_arrival(team, state, member) < round && !wbi_is_left_out(state, member);
}

/* Why the wait for `member` must end, or WB_OK. */
WB_DEVICE_FN wb_status wbi_judge_absence(wb_team team, const wbi_team_state *state, int member,
                                         uint64_t round, wbi_spin_state *spin)
{
    if (!wbi_is_awaited(team, state, member, round))
        return WB_OK;
    const wb_link link = wb_link_to(state->ctx, member, 0);
    const wbi_fault fault = wbi_reason_to_stop(link, spin, false);
    /* The signal is read once more after a fault: a member may arrive and then leave. */
    const uint64_t seen = wbi_last_arrival(team, state, member);
    if (seen >= round || (WBI_FAULT_STATUS(fault) == WB_ERR_PEER &&
                          wb_load32(&state->tolerates_loss) && wbi_turns_out_lost(link)))
        return WB_OK;
    return wbi_finish(link, WBI_OP_BARRIER, fault, round, seen, WB_THREAD);
}

/* Watches all absent members at once: one that is late must not hide another's loss. */
WB_DEVICE_FN wb_status wbi_barrier_await(wb_team team, const wbi_team_state *state, uint64_t round,
                                         wbi_spin_state *spin, wb_scope scope)
{
    const int32_t *members = wbi_team_members(state);
    const int size = state->size, lanes = (int)wbi_scope_lanes(scope);
    int first_absent = (int)wbi_scope_lane(scope);
    wb_status status = WB_OK;
    WBI_NO_UNROLL
    do {
        WBI_NO_UNROLL
        while (first_absent < size && !wbi_is_awaited(team, state, members[first_absent], round))
            first_absent += lanes;
        if (first_absent < size && wbi_spin(spin, 0)) {
            WBI_NO_UNROLL
            for (int i = first_absent; i < size && !status; i += lanes)
                status = wbi_judge_absence(team, state, members[i], round, spin);
        }
    } while (!wbi_scope_all(first_absent >= size, scope) && wbi_scope_all(!status, scope));
    return wbi_scope_worst_status(status, scope);
}

/* Makes an arrived member's puts visible here. Fails if the member has abandoned the round: it may
 * since have reused their sources or sent later data. */
WB_DEVICE_FN wb_status wbi_accept_arrival(wb_team team, const wbi_team_state *state, int member,
                                          uint64_t round, wbi_spin_state *spin)
{
    const wb_link link = wb_link_to(state->ctx, member, 0);
    uint64_t seen;
    wbi_fault fault = wbi_poll_until_deadline(
        link, wbi_team_signal(team, state->ctx, member, WBI_TEAM_ARRIVED), 0, &seen, spin);
    if (!fault &&
        wbi_signal_value(wbi_team_signal(team, state->ctx, member, WBI_TEAM_ABANDONED)) >= round &&
        !wbi_is_left_out(state, member))
        fault = WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_BARRIER_ABANDONED);
    return wbi_finish(link, WBI_OP_BARRIER, fault, 0, 0, WB_THREAD);
}

/* Flushes this rank's arrival, so that it still counts if the rank exits right after the barrier. A
 * failure is ignored: it harms only the member that misses the arrival, whose own barrier then
 * fails. */
WB_DEVICE_FN void wbi_deliver_arrivals(const wbi_team_state *state, wbi_spin_state *spin,
                                       wb_scope scope)
{
    WBI_NO_UNROLL
    for (int i = (int)wbi_scope_lane(scope); i < state->size; i += (int)wbi_scope_lanes(scope))
        wbi_flush_unless_mapped(wb_link_to(state->ctx, wbi_team_members(state)[i], 0), spin);
}

/* Refuses a handle that is no live team of this layout. A destroyed team leads to no context, so
 * the host cannot be told. A team of another layout version does, by its frozen fields. */
WB_DEVICE_FN wb_status wbi_refuse_team(wb_team team)
{
    const wbi_buffer_entry entry = wbi_unvetted_entry_of((wb_buffer)team);
    if (!entry.stamp || entry.stamp >> 16 == WB_LAYOUT_VERSION)
        return WB_ERR_ARG;
    if ((uint16_t)entry.stamp == (uint64_t)team >> WBI_GENERATION_SHIFT)
        wb_link_to(((const wbi_team_state *)entry.local)->ctx, 0, 0); /* records both versions */
    return WB_ERR_MISMATCH;
}

/* Synchronises, finds the team's state, and checks that this rank is a member. */
WB_DEVICE_FN wb_status wbi_enter_team(wb_team team, wbi_team_state **state, wb_scope scope)
{
    wb_scope_sync(scope);
    *state = (wbi_team_state *)wb_local(wb_at((wb_buffer)team, 0));
    if (!*state)
        return wbi_refuse_team(team);
    if (wbi_shape_of((*state)->ctx).layout != WB_LAYOUT_VERSION) {
        wb_link_to((*state)->ctx, 0, 0); /* records both versions */
        return WB_ERR_MISMATCH;
    }
    if ((*state)->size)
        return WB_OK;
    return wbi_finish(wb_link_to((*state)->ctx, wb_rank((*state)->ctx), 0), WBI_OP_BARRIER,
                      WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_NOT_A_MEMBER), 0, 0, scope);
}

WB_DEVICE_FN wb_status wb_barrier(wb_team team, wb_scope scope)
{
    wbi_team_state *state;
    wb_status status = wbi_enter_team(team, &state, scope);
    if (status)
        return status;
    const wb_ctx ctx = state->ctx;
    const uint64_t round = wb_rank_load(&state->rounds) + 1;
    const int lane = (int)wbi_scope_lane(scope), lanes = (int)wbi_scope_lanes(scope);
    /* All steps share one deadline, so the clock starts here. Otherwise a lane that first waits in
     * a later step would get a whole timeout from then on. */
    const uint32_t entered = wbi_clock_ticks();
    wbi_spin_state spin = {0, entered, entered, 0, 0};
    status = wbi_barrier_flush(state, &spin, scope);
    if (lane == 0)
        wb_store64(&state->flushed_round, status ? 0 : round);
    WBI_NO_UNROLL
    for (int i = lane; i < state->size && !status; i += lanes) {
        const wb_link link = wb_link_to(ctx, wbi_team_members(state)[i], 0);
        const wb_ref own = wbi_team_signal(team, ctx, wb_rank(ctx), WBI_TEAM_ARRIVED);
        status = wbi_judge_send(link, wbi_barrier_tell(link, own, round));
    }
    status = wbi_scope_worst_status(status, scope);
    if (!status)
        status = wbi_barrier_await(team, state, round, &spin, scope);
    WBI_NO_UNROLL
    for (int i = lane; i < state->size && !status; i += lanes)
        status = wbi_accept_arrival(team, state, wbi_team_members(state)[i], round, &spin);
    status = wbi_scope_worst_status(status, scope);
    if (!status) {
        wbi_deliver_arrivals(state, &spin, scope);
        if (lane == 0)
            wb_store64(&state->rounds, round);
    }
    wb_scope_sync(scope);
    return status;
}

/* After an abandoned barrier the caller may reuse its sources. So each link gets a last second to
 * flush, and is cut if it cannot. */
WB_DEVICE_FN void wbi_cut_unflushed_links(const wbi_team_state *state, wb_scope scope)
{
    const uint32_t links = wbi_team_link_count(state);
    WBI_NO_UNROLL
    for (uint32_t i = wbi_scope_lane(scope); i < links; i += wbi_scope_lanes(scope)) {
        const wb_link link = wbi_team_link(state, i);
        wbi_spin_state spin = {0, 0, 0, 0, WBI_LOSS_GRACE_TICKS};
        if (!wbi_is_settled(link) && wbi_flush_unless_mapped(link, &spin))
            wbi_begin_cut(link);
    }
    wbi_spin_state for_cuts = {0, 0, 0, 0, 0};
    WBI_NO_UNROLL
    for (uint32_t i = wbi_scope_lane(scope); i < links; i += wbi_scope_lanes(scope))
        wbi_await_cut(wbi_team_link(state, i), &for_cuts);
}

WB_DEVICE_FN wb_status wb_barrier_abandon(wb_team team, wb_scope scope)
{
    wbi_team_state *state;
    const wb_status status = wbi_enter_team(team, &state, scope);
    if (status)
        return status;
    const wb_ctx ctx = state->ctx;
    const uint64_t round = wb_rank_load(&state->rounds) + 1;
    if (wb_rank_load(&state->flushed_round) != round)
        wbi_cut_unflushed_links(state, scope);
    wb_scope_sync(scope);
    /* Each member is told first that the round is abandoned, and then of an arrival, which ends its
     * wait. If the first word fails, the link has failed, and no later arrival gets through
     * either. */
    WBI_NO_UNROLL
    for (int i = (int)wbi_scope_lane(scope); i < state->size; i += (int)wbi_scope_lanes(scope)) {
        const wb_link link = wb_link_to(ctx, wbi_team_members(state)[i], 0);
        if (!wbi_barrier_tell(link, wbi_team_signal(team, ctx, wb_rank(ctx), WBI_TEAM_ABANDONED),
                              round))
            wbi_barrier_tell(link, wbi_team_signal(team, ctx, wb_rank(ctx), WBI_TEAM_ARRIVED),
                             round);
    }
    if (wbi_scope_lane(scope) == 0)
        wb_store64(&state->rounds, round);
    wb_scope_sync(scope);
    return WB_OK;
}

#endif
