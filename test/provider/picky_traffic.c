/* The picky provider's operations. Each is cut into pieces that wait in a shuffled list before the
 * tcp provider gets them, and its completion waits in another. */
#include <stdlib.h>

#ifdef WB_LIBFABRIC
#include "base/os.h"
#include "provider/picky_internal.h"

enum { RECEIVE = 0, LONGEST_DELAY_US = 100, REFUSED_ONE_IN = 4, OWN_ERROR = 4711 };

/* An operation of the engine's, or a piece of one. */
struct picky_entry {
    picky_entry *next;
    int64_t due_us;
    uint64_t serial;
    int kind; /* a picky_operation, or RECEIVE */
    fi_addr_t peer;
    struct iovec local;
    struct fi_rma_iov remote;

    bool is_piece;
    picky_entry *whole; /* NULL if that has completed early */
    void *copy;         /* its data, if that is not to be read from the engine's memory */

    struct fi_context2 *context;
    picky_region *region;
    int pieces_left, error;
};

/* SplitMix64. */
static uint32_t below(picky_adapter *adapter, size_t limit)
{
    uint64_t mixed = adapter->random += 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9u;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebu;
    return (uint32_t)((mixed >> 32) % limit);
}

static void *duplicate(const void *data, size_t bytes)
{
    void *copy = malloc(bytes);
    if (!copy)
        abort();
    return memcpy(copy, data, bytes);
}

static void push(picky_entry **list, picky_entry *entry)
{
    entry->next = *list;
    *list = entry;
}

static picky_entry *pop(picky_entry **list)
{
    picky_entry *entry = *list;
    *list = entry->next;
    return entry;
}

static void shuffle_in(picky_adapter *adapter, picky_entry **list, picky_entry *entry)
{
    entry->due_us = below(adapter, 4) ? 0 : wb_now_us() + below(adapter, LONGEST_DELAY_US);
    while (*list && below(adapter, 4))
        list = &(*list)->next;
    push(list, entry);
}

static bool is_held(const picky_adapter *adapter, const picky_entry *entry)
{
    return entry->kind != RECEIVE && entry->peer == adapter->faulty_address &&
           (adapter->faults.hold ||
            (adapter->faults.hold_writes && entry->kind == PICKY_WRITE && entry->is_piece));
}

static bool is_due(const picky_adapter *adapter, const picky_entry *entry)
{
    return !is_held(adapter, entry) && (!entry->due_us || entry->due_us <= wb_now_us());
}

static bool overtakes(const picky_entry *entry, const picky_entry *list)
{
    while (list && (list->peer != entry->peer || list->serial >= entry->serial))
        list = list->next;
    return list;
}

static struct fi_context2 scribble_of(const picky_entry *operation)
{
    struct fi_context2 scribble;
    for (size_t i = 0; i < WB_COUNT(scribble.internal); i++)
        scribble.internal[i] = (void *)~(operation->serial + i);
    return scribble;
}

static long accept_operation(picky_adapter *adapter, picky_entry wanted, const void *descriptor,
                             picky_entry **accepted)
{
    static const uint64_t accesses[] = {[RECEIVE] = FI_RECV,
                                        [PICKY_SEND] = FI_SEND,
                                        [PICKY_WRITE] = FI_WRITE,
                                        [PICKY_READ] = FI_READ};
    int *posted = wanted.kind == RECEIVE ? &adapter->receives : &adapter->transmits;
    wanted.region = picky_local_region(adapter, descriptor, wanted.local, accesses[wanted.kind]);
    if (!wanted.region || !wanted.context)
        return picky_complain("an operation lacks a context, or a descriptor that covers it");
    wanted.serial = ++adapter->serial;
    *wanted.context = scribble_of(&wanted);
    if (*posted == (wanted.kind == RECEIVE ? PICKY_RX_SIZE : PICKY_TX_SIZE)) {
        picky_complain("more is posted than a queue holds, so one peer could fill it for all");
        return -FI_EAGAIN;
    }
    if (below(adapter, REFUSED_ONE_IN) == 0) {
        PICKY_COUNT(refusals, 1);
        return -FI_EAGAIN;
    }
    ++*posted;
    wanted.region->users++;
    *accepted = duplicate(&wanted, sizeof wanted);
    return 0;
}

