/* Puts, gets, word updates and signals, on both routes. */
#ifndef WARPBELL_SEND_H
#define WARPBELL_SEND_H

#include "copy.h"
#include "outcome.h"
#include "queue.h"

typedef enum wb_word_op {
    WB_WORD_NONE,
    WB_WORD_SET32,
    WB_WORD_SET64,
    WB_WORD_ADD32,
    WB_WORD_ADD64
} wb_word_op;

/* An update of one remote word, which lands after the link's earlier puts. */
typedef struct wb_word {
    wb_word_op op;
    wb_ref ref;
    uint64_t value;
} wb_word;

/* Bytes to move. The local end is the source of a WRITE and the destination of a READ. */
typedef struct wb_transfer {
    uint32_t opcode;
    wb_ref remote, local;
    uint64_t bytes;
} wb_transfer;

WB_DEVICE_FN void wb_mapped_word(char *word, wb_word_op op, uint64_t value)
{
    if (op == WB_WORD_SET32)
        wb_store32(word, (uint32_t)value);
    else if (op == WB_WORD_SET64)
        wb_store64(word, value);
    else if (op == WB_WORD_ADD32)
        wb_atomic_add32(word, (uint32_t)value);
    else
        wb_atomic_add64(word, value);
}

/* The scope has synchronised since it stored the data. */
WB_DEVICE_FN void wb_mapped_word_after_data(char *target, wb_word word, wb_scope scope)
{
    /* A whole warp fences as cheaply as one lane, and so stays converged. */
    if (wb_scope_lane(scope) < 32)
        wb_fence_data_before_signal();
    if (wb_scope_lane(scope) == 0)
        wb_mapped_word(target, word.op, word.value);
}

/* Synchronises. If a signal's data is brief, says so, and lanes with a mapped link copy it. Such a
 * message is all latency, so no vote or branch stands before its load. */
WB_DEVICE_FN bool wb_copy_if_brief(wb_link link, wb_transfer transfer, bool usable, wb_scope scope)
{
    const uint64_t addresses = (uint64_t)transfer.remote.local | (uint64_t)transfer.local.local;
    const bool brief = usable && wb_copy_is_brief(transfer.bytes, addresses, scope);
    const uint32_t at = wb_scope_lane(scope) * 4;
    const bool copies = brief && link.bits & WB_LINK_MAPPED && at < (uint32_t)transfer.bytes;
    const char *from = (const char *)wb_opaque64((uint64_t)transfer.local.local + at);
    wb_scope_sync(scope);
    if (copies)
        wb_copy_word(wb_mapped_address(link, transfer.remote) + at, from);
    return brief;
}

WB_DEVICE_FN void wb_mapped_send(wb_link link, wb_transfer transfer, wb_word word, wb_scope scope)
{
    char *target = word.op ? wb_mapped_address(link, word.ref) : 0;
    if (transfer.opcode) {
        char *remote = wb_mapped_address(link, transfer.remote), *local = transfer.local.local;
        const bool gets = transfer.opcode == WB_WQE_READ;
        wb_copy(gets ? local : remote, gets ? remote : local, transfer.bytes,
                (uint64_t)transfer.remote.local | (uint64_t)local, scope);
    }
    if (!word.op)
        return;
    wb_scope_sync(scope);
    wb_mapped_word_after_data(target, word, scope);
}

WB_DEVICE_FN bool wb_word_is_set(wb_word word)
{
    return word.op == WB_WORD_SET32 || word.op == WB_WORD_SET64;
}

WB_DEVICE_FN void wb_queued_word(wb_link link, wb_wqe_slot slot, wb_keyed_address target,
                                 wb_word word)
{
    if (wb_word_is_set(word)) {
        wb_wqe_inline_write(slot, target, word.value, word.op == WB_WORD_SET32 ? 4 : 8);
        return;
    }
    const wb_keyed_address sink = wb_local_address(link, wb_scratch_ref(link, WB_SCRATCH_SINK));
    if (word.op == WB_WORD_ADD32 && link.bits & WB_LINK_MASKED_ADD) {
        wb_wqe_masked_add32(slot, target, (uint32_t)word.value, sink);
        return;
    }
    if (word.op == WB_WORD_ADD32) { /* as a 64-bit add, whose carry the word's 8 bytes absorb */
        word.value <<= (target.address & 4) * 8;
        target.address &= ~(uint64_t)4;
    }
    wb_wqe_fetch_add(slot, target, word.value, sink);
}

