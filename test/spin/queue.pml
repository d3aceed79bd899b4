/* The send queue of device/impl/queue.h and completion.h, scaled down. The top of queue.h explains
 * the terms and lists the invariants. A step is one access to shared memory, or one successful
 * poll, with the private work around it. Memory is sequentially consistent. check.sh runs the
 * model, and plants each FAULT_ in turn.
 *
 * A polling loop is a guard that blocks, so every run is finite, and "in the end" is a claim about
 * the states in which nothing can move. */

#define POSTERS 3
#ifndef DEPTH
#define DEPTH 4
#endif
#ifndef SEGMENT
#define SEGMENT 2 /* at least the longest post, as no post may hold two boundaries */
#endif
#ifndef LONGER
#define LONGER 2 /* a post has one slot, or this many: a put and its signal, or a list */
#endif
#ifndef SLOTS
#define SLOTS 12 /* reserved in one run, at most */
#endif

/* Indices have 8 bits here instead of 32, and wrap early as the real ones do. The CQE's counter
 * wraps after two laps, as its 16 bits do on the deepest ring. */
#define FIRST_INDEX (256 - 2 * DEPTH)
#define WRAP(x) ((x) & 255)
#define SIGNED(x) (WRAP((x) + 128) - 128)
#define CQE_WRAP(x) ((x) & (2 * DEPTH - 1))
#define SLOT(i) ((i) & (DEPTH - 1))

byte next = FIRST_INDEX, pending; /* the cursor */
byte known = FIRST_INDEX;
bit ready[DEPTH];
#define HEAD WRAP(next - pending)

byte wqe[DEPTH] = FIRST_INDEX - 1; /* the index last written to each slot */
bit signalled[DEPTH];
byte dbrec = FIRST_INDEX;
byte completed = FIRST_INDEX; /* posters see only CQE_COUNTER */
#define CQE_COUNTER CQE_WRAP(completed - 1)

byte calling; /* a bit for each poster that is inside a call */
bool closed;  /* no more calls begin */
hidden byte i;

/* Spin reports an assertion by its text, so each property is a variable. */
hidden byte only_written_slots_are_rung, dbrec_only_rises, every_post_is_rung;
hidden byte only_completed_slots_are_reused, known_is_complete;
#define REQUIRE(property, condition) property = (condition); assert(property)

#define TO_BOUNDARY ((0 - index) & (SEGMENT - 1))
#define ON_BOUNDARY(x) (((x) & (SEGMENT - 1)) == 0)
#define ROOM(done) (WRAP(index + count - (done)) <= DEPTH)
#define FITS(slots) (WRAP(next + (slots) - completed) <= DEPTH)
#define IN_FLIGHT CQE_WRAP(index - 1 - CQE_COUNTER)

/* The code decides whether to read the CQE from a head that it loaded earlier. The model may use
 * the present head: it only rises, so it allows whatever an older one allows. */
#define AHEAD WRAP(index + count - HEAD)
#ifdef FAULT_READS_CQE_FROM_AFAR
#define READS_CQE true
#else
#define READS_CQE (AHEAD == count || (AHEAD <= DEPTH && TO_BOUNDARY < count))
#endif

#ifdef FAULT_IGNORES_READY_BITS
#define READY(x) true
#else
#define READY(x) (ready[SLOT(x)] == (((x) & DEPTH) == 0))
#endif

#define PAST(x) SIGNED(HEAD - (x))
#define QUEUE_COMPLETED(x) (SIGNED(known - (x)) > 0 || PAST(x) > DEPTH || \
                            (PAST(x) > 0 && CQE_WRAP((x) - 1 - CQE_COUNTER) >= DEPTH))

/* Posters are alike, so letting only the first free one begin a call loses no behaviour. */
#define ME (1 << _pid)
#define MAY_BEGIN(slots) (stage == OUTSIDE && !closed && (calling & (ME - 1)) == ME - 1 && \
                          WRAP(next - FIRST_INDEX) + (slots) <= SLOTS)

/* What a poster does next. Naming it, rather than nesting loops, lets a step end in a branch, and
 * that saves most of the states. For the same reason, variables are zeroed after their last use. */
mtype = { OUTSIDE, WAIT_FOR_ROOM, SHARE_ROOM, PUBLISH, WAIT_FOR_HEAD, SCAN, RING,  HAND_OVER,
          AWAIT_FLUSH, SHARE_FLUSH };

inline reserve(slots)
{
    calling = calling | ME;
    index = next;
    count = slots;
    idle = pending == 0;
    next = WRAP(next + slots);
    pending = pending + slots;
    stage = WAIT_FOR_ROOM
}

