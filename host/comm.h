/* The communicator's parts, and the calls between its files. */
#ifndef WB_HOST_COMM_H
#define WB_HOST_COMM_H

#include <pthread.h>
#include <semaphore.h>

#include "context.h"
#include "error.h"

typedef struct wb_slot {
    wb_symmetric memory;
    uint16_t generation;
    bool live;
    bool holds_own_team; /* one that has this rank as a member */
} wb_slot;

/* Carries the loss of a rank to the device. It has a thread of its own because a CUDA call may
 * block, and the bootstrap's thread must go on beating. */
typedef struct wb_loss_watch {
    sem_t news;
    wb_control *_Atomic control; /* NULL until kernels can run */
    atomic_bool *told;           /* for each rank: its links have been failed */
    atomic_bool stopping;
    pthread_t thread;
    bool running;
} wb_loss_watch;

struct wb_comm {
    wb_job job;
    wb_context context;
    wb_engine *engine;               /* NULL if all peers are mapped */
    char step_downs[WB_ERROR_BYTES]; /* why each better way did not start, or "" */
    wb_loss_watch watch;
    wb_slot slots[WB_MAX_BUFFERS];
    int last_slot;
    bool started; /* wb_comm_create has returned it */
};

/* Every public call that may reach the driver runs between these two. */
static inline void wb_comm_enter(const wb_comm *comm)
{
    comm->job.platform.ops->enter(&comm->job.platform);
}

static inline void wb_comm_leave(const wb_comm *comm)
{
    comm->job.platform.ops->leave(&comm->job.platform);
}

#define WB_REQUIRE(pointer)                                                     \
    do {                                                                        \
        if (!(pointer))                                                         \
            return wb_fail(WB_ERR_ARG, "%s: `%s` is NULL", __func__, #pointer); \
    } while (0)

/* buffers.c. Filling is collective; `request` needs no platform and no map_queued_peers. */
wb_status wb_slot_fill(wb_comm *comm, int slot, wb_symmetric_request request);
void wb_slot_empty(wb_comm *comm, int slot);
wb_status wb_buffer_create(wb_comm *comm, wb_symmetric_request request, wb_buffer *buf);
wb_status wb_buffer_destroy(wb_comm *comm, wb_buffer buf, const char *what);
int wb_slot_of(const wb_comm *comm, wb_buffer buf); /* -1 unless it is live and the user's */

/* startup.c. Collective: starts the first engine that every rank can, and writes the routes. */
wb_status wb_routes_start(wb_comm *comm);
void wb_routes_stop(wb_comm *comm);

/* probe.c. Collective; WB_ERR_SYSTEM if any link does not work. */
wb_status wb_probe(wb_comm *comm);

/* status.c. wb_comm_status without the rank's number in front. */
wb_status wb_describe_failure(const wb_comm *comm);
void wb_describe_fault(const wb_comm *comm, const wb_failure *failure); /* its cause alone */

/* loss.c */
void wb_on_loss(void *comm, int rank);
wb_status wb_loss_watch_start(wb_comm *comm);
void wb_loss_watch_stop(wb_comm *comm);

#endif
