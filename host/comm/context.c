#include "comm/context.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include <warpbell/impl/completion.h>

#include "base/error.h"
#include "base/os.h"

_Static_assert(sizeof(wbi_ctx_header) == 128 && sizeof(wbi_route_entry) == 384 &&
                   sizeof(wbi_window) == 16 && sizeof(wbi_buffer_entry) == 32 &&
                   sizeof(wbi_control) == 56,
               "a change of layout needs a new WB_LAYOUT_VERSION");
_Static_assert(sizeof(wb_ref) == 16 && sizeof(wb_link) == 16, "refs and links travel in registers");

static wb_status copy(const wb_context *context, void *to, const void *from, size_t bytes)
{
    const wb_platform *platform = &context->job->platform;
    return platform->ops->copy(platform, to, from, bytes);
}

/* The loss watch and an abort may write a route while another thread writes it afresh. */
static wb_status write_route(const wb_context *context, void *to, const void *from, size_t bytes)
{
    pthread_mutex_t *lock = (pthread_mutex_t *)&context->routes_lock;
    pthread_mutex_lock(lock);
    const wb_status status = copy(context, to, from, bytes);
    pthread_mutex_unlock(lock);
    return status;
}

/* A communicator's buffers and links carry its tag, so that kernels can refuse a buffer used with
 * another communicator's link. Tags repeat after 254 communicators. */
static uint8_t next_tag(void)
{
    static atomic_uint made;
    return (uint8_t)(WBI_TAG_NO_BUFFER + 1 + made++ % (WBI_TAG_NO_PEER - 1));
}

wb_status wb_context_open(wb_context *context, wb_job *job)
{
    const size_t max_ranks = (size_t)job->max_ranks, channels = (size_t)job->settings.channels;
    const size_t ready_bytes = wb_round_up((size_t)job->settings.queue_depth / 8, 128);
    *context = (wb_context){.job = job,
                            .tag = next_tag(),
                            .route_count = WBI_ROUTE_FIRST_PEER + max_ranks * (channels + 1),
                            .ready_bytes = ready_bytes,
                            .routes_lock = PTHREAD_MUTEX_INITIALIZER};
    const size_t route_bytes = context->route_count * sizeof(wbi_route_entry);
    const size_t header_at = max_ranks * WBI_MAX_ADAPTERS * WBI_MAX_BUFFERS * sizeof(wbi_window);
    const size_t buffers_at = wb_round_up(header_at + sizeof(wbi_ctx_header) + route_bytes, 128);
    const size_t ready_at = buffers_at + WBI_MAX_BUFFERS * sizeof(wbi_buffer_entry);

    context->route_copies = aligned_alloc(_Alignof(wbi_route_entry), route_bytes);
    if (!context->route_copies)
        return wb_fail_nomem("the routes");
    memset(context->route_copies, 0, route_bytes);
    void *control;
    WB_TRY(job->platform.ops->allocate_pinned(
        sizeof(wbi_control) + max_ranks * (1 + channels) * sizeof(uint32_t), &control));
    job->control = context->control = control;

    wb_context_set_timeouts(context, job->settings.timeout_ms, job->settings.link_timeout_ms);

    WB_TRY(wb_memory_create(&job->platform, ready_at + context->route_count * ready_bytes,
                            &context->memory));
    char *base = context->memory->mapping.base;
    context->header = (wbi_ctx_header *)(base + header_at);
    context->routes = (wbi_route_entry *)(context->header + 1);
    context->buffers = (wbi_buffer_entry *)(base + buffers_at);
    context->ready_bits = base + ready_at;
    const wbi_ctx_header header = {WB_LAYOUT_VERSION,      job->rank,        job->nranks,
                                   job->settings.channels, context->control, 0,
                                   job->max_ranks};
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
    wbi_route_entry *route = &context->route_copies[index];
    route->link_bits |= WBI_LINK_QUEUED | engine->link_flags;
    route->link_bits |= wb_engine_adapter_of(engine, channel) ? WBI_LINK_SECOND_ADAPTER : 0;
    const wb_send_queue memory = engine->ops->queue(engine, peer, channel);
    route->ready = (uint64_t *)(context->ready_bits + index * context->ready_bytes);
    route->sq = memory.sq;
    route->doorbell = memory.doorbell;
    route->cqe = memory.cqe;
    route->big_endian_results = engine->big_endian_results;
    route->cursor = (uint64_t)WBI_FIRST_INDEX << 32;
    route->known = WBI_KNOWN_FLUSHED | WBI_FIRST_INDEX;
}

static uint32_t *peer_lost_word(const wb_context *context, int peer)
{
    return &context->routes[wb_context_route(context, peer, 0)].peer_lost;
}

static void watch_for_loss(const wb_context *context, wbi_route_entry *route, int peer)
{
    route->control_cache.lost_on_host = wbi_lost_words(context->control) + peer;
    route->control_cache.peer_lost = peer_lost_word(context, peer);
}

