#include "platform/copy_stream.h"

#include <string.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"

enum { POLLS_PER_ERROR_CHECK = 1024 };

static wb_status copy_on_gpu(CUstream stream, wb_copy_list *list)
{
#if CUDA_VERSION >= 13000
    if (list->count > 1 && wb_cuda.cuMemcpyBatchAsync) {
        CUmemcpyAttributes how = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                  .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
        size_t first = 0;
        return WB_CUDA_CALL(cuMemcpyBatchAsync, (CUdeviceptr *)list->to, (CUdeviceptr *)list->from,
                            list->bytes, list->count, &how, &first, 1, stream);
    }
#endif
    for (size_t i = 0; i < list->count; i++)
        WB_TRY(WB_CUDA_CALL(cuMemcpyAsync, (CUdeviceptr)list->to[i], (CUdeviceptr)list->from[i],
                            list->bytes[i], stream));
    return WB_OK;
}

/* Each write comes with a fence for all that went before it. */
static wb_status store_on_gpu(CUstream stream, const wb_store *stores, size_t count)
{
    CUstreamBatchMemOpParams writes[WB_COPY_LIST_LENGTH + 1];
    for (size_t i = 0; i < count; i++)
        writes[i] = (CUstreamBatchMemOpParams){
            .writeValue = {.operation = stores[i].bytes == 4 ? CU_STREAM_MEM_OP_WRITE_VALUE_32
                                                             : CU_STREAM_MEM_OP_WRITE_VALUE_64,
                           .address = (CUdeviceptr)stores[i].word,
                           .value64 = stores[i].value}};
    return WB_CUDA_CALL(cuStreamBatchMemOp, stream, (unsigned)count, writes, 0);
}
#endif

wb_status wb_copy_stream_open(wb_copy_stream *lane, const wb_platform *platform)
{
    *lane = (wb_copy_stream){0};
#ifdef WB_CUDA
    if (wb_platform_is_gpu(platform))
        return wb_cuda_stream_create((CUstream *)&lane->stream);
#endif
    (void)platform;
    return WB_OK;
}

void wb_copy_stream_close(wb_copy_stream *lane)
{
#ifdef WB_CUDA
    if (lane->stream) {
        wb_cuda.cuStreamSynchronize(lane->stream);
        wb_cuda.cuStreamDestroy(lane->stream);
    }
#endif
    lane->stream = NULL;
}

void wb_copy_stream_check(wb_copy_stream *lane, wb_status status)
{
    if (status != WB_OK && !lane->failed)
        wb_log(WB_LOG_WARN, "the proxy cannot reach GPU memory any more: %s", wb_last_error());
    lane->failed |= status != WB_OK;
}

void wb_copy_stream_copy(wb_copy_stream *lane, wb_copy_list *list)
{
#ifdef WB_CUDA
    if (lane->stream && !lane->failed)
        wb_copy_stream_check(lane, copy_on_gpu(lane->stream, list));
#endif
    for (size_t i = 0; !lane->stream && i < list->count; i++)
        memcpy(list->to[i], list->from[i], list->bytes[i]);
    list->count = 0;
}

void wb_copy_stream_store(wb_copy_stream *lane, const wb_store *stores, size_t count)
{
#ifdef WB_CUDA
    if (lane->stream && !lane->failed)
        wb_copy_stream_check(lane, store_on_gpu(lane->stream, stores, count));
#endif
    for (size_t i = 0; !lane->stream && i < count; i++)
        if (stores[i].bytes == 4)
            wb_store32(stores[i].word, (uint32_t)stores[i].value);
        else
            wb_store64(stores[i].word, stores[i].value);
}

void wb_copy_stream_watch(wb_copy_stream *lane)
{
#ifdef WB_CUDA
    if (lane->stream && ++lane->polls % POLLS_PER_ERROR_CHECK == 0) {
        const CUresult result = wb_cuda.cuStreamQuery(lane->stream);
        if (result != CUDA_ERROR_NOT_READY)
            wb_copy_stream_check(lane, wb_cuda_check(result, "a copy"));
    }
#endif
    (void)lane;
}
