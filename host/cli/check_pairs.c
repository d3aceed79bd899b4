/* Verifies and times every ordered pair of connected ranks, and brings the outcomes to rank 0. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "cli/check.h"
#include "cli/check_kernel.h"

enum { SAMPLE_US = 15000, SAMPLES = 2, BLOCK_THREADS = 1024, TAG_OUTCOMES = 2, TAG_SENTENCE };
enum { SENDING, RECEIVING, ROLES };

/* One rank's side of both directions with one peer. */
typedef struct outcome {
    check_figures figures;
    bool failed[ROLES];
    bool is_connected;
} outcome;

typedef struct tester {
    wb_comm *comm;
    wb_buffer buffer;
    outcome *outcomes;                        /* for each peer */
    char (*sentences)[ROLES][WB_ERROR_BYTES]; /* likewise, where it failed */
} tester;

int check_rounds(int nranks)
{
    return (nranks - 1) | 1;
}

/* The circle method: of an even number, the last rank meets whoever would sit out. */
int check_partner(int nranks, int round, int rank)
{
    const int circle = check_rounds(nranks);
    if (rank == circle)
        return round;
    if (rank == round)
        return nranks > circle ? circle : rank;
    return (2 * round - rank + circle) % circle;
}

static wb_status run(wb_comm *comm, check_args *args, check_task task)
{
    const bool one_thread = task == CHECK_ROUND_TRIPS || task == CHECK_FINISH;
    args->task = task;
    if (wb_builtin_kernel_run(&check_kernel, &comm->job.platform, one_thread ? 1 : BLOCK_THREADS,
                              args))
        return wb_fail(WB_ERR_SYSTEM, "rank %d: %s", comm->job.rank, wb_last_error());
    return wb_comm_status(comm);
}

/* Doubles the count until a kernel is long enough for its launch not to matter. */
static wb_status time_each(wb_comm *comm, check_args *args, check_task task, double *best_us)
{
    args->count = 1;
    for (int samples = 0; samples < SAMPLES;) {
        const int64_t started = wb_now_us();
        WB_TRY(run(comm, args, task));
        const int64_t elapsed = wb_now_us() - started;
        const double each = (double)elapsed / (double)args->count;
        args->number += task == CHECK_ROUND_TRIPS ? args->count : 1;
        if (elapsed < SAMPLE_US)
            args->count *= 2;
        else if (samples++ == 0 || each < *best_us)
            *best_us = each;
    }
    return WB_OK;
}

static wb_status send_to(const tester *t, int peer)
{
    check_args args = {wb_comm_ctx(t->comm), t->buffer, .peer = peer, .number = CHECK_PATTERNS};
    check_figures *figures = &t->outcomes[peer].figures;
    double box_us = 1;
    WB_TRY(run(t->comm, &args, CHECK_SEND_PATTERNS));
    WB_TRY(time_each(t->comm, &args, CHECK_ROUND_TRIPS, &figures->round_trip_us));
    WB_TRY(time_each(t->comm, &args, CHECK_STREAM, &box_us));
    figures->gigabytes_per_second = (double)CHECK_BOX_BYTES / box_us / 1000;
    return run(t->comm, &args, CHECK_FINISH);
}

static wb_status receive_from(const tester *t, int peer)
{
    const wb_platform *platform = &t->comm->job.platform;
    char *recorded = (char *)wb_buffer_ptr(t->comm, t->buffer) + CHECK_DAMAGE_AT;
    check_args args = {wb_comm_ctx(t->comm), t->buffer, .peer = peer};
    check_damage damage = {0};
    /* The peer's kernel may be waiting for us by now, and a fill could queue up behind it. */
    WB_TRY(platform->ops->copy(platform, recorded, &damage, sizeof damage));
    WB_TRY(run(t->comm, &args, CHECK_RECEIVE));
    WB_TRY(platform->ops->copy(platform, &damage, recorded, sizeof damage));
    if (damage.bytes)
        return wb_fail(WB_ERR_SYSTEM, "rank %d: wrong data in a message of %zu bytes from rank %d",
                       t->comm->job.rank, (size_t)damage.bytes, peer);
    return WB_OK;
}

/* Has to outlast a pair whose two ends time out one after the other. */
static wb_status meet(wb_job *job, wb_status status)
{
    const int64_t limit = 3 * (int64_t)wb_job_step_timeout_ms(job);
    const wb_status agreed = wb_bootstrap_agree(job->bootstrap, "warpbell check", status, NULL,
                                                NULL, 0, limit < INT_MAX ? (int)limit : INT_MAX);
    return agreed ? agreed : status;
}

static wb_status test_all(const tester *t)
{
    wb_job *job = &t->comm->job;
    for (int step = 0; step < 2 * check_rounds(job->nranks); step++) {
        const int peer = check_partner(job->nranks, step / 2, job->rank);
        const int role = (job->rank < peer) == (step % 2 == 0) ? SENDING : RECEIVING;
        t->outcomes[peer].is_connected = wb_comm_connected(t->comm, peer);
        if (peer != job->rank && t->outcomes[peer].is_connected &&
            (role == SENDING ? send_to : receive_from)(t, peer) != WB_OK) {
            t->outcomes[peer].failed[role] = true;
            snprintf(t->sentences[peer][role], WB_ERROR_BYTES, "%s", wb_last_error());
            wb_comm_clear_status(t->comm);
        }
        WB_TRY(meet(job, WB_OK)); /* a rank has one inbox for all senders */
    }
    return WB_OK;
}

