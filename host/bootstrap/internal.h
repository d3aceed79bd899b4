/* What the bootstrap's files share. One lock guards it all, and no socket call ever blocks, so any
 * thread may write to a connection; only the bootstrap's thread reads. The functions declared here
 * are called with the lock held. */
#ifndef WB_HOST_BOOTSTRAP_INTERNAL_H
#define WB_HOST_BOOTSTRAP_INTERNAL_H

#include <stdatomic.h>
#include <sys/un.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/net.h"
#include "bootstrap/sockets.h"

#define WB_SECRET_ADVICE                                                                \
    "give all ranks of a job one WB_TOKEN of 16 or more characters, unless they share " \
    "~/" WB_KEY_FILE

/* The header, the types up to the welcome and the start of wb_join stay as they are in every
 * version, so that ranks can tell each other that their versions differ. */
typedef enum wb_frame_type {
    WB_FRAME_HELLO,     /* number: the venue's job; wb_handshake_step */
    WB_FRAME_CHALLENGE, /* wb_handshake_step */
    WB_FRAME_PROOF,     /* wb_handshake_step */
    WB_FRAME_DENIAL,    /* rank 0 has another secret */

    WB_FRAME_JOIN,     /* wb_join; a second, empty one says that time is up */
    WB_FRAME_ADMITTED, /* rank 0 has read the join */
    WB_FRAME_REFUSAL,  /* number: a status; a sentence */
    WB_FRAME_WELCOME,  /* wb_directory */

    WB_FRAME_NEIGHBOUR, /* number: the sender's heartbeat_ms */
    WB_FRAME_PING,
    WB_FRAME_PONG,
    WB_FRAME_LOSS,    /* rank: who; number: a wb_loss_reason */
    WB_FRAME_ENTRY,   /* number: the round */
    WB_FRAME_VERDICT, /* number: the round */
    WB_FRAME_ROUNDS_OVER,
    WB_FRAME_MESSAGE, /* number: the tag */
    WB_FRAME_COMMIT,  /* the message's send succeeds */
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

typedef struct wb_contact {
    uint64_t unix_name;
    wb_address address;      /* for calls */
    uint32_t neighbour_port; /* in network order */
} wb_contact;

typedef struct wb_join {
    uint32_t version[3], layout;
    int32_t nranks;
    wb_contact contact;
    int32_t status; /* a failure that every rank should hear of */
    char error[252];
} wb_join;

typedef struct wb_directory {
    wb_secret salt; /* fresh, to keep apart communicators that share a token */
    wb_contact contacts[];
} wb_directory;

typedef enum wb_role {
    WB_ROLE_UNVERIFIED, /* accepted; has not proved that it knows the secret */
    WB_ROLE_INBOUND,    /* accepted; the other side closes it once it has its answer */
    WB_ROLE_OUTBOUND,   /* dialled, for one request */
    WB_ROLE_NEIGHBOUR   /* to a neighbour, for good */
} wb_role;

/* Links have a door of their own. Calls can fill a stopped rank's backlog, and its kernel then
 * ignores new connections there, as a dead host would. */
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
    int64_t heard_at, wrote_at; /* these and a link's times are on the awake clock */
    wb_frame_header header;
    wb_frame *incoming, *reply;
    size_t bytes_read, bytes_written;
    wb_frame_queue handshake, outgoing; /* the second waits until the other end is trusted */

    bool trusted, denied;
    wb_frame_type awaited; /* the handshake's next step */
    wb_secret caller_nonce, listener_nonce;

    /* A link's. */
    int64_t silence_limit_ms, pinged_at;
    bool awaits_pong;
    uint32_t segments;
    int redials;

    bool is_detour;    /* a call that carries an entry */
    bool committed;    /* a call whose send has succeeded */
    wb_frame *message; /* a guest's, in the mailbox but uncommitted */
} wb_connection;

/* Of several losses, a failure names the one that comes last here: the likeliest first cause. */
typedef enum wb_loss_reason {
    WB_LOSS_NONE,
    WB_LOSS_EXPELLED_US,
    WB_LOSS_UNREACHABLE,
    WB_LOSS_LEFT,
    WB_LOSS_ABORTED,
    WB_LOSS_SILENT,
    WB_LOSS_CLOSED
} wb_loss_reason;

struct wb_bootstrap {
    int rank, nranks, timeout_ms, heartbeat_ms;
    wb_loss_handler on_loss;
    void *on_loss_arg;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    wb_outcome failure; /* once set, every call returns it and the thread takes its leave */

    pthread_t thread;
    bool has_thread, leaving;
    bool has_denied; /* a caller at the venue had another secret */
    pid_t owner;     /* the process that has the thread */
    int epoll, wakeup, listeners[WB_LISTENERS];
    int reserve; /* a descriptor to give up, so that a process that has run out can still answer */
    bool armed[WB_LISTENERS];
    wb_connection *connections;
    int64_t awake_ms; /* a clock that skips the time this process was stopped or starved */

    wb_rendezvous rendezvous;
    wb_join self;
    wb_address dialled_rendezvous;
    wb_frame *welcome;
    wb_directory *directory; /* in `welcome`; NULL until the ranks have met */
    wb_secret secret;        /* from the venue's and the directory's salt */
    wb_contact *arrivals;    /* rank 0's, while it admits */
    int64_t admit_until;
    int arrived;
    wb_outcome refusal;

    atomic_uchar *losses; /* a wb_loss_reason for each rank */
    int culprit;          /* -1 while all live */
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
};

/* bootstrap.c */
void wb_bootstrap_give_up(wb_bootstrap *b, wb_status status);
bool wb_bootstrap_await_change(wb_bootstrap *b,
                               int64_t deadline_ms); /* false, at once, if it has passed */
void wb_connection_await_close(wb_bootstrap *b, const wb_connection *c, int64_t deadline_ms);
void wb_bootstrap_pause(wb_bootstrap *b, int milliseconds);

/* connection.c. Where memory runs out these give up, and a NULL frame is ignored. */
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
bool wb_handshake_on_frame(wb_bootstrap *b, wb_connection *c,
                           const wb_frame *frame); /* false: end */

/* keepalive.c */
int64_t wb_keepalive_silence_limit_ms(int64_t heartbeat_ms);
void wb_keepalive_start(int fd, int heartbeat_ms);
bool wb_keepalive_has_heard(wb_connection *c); /* from the peer's kernel, since the last call */

/* serve.c */
wb_status wb_serve_start(wb_bootstrap *b);
void wb_serve_connection(wb_bootstrap *b, wb_connection *c);
void wb_serve_listener(wb_bootstrap *b, wb_listener listener);
void wb_listener_close(wb_bootstrap *b, wb_listener listener);

/* meet.c */
wb_status wb_bootstrap_meet(wb_bootstrap *b, const char *ifname, int64_t deadline_ms);
void wb_meeting_on_join(wb_bootstrap *b, wb_connection *c, const wb_frame *frame);
void wb_meeting_on_welcome(wb_bootstrap *b, wb_frame *frame);
void wb_meeting_on_hangup(wb_bootstrap *b, int rank);
void wb_meeting_tick(wb_bootstrap *b);

/* links.c */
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

/* calls.c */
void wb_messages_on_message(wb_bootstrap *b, wb_connection *c, wb_frame *frame);
void wb_messages_on_commit(wb_bootstrap *b, wb_connection *c);
void wb_messages_drop_uncommitted(wb_bootstrap *b, wb_connection *c);
void wb_messages_on_fetch(wb_bootstrap *b, wb_connection *c, const wb_frame *frame);

#endif
