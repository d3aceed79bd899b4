/* Registered memory is on loan until no rank has it mapped. The bootstrap cannot tell when that is,
 * since a lost rank may still run, so the operating system keeps the count: a peer that maps the
 * memory also maps a file of the owner's, its lease. The file can be sealed against writing only
 * once every lease has gone, by the peer's hand or with its process. In the second case the file
 * still has the peer's process id, and the loan lasts until that process has finished exiting. */
#ifndef WB_HOST_MEMORY_LOAN_H
#define WB_HOST_MEMORY_LOAN_H

#include <warpbell.h>

typedef uint64_t wb_loan; /* 0 is none */

/* Peers on this machine make up to `leases` from `*fd`, which is -1 without any and stays the
 * loan's. Peers on other machines can hold none, so the loan lasts until wb_loan_clear_far_peers.
 */
wb_status wb_loan_open(const char *ptr, size_t bytes, int leases, bool far_peers, int *fd,
                       wb_loan *loan);
void wb_loan_clear_far_peers(wb_loan loan);
void wb_loan_recall(wb_loan loan); /* the owner has no buffer on the memory any more */
bool wb_loan_is_out(wb_loan loan);

wb_status wb_lease_take(int fd, int number, void **lease); /* a number below `leases` */
void wb_lease_drop(void *lease);                           /* or NULL */

/* Around a fork. A child has no loans and no leases. */
void wb_loans_before_fork(void);
void wb_loans_after_fork(bool in_child);

#endif
