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

wb_status wb_copy_batch_open(wb_copy_batch *copy_batch, const wb_platform *platform, bool relays)
{
    copy_batch->platform = platform;
    copy_batch->batch = 1;
    WB_TRY(wb_copy_stream_open(&copy_batch->lane, platform));
    WB_TRY(platform->ops->allocate_pinned(sizeof *copy_batch->marks, (void **)&copy_batch->marks));
    if (!relays)
        return WB_OK;
    WB_TRY(platform->ops->allocate_pinned(STAGING_BYTES, (void **)&copy_batch->staging));
    return wb_kernel_copy_open(&copy_batch->bulk, platform, &copy_batch->lane);
}

void wb_copy_batch_close(wb_copy_batch *copy_batch)
{
    if (!copy_batch->platform)
        return;
    wb_copy_batch_drain(copy_batch);
    wb_copy_stream_close(&copy_batch->lane);
    wb_kernel_copy_close(&copy_batch->bulk);
    copy_batch->platform->ops->free_pinned(copy_batch->staging);
    copy_batch->platform->ops->free_pinned(copy_batch->marks);
}

bool wb_copy_batch_has_finished(const wb_copy_batch *copy_batch, uint32_t batch)
{
    return (int32_t)(wb_load32(&copy_batch->marks->batch) - batch) >= 0;
}

static bool has_aborted(const wb_copy_batch *copy_batch)
{
    wb_acquire_system(); /* the copies' loads before this one */
    return copy_batch->aborted && wb_load32(copy_batch->aborted);
}

bool wb_tally_advance(wb_copy_batch_tally *tally, const wb_copy_batch *copy_batch,
                      uint32_t requests)
{
    if (tally->finished == requests)
        return false;
    if (tally->finished == tally->awaited)
        *tally = (wb_copy_batch_tally){tally->finished, requests, .of_awaited = tally->of_later};
    if ((tally->of_awaited.in_batch &&
         !wb_copy_batch_has_finished(copy_batch, tally->of_awaited.batch)) ||
        has_aborted(copy_batch)) /* the batch may have left out its words */
        return false;
    tally->finished = tally->awaited;
    return true;
}

static bool is_gathering(wb_copy_batch *copy_batch)
{
    copy_batch->has_refused = copy_batch->phase != WB_COPY_BATCH_GATHERING;
    return !copy_batch->has_refused;
}

static bool has_room_to_copy(wb_copy_batch *copy_batch)
{
    return is_gathering(copy_batch) && copy_batch->copies.count < WB_COPY_LIST_LENGTH;
}

uint32_t wb_copy_batch_copy(wb_copy_batch *copy_batch, void *to, const void *from, uint32_t bytes)
{
    if (!has_room_to_copy(copy_batch))
        return 0;
    wb_copy_list_add(&copy_batch->copies, to, from, bytes);
    return bytes;
}

static uint32_t stage(wb_copy_batch *copy_batch, void *to, const void *from, size_t bytes)
{
    const size_t room = STAGING_BYTES - copy_batch->staged, taken = bytes < room ? bytes : room;
    if (!taken)
        return 0;
    wb_copy_list_add(&copy_batch->copies, copy_batch->staging + copy_batch->staged, from, taken);
    wb_copy_list_add(&copy_batch->second_legs, to, copy_batch->staging + copy_batch->staged, taken);
    copy_batch->staged += wb_round_up(taken, 128);
    return (uint32_t)taken;
}

uint32_t wb_copy_batch_relay(wb_copy_batch *copy_batch, void *to, const void *from, uint32_t bytes)
{
    if (bytes < LONG_RELAY_BYTES || !wb_kernel_copy_is_usable(&copy_batch->bulk))
        return has_room_to_copy(copy_batch) ? stage(copy_batch, to, from, bytes) : 0;
    /* Kernels follow each other without a gap, unless that would keep something waiting. */
    const bool joins = copy_batch->phase == WB_COPY_BATCH_IN_KERNELS && !copy_batch->word_count &&
                       !copy_batch->copies.count && !copy_batch->has_refused;
    if ((copy_batch->phase != WB_COPY_BATCH_GATHERING && !joins) ||
        copy_batch->long_relays.count == WB_COPY_LIST_LENGTH)
        return 0;
    wb_copy_list_add(&copy_batch->long_relays, to, from, bytes);
    wb_kernel_copy_launch(&copy_batch->bulk, to, from, bytes);
    return bytes;
}

