#include "helper/ranges.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory/loan.h"
#include "platform/cuda_driver.h"
#include "platform/cuda_memory.h"

typedef struct held_lease {
    void *lease;
    int tag;
} held_lease;

/* By their address in the rank. Two overlap where buffers lie in one allocation. */
static helper_range *ranges;
static held_lease *leases;
static wb_piece *pieces;
static size_t range_count, lease_count, piece_count;

/* Makes room for one more. */
static wb_status grow(void *array, size_t count, size_t element_bytes)
{
    void *grown = realloc(*(void **)array, (count + 1) * element_bytes);
    if (!grown)
        return wb_fail_nomem("the helper's mappings");
    *(void **)array = grown;
    return WB_OK;
}

static size_t count_up_to(uint64_t address)
{
    size_t low = 0, high = range_count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (ranges[middle].in_rank <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const helper_range *ranges_find(uint64_t address, size_t bytes)
{
    for (size_t i = count_up_to(address); i--;)
        if (address + bytes <= ranges[i].in_rank + ranges[i].here.bytes)
            return &ranges[i];
    return NULL;
}

static void insert(helper_range range)
{
    const size_t at = count_up_to(range.in_rank);
    memmove(&ranges[at + 1], &ranges[at], (range_count++ - at) * sizeof *ranges);
    ranges[at] = range;
}

static wb_status add_piece(wb_piece piece, int *fd)
{
    WB_TRY(grow(&pieces, piece_count, sizeof *pieces));
    if (piece.kind == WB_PIECE_FD && *fd < 0)
        return wb_fail_errno(EMFILE, "each of its pieces takes a descriptor");
    piece.fd = *fd;
    *fd = -1;
    pieces[piece_count++] = piece;
    return WB_OK;
}

static void drop_pieces(void)
{
    while (piece_count)
        if (pieces[--piece_count].fd >= 0)
            close(pieces[piece_count].fd);
}

static wb_status map_gpu(const wb_helper_request *request, int device)
{
    helper_range range = {.in_rank = request->address, .on_gpu = true, .tag = request->tag};
    WB_TRY(grow(&ranges, range_count, sizeof *ranges));
    WB_TRY(wb_cuda_import(pieces, (int)piece_count, &range.here));
    insert(range);
    return wb_cuda_grant(&(wb_platform){.device = device}, &range.here);
}

static wb_status map_host(const wb_helper_request *request, int fd)
{
    WB_TRY(grow(&ranges, range_count, sizeof *ranges));
    char *base = mmap(NULL, request->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return wb_fail_errno(errno, "cannot map the proxy's memory");
    insert((helper_range){
        request->address, {WB_MAPPING_OURS, base, request->bytes, -1}, false, request->tag});
    return WB_CUDA_CALL(cuMemHostRegister, base, request->bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
}

static wb_status take_lease(const wb_helper_request *request, int fd)
{
    WB_TRY(grow(&leases, lease_count, sizeof *leases));
    WB_TRY(wb_lease_take(fd, request->lease_number, &leases[lease_count].lease));
    leases[lease_count++].tag = request->tag;
    return WB_OK;
}

/* Host memory has the engine's tag, and so goes with the process. */
static void forget(int tag, bool all)
{
    size_t kept = 0;
    for (size_t i = 0; i < range_count; i++)
        if (ranges[i].on_gpu && (all || ranges[i].tag == tag))
            wb_cuda_unmap(&ranges[i].here);
        else
            ranges[kept++] = ranges[i];
    range_count = kept;
    kept = 0;
    for (size_t i = 0; i < lease_count; i++)
        if (all || leases[i].tag == tag)
            wb_lease_drop(leases[i].lease);
        else
            leases[kept++] = leases[i];
    lease_count = kept;
}

void ranges_forget_all(void)
{
    forget(0, true);
}

wb_status ranges_serve(const wb_helper_request *request, int fd, int device)
{
    wb_status status = WB_OK;
    if (request->kind == WB_HELPER_PIECE)
        status = add_piece(request->piece, &fd);
    else if (request->kind == WB_HELPER_LEASE)
        status = take_lease(request, fd);
    else if (request->kind == WB_HELPER_MAP_GPU)
        status = map_gpu(request, device);
    else if (request->kind == WB_HELPER_MAP_HOST)
        status = map_host(request, fd);
    else
        forget(request->tag, false);
    if (status != WB_OK || request->kind != WB_HELPER_PIECE)
        drop_pieces();
    if (fd >= 0)
        close(fd);
    return status;
}
