/* The memory behind the handles, which the host writes and kernels read. Not part of the API: any
 * change here raises WB_LAYOUT_VERSION. Parts marked "frozen" never move, so that a kernel built
 * for another version can still say so. */
#ifndef WARPBELL_LAYOUT_H
#define WARPBELL_LAYOUT_H

#include <warpbell/types.h>

#define WB_ALIGNED(bytes) __attribute__((aligned(bytes)))

#define WB_MAX_BUFFERS 1024
#define WB_MAX_QUEUE_DEPTH 32768

/* Deadlines count ticks of 2^20 ns, about a millisecond, so that 32 bits hold them. */
#define WB_TICK_SHIFT 20

/* GPU and adapter atomics are not atomic against each other, so each has a word of the signal.
 * The third is what stream-ordered waits have taken. */
enum { WB_SIGNAL_MAPPED_WORD = 0, WB_SIGNAL_ENGINE_WORD = 8, WB_SIGNAL_TAKEN_WORD = 16 };

/* Buffer 0 is the communicator's own. */
enum {
    WB_SCRATCH_SLOT = 0,
    WB_SCRATCH_SINK = 0,      /* takes the results that nobody wants */
    WB_SCRATCH_CONSTANT = 64, /* never written: what a flush reads */
    WB_SCRATCH_FIXED_BYTES = 128
};

typedef enum wb_operation {
    WB_OP_LINK,
    WB_OP_PUT,
    WB_OP_PUT_SIGNAL,
    WB_OP_PUT_WORD,
    WB_OP_SIGNAL,
    WB_OP_TEST,
    WB_OP_WAIT,
    WB_OP_FLUSH,
    WB_OP_FLUSH_ALL,
    WB_OP_GET,
    WB_OP_ADD,
    WB_OP_BARRIER,
    WB_OP_PUT_PACKETS,
    WB_OP_WAIT_PACKETS,
    WB_OP_PUT_BULK
} wb_operation;

typedef enum wb_cause {
    WB_CAUSE_NONE,
    WB_CAUSE_LAYOUT, /* frozen */
    WB_CAUSE_NO_SUCH_PEER,
    WB_CAUSE_NO_SUCH_BUFFER,
    WB_CAUSE_RANGE,
    WB_CAUSE_ALIGNMENT,
    WB_CAUSE_SIGNAL_OP,
    WB_CAUSE_NOT_A_MEMBER,
    WB_CAUSE_DEADLINE,
    WB_CAUSE_QUEUE_STALLED,
    WB_CAUSE_ERROR_COMPLETION,
    WB_CAUSE_PEER_LOST,
    WB_CAUSE_ABORTED,
    WB_CAUSE_PACKETS,
    WB_CAUSE_BARRIER_ABANDONED,
    WB_CAUSE_PUTS_ABANDONED
} wb_cause;

/* A status with its reason; 0 is success. Bits 0-7 hold the wb_status, 8-15 the wb_cause, and 16-31
 * the vendor's and the standard syndrome of an error completion. */
typedef uint32_t wb_fault;
#define WB_FAULT(status, cause) ((wb_fault)(status) | (wb_fault)(cause) << 8)
#define WB_FAULT_STATUS(fault) ((wb_status)((fault)&0xff))
#define WB_FAULT_CAUSE(fault) ((wb_cause)((fault) >> 8 & 0xff))

/* Frozen. */
typedef struct wb_failure {
    uint32_t valid; /* written last */
    wb_fault fault;
    uint32_t operation;
    uint32_t route;
    uint64_t wanted, seen;
} wb_failure;

/* In host memory, so that the host needs no CUDA call. A uint32_t for each rank follows: non-zero
 * once that rank is lost. Then comes a cut word for each peer and channel. */
typedef struct wb_control {
    wb_failure failure; /* frozen */
    uint32_t aborted;
    uint32_t timeout_ticks, link_timeout_ticks;
    uint32_t host_makes_cuts; /* it looks for has_new_cuts, and answers with WB_CUT_MADE */
    uint32_t has_new_cuts;
} wb_control;

enum { WB_CUT_NONE, WB_CUT_WANTED, WB_CUT_MADE };

#define wb_cut_words(control, nranks) ((uint32_t *)((control) + 1) + (nranks))

/* A GPU's reads of one host word queue up behind each other, a microsecond or two apiece. So the
 * waiters of a link choose one lookout at a time, who reads the host's words for all of them. */
typedef struct wb_lookout {
    uint32_t claimed, refreshed; /* ticks */
    uint32_t timeout_ticks, link_timeout_ticks;
    uint32_t progress; /* changes whenever the queue is rung or completes something */

    /* Fixed. Worked out by a kernel, they would hold its registers through every wait. */
    const wb_control *control;
    const uint32_t *lost_on_host; /* NULL unless the link has one peer */
    uint32_t *peer_lost;
} wb_lookout;

#define WB_KNOWN_FLUSHED ((uint64_t)1 << 32) /* ... and visible at the target */
/* From this bit up, `known` counts the barrier's own words that directly follow a flush. */
#define WB_KNOWN_BARRIER_WORD ((uint64_t)1 << 33)

