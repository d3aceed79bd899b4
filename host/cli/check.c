/* `warpbell check`, as one rank of a job or as two threads. */
#include "cli/check.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "cli/cli.h"

enum { DEFAULT_TIMEOUT_MS = 10000, TAG_RANK = 1 };

static const char usage[] = "usage: warpbell check [--json]\n";
static const char help[] =
    "\nTries each prerequisite of the RDMA engines, then verifies and times every pair of ranks.\n"
    "Alone it runs two ranks as threads; under a launcher it is one rank, and rank 0 prints.\n"
    "Exits with 1 if a prerequisite or a pair fails, or if the job steps down from an engine that\n"
    "its adapter could serve. A missing GPU or adapter is no failure.\n\n"
    "  --json  print one JSON object\n";
static const char checking[] = "warpbell check";

static void keep_problem(check_report *report)
{
    snprintf(report->problem, sizeof report->problem, "%s", wb_last_error());
}

/* Only now, since a launcher may take far longer to start the ranks. */
static void shorten_deadline(wb_comm *comm)
{
    for (int i = 0; i < WB_SETTING_COUNT; i++) {
        const wb_setting_info info = wb_settings_describe(&comm->job.settings, i);
        if (info.origin != WB_ORIGIN_DEFAULT)
            continue;
        wb_comm_set_timeouts(comm, strcmp(info.name, "WB_TIMEOUT_MS") ? 0 : DEFAULT_TIMEOUT_MS,
                             strcmp(info.name, "WB_LINK_TIMEOUT_MS") ? 0 : DEFAULT_TIMEOUT_MS);
    }
}

static wb_status share_ranks(const wb_job *job, check_rank *ranks)
{
    if (job->rank != 0)
        return wb_bootstrap_send(job->bootstrap, 0, TAG_RANK, &ranks[job->rank], sizeof *ranks,
                                 wb_job_step_timeout_ms(job));
    for (int rank = 1; rank < job->nranks; rank++)
        WB_TRY(wb_bootstrap_recv(job->bootstrap, rank, TAG_RANK, &ranks[rank], sizeof *ranks,
                                 wb_job_step_timeout_ms(job)));
    return WB_OK;
}

static void keep_step_down(const wb_comm *comm, check_report *report)
{
    snprintf(report->step_down, sizeof report->step_down, "%s", comm->step_downs);
    for (int rank = 0; rank < report->nranks && !*report->step_down; rank++)
        if (report->ranks[rank].fell_back)
            snprintf(report->step_down, sizeof report->step_down,
                     "a host thread rings rank %d's doorbells; its start-up warning says why",
                     rank);
}

static wb_status check_job(wb_comm *comm, check_report *report)
{
    wb_job *job = &comm->job;
    check_rank *mine = &report->ranks[job->rank];
    if (!report->setting) {
        check_prerequisites(&job->settings, &job->platform,
                            job->cluster.facts[job->rank].local_rank, mine->findings);
        check_communicator(comm, mine->findings);
    }
    snprintf(mine->device, sizeof mine->device, "%s%s",
             wb_platform_is_gpu(&job->platform) ? "GPU " : "CPU", job->platform.gpu.pci);
    snprintf(mine->summary, sizeof mine->summary, "%s", comm->engine ? comm->engine->summary : "");
    mine->fell_back = comm->engine && comm->engine->ops == &wb_mlx5_engine &&
                      comm->engine->link_flags & WBI_LINK_CPU_DOORBELL &&
                      job->settings.doorbell != WB_DOORBELL_CPU;
    report->engine = wb_comm_engine(comm);
    WB_TRY(wb_job_agree(job, checking, share_ranks(job, report->ranks), NULL, NULL, 0));
    report->gathered = true;
    keep_step_down(comm, report);
    shorten_deadline(comm);
    return check_pairs(comm, report);
}

wb_comm *check_run_rank(const wb_options *options, int local_rank, check_report *report)
{
    wb_settings settings;
    wb_settings_load(options, &settings); /* wb_comm_create tells all ranks of a bad one */
    report->rank = settings.rank;
    report->nranks = settings.nranks;
    report->ranks = calloc((size_t)settings.nranks, sizeof *report->ranks);
    if (!report->ranks) {
        (void)wb_fail_nomem("the ranks' results");
        keep_problem(report);
        return NULL;
    }
    check_rank *mine = &report->ranks[settings.rank];
    mine->known = true;
    wb_comm *comm;
    if (wb_comm_create(options, &comm) != WB_OK || check_job(comm, report) != WB_OK)
        keep_problem(report);
    if (!comm && !report->setting) /* rank 0 is the first of its machine under any launcher */
        check_prerequisites(&settings, NULL, settings.rank ? local_rank : 0, mine->findings);
    return comm;
}

static void free_report(check_report *report)
{
    for (int i = 0; report->pairs && i < report->nranks * report->nranks; i++)
        free(report->pairs[i].problem);
    free(report->pairs);
    free(report->ranks);
}

void check_free(check_results *results)
{
    for (int i = 0; i < results->count; i++)
        free_report(&results->reports[i]);
}

