/* What a combine must give. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "moe/moe_reference.h"
#include "support/world.h"

typedef struct token_check {
    moe_shape view;
    const moe_batch *batch;
    const moe_arrays *got;
    int token, top_k;
    int64_t ids[WB_MOE_MAX_TOP_K];
    unsigned ranks; /* that it chose */
    uint16_t *x;
    char flaw[96]; /* the last that was found */
} token_check;

static unsigned rank_bit(const token_check *check, int k)
{
    return check->ids[k] < 0 ? 0 : 1u << check->ids[k] / reference_local_experts(&check->view);
}

/* Lists the expert and the weight of each row that the sum has, and returns their number. */
static int list_terms(const token_check *check, unsigned left_out, int64_t *experts,
                      double *weights)
{
    const moe_batch *batch = check->batch;
    const bool by_rank = batch->shape.layout == WB_MOE_BY_RANK;
    int terms = 0;
    for (int k = 0; k < check->top_k; k++) {
        const unsigned rank = rank_bit(check, k);
        if (!(rank & ~left_out))
            continue;
        experts[terms] = by_rank ? reference_expert_of_rank(__builtin_ctz(rank)) : check->ids[k];
        weights[terms++] = batch->sum == WB_MOE_WEIGHTED
                               ? reference_weight(batch, check->view.rank, check->token, k)
                               : 1;
        left_out |= by_rank ? rank : 0;
    }
    return terms;
}

static bool has_sums(token_check *check, unsigned left_out)
{
    const size_t hidden = (size_t)check->view.config.hidden, first = (size_t)check->token * hidden;
    int64_t experts[WB_MOE_MAX_TOP_K];
    double weights[WB_MOE_MAX_TOP_K];
    const int terms = list_terms(check, left_out, experts, weights), biases = check->batch->biases;
    for (size_t i = 0; i < hidden; i++) {
        double sum = 0, size = 0;
        for (int k = 0; k < terms + biases; k++) {
            const double term =
                k < terms ? weights[k] * widen(reference_result(experts[k], check->x[i], i))
                          : widen(check->got->bias[k - terms][first + i]);
            sum += term;
            size += fabs(term);
        }
        /* What summing in FP32 may lose; if allowed, half a BF16 step of the parts, on the expert's
         * rank and on the relay; and half a step of the sum. */
        const double drift = size * ((terms + biases) * 0x1p-23 +
                                     (check->batch->sum == WB_MOE_EARLY ? 0x1.01p-7 : 0));
        const double most = fabs(sum) + (check->batch->sum == WB_MOE_EARLY ? drift : 0),
                     allowed = drift + (isnormal(most) ? ldexp(1, ilogb(most) - 8) : 0);
        const float got = widen(check->got->out[first + i]);
        if (!(fabs(got - sum) <= allowed)) {
            snprintf(check->flaw, sizeof check->flaw, "channel %zu sums to %g, not %g", i, got,
                     sum);
            return false;
        }
    }
    return true;
}

/* The row weights are small multiples of 1/8, so their sums are exact. */
static bool has_weights(token_check *check, unsigned left_out)
{
    const moe_batch *batch = check->batch;
    for (int k = 0; batch->flags & WB_MOE_CARRY_WEIGHTS && k < check->top_k; k++) {
        const unsigned givers =
            (batch->flags & WB_MOE_ALL_WEIGHTS ? check->ranks : rank_bit(check, k)) & ~left_out;
        float sum = 0;
        for (int rank = 0; rank < check->view.nranks; rank++)
            if (givers >> rank & 1)
                sum += reference_row_weight(batch, check->view.rank, check->token, k, rank);
        const float got = check->got->out_weights[check->token * check->top_k + k];
        if (got != sum) {
            snprintf(check->flaw, sizeof check->flaw, "weight %d is %g, not %g", k, got, sum);
            return false;
        }
    }
    return true;
}

static bool is_all_nan(const token_check *check)
{
    const size_t hidden = (size_t)check->view.config.hidden;
    bool all = true;
    for (size_t i = 0; i < hidden; i++)
        all &= isnan(widen(check->got->out[(size_t)check->token * hidden + i])) != 0;
    for (int k = 0; check->batch->flags & WB_MOE_CARRY_WEIGHTS && k < check->top_k; k++)
        all &= isnan(check->got->out_weights[check->token * check->top_k + k]) != 0;
    return all;
}

static bool is_right(token_check *check)
{
    const moe_batch *batch = check->batch;
    snprintf(check->flaw, sizeof check->flaw, "not all is NaN");
    if (check->ranks & batch->missing ||
        (check->token < 64 && batch->nan_tokens >> check->token & 1))
        return is_all_nan(check);
    if (batch->maybe_nan & check->ranks && is_all_nan(check))
        return true;
    const unsigned doubtful = batch->maybe_out & check->ranks;
    for (unsigned some = doubtful;; some = (some - 1) & doubtful) {
        const unsigned left_out = batch->masked | batch->masked_late | some;
        if (has_sums(check, left_out) && has_weights(check, left_out))
            return true;
        if (!some)
            return false;
    }
}

void reference_accept_sums(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                           const moe_arrays *wanted)
{
    token_check check = {.view = reference_view(shape, batch),
                         .batch = batch,
                         .got = got,
                         .top_k = reference_top_k(shape, batch)};
    const size_t hidden = (size_t)check.view.config.hidden,
                 tokens = (size_t)reference_tokens(batch, shape->rank);
    check.x = malloc(2 * hidden);
    expect(check.x);
    for (; check.token < (int)tokens; check.token++) {
        reference_route(&check.view, batch, shape->rank, check.token, check.ids);
        reference_token(&check.view, batch, shape->rank, check.token, check.x);
        check.ranks = 0;
        for (int k = 0; k < check.top_k; k++)
            check.ranks |= rank_bit(&check, k);
        if (!is_right(&check))
            world_fail(__FILE__, __LINE__,
                       "seed %" PRIu64 ", layout %d, routing %d: token %d, of ranks %#x: %s",
                       batch->seed, batch->shape.layout, batch->routing, check.token, check.ranks,
                       check.flaw);
    }
    free(check.x);
    memcpy(wanted->out, got->out, tokens * hidden * 2);
    if (batch->flags & WB_MOE_CARRY_WEIGHTS)
        memcpy(wanted->out_weights, got->out_weights, tokens * (size_t)check.top_k * 4);
}
