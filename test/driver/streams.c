/* The stand-in driver's streams, copies and kernels. */
#include <string.h>

#include "driver/driver.h"

struct CUstream_st {
    int gpu;
};

typedef struct kernel {
    const void *image;
    void (*on_cpu)(const void *args);
} kernel;

static kernel kernels[8];
static size_t kernel_count;

#define REQUIRE_OWN(stream)                                                   \
    do {                                                                      \
        REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);                         \
        REQUIRE(!(stream) || (stream)->gpu == current_gpu(), INVALID_HANDLE); \
    } while (0)

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    *least = *greatest = 0;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    static _Thread_local CUstreamCaptureMode current;
    const CUstreamCaptureMode before = current;
    current = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    (void)flags, (void)priority;
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    REQUIRE(*stream = malloc(sizeof **stream), OUT_OF_MEMORY);
    (*stream)->gpu = current_gpu();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    REQUIRE_OWN(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    return cuStreamQuery(stream);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    REQUIRE_OWN(stream);
    REQUIRE(may_touch(to, bytes, true) && may_touch(from, bytes, true), INVALID_VALUE);
    memmove((void *)to, (const void *)from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *rows, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    REQUIRE(rows->WidthInBytes <= rows->srcPitch && rows->WidthInBytes <= rows->dstPitch,
            INVALID_VALUE);
    for (size_t row = 0; row < rows->Height && result == CUDA_SUCCESS; row++)
        result = cuMemcpyAsync(rows->dstDevice + row * rows->dstPitch,
                               rows->srcDevice + row * rows->srcPitch, rows->WidthInBytes, stream);
    return result;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream)
{
    REQUIRE_OWN(stream);
    REQUIRE(may_touch(to, bytes, false), INVALID_VALUE);
    memset((void *)to, byte, bytes);
    return CUDA_SUCCESS;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *each,
                            unsigned flags)
{
    REQUIRE_OWN(stream);
    for (; count--; each++) {
        const CUdeviceptr word = each->writeValue.address;
        const size_t bytes = each->operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 ? 4 : 8;
        REQUIRE(!flags && word % bytes == 0 && may_touch(word, bytes, false), INVALID_VALUE);
        if (bytes == 4)
            __atomic_store_n((uint32_t *)word, each->writeValue.value, __ATOMIC_SEQ_CST);
        else
            __atomic_store_n((uint64_t *)word, each->writeValue.value64, __ATOMIC_SEQ_CST);
    }
    return CUDA_SUCCESS;
}

void stand_in_add_kernel(const void *image, void (*on_cpu)(const void *args))
{
    kernels[kernel_count++] = (kernel){image, on_cpu};
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count)
{
    (void)jit_options, (void)jit_values, (void)jit_count, (void)options, (void)values, (void)count;
    for (size_t i = 0; i < kernel_count; i++)
        if (kernels[i].image == image) {
            *library = (CUlibrary)&kernels[i];
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLibraryGetKernel(CUkernel *found, CUlibrary library, const char *name)
{
    REQUIRE(strcmp(name, "wb_kernel") == 0, NOT_FOUND);
    *found = (CUkernel)library;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel of)
{
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    *function = (CUfunction)of;
    return CUDA_SUCCESS;
}

/* One thread stands for a block, so there can be only one. */
CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void **parameters, void **extra)
{
    (void)threads_x, (void)threads_y, (void)threads_z, (void)shared_bytes, (void)extra;
    REQUIRE_OWN(stream);
    REQUIRE(blocks_x * blocks_y * blocks_z == 1, NOT_SUPPORTED);
    ((const kernel *)function)->on_cpu(parameters[0]);
    return CUDA_SUCCESS;
}
