/* The kernel behind wb_comm_flush. */
#ifndef WB_HOST_FLUSH_PROGRAM_H
#define WB_HOST_FLUSH_PROGRAM_H

#include "program.h"

#ifndef __CUDACC__
extern wb_program wb_flush_program; /* takes a wb_ctx */
#endif

#endif
