/* A libfabric provider that takes every liberty the manual allows an adapter, and demands every
 * mode the engine claims to follow. The real tcp provider carries its data. Ranks are threads. */
#ifndef WB_TEST_PICKY_H
#define WB_TEST_PICKY_H

#include "support/world.h"

/* Its adapters are picky0, picky1 and so on. */
#define PICKY_NAME "picky"

/* Of all ranks of the latest world. */
typedef struct picky_counters {
    uint64_t sends, writes, reads, written_bytes;
    uint64_t sends_that_overtook, rma_that_overtook, completions_that_overtook;
    uint64_t refusals; /* -FI_EAGAIN, for no reason */
    uint64_t held;     /* pieces of operations */
    uint64_t receipts; /* packets that efa would send back, to confirm a message's delivery */
    uint64_t writing_adapters;
    uint64_t open_objects;
} picky_counters;

typedef enum picky_operation { PICKY_SEND = 1, PICKY_WRITE, PICKY_READ } picky_operation;

/* What goes wrong on one rank. Those before `fail_registrations` concern what it sends to `peer`.
 */
typedef struct picky_faults {
    int peer;
    bool hold;                 /* nothing leaves, and nothing completes */
    bool hold_writes;          /* their data alone, and not a completion that comes early */
    picky_operation fail_next; /* in its completion */
    bool fail_at_once;         /* or in the call that posts it */
    int error;                 /* of that failure, as a positive FI_E...; 0 is FI_EIO */
    size_t (*bend_next)(char *message, size_t bytes); /* returns the new length, at most the old */
    bool fail_registrations;
    /* One failure each, with `error`: of a call that posts a receive, of a receive, and of a call
     * that reads completions. */
    bool refuse_a_receive, fail_a_receive, fail_a_poll;
    int first_adapter; /* the rank's adapters before this one stay as they are */
} picky_faults;

/* What a failed completion's provider-specific number stands for. */
#define PICKY_OWN_WORDS "the picky adapter's own words"

typedef enum picky_model { PICKY_PLAIN, PICKY_EFA, PICKY_CXI, PICKY_VERBS } picky_model;

/* The real provider, release and host that it imitates. picky_models.c has what each one does. */
typedef struct picky_site {
    picky_model model;
    int major, minor;   /* of libfabric; 0 is the installed one */
    int adapters;       /* 0 is two */
    int most_endpoints; /* that a rank can enable; 0 is any number */
    bool lacks_cudart, lacks_gdrcopy, lacks_gpudirect;
    bool second_adapter_lacks_address; /* but for a link-local one */
    /* A write that has completed stays on the target's bus until a later read pushes it on. */
    bool writes_linger;
    bool monitor_runs; /* libfabric's default one, for another library's domain */
    int enable_error;  /* what fi_enable gives, as a positive FI_E... */
} picky_site;

/* For the next world alone. */
void picky_imitate(picky_site site);

/* world_run with this provider in place of libfabric's own. A rule that the engine breaks, and an
 * object that it leaves open, are failures too. */
world_outcome picky_world_run(const world *setup, uint64_t seed,
                              void (*rank_main)(world_rank *rank));

/* The calling thread's rank gets libfabric's own providers. */
void picky_hide(void);

/* Of the endpoints that the calling thread enables next, the nth fails if bit n is set. */
void picky_refuse_endpoints(unsigned bits);

/* Replaces the rank's faults. Its engine must not be paused. */
void picky_set_faults(world_rank *rank, picky_faults faults);

picky_counters picky_read_counters(void);

/* Whether the latest world gave libfabric a memory monitor, and whether that lets the whole pages
 * of a range be cached now. */
bool picky_has_monitor(void);
bool picky_may_cache(const void *memory, size_t bytes);

/* The memory that any rank last sent a message from. */
const void *picky_latest_message(void);

#endif
