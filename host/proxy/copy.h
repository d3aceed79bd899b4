/* The copy engine: the proxy copies straight into mappings of its peers' buffers. One host only. */
#ifndef WB_HOST_PROXY_COPY_H
#define WB_HOST_PROXY_COPY_H

#include "proxy/proxy.h"

typedef struct wb_gpu_copier wb_gpu_copier;

typedef struct wb_copier {
    wb_proxy proxy;
    wb_gpu_copier *gpu; /* GPU ranks only */
} wb_copier;

static inline char *wb_copy_target(const wb_proxy *proxy, int peer, const wb_request *request)
{
    return proxy->buffers[request->remote_slot].memory->copies[peer].mapped +
           request->remote_offset;
}

/* copy_gpu.c. Opening is collective; close whatever the outcome. The last three do nothing on a CPU
 * rank. */
extern const wb_transport wb_gpu_copy_transport;
wb_status wb_gpu_copier_open(wb_copier *copier, wb_job *job);
void wb_gpu_copier_drain(const wb_copier *copier);
void wb_gpu_copier_retire(const wb_copier *copier);
void wb_gpu_copier_close(wb_copier *copier);

#endif
