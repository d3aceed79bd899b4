#include "job/job.h"

#include <stdlib.h>
#include <string.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"
#include "base/os.h"
#include "job/nvlink.h"
#include "job/seats.h"

enum {
    SHORTEST_STEP_TIMEOUT_MS = 60000,
    /* How long a rank with a bad setting looks for the others, to tell them. */
    BAD_NEWS_TIMEOUT_MS = 3000
};

static const char creating[] = "wb_comm_create";

int wb_job_step_timeout_ms(const wb_job *job)
{
    const int timeout_ms = job->timeout_ms;
    return timeout_ms > SHORTEST_STEP_TIMEOUT_MS ? timeout_ms : SHORTEST_STEP_TIMEOUT_MS;
}

int wb_job_set_timeouts(wb_job *job, int timeout_ms, int link_timeout_ms)
{
    if (timeout_ms)
        job->timeout_ms = timeout_ms;
    if (link_timeout_ms)
        job->has_link_timeout = true;
    return timeout_ms && !job->has_link_timeout ? wb_settings_default_link_timeout_ms(timeout_ms)
                                                : link_timeout_ms;
}

static wb_status agree_within(wb_job *job, const char *what, wb_status status, const void *mine,
                              void *all, size_t bytes, int timeout_ms)
{
    const wb_status agreed =
        wb_bootstrap_agree(job->bootstrap, what, status, mine, all, bytes, timeout_ms);
    const char *lowest =
        all ? (char *)all + (size_t)wb_bootstrap_lowest(job->bootstrap) * bytes : NULL;
    for (int rank = 0; agreed == WB_OK && lowest && rank < job->nranks; rank++)
        if (!wb_bootstrap_has(job->bootstrap, rank))
            memcpy((char *)all + (size_t)rank * bytes, lowest, bytes);
    return agreed != WB_OK ? agreed : status;
}

wb_status wb_job_meet(wb_job *job, const char *what, wb_status status, const void *mine, void *all,
                      size_t bytes)
{
    return agree_within(job, what, status, mine, all, bytes, job->timeout_ms);
}

wb_status wb_job_agree(wb_job *job, const char *what, wb_status status, const void *mine, void *all,
                       size_t bytes)
{
    return agree_within(job, what, status, mine, all, bytes, wb_job_step_timeout_ms(job));
}

wb_status wb_job_any(wb_job *job, const char *what, wb_status status, bool mine, bool *any)
{
    bool *all = calloc((size_t)job->nranks, sizeof *all);
    status = wb_job_agree(job, what, all ? status : wb_fail_nomem("the list of ranks"), &mine, all,
                          sizeof mine);
    for (int rank = 0; status == WB_OK && all && rank < job->nranks; rank++)
        *any |= all[rank];
    free(all);
    return status;
}

int wb_job_queued_peers(const wb_job *job)
{
    int count = 0;
    for (int peer = 0; peer < job->nranks; peer++)
        count += wb_job_queues(job, peer);
    return count;
}

bool wb_job_has_lost(const wb_job *job, int rank)
{
    return wb_load32(wbi_lost_words(job->control) + rank) != 0;
}

/* Joins the job briefly, only so that the other ranks fail with this rank's bad setting instead of
 * timing out. Always returns that failure. */
static wb_status spread_bad_settings(wb_job *job, const wb_options *options, wb_status status,
                                     wb_loss_handler on_loss, void *arg)
{
    const wb_outcome failure = wb_outcome_of(status);
    if (job->settings.timeout_ms > BAD_NEWS_TIMEOUT_MS)
        job->settings.timeout_ms = BAD_NEWS_TIMEOUT_MS;
    if (job->settings.can_meet &&
        wb_bootstrap_create(options, &job->settings, on_loss, arg, &job->bootstrap) == WB_OK)
        agree_within(job, creating, wb_outcome_get(&failure), NULL, NULL, sizeof(wb_facts),
                     BAD_NEWS_TIMEOUT_MS);
    return wb_outcome_get(&failure);
}

