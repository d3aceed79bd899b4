#include "cli/check_kernel.h"

#define LAST_NUMBER ((uint64_t)1 << 40)

typedef struct pair_end {
    wb_link link;
    wb_ref inbox, outbox;
    wb_ref their_signal, our_signal; /* the one that we set, and the one that we wait on */
} pair_end;

/* Requests and answers have signals of their own, since the ranks swap roles. */
WB_DEVICE_FN pair_end end_of(check_args args)
{
    const size_t sets = args.task == CHECK_RECEIVE ? WB_SIGNAL_BYTES : 0;
    pair_end end;
    end.link = wb_link_to(args.ctx, args.peer, 0);
    end.inbox = wb_at(args.buffer, 0);
    end.outbox = wb_at(args.buffer, CHECK_BOX_BYTES);
    end.their_signal = wb_at(args.buffer, CHECK_SIGNALS_AT(wb_rank(args.ctx)) + sets);
    end.our_signal = wb_at(args.buffer, CHECK_SIGNALS_AT(args.peer) + WB_SIGNAL_BYTES - sets);
    return end;
}

/* From one word, past the MTU, to the whole box. */
WB_DEVICE_FN size_t words_of(uint64_t number)
{
    return number == CHECK_PATTERNS ? CHECK_BOX_BYTES / 8 : ((size_t)1 << (7 * (number - 1))) | 1;
}

WB_DEVICE_FN uint64_t pattern(int from, int to, uint64_t number, size_t word)
{
    return ((uint64_t)from << 48 | (uint64_t)to << 32 | number << 24 | word) * 0x9e3779b97f4a7c15u;
}

WB_DEVICE_FN wb_status tell(const pair_end *end, uint64_t number, size_t bytes, wb_scope scope)
{
    return wb_put_signal(end->link, end->inbox, end->outbox, bytes, end->their_signal, WB_SET,
                         number, scope);
}

WB_DEVICE_FN wb_status ask(const pair_end *end, uint64_t number, size_t bytes, wb_scope scope)
{
    const wb_status status = tell(end, number, bytes, scope);
    return status ? status : wb_wait(end->link, end->our_signal, number, NULL, scope);
}

WB_DEVICE_FN void send_patterns(check_args args, const pair_end *end)
{
    const int rank = wb_rank(args.ctx);
    uint64_t *words = (uint64_t *)wb_local(end->outbox);
    for (uint64_t number = 1; number <= CHECK_PATTERNS; number++) {
        for (size_t i = wbi_scope_lane(WB_BLOCK); i < words_of(number);
             i += wbi_scope_lanes(WB_BLOCK))
            words[i] = pattern(rank, args.peer, number, i);
        /* The answer frees the outbox too, but ThreadSanitizer cannot see another process's. */
        if (ask(end, number, words_of(number) * 8, WB_BLOCK) || wb_flush(end->link, WB_BLOCK))
            return;
    }
}

WB_DEVICE_FN void receive(check_args args, const pair_end *end)
{
    const int rank = wb_rank(args.ctx);
    const uint64_t *words = (const uint64_t *)wb_local(end->inbox);
    check_damage *damage = (check_damage *)wb_local(wb_at(args.buffer, CHECK_DAMAGE_AT));
    for (uint64_t number = 1; number <= CHECK_PATTERNS; number++) {
        if (wb_wait(end->link, end->our_signal, number, NULL, WB_BLOCK))
            return;
        for (size_t i = wbi_scope_lane(WB_BLOCK); i < words_of(number);
             i += wbi_scope_lanes(WB_BLOCK))
            if (words[i] != pattern(args.peer, rank, number, i))
                damage->bytes = words_of(number) * 8;
        if (tell(end, number, 8, WB_BLOCK))
            return;
    }
    if (wbi_scope_lane(WB_BLOCK) != 0)
        return;
    for (uint64_t number = CHECK_PATTERNS; number < LAST_NUMBER;)
        if (wb_wait(end->link, end->our_signal, number + 1, &number, WB_THREAD) ||
            tell(end, number, 8, WB_THREAD))
            return;
    wb_flush(end->link, WB_THREAD);
}

/* A call that fails has left its reason for wb_comm_status. */
WB_DEVICE_FN void check(check_args args)
{
    if (args.task == CHECK_NOTHING)
        return;
    const pair_end end = end_of(args);
    wb_status status = WB_OK;
    if (args.task == CHECK_RECEIVE) {
        receive(args, &end);
    } else if (args.task == CHECK_SEND_PATTERNS) {
        send_patterns(args, &end);
    } else if (args.task == CHECK_ROUND_TRIPS) {
        for (uint64_t i = 1; i <= args.count && !status; i++)
            status = ask(&end, args.number + i, 8, WB_THREAD);
    } else if (args.task == CHECK_STREAM) {
        for (uint64_t i = 1; i < args.count && !status; i++)
            status = wb_put(end.link, end.inbox, end.outbox, CHECK_BOX_BYTES, WB_BLOCK);
        if (!status)
            ask(&end, args.number + 1, CHECK_BOX_BYTES, WB_BLOCK);
    } else if (!ask(&end, LAST_NUMBER, 8, WB_THREAD)) {
        wb_flush(end.link, WB_THREAD);
    }
}

WB_BUILTIN_KERNEL(check_kernel, check, check_args)
