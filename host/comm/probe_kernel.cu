#include "comm/probe.h"

#define SET_AT WB_SIGNAL_BYTES
#define PAYLOAD_AT (SET_AT + WB_SIGNAL_BYTES)
#define PAYLOAD_WORDS 3

WB_DEVICE_FN uint64_t payload_of(int sender, int word)
{
    return (uint64_t)(sender * PAYLOAD_WORDS + word + 1) * 0x9e3779b97f4a7c15u;
}

WB_DEVICE_FN wb_probe_area *area_at(wb_probe_args args, int area)
{
    return (wb_probe_area *)wb_local(wb_at(args.scratch, WB_PROBE_OFFSET(area)));
}

WB_DEVICE_FN bool reaches(wb_probe_args args, int peer)
{
    return wbi_link_exists(wb_link_to(args.ctx, peer, 0));
}

WB_DEVICE_FN void send_to_all(wb_probe_args args, int lane, int lanes)
{
    const int rank = wb_rank(args.ctx), channels = wb_channels(args.ctx);
    const int links = wb_nranks(args.ctx) * channels;
    const size_t theirs = WB_PROBE_OFFSET(1 + rank);
    for (int word = lane; word < PAYLOAD_WORDS; word += lanes)
        area_at(args, 0)->payload[word] = payload_of(rank, word);
    wb_scope_sync(WB_BLOCK);
    wb_status status = WB_OK;
    for (int i = lane; i < links && !status; i += lanes)
        if (reaches(args, i / channels))
            status = wb_put_signal(
                wb_link_to(args.ctx, i / channels, i), wb_at(args.scratch, theirs + PAYLOAD_AT),
                wb_at(args.scratch, WB_PROBE_OFFSET(0) + PAYLOAD_AT), PAYLOAD_WORDS * 8,
                wb_at(args.scratch, theirs), WB_ADD, 1, WB_THREAD);
    /* The lane that flushes a peer's channel 0 below also sends the set, so the flush covers it. */
    for (int i = lane; i < links && !status; i += lanes)
        if (i % channels == 0 && reaches(args, i / channels))
            status = wb_signal(wb_link_to(args.ctx, i / channels, 0),
                               wb_at(args.scratch, theirs + SET_AT), WB_SET, 1);
    for (int i = lane; i < links && !status; i += lanes)
        if (reaches(args, i / channels))
            status = wb_flush(wb_link_to(args.ctx, i / channels, i), WB_THREAD);
}

WB_DEVICE_FN void check_all(wb_probe_args args, int lane, int lanes)
{
    for (int sender = lane; sender < wb_nranks(args.ctx); sender += lanes) {
        const wb_link link = wb_link_to(args.ctx, sender, 0);
        const size_t area = WB_PROBE_OFFSET(1 + sender);
        if (!reaches(args, sender))
            continue;
        if (wb_wait(link, wb_at(args.scratch, area + SET_AT), 1, NULL, WB_THREAD) ||
            wb_wait(link, wb_at(args.scratch, area), (uint64_t)wb_channels(args.ctx), NULL,
                    WB_THREAD))
            return;
        for (int word = 0; word < PAYLOAD_WORDS; word++)
            if (area_at(args, 1 + sender)->payload[word] != payload_of(sender, word))
                wb_store32(&area_at(args, 0)->damaged_by, (uint32_t)sender + 1);
    }
}

/* Sending and checking are separate launches, so that ranks which share a GPU need not run at
 * once. */
WB_DEVICE_FN void probe(wb_probe_args args)
{
    const int lane = (int)wbi_scope_lane(WB_BLOCK), lanes = (int)wbi_scope_lanes(WB_BLOCK);
    if (args.checking)
        check_all(args, lane, lanes);
    else
        send_to_all(args, lane, lanes);
}

WB_BUILTIN_KERNEL(wb_probe_kernel, probe, wb_probe_args)