/* Refuses ranks of two launches that met at one address (see wb_launch_mark). The mark is not mixed
 * into the secret, because a rank that has no mark must still get in. */
static wb_status check_marks(const wb_job *job)
{
    const wb_facts *facts = job->cluster.facts;
    int first = -1;
    for (int rank = 0; rank < job->nranks; rank++) {
        if (!facts[rank].launch_mark)
            continue;
        if (first < 0)
            first = rank;
        if (facts[rank].launch_mark != facts[first].launch_mark)
            return wb_fail(WB_ERR_MISMATCH,
                           "ranks %d and %d were launched as different jobs: give each job its own "
                           "WB_ADDRESS and WB_TOKEN",
                           first, rank);
    }
    return WB_OK;
}

static wb_status gather_facts(wb_job *job, const char *what, wb_status status, wb_facts mine)
{
    wb_facts *all = job->cluster.facts;
    WB_TRY(wb_job_agree(job, what, status, &mine, all, sizeof mine));
    for (int rank = 0; rank < job->nranks; rank++)
        if (!wb_bootstrap_has(job->bootstrap, rank))
            all[rank] = (wb_facts){.absent = true};
    return wb_check_agreement(&job->cluster);
}

static wb_facts with_own_gpu(const wb_job *job, wb_facts mine)
{
    const wb_platform *platform = &job->platform;
    mine.is_gpu = wb_platform_is_gpu(platform);
    mine.under_mps = platform->under_mps;
    mine.gpu = platform->gpu;
    if (job->settings.mnnvl && platform->nvlink_domain)
        mine.nvlink_domain = wb_hash_text(platform->nvlink_domain, job->settings.host_id);
    return mine;
}

/* Gathers every rank's wb_facts, in two rounds. A rank's GPU may depend on how many ranks of its
 * machine come before it, so the facts about GPUs follow in the second. */
static wb_status exchange_facts(wb_job *job, bool at_address)
{
    const wb_settings *settings = &job->settings;
    const uint64_t machine = wb_machine_id();
    wb_facts mine = {.process = wb_process_id(),
                     .kernel = wb_kernel_id(),
                     .machine = machine,
                     .host = wb_hash_text(machine, settings->host_id),
                     .label = wb_hash_text(0, settings->host_id),
                     .launch_mark = at_address ? wb_launch_mark(&settings->launch) : 0,
                     .p2p = settings->p2p,
                     .engine = settings->engine,
                     .channels = settings->channels,
                     .connect = settings->connect,
                     .max_ranks = job->max_ranks};
    wb_facts *all = job->cluster.facts = calloc((size_t)job->max_ranks, sizeof *all);
    job->links = calloc((size_t)job->max_ranks, sizeof *job->links);
    job->seats = calloc((size_t)job->max_ranks, sizeof *job->seats);
    if (!all || !job->links || !job->seats)
        return wb_job_agree(job, creating, wb_fail_nomem("the ranks' facts"), NULL, NULL,
                            sizeof mine);
    WB_TRY(gather_facts(job, creating, WB_OK, mine));
    WB_TRY(check_marks(job));

    for (int rank = 0; rank < job->rank; rank++) {
        mine.local_rank += all[rank].machine == machine;
        mine.rail += all[rank].host == mine.host;
    }
    const wb_launch *launch = &settings->launch;
    /* A newcomer learns its seat when it is admitted, and may have its parent's variables. */
    const bool is_outside = wb_bootstrap_is_outside(job->bootstrap);
    const bool is_launched =
        launch->launcher && launch->local_rank >= 0 && (!is_outside || launch->rank == job->rank);
    const int seat = is_launched ? launch->local_rank : is_outside ? WB_UNSEATED : mine.local_rank;
    if (!is_outside)
        wb_settings_for_local_rank(&job->settings, seat);
    const wb_status opened = wb_platform_open(settings->device, seat, &job->platform);
    return gather_facts(job, creating, opened, with_own_gpu(job, mine));
}