/* Room is checked here, at the earliest moment that the WQEs could be written. */
inline take_room()
{
    REQUIRE(only_completed_slots_are_reused, ROOM(completed));
    stage = PUBLISH
}

/* The code writes `known` with a plain store, so a slow poster can take it backwards. */
inline store_known(value)
{
    known = value;
    REQUIRE(known_is_complete, SIGNED(completed - known) >= 0)
}

inline leave()
{
    calling = calling & ~ME;
    index = 0;
    flushing = false;
    stage = OUTSIDE
}

inline end_publish()
{
    from = 0;
    to = 0;
    idle = false;
    beyond = 0;
    if
    :: flushing -> stage = AWAIT_FLUSH
    :: else -> leave()
    fi
}

/* The WQEs appear with the first flip, the latest that they could be written. */
inline flip_ready_bit()
{
    if
    :: nth == 0 ->
       for (i : 0 .. count - 1) {
           wqe[SLOT(index + i)] = WRAP(index + i);
           signalled[SLOT(index + i)] = i + 1 == count
       }
    :: else
    fi;
    ready[SLOT(index + nth)] = !ready[SLOT(index + nth)];
    nth++
}

inline lead_or_follow()
{
    if
    :: idle -> from = index; to = WRAP(index + count); stage = RING
    :: !idle && TO_BOUNDARY < count -> from = WRAP(index + TO_BOUNDARY); to = from; stage = WAIT_FOR_HEAD
    :: else -> end_publish() /* a follower: a leader will ring this post */
    fi;
    index = (flushing -> index : 0);
    count = 0;
    nth = 0
}

/* Moves `to` past the ready run that begins there. */
inline scan()
{
    to = WRAP(to + 1);
    do
    :: !ON_BOUNDARY(to) && READY(to) -> to = WRAP(to + 1)
    :: else -> break
    od
}

/* An idle poster's first scan may go on into the next segment. The code does not cross with
 * `save_registers`, so the model may do either. */
#ifdef FAULT_CROSSES_ON_ONE_SEGMENT
#define MAY_CROSS idle
#else
#define MAY_CROSS (idle && DEPTH > SEGMENT)
#endif
#define NEXT_BOUNDARY WRAP((to | (SEGMENT - 1)) + 1)

/* The next segment's bits are a load of their own. It is issued second, but no fence orders the two,
 * so the model lets it be the older one. */
inline look_beyond()
{
    seen = to;
    to = NEXT_BOUNDARY;
    beyond = to;
    scan();
    beyond = WRAP(to - beyond);
    to = seen;
    seen = 0
}

inline scan_and_cross()
{
    scan();
    if
    :: MAY_CROSS && ON_BOUNDARY(to) && beyond -> to = WRAP(to + beyond)
    :: MAY_CROSS && ON_BOUNDARY(to) && !beyond && READY(to) -> scan()
    :: else
    fi;
    beyond = 0
}

inline look_ahead(crossing)
{
    idle = idle && crossing;
    seen = to;
    scan_and_cross();
    idle = false;
    found = WRAP(to - seen);
    to = seen;
    seen = 0
}

/* The holder of a boundary may scan its segment once the previous lap of it has been rung. */
#ifdef FAULT_SCANS_FROM_AFAR
#define NEAR true
#else
#define NEAR (WRAP(from - HEAD) <= DEPTH - SEGMENT)
#endif

/* The dbrec stands for the UAR too: a consumer may act on the dbrec alone, and the same leader
 * writes both before it hands over. */
inline ring()
{
    REQUIRE(dbrec_only_rises, SIGNED(to - dbrec) > 0);
    for (i : 0 .. SIGNED(to - dbrec) - 1) {
        REQUIRE(only_written_slots_are_rung, wqe[SLOT(dbrec + i)] == WRAP(dbrec + i))
    };
    dbrec = to
}

inline hand_over()
{
    pending = pending - WRAP(to - from)
}

#ifdef FAULT_LEAVES_WITHOUT_RECHECK
#define LEADS_ON false
#else
#define LEADS_ON (pending != 0 && !ON_BOUNDARY(to))
#endif

inline lead_on_or_stop(more)
{
    if
    :: more -> from = to; to = WRAP(to + found); stage = (found -> RING : SCAN)
    :: else -> end_publish()
    fi;
    found = 0
}

