/* The copy engine on GPU ranks: a mover for each peer on another GPU, and one for all on this GPU.
 *
 * A mover's add is a read and a store. Each rank has a lock in shared host memory that proxies hold
 * across the two, so one agent at a time updates its engine words. */
#include <stdlib.h>
#include <string.h>

#include <warpbell/primitives.h>

#include "error.h"
#include "os.h"
#include "proxy/copy.h"
#include "proxy/mover.h"

/* How long a rank that leaves waits for the adds that it has begun. */
enum { RETIRE_MS = 1000 };

/* The queue's first `submitted` requests finish with `batch`. */
typedef struct milestone {
    uint32_t batch, submitted;
} milestone;

typedef struct queue_state {
    milestone awaited;
    uint32_t last_batch;
} queue_state;

typedef struct peer_state {
    wb_mover *mover;
    bool locked;
    uint32_t locked_batch;
} peer_state;

struct wb_gpu_copier {
    wb_symmetric locks;    /* 0, or the holder's rank + 1 */
    atomic_int locks_held; /* or about to be */
    atomic_bool retired;   /* no lock is taken any more */
    bool wants_lock;       /* in this sweep */
    wb_mover *movers;      /* the first is for this GPU */
    int mover_count;
    queue_state *queues;
    peer_state peers[];
};

static wb_gpu_copier *gpu_of(const wb_proxy *proxy)
{
    return ((const wb_copier *)proxy)->gpu;
}

static uint32_t *lock_of(const wb_proxy *proxy, int peer)
{
    return (uint32_t *)gpu_of(proxy)->locks.copies[peer].mapped;
}

static bool try_lock(const wb_proxy *proxy, int peer)
{
    wb_gpu_copier *gpu = gpu_of(proxy);
    uint32_t *lock = lock_of(proxy, peer);
    const uint32_t holder = wb_load32(lock);
    gpu->wants_lock = !gpu->retired;
    if (gpu->retired || (holder && !wb_job_has_lost(proxy->job, (int)holder - 1)))
        return false;
    /* Counted before the second look: either we see `retired`, or its setter sees the count. */
    gpu->locks_held++;
    if (!gpu->retired &&
        wb_rank_compare_swap(lock, holder, (uint32_t)proxy->job->rank + 1) == holder)
        return true;
    gpu->locks_held--;
    return false;
}

static void unlock(const wb_proxy *proxy, int peer)
{
    wb_rank_compare_swap(lock_of(proxy, peer), (uint32_t)proxy->job->rank + 1, 0);
    gpu_of(proxy)->peers[peer].locked = false;
    gpu_of(proxy)->locks_held--;
}

/* The lock lasts one batch, so that other ranks get their turn. */
static uint32_t submit_add(const wb_proxy *proxy, int rank, wb_store store)
{
    peer_state *peer = &gpu_of(proxy)->peers[rank];
    if (peer->locked)
        return peer->locked_batch == peer->mover->batch ? wb_mover_update(peer->mover, store, true)
                                                        : 0;
    if (!try_lock(proxy, rank))
        return 0;
    peer->locked = true;
    peer->locked_batch = peer->mover->batch;
    const uint32_t taken = wb_mover_update(peer->mover, store, true);
    if (!taken)
        unlock(proxy, rank);
    return taken;
}

static uint32_t give_to_mover(const wb_proxy *proxy, int rank, const wb_request *request)
{
    wb_mover *mover = gpu_of(proxy)->peers[rank].mover;
    char *target = wb_copy_target(proxy, rank, request);
    const wb_store store = {target, request->value, request->bytes};
    if (request->kind == WB_REQUEST_SET)
        return wb_mover_update(mover, store, false);
    if (request->kind == WB_REQUEST_ADD)
        return submit_add(proxy, rank, store);
    const bool writes = request->kind == WB_REQUEST_WRITE;
    return (mover == gpu_of(proxy)->movers ? wb_mover_relay : wb_mover_copy)(
        mover, writes ? target : request->local, writes ? request->local : target, request->bytes);
}

static const wb_mover *working_mover(const wb_proxy *proxy, wb_proxy_queue *queue)
{
    const wb_mover *mover = gpu_of(proxy)->peers[queue->peer].mover;
    if (mover->lane.failed)
        queue->syndrome = WB_SYNDROME_REMOTE_OPERATION;
    return mover->lane.failed ? NULL : mover;
}

