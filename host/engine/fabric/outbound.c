/* Our queues' requests: transfers by RMA where both ends are registered, and all else in eager
 * messages. An eager message leaves only when the RMA before it has been delivered, so no order is
 * assumed. */
#include <string.h>

#include <warpbell/impl/primitives.h>

#include "engine/fabric/fabric.h"

enum {
    /* A put this short is faster beside its signal than in an RMA that the signal must wait for. */
    SHORT_TRANSFER_BYTES = 8 << 10,
    LONGEST_RMA_BYTES = 1 << 20, /* less with several adapters, so that they share a long put */
    RMA_WINDOW_BYTES = 8 << 20,
    BYTES_PER_NUDGE = 2 << 20,
    RXM_EAGER_BYTES = 16 << 10,
    SMALLEST_PIECE_BYTES = 4 << 10 /* of a transfer that is split over eager messages */
};

static wb_fabric_link *link_of(wb_proxy *proxy, const wb_proxy_queue *queue)
{
    return &((wb_fabric *)proxy)->links[queue - proxy->queues];
}

static const wb_proxy_queue *queue_of(const wb_fabric *fabric, const wb_fabric_link *link)
{
    return &fabric->proxy.queues[link - fabric->links];
}

static uint32_t smaller(uint32_t a, size_t b)
{
    return a < b ? a : (uint32_t)b;
}

static const wb_copy_of *copy_at(const wb_fabric *fabric, int peer, int buffer_index)
{
    return &fabric->proxy.buffers[buffer_index].memory->copies[peer];
}

static bool goes_by_rma(const wb_fabric *fabric, int peer, const wb_request *request)
{
    /* A flush goes in a message, which leaves only when the RMA before it has landed. */
    if (!wb_request_is_transfer(request) || wb_request_is_flush(request) ||
        !fabric->regions[request->local_buffer].on[0] ||
        copy_at(fabric, peer, request->remote_buffer)->network_keys[0] == FI_KEY_NOTAVAIL ||
        (!fabric->endpoints[0].provider.on_gpu && request->bytes <= SHORT_TRANSFER_BYTES))
        return false;
    if (request->kind == WB_REQUEST_READ)
        return fabric->orders_rma;
    return !fabric->rank_infos[peer].needs_read_back ||
           copy_at(fabric, peer, WBI_SCRATCH_BUFFER)->network_keys[0] != FI_KEY_NOTAVAIL;
}

/* The target sees no completion of an RMA, so its proxy would nap during a long run of them. A
 * short message now and then keeps it polling. */
static void nudge(const wb_fabric *fabric, wb_fabric_link *link, uint32_t bytes)
{
    const struct fi_info *info = fabric->endpoints[0].provider.info;
    const wb_message_header header = wb_fabric_header(fabric, link, WB_MESSAGE_NUDGE, 0);
    link->bytes_since_nudge += bytes;
    if (link->bytes_since_nudge < BYTES_PER_NUDGE)
        return;
    link->bytes_since_nudge = 0;
    if (info->domain_attr->data_progress == FI_PROGRESS_MANUAL &&
        info->tx_attr->inject_size >= sizeof header)
        (void)fi_inject(fabric->endpoints[0].ep, &header, sizeof header, link->addresses[0]);
}

/* One RMA, as a link's nth adapter is to make it. */
typedef struct rma_piece {
    wb_request_kind kind;
    int adapter;
    struct iovec local;
    void *descriptor;
    int remote_buffer;
    uint64_t remote_offset;
} rma_piece;

static bool post_rma(const wb_fabric *fabric, wb_fabric_op *op, rma_piece piece)
{
    const wb_endpoint *endpoint = &fabric->endpoints[piece.adapter];
    const wb_copy_of *target = copy_at(fabric, op->link->peer, piece.remote_buffer);
    const uint64_t base = wb_endpoint_has_mode(endpoint, FI_MR_VIRT_ADDR) ? target->address : 0;
    const struct fi_rma_iov remote = {base + piece.remote_offset, piece.local.iov_len,
                                      target->network_keys[piece.adapter]};
    const struct fi_msg_rma rma = {.msg_iov = &piece.local,
                                   .desc = &piece.descriptor,
                                   .iov_count = 1,
                                   .addr = op->link->addresses[piece.adapter],
                                   .rma_iov = &remote,
                                   .rma_iov_count = 1,
                                   .context = &op->context};
    return wb_fabric_posted(
        op, piece.kind == WB_REQUEST_READ
                ? fi_readmsg(endpoint->ep, &rma, FI_COMPLETION)
                : fi_writemsg(endpoint->ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE));
}

