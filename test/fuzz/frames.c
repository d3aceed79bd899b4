/* Frames go through a socket pair, in pieces, to the reader alone and then to the handlers of a
 * bootstrap without a thread. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "bootstrap/internal.h"
#include "fuzz/fuzz.h"

enum { MOST_FRAMES = 12, LONGEST_PAYLOAD = 255, MOST_RANKS = 4, SHARE_BYTES = 4 };

typedef struct scene {
    int rank, nranks;
    bool met, trusted;
    size_t piece_bytes;
} scene;

typedef struct sent_frame {
    wb_frame_header header;
    char payload[LONGEST_PAYLOAD];
    size_t payload_bytes;
    bool must_be_refused, on_new_connection;
} sent_frame;

/* Replaces the C library's, so that an address in a frame can never be dialled. */
int socket(int domain, int type, int protocol)
{
    (void)domain, (void)type, (void)protocol;
    return eventfd(0, EFD_CLOEXEC);
}

static wb_join join_for(const scene *s)
{
    return (wb_join){.nranks = s->nranks, .contact.address.any.sa_family = AF_INET};
}

/* Into zeros. Returns its size. */
static size_t write_usual_payload(const scene *s, uint32_t type, char payload[LONGEST_PAYLOAD])
{
    const wb_join join = join_for(s);
    const size_t nranks = (size_t)s->nranks;
    const size_t empty_entry =
        wb_rounds_largest_entry(&(wb_bootstrap){.nranks = 1}) - WB_MAX_MESSAGE_BYTES;
    switch (type) {
    case WB_FRAME_HELLO:
    case WB_FRAME_CHALLENGE:
    case WB_FRAME_PROOF:
        return sizeof(wb_handshake_step);
    case WB_FRAME_JOIN:
        memcpy(payload, &join, offsetof(wb_join, error));
        return offsetof(wb_join, error);
    case WB_FRAME_WELCOME:
        return sizeof(wb_directory) + nranks * sizeof(wb_contact);
    case WB_FRAME_ENTRY:
        return empty_entry;
    case WB_FRAME_VERDICT:
        return sizeof(int64_t) + nranks * SHARE_BYTES;
    default:
        return 0;
    }
}

/* A usual frame of some type, with a few things changed. */
static void take_frame(fuzz_input *input, const scene *s, sent_frame *frame)
{
    const uint8_t kind = take_byte(input), oddity = take_byte(input);
    *frame = (sent_frame){.header = {.type = kind % 20, .rank = kind / 20 % 6},
                          .on_new_connection = kind >> 7};
    wb_frame_header *header = &frame->header;
    header->number = oddity & 1 ? take_word(input) : take_byte(input) % 8;
    const size_t usual_bytes = write_usual_payload(s, header->type, frame->payload);
    header->bytes = frame->payload_bytes = oddity & 2 ? take_byte(input) : usual_bytes;
    for (int changes = oddity >> 2 & 3; changes > 0; changes--) {
        const size_t at = take_byte(input) % LONGEST_PAYLOAD;
        frame->payload[at] = (char)take_byte(input);
    }
    switch (oddity >> 4) {
    case 12:
        header->rank = (uint32_t)take_word(input);
        return;
    case 14:
        header->bytes = wb_rounds_largest_verdict() + 1 + take_byte(input);
        break;
    case 15:
        header->bytes = UINT64_MAX - take_byte(input);
        break;
    default:
        return;
    }
    frame->must_be_refused = true;
}

static wb_bootstrap *set_scene(const scene *s)
{
    const size_t nranks = (size_t)s->nranks;
    wb_bootstrap *b = malloc(sizeof *b);
    uint32_t *roll = calloc(nranks, sizeof *roll + sizeof(bool));
    invariant(b && roll);
    *b = (wb_bootstrap){.rank = s->rank,
                        .nranks = s->nranks,
                        .settled_nranks = s->nranks,
                        .max_ranks = s->nranks,
                        .members = s->nranks,
                        .roll = roll,
                        .is_newcomer = (bool *)(roll + nranks),
                        .heartbeat_ms = 1000,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER,
                        .epoll = epoll_create1(EPOLL_CLOEXEC),
                        .wakeup = -1,
                        .reserve = -1,
                        .listeners = {-1, -1, -1, -1},
                        .owner = getpid(),
                        .overdue_rank = -1,
                        .self = join_for(s),
                        .losses = calloc(nranks, sizeof *b->losses),
                        .culprit = -1,
                        .entries = calloc(nranks, sizeof *b->entries)};
    invariant(b->epoll >= 0 && b->losses && b->entries);
    if (s->met) {
        b->welcome = wb_frame_new(b, WB_FRAME_WELCOME, 0, NULL,
                                  sizeof(wb_directory) + nranks * sizeof(wb_contact));
        b->directory = (wb_directory *)b->welcome->payload;
    } else if (s->rank == 0) {
        b->arrivals = calloc(nranks, sizeof *b->arrivals);
        invariant(b->arrivals);
        b->arrivals[b->arrived++] = b->self;
    }
    return b;
}

static void clear_scene(wb_bootstrap *b)
{
    for (wb_connection *c = b->connections; c; c = c->next)
        wb_connection_close(b, c);
    wb_bootstrap_destroy(b);
}

