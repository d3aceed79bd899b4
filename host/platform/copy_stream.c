#include "platform/copy_stream.h"

#include <string.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"

enum { POLLS_PER_ERROR_CHECK = 1024 };

static wb_status copy_on_gpu(CUstream handle, wb_copy_list *list)
{
#if CUDA_VERSION >= 13000
    if (list->count > 1 && wb_cuda.cuMemcpyBatchAsync) {
        CUmemcpyAttributes how = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                  .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
        size_t first = 0;
        return WB_CUDA_CALL(cuMemcpyBatchAsync, (CUdeviceptr *)list->to, (CUdeviceptr *)list->from,
                            list->bytes, list->count, &how, &first, 1, handle);
    }
#endif
    for (size_t i = 0; i < list->count; i++)
        WB_TRY(WB_CUDA_CALL(cuMemcpyAsync, (CUdeviceptr)list->to[i], (CUdeviceptr)list->from[i],
                            list->bytes[i], handle));
    return WB_OK;
}

/* Each write comes with a fence for all that went before it. */
static wb_status store_on_gpu(CUstream handle, const wb_store *stores, size_t count)
{
    CUstreamBatchMemOpParams writes[WB_COPY_LIST_LENGTH + 1];
    for (size_t i = 0; i < count; i++)
        writes[i] = (CUstreamBatchMemOpParams){
            .writeValue = {.operation = stores[i].bytes == 4 ? CU_STREAM_MEM_OP_WRITE_VALUE_32
                                                             : CU_STREAM_MEM_OP_WRITE_VALUE_64,
                           .address = (CUdeviceptr)stores[i].word,
                           .value64 = stores[i].value}};
    return WB_CUDA_CALL(cuStreamBatchMemOp, handle, (unsigned)count, writes, 0);
}
#endif

wb_status wb_copy_stream_open(wb_copy_stream *stream, const wb_platform *platform)
{
    *stream = (wb_copy_stream){0};
#ifdef WB_CUDA
    if (wb_platform_is_gpu(platform))
        return wb_cuda_stream_create((CUstream *)&stream->handle);
#endif
    (void)platform;
    return WB_OK;
}

void wb_copy_stream_close(wb_copy_stream *stream)
{
#ifdef WB_CUDA
    if (stream->handle) {
        wb_cuda.cuStreamSynchronize(stream->handle);
        wb_cuda.cuStreamDestroy(stream->handle);
    }
#endif
    stream->handle = NULL;
}

void wb_copy_stream_check(wb_copy_stream *stream, wb_status status)
{
    if (status != WB_OK && !stream->failed)
        wb_log(WB_LOG_WARN, "the proxy cannot reach GPU memory any more: %s", wb_last_error());
    stream->failed |= status != WB_OK;
}

void wb_copy_stream_copy(wb_copy_stream *stream, wb_copy_list *list)
{
#ifdef WB_CUDA
    if (stream->handle && !stream->failed)
        wb_copy_stream_check(stream, copy_on_gpu(stream->handle, list));
#endif
    for (size_t i = 0; !stream->handle && i < list->count; i++)
        memcpy(list->to[i], list->from[i], list->bytes[i]);
    list->count = 0;
}

void wb_copy_stream_store(wb_copy_stream *stream, const wb_store *stores, size_t count)
{
#ifdef WB_CUDA
    if (stream->handle && !stream->failed)
        wb_copy_stream_check(stream, store_on_gpu(stream->handle, stores, count));
#endif
    for (size_t i = 0; !stream->handle && i < count; i++)
        if (stores[i].bytes == 4)
            wb_store32(stores[i].word, (uint32_t)stores[i].value);
        else
            wb_store64(stores[i].word, stores[i].value);
}

void wb_copy_stream_watch(wb_copy_stream *stream)
{
#ifdef WB_CUDA
    if (stream->handle && ++stream->polls % POLLS_PER_ERROR_CHECK == 0) {
        const CUresult result = wb_cuda.cuStreamQuery(stream->handle);
        if (result != CUDA_ERROR_NOT_READY)
            wb_copy_stream_check(stream, wb_cuda_check(result, "a copy"));
    }
#endif
    (void)stream;
}
