#include "platform/builtin_kernel.h"

#include <pthread.h>

#include "base/error.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"

static wb_status find_function(wb_builtin_kernel *builtin, CUfunction *function)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    CUlibrary library = builtin->library;
    wb_status status = WB_OK;
    if (!library)
        status =
            WB_CUDA_CALL(cuLibraryLoadData, &library, builtin->image, NULL, NULL, 0, NULL, NULL, 0);
    if (status == WB_OK)
        builtin->library = library;
    pthread_mutex_unlock(&lock);
    CUkernel kernel;
    if (status == WB_OK &&
        (status = WB_CUDA_CALL(cuLibraryGetKernel, &kernel, library, "wb_kernel")) == WB_OK)
        status = WB_CUDA_CALL(cuKernelGetFunction, function, kernel);
    return status ? wb_fail(status,
                            "cannot load Warpbell's own kernel (%s); was it built with this "
                            "GPU in CUDA_ARCHS, by a toolkit that this driver knows?",
                            wb_last_error())
                  : WB_OK;
}
#endif

wb_status wb_builtin_kernel_load(wb_builtin_kernel *builtin, const wb_platform *platform)
{
#ifdef WB_CUDA
    CUfunction function;
    if (wb_platform_is_gpu(platform))
        return find_function(builtin, &function);
#endif
    (void)builtin, (void)platform;
    return WB_OK;
}

wb_status wb_builtin_kernel_launch(wb_builtin_kernel *builtin, const wb_platform *platform,
                                   wb_launch_shape shape, const void *args, void *stream)
{
#ifdef WB_CUDA
    if (wb_platform_is_gpu(platform)) {
        CUfunction function;
        void *parameters[] = {(void *)args};
        WB_TRY(find_function(builtin, &function));
        return WB_CUDA_CALL(cuLaunchKernel, function, shape.blocks, 1, 1, shape.threads, 1, 1, 0,
                            stream, parameters, NULL);
    }
#endif
    (void)platform, (void)shape, (void)stream;
    builtin->on_cpu(args);
    return WB_OK;
}

wb_status wb_builtin_kernel_run(wb_builtin_kernel *builtin, const wb_platform *platform,
                                unsigned threads, const void *args)
{
    WB_TRY(wb_builtin_kernel_launch(builtin, platform, (wb_launch_shape){1, threads}, args,
                                    platform->stream));
#ifdef WB_CUDA
    if (wb_platform_is_gpu(platform))
        return WB_CUDA_CALL(cuStreamSynchronize, platform->stream);
#endif
    return WB_OK;
}
