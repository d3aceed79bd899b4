/* Joins the model adapter to the library's platforms. The model's doorbell page is ordinary memory
 * and it cannot read a real dma-buf, so the calls for those are bent here; the engine is not. */
#ifndef WB_TEST_BOUNDARY_H
#define WB_TEST_BOUNDARY_H

#include <stdbool.h>

/* `unordered_writes` makes the platform say what a GPU before Hopper would. */
void boundary_install(bool gpu, bool unordered_writes);

/* For the calling thread's rank: the driver refuses to map doorbell pages. */
void boundary_refuse_doorbells(bool refuse);

void boundary_remove(void);

#endif
