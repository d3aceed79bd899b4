/* The copy engine on GPU ranks: a stream for each peer, and no kernel.
 *
 * Copy engines cannot add, so an add is a read and a write. Each rank has a lock in shared host
 * memory that proxies hold across the two, so one agent at a time updates its engine words. */
#ifdef WB_CUDA

#include <stdlib.h>

#include <warpbell/primitives.h>

#include "cuda_driver.h"
#include "proxy/copy.h"

/* The driver blocks its caller when a stream holds too much. */
enum { MAX_UNFINISHED = 128, POLLS_PER_ERROR_CHECK = 4096 };

/* How long a rank that leaves waits for the adds that it has begun. */
enum { RETIRE_MS = 1000 };

/* In pinned memory: streams write `reached`, `fetched` and `old_value`. */
typedef struct queue_marks {
    WB_ALIGNED(64) uint32_t reached; /* the requests below this index have finished */
    uint32_t marked;                 /* the last value that `reached` was told to take */
    uint32_t fetched;                /* the index after the add whose old value has come */
    uint32_t polls;
    uint64_t old_value;
} queue_marks;

typedef struct peer_stream {
    CUstream stream;
    const wb_proxy_queue *adder; /* the queue for which we hold the peer's lock */
    uint32_t add_end;            /* the index after its add */
} peer_stream;

struct wb_copy_streams {
    wb_symmetric locks;    /* 0, or the holder's rank + 1 */
    atomic_int locks_held; /* or about to be */
    atomic_bool retired;   /* no lock is taken any more */
    queue_marks *marks;
    peer_stream peers[];
};

static wb_copy_streams *streams_of(const wb_proxy *proxy)
{
    return ((const wb_copier *)proxy)->streams;
}

static uint32_t *lock_of(const wb_proxy *proxy, int peer)
{
    return (uint32_t *)streams_of(proxy)->locks.copies[peer].mapped;
}

static bool try_lock(const wb_proxy *proxy, int peer)
{
    wb_copy_streams *streams = streams_of(proxy);
    uint32_t *lock = lock_of(proxy, peer);
    const uint32_t holder = wb_load32(lock);
    if (streams->retired || (holder && !wb_job_has_lost(proxy->job, (int)holder - 1)))
        return false;
    /* Counted before the second look: either we see `retired`, or its setter sees the count. */
    streams->locks_held++;
    if (!streams->retired &&
        wb_rank_compare_swap(lock, holder, (uint32_t)proxy->job->rank + 1) == holder)
        return true;
    streams->locks_held--;
    return false;
}

static void unlock(const wb_proxy *proxy, int peer)
{
    wb_rank_compare_swap(lock_of(proxy, peer), (uint32_t)proxy->job->rank + 1, 0);
    streams_of(proxy)->peers[peer].adder = NULL;
    streams_of(proxy)->locks_held--;
}

static bool succeeded(const wb_proxy *proxy, wb_proxy_queue *queue, CUresult result)
{
    if (result == CUDA_SUCCESS)
        return true;
    wb_cuda_check(result, "a copy");
    wb_log(WB_LOG_WARN, "the link to rank %d fails: %s", queue->peer, wb_last_error());
    queue->syndrome = WB_SYNDROME_REMOTE_OPERATION;
    if (streams_of(proxy)->peers[queue->peer].adder == queue)
        unlock(proxy, queue->peer);
    return false;
}

static CUresult write_word(CUstream stream, const void *word, uint64_t value, uint32_t bytes)
{
    return bytes == 4 ? wb_cuda.cuStreamWriteValue32(stream, (CUdeviceptr)word, (uint32_t)value, 0)
                      : wb_cuda.cuStreamWriteValue64(stream, (CUdeviceptr)word, value, 0);
}

static CUresult copy(CUstream stream, void *to, const void *from, size_t bytes)
{
    return wb_cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

/* Is offered the same add until the old value has come. */
static bool submit_add(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    peer_stream *peer = &streams_of(proxy)->peers[queue->peer];
    queue_marks *marks = &streams_of(proxy)->marks[queue - proxy->queues];
    char *target = wb_copy_target(proxy, queue->peer, request);
    if (!peer->adder && try_lock(proxy, queue->peer)) {
        peer->adder = queue;
        peer->add_end = queue->submitted + 1;
        wb_store32(&marks->fetched, queue->submitted);
        if (succeeded(proxy, queue, copy(peer->stream, &marks->old_value, target, request->bytes)))
            succeeded(proxy, queue, write_word(peer->stream, &marks->fetched, peer->add_end, 4));
        return false;
    }
    if (peer->adder != queue || wb_load32(&marks->fetched) != queue->submitted + 1)
        return false;
    const uint64_t sum = marks->old_value + request->value;
    return succeeded(proxy, queue, write_word(peer->stream, target, sum, request->bytes));
}

static bool submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    CUstream stream = streams_of(proxy)->peers[queue->peer].stream;
    char *target = wb_copy_target(proxy, queue->peer, request);
    if (queue->submitted - queue->finished >= MAX_UNFINISHED)
        return false;
    switch (request->kind) {
    case WB_REQUEST_WRITE:
        return succeeded(proxy, queue, copy(stream, target, request->local, request->bytes));
    case WB_REQUEST_READ:
        return succeeded(proxy, queue, copy(stream, request->local, target, request->bytes));
    case WB_REQUEST_SET:
        return succeeded(proxy, queue, write_word(stream, target, request->value, request->bytes));
    default:
        return submit_add(proxy, queue, request);
    }
}

