/* An adapter's asynchronous events: a port that goes down, or a request that this end refuses. They
 * show in no completion. The kernel queues them, so they are read only when a failure is put into
 * words. */
#ifndef WB_HOST_RDMA_EVENTS_H
#define WB_HOST_RDMA_EVENTS_H

#include <pthread.h>

#include "rdma/port_list.h"

typedef struct wb_events {
    struct ibv_context *context;
    const wb_port *port;
    struct mlx5dv_devx_event_channel *devx_channel; /* or NULL */
    pthread_mutex_t lock;
    unsigned of_port; /* a bit for each ibv_event_type */
    struct wb_qp_event *of_queue_pairs;
} wb_events;

/* `events` must be zeroed. Closing a zeroed one is safe; close it before the context. */
void wb_events_open(wb_events *events, struct ibv_context *context, const wb_port *port, bool devx);
void wb_events_close(wb_events *events);

/* A QP that DEVX made has no events unless it asks. If that fails, a sentence says less. */
void wb_events_subscribe(const wb_events *events, struct mlx5dv_devx_obj *qp, uint32_t qpn);

/* Adds to wb_last_error() what has happened to the port, and to the QP unless `qpn` is 0. Any
 * thread may call it. */
void wb_events_explain(wb_events *events, uint32_t qpn);

#endif
