/* Runs one function on every rank of a small job, on a chosen route and kind of rank. */
#ifndef WB_TEST_WORLD_H
#define WB_TEST_WORLD_H

#include <string.h>

#include <warpbell.h>

#include "adapter/adapter.h"

#ifdef __cplusplus
extern "C" {
#endif

#define WORLD_MAX_RANKS 64
#define WORLD_MAX_SETTINGS 4

typedef struct world_rank world_rank;

typedef struct world {
    int nranks;
    bool gpu;
    bool one_gpu;   /* otherwise ranks spread over all that there are */
    bool processes; /* forked, so a GPU world's caller must not have used CUDA */
    /* The function then makes its own communicator from rank->options, and may leave it to us. */
    bool bare;
    /* NULL maps every peer. Otherwise peers on other hosts are queued; without `hosts`, all are. */
    const char *engine;
    const char *hosts;         /* a letter for each rank */
    const model_config *model; /* rank r uses adapter r modulo their number */
    bool two_adapters;         /* it uses 2r and 2r + 1 instead */
    int channels, queue_depth, max_ranks;
    uint64_t unmappable_doorbells; /* a bit for each rank whose GPU may not map them */
    size_t buffer_bytes;           /* of the buffer that every rank starts with */
    const char *settings[WORLD_MAX_SETTINGS];
    void *arg;
} world;

typedef struct world_outcome {
    char failure[4096];                /* a line for each rank that failed, or "" */
    model_counters at_start, counters; /* when the ranks' function began, and in the end */
    int cpu_doorbell_ranks;
} world_outcome;

struct world_rank {
    const world *setup;
    int rank, nranks;
    wb_options options;
    const char *settings[WORLD_MAX_SETTINGS + 12]; /* behind options.settings */
    wb_comm *comm;
    wb_buffer buffer;
    void *launcher; /* kernels.h's state */
    void (*close_launcher)(world_rank *rank);
};

/* A trap of the model, an object left in it, and a rank that crashes or hangs are failures too. */
world_outcome world_run(const world *setup, void (*rank_main)(world_rank *rank));

/* Answered by a child process, which leaves this one free to fork. */
bool world_has_gpu(void);

/* Records the failure and ends the calling rank. */
void world_fail(const char *file, int line, const char *format, ...)
    __attribute__((noreturn, format(printf, 3, 4)));

/* A barrier that needs no communicator. Ranks that have ended count as there. */
void world_meet(world_rank *rank);

/* Ends this rank's process with SIGKILL, which is then no failure. */
void world_die(world_rank *rank) __attribute__((noreturn));

void world_add_setting(world_rank *rank, const char *setting);

/* Whether a host thread stands between this rank's kernels and its queues' consumer. */
bool world_has_cpu_doorbell(const world_rank *rank);

bool world_has_two_adapters(const world_rank *rank);

/* From now on, as if peers were on other hosts. False if the driver does not allow it. */
bool world_use_fabric_handles(world_rank *rank);

/* Copies to or from the rank's memory, also while its kernels run. */
void world_copy(world_rank *rank, void *to, const void *from, size_t bytes);

/* Stops or resumes whatever consumes this rank's queues. */
void world_pause_engine(world_rank *rank, bool paused);

/* Runs one sweep of a CPU rank's paused proxy in this thread. False if it had nothing to do. */
bool world_step_proxy(world_rank *rank);

/* Waits until all that this rank has posted is complete. */
void world_drain(world_rank *rank);

/* Slots of one queue that are reserved and not yet rung. */
uint32_t world_pending_slots(world_rank *rank, int peer, int channel);

/* All slots of one queue that have ever been reserved. */
uint32_t world_posted_slots(world_rank *rank, int peer, int channel);

/* Polls `condition` for up to 20 s. */
bool world_keep_waiting(int64_t *started_ms);
#define expect_eventually(condition)          \
    for (int64_t started_ = 0; !(condition);) \
        if (!world_keep_waiting(&started_))   \
    world_fail(__FILE__, __LINE__, "never came true: %s", #condition)

#define expect(condition) \
    ((condition) ? (void)0 : world_fail(__FILE__, __LINE__, "not true: %s", #condition))

void world_expect_status(const char *file, int line, const char *call, wb_status got,
                         wb_status wanted, const char *words);
#define expect_ok(call) world_expect_status(__FILE__, __LINE__, #call, call, WB_OK, "")

/* `words` must appear in wb_last_error(). */
#define expect_error(call, wanted, words) \
    world_expect_status(__FILE__, __LINE__, #call, call, wanted, words)
#define expect_words(words) \
    world_expect_status(__FILE__, __LINE__, "the error", WB_OK, WB_OK, words)

#ifdef __cplusplus
}
#endif

#endif
