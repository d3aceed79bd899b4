#include <string.h>

#include "moe.h"

/* Senders' messages start on a cache line, and so do the tokens in them. */
enum { LINE = 128, LARGEST_HIDDEN = 1 << 20, PREFETCH_SLACK = 4096 };

/* Small shapes get this many spare rows, which is enough to lose all peers under any routing. */
enum { FEWEST_SPARE_ROWS = 1024 };

/* Slack and spare rows grow with top_k only this far. Callers set more mostly as a bound. */
enum { USUAL_TOP_K = 8 };

_Static_assert(WB_MOE_MAX_TOKENS *WB_MOE_MAX_TOP_K <= 1 << MOE_POSITION_BITS &&
                   WB_MOE_MAX_EXPERTS <= 1 << (32 - MOE_POSITION_BITS),
               "a choice does not fit its word");

/* A field added in padding at the end would not change `size`. */
#define ENDS_WITH(type, field) (sizeof(type) == offsetof(type, field) + sizeof(((type *)0)->field))
_Static_assert(ENDS_WITH(wb_moe_config, trap_in_graphs), "wb_moe_config ends in padding");
_Static_assert(ENDS_WITH(wb_moe_dispatch_args, wait_ns), "wb_moe_dispatch_args ends in padding");
_Static_assert(ENDS_WITH(wb_moe_combine_args, topk_idx), "wb_moe_combine_args ends in padding");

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

static wb_status check_config(const wb_moe_config *config, int nranks)
{
    if (nranks < 1 || config->experts < 1 || config->experts > WB_MOE_MAX_EXPERTS ||
        config->experts % nranks)
        return wb_error(WB_ERR_ARG,
                        "%d experts: they must be a multiple of the %d ranks, and at most %d",
                        config->experts, nranks, WB_MOE_MAX_EXPERTS);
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
    return WB_OK;
}

/* Returns where `bytes` more begin. */
static uint64_t append(uint64_t *end, uint64_t bytes)
{
    const uint64_t at = *end;
    *end += (bytes + LINE - 1) / LINE * LINE;
    return at;
}

static uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

wb_status moe_make_plan(const wb_moe_config *config, int nranks, moe_plan *plan)
{
    MOE_TRY(check_config(config, nranks));
    const uint64_t ranks = (uint64_t)nranks, tokens = (uint64_t)config->max_tokens;
    const uint64_t places = tokens * (uint64_t)config->top_k,
                   row_bytes = 2 * (uint64_t)config->hidden;
    const uint64_t local_experts = (uint64_t)(config->experts / nranks),
                   usual_places = smaller(places, tokens * USUAL_TOP_K);
    /* What half of the ranks owe of two full combines, and a margin for uneven routing. */
    const uint64_t spares = usual_places + usual_places / 8;
    *plan = (moe_plan){
        .nranks = (uint32_t)nranks,
        .experts = (uint32_t)config->experts,
        .local_experts = (uint32_t)local_experts,
        .top_k = (uint32_t)config->top_k,
        .hidden = (uint32_t)config->hidden,
        .max_tokens = (uint32_t)tokens,
        .groups = ((uint32_t)config->hidden + MOE_SCALE_GROUP - 1) / MOE_SCALE_GROUP,
        .pool_rows = (uint32_t)(places + usual_places / 4), /* even routing never waits for it */
        .places = (uint32_t)places,
        .spare_rows = (uint32_t)smaller(2 * (ranks - 1) * places,
                                        spares < FEWEST_SPARE_ROWS ? FEWEST_SPARE_ROWS : spares),
        .most_returns =
            (uint32_t)(ranks * tokens * smaller(local_experts, (uint64_t)config->top_k)),
    };
    append(&plan->token_bytes, row_bytes); /* FP8 and its scales take less */
    append(&plan->message_bytes, sizeof(moe_header) + places * sizeof(uint32_t));
    plan->counts_at = append(&plan->message_bytes, WB_MOE_MAX_EXPERTS * sizeof(uint32_t));
    plan->tokens_at = append(&plan->message_bytes, tokens * plan->token_bytes);

    append(&plan->bytes, sizeof(moe_state));
    plan->mask_at = append(&plan->bytes, 2 * ranks * sizeof(int32_t));
    plan->peers_at = append(&plan->bytes, ranks * sizeof(moe_peer));
    plan->moves_at = append(&plan->bytes, 2 * ranks * places * sizeof(uint32_t));
    plan->dispatch_inbox_at = append(&plan->bytes, 2 * ranks * plan->message_bytes);
    plan->dispatch_outbox_at = append(&plan->bytes, 3 * plan->message_bytes);
    plan->combine_inbox_at = append(&plan->bytes, (2 * places + plan->spare_rows) * row_bytes);
    plan->combine_outbox_at =
        append(&plan->bytes, 2 * plan->pool_rows * row_bytes + PREFETCH_SLACK);

    append(&plan->handle_bytes, sizeof(moe_handle) + places * sizeof(uint16_t));
    plan->returns_at = append(&plan->handle_bytes, plan->most_returns * sizeof(moe_return));
    return WB_OK;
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
