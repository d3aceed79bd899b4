#include "platform/helper.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "platform/numa_node.h"
#include "platform/poller.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"
#endif

typedef struct wb_host_block {
    struct wb_host_block *next;
    wb_mapping shared; /* a file in memory, if it was made for the process */
    void *pinned;      /* or else the platform's own */
    bool registered;   /* with the rank's context, which `shared` is not at first */
} wb_host_block;

static wb_status ask(wb_helper *helper, const wb_helper_request *request, int fd)
{
    WB_TRY(wb_helper_process_send(&helper->process, request, sizeof *request, fd));
    helper->shared->requests++;
    wb_poller_wake(&helper->shared->asleep);
    return wb_helper_process_await_outcome(&helper->process);
}

static wb_status add_block(wb_helper *helper, size_t bytes, bool shared, wb_host_block **block)
{
    const wb_platform host = wb_cpu_platform();
    *block = calloc(1, sizeof **block);
    if (!*block)
        return wb_fail_nomem("the proxy's memory");
    (*block)->next = helper->host_blocks;
    helper->host_blocks = *block;
    if (!shared)
        return wb_numa_allocate_pinned(helper->platform, helper->numa_node, bytes,
                                       &(*block)->pinned);
    WB_TRY(host.ops->allocate(&host, bytes, &(*block)->shared));
    wb_numa_place(helper->numa_node, (*block)->shared.base, (*block)->shared.bytes);
    return WB_OK;
}

static wb_status start_process(wb_helper *helper)
{
    wb_host_block *block;
    WB_TRY(add_block(helper,
                     sizeof *helper->shared + (size_t)helper->stream_count * sizeof(wb_helper_ring),
                     true, &block));
    helper->shared = (wb_helper_shared *)block->shared.base;
    WB_TRY(wb_helper_process_start(&helper->process, helper->numa_node));
    const wb_helper_request request = {.kind = WB_HELPER_START,
                                       .bytes = block->shared.bytes,
                                       .streams = helper->stream_count,
                                       .rank_process = getpid(),
                                       .gpu = helper->platform->gpu};
    return ask(helper, &request, block->shared.fd);
}

static void end_process(wb_helper *helper)
{
    wb_helper_process_hang_up(&helper->process);
    if (helper->shared) {
        helper->shared->requests++;
        wb_poller_wake(&helper->shared->asleep);
    }
    wb_helper_process_await_end(&helper->process);
    helper->has_process = false;
}

static wb_status use_own_context(wb_helper *helper)
{
#ifdef WB_CUDA
    helper->own_streams = calloc((size_t)helper->stream_count, sizeof *helper->own_streams);
    if (!helper->own_streams)
        return wb_fail_nomem("the proxy's streams");
    for (int i = 0; i < helper->stream_count; i++)
        WB_TRY(wb_cuda_stream_create((CUstream *)&helper->own_streams[i]));
    for (wb_host_block *block = helper->host_blocks; block; block = block->next)
        if (block->shared.base && block->shared.base != (char *)helper->shared) {
            WB_TRY(WB_CUDA_CALL(cuMemHostRegister, block->shared.base, block->shared.bytes,
                                CU_MEMHOSTREGISTER_DEVICEMAP));
            block->registered = true;
        }
#endif
    (void)helper;
    return WB_OK;
}

static void leave_own_context(wb_helper *helper)
{
#ifdef WB_CUDA
    for (int i = 0; helper->own_streams && i < helper->stream_count && helper->own_streams[i];
         i++) {
        wb_cuda.cuStreamSynchronize(helper->own_streams[i]);
        wb_cuda.cuStreamDestroy(helper->own_streams[i]);
    }
    for (wb_host_block *block = helper->host_blocks; block; block = block->next)
        if (block->registered)
            block->registered = wb_cuda.cuMemHostUnregister(block->shared.base) != CUDA_SUCCESS;
#endif
    free((void *)helper->own_streams);
    helper->own_streams = NULL;
}

static void warn_of_stalls(void)
{
    wb_warn_once(
        "the proxy copies in the program's CUDA context, where a call that waits for the GPU "
        "holds it up (WB_HELPER=0 hides this), since %s",
        wb_last_error());
}

