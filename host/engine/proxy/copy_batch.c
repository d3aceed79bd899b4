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

wb_status wb_mover_open(wb_mover *mover, const wb_platform *platform, bool relays)
{
    mover->platform = platform;
    mover->batch = 1;
    WB_TRY(wb_lane_open(&mover->lane, platform));
    WB_TRY(platform->ops->allocate_pinned(sizeof *mover->marks, (void **)&mover->marks));
    if (!relays)
        return WB_OK;
    WB_TRY(platform->ops->allocate_pinned(STAGING_BYTES, (void **)&mover->staging));
    return wb_bulk_open(&mover->bulk, platform, &mover->lane);
}

void wb_mover_close(wb_mover *mover)
{
    if (!mover->platform)
        return;
    wb_mover_drain(mover);
    wb_lane_close(&mover->lane);
    wb_bulk_close(&mover->bulk);
    mover->platform->ops->free_pinned(mover->staging);
    mover->platform->ops->free_pinned(mover->marks);
}

bool wb_mover_has_finished(const wb_mover *mover, uint32_t batch)
{
    return (int32_t)(wb_load32(&mover->marks->batch) - batch) >= 0;
}

static bool has_aborted(const wb_mover *mover)
{
    wb_acquire_system(); /* the copies' loads before this one */
    return mover->aborted && wb_load32(mover->aborted);
}

bool wb_tally_advance(wb_mover_tally *tally, const wb_mover *mover, uint32_t requests)
{
    if (tally->finished == requests)
        return false;
    if (tally->finished == tally->awaited)
        *tally = (wb_mover_tally){tally->finished, requests, .of_awaited = tally->of_later};
    if ((tally->of_awaited.in_batch && !wb_mover_has_finished(mover, tally->of_awaited.batch)) ||
        has_aborted(mover)) /* the batch may have left out its words */
        return false;
    tally->finished = tally->awaited;
    return true;
}

static bool is_gathering(wb_mover *mover)
{
    mover->has_refused = mover->phase != WB_MOVER_GATHERING;
    return !mover->has_refused;
}

static bool has_room_to_copy(wb_mover *mover)
{
    return is_gathering(mover) && mover->copies.count < WB_LANE_LIST;
}

uint32_t wb_mover_copy(wb_mover *mover, void *to, const void *from, uint32_t bytes)
{
    if (!has_room_to_copy(mover))
        return 0;
    wb_copy_list_add(&mover->copies, to, from, bytes);
    return bytes;
}

static uint32_t stage(wb_mover *mover, void *to, const void *from, size_t bytes)
{
    const size_t room = STAGING_BYTES - mover->staged, taken = bytes < room ? bytes : room;
    if (!taken)
        return 0;
    wb_copy_list_add(&mover->copies, mover->staging + mover->staged, from, taken);
    wb_copy_list_add(&mover->second_legs, to, mover->staging + mover->staged, taken);
    mover->staged += wb_round_up(taken, 128);
    return (uint32_t)taken;
}

uint32_t wb_mover_relay(wb_mover *mover, void *to, const void *from, uint32_t bytes)
{
    if (bytes < LONG_RELAY_BYTES || !wb_bulk_is_usable(&mover->bulk))
        return has_room_to_copy(mover) ? stage(mover, to, from, bytes) : 0;
    /* Kernels follow each other without a gap, unless that would keep something waiting. */
    const bool joins = mover->phase == WB_MOVER_IN_BULK && !mover->word_count &&
                       !mover->copies.count && !mover->has_refused;
    if ((mover->phase != WB_MOVER_GATHERING && !joins) || mover->long_relays.count == WB_LANE_LIST)
        return 0;
    wb_copy_list_add(&mover->long_relays, to, from, bytes);
    wb_bulk_launch(&mover->bulk, to, from, bytes);
    return bytes;
}

static bool overlap(const wb_store *a, const wb_store *b)
{
    return (char *)a->word < (char *)b->word + b->bytes &&
           (char *)b->word < (char *)a->word + a->bytes;
}

uint32_t wb_mover_update(wb_mover *mover, wb_store store, bool adds)
{
    if (!is_gathering(mover) || mover->word_count == WB_LANE_LIST)
        return 0;
    int follows = adds ? (int)mover->word_count - 1 : -1;
    while (follows >= 0 && !overlap(&mover->stores[follows], &store))
        follows--;
    if (follows >= 0 && mover->stores[follows].bytes != store.bytes)
        return 0; /* the next batch reads what this one leaves */
    mover->words[mover->word_count] = (wb_mover_word){adds, follows, NULL};
    mover->stores[mover->word_count++] = store;
    return store.bytes;
}

uint32_t wb_mover_set_unless_cut(wb_mover *mover, wb_store store, const uint32_t *cut)
{
    const uint32_t taken = wb_mover_update(mover, store, false);
    if (taken)
        mover->words[mover->word_count - 1].cut = cut;
    return taken;
}

