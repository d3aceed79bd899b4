#include "engine/proxy/copy_batch.h"

#include <sched.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"
#include "base/os.h"

enum {
    MAX_BATCHES_UNDER_WAY = 3, /* the driver blocks its caller when a stream holds too much */
    STAGING_BYTES = 2 << 20,
    LONG_RELAY_BYTES = 512 << 10, /* from here on a kernel is faster than two trips over PCIe */
    STAGINGS_PER_STEP = 16
};

wb_status wb_copy_batch_open(wb_copy_batch *batch, wb_helper *helper, int stream, bool relays)
{
    batch->stream = (wb_copy_stream){.helper = helper, .index = stream};
    batch->number = 1;
    WB_TRY(wb_helper_allocate(helper, sizeof *batch->marks, (void **)&batch->marks));
    if (!relays)
        return WB_OK;
    WB_TRY(wb_helper_allocate(helper, STAGING_BYTES, (void **)&batch->staging));
    return wb_kernel_copy_open(&batch->kernel_copy, &batch->stream);
}

void wb_copy_batch_close(wb_copy_batch *batch)
{
    wb_copy_batch_drain(batch);
    wb_kernel_copy_close(&batch->kernel_copy);
}

bool wb_copy_batch_has_finished(const wb_copy_batch *batch, uint32_t number)
{
    return (int32_t)(wb_load32(&batch->marks->last_finished) - number) >= 0;
}

static bool has_aborted(const wb_copy_batch *batch)
{
    wb_acquire_system(); /* orders the copies' loads before the load of the flag */
    return batch->aborted && wb_load32(batch->aborted);
}

bool wb_tally_advance(wb_tally *tally, const wb_copy_batch *batch, uint32_t requests)
{
    if (tally->finished == requests)
        return false;
    if (tally->finished == tally->awaited)
        *tally = (wb_tally){tally->finished, requests, .of_awaited = tally->of_later};
    if ((tally->of_awaited.in_batch &&
         !wb_copy_batch_has_finished(batch, tally->of_awaited.number)) ||
        has_aborted(batch)) /* the batch may have left out its words */
        return false;
    tally->finished = tally->awaited;
    return true;
}

static bool is_gathering(wb_copy_batch *batch)
{
    batch->has_refused = batch->phase != WB_COPY_BATCH_GATHERING;
    return !batch->has_refused;
}

static bool has_room_to_copy(wb_copy_batch *batch)
{
    return is_gathering(batch) && batch->copies.count < WB_COPY_LIST_LENGTH;
}

uint32_t wb_copy_batch_copy(wb_copy_batch *batch, void *to, const void *from, uint32_t bytes)
{
    if (!has_room_to_copy(batch))
        return 0;
    wb_copy_list_add(&batch->copies, to, from, bytes);
    return bytes;
}

static uint32_t stage(wb_copy_batch *batch, void *to, const void *from, size_t bytes)
{
    const size_t room = STAGING_BYTES - batch->staged, taken = bytes < room ? bytes : room;
    if (!taken)
        return 0;
    wb_copy_list_add(&batch->copies, batch->staging + batch->staged, from, taken);
    wb_copy_list_add(&batch->second_legs, to, batch->staging + batch->staged, taken);
    batch->staged += wb_round_up(taken, 128);
    return (uint32_t)taken;
}

uint32_t wb_copy_batch_relay(wb_copy_batch *batch, void *to, const void *from, uint32_t bytes)
{
    if (bytes < LONG_RELAY_BYTES || !wb_kernel_copy_is_usable(&batch->kernel_copy))
        return has_room_to_copy(batch) ? stage(batch, to, from, bytes) : 0;
    /* A long relay may join a batch whose kernels already run, so that the kernels follow each
     * other without a gap. It may not if that would keep other work waiting. */
    const bool joins = batch->phase == WB_COPY_BATCH_IN_KERNELS && !batch->word_count &&
                       !batch->copies.count && !batch->has_refused;
    if ((batch->phase != WB_COPY_BATCH_GATHERING && !joins) ||
        batch->long_relays.count == WB_COPY_LIST_LENGTH)
        return 0;
    wb_copy_list_add(&batch->long_relays, to, from, bytes);
    wb_kernel_copy_order(&batch->kernel_copy, to, from, bytes);
    return bytes;
}

