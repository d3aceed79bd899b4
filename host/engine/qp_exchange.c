#include "engine/qp_exchange.h"

#include "base/error.h"

uint32_t wb_arrival_flags(const wb_job *job)
{
    return wb_job_queued_peers(job) && !job->platform.ops->orders_adapter_writes(&job->platform)
               ? WBI_LINK_FLUSH_ARRIVALS
               : 0;
}

static wb_status connect_peer(const wb_engine *engine, const wb_qp_connector *connector, int peer,
                              const uint32_t *remote_qpns, int channels)
{
    const wb_status status = connector->connect(engine, peer, remote_qpns, channels);
    return status ? wb_fail(status, "cannot connect to rank %d: %s", peer, wb_last_error()) : WB_OK;
}

wb_status wb_qp_exchange(const wb_job *job, const wb_engine *engine,
                         const wb_qp_connector *connector)
{
    const int channels = job->settings.channels, timeout_ms = wb_job_step_timeout_ms(job);
    uint32_t qpns[WB_MAX_CHANNELS];
    const size_t bytes = (size_t)channels * sizeof *qpns;
    for (int peer = 0; peer < job->nranks; peer++) {
        if (!wb_job_queues(job, peer))
            continue;
        for (int channel = 0; channel < channels; channel++)
            qpns[channel] = connector->number(engine, peer, channel);
        WB_TRY(wb_bootstrap_send(job->bootstrap, peer, WB_TAG_ENGINE, qpns, bytes, timeout_ms));
    }
    /* Keep receiving after a failed connection, or the next engine to be tried would read these
     * messages as its own. */
    wb_status status = WB_OK;
    for (int peer = 0; peer < job->nranks; peer++) {
        if (!wb_job_queues(job, peer))
            continue;
        WB_TRY(wb_bootstrap_recv(job->bootstrap, peer, WB_TAG_ENGINE, qpns, bytes, timeout_ms));
        if (status == WB_OK)
            status = connect_peer(engine, connector, peer, qpns, channels);
    }
    if (status != WB_OK || !(engine->link_flags & WBI_LINK_FLUSH_ARRIVALS))
        return status;
    qpns[0] = connector->number(engine, job->rank, 0);
    return connect_peer(engine, connector, job->rank, qpns, 1);
}