static bool overlap(const wb_store *a, const wb_store *b)
{
    return (char *)a->word < (char *)b->word + b->bytes &&
           (char *)b->word < (char *)a->word + a->bytes;
}

uint32_t wb_copy_batch_update(wb_copy_batch *copy_batch, wb_store store, bool adds)
{
    if (!is_gathering(copy_batch) || copy_batch->word_count == WB_COPY_LIST_LENGTH)
        return 0;
    int follows = adds ? (int)copy_batch->word_count - 1 : -1;
    while (follows >= 0 && !overlap(&copy_batch->stores[follows], &store))
        follows--;
    if (follows >= 0 && copy_batch->stores[follows].bytes != store.bytes)
        return 0; /* the next batch reads what this one leaves */
    copy_batch->words[copy_batch->word_count] = (wb_copy_batch_word){adds, follows, NULL};
    copy_batch->stores[copy_batch->word_count++] = store;
    return store.bytes;
}

uint32_t wb_copy_batch_set_unless_cut(wb_copy_batch *copy_batch, wb_store store,
                                      const uint32_t *cut)
{
    const uint32_t taken = wb_copy_batch_update(copy_batch, store, false);
    if (taken)
        copy_batch->words[copy_batch->word_count - 1].cut = cut;
    return taken;
}

static void mark_step(wb_copy_batch *copy_batch)
{
    wb_copy_stream_store(&copy_batch->lane,
                         &(wb_store){&copy_batch->marks->step, ++copy_batch->step, 4}, 1);
}

static bool step_is_done(const wb_copy_batch *copy_batch)
{
    return wb_load32(&copy_batch->marks->step) == copy_batch->step;
}

static void read_sources(wb_copy_batch *copy_batch)
{
    if (copy_batch->copies.count)
        copy_batch->last_with_copies = copy_batch->batch;
    wb_copy_stream_copy(&copy_batch->lane, &copy_batch->copies);
}

/* The lane's order makes the staging area free for the next batch at once. */
static void start_second_legs(wb_copy_batch *copy_batch)
{
    wb_copy_stream_copy(&copy_batch->lane, &copy_batch->second_legs);
    copy_batch->staged = 0;
}

static void start_copies(wb_copy_batch *copy_batch)
{
    read_sources(copy_batch);
    start_second_legs(copy_batch);
}

static void stage_long_relays(wb_copy_batch *copy_batch)
{
    wb_copy_list *relays = &copy_batch->long_relays;
    start_copies(copy_batch);
    for (int i = 0; i < STAGINGS_PER_STEP && relays->count; i++) {
        const size_t last = relays->count - 1;
        const uint32_t taken =
            stage(copy_batch, relays->to[last], relays->from[last], relays->bytes[last]);
        start_copies(copy_batch);
        relays->to[last] += taken;
        relays->from[last] += taken;
        relays->bytes[last] -= taken;
        relays->count -= relays->bytes[last] == 0;
    }
    mark_step(copy_batch);
}

