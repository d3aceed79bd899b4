/* A GPU rank's helper: a process that makes the proxy's copies, in a CUDA context of its own.
 *
 * In the program's context the proxy would wait for the driver behind any call that waits for the
 * GPU, such as a kernel's first launch or cudaFree, while the GPU's kernel waits for the proxy. A
 * second context in the same process does not cure that for memory from cudaMalloc.
 *
 * Without the process the rank's own context serves, with that risk. A CPU rank needs neither. */
#ifndef WB_HOST_PLATFORM_HELPER_H
#define WB_HOST_PLATFORM_HELPER_H

#include "platform/helper_process.h"
#include "platform/helper_protocol.h"

/* The tag of what is shared for the helper's whole life. Buffers have their indices. */
#define WB_HELPER_TAG_ENGINE (-1)

typedef struct wb_helper {
    const wb_platform *platform;
    int numa_node, stream_count;
    bool has_process;
    wb_helper_process process;
    wb_helper_shared *shared;
    void **own_streams; /* a GPU rank's CUstreams, when it has no process */
    struct wb_host_block *host_blocks;
} wb_helper;

/* `helper` must be zeroed. Close it whatever the outcome, once its streams are idle. If the process
 * is wanted and cannot start, that is a warning. */
wb_status wb_helper_open(wb_helper *helper, const wb_platform *platform, int numa_node, int streams,
                         bool wants_process);
void wb_helper_close(wb_helper *helper);

/* Zeroed host memory that the streams can reach. It lasts until wb_helper_close. */
wb_status wb_helper_allocate(wb_helper *helper, size_t bytes, void **memory);

/* These need the process. The first lets the streams reach GPU memory that the rank has mapped, and
 * the second has the process hold a lease (memory/loan.h). The caller keeps its descriptors. */
wb_status wb_helper_share(wb_helper *helper, int tag, const wb_mapping *mapping,
                          const wb_piece *pieces, int count);
wb_status wb_helper_take_lease(wb_helper *helper, int tag, int fd, int number);

/* When it returns, no process of this rank has the tag's memory but the rank's own. */
void wb_helper_forget(wb_helper *helper, int tag);

/* Two steps to going on in the rank's own context. The first may wait for kernels, so the streams
 * must be served meanwhile. The second lets the process finish its work and end, and nobody may use
 * the streams during it. */
wb_status wb_helper_prepare_own_context(wb_helper *helper);
wb_status wb_helper_do_without(wb_helper *helper, const char *reason);

/* Fails once the process has failed or died. */
wb_status wb_helper_status(const wb_helper *helper);

#endif
