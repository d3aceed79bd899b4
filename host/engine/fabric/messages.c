/* Sends messages, keeps receives posted, and hands each completion to whom it concerns. */
#include <string.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"

enum { COMPLETIONS_PER_SWEEP = 64, ERROR_TEXT_BYTES = 512 };

wb_message_header wb_fabric_header(const wb_fabric *fabric, const wb_fabric_link *link,
                                   wb_message_kind kind, uint32_t sequence)
{
    return (wb_message_header){.secret = fabric->rank_infos[link->peer].secret,
                               .sender = (uint32_t)fabric->proxy.job->rank,
                               .sequence = sequence,
                               .channel = (uint32_t)link->channel,
                               .kind = (uint16_t)kind};
}

static wb_syndrome syndrome_of(int error)
{
    switch (error) {
    case FI_EACCES:
    case FI_ENOKEY:
        return WB_SYNDROME_REMOTE_ACCESS;
    case FI_ETIMEDOUT:
    case FI_ECONNREFUSED:
    case FI_ECONNRESET:
    case FI_ECONNABORTED:
    case FI_ENOTCONN:
    case FI_EHOSTDOWN:
    case FI_EHOSTUNREACH:
    case FI_ENETUNREACH:
        return WB_SYNDROME_RETRIES_EXHAUSTED;
    default:
        return WB_SYNDROME_PROVIDER;
    }
}

/* `detail` is the provider's own account, or NULL. */
static void describe_error(char text[ERROR_TEXT_BYTES], int error, const char *detail)
{
    const char *plain = wb_libfabric.fi_strerror(error);
    const bool says_more = detail && *detail && strcmp(detail, plain) != 0;
    snprintf(text, ERROR_TEXT_BYTES, "%s%s%s%s", plain, wb_libfabric_hint(error),
             says_more ? "; " : "", says_more ? detail : "");
}

/* False for what a peer's end causes, which the job reports in better words. */
static bool is_providers_own(int error)
{
    return syndrome_of(error) == WB_SYNDROME_PROVIDER && error != FI_ECANCELED;
}

/* For an error that belongs to no link. Without this, peers would time out for no known reason. */
static void warn_of(const char *action, int error, const char *detail)
{
    char text[ERROR_TEXT_BYTES];
    describe_error(text, error, detail);
    wb_warn_once("libfabric cannot %s, so peers may time out: %s", action, text);
}

static void fail_op(wb_fabric_op *op, int error, const char *detail)
{
    wb_fabric_link *link = op->link;
    const bool is_reply = op->kind == WB_FABRIC_OP_REPLY;
    op->stage = WB_STAGE_DONE;
    if (is_reply ? link->refusal : link->syndrome)
        return;
    char text[ERROR_TEXT_BYTES];
    describe_error(text, error, detail);
    if (is_reply) {
        /* The peer's queue is stuck until its deadline, and ours may still work. So no call of
         * this rank will report the error. */
        wb_log(is_providers_own(error) ? WB_LOG_WARN : WB_LOG_INFO,
               "libfabric cannot answer rank %d: %s", link->peer, text);
        link->refusal = WB_SYNDROME_REMOTE_OPERATION;
    } else {
        wb_log(WB_LOG_INFO, "libfabric gives up on rank %d: %s", link->peer, text);
        link->provider_error = strdup(text);
        link->syndrome = syndrome_of(error);
    }
}

bool wb_fabric_posted(wb_fabric_op *op, long result)
{
    op->posted = result == 0;
    if (op->posted)
        op->stage = WB_STAGE_SENT;
    else if (result != -FI_EAGAIN)
        fail_op(op, (int)-result, NULL);
    return op->posted;
}

/* The send's completion only frees the memory. It is the reply that says that an eager message has
 * landed. */
bool wb_fabric_send(const wb_fabric *fabric, wb_fabric_op *op, char *message, uint32_t bytes)
{
    const struct iovec range = {message, bytes};
    void *descriptor = wb_fabric_eager_msg_descriptor(fabric, 0);
    const struct fi_msg send = {&range, &descriptor, 1, op->link->addresses[0], &op->context, 0};
    return wb_fabric_posted(op, fi_sendmsg(fabric->endpoints[0].ep, &send, FI_COMPLETION));
}

