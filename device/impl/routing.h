/* Links and refs: which route leads to a peer, and where a symmetric address lies on it. */
#ifndef WARPBELL_IMPL_ROUTING_H
#define WARPBELL_IMPL_ROUTING_H

#include "failure.h"
#include "wqe.h"

/* The first 16 bytes of wbi_ctx_header. */
typedef struct wbi_shape {
    uint32_t layout;
    int32_t rank, nranks, channels;
} wbi_shape;

WB_DEVICE_FN wbi_shape wbi_shape_of(wb_ctx ctx)
{
    wbi_shape shape;
    wbi_load_fixed(&shape, ctx, sizeof shape);
    return shape;
}

WB_DEVICE_FN int wb_rank(wb_ctx ctx)
{
    return wbi_shape_of(ctx).rank;
}

WB_DEVICE_FN int wb_nranks(wb_ctx ctx)
{
    return wbi_shape_of(ctx).nranks;
}

WB_DEVICE_FN int wb_channels(wb_ctx ctx)
{
    return wbi_shape_of(ctx).channels;
}

WB_DEVICE_FN int wbi_max_ranks(wb_ctx ctx)
{
    return (int)wbi_load_stale32((const uint32_t *)&((const wbi_ctx_header *)ctx)->max_ranks);
}

WB_DEVICE_FN wbi_route_entry *wbi_route_of(wb_link link)
{
    return (wbi_route_entry *)wbi_element(link.ctx + 1, link.route, sizeof(wbi_route_entry));
}

/* Fails the link for good. If it has failed before, it keeps its first fault. */
WB_DEVICE_FN void wbi_fail_link(wb_link link, wbi_fault fault)
{
    wbi_rank_compare_swap(&wbi_route_of(link)->fault, 0, fault);
}

WB_DEVICE_FN uint32_t wbi_link_peer(wb_link link)
{
    return link.bits >> WBI_LINK_PEER_SHIFT;
}

/* False for a rank that is not in the job or not connected, and true for a link that has failed.
 * While the host connects a route, that has its flags before it loses its fault. */
WB_DEVICE_FN bool wbi_link_exists(wb_link link)
{
    if (link.bits & (WBI_LINK_MAPPED | WBI_LINK_QUEUED | WBI_LINK_FOREIGN_LAYOUT))
        return true;
    const wbi_route_entry *route = wbi_route_of(link);
    const wbi_fault fault = wb_load32(&route->fault);
    return wbi_load_stale32(&route->link_bits) & (WBI_LINK_MAPPED | WBI_LINK_QUEUED) && fault &&
           WBI_FAULT_CAUSE(fault) != WBI_CAUSE_NOT_CONNECTED;
}

WB_DEVICE_FN wb_link wbi_link_at(wbi_ctx_header *ctx, uint32_t route, uint32_t peer)
{
    wb_link link = {ctx, route, peer << WBI_LINK_PEER_SHIFT};
    const wbi_route_entry *entry = wbi_route_of(link);
    /* A failed link sends nothing: stores to a lost peer's memory might even fault. */
    const uint32_t all = (1u << WBI_LINK_PEER_SHIFT) - 1;
    const uint32_t kept =
        wbi_load_stale32(&entry->fault) ? all ^ (WBI_LINK_MAPPED | WBI_LINK_QUEUED) : all;
    link.bits |= wbi_load_stale32(&entry->link_bits) & kept;
    return link;
}

WB_DEVICE_FN wb_link wb_link_to(wb_ctx ctx, int peer, int channel)
{
    wbi_ctx_header *header = (wbi_ctx_header *)ctx;
    const wbi_shape shape = wbi_shape_of(ctx);
    if (WBI_UNLIKELY(shape.layout != WB_LAYOUT_VERSION)) {
        const wb_link foreign = {header, 0, WBI_TAG_NO_PEER << 8 | WBI_LINK_FOREIGN_LAYOUT};
        wbi_record_failure(header, 0, WBI_OP_LINK, WBI_FAULT(WB_ERR_MISMATCH, WBI_CAUSE_LAYOUT),
                           WB_LAYOUT_VERSION, shape.layout);
        return foreign;
    }
    const uint32_t channels = (uint32_t)shape.channels;
    uint32_t wrapped = (uint32_t)channel;
    if (wrapped >= channels)
        wrapped %= channels; /* NOLINT(clang-analyzer-core.DivideZero): there is at least one */
    const bool exists = (uint32_t)peer < (uint32_t)shape.nranks;
    const uint32_t route = exists ? WBI_ROUTE_FIRST_PEER + (uint32_t)peer * channels + wrapped
                           : peer == WB_ANY_PEER ? (uint32_t)WBI_ROUTE_ANY_PEER
                                                 : (uint32_t)WBI_ROUTE_NO_PEER;
    /* A link without a peer uses peer 0's windows, since a load may run ahead of its check. */
    return wbi_link_at(header, route, exists ? (uint32_t)peer : 0);
}

WB_DEVICE_FN uint32_t *wbi_peer_lost_word(wb_ctx ctx, uint32_t peer)
{
    const wb_link first = {(wbi_ctx_header *)ctx,
                           WBI_ROUTE_FIRST_PEER + peer * (uint32_t)wb_channels(ctx), 0};
    return &wbi_route_of(first)->peer_lost;
}

WB_DEVICE_FN bool wb_alive(wb_ctx ctx, int peer)
{
    const wbi_shape shape = wbi_shape_of(ctx);
    return shape.layout == WB_LAYOUT_VERSION && (uint32_t)peer < (uint32_t)shape.nranks &&
           !wb_load32(wbi_peer_lost_word(ctx, (uint32_t)peer));
}

