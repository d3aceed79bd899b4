/* Uses every call of the device API, for compilers to translate. It is never run. */
#include <warpbell/device.h>

extern "C" __global__ void every_call(wb_ctx ctx, wb_buffer buffer, wb_team team, size_t bytes,
                                      wb_scope scope, wb_signal_op op, uint64_t *word)
{
    __shared__ __align__(128) char shared[8192];
    const int peer = (wb_rank(ctx) + 1) % wb_nranks(ctx);
    const wb_link link = wb_link_to(ctx, peer, wb_channels(ctx) - 1);
    const wb_ref sig = wb_at(buffer, 0), dst = wb_at(buffer, 4096), src = wb_ref_of(buffer, word);

    uint64_t sum = wb_alive(ctx, peer) + (uint64_t)wb_peer_ptr(link, dst);
    sum += wb_put(link, dst, src, bytes, scope);
    sum += wb_put_bulk(link, dst, src, bytes, shared, sizeof shared, scope);
    sum += wb_get(link, dst, src, bytes, scope);
    sum += wb_put_signal(link, dst, src, bytes, sig, op, 1, scope);
    sum += wb_signal(link, sig, op, 1);
    sum += wb_put32(link, dst, 1);
    sum += wb_put64(link, dst, 1);
    sum += wb_add32(link, dst, 1);
    sum += wb_add64(link, dst, 1);
    sum += wb_put_many(link, dst, src, (const wb_put_entry *)word, (uint32_t)bytes, scope);
    sum += wb_put_many_signal(link, dst, src, (const wb_put_entry *)shared, 9, sig, op, 1, scope);
    sum += wb_fetch_add32(link, dst, 1, src);
    sum += wb_fetch_add64(link, dst, 1, src);
    sum += wb_fetch_compare_swap32(link, dst, 0, 1, src);
    sum += wb_fetch_compare_swap64(link, dst, 0, 1, src);
    sum += wb_test(link, sig, word);
    sum += wb_wait(link, sig, 1, NULL, scope);
    sum += wb_put_packets(link, dst, src, bytes, 1, scope);
    sum += wb_wait_packets(link, wb_local(src), dst, bytes, 1, scope);
    wb_signal_reset(sig);
    sum += wb_flush(link, scope);
    sum += wb_flush_all(ctx, scope);
    sum += wb_flush_within(link, 1000, scope);
    sum += wb_barrier(team, scope);
    sum += wb_barrier_abandon(team, scope);

    wb_store32(word, wb_load32(word));
    wb_store64(word, wb_load64(word));
    sum += wb_compare_swap64(word, 0, wb_clock_ns());
    sum += wb_rank_fetch_add(word, wb_rank_load(word));
    wb_acquire_system();
    wb_release_system();
    wb_acquire_rank();
    wb_release_rank();
    wb_scope_sync(scope);
    wb_pause(1, false);
    wb_atomic_add64(word, sum);
}
