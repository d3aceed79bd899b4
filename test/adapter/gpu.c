#include "gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STAGING_BYTES = 8 << 20, MAX_PENDING_READS = 1024 };

/* Values from the CUDA driver's ABI. */
enum {
    ATTRIBUTE_MEMORY_TYPE = 2,
    ATTRIBUTE_DEVICE_ORDINAL = 9,
    MEMORY_TYPE_DEVICE = 2,
    STREAM_NON_BLOCKING = 1,
    HOST_ALLOC_PORTABLE = 1,
    CAPTURE_MODE_RELAXED = 2,
};

static struct {
    void *library;
    int (*pointer_attribute)(void *value, int attribute, uint64_t pointer);
    int (*device_get)(int *device, int ordinal);
    int (*context_retain)(void **context, int device);
    int (*context_release)(int device);
    int (*context_push)(void *context);
    int (*context_pop)(void **context);
    int (*exchange_capture_mode)(int *mode);
    int (*stream_create)(void **stream, unsigned flags);
    int (*stream_destroy)(void *stream);
    int (*stream_synchronize)(void *stream);
    int (*host_alloc)(void **memory, size_t bytes, unsigned flags);
    int (*host_free)(void *memory);
    int (*copy_to_host)(void *to, uint64_t from, size_t bytes, void *stream);
    int (*copy_to_device)(uint64_t to, const void *from, size_t bytes, void *stream);
    int (*write32)(void *stream, uint64_t to, uint32_t value, unsigned flags);
    int (*write64)(void *stream, uint64_t to, uint64_t value, unsigned flags);
} cuda;

static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;
static int device;
static void *context, *stream, *staging;

/* What has been queued since the last sync. */
static struct {
    bool open;
    int callers_capture_mode;
    size_t staged, read_count;
    struct {
        void *to;
        const void *from;
        size_t bytes;
    } reads[MAX_PENDING_READS];
} batch;

/* A failure here means a kernel faulted or the driver is going away; the test will say which. */
static void check(int result, const char *call)
{
    static int reported;
    if (result != 0 && !__atomic_exchange_n(&reported, 1, __ATOMIC_RELAXED))
        fprintf(stderr, "model adapter: CUDA error %d from %s\n", result, call);
}

#define CHECK(call) check(call, #call)

static void bind_symbol(void *function, const char *name)
{
    void *symbol = dlsym(cuda.library, name);
    if (!symbol) {
        fprintf(stderr, "model adapter: the CUDA driver has no %s\n", name);
        abort();
    }
    memcpy(function, &symbol, sizeof symbol);
}

static bool driver_is_loaded(void)
{
    if (cuda.library)
        return true;
    cuda.library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!cuda.library)
        return false;
    bind_symbol(&cuda.pointer_attribute, "cuPointerGetAttribute");
    return true;
}