static wb_connection *open_connection(wb_bootstrap *b, const scene *s, int *far_end)
{
    int ends[2];
    invariant(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    *far_end = ends[1];
    const wb_role role = s->met || s->rank == 0 ? WB_ROLE_UNVERIFIED : WB_ROLE_OUTBOUND;
    wb_connection *c = wb_connection_add(
        b, ends[0], role, s->met ? WB_LISTENER_MESSAGES : WB_LISTENER_RENDEZVOUS, -1);
    invariant(c);
    c->trusted = s->trusted;
    if (s->trusted && s->met)
        c->role = WB_ROLE_INBOUND;
    if (role == WB_ROLE_OUTBOUND)
        c->awaited = WB_FRAME_CHALLENGE;
    return c;
}

static size_t bytes_on_wire(const sent_frame *frame)
{
    return sizeof frame->header + frame->payload_bytes;
}

/* A frame comes out as it went in, with its last byte, or else its header ends the connection. */
static void check_reader(const scene *s, const sent_frame *sent)
{
    int far_end;
    wb_bootstrap *b = set_scene(s);
    wb_connection *c = open_connection(b, s, &far_end);
    wb_frame *frame = NULL;
    bool ended = false;
    for (size_t at = 0, total = bytes_on_wire(sent); at < total && !ended; at += s->piece_bytes) {
        const size_t bytes = total - at < s->piece_bytes ? total - at : s->piece_bytes;
        invariant(!frame);
        invariant(write(far_end, (const char *)sent + at, bytes) == (ssize_t)bytes);
        frame = wb_connection_read(b, c, &ended);
        invariant(!ended || at + bytes >= sizeof sent->header);
    }
    invariant(ended == !frame && !c->incoming);
    invariant(b->failure.status == WB_OK);
    if (frame) {
        invariant(!sent->must_be_refused);
        invariant(memcmp(&frame->header, sent, bytes_on_wire(sent)) == 0);
        invariant(frame->payload[frame->header.bytes] == 0);
    } else if (s->met && s->trusted && sent->header.type == WB_FRAME_MESSAGE) {
        invariant(sent->must_be_refused || sent->header.rank >= (uint32_t)s->nranks);
    }
    wb_frame_drop(frame);
    close(far_end);
    clear_scene(b);
}

static void check_state(const wb_bootstrap *b)
{
    int entered = 0, arrived = 0;
    bool has_lost = false;
    for (int rank = 0; rank < b->nranks; rank++) {
        invariant(!b->entries[rank] || b->entries[rank]->header.number == b->rounds_decided);
        invariant(b->losses[rank] <= WB_LOSS_CLOSED);
        entered += b->entries[rank] != NULL;
        arrived += b->arrivals && b->arrivals[rank].contact.address.any.sa_family != AF_UNSPEC;
        has_lost |= wb_bootstrap_loss(b, rank) != NULL;
    }
    invariant(b->failure.status == WB_OK);
    invariant(entered == b->entered && entered < b->nranks);
    invariant(!b->arrivals || arrived == b->arrived);
    invariant(has_lost ? wb_bootstrap_loss(b, b->culprit) != NULL : b->culprit == -1);
    for (const wb_connection *c = b->connections; c; c = c->next) {
        invariant(c->role != WB_ROLE_NEIGHBOUR || (c->peer >= 0 && c->peer < b->nranks));
        invariant(c->silence_limit_ms >= 0);
        if (c->reply && c->reply->header.type == WB_FRAME_REFUSAL)
            invariant((wb_status)c->reply->header.number != WB_OK);
    }
}

/* A round that succeeds has filled `all`, and no more than that. */
static void check_verdicts(wb_bootstrap *b)
{
    const size_t bytes = SHARE_BYTES * (size_t)b->nranks;
    char *all = malloc(bytes);
    invariant(all);
    while (b->verdicts.first && b->failure.status == WB_OK) {
        wb_frame *frame = wb_frame_keep(b->verdicts.first->frame);
        if (wb_bootstrap_agree(b, "fuzz", WB_OK, all, all, SHARE_BYTES, 0) == WB_OK) {
            invariant(frame->header.bytes == sizeof(int64_t) + bytes);
            invariant(memcmp(all, frame->payload + sizeof(int64_t), bytes) == 0);
        }
        wb_frame_drop(frame);
    }
    free(all);
}

static void check_handlers(const scene *s, const sent_frame *frames, int count)
{
    int far_ends[MOST_FRAMES], opened = 0;
    wb_bootstrap *b = set_scene(s);
    wb_connection *c = NULL;
    for (const sent_frame *frame = frames; frame < frames + count; frame++) {
        if (!s->met && s->rank != 0 && b->directory)
            break; /* nobody dials the rendezvous after the welcome */
        if (!c || c->fd < 0 || frame->on_new_connection)
            c = open_connection(b, s, &far_ends[opened++]);
        invariant(write(far_ends[opened - 1], frame, bytes_on_wire(frame)) > 0);
        wb_serve_connection(b, c);
        wb_rounds_settle(b);
        invariant(!frame->must_be_refused || c->fd < 0);
        invariant(s->trusted || c->fd < 0); /* no frame here has a good MAC */
        check_state(b);
    }
    for (int i = 0; i < opened; i++)
        close(far_ends[i]);
    for (c = b->connections; c; c = c->next) {
        wb_serve_connection(b, c);
        invariant(c->fd < 0);
    }
    check_state(b);
    check_verdicts(b);
    clear_scene(b);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_input input = {data, size};
    const uint8_t choice = take_byte(&input);
    const scene s = {.rank = choice & 1,
                     .met = choice & 2,
                     .trusted = choice < 224,
                     .nranks = 2 + choice / 4 % (MOST_RANKS - 1),
                     .piece_bytes = 7 + (size_t)take_byte(&input)};
    sent_frame frames[MOST_FRAMES];
    int count = 0;
    while (input.left && count < MOST_FRAMES)
        take_frame(&input, &s, &frames[count++]);
    wb_log_set_level(WB_LOG_NONE);
    if (count)
        check_reader(&s, &frames[count - 1]);
    check_handlers(&s, frames, count);
    return 0;
}
