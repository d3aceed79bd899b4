/* When payload becomes visible. It can be held in two places: on a QP's wire, although already
 * acknowledged (rules 20 and 22), and in the target adapter, until that is flushed (rule 23). */
#include <stdlib.h>
#include <string.h>

#include "nic.h"

enum {
    MAX_WIRE_BYTES = 64 << 10,
    MAX_UNFLUSHED_BYTES = 4 << 20, /* of a longer payload only the head is held, to save copying */
    MAX_LIST_BYTES = 64 << 20,
    MAX_LIST_COUNT = 256,
    HOLD_ODDS = 4,
    RELAXED_HOLD_ODDS = 2,
    SPLIT_ODDS = 4,
    /* A long hold outlasts a signal's trip on another QP. It counts time, for a waiter on a GPU,
     * and sweeps, which give way to a waiter that has lost its core. */
    LONG_HOLD_NS = 100 * 1000,
    LONG_HOLD_SWEEPS = 32,
    LONG_FLAG_HOLD_ODDS = 2,
};

struct nic_held_write {
    nic_held_write *next;
    nic_write write;           /* its bytes are `data` */
    uint64_t captured_in, due; /* sweeps */
    uint64_t due_ns;
    uint8_t data[];
};

static nic_write piece_of(nic_write write, uint64_t offset, uint64_t bytes)
{
    write.destination = nic_slice(write.destination, offset, bytes);
    write.source = nic_slice(write.source, offset, bytes);
    if (write.bytes)
        write.bytes += offset;
    return write;
}

static nic_held_write *capture(nic_write write)
{
    nic_held_write *held = nic_allocate(sizeof *held + write.destination.bytes);
    if (write.bytes)
        memcpy(held->data, write.bytes, write.destination.bytes);
    else
        nic_memory_read(held->data, write.source);
    held->write = write;
    held->write.bytes = held->data;
    held->captured_in = nic.sweep;
    return held;
}

static void append(nic_held_list *list, nic_held_write *held)
{
    held->next = NULL;
    *(list->first ? &list->last->next : &list->first) = held;
    list->last = held;
    list->count++;
    list->bytes += held->write.destination.bytes;
}

static nic_held_write *take_first(nic_held_list *list)
{
    nic_held_write *held = list->first;
    list->first = held->next;
    list->count--;
    list->bytes -= held->write.destination.bytes;
    return held;
}

static bool is_overfull(const nic_held_list *list)
{
    return list->first && (list->count > MAX_LIST_COUNT || list->bytes > MAX_LIST_BYTES);
}

static void land(nic_held_write *held)
{
    if (held->captured_in == nic.sweep)
        nic_memory_sync(); /* its data may still be on the way from the GPU */
    if (!nic.discard)
        nic_memory_write(held->write.destination, held->data);
    free(held);
}

/* A read pushes earlier writes only along its own path, so one of host memory misses the GPU's. */
void nic_flush_by_reading(nic_adapter *adapter, nic_span memory)
{
    nic_held_list all = adapter->unflushed;
    adapter->unflushed = (nic_held_list){0};
    while (all.first) {
        nic_held_write *held = take_first(&all);
        if (memory.on_gpu || !held->write.destination.on_gpu)
            land(held);
        else
            append(&adapter->unflushed, held);
    }
}

/* Accesses to the same bytes keep their order even where nothing else does. Other payload stays
 * held, or a reused result slot would stand in for a missing DUMP. */
void nic_flush_overlapping(nic_adapter *adapter, nic_span memory)
{
    size_t count = 0;
    nic_span spans[MAX_LIST_COUNT];
    bool lands[MAX_LIST_COUNT], any = false;
    for (const nic_held_write *held = adapter->unflushed.first; held; held = held->next) {
        spans[count] = held->write.destination;
        lands[count] = nic_overlap(spans[count], memory);
        any |= lands[count++];
    }
    if (!any)
        return;
    for (size_t later = count; later-- > 0;)
        for (size_t earlier = 0; lands[later] && earlier < later; earlier++)
            lands[earlier] |= nic_overlap(spans[earlier], spans[later]);
    nic_held_list all = adapter->unflushed;
    adapter->unflushed = (nic_held_list){0};
    for (size_t i = 0; i < count && all.first; i++) {
        if (lands[i])
            land(take_first(&all));
        else
            append(&adapter->unflushed, take_first(&all));
    }
}

