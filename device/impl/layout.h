/* The memory behind the handles, which the host sets up and kernels use.
 *
 * Like all of impl/, this is private: programs must not use a wbi_ or WBI_ name. But their kernels
 * inline these offsets, so any change of layout raises WB_LAYOUT_VERSION. Parts marked "frozen"
 * never move, so that a kernel built for another version can still report the mismatch.
 *
 * THE CONTEXT is one block of the rank's memory (the GPU's, for a GPU rank). Windows lie below the
 * header and routes above it, so a link finds both by arithmetic, without a load.
 *
 *   low addresses  +--------------------------+
 *                  | windows of the last peer |  wbi_window, WBI_MAX_BUFFERS for each peer and
 *                  | ...                      |  adapter, by buffer index
 *                  | windows of peer 0        |
 *        wb_ctx -> +--------------------------+
 *                  | header                   |  wbi_ctx_header
 *                  +--------------------------+
 *                  | 3 special routes         |  wbi_route_entry; a peer's is number
 *                  | routes of peer 0         |  WBI_ROUTE_FIRST_PEER + peer * channels + channel
 *                  | ...                      |
 *                  | an atomics route a peer  |  how fetch.h reaches a mapped peer's engine
 *                  +--------------------------+
 *     wb_buffer -> | buffer entries           |  wbi_buffer_entry, WBI_MAX_BUFFERS of them
 *                  +--------------------------+
 *                  | ready bits               |  for each route, a bit for each slot (queue.h)
 *   high addresses +--------------------------+
 *
 * The tables have room for max_ranks, so nothing moves when a rank is added.
 * A queue's ring, dbrec, UAR and CQE belong to the engine. Its route points to them.
 *
 * THE CONTROL BLOCK is pinned host memory, so that the host can use it without a CUDA call.
 *
 *   header.control -> +-------------+
 *                     | wbi_control |  the first failure, abort, timeouts
 *                     | lost words  |  a uint32_t for each rank: non-zero once it is lost
 *                     | cut words   |  a uint32_t for each peer and channel (cut.h)
 *                     +-------------+
 *
 * A SIGNAL is 32 bytes of a buffer. The atomics of a GPU and of two adapters are not atomic against
 * each other, so each has a word of its own, and the signal's value is their sum.
 *
 *   0              8              16             24             32
 *   +--------------+--------------+--------------+--------------+
 *   | mapped word  | engine word  | taken word   | second word  |
 *   +--------------+--------------+--------------+--------------+
 *
 * A TEAM is a buffer. Member r writes only pair r of signals, in every member's copy (barrier.h).
 *
 *   +----------------+-----------------------------+--------+-----+--------------------+
 *   | wbi_team_state | members: room for max_ranks | pair 0 | ... | pair max_ranks - 1 |
 *   +----------------+-----------------------------+--------+-----+--------------------+ */
#ifndef WARPBELL_IMPL_LAYOUT_H
#define WARPBELL_IMPL_LAYOUT_H

#include <warpbell/device_types.h>

#define WBI_ALIGNED(bytes) __attribute__((aligned(bytes)))

#define WBI_MAX_BUFFERS 1024
#define WBI_MAX_ADAPTERS 2 /* a signal has a word for each */
#define WBI_MAX_QUEUE_DEPTH 32768

/* Deadlines count ticks of 2^20 ns, about a millisecond, so that 32 bits hold them. */
#define WBI_TICK_SHIFT 20

/* Byte offsets in a signal. Mapped senders update the first word, and queued senders the second.
 * The third is how much of the value stream-ordered waits have consumed. The last takes the adds
 * that come through a rank's second adapter. */
enum {
    WBI_SIGNAL_MAPPED_WORD = 0,
    WBI_SIGNAL_ENGINE_WORD = 8,
    WBI_SIGNAL_TAKEN_WORD = 16,
    WBI_SIGNAL_SECOND_WORD = 24
};

