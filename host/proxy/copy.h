/* The copy engine: the proxy copies straight into mappings of its peers' buffers. One host only. */
#ifndef WB_HOST_PROXY_COPY_H
#define WB_HOST_PROXY_COPY_H

#include "proxy/proxy.h"

typedef struct wb_copy_streams wb_copy_streams;

typedef struct wb_copier {
    wb_proxy proxy;
    wb_copy_streams *streams; /* GPU ranks only */
} wb_copier;

static inline char *wb_copy_target(const wb_proxy *proxy, int peer, const wb_request *request)
{
    return proxy->buffers[request->remote_slot].memory->copies[peer].mapped +
           request->remote_offset;
}

/* copy_cuda.c. Opening is collective; close whatever the outcome. */
extern const wb_transport wb_cuda_copy_transport;
wb_status wb_copy_streams_open(wb_copier *copier, wb_job *job);
void wb_copy_streams_wait(const wb_copier *copier);
void wb_copy_streams_retire(const wb_copier *copier);
void wb_copy_streams_close(wb_copier *copier);

#endif