static uint32_t submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    const wb_mover *mover = working_mover(proxy, queue);
    if (!mover)
        return 0;
    queue_state *state = &gpu_of(proxy)->queues[queue - proxy->queues];
    if (wb_request_is_flush(request)) { /* what has finished has landed, so it reads nothing */
        if (queue->submitted == queue->finished)
            state->last_batch = mover->batch - 1;
        return request->bytes;
    }
    const uint32_t taken = give_to_mover(proxy, queue->peer, request);
    if (taken)
        state->last_batch = mover->batch;
    return taken;
}

static void progress(wb_proxy *proxy, wb_proxy_queue *queue)
{
    const wb_mover *mover = working_mover(proxy, queue);
    queue_state *state = &gpu_of(proxy)->queues[queue - proxy->queues];
    if (state->awaited.submitted == queue->finished)
        state->awaited = (milestone){state->last_batch, queue->submitted};
    if (mover && wb_mover_has_finished(mover, state->awaited.batch))
        queue->finished = state->awaited.submitted;
}

static bool poll(wb_proxy *proxy)
{
    wb_gpu_copier *gpu = gpu_of(proxy);
    bool moved = gpu->wants_lock; /* asleep, it would never find a busy lock free */
    gpu->wants_lock = false;
    for (int i = 0; i < gpu->mover_count; i++)
        moved |= wb_mover_advance(&gpu->movers[i]);
    for (int rank = 0; gpu->locks_held && rank < proxy->job->nranks; rank++) {
        const peer_state *peer = &gpu->peers[rank];
        if (peer->locked &&
            (peer->mover->lane.failed || wb_mover_has_finished(peer->mover, peer->locked_batch)))
            unlock(proxy, rank);
    }
    return moved;
}

const wb_transport wb_gpu_copy_transport = {submit, progress, poll};

static wb_status open_movers(wb_copier *copier, const wb_job *job)
{
    wb_gpu_copier *gpu = copier->gpu =
        calloc(1, sizeof *gpu + (size_t)job->nranks * sizeof *gpu->peers);
    if (!gpu ||
        !(gpu->queues = calloc((size_t)copier->proxy.queue_count + 1, sizeof *gpu->queues)) ||
        !(gpu->movers = calloc((size_t)wb_job_queued_peers(job) + 1, sizeof *gpu->movers)))
        return wb_fail_nomem("the proxy's streams");
    gpu->mover_count = 1;
    WB_TRY(wb_mover_open(gpu->movers, &job->platform, true));
    for (int peer = 0; peer < job->nranks; peer++) {
        gpu->peers[peer].mover = gpu->movers;
        if (wb_job_queues(job, peer) &&
            memcmp(job->cluster.facts[peer].gpu.uuid, job->platform.gpu.uuid,
                   sizeof job->platform.gpu.uuid) != 0) {
            gpu->peers[peer].mover = &gpu->movers[gpu->mover_count++];
            WB_TRY(wb_mover_open(gpu->peers[peer].mover, &job->platform, false));
        }
    }
    return WB_OK;
}

wb_status wb_gpu_copier_open(wb_copier *copier, wb_job *job)
{
    const wb_platform host = wb_cpu_platform();
    const wb_symmetric_request request = {.what = "copy engine",
                                          .status = open_movers(copier, job),
                                          .platform = &host,
                                          .bytes = sizeof(uint32_t),
                                          .map_queued_peers = true};
    wb_symmetric locks;
    const wb_status status = wb_symmetric_create(job, &request, &locks);
    if (status == WB_OK && copier->gpu)
        copier->gpu->locks = locks;
    else
        wb_symmetric_release(&locks);
    return status;
}

void wb_gpu_copier_drain(const wb_copier *copier)
{
    for (int i = 0; copier->gpu && i < copier->gpu->mover_count; i++)
        wb_mover_drain(&copier->gpu->movers[i]);
}

/* Peers take a lost rank's locks, and an add that it finished after that would erase theirs. */
void wb_gpu_copier_retire(const wb_copier *copier)
{
    wb_gpu_copier *gpu = copier->gpu;
    if (!gpu)
        return;
    gpu->retired = true;
    const int64_t deadline_ms = wb_now_ms() + RETIRE_MS;
    while (gpu->locks_held && wb_now_ms() < deadline_ms)
        wb_sleep_us(100);
}

void wb_gpu_copier_close(wb_copier *copier)
{
    wb_gpu_copier *gpu = copier->gpu;
    if (!gpu)
        return;
    for (int i = 0; i < gpu->mover_count; i++)
        wb_mover_close(&gpu->movers[i]);
    for (int peer = 0; peer < copier->proxy.job->nranks; peer++)
        if (gpu->peers[peer].locked)
            unlock(&copier->proxy, peer);
    wb_symmetric_release(&gpu->locks);
    free(gpu->movers);
    free(gpu->queues);
    free(gpu);
}
