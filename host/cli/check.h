/* `warpbell check`: what it finds, and the calls between its files. */
#ifndef WB_CLI_CHECK_H
#define WB_CLI_CHECK_H

#include <stdio.h>

#include "base/error.h"
#include "comm/comm.h"

typedef enum check_verdict { CHECK_SKIPPED, CHECK_PASS, CHECK_FAIL } check_verdict;

/* In the order of the trials: one that fails may leave the later ones skipped. */
typedef enum check_item {
    CHECK_DRIVER,
    CHECK_NVLINK,
    CHECK_HELPER,
    CHECK_PORT,
    CHECK_GID,
    CHECK_MEMLOCK,
    CHECK_DEVX,
    CHECK_DATA_MEMORY,
    CHECK_QUEUE_MEMORY,
    CHECK_DOORBELL,
    CHECK_ITEMS
} check_item;

typedef struct check_finding {
    check_verdict verdict;
    char detail[WB_ERROR_BYTES]; /* what was found, the cure, or the reason for skipping */
} check_finding;

typedef struct check_rank {
    bool known;
    bool fell_back; /* a host thread rings its adapter's doorbells, unasked */
    check_finding findings[CHECK_ITEMS];
    char device[32]; /* "CPU" or "GPU 0000:3b:00.0" */
    char summary[sizeof((wb_engine *)0)->summary];
} check_rank;

typedef struct check_figures {
    double round_trip_us, gigabytes_per_second;
} check_figures;

/* One direction between two ranks. */
typedef struct check_pair {
    wb_route route;
    const char *caveat; /* why the figures are not those of a link between GPUs, or NULL */
    check_figures figures;
    bool failed;
    char *problem;
} check_pair;

/* What one communicator showed. Only rank 0's tells of other ranks. */
typedef struct check_report {
    int rank, nranks;
    const char *setting; /* the one that we added to the user's, or NULL */
    const char *engine;
    bool gathered;                  /* rank 0 has every rank's prerequisites */
    char problem[WB_ERROR_BYTES];   /* why there are no pairs */
    char step_down[WB_ERROR_BYTES]; /* why the job does not run in the best way, or "" */
    check_rank *ranks;
    check_pair *pairs; /* [from * nranks + to], or NULL */
} check_report;

/* The prerequisites are those of the first report. */
typedef struct check_results {
    int count;
    check_report reports[2];
} check_results;

enum { CHECK_ANY_LOCAL_RANK = -1 };

/* Local. Without a `platform` it opens the one that the settings ask for, or with
 * CHECK_ANY_LOCAL_RANK each that they might give. */
void check_prerequisites(const wb_settings *settings, const wb_platform *platform, int local_rank,
                         check_finding findings[CHECK_ITEMS]);

/* Adds what only a communicator shows. */
void check_communicator(const wb_comm *comm, check_finding findings[CHECK_ITEMS]);

/* Collective. Sets report->pairs on rank 0; a pair that fails is no failure of the call. */
wb_status check_pairs(wb_comm *comm, check_report *report);

/* Whom `rank` meets in `round`, of check_rounds(nranks); itself when it sits out. */
int check_rounds(int nranks);
int check_partner(int nranks, int round, int rank);

/* Returns the communicator, or NULL, and then `local_rank` says what to examine. A report with a
 * `setting` gets no prerequisites. */
wb_comm *check_run_rank(const wb_options *options, int local_rank, check_report *report);

/* Runs two ranks as threads. */
void check_alone(check_results *results);
/* The step-down of `report` if that is a failure, else NULL. */
const char *check_step_down(const check_results *results, const check_report *report);
bool check_passed(const check_results *results);
void check_free(check_results *results);

void check_print_text(const check_results *results, FILE *to);
void check_print_json(const check_results *results, FILE *to);

#endif
