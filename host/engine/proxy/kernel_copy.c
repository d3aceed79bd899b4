#include "engine/proxy/kernel_copy.h"

#include "base/error.h"
#include "base/os.h"
#include "engine/proxy/copy_kernel.h"

/* When a kernel is overdue. A wrong guess is safe: calling off a slow kernel only costs time. */
enum { START_TIMEOUT_US = 1000, SLOWEST_BYTES_PER_US = 100000 };

#define NOT_READ_YET UINT32_MAX

wb_status wb_kernel_copy_open(wb_kernel_copy *copy, const wb_platform *platform,
                              wb_copy_stream *side)
{
    copy->platform = platform;
    copy->side = side;
    WB_TRY(wb_builtin_kernel_load(&wb_copy_kernel, platform));
    WB_TRY(wb_copy_stream_open(&copy->kernels, platform));
    WB_TRY(platform->ops->allocate_pinned(sizeof *copy->marks, (void **)&copy->marks));
    return wb_memory_create(platform, sizeof(wb_kernel_copy_gate), &copy->gate);
}

void wb_kernel_copy_close(wb_kernel_copy *copy)
{
    if (!copy->platform)
        return;
    wb_copy_stream_close(&copy->kernels);
    wb_memory_release(copy->gate);
    copy->platform->ops->free_pinned(copy->marks);
}

static wb_kernel_copy_gate *gate_of(const wb_kernel_copy *copy)
{
    return (wb_kernel_copy_gate *)copy->gate->mapping.base;
}

static bool have_ended(const wb_kernel_copy *copy, uint32_t launches)
{
    return (int32_t)(wb_load32(&copy->marks->ended) - launches) >= 0;
}

bool wb_kernel_copy_is_usable(const wb_kernel_copy *copy)
{
    return !copy->calling_off && have_ended(copy, copy->called_off);
}

void wb_kernel_copy_launch(wb_kernel_copy *copy, void *to, const void *from, uint32_t bytes)
{
    const wb_kernel_copy_args args = {to, from, bytes, copy->epoch, gate_of(copy)};
    const wb_launch_shape shape = {(bytes + WB_KERNEL_COPY_BLOCK_BYTES - 1) /
                                       WB_KERNEL_COPY_BLOCK_BYTES,
                                   WB_KERNEL_COPY_THREADS};
    if (have_ended(copy, copy->launched))
        copy->due_us = wb_now_us() + START_TIMEOUT_US;
    copy->due_us += bytes / SLOWEST_BYTES_PER_US;
    copy->launched++;
    wb_copy_stream_check(copy->side, wb_builtin_kernel_launch(&wb_copy_kernel, copy->platform,
                                                              shape, &args, copy->kernels.handle));
}

static void read_gate(wb_kernel_copy *copy)
{
    wb_copy_list list = {0};
    wb_store32(&copy->marks->blocks_inside, NOT_READ_YET);
    wb_copy_list_add(&list, &copy->marks->blocks_inside, &gate_of(copy)->blocks_inside, 4);
    wb_copy_stream_copy(copy->side, &list);
}

static wb_kernel_copy_outcome await_empty_gate(wb_kernel_copy *copy)
{
    const uint32_t inside = wb_load32(&copy->marks->blocks_inside);
    if (inside && inside != NOT_READ_YET)
        read_gate(copy);
    copy->calling_off = inside != 0;
    return copy->calling_off ? WB_KERNEL_COPY_RUNNING : WB_KERNEL_COPY_CALLED_OFF;
}

wb_kernel_copy_outcome wb_kernel_copy_poll(wb_kernel_copy *copy)
{
    if (copy->calling_off)
        return await_empty_gate(copy);
    /* A store to marks->ended between two kernels would leave a gap, so it is queued only after a
     * poll that found no new launch. */
    if (copy->marked != copy->launched && copy->polled == copy->launched) {
        copy->marked = copy->launched;
        wb_copy_stream_store(&copy->kernels, &(wb_store){&copy->marks->ended, copy->marked, 4}, 1);
        copy->side->failed |= copy->kernels.failed;
    }
    copy->polled = copy->launched;
    if (have_ended(copy, copy->launched)) {
        /* Keeps it recent, or after 2^31 more launches it would compare as lying ahead. */
        copy->called_off = copy->launched;
        return WB_KERNEL_COPY_DONE;
    }
    if (copy->marked == copy->launched && wb_now_us() > copy->due_us) {
        copy->calling_off = true;
        copy->called_off = copy->launched;
        wb_copy_stream_store(copy->side, &(wb_store){&gate_of(copy)->epoch, ++copy->epoch, 4}, 1);
        read_gate(copy);
    }
    return WB_KERNEL_COPY_RUNNING;
}
