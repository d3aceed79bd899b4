/* Reference-counted mappings. A process maps each run of allocations once, however many of its
 * ranks and buffers use it, and unmaps it after the last. So no rank can unmap memory that another
 * rank's kernel is using. */
#ifndef WB_HOST_MEMORY_MEMORY_H
#define WB_HOST_MEMORY_MEMORY_H

#include "job/job.h"
#include "platform/helper.h"

/* Names memory to other ranks. Once its owners have let go, the same addresses get a new name, so
 * a mapping that a peer still holds is never taken for the new memory. */
typedef struct wb_memory_name {
    uint64_t process, serial;
} wb_memory_name;

typedef struct wb_memory {
    wb_mapping mapping;
    wb_memory_name name;
    const wb_platform_ops *ops;
    int device;  /* that mapped it first */
    int holders; /* owners and peers */
    int owners;
    struct wb_memory *next;
} wb_memory;

/* For the rank that owns the memory. Borrowing takes the caller's whole allocations around the
 * range. */
wb_status wb_memory_create(const wb_platform *platform, size_t bytes, wb_memory **memory);
wb_status wb_memory_borrow(const wb_platform *platform, char *ptr, size_t bytes,
                           wb_memory **memory);
void wb_memory_release(wb_memory *memory); /* or NULL */

/* Takes memory from wb_memory_create away from the processes that still map it, and gives it a new
 * name. WB_ERR_UNSUPPORTED if another buffer or rank of this process has it too. */
wb_status wb_memory_renew(const wb_platform *platform, wb_memory *memory);

/* For a rank that maps a peer's memory. If the owner is another process, each piece's descriptor is
 * fetched from it through the bootstrap, under wb_piece_key. */
wb_status wb_memory_open(const wb_job *job, const wb_platform *platform, int peer,
                         wb_memory_name name, wb_piece *pieces, int count, wb_memory **memory);

/* The pieces of memory that this process owns. Release them whatever the outcome. */
typedef struct wb_pieces {
    wb_piece *each;
    int count;
} wb_pieces;

wb_status wb_memory_export(const wb_platform *platform, const wb_memory *memory, wb_pieces *pieces);
void wb_pieces_release(wb_pieces *pieces);

/* Let the helper's process map memory that this process owns, or that wb_memory_open has given. */
wb_status wb_memory_share_own(const wb_memory *memory, wb_helper *helper, int tag);
wb_status wb_memory_share_peers(const wb_memory *memory, wb_helper *helper, int tag,
                                const wb_job *job, int peer, wb_piece *pieces, int count);

void wb_memory_hold(wb_memory *memory);  /* keeps it mapped until one more close */
void wb_memory_close(wb_memory *memory); /* or NULL */

/* In a forked child, whose own communicators must not take over its parent's mappings. */
void wb_memory_forget_all(void);

static inline uint64_t wb_piece_key(wb_memory_name name, int piece)
{
    return name.serial << 24 | (uint64_t)piece;
}

#endif