static bool overlap(const wb_store *a, const wb_store *b)
{
    return (char *)a->word < (char *)b->word + b->bytes &&
           (char *)b->word < (char *)a->word + a->bytes;
}

uint32_t wb_copy_batch_update(wb_copy_batch *batch, wb_store store, wb_update update)
{
    if (!is_gathering(batch) || batch->word_count == WB_COPY_LIST_LENGTH)
        return 0;
    int follows = update.kind != WB_REQUEST_SET ? (int)batch->word_count - 1 : -1;
    while (follows >= 0 && !overlap(&batch->stores[follows], &store))
        follows--;
    if (follows >= 0 && batch->stores[follows].bytes != store.bytes)
        /* An atomic cannot follow an update of another size here, so it reads the word in the next
         * batch. */
        return 0;
    batch->words[batch->word_count] = (wb_copy_batch_word){update, follows, NULL};
    batch->stores[batch->word_count++] = store;
    return store.bytes;
}

uint32_t wb_copy_batch_set_result(wb_copy_batch *batch, void *to, uint64_t old, uint32_t bytes)
{
    return wb_copy_batch_update(batch, (wb_store){to, wb_result_form(old, bytes), bytes},
                                (wb_update){.kind = WB_REQUEST_SET});
}

uint32_t wb_copy_batch_set_unless_cut(wb_copy_batch *batch, wb_store store, const uint32_t *cut)
{
    const uint32_t taken = wb_copy_batch_update(batch, store, (wb_update){.kind = WB_REQUEST_SET});
    if (taken)
        batch->words[batch->word_count - 1].cut = cut;
    return taken;
}

static void mark_step(wb_copy_batch *batch)
{
    wb_copy_stream_store(&batch->stream, &(wb_store){&batch->marks->step, ++batch->step, 4}, 1);
}

static bool step_is_done(const wb_copy_batch *batch)
{
    return wb_load32(&batch->marks->step) == batch->step;
}

static void read_sources(wb_copy_batch *batch)
{
    if (batch->copies.count)
        batch->last_with_copies = batch->number;
    wb_copy_stream_copy(&batch->stream, &batch->copies);
}

/* The stream's order makes the staging area free for the next batch at once. */
static void start_second_legs(wb_copy_batch *batch)
{
    wb_copy_stream_copy(&batch->stream, &batch->second_legs);
    batch->staged = 0;
}

static void start_copies(wb_copy_batch *batch)
{
    read_sources(batch);
    start_second_legs(batch);
}

static void stage_long_relays(wb_copy_batch *batch)
{
    wb_copy_list *relays = &batch->long_relays;
    start_copies(batch);
    for (int i = 0; i < STAGINGS_PER_STEP && relays->count; i++) {
        const size_t last = relays->count - 1;
        const uint32_t taken =
            stage(batch, relays->to[last], relays->from[last], relays->bytes[last]);
        start_copies(batch);
        relays->to[last] += taken;
        relays->from[last] += taken;
        relays->bytes[last] -= taken;
        relays->count -= relays->bytes[last] == 0;
    }
    mark_step(batch);
}

/* Turns the nth store's operand into the word's new value. False if that needs no store. Storing an
 * old value again could undo a plain store, such as the one by which a lock's holder frees it. */
static bool work_out(wb_copy_batch *batch, size_t nth)
{
    const wb_copy_batch_word word = batch->words[nth];
    wb_store *store = &batch->stores[nth];
    if (word.update.kind == WB_REQUEST_SET)
        return true;
    const uint64_t mask = store->bytes == 4 ? UINT32_MAX : UINT64_MAX,
                   old = mask & (word.follows < 0 ? batch->marks->old_values[nth]
                                                  : batch->stores[word.follows].value);
    if (word.update.kind != WB_REQUEST_COMPARE_SWAP)
        store->value = mask & (store->value + old);
    else if (old != word.update.expected)
        store->value = old;
    if (wb_request_kind_fetches(word.update.kind))
        *word.update.old = old;
    return store->value != old;
}

