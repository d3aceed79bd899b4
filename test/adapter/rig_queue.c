/* The rig's data path: building, posting and awaiting WQEs. */
#include <sched.h>
#include <string.h>
#include <time.h>

#include "rig.h"

enum { NOT_WRITTEN = 15 };

static rig_wqe control(uint8_t opcode, uint8_t units)
{
    return (rig_wqe){.bytes = {[3] = opcode, [7] = units, [11] = RIG_SIGNALLED}};
}

static rig_wqe addressed(uint8_t opcode, uint8_t units, const rig_end *peer, size_t remote)
{
    rig_wqe wqe = control(opcode, units);
    rig_store(wqe.bytes + 16, 8, (uintptr_t)peer->data + remote);
    rig_store(wqe.bytes + 24, 4, peer->mr->rkey);
    return wqe;
}

/* The data segment is the WQE's last. */
static rig_wqe with_data(rig_wqe wqe, const rig_end *end, size_t local, uint32_t bytes)
{
    uint8_t *segment = wqe.bytes + 16 * (size_t)(wqe.bytes[7] - 1);
    rig_store(segment, 4, bytes);
    rig_store(segment + 4, 4, end->mr->lkey);
    rig_store(segment + 8, 8, (uintptr_t)end->data + local);
    return wqe;
}

rig_wqe rig_nop(void)
{
    return control(MLX5_OPCODE_NOP, 1);
}

rig_wqe rig_dump(const rig_end *end)
{
    return with_data(control(0x23, 2), end, 0, 1);
}

rig_wqe rig_write(const rig_end *end, size_t local, const rig_end *peer, size_t remote,
                  uint32_t bytes)
{
    return with_data(addressed(MLX5_OPCODE_RDMA_WRITE, 3, peer, remote), end, local, bytes);
}

rig_wqe rig_read(const rig_end *end, size_t local, const rig_end *peer, size_t remote,
                 uint32_t bytes)
{
    return with_data(addressed(MLX5_OPCODE_RDMA_READ, 3, peer, remote), end, local, bytes);
}

rig_wqe rig_write_inline(const rig_end *peer, size_t remote, const void *payload, uint32_t bytes)
{
    rig_wqe wqe = addressed(MLX5_OPCODE_RDMA_WRITE, bytes <= 12 ? 3 : 4, peer, remote);
    rig_store(wqe.bytes + 32, 4, MLX5_INLINE_SEG | bytes);
    memcpy(wqe.bytes + 36, payload, bytes);
    return wqe;
}

rig_wqe rig_fetch_add(const rig_end *end, size_t result, const rig_end *peer, size_t remote,
                      uint64_t addend)
{
    rig_wqe wqe = addressed(MLX5_OPCODE_ATOMIC_FA, 4, peer, remote);
    rig_store(wqe.bytes + 32, 8, addend);
    return with_data(wqe, end, result, 8);
}

rig_wqe rig_masked_add32(const rig_end *end, size_t result, const rig_end *peer, size_t remote,
                         uint32_t addend)
{
    rig_wqe wqe = addressed(MLX5_OPCODE_ATOMIC_MASKED_FA, 4, peer, remote);
    wqe.bytes[0] = 0x08;
    rig_store(wqe.bytes + 32, 4, addend);
    return with_data(wqe, end, result, 4);
}

rig_wqe rig_with_flags(rig_wqe wqe, uint8_t flags)
{
    wqe.bytes[11] = flags;
    return wqe;
}

static uint8_t *place_block(rig_end *end, const rig_wqe *block)
{
    uint8_t *slot = end->queues + RIG_RING + end->posted++ % RIG_DEPTH * sizeof *block;
    return memcpy(slot, block->bytes, sizeof *block);
}

uint8_t *rig_place(rig_end *end, rig_wqe wqe)
{
    rig_store(wqe.bytes + 1, 2, end->posted);
    rig_store(wqe.bytes + 4, 3, end->qpn);
    end->last_wqe = end->posted;
    return place_block(end, &wqe);
}

void rig_place_long(rig_end *end, const rig_wqe *blocks, size_t count)
{
    rig_place(end, blocks[0]);
    for (size_t i = 1; i < count; i++)
        place_block(end, &blocks[i]);
}

void rig_write_dbrec(rig_end *end, uint64_t index)
{
    uint32_t *word = (uint32_t *)(end->queues + RIG_DBREC + 4);
    __atomic_store_n(word, htobe32(index & 0xffff), __ATOMIC_RELEASE);
}

void rig_ring(rig_end *end, uint64_t index)
{
    uint64_t doorbell = (index & 0xffff) << 40 | (uint64_t)end->qpn << 8;
    __atomic_store_n((uint64_t *)end->uar->reg_addr, htobe64(doorbell), __ATOMIC_RELEASE);
}

void rig_post(rig_end *end, rig_wqe wqe)
{
    rig_place(end, wqe);
    rig_write_dbrec(end, end->posted);
    rig_ring(end, end->posted);
}

int64_t rig_now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static uint32_t cqe_word(const rig_end *end, size_t byte)
{
    const uint32_t *word = (const uint32_t *)(end->queues + RIG_CQ + byte);
    return be32toh(__atomic_load_n(word, __ATOMIC_ACQUIRE));
}

int rig_wait(rig_end *end, int timeout_ms)
{
    for (int64_t deadline = rig_now_ms() + timeout_ms; rig_now_ms() <= deadline; sched_yield()) {
        uint32_t last = cqe_word(end, 60), opcode = last >> 4 & 0xf;
        if (opcode != NOT_WRITTEN && last >> 16 == (uint16_t)end->last_wqe)
            return opcode == 0 ? 0 : (int)(cqe_word(end, 52) & 0xff);
    }
    return RIG_TIMED_OUT;
}

int rig_run(rig_end *end, rig_wqe wqe)
{
    rig_post(end, wqe);
    return rig_wait(end, RIG_TIMEOUT_MS);
}
