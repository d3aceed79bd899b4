/* The communicator's parts, and the calls between its files. */
#ifndef WB_HOST_COMM_COMM_H
#define WB_HOST_COMM_COMM_H

#include <pthread.h>
#include <semaphore.h>

#include "base/error.h"
#include "comm/context.h"

typedef struct wb_buffer_state {
    wb_symmetric memory;
    uint16_t generation;
    bool live;
    bool holds_own_team; /* one that has this rank as a member */
} wb_buffer_state;

/* Carries the loss of a rank to the device, and kernels' cuts to an adapter. It has a thread of its
 * own because a CUDA call may block, and the bootstrap's thread must go on beating. */
typedef struct wb_loss_watch {
    sem_t news;
    wbi_control *_Atomic control; /* NULL until kernels can run */
    atomic_bool *told;            /* for each rank: its links have been failed */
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
    wb_buffer_state buffers[WBI_MAX_BUFFERS];
    int last_buffer_index;
    bool started;   /* wb_comm_create has returned it */
    bool inherited; /* this process is a forked child of the one that made it */
    wb_comm *next;  /* in fork.c's list */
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

static inline wb_status wb_comm_check_process(const char *call, const wb_comm *comm) /* or NULL */
{
    if (comm && comm->inherited)
        return wb_fail(WB_ERR_ARG,
                       "%s: this process is a forked child, and the communicator is its parent's",
                       call);
    return WB_OK;
}

/* Refuses NULL, and a communicator that is not this process's. */
#define WB_REQUIRE(pointer)                                                                                                            \
    do {                                                                                                                               \
        if (!(pointer))                                                                                                                \
            return wb_fail(WB_ERR_ARG, "%s: `%s` is NULL", __func__, #pointer);                                                        \
        WB_TRY(wb_comm_check_process(__func__, _Generic((pointer), wb_comm *: (pointer), const wb_comm *: (pointer), default: NULL))); \
    } while (0)

/* buffers.c. Filling is collective; `request` needs no platform and no map_queued_peers. */
wb_status wb_buffer_fill(wb_comm *comm, int index, wb_symmetric_request request);
void wb_buffer_empty(wb_comm *comm, int index);
wb_status wb_buffer_create(wb_comm *comm, wb_symmetric_request request, wb_buffer *buf);
wb_status wb_buffer_destroy(wb_comm *comm, wb_buffer buf, const char *what);
int wb_buffer_index(const wb_comm *comm, wb_buffer buf); /* -1 unless it is live and the user's */

/* reclaim.c. Both return once the caller may reuse registered memory, or say why it may not. */
wb_status wb_reclaim_await_unmapping(wb_job *job, const char *what, wb_loan loan, uint32_t number);
wb_status wb_reclaim_await_loans(const wb_loan *loans, int count);
void wb_reclaim_from_far_peers(wb_job *job, const wb_loan *loans, int count); /* before leaving */

/* fork.c. A child that is forked between these two finds the communicator inherited. */
void wb_fork_guard(wb_comm *comm);
void wb_fork_unguard(wb_comm *comm);

/* startup.c. Collective: starts the first engine that every rank can, and writes the routes. */
wb_status wb_routes_start(wb_comm *comm);
void wb_routes_stop(wb_comm *comm);

/* status.c. wb_comm_status without the rank's number in front. */
wb_status wb_comm_describe_failure(const wb_comm *comm);
void wb_comm_describe_fault(const wb_comm *comm, const wbi_failure *failure); /* its cause alone */

/* loss.c */
void wb_loss_watch_notify(void *comm, int rank);
wb_status wb_loss_watch_start(wb_comm *comm);
void wb_loss_watch_serve_cuts(wb_comm *comm); /* once the engine is chosen */
void wb_loss_watch_stop(wb_comm *comm);

#endif
