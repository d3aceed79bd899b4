#include "helper/commands.h"

#include <inttypes.h>

#include "helper/ranges.h"
#include "platform/copy_list.h"
#include "platform/cuda_driver.h"

/* The driver gives shorter copies to the GPU's compute engine, and there they wait 2 ms for the
 * program's time slice to end. A copy of two rows goes to a copy engine, which has no such wait. */
enum { SHORTEST_PLAIN_COPY = 32 << 10 };

typedef struct place {
    char *address;
    bool on_gpu;
} place;

static wb_status translate(uint64_t address, size_t bytes, place *found)
{
    const helper_range *range = ranges_find(address, bytes);
    if (!range)
        return wb_fail(WB_ERR_SYSTEM, "the helper has no %zu bytes at 0x%" PRIx64, bytes, address);
    *found = (place){range->here.base + (address - range->in_rank), range->on_gpu};
    return WB_OK;
}

static wb_status copy_two_rows(const char *to, const char *from, size_t row_bytes, void *stream)
{
    const CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                .srcDevice = (CUdeviceptr)from,
                                .srcPitch = row_bytes,
                                .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                .dstDevice = (CUdeviceptr)to,
                                .dstPitch = row_bytes,
                                .WidthInBytes = row_bytes,
                                .Height = 2};
    return WB_CUDA_CALL(cuMemcpy2DAsync, &rows, stream);
}

static wb_status start_copy(const wb_helper_command *command, wb_copy_list *plain, void *stream)
{
    const size_t bytes = command->bytes;
    place to, from;
    WB_TRY(translate(command->to, bytes, &to));
    WB_TRY(translate(command->from, bytes, &from));
    if (!to.on_gpu || bytes < 2 || bytes >= SHORTEST_PLAIN_COPY) {
        wb_copy_list_add(plain, to.address, from.address, bytes);
        return WB_OK;
    }
    WB_TRY(copy_two_rows(to.address, from.address, bytes / 2, stream));
    return bytes % 2 ? copy_two_rows(to.address + bytes - 2, from.address + bytes - 2, 1, stream)
                     : WB_OK;
}

wb_status commands_start_list(wb_helper_ring *ring, void *stream)
{
    wb_copy_list plain;
    wb_store stores[WB_COPY_LIST_LENGTH + 1];
    size_t store_count = plain.count = 0;
    uint64_t next = ring->taken;
    for (bool more = true; more;) {
        const wb_helper_command *command = &ring->commands[next++ % WB_HELPER_RING_COMMANDS];
        place word;
        if (command->is_store) {
            WB_TRY(translate(command->to, command->bytes, &word));
            stores[store_count++] = (wb_store){word.address, command->value, command->bytes};
        } else {
            WB_TRY(start_copy(command, &plain, stream));
        }
        more = !command->ends_list;
    }
    ring->taken = next;
    return store_count ? wb_gpu_store(stream, stores, store_count) : wb_gpu_copy(stream, &plain);
}
