/* Puts, gets, word updates and signals. All go through wbi_send, which stores to a mapped peer and
 * posts to the send queue of a queued one. */
#ifndef WARPBELL_IMPL_SEND_H
#define WARPBELL_IMPL_SEND_H

#include "copy.h"
#include "outcome.h"
#include "queue.h"

typedef enum wbi_word_op {
    WBI_WORD_NONE,
    WBI_WORD_SET32,
    WBI_WORD_SET64,
    WBI_WORD_ADD32,
    WBI_WORD_ADD64
} wbi_word_op;

/* An update of one remote word, which lands after the link's earlier puts. */
typedef struct wbi_word {
    wbi_word_op op;
    wb_ref ref;
    uint64_t value;
} wbi_word;

/* Bytes to move. The local end is the source of a WRITE and the destination of a READ. */
typedef struct wbi_transfer {
    uint32_t opcode;
    wb_ref remote, local;
    uint64_t bytes;
} wbi_transfer;

WB_DEVICE_FN void wbi_mapped_word(char *word, wbi_word_op op, uint64_t value)
{
    if (op == WBI_WORD_SET32)
        wb_store32(word, (uint32_t)value);
    else if (op == WBI_WORD_SET64)
        wb_store64(word, value);
    else if (op == WBI_WORD_ADD32)
        wbi_atomic_add32(word, (uint32_t)value);
    else
        wb_atomic_add64(word, value);
}

/* Updates the word behind the data. The scope must have synchronised since it stored the data. */
WB_DEVICE_FN void wbi_mapped_word_after_data(char *target, wbi_word word, wb_scope scope)
{
    /* A whole warp fences as cheaply as one lane, and so stays converged. */
    if (wbi_scope_lane(scope) < 32)
        wbi_fence_data_before_signal();
    if (wbi_scope_lane(scope) == 0)
        wbi_mapped_word(target, word.op, word.value);
}

/* The fast path of a put with signal. Synchronises, and returns whether the data is brief: at most
 * one 4-byte word for each lane of a warp. If so, lanes with a mapped link have copied it. Latency
 * is all that such a message costs, so no vote or branch comes before its load. */
WB_DEVICE_FN bool wbi_copy_if_brief(wb_link link, wbi_transfer transfer, bool usable,
                                    wb_scope scope)
{
    const uint64_t addresses = (uint64_t)transfer.remote.local | (uint64_t)transfer.local.local;
    const bool brief = usable && wbi_copy_is_brief(transfer.bytes, addresses, scope);
    const uint32_t at = wbi_scope_lane(scope) * 4;
    const bool copies = brief && link.bits & WBI_LINK_MAPPED && at < (uint32_t)transfer.bytes;
    const char *from = (const char *)wbi_opaque64((uint64_t)transfer.local.local + at);
    wb_scope_sync(scope);
    if (copies)
        wbi_copy_word(wbi_mapped_address(link, transfer.remote) + at, from);
    return brief;
}

WB_DEVICE_FN void wbi_mapped_send(wb_link link, wbi_transfer transfer, wbi_word word,
                                  wb_scope scope)
{
    char *target = word.op ? wbi_mapped_address(link, word.ref) : 0;
    if (transfer.opcode) {
        char *remote = wbi_mapped_address(link, transfer.remote), *local = transfer.local.local;
        const bool gets = transfer.opcode == WBI_WQE_READ;
        wbi_copy(gets ? local : remote, gets ? remote : local, transfer.bytes,
                 (uint64_t)transfer.remote.local | (uint64_t)local, scope);
    }
    if (!word.op)
        return;
    wb_scope_sync(scope);
    wbi_mapped_word_after_data(target, word, scope);
}

WB_DEVICE_FN bool wbi_word_is_set(wbi_word word)
{
    return word.op == WBI_WORD_SET32 || word.op == WBI_WORD_SET64;
}

WB_DEVICE_FN void wbi_queued_word(wb_link link, wbi_wqe_slot slot, wbi_keyed_address target,
                                  wbi_word word)
{
    if (wbi_word_is_set(word)) {
        wbi_wqe_inline_write(slot, target, word.value, word.op == WBI_WORD_SET32 ? 4 : 8);
        return;
    }
    const wbi_keyed_address sink = wbi_local_address(link, wbi_scratch_ref(link, WBI_SCRATCH_SINK));
    if (word.op == WBI_WORD_ADD32 && link.bits & WBI_LINK_MASKED_ATOMICS) {
        wbi_wqe_masked_add32(slot, target, (uint32_t)word.value, sink);
        return;
    }
    /* Without a 32-bit add, add to the aligned 8 bytes. A carry may reach the other half. */
    if (word.op == WBI_WORD_ADD32) {
        word.value <<= (target.address & 4) * 8;
        target.address &= ~(uint64_t)4;
    }
    wbi_wqe_fetch_add(slot, target, word.value, sink);
}

/* Whether a put carries its data in the WQE. A proxy would take twice as long over a put of one
 * word if it had to fetch the word from the source. */