/* A put of one word carries it, since a proxy would take twice as long to fetch it. */
WB_DEVICE_FN bool wb_goes_inline(wb_link link, wb_transfer transfer)
{
    const uint64_t addresses = (uint64_t)transfer.remote.local | (uint64_t)transfer.local.local;
    return link.bits & WB_LINK_INLINE_PUTS && transfer.opcode == WB_WQE_WRITE &&
           (transfer.bytes == 4 || transfer.bytes == 8) && (addresses & (transfer.bytes - 1)) == 0;
}

/* One reservation: the transfer, if it has bytes, and then the word, if any. `more` follow it. */
WB_DEVICE_FN wb_fault wb_queued_part(wb_link link, wb_transfer transfer, wb_word word, bool in_crew,
                                     bool more)
{
    const uint32_t bytes = (uint32_t)transfer.bytes;
    const bool inlined = wb_goes_inline(link, transfer);
    wb_post post;
    const wb_claim claim =
        wb_queue_claim(link, (uint32_t)(bytes != 0) + (word.op != 0), in_crew, &post);
    /* These arrive while the claim is under way. */
    wb_keyed_address remote = {0, 0}, local = {0, 0}, target = {0, 0};
    if (transfer.opcode) {
        remote = wb_remote_address(link, transfer.remote);
        local = wb_local_address(link, transfer.local);
    }
    if (word.op)
        target = wb_remote_address(link, word.ref);
    if (inlined) /* the data takes its address's place */
        local.address =
            bytes == 4 ? wb_load32(transfer.local.local) : wb_load64(transfer.local.local);
    remote.address = wb_opaque64(remote.address);
    target.address = wb_opaque64(target.address);
    const wb_fault fault = wb_queue_reserve(link, claim, &post);
    if (WB_UNLIKELY(fault))
        return fault;
    if (inlined)
        wb_wqe_inline_write(wb_post_slot(&post, 0, 0), remote, local.address, bytes);
    else if (bytes)
        wb_wqe_transfer(wb_post_slot(&post, 0, 0), transfer.opcode, remote, local, bytes);
    if (word.op)
        wb_queued_word(link,
                       wb_post_slot(&post, bytes != 0, wb_order_flags(link, wb_word_is_set(word))),
                       target, word);
    return wb_queue_publish(link, &post, more);
}

/* A long transfer goes in parts, each published before the next is reserved. The last stands apart
 * from the loop, which would otherwise hold a dozen more registers in every kernel. */
WB_DEVICE_FN wb_fault wb_queued_send(wb_link link, wb_transfer transfer, wb_word word,
                                     wb_scope scope)
{
    if (WB_UNLIKELY(!word.op && transfer.bytes == 0))
        return wb_load32(&wb_route_of(link)->fault);
    WB_NO_UNROLL
    for (; WB_UNLIKELY(transfer.bytes > WB_WQE_MAX_TRANSFER);
         transfer.bytes -= WB_WQE_MAX_TRANSFER) {
        const wb_transfer part = {transfer.opcode, transfer.remote, transfer.local,
                                  WB_WQE_MAX_TRANSFER};
        const wb_word none = {WB_WORD_NONE, {0, 0}, 0};
        const wb_fault fault = wb_queued_part(link, part, none, false, true);
        if (fault)
            return fault;
        transfer.remote = wb_ref_after(transfer.remote, WB_WQE_MAX_TRANSFER);
        transfer.local = wb_ref_after(transfer.local, WB_WQE_MAX_TRANSFER);
    }
    return wb_queued_part(link, transfer, word, scope == WB_THREAD, false);
}

/* Sends a transfer (unless its opcode is 0) and then a word (unless its op is WB_WORD_NONE), or
 * refuses both. `word_bytes` is the size and alignment that the word's ref must have. */
