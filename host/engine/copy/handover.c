#include "engine/copy/handover.h"

#include <stdlib.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"

enum { CACHE_LINE = 64 };

typedef struct handed_word {
    uint64_t offset, value, expected;
    uint32_t key;
    uint16_t bytes, kind;
} handed_word;

/* What the sender remembers of a word that it has handed over. */
typedef struct sent_word {
    uint32_t number; /* in the queue */
    uint32_t result_key;
    uint64_t result_offset;
} sent_word;

typedef struct word_ring {
    _Alignas(CACHE_LINE) uint32_t published; /* written by the sender */
    _Alignas(CACHE_LINE) uint32_t landed;    /* written by the target, as are the next two */
    uint32_t failed;
    uint64_t old_values[WB_HANDOVER_RING_WORDS];
    _Alignas(CACHE_LINE) handed_word words[WB_HANDOVER_RING_WORDS];
} word_ring;

typedef struct mailbox {
    atomic_uint asleep; /* for waking the owner's proxy */
    word_ring rings[];  /* by sender, then channel */
} mailbox;

/* A queue of ours, and the peer's queue to us on the same channel. */
typedef struct wb_handover_link {
    atomic_uint *peer_asleep;

    word_ring *outgoing;
    uint32_t written, published, answered;
    wb_tally landed; /* of the answered words, which land with their results */
    sent_word sent[WB_HANDOVER_RING_WORDS];

    word_ring *incoming;
    uint32_t taken;
    wb_tally stored;
} wb_handover_link;

void wb_handover_open_link(wb_handover *handover, int index)
{
    const wb_job *job = handover->proxy->job;
    const wb_proxy_queue *queue = &handover->proxy->queues[index];
    const int channels = job->settings.channels;
    mailbox *ours = (mailbox *)handover->mailboxes.local,
            *theirs = (mailbox *)handover->mailboxes.copies[queue->peer].mapped;
    handover->links[index].peer_asleep = &theirs->asleep;
    handover->links[index].outgoing = &theirs->rings[job->rank * channels + queue->channel];
    handover->links[index].incoming = &ours->rings[queue->peer * channels + queue->channel];
}

wb_status wb_handover_open(wb_handover *handover, wb_proxy *proxy, wb_job *job)
{
    handover->proxy = proxy;
    handover->links = calloc((size_t)proxy->most_queues + 1, sizeof *handover->links);
    const wb_platform host = wb_cpu_platform();
    const size_t rings = (size_t)job->nranks * (size_t)job->settings.channels;
    const wb_symmetric_request request = {
        .what = "copy engine",
        .status = handover->links ? WB_OK : wb_fail_nomem("the copy engine's links"),
        .platform = &host,
        .bytes = sizeof(mailbox) + rings * sizeof(word_ring),
        .map_queued_peers = true};
    WB_TRY(wb_symmetric_create(job, &request, &handover->mailboxes));
    proxy->asleep = &((mailbox *)handover->mailboxes.local)->asleep;
    return WB_OK;
}

void wb_handover_close(wb_handover *handover)
{
    wb_symmetric_release(&handover->mailboxes);
    free(handover->links);
}

static wb_handover_link *link_of(const wb_handover *handover, const wb_proxy_queue *queue)
{
    return &handover->links[queue - handover->proxy->queues];
}

bool wb_handover_is_for(const wb_handover *handover, const wb_proxy_queue *queue,
                        const wb_request *request)
{
    const wb_handover_link *link = link_of(handover, queue);
    return request->kind >= WB_REQUEST_ADD ||
           (request->kind == WB_REQUEST_SET && link->landed.finished != link->written);
}

uint32_t wb_handover_submit(wb_handover *handover, const wb_proxy_queue *queue,
                            const wb_request *request)
{
    wb_handover_link *link = link_of(handover, queue);
    if (link->written - link->landed.finished == WB_HANDOVER_RING_WORDS)
        return 0;
    const uint32_t at = link->written++ % WB_HANDOVER_RING_WORDS;
    const char *local = handover->proxy->buffers[request->local_buffer].memory->local;
    link->sent[at] = (sent_word){queue->submitted, request->local_key,
                                 (uint64_t)request->local - (uint64_t)local};
    link->outgoing->words[at] =
        (handed_word){request->remote_offset, request->value,           request->expected,
                      request->remote_key,    (uint16_t)request->bytes, (uint16_t)request->kind};
    return request->bytes;
}

/* Whether word number `word` has been written, and is among the queue's first `moved` requests. */
static bool is_due(const wb_handover_link *link, uint32_t word, uint32_t moved)
{
    return word != link->written &&
           (int32_t)(moved - link->sent[word % WB_HANDOVER_RING_WORDS].number) > 0;
}

