/* Lists of puts. What a single put pays for is the reservation, the fences and the doorbell. A list
 * pays for them once a post, and loads its buffers' addresses and keys once too. */
#ifndef WARPBELL_IMPL_LIST_H
#define WARPBELL_IMPL_LIST_H

#include "send.h"

/* No load may pass a WQE's stores, so this many entries are loaded before any is written. */
#define WBI_GROUP_ENTRIES 4u

typedef struct wbi_list {
    wb_ref dst, src;
    const wb_put_entry *entries;
    uint32_t count;
} wbi_list;

typedef struct wbi_list_survey {
    uint32_t puts;      /* entries that have bytes */
    uint32_t first_bad; /* the list's count if there is none */
} wbi_list_survey;

/* Buffers are under 2^44 bytes, so sums of figures below that cannot wrap. */
WB_DEVICE_FN bool wbi_entry_is_bad(wbi_list list, wb_put_entry entry)
{
    const bool vast = (entry.dst_offset | entry.src_offset) >> (64 - WBI_EXTENT_SHIFT),
               too_long = entry.bytes > WB_MAX_ENTRY_BYTES,
               past_dst = entry.dst_offset + entry.bytes > wbi_ref_remaining(list.dst),
               past_src = entry.src_offset + entry.bytes > wbi_ref_remaining(list.src);
    return vast || too_long || past_dst || past_src;
}

/* Never leaves early, so that the entries' loads overlap. */
WB_DEVICE_FN wbi_list_survey wbi_survey_list(wbi_list list)
{
    wbi_list_survey survey = {0, list.count};
    for (uint32_t i = list.count; i-- > 0;) {
        const wb_put_entry entry = list.entries[i];
        survey.puts += (uint32_t)entry.bytes != 0;
        survey.first_bad = wbi_entry_is_bad(list, entry) ? i : survey.first_bad;
    }
    return survey;
}

WB_DEVICE_FN void wbi_write_entry(wbi_wqe_slot slot, wb_put_entry entry, wbi_keyed_address dst,
                                  wbi_keyed_address src)
{
    dst.address += entry.dst_offset;
    src.address += entry.src_offset;
    wbi_wqe_transfer(slot, WBI_WQE_WRITE, dst, src, (uint32_t)entry.bytes);
}

/* The fast path: a group of entries with no branch among them. False if one is empty. */
WB_DEVICE_FN bool wbi_write_group(const wbi_post *post, uint32_t nth, const wb_put_entry *first,
                                  wbi_keyed_address dst, wbi_keyed_address src)
{
    wb_put_entry entries[WBI_GROUP_ENTRIES];
    bool is_full = true;
    WBI_UNROLL
    for (uint32_t i = 0; i < WBI_GROUP_ENTRIES; i++) {
        entries[i] = first[i];
        is_full &= (uint32_t)entries[i].bytes != 0;
    }
    if (!is_full)
        return false;
    WBI_UNROLL
    for (uint32_t i = 0; i < WBI_GROUP_ENTRIES; i++)
        wbi_write_entry(wbi_post_slot(post, nth + i, 0), entries[i], dst, src);
    return true;
}

/* Writes the post's first `puts` WQEs from the entries at `next` and on. Returns the entry after
 * the last that it took. */
WB_DEVICE_FN uint32_t wbi_write_entries(const wbi_post *post, wbi_list list, uint32_t next,
                                        uint32_t puts, wbi_keyed_address dst, wbi_keyed_address src)
{
    WBI_NO_UNROLL
    for (uint32_t written = 0; written < puts && next < list.count;)
        if (puts - written >= WBI_GROUP_ENTRIES && list.count - next >= WBI_GROUP_ENTRIES &&
            wbi_write_group(post, written, list.entries + next, dst, src)) {
            written += WBI_GROUP_ENTRIES;
            next += WBI_GROUP_ENTRIES;
        } else {
            const wb_put_entry entry = list.entries[next++];
            if (entry.bytes)
                wbi_write_entry(wbi_post_slot(post, written++, 0), entry, dst, src);
        }
    return next;
}