/* Gathers the table of who can map whose memory: a row for each rank, and a column for each rank of
 * its machine. This rank builds its own row in a spare one at the end. */
static wb_status exchange_reach(wb_job *job, const char *what)
{
    wb_cluster *cluster = &job->cluster;
    const wb_facts *mine = &cluster->facts[job->rank];
    cluster->width = 1;
    for (int rank = 0; rank < job->nranks; rank++)
        if (cluster->facts[rank].local_rank >= cluster->width)
            cluster->width = cluster->facts[rank].local_rank + 1;
    const size_t width = (size_t)cluster->width;
    free(cluster->reach);
    cluster->reach = calloc((size_t)job->nranks + 1, width);
    if (!cluster->reach)
        return wb_job_agree(job, what, wb_fail_nomem("the routes"), NULL, NULL, width);
    uint8_t *row = cluster->reach + (size_t)job->nranks * width;
    for (int rank = 0; rank < job->nranks; rank++) {
        const wb_facts *peer = &cluster->facts[rank];
        if (peer->machine == mine->machine && peer->is_gpu == mine->is_gpu)
            row[peer->local_rank] = (uint8_t)job->platform.ops->reach(&job->platform, &peer->gpu);
    }
    return wb_job_agree(job, what, WB_OK, row, cluster->reach, width);
}

static void warn_of_time_slicing(const wb_job *job)
{
    int pair[2];
    if (job->rank == 0 && wb_find_time_sliced_pair(&job->cluster, pair))
        wb_warn_once("ranks %d and %d are processes on one GPU without MPS, so their kernels "
                     "take turns and a round trip costs milliseconds; start them with "
                     "`warpbell run --mps`, or give each a GPU",
                     pair[0], pair[1]);
}

/* Threads on one GPU share a context. So whatever waits there for one rank's kernel keeps another's
 * from starting, and the first may be waiting for the second. */
static void warn_of_shared_context(const wb_job *job)
{
    enum { STREAMS_OF_A_RANK = 3, USUAL_CONNECTIONS = 8, MOST_CONNECTIONS = 32 };
    const wb_facts *mine = &job->cluster.facts[job->rank];
    int sharers = 0;
    for (const wb_facts *each = job->cluster.facts; each < job->cluster.facts + job->nranks; each++)
        sharers += each->is_gpu && each->process == mine->process &&
                   memcmp(each->gpu.uuid, mine->gpu.uuid, sizeof mine->gpu.uuid) == 0;
    if (sharers < 2)
        return;
    const char *chosen = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const long connections = chosen && *chosen ? strtol(chosen, NULL, 10) : USUAL_CONNECTIONS;
    const bool too_few =
        connections < MOST_CONNECTIONS && connections < (long)sharers * STREAMS_OF_A_RANK;
    if (job->platform.loads_lazily || too_few)
        wb_warn_once("ranks are threads on one GPU, where one's waiting kernel can keep another's "
                     "from starting; before CUDA starts, set%s%s",
                     job->platform.loads_lazily ? " CUDA_MODULE_LOADING=EAGER" : "",
                     too_few ? " CUDA_DEVICE_MAX_CONNECTIONS=32" : "");
}

static wb_status find_routes(wb_job *job, const char *what)
{
    WB_TRY(exchange_reach(job, what));
    WB_TRY(wb_nvlink_settle(job, what));
    wb_links_plan(&job->cluster, job->rank, false, job->links);
    warn_of_time_slicing(job);
    warn_of_shared_context(job);
    return WB_OK;
}

