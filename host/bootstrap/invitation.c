#include "bootstrap/invitation.h"

#include <stdlib.h>
#include <string.h>

static wb_status make_door(const wb_id *id, const wb_settings *of_job, int side,
                           wb_bootstrap **door)
{
    wb_settings settings = *of_job;
    settings.rank = side;
    settings.nranks = settings.max_ranks = 2;
    WB_TRY(wb_bootstrap_new(&settings, NULL, NULL, door));
    WB_TRY(wb_rendezvous_from_id(id, &(*door)->rendezvous));
    if (side == WB_INVITER)
        WB_TRY(
            wb_rendezvous_open(&(*door)->rendezvous, &(*door)->listeners[WB_LISTENER_RENDEZVOUS]));
    return wb_serve_start(*door);
}

wb_status wb_door_enter(const wb_id *invitation, const wb_settings *settings, int timeout_ms,
                        wb_bootstrap **door)
{
    WB_TRY(make_door(invitation, settings, WB_INVITEE, door));
    pthread_mutex_lock(&(*door)->lock);
    const wb_status status = wb_meeting_join(*door, settings, wb_now_ms() + timeout_ms);
    pthread_mutex_unlock(&(*door)->lock);
    return status;
}

/* The invitation names the job's own network, if it has one. */
static wb_status open_door(const wb_bootstrap *b, const wb_settings *settings, wb_id *id,
                           wb_bootstrap **door)
{
    const wb_address *own = b->directory ? &b->directory->contacts[b->rank].address : NULL;
    const bool has_network = own && !wb_address_is_loopback(own) && !wb_address_is_wildcard(own) &&
                             wb_address_is_own(own);
    WB_TRY(wb_rendezvous_invite(settings, has_network ? own : NULL, id));
    const wb_status status = make_door(id, settings, WB_INVITER, door);
    if (status != WB_OK) {
        (void)wb_id_destroy(id);
        return status;
    }
    pthread_mutex_lock(&(*door)->lock);
    const wb_status opened = wb_meeting_open(*door, settings, INT64_MAX);
    pthread_mutex_unlock(&(*door)->lock);
    return opened;
}

void wb_invitation_end(wb_invitation **link)
{
    wb_invitation *ended = *link;
    *link = ended->next;
    wb_bootstrap_destroy(ended->door);
    free(ended);
}

wb_status wb_invitation_add(const wb_bootstrap *b, const wb_settings *settings,
                            wb_invitation **list, wb_id *id)
{
    while (*list)
        list = &(*list)->next;
    if (!(*list = calloc(1, sizeof **list)))
        return wb_fail_nomem("an invitation");
    const wb_status status = open_door(b, settings, id, &(*list)->door);
    if (status != WB_OK)
        wb_invitation_end(list);
    else
        (*list)->id = *id;
    return status;
}

/* False if the invitation is spent: its newcomer was refused at the door, or has gone. */
static bool look_at_door(wb_invitation *invitation)
{
    wb_bootstrap *door = invitation->door;
    wb_application *application = &invitation->application;
    if (invitation->has_applied || wb_bootstrap_loss(door, WB_INVITEE))
        return !wb_bootstrap_loss(door, WB_INVITEE);
    const wb_status status = wb_bootstrap_recv(door, WB_INVITEE, WB_TAG_APPLICATION, application,
                                               sizeof *application, 0);
    if (status != WB_OK)
        return status == WB_ERR_TIMEOUT;
    invitation->has_applied = true;
    application->is_on_inviters_host = application->machine == wb_machine_id();
    application->inviters_address = door->directory->contacts[WB_INVITER].address;
    application->contact.address = wb_address_moved(application->contact.address,
                                                    &door->directory->contacts[WB_INVITEE].address);
    return true;
}

int wb_invitations_count_applicants(wb_invitation **list)
{
    const wb_outcome callers = wb_outcome_of(WB_ERR_SYSTEM);
    int count = 0;
    while (*list)
        if (look_at_door(*list)) {
            count += (*list)->has_applied;
            list = &(*list)->next;
        } else {
            wb_invitation_end(list);
        }
    (void)wb_outcome_get(&callers);
    return count;
}

void wb_invitations_withdraw(wb_invitation **list, const wb_id *id)
{
    while (*list)
        if (!id || memcmp(&(*list)->id, id, sizeof *id) == 0)
            wb_invitation_end(list);
        else
            list = &(*list)->next;
}
