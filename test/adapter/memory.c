#include "memory.h"

#include <string.h>

#include "gpu.h"

static void read_host(void *to, nic_span from)
{
    if (!nic_is_word(from)) {
        memcpy(to, (const void *)from.address, from.bytes);
    } else if (from.bytes == 4) {
        uint32_t word = __atomic_load_n((const uint32_t *)from.address, __ATOMIC_ACQUIRE);
        memcpy(to, &word, sizeof word);
    } else {
        uint64_t word = __atomic_load_n((const uint64_t *)from.address, __ATOMIC_ACQUIRE);
        memcpy(to, &word, sizeof word);
    }
}

static void write_host(nic_span to, const void *from)
{
    nic_gpu_sync(); /* or this would overtake queued writes to the GPU */
    if (!nic_is_word(to)) {
        memmove((void *)to.address, from, to.bytes);
    } else if (to.bytes == 4) {
        uint32_t word;
        memcpy(&word, from, sizeof word);
        __atomic_store_n((uint32_t *)to.address, word, __ATOMIC_RELEASE);
    } else {
        uint64_t word;
        memcpy(&word, from, sizeof word);
        __atomic_store_n((uint64_t *)to.address, word, __ATOMIC_RELEASE);
    }
}

void nic_memory_read(void *to, nic_span from)
{
    if (from.on_gpu)
        nic_gpu_read(to, from);
    else
        read_host(to, from);
}

void nic_memory_write(nic_span to, const void *from)
{
    if (to.on_gpu)
        nic_gpu_write(to, from);
    else
        write_host(to, from);
}

void nic_memory_copy(nic_span to, nic_span from)
{
    if (to.on_gpu && from.on_gpu) {
        nic_gpu_copy(to, from);
    } else if (nic_is_word(to) || nic_is_word(from)) {
        uint64_t word;
        nic_memory_read(&word, from);
        if (from.on_gpu)
            nic_gpu_sync();
        nic_memory_write(to, &word);
    } else if (from.on_gpu) {
        nic_gpu_read((void *)to.address, from);
        nic_gpu_sync();
    } else {
        nic_memory_write(to, (const void *)from.address);
    }
}

void nic_memory_sync(void)
{
    nic_gpu_sync();
}
