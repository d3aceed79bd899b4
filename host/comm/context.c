#include "comm/context.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include <warpbell/completion.h>

#include "base/error.h"
#include "base/os.h"

_Static_assert(sizeof(wb_ctx_header) == 128 && sizeof(wb_route_entry) == 384 &&
                   sizeof(wb_window) == 16 && sizeof(wb_buffer_entry) == 32 &&
                   sizeof(wb_control) == 56,
               "a change of layout needs a new WB_LAYOUT_VERSION");
_Static_assert(sizeof(wb_ref) == 16 && sizeof(wb_link) == 16, "refs and links travel in registers");

static wb_status copy(const wb_context *context, void *to, const void *from, size_t bytes)
{
    const wb_platform *platform = &context->job->platform;
    return platform->ops->copy(platform, to, from, bytes);
}

/* Tags catch a buffer used with another communicator's link, unless 254 were made in between. */
static uint8_t next_tag(void)
{
    static atomic_uint made;
    return (uint8_t)(WB_TAG_NO_BUFFER + 1 + made++ % (WB_TAG_NO_PEER - 1));
}

wb_status wb_context_open(wb_context *context, wb_job *job)
{
    const size_t nranks = (size_t)job->nranks, channels = (size_t)job->settings.channels;
    const size_t ready_bytes = wb_round_up((size_t)job->settings.queue_depth / 8, 128);
    *context = (wb_context){.job = job,
                            .tag = next_tag(),
                            .route_count = WB_ROUTE_FIRST_PEER + nranks * channels,
                            .ready_bytes = ready_bytes};
    const size_t route_bytes = context->route_count * sizeof(wb_route_entry);
    const size_t header_at = nranks * WB_MAX_BUFFERS * sizeof(wb_window);
    const size_t buffers_at = wb_round_up(header_at + sizeof(wb_ctx_header) + route_bytes, 128);
    const size_t ready_at = buffers_at + WB_MAX_BUFFERS * sizeof(wb_buffer_entry);

    context->route_copies = aligned_alloc(_Alignof(wb_route_entry), route_bytes);
    if (!context->route_copies)
        return wb_fail_nomem("the routes");
    memset(context->route_copies, 0, route_bytes);
    void *control;
    WB_TRY(job->platform.ops->allocate_pinned(
        sizeof(wb_control) + nranks * (1 + channels) * sizeof(uint32_t), &control));
    job->control = context->control = control;

    wb_context_set_timeouts(context, job->settings.timeout_ms, job->settings.link_timeout_ms);

    WB_TRY(wb_memory_create(&job->platform, ready_at + context->route_count * ready_bytes,
                            &context->memory));
    char *base = context->memory->mapping.base;
    context->header = (wb_ctx_header *)(base + header_at);
    context->routes = (wb_route_entry *)(context->header + 1);
    context->buffers = (wb_buffer_entry *)(base + buffers_at);
    context->ready_bits = base + ready_at;
    const wb_ctx_header header = {WB_LAYOUT_VERSION,      job->rank,        job->nranks,
                                  job->settings.channels, context->control, 0};
    return copy(context, context->header, &header, sizeof header);
}

void wb_context_close(wb_context *context)
{
    if (context->control)
        context->job->platform.ops->free_pinned(context->control);
    wb_memory_release(context->memory);
    free(context->route_copies);
}

static void give_queue(wb_context *context, size_t index, const wb_engine *engine, int peer,
                       int channel)
{
    wb_route_entry *route = &context->route_copies[index];
    route->link_bits |= WB_LINK_QUEUED | engine->link_flags;
    const wb_send_queue memory = engine->ops->queue(engine, peer, channel);
    route->ready = (uint64_t *)(context->ready_bits + index * context->ready_bytes);
    route->ring = memory.ring;
    route->bell = memory.bell;
    route->cqe = memory.cqe;
    route->cursor = (uint64_t)WB_FIRST_INDEX << 32;
    route->known = WB_KNOWN_FLUSHED | WB_FIRST_INDEX;
}

