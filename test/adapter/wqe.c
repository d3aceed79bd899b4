/* Decodes WQEs and checks their form (rules 14 and 16). */
#include "wqe.h"

#include <string.h>

enum { UNIT = 16, SIGNALLED = 0x08, FENCE_BITS = 0xe0, MASKED_32 = 0x08, MASKED_64 = 0x09 };

static const uint32_t inline_bit = UINT32_C(1) << 31;

static unsigned units_of(const nic_wqe *wqe)
{
    return wqe->raw[7] & 0x3f;
}

unsigned nic_blocks_of(const uint8_t *control)
{
    unsigned units = control[7] & 0x3f;
    return units > 4 ? (units + 3) / 4 : 1;
}

bool nic_is_signalled(const uint8_t *control)
{
    return control[11] & SIGNALLED;
}

static void copy_block(const nic_qp *qp, uint64_t index, uint8_t *to)
{
    memcpy(to, qp->snapshot + index % qp->depth * NIC_BLOCK_BYTES, NIC_BLOCK_BYTES);
}

void nic_copy_wqe(const nic_qp *qp, uint64_t index, nic_wqe *wqe)
{
    copy_block(qp, index, wqe->raw);
    wqe->opcode = wqe->raw[3];
    wqe->fence = wqe->raw[11] & FENCE_BITS;
    wqe->signalled = nic_is_signalled(wqe->raw);
    wqe->blocks = nic_blocks_of(wqe->raw);
    for (size_t block = 1; block < wqe->blocks; block++)
        copy_block(qp, index + block, wqe->raw + block * NIC_BLOCK_BYTES);
}

static const char *decode_segments(nic_wqe *wqe, size_t first_unit)
{
    for (size_t unit = first_unit; unit < units_of(wqe); unit++) {
        const uint8_t *at = wqe->raw + unit * UNIT;
        uint64_t count = nic_load_be(at, 4);
        if (count & inline_bit)
            return "inline data is allowed only as the whole payload of a WRITE";
        nic_segment *segment = &wqe->segments[wqe->segment_count++];
        segment->bytes = count == 0 ? UINT64_C(1) << 31 : count;
        segment->lkey = (uint32_t)nic_load_be(at + 4, 4);
        segment->address = nic_load_be(at + 8, 8);
        wqe->bytes += segment->bytes;
    }
    return NULL;
}

static const char *decode_transfer(nic_wqe *wqe)
{
    uint64_t count = nic_load_be(wqe->raw + 2 * UNIT, 4);
    if (units_of(wqe) < 2)
        return "ds leaves no room for the remote address";
    if (wqe->opcode != NIC_OP_WRITE || units_of(wqe) == 2 || !(count & inline_bit))
        return decode_segments(wqe, 2);
    wqe->bytes = count - inline_bit;
    wqe->inline_data = wqe->raw + 2 * UNIT + 4;
    if (units_of(wqe) != 2 + (wqe->bytes + 4 + UNIT - 1) / UNIT)
        return "ds does not match the inline length";
    return NULL;
}

static const char *decode_atomic(nic_wqe *wqe, unsigned operand_bytes, unsigned units)
{
    if (units_of(wqe) != units)
        return "ds does not match the atomic";
    const char *fault = decode_segments(wqe, units - 1);
    wqe->operands = wqe->raw + 2 * UNIT;
    wqe->bytes = operand_bytes;
    return fault;
}

static const char *decode_masked_atomic(const nic_qp *qp, nic_wqe *wqe)
{
    uint8_t opmod = wqe->raw[0];
    if (qp->object.adapter->profile.no_masked_atomics)
        return "this adapter has no masked atomics";
    if (opmod != MASKED_32 && opmod != MASKED_64)
        return "opmod names no operand size";
    bool is_long = opmod == MASKED_64 && wqe->opcode == NIC_OP_MASKED_COMPARE_SWAP;
    return decode_atomic(wqe, opmod == MASKED_32 ? 4 : 8, is_long ? 5 : 4);
}

static const char *decode(const nic_qp *qp, uint64_t index, nic_wqe *wqe)
{
    wqe->remote_address = nic_load_be(wqe->raw + UNIT, 8);
    wqe->rkey = (uint32_t)nic_load_be(wqe->raw + UNIT + 8, 4);
    wqe->bytes = wqe->segment_count = 0;
    wqe->inline_data = wqe->operands = NULL;
    if (nic_load_be(wqe->raw + 1, 2) != (uint16_t)index)
        return "its index is not its block's: it is unwritten, or left from an earlier lap";
    if (nic_load_be(wqe->raw + 4, 3) != qp->object.id)
        return "its qpn is not the QP's";
    if (wqe->fence > NIC_FENCE_LAST)
        return "fence modes are combined";
    if (wqe->opcode == NIC_OP_MASKED_ADD || wqe->opcode == NIC_OP_MASKED_COMPARE_SWAP)
        return decode_masked_atomic(qp, wqe);
    if (wqe->raw[0] != 0)
        return "opmod is not 0";
    switch (wqe->opcode) {
    case NIC_OP_NOP:
        return units_of(wqe) == 1 || units_of(wqe) == 2 ? NULL : "ds does not match a NOP";
    case NIC_OP_DUMP:
        return units_of(wqe) == 2 ? decode_segments(wqe, 1) : "ds does not match a DUMP";
    case NIC_OP_WRITE:
    case NIC_OP_READ:
        return decode_transfer(wqe);
    case NIC_OP_COMPARE_SWAP:
    case NIC_OP_FETCH_ADD:
        return decode_atomic(wqe, 8, 4);
    default:
        return "the opcode is unknown, or needs a receive queue";
    }
}

bool nic_decode_wqe(const nic_qp *qp, uint64_t index, nic_wqe *wqe)
{
    const char *fault = decode(qp, index, wqe);
    if (fault)
        nic_trap(14, "WQE %u of QP 0x%x (opcode 0x%02x): %s", (uint16_t)index, qp->object.id,
                 wqe->opcode, fault);
    return !fault;
}

static uint64_t operand(const nic_wqe *wqe, size_t number)
{
    return nic_load_be(wqe->operands + number * wqe->bytes, wqe->bytes);
}

uint64_t nic_apply_atomic(const nic_wqe *wqe, uint64_t old_value)
{
    uint64_t first = operand(wqe, 0), second = operand(wqe, 1);
    switch (wqe->opcode) {
    case NIC_OP_FETCH_ADD:
        return old_value + first;
    case NIC_OP_COMPARE_SWAP:
        return old_value == second ? first : old_value;
    case NIC_OP_MASKED_ADD: /* no carry leaves a bit that is set in `second` */
        return ((old_value & ~second) + (first & ~second)) ^ ((old_value ^ first) & second);
    default:
        if ((old_value ^ second) & operand(wqe, 3))
            return old_value;
        return (old_value & ~operand(wqe, 2)) | (first & operand(wqe, 2));
    }
}