WB_DEVICE_FN wbi_fault wbi_queued_list(wb_link link, wbi_list list, uint32_t puts, wbi_word word)
{
    const uint32_t depth = wbi_load_stale32(&wbi_route_of(link)->sq.depth),
                   most = depth < WBI_MOST_POST_SLOTS ? depth : WBI_MOST_POST_SLOTS;
    uint64_t left = (uint64_t)puts + (word.op != 0);
    if (!left)
        return wb_load32(&wbi_route_of(link)->fault);
    WBI_NO_UNROLL
    for (uint32_t next = 0;;) {
        const uint32_t slots = left < most ? (uint32_t)left : most;
        left -= slots;
        const bool has_word = word.op && !left;
        wbi_post post;
        const wbi_reservation reservation = wbi_queue_reserve(link, slots, false, &post);
        const wbi_keyed_address dst = wbi_remote_address(link, list.dst),
                                src = wbi_local_address(link, list.src);
        wbi_fault fault = wbi_queue_ensure_room(link, reservation, &post);
        if (WBI_UNLIKELY(fault))
            return fault;
        next = wbi_write_entries(&post, list, next, slots - has_word, dst, src);
        if (has_word)
            wbi_queued_word(
                link, wbi_post_slot(&post, slots - 1, wbi_order_flags(link, wbi_word_is_set(word))),
                wbi_remote_address(link, word.ref), word);
        if ((fault = wbi_queue_publish(link, &post, false)) || !left)
            return fault;
    }
}

WB_DEVICE_FN void wbi_mapped_list(wb_link link, wbi_list list, wbi_word word, wb_scope scope)
{
    char *dst = wbi_mapped_address(link, list.dst);
    WBI_NO_UNROLL
    for (uint32_t i = 0; i < list.count; i++) {
        const wb_put_entry entry = list.entries[i];
        const char *from = list.src.local + entry.src_offset;
        wbi_copy(dst + entry.dst_offset, from, entry.bytes,
                 ((uint64_t)list.dst.local + entry.dst_offset) | (uint64_t)from, scope);
    }
    if (!word.op)
        return;
    wb_scope_sync(scope);
    wbi_mapped_word_after_data(wbi_mapped_address(link, word.ref), word, scope);
}

/* Every lane surveys the whole list, so all agree without an exchange. */
WB_DEVICE_FN wb_status wbi_send_list(wb_link link, wbi_list list, bool signals, wbi_word word,
                                     wb_scope scope)
{
    const bool mapped = wbi_scope_all(link.bits & WBI_LINK_MAPPED, scope);
    if (WBI_UNLIKELY(list.count >> 31))
        return wbi_finish(link, WBI_OP_PUT_MANY, WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_LIST_COUNT), 0, 0,
                          scope);
    const wbi_list_survey survey = wbi_survey_list(list);
    const bool dst_ok = wbi_ref_belongs(link, list.dst), src_ok = wbi_ref_belongs(link, list.src);
    const bool word_ok =
        !signals || (word.op && wbi_ref_usable(link, word.ref, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES));
    const bool refs_ok = dst_ok && src_ok && word_ok;
    wbi_fault fault = 0;
    if (refs_ok && survey.first_bad != list.count)
        return wbi_finish(link, WBI_OP_PUT_MANY, WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_LIST_ENTRY),
                          survey.first_bad, list.entries[survey.first_bad].bytes, scope);
    if (refs_ok && link.bits & WBI_LINK_QUEUED) {
        if (signals)
            word.ref.local += wbi_queued_signal_word(link, word.op);
        if (wbi_scope_lane(scope) == 0)
            fault = wbi_queued_list(link, list, survey.puts, word);
    } else if (refs_ok && mapped) {
        fault = wb_load32(&wbi_route_of(link)->fault);
        wbi_mapped_list(link, list, word, scope);
    } else {
        const wb_ref blamed = !src_ok ? list.src : dst_ok && signals ? word.ref : list.dst;
        fault = wbi_refusal(link, false, blamed, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES);
    }
    return wbi_finish(link, WBI_OP_PUT_MANY, fault, WB_SIGNAL_BYTES, wbi_ref_remaining(word.ref),
                      scope);
}

WB_DEVICE_FN wb_status wb_put_many(wb_link link, wb_ref dst, wb_ref src,
                                   const wb_put_entry *entries, uint32_t count, wb_scope scope)
{
    const wbi_list list = {dst, src, entries, count};
    const wbi_word none = {WBI_WORD_NONE, {0, 0}, 0};
    return wbi_send_list(link, list, false, none, scope);
}

WB_DEVICE_FN wb_status wb_put_many_signal(wb_link link, wb_ref dst, wb_ref src,
                                          const wb_put_entry *entries, uint32_t count, wb_ref sig,
                                          wb_signal_op op, uint64_t value, wb_scope scope)
{
    const wbi_list list = {dst, src, entries, count};
    const wbi_word word = {wbi_signal_word_op(op), sig, value};
    return wbi_send_list(link, list, true, word, scope);
}

#endif