static void post_receives(wb_fabric *fabric)
{
    for (wb_fabric_op *op; (op = fabric->unposted_receives.first);) {
        const ssize_t result =
            fi_recv(fabric->endpoints[0].ep, op->memory, WB_EAGER_MSG_BYTES,
                    wb_fabric_eager_msg_descriptor(fabric, 0), FI_ADDR_UNSPEC, &op->context);
        if (result != 0 && result != -FI_EAGAIN)
            warn_of("post a receive", (int)-result, NULL);
        if (result != 0)
            return;
        wb_fabric_op_pop(&fabric->unposted_receives);
    }
}

/* NULL unless the message is from a peer to which this rank has links. */
static wb_fabric_link *link_of(const wb_fabric *fabric, const wb_message_header *header)
{
    const wb_job *job = fabric->proxy.job;
    const uint64_t *ours = fabric->rank_infos[job->rank].secret.words,
                   *shown = header->secret.words;
    if ((ours[0] ^ shown[0]) | (ours[1] ^ shown[1]) || header->sender >= (uint32_t)job->nranks ||
        fabric->proxy.first_queue[header->sender] < 0 ||
        header->channel >= (uint32_t)wb_engine_channels(job, (int)header->sender))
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

static void complete(wb_fabric *fabric, wb_fabric_op *op, size_t bytes, int error,
                     const char *detail)
{
    if (!op) /* an error that belongs to no op, such as a peer's RMA that was refused */
        return;
    op->posted = false;
    if (op->kind == WB_FABRIC_OP_RECEIVE) {
        if (!error)
            deliver(fabric, op->memory, bytes);
        else if (is_providers_own(error) && error != FI_ETRUNC) /* too long to be a rank's */
            warn_of("receive a message", error, detail);
        wb_fabric_op_append(&fabric->unposted_receives, op);
    } else if (error) {
        fail_op(op, error, detail);
    } else if (op->stage == WB_STAGE_READING_BACK) {
        op->stage = WB_STAGE_PREPARING;
    } else if (op->kind != WB_FABRIC_OP_EAGER) {
        op->stage = WB_STAGE_DONE;
    }
}

static void take_error(wb_fabric *fabric, struct fid_cq *cq)
{
    /* Two entries, in case the installed libfabric's struct has grown since we were compiled. */
    struct fi_cq_err_entry failed[2] = {0};
    if (fi_cq_readerr(cq, failed, 0) <= 0)
        return;
    /* verbs reports nearly everything as FI_EIO, so only this tells its errors apart. */
    char text[ERROR_TEXT_BYTES] = "";
    const char *detail =
        failed->prov_errno > 0
            ? fi_cq_strerror(cq, failed->prov_errno, failed->err_data, text, sizeof text - 1)
            : NULL;
    complete(fabric, failed->op_context, 0, failed->err ? failed->err : FI_EOTHER, detail);
}

/* Reading the CQ also drives a provider that makes no progress by itself. */
static bool take_from(wb_fabric *fabric, struct fid_cq *cq)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_SWEEP];
    const ssize_t count = fi_cq_read(cq, entries, WB_COUNT(entries));
    for (ssize_t i = 0; i < count; i++)
        complete(fabric, entries[i].op_context, entries[i].len, 0, NULL);
    if (count == -FI_EAVAIL)
        take_error(fabric, cq);
    else if (count < 0 && count != -FI_EAGAIN)
        warn_of("read completions", (int)-count, NULL);
    return count > 0 || count == -FI_EAVAIL;
}

bool wb_fabric_take_completions(wb_fabric *fabric)
{
    bool moved = false;
    post_receives(fabric);
    for (int adapter = 0; adapter < fabric->adapters; adapter++)
        moved |= take_from(fabric, fabric->endpoints[adapter].completions);
    return moved;
}
