/* An operation that libfabric may hold, and the pools that they come from. */
#ifndef WB_HOST_ENGINE_FABRIC_OP_H
#define WB_HOST_ENGINE_FABRIC_OP_H

#include "engine/fabric/libfabric.h"

typedef enum wb_errand_kind {
    WB_ERRAND_RECEIVE,
    WB_ERRAND_PARCEL,
    WB_ERRAND_REPLY, /* a peer's parcel, which we run and answer */
    WB_ERRAND_RMA,
    WB_ERRAND_KINDS
} wb_errand_kind;

typedef enum wb_errand_stage {
    WB_STAGE_PREPARING, /* a parcel is filled, or run */
    WB_STAGE_SENT,
    WB_STAGE_ANSWERED, /* the reply's data has yet to land */
    WB_STAGE_DONE
} wb_errand_stage;

typedef struct wb_errand {
    struct fi_context2 context; /* the provider's while `posted` */
    struct wb_errand *next;
    wb_errand_kind kind;
    wb_errand_stage stage;
    bool posted;
    struct wb_fabric_link *link;
    uint32_t end;   /* the queue's requests below this finish with it */
    int local_slot; /* an RMA's */

    /* A parcel, and then its reply. */
    char *memory;
    uint32_t bytes, reply_bytes;
    uint32_t sequence;
    uint32_t cursor, reply_cursor; /* how far the records have been given to the mover */
    uint32_t batch;                /* the mover's last that touches `memory`, if `in_batch` */
    bool in_batch;
} wb_errand;

typedef struct wb_errand_list {
    wb_errand *first, *last;
} wb_errand_list;

void wb_errand_append(wb_errand_list *list, wb_errand *errand);
wb_errand *wb_errand_pop(wb_errand_list *list);

/* Half of a pool is kept for peers that hold nothing of it, so those that stall starve no other. */
typedef struct wb_errand_pool {
    wb_errand *all, *free;
    int count, free_count, most_to_a_peer;
    int *held; /* by each rank */
} wb_errand_pool;

/* With `memory`, each errand gets WB_PARCEL_BYTES of it. Close the pool whatever the outcome. */
wb_status wb_errand_pool_open(wb_errand_pool *pool, wb_errand_kind kind, int count, int nranks,
                              char *memory);
void wb_errand_pool_close(wb_errand_pool *pool);

wb_errand *wb_errand_take(wb_errand_pool *pool, int peer); /* NULL: not now */
void wb_errand_return(wb_errand_pool *pool, int peer, wb_errand *errand);

#endif
