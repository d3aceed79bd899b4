/* The start-up probe proves that an engine works. A kernel sends a put with a WB_ADD signal over
 * every link and a WB_SET signal to every peer, and a second kernel checks what arrived. */
#ifndef WB_HOST_COMM_PROBE_H
#define WB_HOST_COMM_PROBE_H

#include "platform/builtin_kernel.h"

/* These follow the fixed part of the scratch buffer. Area 0 holds what this rank sends, and area 1
 * + r receives from rank r. */
typedef struct WBI_ALIGNED(WB_SIGNAL_BYTES) wb_probe_area {
    char added[WB_SIGNAL_BYTES], set[WB_SIGNAL_BYTES]; /* signals */
    uint64_t payload[3];
    uint32_t damaged_by; /* in area 0: 1 + the rank whose payload was wrong, or 0 */
} wb_probe_area;

#define WB_PROBE_OFFSET(area) (WBI_SCRATCH_FIXED_BYTES + (size_t)(area) * sizeof(wb_probe_area))

typedef struct wb_probe_args {
    wb_ctx ctx;
    wb_buffer scratch;
    bool checking;
} wb_probe_args;

#ifndef __CUDACC__
extern wb_builtin_kernel wb_probe_kernel;

/* Collective. Returns WB_ERR_SYSTEM if any link does not work. If a rank was stopped during such a
 * probe, every rank also sets `inconclusive`, or returns WB_ERR_TIMEOUT once `give_up_ms` has
 * passed. */
wb_status wb_probe_links(wb_comm *comm, int64_t give_up_ms, bool *inconclusive);
#endif

#endif
