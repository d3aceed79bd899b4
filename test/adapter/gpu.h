/* GPU memory, reached by copies on one stream while kernels spin. */
#ifndef WB_TEST_ADAPTER_GPU_H
#define WB_TEST_ADAPTER_GPU_H

#include "memory.h"

/* These two may wait for the device, so call them without the model's lock. */
bool nic_gpu_owns(uint64_t address);
void nic_gpu_release(void);

/* These need the lock, and a nic_gpu_sync() by the same thread before it is given up. */
void nic_gpu_read(void *to, nic_span from);
void nic_gpu_write(nic_span to, const void *from);
void nic_gpu_copy(nic_span to, nic_span from);
void nic_gpu_sync(void);

#endif
