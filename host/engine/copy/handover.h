/* The copy engine's atomics. CUDA's copy engines have none, so one is a read and a store, and only
 * the word's own proxy may make them: any other could stop in between, and wake to store a stale
 * value. Senders hand their atomics over in shared host memory, in a ring for each link. Every
 * field of a ring has one writer, so a rank that stops or dies holds up its own links alone. */
#ifndef WB_HOST_ENGINE_COPY_HANDOVER_H
#define WB_HOST_ENGINE_COPY_HANDOVER_H

#include "engine/proxy/copy_batch.h"
#include "engine/proxy/proxy.h"

#define WB_HANDOVER_RING_WORDS 256

typedef struct wb_handover {
    const wb_proxy *proxy;
    wb_symmetric mailboxes;
    struct wb_handover_link *links; /* as proxy->queues */
    int first_to_take;
    bool has_unanswered;
} wb_handover;

/* Collective, before wb_proxy_run. `handover` is zeroed. Close it whatever the outcome. */
wb_status wb_handover_open(wb_handover *handover, wb_proxy *proxy, wb_job *job);
void wb_handover_open_link(wb_handover *handover, int index); /* of a new queue */
void wb_handover_close(wb_handover *handover);

/* Whether the request must be handed over: an atomic, or a set that could pass one. */
bool wb_handover_is_for(const wb_handover *handover, const wb_proxy_queue *queue,
                        const wb_request *request);

/* These work like wb_transport's `submit` and `progress`. `moved` says that the queue's first
 * `moved` requests have landed, apart from those that were handed over. Fetched values go
 * into `batch`. */
uint32_t wb_handover_submit(wb_handover *handover, const wb_proxy_queue *queue,
                            const wb_request *request);
void wb_handover_progress(wb_handover *handover, wb_proxy_queue *queue, uint32_t moved,
                          wb_copy_batch *batch);

/* The target's side: `take` adds the peers' words to this rank's copy batch, and `answer` tells the
 * peers which have landed. Both return true if anything moved. */
bool wb_handover_take(wb_handover *handover, wb_copy_batch *batch);
bool wb_handover_answer(wb_handover *handover, const wb_copy_batch *batch);

#endif