static void open_stream(int ordinal)
{
    bind_symbol(&cuda.device_get, "cuDeviceGet");
    bind_symbol(&cuda.context_retain, "cuDevicePrimaryCtxRetain");
    bind_symbol(&cuda.context_release, "cuDevicePrimaryCtxRelease_v2");
    bind_symbol(&cuda.context_push, "cuCtxPushCurrent_v2");
    bind_symbol(&cuda.context_pop, "cuCtxPopCurrent_v2");
    bind_symbol(&cuda.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
    bind_symbol(&cuda.stream_create, "cuStreamCreate");
    bind_symbol(&cuda.stream_destroy, "cuStreamDestroy_v2");
    bind_symbol(&cuda.stream_synchronize, "cuStreamSynchronize");
    bind_symbol(&cuda.host_alloc, "cuMemHostAlloc");
    bind_symbol(&cuda.host_free, "cuMemFreeHost");
    bind_symbol(&cuda.copy_to_host, "cuMemcpyDtoHAsync_v2");
    bind_symbol(&cuda.copy_to_device, "cuMemcpyHtoDAsync_v2");
    bind_symbol(&cuda.write32, "cuStreamWriteValue32_v2");
    bind_symbol(&cuda.write64, "cuStreamWriteValue64_v2");

    void *popped;
    CHECK(cuda.device_get(&device, ordinal));
    CHECK(cuda.context_retain(&context, device));
    CHECK(cuda.context_push(context));
    CHECK(cuda.stream_create(&stream, STREAM_NON_BLOCKING));
    CHECK(cuda.host_alloc(&staging, STAGING_BYTES, HOST_ALLOC_PORTABLE));
    CHECK(cuda.context_pop(&popped));
    if (!stream || !staging)
        abort();
}

bool nic_gpu_owns(uint64_t address)
{
    unsigned type = 0;
    pthread_mutex_lock(&setup_lock);
    bool owned = driver_is_loaded() &&
                 cuda.pointer_attribute(&type, ATTRIBUTE_MEMORY_TYPE, address) == 0 &&
                 type == MEMORY_TYPE_DEVICE;
    if (owned && !stream) {
        int ordinal = 0;
        CHECK(cuda.pointer_attribute(&ordinal, ATTRIBUTE_DEVICE_ORDINAL, address));
        open_stream(ordinal);
    }
    pthread_mutex_unlock(&setup_lock);
    return owned;
}

void nic_gpu_release(void)
{
    pthread_mutex_lock(&setup_lock);
    if (stream) {
        void *popped;
        CHECK(cuda.context_push(context));
        CHECK(cuda.stream_destroy(stream));
        CHECK(cuda.host_free(staging));
        CHECK(cuda.context_pop(&popped));
        CHECK(cuda.context_release(device));
        context = stream = staging = NULL;
    }
    pthread_mutex_unlock(&setup_lock);
}

/* Commands run on their caller's thread, so its context is put back after each batch. The relaxed
 * mode keeps the sync legal while another thread captures a graph. */
static void open_batch(void)
{
    if (batch.open)
        return;
    batch.open = true;
    batch.callers_capture_mode = CAPTURE_MODE_RELAXED;
    CHECK(cuda.context_push(context));
    CHECK(cuda.exchange_capture_mode(&batch.callers_capture_mode));
}

void nic_gpu_sync(void)
{
    if (!batch.open)
        return;
    void *popped;
    CHECK(cuda.stream_synchronize(stream));
    CHECK(cuda.exchange_capture_mode(&batch.callers_capture_mode));
    CHECK(cuda.context_pop(&popped));
    for (size_t i = 0; i < batch.read_count; i++)
        memcpy(batch.reads[i].to, batch.reads[i].from, batch.reads[i].bytes);
    batch.open = false;
    batch.staged = batch.read_count = 0;
}

static void *stage(size_t bytes)
{
    if (bytes > STAGING_BYTES - batch.staged || batch.read_count == MAX_PENDING_READS)
        nic_gpu_sync();
    open_batch();
    void *room = (uint8_t *)staging + batch.staged;
    batch.staged += (bytes + 63) & ~(size_t)63;
    return room;
}

static size_t next_piece(nic_span span, size_t done)
{
    return span.bytes - done < STAGING_BYTES ? span.bytes - done : STAGING_BYTES;
}

void nic_gpu_read(void *to, nic_span from)
{
    for (size_t done = 0, bytes; (bytes = next_piece(from, done)) > 0; done += bytes) {
        void *room = stage(bytes);
        CHECK(cuda.copy_to_host(room, from.address + done, bytes, stream));
        batch.reads[batch.read_count].to = (uint8_t *)to + done;
        batch.reads[batch.read_count].from = room;
        batch.reads[batch.read_count++].bytes = bytes;
    }
}

void nic_gpu_write(nic_span to, const void *from)
{
    if (nic_is_word(to)) {
        uint64_t word = 0;
        memcpy(&word, from, to.bytes);
        open_batch();
        if (to.bytes == 4)
            CHECK(cuda.write32(stream, to.address, (uint32_t)word, 0));
        else
            CHECK(cuda.write64(stream, to.address, word, 0));
        return;
    }
    for (size_t done = 0, bytes; (bytes = next_piece(to, done)) > 0; done += bytes) {
        void *room = memcpy(stage(bytes), (const uint8_t *)from + done, bytes);
        CHECK(cuda.copy_to_device(to.address + done, room, bytes, stream));
    }
}

/* Through the host, because the driver may turn a device-to-device copy into a kernel, for which
 * spinning kernels leave no room. */
void nic_gpu_copy(nic_span to, nic_span from)
{
    for (size_t done = 0, bytes; (bytes = next_piece(to, done)) > 0; done += bytes) {
        void *room = stage(bytes);
        CHECK(cuda.copy_to_host(room, from.address + done, bytes, stream));
        CHECK(cuda.copy_to_device(to.address + done, room, bytes, stream));
    }
}