static void progress(wb_proxy *proxy, wb_proxy_queue *queue)
{
    peer_stream *peer = &streams_of(proxy)->peers[queue->peer];
    queue_marks *marks = &streams_of(proxy)->marks[queue - proxy->queues];
    if (marks->marked != queue->submitted &&
        succeeded(proxy, queue, write_word(peer->stream, &marks->reached, queue->submitted, 4)))
        marks->marked = queue->submitted;
    queue->finished = wb_load32(&marks->reached);
    if (peer->adder == queue &&
        ((int32_t)(queue->finished - peer->add_end) >= 0 || queue->syndrome))
        unlock(proxy, queue->peer);
    if (++marks->polls % POLLS_PER_ERROR_CHECK == 0) {
        const CUresult result = wb_cuda.cuStreamQuery(peer->stream);
        succeeded(proxy, queue, result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result);
    }
}

const wb_transport wb_cuda_copy_transport = {.submit = submit, .progress = progress};

static wb_status create_streams(wb_copier *copier, const wb_job *job)
{
    wb_copy_streams *streams = copier->streams =
        calloc(1, sizeof *streams + (size_t)job->nranks * sizeof *streams->peers);
    if (!streams)
        return wb_fail_nomem("the proxy's streams");
    void *marks;
    WB_TRY(job->platform.ops->allocate_pinned(
        ((size_t)copier->proxy.queue_count + 1) * sizeof(queue_marks), &marks));
    streams->marks = marks;
    for (int peer = 0; peer < job->nranks; peer++)
        if (wb_job_queues(job, peer))
            WB_TRY(wb_cuda_stream_create(&streams->peers[peer].stream));
    return WB_OK;
}

wb_status wb_copy_streams_open(wb_copier *copier, wb_job *job)
{
    if (!wb_platform_is_gpu(&job->platform)) /* then no rank is, or the engine would not start */
        return WB_OK;
    const wb_platform host = wb_cpu_platform();
    const wb_symmetric_request request = {.what = "copy engine",
                                          .status = create_streams(copier, job),
                                          .platform = &host,
                                          .bytes = sizeof(uint32_t),
                                          .map_queued_peers = true};
    wb_symmetric locks;
    const wb_status status = wb_symmetric_create(job, &request, &locks);
    if (status == WB_OK && copier->streams)
        copier->streams->locks = locks;
    else
        wb_symmetric_release(&locks);
    return status;
}

void wb_copy_streams_wait(const wb_copier *copier)
{
    for (int peer = 0; copier->streams && peer < copier->proxy.job->nranks; peer++)
        if (copier->streams->peers[peer].stream)
            wb_cuda.cuStreamSynchronize(copier->streams->peers[peer].stream);
}

/* Peers take a lost rank's locks, and an add that it finished after that would erase theirs. */
void wb_copy_streams_retire(const wb_copier *copier)
{
    wb_copy_streams *streams = copier->streams;
    if (!streams)
        return;
    streams->retired = true;
    const int64_t deadline_ms = wb_now_ms() + RETIRE_MS;
    while (streams->locks_held && wb_now_ms() < deadline_ms)
        wb_sleep_us(100);
}

void wb_copy_streams_close(wb_copier *copier)
{
    wb_copy_streams *streams = copier->streams;
    if (!streams)
        return;
    wb_copy_streams_wait(copier);
    for (int peer = 0; peer < copier->proxy.job->nranks; peer++) {
        if (streams->peers[peer].adder)
            unlock(&copier->proxy, peer);
        if (streams->peers[peer].stream)
            wb_cuda.cuStreamDestroy(streams->peers[peer].stream);
    }
    wb_symmetric_release(&streams->locks);
    copier->proxy.job->platform.ops->free_pinned(streams->marks);
    free(streams);
}

#endif
