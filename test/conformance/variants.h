/* The routes, engines and adapters on which the scenarios run. */
#ifndef WB_TEST_VARIANTS_H
#define WB_TEST_VARIANTS_H

#include "conformance/scenario.h"

typedef struct variant {
    const char *name;
    const char *engine;
    const char *setting;
    const char *only; /* a pattern for the scenarios that it can affect; NULL: all */
    bool processes;
    bool gigabytes; /* also runs the scenarios that move them */
    bool cpu_only;  /* nothing in it depends on GPU memory */

    bool picky; /* on the provider of that name */
    bool model;
    bool two_adapters;
    bool host_queues; /* the profile leaves no way to put queues in GPU memory */
    bool in_order;    /* the model neither delays nor reorders */
    model_profile profile;
    int odd_ranks_mtu;
    model_placement odd_ranks_placement;
    unsigned unmappable_doorbells;
} variant;

static inline bool uses_engine(const variant *on, const char *engine)
{
    return on->engine && strcmp(on->engine, engine) == 0;
}

/* Ended by one without a name. */
extern const variant variants[];

/* One variant on one kind of rank. */
typedef struct pass {
    const variant *variant;
    bool gpu, cpu_doorbells;
    char name[96];
} pass;

/* Runs the scenarios that match `pattern` in a child process, and returns whether all passed. */
bool pass_succeeds(pass which, const char *pattern);

/* `conformance --hardware`. With `model`, the same on the model adapter. `pattern` may be NULL.
 * Returns the exit status. */
int hardware_main(bool model, const char *pattern);
int hardware_fabric_main(const char *pattern);

#endif