WB_DEVICE_FN bool wbi_goes_inline(wb_link link, wbi_transfer transfer)
{
    const uint64_t addresses = (uint64_t)transfer.remote.local | (uint64_t)transfer.local.local;
    return link.bits & WBI_LINK_INLINE_PUTS && transfer.opcode == WBI_WQE_WRITE &&
           (transfer.bytes == 4 || transfer.bytes == 8) && (addresses & (transfer.bytes - 1)) == 0;
}

/* Makes one post (queue.h): the transfer, if it has bytes, and then the word, if any. `more` says
 * that further parts follow, so the caller needs its registers. */
WB_DEVICE_FN wbi_fault wbi_queued_part(wb_link link, wbi_transfer transfer, wbi_word word,
                                       bool may_coalesce, bool more)
{
    const uint32_t bytes = (uint32_t)transfer.bytes;
    const bool inlined = wbi_goes_inline(link, transfer);
    wbi_post post;
    const wbi_reservation reservation =
        wbi_queue_reserve(link, (uint32_t)(bytes != 0) + (word.op != 0), may_coalesce, &post);
    /* The addresses and keys are loaded here, so that they overlap the reservation's atomic add. */
    wbi_keyed_address remote = {0, 0}, local = {0, 0}, target = {0, 0};
    if (transfer.opcode) {
        remote = wbi_remote_address(link, transfer.remote);
        local = wbi_local_address(link, transfer.local);
    }
    if (word.op)
        target = wbi_remote_address(link, word.ref);
    if (inlined) /* local.address then holds the data itself */
        local.address =
            bytes == 4 ? wb_load32(transfer.local.local) : wb_load64(transfer.local.local);
    remote.address = wbi_opaque64(remote.address);
    target.address = wbi_opaque64(target.address);
    const wbi_fault fault = wbi_queue_ensure_room(link, reservation, &post);
    if (WBI_UNLIKELY(fault))
        return fault;
    if (inlined)
        wbi_wqe_inline_write(wbi_post_slot(&post, 0, 0), remote, local.address, bytes);
    else if (bytes)
        wbi_wqe_transfer(wbi_post_slot(&post, 0, 0), transfer.opcode, remote, local, bytes);
    if (word.op)
        wbi_queued_word(
            link, wbi_post_slot(&post, bytes != 0, wbi_order_flags(link, wbi_word_is_set(word))),
            target, word);
    return wbi_queue_publish(link, &post, more);
}

/* A transfer of over 1 GiB goes in parts, each published before the next is reserved. The last part
 * is posted outside the loop: inside, it would cost every kernel a dozen more registers. */
WB_DEVICE_FN wbi_fault wbi_queued_send(wb_link link, wbi_transfer transfer, wbi_word word,
                                       wb_scope scope)
{
    if (WBI_UNLIKELY(!word.op && transfer.bytes == 0))
        return wb_load32(&wbi_route_of(link)->fault);
    WBI_NO_UNROLL
    for (; WBI_UNLIKELY(transfer.bytes > WBI_WQE_MAX_TRANSFER);
         transfer.bytes -= WBI_WQE_MAX_TRANSFER) {
        const wbi_transfer part = {transfer.opcode, transfer.remote, transfer.local,
                                   WBI_WQE_MAX_TRANSFER};
        const wbi_word none = {WBI_WORD_NONE, {0, 0}, 0};
        const wbi_fault fault = wbi_queued_part(link, part, none, false, true);
        if (fault)
            return fault;
        transfer.remote = wbi_ref_after(transfer.remote, WBI_WQE_MAX_TRANSFER);
        transfer.local = wbi_ref_after(transfer.local, WBI_WQE_MAX_TRANSFER);
    }
    return wbi_queued_part(link, transfer, word, scope == WB_THREAD, false);
}

/* An engine without 32-bit atomics works on a word's aligned 8 bytes, so the buffer must hold the
 * rest of those. */
WB_DEVICE_FN uint32_t wbi_bytes_to_boundary(wb_ref word)
{
    return 8 - ((uint32_t)(uint64_t)word.local & 4);
}

/* The offset of the word that a queued link updates in a signal (layout.h). */
WB_DEVICE_FN uint32_t wbi_queued_signal_word(wb_link link, wbi_word_op op)
{
    return op == WBI_WORD_ADD64 && link.bits & WBI_LINK_SECOND_ADAPTER ? WBI_SIGNAL_SECOND_WORD
                                                                       : WBI_SIGNAL_ENGINE_WORD;
}

/* Sends a transfer (unless its opcode is 0) and then a word (unless its op is WBI_WORD_NONE), or
 * refuses both. `word_bytes` is the size and alignment that the word's ref must have. */
