/* Invitations. Each is a "door": a bootstrap of two, in which the inviter is rank 0 and the
 * newcomer rank 1. The newcomer applies, and the inviter answers. These calls take no lock. */
#ifndef WB_HOST_BOOTSTRAP_INVITATION_H
#define WB_HOST_BOOTSTRAP_INVITATION_H

#include "bootstrap/internal.h"

enum { WB_INVITER, WB_INVITEE };
enum { WB_TAG_APPLICATION, WB_TAG_ANSWER, WB_TAG_ROSTER };

typedef struct wb_application {
    int32_t rank, max_ranks;
    uint64_t machine;
    wb_contact contact; /* in the successor */
    /* The inviter adds these. */
    int32_t inviter, is_on_inviters_host;
    wb_address inviters_address; /* as the newcomer has reached it */
} wb_application;

struct wb_invitation {
    wb_invitation *next;
    wb_id id;
    wb_bootstrap *door;
    bool has_applied;
    wb_application application;
};

/* Closes the door, and takes the invitation off its list. */
void wb_invitation_end(wb_invitation **link);

/* The newcomer's side. Destroy the door whatever the outcome. */
wb_status wb_door_enter(const wb_id *invitation, const wb_settings *settings, int timeout_ms,
                        wb_bootstrap **door);

#endif
