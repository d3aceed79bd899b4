/* Tracks when the caller may reuse memory that it registered. The memory is on loan until no rank
 * has it mapped. The bootstrap cannot tell when that is, since a lost rank may still be running, so
 * the operating system keeps the count.
 *
 * A peer that maps the memory also maps a small file of the owner's; that mapping is its lease. The
 * owner can seal the file against writing only when every lease has gone, either dropped by the
 * peer or with the peer's process. In the second case the file still holds the peer's process id,
 * and the loan lasts until that process has finished exiting. */
#ifndef WB_HOST_MEMORY_LOAN_H
#define WB_HOST_MEMORY_LOAN_H

#include <warpbell.h>

typedef uint64_t wb_loan; /* 0 is none */

/* Begins a loan. Peers on this machine take up to `leases` leases from `*fd`, which the loan owns;
 * it is -1 if `leases` is 0. Peers on other machines cannot take a lease, so with `far_peers` the
 * loan also lasts until wb_loan_clear_far_peers. */
wb_status wb_loan_open(const char *ptr, size_t bytes, int leases, bool far_peers, int *fd,
                       wb_loan *loan);
void wb_loan_clear_far_peers(wb_loan loan);
void wb_loan_recall(wb_loan loan); /* the owner has no buffer on the memory any more */
void wb_loan_inherit(wb_loan loan, wb_loan earlier); /* it is then out while either is */
bool wb_loan_is_out(wb_loan loan);

wb_status wb_lease_take(int fd, int number, void **lease); /* a number below `leases` */
void wb_lease_drop(void *lease);                           /* or NULL */

/* Around a fork. A child has no loans and no leases. */
void wb_loans_before_fork(void);
void wb_loans_after_fork(bool in_child);

#endif