static void add_piece(picky_adapter *adapter, picky_entry *operation, size_t from, size_t to,
                      bool completes_early)
{
    picky_entry *piece = duplicate(operation, sizeof *operation);
    piece->local = (struct iovec){(char *)operation->local.iov_base + from, to - from};
    piece->is_piece = true;
    piece->remote.addr += from;
    piece->remote.len = to - from;
    if (completes_early) {
        piece->local.iov_base = piece->copy = duplicate(piece->local.iov_base, to - from);
    } else {
        piece->whole = operation;
        operation->pieces_left++;
    }
    if (piece->copy && piece->kind == PICKY_SEND && piece->peer == adapter->faulty_address &&
        adapter->faults.bend_next) {
        piece->local.iov_len = adapter->faults.bend_next(piece->copy, piece->local.iov_len);
        adapter->faults.bend_next = NULL;
    }
    PICKY_COUNT(held, is_held(adapter, piece));
    shuffle_in(adapter, &adapter->waiting, piece);
}

static bool completes_early(picky_adapter *adapter, const picky_entry *operation, uint64_t flags)
{
    if (operation->kind == PICKY_READ || flags & FI_DELIVERY_COMPLETE)
        return false;
    return operation->kind == PICKY_WRITE || adapter->faults.bend_next || below(adapter, 2);
}

/* The error of a fault that strikes once, or 0. */
static int strike(const picky_adapter *adapter, bool *fault)
{
    const bool armed = *fault;
    *fault = false;
    return !armed ? 0 : adapter->faults.error ? adapter->faults.error : FI_EIO;
}

static long transmit(picky_adapter *adapter, picky_entry wanted, const void *descriptor,
                     uint64_t flags)
{
    const bool fails =
        wanted.peer == adapter->faulty_address && (int)adapter->faults.fail_next == wanted.kind;
    const int error = adapter->faults.error ? adapter->faults.error : FI_EIO;
    if (picky_imitated.model == PICKY_EFA) /* the manual has a call's flags replace these */
        flags |= adapter->op_flags;
    if (fails && adapter->faults.fail_at_once) {
        adapter->faults.fail_next = 0;
        return -error;
    }
    picky_entry *operation = NULL;
    const long result = accept_operation(adapter, wanted, descriptor, &operation);
    if (!operation)
        return result;
    const size_t bytes = wanted.local.iov_len;
    PICKY_COUNT(sends, wanted.kind == PICKY_SEND);
    PICKY_COUNT(reads, wanted.kind == PICKY_READ);
    PICKY_COUNT(writes, wanted.kind == PICKY_WRITE);
    PICKY_COUNT(written_bytes, wanted.kind == PICKY_WRITE ? bytes : 0);
    PICKY_COUNT(writing_adapters, wanted.kind == PICKY_WRITE && !adapter->has_written);
    adapter->has_written |= wanted.kind == PICKY_WRITE;
    PICKY_COUNT(receipts, wanted.kind == PICKY_SEND && flags & FI_DELIVERY_COMPLETE);
    if (wanted.kind == PICKY_WRITE && picky_would_call_cuda(operation->region, bytes))
        picky_complain("a write needs cudaMemcpy, which waits for the kernel that waits for it");
    if (fails) {
        adapter->faults.fail_next = 0;
        operation->error = error;
    } else if (wanted.kind != PICKY_SEND &&
               !picky_translate(&operation->remote,
                                wanted.kind == PICKY_READ ? FI_REMOTE_READ : FI_REMOTE_WRITE)) {
        operation->error = FI_EACCES;
    } else if (wanted.kind == PICKY_WRITE && picky_imitated.writes_linger) {
        operation->remote = wanted.remote;
        operation->copy = duplicate(wanted.local.iov_base, bytes);
    } else {
        const bool early = completes_early(adapter, operation, flags);
        const size_t cut = wanted.kind == PICKY_SEND ? 0 : below(adapter, bytes);
        if (cut)
            add_piece(adapter, operation, 0, cut, early);
        add_piece(adapter, operation, cut, bytes, early);
    }
    if (!operation->pieces_left)
        shuffle_in(adapter, &adapter->completions, operation);
    return 0; /* NOLINT(clang-analyzer-unix.Malloc): its pieces hold it */
}

static ssize_t post_send(struct fid_ep *ep, const struct fi_msg *send, uint64_t flags)
{
    const picky_entry wanted = {
        .kind = PICKY_SEND, .peer = send->addr, .local = *send->msg_iov, .context = send->context};
    picky_look_up_message(wanted.local);
    return transmit(PICKY_ADAPTER(ep, ep), wanted, *send->desc, flags);
}

