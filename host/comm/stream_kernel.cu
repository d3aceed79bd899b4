#include "comm/stream_calls.h"

WB_DEVICE_FN wb_ref ref_at(wb_location location, uint64_t further)
{
    return wb_at(location.buffer, location.offset + further);
}

/* Cuts every channel to the peer, after a put whose signal will not come. The receiver counts
 * signals, so it would take a later put's signal, on any channel, for the missing one. The failed
 * put's data could also still land on top of later data. */
WB_DEVICE_FN void cut_links_to_peer(wb_stream_args args)
{
    const int channels = wbi_scope_lane(WB_BLOCK) == 0 ? wb_channels(args.ctx) : 0;
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    for (int channel = 0; channel < channels; channel++)
        wbi_begin_cut(wb_link_to(args.ctx, args.peer, channel));
    for (int channel = 0; channel < channels; channel++)
        wbi_await_cut(wb_link_to(args.ctx, args.peer, channel), &spin);
}

/* After a failed wait or barrier, later kernels of the stream may compute on stale data, so their
 * puts must not go out. The mark is part of the recorded failure: wb_comm_clear_status removes
 * it. */
WB_DEVICE_FN void hold_back_later_puts(wb_link link)
{
    if (wbi_scope_lane(WB_BLOCK) == 0)
        wbi_rank_compare_swap(&link.ctx->failure_claimed, WBI_CLAIMED,
                              WBI_CLAIMED_AND_STREAM_FAILED);
}

WB_DEVICE_FN bool puts_are_held_back(wb_link link)
{
    return !wbi_scope_all(wb_load32(&link.ctx->failure_claimed) != WBI_CLAIMED_AND_STREAM_FAILED,
                          WB_BLOCK);
}

WB_DEVICE_FN void withhold_put(wb_stream_args args, wb_link link)
{
    wbi_finish(link, WBI_OP_PUT_SIGNAL, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PUTS_ABANDONED), 0, 0,
               WB_BLOCK);
    cut_links_to_peer(args);
}

WB_DEVICE_FN void put_part(wb_stream_args args, wb_link link)
{
    const uint64_t from = wb_builtin_kernel_block() * args.part_bytes, left = args.bytes - from;
    if (wb_put(link, ref_at(args.dst, from), ref_at(args.src, from),
               left < args.part_bytes ? left : args.part_bytes, WB_BLOCK) != WB_OK)
        cut_links_to_peer(args);
}

/* The stream's next kernel may overwrite the source, even after a timeout, and a posted signal
 * cannot be withdrawn. So on a queued link the signal is posted only once the data has landed. */
WB_DEVICE_FN void put_signal(wb_stream_args args, wb_link link)
{
    const wb_ref dst = ref_at(args.dst, 0), src = ref_at(args.src, 0);
    wb_status status = WB_OK;
    if (args.queued) {
        status = wb_put(link, dst, src, args.bytes, WB_BLOCK);
        status = status ? status : wb_flush(link, WB_BLOCK);
        args.bytes = 0;
    }
    if (!status)
        status =
            wb_put_signal(link, dst, src, args.bytes, ref_at(args.sig, 0), WB_ADD, 1, WB_BLOCK);
    /* A timeout of this flush needs no cut: the data has landed, so a late signal is still true. */
    if (status || wb_flush(link, WB_BLOCK) == WB_ERR_PEER)
        cut_links_to_peer(args);
}

/* Waits for `count` more than earlier stream waits have taken. The total is kept in the signal, not
 * in the arguments, so that each replay of a graph waits for more. A failed wait adds its count
 * too, or its late signal would satisfy the next wait. */
WB_DEVICE_FN void wait_for_more(wb_stream_args args, wb_link link)
{
    const wb_ref sig = ref_at(args.sig, 0);
    uint64_t *taken = sig.local ? (uint64_t *)(sig.local + WBI_SIGNAL_TAKEN_WORD) : NULL;
    const uint64_t sum = (taken ? *taken : 0) + args.count;
    const uint64_t wanted = sum < args.count ? ~(uint64_t)0 : sum; /* a wrapped sum would be met */
    if (wb_wait(link, sig, wanted, NULL, WB_THREAD) != WB_OK)
        hold_back_later_puts(link);
    if (taken)
        *taken = wanted;
}

/* A stream never retries, so it abandons a barrier that fails. Otherwise its next barrier would
 * resume the failed one, and this rank would stay a round behind for good. */
WB_DEVICE_FN void meet_team(wb_stream_args args, wb_link link)
{
    if (!wb_local(wb_at((wb_buffer)args.team, 0))) { /* destroyed since a graph captured the call */
        wbi_finish(link, WBI_OP_BARRIER, WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_NO_SUCH_BUFFER), 0, 0,
                   WB_BLOCK);
        hold_back_later_puts(link);
    } else if (wb_barrier(args.team, WB_BLOCK) != WB_OK) {
        hold_back_later_puts(link);
        wb_barrier_abandon(args.team, WB_BLOCK);
    }
}

WB_DEVICE_FN void run_step(wb_stream_args args)
{
    const wb_link link = wb_link_to(args.ctx, args.peer, args.channel);
    const bool puts = args.step == WB_STEP_PUT_PARTS || args.step == WB_STEP_PUT_SIGNAL;
    if (puts && puts_are_held_back(link))
        withhold_put(args, link);
    else if (args.step == WB_STEP_PUT_PARTS)
        put_part(args, link);
    else if (args.step == WB_STEP_PUT_SIGNAL)
        put_signal(args, link);
    else if (args.step == WB_STEP_WAIT)
        wait_for_more(args, link);
    else
        meet_team(args, link);
}

WB_BUILTIN_KERNEL(wb_stream_kernel, run_step, wb_stream_args)
