/* The results of `warpbell check`, as text and as JSON. */
#include <math.h>
#include <string.h>

#include "cli/check.h"
#include "cli/json.h"

static const struct {
    const char *key, *title;
} items[CHECK_ITEMS] = {
    [CHECK_DRIVER] = {"cuda_driver", "CUDA driver"},
    [CHECK_NVLINK] = {"nvlink", "GPU peers"},
    [CHECK_HELPER] = {"helper", "proxy helper"},
    [CHECK_PORT] = {"port", "port state"},
    [CHECK_GID] = {"gid", "GID"},
    [CHECK_MEMLOCK] = {"memlock", "memlock limit"},
    [CHECK_DEVX] = {"devx", "DEVX permission"},
    [CHECK_DATA_MEMORY] = {"data_memory", "data memory"},
    [CHECK_QUEUE_MEMORY] = {"queue_memory", "queue memory"},
    [CHECK_DOORBELL] = {"doorbell", "doorbell mapping"},
};
static const char *const verdicts[] = {
    [CHECK_SKIPPED] = "skipped", [CHECK_PASS] = "pass", [CHECK_FAIL] = "fail"};

static bool alike(const check_report *report, int item, int a, int b)
{
    if (b < 0 || b >= report->nranks || !report->ranks[a].known || !report->ranks[b].known)
        return false;
    const check_finding *x = &report->ranks[a].findings[item];
    const check_finding *y = &report->ranks[b].findings[item];
    return x->verdict == y->verdict && strcmp(x->detail, y->detail) == 0;
}

/* Ranks with one finding are shown once, under the first of them. */
static bool is_first(const check_report *report, int item, int rank)
{
    for (int earlier = 0; earlier < rank; earlier++)
        if (alike(report, item, rank, earlier))
            return false;
    return report->ranks[rank].known;
}

static int gathered_ranks(const check_report *report)
{
    return report->ranks && report->gathered ? report->nranks : 0;
}

static bool has_pairs(const check_report *report)
{
    return report->pairs && !*report->problem;
}

/* WB_CONNECT=rail leaves some pairs without a link. */
static bool was_tried(const check_report *report, int from, int peer)
{
    return peer != from && report->pairs[from * report->nranks + peer].route != WB_ROUTE_NONE;
}

static const char *route_name(const check_pair *pair)
{
    return pair->route == WB_ROUTE_MAPPED ? "mapped" : "queued";
}

/* As in "ranks 0-3,6". */
static void print_ranks(const check_report *report, int item, int first, FILE *to)
{
    int count = 0;
    for (int rank = first; rank < report->nranks; rank++)
        count += alike(report, item, first, rank);
    fprintf(to, "rank%s %d", count > 1 ? "s" : "", first);
    for (int rank = first + 1; rank < report->nranks; rank++) {
        const bool follows = alike(report, item, first, rank - 1);
        if (alike(report, item, first, rank) && !(follows && alike(report, item, first, rank + 1)))
            fprintf(to, "%c%d", follows ? '-' : ',', rank);
    }
}

static void print_prerequisites(const check_report *report, FILE *to)
{
    fputs("Prerequisites\n", to);
    for (int item = 0; item < CHECK_ITEMS; item++)
        for (int rank = 0; rank < report->nranks; rank++) {
            if (!is_first(report, item, rank))
                continue;
            const check_finding *finding = &report->ranks[rank].findings[item];
            fprintf(to, "  %-18s%-9s", items[item].title, verdicts[finding->verdict]);
            print_ranks(report, item, rank, to);
            fprintf(to, ": %s\n", finding->detail);
        }
    fputc('\n', to);
}

static void print_pair(const check_report *report, int from, int peer, FILE *to)
{
    const check_pair *pair = &report->pairs[from * report->nranks + peer];
    const bool queued = pair->route == WB_ROUTE_QUEUED;
    fprintf(to, "  %4d %4d  %s%s%-7s", from, peer, route_name(pair), queued ? ", " : "  ",
            queued ? report->engine : "");
    if (pair->failed)
        fprintf(to, "fail: %s\n", pair->problem ? pair->problem : "");
    else
        fprintf(to, "verified %10.2f us %8.2f GB/s%s%s\n", pair->figures.round_trip_us,
                pair->figures.gigabytes_per_second, pair->caveat ? "  " : "",
                pair->caveat ? pair->caveat : "");
}

