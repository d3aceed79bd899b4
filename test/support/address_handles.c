#include "support/address_handles.h"

#ifdef __SANITIZE_THREAD__

#include <pthread.h>
#include <stdlib.h>

#include "rdma/loader.h"

static struct ibv_ah *(*real_create)(struct ibv_pd *pd, struct ibv_ah_attr *attributes);

static struct ibv_ah *create_in_turn(struct ibv_pd *pd, struct ibv_ah_attr *attributes)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    struct ibv_ah *handle = real_create(pd, attributes);
    pthread_mutex_unlock(&lock);
    return handle;
}

void address_handles_take_turns(void)
{
    if (real_create)
        return;
    if (wb_verbs_load() != WB_OK)
        abort();
    real_create = wb_verbs.ibv_create_ah;
    wb_verbs.ibv_create_ah = create_in_turn;
}

#else

void address_handles_take_turns(void)
{
}

#endif
