/* MoE among 8 mapped ranks that run at once on one GPU, beside the floors: FP8 out, BF16 back.
 * A *pair* is a dispatch and a combine, eight times back to back on a warm cache. Larger batches
 * time each call alone on a cold one. Results are checked. moe_chart.awk reads the output. */
#include <getopt.h>

#include "bench/moe_floor_ranks.h"
#include "bench/together.h"

constexpr int MOST_FOR_PAIRS = 128, MOST_PADDED = 128, PAIRS = 8, LARGEST_BOUND = 32768;

static const char USAGE[] =
    "Usage: bench_moe_together [--skew] [--only NAME]... [SMS [TOKENS...]]\n"
    "  --skew       rank 0's experts get twice the mean rank's choices\n"
    "  --only NAME  the floors and the row of this name, such as 'by rank, in place'\n"
    "  SMS          of each rank, by default 16\n"
    "  TOKENS       of each rank, from 1 to 32768; by default 1 16 128 1024 4096\n"
    "With no arguments it prints the tables of `make bench`.\n";

struct variant {
    const char *name;
    wb_moe_layout layout;
    wb_moe_format format;
    wb_moe_sum sum;
    bool in_place;
    int bound; /* 0: the tokens */
};

constexpr variant VARIANTS[] = {
    {"by expert", WB_MOE_BY_EXPERT, WB_MOE_OPAQUE, WB_MOE_EARLY},
    {"by expert, under a bound of 32768", WB_MOE_BY_EXPERT, WB_MOE_OPAQUE, WB_MOE_EARLY, false,
     LARGEST_BOUND},
    {"by expert, in place", WB_MOE_BY_EXPERT, WB_MOE_OPAQUE, WB_MOE_EARLY, true},
    {"by expert, quantised and weighted", WB_MOE_BY_EXPERT, WB_MOE_FP8, WB_MOE_WEIGHTED},
    {"padded, quantised and weighted", WB_MOE_PADDED, WB_MOE_FP8, WB_MOE_WEIGHTED},
    {"by rank", WB_MOE_BY_RANK, WB_MOE_OPAQUE, WB_MOE_EARLY},
    {"by rank, in place", WB_MOE_BY_RANK, WB_MOE_OPAQUE, WB_MOE_EARLY, true},
};

struct table {
    int sms, skew;
    std::vector<int> batches;

    int most_tokens() const
    {
        return *std::max_element(batches.begin(), batches.end());
    }

    /* A large batch strays little from the mean, and a small one fits the padded rows. */
    int most_rows() const
    {
        return std::max(most_tokens() * TOP_K * skew * 17 / 16,
                        EXPERTS * std::min(most_tokens(), MOST_PADDED));
    }
};

static std::vector<table> tables = {
    {16, 1, {1, 16, 128, 1024, 4096, 16384}}, {8, 1, {4096}}, {4, 1, {4096}}, {16, 2, {4096}}};
static std::vector<const variant *> named;
static together timer;

/* Unless they are named, variants run only where they tell something new. */
static bool is_wanted(const variant &how, int tokens)
{
    if (how.layout == WB_MOE_PADDED && tokens > MOST_PADDED)
        return false;
    if (!named.empty())
        return std::count(named.begin(), named.end(), &how);
    if (how.bound)
        return tokens == 128 || tokens == 4096;
    return tokens < 16384 || &how == VARIANTS;
}

/* One rank's part in one table. */
struct layer {
    world_rank *rank;
    arrays &own;
    const int sms;
    const moe_routing routing;
    wb_moe *moe;
    void *handle;
    size_t handle_bytes;

    layer(world_rank *given, const table &plan)
        : rank(given), own(every_rank[given->rank]),
          sms(plan.sms), routing{RANKS, EXPERTS, TOP_K, double(plan.skew)}
    {
        const wb_moe_config config = {sizeof config, EXPERTS, TOP_K, HIDDEN, LARGEST_BOUND, sms};
        expect_ok(wb_moe_create(rank->comm, &config, &moe));
        handle = device_array<char>(handle_bytes = wb_moe_handle_bytes(moe));
        own.route(routing, rank->rank, plan.most_tokens());
        world_meet(rank);
    }

    void expect_right_sums(int tokens, bool by_rank)
    {
        expect_ok(wb_moe_status(moe, cudaStreamPerThread));
        own.expect_right_sums(tokens, by_rank);
        world_meet(rank);
    }

    double crossing_rows_a_token(int tokens, bool each_choice) const
    {
        size_t rows = 0;
        for (int from = 0; from < RANKS; from++)
            rows += crossing_rows(&routing, from, every_rank[from].ids.data(), tokens, each_choice);
        return double(rows) / RANKS / tokens;
    }

    /* Returns the time of both, and prints it beside the floor's. */
    template <class Dispatch, class Combine>
    double report(const char *name, int tokens, wb_moe_sum sum, double floor, Dispatch dispatch,
                  Combine combine)
    {
        const bool pairs = tokens <= MOST_FOR_PAIRS;
        const double out = timer.time(rank, true, dispatch), back = timer.time(rank, true, combine);
        const double both = !pairs ? out + back : timer.time(rank, false, [&] {
            for (int i = 0; i < PAIRS; i++)
                dispatch(), combine();
        }) / PAIRS;
        if (rank->rank == 0)
            printf("%6d %-36s %9.1f %9.1f %9.1f %7.2f %6.2f + %.2f\n", tokens, name, out, back,
                   both, both / (floor ? floor : both), crossing_rows_a_token(tokens, false),
                   crossing_rows_a_token(tokens, sum != WB_MOE_EARLY));
        return both;
    }