/* False if the next answer's result cannot be stored now. */
static bool take_answer(const wb_proxy *proxy, wb_proxy_queue *queue, wb_handover_link *link,
                        wb_copy_batch *batch)
{
    const uint32_t at = link->answered % WB_HANDOVER_RING_WORDS;
    const handed_word *word = &link->outgoing->words[at];
    const sent_word *sent = &link->sent[at];
    if (!wb_request_kind_fetches(word->kind))
        return true;
    const wb_symmetric *memory =
        wb_proxy_buffer_holding(proxy->buffers, sent->result_key, sent->result_offset, word->bytes);
    if (!memory || batch->stream.failed)
        queue->syndrome = WB_SYNDROME_LOCAL_PROTECTION;
    if (!memory || !wb_copy_batch_set_result(batch, memory->local + sent->result_offset,
                                             link->outgoing->old_values[at], word->bytes))
        return false;
    wb_tally_joins_batch(&link->landed, batch);
    return true;
}

void wb_handover_progress(wb_handover *handover, wb_proxy_queue *queue, uint32_t moved,
                          wb_copy_batch *batch)
{
    wb_handover_link *link = link_of(handover, queue);
    if (is_due(link, link->published, moved) && !wb_proxy_has_given_up(handover->proxy, queue)) {
        while (is_due(link, link->published, moved))
            link->published++;
        wb_store32(&link->outgoing->published, link->published);
        wb_poller_wake(link->peer_asleep);
    }
    if (link->answered != link->published) {
        const uint32_t answers = wb_load32(&link->outgoing->landed);
        if (wb_load32(&link->outgoing->failed))
            queue->syndrome = WB_SYNDROME_REMOTE_OPERATION;
        while (link->answered != answers && !queue->syndrome &&
               take_answer(handover->proxy, queue, link, batch))
            link->answered++;
    }
    wb_tally_advance(&link->landed, batch, link->answered);
    queue->finished = is_due(link, link->landed.finished, moved)
                          ? link->sent[link->landed.finished % WB_HANDOVER_RING_WORDS].number
                          : moved;
}

/* Returns false if the batch has no room. A word for a freed buffer is dropped, and fails the link
 * only if its old value is wanted. Once a rank is lost, the survivors free buffers without waiting
 * for each other, and a put to such a buffer does not fail either. */
static bool add_to_batch(const wb_proxy *proxy, wb_handover_link *link, wb_copy_batch *batch)
{
    const uint32_t at = link->taken % WB_HANDOVER_RING_WORDS;
    const handed_word word = link->incoming->words[at];
    const wb_symmetric *memory =
        wb_proxy_buffer_holding(proxy->buffers, word.key, word.offset, word.bytes);
    if (!memory && wb_request_kind_fetches(word.kind))
        wb_store32(&link->incoming->failed, 1);
    if (!memory)
        return true;
    if (!wb_copy_batch_update(
            batch, (wb_store){memory->local + word.offset, word.value, word.bytes},
            (wb_update){word.kind, word.expected, &link->incoming->old_values[at]}))
        return false;
    wb_tally_joins_batch(&link->stored, batch);
    return true;
}

bool wb_handover_take(wb_handover *handover, wb_copy_batch *batch)
{
    const int count = handover->proxy->queue_count;
    bool moved = false;
    for (int i = 0, at = handover->first_to_take; i < count; i++) {
        wb_handover_link *link = &handover->links[at];
        at = at + 1 < count ? at + 1 : 0;
        for (const uint32_t published = wb_load32(&link->incoming->published);
             link->taken != published && add_to_batch(handover->proxy, link, batch);
             link->taken++) {
            handover->first_to_take = at; /* or a busy link could fill every batch */
            moved = true;
        }
        if (batch->stream.failed)
            wb_store32(&link->incoming->failed, 1);
    }
    handover->has_unanswered |= moved;
    return moved;
}

bool wb_handover_answer(wb_handover *handover, const wb_copy_batch *batch)
{
    if (!handover->has_unanswered)
        return false;
    handover->has_unanswered = false;
    bool moved = false;
    for (int i = 0; i < handover->proxy->queue_count; i++) {
        wb_handover_link *link = &handover->links[i];
        if (wb_tally_advance(&link->stored, batch, link->taken)) {
            wb_store32(&link->incoming->landed, link->stored.finished);
            wb_poller_wake(link->peer_asleep);
            moved = true;
        }
        handover->has_unanswered |= link->stored.finished != link->taken;
    }
    return moved;
}
