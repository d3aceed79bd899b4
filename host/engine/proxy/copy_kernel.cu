#include "engine/proxy/copy_kernel.h"

WB_DEVICE_FN void copy_unless_called_off(wb_kernel_copy_args args)
{
    uint64_t *gate = (uint64_t *)args.gate;
    const bool leads = wbi_scope_lane(WB_BLOCK) == 0;
    const uint32_t at = wb_builtin_kernel_block() * WB_KERNEL_COPY_BLOCK_BYTES,
                   left = args.bytes - at;
    if (wbi_scope_all(!leads || wb_rank_fetch_add(gate, 1) >> 32 == args.epoch, WB_BLOCK))
        wbi_copy((char *)args.to + at, (const char *)args.from + at,
                 left < WB_KERNEL_COPY_BLOCK_BYTES ? left : (uint32_t)WB_KERNEL_COPY_BLOCK_BYTES,
                 (uint64_t)args.to | (uint64_t)args.from, WB_BLOCK);
    wb_scope_sync(WB_BLOCK);
    if (leads) {
        wb_release_rank(); /* orders the block's stores before it leaves the gate */
        wb_rank_fetch_add(gate, 0 - (uint64_t)1);
    }
}

WB_BUILTIN_KERNEL(wb_copy_kernel, copy_unless_called_off, wb_kernel_copy_args)