static bool waits_for_flush(const nic_write *write)
{
    return write->is_payload && write->target->profile.unordered_gpu_writes;
}

static void arrive(nic_held_write *held)
{
    nic_adapter *target = held->write.target;
    if (waits_for_flush(&held->write)) {
        append(&target->unflushed, held);
        while (is_overfull(&target->unflushed))
            land(take_first(&target->unflushed));
    } else {
        nic_flush_overlapping(target, held->write.destination);
        land(held);
    }
}

static void arrive_now(nic_write write)
{
    if (waits_for_flush(&write)) {
        uint64_t bytes = write.destination.bytes;
        uint64_t head = bytes < MAX_UNFLUSHED_BYTES ? bytes : MAX_UNFLUSHED_BYTES;
        arrive(capture(piece_of(write, 0, head)));
        if (head == bytes)
            return;
        write = piece_of(write, head, bytes - head);
    }
    nic_flush_overlapping(write.target, write.destination);
    if (write.bytes)
        nic_memory_write(write.destination, write.bytes);
    else
        nic_memory_copy(write.destination, write.source);
}

void nic_land_earlier_writes(nic_qp *qp, bool may_pass_relaxed)
{
    nic_held_list *wire = &qp->sq.on_the_wire;
    size_t position = 0, must_land = 0;
    for (const nic_held_write *held = wire->first; held; held = held->next) {
        position++;
        if (!may_pass_relaxed || !held->write.relaxed)
            must_land = position;
    }
    for (; must_land > 0 && wire->first; must_land--)
        arrive(take_first(wire));
}

static bool is_due(const nic_held_write *held)
{
    return held->due <= nic.sweep && (held->due_ns == 0 || held->due_ns <= nic_clock_ns());
}

void nic_land_due_writes(nic_qp *qp)
{
    nic_held_list *wire = &qp->sq.on_the_wire;
    while (wire->first && (is_due(wire->first) || is_overfull(wire)))
        arrive(take_first(wire));
}

void nic_land_writes_into(nic_adapter *adapter, nic_span memory)
{
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        if (qp->sq.on_the_wire.first && qp->sq.on_the_wire.first->write.target == adapter)
            nic_land_earlier_writes(qp, false);
    nic_flush_overlapping(adapter, memory);
}

static void hold_on_the_wire(nic_qp *qp, nic_write write)
{
    nic_held_write *held = capture(write);
    held->due = nic_some_sweeps_later();
    if (write.is_payload || nic_one_in(LONG_FLAG_HOLD_ODDS)) {
        held->due += LONG_HOLD_SWEEPS;
        held->due_ns = nic_clock_ns() + LONG_HOLD_NS + nic_random_below(LONG_HOLD_NS);
    }
    append(&qp->sq.on_the_wire, held);
}

static void send_now(nic_qp *qp, nic_write write)
{
    nic_land_earlier_writes(qp, write.relaxed);
    arrive_now(write);
}

/* Sends all but `kept` bytes, at one end or the other, and returns those. */
static nic_write send_all_but(nic_qp *qp, nic_write write, uint64_t kept)
{
    uint64_t sent = write.destination.bytes - kept;
    bool tail_first = nic_one_in(2);
    send_now(qp, piece_of(write, tail_first ? kept : 0, sent));
    return piece_of(write, tail_first ? 0 : sent, kept);
}

void nic_deliver_write(nic_qp *qp, nic_write write)
{
    uint64_t bytes = write.destination.bytes;
    if (bytes > sizeof(uint64_t) && nic_one_in(SPLIT_ODDS))
        write = send_all_but(qp, write, 1 + nic_random_below(bytes - 1));
    if (!nic_one_in(write.relaxed && write.is_payload ? RELAXED_HOLD_ODDS : HOLD_ODDS))
        send_now(qp, write);
    else if (write.destination.bytes > MAX_WIRE_BYTES)
        hold_on_the_wire(qp, send_all_but(qp, write, MAX_WIRE_BYTES));
    else
        hold_on_the_wire(qp, write);
}

void nic_deliver_read(nic_adapter *requester, nic_span destination, nic_span source)
{
    arrive_now((nic_write){
        .target = requester, .destination = destination, .source = source, .is_payload = true});
}