/* An adapter counts from 0 in 16 bits. Starting just short of 2^32 makes the wrap an early event of
 * every job instead of a rare one. */
#define WB_FIRST_INDEX 0xffff0000u

/* A link's flags. Its bits 8-15 hold the communicator's tag, and the top ones its peer. */
enum {
    WB_LINK_MAPPED = 1,
    WB_LINK_QUEUED = 2,
    WB_LINK_HOST_RUNG = 4,       /* a host thread watches the record; there is no doorbell */
    WB_LINK_STRONG_ORDER = 8,    /* keys are relaxed, so ordered WQEs must ask for order */
    WB_LINK_FLUSH_ARRIVALS = 16, /* this GPU shows an adapter's writes in order only when made to */
    WB_LINK_MASKED_ADD = 32,     /* the engine has a 32-bit add */
    WB_LINK_INLINE_PUTS = 64,    /* a put of one word carries it in the WQE */
    WB_LINK_FOREIGN_LAYOUT = 128,
    WB_LINK_UNORDERED_WRITES = 1 << 16 /* adaptive routing: a WRITE may pass earlier ones */
};

#define WB_LINK_PEER_SHIFT 17

/* A live communicator's tag is neither of these, so one comparison vets a link and a ref. */
enum { WB_TAG_NO_BUFFER = 0, WB_TAG_NO_PEER = 0xff };

/* What a poster needs of a send queue. */
typedef struct WB_ALIGNED(16) wb_ring {
    char *blocks;
    uint32_t qpn, depth;
} wb_ring;

/* What its leader needs as well. */
typedef struct WB_ALIGNED(16) wb_bell {
    uint32_t *record; /* the send counter of the doorbell record */
    uint64_t *doorbell;
} wb_bell;

/* One for each peer and channel. The first 32 bytes are one cache sector, so making a link also
 * fetches what its first post needs, and the cursor is found without a load. */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): contended words have a line each
typedef struct WB_ALIGNED(128) wb_route_entry {
    uint32_t link_bits;
    wb_fault fault;  /* set once the link has failed for good */
    uint64_t *ready; /* a bit a slot, flipped once a lap */
    wb_ring ring;
    wb_bell bell;
    const char *cqe;
    char *scratch; /* this rank's buffer 0 */

    /* Kernels change the fault and what follows. Mapped links need no cursor. */
    wb_lookout lookout;
    uint32_t peer_lost;              /* on channel 0 */
    WB_ALIGNED(128) uint64_t cursor; /* next free index << 32 | slots reserved but not yet rung */
    WB_ALIGNED(128) uint64_t known;  /* an index below which all is complete | WB_KNOWN_FLUSHED */
} wb_route_entry;

enum { WB_ROUTE_NO_PEER, WB_ROUTE_ANY_PEER, WB_ROUTE_LOOPBACK, WB_ROUTE_FIRST_PEER };

/* How one peer's copy of one buffer is reached. */
typedef struct WB_ALIGNED(16) wb_window {
    uint64_t delta;      /* added to a local address, gives the pointer or the WQE's address */
    uint32_t rkey, lkey; /* big-endian; lkey is for our own copy */
} wb_window;

/* Values of failure_claimed. The second also keeps stream puts from being sent. */
enum { WB_CLAIMED = 1, WB_CLAIMED_AND_STREAM_FAILED };

/* What a wb_ctx points to. The routes follow it. Below it lie WB_MAX_BUFFERS windows for each peer,
 * peer 0's nearest, so that a link finds both without a load. All frozen. */
typedef struct WB_ALIGNED(128) wb_ctx_header {
    uint32_t layout;
    int32_t rank, nranks, channels;
    wb_control *control;
    uint32_t failure_claimed; /* in device memory, because PCIe may have no atomics */
} wb_ctx_header;

/* What a wb_buffer points to. The handle's top 16 bits repeat the generation, which tells a freed
 * buffer from the next one in its slot. Frozen, but for the extent. */
typedef struct WB_ALIGNED(32) wb_buffer_entry {
    char *local;
    uint64_t extent; /* bytes << WB_EXTENT_SHIFT | slot << 8 | tag */
    uint32_t stamp;  /* WB_LAYOUT_VERSION << 16 | generation; 0 when free */
} wb_buffer_entry;

#define WB_EXTENT_SHIFT 20
#define WB_GENERATION_SHIFT 48

/* A team is a buffer: this, room for nranks members' numbers, and then a signal for each rank. */
typedef struct wb_team_state {
    wb_ctx ctx;             /* frozen */
    uint64_t rounds;        /* of the barrier, passed or abandoned */
    uint64_t flushed_round; /* the open round, if its last try flushed this rank's puts */
    int32_t size;           /* 0 on a rank that is no member */
    uint32_t tolerates_loss;
} wb_team_state;

/* A member's signal counts its arrivals. Its second half is the last round that it abandoned. */
enum { WB_TEAM_ARRIVED = 0, WB_TEAM_ABANDONED = 16 };

#define wb_team_members(state) ((const int32_t *)((state) + 1))
#define WB_TEAM_SIGNAL_OFFSET(nranks, rank) \
    (((size_t)(nranks) / 8 + 2 + (size_t)(rank)) * WB_SIGNAL_BYTES)

#endif
