#include "engine/fabric/op.h"

#include <stdlib.h>

#include "base/error.h"
#include "engine/fabric/wire.h"

enum { MOST_RMA_TO_A_PEER = 128 };

void wb_fabric_op_append(wb_fabric_op_list *list, wb_fabric_op *op)
{
    op->next = NULL;
    *(list->first ? &list->last->next : &list->first) = op;
    list->last = op;
}

wb_fabric_op *wb_fabric_op_pop(wb_fabric_op_list *list)
{
    wb_fabric_op *op = list->first;
    list->first = op->next;
    return op;
}

wb_status wb_fabric_op_pool_open(wb_fabric_op_pool *pool, wb_fabric_op_kind kind, int count,
                                 int nranks, char *memory)
{
    *pool = (wb_fabric_op_pool){.all = calloc((size_t)count, sizeof *pool->all),
                                .count = count,
                                .free_count = count,
                                .most_to_a_peer = kind == WB_FABRIC_OP_RMA ? MOST_RMA_TO_A_PEER
                                                                           : WB_EAGER_MSG_WINDOW,
                                .held = calloc((size_t)nranks, sizeof *pool->held)};
    if (!pool->all || !pool->held)
        return wb_fail_nomem("the fabric engine's operations");
    for (int i = 0; i < count; i++) {
        pool->all[i] = (wb_fabric_op){.next = pool->free, .kind = kind};
        pool->all[i].memory = memory ? memory + (size_t)i * WB_EAGER_MSG_BYTES : NULL;
        pool->free = &pool->all[i];
    }
    return WB_OK;
}

void wb_fabric_op_pool_close(wb_fabric_op_pool *pool)
{
    free(pool->all);
    free(pool->held);
}

wb_fabric_op *wb_fabric_op_take(wb_fabric_op_pool *pool, int peer)
{
    wb_fabric_op *op = pool->free;
    const int held = pool->held[peer];
    if (!op || held == pool->most_to_a_peer || (held && pool->free_count <= pool->count / 2))
        return NULL;
    pool->free = op->next;
    pool->free_count--;
    pool->held[peer]++;
    *op = (wb_fabric_op){.kind = op->kind, .memory = op->memory};
    return op;
}

void wb_fabric_op_return(wb_fabric_op_pool *pool, int peer, wb_fabric_op *op)
{
    op->next = pool->free;
    pool->free = op;
    pool->free_count++;
    pool->held[peer]--;
}
