/* The table of links: what joins this rank to each peer. The links to one peer, one for each
 * channel, come and go together. In a job with an engine a mapped peer has one queue too, which
 * carries only fetching atomics (impl/fetch.h). */
#ifndef WB_HOST_JOB_LINKS_H
#define WB_HOST_JOB_LINKS_H

#include "job/routes.h"

typedef enum wb_link_state {
    WB_LINKS_NONE,     /* the peer is not in the job */
    WB_LINKS_NEEDLESS, /* the job has no engine */
    /* The rest are in the order of connecting (comm/links.c). */
    WB_LINKS_UNWANTED,
    WB_LINKS_WANTED,
    WB_LINKS_CREATED,
    WB_LINKS_OFFERED, /* the peer has our queues' numbers */
    WB_LINKS_JOINED,  /* we have its numbers, and have told it so */
    WB_LINKS_CONNECTED,
    WB_LINKS_BROKEN /* connecting failed; a regroup starts afresh */
} wb_link_state;

typedef struct wb_peer_links {
    wb_link_state state; /* of the queues */
    bool mapped;
    bool asked_for; /* by wb_comm_connect, so a regroup connects them again */
} wb_peer_links;

/* Gives each peer's links their first state, from the facts. */
void wb_links_plan(const wb_cluster *cluster, int rank, bool has_engine, wb_peer_links *table);

#endif
