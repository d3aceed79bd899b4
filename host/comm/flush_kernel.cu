#include "comm/flush_kernel.h"

/* Posts each link's flush and leaves the waiting to the host. A kernel that waited would block
 * other ranks of this process when they free GPU memory, and would record its timeout as a
 * failure. */
WB_DEVICE_FN void post_flushes(wb_ctx ctx)
{
    const int channels = wb_channels(ctx), links = wb_nranks(ctx) * channels;
    for (int i = (int)wbi_scope_lane(WB_BLOCK); i < links; i += (int)wbi_scope_lanes(WB_BLOCK)) {
        wbi_spin_state one_tick = {0, 0, 0, 0, 1};
        wbi_flush_unless_mapped(wb_link_to(ctx, i / channels, i % channels), &one_tick);
    }
}

WB_BUILTIN_KERNEL(wb_flush_kernel, post_flushes, wb_ctx)
