/* A config's limits, and the sizes of the registered buffer and of a handle. */
#include <inttypes.h>
#include <string.h>

#include "moe.h"

enum { LARGEST_HIDDEN = 1 << 20 };

/* Small shapes get this many spare rows, which is enough to lose all peers under any routing. */
enum { FEWEST_SPARE_ROWS = 1024 };

/* Spare rows grow with top_k only this far, and pools a little further. Callers set more mostly as
 * a bound. */
enum { USUAL_TOP_K = 8, POOL_TOP_K = 11 };

/* The defaults of small_tokens and ring_bytes keep a buffer within this, where they can. */
#define BUDGET ((uint64_t)256 << 20)
enum { USUAL_SMALL_TOKENS = 256 };
#define FEWEST_RING_BYTES ((uint64_t)12 << 20)
#define USUAL_RING_BYTES ((uint64_t)96 << 20)
#define MOST_RING_BYTES ((uint64_t)1 << 36)

#define MOST_CELLS 512          /* of a ring */
#define MOST_TALLY_WORDS 131072 /* beyond those of one segment and the totals */

_Static_assert(WB_MOE_MAX_SMALL_TOKENS *WB_MOE_MAX_TOP_K <= UINT16_MAX,
               "a position does not fit a brief choice");
_Static_assert(WB_MOE_MAX_TOKENS *WB_MOE_MAX_TOP_K < 1 << 24, "a position does not fit a serial");
_Static_assert(WB_MOE_MAX_EXPERTS <= MOE_UNKNOWN_EXPERT, "an expert does not fit a handle");
_Static_assert(sizeof(moe_peer) % WB_SIGNAL_BYTES == 0 && sizeof(moe_mark) % WB_SIGNAL_BYTES == 0 &&
                   offsetof(moe_peer, signals) % WB_SIGNAL_BYTES == 0,
               "a signal is not aligned");

/* A field added in padding at the end would not change `size`. */
#define ENDS_WITH(type, field) (sizeof(type) == offsetof(type, field) + sizeof(((type *)0)->field))
_Static_assert(ENDS_WITH(wb_moe_config, ring_bytes), "wb_moe_config ends in padding");
_Static_assert(ENDS_WITH(wb_moe_dispatch_args, max_sms), "wb_moe_dispatch_args ends in padding");
_Static_assert(ENDS_WITH(wb_moe_combine_args, max_sms), "wb_moe_combine_args ends in padding");

wb_status moe_adopt(const char *name, const void *given, void *ours, size_t size)
{
    const size_t given_size = given ? *(const size_t *)given : 0;
    if (given_size <= sizeof given_size || given_size % sizeof(int) || given_size > 4096)
        return wb_error(WB_ERR_ARG, "%s is NULL or has no size: start from WB_MOE_INIT(%s)", name,
                        name);
    for (size_t at = size; at < given_size; at++)
        if (((const char *)given)[at])
            return wb_error(WB_ERR_UNSUPPORTED,
                            "%s sets a field that libwarpbell_moe %s does not have", name,
                            wb_version());
    memset(ours, 0, size);
    memcpy(ours, given, given_size < size ? given_size : size);
    return WB_OK;
}

wb_status moe_check_experts(int experts, int nranks)
{
    if (nranks < 1 || experts < 1 || experts > WB_MOE_MAX_EXPERTS || experts % nranks)
        return wb_error(WB_ERR_ARG,
                        "%d experts: they must be a multiple of the %d ranks, and at most %d",
                        experts, nranks, WB_MOE_MAX_EXPERTS);
    return WB_OK;
}

static wb_status check_config(const wb_moe_config *config, int nranks)
{
    MOE_TRY(moe_check_experts(config->experts, nranks));
    if (config->top_k < 1 || config->top_k > WB_MOE_MAX_TOP_K)
        return wb_error(WB_ERR_ARG, "top_k is %d; it must be 1 to %d", config->top_k,
                        WB_MOE_MAX_TOP_K);
    if (config->hidden < 8 || config->hidden > LARGEST_HIDDEN || config->hidden % 8)
        return wb_error(WB_ERR_ARG, "hidden is %d; it must be a multiple of 8, up to %d",
                        config->hidden, LARGEST_HIDDEN);
    if (config->max_tokens < 1 || config->max_tokens > WB_MOE_MAX_TOKENS)
        return wb_error(WB_ERR_ARG, "max_tokens is %d; it must be 1 to %d", config->max_tokens,
                        WB_MOE_MAX_TOKENS);
    if (config->max_sms < 0)
        return wb_error(WB_ERR_ARG, "max_sms is %d; it must be 0 for this rank's share, or more",
                        config->max_sms);
    if (config->reserved)
        return wb_error(WB_ERR_ARG, "`reserved` is %d; it must be 0", config->reserved);
    if ((config->shrink | config->trap_in_graphs) & ~1)
        return wb_error(WB_ERR_ARG, "shrink is %d and trap_in_graphs %d; each must be 0 or 1",
                        config->shrink, config->trap_in_graphs);
    if (config->small_tokens < 0 || config->small_tokens > WB_MOE_MAX_SMALL_TOKENS)
        return wb_error(WB_ERR_ARG, "small_tokens is %" PRId64 "; it must be 0 to %d",
                        config->small_tokens, WB_MOE_MAX_SMALL_TOKENS);
    if (config->ring_bytes > MOST_RING_BYTES)
        return wb_error(WB_ERR_ARG, "ring_bytes is %zu; it must be at most %" PRIu64,
                        config->ring_bytes, MOST_RING_BYTES);
    return WB_OK;
}

