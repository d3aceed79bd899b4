/* Sends messages, keeps receives posted, and hands each completion to whom it concerns. */
#include <string.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"

enum { COMPLETIONS_PER_SWEEP = 64 };

wb_message_header wb_fabric_header(const wb_fabric *fabric, const wb_fabric_link *link,
                                   wb_message_kind kind, uint32_t sequence)
{
    return (wb_message_header){.secret = fabric->cards[link->peer].secret,
                               .sender = (uint32_t)fabric->proxy.job->rank,
                               .sequence = sequence,
                               .channel = (uint32_t)link->channel,
                               .kind = (uint16_t)kind};
}

static void fail_errand(wb_errand *errand, int error)
{
    wb_fabric_link *link = errand->link;
    errand->stage = WB_STAGE_DONE;
    /* A lost reply leaves the peer's queue stuck, which its deadline ends; ours may still work. */
    wb_syndrome *syndrome = errand->kind == WB_ERRAND_REPLY ? &link->refusal : &link->syndrome;
    if (*syndrome)
        return;
    wb_log(WB_LOG_INFO, "libfabric gives up on rank %d: %s", link->peer,
           wb_libfabric.fi_strerror(error));
    *syndrome = error == FI_EACCES || error == FI_ENOKEY ? WB_SYNDROME_REMOTE_ACCESS
                                                         : WB_SYNDROME_RETRIES_EXHAUSTED;
}

bool wb_fabric_posted(wb_errand *errand, long result)
{
    errand->posted = result == 0;
    if (errand->posted)
        errand->stage = WB_STAGE_SENT;
    else if (result != -FI_EAGAIN)
        fail_errand(errand, (int)-result);
    return errand->posted;
}

static void *parcel_descriptor(const wb_fabric *fabric)
{
    return fabric->parcel_region ? fi_mr_desc(fabric->parcel_region) : NULL;
}

/* Its completion only frees the memory: the reply says that a parcel has landed. */
bool wb_fabric_send(const wb_fabric *fabric, wb_errand *errand, char *message, uint32_t bytes)
{
    const struct iovec range = {message, bytes};
    void *descriptor = parcel_descriptor(fabric);
    const struct fi_msg send = {&range, &descriptor, 1, errand->link->address, &errand->context, 0};
    return wb_fabric_posted(errand, fi_sendmsg(fabric->endpoint.ep, &send, FI_COMPLETION));
}

static void post_receives(wb_fabric *fabric)
{
    for (wb_errand *errand; (errand = fabric->unposted_receives.first);) {
        if (fi_recv(fabric->endpoint.ep, errand->memory, WB_PARCEL_BYTES, parcel_descriptor(fabric),
                    FI_ADDR_UNSPEC, &errand->context) != 0)
            return;
        wb_errand_pop(&fabric->unposted_receives);
    }
}

/* NULL unless the message is from a queued peer of this job. */
static wb_fabric_link *link_of(const wb_fabric *fabric, const wb_message_header *header)
{
    const wb_job *job = fabric->proxy.job;
    const uint64_t *ours = fabric->cards[job->rank].secret.words, *shown = header->secret.words;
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
        bytes >= sizeof *header && bytes <= WB_PARCEL_BYTES ? link_of(fabric, header) : NULL;
    if (link && header->kind == WB_MESSAGE_PARCEL)
        wb_fabric_on_parcel(fabric, link, message, (uint32_t)bytes);
    else if (link && header->kind == WB_MESSAGE_REPLY)
        wb_fabric_on_reply(link, message, (uint32_t)bytes);
}

static void complete(wb_fabric *fabric, wb_errand *errand, size_t bytes, int error)
{
    if (!errand) /* an error of no operation's, such as a peer's RMA that was refused */
        return;
    errand->posted = false;
    if (errand->kind == WB_ERRAND_RECEIVE) {
        if (!error)
            deliver(fabric, errand->memory, bytes);
        wb_errand_append(&fabric->unposted_receives, errand);
    } else if (error) {
        fail_errand(errand, error);
    } else if (errand->kind != WB_ERRAND_PARCEL) {
        errand->stage = WB_STAGE_DONE;
    }
}

/* Also what drives a provider that makes no progress by itself. */
bool wb_fabric_take_completions(wb_fabric *fabric)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_SWEEP];
    post_receives(fabric);
    const ssize_t count = fi_cq_read(fabric->endpoint.completions, entries, WB_COUNT(entries));
    for (ssize_t i = 0; i < count; i++)
        complete(fabric, entries[i].op_context, entries[i].len, 0);
    /* With room to spare, since libfabric's releases have added fields. */
    struct fi_cq_err_entry failed[2] = {0};
    if (count == -FI_EAVAIL && fi_cq_readerr(fabric->endpoint.completions, failed, 0) > 0)
        complete(fabric, failed->op_context, 0, failed->err ? failed->err : FI_EOTHER);
    return count > 0 || count == -FI_EAVAIL;
}
