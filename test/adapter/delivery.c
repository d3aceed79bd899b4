/* When payload becomes visible. It can be held in two places: on a QP's wire, although already
 * acknowledged (rules 20 and 22), and in the target adapter, until that is flushed (rule 23). */
#include <stdlib.h>
#include <string.h>

#include "nic.h"

enum {
    WORD_BYTES = 8,
    MAX_WIRE_BYTES = 64 << 10,
    MAX_UNFLUSHED_BYTES = 4 << 20, /* a longer payload lands at once, to save copying it */
    MAX_LIST_BYTES = 64 << 20,
    MAX_LIST_COUNT = 256,
    HOLD_ODDS = 4,
    SPLIT_ODDS = 4,
};

struct nic_held_write {
    nic_held_write *next;
    nic_adapter *target;
    nic_span destination;
    bool relaxed, is_payload;
    uint64_t captured_in, due; /* sweeps */
    uint8_t data[];
};

static nic_held_write *capture(nic_adapter *target, nic_span destination, const nic_span *source,
                               const void *payload)
{
    nic_held_write *write = nic_allocate(sizeof *write + destination.bytes);
    write->target = target;
    write->destination = destination;
    write->captured_in = nic.sweep;
    if (source)
        nic_memory_read(write->data, *source);
    else
        memcpy(write->data, payload, destination.bytes);
    return write;
}

static void append(nic_held_list *list, nic_held_write *write)
{
    write->next = NULL;
    *(list->first ? &list->last->next : &list->first) = write;
    list->last = write;
    list->count++;
    list->bytes += write->destination.bytes;
}

static nic_held_write *take_first(nic_held_list *list)
{
    nic_held_write *write = list->first;
    list->first = write->next;
    list->count--;
    list->bytes -= write->destination.bytes;
    return write;
}

static bool is_overfull(const nic_held_list *list)
{
    return list->first && (list->count > MAX_LIST_COUNT || list->bytes > MAX_LIST_BYTES);
}

static void land(nic_held_write *write)
{
    if (write->captured_in == nic.sweep)
        nic_memory_sync(); /* its data may still be on the way from the GPU */
    if (!nic.discard)
        nic_memory_write(write->destination, write->data);
    free(write);
}

void nic_flush_adapter(nic_adapter *adapter)
{
    while (adapter->unflushed.first)
        land(take_first(&adapter->unflushed));
}

/* Accesses to the same bytes keep their order even where nothing else does. */
void nic_flush_if_overlapping(nic_adapter *adapter, nic_span memory)
{
    for (const nic_held_write *write = adapter->unflushed.first; write; write = write->next) {
        if (nic_overlap(write->destination, memory)) {
            nic_flush_adapter(adapter);
            return;
        }
    }
}

static bool waits_for_flush(const nic_adapter *target, nic_span destination, bool is_payload)
{
    return is_payload && target->profile.unordered_gpu_writes &&
           destination.bytes <= MAX_UNFLUSHED_BYTES;
}

static void hold_until_flush(nic_held_write *write)
{
    nic_held_list *unflushed = &write->target->unflushed;
    append(unflushed, write);
    while (is_overfull(unflushed))
        land(take_first(unflushed));
}

static void arrive(nic_held_write *write)
{
    if (waits_for_flush(write->target, write->destination, write->is_payload)) {
        hold_until_flush(write);
    } else {
        nic_flush_if_overlapping(write->target, write->destination);
        land(write);
    }
}

static void arrive_now(nic_adapter *target, nic_span destination, const nic_span *source,
                       const void *payload, bool is_payload)
{
    if (waits_for_flush(target, destination, is_payload)) {
        hold_until_flush(capture(target, destination, source, payload));
        return;
    }
    nic_flush_if_overlapping(target, destination);
    if (source)
        nic_memory_copy(destination, *source);
    else
        nic_memory_write(destination, payload);
}

void nic_land_earlier_writes(nic_qp *qp, bool may_pass_relaxed)
{
    nic_held_list *wire = &qp->sq.on_the_wire;
    size_t position = 0, must_land = 0;
    for (const nic_held_write *write = wire->first; write; write = write->next) {
        position++;
        if (!may_pass_relaxed || !write->relaxed)
            must_land = position;
    }
    for (; must_land > 0 && wire->first; must_land--)
        arrive(take_first(wire));
}

void nic_land_due_writes(nic_qp *qp)
{
    nic_held_list *wire = &qp->sq.on_the_wire;
    while (wire->first && (wire->first->due <= nic.sweep || is_overfull(wire)))
        arrive(take_first(wire));
}

void nic_land_writes_into(nic_adapter *adapter, nic_span memory)
{
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        if (qp->sq.on_the_wire.first && qp->sq.on_the_wire.first->target == adapter)
            nic_land_earlier_writes(qp, false);
    nic_flush_if_overlapping(adapter, memory);
}

void nic_deliver_write(nic_qp *qp, nic_adapter *target, nic_span destination,
                       const nic_span *source, const void *payload, bool relaxed)
{
    bool is_payload = destination.bytes > WORD_BYTES;
    nic_span head;
    if (source && is_payload && nic_one_in(SPLIT_ODDS)) { /* the tail goes first */
        uint64_t cut = 1 + nic_random_below(destination.bytes - 1);
        nic_span tail = nic_slice(*source, cut, source->bytes - cut);
        nic_land_earlier_writes(qp, relaxed);
        arrive_now(target, nic_slice(destination, cut, tail.bytes), &tail, NULL, true);
        head = nic_slice(*source, 0, cut);
        source = &head;
        destination.bytes = cut;
    }
    if (destination.bytes <= MAX_WIRE_BYTES && nic_one_in(HOLD_ODDS)) {
        nic_held_write *write = capture(target, destination, source, payload);
        write->relaxed = relaxed;
        write->is_payload = is_payload;
        write->due = nic_some_sweeps_later();
        append(&qp->sq.on_the_wire, write);
    } else {
        nic_land_earlier_writes(qp, relaxed);
        arrive_now(target, destination, source, payload, is_payload);
    }
}

void nic_deliver_read(nic_adapter *requester, nic_span destination, nic_span source)
{
    arrive_now(requester, destination, &source, NULL, true);
}
