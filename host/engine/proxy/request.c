#include "engine/proxy/request.h"

#include <endian.h>
#include <string.h>

#include <warpbell/impl/wqe.h>

typedef struct data_segment {
    uint32_t bytes, key;
    uint64_t address;
} data_segment;

typedef struct wqe_block {
    uint32_t opmod_index_opcode, qpn_segments, flags, immediate;
    uint64_t remote_address;
    uint32_t rkey, unused;
    union {
        data_segment data;
        struct {
            uint32_t bytes;
            unsigned char payload[12];
        } inlined;
        struct {
            uint64_t value, expected;
        } plain;
        struct {
            uint32_t addend, boundaries;
        } masked_add;
        struct {
            uint32_t value, expected;
            uint64_t masks;
        } masked_swap;
    };
    data_segment result; /* of an atomic */
} wqe_block;

static const wb_symmetric *find_buffer(const wb_proxy_buffer *buffers, uint32_t key,
                                       int *buffer_index)
{
    *buffer_index = (int)(key % WBI_MAX_BUFFERS);
    return buffers[*buffer_index].key == key ? buffers[*buffer_index].memory : NULL;
}

static bool fits(const wb_symmetric *memory, uint64_t offset, uint32_t bytes)
{
    return offset <= memory->bytes && bytes <= memory->bytes - offset;
}

static wb_syndrome decode_local(data_segment data, const wb_proxy_buffer *buffers,
                                wb_request *request)
{
    request->bytes = be32toh(data.bytes);
    request->local = (char *)be64toh(data.address);
    if (request->bytes == 0 || request->bytes > WBI_WQE_MAX_TRANSFER)
        return WB_SYNDROME_LOCAL_LENGTH;
    const wb_symmetric *memory = find_buffer(buffers, be32toh(data.key), &request->local_buffer);
    return memory &&
                   fits(memory, (uint64_t)request->local - (uint64_t)memory->local, request->bytes)
               ? WB_SYNDROME_NONE
               : WB_SYNDROME_LOCAL_PROTECTION;
}

/* An add whose result goes to the scratch buffer's sink need not fetch it. */
static wb_syndrome decode_atomic(const wqe_block *block, uint32_t opcode,
                                 const wb_proxy_buffer *buffers, wb_request *request)
{
    const bool to_sink = be32toh(block->result.key) % WBI_MAX_BUFFERS == WBI_SCRATCH_BUFFER;
    const wb_request_kind add = to_sink ? WB_REQUEST_ADD : WB_REQUEST_FETCH_ADD;
    if (opcode == WBI_WQE_FETCH_ADD)
        *request = (wb_request){add, 8, .value = be64toh(block->plain.value)};
    else if (opcode == WBI_WQE_COMPARE_SWAP)
        *request = (wb_request){WB_REQUEST_COMPARE_SWAP, 8, .value = be64toh(block->plain.value),
                                .expected = be64toh(block->plain.expected)};
    else if (opcode == WBI_WQE_MASKED_ADD32 && !block->masked_add.boundaries)
        *request = (wb_request){add, 4, .value = be32toh(block->masked_add.addend)};
    else if (opcode == WBI_WQE_MASKED_COMPARE_SWAP32 && block->masked_swap.masks == UINT64_MAX)
        *request =
            (wb_request){WB_REQUEST_COMPARE_SWAP, 4, .value = be32toh(block->masked_swap.value),
                         .expected = be32toh(block->masked_swap.expected)};
    else
        return WB_SYNDROME_BAD_WQE;
    if (request->kind == WB_REQUEST_ADD)
        return WB_SYNDROME_NONE;
    if (be32toh(block->result.bytes) != request->bytes ||
        be64toh(block->result.address) % request->bytes)
        return WB_SYNDROME_LOCAL_LENGTH;
    return decode_local(block->result, buffers, request);
}

