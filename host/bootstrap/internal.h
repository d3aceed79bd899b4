/* What the bootstrap's files share. It works in four parts:
 *
 *   meet.c        Ranks dial rank 0 at the rendezvous (join.c), and get everyone's address back.
 *   neighbours.c  Each rank keeps connections to a few neighbours, and watches them for losses.
 *   agree.c       Collective calls run over those connections, and rank 0 decides each.
 *   messages.c    A message or a descriptor takes a short connection of its own.
 *
 * epoch.h tells how a job moves on to other ranks. After that, "rank 0" means the lowest rank.
 *
 * One lock guards all the state, and the functions declared here are called with it held. No socket
 * call ever blocks, so any thread may write to a connection; only the bootstrap's thread reads. */
#ifndef WB_HOST_BOOTSTRAP_INTERNAL_H
#define WB_HOST_BOOTSTRAP_INTERNAL_H

#include <stdatomic.h>
#include <sys/un.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/epoch.h"
#include "bootstrap/net.h"
#include "bootstrap/sockets.h"

#define WB_SECRET_ADVICE                                                                \
    "give all ranks of a job one WB_TOKEN of 16 or more characters, unless they share " \
    "~/" WB_KEY_FILE

/* Never change the header, the types up to WB_FRAME_WELCOME or the start of wb_join: ranks of
 * different versions need them to report that their versions differ.
 *
 * The comments give a frame's payload, and the meaning of its header's fields. */
typedef enum wb_frame_type {
    WB_FRAME_HELLO,     /* number: wb_rendezvous.job; wb_handshake_step */
    WB_FRAME_CHALLENGE, /* wb_handshake_step */
    WB_FRAME_PROOF,     /* wb_handshake_step */
    WB_FRAME_DENIAL,    /* rank 0 has another secret */

    WB_FRAME_JOIN,     /* wb_join; a second, empty one says that time is up */
    WB_FRAME_ADMITTED, /* rank 0 has read the join */
    WB_FRAME_REFUSAL,  /* number: a status; a sentence */
    WB_FRAME_WELCOME,  /* wb_directory */

    WB_FRAME_NEIGHBOUR, /* a neighbour's greeting; number: its heartbeat_ms */
    WB_FRAME_PING,
    WB_FRAME_PONG,
    WB_FRAME_LOSS,    /* rank: who; number: a wb_loss_reason */
    WB_FRAME_ENTRY,   /* number: the round */
    WB_FRAME_VERDICT, /* number: the round */
    WB_FRAME_ROUNDS_OVER,
    WB_FRAME_ROLL,    /* wb_bootstrap.roll */
    WB_FRAME_MESSAGE, /* number: the tag */
    WB_FRAME_COMMIT,  /* the sender confirms its message, which may now be received */
    WB_FRAME_FETCH,   /* number: the key; the bootstrap's secret */
    WB_FRAME_REPLY    /* number: 1 if a descriptor comes with it */
} wb_frame_type;

typedef struct wb_frame_header {
    uint32_t type;
    uint32_t rank; /* where it came from */
    uint64_t number;
    uint64_t bytes;
} wb_frame_header;

typedef struct wb_handshake_step {
    wb_secret nonce, mac;
} wb_handshake_step;

typedef struct wb_frame {
    size_t references;
    bool uncommitted; /* a message whose send may still fail */
    wb_frame_header header;
    char payload[]; /* followed by a zero byte, which is not sent */
} wb_frame;

typedef struct wb_frame_node {
    struct wb_frame_node *next;
    wb_frame *frame;
} wb_frame_node;

typedef struct wb_frame_queue {
    wb_frame_node *first, *last;
} wb_frame_queue;

/* Where a rank listens. */
typedef struct wb_contact {
    uint64_t unix_name;
    wb_address address;      /* of the listener for messages; a wildcard means rank 0's host */
    uint32_t neighbour_port; /* in network order */
} wb_contact;

