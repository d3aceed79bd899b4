/* Links and refs: which route leads to a peer, and where a symmetric address lies on it. */
#ifndef WARPBELL_ROUTING_H
#define WARPBELL_ROUTING_H

#include "failure.h"
#include "wqe.h"

/* A place in a buffer. It carries its own bounds, so that vetting it costs no load. */
typedef struct wb_ref {
    char *local;
    uint64_t extent; /* as in wb_buffer_entry, with the bytes that remain from here on */
} wb_ref;

typedef struct wb_link {
    wb_ctx_header *ctx;
    uint32_t route;
    uint32_t bits; /* peer << WB_LINK_PEER_SHIFT | tag << 8 | WB_LINK_ flags */
} wb_link;

/* The first 16 bytes of wb_ctx_header. */
typedef struct wb_shape {
    uint32_t layout;
    int32_t rank, nranks, channels;
} wb_shape;

WB_DEVICE_FN wb_shape wb_shape_of(wb_ctx ctx)
{
    wb_shape shape;
    wb_load_fixed(&shape, ctx, sizeof shape);
    return shape;
}

WB_DEVICE_FN int wb_rank(wb_ctx ctx)
{
    return wb_shape_of(ctx).rank;
}

WB_DEVICE_FN int wb_nranks(wb_ctx ctx)
{
    return wb_shape_of(ctx).nranks;
}

WB_DEVICE_FN int wb_channels(wb_ctx ctx)
{
    return wb_shape_of(ctx).channels;
}

WB_DEVICE_FN wb_route_entry *wb_route_of(wb_link link)
{
    return (wb_route_entry *)wb_element(link.ctx + 1, link.route, sizeof(wb_route_entry));
}

WB_DEVICE_FN uint32_t wb_link_peer(wb_link link)
{
    return link.bits >> WB_LINK_PEER_SHIFT;
}

WB_DEVICE_FN wb_link wb_link_at(wb_ctx_header *ctx, uint32_t route, uint32_t peer)
{
    wb_link link = {ctx, route, peer << WB_LINK_PEER_SHIFT};
    const wb_route_entry *entry = wb_route_of(link);
    /* A failed link sends nothing: stores to a lost peer's memory might even fault. */
    const uint32_t all = (1u << WB_LINK_PEER_SHIFT) - 1;
    const uint32_t kept =
        wb_load_stale32(&entry->fault) ? all ^ (WB_LINK_MAPPED | WB_LINK_QUEUED) : all;
    link.bits |= wb_load_stale32(&entry->link_bits) & kept;
    return link;
}

WB_DEVICE_FN wb_link wb_link_to(wb_ctx ctx, int peer, int channel)
{
    wb_ctx_header *header = (wb_ctx_header *)ctx;
    const wb_shape shape = wb_shape_of(ctx);
    if (WB_UNLIKELY(shape.layout != WB_LAYOUT_VERSION)) {
        const wb_link foreign = {header, 0, WB_TAG_NO_PEER << 8 | WB_LINK_FOREIGN_LAYOUT};
        wb_record_failure(header, 0, WB_OP_LINK, WB_FAULT(WB_ERR_MISMATCH, WB_CAUSE_LAYOUT),
                          WB_LAYOUT_VERSION, shape.layout);
        return foreign;
    }
    const uint32_t channels = (uint32_t)shape.channels;
    uint32_t lane = (uint32_t)channel;
    if (lane >= channels)
        lane %= channels; /* NOLINT(clang-analyzer-core.DivideZero): there is at least one */
    const bool exists = (uint32_t)peer < (uint32_t)shape.nranks;
    const uint32_t route = exists ? WB_ROUTE_FIRST_PEER + (uint32_t)peer * channels + lane
                           : peer == WB_ANY_PEER ? (uint32_t)WB_ROUTE_ANY_PEER
                                                 : (uint32_t)WB_ROUTE_NO_PEER;
    return wb_link_at(header, route,
                      exists ? (uint32_t)peer : 0); /* its windows must be readable */
}

WB_DEVICE_FN uint32_t *wb_peer_lost_word(wb_ctx ctx, uint32_t peer)
{
    const wb_link first = {(wb_ctx_header *)ctx,
                           WB_ROUTE_FIRST_PEER + peer * (uint32_t)wb_channels(ctx), 0};
    return &wb_route_of(first)->peer_lost;
}

WB_DEVICE_FN bool wb_alive(wb_ctx ctx, int peer)
{
    const wb_shape shape = wb_shape_of(ctx);
    return shape.layout == WB_LAYOUT_VERSION && (uint32_t)peer < (uint32_t)shape.nranks &&
           !wb_load32(wb_peer_lost_word(ctx, (uint32_t)peer));
}

