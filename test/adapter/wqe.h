/* A WQE, taken out of a ring's snapshot, and what can be done with it. */
#ifndef WB_TEST_ADAPTER_WQE_H
#define WB_TEST_ADAPTER_WQE_H

#include "nic.h"

enum {
    NIC_OP_NOP = 0x00,
    NIC_OP_WRITE = 0x08,
    NIC_OP_READ = 0x10,
    NIC_OP_COMPARE_SWAP = 0x11,
    NIC_OP_FETCH_ADD = 0x12,
    NIC_OP_MASKED_COMPARE_SWAP = 0x14,
    NIC_OP_MASKED_ADD = 0x15,
    NIC_OP_DUMP = 0x23,
};

enum {
    NIC_SYNDROME_LOCAL_LENGTH = 0x01,
    NIC_SYNDROME_BAD_WQE = 0x02,
    NIC_SYNDROME_LOCAL_PROTECTION = 0x04,
    NIC_SYNDROME_FLUSHED = 0x05,
    NIC_SYNDROME_INVALID_REQUEST = 0x12,
    NIC_SYNDROME_REMOTE_ACCESS = 0x13,
    NIC_SYNDROME_RETRIES_EXHAUSTED = 0x15,
};

enum { NIC_FENCE = 0x40, NIC_FENCE_STRONG = 0x60, NIC_FENCE_LAST = 0x80, NIC_MAX_SEGMENTS = 61 };

typedef struct nic_segment {
    uint64_t address, bytes;
    uint32_t lkey;
} nic_segment;

typedef struct nic_wqe {
    uint8_t opcode, fence;
    bool signalled;
    unsigned blocks;
    uint64_t remote_address;
    uint32_t rkey;
    uint64_t bytes;             /* of the payload, or of an atomic's operand */
    const uint8_t *inline_data; /* or NULL */
    const uint8_t *operands;    /* of an atomic, or NULL */
    unsigned segment_count;
    nic_segment segments[NIC_MAX_SEGMENTS];
    uint8_t raw[NIC_MAX_WQE_BYTES];
} nic_wqe;

/* wqe.c */
unsigned nic_blocks_of(const uint8_t *control);
bool nic_is_signalled(const uint8_t *control);
void nic_copy_wqe(const nic_qp *qp, uint64_t index, nic_wqe *wqe); /* sets the first four fields */
bool nic_decode_wqe(const nic_qp *qp, uint64_t index, nic_wqe *wqe); /* traps if malformed */
uint64_t nic_apply_atomic(const nic_wqe *wqe, uint64_t old_value);

/* execute.c: a failure is left in the operation's syndrome. */
bool nic_try_to_start(nic_qp *qp, const nic_wqe *wqe, nic_operation *operation);
void nic_take_response(nic_qp *qp, const nic_wqe *wqe, nic_operation *operation);

#endif
