/* Device calls that a CPU rank's own thread makes on the world's buffer. The buffer starts with
 * signals; then come an outbox, and an inbox of the same size. */
#ifndef WB_TEST_CPU_CALLS_H
#define WB_TEST_CPU_CALLS_H

#include "support/kernels.h"

#define OUTBOX ((size_t)4096)
#define BOX_BYTES ((size_t)2 << 20)
#define INBOX (OUTBOX + BOX_BYTES)
#define BOXES_END (INBOX + BOX_BYTES)

static inline wb_link link_to(const world_rank *rank, int peer, int channel)
{
    return wb_link_to(wb_comm_ctx(rank->comm), peer, channel);
}

static inline wb_ref ref_at(const world_rank *rank, size_t offset)
{
    return wb_at(rank->buffer, offset);
}

static inline wb_ref nth_signal(const world_rank *rank, int nth)
{
    return ref_at(rank, (size_t)nth * WB_SIGNAL_BYTES);
}

static inline uint64_t *words_of(const world_rank *rank, size_t offset)
{
    return wb_local(ref_at(rank, offset));
}

/* Once: what a rank sends from an offset never changes, and goes to that offset of an inbox. */
static inline void fill_outbox(const world_rank *rank)
{
    uint64_t *words = words_of(rank, OUTBOX);
    for (size_t i = 0; i < BOX_BYTES / 8; i++)
        words[i] = pattern((uint64_t)rank->rank, i);
}

static inline wb_status put_part(const world_rank *rank, wb_link link, size_t offset, size_t bytes)
{
    return wb_put(link, ref_at(rank, INBOX + offset), ref_at(rank, OUTBOX + offset), bytes,
                  WB_THREAD);
}

static inline wb_status get_part(const world_rank *rank, wb_link link, size_t offset, size_t bytes)
{
    return wb_get(link, ref_at(rank, INBOX + offset), ref_at(rank, OUTBOX + offset), bytes,
                  WB_THREAD);
}

static inline bool inbox_has(const world_rank *rank, int sender, size_t offset, size_t bytes)
{
    const uint64_t *words = words_of(rank, INBOX);
    for (size_t i = offset / 8; i < (offset + bytes) / 8; i++)
        if (words[i] != pattern((uint64_t)sender, i))
            return false;
    return true;
}

static inline bool is_zero(const void *memory, size_t bytes)
{
    const char *first = memory;
    return !*first && memcmp(first, first + 1, bytes - 1) == 0;
}

static inline void send_part(const world_rank *rank, int peer, int channel, size_t offset,
                             size_t bytes)
{
    expect_ok(put_part(rank, link_to(rank, peer, channel), offset, bytes));
    expect_ok(wb_flush(link_to(rank, peer, channel), WB_THREAD));
}

static inline void fetch_part(const world_rank *rank, int peer, int channel, size_t offset,
                              size_t bytes)
{
    expect_ok(get_part(rank, link_to(rank, peer, channel), offset, bytes));
    expect_ok(wb_flush(link_to(rank, peer, channel), WB_THREAD));
    expect(inbox_has(rank, peer, offset, bytes));
}

/* For a link whose last request must get an error completion. A wait posts nothing more. */
static inline void expect_link_to_fail(const world_rank *rank, wb_link link, const char *words)
{
    enum { NEVER_SET = OUTBOX / WB_SIGNAL_BYTES - 1 };
    expect(wb_wait(link, nth_signal(rank, NEVER_SET), 1, NULL, WB_THREAD) == WB_ERR_PEER);
    expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, words);
    expect_ok(wb_comm_clear_status(rank->comm));
}

#endif
