/* Ranks tell their queued peers the numbers of their queue pairs, and connect them. */
#ifndef WB_HOST_ENGINE_QP_EXCHANGE_H
#define WB_HOST_ENGINE_QP_EXCHANGE_H

#include "engine/engine.h"

typedef struct wb_qp_connector {
    uint32_t (*number)(const wb_engine *engine, int peer, int channel);
    wb_status (*connect)(const wb_engine *engine, int peer, const uint32_t *remote_qpns,
                         int channels);
} wb_qp_connector;

/* Returns WBI_LINK_FLUSH_ARRIVALS if this rank's GPU may see an adapter's writes out of order, and
 * so needs a queue pair to itself to flush them. Otherwise 0. */
uint32_t wb_arrival_flags(const wb_job *job);

/* Every rank calls it, but the result is local: agree on it before anyone posts. */
wb_status wb_qp_exchange(const wb_job *job, const wb_engine *engine,
                         const wb_qp_connector *connector);

#endif