    template <class Floor> double time_floor(int tokens)
    {
        const Floor floor(rank->rank, tokens, sms);
        floor.fill_rows();
        own.clear_sums(tokens);
        const double both = report(
            Floor::NAME, tokens, WB_MOE_EARLY, 0, [&] { floor.dispatch(); },
            [&] { floor.combine(); });
        expect_right_sums(tokens, Floor::BY_RANK);
        return both;
    }

    void time_variant(const variant &how, int tokens, double floor)
    {
        const cudaStream_t stream = cudaStreamPerThread;
        wb_moe_dispatch_args d = WB_MOE_INIT(wb_moe_dispatch_args);
        d.tokens = tokens, d.topk_idx = own.topk_idx, d.recv_count = own.counts;
        d.handle = handle, d.handle_bytes = handle_bytes, d.timeout_us = 5000000;
        d.shape = {.max_tokens = how.bound ? how.bound : tokens, .layout = how.layout};
        expect_ok(wb_moe_count(moe, &d, &d.shape, nullptr, stream));
        const size_t rows =
            how.layout == WB_MOE_PADDED ? (size_t)EXPERTS * tokens : d.shape.capacity;
        expect(rows <= own.most_rows);
        d.x = own.x, d.recv_x = own.rows, d.src_info = own.src_info;
        expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, stream));
        expect_cuda(cudaMemsetAsync(own.recv_x, 0, rows * HIDDEN, stream));
        own.clear_sums(tokens);

        d.format = how.format, d.recv_x = own.recv_x, d.recv_scales = own.recv_scales,
        d.src_info = nullptr;
        if (how.format == WB_MOE_OPAQUE)
            d.x = own.x8, d.row_bytes = HIDDEN, d.scales = own.scales, d.scale_words = SCALES;
        wb_moe_combine_args c = WB_MOE_INIT(wb_moe_combine_args);
        c.tokens = tokens, c.x = own.rows, c.handle = handle, c.out = own.out, c.shape = d.shape;
        c.sum = how.sum, c.topk_weights = how.sum == WB_MOE_WEIGHTED ? own.weights : nullptr;
        c.timeout_us = d.timeout_us;
        if (how.in_place)
            d.x_buffer = own.x8_buffer, c.x_buffer = own.rows_buffer;
        report(
            how.name, tokens, how.sum, floor,
            [&] { expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, stream)); },
            [&] { expect_ok(wb_moe_combine(moe, &c, WB_MOE_BOTH, stream)); });
        d.src_info = own.src_info;
        if (rows)
            check_rows<<<rows, 256, 0, stream>>>(d, own.rows, own.errors);
        expect_right_sums(tokens, how.layout == WB_MOE_BY_RANK);
    }

    /* The floor, and the variants that it is the floor of. */
    template <class Floor> void time_beside(int tokens)
    {
        double floor = 0;
        for (const variant &how : VARIANTS)
            if ((how.layout == WB_MOE_BY_RANK) == Floor::BY_RANK && is_wanted(how, tokens)) {
                floor = floor ? floor : time_floor<Floor>(tokens);
                time_variant(how, tokens, floor);
            }
    }
};

static void print_head(const table &plan)
{
    char title[128];
    snprintf(title, sizeof title, "MoE, 8 mapped ranks at once on %d SMs each, %smicroseconds",
             plan.sms, plan.skew > 1 ? "rank 0 twice as busy as the mean, " : "");
    print_title(title);
    printf(
        "NVLink rows are arithmetic, not measured: the fewest a token, of %d B out + %d B back.\n",
        16 * FP8_VECTORS, 16 * BF16_VECTORS);
    printf("%6s %-36s %9s %9s %9s %7s %13s\n", "tokens", "", "dispatch", "combine", "pair/sum",
           "/ floor", "NVLink rows");
}

static void measure(world_rank *rank)
{
    int tokens = 0, rows = 0;
    for (const table &plan : tables)
        tokens = std::max(tokens, plan.most_tokens()), rows = std::max(rows, plan.most_rows());
    every_rank[rank->rank].allocate(rank, tokens, rows);
    timer.open(rank);
    for (const table &plan : tables) {
        layer moe(rank, plan);
        if (rank->rank == 0)
            print_head(plan);
        for (const int batch : plan.batches) {
            moe.time_beside<floor_by_expert>(batch);
            moe.time_beside<floor_by_rank>(batch);
        }
        expect_ok(wb_moe_destroy(moe.moe));
    }
}

static bool name_variant(const char *name)
{
    for (const variant &how : VARIANTS)
        if (!strcmp(how.name, name)) {
            named.push_back(&how);
            return true;
        }
    fprintf(stderr, "No row is called '%s'.\n", name);
    return false;
}

static bool read_arguments(int argc, char **argv)
{
    static const option OPTIONS[] = {{"skew", 0, nullptr, 's'}, {"only", 1, nullptr, 'o'}, {}};
    table plan = {16, 1, {1, 16, 128, 1024, 4096}};
    for (int letter; (letter = getopt_long(argc, argv, "", OPTIONS, nullptr)) != -1;)
        if (letter == 's')
            plan.skew = 2;
        else if (letter != 'o' || !name_variant(optarg))
            return false;
    if (optind < argc)
        plan.sms = atoi(argv[optind++]);
    if (optind < argc)
        plan.batches.clear();
    while (optind < argc)
        plan.batches.push_back(atoi(argv[optind++]));
    tables = {plan};
    return plan.sms >= 1 && *std::min_element(plan.batches.begin(), plan.batches.end()) >= 1 &&
           plan.most_tokens() <= LARGEST_BOUND;
}

int main(int argc, char **argv)
{
    if (argc > 1 && !read_arguments(argc, argv)) {
        fputs(USAGE, stderr);
        return 2;
    }
    return run_benchmark({.nranks = RANKS, .gpu = true}, measure);
}