static void describe_route(wb_context *context, const wb_engine *engine, int peer, int channel)
{
    const size_t index = wb_context_route(context, peer, channel);
    const wb_peer_links links = context->job->links[peer];
    wbi_route_entry *route = &context->route_copies[index];
    watch_for_loss(context, route, peer);
    route->peer_lost = links.state == WB_LINKS_NONE;
    if (links.state == WB_LINKS_NONE)
        route->fault = WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PEER_LOST);
    else if (links.mapped)
        route->link_bits |= WBI_LINK_MAPPED;
    else if (links.state == WB_LINKS_CONNECTED && engine)
        give_queue(context, index, engine, peer, channel);
    else
        route->fault = WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_NOT_CONNECTED);
}

static size_t atomics_route(const wb_context *context, int peer)
{
    const wb_job *job = context->job;
    return wbi_atomics_route(job->rank, job->max_ranks, job->settings.channels, peer);
}

static void describe_atomics_route(wb_context *context, const wb_engine *engine, int peer)
{
    const size_t index = atomics_route(context, peer);
    wbi_route_entry *route = &context->route_copies[index];
    watch_for_loss(context, route, peer);
    route->link_bits |= WBI_LINK_SECOND_ADAPTER;
    if (!engine)
        route->link_bits |= WBI_LINK_MAPPED;
    else if (context->job->links[peer].state == WB_LINKS_CONNECTED)
        give_queue(context, index, engine, peer, 0);
    else
        route->fault = WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_ATOMICS_NOT_CONNECTED);
}

wb_status wb_context_set_routes(wb_context *context, const wb_engine *engine, char *scratch)
{
    const wb_platform *platform = &context->job->platform;
    const uint32_t arrivals = engine ? engine->link_flags & WBI_LINK_FLUSH_ARRIVALS : 0;
    for (size_t i = 0; i < context->route_count; i++) {
        const uint32_t tag = i == WBI_ROUTE_NO_PEER ? WBI_TAG_NO_PEER : context->tag;
        context->route_copies[i] = (wbi_route_entry){.link_bits = tag << 8 | arrivals,
                                                     .scratch = scratch,
                                                     .control_cache.control = context->control};
    }
    for (int peer = 0; peer < context->job->max_ranks; peer++) {
        for (int channel = 0; channel < context->job->settings.channels; channel++)
            describe_route(context, engine, peer, channel);
        if (context->job->links[peer].mapped)
            describe_atomics_route(context, engine, peer);
    }
    WB_TRY(platform->ops->fill(platform, context->ready_bits, 0,
                               context->route_count * context->ready_bytes));
    WB_TRY(copy(context, &context->header->nranks, &context->job->nranks, sizeof(int32_t)));
    return write_route(context, context->routes, context->route_copies,
                       context->route_count * sizeof(wbi_route_entry));
}

/* A kernel heeds nothing of a route that has a fault, so that is cleared last. */
wb_status wb_context_connect(wb_context *context, const wb_engine *engine, int peer)
{
    for (int channel = 0; channel < wb_engine_channels(context->job, peer); channel++) {
        const size_t index = context->job->links[peer].mapped
                                 ? atomics_route(context, peer)
                                 : wb_context_route(context, peer, channel);
        wbi_route_entry *route = &context->route_copies[index];
        give_queue(context, index, engine, peer, channel);
        WB_TRY(write_route(context, &context->routes[index], route, sizeof *route));
        route->fault = 0;
        WB_TRY(write_route(context, &context->routes[index].fault, &route->fault,
                           sizeof route->fault));
    }
    return WB_OK;
}

static wbi_buffer_entry *entry_of(wb_buffer handle)
{
    return (wbi_buffer_entry *)((uint64_t)handle & (((uint64_t)1 << WBI_GENERATION_SHIFT) - 1));
}

wb_status wb_context_add_buffer(wb_context *context, int buffer_index, wb_buffer handle,
                                const wb_symmetric *memory, const wb_keys *keys)
{
    const wb_job *job = context->job;
    for (int peer = 0; peer < job->nranks; peer++)
        for (int row = 0; row < WBI_MAX_ADAPTERS; row++) {
            const wb_copy_of *theirs = &memory->copies[peer];
            const bool queued = wb_job_queues(job, peer);
            const int adapter = queued ? row : 0;
            const uint64_t address = queued || row ? theirs->address : (uint64_t)theirs->mapped;
            const wbi_window window = {address - (uint64_t)memory->local,
                                       htobe32(keys[peer].rkey[adapter]),
                                       htobe32(keys[job->rank].lkey[adapter])};
            WB_TRY(
                copy(context,
                     wbi_window_address(context->header, (uint32_t)(peer * WBI_MAX_ADAPTERS + row),
                                        (uint32_t)buffer_index),
                     &window, sizeof window));
        }
    const wbi_buffer_entry entry = {
        memory->local,
        (uint64_t)memory->bytes << WBI_EXTENT_SHIFT | (uint64_t)buffer_index << 8 | context->tag,
        (uint32_t)WB_LAYOUT_VERSION << 16 | (uint32_t)((uint64_t)handle >> WBI_GENERATION_SHIFT)};
    return copy(context, entry_of(handle), &entry, sizeof entry);
}

