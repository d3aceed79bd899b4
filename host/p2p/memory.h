/* Counted mappings. A process maps each piece of memory once, whichever of its ranks ask, and the
 * memory stays until the last of them lets go: no rank can pull it from under another's kernel. */
#ifndef WB_HOST_P2P_MEMORY_H
#define WB_HOST_P2P_MEMORY_H

#include "job.h"

/* Names a piece of memory to other ranks. Never used twice. */
typedef struct wb_memory_name {
    uint64_t process, serial;
    uint64_t bytes;
} wb_memory_name;

typedef struct wb_memory {
    wb_mapping mapping;
    wb_memory_name name;
    const wb_platform_ops *ops;
    int users;
    struct wb_memory *next;
} wb_memory;

wb_status wb_memory_create(const wb_platform *platform, size_t bytes, wb_memory **memory);

/* Memory of `peer`, which holds it and, if it is another process, offers its descriptor under the
 * name's serial. */
wb_status wb_memory_open(const wb_job *job, const wb_platform *platform, int peer,
                         const wb_memory_name *name, wb_memory **memory);

void wb_memory_release(wb_memory *memory); /* or NULL */

#endif
