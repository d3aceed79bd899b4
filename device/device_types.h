/* The types of the device API. <warpbell/device.h> includes this. */
#ifndef WARPBELL_DEVICE_TYPES_H
#define WARPBELL_DEVICE_TYPES_H

#include <warpbell/types.h>

/* WB_DEVICE_FN declares a function that serves both GPU ranks and CPU ranks. */
#if defined(__CUDACC_RTC__)
#define WB_DEVICE_FN static __device__ __forceinline__
#elif defined(__CUDA_ARCH__)
#define WB_DEVICE_FN static __host__ __device__ __forceinline__
#elif defined(__CUDACC__)
#define WB_DEVICE_FN static __host__ __device__ inline
#else
#define WB_DEVICE_FN static inline
#endif

/* Who makes a call: one thread, or all threads of its warp or block together. */
typedef enum wb_scope { WB_THREAD = 0, WB_WARP = 1, WB_BLOCK = 2 } wb_scope;

/* A place in a buffer, from wb_at. Its fields are private. It carries its own bounds, so that
 * checking it costs no load. */
typedef struct wb_ref {
    char *local;
    uint64_t extent; /* the bytes from here to the buffer's end, its index and its tag */
} wb_ref;

/* One put of wb_put_many. Its offsets count from the call's two refs. */
typedef struct wb_put_entry {
    size_t dst_offset, src_offset, bytes;
} wb_put_entry;

#define WB_MAX_ENTRY_BYTES ((size_t)1 << 30)

/* The way to one peer on one channel, from wb_link_to. Its fields are private. */
typedef struct wb_link {
    struct wbi_ctx_header *ctx;
    uint32_t route;
    uint32_t bits; /* the peer, the communicator's tag and the WBI_LINK_ flags */
} wb_link;

/* What wb_clock_ns and wb_pause call on a CPU rank. They are in libwarpbell, because strict C11 has
 * neither a monotonic clock nor a short sleep. */
#ifndef __CUDA_ARCH__
#ifdef __cplusplus
extern "C" {
#endif
WB_EXPORT uint64_t wb_cpu_clock_ns(void);
WB_EXPORT void wb_cpu_pause(bool waited_long);
#ifdef __cplusplus
}
#endif
#endif

#endif
