/* The credit protocol of lib/moe/rings, for one dispatch or one combine. Ranks 1 and 2 are a node
 * whose relay for rank 0 is rank 1, and rank 0 is their relay in turn. Each rank has one warp,
 * and the first TWINS ranks a second, that draw its tasks in order. Spin reports a deadlock as an invalid end state.
 *
 * Every rank sends, since tasks that serve different senders on one warp are what could deadlock.
 * Waits have no deadline here: they must all end by themselves. */

#ifndef DEPTH
#define DEPTH 2
#endif
#ifndef ITEMS /* chunks of a dispatch, or tokens of a combine */
#define ITEMS 4
#endif
#ifndef TWINS
#define TWINS 0
#endif
#define RANKS 3

/* Marks hold the item's number + 1. */
#define CELL(ring, item) ((ring) * DEPTH + (item) % DEPTH)
byte next_task[RANKS];

bool cells_hold_what_was_marked = true;
#define write(cells, ring, item) cells[CELL(ring, item)] = (item) + 1
#define read(cells, ring, item) \
    cells_hold_what_was_marked = cells[CELL(ring, item)] == (item) + 1; \
    assert(cells_hold_what_was_marked)
#define SHOWS(marks, ring, item) (marks[CELL(ring, item)] > (item))
#define HAS_ROOM(marks, ring, item) ((item) < DEPTH || SHOWS(marks, ring, (item) - DEPTH))

#ifndef COMBINE
/* ---- A dispatch. Rings are named by their sender. Rank 0's tokens are put to rank 1, and those
 * of ranks 1 and 2 to rank 0. */

#ifdef FAULT_LAGS_A_WHOLE_RING
#define LAG(quarters) (DEPTH * (quarters) / 2)
#else
#define LAG(quarters) (DEPTH * (quarters) / 4)
#endif

byte stage[RANKS * DEPTH], inbox[RANKS * DEPTH];
byte staged[RANKS * DEPTH], signal[RANKS * DEPTH], credit[RANKS * DEPTH];
byte passed_on[DEPTH], taken[RANKS * RANKS * DEPTH];
#define READER(reader, sender) ((reader) * RANKS + (sender))
#define MATE(rank) ((rank) == 0 -> 0 : 3 - (rank))

inline stage_chunk() {
    atomic {
        HAS_ROOM(taken, READER(rank, rank), item) && HAS_ROOM(taken, READER(MATE(rank), rank), item);
        write(stage, rank, item);
        write(staged, rank, item)
    }
    atomic {
#ifndef FAULT_PUTS_WITHOUT_CREDIT
        HAS_ROOM(credit, rank, item);
#endif
        write(inbox, rank, item);
        write(signal, rank, item)
    }
}

inline deliver_chunk(sender) {
    atomic {
        if
        :: (rank == 0) == (sender == 0) && SHOWS(staged, sender, item) ->
            read(stage, sender, item);
            write(taken, READER(rank, sender), item)
        :: rank != 0 && sender == 0 && SHOWS(passed_on, 0, item) ->
            read(inbox, 0, item);
            write(taken, READER(rank, 0), item)
        :: rank == 0 && sender != 0 && SHOWS(signal, sender, item) ->
            read(inbox, sender, item);
            write(credit, sender, item)
        fi
    }
}

inline free_chunk() {
    atomic {
#ifdef FAULT_RELAY_CREDITS_ALONE
        SHOWS(taken, READER(1, 0), item);
#else
        SHOWS(taken, READER(1, 0), item) && SHOWS(taken, READER(2, 0), item);
#endif
        write(credit, 0, item)
    }
}

/* A step: stage, pass on, deliver from each rank, free. Only rank 1 has the second and the last. */
#define TASKS 6
#define LAG_OF(task) ((task) == 0 -> 0 : ((task) == 1 -> LAG(1) : ((task) == 5 -> LAG(3) : LAG(2))))
#define IS_EMPTY(task) (((task) == 1 || (task) == 5) && rank != 1)

inline run_task() {
    if
    :: task == 0 -> stage_chunk()
    :: task == 1 -> atomic { SHOWS(signal, 0, item); write(passed_on, 0, item) }
    :: task == 5 -> free_chunk()
    :: else -> deliver_chunk(task - 2)
    fi
}

#else
/* ---- A combine. Each rank has a row for every token. Rank 2 gives those of rank 0's to the relay;
 * all other rows go straight to the token's rank. */

#ifdef FAULT_LAGS_A_WHOLE_RING
#define HOME_LAG (DEPTH + 1)
#else
#define HOME_LAG (DEPTH / 2)
#endif

#define RING(supplier, home) ((supplier) * RANKS + (home))
byte ring[RANKS * RANKS * DEPTH], filled[RANKS * RANKS * DEPTH], taken[RANKS * RANKS * DEPTH];

inline give(home) {
    atomic {
        HAS_ROOM(taken, RING(rank, home), item);
        write(ring, RING(rank, home), item);
        write(filled, RING(rank, home), item)
    }
}

inline take(supplier, home) {
    read(ring, RING(supplier, home), item);
    write(taken, RING(supplier, home), item)
}

inline relay_token() {
    atomic {
#ifndef FAULT_PUTS_WITHOUT_CREDIT
        HAS_ROOM(taken, RING(1, 0), item) &&
#endif
        SHOWS(filled, RING(2, 0), item);
        take(2, 0);
        write(ring, RING(1, 0), item);
        write(filled, RING(1, 0), item)
    }
}

inline sum_token() {
    atomic {
        if
        :: rank == 0 && SHOWS(filled, RING(1, 0), item) -> take(1, 0)
        :: rank != 0 && SHOWS(filled, RING(0, rank), item) &&
           SHOWS(filled, RING(3 - rank, rank), item) ->
            take(0, rank);
            take(3 - rank, rank)
        fi
    }
}

/* A step has a task for each rank's token. */
#define TASKS RANKS
#define RELAYS(task) (rank == 1 && (task) == 0)
#define LAG_OF(task) ((task) == rank -> HOME_LAG : (RELAYS(task) -> HOME_LAG / 2 : 0))
#define IS_EMPTY(task) false

inline run_task() {
    if
    :: task == rank -> sum_token()
    :: RELAYS(task) -> relay_token()
    :: else -> give(task)
    fi
}
#endif

#define STEPS (ITEMS + DEPTH + 1)

active [RANKS + TWINS] proctype warp()
{
    byte rank = _pid % RANKS, task, item;
    do
    :: atomic {
       d_step { /* draws until it has a task with work */
        item = ITEMS;
        do
        :: item >= ITEMS && next_task[rank] < STEPS * TASKS ->
#ifdef FAULT_DELIVERS_BEFORE_STAGING
            task = TASKS - 1 - next_task[rank] % TASKS;
#else
            task = next_task[rank] % TASKS;
#endif
            item = (IS_EMPTY(task) || next_task[rank] / TASKS < LAG_OF(task)
                    -> ITEMS : next_task[rank] / TASKS - LAG_OF(task));
            next_task[rank]++
        :: else -> break
        od;
        skip
       }
       if
       :: item < ITEMS
       :: else -> task = 0; item = 0; break
       fi
       }
       run_task()
    od
}
