/* What one rank's links take under the mlx5 engine and the default settings, by the table. */
#ifndef WB_TEST_LINK_COST_H
#define WB_TEST_LINK_COST_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct link_cost {
    int qps;
    size_t bytes; /* of queue memory */
} link_cost;

link_cost link_cost_of(int nranks, int ranks_of_a_host, bool rail_only);

#ifdef __cplusplus
}
#endif

#endif
