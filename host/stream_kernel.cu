#include "stream_calls.h"

WB_DEVICE_FN wb_ref ref_at(wb_location location, uint64_t further)
{
    return wb_at(location.buffer, location.offset + further);
}

WB_DEVICE_FN void put_part(wb_stream_args args, wb_link link)
{
    const uint64_t from = wb_program_block() * args.part_bytes, left = args.bytes - from;
    wb_put(link, ref_at(args.dst, from), ref_at(args.src, from),
           left < args.part_bytes ? left : args.part_bytes, WB_BLOCK);
}

/* Flushes, because the stream's next kernel may overwrite the source. */
WB_DEVICE_FN void put_signal(wb_stream_args args, wb_link link)
{
    if (wb_put_signal(link, ref_at(args.dst, 0), ref_at(args.src, 0), args.bytes,
                      ref_at(args.sig, 0), WB_ADD, 1, WB_BLOCK) == WB_OK)
        wb_flush(link, WB_BLOCK);
}

/* The signal itself remembers how much earlier waits took, so a replayed graph waits for more. A
 * failed wait takes its share too, or the late signal would satisfy the next one. */
WB_DEVICE_FN void wait_for_more(wb_stream_args args, wb_link link)
{
    const wb_ref sig = ref_at(args.sig, 0);
    uint64_t *taken = sig.local ? (uint64_t *)(sig.local + WB_SIGNAL_TAKEN_WORD) : NULL;
    const uint64_t wanted = (taken ? *taken : 0) + args.count;
    wb_wait(link, sig, wanted, NULL, WB_THREAD);
    if (taken)
        *taken = wanted;
}

/* A stream does not try again, so a barrier that fails uses up its round. Resumed by the next, it
 * would leave this rank a round behind for good. */
WB_DEVICE_FN void meet_team(wb_stream_args args, wb_link link)
{
    wb_team_state *state = (wb_team_state *)wb_local(wb_at((wb_buffer)args.team, 0));
    if (!state) /* destroyed since a graph captured the call */
        wb_finish(link, WB_OP_BARRIER, WB_FAULT(WB_ERR_ARG, WB_CAUSE_NO_SUCH_BUFFER), 0, 0,
                  WB_BLOCK);
    else if (wb_barrier(args.team, WB_BLOCK) != WB_OK && wb_scope_lane(WB_BLOCK) == 0)
        wb_rank_fetch_add(&state->rounds, 1);
}

WB_DEVICE_FN void run_step(wb_stream_args args)
{
    const wb_link link = wb_link_to(args.ctx, args.peer, args.channel);
    if (args.step == WB_STEP_PUT_PARTS)
        put_part(args, link);
    else if (args.step == WB_STEP_PUT_SIGNAL)
        put_signal(args, link);
    else if (args.step == WB_STEP_WAIT)
        wait_for_more(args, link);
    else
        meet_team(args, link);
}

WB_PROGRAM(wb_stream_program, run_step, wb_stream_args)