static void store_words(wb_copy_batch *batch)
{
    if (has_aborted(batch))
        batch->word_count = 0;
    bool changes[WB_COPY_LIST_LENGTH];
    for (size_t i = 0; i < batch->word_count; i++)
        changes[i] = work_out(batch, i);
    size_t kept = 0;
    for (size_t i = 0; i < batch->word_count; i++)
        if (changes[i] && (!batch->words[i].cut || !wb_load32(batch->words[i].cut)))
            batch->stores[kept++] = batch->stores[i];
    batch->stores[kept] = (wb_store){&batch->marks->last_finished, batch->number++, 4};
    wb_copy_stream_store(&batch->stream, batch->stores, kept + 1);
    batch->word_count = 0;
    batch->has_refused = false;
    batch->phase = WB_COPY_BATCH_GATHERING;
}

/* Whether the batch's words must wait until earlier copies have read their sources. A stream can
 * stall, and a store that it holds cannot be withdrawn, so the cut words are checked only then. */
static bool words_await_sources(const wb_copy_batch *batch)
{
    for (size_t i = 0; i < batch->word_count; i++)
        if (batch->words[i].cut)
            return !wb_copy_batch_has_finished(batch, batch->last_with_copies);
    return false;
}

/* Old values are read after the copies, since an atomic may follow a put to the same word. */
static void start_batch(wb_copy_batch *batch)
{
    read_sources(batch);
    if (words_await_sources(batch))
        mark_step(batch);
    start_second_legs(batch);
    for (size_t i = 0; i < batch->word_count; i++)
        if (batch->words[i].update.kind != WB_REQUEST_SET && batch->words[i].follows < 0)
            wb_copy_list_add(&batch->copies, &batch->marks->old_values[i], batch->stores[i].word,
                             batch->stores[i].bytes);
    if (batch->copies.count) {
        wb_copy_stream_copy(&batch->stream, &batch->copies);
        mark_step(batch);
    }
    batch->phase = WB_COPY_BATCH_FETCHING;
    if (step_is_done(batch))
        store_words(batch);
}

static void advance_kernel_copy(wb_copy_batch *batch)
{
    const wb_kernel_copy_outcome outcome = wb_kernel_copy_poll(&batch->kernel_copy);
    batch->phase =
        outcome == WB_KERNEL_COPY_RUNNING ? WB_COPY_BATCH_IN_KERNELS : WB_COPY_BATCH_STAGING;
    if (outcome == WB_KERNEL_COPY_DONE) {
        batch->long_relays.count = 0;
        start_batch(batch);
    }
}

static bool is_empty(const wb_copy_batch *batch)
{
    return batch->phase == WB_COPY_BATCH_GATHERING && !batch->copies.count && !batch->word_count &&
           !batch->long_relays.count;
}

static bool is_idle(const wb_copy_batch *batch)
{
    return batch->stream.failed ||
           (is_empty(batch) && wb_copy_batch_has_finished(batch, batch->number - 1));
}

bool wb_copy_batch_advance(wb_copy_batch *batch)
{
    if (is_idle(batch))
        return false;
    wb_copy_stream_watch(&batch->stream);
    if (is_empty(batch) || !step_is_done(batch) ||
        !wb_copy_batch_has_finished(batch, batch->number - MAX_BATCHES_UNDER_WAY))
        return false;
    if (batch->phase == WB_COPY_BATCH_FETCHING)
        store_words(batch);
    else if (!batch->long_relays.count)
        start_batch(batch);
    else if (batch->phase == WB_COPY_BATCH_STAGING)
        stage_long_relays(batch);
    else
        /* Counts as progress: the kernels end soon, or are called off. */
        advance_kernel_copy(batch);
    return true;
}

void wb_copy_batch_drain(wb_copy_batch *batch)
{
    while (batch->marks && !is_idle(batch))
        if (!wb_copy_batch_advance(batch))
            sched_yield();
    if (batch->stream.failed && batch->long_relays.count)
        wb_kernel_copy_await(&batch->kernel_copy);
}