wb_status wb_context_remove_buffer(wb_context *context, int slot)
{
    const uint32_t free_stamp = 0;
    return copy(context, &context->buffers[slot].stamp, &free_stamp, sizeof free_stamp);
}

wb_buffer wb_context_buffer_handle(const wb_context *context, int slot, uint16_t generation)
{
    return (wb_buffer)((uint64_t)&context->buffers[slot] | (uint64_t)generation
                                                               << WBI_GENERATION_SHIFT);
}

/* Rounds up: a deadline is never early. */
static uint32_t ticks_of(int milliseconds)
{
    return (uint32_t)(((uint64_t)milliseconds * 1000000 >> WBI_TICK_SHIFT) + 1);
}

void wb_context_set_timeouts(wb_context *context, int timeout_ms, int link_timeout_ms)
{
    if (timeout_ms)
        wb_store32(&context->control->timeout_ticks, ticks_of(timeout_ms));
    if (link_timeout_ms)
        wb_store32(&context->control->link_timeout_ticks, ticks_of(link_timeout_ms));
}

/* A copy fails only once the CUDA context is lost, and then no kernel is left to tell. */
static void fail_routes(const wb_context *context, size_t first, size_t end, wbi_fault fault)
{
    for (size_t i = first; i < end; i++)
        write_route(context, &context->routes[i].fault, &fault, sizeof fault);
}

void wb_context_lose_peer(const wb_context *context, int peer)
{
    const size_t first = wb_context_route(context, peer, 0);
    const uint32_t lost = 1;
    write_route(context, peer_lost_word(context, peer), &lost, sizeof lost);
    if (!wb_load32(&context->control->aborted))
        fail_routes(context, first, wb_context_route(context, peer + 1, 0),
                    WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PEER_LOST));
}

void wb_context_abort(wb_context *context)
{
    fail_routes(context, WBI_ROUTE_ANY_PEER, context->route_count,
                WBI_FAULT(WB_ERR_ABORTED, WBI_CAUSE_ABORTED));
}

typedef struct route_end {
    int peer, channel;
} route_end;

/* Of a route that has a queue. */
static route_end end_of(const wb_context *context, size_t index)
{
    const wb_job *job = context->job;
    const int channels = job->settings.channels, link = (int)index - WBI_ROUTE_FIRST_PEER;
    if (index == WBI_ROUTE_LOOPBACK)
        return (route_end){job->rank, 0};
    return link < job->max_ranks * channels ? (route_end){link / channels, link % channels}
                                            : (route_end){link - job->max_ranks * channels, 0};
}

/* Whether the route's requests up to index `last` have completed, are under way or have failed. */
static wb_status read_progress(const wb_context *context, size_t index, uint32_t last,
                               wb_queue_state *state)
{
    const wbi_route_entry *route = &context->route_copies[index];
    const int peer = end_of(context, index).peer;
    uint64_t cursor;
    uint32_t word;
    wbi_fault fault;
    WB_TRY(copy(context, &cursor, &context->routes[index].cursor, sizeof cursor));
    WB_TRY(copy(context, &word, route->cqe + WBI_CQE_COUNTER_WORD, sizeof word));
    *state = WB_QUEUE_COMPLETE;
    if (!wbi_cqe_failed(word) && wbi_has_completed(last, cursor, word, route->sq.depth))
        return WB_OK;
    WB_TRY(copy(context, &fault, &context->routes[index].fault, sizeof fault));
    const bool failed = wbi_cqe_failed(word) || fault || wb_job_has_lost(context->job, peer);
    *state = failed ? WB_QUEUE_FAILED : WB_QUEUE_BUSY;
    return WB_OK;
}

static wb_status read_next(const wb_context *context, size_t index, uint32_t *next)
{
    uint64_t cursor;
    WB_TRY(copy(context, &cursor, &context->routes[index].cursor, sizeof cursor));
    *next = wbi_cursor_next(cursor);
    return WB_OK;
}

wb_status wb_context_read_queue(const wb_context *context, size_t index, wb_queue_state *state)
{
    uint32_t next;
    uint64_t known;
    WB_TRY(read_next(context, index, &next));
    WB_TRY(copy(context, &known, &context->routes[index].known, sizeof known));
    *state = WB_QUEUE_FLUSHED;
    return known == (WBI_KNOWN_FLUSHED | next) ? WB_OK
                                               : read_progress(context, index, next - 1, state);
}

/* A link that has failed may never complete, so that counts as drained. */
static wb_status drain_route(wb_context *context, size_t index, int64_t deadline_ms)
{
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
                           end_of(context, index).peer, end_of(context, index).channel);
    }
}

wb_status wb_context_drain(wb_context *context, int timeout_ms)
{
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    for (size_t i = WBI_ROUTE_LOOPBACK; i < context->route_count; i++)
        if (context->route_copies[i].link_bits & WBI_LINK_QUEUED)
            WB_TRY(drain_route(context, i, deadline_ms));
    return WB_OK;
}