active [POSTERS] proctype poster()
{
    mtype stage = OUTSIDE;
    byte index, count, seen, nth, from, to, found, beyond;
    bool idle, flushing;
end:
    do
    /* wbi_queue_reserve, wbi_queue_ensure_room and wbi_queue_wait_for_room. Coalesced lanes are one
     * poster, or several if they split up. */
    :: d_step { MAY_BEGIN(1) -> reserve(1) }
    :: d_step { MAY_BEGIN(LONGER) -> reserve(LONGER) }
    /* `known` is first read beside the add, when it may have been as high as `completed`. */
    :: d_step { MAY_BEGIN(1) && FITS(1) -> reserve(1); take_room() }
    :: d_step { MAY_BEGIN(LONGER) && FITS(LONGER) -> reserve(LONGER); take_room() }
#ifdef FAULT_SKIPS_WAIT_FOR_ROOM
    :: d_step { stage == WAIT_FOR_ROOM -> take_room() }
#endif
    :: d_step { stage == WAIT_FOR_ROOM && ROOM(known) -> take_room() }
    :: d_step { stage == WAIT_FOR_ROOM && READS_CQE && IN_FLIGHT <= DEPTH - count ->
                seen = WRAP(index - IN_FLIGHT); stage = SHARE_ROOM }
    :: d_step { stage == SHARE_ROOM -> store_known(seen); seen = 0; take_room() }

    /* wbi_queue_publish */
    :: d_step { stage == PUBLISH -> flip_ready_bit();
                if
                :: nth == count -> lead_or_follow()
                :: else
                fi }

    /* wbi_queue_await_run and wbi_queue_ring_run. */
    :: d_step { stage == WAIT_FOR_HEAD && NEAR && to == from && READY(to) -> scan(); skip }
    :: d_step { stage == WAIT_FOR_HEAD && HEAD == from -> stage = (to == from -> SCAN : RING) }
#ifndef FAULT_WAITS_FOR_A_HEAD_THAT_HAS_PASSED
    :: d_step { stage == WAIT_FOR_HEAD && WRAP(from - HEAD) > 2 * DEPTH -> end_publish() }
#endif
    :: d_step { stage == SCAN && READY(to) -> scan(); idle = false; beyond = 0; stage = RING }
    :: d_step { stage == SCAN && MAY_CROSS && READY(to) -> scan_and_cross(); idle = false; stage = RING }
#ifdef FAULT_HANDS_OVER_BEFORE_RINGING
    :: d_step { stage == RING -> hand_over(); seen = LEADS_ON; stage = HAND_OVER }
    :: d_step { stage == HAND_OVER -> ring(); lead_on_or_stop(seen) }
#else
    :: d_step { stage == RING -> ring(); stage = HAND_OVER }
    /* No fence orders the load of the ready bits and the subtraction, so either may come first. */
    :: d_step { stage == HAND_OVER && found == 0 && !ON_BOUNDARY(to) && READY(to) -> look_ahead(false) }
    :: d_step { stage == HAND_OVER && MAY_CROSS && !ON_BOUNDARY(to) && READY(to) -> look_ahead(true) }
    :: d_step { stage == HAND_OVER && MAY_CROSS && !beyond && !ON_BOUNDARY(to) &&
                READY(NEXT_BOUNDARY) -> look_beyond() }
    :: d_step { stage == HAND_OVER -> hand_over(); lead_on_or_stop(LEADS_ON) }
#endif

#ifdef FLUSHES
    /* wbi_queue_reserve_with_room: its compare-and-swap succeeds only on the cursor that it tested,
     * or else it reserves like any poster. Then the rest of wbi_queued_flush. */
    :: d_step { MAY_BEGIN(1) && QUEUE_COMPLETED(next - DEPTH) ->
                reserve(1); flushing = true; take_room() }
    :: d_step { MAY_BEGIN(1) -> reserve(1); flushing = true }
    :: d_step { stage == AWAIT_FLUSH && QUEUE_COMPLETED(index) -> stage = SHARE_FLUSH }
    :: d_step { stage == SHARE_FLUSH -> store_known(WRAP(index + 1)); leave() }
#endif
    od
}

/* The CQE moves only at a WQE that asks for it, and only once that one has been rung. */
#define NEXT_POST (signalled[SLOT(completed)] -> 1 : 2)
active proctype adapter()
{
end:
    do
    :: d_step { SIGNED(dbrec - completed) >= NEXT_POST -> completed = WRAP(completed + NEXT_POST) }
    od
}

active proctype observer()
{
    /* Calls may stop at any moment, so no post can count on a later one to ring it. */
    closed = true;
    timeout;
    REQUIRE(every_post_is_rung, calling == 0 && dbrec == next && completed == next)
}