/* Whether the rank's adapter could have carried a better engine than the job's. */
static bool deserves_better(const check_rank *rank, const char *engine)
{
    const check_finding *findings = rank->findings;
    if (findings[CHECK_PORT].verdict != CHECK_PASS)
        return false;
    return findings[CHECK_DEVX].verdict != CHECK_SKIPPED ||
           (findings[CHECK_DATA_MEMORY].verdict != CHECK_SKIPPED &&
            strcmp(engine, wb_engine_name(WB_ENGINE_VERBS)) != 0);
}

const char *check_step_down(const check_results *results, const check_report *report)
{
    const check_report *first = &results->reports[0];
    for (int rank = 0; *report->step_down && first->ranks && rank < first->nranks; rank++)
        if (deserves_better(&first->ranks[rank], report->engine))
            return report->step_down;
    return NULL;
}

bool check_passed(const check_results *results)
{
    bool failed = false;
    for (const check_report *r = results->reports; r < results->reports + results->count; r++) {
        failed |= *r->problem || check_step_down(results, r);
        for (int i = 0; r->ranks && i < r->nranks * CHECK_ITEMS; i++)
            failed |= r->ranks[i / CHECK_ITEMS].findings[i % CHECK_ITEMS].verdict == CHECK_FAIL;
        for (int i = 0; r->pairs && i < r->nranks * r->nranks; i++)
            failed |= r->pairs[i].failed;
    }
    return !failed;
}

typedef struct thread_rank {
    wb_options options;
    check_report report;
} thread_rank;

static void *run_thread(void *arg)
{
    thread_rank *rank = arg;
    wb_comm_destroy(check_run_rank(&rank->options, rank->options.rank, &rank->report));
    return NULL;
}

/* Neither thread has a current GPU, so each takes its own where there are two. */
static check_report run_two_threads(const char *setting)
{
    const char *const settings[] = {setting, NULL};
    wb_id id;
    thread_rank ranks[2];
    for (int rank = 0; rank < 2; rank++) {
        ranks[rank] = (thread_rank){WB_OPTIONS_INIT, {.setting = setting}};
        ranks[rank].options.rank = rank;
        ranks[rank].options.nranks = 2;
        ranks[rank].options.id = &id;
        ranks[rank].options.settings = settings;
    }
    check_report *report = &ranks[0].report;
    pthread_t thread;
    if (wb_id_create(&id) != WB_OK ||
        wb_thread_start(&thread, "wb-check", run_thread, &ranks[1]) != WB_OK) {
        keep_problem(report);
        return *report;
    }
    run_thread(&ranks[0]);
    pthread_join(thread, NULL);
    if (report->ranks && ranks[1].report.ranks)
        report->ranks[1] = ranks[1].report.ranks[1]; /* even without a communicator */
    free_report(&ranks[1].report);
    return *report;
}

void check_alone(check_results *results)
{
    setenv("WB_IFNAME", "lo", 1);              /* wb_id_create takes no options */
    setenv("CUDA_MODULE_LOADING", "EAGER", 0); /* the two ranks share a GPU's context */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", 1);
    *results = (check_results){1, {run_two_threads(NULL)}};
    const check_pair *pairs = results->reports[0].pairs;
    if (pairs && pairs[1].route == WB_ROUTE_MAPPED)
        results->reports[results->count++] = run_two_threads("WB_P2P=0");
}

static bool print(const check_results *results, bool json)
{
    (json ? check_print_json : check_print_text)(results, stdout);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return check_passed(results);
    complain("cannot write the results: %s", strerror(errno));
    return false;
}

static bool run_as_rank(check_results *results, bool json)
{
    check_report *report = &results->reports[results->count++];
    wb_comm *comm = check_run_rank(&(wb_options)WB_OPTIONS_INIT, CHECK_ANY_LOCAL_RANK, report);
    const bool passed = (report->rank != 0 && report->gathered) || print(results, json);
    /* After the printing, since a launcher may end the job as soon as one rank fails. */
    wb_status agreed = passed ? WB_OK : wb_fail(WB_ERR_SYSTEM, "the check failed");
    if (comm)
        agreed = wb_job_agree(&comm->job, checking, agreed, NULL, NULL, 0);
    if (passed && agreed != WB_OK && agreed != WB_ERR_SYSTEM)
        complain("%s", wb_last_error());
    wb_comm_destroy(comm);
    return agreed == WB_OK;
}

int check_main(int argc, char **argv)
{
    bool json;
    int exit_status;
    if (!parse_report_options(argc, argv, usage, help, &json, &exit_status))
        return exit_status;
    /* Ranks that have to print for themselves should not cut into each other's lines. */
    static char output[1 << 16];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    check_results results = {0};
    wb_settings settings;
    const wb_status loaded = wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings);
    if (settings.nranks == 1 && loaded == WB_OK)
        check_alone(&results);
    else if (settings.nranks == 1)
        keep_problem(&results.reports[results.count++]);
    const bool passed = settings.nranks > 1 ? run_as_rank(&results, json) : print(&results, json);
    check_free(&results);
    return !passed;
}
