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

/* Acquires what other threads of this rank published through the cursor, the ready bits, `known` or
 * the control cache. */
WB_DEVICE_FN void wbi_fence_queue_words_before_use(void)
{
    wb_acquire_rank();
}

/* Payload and WQEs come before the ready bit or the dbrec that offers them. An adapter reads GPU
 * memory through the L2 cache, so only a host thread needs the system scope. */
WB_DEVICE_FN void wbi_fence_wqes_before_offer(bool cpu_doorbell)
{
    uint32_t turns = wbi_opaque32(cpu_doorbell);
    if (!turns) {
        wb_release_rank();
        return;
    }
    /* This loop runs once. With a plain branch, ptxas would predicate both fences, and the unused
     * one would still take over 100 ns. */
    WBI_NO_UNROLL
    do
        wb_release_system();
    while (--turns);
}

/* An adapter that recovers from a dropped doorbell reads the dbrec, which must not be behind. */
WB_DEVICE_FN void wbi_fence_dbrec_before_doorbell(void)
{
    wb_release_rank();
}

/* Without it the next leader's dbrec and doorbell could land before ours. */
WB_DEVICE_FN void wbi_fence_ringing_before_handover(void)
{
    wb_release_rank();
}

/* Passes a completion that we saw on to the posters that will only read `known`. */
WB_DEVICE_FN void wbi_fence_completion_before_known(void)
{
    wb_release_rank();
}

/* What a refresh of the control cache found comes before its time stamp, so waiters can trust it to
 * be that recent. Likewise a peer is marked lost before its link fails. */
WB_DEVICE_FN void wbi_fence_findings_before_stamp(void)
{
    wb_release_rank();
}

/* The link's fault is stored before the cut is asked for. A cut causes error completions, which
 * would otherwise be reported in its place. */
WB_DEVICE_FN void wbi_fence_fault_before_cut(void)
{
    wb_release_system();
}

/* The cut word comes before the reuse of a source, and before has_new_cuts. So a proxy that has
 * read a source's new bytes sees the cut, and so does a host thread that finds has_new_cuts. */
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