/* Returns whether any figure has a caveat. */
static bool print_pairs(const check_report *report, const char *step_down, FILE *to)
{
    fprintf(to, "Pairs%s%s\n", report->setting ? " with " : "",
            report->setting ? report->setting : "");
    for (int rank = 0; rank < gathered_ranks(report); rank++) {
        const check_rank *its = &report->ranks[rank];
        fprintf(to, "  rank %d: %s", rank, its->device);
        if (*its->summary)
            fprintf(to, ", %s engine: %s", report->engine, its->summary);
        fputc('\n', to);
    }
    if (step_down)
        fprintf(to, "  fail: the job stepped down: %s\n", step_down);
    if (!has_pairs(report)) {
        fprintf(to, "  fail: %s\n\n", report->problem);
        return false;
    }
    bool caveats = false;
    fputs("  from   to  route         data        round trip     bandwidth\n", to);
    for (int from = 0; from < report->nranks; from++)
        for (int peer = 0; peer < report->nranks; peer++)
            if (was_tried(report, from, peer)) {
                print_pair(report, from, peer, to);
                caveats |= report->pairs[from * report->nranks + peer].caveat != NULL;
            }
    fputc('\n', to);
    return caveats;
}

void check_print_text(const check_results *results, FILE *to)
{
    if (results->reports[0].ranks)
        print_prerequisites(&results->reports[0], to);
    bool caveats = false;
    for (int i = 0; i < results->count; i++)
        caveats |=
            print_pairs(&results->reports[i], check_step_down(results, &results->reports[i]), to);
    if (has_pairs(&results->reports[0]))
        fputs("A round trip is 8 bytes and a signal each way; bandwidth is one block's 1 MiB puts "
              "on one channel.\n",
              to);
    if (caveats)
        fputs("Figures of CPU ranks, or of ranks on one GPU, are not those of an NVLink or of a "
              "wire between GPUs.\n",
              to);
    fprintf(to, "Result: %s\n", check_passed(results) ? "pass" : "fail");
}

static void write_finding(json_writer *json, const check_report *report, int item, int first)
{
    const check_finding *finding = &report->ranks[first].findings[item];
    json_begin_object(json, NULL);
    json_string(json, "name", items[item].key);
    json_string(json, "result", verdicts[finding->verdict]);
    json_string(json, "detail", finding->detail);
    json_begin_array(json, "ranks");
    for (int rank = first; rank < report->nranks; rank++)
        if (alike(report, item, first, rank))
            json_integer(json, NULL, rank);
    json_end_array(json);
    json_end_object(json);
}

static void write_pair(json_writer *json, const check_report *report, int from, int peer)
{
    const check_pair *pair = &report->pairs[from * report->nranks + peer];
    const check_figures figures = pair->failed ? (check_figures){NAN, NAN} : pair->figures;
    json_begin_object(json, NULL);
    json_integer(json, "from", from);
    json_integer(json, "to", peer);
    json_string(json, "route", route_name(pair));
    json_bool(json, "verified", !pair->failed);
    json_real(json, "round_trip_us", figures.round_trip_us);
    json_real(json, "gigabytes_per_second", figures.gigabytes_per_second);
    json_string(json, "caveat", pair->caveat);
    json_string(json, "problem", pair->problem);
    json_end_object(json);
}

static void write_report(json_writer *json, const check_report *report, const char *step_down)
{
    json_begin_object(json, NULL);
    json_string(json, "setting", report->setting);
    json_string(json, "engine", report->engine);
    json_string(json, "problem", *report->problem ? report->problem : NULL);
    json_string(json, "step_down", step_down);
    json_begin_array(json, "ranks");
    for (int rank = 0; rank < gathered_ranks(report); rank++) {
        const check_rank *its = &report->ranks[rank];
        json_begin_object(json, NULL);
        json_string(json, "device", its->device);
        json_string(json, "summary", *its->summary ? its->summary : NULL);
        json_end_object(json);
    }
    json_end_array(json);
    json_begin_array(json, "pairs");
    for (int from = 0; has_pairs(report) && from < report->nranks; from++)
        for (int peer = 0; peer < report->nranks; peer++)
            if (was_tried(report, from, peer))
                write_pair(json, report, from, peer);
    json_end_array(json);
    json_end_object(json);
}

void check_print_json(const check_results *results, FILE *to)
{
    const check_report *first = &results->reports[0];
    json_writer json = {.to = to};
    json_begin_object(&json, NULL);
    json_string(&json, "version", wb_version());
    json_bool(&json, "passed", check_passed(results));
    json_begin_array(&json, "prerequisites");
    for (int item = 0; first->ranks && item < CHECK_ITEMS; item++)
        for (int rank = 0; rank < first->nranks; rank++)
            if (is_first(first, item, rank))
                write_finding(&json, first, item, rank);
    json_end_array(&json);
    json_begin_array(&json, "runs");
    for (int i = 0; i < results->count; i++)
        write_report(&json, &results->reports[i], check_step_down(results, &results->reports[i]));
    json_end_array(&json);
    json_end_object(&json);
}
