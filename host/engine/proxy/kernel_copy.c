#include "engine/proxy/kernel_copy.h"

#include "base/error.h"
#include "base/os.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"
#endif

/* When a kernel is overdue. A wrong guess is safe: calling off a slow kernel only costs time. */
enum { START_TIMEOUT_US = 1000, SLOWEST_BYTES_PER_US = 100000 };

#define NOT_READ_YET UINT32_MAX

#ifdef WB_CUDA
static wb_status launch_next(wb_kernel_copy *copy)
{
    const wb_kernel_copy_args *args = &copy->orders[copy->launched++ % WB_COPY_LIST_LENGTH];
    const wb_launch_shape shape = {(args->bytes + WB_KERNEL_COPY_BLOCK_BYTES - 1) /
                                       WB_KERNEL_COPY_BLOCK_BYTES,
                                   WB_KERNEL_COPY_THREADS};
    return wb_builtin_kernel_launch(&wb_copy_kernel, copy->platform, shape, args, copy->kernels);
}

/* A store between two kernels would leave a gap, so it comes only when no order is left. After a
 * failure it never comes, and all copies go the other way. */
static bool launch_or_mark(void *arg)
{
    wb_kernel_copy *copy = arg;
    const uint32_t ordered = copy->ordered;
    if (copy->has_failed || copy->marked == ordered)
        return false;
    if (copy->launched != ordered) {
        copy->has_failed = launch_next(copy) != WB_OK;
    } else {
        copy->marked = ordered;
        copy->has_failed =
            wb_gpu_store(copy->kernels, &(wb_store){copy->ended, ordered, 4}, 1) != WB_OK;
    }
    if (copy->has_failed)
        wb_log(WB_LOG_WARN, "long copies go through pinned memory from now on: %s",
               wb_last_error());
    return true;
}

static wb_status start_launcher(wb_kernel_copy *copy)
{
    WB_TRY(wb_builtin_kernel_load(&wb_copy_kernel, copy->platform));
    WB_TRY(wb_cuda_stream_create((CUstream *)&copy->kernels));
    copy->launcher = (wb_poller){.platform = copy->platform,
                                 .numa_node = copy->side->helper->numa_node,
                                 .sweep = launch_or_mark,
                                 .arg = copy,
                                 .asleep = &copy->asleep,
                                 .is_always_woken = true};
    return wb_poller_start(&copy->launcher, "wb-launcher");
}

static void stop_launcher(wb_kernel_copy *copy)
{
    wb_poller_stop(&copy->launcher);
    if (!copy->kernels)
        return;
    wb_cuda.cuStreamSynchronize(copy->kernels);
    wb_cuda.cuStreamDestroy(copy->kernels);
}
#else
#define start_launcher(copy) wb_fail(WB_ERR_UNSUPPORTED, "this build has no CUDA support")
#define stop_launcher(copy) (void)0
#endif

wb_status wb_kernel_copy_open(wb_kernel_copy *copy, wb_copy_stream *side)
{
    wb_helper *helper = side->helper;
    copy->platform = helper->platform;
    copy->side = side;
    WB_TRY(copy->platform->ops->allocate_pinned(sizeof *copy->ended, (void **)&copy->ended));
    WB_TRY(wb_helper_allocate(helper, sizeof *copy->blocks_inside, (void **)&copy->blocks_inside));
    WB_TRY(wb_memory_create(copy->platform, sizeof(wb_kernel_copy_gate), &copy->gate));
    if (helper->has_process)
        WB_TRY(wb_memory_share_own(copy->gate, helper, WB_HELPER_TAG_ENGINE));
    return start_launcher(copy);
}

void wb_kernel_copy_close(wb_kernel_copy *copy)
{
    if (!copy->platform)
        return;
    stop_launcher(copy);
    wb_memory_release(copy->gate);
    copy->platform->ops->free_pinned(copy->ended);
}

static wb_kernel_copy_gate *gate_of(const wb_kernel_copy *copy)
{
    return (wb_kernel_copy_gate *)copy->gate->mapping.base;
}

static bool have_ended(const wb_kernel_copy *copy, uint32_t copies)
{
    return (int32_t)(wb_load32(copy->ended) - copies) >= 0;
}

bool wb_kernel_copy_is_usable(const wb_kernel_copy *copy)
{
    return !copy->calling_off && have_ended(copy, copy->called_off);
}

void wb_kernel_copy_order(wb_kernel_copy *copy, void *to, const void *from, uint32_t bytes)
{
    if (have_ended(copy, copy->ordered))
        copy->due_us = wb_now_us() + START_TIMEOUT_US;
    copy->due_us += bytes / SLOWEST_BYTES_PER_US;
    copy->orders[copy->ordered % WB_COPY_LIST_LENGTH] =
        (wb_kernel_copy_args){to, from, bytes, copy->epoch, gate_of(copy)};
    copy->ordered++;
    wb_poller_wake(&copy->asleep);
}

static void read_gate(wb_kernel_copy *copy)
{
    wb_copy_list list = {0};
    wb_store32(copy->blocks_inside, NOT_READ_YET);
    wb_copy_list_add(&list, copy->blocks_inside, &gate_of(copy)->blocks_inside, 4);
    wb_copy_stream_copy(copy->side, &list);
}

static wb_kernel_copy_outcome await_empty_gate(wb_kernel_copy *copy)
{
    const uint32_t inside = wb_load32(copy->blocks_inside);
    if (inside && inside != NOT_READ_YET)
        read_gate(copy);
    copy->calling_off = inside != 0;
    return copy->calling_off ? WB_KERNEL_COPY_RUNNING : WB_KERNEL_COPY_CALLED_OFF;
}

wb_kernel_copy_outcome wb_kernel_copy_poll(wb_kernel_copy *copy)
{
    if (copy->calling_off)
        return await_empty_gate(copy);
    if (have_ended(copy, copy->ordered)) {
        /* Keeps it recent, or after 2^31 more copies it would compare as lying ahead. */
        copy->called_off = copy->ordered;
        return WB_KERNEL_COPY_DONE;
    }
    if (wb_now_us() > copy->due_us) {
        copy->calling_off = true;
        copy->called_off = copy->ordered;
        wb_copy_stream_store(copy->side, &(wb_store){&gate_of(copy)->epoch, ++copy->epoch, 4}, 1);
        read_gate(copy);
    }
    return WB_KERNEL_COPY_RUNNING;
}

void wb_kernel_copy_await(wb_kernel_copy *copy)
{
    while (!copy->has_failed && !have_ended(copy, copy->ordered))
        wb_sleep_us(100);
#ifdef WB_CUDA
    if (copy->has_failed)
        wb_cuda.cuStreamSynchronize(copy->kernels);
#endif
}