static uint32_t submit_rma(wb_fabric *fabric, wb_fabric_link *link, const wb_request *request,
                           uint32_t number)
{
    wb_fabric_op_pool *pool = &fabric->pools[WB_FABRIC_OP_RMA];
    wb_fabric_op *op =
        link->rma_bytes < RMA_WINDOW_BYTES ? wb_fabric_op_take(pool, link->peer) : NULL;
    if (!op)
        return 0;
    op->link = link;
    op->local_buffer = request->local_buffer;
    op->bytes = smaller(smaller(request->bytes, LONGEST_RMA_BYTES >> (link->adapters / 2)),
                        fabric->endpoints[0].provider.info->ep_attr->max_msg_size);
    const int adapter = link->next_adapter;
    const rma_piece piece = {request->kind,
                             adapter,
                             {request->local, op->bytes},
                             fi_mr_desc(fabric->regions[request->local_buffer].on[adapter]),
                             request->remote_buffer,
                             request->remote_offset};
    link->next_adapter = (adapter + 1) % link->adapters;
    if (!post_rma(fabric, op, piece)) {
        wb_fabric_op_return(pool, link->peer, op);
        return 0;
    }
    /* An open eager message holds earlier requests but will follow this op in the list, so this op
     * must not finish them. */
    op->end = link->open ? link->open->end : number + 1;
    wb_fabric_op_append(&link->outgoing, op);
    link->rma_bytes += op->bytes;
    if (request->kind == WB_REQUEST_WRITE && fabric->rank_infos[link->peer].needs_read_back)
        link->unread_adapters |= 1u << adapter;
    nudge(fabric, link, op->bytes);
    return op->bytes;
}

/* Closes the open eager message and queues it for sending. Its reply will finish the queue's
 * requests below `end`. */
static void seal_eager_msg(wb_fabric *fabric, wb_fabric_link *link, uint32_t end)
{
    wb_fabric_op *eager_msg = link->open;
    link->open = NULL;
    if (!eager_msg)
        return;
    if (eager_msg->bytes == sizeof(wb_message_header)) {
        wb_fabric_op_return(&fabric->pools[WB_FABRIC_OP_EAGER], link->peer, eager_msg);
        return;
    }
    eager_msg->sequence = link->next_sequence++;
    eager_msg->end = end;
    eager_msg->unread_adapters = link->unread_adapters;
    link->unread_adapters = 0;
    *(wb_message_header *)eager_msg->memory =
        wb_fabric_header(fabric, link, WB_MESSAGE_EAGER, eager_msg->sequence);
    wb_fabric_op_append(&link->outgoing, eager_msg);
}

/* The bytes left for the data of one more record. */
static int room_in(const wb_fabric *fabric, const wb_fabric_op *eager_msg)
{
    /* Stay within the rxm provider's eager size. It would expose a longer message, with our secret,
     * to remote reads under a key that can be guessed. */
    const bool rxm = fabric->endpoints[0].provider.info->ep_attr->protocol == FI_PROTO_RXM;
    return (rxm ? RXM_EAGER_BYTES : WB_EAGER_MSG_BYTES) -
           (int)(eager_msg->bytes + eager_msg->reply_bytes + sizeof(wb_record));
}

static wb_fabric_op *eager_msg_with_room(wb_fabric *fabric, wb_fabric_link *link, uint32_t bytes,
                                         uint32_t number)
{
    if (link->open &&
        room_in(fabric, link->open) < (int)wb_padded(smaller(bytes, SMALLEST_PIECE_BYTES)))
        seal_eager_msg(fabric, link, number);
    if (!link->open &&
        (link->open = wb_fabric_op_take(&fabric->pools[WB_FABRIC_OP_EAGER], link->peer))) {
        link->open->link = link;
        link->open->end = number;
        link->open->bytes = link->open->reply_bytes = sizeof(wb_message_header);
    }
    return link->open;
}