static uint32_t *peer_lost_word(const wb_context *context, int peer)
{
    return &context->routes[wb_context_route(context, peer, 0)].peer_lost;
}

wb_status wb_context_set_routes(wb_context *context, const wb_engine *engine, char *scratch)
{
    const wb_platform *platform = &context->job->platform;
    const uint32_t arrivals = engine ? engine->link_flags & WB_LINK_FLUSH_ARRIVALS : 0;
    for (size_t i = 0; i < context->route_count; i++) {
        const uint32_t tag = i == WB_ROUTE_NO_PEER ? WB_TAG_NO_PEER : context->tag;
        context->route_copies[i] = (wb_route_entry){.link_bits = tag << 8 | arrivals,
                                                    .scratch = scratch,
                                                    .lookout.control = context->control};
    }
    for (int peer = 0; peer < context->job->nranks; peer++)
        for (int channel = 0; channel < context->job->settings.channels; channel++) {
            const size_t index = wb_context_route(context, peer, channel);
            wb_route_entry *route = &context->route_copies[index];
            route->lookout.lost_on_host = wb_lost_words(context->control) + peer;
            route->lookout.peer_lost = peer_lost_word(context, peer);
            if (engine && wb_job_queues(context->job, peer))
                give_queue(context, index, engine, peer, channel);
            else
                route->link_bits |= WB_LINK_MAPPED;
        }
    if (arrivals)
        give_queue(context, WB_ROUTE_LOOPBACK, engine, context->job->rank, 0);
    WB_TRY(platform->ops->fill(platform, context->ready_bits, 0,
                               context->route_count * context->ready_bytes));
    return copy(context, context->routes, context->route_copies,
                context->route_count * sizeof(wb_route_entry));
}

wb_status wb_context_add_buffer(wb_context *context, int slot, uint16_t generation,
                                const wb_symmetric *memory, const wb_keys *keys)
{
    const wb_job *job = context->job;
    for (int peer = 0; peer < job->nranks; peer++) {
        const wb_copy_of *theirs = &memory->copies[peer];
        const uint64_t address =
            wb_job_queues(job, peer) ? theirs->address : (uint64_t)theirs->mapped;
        const wb_window window = {address - (uint64_t)memory->local, htobe32(keys[peer].rkey),
                                  htobe32(keys[job->rank].lkey)};
        WB_TRY(copy(context, wb_window_address(context->header, (uint32_t)peer, (uint32_t)slot),
                    &window, sizeof window));
    }
    const wb_buffer_entry entry = {memory->local,
                                   (uint64_t)memory->bytes << WB_EXTENT_SHIFT |
                                       (uint64_t)slot << 8 | context->tag,
                                   (uint32_t)WB_LAYOUT_VERSION << 16 | generation};
    return copy(context, &context->buffers[slot], &entry, sizeof entry);
}

wb_status wb_context_remove_buffer(wb_context *context, int slot)
{
    const uint32_t free_stamp = 0;
    return copy(context, &context->buffers[slot].stamp, &free_stamp, sizeof free_stamp);
}

wb_buffer wb_context_buffer_handle(const wb_context *context, int slot, uint16_t generation)
{
    return (wb_buffer)((uint64_t)&context->buffers[slot] | (uint64_t)generation
                                                               << WB_GENERATION_SHIFT);
}

/* Rounds up: a deadline is never early. */
static uint32_t ticks_of(int milliseconds)
{
    return (uint32_t)(((uint64_t)milliseconds * 1000000 >> WB_TICK_SHIFT) + 1);
}

void wb_context_set_timeouts(wb_context *context, int timeout_ms, int link_timeout_ms)
{
    if (timeout_ms)
        wb_store32(&context->control->timeout_ticks, ticks_of(timeout_ms));
    if (link_timeout_ms)
        wb_store32(&context->control->link_timeout_ticks, ticks_of(link_timeout_ms));
}

