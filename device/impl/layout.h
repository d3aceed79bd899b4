/* The memory behind the handles, which the host writes and kernels read. Not part of the API: any
 * change here raises WB_LAYOUT_VERSION. Parts marked "frozen" never move, so that a kernel built
 * for another version can still say so. */
#ifndef WARPBELL_IMPL_LAYOUT_H
#define WARPBELL_IMPL_LAYOUT_H

#include <warpbell/device_types.h>

#define WBI_ALIGNED(bytes) __attribute__((aligned(bytes)))

#define WBI_MAX_BUFFERS 1024
#define WBI_MAX_QUEUE_DEPTH 32768

/* Deadlines count ticks of 2^20 ns, about a millisecond, so that 32 bits hold them. */
#define WBI_TICK_SHIFT 20

/* GPU and adapter atomics are not atomic against each other, so each has a word of the signal.
 * The third is what stream-ordered waits have taken. */
enum { WBI_SIGNAL_MAPPED_WORD = 0, WBI_SIGNAL_ENGINE_WORD = 8, WBI_SIGNAL_TAKEN_WORD = 16 };

/* Buffer 0 is the communicator's own. */
enum {
    WBI_SCRATCH_BUFFER = 0,
    WBI_SCRATCH_SINK = 0,      /* takes the results that nobody wants */
    WBI_SCRATCH_CONSTANT = 64, /* never written: what a flush reads */
    WBI_SCRATCH_FIXED_BYTES = 128
};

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
    WBI_OP_PUT_BULK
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
    WBI_CAUSE_PUTS_ABANDONED
} wbi_cause;

/* A status with its reason; 0 is success. Bits 0-7 hold the wb_status, 8-15 the wbi_cause, and
 * 16-31 the vendor's and the standard syndrome of an error completion. */
typedef uint32_t wbi_fault;
#define WBI_FAULT(status, cause) ((wbi_fault)(status) | (wbi_fault)(cause) << 8)
#define WBI_FAULT_STATUS(fault) ((wb_status)((fault)&0xff))
#define WBI_FAULT_CAUSE(fault) ((wbi_cause)((fault) >> 8 & 0xff))

/* Frozen. */
typedef struct wbi_failure {
    uint32_t valid; /* written last */
    wbi_fault fault;
    uint32_t operation;
    uint32_t route;
    uint64_t wanted, seen;
} wbi_failure;

/* In host memory, so that the host needs no CUDA call. A uint32_t for each rank follows: non-zero
 * once that rank is lost. Then comes a cut word for each peer and channel. */
typedef struct wbi_control {
    wbi_failure failure; /* frozen */
    uint32_t aborted;
    uint32_t timeout_ticks, link_timeout_ticks;
    uint32_t host_makes_cuts; /* it looks for has_new_cuts, and answers with WBI_CUT_MADE */
    uint32_t has_new_cuts;
} wbi_control;

WB_DEVICE_FN const uint32_t *wbi_lost_words(const wbi_control *control)
{
    return (const uint32_t *)(control + 1);
}

enum { WBI_CUT_NONE, WBI_CUT_WANTED, WBI_CUT_MADE };

#define wbi_cut_words(control, nranks) ((uint32_t *)((control) + 1) + (nranks))

/* A GPU's reads of one host word queue up behind each other, a microsecond or two apiece. So the
 * waiters of a link choose one lookout at a time, who reads the host's words for all of them. */
typedef struct wbi_control_cache {
    uint32_t claimed, refreshed; /* ticks */
    uint32_t timeout_ticks, link_timeout_ticks;
    uint32_t progress; /* changes whenever the queue is rung or completes something */

    /* Fixed. Worked out by a kernel, they would hold its registers through every wait. */
    const wbi_control *control;
    const uint32_t *lost_on_host; /* NULL unless the link has one peer */
    uint32_t *peer_lost;
} wbi_control_cache;

#define WBI_KNOWN_FLUSHED ((uint64_t)1 << 32) /* ... and visible at the target */
/* From this bit up, `known` counts the barrier's own words that directly follow a flush. */
#define WBI_KNOWN_BARRIER_WORD ((uint64_t)1 << 33)

/* An adapter counts from 0 in 16 bits. Starting just short of 2^32 makes the wrap an early event of
 * every job instead of a rare one. */
#define WBI_FIRST_INDEX 0xffff0000u

