/* A rank's part in each floor: the tables that the host makes, and the launches.
 * `fill_rows` is the untimed BF16 dispatch that gives `combine` its rows. */
#ifndef WB_TEST_BENCH_MOE_FLOOR_RANKS_H
#define WB_TEST_BENCH_MOE_FLOOR_RANKS_H

#include <numeric>

#include "bench/moe_floors.h"

template <class T> const T *device_table(const std::vector<T> &rows)
{
    T *table = device_array<T>(rows.size() + 1);
    upload(table, rows);
    return table;
}

class floor_by_expert
{
    enum list { FP8_OUT, BF16_OUT, PARTIAL_SUMS, AT_HOME, LISTS };
    const int sms;
    std::vector<floor_entry> lists[LISTS];
    const floor_entry *tables[LISTS];

    /* For each token that this rank wants, and for each of its own. */
    void list_entries(int rank, int tokens)
    {
        const arrays &own = every_rank[rank];
        std::vector<size_t> next(LOCAL + 1);
        for (const arrays &sender : every_rank)
            for (int i = 0; i < tokens * TOP_K; i++)
                if (sender.ids[i] / LOCAL == rank)
                    next[sender.ids[i] % LOCAL + 1]++;
        std::partial_sum(next.begin(), next.end(), next.begin());
        for (size_t token = 0; token < (size_t)tokens; token++)
            for (const arrays &sender : every_rank) {
                const int64_t *ids = &sender.ids[token * TOP_K];
                uint4 *from = (uint4 *)sender.x + token * BF16_VECTORS;
                floor_entry fp8 = {from}, bf16 = {from},
                            home = {(uint4 *)own.out + token * BF16_VECTORS};
                uint4 *partial_sum = nullptr;
                for (int k = 0, seen = 0; k < TOP_K; seen |= 1 << ids[k++] / LOCAL) {
                    if (!(seen >> ids[k] / LOCAL & 1)) {
                        uint4 *place =
                            (uint4 *)sender.partial_sums + (token * TOP_K + k) * BF16_VECTORS;
                        home.many[home.count++] = place;
                        partial_sum = ids[k] / LOCAL == rank ? place : partial_sum;
                    }
                    if (ids[k] / LOCAL != rank)
                        continue;
                    const size_t row = next[ids[k] % LOCAL]++;
                    fp8.many[fp8.count++] = (uint4 *)own.recv_x + row * FP8_VECTORS;
                    bf16.many[bf16.count++] = (uint4 *)own.rows + row * BF16_VECTORS;
                }
                if (&sender == &own)
                    lists[AT_HOME].push_back(home);
                if (!partial_sum)
                    continue;
                lists[FP8_OUT].push_back(fp8), lists[BF16_OUT].push_back(bf16);
                bf16.one = partial_sum;
                lists[PARTIAL_SUMS].push_back(bf16);
            }
    }

    void run(void (*kernel)(const floor_entry *, unsigned), list which) const
    {
        kernel<<<sms, FLOOR_THREADS, 0, cudaStreamPerThread>>>(tables[which],
                                                               (unsigned)lists[which].size());
    }

  public:
    static constexpr const char *NAME = "floor: by expert";
    static constexpr bool BY_RANK = false;

    floor_by_expert(int rank, int tokens, int blocks) : sms(blocks)
    {
        list_entries(rank, tokens);
        std::transform(lists, lists + LISTS, tables, device_table<floor_entry>);
    }

    /* The partial sums too, since the combine does not wait for those of other ranks. */
    void fill_rows() const
    {
        run(floor_copy<BF16_VECTORS>, BF16_OUT);
        run(floor_sum<BF16_VECTORS>, PARTIAL_SUMS);
    }

    void dispatch() const
    {
        run(floor_copy<FP8_VECTORS>, FP8_OUT);
    }

    void combine() const
    {
        run(floor_sum<BF16_VECTORS>, PARTIAL_SUMS);
        run(floor_sum<BF16_VECTORS>, AT_HOME);
    }
};

class floor_by_rank
{
    const arrays &own;
    const int tokens, sms;
    floor_pools fp8, bf16;
    const floor_places *table;

    template <class Kernel> void run(Kernel kernel, const floor_pools &pools, void *at_home) const
    {
        kernel<<<sms, FLOOR_THREADS, 0, cudaStreamPerThread>>>(pools, (uint4 *)at_home, table,
                                                               tokens);
    }

  public:
    static constexpr const char *NAME = "floor: by rank";
    static constexpr bool BY_RANK = true;

    floor_by_rank(int rank, int batch, int blocks)
        : own(every_rank[rank]), tokens(batch), sms(blocks)
    {
        std::vector<floor_places> places(tokens);
        for (int to = 0; to < RANKS; to++) {
            fp8.of_rank[to] = (uint4 *)every_rank[to].recv_x;
            bf16.of_rank[to] = (uint4 *)every_rank[to].rows;
            const auto is_there = [to](int64_t expert) { return expert / LOCAL == to; };
            /* Rows go by sender, and this rank's are the last to be noted. */
            for (int sender = 0, next = 0; sender <= rank; sender++)
                for (int token = 0; token < tokens; token++) {
                    const int64_t *ids = &every_rank[sender].ids[token * TOP_K];
                    places[token].row[to] = std::any_of(ids, ids + TOP_K, is_there) ? next++ : -1;
                }
        }
        table = device_table(places);
    }

    void fill_rows() const
    {
        run(floor_fan_out<BF16_VECTORS>, bf16, own.x);
    }

    void dispatch() const
    {
        run(floor_fan_out<FP8_VECTORS>, fp8, own.x);
    }

    void combine() const
    {
        run(floor_fetch_and_sum<BF16_VECTORS>, bf16, own.out);
    }
};

#endif
