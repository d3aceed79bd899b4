/* mlx5 work requests and completions. Every WQE here fits one 64-byte block. */
#ifndef WARPBELL_IMPL_WQE_H
#define WARPBELL_IMPL_WQE_H

#include "primitives.h"

#define WBI_WQE_BYTES 64
#define WBI_WQE_MAX_TRANSFER ((uint32_t)1 << 30)
#define WBI_WQE_INLINE 0x80000000u

enum {
    WBI_WQE_WRITE = 0x08,
    WBI_WQE_READ = 0x10,
    WBI_WQE_COMPARE_SWAP = 0x11,
    WBI_WQE_FETCH_ADD = 0x12,
    WBI_WQE_DUMP = 0x23,
    /* With their modifiers. Their results are big-endian on every adapter. */
    WBI_WQE_MASKED_COMPARE_SWAP32 = 0x08000014,
    WBI_WQE_MASKED_ADD32 = 0x08000015
};

enum { WBI_WQE_SIGNALLED = 0x08, WBI_WQE_AFTER_READS = 0x40, WBI_WQE_STRONG_ORDER = 0x60 };

/* Bytes 60-63 of the CQE are read as one word, so that counter and opcode belong together. */
enum { WBI_CQE_BYTES = 64, WBI_CQE_SYNDROME_WORD = 52, WBI_CQE_COUNTER_WORD = 60 };
enum { WBI_CQE_REQUESTER_ERROR = 13, WBI_CQE_RESPONDER_ERROR = 14 };

/* A block of the ring, and what its control segment says about it. */
typedef struct wbi_wqe_slot {
    char *block;
    uint32_t index, qpn, flags;
} wbi_wqe_slot;

typedef struct wbi_keyed_address {
    uint64_t address;
    uint32_t key; /* big-endian */
} wbi_keyed_address;

WB_DEVICE_FN void wbi_wqe_segment(char *block, int nth, uint32_t x, uint32_t y, uint32_t z,
                                  uint32_t w)
{
    const wbi_quad quad = {x, y, z, w};
    wbi_store_quad(block + 16 * nth, quad);
}

WB_DEVICE_FN uint32_t wbi_big_endian_high(uint64_t value)
{
    return wbi_big_endian((uint32_t)(value >> 32));
}

WB_DEVICE_FN uint32_t wbi_big_endian_low(uint64_t value)
{
    return wbi_big_endian((uint32_t)value);
}

WB_DEVICE_FN void wbi_wqe_control(wbi_wqe_slot slot, uint32_t opcode, uint32_t segments)
{
    wbi_wqe_segment(slot.block, 0, wbi_big_endian((slot.index & 0xffff) << 8 | opcode),
                    wbi_big_endian(slot.qpn << 8 | segments), slot.flags << 24, 0);
}

WB_DEVICE_FN void wbi_wqe_remote(char *block, wbi_keyed_address remote)
{
    wbi_wqe_segment(block, 1, wbi_big_endian_high(remote.address),
                    wbi_big_endian_low(remote.address), remote.key, 0);
}

WB_DEVICE_FN void wbi_wqe_data(char *block, int nth, wbi_keyed_address local, uint32_t bytes)
{
    wbi_wqe_segment(block, nth, wbi_big_endian(bytes), local.key,
                    wbi_big_endian_high(local.address), wbi_big_endian_low(local.address));
}

/* A WRITE or a READ. `bytes` is never 0, which would mean 2 GiB. */
WB_DEVICE_FN void wbi_wqe_transfer(wbi_wqe_slot slot, uint32_t opcode, wbi_keyed_address remote,
                                   wbi_keyed_address local, uint32_t bytes)
{
    wbi_wqe_control(slot, opcode, 3);
    wbi_wqe_remote(slot.block, remote);
    wbi_wqe_data(slot.block, 2, local, bytes);
}

