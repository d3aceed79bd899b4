/* Gives a ring's commands to a CUDA stream. */
#ifndef WB_HOST_HELPER_COMMANDS_H
#define WB_HOST_HELPER_COMMANDS_H

#include "platform/helper_protocol.h"

/* Starts the ring's next list, of which there must be one. */
wb_status commands_start_list(wb_helper_ring *ring, void *stream);

#endif