static uint32_t submit_record(wb_fabric *fabric, wb_fabric_link *link, const wb_request *request,
                              uint32_t number)
{
    const uint32_t operand_bytes =
        wb_request_kind_fetches(request->kind) ? sizeof(wb_fetch_operands) : 0;
    wb_fabric_op *eager_msg =
        eager_msg_with_room(fabric, link, request->bytes + operand_bytes, number);
    if (!eager_msg)
        return 0;
    const wb_proxy_buffer *buffers = fabric->proxy.buffers,
                          *local = &buffers[request->local_buffer];
    wb_record *record = (wb_record *)(eager_msg->memory + eager_msg->bytes);
    *record = (wb_record){.kind = request->kind,
                          .bytes = smaller(request->bytes, (size_t)room_in(fabric, eager_msg)),
                          .key = buffers[request->remote_buffer].key,
                          .local_key = local->key,
                          .offset = request->remote_offset,
                          .value = request->value};
    const uint64_t local_offset = (uint64_t)request->local - (uint64_t)local->memory->local;
    if (operand_bytes) {
        *(wb_fetch_operands *)(record + 1) = (wb_fetch_operands){request->expected, local_offset};
    } else if (request->kind == WB_REQUEST_READ) {
        record->value = local_offset;
    } else if (request->kind == WB_REQUEST_WRITE) {
        if (!wb_copy_batch_copy(&fabric->outbound_batch, record + 1, request->local, record->bytes))
            return 0;
        wb_fabric_op_joins_batch(eager_msg, &fabric->outbound_batch);
    }
    eager_msg->bytes += wb_record_span(record);
    eager_msg->reply_bytes += wb_record_reply_span(record);
    return record->bytes;
}

uint32_t wb_fabric_submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    wb_fabric *fabric = (wb_fabric *)proxy;
    wb_fabric_link *link = link_of(proxy, queue);
    const uint32_t taken = link->syndrome ? 0
                           : goes_by_rma(fabric, link->peer, request)
                               ? submit_rma(fabric, link, request, queue->submitted)
                               : submit_record(fabric, link, request, queue->submitted);
    if (!taken) /* the proxy calls `progress` only if some request is unfinished */
        seal_eager_msg(fabric, link, queue->submitted);
    queue->syndrome = link->syndrome;
    return taken;
}

void wb_fabric_progress(wb_proxy *proxy, wb_proxy_queue *queue)
{
    wb_fabric_link *link = link_of(proxy, queue);
    seal_eager_msg((wb_fabric *)proxy, link, queue->submitted);
    queue->finished = link->finished;
    if (!queue->syndrome)
        queue->syndrome = link->syndrome;
}

void wb_fabric_on_reply(wb_fabric_link *link, const char *message, uint32_t bytes)
{
    const wb_message_header *header = (const wb_message_header *)message;
    wb_fabric_op *eager_msg = link->outgoing.first;
    while (eager_msg &&
           (eager_msg->kind != WB_FABRIC_OP_EAGER || eager_msg->sequence != header->sequence))
        eager_msg = eager_msg->next;
    if (!eager_msg || eager_msg->stage != WB_STAGE_SENT || link->syndrome)
        return;
    if (header->syndrome || bytes != eager_msg->reply_bytes) {
        link->syndrome =
            header->syndrome ? (wb_syndrome)header->syndrome : WB_SYNDROME_BAD_RESPONSE;
        return;
    }
    memcpy(eager_msg->memory + eager_msg->bytes, message, bytes);
    eager_msg->cursor = eager_msg->reply_cursor = sizeof *header;
    eager_msg->stage = bytes == sizeof *header ? WB_STAGE_DONE : WB_STAGE_ANSWERED;
}

/* Copies a record's part of the reply to its destination. False if that cannot be done now. */
static bool land(wb_fabric *fabric, wb_fabric_op *eager_msg, const wb_record *record)
{
    const char *data = eager_msg->memory + eager_msg->bytes + eager_msg->reply_cursor;
    const uint64_t offset = wb_record_fetches(record)
                                ? ((const wb_fetch_operands *)(record + 1))->result_offset
                                : record->value;
    const wb_symmetric *memory =
        wb_proxy_buffer_holding(fabric->proxy.buffers, record->local_key, offset, record->bytes);
    if (!memory) {
        eager_msg->link->syndrome = WB_SYNDROME_LOCAL_PROTECTION;
        return false;
    }
    wb_copy_batch *batch = &fabric->outbound_batch;
    char *to = memory->local + offset;
    if (!(wb_record_fetches(record)
              ? wb_copy_batch_set_result(batch, to, *(const uint64_t *)data, record->bytes)
              : wb_copy_batch_copy(batch, to, data, record->bytes)))
        return false;
    wb_fabric_op_joins_batch(eager_msg, batch);
    return true;
}

