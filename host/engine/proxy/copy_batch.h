/* Gathers copies and word updates into batches, and gives each to a stream in a few driver calls. A
 * word lands after all that was given before it. Copy engines cannot add, so an add is a read and a
 * store: the caller sees to it that nobody else updates the word in between. */
#ifndef WB_HOST_ENGINE_PROXY_COPY_BATCH_H
#define WB_HOST_ENGINE_PROXY_COPY_BATCH_H

#include "engine/proxy/kernel_copy.h"

/* In pinned memory, for the stream to write. */
typedef struct wb_copy_batch_marks {
    uint32_t last_finished, step;
    uint64_t old_values[WB_COPY_LIST_LENGTH];
} wb_copy_batch_marks;

typedef enum wb_copy_batch_phase {
    WB_COPY_BATCH_GATHERING,
    WB_COPY_BATCH_IN_KERNELS, /* the batch's long relays run as kernels */
    WB_COPY_BATCH_STAGING,    /* or did not, and go through the host */
    WB_COPY_BATCH_FETCHING,   /* its words wait for old values, or for sources to be read */
} wb_copy_batch_phase;

typedef struct wb_copy_batch_word {
    bool adds;
    int follows;         /* the batch's previous update of this word, or -1 */
    const uint32_t *cut; /* or NULL */
} wb_copy_batch_word;

typedef struct wb_copy_batch {
    const wb_platform *platform;
    /* Or NULL. Once the word is set no word is stored, since the sources of the copies before it
     * may have been reused. */
    const uint32_t *aborted;
    wb_copy_stream stream;
    wb_copy_batch_marks *marks;
    uint32_t number; /* the one being gathered; the first is 1 */
    uint32_t step;
    uint32_t last_with_copies; /* a batch */
    wb_copy_batch_phase phase;
    bool has_refused; /* something waits for the next batch */

    wb_copy_list copies, second_legs, long_relays;
    size_t word_count;
    wb_copy_batch_word words[WB_COPY_LIST_LENGTH];
    wb_store stores[WB_COPY_LIST_LENGTH + 1];

    char *staging; /* both only if it relays */
    size_t staged;
    wb_kernel_copy kernel_copy;
} wb_copy_batch;

/* The last batch that some requests were given to, if any was. */
typedef struct wb_milestone {
    uint32_t number;
    bool in_batch;
} wb_milestone;

/* How many requests of one link have finished. Those that need no copy batch finish in their turn.
 */
typedef struct wb_tally {
    uint32_t finished, awaited;
    wb_milestone of_awaited, of_later;
} wb_tally;

/* `copy batch` is zeroed but for `aborted`. Close it whatever the outcome. */
wb_status wb_copy_batch_open(wb_copy_batch *batch, const wb_platform *platform, bool relays);
void wb_copy_batch_close(wb_copy_batch *batch);

/* These add to batch number copy batch->batch, and return the bytes taken; 0 means "not now". A
 * relay is a copy within the GPU, and needs no free SM. */
uint32_t wb_copy_batch_copy(wb_copy_batch *batch, void *to, const void *from, uint32_t bytes);
uint32_t wb_copy_batch_relay(wb_copy_batch *batch, void *to, const void *from, uint32_t bytes);
uint32_t wb_copy_batch_update(wb_copy_batch *batch, wb_store store, bool adds);

/* A word that vouches for the copies before it. It is left out if `*cut` is set when they have
 * read their sources, since those may then have been reused. */
uint32_t wb_copy_batch_set_unless_cut(wb_copy_batch *batch, wb_store store, const uint32_t *cut);

/* Starts what has been gathered, or takes it a step further. Never waits. True if it did either. */
bool wb_copy_batch_advance(wb_copy_batch *batch);

bool wb_copy_batch_has_finished(const wb_copy_batch *batch, uint32_t number);

static inline void wb_tally_joins_batch(wb_tally *tally, const wb_copy_batch *batch)
{
    tally->of_later = (wb_milestone){batch->number, true};
}

/* `requests` is how many the link has had. True if tally->finished rose. */
bool wb_tally_advance(wb_tally *tally, const wb_copy_batch *batch, uint32_t requests);

/* Waits until it touches no memory any more. */
void wb_copy_batch_drain(wb_copy_batch *batch);

#endif
