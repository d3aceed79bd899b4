/* A team's barrier. Each member sets its own signal on every other to the round's number, so a
 * round can be repeated, a missing member named and a dead one left out. */
#ifndef WARPBELL_BARRIER_H
#define WARPBELL_BARRIER_H

#include "send.h"
#include "wait.h"

/* An adapter can notice a member's death before the bootstrap does: allow that about a second. */
#define WB_LOSS_GRACE_TICKS 1024

WB_DEVICE_FN bool wb_turns_out_lost(wb_link link)
{
    wb_patience patience = {0, 0, 0, 0, 0};
    while (wb_alive((wb_ctx)link.ctx, (int)wb_link_peer(link))) {
        if (patience.checked - patience.started > WB_LOSS_GRACE_TICKS)
            return false;
        if (wb_spin(&patience, 1)) {
            wb_reason_to_stop(link, &patience, false); /* looks for the loss */
            if (WB_FAULT_STATUS(wb_load32(&wb_route_of(link)->fault)) == WB_ERR_ABORTED)
                return false;
        }
    }
    return true;
}

WB_DEVICE_FN wb_status wb_judge_member(wb_link link, wb_fault fault, uint64_t round, uint64_t seen)
{
    if (WB_FAULT_STATUS(fault) == WB_ERR_PEER && wb_turns_out_lost(link))
        return WB_OK;
    return wb_finish(link, WB_OP_BARRIER, fault, round, seen, WB_THREAD);
}

WB_DEVICE_FN wb_ref wb_team_signal(wb_team team, wb_ctx ctx, int rank)
{
    return wb_at((wb_buffer)team, WB_TEAM_SIGNAL_OFFSET(wb_nranks(ctx), rank));
}

WB_DEVICE_FN wb_status wb_barrier_flush(wb_ctx ctx, const wb_team_state *state,
                                        wb_patience *patience, wb_scope scope)
{
    const uint32_t channels = (uint32_t)wb_channels(ctx), links = (uint32_t)state->size * channels;
    wb_status status = WB_OK;
    WB_NO_UNROLL
    for (uint32_t i = wb_scope_lane(scope); i < links && !status; i += wb_scope_lanes(scope)) {
        const wb_link link =
            wb_link_to(ctx, wb_team_members(state)[i / channels], (int)(i % channels));
        status = wb_judge_member(link, wb_flush_unless_mapped(link, patience), 0, 0);
    }
    wb_fence_stores_before_return();
    return wb_scope_worst_status(status, scope);
}

WB_DEVICE_FN wb_fault wb_barrier_arrive(wb_link link, wb_ref sig, uint64_t round)
{
    const wb_transfer none = {0, {0, 0}, {0, 0}, 0};
    wb_word word = {WB_WORD_SET64, sig, round};
    if (link.bits & WB_LINK_QUEUED) {
        word.ref.local += WB_SIGNAL_ENGINE_WORD;
        return wb_queued_send(link, none, word, WB_THREAD);
    }
    if (link.bits & WB_LINK_MAPPED)
        wb_mapped_send(link, none, word, WB_THREAD);
    return wb_load32(&wb_route_of(link)->fault);
}

/* A team that is gone has no communicator to tell. One of another layout has. */
WB_DEVICE_FN wb_status wb_refuse_team(wb_team team)
{
    const wb_buffer_entry entry = wb_unvetted_entry_of((wb_buffer)team);
    if (!entry.stamp || entry.stamp >> 16 == WB_LAYOUT_VERSION)
        return WB_ERR_ARG;
    if ((uint16_t)entry.stamp == (uint64_t)team >> WB_GENERATION_SHIFT)
        wb_link_to(((const wb_team_state *)entry.local)->ctx, 0, 0); /* records both versions */
    return WB_ERR_MISMATCH;
}

WB_DEVICE_FN wb_status wb_barrier(wb_team team, wb_scope scope)
{
    wb_scope_sync(scope);
    wb_team_state *state = (wb_team_state *)wb_local(wb_at((wb_buffer)team, 0));
    if (!state)
        return wb_refuse_team(team);
    const wb_ctx ctx = state->ctx;
    const int rank = wb_rank(ctx);
    if (!state->size)
        return wb_finish(wb_link_to(ctx, rank, 0), WB_OP_BARRIER,
                         WB_FAULT(WB_ERR_ARG, WB_CAUSE_NOT_A_MEMBER), 0, 0, scope);
    const uint64_t round = wb_rank_load(&state->rounds) + 1;
    const int lane = (int)wb_scope_lane(scope), lanes = (int)wb_scope_lanes(scope);
    wb_patience patience = {0, 0, 0, 0, 0};
    wb_status status = wb_barrier_flush(ctx, state, &patience, scope);
    WB_NO_UNROLL
    for (int i = lane; i < state->size && !status; i += lanes) {
        const wb_link link = wb_link_to(ctx, wb_team_members(state)[i], 0);
        status = wb_judge_member(
            link, wb_barrier_arrive(link, wb_team_signal(team, ctx, rank), round), 0, 0);
    }
    WB_NO_UNROLL
    for (int i = lane; i < state->size && !status; i += lanes) {
        const int member = wb_team_members(state)[i];
        const wb_link link = wb_link_to(ctx, member, 0);
        uint64_t seen;
        const wb_fault fault =
            wb_poll_patiently(link, wb_team_signal(team, ctx, member), round, &seen, &patience);
        status = wb_judge_member(link, fault, round, seen);
    }
    status = wb_scope_worst_status(status, scope);
    if (!status && lane == 0)
        wb_store64(&state->rounds, round);
    wb_scope_sync(scope);
    return status;
}

#endif
