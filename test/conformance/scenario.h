/* The conformance suite is a list of scenarios, each of which runs on every variant in main.c. */
#ifndef WB_TEST_SCENARIO_H
#define WB_TEST_SCENARIO_H

#include "support/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    NEEDS_QUEUES = 1, /* every peer is queued */
    NEEDS_PAUSE = 2,  /* stops the engine, which a physical adapter does not allow */
    NEEDS_GPU = 4,
    NEEDS_GIGABYTES = 8, /* too slow to repeat on every variant */
    SENDS_NOTHING = 16
};

typedef struct scenario {
    const char *name;
    void (*run)(world_rank *rank);
    int nranks;
    size_t buffer_bytes;
    int queue_depth; /* 0: the default */
    unsigned traits;
    const char *hosts; /* a letter a rank; NULL: one host each, if there is an engine */
} scenario;

#define SCENARIO(run, ...)     \
    {                          \
#run, run, __VA_ARGS__ \
    }
#define END_OF_SCENARIOS \
    {                    \
        NULL             \
    }

extern const scenario transfer_scenarios[], order_scenarios[], queue_scenarios[],
    failure_scenarios[], get_and_add_scenarios[], barrier_scenarios[], fast_path_scenarios[],
    coalesced_scenarios[], fetch_scenarios[], list_scenarios[];

/* Buffers begin with signals; data starts at DATA. */
#define SIGNAL(nth) ((size_t)(nth)*WB_SIGNAL_BYTES)
#define DATA ((size_t)4096)
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

WB_DEVICE_FN wb_ref signal_ref(kernel_args k, size_t nth)
{
    return wb_at(k.buffer, SIGNAL(nth));
}

/* One group of the scope takes part: lane 0, the first warp, or the block. */
WB_DEVICE_FN bool in_first_group(kernel_args k, wb_scope scope)
{
    return scope == WB_BLOCK || k.lane < (scope == WB_WARP ? 32u : 1u);
}

/* By the whole block. */
WB_DEVICE_FN void fill_words(kernel_args k, size_t offset, size_t words, uint64_t seed)
{
    for (size_t i = k.lane; i < words; i += k.lanes)
        words_at(k, offset)[i] = pattern(seed, i);
    wb_scope_sync(WB_BLOCK);
}

WB_DEVICE_FN bool words_match(kernel_args k, size_t offset, size_t words, uint64_t seed)
{
    bool match = true;
    for (size_t i = k.lane; i < words; i += k.lanes)
        match &= words_at(k, offset)[i] == pattern(seed, i);
    wb_scope_sync(WB_BLOCK);
    return match;
}

#ifdef __cplusplus
}
#endif

#endif
