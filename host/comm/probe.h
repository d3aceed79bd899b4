/* The start-up probe: a real put and add, from a kernel, over every link, and a set to every peer.
 */
#ifndef WB_HOST_COMM_PROBE_H
#define WB_HOST_COMM_PROBE_H

#include "platform/builtin_kernel.h"

/* In the scratch buffer, after its fixed part: ours, and then one for each sender. */
typedef struct WBI_ALIGNED(WB_SIGNAL_BYTES) wb_probe_area {
    char added[WB_SIGNAL_BYTES], set[WB_SIGNAL_BYTES]; /* signals */
    uint64_t payload[3];
    uint32_t damaged_by; /* in ours: the rank + 1 whose payload was wrong */
} wb_probe_area;

#define WB_PROBE_OFFSET(area) (WBI_SCRATCH_FIXED_BYTES + (size_t)(area) * sizeof(wb_probe_area))

typedef struct wb_probe_args {
    wb_ctx ctx;
    wb_buffer scratch;
    bool checking;
} wb_probe_args;

#ifndef __CUDACC__
extern wb_builtin_kernel wb_probe_kernel;

/* Collective; WB_ERR_SYSTEM if any link does not work. If a rank was stopped meanwhile, all also
 * set `inconclusive`, or from `give_up_ms` on return WB_ERR_TIMEOUT. */
wb_status wb_probe_links(wb_comm *comm, int64_t give_up_ms, bool *inconclusive);
#endif

#endif
