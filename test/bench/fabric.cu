/* The fabric engine over tcp between two CPU ranks on loopback, beside libfabric's fi_pingpong and
 * by its method: one message goes back and forth, and the bytes of both ways count. */
#include <string>

#include "bench/bench.h"
#include "support/command.h"

constexpr size_t LONGEST = 1 << 20, OUTBOX = 4096, INBOX = OUTBOX + LONGEST;
constexpr int ROUNDS = 1000, TIMEOUT_MS = 20000;

/* Of the whole run, or 0 if it is not installed. */
static double fi_pingpong_microseconds(size_t bytes, int round_count)
{
    static command server, client;
    static int runs;
    const std::string size = std::to_string(bytes), rounds = std::to_string(round_count),
                      port = std::to_string(20000 + (getpid() * 32 + runs++) % 10000);
    std::vector<const char *> argv = {"fi_pingpong",  "-p",  "tcp",        "-d",         "lo",
                                      "-e",           "rdm", "-S",         size.c_str(), "-I",
                                      rounds.c_str(), "-B",  port.c_str(), nullptr,      nullptr};
    command_start(&server, argv.data(), nullptr, nullptr);
    argv.end()[-4] = "-P";
    argv.end()[-2] = "127.0.0.1";
    for (int attempt = 0;
         attempt < 5 && command_run(&client, argv.data(), nullptr, TIMEOUT_MS) > 0;)
        attempt++; /* until the server listens */
    command_finish(&server, 1000);
    const char *figures = strchr(client.out, '\n');
    double microseconds = 0;
    if (figures)
        sscanf(figures, "%*s %*s %*s %*s %*s %*s %lf", &microseconds);
    return microseconds * 2 * round_count;
}

static double our_microseconds(world_rank *rank, size_t bytes, uint64_t &round)
{
    const wb_link link = wb_link_to(wb_comm_ctx(rank->comm), 1 - rank->rank, 0);
    const wb_ref signal = wb_at(rank->buffer, 0), outbox = wb_at(rank->buffer, OUTBOX),
                 inbox = wb_at(rank->buffer, INBOX);
    const char filling = char(round / ROUNDS * 2), *arrived = (const char *)wb_local(inbox);
    memset(wb_local(outbox), filling + rank->rank, bytes);
    world_meet(rank);
    const double start = seconds_of(CLOCK_MONOTONIC);
    for (int i = 0; i < ROUNDS; i++) {
        round++;
        if (rank->rank == 1)
            expect_ok(wb_wait(link, signal, round, nullptr, WB_THREAD));
        expect_ok(wb_put_signal(link, inbox, outbox, bytes, signal, WB_SET, round, WB_THREAD));
        if (rank->rank == 0)
            expect_ok(wb_wait(link, signal, round, nullptr, WB_THREAD));
    }
    const double seconds = seconds_of(CLOCK_MONOTONIC) - start;
    expect_ok(wb_flush(link, WB_THREAD));
    expect(size_t(std::count(arrived, arrived + bytes, char(filling + 1 - rank->rank))) == bytes);
    return seconds * 1e6 / (2 * ROUNDS);
}

static const size_t sizes[] = {8, LONGEST};

static void measure(world_rank *rank)
{
    const double *theirs = (const double *)rank->setup->arg;
    uint64_t round = 0;
    for (size_t bytes : sizes) {
        const double ours = median_of([&] { return our_microseconds(rank, bytes, round); });
        if (rank->rank == 0 && *theirs)
            printf("%8zu %12.1f %12.1f %8.2f %9.0f%%\n", bytes, ours, *theirs,
                   double(bytes) / ours / 1e3, 100 * *theirs / ours);
        else if (rank->rank == 0)
            printf("%8zu %12.1f %12s %8.2f\n", bytes, ours, "not found",
                   double(bytes) / ours / 1e3);
        theirs++;
    }
    if (rank->rank == 0)
        printf("An idle proxy takes %.1f%% of a core.\n", idle_proxy_percent(rank));
}

int main()
{
#ifndef WB_LIBFABRIC
    printf("Skipped: this benchmark needs a build with libfabric.\n");
    return 0;
#endif
    setenv("FI_PROVIDER", "tcp", 1);
    std::vector<double> theirs;
    for (size_t bytes : sizes)
        theirs.push_back(
            median_of([&] { /* its first round includes connecting, so that is taken off */
                            return (fi_pingpong_microseconds(bytes, ROUNDS + 1) -
                                    fi_pingpong_microseconds(bytes, 1)) /
                                   (2 * ROUNDS);
            }));
    printf("\nThe fabric engine over tcp on loopback, CPU ranks, microseconds one way. Median of "
           "%d.\n",
           REPEATS);
    printf("%8s %12s %12s %8s %10s\n", "bytes", "Warpbell", "fi_pingpong", "our GB/s", "of its");
    return run_benchmark({.nranks = 2,
                          .processes = true,
                          .engine = "fabric",
                          .buffer_bytes = INBOX + LONGEST,
                          .arg = theirs.data()},
                         measure);
}