/* The entry that the handle points to, which may be free or another buffer's by now. */
WB_DEVICE_FN wbi_buffer_entry wbi_unvetted_entry_of(wb_buffer buf)
{
    const uint64_t address = (uint64_t)buf & (((uint64_t)1 << WBI_GENERATION_SHIFT) - 1);
    wbi_buffer_entry entry;
    wbi_load_fixed_or_zeros(&entry, (const void *)address, sizeof entry);
    return entry;
}

/* The buffer's entry. It is empty if the buffer was freed, or has another layout version. */
WB_DEVICE_FN wbi_buffer_entry wbi_entry_of(wb_buffer buf)
{
    const uint64_t handle = (uint64_t)buf;
    wbi_buffer_entry entry = wbi_unvetted_entry_of(buf);
    if (entry.stamp !=
        ((uint32_t)WB_LAYOUT_VERSION << 16 | (uint32_t)(handle >> WBI_GENERATION_SHIFT))) {
        entry.local = 0;
        entry.extent = 0;
    }
    return entry;
}

/* A ref past the buffer's end, or into a freed buffer, is refused by every call. */
WB_DEVICE_FN wb_ref wb_at(wb_buffer buf, size_t offset)
{
    const wbi_buffer_entry entry = wbi_entry_of(buf);
    wb_ref ref = {0, 0};
    if (offset <= entry.extent >> WBI_EXTENT_SHIFT) {
        ref.local = (char *)((uint64_t)entry.local + offset);
        ref.extent = entry.extent - ((uint64_t)offset << WBI_EXTENT_SHIFT);
    }
    return ref;
}

WB_DEVICE_FN wb_ref wb_ref_of(wb_buffer buf, const void *local)
{
    return wb_at(buf, (uint64_t)local - (uint64_t)wbi_entry_of(buf).local);
}

WB_DEVICE_FN void *wb_local(wb_ref ref)
{
    return ref.local;
}

WB_DEVICE_FN uint64_t wbi_ref_remaining(wb_ref ref)
{
    return ref.extent >> WBI_EXTENT_SHIFT;
}

/* The ref `bytes` further on. The caller has checked that so many remain. */
WB_DEVICE_FN wb_ref wbi_ref_after(wb_ref ref, uint64_t bytes)
{
    const wb_ref after = {ref.local + bytes, ref.extent - (bytes << WBI_EXTENT_SHIFT)};
    return after;
}

WB_DEVICE_FN uint32_t wbi_ref_buffer_index(wb_ref ref)
{
    return (uint32_t)ref.extent >> 8 & (WBI_MAX_BUFFERS - 1);
}

/* Whether `ref` lies in a live buffer of the link's communicator: their tags match. */
WB_DEVICE_FN bool wbi_ref_belongs(wb_link link, wb_ref ref)
{
    return (((uint32_t)ref.extent ^ link.bits >> 8) & 0xff) == 0;
}

WB_DEVICE_FN bool wbi_ref_usable(wb_link link, wb_ref ref, uint64_t bytes, uint32_t alignment)
{
    return wbi_ref_belongs(link, ref) && bytes <= wbi_ref_remaining(ref) &&
           ((uint64_t)ref.local & (alignment - 1)) == 0;
}

/* `row` is peer * WBI_MAX_ADAPTERS + adapter. */
WB_DEVICE_FN wbi_window *wbi_window_address(wbi_ctx_header *ctx, uint32_t row,
                                            uint32_t buffer_index)
{
    return (wbi_window *)ctx - (row + 1) * WBI_MAX_BUFFERS + buffer_index;
}

WB_DEVICE_FN const wbi_window *wbi_window_for(wb_link link, wb_ref ref)
{
    return wbi_window_address(link.ctx, link.bits >> (WBI_LINK_PEER_SHIFT - 1),
                              wbi_ref_buffer_index(ref));
}

WB_DEVICE_FN char *wbi_mapped_address(wb_link link, wb_ref ref)
{
    wbi_window window;
    wbi_load_fixed(&window, wbi_window_for(link, ref), sizeof window);
    return (char *)((uint64_t)ref.local + window.delta);
}

WB_DEVICE_FN wbi_keyed_address wbi_remote_address(wb_link link, wb_ref ref)
{
    wbi_window window;
    wbi_load_here(&window, wbi_window_for(link, ref), sizeof window);
    const wbi_keyed_address remote = {(uint64_t)ref.local + window.delta, window.rkey};
    return remote;
}

WB_DEVICE_FN wbi_keyed_address wbi_local_address(wb_link link, wb_ref ref)
{
    uint32_t keys[2]; /* rkey, lkey */
    wbi_load_here(keys, &wbi_window_for(link, ref)->rkey, sizeof keys);
    const wbi_keyed_address local = {(uint64_t)ref.local, keys[1]};
    return local;
}

WB_DEVICE_FN wb_ref wbi_scratch_ref(wb_link link, uint32_t offset)
{
    wb_ref ref = {0, WBI_SCRATCH_BUFFER << 8};
    wbi_load_here(&ref.local, &wbi_route_of(link)->scratch, sizeof ref.local);
    ref.local += offset;
    return ref;
}

WB_DEVICE_FN void *wb_peer_ptr(wb_link link, wb_ref ref)
{
    return link.bits & WBI_LINK_MAPPED && wbi_ref_belongs(link, ref) ? wbi_mapped_address(link, ref)
                                                                     : 0;
}

#endif
