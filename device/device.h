/* Warpbell's device API, for CUDA kernels and for the threads of CPU ranks. docs/api.md has the
 * contract. The calls declared here are public, with the types of device_types.h and types.h. The
 * headers in impl/ hold their bodies. Do not include those, or use a name that starts with wbi_ or
 * WBI_: they are private, and any release may change them.
 *
 * Every call returns within a deadline, and none traps. With WB_WARP or WB_BLOCK all threads of the
 * scope pass the same arguments, synchronise on entry and exit, and get the same status. Calls
 * without a scope are per thread. A wb_link or wb_ref lasts one kernel. */
#ifndef WARPBELL_DEVICE_H
#define WARPBELL_DEVICE_H

#include "device_types.h"
#include "impl/barrier.h"
#include "impl/bulk_copy.h"
#include "impl/fetch.h"
#include "impl/list.h"
#include "impl/packets.h"

/* NOLINTBEGIN(readability-redundant-declaration): this is the list that users read. */

WB_DEVICE_FN int wb_rank(wb_ctx ctx);
WB_DEVICE_FN int wb_nranks(wb_ctx ctx);
WB_DEVICE_FN int wb_channels(wb_ctx ctx);

/* False once the rank is known to be lost. */
WB_DEVICE_FN bool wb_alive(wb_ctx ctx, int peer);

/* The route to `peer`. `channel` is taken modulo the count. WB_ANY_PEER serves waits only. */
WB_DEVICE_FN wb_link wb_link_to(wb_ctx ctx, int peer, int channel);

/* The same place on every rank, from an offset or from a pointer into this rank's copy. */
WB_DEVICE_FN wb_ref wb_at(wb_buffer buf, size_t offset);
WB_DEVICE_FN wb_ref wb_ref_of(wb_buffer buf, const void *local);
WB_DEVICE_FN void *wb_local(wb_ref ref);

/* The peer's copy, or NULL if the peer is queued or the link had failed when it was made. */
WB_DEVICE_FN void *wb_peer_ptr(wb_link link, wb_ref ref);

/* WB_OK means accepted: leave the source as it is until a flush, or until the peer has answered. */
WB_DEVICE_FN wb_status wb_put(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_scope scope);

/* wb_put, by bulk asynchronous copies (TMA) through `shared_bytes` of the block's shared memory,
 * which is free again on return. Where that cannot serve, it is a plain wb_put. */
WB_DEVICE_FN wb_status wb_put_bulk(wb_link link, wb_ref dst, wb_ref src, size_t bytes, void *shared,
                                   uint32_t shared_bytes, wb_scope scope);

/* `src` is the peer's. The bytes have landed after a flush. */
WB_DEVICE_FN wb_status wb_get(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_scope scope);

/* These land after the link's earlier puts, made by any thread that happens before the caller. */
WB_DEVICE_FN wb_status wb_put_signal(wb_link link, wb_ref dst, wb_ref src, size_t bytes, wb_ref sig,
                                     wb_signal_op op, uint64_t value, wb_scope scope);
WB_DEVICE_FN wb_status wb_signal(wb_link link, wb_ref sig, wb_signal_op op, uint64_t value);
WB_DEVICE_FN wb_status wb_put32(wb_link link, wb_ref dst, uint32_t value);
WB_DEVICE_FN wb_status wb_put64(wb_link link, wb_ref dst, uint64_t value);

/* A list of puts, and with the second call a signal, for about the price of one. The list may lie
 * in any memory of the caller's, and is free on return. One bad entry refuses all. */
WB_DEVICE_FN wb_status wb_put_many(wb_link link, wb_ref dst, wb_ref src,
                                   const wb_put_entry *entries, uint32_t count, wb_scope scope);
WB_DEVICE_FN wb_status wb_put_many_signal(wb_link link, wb_ref dst, wb_ref src,
                                          const wb_put_entry *entries, uint32_t count, wb_ref sig,
                                          wb_signal_op op, uint64_t value, wb_scope scope);

/* These also land after the link's earlier puts. They are atomic only among senders on one route.
 * wb_add32 may change all the aligned 8 bytes around its word, so keep nothing else there. */
WB_DEVICE_FN wb_status wb_add32(wb_link link, wb_ref dst, uint32_t value);
WB_DEVICE_FN wb_status wb_add64(wb_link link, wb_ref dst, uint64_t value);

/* Atomic against each other on any mix of routes, and against nothing else. They land after the
 * link's earlier puts. The old value is at `result`, in this rank's copy, after a flush. For both
 * sizes that is an aligned uint64_t. */