static wb_syndrome decode_operands(const wqe_block *block, const wb_proxy_buffer *buffers,
                                   wb_request *request)
{
    const uint32_t opcode = be32toh(block->opmod_index_opcode) & 0xff0000ffu;
    const uint32_t segments = be32toh(block->qpn_segments) & 0xff;
    const uint32_t length = be32toh(block->inlined.bytes);
    if (opcode == WBI_WQE_WRITE && segments == 3 &&
        (length == (WBI_WQE_INLINE | 4) || length == (WBI_WQE_INLINE | 8))) {
        *request = (wb_request){.kind = WB_REQUEST_SET, .bytes = length & ~WBI_WQE_INLINE};
        memcpy(&request->value, block->inlined.payload, request->bytes);
        return WB_SYNDROME_NONE;
    }
    if ((opcode == WBI_WQE_WRITE || opcode == WBI_WQE_READ) && segments == 3) {
        *request =
            (wb_request){.kind = opcode == WBI_WQE_READ ? WB_REQUEST_READ : WB_REQUEST_WRITE};
        return decode_local(block->data, buffers, request);
    }
    return segments == 4 ? decode_atomic(block, opcode, buffers, request) : WB_SYNDROME_BAD_WQE;
}

/* A DUMP asks the adapter to read this rank's scratch buffer, which a READ from itself does too. */
static wb_syndrome decode_dump(const wqe_block *block, const wb_proxy_buffer *buffers, int peer,
                               wb_request *request)
{
    const wb_symmetric *scratch = buffers[WBI_SCRATCH_BUFFER].memory;
    if (!scratch || peer != scratch->rank || (be32toh(block->qpn_segments) & 0xff) != 2)
        return WB_SYNDROME_BAD_WQE;
    *request = (wb_request){.kind = WB_REQUEST_READ,
                            .bytes = sizeof(uint64_t),
                            .remote_buffer = WBI_SCRATCH_BUFFER,
                            .local_buffer = WBI_SCRATCH_BUFFER,
                            .remote_offset = WBI_SCRATCH_CONSTANT,
                            .local = scratch->local + WBI_SCRATCH_SINK,
                            .remote_key = buffers[WBI_SCRATCH_BUFFER].key,
                            .local_key = buffers[WBI_SCRATCH_BUFFER].key};
    return WB_SYNDROME_NONE;
}

wb_syndrome wb_request_decode(const char *wqe, uint32_t index, const wb_proxy_buffer *buffers,
                              int peer, wb_request *request)
{
    wqe_block block;
    memcpy(&block, wqe, sizeof block);
    if ((uint16_t)(be32toh(block.opmod_index_opcode) >> 8) != (uint16_t)index)
        return WB_SYNDROME_BAD_WQE;
    if ((be32toh(block.opmod_index_opcode) & 0xff0000ffu) == WBI_WQE_DUMP)
        return decode_dump(&block, buffers, peer, request);
    const wb_syndrome syndrome = decode_operands(&block, buffers, request);
    if (syndrome)
        return syndrome;
    const wb_symmetric *memory = find_buffer(buffers, be32toh(block.rkey), &request->remote_buffer);
    if (!memory)
        return WB_SYNDROME_REMOTE_ACCESS;
    request->remote_key = buffers[request->remote_buffer].key;
    request->local_key = buffers[request->local_buffer].key;
    request->remote_offset = be64toh(block.remote_address) - memory->copies[peer].address;
    if (!fits(memory, request->remote_offset, request->bytes))
        return WB_SYNDROME_REMOTE_ACCESS;
    return !wb_request_is_transfer(request) && request->remote_offset % request->bytes
               ? WB_SYNDROME_REMOTE_INVALID_REQUEST
               : WB_SYNDROME_NONE;
}

const wb_symmetric *wb_proxy_buffer_holding(const wb_proxy_buffer *buffers, uint32_t key,
                                            uint64_t offset, uint32_t bytes)
{
    int buffer_index;
    const wb_symmetric *memory = find_buffer(buffers, key, &buffer_index);
    return memory && fits(memory, offset, bytes) ? memory : NULL;
}

bool wb_request_merge(wb_request *request, const wb_request *next)
{
    if (!wb_request_is_transfer(request) || next->kind != request->kind ||
        next->local != request->local + request->bytes ||
        next->remote_offset != request->remote_offset + request->bytes ||
        next->local_buffer != request->local_buffer ||
        next->remote_buffer != request->remote_buffer ||
        next->bytes > WBI_WQE_MAX_TRANSFER - request->bytes)
        return false;
    request->bytes += next->bytes;
    return true;
}
