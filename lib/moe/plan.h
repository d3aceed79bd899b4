/* Where everything lies in the registered buffer. common/exchange.h explains the terms. With R
 * ranks, the buffer holds:
 *
 *     moe_state           this rank's counters and claims
 *     mask                2 R words
 *     moe_peer            R of them: credits, arrivals and signals
 *     dispatch inbox      2 sides x R senders x one message
 *     dispatch outbox     a message for each side, and one for cautious sends
 *
 *   for inbox/:
 *     moves               R x 2 sides x a word for each place; see places.h
 *     combine inbox       2 sides x a row for each place, and then the spare rows
 *     combine outbox      2 sides x a pool of rows
 *
 *   for rings/:
 *     seats               which ranks make up each node
 *     boxes               2 R: what ranks without a link to each other say; see common/boxes.h
 *     flows               what the running kernel does with each rank
 *     marks               3 sets x R x a moe_mark for each cell of a ring
 *     tallies             the counts from which a dispatch works out its positions
 *     stage               the ring in which a large dispatch's tokens wait
 *     combine rings       R on the way out, and R on the way in from queued ranks
 *
 * A message is a moe_letter, the receiver's counts, and the tokens. An outbox has the tokens, and
 * then the letters and counts for all receivers. A large dispatch uses a message's tokens as a
 * ring. */
#ifndef WB_MOE_PLAN_H
#define WB_MOE_PLAN_H

#include <warpbell/device.h>
#include <warpbell/moe.h>

#define MOE_THREADS 512
#define MOE_SCALE_GROUP 128
#define MOE_PIECE_BYTES 7168u    /* of a token, that a warp copies at once */
#define MOE_PIECE_CHANNELS 1024u /* of a token, that a warp quantises at once */
#define MOE_SLICE_BYTES 1024u    /* the most of each row in a list that a warp sums */
#define MOE_PADDING_WARPS 8      /* that share the marking of an expert's unused rows */

#define MOE_MOST_PARTS 256u

#define MOE_NOBODY 0xffffffffu  /* in place of a rank */
#define MOE_NOWHERE 0xffffffffu /* in place of a row */

/* What one kernel adds to a counter, however many blocks it has. */
#define MOE_WHOLE ((uint64_t)1 << 16)

/* The kinds of exchange. Each has two slots. */
enum { MOE_DISPATCH, MOE_COMBINE };
#define MOE_SLOTS 4

/* What all ranks must agree on in a dispatch. */
enum {
    MOE_TERM_FORMAT,
    MOE_TERM_FLAGS,
    MOE_TERM_LAYOUT,
    MOE_TERM_MAX_TOKENS,
    MOE_TERM_HIDDEN,
    MOE_TERM_EXPERTS,
    MOE_TERM_TOP_K, /* 0 where ranks may differ */
    MOE_TERM_ROW_BYTES,
    MOE_TERM_SCALE_WORDS,
    MOE_TERM_BUFFER,
    MOE_TERM_HANDLE, /* the low bits of the replayed dispatch's number + 1 */
    MOE_TERMS
};

/* Beside the wb_moe_flags, for wb_moe_count. */
#define MOE_ONLY_COUNTS 0x100u

typedef struct __attribute__((aligned(16))) moe_terms {
    uint32_t values[MOE_TERMS];
    uint32_t tokens; /* the sender's own */
} moe_terms;

/* How a sender cuts its tokens into the cells of a ring. See rings/dispatch.h. */
typedef struct moe_chunking {
    uint32_t top_k, token_bytes, chunk_tokens, chunks;
    uint32_t stage_depth, inbox_depth; /* cells */
    uint64_t x_at;                     /* in the caller's buffer, if it is read in place */
} moe_chunking;

/* What a sender tells all receivers alike. The inboxes use only the terms, top_k and chunk_tokens,
 * which is a part's. */
typedef struct moe_header {
    moe_terms terms;
    moe_chunking chunking;
    uint64_t exchange, stage_at;
} moe_header;

/* A dispatch's message begins with this. A count for each of the receiver's experts follows. */
typedef struct moe_letter {
    moe_header header;
    uint32_t tokens, choices; /* for the receiver */
    /* For rings/. */
    uint32_t holder;     /* the rank in whose memory the receiver finds the tokens */
    uint32_t readers[2]; /* a bit for each position on its node that has the same holder */
    uint64_t digest;     /* in a box: of the rest, with the counts */
} moe_letter;

