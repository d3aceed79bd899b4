/* The rows that a task of a combine sums: our own, from x, and others', from their rings. They are
 * listed on the warp's desk. combine.h has the steps. */
#ifndef WB_MOE_INPUTS_H
#define WB_MOE_INPUTS_H

#include "common/rows.h"
#include "rings/open.h"

/* Where the nth row for `home` lies in a supplier's buffer. */
WB_DEVICE_FN uint64_t moe_cell_out_at(const moe_call *call, uint32_t home, uint32_t nth)
{
    return call->plan.rings_out_at + home * call->plan.ring_bytes +
           (uint64_t)(nth % call->depth) * call->cell_bytes;
}

/* Where the nth row from a queued supplier lies in the buffer of the tokens' rank. */
WB_DEVICE_FN uint64_t moe_cell_in_at(const moe_call *call, uint32_t supplier, uint32_t nth)
{
    return moe_cell_out_at(call, supplier, nth) - call->plan.rings_out_at + call->plan.rings_in_at;
}

WB_DEVICE_FN moe_input moe_no_input(void)
{
    const moe_input none = {NULL, NULL, NULL, 0, MOE_NOBODY, 0, MOE_LEFT_OUT};
    return none;
}

WB_DEVICE_FN moe_input moe_own_input(const moe_call *call, moe_return way_back)
{
    moe_input input = moe_no_input();
    input.row = moe_row_of(call, way_back.row);
    if (!moe_carries_weights(call))
        return input;
    if (moe_is_by_rank(call)) {
        input.weights =
            call->combine.row_weights + (size_t)way_back.row * (uint32_t)call->combine.top_k;
        input.columns = call->combine.flags & WB_MOE_ALL_WEIGHTS ? ~0u : way_back.columns;
    } else {
        input.weights = call->combine.row_weights + way_back.row;
        input.columns = 1u << way_back.place % call->plan.top_k;
    }
    return input;
}

/* A supplier that combines from a buffer gives only the row's place there. */
MOE_RARE_FN void moe_reject_place(const moe_call *call, uint32_t supplier, uint32_t buffer)
{
    if (buffer != call->x_number && !moe_was_dropped_by(call, supplier))
        moe_fail(call, MOE_OTHER_BUFFER, supplier, buffer);
    moe_give_up(call, supplier);
}

WB_DEVICE_FN const char *moe_row_in_place(const moe_call *call, uint32_t supplier, moe_tail tail)
{
    const bool fits = tail.buffer == call->x_number && tail.x_at % 16 == 0 &&
                      tail.x_at <= call->x_buffer_bytes &&
                      call->row_bytes <= call->x_buffer_bytes - tail.x_at;
    const char *row =
        fits ? (const char *)wb_peer_ptr(moe_link(call, supplier), wb_at(call->x_buffer, tail.x_at))
             : NULL;
    if (MOE_SELDOM(!row))
        moe_reject_place(call, supplier, tail.buffer);
    return row;
}

/* One thread waits for a supplier's nth row for `home`. Its `row` is NULL if that does not come. */
WB_DEVICE_FN moe_input moe_take_input(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t supplier, uint32_t home, uint32_t nth)
{
    const char *mapped = moe_peer_of(call, supplier)->mapped, *cell;
    moe_input input = moe_no_input();
    if (block.any_queued && !mapped) {
        if (!moe_await_signal(call, turn, supplier, nth, nth % call->depth))
            return input;
        cell = call->base + moe_cell_in_at(call, supplier, nth);
    } else {
        const moe_need need = {&moe_mark_of(call, turn, supplier, home, nth % call->depth)->filled,
                               moe_serial(turn, nth), supplier, 0, home};
        if (!moe_await(call, turn, need))
            return input;
        cell = mapped + moe_cell_out_at(call, home, nth);
    }
    wb_acquire_system(); /* orders the mark before our loads from the cell */
    input.tail = (const moe_tail *)(cell + call->row_bytes);
    input.row = mapped && input.tail->buffer ? moe_row_in_place(call, supplier, *input.tail) : cell;
    input.weights = (const float *)(input.tail + 1);
    input.columns = input.row ? ~0u : 0;
    input.supplier = supplier;
    input.position = nth;
    return input;
}

/* Call it after reading the inputs. Drops those whose mapped supplier may have overwritten them,
 * and tells whether there were any. It also orders those reads before the marks that follow. */
WB_DEVICE_FN bool moe_drop_stale_inputs(const moe_call *call, moe_block block, uint32_t count)
{
    moe_input *inputs = moe_desk_of(block)->sum.inputs;
    bool dropped = false;
    moe_release_cells();
    wb_acquire_system(); /* orders our loads of the rows before those of the suppliers' masks */
    FOR_LANES (i, count, block)
        if (inputs[i].row && inputs[i].supplier != MOE_NOBODY &&
            moe_peer_of(call, inputs[i].supplier)->mapped &&
            MOE_SELDOM(moe_was_dropped_by(call, inputs[i].supplier))) {
            inputs[i] = moe_no_input();
            dropped = true;
        }
    wb_scope_sync(WB_WARP);
    return moe_warp_ballot(dropped);
}

/* Appends the rows of the lanes that have one to the desk's terms, in order; returns the count. */
WB_DEVICE_FN uint32_t moe_append_terms(moe_block block, uint32_t count, const char *row,
                                       float factor)
{
    const uint32_t having = moe_warp_ballot(row != NULL),
                   nth = count + moe_lanes_before(having, block);
    if (row) {
        moe_desk_of(block)->sum.terms[nth] = row;
        moe_desk_of(block)->sum.factors[nth] = factor;
    }
    return count + moe_count_bits(having);
}

WB_DEVICE_FN void moe_sum_desk(const moe_call *call, moe_block block, char *to, uint32_t terms)
{
    const moe_desk *desk = moe_desk_of(block);
    wb_scope_sync(WB_WARP);
    moe_sum_terms(block, to, desk->sum.terms, desk->sum.factors, terms, call->shape.hidden);
}

/* The weights that come with the inputs, column by column. `top_k` is the token's rank's. */
WB_DEVICE_FN void moe_sum_weights(const moe_call *call, moe_block block, float *to, uint32_t count,
                                  uint32_t top_k)
{
    const moe_input *inputs = moe_desk_of(block)->sum.inputs;
    FOR_LANES (k, moe_carries_weights(call) ? top_k : 0, block) {
        float sum = 0;
        MOE_ROLLED
        for (const moe_input *input = inputs; input < inputs + count; input++) {
            const bool has_one = !input->tail && !moe_is_by_rank(call);
            if (input->columns >> k & 1)
                sum += input->weights[has_one ? 0 : k];
        }
        to[k] = sum;
    }
}

#endif
