/* The kernel behind wb_comm_flush. */
#ifndef WB_HOST_COMM_FLUSH_KERNEL_H
#define WB_HOST_COMM_FLUSH_KERNEL_H

#include "platform/builtin_kernel.h"

#ifndef __CUDACC__
extern wb_builtin_kernel wb_flush_kernel; /* takes a wb_ctx */
#endif

#endif
