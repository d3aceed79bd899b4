/* Our queues' requests: transfers by RMA where both ends are registered, and all else in parcels.
 * A parcel leaves only when the RMA before it has been delivered, so no order is assumed. */
#include <string.h>

#include <warpbell/impl/primitives.h>

#include "engine/fabric/fabric.h"

enum {
    /* A put this short is faster beside its signal than in an RMA that the signal must wait for. */
    SHORT_TRANSFER_BYTES = 8 << 10,
    LONGEST_RMA_BYTES = 1 << 20,
    RMA_WINDOW_BYTES = 8 << 20,
    BYTES_PER_NUDGE = 2 << 20,
    RXM_EAGER_BYTES = 16 << 10,
    SMALLEST_PIECE_BYTES = 4 << 10 /* of a transfer that is split over parcels */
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

static const wb_copy_of *target_of(const wb_fabric *fabric, int peer, const wb_request *request)
{
    return &fabric->proxy.buffers[request->remote_slot].memory->copies[peer];
}

static bool goes_by_rma(const wb_fabric *fabric, int peer, const wb_request *request)
{
    /* A flush makes the target's CUDA copy, which is what shows an adapter's writes to its GPU. */
    if (!wb_request_is_transfer(request) || wb_request_is_flush(request) ||
        !fabric->regions[request->local_slot] ||
        target_of(fabric, peer, request)->network_key == FI_KEY_NOTAVAIL)
        return false;
    const wb_platform *platform = &fabric->proxy.job->platform;
    if (!wb_platform_is_gpu(platform))
        return request->bytes > SHORT_TRANSFER_BYTES;
    return request->kind == WB_REQUEST_WRITE || fabric->gpu_orders_reads;
}

/* The target sees no completion of an RMA, and would doze off in the middle of a long run. */
static void nudge(const wb_fabric *fabric, wb_fabric_link *link, uint32_t bytes)
{
    const struct fi_info *info = fabric->endpoint.provider.info;
    const wb_message_header header = wb_fabric_header(fabric, link, WB_MESSAGE_NUDGE, 0);
    link->bytes_since_nudge += bytes;
    if (link->bytes_since_nudge < BYTES_PER_NUDGE)
        return;
    link->bytes_since_nudge = 0;
    if (info->domain_attr->data_progress == FI_PROGRESS_MANUAL &&
        info->tx_attr->inject_size >= sizeof header)
        (void)fi_inject(fabric->endpoint.ep, &header, sizeof header, link->address);
}

static long post_rma(const wb_fabric *fabric, wb_errand *errand, const wb_request *request)
{
    const wb_copy_of *target = target_of(fabric, errand->link->peer, request);
    const uint64_t base =
        wb_endpoint_has_mode(&fabric->endpoint, FI_MR_VIRT_ADDR) ? target->address : 0;
    const struct iovec local = {request->local, errand->bytes};
    const struct fi_rma_iov remote = {base + request->remote_offset, errand->bytes,
                                      target->network_key};
    void *descriptor = fi_mr_desc(fabric->regions[request->local_slot]);
    const struct fi_msg_rma rma = {&local, &descriptor,      1, errand->link->address, &remote,
                                   1,      &errand->context, 0};
    return request->kind == WB_REQUEST_READ
               ? fi_readmsg(fabric->endpoint.ep, &rma, FI_COMPLETION)
               : fi_writemsg(fabric->endpoint.ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

static uint32_t submit_rma(wb_fabric *fabric, wb_fabric_link *link, const wb_request *request,
                           uint32_t number)
{
    wb_errand_pool *pool = &fabric->pools[WB_ERRAND_RMA];
    wb_errand *errand =
        link->rma_bytes < RMA_WINDOW_BYTES ? wb_errand_take(pool, link->peer) : NULL;
    if (!errand)
        return 0;
    errand->link = link;
    errand->local_slot = request->local_slot;
    errand->bytes = smaller(smaller(request->bytes, LONGEST_RMA_BYTES),
                            fabric->endpoint.provider.info->ep_attr->max_msg_size);
    if (!wb_fabric_posted(errand, post_rma(fabric, errand, request))) {
        wb_errand_return(pool, link->peer, errand);
        return 0;
    }
    /* The open parcel holds earlier requests, and will follow this one in the list. */
    errand->end = link->open ? link->open->end : number + 1;
    wb_errand_append(&link->outgoing, errand);
    link->rma_bytes += errand->bytes;
    nudge(fabric, link, errand->bytes);
    return errand->bytes;
}

/* It finishes the queue's requests below `end`. */
static void seal_parcel(wb_fabric *fabric, wb_fabric_link *link, uint32_t end)
{
    wb_errand *parcel = link->open;
    link->open = NULL;
    if (!parcel)
        return;
    if (parcel->bytes == sizeof(wb_message_header)) {
        wb_errand_return(&fabric->pools[WB_ERRAND_PARCEL], link->peer, parcel);
        return;
    }
    parcel->sequence = link->next_sequence++;
    parcel->end = end;
    *(wb_message_header *)parcel->memory =
        wb_fabric_header(fabric, link, WB_MESSAGE_PARCEL, parcel->sequence);
    wb_errand_append(&link->outgoing, parcel);
}

/* For the data of one more record. */
static int room_in(const wb_fabric *fabric, const wb_errand *parcel)
{
    /* rxm offers a longer message for remote reading, secret and all, under a key that can be
     * guessed. */
    const bool rxm = fabric->endpoint.provider.info->ep_attr->protocol == FI_PROTO_RXM;
    return (rxm ? RXM_EAGER_BYTES : WB_PARCEL_BYTES) -
           (int)(parcel->bytes + parcel->reply_bytes + sizeof(wb_record));
}

static wb_errand *parcel_with_room(wb_fabric *fabric, wb_fabric_link *link, uint32_t bytes,
                                   uint32_t number)
{
    if (link->open &&
        room_in(fabric, link->open) < (int)wb_padded(smaller(bytes, SMALLEST_PIECE_BYTES)))
        seal_parcel(fabric, link, number);
    if (!link->open &&
        (link->open = wb_errand_take(&fabric->pools[WB_ERRAND_PARCEL], link->peer))) {
        link->open->link = link;
        link->open->end = number;
        link->open->bytes = link->open->reply_bytes = sizeof(wb_message_header);
    }
    return link->open;
}

static uint32_t submit_record(wb_fabric *fabric, wb_fabric_link *link, const wb_request *request,
                              uint32_t number)
{
    wb_errand *parcel = parcel_with_room(fabric, link, request->bytes, number);
    if (!parcel)
        return 0;
    const wb_proxy_buffer *buffers = fabric->proxy.buffers, *local = &buffers[request->local_slot];
    wb_record *record = (wb_record *)(parcel->memory + parcel->bytes);
    *record = (wb_record){.kind = request->kind,
                          .bytes = smaller(request->bytes, (size_t)room_in(fabric, parcel)),
                          .key = buffers[request->remote_slot].key,
                          .offset = request->remote_offset,
                          .value = request->value};
    if (request->kind == WB_REQUEST_READ) {
        record->local_key = local->key;
        record->value = (uint64_t)(request->local - local->memory->local);
    } else if (request->kind == WB_REQUEST_WRITE) {
        if (!wb_mover_copy(&fabric->outbound_mover, record + 1, request->local, record->bytes))
            return 0;
        wb_errand_joins_batch(parcel, &fabric->outbound_mover);
    }
    parcel->bytes += wb_record_span(record);
    parcel->reply_bytes += wb_record_reply_span(record);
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
    if (!taken) /* `progress` may not follow */
        seal_parcel(fabric, link, queue->submitted);
    queue->syndrome = link->syndrome;
    return taken;
}

void wb_fabric_progress(wb_proxy *proxy, wb_proxy_queue *queue)
{
    wb_fabric_link *link = link_of(proxy, queue);
    seal_parcel((wb_fabric *)proxy, link, queue->submitted);
    queue->finished = link->finished;
    if (!queue->syndrome)
        queue->syndrome = link->syndrome;
}

void wb_fabric_on_reply(wb_fabric_link *link, const char *message, uint32_t bytes)
{
    const wb_message_header *header = (const wb_message_header *)message;
    wb_errand *parcel = link->outgoing.first;
    while (parcel && (parcel->kind != WB_ERRAND_PARCEL || parcel->sequence != header->sequence))
        parcel = parcel->next;
    if (!parcel || parcel->stage != WB_STAGE_SENT || link->syndrome)
        return;
    if (header->syndrome || bytes != parcel->reply_bytes) {
        link->syndrome =
            header->syndrome ? (wb_syndrome)header->syndrome : WB_SYNDROME_BAD_RESPONSE;
        return;
    }
    memcpy(parcel->memory + parcel->bytes, message, bytes);
    parcel->cursor = parcel->reply_cursor = sizeof *header;
    parcel->stage = bytes == sizeof *header ? WB_STAGE_DONE : WB_STAGE_ANSWERED;
}

static void land_reads(wb_fabric *fabric, wb_errand *parcel)
{
    while (parcel->cursor < parcel->bytes) {
        const wb_record *record = (const wb_record *)(parcel->memory + parcel->cursor);
        /* What a flush has read is of no use to anyone. */
        if (record->kind == WB_REQUEST_READ &&
            record->local_key % WBI_MAX_BUFFERS != WBI_SCRATCH_SLOT) {
            const wb_symmetric *memory = wb_proxy_buffer_holding(
                fabric->proxy.buffers, record->local_key, record->value, record->bytes);
            if (!memory)
                parcel->link->syndrome = WB_SYNDROME_LOCAL_PROTECTION;
            if (!memory || !wb_mover_copy(&fabric->outbound_mover, memory->local + record->value,
                                          parcel->memory + parcel->bytes + parcel->reply_cursor,
                                          record->bytes))
                return;
            wb_errand_joins_batch(parcel, &fabric->outbound_mover);
        }
        parcel->cursor += wb_record_span(record);
        parcel->reply_cursor += wb_record_reply_span(record);
    }
    parcel->stage = WB_STAGE_DONE;
}

static bool send_and_land(wb_fabric *fabric, wb_fabric_link *link)
{
    bool moved = false, may_send = true;
    for (wb_errand *errand = link->outgoing.first; errand && !link->syndrome; errand = errand->next)
        if (errand->kind == WB_ERRAND_RMA) {
            may_send &= errand->stage == WB_STAGE_DONE;
        } else if (errand->stage == WB_STAGE_PREPARING) {
            may_send = may_send && !wb_errand_awaits_mover(errand, &fabric->outbound_mover) &&
                       !wb_proxy_has_given_up(&fabric->proxy, queue_of(fabric, link)) &&
                       wb_fabric_send(fabric, errand, errand->memory, errand->bytes);
            moved |= may_send;
        } else if (errand->stage == WB_STAGE_ANSWERED) {
            land_reads(fabric, errand);
            moved = true;
        }
    return moved;
}

bool wb_fabric_advance_outbound(wb_fabric *fabric, wb_fabric_link *link)
{
    if (!link->outgoing.first)
        return false;
    if (fabric->outbound_mover.lane.failed && !link->syndrome)
        link->syndrome = WB_SYNDROME_LOCAL_PROTECTION;
    if (!link->syndrome && wb_load32(queue_of(fabric, link)->cut)) /* frees its errands */
        link->syndrome = WB_SYNDROME_FLUSHED;
    const bool lost = wb_job_has_lost(fabric->proxy.job, link->peer);
    bool moved = !lost && send_and_land(fabric, link);
    for (const wb_errand *errand; (errand = link->outgoing.first); moved = true) {
        const bool dead = lost || link->syndrome;
        if (errand->posted || wb_errand_awaits_mover(errand, &fabric->outbound_mover) ||
            (errand->stage != WB_STAGE_DONE && !dead))
            break;
        if (!dead)
            link->finished = errand->end;
        link->rma_bytes -= errand->kind == WB_ERRAND_RMA ? errand->bytes : 0;
        wb_errand_return(&fabric->pools[errand->kind], link->peer, wb_errand_pop(&link->outgoing));
    }
    return moved;
}
