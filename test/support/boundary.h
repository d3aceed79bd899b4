/* Joins the model adapter to the library's platforms. The model's doorbell page is ordinary memory
 * and it cannot read a real dma-buf, so those two calls are bent here; the engine is not. */
#ifndef WB_TEST_BOUNDARY_H
#define WB_TEST_BOUNDARY_H

#include <stdbool.h>

void boundary_install(bool gpu);
void boundary_remove(void);

#endif
