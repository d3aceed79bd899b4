/* Teams, their barrier, and the stream-ordered calls. */
#include "conformance/scenario.h"

#define ROUNDS 12
#define WORDS ((size_t)256)
#define INBOX(rank) (64 * KIB + (size_t)(rank)*WORDS * 8)

/* values: the team, its members as bits. Nothing but the barrier orders these puts. */
KERNEL(exchange_between_barriers)
{
    const wb_team team = (wb_team)k.values[0];
    for (uint64_t round = 0; round < ROUNDS; round++) {
        const wb_scope scope = (wb_scope)(round % 3);
        const uint64_t seed = (k.values[1] * ROUNDS + round) * WORLD_MAX_RANKS;
        fill_words(k, DATA, WORDS, seed + (uint64_t)k.rank);
        for (int peer = 0; peer < k.nranks; peer++)
            if (k.values[1] >> peer & 1)
                CHECK_OK(wb_put(wb_link_to(k.ctx, peer, (int)round + peer),
                                wb_at(k.buffer, INBOX(k.rank)), wb_at(k.buffer, DATA), WORDS * 8,
                                WB_BLOCK));
        if (in_first_group(k, scope))
            CHECK_OK(wb_barrier(team, scope));
        wb_scope_sync(WB_BLOCK);
        for (int peer = 0; peer < k.nranks; peer++)
            if (k.values[1] >> peer & 1)
                CHECK(words_match(k, INBOX(peer), WORDS, seed + (uint64_t)peer) &&
                      wb_alive(k.ctx, peer));
        if (wb_barrier(team, WB_BLOCK)) {
            CHECK(false);
            return;
        }
    }
    CHECK_OK(wb_flush_all(k.ctx, WB_BLOCK));
}

static void exchange_in_team(world_rank *rank, const int *ranks, int count)
{
    wb_team team;
    uint64_t members = count == WB_ALL_RANKS ? ((uint64_t)1 << rank->nranks) - 1 : 0;
    for (int i = 0; i < count; i++)
        members |= (uint64_t)1 << ranks[i];
    expect_ok(wb_team_create(rank->comm, ranks, count, &team));
    if (members >> rank->rank & 1)
        RUN(rank, exchange_between_barriers, 1, 70, (uint64_t)team, members);
    expect_ok(wb_team_destroy(rank->comm, team));
}

static void a_barrier_flushes_and_meets_any_team(world_rank *rank)
{
    const int odd_team[] = {2, 0};
    exchange_in_team(rank, NULL, WB_ALL_RANKS);
    exchange_in_team(rank, odd_team, 2);
    exchange_in_team(rank, &rank->rank, 1);
}

static void hosts_and_rails_make_teams(world_rank *rank)
{
    static const int partners[] = {1, 0, 3, 2, -1}; /* on the hosts a, b, b, a, b */
    int ranks[WORLD_MAX_RANKS];
    const int count = wb_comm_rail_ranks(rank->comm, ranks, WORLD_MAX_RANKS),
              partner = partners[rank->rank];
    expect(count == (partner < 0 ? 1 : 2) && wb_comm_rail_ranks(rank->comm, NULL, 0) == count);
    expect(ranks[0] + (count == 2 ? ranks[1] - partner : 0) == rank->rank);
    exchange_in_team(rank, ranks, count);
    const int on_host = wb_comm_host_ranks(rank->comm, ranks, WORLD_MAX_RANKS);
    exchange_in_team(rank, ranks, on_host);
    exchange_in_team(rank, NULL, WB_ALL_RANKS);
}

KERNEL(barrier_is_refused)
{
    CHECK(wb_barrier((wb_team)k.values[0], WB_BLOCK) == WB_ERR_ARG);
    CHECK(wb_barrier_abandon((wb_team)k.values[0], WB_BLOCK) == WB_ERR_ARG);
    CHECK(!wb_alive(k.ctx, k.nranks) && !wb_alive(k.ctx, -1));
}

