/* Worlds inside cmocka tests. */
#ifndef WB_TEST_WORLDS_H
#define WB_TEST_WORLDS_H

#include "support/cmocka_all.h"
#include "support/world.h"

/* ThreadSanitizer sees no order that passes through another process, such as a peer's answer that
 * frees the source of a proxy's copy. Ranks with a proxy run as threads under it. */
#ifdef __SANITIZE_THREAD__
#define PROXIES_IN_PROCESSES false
#else
#define PROXIES_IN_PROCESSES true
#endif

#ifdef WB_LIBFABRIC
#define HAS_LIBFABRIC true
#else
#define HAS_LIBFABRIC false
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Fails the test with the ranks' failures. */
model_counters assert_world(world setup, void (*rank_main)(world_rank *rank));

/* Without a GPU it only says so. Runs in a child process, so that CUDA's own threads and
 * descriptors stay out of this one. */
void assert_world_on_gpu(world setup, void (*rank_main)(world_rank *rank));

/* On CPU ranks, and then on a GPU. */
void assert_world_everywhere(world setup, void (*rank_main)(world_rank *rank));

void skip_unless_gpu(void);
void skip_unless_libfabric(void);

#ifdef __cplusplus
}
#endif

#endif
