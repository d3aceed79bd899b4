/* Kernels that ship inside the library or the command. Their .cu file is compiled twice: by nvcc
 * into an image for GPUs, and as C for CPU ranks, with that image embedded. */
#ifndef WB_HOST_PLATFORM_BUILTIN_KERNEL_H
#define WB_HOST_PLATFORM_BUILTIN_KERNEL_H

#include <warpbell/device.h>

WB_DEVICE_FN uint32_t wb_builtin_kernel_block(void)
{
#ifdef __CUDA_ARCH__
    return blockIdx.x;
#else
    return 0;
#endif
}

#ifdef __CUDACC__

/* `body` is a WB_DEVICE_FN that takes a `type`. */
#define WB_BUILTIN_KERNEL(name, body, type)                                 \
    extern "C" __global__ void __launch_bounds__(1024) wb_kernel(type args) \
    {                                                                       \
        body(args);                                                         \
    }

#else

#include "platform/platform.h"

typedef struct wb_builtin_kernel {
    void (*on_cpu)(const void *args);
    const void *image;
    void *library; /* the loaded image; it serves every context and is never unloaded */
} wb_builtin_kernel;

#ifdef WB_IMAGE_FILE
#define WB_EMBED_IMAGE(name)                                       \
    __asm__(".pushsection .rodata\n.balign 16\n" #name "_image:\n" \
            ".incbin \"" WB_IMAGE_FILE "\"\n.popsection");         \
    extern const char name##_image[] __attribute__((visibility("hidden")));
#else
#define WB_EMBED_IMAGE(name) static const char name##_image[1];
#endif

#define WB_BUILTIN_KERNEL(name, body, type)     \
    WB_EMBED_IMAGE(name)                        \
    static void name##_on_cpu(const void *args) \
    {                                           \
        body(*(const type *)args);              \
    }                                           \
    wb_builtin_kernel name = {name##_on_cpu, name##_image, NULL};

/* Loading waits for the GPU's running kernels, so do it before any that wait for this rank. */
wb_status wb_builtin_kernel_load(wb_builtin_kernel *builtin, const wb_platform *platform);

typedef struct wb_launch_shape {
    unsigned blocks, threads;
} wb_launch_shape;

/* On a CPU rank the kernel runs as one thread, and has ended when this returns. */
wb_status wb_builtin_kernel_launch(wb_builtin_kernel *builtin, const wb_platform *platform,
                                   wb_launch_shape shape, const void *args, void *stream);

/* Runs one block on the platform's stream, and waits for it to end. */
wb_status wb_builtin_kernel_run(wb_builtin_kernel *builtin, const wb_platform *platform,
                                unsigned threads, const void *args);

#endif
#endif
