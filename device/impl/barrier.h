/* A team's barrier. Each member sets its own signal on every other to the round's number, so a
 * round can be resumed and a missing member named. A member that abandons a round says so before
 * it arrives at any later one, so a higher number never passes for the round that it skipped. */
#ifndef WARPBELL_IMPL_BARRIER_H
#define WARPBELL_IMPL_BARRIER_H

#include "cut.h"
#include "send.h"
#include "wait.h"

/* An adapter can notice a member's death before the bootstrap does: allow that about a second. */
#define WBI_LOSS_GRACE_TICKS 1024

WB_DEVICE_FN bool wbi_turns_out_lost(wb_link link)
{
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    while (wb_alive((wb_ctx)link.ctx, (int)wbi_link_peer(link))) {
        if (spin.checked - spin.started > WBI_LOSS_GRACE_TICKS)
            return false;
        if (wbi_spin(&spin, 1)) {
            wbi_reason_to_stop(link, &spin, false); /* looks for the loss */
            if (WBI_FAULT_STATUS(wb_load32(&wbi_route_of(link)->fault)) == WB_ERR_ABORTED)
                return false;
        }
    }
    return true;
}

/* A send to a lost member fails nothing yet: the member may have arrived before it left. */
WB_DEVICE_FN wb_status wbi_judge_send(wb_link link, wbi_fault fault)
{
    if (WBI_FAULT_STATUS(fault) == WB_ERR_PEER && wbi_turns_out_lost(link))
        return WB_OK;
    return wbi_finish(link, WBI_OP_BARRIER, fault, 0, 0, WB_THREAD);
}

WB_DEVICE_FN wb_ref wbi_team_signal(wb_team team, wb_ctx ctx, int rank, uint32_t half)
{
    return wb_at((wb_buffer)team, WBI_TEAM_SIGNAL_OFFSET(wb_nranks(ctx), rank) + half);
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

/* A member's arrival does not make up for puts and gets that its loss has left unfinished. */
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
    wbi_begin_cut(link); /* the member may still run */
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

/* A lost member is told nothing: it may still run, and puts to it may have been dropped. */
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
        /* The link stays settled, so that a member may take this word, pass and end. */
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

/* Makes an arrived member's puts visible. One that has abandoned the round may have reused their
 * sources or sent later data since, so its arrival vouches for nothing. */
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

/* So that this rank may end right after the barrier, and its arrival still count. A failure here
 * harms only the member that misses the arrival, whose own barrier then fails. */
WB_DEVICE_FN void wbi_deliver_arrivals(const wbi_team_state *state, wbi_spin_state *spin,
                                       wb_scope scope)
{
    WBI_NO_UNROLL
    for (int i = (int)wbi_scope_lane(scope); i < state->size; i += (int)wbi_scope_lanes(scope))
        wbi_flush_unless_mapped(wb_link_to(state->ctx, wbi_team_members(state)[i], 0), spin);
}

/* A team that is gone has no communicator to tell. One of another layout has. */
WB_DEVICE_FN wb_status wbi_refuse_team(wb_team team)
{
    const wbi_buffer_entry entry = wbi_unvetted_entry_of((wb_buffer)team);
    if (!entry.stamp || entry.stamp >> 16 == WB_LAYOUT_VERSION)
        return WB_ERR_ARG;
    if ((uint16_t)entry.stamp == (uint64_t)team >> WBI_GENERATION_SHIFT)
        wb_link_to(((const wbi_team_state *)entry.local)->ctx, 0, 0); /* records both versions */
    return WB_ERR_MISMATCH;
}

/* Synchronises. */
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
    /* Started here, or a lane that first has to wait in a later step would begin afresh. */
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

/* The caller is about to reuse its sources. A link that may still read them must carry no signal
 * again, so each gets a last second to flush. */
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
    /* The arrival follows the news, and ends the member's wait. A member that a failed link keeps
     * from hearing gets no later arrival either. */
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