static void mark_step(wb_mover *mover)
{
    wb_lane_store(&mover->lane, &(wb_store){&mover->marks->step, ++mover->step, 4}, 1);
}

static bool step_is_done(const wb_mover *mover)
{
    return wb_load32(&mover->marks->step) == mover->step;
}

static void read_sources(wb_mover *mover)
{
    if (mover->copies.count)
        mover->last_with_copies = mover->batch;
    wb_lane_copy(&mover->lane, &mover->copies);
}

/* The lane's order makes the staging area free for the next batch at once. */
static void start_second_legs(wb_mover *mover)
{
    wb_lane_copy(&mover->lane, &mover->second_legs);
    mover->staged = 0;
}

static void start_copies(wb_mover *mover)
{
    read_sources(mover);
    start_second_legs(mover);
}

static void stage_long_relays(wb_mover *mover)
{
    wb_copy_list *relays = &mover->long_relays;
    start_copies(mover);
    for (int i = 0; i < STAGINGS_PER_STEP && relays->count; i++) {
        const size_t last = relays->count - 1;
        const uint32_t taken =
            stage(mover, relays->to[last], relays->from[last], relays->bytes[last]);
        start_copies(mover);
        relays->to[last] += taken;
        relays->from[last] += taken;
        relays->bytes[last] -= taken;
        relays->count -= relays->bytes[last] == 0;
    }
    mark_step(mover);
}

static void store_words(wb_mover *mover)
{
    if (has_aborted(mover))
        mover->word_count = 0;
    for (size_t i = 0; i < mover->word_count; i++) {
        const wb_mover_word word = mover->words[i];
        if (word.adds)
            mover->stores[i].value +=
                word.follows < 0 ? mover->marks->old_values[i] : mover->stores[word.follows].value;
    }
    size_t kept = 0;
    for (size_t i = 0; i < mover->word_count; i++)
        if (!mover->words[i].cut || !wb_load32(mover->words[i].cut))
            mover->stores[kept++] = mover->stores[i];
    mover->stores[kept] = (wb_store){&mover->marks->batch, mover->batch++, 4};
    wb_lane_store(&mover->lane, mover->stores, kept + 1);
    mover->word_count = 0;
    mover->has_refused = false;
    mover->phase = WB_MOVER_GATHERING;
}

/* A lane can stall, and a word that it holds cannot be called back. */
static bool words_await_sources(const wb_mover *mover)
{
    for (size_t i = 0; i < mover->word_count; i++)
        if (mover->words[i].cut)
            return !wb_mover_has_finished(mover, mover->last_with_copies);
    return false;
}

/* Old values are read after the copies, since an add may follow a put to the same word. */
static void start_batch(wb_mover *mover)
{
    read_sources(mover);
    if (words_await_sources(mover))
        mark_step(mover);
    start_second_legs(mover);
    for (size_t i = 0; i < mover->word_count; i++)
        if (mover->words[i].adds && mover->words[i].follows < 0)
            wb_copy_list_add(&mover->copies, &mover->marks->old_values[i], mover->stores[i].word,
                             mover->stores[i].bytes);
    if (mover->copies.count) {
        wb_lane_copy(&mover->lane, &mover->copies);
        mark_step(mover);
    }
    mover->phase = WB_MOVER_FETCHING;
    if (step_is_done(mover))
        store_words(mover);
}

static void advance_bulk(wb_mover *mover)
{
    const wb_bulk_outcome outcome = wb_bulk_poll(&mover->bulk);
    mover->phase = outcome == WB_BULK_RUNNING ? WB_MOVER_IN_BULK : WB_MOVER_STAGING;
    if (outcome == WB_BULK_DONE) {
        mover->long_relays.count = 0;
        start_batch(mover);
    }
}

static bool is_empty(const wb_mover *mover)
{
    return mover->phase == WB_MOVER_GATHERING && !mover->copies.count && !mover->word_count &&
           !mover->long_relays.count;
}

static bool is_idle(const wb_mover *mover)
{
    return mover->lane.failed ||
           (is_empty(mover) && wb_mover_has_finished(mover, mover->batch - 1));
}

bool wb_mover_advance(wb_mover *mover)
{
    if (is_idle(mover))
        return false;
    wb_lane_watch(&mover->lane);
    if (is_empty(mover) || !step_is_done(mover) ||
        !wb_mover_has_finished(mover, mover->batch - MAX_BATCHES_UNDER_WAY))
        return false;
    if (mover->phase == WB_MOVER_FETCHING)
        store_words(mover);
    else if (!mover->long_relays.count)
        start_batch(mover);
    else if (mover->phase == WB_MOVER_STAGING)
        stage_long_relays(mover);
    else
        advance_bulk(mover); /* counts as moving: it ends soon, or is called off */
    return true;
}

void wb_mover_drain(wb_mover *mover)
{
    while (mover->marks && !is_idle(mover))
        if (!wb_mover_advance(mover))
            sched_yield();
}