/* Returns where `bytes` more begin. */
static uint64_t append(uint64_t *end, uint64_t bytes)
{
    const uint64_t at = *end;
    *end += moe_whole_lines(bytes);
    return at;
}

/* For rows, which then span no more of the memory's pages and banks than they must. */
static uint64_t append_rows(uint64_t *end, uint64_t bytes)
{
    *end = moe_pieces(*end, 2048) * 2048;
    return append(end, bytes);
}

/* A plan for whole inboxes of `small_tokens`. */
static moe_plan lay_out(const wb_moe_config *config, uint64_t ranks, uint64_t small_tokens,
                        uint64_t ring_bytes)
{
    const uint64_t top_k = (uint64_t)config->top_k, row_bytes = 2 * (uint64_t)config->hidden,
                   all_tokens = (uint64_t)config->max_tokens, places = small_tokens * top_k,
                   usual_places = small_tokens * moe_smaller(top_k, USUAL_TOP_K);
    /* What half of the ranks owe of two full combines, and a margin for uneven routing. */
    const uint64_t spares = moe_larger(usual_places + usual_places / 8, FEWEST_SPARE_ROWS);
    const uint64_t columns = WB_MOE_MAX_EXPERTS + (MOE_ORDERS - 1) * ranks;
    moe_plan plan = {
        .nranks = (uint32_t)ranks,
        .top_k = (uint32_t)top_k,
        .small_tokens = (uint32_t)small_tokens,
        /* Even routing never waits for the pool. */
        .pool_rows = (uint32_t)moe_smaller(places + usual_places / 4, small_tokens * POOL_TOP_K),
        .places = (uint32_t)places,
        .spare_rows = (uint32_t)moe_smaller(2 * (ranks - 1) * places, spares),
        .place_bytes = (uint32_t)moe_whole_lines(row_bytes + top_k * sizeof(float)),
        /* Enough for one token's rows, and for the chunks of a small batch. */
        .most_cells = (uint32_t)moe_larger(
            moe_larger(moe_smaller(MOST_CELLS, 8 * MOST_CELLS / ranks), WB_MOE_MAX_TOP_K),
            moe_pieces(small_tokens, MOE_CHUNK_CHOICES / WB_MOE_MAX_TOP_K)),
        .tally_words = (uint32_t)(2 * columns + moe_smaller(MOST_TALLY_WORDS, 64 * all_tokens)),
        .token_bytes = moe_whole_lines(row_bytes), /* FP8 and its scales take less */
        .slot_bytes =
            moe_whole_lines(row_bytes) +
            moe_whole_lines(sizeof(moe_label) + top_k * (sizeof(moe_brief_choice) + sizeof(float))),
    };

    /* A large dispatch's rings: a third as much as the combine's for each side's inboxes, and a
     * twelfth for the stage. Each holds a token at least, and no more than a batch. */
    const uint64_t in_ring = plan.token_bytes + top_k * sizeof(moe_choice),
                   large_bytes = all_tokens > small_tokens ? all_tokens * in_ring : 0,
                   small_bytes = small_tokens * moe_larger(in_ring, plan.slot_bytes);
    const uint64_t tokens_bytes =
        moe_larger(small_bytes, moe_smaller(ring_bytes / 3 / ranks, large_bytes));
    plan.stage_bytes = moe_smaller(moe_larger(ring_bytes / 12, in_ring), large_bytes);
    const uint64_t cell_bytes = moe_cell_bytes((uint64_t)config->hidden, top_k),
                   cells = moe_smaller(ring_bytes / 2 / ranks / cell_bytes, all_tokens);
    plan.ring_bytes = moe_larger(moe_smaller(cells, plan.most_cells), top_k) * cell_bytes;

    append(&plan.message_bytes, moe_letter_bytes(WB_MOE_MAX_EXPERTS / plan.nranks));
    plan.tokens_at = append(&plan.message_bytes, tokens_bytes);
    append(&plan.outbox_bytes, small_bytes);
    plan.letters_at =
        append(&plan.outbox_bytes, ranks * moe_letter_bytes(WB_MOE_MAX_EXPERTS / plan.nranks));

    uint64_t *end = &plan.bytes;
    append(end, sizeof(moe_state));
    plan.mask_at = append(end, 2 * ranks * sizeof(int32_t));
    plan.peers_at = append(end, ranks * sizeof(moe_peer));
    plan.dispatch_inbox_at = append(end, 2 * ranks * plan.message_bytes);
    plan.dispatch_outbox_at = append(end, 3 * plan.outbox_bytes);
    plan.moves_at = append(end, 2 * ranks * places * sizeof(uint32_t));
    plan.combine_inbox_at = append_rows(end, (2 * places + plan.spare_rows) * plan.place_bytes);
    plan.combine_outbox_at = append(end, (uint64_t)2 * plan.pool_rows * plan.place_bytes);
    plan.seats_at = append(end, ranks * sizeof(moe_seat));
    plan.box_letter_bytes = moe_letter_bytes(WB_MOE_MAX_EXPERTS / plan.nranks);
    plan.boxes_at = append(end, 2 * ranks * (sizeof(moe_peer) + 2 * plan.box_letter_bytes));
    plan.flows_at = append(end, ranks * sizeof(moe_flow));
    plan.marks_at = append(end, MOE_MARK_SETS * ranks * plan.most_cells * sizeof(moe_mark));
    plan.tallies_at = append(end, plan.tally_words * sizeof(uint32_t));
    plan.count_handle_at = append(end, sizeof(moe_handle));
    plan.stage_at = append_rows(end, plan.stage_bytes);
    plan.rings_out_at = append_rows(end, ranks * plan.ring_bytes);
    plan.rings_in_at = append(end, ranks * plan.ring_bytes);
    return plan;
}

