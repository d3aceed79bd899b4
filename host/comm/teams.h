/* What other host calls need to know of a team. */
#ifndef WB_HOST_COMM_TEAMS_H
#define WB_HOST_COMM_TEAMS_H

#include <warpbell.h>

/* WB_ERR_ARG, in the name of `call`, unless `team` is live and has this rank as a member. */
wb_status wb_team_check(const wb_comm *comm, const char *call, wb_team team);

/* Collective, in a regroup: the team of this buffer index gets the listed ranks that are there. */
wb_status wb_team_renew(wb_comm *comm, const char *what, int index);

#endif
