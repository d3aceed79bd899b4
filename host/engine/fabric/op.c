#include "engine/fabric/op.h"

#include <stdlib.h>

#include "base/error.h"
#include "engine/fabric/wire.h"

enum { MOST_RMA_TO_A_PEER = 128 };

void wb_errand_append(wb_errand_list *list, wb_errand *errand)
{
    errand->next = NULL;
    *(list->first ? &list->last->next : &list->first) = errand;
    list->last = errand;
}

wb_errand *wb_errand_pop(wb_errand_list *list)
{
    wb_errand *errand = list->first;
    list->first = errand->next;
    return errand;
}

wb_status wb_errand_pool_open(wb_errand_pool *pool, wb_errand_kind kind, int count, int nranks,
                              char *memory)
{
    *pool = (wb_errand_pool){.all = calloc((size_t)count, sizeof *pool->all),
                             .count = count,
                             .free_count = count,
                             .most_to_a_peer =
                                 kind == WB_ERRAND_RMA ? MOST_RMA_TO_A_PEER : WB_PARCEL_WINDOW,
                             .held = calloc((size_t)nranks, sizeof *pool->held)};
    if (!pool->all || !pool->held)
        return wb_fail_nomem("the fabric engine's operations");
    for (int i = 0; i < count; i++) {
        pool->all[i] = (wb_errand){.next = pool->free, .kind = kind};
        pool->all[i].memory = memory ? memory + (size_t)i * WB_PARCEL_BYTES : NULL;
        pool->free = &pool->all[i];
    }
    return WB_OK;
}

void wb_errand_pool_close(wb_errand_pool *pool)
{
    free(pool->all);
    free(pool->held);
}

wb_errand *wb_errand_take(wb_errand_pool *pool, int peer)
{
    wb_errand *errand = pool->free;
    const int held = pool->held[peer];
    if (!errand || held == pool->most_to_a_peer || (held && pool->free_count <= pool->count / 2))
        return NULL;
    pool->free = errand->next;
    pool->free_count--;
    pool->held[peer]++;
    *errand = (wb_errand){.kind = errand->kind, .memory = errand->memory};
    return errand;
}

void wb_errand_return(wb_errand_pool *pool, int peer, wb_errand *errand)
{
    errand->next = pool->free;
    pool->free = errand;
    pool->free_count++;
    pool->held[peer]--;
}
