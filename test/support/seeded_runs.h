/* For programs that take `[RUNS [SEED]]`, where run n follows the plan of SEED + n. */
#ifndef WB_TEST_SEEDED_RUNS_H
#define WB_TEST_SEEDED_RUNS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct seeded_runs {
    uint64_t count, first_seed;
} seeded_runs;

static inline uint64_t draw(uint64_t *state, uint64_t bound)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9u;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebu;
    return (mixed ^ mixed >> 31) % bound;
}

static inline bool read_number(const char *text, uint64_t *number)
{
    char *end;
    *number = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end;
}

/* Leaves what the arguments do not give. On bad ones it prints the usage. */
static inline bool read_seeded_runs(int argc, char **argv, seeded_runs *runs)
{
    if (argc <= 3 && (argc <= 1 || read_number(argv[1], &runs->count)) &&
        (argc <= 2 || read_number(argv[2], &runs->first_seed)))
        return true;
    fprintf(stderr, "usage: %s [RUNS [SEED]]\n", argv[0]);
    return false;
}

#endif
