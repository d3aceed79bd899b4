/* The communicator's parts, and the calls between the files of comm/. Read comm.c first.
 *
 * A failing function returns a status and leaves its "sentence" in wb_last_error(). A `what` or
 * `call` parameter is the name of the public call, for that sentence. */
#ifndef WB_HOST_COMM_COMM_H
#define WB_HOST_COMM_COMM_H

#include <pthread.h>
#include <semaphore.h>

#include "base/error.h"
#include "comm/context.h"

typedef struct wb_buffer_state {
    wb_symmetric memory;
    /* Its handle names this entry of the context. That is local, since a newcomer hands out handles
     * before it learns the job's indices. */
    uint16_t slot, generation;
    uint64_t serial; /* rises with each buffer; the same on every rank */
    bool live;
    bool is_exposed;           /* to a rank that is out of the job, and may still run */
    struct wb_team_list *team; /* if it is one (teams.c) */
    wb_regroup_fn follower;
    void *follower_arg;
} wb_buffer_state;

typedef struct wb_buffer_slot {
    uint16_t index, generation;
    bool taken;
} wb_buffer_slot;

/* The thread that tells kernels of lost ranks, and stops the adapter's queues that kernels have
 * given up on (see loss.c). The bootstrap's thread cannot do this: a CUDA call may block, and that
 * thread must keep answering the other ranks. */
typedef struct wb_loss_watch {
    sem_t news;
    wbi_control *_Atomic control; /* NULL until kernels can run */
    atomic_bool *told;            /* for each rank: kernels have been told that it is lost */
    atomic_bool stopping;
    pthread_t thread;
    bool running;
} wb_loss_watch;

struct wb_comm {
    wb_job job;
    wb_context context;
    wb_engine *engine;               /* NULL if all peers are mapped */
    char step_downs[WB_ERROR_BYTES]; /* why each preferred engine did not start, or "" */
    wb_loss_watch watch;
    wb_buffer_state buffers[WBI_MAX_BUFFERS];
    wb_buffer_slot slots[WBI_MAX_BUFFERS];
    int last_buffer_index, last_slot;
    uint64_t last_serial;
    wb_invitation *invitations;
    int epoch;                      /* -1 until a newcomer is admitted */
    pthread_mutex_t bootstrap_lock; /* a regroup replaces job.bootstrap, and any thread may abort */
    bool is_in_follower;            /* of a regroup; it asks for its links anew in each */
    bool is_unlinked;               /* the last regroup has left no peer within reach */
    bool started;                   /* wb_comm_create has returned it */
    bool inherited;                 /* this process is a forked child of the one that made it */
    wb_comm *next;                  /* in fork.c's list */
};

/* Every public call that may use the CUDA driver runs between these two, which make the rank's CUDA
 * context current and then restore the caller's. */
static inline void wb_comm_enter(const wb_comm *comm)
{
    comm->job.platform.ops->enter(&comm->job.platform);
}

static inline void wb_comm_leave(const wb_comm *comm)
{
    comm->job.platform.ops->leave(&comm->job.platform);
}

/* Refuses a communicator that a forked child has inherited. `comm` may be NULL. */
static inline wb_status wb_comm_check_process(const char *call, const wb_comm *comm)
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

/* buffers.c. wb_buffer_fill makes the buffer at a given index, collectively, and sets the request's
 * `platform`, `map_queued_peers` and helper itself. wb_buffer_empty undoes it on this rank alone.
 */
wb_status wb_buffer_fill(wb_comm *comm, int index, wb_symmetric_request request);
void wb_buffer_empty(wb_comm *comm, int index);
wb_status wb_buffer_share_anew(wb_comm *comm, int index, const char *what); /* for a regroup */
wb_buffer wb_buffer_handle(const wb_comm *comm, int index);
wb_status wb_buffer_create(wb_comm *comm, wb_symmetric_request request, wb_buffer *buf);
wb_status wb_buffer_destroy(wb_comm *comm, wb_buffer buf, const char *what);
int wb_buffer_index(const wb_comm *comm, wb_buffer buf); /* -1 unless it is live and the user's */

/* reclaim.c. The first two return once the caller may reuse registered memory, or say why it may
 * not. The third must run before wb_job_leave, since it needs the bootstrap. */
wb_status wb_reclaim_await_unmapping(wb_job *job, const char *what, wb_loan loan, uint32_t number);
wb_status wb_reclaim_await_loans(const wb_loan *loans, int count);
void wb_reclaim_from_far_peers(wb_job *job, const wb_loan *loans, int count);

/* fork.c. A child that is forked between these two finds the communicator inherited. */
void wb_fork_guard(wb_comm *comm);
void wb_fork_unguard(wb_comm *comm);

/* connect.c. Collective: starts the first engine that works on all ranks, and writes routes. */
wb_status wb_routes_start(wb_comm *comm);
void wb_routes_stop(wb_comm *comm); /* frees the scratch buffer, and leaves the others */

/* links.c. Makes and connects the links that the table wants, when an engine has just started. All
 * ranks call it, and must agree on the result before anyone posts. */
wb_status wb_links_connect_wanted(wb_comm *comm);
/* Collective, in a regroup: the links from wb_comm_connect. As there, they are not probed, so one
 * that leads nowhere fails only those who use it. */
wb_status wb_links_connect_again(wb_comm *comm, const char *what);

/* inventory.c. Collective: gives the newcomers' buffers the indices of those that they pair up
 * with, and lists the buffers' indices in the order in which they were made. */
wb_status wb_inventory_match(wb_comm *comm, const char *what, int order[WBI_MAX_BUFFERS],
                             int *count);

/* status.c. These set wb_last_error(). The first is wb_comm_status without "rank N: " in front; the
 * second gives only the cause, without the call and the link. */
wb_status wb_comm_describe_failure(const wb_comm *comm);
void wb_comm_describe_fault(const wb_comm *comm, const wbi_failure *failure);

/* loss.c */
void wb_loss_watch_notify(void *comm, int rank);
wb_status wb_loss_watch_start(wb_comm *comm);
void wb_loss_watch_serve_cuts(wb_comm *comm); /* once the engine is chosen */
void wb_loss_watch_tell_again(wb_comm *comm); /* after routes were written afresh */
void wb_loss_watch_stop(wb_comm *comm);

#endif
