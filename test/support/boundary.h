/* Joins the model adapter to the library's platforms. The model's doorbell page is ordinary memory
 * and it cannot read a real dma-buf, so the calls for those are bent here; the engine is not. */
#ifndef WB_TEST_BOUNDARY_H
#define WB_TEST_BOUNDARY_H

#include <stdbool.h>

/* `unordered_writes` makes the platform say what a GPU before Hopper would. */
void boundary_install(bool gpu, bool unordered_writes);

/* For the calling thread's rank: the driver refuses to map doorbell pages. */
void boundary_refuse_doorbells(bool refuse);

/* The calling thread's `nth` call from now to allocate, allocate_pinned, fill, copy, export_dmabuf
 * or map_doorbells fails, once; 0 cancels. Returns whether an earlier failure was still to come. */
bool boundary_fail_call(unsigned nth);

/* How often the calling thread has allocated pinned memory while its policy preferred `node`. */
unsigned boundary_pinned_on_node(int node);

void boundary_remove(void);

#endif
