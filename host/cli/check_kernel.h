/* The kernel of `warpbell check`. A sender sets a signal to rising numbers, and the receiver
 * answers each with the same number. */
#ifndef WB_CLI_CHECK_KERNEL_H
#define WB_CLI_CHECK_KERNEL_H

#include "platform/builtin_kernel.h"

/* The buffer: an inbox, an outbox, a check_damage, and two signals for each peer. */
#define CHECK_BOX_BYTES ((size_t)1 << 20)
#define CHECK_DAMAGE_AT (2 * CHECK_BOX_BYTES)
#define CHECK_SIGNALS_AT(peer) (CHECK_DAMAGE_AT + (size_t)(1 + 2 * (peer)) * WB_SIGNAL_BYTES)

#define CHECK_PATTERNS 4 /* they take the first numbers */

typedef struct check_damage {
    uint64_t bytes; /* of the last message that was wrong, or 0 */
} check_damage;

typedef enum check_task {
    CHECK_NOTHING,
    CHECK_RECEIVE, /* runs until CHECK_FINISH, through all of the sender's kernels */
    CHECK_SEND_PATTERNS,
    CHECK_ROUND_TRIPS, /* `count` numbers */
    CHECK_STREAM,      /* `count` boxes, one number */
    CHECK_FINISH
} check_task;

typedef struct check_args {
    wb_ctx ctx;
    wb_buffer buffer;
    check_task task;
    int peer;
    uint64_t number; /* the last one used */
    uint64_t count;
} check_args;

#ifndef __CUDACC__
extern wb_builtin_kernel check_kernel;
#endif

#endif