typedef struct wb_join {
    uint32_t version[3], layout;
    int32_t nranks;
    wb_contact contact;
    int32_t status; /* a failure that every rank should hear of */
    char error[252];
    /* For each address of an id, where this rank can be reached on that network. AF_UNSPEC if the
     * address did not answer it. */
    wb_address on_network[WB_MAX_ADDRESSES];
} wb_join;

typedef struct wb_directory {
    wb_secret salt;               /* fresh, to keep apart communicators that share a token */
    wb_address root_host;         /* as rank 0 knows itself on the network of the other hosts */
    uint32_t all_reach_root_host; /* or else each rank keeps to the address that it dialled */
    wb_contact contacts[];
} wb_directory;

typedef enum wb_role {
    WB_ROLE_UNVERIFIED, /* accepted; has yet to prove the secret or, at the rendezvous, to join */
    WB_ROLE_INBOUND,    /* accepted; the other side closes it once it has its answer */
    WB_ROLE_OUTBOUND,   /* dialled, for one request */
    WB_ROLE_NEIGHBOUR   /* dialled or accepted, and kept for the life of the job */
} wb_role;

/* A rank's listening sockets. Neighbours have their own, because messages can fill a stopped rank's
 * backlog. Its kernel then ignores new connections there, and would look like a dead host. */
typedef enum wb_listener {
    WB_LISTENER_RENDEZVOUS,
    WB_LISTENER_MESSAGES,
    WB_LISTENER_NEIGHBOURS,
    WB_LISTENER_UNIX,
    WB_LISTENERS
} wb_listener;

typedef struct wb_connection {
    struct wb_connection *next;
    int fd; /* -1 once closed; the thread then frees it, unless it is held */
    bool held, answered;
    wb_role role;
    wb_listener listener;
    int peer;  /* -1 if unknown */
    int error; /* the first errno */
    int received_fd;
    int64_t heard_at, wrote_at; /* all of a connection's times are on the awake_ms clock */
    wb_frame_header header;
    wb_frame *incoming, *reply;
    size_t bytes_read, bytes_written;
    wb_frame_queue handshake, outgoing; /* the second waits until the other end is trusted */

    bool trusted, denied;
    wb_frame_type awaited; /* the handshake's next step */
    wb_secret caller_nonce, listener_nonce;

    /* Only for WB_ROLE_NEIGHBOUR. */
    int64_t silence_limit_ms, pinged_at;
    bool awaits_pong;
    uint32_t segments;
    int redials;

    bool is_detour;    /* outbound: takes an entry straight to rank 0 (see agree.c) */
    bool committed;    /* outbound: its message has been committed */
    wb_frame *message; /* inbound: its message, in the mailbox but uncommitted */
} wb_connection;

/* When several ranks are lost, a failure names the one whose reason comes last in this list, as the
 * likeliest first cause. */
typedef enum wb_loss_reason {
    WB_LOSS_NONE,
    WB_LOSS_EXPELLED_US,
    WB_LOSS_UNREACHABLE,
    WB_LOSS_LEFT,
    WB_LOSS_ABORTED,
    WB_LOSS_GIVEN_UP,
    WB_LOSS_SILENT,
    WB_LOSS_CLOSED,
    WB_LOSS_ABSENT /* it never was a rank of this bootstrap */
} wb_loss_reason;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): one a job, and grouped by subject
struct wb_bootstrap {
    int rank, nranks, timeout_ms, heartbeat_ms;
    int settled_nranks;   /* nranks without the newcomers */
    int max_ranks;        /* the length of the arrays */
    int arbiter, members; /* the lowest rank, and how many are not absent */
    wb_loss_handler on_loss;
    void *on_loss_arg;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    wb_outcome failure; /* once set, every call returns it and the thread leaves the job */

    pthread_t thread;
    bool has_thread, leaving;
    bool has_denied; /* a caller at the rendezvous had another secret */
    pid_t owner;     /* the process that has the thread */
    int epoll, wakeup, listeners[WB_LISTENERS];
    int reserve; /* a spare descriptor, closed to make room when the process has run out */
    bool armed[WB_LISTENERS], listens_everywhere;
    wb_connection *connections;
    int64_t awake_ms; /* a clock that skips the time this process was stopped or starved */

