/* The fabric engine's state, and the calls between its files. docs/engines.md has the protocol. */
#ifndef WB_HOST_ENGINE_FABRIC_FABRIC_H
#define WB_HOST_ENGINE_FABRIC_FABRIC_H

#include "engine/fabric/endpoint.h"
#include "engine/fabric/mr_cache.h"
#include "engine/fabric/op.h"
#include "engine/fabric/wire.h"
#include "engine/proxy/copy_batch.h"
#include "engine/proxy/proxy.h"

enum { WB_READ_BACK_BYTES = 8 };

/* What ranks tell each other at start-up. */
typedef struct wb_fabric_rank_info {
    char provider[64], adapter[96];
    uint32_t protocol, address_format;
    int32_t adapters;
    char names[WB_MAX_RANK_ADAPTERS][WB_ENDPOINT_NAME_BYTES];
    wb_secret secret;
    bool needs_read_back; /* see `orders_rma` */
} wb_fabric_rank_info;

/* An eager message that arrived before its turn, or when no op was free to run it. */
typedef struct wb_early_msg {
    char *memory;
    uint32_t bytes;
} wb_early_msg;

/* A queue of ours, and the peer's queue to us on the same channel. */
typedef struct wb_fabric_link {
    int peer, channel;
    /* Our nth adapter talks to the peer's nth. RMA takes them in turn, and messages the first. */
    fi_addr_t addresses[WB_MAX_RANK_ADAPTERS];
    int adapters, next_adapter;

    wb_fabric_op *open;         /* the eager message being filled */
    wb_fabric_op_list outgoing; /* in the order in which they finish */
    uint32_t next_sequence, finished;
    uint32_t rma_bytes, bytes_since_nudge;
    unsigned unread_adapters; /* a bit for each that must read back before the next message */
    wb_syndrome syndrome;
    char *_Atomic provider_error; /* the words behind `syndrome`, or NULL; set once */

    wb_fabric_op_list incoming;
    uint32_t expected_sequence;
    wb_early_msg early[WB_EAGER_MSG_WINDOW];
    wb_syndrome refusal; /* once set, the reply to all the peer's messages */
} wb_fabric_link;

/* One range of memory, as each adapter has it registered. */
typedef struct wb_regions {
    struct fid_mr *on[WB_MAX_RANK_ADAPTERS];
} wb_regions;

/* A freed buffer that the provider may still touch. */
typedef struct wb_parked_region {
    struct wb_parked_region *next;
    wb_regions regions; /* those that could not be closed */
    wb_memory *memory;
} wb_parked_region;

typedef struct wb_fabric {
    wb_proxy proxy;
    wb_endpoint endpoints[WB_MAX_RANK_ADAPTERS];
    int adapters;
    wb_fabric_rank_info *rank_infos;
    wb_fabric_link *links; /* as proxy.queues */
    wb_copy_batch outbound_batch, inbound_batch;

    wb_fabric_op_pool pools[WB_FABRIC_OP_KINDS];
    wb_fabric_op_list unposted_receives;
    void *eager_msg_memory;
    char *read_back_sink; /* the end of that memory, and all of it that further adapters register */
    wb_regions eager_msg_regions; /* NULL unless the provider wants them */
    wb_cacheable eager_msg_range; /* cxi registers it anew for each message unless it is cached */

    wb_regions regions[WBI_MAX_BUFFERS]; /* NULL where a buffer goes in eager messages */
    wb_parked_region *parked;
    /* Whether what the adapter has written to our buffers is visible before news that comes another
     * way. If not, gets go in eager messages, and peers read back after their writes. */
    bool orders_rma;
} wb_fabric;

static inline bool wb_fabric_op_awaits_batch(const wb_fabric_op *op, const wb_copy_batch *batch)
{
    return op->in_batch && !batch->stream.failed &&
           !wb_copy_batch_has_finished(batch, op->batch_number);
}

static inline void wb_fabric_op_joins_batch(wb_fabric_op *op, const wb_copy_batch *batch)
{
    op->in_batch = true;
    op->batch_number = batch->number;
}

static inline void *wb_fabric_eager_msg_descriptor(const wb_fabric *fabric, int adapter)
{
    struct fid_mr *region = fabric->eager_msg_regions.on[adapter];
    return region ? fi_mr_desc(region) : NULL;
}

/* messages.c */
wb_message_header wb_fabric_header(const wb_fabric *fabric, const wb_fabric_link *link,
                                   wb_message_kind kind, uint32_t sequence);
/* Whether a post that returned `result` was taken. Anything but "try again" fails the link. */
bool wb_fabric_posted(wb_fabric_op *op, long result);
bool wb_fabric_send(const wb_fabric *fabric, wb_fabric_op *op, char *message, uint32_t bytes);
bool wb_fabric_take_completions(wb_fabric *fabric);

/* outbound.c: our queues. Here and below, advancing is true if anything moved. */
uint32_t wb_fabric_submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request);
void wb_fabric_progress(wb_proxy *proxy, wb_proxy_queue *queue);
void wb_fabric_on_reply(wb_fabric_link *link, const char *message, uint32_t bytes);
bool wb_fabric_advance_outbound(wb_fabric *fabric, wb_fabric_link *link);

/* inbound.c: the peers' queues. `run` adds their requests to the inbound batch, and `answer`
 * replies once that has finished. */
void wb_fabric_on_eager_msg(wb_fabric *fabric, wb_fabric_link *link, const char *message,
                            uint32_t bytes);
bool wb_fabric_run_inbound(wb_fabric *fabric, wb_fabric_link *link);
bool wb_fabric_answer_inbound(wb_fabric *fabric, wb_fabric_link *link);

/* regions.c */
wb_status wb_fabric_attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                           wb_keys *keys);
void wb_fabric_detach(wb_engine *engine, int buffer_index);
void wb_fabric_close_regions(wb_fabric *fabric); /* shuts the endpoints too */

#endif