WB_DEVICE_FN uint32_t moe_letter_bytes(uint32_t local_experts)
{
    return (uint32_t)sizeof(moe_letter) + (local_experts + 3) / 4 * 16;
}

/* The work of the running kernel of rings/. Its first block sets this up. */
typedef struct moe_pass {
    uint64_t next_task, finished_blocks, last_beat;
    uint64_t exchange; /* its number + 1, or 0 if it was refused */
    uint32_t steps;
    uint32_t relayed; /* the senders whose relay this rank is */
    uint32_t spoilt;  /* 1 if all of a combine's tokens are NaN */
} moe_pass;

/* At the start of the buffer. Only this rank writes it. */
typedef struct moe_state {
    uint64_t tickets[2];          /* MOE_WHOLE for each send of a kind */
    uint64_t epoch;               /* the number of the first exchange since the last reset */
    uint64_t spares_used;         /* see inbox/places.h */
    uint64_t received[MOE_SLOTS]; /* MOE_WHOLE for each round taken out of a slot */
    uint64_t credited[MOE_SLOTS]; /* the rounds for which we have sent credits */
    uint64_t finished_blocks; /* the running send's shares, and above bit 32 its cautious blocks */
    uint64_t failures, traps; /* counts, which pick the one thread that reports or traps */
    uint64_t done[MOE_SLOTS]; /* the exchange + 1 in which we last finished reading peers' memory */
    uint64_t started, set_up; /* MOE_WHOLE and 1 for each kernel of rings/ that has tasks */
    moe_header sending;       /* our last dispatch through the rings */
    moe_pass pass;
    uint64_t claims[2][MOE_MOST_PARTS]; /* for each kind; see inbox/parts.h */
    uint64_t has_all_links;             /* 1 once boxes are no longer needed; the host writes it */
} moe_state;

/* Where a rank's rows for us lie, if we read them in place. */
typedef struct moe_offer {
    uint64_t buffer, at;
} moe_offer;

/* What we know of one rank. It writes masked_us, heartbeat, credit, refusals, offers and has_read,
 * and announces its rows. */
typedef struct __attribute__((aligned(WB_SIGNAL_BYTES))) moe_peer {
    char *mapped;       /* its buffer, or NULL if it is queued */
    uint64_t masked_us; /* its epoch + 1, once it has masked us */
    uint64_t told;      /* 1 once we have told it that we masked it */
    uint64_t heartbeat; /* its clock, when it last said that it is held up by another rank */
    /* Twice the rounds that it has received, plus MOE_HAS_MOVED_PLACES. */
    uint64_t credit[MOE_SLOTS];
    /* MOE_WHOLE for each round whose rows are all here. A mapped rank adds to it; for a queued rank
     * we do, when its signal shows. A block that gives up sets MOE_GIVEN_UP in this same word, so
     * all blocks agree on which came first. */
    uint64_t arrivals[MOE_SLOTS];
    uint64_t stamps[2];     /* of its last combine on each side */
    uint64_t fenced_off[2]; /* 1 once the places that it may write on that side are out of use */
    char signals[MOE_SLOTS][WB_SIGNAL_BYTES]; /* a queued rank sets them to its stamps */
    uint64_t left[MOE_SLOTS];   /* whether we have dropped its tokens; see rings/cells.h */
    uint64_t refusals;          /* a bit for each position on its node that it has masked */
    uint64_t holder;            /* the rank that gets our running dispatch's tokens for it */
    uint64_t heard, heard_at;   /* in a pass: its heartbeat, and by our clock when that was new */
    moe_offer offers[2];        /* of its last combine in place on each side */
    uint64_t has_read[2];       /* the round + 1 in which it last finished reading our offer */
    const struct moe_peer *box; /* with its words for us, at its relay; or NULL */
} moe_peer;

#define MOE_HAS_MOVED_PLACES 1u
#define MOE_GIVEN_UP ((uint64_t)1 << 63)

/* A send's stamp is (round + 1) << MOE_STAMP_ROUND_SHIFT. A combine's also names the dispatch
 * that it answers, and has these. */