static void store_words(wb_copy_batch *copy_batch)
{
    if (has_aborted(copy_batch))
        copy_batch->word_count = 0;
    for (size_t i = 0; i < copy_batch->word_count; i++) {
        const wb_copy_batch_word word = copy_batch->words[i];
        if (word.adds)
            copy_batch->stores[i].value += word.follows < 0
                                               ? copy_batch->marks->old_values[i]
                                               : copy_batch->stores[word.follows].value;
    }
    size_t kept = 0;
    for (size_t i = 0; i < copy_batch->word_count; i++)
        if (!copy_batch->words[i].cut || !wb_load32(copy_batch->words[i].cut))
            copy_batch->stores[kept++] = copy_batch->stores[i];
    copy_batch->stores[kept] = (wb_store){&copy_batch->marks->batch, copy_batch->batch++, 4};
    wb_copy_stream_store(&copy_batch->lane, copy_batch->stores, kept + 1);
    copy_batch->word_count = 0;
    copy_batch->has_refused = false;
    copy_batch->phase = WB_COPY_BATCH_GATHERING;
}

/* A lane can stall, and a word that it holds cannot be called back. */
static bool words_await_sources(const wb_copy_batch *copy_batch)
{
    for (size_t i = 0; i < copy_batch->word_count; i++)
        if (copy_batch->words[i].cut)
            return !wb_copy_batch_has_finished(copy_batch, copy_batch->last_with_copies);
    return false;
}

/* Old values are read after the copies, since an add may follow a put to the same word. */
static void start_batch(wb_copy_batch *copy_batch)
{
    read_sources(copy_batch);
    if (words_await_sources(copy_batch))
        mark_step(copy_batch);
    start_second_legs(copy_batch);
    for (size_t i = 0; i < copy_batch->word_count; i++)
        if (copy_batch->words[i].adds && copy_batch->words[i].follows < 0)
            wb_copy_list_add(&copy_batch->copies, &copy_batch->marks->old_values[i],
                             copy_batch->stores[i].word, copy_batch->stores[i].bytes);
    if (copy_batch->copies.count) {
        wb_copy_stream_copy(&copy_batch->lane, &copy_batch->copies);
        mark_step(copy_batch);
    }
    copy_batch->phase = WB_COPY_BATCH_FETCHING;
    if (step_is_done(copy_batch))
        store_words(copy_batch);
}

static void advance_kernel_copy(wb_copy_batch *copy_batch)
{
    const wb_kernel_copy_outcome outcome = wb_kernel_copy_poll(&copy_batch->bulk);
    copy_batch->phase =
        outcome == WB_KERNEL_COPY_RUNNING ? WB_COPY_BATCH_IN_KERNELS : WB_COPY_BATCH_STAGING;
    if (outcome == WB_KERNEL_COPY_DONE) {
        copy_batch->long_relays.count = 0;
        start_batch(copy_batch);
    }
}

static bool is_empty(const wb_copy_batch *copy_batch)
{
    return copy_batch->phase == WB_COPY_BATCH_GATHERING && !copy_batch->copies.count &&
           !copy_batch->word_count && !copy_batch->long_relays.count;
}

static bool is_idle(const wb_copy_batch *copy_batch)
{
    return copy_batch->lane.failed ||
           (is_empty(copy_batch) && wb_copy_batch_has_finished(copy_batch, copy_batch->batch - 1));
}

bool wb_copy_batch_advance(wb_copy_batch *copy_batch)
{
    if (is_idle(copy_batch))
        return false;
    wb_copy_stream_watch(&copy_batch->lane);
    if (is_empty(copy_batch) || !step_is_done(copy_batch) ||
        !wb_copy_batch_has_finished(copy_batch, copy_batch->batch - MAX_BATCHES_UNDER_WAY))
        return false;
    if (copy_batch->phase == WB_COPY_BATCH_FETCHING)
        store_words(copy_batch);
    else if (!copy_batch->long_relays.count)
        start_batch(copy_batch);
    else if (copy_batch->phase == WB_COPY_BATCH_STAGING)
        stage_long_relays(copy_batch);
    else
        advance_kernel_copy(copy_batch); /* counts as moving: it ends soon, or is called off */
    return true;
}

void wb_copy_batch_drain(wb_copy_batch *copy_batch)
{
    while (copy_batch->marks && !is_idle(copy_batch))
        if (!wb_copy_batch_advance(copy_batch))
            sched_yield();
}
