/* Gathers copies and word updates into numbered batches, and gives each batch to a copy stream in a
 * few driver calls. A word lands after everything that was added before it. The GPU's copy engines
 * have no atomics, so one is a read and then a store: the caller must keep others from updating the
 * word in between.
 *
 * A relay is a copy within one GPU. The driver would use a kernel for it, which may never get an
 * SM. So a short relay goes through a staging area in host memory, in two legs, and a long one
 * tries kernel_copy.h first. */
#ifndef WB_HOST_ENGINE_PROXY_COPY_BATCH_H
#define WB_HOST_ENGINE_PROXY_COPY_BATCH_H

#include "engine/proxy/kernel_copy.h"
#include "engine/proxy/request.h"

/* What the stream writes to pinned memory, so that the host sees its progress without a driver
 * call: the last batch and step that it has finished, and the words that atomics have read. */
typedef struct wb_copy_batch_marks {
    uint32_t last_finished, step;
    uint64_t old_values[WB_COPY_LIST_LENGTH];
} wb_copy_batch_marks;

typedef enum wb_copy_batch_phase {
    WB_COPY_BATCH_GATHERING,
    WB_COPY_BATCH_IN_KERNELS, /* the batch's long relays run as kernels */
    WB_COPY_BATCH_STAGING,    /* the kernels were called off: relay through the host */
    WB_COPY_BATCH_FETCHING,   /* its words wait for old values, or for sources to be read */
} wb_copy_batch_phase;

/* How a store's value changes its word. */
typedef struct wb_update {
    wb_request_kind kind; /* a SET or an atomic */
    uint64_t expected;
    uint64_t *old; /* host memory, where one that fetches leaves the old value */
} wb_update;

typedef struct wb_copy_batch_word {
    wb_update update;
    int follows;         /* the batch's previous update of this word, or -1 */
    const uint32_t *cut; /* or NULL */
} wb_copy_batch_word;

typedef struct wb_copy_batch {
    /* The rank's abort flag, or NULL. Once it is set no word is stored, since the sources of the
     * copies before that word may have been reused. */
    const uint32_t *aborted;
    wb_copy_stream stream;
    wb_copy_batch_marks *marks;
    uint32_t number; /* of the batch being gathered; the first is 1 */
    /* Counts the points within batches at which the host waits for the stream. */
    uint32_t step;
    uint32_t last_with_copies; /* the number of the last batch that had any */
    wb_copy_batch_phase phase;
    bool has_refused; /* a caller was told "not now" and waits for the next batch */

    wb_copy_list copies, second_legs, long_relays;
    size_t word_count;
    wb_copy_batch_word words[WB_COPY_LIST_LENGTH];
    wb_store stores[WB_COPY_LIST_LENGTH + 1];

    char *staging; /* this and kernel_copy exist only if it relays */
    size_t staged;
    wb_kernel_copy kernel_copy;
} wb_copy_batch;

/* The last batch that some requests were given to, if any was. */
typedef struct wb_milestone {
    uint32_t number;
    bool in_batch;
} wb_milestone;

/* Counts the finished requests of one link. Requests finish in order, including those that joined
 * no batch. The tally waits for the first `awaited` requests as a group, while later ones gather
 * behind them. */
typedef struct wb_tally {
    uint32_t finished, awaited;
    wb_milestone of_awaited, of_later;
} wb_tally;

/* `batch` must be zeroed but for `aborted`. Close it whatever the outcome, before the helper. */
wb_status wb_copy_batch_open(wb_copy_batch *batch, wb_helper *helper, int stream, bool relays);
void wb_copy_batch_close(wb_copy_batch *batch);

/* These add to the batch that is being gathered, batch->number, and return the bytes taken; 0 means
 * "not now". */
uint32_t wb_copy_batch_copy(wb_copy_batch *batch, void *to, const void *from, uint32_t bytes);
uint32_t wb_copy_batch_relay(wb_copy_batch *batch, void *to, const void *from, uint32_t bytes);
uint32_t wb_copy_batch_update(wb_copy_batch *batch, wb_store store, wb_update update);

/* Stores what an atomic has fetched, for the kernel that posted it. */
uint32_t wb_copy_batch_set_result(wb_copy_batch *batch, void *to, uint64_t old, uint32_t bytes);

/* Stores a word, such as a signal, that announces the copies before it. The word is dropped if
 * `*cut` is set once those copies have read their sources, since the sources may have been
 * reused. */
uint32_t wb_copy_batch_set_unless_cut(wb_copy_batch *batch, wb_store store, const uint32_t *cut);

/* Starts what has been gathered, or takes it a step further. Never waits. True if it did either. */
bool wb_copy_batch_advance(wb_copy_batch *batch);

bool wb_copy_batch_has_finished(const wb_copy_batch *batch, uint32_t number);

/* Notes that the link's latest request went into the batch that is being gathered. */
static inline void wb_tally_joins_batch(wb_tally *tally, const wb_copy_batch *batch)
{
    tally->of_later = (wb_milestone){batch->number, true};
}

/* `requests` is how many the link has had. True if tally->finished rose. */
bool wb_tally_advance(wb_tally *tally, const wb_copy_batch *batch, uint32_t requests);

/* Waits until all work has finished or the stream has failed. It touches no memory after that. */
void wb_copy_batch_drain(wb_copy_batch *batch);

#endif
