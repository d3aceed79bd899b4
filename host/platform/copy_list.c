#ifdef WB_CUDA

#include "platform/copy_list.h"

#include "platform/cuda_driver.h"

wb_status wb_gpu_copy(void *stream, wb_copy_list *list)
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

wb_status wb_gpu_store(void *stream, const wb_store *stores, size_t count)
{
    CUstreamBatchMemOpParams writes[WB_COPY_LIST_LENGTH + 1];
    for (size_t i = 0; i < count; i++)
        writes[i] = (CUstreamBatchMemOpParams){
            .writeValue = {.operation = stores[i].bytes == 4 ? CU_STREAM_MEM_OP_WRITE_VALUE_32
                                                             : CU_STREAM_MEM_OP_WRITE_VALUE_64,
                           .address = (CUdeviceptr)stores[i].word,
                           .value64 = stores[i].value}};
    const CUresult result = wb_cuda.cuStreamBatchMemOp(stream, (unsigned)count, writes, 0);
    if (result != CUDA_ERROR_INVALID_VALUE)
        return wb_cuda_check(result, "cuStreamBatchMemOp");
    /* The driver stores no word in cudaMallocAsync's memory. A copy from pageable memory has read
     * its source when it returns. */
    for (size_t i = 0; i < count; i++)
        if (wb_cuda.cuStreamBatchMemOp(stream, 1, &writes[i], 0) != CUDA_SUCCESS)
            WB_TRY(WB_CUDA_CALL(cuMemcpyAsync, (CUdeviceptr)stores[i].word,
                                (CUdeviceptr)&stores[i].value, stores[i].bytes, stream));
    return WB_OK;
}

#endif
