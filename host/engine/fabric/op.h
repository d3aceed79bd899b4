/* An operation that libfabric may hold, and the pools that they come from. */
#ifndef WB_HOST_ENGINE_FABRIC_OP_H
#define WB_HOST_ENGINE_FABRIC_OP_H

#include "engine/fabric/libfabric.h"

typedef enum wb_fabric_op_kind {
    WB_FABRIC_OP_RECEIVE,
    WB_FABRIC_OP_EAGER,
    WB_FABRIC_OP_REPLY, /* a peer's eager message, which we run and answer */
    WB_FABRIC_OP_RMA,
    WB_FABRIC_OP_KINDS
} wb_fabric_op_kind;

typedef enum wb_fabric_op_stage {
    WB_STAGE_PREPARING,    /* an eager message is filled, or run */
    WB_STAGE_READING_BACK, /* before it is sent; it then returns to the stage above */
    WB_STAGE_SENT,
    WB_STAGE_ANSWERED, /* the reply's data has yet to land */
    WB_STAGE_DONE
} wb_fabric_op_stage;

typedef struct wb_fabric_op {
    struct fi_context2 context; /* the provider's while `posted` */
    struct wb_fabric_op *next;
    wb_fabric_op_kind kind;
    wb_fabric_op_stage stage;
    bool posted;
    struct wb_fabric_link *link;
    uint32_t end;     /* the queue's requests below this finish with it */
    int local_buffer; /* an RMA's */

    /* An eager message, and then its reply. */
    char *memory;
    uint32_t bytes, reply_bytes;
    uint32_t sequence;
    uint32_t cursor, reply_cursor; /* how far the records have been given to the copy batch */
    uint32_t batch_number;         /* the last batch that touches `memory`, if `in_batch` */
    bool in_batch;
    unsigned unread_adapters; /* as its link's, when it was sealed */
} wb_fabric_op;

typedef struct wb_fabric_op_list {
    wb_fabric_op *first, *last;
} wb_fabric_op_list;

void wb_fabric_op_append(wb_fabric_op_list *list, wb_fabric_op *op);
wb_fabric_op *wb_fabric_op_pop(wb_fabric_op_list *list);

/* Half of a pool is reserved for peers that hold none of its ops, so that stalled peers cannot
 * starve the others. */
typedef struct wb_fabric_op_pool {
    wb_fabric_op *all, *free;
    int count, free_count, most_to_a_peer;
    int *held; /* by each rank */
} wb_fabric_op_pool;

/* With `memory`, each op gets WB_EAGER_MSG_BYTES of it. Close the pool whatever the outcome. */
wb_status wb_fabric_op_pool_open(wb_fabric_op_pool *pool, wb_fabric_op_kind kind, int count,
                                 int nranks, char *memory);
void wb_fabric_op_pool_close(wb_fabric_op_pool *pool);

wb_fabric_op *wb_fabric_op_take(wb_fabric_op_pool *pool, int peer); /* NULL: not now */
void wb_fabric_op_return(wb_fabric_op_pool *pool, int peer, wb_fabric_op *op);

#endif