/* Buffer 0 is the communicator's own scratch buffer. The other values are byte offsets in it. */
enum {
    WBI_SCRATCH_BUFFER = 0,
    WBI_SCRATCH_SINK = 0,      /* takes the results that nobody wants */
    WBI_SCRATCH_CONSTANT = 64, /* never written: what a flush reads */
    WBI_SCRATCH_FIXED_BYTES = 128
};

/* The call that failed, for the message that the host makes of a wbi_failure. */
typedef enum wbi_operation {
    WBI_OP_LINK,
    WBI_OP_PUT,
    WBI_OP_PUT_SIGNAL,
    WBI_OP_PUT_WORD,
    WBI_OP_SIGNAL,
    WBI_OP_TEST,
    WBI_OP_WAIT,
    WBI_OP_FLUSH,
    WBI_OP_FLUSH_ALL,
    WBI_OP_GET,
    WBI_OP_ADD,
    WBI_OP_BARRIER,
    WBI_OP_PUT_PACKETS,
    WBI_OP_WAIT_PACKETS,
    WBI_OP_PUT_BULK,
    WBI_OP_PUT_MANY,
    WBI_OP_FETCH_ADD,
    WBI_OP_FETCH_COMPARE_SWAP
} wbi_operation;

typedef enum wbi_cause {
    WBI_CAUSE_NONE,
    WBI_CAUSE_LAYOUT, /* frozen */
    WBI_CAUSE_NO_SUCH_PEER,
    WBI_CAUSE_NO_SUCH_BUFFER,
    WBI_CAUSE_RANGE,
    WBI_CAUSE_ALIGNMENT,
    WBI_CAUSE_SIGNAL_OP,
    WBI_CAUSE_NOT_A_MEMBER,
    WBI_CAUSE_DEADLINE,
    WBI_CAUSE_QUEUE_STALLED,
    WBI_CAUSE_ERROR_COMPLETION,
    WBI_CAUSE_PEER_LOST,
    WBI_CAUSE_ABORTED,
    WBI_CAUSE_PACKETS,
    WBI_CAUSE_BARRIER_ABANDONED,
    WBI_CAUSE_PUTS_ABANDONED,
    WBI_CAUSE_NOT_CONNECTED,
    WBI_CAUSE_ATOMICS_NOT_CONNECTED,
    WBI_CAUSE_LIST_ENTRY,
    WBI_CAUSE_LIST_COUNT
} wbi_cause;

/* A status with its reason; 0 is success. Bits 0-7 hold the wb_status, 8-15 the wbi_cause, and
 * 16-31 the vendor's and the standard syndrome of an error completion. */
typedef uint32_t wbi_fault;
#define WBI_FAULT(status, cause) ((wbi_fault)(status) | (wbi_fault)(cause) << 8)
#define WBI_FAULT_STATUS(fault) ((wb_status)((fault)&0xff))
#define WBI_FAULT_CAUSE(fault) ((wbi_cause)((fault) >> 8 & 0xff))

/* The first failure that a kernel met, for the host to report (failure.h). Frozen. */
typedef struct wbi_failure {
    uint32_t valid; /* written last */
    wbi_fault fault;
    uint32_t operation;
    uint32_t route;
    uint64_t wanted, seen; /* figures for the message; their meaning depends on the cause */
} wbi_failure;

/* The start of the control block. The lost words and the cut words follow it. */
typedef struct wbi_control {
    wbi_failure failure; /* frozen */
    uint32_t aborted;
    uint32_t timeout_ticks, link_timeout_ticks;
    uint32_t host_makes_cuts; /* a host thread polls has_new_cuts, and sets WBI_CUT_MADE */
    uint32_t has_new_cuts;
} wbi_control;

WB_DEVICE_FN const uint32_t *wbi_lost_words(const wbi_control *control)
{
    return (const uint32_t *)(control + 1);
}

/* Values of a cut word. */
enum { WBI_CUT_NONE, WBI_CUT_WANTED, WBI_CUT_MADE };

#define wbi_cut_words(control, max_ranks) ((uint32_t *)((control) + 1) + (max_ranks))

/* A link's copy of the control block, in the rank's memory. A GPU's reads of one host word queue up
 * behind each other, a microsecond or two apiece. So one of the link's waiters at a time refreshes
 * this copy, and the others read only the copy (deadline.h). */
