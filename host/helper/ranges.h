/* The rank's memory as the helper has mapped it, and the way from one's addresses to the other's.
 */
#ifndef WB_HOST_HELPER_RANGES_H
#define WB_HOST_HELPER_RANGES_H

#include "platform/helper_protocol.h"

typedef struct helper_range {
    uint64_t in_rank;
    wb_mapping here;
    bool on_gpu;
    int tag;
} helper_range;

/* Serves any request but WB_HELPER_START, in the current context of `device`. Takes `fd` over. */
wb_status ranges_serve(const wb_helper_request *request, int fd, int device);

/* A range that holds all these bytes of the rank's, or NULL. */
const helper_range *ranges_find(uint64_t address, size_t bytes);

void ranges_forget_all(void);

#endif
