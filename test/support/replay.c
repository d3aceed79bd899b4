#include "support/replay.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

/* SplitMix64. */
static uint64_t draw(reference *ref)
{
    uint64_t mixed = ref->random += 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9u;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebu;
    return mixed ^ mixed >> 31;
}

static uint32_t below(reference *ref, uint32_t limit)
{
    return (uint32_t)((draw(ref) >> 32) * limit >> 32);
}

/* Calls that block are rare, so that queues fill. */
static step_kind draw_kind(reference *ref)
{
    static const uint8_t shares[] = {60, 36, 20, 20, 36, 16, 16, 24, 3, 20, 4, 1}; /* of 256 */
    uint32_t kind = 0;
    for (uint32_t dice = below(ref, 256); dice >= shares[kind]; kind++)
        dice -= shares[kind];
    return (step_kind)kind;
}

static uint32_t cell_at(size_t array, uint32_t column, uint32_t at)
{
    return (uint32_t)array + (column * STEPS + at) * CELL;
}

static void aim_transfer(reference *ref, step *s, uint32_t rank, uint32_t thread, uint32_t at)
{
    const uint32_t column = rank * THREADS + thread, flushed = ref->flushed[rank][thread][s->peer];
    s->bytes = below(ref, CELL + 1);
    const uint32_t room = CELL - s->bytes + 1, skew = below(ref, room);
    s->remote = cell_at(offsetof(image, landed), column, at) + skew;
    s->local =
        cell_at(s->kind == GET ? offsetof(image, fetched) : offsetof(layout, sources), thread, at) +
        below(ref, room);
    if (s->kind == GET) /* the table, or what a flush has made visible */
        s->remote = flushed && below(ref, 2)
                        ? cell_at(offsetof(image, landed), column, below(ref, flushed)) + skew
                        : (uint32_t)offsetof(image, table) + below(ref, TABLE - CELL);
    if (s->kind == PUT_WORD || s->kind == PUT_THEN_WORD) {
        s->word_bytes = below(ref, 2) ? 4 : 8;
        s->word = (s->remote + s->bytes / 2 - (skew == CELL)) / s->word_bytes * s->word_bytes;
    }
}

static step draw_step(reference *ref, uint32_t rank, uint32_t thread, uint32_t at)
{
    step s = {.data = draw(ref)};
    s.kind = (uint8_t)draw_kind(ref);
    /* Seldom itself, since a rank is always mapped to itself. */
    s.peer = (uint8_t)(below(ref, 64) ? (rank + 1 + below(ref, RANKS - 1)) % RANKS : rank);
    s.channel = (uint8_t)((thread + s.peer) % CHANNELS); /* threads 0 and 2 share their queues */
    const uint32_t route = ref->queued[rank][s.peer], word = below(ref, WORDS);
    if (s.kind <= GET)
        aim_transfer(ref, &s, rank, thread, at);
    if (s.kind == ADD64)
        s.word = (uint32_t)offsetof(image, sums64) + (route * WORDS + word) * 8;
    if (s.kind == ADD32)
        s.word = (uint32_t)offsetof(image, sums32) + (route * WORDS + word) * 8 + word % 2 * 4;
    if (s.kind == ADD32 || s.kind == ADD64)
        s.channel = (uint8_t)below(ref, CHANNELS);
    if ((s.kind == SIGNAL || s.kind == PUT_SIGNAL) && below(ref, 4) == 0) {
        s.signal = TALLY;
        s.adds = true;
        s.amount = 1 + below(ref, UINT32_MAX);
    } else if (s.kind == SIGNAL || s.kind == PUT_SIGNAL) {
        s.signal = (uint8_t)(rank * THREADS + thread);
        s.adds = (rank + thread) % 2;
        s.amount =
            ref->epoch * STEPS + at + 1 - (s.adds ? ref->images[s.peer].signals[s.signal] : 0);
    } else if (s.kind == WAIT || s.kind == TEST) {
        /* Only for what the replay has already sent, so waits form no cycle. */
        s.signal = (uint8_t)(s.peer * THREADS + thread);
        s.amount = s.kind == WAIT ? ref->images[rank].signals[s.signal] : 0;
    }
    for (uint32_t peer = 0; peer < RANKS; peer++)
        if (s.kind == FLUSH_ALL || (s.kind == FLUSH && peer == s.peer))
            ref->flushed[rank][thread][peer] = at;
    return s;
}

/* What a step means, with nothing in flight and without the library. */
static void replay(const step *s, image *own, image *peer)
{
    uint8_t *far = (uint8_t *)peer;
    const uint64_t word = ~s->data;
    if (s->kind == PUT || s->kind == PUT_SIGNAL || s->kind == PUT_THEN_WORD)
        for (uint32_t i = 0; i < s->bytes; i++)
            far[s->remote + i] = PAYLOAD_BYTE(s->data, i);
    if (s->word_bytes)
        memcpy(far + s->word, &word, s->word_bytes);
    if (s->kind == GET)
        memcpy((uint8_t *)own + s->local, far + s->remote, s->bytes);
    if (s->kind == ADD32)
        *(uint32_t *)(far + s->word) += (uint32_t)s->data;
    if (s->kind == ADD64)
        *(uint64_t *)(far + s->word) += s->data;
    if (s->kind == SIGNAL || s->kind == PUT_SIGNAL)
        peer->signals[s->signal] = s->amount + (s->adds ? peer->signals[s->signal] : 0);
}

void replay_start(reference *ref, uint64_t seed)
{
    memset(ref, 0, sizeof *ref);
    ref->random = seed;
    for (int i = 0; i < RANKS * TABLE; i++)
        ref->images[i / TABLE].table[i % TABLE] = (uint8_t)draw(ref);
}

uint64_t replay_epoch(reference *ref, uint32_t me)
{
    uint64_t calls = 0;
    memset(ref->flushed, 0, sizeof ref->flushed);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        uint64_t resets = draw(ref);
        resets &= draw(ref);
        for (uint32_t i = 0; i < SIGNALS; i++)
            if (resets >> i & 1)
                ref->images[rank].signals[i] = 0;
        if (rank == me)
            ref->work.resets = resets;
    }
    for (uint32_t at = 0; at < STEPS; at++) {
        for (uint32_t column = 0; column < RANKS * THREADS; column++) {
            const uint32_t rank = column / THREADS, thread = column % THREADS;
            const step s = draw_step(ref, rank, thread, at);
            replay(&s, &ref->images[rank], &ref->images[s.peer]);
            calls += s.kind == PUT_THEN_WORD ? 2 : 1;
            if (rank == me)
                ref->work.scripts[thread][at] = s;
        }
    }
    return calls;
}