static wb_status send_outcomes(const tester *t)
{
    const wb_job *job = &t->comm->job;
    WB_TRY(wb_bootstrap_send(job->bootstrap, 0, TAG_OUTCOMES, t->outcomes,
                             (size_t)job->nranks * sizeof *t->outcomes,
                             wb_job_step_timeout_ms(job)));
    for (int peer = 0; peer < job->nranks; peer++)
        for (int role = 0; role < ROLES; role++)
            if (t->outcomes[peer].failed[role])
                WB_TRY(wb_bootstrap_send(job->bootstrap, 0, TAG_SENTENCE, t->sentences[peer][role],
                                         WB_ERROR_BYTES, wb_job_step_timeout_ms(job)));
    return WB_OK;
}

static const char *caveat_of(const wb_facts *a, const wb_facts *b)
{
    if (!a->is_gpu || !b->is_gpu)
        return a->is_gpu || b->is_gpu ? "one end is a CPU rank" : "CPU ranks";
    if (memcmp(a->gpu.uuid, b->gpu.uuid, sizeof a->gpu.uuid) != 0)
        return NULL;
    return a->process == b->process || (a->under_mps && b->under_mps)
               ? "both on one GPU"
               : "both on one GPU, taking turns without MPS";
}

static void add_problem(check_pair *pair, const char *sentence)
{
    char *earlier = pair->problem;
    pair->failed = true;
    if (asprintf(&pair->problem, "%s%s%.*s", earlier ? earlier : "", earlier ? "; " : "",
                 WB_ERROR_BYTES, sentence) < 0)
        pair->problem = NULL;
    free(earlier);
}

/* Rank 0's own come first, and then make room for each other rank's. */
static wb_status collect_outcomes(const tester *t, int rank, check_pair *pairs)
{
    const wb_job *job = &t->comm->job;
    const int n = job->nranks, timeout_ms = wb_job_step_timeout_ms(job);
    if (rank != 0)
        WB_TRY(wb_bootstrap_recv(job->bootstrap, rank, TAG_OUTCOMES, t->outcomes,
                                 (size_t)n * sizeof *t->outcomes, timeout_ms));
    for (int peer = 0; peer < n; peer++) {
        check_pair *ends[ROLES] = {&pairs[rank * n + peer], &pairs[peer * n + rank]};
        ends[SENDING]->route = t->outcomes[peer].is_connected
                                   ? wb_choose_route(&job->cluster, rank, peer)
                                   : WB_ROUTE_NONE;
        ends[SENDING]->caveat = caveat_of(&job->cluster.facts[rank], &job->cluster.facts[peer]);
        ends[SENDING]->figures = t->outcomes[peer].figures;
        for (int role = 0; role < ROLES; role++) {
            if (!t->outcomes[peer].failed[role])
                continue;
            if (rank != 0)
                WB_TRY(wb_bootstrap_recv(job->bootstrap, rank, TAG_SENTENCE,
                                         t->sentences[peer][role], WB_ERROR_BYTES, timeout_ms));
            add_problem(ends[role], t->sentences[peer][role]);
        }
    }
    return WB_OK;
}

static wb_status collect_all(const tester *t, check_report *report)
{
    const size_t n = (size_t)report->nranks;
    report->pairs = calloc(n * n, sizeof *report->pairs);
    if (!report->pairs)
        return wb_fail_nomem("the table of pairs");
    for (int rank = 0; rank < report->nranks; rank++)
        WB_TRY(collect_outcomes(t, rank, report->pairs));
    return WB_OK;
}

static wb_status prepare(tester *t)
{
    const size_t n = (size_t)t->comm->job.nranks;
    t->outcomes = calloc(n, sizeof *t->outcomes);
    t->sentences = calloc(n, sizeof *t->sentences);
    if (!t->outcomes || !t->sentences)
        return wb_fail_nomem("the pairs' outcomes");
    /* Loading, and a first launch, may wait for kernels that will soon be waiting for this rank. */
    WB_TRY(wb_builtin_kernel_load(&check_kernel, &t->comm->job.platform));
    return run(t->comm, &(check_args){0}, CHECK_NOTHING);
}

wb_status check_pairs(wb_comm *comm, check_report *report)
{
    wb_job *job = &comm->job;
    tester t = {.comm = comm};
    WB_TRY(wb_alloc(comm, CHECK_SIGNALS_AT(job->nranks), &t.buffer));
    wb_comm_enter(comm);
    wb_status status = meet(job, prepare(&t));
    if (status == WB_OK)
        status = test_all(&t);
    if (status == WB_OK)
        status = meet(job, job->rank == 0 ? collect_all(&t, report) : send_outcomes(&t));
    wb_comm_leave(comm);
    free(t.outcomes);
    free(t.sentences);
    return status;
}