static ssize_t post_rma(struct fid_ep *ep, int kind, const struct fi_msg_rma *rma, uint64_t flags)
{
    const picky_entry wanted = {.kind = kind,
                                .peer = rma->addr,
                                .local = *rma->msg_iov,
                                .remote = *rma->rma_iov,
                                .context = rma->context};
    return transmit(PICKY_ADAPTER(ep, ep), wanted, *rma->desc, flags);
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *rma, uint64_t flags)
{
    return post_rma(ep, PICKY_WRITE, rma, flags);
}

static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *rma, uint64_t flags)
{
    return post_rma(ep, PICKY_READ, rma, flags);
}

static ssize_t inject(struct fid_ep *ep, const void *data, size_t bytes, fi_addr_t peer)
{
    picky_adapter *adapter = PICKY_ADAPTER(ep, ep);
    picky_entry operation = {.kind = PICKY_SEND,
                             .serial = ++adapter->serial,
                             .peer = peer,
                             .local = {(void *)data, bytes}};
    if (bytes > adapter->real_info->tx_attr->inject_size)
        return picky_complain("an injected message is too long");
    add_piece(adapter, &operation, 0, bytes, true);
    return 0;
}

static ssize_t post_receive(struct fid_ep *ep, void *memory, size_t bytes, void *descriptor,
                            fi_addr_t from, void *context)
{
    picky_adapter *adapter = PICKY_ADAPTER(ep, ep);
    const picky_entry wanted = {
        .kind = RECEIVE, .peer = from, .local = {memory, bytes}, .context = context};
    const int refusal = strike(adapter, &adapter->faults.refuse_a_receive);
    if (refusal)
        return -refusal;
    picky_entry *operation = NULL;
    const long result = accept_operation(adapter, wanted, descriptor, &operation);
    if (operation && (operation->error = strike(adapter, &adapter->faults.fail_a_receive)))
        shuffle_in(adapter, &adapter->completions, operation);
    else if (operation)
        add_piece(adapter, operation, 0, bytes, false);
    return result; /* NOLINT(clang-analyzer-unix.Malloc): its piece holds it */
}