WB_DEVICE_FN wb_status wb_send(wb_link link, wb_operation operation, wb_transfer transfer,
                               wb_word word, uint32_t word_bytes, wb_scope scope)
{
    const bool remote_ok =
        !transfer.opcode || wb_ref_usable(link, transfer.remote, transfer.bytes, 1);
    const bool local_ok =
        !transfer.opcode || wb_ref_usable(link, transfer.local, transfer.bytes, 1);
    const uint32_t word_span =
        word.op == WB_WORD_ADD32 ? 8 - ((uint32_t)(uint64_t)word.ref.local & 4) : word_bytes;
    const bool word_ok =
        !word_bytes || (word.op && wb_ref_usable(link, word.ref, word_span, word_bytes));
    const bool usable = remote_ok && local_ok && word_ok;
    const bool brief = operation == WB_OP_PUT_SIGNAL && scope != WB_THREAD &&
                       wb_copy_if_brief(link, transfer, usable, scope);
    /* Lanes that made their links either side of a failure must still meet at the same barriers. */
    const bool mapped = wb_scope_all(link.bits & WB_LINK_MAPPED, scope);
    wb_fault fault = 0;

    if (usable && link.bits & WB_LINK_QUEUED) {
        if (word_bytes == WB_SIGNAL_BYTES)
            word.ref.local += WB_SIGNAL_ENGINE_WORD;
        if (wb_scope_lane(scope) == 0)
            fault = wb_queued_send(link, transfer, word, scope);
        if (scope == WB_THREAD) /* meets nobody below, and so can save the jumps there */
            return wb_finish(link, operation, fault, 0, 0, scope);
    } else if (brief && mapped) {
        wb_mapped_word_after_data(wb_mapped_address(link, word.ref), word, scope);
        fault = wb_load32(&wb_route_of(link)->fault); /* afterwards: the fence would wait for it */
        if (wb_scope_all(!fault, scope))
            return WB_OK;
    } else if (usable && mapped) {
        fault = wb_load32(&wb_route_of(link)->fault); /* in flight while the copy runs */
        wb_mapped_send(link, transfer, word, scope);
        if (wb_scope_all(!fault, scope))
            return WB_OK;
    } else {
        const bool blame_word = remote_ok && local_ok && word_bytes;
        const wb_ref ref = blame_word ? word.ref : remote_ok ? transfer.local : transfer.remote;
        const uint64_t wanted = blame_word ? word_span : transfer.bytes;
        fault = wb_refusal(link, false, ref, wanted, blame_word ? word_bytes : 1);
        if (wb_scope_lane(scope) == 0) /* here, since the figures would cost the others registers */
            wb_record_failure(link.ctx, link.route, operation, fault, wanted,
                              wb_ref_remaining(ref));
    }
    return wb_finish(link, operation, fault, 0, 0, scope);
}

WB_DEVICE_FN wb_status wb_send_word(wb_link link, wb_operation operation, wb_word_op op, wb_ref ref,
                                    uint64_t value, uint32_t word_bytes)
{
    const wb_transfer none = {0, {0, 0}, {0, 0}, 0};
    const wb_word word = {op, ref, value};
    return wb_send(link, operation, none, word, word_bytes, WB_THREAD);
}

WB_DEVICE_FN wb_word_op wb_signal_word_op(wb_signal_op op)
{
    return op == WB_SET ? WB_WORD_SET64 : op == WB_ADD ? WB_WORD_ADD64 : WB_WORD_NONE;
}

WB_DEVICE_FN wb_status wb_put(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_scope scope)
{
    const wb_transfer transfer = {WB_WQE_WRITE, dst, src, bytes};
    const wb_word none = {WB_WORD_NONE, {0, 0}, 0};
    return wb_send(link, WB_OP_PUT, transfer, none, 0, scope);
}

WB_DEVICE_FN wb_status wb_put_signal(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_ref sig,
                                     wb_signal_op op, uint64_t value, wb_scope scope)
{
    const wb_transfer transfer = {WB_WQE_WRITE, dst, src, bytes};
    const wb_word word = {wb_signal_word_op(op), sig, value};
    return wb_send(link, WB_OP_PUT_SIGNAL, transfer, word, WB_SIGNAL_BYTES, scope);
}

WB_DEVICE_FN wb_status wb_get(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_scope scope)
{
    const wb_transfer transfer = {WB_WQE_READ, src, dst, bytes};
    const wb_word none = {WB_WORD_NONE, {0, 0}, 0};
    return wb_send(link, WB_OP_GET, transfer, none, 0, scope);
}

WB_DEVICE_FN wb_status wb_put32(wb_link link, wb_ref dst, uint32_t value)
{
    return wb_send_word(link, WB_OP_PUT_WORD, WB_WORD_SET32, dst, value, 4);
}

WB_DEVICE_FN wb_status wb_put64(wb_link link, wb_ref dst, uint64_t value)
{
    return wb_send_word(link, WB_OP_PUT_WORD, WB_WORD_SET64, dst, value, 8);
}

WB_DEVICE_FN wb_status wb_add32(wb_link link, wb_ref dst, uint32_t value)
{
    return wb_send_word(link, WB_OP_ADD, WB_WORD_ADD32, dst, value, 4);
}

WB_DEVICE_FN wb_status wb_add64(wb_link link, wb_ref dst, uint64_t value)
{
    return wb_send_word(link, WB_OP_ADD, WB_WORD_ADD64, dst, value, 8);
}

WB_DEVICE_FN wb_status wb_signal(wb_link link, wb_ref sig, wb_signal_op op, uint64_t value)
{
    return wb_send_word(link, WB_OP_SIGNAL, wb_signal_word_op(op), sig, value, WB_SIGNAL_BYTES);
}

#endif
