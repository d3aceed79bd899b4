/* Stands between one rank's verbs engine and libmlx5, to misbehave as other drivers may. */
#ifndef WB_TEST_VERBS_DRIVER_H
#define WB_TEST_VERBS_DRIVER_H

#include "support/world.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These four need the rank's engine paused. Watching ends all misbehaviour and zeroes the counts.
 */
void verbs_driver_watch(world_rank *rank);
void verbs_driver_refuse_at_random(unsigned percent); /* of work requests, for lack of room */
void verbs_driver_reject_next_post(void);
void verbs_driver_hold_completions(world_rank *rank, int peer); /* of channel 0 */

uint64_t verbs_driver_posts(void);
uint64_t verbs_driver_refusals(void);
bool verbs_driver_queue_has_failed(world_rank *rank, int peer);

/* libmlx5 then disowns the adapters, and a request for inline room fails. */
void verbs_driver_pose_as_another_maker(bool posing);

#ifdef __cplusplus
}
#endif

#endif