typedef struct wbi_control_cache {
    uint32_t claimed, refreshed; /* ticks: of the last refresh begun, and the last finished */
    uint32_t timeout_ticks, link_timeout_ticks;
    uint32_t progress; /* changes whenever the queue is rung or completes something */

    /* These never change. A kernel could compute them, but the results would then occupy registers
     * through every wait. */
    const wbi_control *control;
    const uint32_t *lost_on_host; /* the peer's lost word; NULL on the special routes */
    uint32_t *peer_lost;          /* where wb_alive looks for that peer */
} wbi_control_cache;

/* The low 32 bits of a route's `known` are an index below which all is complete. This bit says that
 * all of that is also visible at the target. */
#define WBI_KNOWN_FLUSHED ((uint64_t)1 << 32)
/* From this bit up, `known` counts the words that barriers have posted directly after that flush.
 * Those do not count as unflushed work (wbi_is_settled). */
#define WBI_KNOWN_BARRIER_WORD ((uint64_t)1 << 33)

/* A queue's first index. Its low 16 bits must be 0, where an adapter starts counting. Starting just
 * short of 2^32 makes the wrap an early event of every job instead of a rare one. */
#define WBI_FIRST_INDEX 0xffff0000u

/* The flags in wb_link.bits. Bits 8-15 hold the communicator's tag, and those from
 * WBI_LINK_PEER_SHIFT up hold the peer. */
enum {
    WBI_LINK_MAPPED = 1,                 /* the peer is reached by loads and stores */
    WBI_LINK_QUEUED = 2,                 /* the peer is reached through a send queue */
    WBI_LINK_CPU_DOORBELL = 4,           /* a host thread watches the dbrec; kernels skip the UAR */
    WBI_LINK_STRONG_ORDER = 8,           /* keys are relaxed, so ordered WQEs must ask for order */
    WBI_LINK_FLUSH_ARRIVALS = 16,        /* a GPU before Hopper: see wbi_flush_arrivals */
    WBI_LINK_MASKED_ATOMICS = 32,        /* the engine has 32-bit atomics */
    WBI_LINK_INLINE_PUTS = 64,           /* a put of one word carries it in the WQE */
    WBI_LINK_FOREIGN_LAYOUT = 128,       /* the kernel was built for another WB_LAYOUT_VERSION */
    WBI_LINK_UNORDERED_WRITES = 1 << 16, /* adaptive routing: a WRITE may pass earlier ones */
    WBI_LINK_SECOND_ADAPTER = 1 << 17 /* with the peer above it, this numbers the link's windows */
};

#define WBI_LINK_PEER_SHIFT 18

/* Links and refs carry their communicator's tag, from 1 to 254, and bad ones carry these. So one
 * comparison of tags refuses a bad ref, a bad link, or a ref of another communicator. */
enum { WBI_TAG_NO_BUFFER = 0, WBI_TAG_NO_PEER = 0xff };

/* A send queue's ring, which every poster needs: its address, the queue pair's number, and how many
 * slots it has. */
typedef struct WBI_ALIGNED(16) wbi_sq {
    char *wqes;
    uint32_t qpn, depth;
} wbi_sq;

/* The doorbell record and the UAR register. Only the thread that rings uses them. */
typedef struct WBI_ALIGNED(16) wbi_doorbell {
    uint32_t *dbrec; /* the send counter of the doorbell record */
    uint64_t *uar;
} wbi_doorbell;

/* What a wb_link refers to: the state of one peer on one channel. The first 32 bytes are one cache
 * sector, so making a link also fetches what its first post needs. The cursor is a field, so a post
 * finds it without a load. queue.h explains the queue's fields. */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): contended words have a line each
