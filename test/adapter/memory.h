/* The adapters' access to host and GPU memory, under the model's lock. Writes land in call order.
 * GPU accesses are batched: what a read brings is valid only after nic_memory_sync(). */
#ifndef WB_TEST_ADAPTER_MEMORY_H
#define WB_TEST_ADAPTER_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct nic_span {
    uint64_t address, bytes;
    bool on_gpu;
} nic_span;

static inline nic_span nic_slice(nic_span span, uint64_t offset, uint64_t bytes)
{
    return (nic_span){span.address + offset, bytes, span.on_gpu};
}

static inline bool nic_fits(nic_span span, uint64_t offset, uint64_t bytes)
{
    return offset <= span.bytes && bytes <= span.bytes - offset;
}

static inline bool nic_overlap(nic_span a, nic_span b)
{
    return a.address < b.address + b.bytes && b.address < a.address + a.bytes;
}

static inline bool nic_is_word(nic_span span)
{
    return (span.bytes == 4 || span.bytes == 8) && span.address % span.bytes == 0;
}

static inline uint64_t nic_load_be(const uint8_t *from, size_t bytes)
{
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++)
        value = value << 8 | from[i];
    return value;
}

static inline void nic_store_be(uint8_t *to, size_t bytes, uint64_t value)
{
    for (size_t i = bytes; i-- > 0; value >>= 8)
        to[i] = (uint8_t)value;
}

/* An aligned word of 4 or 8 bytes is one acquire load or one release store. */
void nic_memory_read(void *to, nic_span from);
void nic_memory_write(nic_span to, const void *from);
void nic_memory_copy(nic_span to, nic_span from);
void nic_memory_sync(void);

#endif
