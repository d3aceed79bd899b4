/* Sends messages, keeps receives posted, and hands each completion to whom it concerns. */
#include <string.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"

enum { COMPLETIONS_PER_SWEEP = 64 };

wb_message_header wb_fabric_header(const wb_fabric *fabric, const wb_fabric_link *link,
                                   wb_message_kind kind, uint32_t sequence)
{
    return (wb_message_header){.secret = fabric->rank_infos[link->peer].secret,
                               .sender = (uint32_t)fabric->proxy.job->rank,
                               .sequence = sequence,
                               .channel = (uint32_t)link->channel,
                               .kind = (uint16_t)kind};
}

static void fail_op(wb_fabric_op *op, int error)
{
    wb_fabric_link *link = op->link;
    op->stage = WB_STAGE_DONE;
    /* A lost reply leaves the peer's queue stuck, which its deadline ends; ours may still work. */
    wb_syndrome *syndrome = op->kind == WB_FABRIC_OP_REPLY ? &link->refusal : &link->syndrome;
    if (*syndrome)
        return;
    wb_log(WB_LOG_INFO, "libfabric gives up on rank %d: %s", link->peer,
           wb_libfabric.fi_strerror(error));
    *syndrome = error == FI_EACCES || error == FI_ENOKEY ? WB_SYNDROME_REMOTE_ACCESS
                                                         : WB_SYNDROME_RETRIES_EXHAUSTED;
}

bool wb_fabric_posted(wb_fabric_op *op, long result)
{
    op->posted = result == 0;
    if (op->posted)
        op->stage = WB_STAGE_SENT;
    else if (result != -FI_EAGAIN)
        fail_op(op, (int)-result);
    return op->posted;
}

static void *eager_msg_descriptor(const wb_fabric *fabric)
{
    return fabric->eager_msg_region ? fi_mr_desc(fabric->eager_msg_region) : NULL;
}

/* The send's completion only frees the memory. It is the reply that says that an eager message has
 * landed. */
bool wb_fabric_send(const wb_fabric *fabric, wb_fabric_op *op, char *message, uint32_t bytes)
{
    const struct iovec range = {message, bytes};
    void *descriptor = eager_msg_descriptor(fabric);
    const struct fi_msg send = {&range, &descriptor, 1, op->link->address, &op->context, 0};
    return wb_fabric_posted(op, fi_sendmsg(fabric->endpoint.ep, &send, FI_COMPLETION));
}

static void post_receives(wb_fabric *fabric)
{
    for (wb_fabric_op *op; (op = fabric->unposted_receives.first);) {
        if (fi_recv(fabric->endpoint.ep, op->memory, WB_EAGER_MSG_BYTES,
                    eager_msg_descriptor(fabric), FI_ADDR_UNSPEC, &op->context) != 0)
            return;
        wb_fabric_op_pop(&fabric->unposted_receives);
    }
}

/* NULL unless the message is from a queued peer of this job. */
static wb_fabric_link *link_of(const wb_fabric *fabric, const wb_message_header *header)
{
    const wb_job *job = fabric->proxy.job;
    const uint64_t *ours = fabric->rank_infos[job->rank].secret.words,
                   *shown = header->secret.words;
    if ((ours[0] ^ shown[0]) | (ours[1] ^ shown[1]) || header->sender >= (uint32_t)job->nranks ||
        header->channel >= (uint32_t)job->settings.channels ||
        !wb_job_queues(job, (int)header->sender))
        return NULL;
    return &fabric->links[(uint32_t)fabric->proxy.first_queue[header->sender] + header->channel];
}

static void deliver(wb_fabric *fabric, const char *message, size_t bytes)
{
    const wb_message_header *header = (const wb_message_header *)message;
    wb_fabric_link *link =
        bytes >= sizeof *header && bytes <= WB_EAGER_MSG_BYTES ? link_of(fabric, header) : NULL;
    if (link && header->kind == WB_MESSAGE_EAGER)
        wb_fabric_on_eager_msg(fabric, link, message, (uint32_t)bytes);
    else if (link && header->kind == WB_MESSAGE_REPLY)
        wb_fabric_on_reply(link, message, (uint32_t)bytes);
}

static void complete(wb_fabric *fabric, wb_fabric_op *op, size_t bytes, int error)
{
    if (!op) /* an error that belongs to no op, such as a peer's RMA that was refused */
        return;
    op->posted = false;
    if (op->kind == WB_FABRIC_OP_RECEIVE) {
        if (!error)
            deliver(fabric, op->memory, bytes);
        wb_fabric_op_append(&fabric->unposted_receives, op);
    } else if (error) {
        fail_op(op, error);
    } else if (op->kind != WB_FABRIC_OP_EAGER) {
        op->stage = WB_STAGE_DONE;
    }
}

/* Reading the CQ also drives a provider that makes no progress by itself. */
bool wb_fabric_take_completions(wb_fabric *fabric)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_SWEEP];
    post_receives(fabric);
    const ssize_t count = fi_cq_read(fabric->endpoint.completions, entries, WB_COUNT(entries));
    for (ssize_t i = 0; i < count; i++)
        complete(fabric, entries[i].op_context, entries[i].len, 0);
    /* Two entries, in case the installed libfabric's struct has grown since we were compiled. */
    struct fi_cq_err_entry failed[2] = {0};
    if (count == -FI_EAVAIL && fi_cq_readerr(fabric->endpoint.completions, failed, 0) > 0)
        complete(fabric, failed->op_context, 0, failed->err ? failed->err : FI_EOTHER);
    return count > 0 || count == -FI_EAVAIL;
}
