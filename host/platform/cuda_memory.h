/* The GPU platform's operations on device memory; wb_platform_ops says what each does. */
#ifndef WB_HOST_PLATFORM_CUDA_MEMORY_H
#define WB_HOST_PLATFORM_CUDA_MEMORY_H

#include "platform/platform.h"

wb_status wb_cuda_allocate(const wb_platform *platform, size_t bytes, wb_mapping *mapping);
wb_status wb_cuda_renew(const wb_platform *platform, wb_mapping *mapping);
wb_status wb_cuda_borrow(const wb_platform *platform, char *ptr, size_t bytes, wb_mapping *mapping);
wb_status wb_cuda_export_piece(const wb_platform *platform, const wb_mapping *mapping, size_t at,
                               wb_piece *piece);
wb_status wb_cuda_import(const wb_piece *pieces, int count, wb_mapping *mapping);
wb_status wb_cuda_grant(const wb_platform *platform, const wb_mapping *mapping);
void wb_cuda_unmap(const wb_mapping *mapping);

#endif