WB_DEVICE_FN wb_buffer_entry wb_unvetted_entry_of(wb_buffer buf)
{
    const uint64_t address = (uint64_t)buf & (((uint64_t)1 << WB_GENERATION_SHIFT) - 1);
    wb_buffer_entry entry;
    wb_load_fixed_or_zeros(&entry, (const void *)address, sizeof entry);
    return entry;
}

WB_DEVICE_FN wb_buffer_entry wb_entry_of(wb_buffer buf)
{
    const uint64_t handle = (uint64_t)buf;
    wb_buffer_entry entry = wb_unvetted_entry_of(buf);
    if (entry.stamp !=
        ((uint32_t)WB_LAYOUT_VERSION << 16 | (uint32_t)(handle >> WB_GENERATION_SHIFT))) {
        entry.local = 0;
        entry.extent = 0;
    }
    return entry;
}

/* A ref past the buffer's end, or into a freed buffer, is refused by every call. */
WB_DEVICE_FN wb_ref wb_at(wb_buffer buf, size_t offset)
{
    const wb_buffer_entry entry = wb_entry_of(buf);
    wb_ref ref = {0, 0};
    if (offset <= entry.extent >> WB_EXTENT_SHIFT) {
        ref.local = (char *)((uint64_t)entry.local + offset);
        ref.extent = entry.extent - ((uint64_t)offset << WB_EXTENT_SHIFT);
    }
    return ref;
}

WB_DEVICE_FN wb_ref wb_ref_of(wb_buffer buf, const void *local)
{
    return wb_at(buf, (uint64_t)local - (uint64_t)wb_entry_of(buf).local);
}

WB_DEVICE_FN void *wb_local(wb_ref ref)
{
    return ref.local;
}

WB_DEVICE_FN uint64_t wb_ref_remaining(wb_ref ref)
{
    return ref.extent >> WB_EXTENT_SHIFT;
}

/* `bytes` is at most what remains. */
WB_DEVICE_FN wb_ref wb_ref_after(wb_ref ref, uint64_t bytes)
{
    const wb_ref after = {ref.local + bytes, ref.extent - (bytes << WB_EXTENT_SHIFT)};
    return after;
}

WB_DEVICE_FN uint32_t wb_ref_slot(wb_ref ref)
{
    return (uint32_t)ref.extent >> 8 & (WB_MAX_BUFFERS - 1);
}

/* Whether `ref` lies in a live buffer of the link's communicator. */
WB_DEVICE_FN bool wb_ref_belongs(wb_link link, wb_ref ref)
{
    return (((uint32_t)ref.extent ^ link.bits >> 8) & 0xff) == 0;
}

WB_DEVICE_FN bool wb_ref_usable(wb_link link, wb_ref ref, uint64_t bytes, uint32_t alignment)
{
    return wb_ref_belongs(link, ref) && bytes <= wb_ref_remaining(ref) &&
           ((uint64_t)ref.local & (alignment - 1)) == 0;
}

WB_DEVICE_FN wb_window *wb_window_address(wb_ctx_header *ctx, uint32_t peer, uint32_t slot)
{
    return (wb_window *)ctx - (peer + 1) * WB_MAX_BUFFERS + slot;
}

WB_DEVICE_FN const wb_window *wb_window_for(wb_link link, wb_ref ref)
{
    return wb_window_address(link.ctx, wb_link_peer(link), wb_ref_slot(ref));
}

WB_DEVICE_FN char *wb_mapped_address(wb_link link, wb_ref ref)
{
    wb_window window;
    wb_load_fixed(&window, wb_window_for(link, ref), sizeof window);
    return (char *)((uint64_t)ref.local + window.delta);
}

WB_DEVICE_FN wb_keyed_address wb_remote_address(wb_link link, wb_ref ref)
{
    wb_window window;
    wb_load_here(&window, wb_window_for(link, ref), sizeof window);
    const wb_keyed_address remote = {(uint64_t)ref.local + window.delta, window.rkey};
    return remote;
}

WB_DEVICE_FN wb_keyed_address wb_local_address(wb_link link, wb_ref ref)
{
    uint32_t keys[2]; /* rkey, lkey */
    wb_load_here(keys, &wb_window_for(link, ref)->rkey, sizeof keys);
    const wb_keyed_address local = {(uint64_t)ref.local, keys[1]};
    return local;
}

WB_DEVICE_FN wb_ref wb_scratch_ref(wb_link link, uint32_t offset)
{
    wb_ref ref = {0, WB_SCRATCH_SLOT << 8};
    wb_load_here(&ref.local, &wb_route_of(link)->scratch, sizeof ref.local);
    ref.local += offset;
    return ref;
}

WB_DEVICE_FN void *wb_peer_ptr(wb_link link, wb_ref ref)
{
    return link.bits & WB_LINK_MAPPED && wb_ref_belongs(link, ref) ? wb_mapped_address(link, ref)
                                                                   : 0;
}

#endif