static long post_to_tcp(struct fid_ep *ep, picky_entry *piece)
{
    const struct fi_msg message = {&piece->local, NULL, 1, piece->peer, piece, 0};
    const struct fi_msg_rma rma = {&piece->local,  NULL, 1,     piece->peer,
                                   &piece->remote, 1,    piece, 0};
    switch (piece->kind) {
    case PICKY_SEND:
        return fi_sendmsg(ep, &message, FI_COMPLETION);
    case PICKY_WRITE:
        return fi_writemsg(ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    case PICKY_READ:
        return fi_readmsg(ep, &rma, FI_COMPLETION);
    default:
        return fi_recvmsg(ep, &message, FI_COMPLETION);
    }
}

static void finish_piece(picky_adapter *adapter, picky_entry *piece, size_t bytes, int error)
{
    picky_entry *operation = piece->whole;
    free(piece->copy);
    free(piece);
    if (!operation)
        return;
    operation->local.iov_len = bytes;
    operation->error = error ? error : operation->error;
    if (--operation->pieces_left == 0)
        shuffle_in(adapter, &adapter->completions, operation);
}

static void release_pieces(picky_adapter *adapter)
{
    for (picky_entry **place = &adapter->waiting, *piece; (piece = *place);) {
        const long result =
            is_due(adapter, piece) ? post_to_tcp(adapter->real_ep, piece) : -FI_EAGAIN;
        if (result == -FI_EAGAIN) {
            place = &piece->next;
            continue;
        }
        pop(place);
        if (piece->kind == PICKY_SEND)
            PICKY_COUNT(sends_that_overtook, overtakes(piece, adapter->waiting));
        else if (piece->kind != RECEIVE)
            PICKY_COUNT(rma_that_overtook, overtakes(piece, adapter->waiting));
        if (result == 0)
            push(&adapter->under_way, piece);
        else
            finish_piece(adapter, piece, 0, (int)-result);
    }
}

static void hear_from_tcp(picky_adapter *adapter, const void *context, size_t bytes, int error)
{
    for (picky_entry **place = &adapter->under_way; *place; place = &(*place)->next)
        if (*place == context) {
            finish_piece(adapter, pop(place), bytes, error);
            return;
        }
}

static void make_progress(picky_adapter *adapter)
{
    struct fi_cq_msg_entry entries[64];
    struct fi_cq_err_entry failed[2] = {0};
    release_pieces(adapter);
    const ssize_t count = fi_cq_read(adapter->real_cq, entries, WB_COUNT(entries));
    for (ssize_t i = 0; i < count; i++)
        hear_from_tcp(adapter, entries[i].op_context, entries[i].len, 0);
    if (count == -FI_EAVAIL && fi_cq_readerr(adapter->real_cq, failed, 0) > 0)
        hear_from_tcp(adapter, failed->op_context, 0, failed->err);
}

/* A read pushes on the writes to its peer that had completed when it was posted. */
static void land_lingering_writes(picky_adapter *adapter, const picky_entry *read)
{
    for (picky_entry **place = &adapter->lingering, *write; (write = *place);)
        if (write->peer == read->peer && write->serial < read->serial) {
            memcpy((void *)write->remote.addr, write->copy, write->remote.len);
            finish_piece(adapter, pop(place), 0, 0);
        } else {
            place = &write->next;
        }
}

static void linger(picky_adapter *adapter, picky_entry *write)
{
    picky_entry **end = &adapter->lingering;
    while (*end)
        end = &(*end)->next;
    write->serial = ++adapter->serial;
    push(end, write);
}

/* Returns its context. */
static void *retire(picky_adapter *adapter, picky_entry *operation)
{
    void *context = operation->context;
    const struct fi_context2 scribble = scribble_of(operation);
    if (memcmp(context, &scribble, sizeof scribble) != 0)
        picky_complain("a context was touched while the provider had it");
    --*(operation->kind == RECEIVE ? &adapter->receives : &adapter->transmits);
    operation->region->users--;
    if (operation->kind == PICKY_READ && !operation->error)
        land_lingering_writes(adapter, operation);
    if (operation->copy)
        linger(adapter, operation);
    else
        free(operation);
    return context;
}

static ssize_t read_completions(struct fid_cq *cq, void *memory, size_t most)
{
    picky_adapter *adapter = PICKY_ADAPTER(cq, cq);
    struct fi_cq_msg_entry *entries = memory;
    size_t count = 0;
    const int failure = strike(adapter, &adapter->faults.fail_a_poll);
    if (failure)
        return -failure;
    make_progress(adapter);
    for (picky_entry **place = &adapter->completions, *operation;
         count < most && (operation = *place);) {
        if (!is_due(adapter, operation)) {
            place = &operation->next;
        } else if (operation->error) {
            return count ? (ssize_t)count : -FI_EAVAIL;
        } else {
            /* The manual defines the length for receives alone. */
            const size_t bytes = operation->kind == RECEIVE ? operation->local.iov_len : SIZE_MAX;
            PICKY_COUNT(completions_that_overtook, overtakes(operation, adapter->completions));
            entries[count++] = (struct fi_cq_msg_entry){retire(adapter, pop(place)), 0, bytes};
        }
    }
    return count ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
    (void)flags;
    picky_adapter *adapter = PICKY_ADAPTER(cq, cq);
    for (picky_entry **place = &adapter->completions; *place; place = &(*place)->next)
        if ((*place)->error && is_due(adapter, *place)) {
            entry->err = (*place)->error;
            entry->prov_errno = OWN_ERROR;
            entry->op_context = retire(adapter, pop(place));
            return 1;
        }
    return -FI_EAGAIN;
}

static const char *describe_error(struct fid_cq *cq, int own_error, const void *data, char *text,
                                  size_t bytes)
{
    (void)cq, (void)data;
    snprintf(text, bytes, "%s", own_error == OWN_ERROR ? PICKY_OWN_WORDS : "?");
    return text;
}

void picky_drop_traffic(picky_adapter *adapter)
{
    while (adapter->waiting)
        finish_piece(adapter, pop(&adapter->waiting), 0, FI_ECANCELED);
    while (adapter->under_way)
        finish_piece(adapter, pop(&adapter->under_way), 0, FI_ECANCELED);
    while (adapter->completions)
        retire(adapter, pop(&adapter->completions));
    while (adapter->lingering)
        finish_piece(adapter, pop(&adapter->lingering), 0, FI_ECANCELED);
}

struct fi_ops_msg picky_msg_ops = {sizeof picky_msg_ops, .recv = post_receive, .sendmsg = post_send,
                                   .inject = inject};
struct fi_ops_rma picky_rma_ops = {sizeof picky_rma_ops, .readmsg = post_read,
                                   .writemsg = post_write};
struct fi_ops_cq picky_cq_ops = {sizeof picky_cq_ops, .read = read_completions,
                                 .readerr = read_error, .strerror = describe_error};
#endif
