/* Warpbell's host API. Kernels include <warpbell/device.h>.
 *
 * A call that fails leaves a sentence in wb_last_error(). A collective call is made by every rank
 * in the same order, one at a time, and while all ranks live it fails on all of them or on none. */
#ifndef WARPBELL_H
#define WARPBELL_H

#include <stdio.h>

#include <warpbell/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct wb_comm wb_comm;

/* Tells ranks where rank 0 is, and holds the job's secret. */
typedef struct wb_id {
    unsigned char opaque[128];
} wb_id;

/* Blocks until `all` holds `bytes` from each rank, in rank order. Returns 0 on success. */
typedef int (*wb_allgather_fn)(const void *mine, void *all, size_t bytes, void *arg);

#define WB_RANK_AUTO (-1)
#define WB_DEVICE_AUTO (-1)
#define WB_DEVICE_CPU (-2)
#define WB_DEVICE_GPU (-3) /* as WB_DEVICE_AUTO, but fails rather than run on the CPU */

/* Start from WB_OPTIONS_INIT. A field left as it is comes from the WB_ settings. */
typedef struct wb_options {
    uint32_t size;   /* of this struct as the caller knows it; later fields take their defaults */
    uint32_t layout; /* the caller's WB_LAYOUT_VERSION */
    int rank;
    int nranks;
    int device; /* a CUDA ordinal, WB_DEVICE_AUTO, WB_DEVICE_GPU or WB_DEVICE_CPU */
    int channels;
    int queue_depth;
    int timeout_ms;

    /* How to find rank 0: at most one of id, address and allgather. */
    const wb_id *id;
    const char *address; /* "host:port" */
    wb_allgather_fn allgather;
    void *allgather_arg;

    /* "WB_NAME=value" strings that beat the environment, ended by NULL. */
    const char *const *settings;

    /* For libraries on top of this one: unless it is NULL, wb_comm_create fails on every rank with
     * WB_ERR_ARG and this sentence. */
    const char *refusal;

    int max_ranks; /* room for ranks that are added later; 0 means nranks */
    int reserved;
} wb_options;

