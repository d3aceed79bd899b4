/* The host that the stand-in CUDA driver and NVML show: 8 GPUs, shaped by variables that a rank
 * sets before its first call, and that its helper process inherits.
 *
 *   CUDA_VISIBLE_DEVICES  one GPU's number, or unset for all
 *   STAND_IN_CGROUP       the one GPU that the process may open
 *   STAND_IN_HOST         the host's number
 *   STAND_IN_LINK         a stand_in_link
 *   STAND_IN_DOMAIN       the number of the NVLink domain that joins hosts
 *   STAND_IN_IMEX         the process's IMEX channel
 *   STAND_IN_MIG          the GPUs are instances of one card
 *   STAND_IN_NO_NVML      NVML does not start
 *   STAND_IN_EXCLUSIVE    the only process that may make contexts */
#ifndef WB_TEST_DRIVER_HOST_H
#define WB_TEST_DRIVER_HOST_H

#include <stdbool.h>
#include <stdlib.h>

enum { STAND_IN_GPUS = 8, STAND_IN_UNSET = -1, STAND_IN_FIRST_BUS = 0x1a };

typedef enum stand_in_link {
    STAND_IN_NVLINK,
    STAND_IN_PCIE,
    STAND_IN_NO_PEER_ACCESS
} stand_in_link;

static inline int stand_in_number(const char *variable)
{
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : STAND_IN_UNSET;
}

static inline bool stand_in_has(const char *variable)
{
    return stand_in_number(variable) != STAND_IN_UNSET;
}

static inline bool stand_in_may_open(int gpu)
{
    return !stand_in_has("STAND_IN_CGROUP") || stand_in_number("STAND_IN_CGROUP") == gpu;
}

static inline stand_in_link stand_in_link_between(int a, int b)
{
    if (a != b && stand_in_has("STAND_IN_MIG"))
        return STAND_IN_NO_PEER_ACCESS;
    return a == b || !stand_in_has("STAND_IN_LINK")
               ? STAND_IN_NVLINK
               : (stand_in_link)stand_in_number("STAND_IN_LINK");
}

/* Exported for tests. A kernel is launched by calling the `on_cpu` that was given for its image. */
typedef void stand_in_add_kernel_fn(const void *image, void (*on_cpu)(const void *args));
typedef unsigned stand_in_contexts_fn(void); /* a bit for each GPU on which one was ever made */

#endif