static void land_reply(wb_fabric *fabric, wb_fabric_op *eager_msg)
{
    while (eager_msg->cursor < eager_msg->bytes) {
        const wb_record *record = (const wb_record *)(eager_msg->memory + eager_msg->cursor);
        /* What a flush has read is of no use to anyone. */
        if (wb_record_reply_span(record) &&
            record->local_key % WBI_MAX_BUFFERS != WBI_SCRATCH_BUFFER &&
            !land(fabric, eager_msg, record))
            return;
        eager_msg->cursor += wb_record_span(record);
        eager_msg->reply_cursor += wb_record_reply_span(record);
    }
    eager_msg->stage = WB_STAGE_DONE;
}

/* A write is "delivered" once the target's adapter has put it on PCIe. A read by that adapter
 * cannot pass it there, so the GPU has the data when the read returns. */
static bool read_back(const wb_fabric *fabric, wb_fabric_op *eager_msg)
{
    const int adapter = __builtin_ctz(eager_msg->unread_adapters);
    const rma_piece piece = {WB_REQUEST_READ,
                             adapter,
                             {fabric->read_back_sink, WB_READ_BACK_BYTES},
                             wb_fabric_eager_msg_descriptor(fabric, adapter),
                             WBI_SCRATCH_BUFFER,
                             0};
    if (!post_rma(fabric, eager_msg, piece))
        return false;
    eager_msg->stage = WB_STAGE_READING_BACK;
    eager_msg->unread_adapters &= ~(1u << adapter);
    return true;
}

static bool send_and_land(wb_fabric *fabric, wb_fabric_link *link)
{
    bool moved = false, may_send = true;
    for (wb_fabric_op *op = link->outgoing.first; op && !link->syndrome; op = op->next)
        if (op->kind == WB_FABRIC_OP_RMA) {
            may_send &= op->stage == WB_STAGE_DONE;
        } else if (op->unread_adapters || op->stage == WB_STAGE_READING_BACK) {
            moved |= may_send && op->stage == WB_STAGE_PREPARING &&
                     !wb_proxy_has_given_up(&fabric->proxy, queue_of(fabric, link)) &&
                     read_back(fabric, op);
            may_send = false;
        } else if (op->stage == WB_STAGE_PREPARING) {
            may_send = may_send && !wb_fabric_op_awaits_batch(op, &fabric->outbound_batch) &&
                       !wb_proxy_has_given_up(&fabric->proxy, queue_of(fabric, link)) &&
                       wb_fabric_send(fabric, op, op->memory, op->bytes);
            moved |= may_send;
        } else if (op->stage == WB_STAGE_ANSWERED) {
            land_reply(fabric, op);
            moved = true;
        }
    return moved;
}

bool wb_fabric_advance_outbound(wb_fabric *fabric, wb_fabric_link *link)
{
    if (!link->outgoing.first)
        return false;
    if (fabric->outbound_batch.stream.failed && !link->syndrome)
        link->syndrome = WB_SYNDROME_LOCAL_PROTECTION;
    /* Failing a link that is cut lets the loop below return its ops to their pools. */
    if (!link->syndrome && wb_load32(queue_of(fabric, link)->cut))
        link->syndrome = WB_SYNDROME_FLUSHED;
    const bool lost = wb_job_has_lost(fabric->proxy.job, link->peer);
    bool moved = !lost && send_and_land(fabric, link);
    for (const wb_fabric_op *op; (op = link->outgoing.first); moved = true) {
        const bool dead = lost || link->syndrome;
        if (op->posted || wb_fabric_op_awaits_batch(op, &fabric->outbound_batch) ||
            (op->stage != WB_STAGE_DONE && !dead))
            break;
        if (!dead)
            link->finished = op->end;
        link->rma_bytes -= op->kind == WB_FABRIC_OP_RMA ? op->bytes : 0;
        wb_fabric_op_return(&fabric->pools[op->kind], link->peer,
                            wb_fabric_op_pop(&link->outgoing));
    }
    return moved;
}
