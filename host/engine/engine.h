/* The interface of an engine. Kernels reach a queued peer by writing WQEs (work requests in mlx5's
 * format) into a send queue, one for each peer and channel. The engine owns those queues, carries
 * out their WQEs and reports in their CQEs. A mapped peer, and so the rank itself, has a single
 * queue, for fetching atomics. A job has one engine, the same on every rank.
 *
 * To add one, fill in a wb_engine_ops, give it a wb_engine_kind and a name in config/settings.h and
 * settings.c, and list it in `attempts` in comm/connect.c. Unless hardware reads the WQEs itself,
 * build it on proxy/proxy.h, which leaves only the moving of data to you.
 *
 * The communicator calls `start`, makes the links that its table wants (comm/links.c), calls
 * `attach` for its scratch buffer, and probes the links with real puts. After that links are added
 * and buffers come and go, until `stop`. A regroup stops the engine and starts another. */
#ifndef WB_HOST_ENGINE_ENGINE_H
#define WB_HOST_ENGINE_ENGINE_H

#include <warpbell/impl/layout.h>

#include "memory/symmetric.h"

typedef struct wb_engine_ops wb_engine_ops;

/* The first member of each engine's own state. `start` fills it in. */
typedef struct wb_engine {
    const wb_engine_ops *ops;
    /* The WBI_LINK_ flags (impl/layout.h) that tell kernels how to post. The communicator adds
     * WBI_LINK_QUEUED. */
    uint32_t link_flags;
    bool big_endian_results; /* of 64-bit atomics on the first adapter */
    bool tried_two_adapters; /* on this rank, so that one may serve after a failure */
    bool has_two_adapters;   /* odd channels take the second; the same on every rank */
    /* Whether to start this engine again with `cpu_doorbells` if the probe fails. It must be the
     * same on every rank. */
    bool cpu_doorbells_may_help;
    wb_helper *helper; /* that makes its copies and so must have the buffers, or NULL */
    char summary[384]; /* what it runs on, for people to read */
} wb_engine;

/* One send queue, at the addresses by which kernels reach it. At first the doorbell record is zero
 * and every byte of the CQE is 0xff, which says that nothing has completed. */
typedef struct wb_send_queue {
    wbi_sq sq;
    wbi_doorbell doorbell;
    char *cqe;
} wb_send_queue;

/* One rank's keys for its copy of a buffer. The communicator sends them to every rank. */
typedef struct wb_keys {
    uint32_t lkey[WBI_MAX_ADAPTERS], rkey[WBI_MAX_ADAPTERS];
    /* For a transport's own use, one for each adapter. Peers find them in their wb_copy_of this
     * rank. */
    uint64_t network_keys[WB_MAX_RANK_ADAPTERS];
} wb_keys;

struct wb_engine_ops {
    wb_engine_kind kind;
    /* Whether each rank must map its queued peers' buffers too, in wb_copy_of.mapped. */
    bool maps_queued_peers;

    /* Opens the rank's adapters, learns of the other ranks' and starts the engine's threads.
     *
     * Every rank calls it, even one without queued peers, and it must fail on all or on none: pass
     * each local result through wb_job_agree. After a failure the next engine is tried, unless the
     * status is WB_ERR_PEER or WB_ERR_TIMEOUT. If it sets *engine, `ops` must be set too, because
     * the caller then calls `stop` whatever the outcome.
     *
     * `cpu_doorbells` asks for a host thread to ring the doorbells. An engine that never sets
     * cpu_doorbells_may_help can ignore it. */
    wb_status (*start)(wb_job *job, bool cpu_doorbells, wb_engine **engine);

    /* Makes the queues to these peers, wb_engine_channels to each, once for each peer. This and the
     * next three must not communicate, and other links stay in use meanwhile. */
    wb_status (*create_links)(wb_engine *engine, const int *peers, int count);
    /* What the far end must know of one queue, and the step that takes the far ends' numbers. Both
     * are NULL if queues are ready once both ends have made them. */
    uint32_t (*link_number)(const wb_engine *engine, int peer, int channel);
    wb_status (*connect_links)(wb_engine *engine, int peer, const uint32_t *numbers);

    /* The queue that was made for a peer and channel. It must stay in place until `stop`. */
    wb_send_queue (*queue)(const wb_engine *engine, int peer, int channel);

    /* Makes this rank's copy of a buffer a valid source and target, and returns its keys. WQEs will
     * name a byte by its address in the process that owns the copy. Every rank calls it with the
     * same index, but it must not communicate. `memory` stays valid until `detach`. */
    wb_status (*attach)(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                        wb_keys *keys);
    /* Ends the engine's use of a buffer, whose memory may be freed next. After a failure WQEs that
     * name the buffer may be left, and must not touch freed memory. It must not communicate, and is
     * also called after an `attach` that failed or never ran. */
    void (*detach)(wb_engine *engine, int buffer_index);

    /* Stops one queue for good, because kernels have given up on it (see wb_cut_word). Once it has
     * returned WB_OK, the adapter must send nothing more from that queue. It may be called from any
     * thread, beside the other operations.
     *
     * It may be NULL if the engine's transport reads each put's source, and then checks the cut
     * word, before it sends a signal or other word behind that put. */
    wb_status (*cut)(const wb_engine *engine, int peer, int channel);

    /* Adds to wb_last_error() what the engine knows about a queue that has failed or timed out. A
     * `peer` of -1 means no one queue. Any thread may ask. It may be NULL. */
    void (*explain)(wb_engine *engine, int peer, int channel);

    /* Stops the engine's threads, detaches the buffers that are left and frees the engine. It must
     * not communicate, and must cope with a `start` that failed halfway. */
    void (*stop)(wb_engine *engine);
};

static inline int wb_engine_channels(const wb_job *job, int peer)
{
    return wb_job_maps(job, peer) ? 1 : job->settings.channels;
}

static inline int wb_engine_adapter_of(const wb_engine *engine, int channel)
{
    return engine->has_two_adapters ? channel % 2 : 0;
}

/* WBI_LINK_FLUSH_ARRIVALS if this rank's GPU may see an adapter's writes out of order, and so must
 * flush them through its queue to itself. Otherwise 0. */
static inline uint32_t wb_arrival_flags(const wb_job *job)
{
    return !job->platform.ops->orders_adapter_writes(&job->platform) ? WBI_LINK_FLUSH_ARRIVALS : 0;
}

/* The most queues that a rank can come to have. */
static inline int wb_engine_most_queues(const wb_job *job)
{
    return job->nranks + wb_job_queued_peers(job) * (job->settings.channels - 1);
}

/* A link's cut word. It is WBI_CUT_NONE until kernels give up on the link's puts. They may then
 * reuse the sources, so a signal sent after that could announce wrong data. */
static inline uint32_t *wb_cut_word(const wb_job *job, int peer, int channel)
{
    return wbi_cut_words(job->control, job->max_ranks) + (ptrdiff_t)peer * job->settings.channels +
           channel;
}

extern const wb_engine_ops wb_mlx5_engine, wb_verbs_engine, wb_copy_engine, wb_fabric_engine;

#endif
