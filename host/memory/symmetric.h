/* Memory of one size on every rank, with the peers' copies mapped where they are wanted. */
#ifndef WB_HOST_MEMORY_SYMMETRIC_H
#define WB_HOST_MEMORY_SYMMETRIC_H

#include "memory/loan.h"
#include "memory/memory.h"

#define WB_MAX_RANK_ADAPTERS 4 /* that one rank uses at once */

typedef struct wb_copy_of {
    uint64_t address; /* in its owner's process */
    char *mapped;     /* in ours, or NULL */
    wb_memory *memory;
    void *lease;                                 /* while a peer's registered memory is mapped */
    uint64_t network_keys[WB_MAX_RANK_ADAPTERS]; /* the owner's, from its wb_keys */
} wb_copy_of;

typedef struct wb_symmetric {
    size_t bytes;
    char *local;
    wb_copy_of *copies; /* one a rank, up to max_ranks */
    int rank, nranks;
    wb_loan loan; /* if it is borrowed */
    bool borrowed;
    /* Why the helper's process cannot reach some copy, or NULL. */
    char *beyond_helper;
    bool offered; /* all ranks have heard of it, so peers may map it even if creation failed */
} wb_symmetric;

typedef struct wb_symmetric_request {
    const char *what; /* the call, for messages */
    wb_status status; /* an earlier local failure, to be reported to all ranks */
    bool first_step;  /* whether this is the first exchange of the collective call */
    const wb_platform *platform;
    size_t bytes;
    char *borrowed;        /* the caller's memory, or NULL to allocate */
    bool map_queued_peers; /* mapped peers' copies are always mapped */
    /* If it has a process, that maps this rank's copy and the queued peers' that this rank maps.
     * The caller has it forget the tag before the release. */
    wb_helper *helper;
    int helper_tag;
} wb_symmetric_request;

/* Collective. Release it whatever the outcome. */
wb_status wb_symmetric_create(wb_job *job, const wb_symmetric_request *request,
                              wb_symmetric *symmetric);
/* For a regroup. The first lets go of the peers' copies, and the second, which is collective, finds
 * those of the ranks that there are now. */
void wb_symmetric_unshare(wb_symmetric *symmetric);
wb_status wb_symmetric_share(wb_job *job, const wb_symmetric_request *request,
                             wb_symmetric *symmetric);
void wb_symmetric_release(wb_symmetric *symmetric);

#endif