wb_status moe_make_plan(const wb_moe_config *config, int nranks, moe_plan *plan)
{
    MOE_TRY(check_config(config, nranks));
    const uint64_t ranks = (uint64_t)nranks, tokens = (uint64_t)config->max_tokens;
    uint64_t ring_bytes = config->ring_bytes ? config->ring_bytes : USUAL_RING_BYTES,
             small_tokens = moe_smaller(config->small_tokens ? (uint64_t)config->small_tokens
                                                             : USUAL_SMALL_TOKENS,
                                        tokens);
    /* A config for decode gives up rings for room, and one for large batches gives up inboxes. */
    while ((*plan = lay_out(config, ranks, small_tokens, ring_bytes)).bytes > BUDGET) {
        if (small_tokens == tokens && !config->ring_bytes && ring_bytes > FEWEST_RING_BYTES)
            ring_bytes /= 2;
        else if (tokens > USUAL_SMALL_TOKENS && !config->small_tokens && small_tokens > 1)
            small_tokens /= 2;
        else
            break;
    }
    return WB_OK;
}

moe_handle_plan moe_plan_handle(const moe_plan *plan, const moe_outline *shape, uint32_t top_k)
{
    const uint64_t tokens = shape->max_tokens, all_tokens = plan->nranks * tokens;
    moe_handle_plan in = {
        .most_returns =
            (uint32_t)(shape->layout == WB_MOE_PADDED
                           ? all_tokens * moe_smaller(shape->experts / plan->nranks, plan->top_k)
                           : moe_larger(shape->capacity, 1))};
    append(&in.bytes, sizeof(moe_handle) + tokens * plan->top_k * sizeof(uint16_t));
    in.table_at = append(&in.bytes, moe_table_bytes(plan->nranks, shape->experts));
    in.returns_at = append(&in.bytes, in.most_returns * sizeof(moe_return));
    in.accounts_at = append(&in.bytes, plan->nranks * sizeof(moe_account));
    in.entries_at = append(&in.bytes, all_tokens * sizeof(moe_entry));
    in.digests_at = append(&in.bytes, tokens * sizeof(moe_digests));
    in.choices_at = append(&in.bytes, tokens * top_k * sizeof(moe_choice));
    return in;
}

size_t wb_moe_registered_bytes(const wb_moe_config *config, int nranks)
{
    wb_moe_config adopted = {0};
    moe_plan plan;
    if (moe_adopt("wb_moe_config", config, &adopted, sizeof adopted) ||
        moe_make_plan(&adopted, nranks, &plan))
        return 0;
    return plan.bytes;
}