#define MOE_STAMP_ROUND_SHIFT 25
enum {
    MOE_STAMP_DISPATCH = (1 << 17) - 1,
    /* How the sender combines, on which all must agree. */
    MOE_STAMP_ALL_WEIGHTS = 1 << 17,
    MOE_STAMP_RINGS = 1 << 18,
    MOE_STAMP_EARLY = 1 << 19,
    MOE_STAMP_WEIGHTS = 1 << 20,
    MOE_STAMP_IN_PLACE = 1 << 21,
    MOE_STAMP_MODE = MOE_STAMP_ALL_WEIGHTS | MOE_STAMP_RINGS | MOE_STAMP_EARLY | MOE_STAMP_WEIGHTS |
                     MOE_STAMP_IN_PLACE,
    /* What the sender has to tell. */
    MOE_STAMP_OVERFLOWED = 1 << 22, /* its dispatch had to drop rows */
    MOE_STAMP_INCOMPLETE = 1 << 23, /* its dispatch did not get all of the receiver's tokens */
    MOE_STAMP_RELAYED = 1 << 24,    /* its tokens' rows are to be summed on their relay */
    MOE_STAMP_NEWS = MOE_STAMP_OVERFLOWED | MOE_STAMP_INCOMPLETE | MOE_STAMP_RELAYED
};

/* A rank's place on its node. A node's ranks lie together in the list of ranks by node, and the
 * index of its first names the node. */
#define MOE_LARGEST_NODE 64
typedef struct moe_seat {
    uint32_t node, size, position;
    uint16_t listed;   /* the entry of that list with this seat's index */
    uint16_t is_boxed; /* it and this rank can do without a link (common/boxes.h) */
} moe_seat;

/* The state of one cell of a ring. See rings/cells.h. */
typedef struct moe_mark {
    char signal[WB_SIGNAL_BYTES]; /* a queued rank has filled our cell */
    uint64_t filled;              /* we have filled our cell, for mapped ranks to read */
    uint64_t taken;               /* we have read a mapped rank's cell */
    uint64_t credit;              /* a queued rank has read its cell */
    uint64_t sent;                /* our puts have left our cell; see moe_await_landing too */
} moe_mark;

#define MOE_MARK_SETS 3 /* one for each side of the dispatch; combines run one at a time */

/* Where a dispatch finds one sender's tokens. */
typedef struct moe_source {
    char *rows, *choices; /* the two arrays of its ring */
    const char *x;        /* its values, if they are read in place */
    uint64_t readers;     /* if we are its relay, a bit for each position that reads here */
    uint32_t holder, tokens, top_k, token_bytes, chunk_tokens, chunks, depth, local_experts;
} moe_source;

/* What a combine does with one rank. */
typedef struct moe_duty {
    /* For its tokens. */
    uint32_t role, tokens, top_k, lag;
    uint32_t reader; /* the rank that takes our rows */
    /* For our tokens. */
    uint32_t supplier; /* the rank from whose ring its rows come, or MOE_NOBODY */
    uint32_t relayed;  /* 1 if they come in a sum for its whole node */
    uint32_t spoilt;   /* 1 if it has told us that they will not come */
} moe_duty;

typedef struct moe_flow {
    union {
        moe_source source;
        moe_duty duty;
    };
    uint32_t relayed; /* the entry with this flow's index, in the list of senders that we relay */
} moe_flow;

/* Follows a row in a combine's ring. The token's weights follow it. */
typedef struct moe_tail {
    uint64_t lacking, late; /* in a relay's sum: the positions left out, and those of them late */
    uint64_t x_at;          /* where the row is instead, if `buffer` is not 0 */
    uint32_t buffer, unused;
} moe_tail;

typedef struct moe_plan {
    uint32_t nranks, top_k, small_tokens;
    uint32_t pool_rows; /* in each of the combine's two outboxes */
    uint32_t places;    /* in each of the combine's two inboxes: one for each token and k */
    uint32_t spare_rows;
    uint32_t place_bytes; /* of a row with its weights */
    uint32_t most_cells, tally_words;

    /* Offsets in a message or an outbox, and sizes. */
    uint64_t tokens_at, token_bytes, message_bytes, letters_at, outbox_bytes;
    uint64_t slot_bytes; /* of a token with its label; see inbox/slots.h */

    /* Offsets in the buffer. After the mask's R words come R more: 1 if we gave up on that rank,
     * and 0 if the caller masked it. */
    uint64_t mask_at, peers_at, dispatch_inbox_at, dispatch_outbox_at;
    uint64_t moves_at, combine_inbox_at, combine_outbox_at;
    uint64_t seats_at, boxes_at, box_letter_bytes, flows_at, marks_at, tallies_at, count_handle_at;
    uint64_t stage_at, stage_bytes, rings_out_at, rings_in_at, ring_bytes;
    uint64_t bytes;
} moe_plan;

#endif