    wb_rendezvous rendezvous;
    wb_join self;
    wb_address dialled_rendezvous;
    wb_frame *welcome;
    wb_directory *directory; /* in `welcome`; NULL until the ranks have met */
    wb_secret secret;        /* from the rendezvous's secret and the directory's salt */
    wb_join *arrivals;       /* rank 0's, while it admits */
    wb_address root_host;    /* rank 0's end of a connection from another host, if one has come */
    int64_t admit_until;
    int arrived;
    wb_outcome refusal;

    atomic_uchar *losses; /* a wb_loss_reason for each rank */
    int culprit;          /* the lost rank that failures name, or -1 */
    int64_t listen_at, repair_at;

    uint64_t rounds_entered, rounds_decided;
    wb_frame_queue verdicts; /* of the rounds that this rank has yet to finish */
    wb_frame *last_verdict;
    wb_frame **entries; /* rank 0's, for the open round */
    int entered;
    int overdue_rank; /* one whose deadline has passed in the open round, or -1 */
    bool rounds_over;
    wb_outcome out_of_step; /* this rank gave up on a round that succeeded for others */

    wb_frame_queue mailbox;
    struct wb_offer *offers;

    uint32_t *roll; /* for each rank, a count that is odd while it is in a roll call */
    bool *is_newcomer;
    uint32_t ballots;
    bool roll_has_news, expelled, unsettled, ballot_is_open, outside;
    wb_id invitation; /* while it is outside */
};

/* bootstrap.c. The first makes one with no sockets and no thread, and needs no lock. */
wb_status wb_bootstrap_new(const wb_settings *settings, wb_loss_handler on_loss, void *arg,
                           wb_bootstrap **bootstrap);
void wb_bootstrap_give_up(wb_bootstrap *b, wb_status status);
bool wb_bootstrap_await_change(wb_bootstrap *b,
                               int64_t deadline_ms); /* false, at once, if it has passed */
void wb_connection_await_close(wb_bootstrap *b, const wb_connection *c, int64_t deadline_ms);
void wb_bootstrap_pause(wb_bootstrap *b, int milliseconds);

/* connection.c. If memory runs out, these fail the whole bootstrap. They accept a NULL frame, so
 * callers need not check wb_frame_new's result before passing it on. */
wb_frame *wb_frame_new(wb_bootstrap *b, wb_frame_type type, uint64_t number, const void *payload,
                       size_t bytes);
wb_frame *wb_frame_keep(wb_frame *frame);
void wb_frame_drop(wb_frame *frame);
void wb_frames_push(wb_bootstrap *b, wb_frame_queue *queue, wb_frame *frame);
wb_frame *wb_frames_take(wb_frame_queue *queue, wb_frame_node *previous); /* NULL: the first */
void wb_frames_clear(wb_frame_queue *queue);
wb_connection *wb_connection_add(wb_bootstrap *b, int fd, wb_role role, wb_listener listener,
                                 int peer);
wb_connection *wb_connection_dial(wb_bootstrap *b, wb_role role, wb_listener listener, int peer);
void wb_connection_send(wb_bootstrap *b, wb_connection *c, wb_frame *frame);
void wb_connection_say(wb_bootstrap *b, wb_connection *c, wb_frame_type type, uint64_t number);
void wb_connection_flush(wb_bootstrap *b, wb_connection *c);
wb_frame *wb_connection_read(wb_bootstrap *b, wb_connection *c, bool *ended);
void wb_connection_close(wb_bootstrap *b, wb_connection *c);
void wb_connection_reset(wb_bootstrap *b, wb_connection *c);
void wb_connections_sweep(wb_bootstrap *b);
bool wb_listener_is_unix(const wb_bootstrap *b, wb_listener listener);
bool wb_socket_is_same_user(int fd);