static wb_status learn_anew(wb_job *job, const char *what)
{
    wb_facts mine = with_own_gpu(job, job->cluster.facts[job->rank]);
    const bool is_new = wb_bootstrap_is_newcomer(job->bootstrap, job->rank);
    if (is_new)
        mine.local_rank = mine.rail = WB_UNSEATED;
    else
        wb_seats_remember(job);
    for (int rank = job->nranks; rank < wb_bootstrap_nranks(job->bootstrap); rank++)
        job->cluster.facts[rank] = (wb_facts){.absent = true};
    job->nranks = job->cluster.nranks = wb_bootstrap_nranks(job->bootstrap);
    WB_TRY(gather_facts(job, what, WB_OK, mine));
    WB_TRY(wb_seats_find(job, what));
    if (is_new)
        wb_settings_for_local_rank(&job->settings, job->cluster.facts[job->rank].local_rank);
    return find_routes(job, what);
}

wb_status wb_job_learn_anew(wb_job *job, const char *what)
{
    const wb_status status = learn_anew(job, what);
    /* The facts and the table of reach may no longer fit each other. */
    for (int rank = 0; status != WB_OK && rank < job->nranks; rank++)
        job->cluster.facts[rank].absent = rank != job->rank;
    return status;
}

static wb_status join(wb_job *job, const wb_options *options, wb_loss_handler on_loss, void *arg)
{
    job->platform = wb_cpu_platform();
    wb_status loaded = wb_settings_load(options, &job->settings);
    if (options->refusal)
        loaded = wb_fail(WB_ERR_ARG, "%s", options->refusal);
    if (options->layout != WB_LAYOUT_VERSION)
        loaded =
            wb_fail(WB_ERR_MISMATCH,
                    "the program was compiled for layout version %u, but "
                    "libwarpbell %s has layout version %d: rebuild it with this library's headers",
                    options->layout, wb_version(), WB_LAYOUT_VERSION);
    if (loaded == WB_OK && options->max_ranks &&
        (options->max_ranks < job->settings.nranks || options->max_ranks > WB_MAX_RANKS))
        loaded = wb_fail(WB_ERR_ARG, "max_ranks is %d; it must be 0, or from nranks (%d) to %d",
                         options->max_ranks, job->settings.nranks, WB_MAX_RANKS);
    if (loaded != WB_OK)
        return spread_bad_settings(job, options, loaded, on_loss, arg);
    job->settings.max_ranks = options->max_ranks;
    job->rank = job->settings.rank;
    job->nranks = job->cluster.nranks = job->settings.nranks;
    job->max_ranks = wb_settings_max_ranks(&job->settings);
    job->most_adapters = WBI_MAX_ADAPTERS;
    job->timeout_ms = job->settings.timeout_ms;
    job->has_link_timeout = job->settings.has_link_timeout;
    WB_TRY(wb_bootstrap_create(options, &job->settings, on_loss, arg, &job->bootstrap));
    WB_TRY(exchange_facts(job, !options->id && !options->allgather && *job->settings.address));
    return find_routes(job, creating);
}

wb_status wb_job_join(wb_job *job, const wb_options *options, wb_loss_handler on_loss, void *arg)
{
    const wb_status status = join(job, options, on_loss, arg);
    /* A failed rank 0 closes the id's listener. Other ranks must not: they may be threads in the
     * process of a rank 0 that has yet to take the listener over. */
    if (status == WB_OK || !options->id || options->rank > 0 || job->settings.rank > 0)
        return status;
    const wb_outcome failure = wb_outcome_of(status);
    wb_id_destroy(options->id);
    return wb_outcome_get(&failure);
}

void wb_job_leave(wb_job *job)
{
    if (job->bootstrap)
        wb_bootstrap_destroy(job->bootstrap);
    job->bootstrap = NULL;
}

void wb_job_close(wb_job *job)
{
    job->platform.ops->close(&job->platform);
    free(job->cluster.facts);
    free(job->cluster.reach);
    free(job->links);
    free(job->seats);
}