/* clang-format off */
#define WB_OPTIONS_INIT \
    {sizeof(wb_options), WB_LAYOUT_VERSION, WB_RANK_AUTO, 0, WB_DEVICE_AUTO, \
     0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
/* clang-format on */

/* As wb_team_create's count: all ranks, this host's or this rail's, also after a regroup. */
#define WB_ALL_RANKS (-1)
#define WB_HOST_RANKS (-2)
#define WB_RAIL_RANKS (-3)

/* The host's form of a wb_ref. */
typedef struct wb_location {
    wb_buffer buffer;
    size_t offset;
} wb_location;

typedef enum wb_route { WB_ROUTE_NONE = 0, WB_ROUTE_MAPPED = 1, WB_ROUTE_QUEUED = 2 } wb_route;

/* Call in rank 0's process and hand the bytes to every rank. An id makes one communicator. */
WB_EXPORT wb_status wb_id_create(wb_id *id);

/* Closes the socket of an id that will not be used. Rank 0's wb_comm_create does so too, even if it
 * fails. Does nothing to an id that is used up, or in another process. */
WB_EXPORT wb_status wb_id_destroy(const wb_id *id);

/* Collective. NULL options mean WB_OPTIONS_INIT. */
WB_EXPORT wb_status wb_comm_create(const wb_options *options, wb_comm **comm);

/* Local. Waits up to WB_TIMEOUT_MS until all that ended kernels have put is at its targets, and
 * fails if some may not be. It does not wait for lost ranks, or after an abort. */
WB_EXPORT wb_status wb_comm_flush(wb_comm *comm);

/* Local and bounded: wb_comm_flush, and then the communicator and its buffers go, whatever the
 * status. WB_OK also means that registered memory may be reused; otherwise ask wb_reclaim. Kernels
 * that use the communicator must have ended. In a forked child it does nothing. */
WB_EXPORT wb_status wb_comm_destroy(wb_comm *comm);

/* Connects the links to these peers, which must each name this rank in a call of their own. Only
 * WB_CONNECT=rail leaves any to connect. After WB_ERR_TIMEOUT it may be called again. */
WB_EXPORT wb_status wb_comm_connect(wb_comm *comm, const int *peers, int count);
WB_EXPORT bool wb_comm_connected(const wb_comm *comm, int peer); /* true for a mapped peer too */

/* Local. Makes an id with which one newcomer can join. The newcomer's wb_comm_create takes it, and
 * is local, as are its calls that make buffers, teams and wb_moes until its wb_comm_regroup. */
WB_EXPORT wb_status wb_comm_invite(wb_comm *comm, wb_id *id);
/* Local. Takes an invitation back, if it is still open. */
WB_EXPORT wb_status wb_comm_uninvite(wb_comm *comm, const wb_id *id);
/* Local. How many of the newcomers that this rank has invited are waiting in wb_comm_regroup. */
WB_EXPORT int wb_comm_applicants(wb_comm *comm);

/* For all living ranks and the newcomers, while no kernel or other thread uses the communicator or
 * its buffers. Leaves out the lost ranks, and those that do not come within WB_TIMEOUT_MS, and
 * admits all the newcomers or none. Collective calls then work again, and handles and graphs stay
 * valid. If wb_comm_epoch has not risen, the ranks have not regrouped. */
WB_EXPORT wb_status wb_comm_regroup(wb_comm *comm, int newcomers);
WB_EXPORT int wb_comm_epoch(const wb_comm *comm); /* regroups so far; -1 until admitted */

/* For libraries that keep something of their peers in a buffer. The follower is called in each
 * regroup, maybe several times, and once when the buffer goes. Only WB_REGROUP_LINKED is
 * collective: it may make collective calls that create no buffer, and must fail on all ranks or on
 * none. */
typedef enum wb_regroup_step {
    WB_REGROUP_ENTERED,  /* the links still work, and other ranks may be waiting for this one */
    WB_REGROUP_UNLINKED, /* no peer is mapped or connected */
    WB_REGROUP_LINKED,   /* the new ranks are */
    WB_REGROUP_FREED
} wb_regroup_step;
typedef wb_status (*wb_regroup_fn)(void *arg, wb_regroup_step step);
WB_EXPORT wb_status wb_buffer_follow_regroups(wb_comm *comm, wb_buffer buf, wb_regroup_fn follower,
                                              void *arg);

/* NULL in a forked child, where the calls that return a status fail with WB_ERR_ARG. */
WB_EXPORT wb_ctx wb_comm_ctx(const wb_comm *comm);
WB_EXPORT int wb_comm_rank(const wb_comm *comm);
WB_EXPORT int wb_comm_nranks(const wb_comm *comm);
WB_EXPORT int wb_comm_max_ranks(const wb_comm *comm);
WB_EXPORT int wb_comm_device(const wb_comm *comm);               /* an ordinal or WB_DEVICE_CPU */
WB_EXPORT wb_route wb_comm_route(const wb_comm *comm, int peer); /* NONE: not in the job */
WB_EXPORT const char *wb_comm_engine(const wb_comm *comm);       /* "none" if all are mapped */

/* False once a rank has died, aborted or left, or its host has fallen silent; a stopped rank lives.
 * Kernels launched later agree. */
WB_EXPORT bool wb_comm_alive(const wb_comm *comm, int peer);

/* The ranks of this host, and those with this rank's position on their hosts, in rising order and
 * with this one. Both return how many there are, and write at most `capacity`. */
WB_EXPORT int wb_comm_host_ranks(const wb_comm *comm, int *ranks, int capacity);
WB_EXPORT int wb_comm_rail_ranks(const wb_comm *comm, int *ranks, int capacity);

/* Collective, with the same size on every rank. The memory is zeroed and aligned to a page. */
WB_EXPORT wb_status wb_alloc(wb_comm *comm, size_t bytes, wb_buffer *buf);

/* Collective, with the same size on every rank: makes the caller's memory a buffer. It is aligned
 * to 32 bytes, may lie inside a larger allocation, and must stay until wb_free, wb_comm_destroy or
 * wb_reclaim returns WB_OK. It is not zeroed, so zero its signals first. */
WB_EXPORT wb_status wb_register(wb_comm *comm, void *ptr, size_t bytes, wb_buffer *buf);

/* Collective. Once a rank is lost, it waits for the survivors only if the memory is registered.
 * After a failure, wb_buffer_ptr says whether the buffer is still there. */
WB_EXPORT wb_status wb_free(wb_comm *comm, wb_buffer buf);

/* Local. Waits until no rank, lost ones included, can reach memory that was given to wb_register:
 * for after a failed wb_register, wb_free or wb_comm_destroy. WB_ERR_ARG while it is registered. */
WB_EXPORT wb_status wb_reclaim(const void *ptr, size_t bytes, int timeout_ms);

/* This rank's copy; NULL unless `buf` is a live buffer of `comm`. */
WB_EXPORT void *wb_buffer_ptr(const wb_comm *comm, wb_buffer buf);
/* A mapped peer's copy, as this rank's kernels address it; NULL for any other peer. */
WB_EXPORT void *wb_buffer_peer_ptr(const wb_comm *comm, wb_buffer buf, int peer);

/* Its size, and a number that is the same on every rank and that no other live buffer has. Both are
 * 0 unless `buf` is a live buffer of `comm`. */
WB_EXPORT size_t wb_buffer_bytes(const wb_comm *comm, wb_buffer buf);
WB_EXPORT int wb_buffer_number(const wb_comm *comm, wb_buffer buf);

/* Collective over the whole communicator. Each rank lists its team, so one call can make several
 * that do not overlap. A rank that is not in its own list gets a handle that is only to destroy. */
WB_EXPORT wb_status wb_team_create(wb_comm *comm, const int *ranks, int count, wb_team *team);
WB_EXPORT wb_status wb_team_destroy(wb_comm *comm, wb_team team);

/* Local, before or after a loss. From now on this rank's barriers of `team` leave out lost members
 * instead of failing, also in running kernels and captured graphs. */
WB_EXPORT wb_status wb_team_tolerate_loss(wb_comm *comm, wb_team team);

/* Stream-ordered calls; CUDA graphs may capture them. `stream` is a cudaStream_t, and a CPU rank
 * runs them at once. Later failures show in wb_comm_status.
 *
 * The put adds 1 to `sig` once its data has landed, and has freed its source before the stream goes
 * on. If the data fails or times out, no signal is sent, and all links to that peer are cut.
 *
 * The wait is for `count` more than the earlier stream waits on that signal took; `peer` and
 * `channel` name the link whose failure ends it. A wait or barrier that fails is not tried again:
 * the next is for the next signal or round. */
WB_EXPORT wb_status wb_stream_put_signal(wb_comm *comm, int peer, int channel, wb_location dst,
                                         wb_location src, size_t bytes, wb_location sig,
                                         void *stream);
WB_EXPORT wb_status wb_stream_wait(wb_comm *comm, int peer, int channel, wb_location sig,
                                   uint64_t count, void *stream);
WB_EXPORT wb_status wb_stream_barrier(wb_comm *comm, wb_team team, void *stream);

/* Host memory over sockets, for set-up. The all-gather is collective. Messages with one sender and
 * tag (0 or more) arrive in order, and a send does not wait for its receive. A message, or an
 * `all`, of more than WB_MAX_MESSAGE_BYTES is WB_ERR_ARG. */
WB_EXPORT wb_status wb_comm_allgather(wb_comm *comm, const void *mine, void *all, size_t bytes);
WB_EXPORT wb_status wb_comm_send(wb_comm *comm, int peer, int tag, const void *data, size_t bytes);
WB_EXPORT wb_status wb_comm_recv(wb_comm *comm, int peer, int tag, void *data, size_t bytes);

/* Collective. Meets the other ranks' host threads; it does not wait for kernels. */
WB_EXPORT wb_status wb_comm_barrier(wb_comm *comm);

/* For libraries on top of this one: stands in for a collective call that this rank will not make,
 * which then fails on the others with WB_ERR_ARG and `reason`. Always fails. */
WB_EXPORT wb_status wb_comm_refuse(wb_comm *comm, const char *reason);

/* The first failure that any kernel met. Makes no CUDA call and never blocks. */
WB_EXPORT wb_status wb_comm_status(wb_comm *comm);

/* Forgets that failure, so that the next one is kept. Links that have failed stay so. */
WB_EXPORT wb_status wb_comm_clear_status(wb_comm *comm);

/* Changes WB_TIMEOUT_MS and WB_LINK_TIMEOUT_MS for this rank; 0 leaves one as it is. From any
 * thread, at any time: running kernels and captured graphs follow. */
WB_EXPORT wb_status wb_comm_set_timeouts(wb_comm *comm, int timeout_ms, int link_timeout_ms);

/* From any thread, also while a kernel is stuck: prints the first failure, the lost ranks, and how
 * far each queue is reserved, rung and completed. */
WB_EXPORT wb_status wb_comm_report(wb_comm *comm, FILE *to);

/* From any thread: releases every local waiter, in kernels and on the host, for good. */
WB_EXPORT wb_status wb_comm_abort(wb_comm *comm);

/* For libraries on top of this one: sets wb_last_error(), and returns `status`. */
WB_EXPORT wb_status wb_error(wb_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

WB_EXPORT const char *wb_status_name(wb_status status);
WB_EXPORT const char *wb_last_error(void); /* this thread's last failure */
WB_EXPORT const char *wb_version(void);    /* of the library, as "major.minor.patch" */

#ifdef __cplusplus
}
#endif

#endif