typedef struct WBI_ALIGNED(128) wbi_route_entry {
    uint32_t link_bits;
    wbi_fault fault; /* set once the link has failed for good */
    uint64_t *ready; /* the queue's ready bits */
    wbi_sq sq;
    wbi_doorbell doorbell;
    const char *cqe;
    char *scratch; /* this rank's buffer 0 */

    /* Kernels change `fault` and the fields from here on. Mapped links use no cursor or `known`. */
    wbi_control_cache control_cache;
    uint32_t peer_lost;               /* what wb_alive reads; used on channel 0 only */
    uint32_t big_endian_results;      /* of 64-bit atomics; it never changes */
    WBI_ALIGNED(128) uint64_t cursor; /* next << 32 | pending */
    WBI_ALIGNED(128) uint64_t known;  /* an index, and the WBI_KNOWN_ bits above it */
} wbi_route_entry;

/* Route numbers. The special routes serve a peer that does not exist, waits on WB_ANY_PEER, and the
 * queue to this rank itself, for wbi_flush_arrivals and for fetching atomics. */
enum { WBI_ROUTE_NO_PEER, WBI_ROUTE_ANY_PEER, WBI_ROUTE_LOOPBACK, WBI_ROUTE_FIRST_PEER };

/* The route of fetching atomics to a mapped peer. It is mapped too if the job has no engine. */
WB_DEVICE_FN uint32_t wbi_atomics_route(int rank, int max_ranks, int channels, int peer)
{
    return (uint32_t)(peer == rank ? (int)WBI_ROUTE_LOOPBACK
                                   : WBI_ROUTE_FIRST_PEER + max_ranks * channels + peer);
}

/* How one peer's copy of one buffer is reached. A queued peer has a window for each adapter. A
 * mapped peer's first is for loads and stores. Its second is for the first adapter, so its atomics
 * route has WBI_LINK_SECOND_ADAPTER. */
typedef struct WBI_ALIGNED(16) wbi_window {
    uint64_t delta;      /* added to a local address, gives the pointer or the WQE's address */
    uint32_t rkey, lkey; /* big-endian; lkey is for our own copy */
} wbi_window;

/* Values of failure_claimed, which is 0 until a thread wins the right to write the wbi_failure. The
 * second value also keeps stream puts from being sent. */
enum { WBI_CLAIMED = 1, WBI_CLAIMED_AND_STREAM_FAILED };

/* What a wb_ctx points to. It is frozen, and so are the places of the routes and of the first row
 * of windows. `nranks` changes only while no kernel runs. */
typedef struct WBI_ALIGNED(128) wbi_ctx_header {
    uint32_t layout;
    int32_t rank, nranks, channels;
    wbi_control *control;
    uint32_t failure_claimed; /* in device memory, because PCIe may have no atomics */
    int32_t max_ranks;
} wbi_ctx_header;

/* What a wb_buffer points to. The handle's top 16 bits repeat the generation, which tells a freed
 * buffer from the next one with the same index. Frozen, except for the extent. */
typedef struct WBI_ALIGNED(32) wbi_buffer_entry {
    char *local;     /* this rank's copy */
    uint64_t extent; /* bytes << WBI_EXTENT_SHIFT | buffer index << 8 | tag */
    uint32_t stamp;  /* WB_LAYOUT_VERSION << 16 | generation; 0 when free */
} wbi_buffer_entry;

#define WBI_EXTENT_SHIFT 20
#define WBI_GENERATION_SHIFT 48

/* The start of a team's buffer. Peers never write it. */
typedef struct wbi_team_state {
    wb_ctx ctx;             /* frozen */
    uint64_t rounds;        /* how many barriers this rank has passed or abandoned */
    uint64_t flushed_round; /* the open round, if its last try flushed this rank's puts */
    int32_t size;           /* 0 on a rank that is no member */
    uint32_t tolerates_loss;
} wbi_team_state;

/* Byte offsets of a member's two signals: the last round at which it arrived, and the last that it
 * abandoned. */
enum { WBI_TEAM_ARRIVED = 0, WBI_TEAM_ABANDONED = WB_SIGNAL_BYTES };

#define wbi_team_members(state) ((const int32_t *)((state) + 1))
#define WBI_TEAM_SIGNAL_OFFSET(max_ranks, rank) \
    (((size_t)(max_ranks) / 8 + 2 + 2 * (size_t)(rank)) * WB_SIGNAL_BYTES)

#endif
