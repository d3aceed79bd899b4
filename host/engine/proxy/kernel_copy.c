#include "engine/proxy/kernel_copy.h"

#include "base/error.h"
#include "base/os.h"
#include "engine/proxy/copy_kernel.h"

/* Calling off a kernel that was only slow costs time, and nothing else. */
enum { PATIENCE_US = 1000, SLOWEST_BYTES_PER_US = 100000 };

#define NOT_READ_YET UINT32_MAX

wb_status wb_kernel_copy_open(wb_kernel_copy *bulk, const wb_platform *platform,
                              wb_copy_stream *side)
{
    bulk->platform = platform;
    bulk->side = side;
    WB_TRY(wb_builtin_kernel_load(&wb_copy_kernel, platform));
    WB_TRY(wb_copy_stream_open(&bulk->kernels, platform));
    WB_TRY(platform->ops->allocate_pinned(sizeof *bulk->marks, (void **)&bulk->marks));
    return wb_memory_create(platform, sizeof(wb_kernel_copy_gate), &bulk->gate);
}

void wb_kernel_copy_close(wb_kernel_copy *bulk)
{
    if (!bulk->platform)
        return;
    wb_copy_stream_close(&bulk->kernels);
    wb_memory_release(bulk->gate);
    bulk->platform->ops->free_pinned(bulk->marks);
}

static wb_kernel_copy_gate *gate_of(const wb_kernel_copy *bulk)
{
    return (wb_kernel_copy_gate *)bulk->gate->mapping.base;
}

static bool have_ended(const wb_kernel_copy *bulk, uint32_t launches)
{
    return (int32_t)(wb_load32(&bulk->marks->ended) - launches) >= 0;
}

bool wb_kernel_copy_is_usable(const wb_kernel_copy *bulk)
{
    return !bulk->calling_off && have_ended(bulk, bulk->called_off);
}

void wb_kernel_copy_launch(wb_kernel_copy *bulk, void *to, const void *from, uint32_t bytes)
{
    const wb_kernel_copy_args args = {to, from, bytes, bulk->epoch, gate_of(bulk)};
    const wb_launch_shape shape = {(bytes + WB_KERNEL_COPY_BLOCK_BYTES - 1) /
                                       WB_KERNEL_COPY_BLOCK_BYTES,
                                   WB_KERNEL_COPY_THREADS};
    if (have_ended(bulk, bulk->launched))
        bulk->due_us = wb_now_us() + PATIENCE_US;
    bulk->due_us += bytes / SLOWEST_BYTES_PER_US;
    bulk->launched++;
    wb_copy_stream_check(bulk->side, wb_builtin_kernel_launch(&wb_copy_kernel, bulk->platform,
                                                              shape, &args, bulk->kernels.stream));
}

static void read_gate(wb_kernel_copy *bulk)
{
    wb_copy_list list = {0};
    wb_store32(&bulk->marks->blocks_inside, NOT_READ_YET);
    wb_copy_list_add(&list, &bulk->marks->blocks_inside, &gate_of(bulk)->blocks_inside, 4);
    wb_copy_stream_copy(bulk->side, &list);
}

static wb_kernel_copy_outcome await_empty_gate(wb_kernel_copy *bulk)
{
    const uint32_t inside = wb_load32(&bulk->marks->blocks_inside);
    if (inside && inside != NOT_READ_YET)
        read_gate(bulk);
    bulk->calling_off = inside != 0;
    return bulk->calling_off ? WB_KERNEL_COPY_RUNNING : WB_KERNEL_COPY_CALLED_OFF;
}

wb_kernel_copy_outcome wb_kernel_copy_poll(wb_kernel_copy *bulk)
{
    if (bulk->calling_off)
        return await_empty_gate(bulk);
    /* A mark between two kernels would leave a gap, so it waits a sweep for more launches. */
    if (bulk->marked != bulk->launched && bulk->polled == bulk->launched) {
        bulk->marked = bulk->launched;
        wb_copy_stream_store(&bulk->kernels, &(wb_store){&bulk->marks->ended, bulk->marked, 4}, 1);
        bulk->side->failed |= bulk->kernels.failed;
    }
    bulk->polled = bulk->launched;
    if (have_ended(bulk, bulk->launched)) {
        bulk->called_off = bulk->launched; /* or it would seem to lie ahead after 2^31 more */
        return WB_KERNEL_COPY_DONE;
    }
    if (bulk->marked == bulk->launched && wb_now_us() > bulk->due_us) {
        bulk->calling_off = true;
        bulk->called_off = bulk->launched;
        wb_copy_stream_store(bulk->side, &(wb_store){&gate_of(bulk)->epoch, ++bulk->epoch, 4}, 1);
        read_gate(bulk);
    }
    return WB_KERNEL_COPY_RUNNING;
}
