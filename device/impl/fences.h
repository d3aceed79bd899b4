/* Every fence of the device layer, named for what it orders. */
#ifndef WARPBELL_IMPL_FENCES_H
#define WARPBELL_IMPL_FENCES_H

#include "primitives.h"

/* Without it a mapped peer could see a signal or a word and then read old payload. It also covers
 * the stores of every thread that happens before this one. */
WB_DEVICE_FN void wbi_fence_data_before_signal(void)
{
    wb_release_system();
}

/* Without it the payload could be read from a cache line older than the signal. */
WB_DEVICE_FN void wbi_fence_signal_before_data(void)
{
    wb_acquire_system();
}

/* A mapped flush: earlier stores have reached the peer before anything that follows. */
WB_DEVICE_FN void wbi_fence_stores_before_return(void)
{
    wbi_full_fence_system();
}

/* What the consumer did before a completion comes before our reuse of its slots and sources. */
WB_DEVICE_FN void wbi_fence_completion_before_reuse(void)
{
    wb_acquire_system();
}

/* Takes over what other posters published in the cursor, the ready bits, `known` and the lookout.
 */
WB_DEVICE_FN void wbi_fence_queue_words_before_use(void)
{
    wb_acquire_rank();
}

/* Payload and WQEs come before the ready bit or the record that offers them. An adapter reads GPU
 * memory through the L2 cache, so only a host thread needs the wider scope. */
WB_DEVICE_FN void wbi_fence_wqes_before_offer(bool cpu_doorbell)
{
    uint32_t turns = wbi_opaque32(cpu_doorbell);
    if (!turns) {
        wb_release_rank();
        return;
    }
    /* A loop, or ptxas would predicate both fences, and the unused one still takes over 100 ns. */
    WBI_NO_UNROLL
    do
        wb_release_system();
    while (--turns);
}

/* An adapter that recovers from a dropped doorbell reads the record, which must not be behind. */
WB_DEVICE_FN void wbi_fence_dbrec_before_doorbell(void)
{
    wb_release_rank();
}

/* Without it the next leader's record and doorbell could land before ours. */
WB_DEVICE_FN void wbi_fence_ringing_before_handover(void)
{
    wb_release_rank();
}

/* Passes a completion that we saw on to the posters that will only read `known`. */
WB_DEVICE_FN void wbi_fence_completion_before_known(void)
{
    wb_release_rank();
}

/* Waiters trust the lookout's findings to be as recent as its time stamp. */
WB_DEVICE_FN void wbi_fence_findings_before_stamp(void)
{
    wb_release_rank();
}

/* A cut brings error completions, which must not take the place of the link's real fault. */
WB_DEVICE_FN void wbi_fence_fault_before_cut(void)
{
    wb_release_system();
}

/* A proxy that has read a source's new bytes, or the host that finds has_new_cuts, sees the cut. */
WB_DEVICE_FN void wbi_fence_cut_before_reuse(void)
{
    wbi_full_fence_system();
}

/* The host trusts a failure's fields once it is marked valid. */
WB_DEVICE_FN void wbi_fence_failure_before_valid(void)
{
    wb_release_system();
}

#endif
