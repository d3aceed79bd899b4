/* warpbell-moe-bench: MoE dispatch and combine under any launcher, at the user's shape. It is
 * installed, and uses the public headers alone. */
#include "bench/cluster/batch.h"
#include "bench/cluster/fail.h"

enum { CALLS = 8, SAMPLES = 7 };

typedef struct work {
    const batch *batch;
    bool dispatch, combine;
} work;

static void enqueue(const void *arg)
{
    const work *what = arg;
    const batch *self = what->batch;
    void *stream = self->job->device.stream;
    for (int call = 0; call < CALLS; call++) {
        if (what->dispatch)
            must(wb_moe_dispatch(self->moe, &self->dispatch, WB_MOE_BOTH, stream));
        if (what->combine)
            must(wb_moe_combine(self->moe, &self->combine, WB_MOE_BOTH, stream));
    }
}

static int by_size(const void *a, const void *b)
{
    const double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

/* The slowest rank's median. */
static double microseconds(work what)
{
    const job *ranks = what.batch->job;
    recording calls = {.enqueue = enqueue, .arg = &what};
    double samples[SAMPLES];
    ranks->device.record(&calls);
    for (int i = 0; i < SAMPLES; i++) {
        must(wb_comm_barrier(ranks->comm));
        samples[i] = ranks->device.time(&calls, ranks->comm, ranks->everyone) / CALLS;
        must(wb_moe_status(what.batch->moe, ranks->device.stream));
        must(wb_comm_status(ranks->comm));
    }
    ranks->device.forget(&calls);
    qsort(samples, SAMPLES, sizeof *samples, by_size);
    return job_most(ranks, samples[SAMPLES / 2]);
}

/* Of the mean rank. */
static double crossing_bytes(const batch *self, bool each_choice, size_t row_bytes)
{
    const size_t rows = crossing_rows(&self->given->routing, self->job->rank, self->ids,
                                      self->dispatch.tokens, each_choice);
    return job_total(self->job, (double)(rows * row_bytes)) / self->job->ranks;
}

static void measure(const job *ranks, const options *given, int tokens)
{
    batch self = batch_open(ranks, given, tokens);
    const double dispatch = microseconds((work){&self, .dispatch = true});
    const double combine = microseconds((work){&self, .combine = true});
    const double pair = microseconds((work){&self, .dispatch = true, .combine = true});
    batch_check(&self);
    /* These are collective, so no line is printed before every rank has passed its check. */
    const double out =
        crossing_bytes(&self, false, self.row_bytes + self.scales_a_row * sizeof(float));
    const double back =
        crossing_bytes(&self, self.combine.sum != WB_MOE_EARLY, 2 * (size_t)given->hidden);
    if (ranks->rank == 0)
        printf("%7d %12.1f %12.1f %12.1f %14.2f %14.2f\n", tokens, dispatch, combine, pair,
               out / dispatch / 1e3, back / combine / 1e3);
    batch_close(&self);
}

static void print_head(const job *ranks, const options *given)
{
    job_print(ranks);
    options_print(given);
    printf(
        "\nA time is the slowest rank's median of %d samples, each the mean of %d back to back.\n"
        "GB/s is the mean rank's, of the fewest rows that must pass to and from other ranks.\n\n",
        SAMPLES, CALLS);
    printf("%7s %12s %12s %12s %14s %14s\n", "tokens", "dispatch us", "combine us", "pair us",
           "dispatch GB/s", "combine GB/s");
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0); /* launchers pipe it */
    options given = options_read(argc, argv);
    job ranks = job_join();
    options_fit(&given, ranks.ranks, ranks.gpu_ranks == ranks.ranks);
    if (ranks.rank == 0)
        print_head(&ranks, &given);
    for (int i = 0; i < given.batches; i++)
        measure(&ranks, &given, given.tokens[i]);
    job_leave(&ranks);
    if (ranks.rank == 0)
        puts("\nEvery row and every sum was right.");
    return EXIT_SUCCESS;
}
