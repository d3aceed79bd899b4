/* The peers' parcels: put back in order, checked against our buffers, run and answered. This proxy
 * is then the one agent that updates the rank's engine words. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"

static bool admit(wb_fabric *fabric, wb_fabric_link *link, const char *message, uint32_t bytes)
{
    wb_errand *errand = wb_errand_take(&fabric->pools[WB_ERRAND_REPLY], link->peer);
    if (!errand)
        return false;
    errand->link = link;
    errand->sequence = link->expected_sequence++;
    errand->bytes = bytes;
    errand->cursor = errand->reply_bytes = sizeof(wb_message_header);
    if (bytes % 8 || bytes + errand->reply_bytes > WB_PARCEL_BYTES)
        errand->bytes = errand->cursor + 8; /* too short for a record, and so refused in its turn */
    memcpy(errand->memory, message, bytes);
    wb_errand_append(&link->incoming, errand);
    return true;
}

/* Keeps no receive waiting, or the parcel that the others wait for might find none. */
void wb_fabric_on_parcel(wb_fabric *fabric, wb_fabric_link *link, const char *message,
                         uint32_t bytes)
{
    const uint32_t sequence = ((const wb_message_header *)message)->sequence;
    wb_early_parcel *early = &link->early[sequence % WB_PARCEL_WINDOW];
    if (sequence - link->expected_sequence >= WB_PARCEL_WINDOW || early->memory ||
        (sequence == link->expected_sequence && admit(fabric, link, message, bytes)))
        return;
    *early = (wb_early_parcel){malloc(bytes), bytes};
    if (early->memory)
        memcpy(early->memory, message, bytes);
    else
        wb_log(WB_LOG_WARN, "out of host memory: rank %d's link to this rank will time out",
               link->peer);
}

static wb_syndrome check_record(const wb_errand *errand, const wb_record *record)
{
    const uint32_t left = errand->bytes - errand->cursor;
    if (left < sizeof *record || record->kind > WB_REQUEST_ADD || record->bytes == 0 ||
        record->bytes > WB_PARCEL_BYTES || wb_record_span(record) > left ||
        errand->bytes + errand->reply_bytes + wb_record_reply_span(record) > WB_PARCEL_BYTES)
        return WB_SYNDROME_REMOTE_INVALID_REQUEST;
    const bool word = record->kind == WB_REQUEST_SET || record->kind == WB_REQUEST_ADD;
    return word && ((record->bytes != 4 && record->bytes != 8) || record->offset % record->bytes)
               ? WB_SYNDROME_REMOTE_INVALID_REQUEST
               : WB_SYNDROME_NONE;
}

static bool give_to_mover(wb_mover *mover, const wb_errand *errand, const wb_record *record,
                          char *place)
{
    if (record->kind == WB_REQUEST_WRITE)
        return wb_mover_copy(mover, place, record + 1, record->bytes);
    if (record->kind == WB_REQUEST_READ)
        return wb_mover_copy(mover, errand->memory + errand->bytes + errand->reply_bytes, place,
                             record->bytes);
    return wb_mover_update(mover, (wb_store){place, record->value, record->bytes},
                           record->kind == WB_REQUEST_ADD);
}

/* False if the mover has to be asked again. */
static bool run_parcel(wb_fabric *fabric, wb_errand *errand)
{
    wb_fabric_link *link = errand->link;
    while (errand->cursor < errand->bytes && !link->refusal) {
        const wb_record *record = (const wb_record *)(errand->memory + errand->cursor);
        if ((link->refusal = check_record(errand, record)))
            break;
        const wb_symmetric *memory = wb_proxy_buffer_holding(fabric->proxy.buffers, record->key,
                                                             record->offset, record->bytes);
        if (!memory) {
            link->refusal = WB_SYNDROME_REMOTE_ACCESS;
            break;
        }
        if (!give_to_mover(&fabric->inbound_mover, errand, record, memory->local + record->offset))
            return false;
        wb_errand_joins_batch(errand, &fabric->inbound_mover);
        errand->cursor += wb_record_span(record);
        errand->reply_bytes += wb_record_reply_span(record);
    }
    return true;
}

bool wb_fabric_run_inbound(wb_fabric *fabric, wb_fabric_link *link)
{
    bool moved = false;
    for (;; moved = true) {
        wb_early_parcel *early = &link->early[link->expected_sequence % WB_PARCEL_WINDOW];
        if (!early->memory || !admit(fabric, link, early->memory, early->bytes))
            break;
        free(early->memory);
        early->memory = NULL;
    }
    if (link->incoming.first && fabric->inbound_mover.lane.failed && !link->refusal)
        link->refusal = WB_SYNDROME_REMOTE_OPERATION;
    for (wb_errand *errand = link->incoming.first; errand && run_parcel(fabric, errand);)
        errand = errand->next;
    return moved;
}

/* False if it has to be tried again. */
static bool answer(wb_fabric *fabric, wb_errand *errand)
{
    const wb_fabric_link *link = errand->link;
    const bool whole = errand->cursor == errand->bytes && !fabric->inbound_mover.lane.failed;
    if ((!whole && !link->refusal) || wb_errand_awaits_mover(errand, &fabric->inbound_mover))
        return false;
    if (wb_job_has_lost(fabric->proxy.job, link->peer)) {
        errand->stage = WB_STAGE_DONE;
        return true;
    }
    wb_message_header *reply = (wb_message_header *)(errand->memory + errand->bytes);
    *reply = wb_fabric_header(fabric, link, WB_MESSAGE_REPLY, errand->sequence);
    reply->syndrome = whole ? 0 : (uint16_t)link->refusal;
    return wb_fabric_send(fabric, errand, (char *)reply,
                          whole ? errand->reply_bytes : sizeof *reply);
}

bool wb_fabric_answer_inbound(wb_fabric *fabric, wb_fabric_link *link)
{
    bool moved = false;
    for (wb_errand *errand = link->incoming.first; errand; errand = errand->next)
        if (errand->stage == WB_STAGE_PREPARING) {
            if (!answer(fabric, errand))
                break;
            moved = true;
        }
    while (link->incoming.first && link->incoming.first->stage == WB_STAGE_DONE)
        wb_errand_return(&fabric->pools[WB_ERRAND_REPLY], link->peer,
                         wb_errand_pop(&link->incoming));
    return moved;
}