WB_DEVICE_FN wb_status wbi_send(wb_link link, wbi_operation operation, wbi_transfer transfer,
                                wbi_word word, uint32_t word_bytes, wb_scope scope)
{
    const bool remote_ok =
        !transfer.opcode || wbi_ref_usable(link, transfer.remote, transfer.bytes, 1);
    const bool local_ok =
        !transfer.opcode || wbi_ref_usable(link, transfer.local, transfer.bytes, 1);
    const uint32_t word_span =
        word.op == WBI_WORD_ADD32 ? wbi_bytes_to_boundary(word.ref) : word_bytes;
    const bool word_ok =
        !word_bytes || (word.op && wbi_ref_usable(link, word.ref, word_span, word_bytes));
    const bool usable = remote_ok && local_ok && word_ok;
    const bool brief = operation == WBI_OP_PUT_SIGNAL && scope != WB_THREAD &&
                       wbi_copy_if_brief(link, transfer, usable, scope);
    /* If the link failed while the lanes were making it, only some of them see it as mapped. The
     * vote keeps them all on paths with the same barriers. */
    const bool mapped = wbi_scope_all(link.bits & WBI_LINK_MAPPED, scope);
    wbi_fault fault = 0;

    if (usable && link.bits & WBI_LINK_QUEUED) {
        if (word_bytes == WB_SIGNAL_BYTES)
            word.ref.local += wbi_queued_signal_word(link, word.op);
        if (wbi_scope_lane(scope) == 0)
            fault = wbi_queued_send(link, transfer, word, scope);
        if (scope == WB_THREAD) /* a lone thread has nobody to meet, and this saves jumps */
            return wbi_finish(link, operation, fault, 0, 0, scope);
    } else if (brief && mapped) {
        wbi_mapped_word_after_data(wbi_mapped_address(link, word.ref), word, scope);
        /* Loaded after the signal, or the fence before the signal would wait for this load. */
        fault = wb_load32(&wbi_route_of(link)->fault);
        if (wbi_scope_all(!fault, scope))
            return WB_OK;
    } else if (usable && mapped) {
        fault = wb_load32(&wbi_route_of(link)->fault); /* in flight while the copy runs */
        wbi_mapped_send(link, transfer, word, scope);
        if (wbi_scope_all(!fault, scope))
            return WB_OK;
    } else {
        const bool blame_word = remote_ok && local_ok && word_bytes;
        const wb_ref ref = blame_word ? word.ref : remote_ok ? transfer.local : transfer.remote;
        const uint64_t wanted = blame_word ? word_span : transfer.bytes;
        fault = wbi_refusal(link, false, ref, wanted, blame_word ? word_bytes : 1);
        /* Not left to wbi_finish: passing it these figures would cost every path registers. */
        if (wbi_scope_lane(scope) == 0)
            wbi_record_failure(link.ctx, link.route, operation, fault, wanted,
                               wbi_ref_remaining(ref));
    }
    return wbi_finish(link, operation, fault, 0, 0, scope);
}

WB_DEVICE_FN wb_status wbi_send_word(wb_link link, wbi_operation operation, wbi_word_op op,
                                     wb_ref ref, uint64_t value, uint32_t word_bytes)
{
    const wbi_transfer none = {0, {0, 0}, {0, 0}, 0};
    const wbi_word word = {op, ref, value};
    return wbi_send(link, operation, none, word, word_bytes, WB_THREAD);
}

WB_DEVICE_FN wbi_word_op wbi_signal_word_op(wb_signal_op op)
{
    return op == WB_SET ? WBI_WORD_SET64 : op == WB_ADD ? WBI_WORD_ADD64 : WBI_WORD_NONE;
}

WB_DEVICE_FN wb_status wb_put(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_scope scope)
{
    const wbi_transfer transfer = {WBI_WQE_WRITE, dst, src, bytes};
    const wbi_word none = {WBI_WORD_NONE, {0, 0}, 0};
    return wbi_send(link, WBI_OP_PUT, transfer, none, 0, scope);
}

WB_DEVICE_FN wb_status wb_put_signal(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_ref sig,
                                     wb_signal_op op, uint64_t value, wb_scope scope)
{
    const wbi_transfer transfer = {WBI_WQE_WRITE, dst, src, bytes};
    const wbi_word word = {wbi_signal_word_op(op), sig, value};
    return wbi_send(link, WBI_OP_PUT_SIGNAL, transfer, word, WB_SIGNAL_BYTES, scope);
}

WB_DEVICE_FN wb_status wb_get(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_scope scope)
{
    const wbi_transfer transfer = {WBI_WQE_READ, src, dst, bytes};
    const wbi_word none = {WBI_WORD_NONE, {0, 0}, 0};
    return wbi_send(link, WBI_OP_GET, transfer, none, 0, scope);
}

WB_DEVICE_FN wb_status wb_put32(wb_link link, wb_ref dst, uint32_t value)
{
    return wbi_send_word(link, WBI_OP_PUT_WORD, WBI_WORD_SET32, dst, value, 4);
}

WB_DEVICE_FN wb_status wb_put64(wb_link link, wb_ref dst, uint64_t value)
{
    return wbi_send_word(link, WBI_OP_PUT_WORD, WBI_WORD_SET64, dst, value, 8);
}

WB_DEVICE_FN wb_status wb_signal(wb_link link, wb_ref sig, wb_signal_op op, uint64_t value)
{
    return wbi_send_word(link, WBI_OP_SIGNAL, wbi_signal_word_op(op), sig, value, WB_SIGNAL_BYTES);
}

#endif
