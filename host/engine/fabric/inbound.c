/* The peers' eager messages: put back in order, checked against our buffers, run and answered. So
 * only this proxy applies the peers' sets and atomics to this rank's words, and a read and a store
 * make an atomic. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"

static bool admit(wb_fabric *fabric, wb_fabric_link *link, const char *message, uint32_t bytes)
{
    wb_fabric_op *op = wb_fabric_op_take(&fabric->pools[WB_FABRIC_OP_REPLY], link->peer);
    if (!op)
        return false;
    op->link = link;
    op->sequence = link->expected_sequence++;
    op->bytes = bytes;
    op->cursor = op->reply_bytes = sizeof(wb_message_header);
    if (bytes % 8 || bytes + op->reply_bytes > WB_EAGER_MSG_BYTES)
        op->bytes = op->cursor + 8; /* too short for a record, and so refused in its turn */
    memcpy(op->memory, message, bytes);
    wb_fabric_op_append(&link->incoming, op);
    return true;
}

/* Copies the message out, so that its receive can be posted again at once. If early messages kept
 * their receives, the one that they wait for might find none. */
void wb_fabric_on_eager_msg(wb_fabric *fabric, wb_fabric_link *link, const char *message,
                            uint32_t bytes)
{
    const uint32_t sequence = ((const wb_message_header *)message)->sequence;
    wb_early_msg *early = &link->early[sequence % WB_EAGER_MSG_WINDOW];
    if (sequence - link->expected_sequence >= WB_EAGER_MSG_WINDOW || early->memory ||
        (sequence == link->expected_sequence && admit(fabric, link, message, bytes)))
        return;
    *early = (wb_early_msg){malloc(bytes), bytes};
    if (early->memory)
        memcpy(early->memory, message, bytes);
    else
        wb_log(WB_LOG_WARN, "out of host memory: rank %d's link to this rank will time out",
               link->peer);
}

static wb_syndrome check_record(const wb_fabric_op *op, const wb_record *record)
{
    const uint32_t left = op->bytes - op->cursor;
    if (left < sizeof *record || record->kind > WB_REQUEST_COMPARE_SWAP || record->bytes == 0 ||
        record->bytes > WB_EAGER_MSG_BYTES || wb_record_span(record) > left ||
        op->bytes + op->reply_bytes + wb_record_reply_span(record) > WB_EAGER_MSG_BYTES)
        return WB_SYNDROME_REMOTE_INVALID_REQUEST;
    const bool word = record->kind >= WB_REQUEST_SET;
    return word && ((record->bytes != 4 && record->bytes != 8) || record->offset % record->bytes)
               ? WB_SYNDROME_REMOTE_INVALID_REQUEST
               : WB_SYNDROME_NONE;
}

static bool add_to_batch(wb_copy_batch *batch, const wb_fabric_op *op, const wb_record *record,
                         char *place)
{
    if (record->kind == WB_REQUEST_WRITE)
        return wb_copy_batch_copy(batch, place, record + 1, record->bytes);
    char *reply = op->memory + op->bytes + op->reply_bytes;
    if (record->kind == WB_REQUEST_READ)
        return wb_copy_batch_copy(batch, reply, place, record->bytes);
    const wb_fetch_operands *operands = (const wb_fetch_operands *)(record + 1);
    return wb_copy_batch_update(batch, (wb_store){place, record->value, record->bytes},
                                (wb_update){(wb_request_kind)record->kind,
                                            wb_record_fetches(record) ? operands->expected : 0,
                                            (uint64_t *)reply});
}

/* False if the copy batch has to be asked again. */
static bool run_eager_msg(wb_fabric *fabric, wb_fabric_op *op)
{
    wb_fabric_link *link = op->link;
    while (op->cursor < op->bytes && !link->refusal) {
        const wb_record *record = (const wb_record *)(op->memory + op->cursor);
        if ((link->refusal = check_record(op, record)))
            break;
        const wb_symmetric *memory = wb_proxy_buffer_holding(fabric->proxy.buffers, record->key,
                                                             record->offset, record->bytes);
        if (!memory) {
            link->refusal = WB_SYNDROME_REMOTE_ACCESS;
            break;
        }
        if (!add_to_batch(&fabric->inbound_batch, op, record, memory->local + record->offset))
            return false;
        wb_fabric_op_joins_batch(op, &fabric->inbound_batch);
        op->cursor += wb_record_span(record);
        op->reply_bytes += wb_record_reply_span(record);
    }
    return true;
}

bool wb_fabric_run_inbound(wb_fabric *fabric, wb_fabric_link *link)
{
    bool moved = false;
    for (;; moved = true) {
        wb_early_msg *early = &link->early[link->expected_sequence % WB_EAGER_MSG_WINDOW];
        if (!early->memory || !admit(fabric, link, early->memory, early->bytes))
            break;
        free(early->memory);
        early->memory = NULL;
    }
    if (link->incoming.first && fabric->inbound_batch.stream.failed && !link->refusal)
        link->refusal = WB_SYNDROME_REMOTE_OPERATION;
    for (wb_fabric_op *op = link->incoming.first; op && run_eager_msg(fabric, op);)
        op = op->next;
    return moved;
}

/* False if it has to be tried again. */
static bool answer(wb_fabric *fabric, wb_fabric_op *op)
{
    const wb_fabric_link *link = op->link;
    const bool whole = op->cursor == op->bytes && !fabric->inbound_batch.stream.failed;
    if ((!whole && !link->refusal) || wb_fabric_op_awaits_batch(op, &fabric->inbound_batch))
        return false;
    if (wb_job_has_lost(fabric->proxy.job, link->peer)) {
        op->stage = WB_STAGE_DONE;
        return true;
    }
    wb_message_header *reply = (wb_message_header *)(op->memory + op->bytes);
    *reply = wb_fabric_header(fabric, link, WB_MESSAGE_REPLY, op->sequence);
    reply->syndrome = whole ? 0 : (uint16_t)link->refusal;
    return wb_fabric_send(fabric, op, (char *)reply, whole ? op->reply_bytes : sizeof *reply);
}

bool wb_fabric_answer_inbound(wb_fabric *fabric, wb_fabric_link *link)
{
    bool moved = false;
    for (wb_fabric_op *op = link->incoming.first; op; op = op->next)
        if (op->stage == WB_STAGE_PREPARING) {
            if (!answer(fabric, op))
                break;
            moved = true;
        }
    while (link->incoming.first && link->incoming.first->stage == WB_STAGE_DONE)
        wb_fabric_op_return(&fabric->pools[WB_FABRIC_OP_REPLY], link->peer,
                            wb_fabric_op_pop(&link->incoming));
    return moved;
}
