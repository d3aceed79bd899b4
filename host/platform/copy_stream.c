#include "platform/copy_stream.h"

#include <sched.h>
#include <string.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"
#include "platform/poller.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"
#endif

enum { POLLS_PER_ERROR_CHECK = 1024 };

static void check(wb_copy_stream *stream, wb_status status)
{
    if (status != WB_OK && !stream->failed)
        wb_log(WB_LOG_WARN, "the proxy cannot reach GPU memory any more: %s", wb_last_error());
    stream->failed |= status != WB_OK;
}

/* NULL if the stream has failed. The ring holds more than a copy batch ever has under way. */
static wb_helper_ring *ring_with_room(wb_copy_stream *stream, size_t count)
{
    wb_helper_ring *ring = &stream->helper->shared->rings[stream->index];
    for (; !stream->failed && ring->posted + count - ring->taken > WB_HELPER_RING_COMMANDS;
         sched_yield())
        wb_copy_stream_watch(stream);
    return stream->failed ? NULL : ring;
}

static wb_helper_command *nth_unposted(wb_helper_ring *ring, size_t nth)
{
    return &ring->commands[(ring->posted + nth) % WB_HELPER_RING_COMMANDS];
}

static void post(const wb_copy_stream *stream, wb_helper_ring *ring, size_t count)
{
    nth_unposted(ring, count - 1)->ends_list = true;
    ring->posted += count;
    wb_poller_wake(&stream->helper->shared->asleep);
}

static void post_copies(wb_copy_stream *stream, const wb_copy_list *list)
{
    wb_helper_ring *ring = ring_with_room(stream, list->count);
    if (!ring)
        return;
    for (size_t i = 0; i < list->count; i++)
        *nth_unposted(ring, i) = (wb_helper_command){.to = (uint64_t)list->to[i],
                                                     .from = (uint64_t)list->from[i],
                                                     .bytes = (uint32_t)list->bytes[i]};
    post(stream, ring, list->count);
}

static void post_stores(wb_copy_stream *stream, const wb_store *stores, size_t count)
{
    wb_helper_ring *ring = ring_with_room(stream, count);
    if (!ring)
        return;
    for (size_t i = 0; i < count; i++)
        *nth_unposted(ring, i) = (wb_helper_command){.to = (uint64_t)stores[i].word,
                                                     .value = stores[i].value,
                                                     .bytes = stores[i].bytes,
                                                     .is_store = true};
    post(stream, ring, count);
}

void wb_copy_stream_copy(wb_copy_stream *stream, wb_copy_list *list)
{
    const wb_helper *helper = stream->helper;
    if (!wb_platform_is_gpu(helper->platform))
        for (size_t i = 0; i < list->count; i++)
            memcpy(list->to[i], list->from[i], list->bytes[i]);
    else if (list->count && helper->has_process)
        post_copies(stream, list);
#ifdef WB_CUDA
    else if (list->count && !stream->failed)
        check(stream, wb_gpu_copy(helper->own_streams[stream->index], list));
#endif
    list->count = 0;
}

void wb_copy_stream_store(wb_copy_stream *stream, const wb_store *stores, size_t count)
{
    const wb_helper *helper = stream->helper;
    if (!wb_platform_is_gpu(helper->platform))
        for (size_t i = 0; i < count; i++)
            if (stores[i].bytes == 4)
                wb_store32(stores[i].word, (uint32_t)stores[i].value);
            else
                wb_store64(stores[i].word, stores[i].value);
    else if (helper->has_process)
        post_stores(stream, stores, count);
#ifdef WB_CUDA
    else if (!stream->failed)
        check(stream, wb_gpu_store(helper->own_streams[stream->index], stores, count));
#endif
}

void wb_copy_stream_watch(wb_copy_stream *stream)
{
    const wb_helper *helper = stream->helper;
    if (!stream->failed)
        check(stream, wb_helper_status(helper));
#ifdef WB_CUDA
    if (!helper->has_process && helper->own_streams &&
        ++stream->polls % POLLS_PER_ERROR_CHECK == 0) {
        const CUresult result = wb_cuda.cuStreamQuery(helper->own_streams[stream->index]);
        if (result != CUDA_ERROR_NOT_READY)
            check(stream, wb_cuda_check(result, "a copy"));
    }
#endif
}