/* The low 4 or 8 bytes of `value`. */
WB_DEVICE_FN void wbi_wqe_inline_write(wbi_wqe_slot slot, wbi_keyed_address remote, uint64_t value,
                                       uint32_t bytes)
{
    wbi_wqe_control(slot, WBI_WQE_WRITE, 3);
    wbi_wqe_remote(slot.block, remote);
    wbi_wqe_segment(slot.block, 2, wbi_big_endian(WBI_WQE_INLINE | bytes), (uint32_t)value,
                    (uint32_t)(value >> 32), 0);
}

/* Every atomic returns the old value, so it needs a sink even when nobody wants it. */
WB_DEVICE_FN void wbi_wqe_fetch_add(wbi_wqe_slot slot, wbi_keyed_address remote, uint64_t value,
                                    wbi_keyed_address sink)
{
    wbi_wqe_control(slot, WBI_WQE_FETCH_ADD, 4);
    wbi_wqe_remote(slot.block, remote);
    wbi_wqe_segment(slot.block, 2, wbi_big_endian_high(value), wbi_big_endian_low(value), 0, 0);
    wbi_wqe_data(slot.block, 3, sink, 8);
}

/* A masked add can cut a word into fields. With no field boundary, it is a plain 32-bit add. */
WB_DEVICE_FN void wbi_wqe_masked_add32(wbi_wqe_slot slot, wbi_keyed_address remote, uint32_t value,
                                       wbi_keyed_address sink)
{
    wbi_wqe_control(slot, WBI_WQE_MASKED_ADD32, 4);
    wbi_wqe_remote(slot.block, remote);
    wbi_wqe_segment(slot.block, 2, wbi_big_endian(value), 0, 0, 0);
    wbi_wqe_data(slot.block, 3, sink, 4);
}

WB_DEVICE_FN void wbi_wqe_compare_swap(wbi_wqe_slot slot, wbi_keyed_address remote,
                                       uint64_t expected, uint64_t value, wbi_keyed_address result)
{
    wbi_wqe_control(slot, WBI_WQE_COMPARE_SWAP, 4);
    wbi_wqe_remote(slot.block, remote);
    wbi_wqe_segment(slot.block, 2, wbi_big_endian_high(value), wbi_big_endian_low(value),
                    wbi_big_endian_high(expected), wbi_big_endian_low(expected));
    wbi_wqe_data(slot.block, 3, result, 8);
}

/* The masks say which bits to write and which to compare: all of them. */
WB_DEVICE_FN void wbi_wqe_masked_compare_swap32(wbi_wqe_slot slot, wbi_keyed_address remote,
                                                uint32_t expected, uint32_t value,
                                                wbi_keyed_address result)
{
    wbi_wqe_control(slot, WBI_WQE_MASKED_COMPARE_SWAP32, 4);
    wbi_wqe_remote(slot.block, remote);
    wbi_wqe_segment(slot.block, 2, wbi_big_endian(value), wbi_big_endian(expected), ~0u, ~0u);
    wbi_wqe_data(slot.block, 3, result, 4);
}

/* Makes the adapter read one byte of local memory, and nothing else. */
WB_DEVICE_FN void wbi_wqe_dump(wbi_wqe_slot slot, wbi_keyed_address local)
{
    wbi_wqe_control(slot, WBI_WQE_DUMP, 2);
    wbi_wqe_data(slot.block, 1, local, 1);
}

/* `producer` is the index after the last WQE to run. */
WB_DEVICE_FN uint32_t wbi_dbrec_value(uint32_t producer)
{
    return wbi_big_endian(producer & 0xffff);
}

WB_DEVICE_FN uint64_t wbi_doorbell_value(uint32_t producer, uint32_t qpn)
{
    return (uint64_t)wbi_big_endian(qpn << 8) << 32 | wbi_big_endian((producer & 0xffff) << 8);
}

/* The low 16 bits of the last completed index. */
WB_DEVICE_FN uint32_t wbi_cqe_counter(uint32_t counter_word)
{
    return wbi_big_endian(counter_word) >> 16;
}

WB_DEVICE_FN bool wbi_cqe_failed(uint32_t counter_word)
{
    const uint32_t opcode = counter_word >> 28;
    return opcode == WBI_CQE_REQUESTER_ERROR || opcode == WBI_CQE_RESPONDER_ERROR;
}

#endif
