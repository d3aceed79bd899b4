/* An engine consumes the send queues of a job's queued peers. */
#ifndef WB_HOST_ENGINE_ENGINE_H
#define WB_HOST_ENGINE_ENGINE_H

#include <warpbell/impl/layout.h>

#include "memory/symmetric.h"

typedef struct wb_engine_ops wb_engine_ops;

/* The first member of each engine's own state. */
typedef struct wb_engine {
    const wb_engine_ops *ops;
    /* WB_LINK_ flags of its links, beside WBI_LINK_QUEUED. With WBI_LINK_FLUSH_ARRIVALS, channel 0
     * to this rank itself is a queue too. */
    uint32_t link_flags;
    bool cpu_doorbells_may_help; /* the same on every rank */
    char summary[256];           /* what it runs on, for people */
} wb_engine;

/* Where an engine keeps one send queue. */
typedef struct wb_send_queue {
    wbi_sq sq;
    wbi_doorbell doorbell;
    char *cqe;
} wb_send_queue;

typedef struct wb_keys {
    uint32_t lkey, rkey;
    uint64_t network_key; /* goes to every rank's wb_copy_of */
} wb_keys;

struct wb_engine_ops {
    wb_engine_kind kind;
    bool maps_queued_peers;

    /* Collective, all or none. If it sets *engine, that needs `stop` whatever the outcome. */
    wb_status (*start)(wb_job *job, bool cpu_doorbells, wb_engine **engine);

    wb_send_queue (*queue)(const wb_engine *engine, int peer, int channel);

    /* Local. WQEs address each copy as its owner does. `memory` stays until `detach`, which also
     * follows a failed or missing `attach`. */
    wb_status (*attach)(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                        wb_keys *keys);
    void (*detach)(wb_engine *engine, int buffer_index);

    /* From any thread. Once it has returned WB_OK, the adapter sends nothing more from that queue.
     * NULL where a proxy moves the data itself, and heeds the cut word before each word. */
    wb_status (*cut)(const wb_engine *engine, int peer, int channel);

    /* Local. Detaches what is left. */
    void (*stop)(wb_engine *engine);
};

/* Not WBI_CUT_NONE once kernels have given up on the link's puts, and may reuse their sources. */
static inline uint32_t *wb_cut_word(const wb_job *job, int peer, int channel)
{
    return wbi_cut_words(job->control, job->nranks) + (ptrdiff_t)peer * job->settings.channels +
           channel;
}

extern const wb_engine_ops wb_mlx5_engine, wb_verbs_engine, wb_copy_engine, wb_fabric_engine;

#endif