WB_DEVICE_FN wb_status wb_fetch_add32(wb_link link, wb_ref word, uint32_t value, wb_ref result);
WB_DEVICE_FN wb_status wb_fetch_add64(wb_link link, wb_ref word, uint64_t value, wb_ref result);
WB_DEVICE_FN wb_status wb_fetch_compare_swap32(wb_link link, wb_ref word, uint32_t expected,
                                               uint32_t value, wb_ref result);
WB_DEVICE_FN wb_status wb_fetch_compare_swap64(wb_link link, wb_ref word, uint64_t expected,
                                               uint64_t value, wb_ref result);

/* The caller sees every put that came before the value it is given. `seen` may be NULL. On a failed
 * link wb_test still sets `seen`, but returns the failure, so that a polling loop can end. */
WB_DEVICE_FN wb_status wb_test(wb_link from, wb_ref sig, uint64_t *seen);
WB_DEVICE_FN wb_status wb_wait(wb_link from, wb_ref sig, uint64_t at_least, uint64_t *seen,
                               wb_scope scope);

/* Flagged packets: a short message that brings its own flag, and orders nothing else. An inbox has
 * WB_INBOX_BYTES, is 32-aligned and has one sender. Its rounds rise from 1, and each is sent only
 * once the last has been taken. Both calls name the same `bytes`, a multiple of 4; `src` and `to`,
 * which may be any memory of the caller's, are 4-aligned. */
WB_DEVICE_FN wb_status wb_put_packets(wb_link link, wb_ref inbox, wb_ref src, size_t bytes,
                                      uint64_t round, wb_scope scope);
WB_DEVICE_FN wb_status wb_wait_packets(wb_link from, void *to, wb_ref inbox, size_t bytes,
                                       uint64_t round, wb_scope scope);

/* Sets the signal back to zero. Call it only while nothing is in flight to the signal. */
WB_DEVICE_FN void wb_signal_reset(wb_ref sig);

/* Afterwards the link's earlier puts are visible at the target, their sources are free, and its
 * gets have landed. */
WB_DEVICE_FN wb_status wb_flush(wb_link link, wb_scope scope);
WB_DEVICE_FN wb_status wb_flush_all(wb_ctx ctx, wb_scope scope);
/* wb_flush, which also times out once `nanoseconds` have passed. */
WB_DEVICE_FN wb_status wb_flush_within(wb_link link, uint64_t nanoseconds, wb_scope scope);

/* Flushes the links to the team's members, and waits until all have arrived. One caller a rank.
 * WB_ERR_PEER if a member was lost before it arrived, unless wb_team_tolerate_loss was called. A
 * barrier that fails stays open, and the next call resumes it. */
WB_DEVICE_FN wb_status wb_barrier(wb_team team, wb_scope scope);

/* Moves on from a failed barrier, which then fails on the members that have not passed it yet.
 * Links whose puts cannot be flushed fail until a regroup. */
WB_DEVICE_FN wb_status wb_barrier_abandon(wb_team team, wb_scope scope);

/* For protocols of your own that serve GPU ranks and CPU ranks alike.
 *
 * Loads, stores and atomics on aligned words. The wb_rank_ ones are for words that only this rank's
 * threads share, and the others for words that peers use too. On a GPU they order nothing. The
 * acquire and release fences do, among this rank's threads or in the whole system. */
WB_DEVICE_FN uint32_t wb_load32(const void *word);
WB_DEVICE_FN uint64_t wb_load64(const void *word);
WB_DEVICE_FN void wb_store32(void *word, uint32_t value);
WB_DEVICE_FN void wb_store64(void *word, uint64_t value);
WB_DEVICE_FN void wb_atomic_add64(void *word, uint64_t value);
WB_DEVICE_FN bool wb_compare_swap64(uint64_t *word, uint64_t expected, uint64_t value);
WB_DEVICE_FN uint64_t wb_rank_load(const uint64_t *word);
WB_DEVICE_FN uint64_t wb_rank_fetch_add(uint64_t *word, uint64_t value);
WB_DEVICE_FN void wb_acquire_system(void);
WB_DEVICE_FN void wb_release_system(void);
WB_DEVICE_FN void wb_acquire_rank(void);
WB_DEVICE_FN void wb_release_rank(void);

WB_DEVICE_FN void wb_scope_sync(wb_scope scope);
WB_DEVICE_FN uint64_t wb_clock_ns(void);

/* One turn of a spin. A GPU sleeps 200 ns a nap; a CPU rank yields, or sleeps if `waited_long`. */
WB_DEVICE_FN void wb_pause(uint32_t naps, bool waited_long);

/* NOLINTEND(readability-redundant-declaration) */

#endif