/* Steps `*c`, from NULL, through the open connections with one role. */
static inline bool wb_next_open(const wb_bootstrap *b, wb_role role, wb_connection **c)
{
    *c = *c ? (*c)->next : b->connections;
    while (*c && ((*c)->fd < 0 || (*c)->role != role))
        *c = (*c)->next;
    return *c != NULL;
}

/* handshake.c */
void wb_handshake_start(wb_bootstrap *b, wb_connection *c);
/* False if the connection must be closed. */
bool wb_handshake_on_frame(wb_bootstrap *b, wb_connection *c, const wb_frame *frame);

/* keepalive.c */
int64_t wb_keepalive_silence_limit_ms(int64_t heartbeat_ms);
void wb_keepalive_start(int fd, int heartbeat_ms);
bool wb_keepalive_has_heard(wb_connection *c); /* from the peer's kernel, since the last call */

/* serve.c */
wb_status wb_serve_start(wb_bootstrap *b);
void wb_serve_connection(wb_bootstrap *b, wb_connection *c);
void wb_serve_listener(wb_bootstrap *b, wb_listener listener);
void wb_listener_close(wb_bootstrap *b, wb_listener listener);

/* listeners.c. `source` is this rank's end of its way to rank 0, and rank 0's is its rendezvous. */
wb_status wb_listeners_open(wb_bootstrap *b, const wb_settings *settings, wb_address source);

wb_status wb_listeners_open_at(wb_bootstrap *b, wb_address address, bool everywhere);

/* join.c */
wb_status wb_meeting_join(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms);
void wb_meeting_claim_rank_0(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms);

/* meet.c */
wb_status wb_bootstrap_meet(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms);
wb_status wb_meeting_open(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms);
void wb_meeting_on_join(wb_bootstrap *b, wb_connection *c, const wb_frame *frame);
void wb_meeting_on_welcome(wb_bootstrap *b, wb_frame *frame);
void wb_meeting_on_hangup(wb_bootstrap *b, int rank);
void wb_meeting_tick(wb_bootstrap *b);

/* neighbours.c */
void wb_neighbours_dial(wb_bootstrap *b);
void wb_neighbours_on_greeting(wb_bootstrap *b, wb_connection *c, const wb_frame *frame);
void wb_neighbours_on_end(wb_bootstrap *b, const wb_connection *c);
void wb_neighbours_tick(wb_bootstrap *b);
void wb_bootstrap_flood(wb_bootstrap *b, wb_frame *frame, const wb_connection *source);
void wb_bootstrap_lose(wb_bootstrap *b, int rank, wb_loss_reason reason);
wb_status wb_bootstrap_fail_lost(const wb_bootstrap *b, const char *what, int rank);

/* agree.c */
size_t wb_rounds_largest_entry(const wb_bootstrap *b);
size_t wb_rounds_largest_verdict(void);
void wb_rounds_on_entry(wb_bootstrap *b, wb_frame *frame);
void wb_rounds_on_verdict(wb_bootstrap *b, wb_frame *frame, const wb_connection *source);
void wb_rounds_settle(wb_bootstrap *b);
void wb_rounds_end(wb_bootstrap *b);
void wb_bootstrap_format_ranks(const wb_bootstrap *b, bool (*listed)(const wb_bootstrap *, int),
                               char *text, size_t capacity);

/* roll_call.c */
void wb_roll_on_news(wb_bootstrap *b, const wb_frame *frame);
void wb_roll_tell(wb_bootstrap *b, wb_connection *c); /* all neighbours if `c` is NULL */
wb_status wb_bootstrap_check_standing(const wb_bootstrap *b);

/* messages.c */
void wb_messages_on_message(wb_bootstrap *b, wb_connection *c, wb_frame *frame);
void wb_messages_on_commit(wb_bootstrap *b, wb_connection *c);
void wb_messages_drop_uncommitted(wb_bootstrap *b, wb_connection *c);
void wb_messages_on_fetch(wb_bootstrap *b, wb_connection *c, const wb_frame *frame);

#endif
