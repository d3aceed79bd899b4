/* A kernel for each fence and for each access to a shared word, for check.sh to read. */
#include <warpbell/device.h>

#define KERNEL_OF(name, ...)                             \
    extern "C" __global__ void of_##name(uint64_t *word) \
    {                                                    \
        name(__VA_ARGS__);                               \
    }

KERNEL_OF(wbi_fence_data_before_signal)
KERNEL_OF(wbi_fence_signal_before_data)
KERNEL_OF(wbi_fence_stores_before_return)
KERNEL_OF(wbi_fence_completion_before_reuse)
KERNEL_OF(wbi_fence_queue_words_before_use)
KERNEL_OF(wbi_fence_wqes_before_offer, word != NULL)
KERNEL_OF(wbi_fence_dbrec_before_doorbell)
KERNEL_OF(wbi_fence_ringing_before_handover)
KERNEL_OF(wbi_fence_completion_before_known)
KERNEL_OF(wbi_fence_findings_before_stamp)
KERNEL_OF(wbi_fence_fault_before_cut)
KERNEL_OF(wbi_fence_cut_before_reuse)
KERNEL_OF(wbi_fence_failure_before_valid)
KERNEL_OF(wbi_fence_between_bulk_and_plain)

KERNEL_OF(wb_acquire_rank)
KERNEL_OF(wb_release_rank)
KERNEL_OF(wb_acquire_system)
KERNEL_OF(wb_release_system)

KERNEL_OF(wb_load32, word)
KERNEL_OF(wb_load64, word)
KERNEL_OF(wbi_load_pair, word)
KERNEL_OF(wb_store32, word, 1)
KERNEL_OF(wb_store64, word, 1)
KERNEL_OF(wbi_store_pair, word, wbi_pair{1, 1})
KERNEL_OF(wbi_atomic_add32, word, 1)
KERNEL_OF(wb_atomic_add64, word, 1)
KERNEL_OF(wbi_fetch_add32, word, 1)
KERNEL_OF(wbi_fetch_add64, word, 1)
KERNEL_OF(wbi_compare_swap32, word, 0, 1)
KERNEL_OF(wb_compare_swap64, word, 0, 1)
KERNEL_OF(wbi_store_doorbell, word, 1)
KERNEL_OF(wb_rank_load, word)
KERNEL_OF(wb_rank_fetch_add, word, 1)