/* A link's flags. Its bits 8-15 hold the communicator's tag, and the top ones its peer. */
enum {
    WBI_LINK_MAPPED = 1,
    WBI_LINK_QUEUED = 2,
    WBI_LINK_CPU_DOORBELL = 4, /* a host thread watches the record; there is no doorbell */
    WBI_LINK_STRONG_ORDER = 8, /* keys are relaxed, so ordered WQEs must ask for order */
    WBI_LINK_FLUSH_ARRIVALS =
        16,                    /* this GPU shows an adapter's writes in order only when made to */
    WBI_LINK_MASKED_ADD = 32,  /* the engine has a 32-bit add */
    WBI_LINK_INLINE_PUTS = 64, /* a put of one word carries it in the WQE */
    WBI_LINK_FOREIGN_LAYOUT = 128,
    WBI_LINK_UNORDERED_WRITES = 1 << 16 /* adaptive routing: a WRITE may pass earlier ones */
};

#define WBI_LINK_PEER_SHIFT 17

/* A live communicator's tag is neither of these, so one comparison vets a link and a ref. */
enum { WBI_TAG_NO_BUFFER = 0, WBI_TAG_NO_PEER = 0xff };

/* What a poster needs of a send queue. */
typedef struct WBI_ALIGNED(16) wbi_sq {
    char *wqes;
    uint32_t qpn, depth;
} wbi_sq;

/* What its leader needs as well. */
typedef struct WBI_ALIGNED(16) wbi_doorbell {
    uint32_t *dbrec; /* the send counter of the doorbell record */
    uint64_t *uar;
} wbi_doorbell;

/* One for each peer and channel. The first 32 bytes are one cache sector, so making a link also
 * fetches what its first post needs, and the cursor is found without a load. */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): contended words have a line each
typedef struct WBI_ALIGNED(128) wbi_route_entry {
    uint32_t link_bits;
    wbi_fault fault; /* set once the link has failed for good */
    uint64_t *ready; /* a bit a slot, flipped once a lap */
    wbi_sq sq;
    wbi_doorbell doorbell;
    const char *cqe;
    char *scratch; /* this rank's buffer 0 */

    /* Kernels change the fault and what follows. Mapped links need no cursor. */
    wbi_control_cache control_cache;
    uint32_t peer_lost;               /* on channel 0 */
    WBI_ALIGNED(128) uint64_t cursor; /* next free index << 32 | slots reserved but not yet rung */
    WBI_ALIGNED(128) uint64_t known;  /* an index below which all is complete | WBI_KNOWN_FLUSHED */
} wbi_route_entry;

enum { WBI_ROUTE_NO_PEER, WBI_ROUTE_ANY_PEER, WBI_ROUTE_LOOPBACK, WBI_ROUTE_FIRST_PEER };

/* How one peer's copy of one buffer is reached. */
typedef struct WBI_ALIGNED(16) wbi_window {
    uint64_t delta;      /* added to a local address, gives the pointer or the WQE's address */
    uint32_t rkey, lkey; /* big-endian; lkey is for our own copy */
} wbi_window;

/* Values of failure_claimed. The second also keeps stream puts from being sent. */
enum { WBI_CLAIMED = 1, WBI_CLAIMED_AND_STREAM_FAILED };

/* What a wb_ctx points to. The routes follow it. Below it lie WBI_MAX_BUFFERS windows for each
 * peer, peer 0's nearest, so that a link finds both without a load. All frozen. */
typedef struct WBI_ALIGNED(128) wbi_ctx_header {
    uint32_t layout;
    int32_t rank, nranks, channels;
    wbi_control *control;
    uint32_t failure_claimed; /* in device memory, because PCIe may have no atomics */
} wbi_ctx_header;

/* What a wb_buffer points to. The handle's top 16 bits repeat the generation, which tells a freed
 * buffer from the next one in its slot. Frozen, but for the extent. */
typedef struct WBI_ALIGNED(32) wbi_buffer_entry {
    char *local;
    uint64_t extent; /* bytes << WBI_EXTENT_SHIFT | slot << 8 | tag */
    uint32_t stamp;  /* WB_LAYOUT_VERSION << 16 | generation; 0 when free */
} wbi_buffer_entry;

#define WBI_EXTENT_SHIFT 20
#define WBI_GENERATION_SHIFT 48

/* A team is a buffer: this, room for nranks members' numbers, and then a signal for each rank. */
typedef struct wbi_team_state {
    wb_ctx ctx;             /* frozen */
    uint64_t rounds;        /* of the barrier, passed or abandoned */
    uint64_t flushed_round; /* the open round, if its last try flushed this rank's puts */
    int32_t size;           /* 0 on a rank that is no member */
    uint32_t tolerates_loss;
} wbi_team_state;

/* A member's signal counts its arrivals. Its second half is the last round that it abandoned. */
enum { WBI_TEAM_ARRIVED = 0, WBI_TEAM_ABANDONED = 16 };

#define wbi_team_members(state) ((const int32_t *)((state) + 1))
#define WBI_TEAM_SIGNAL_OFFSET(nranks, rank) \
    (((size_t)(nranks) / 8 + 2 + (size_t)(rank)) * WB_SIGNAL_BYTES)

#endif