static void bad_teams_are_refused_on_every_rank(world_rank *rank)
{
    const int twice[] = {0, 1, 0}, outside[] = {0, 2}, first[] = {0};
    wb_team team;
    expect_error(wb_team_create(rank->comm, twice, 2 + rank->rank, &team), WB_ERR_ARG,
                 "rank 0 is listed twice");
    expect_error(wb_team_create(rank->comm, outside, 2, &team), WB_ERR_ARG,
                 "2 is not a rank from 0 to 1");
    expect_error(wb_team_create(rank->comm, NULL, 2, &team), WB_ERR_ARG, "WB_ALL_RANKS");
    expect_error(wb_team_create(rank->comm, twice, 1 + rank->rank, &team), WB_ERR_MISMATCH,
                 "rank 0, which gave another list");
    expect(!team);
    expect_ok(wb_team_create(rank->comm, first, 1, &team));
    if (rank->rank == 1) {
        RUN(rank, barrier_is_refused, 1, 64, (uint64_t)team);
        expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "not in the team");
        expect_error(wb_stream_barrier(rank->comm, team, kernels_stream(rank)), WB_ERR_ARG,
                     "not in the team");
        expect_error(wb_team_tolerate_loss(rank->comm, team), WB_ERR_ARG, "not in the team");
    }
    expect_ok(wb_team_destroy(rank->comm, team));
    expect_error(wb_team_destroy(rank->comm, team), WB_ERR_ARG,
                 "wb_team_destroy: the handle is freed already");
    RUN(rank, barrier_is_refused, 1, 64, (uint64_t)team);
}

#define STREAM_BYTES (300 * KIB + 8)

KERNEL(fill_outbox)
{
    fill_words(k, DATA, STREAM_BYTES / 8, k.values[0] + (uint64_t)k.rank);
}

KERNEL(check_inbox)
{
    CHECK(words_match(k, 512 * KIB, STREAM_BYTES / 8, k.values[0] + (uint64_t)previous_rank(k)));
}

static void stream_calls_put_wait_and_meet(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0}, outbox = {rank->buffer, DATA},
                      inbox = {rank->buffer, 512 * KIB};
    const wb_location crooked = {rank->buffer, 8};
    const int next = (rank->rank + 1) % rank->nranks;
    void *stream = kernels_stream(rank);
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    expect_error(wb_stream_put_signal(rank->comm, next, 0, inbox, outbox, MIB, signal, stream),
                 WB_ERR_ARG, "`dst` needs 1048576 bytes");
    expect_error(wb_stream_put_signal(rank->comm, 9, 0, inbox, outbox, 8, signal, stream),
                 WB_ERR_ARG, "9 is not a rank");
    expect_error(wb_stream_wait(rank->comm, next, 0, crooked, 1, stream), WB_ERR_ARG,
                 "not aligned");
    expect_error(wb_stream_put_signal(rank->comm, rank->rank, 0, inbox, outbox, 508 * KIB + 1,
                                      signal, stream),
                 WB_ERR_ARG, "`dst` overlaps `src`");
    expect_error(wb_stream_put_signal(rank->comm, next, 0, crooked, outbox, 1, signal, stream),
                 WB_ERR_ARG, "`dst` overlaps `sig`");
    expect_error(wb_stream_wait(rank->comm, next, 0, signal, ~(uint64_t)0, stream), WB_ERR_ARG,
                 "must be below 2^63");
    expect_error(wb_stream_barrier(rank->comm, NULL, stream), WB_ERR_ARG, "`team`");
    for (uint64_t round = 0; round < 4; round++) {
        RUN(rank, fill_outbox, 1, 512, round * 8);
        expect_ok(
            wb_stream_put_signal(rank->comm, next, 1, inbox, outbox, STREAM_BYTES, signal, stream));
        expect_ok(wb_stream_wait(rank->comm, WB_ANY_PEER, 1, signal, 1, stream));
        RUN(rank, check_inbox, 1, 512, round * 8);
        expect_ok(wb_stream_barrier(rank->comm, team, stream));
    }
    kernels_finish(rank);
    expect_ok(wb_comm_status(rank->comm));
    expect_ok(wb_team_destroy(rank->comm, team));
}

const scenario barrier_scenarios[] = {
    SCENARIO(a_barrier_flushes_and_meets_any_team, 3, MIB, 0, 0),
    SCENARIO(hosts_and_rails_make_teams, 5, MIB, 0, NEEDS_QUEUES, "abbab"),
    SCENARIO(bad_teams_are_refused_on_every_rank, 2, MIB, 0, SENDS_NOTHING),
    SCENARIO(stream_calls_put_wait_and_meet, 3, MIB, 0, 0), END_OF_SCENARIOS};
