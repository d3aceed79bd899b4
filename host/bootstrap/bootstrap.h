/* The ranks' side channel, for setting a job up and for noticing lost ranks. It uses sockets, with
 * O(log n) connections a rank and one thread to serve them. internal.h explains how it works. */
#ifndef WB_HOST_BOOTSTRAP_BOOTSTRAP_H
#define WB_HOST_BOOTSTRAP_BOOTSTRAP_H

#include "bootstrap/address.h"
#include "config/settings.h"

typedef struct wb_bootstrap wb_bootstrap;

/* Message tags from here up are the library's own. Ballots take 2^18 of them. */
#define WB_FIRST_PRIVATE_TAG 0x80000000u
#define WB_FIRST_BALLOT_TAG 0xa0000000u

/* Runs on the bootstrap's thread, once for each other rank that died, aborted or left, or whose
 * host fell silent, and before any call fails because of it. A rank that is only stopped is not
 * lost. Must not call back into the bootstrap. */
typedef void (*wb_loss_handler)(void *arg, int rank);

/* Collective, within settings->timeout_ms. Finds rank 0 by options->id, options->allgather or
 * settings->address; a job of one rank needs none of them and opens no network socket.
 * If the id is an invitation, it is local, and gives a bootstrap of this rank alone (epoch.h). */
wb_status wb_bootstrap_create(const wb_options *options, const wb_settings *settings,
                              wb_loss_handler on_loss, void *arg, wb_bootstrap **bootstrap);

/* Local and bounded. What this rank has sent still arrives, ahead of the news that it left. In a
 * forked child, this and the abort do nothing. */
void wb_bootstrap_destroy(wb_bootstrap *bootstrap);

/* From any thread. Local calls return WB_ERR_ABORTED from now on; the others lose this rank. */
void wb_bootstrap_abort(wb_bootstrap *bootstrap);

/* Why a rank was lost, to follow "rank 3 ", such as "closed its connection"; NULL if it lives.
 * Never blocks. */
const char *wb_bootstrap_loss(const wb_bootstrap *bootstrap, int rank);

/* The ranks of a bootstrap are fixed, and lost ones still count. After a regroup some numbers below
 * nranks may be absent. The lowest rank decides the collective calls. */
int wb_bootstrap_nranks(const wb_bootstrap *bootstrap);
bool wb_bootstrap_has(const wb_bootstrap *bootstrap, int rank);
int wb_bootstrap_lowest(const wb_bootstrap *bootstrap);

/* Whether a rank was lost by destroying its communicator. Never blocks. */
bool wb_bootstrap_has_left(const wb_bootstrap *bootstrap, int rank);

/* An address of this rank that the others reach. */
wb_status wb_bootstrap_address(const wb_bootstrap *bootstrap, const wb_settings *settings,
                               wb_address *address);

/* The one collective: an all-gather that also agrees on an outcome. With `bytes` 0 it is a barrier.
 * Absent ranks' bytes are zero.
 *
 * If any rank passes a failure as `status`, every rank returns the lowest such rank's status, with
 * "rank N: " and that rank's wb_last_error(); `mine` and `all` are then not touched, and may be
 * NULL on the failed rank. Ranks that differ in `what` (the call's name, for messages) or `bytes`
 * all get WB_ERR_MISMATCH. A timeout names the missing ranks and fails the round for everyone,
 * latecomers too; later rounds still work. If no verdict comes, as when rank 0 is stopped, a rank
 * times out alone; should that round succeed for others, all later ones fail with WB_ERR_MISMATCH.
 * A lost rank gives WB_ERR_PEER. An `all` of more than
 * WB_MAX_MESSAGE_BYTES counts as a `status` of WB_ERR_ARG. */
wb_status wb_bootstrap_agree(wb_bootstrap *bootstrap, const char *what, wb_status status,
                             const void *mine, void *all, size_t bytes, int timeout_ms);

/* Messages with one sender and tag arrive in order. A send does not wait for the receive, and
 * one that fails is never delivered. A receive
 * of the wrong size is WB_ERR_MISMATCH and leaves the message. Both may run on any thread, and go
 * on working between the survivors of a loss. More than WB_MAX_MESSAGE_BYTES is WB_ERR_ARG. */
wb_status wb_bootstrap_send(wb_bootstrap *bootstrap, int peer, uint32_t tag, const void *data,
                            size_t bytes, int timeout_ms);
wb_status wb_bootstrap_recv(wb_bootstrap *bootstrap, int peer, uint32_t tag, void *data,
                            size_t bytes, int timeout_ms);

/* Descriptors cross a Unix socket, to this job's ranks under the same user only. The offerer keeps
 * `fd` open until it withdraws; each fetch gets a close-on-exec duplicate. */
wb_status wb_bootstrap_offer_fd(wb_bootstrap *bootstrap, uint64_t key, int fd);
void wb_bootstrap_withdraw_fds(wb_bootstrap *bootstrap);
wb_status wb_bootstrap_fetch_fd(wb_bootstrap *bootstrap, int peer, uint64_t key, int *fd,
                                int timeout_ms);

/* Equal for two processes exactly when they can pass descriptors: one kernel, one network
 * namespace, one user. */
uint64_t wb_machine_id(void);

#endif
