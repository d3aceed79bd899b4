/* Random scripts of one-sided calls, and their sequential replay on plain arrays.
 *
 * In an epoch every thread runs a script. Step s writes only cell s of that thread's column, so the
 * replay's final image also says what a signal or a flush promises in the middle of the epoch. */
#ifndef WB_TEST_REPLAY_H
#define WB_TEST_REPLAY_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { RANKS = 4, THREADS = 3, CHANNELS = 2, STEPS = 256, CELL = 64, WORDS = 4, TABLE = 1024 };

/* Of the signals, number `sender * THREADS + thread` says how far that thread has come. Everybody
 * adds to the last. */
enum { SIGNALS = RANKS * THREADS + 1, TALLY = SIGNALS - 1 };

typedef enum step_kind {
    PUT,
    PUT_SIGNAL,
    PUT_THEN_WORD, /* the word overwrites a part of the put */
    PUT_WORD,
    GET,
    ADD32,
    ADD64,
    SIGNAL,
    WAIT,
    TEST,
    FLUSH,
    FLUSH_ALL
} step_kind;

typedef struct step {
    uint64_t data;   /* seeds a put's bytes; the value of a word */
    uint64_t amount; /* sent to a signal, or waited for */
    uint32_t remote, local, word, bytes;
    uint8_t kind, peer, channel, word_bytes, signal, adds;
} step;

/* What is compared after each epoch. */
typedef struct image {
    uint8_t landed[RANKS][THREADS][STEPS][CELL], fetched[THREADS][STEPS][CELL], table[TABLE];
    uint64_t sums64[2][WORDS]; /* apart for each route, since only those adds are atomic */
    uint32_t sums32[2][WORDS][2];
    uint64_t signals[SIGNALS]; /* as wb_test gives them */
} image;

typedef struct plan {
    step scripts[THREADS][STEPS];
    uint64_t resets; /* a bit for each signal */
} plan;

typedef struct layout {
    image actual, expected;
    plan work;
    uint8_t sources[THREADS][STEPS][CELL];
} layout;

#define PAYLOAD_BYTE(data, i) ((uint8_t)(((data) >> (i) % 8 * 8) + (i)))

/* Every rank replays the whole job. */
typedef struct reference {
    image images[RANKS], found;
    plan work;
    uint64_t random, epoch;
    uint8_t queued[RANKS][RANKS];
    uint32_t flushed[RANKS][THREADS][RANKS];
} reference;

/* Fill in ref->queued afterwards. */
void replay_start(reference *ref, uint64_t seed);

/* Leaves rank `me` its part in ref->work. Returns the number of calls in all ranks' scripts. */
uint64_t replay_epoch(reference *ref, uint32_t me);

#ifdef __cplusplus
}
#endif

#endif