/* A copy fails only once the CUDA context is lost, and then no kernel is left to tell. */
static void fail_routes(const wb_context *context, size_t first, size_t end, wb_fault fault)
{
    for (size_t i = first; i < end; i++)
        copy(context, &context->routes[i].fault, &fault, sizeof fault);
}

void wb_context_lose_peer(const wb_context *context, int peer)
{
    const size_t first = wb_context_route(context, peer, 0);
    const uint32_t lost = 1;
    copy(context, peer_lost_word(context, peer), &lost, sizeof lost);
    if (!wb_load32(&context->control->aborted))
        fail_routes(context, first, wb_context_route(context, peer + 1, 0),
                    WB_FAULT(WB_ERR_PEER, WB_CAUSE_PEER_LOST));
}

void wb_context_abort(wb_context *context)
{
    fail_routes(context, WB_ROUTE_ANY_PEER, context->route_count,
                WB_FAULT(WB_ERR_ABORTED, WB_CAUSE_ABORTED));
}

/* `last` is the request to ask about. */
static wb_status read_progress(const wb_context *context, size_t index, uint32_t last,
                               wb_queue_state *state)
{
    const wb_route_entry *route = &context->route_copies[index];
    const int peer = ((int)index - WB_ROUTE_FIRST_PEER) / context->job->settings.channels;
    uint64_t cursor;
    uint32_t word;
    wb_fault fault;
    WB_TRY(copy(context, &cursor, &context->routes[index].cursor, sizeof cursor));
    WB_TRY(copy(context, &word, route->cqe + WB_CQE_COUNTER_WORD, sizeof word));
    *state = WB_QUEUE_COMPLETE;
    if (!wb_cqe_failed(word) && wb_has_completed(last, cursor, word, route->ring.depth))
        return WB_OK;
    WB_TRY(copy(context, &fault, &context->routes[index].fault, sizeof fault));
    const bool failed = wb_cqe_failed(word) || fault || wb_job_has_lost(context->job, peer);
    *state = failed ? WB_QUEUE_FAILED : WB_QUEUE_BUSY;
    return WB_OK;
}

static wb_status read_next(const wb_context *context, size_t index, uint32_t *next)
{
    uint64_t cursor;
    WB_TRY(copy(context, &cursor, &context->routes[index].cursor, sizeof cursor));
    *next = wb_cursor_next(cursor);
    return WB_OK;
}

wb_status wb_context_read_queue(const wb_context *context, size_t index, wb_queue_state *state)
{
    uint32_t next;
    uint64_t known;
    WB_TRY(read_next(context, index, &next));
    WB_TRY(copy(context, &known, &context->routes[index].known, sizeof known));
    *state = WB_QUEUE_FLUSHED;
    return known == (WB_KNOWN_FLUSHED | next) ? WB_OK
                                              : read_progress(context, index, next - 1, state);
}

/* A link that has failed may never complete, so that counts as drained. */
static wb_status drain_route(wb_context *context, size_t index, int64_t deadline_ms)
{
    const int channels = context->job->settings.channels, link = (int)index - WB_ROUTE_FIRST_PEER;
    uint32_t next;
    WB_TRY(read_next(context, index, &next));
    for (;; wb_sleep_us(100)) {
        wb_queue_state state;
        WB_TRY(read_progress(context, index, next - 1, &state));
        if (state == WB_QUEUE_FAILED)
            context->left_unfinished = true;
        if (state != WB_QUEUE_BUSY)
            return WB_OK;
        if (wb_now_ms() >= deadline_ms)
            return wb_fail(WB_ERR_TIMEOUT,
                           "timed out waiting for the puts to rank %d on channel %d",
                           link / channels, link % channels);
    }
}

wb_status wb_context_drain(wb_context *context, int timeout_ms)
{
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    for (size_t i = WB_ROUTE_FIRST_PEER; i < context->route_count; i++)
        if (context->route_copies[i].link_bits & WB_LINK_QUEUED)
            WB_TRY(drain_route(context, i, deadline_ms));
    return WB_OK;
}