wb_status wb_helper_open(wb_helper *helper, const wb_platform *platform, int numa_node, int streams,
                         bool wants_process)
{
    *helper = (wb_helper){.platform = platform, .numa_node = numa_node, .stream_count = streams};
    if (!wb_platform_is_gpu(platform))
        return WB_OK;
    helper->has_process = wants_process && start_process(helper) == WB_OK;
    if (helper->has_process)
        return WB_OK;
    if (wants_process) {
        wb_set_error("its helper process cannot start: %s", wb_last_error());
        warn_of_stalls();
        end_process(helper);
    }
    return use_own_context(helper);
}

wb_status wb_helper_prepare_own_context(wb_helper *helper)
{
    WB_TRY(wb_helper_status(helper));
    const wb_status status = use_own_context(helper);
    if (status != WB_OK)
        leave_own_context(helper);
    return status;
}

/* The process has made all its stores when it ends, so each stream keeps its order. */
wb_status wb_helper_do_without(wb_helper *helper, const char *reason)
{
    wb_set_error("its helper process cannot map a buffer: %s", reason);
    warn_of_stalls();
    end_process(helper);
    if (!helper->process.ended_well)
        helper->has_process = true; /* work may be lost, so the streams fail as after its death */
    return wb_helper_status(helper);
}

void wb_helper_close(wb_helper *helper)
{
    if (!helper->platform)
        return;
    end_process(helper);
    leave_own_context(helper);
    for (wb_host_block *block; (block = helper->host_blocks); free(block)) {
        helper->host_blocks = block->next;
        if (block->shared.base)
            wb_cpu_platform_ops.unmap(&block->shared);
        if (block->pinned)
            helper->platform->ops->free_pinned(block->pinned);
    }
}

wb_status wb_helper_allocate(wb_helper *helper, size_t bytes, void **memory)
{
    wb_host_block *block;
    WB_TRY(add_block(helper, bytes, helper->has_process, &block));
    *memory = block->pinned ? block->pinned : block->shared.base;
    const wb_helper_request request = {.kind = WB_HELPER_MAP_HOST,
                                       .tag = WB_HELPER_TAG_ENGINE,
                                       .address = (uint64_t)block->shared.base,
                                       .bytes = block->shared.bytes};
    return helper->has_process ? ask(helper, &request, block->shared.fd) : WB_OK;
}

wb_status wb_helper_share(wb_helper *helper, int tag, const wb_mapping *mapping,
                          const wb_piece *pieces, int count)
{
    for (int i = 0; i < count; i++)
        WB_TRY(ask(helper, &(wb_helper_request){.kind = WB_HELPER_PIECE, .piece = pieces[i]},
                   pieces[i].fd));
    const wb_helper_request request = {.kind = WB_HELPER_MAP_GPU,
                                       .tag = tag,
                                       .address = (uint64_t)mapping->base,
                                       .bytes = mapping->bytes};
    return ask(helper, &request, -1);
}

wb_status wb_helper_take_lease(wb_helper *helper, int tag, int fd, int number)
{
    return ask(helper,
               &(wb_helper_request){.kind = WB_HELPER_LEASE, .tag = tag, .lease_number = number},
               fd);
}

void wb_helper_forget(wb_helper *helper, int tag)
{
    const wb_outcome callers = wb_outcome_of(WB_ERR_SYSTEM);
    if (helper->has_process &&
        ask(helper, &(wb_helper_request){.kind = WB_HELPER_FORGET, .tag = tag}, -1) != WB_OK) {
        wb_helper_process_hang_up(&helper->process);
        wb_helper_process_await_end(&helper->process);
    }
    (void)wb_outcome_get(&callers);
}

wb_status wb_helper_status(const wb_helper *helper)
{
    if (!helper->has_process)
        return WB_OK;
    if (helper->shared->failed)
        return wb_fail(WB_ERR_SYSTEM, "%s", helper->shared->failure);
    return wb_helper_process_status(&helper->process);
}
