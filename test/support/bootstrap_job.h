/* Runs the ranks of a bootstrap as threads or forked processes and records how each one ended. */
#ifndef WB_TEST_BOOTSTRAP_JOB_H
#define WB_TEST_BOOTSTRAP_JOB_H

#include <stdatomic.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/secret.h"
#include "support/resources.h"

enum { JOB_MAX_RANKS = 40, JOB_PATIENCE_MS = 20000 };

typedef struct job_rank job_rank;
typedef wb_status (*job_body)(job_rank *self);

struct job_rank {
    struct bootstrap_job *job;
    int rank, nranks;
    wb_options options;
    wb_settings settings;
    bool forked, started;
    pid_t pid;
    pthread_t thread;
    wb_bootstrap *bootstrap;
    atomic_int losses[JOB_MAX_RANKS]; /* calls of on_loss */
    wb_status status;
    char error[WB_ERROR_BYTES];
};

/* In memory that forked ranks share. */
typedef struct bootstrap_job {
    int nranks, port, port_holder;
    int repeats; /* communicators, one after another */
    job_body body;
    atomic_int stage, other_stage; /* for the test's own use */
    job_rank ranks[JOB_MAX_RANKS];
} bootstrap_job;

/* The ranks are set to meet at a reserved loopback port. */
bootstrap_job *job_new(int nranks, job_body body);
void job_set_timeout(bootstrap_job *job, int timeout_ms);
void job_start(job_rank *rank);
void job_join(job_rank *rank);
void job_run(bootstrap_job *job); /* starts the ranks not yet started, and joins all */

/* These assert, so they are for the main thread. */
void job_expect_rank(const job_rank *rank, wb_status status, const char *part);
void job_expect(bootstrap_job *job, wb_status status, const char *part); /* runs and frees */
void job_free(bootstrap_job *job);

wb_status job_barrier(job_rank *self);
int job_reserve_port(int *port); /* bound, not listening */
int job_connect(int port);       /* waits for a listener */

/* The caller's half of the handshake, by hand. `listener` is a rank, or 0 for the rendezvous. */
bool job_prove(int fd, const wb_secret *secret, int listener);

/* For ranks, which cannot assert. */
#define JOB_CHECK(condition)                                                                 \
    do {                                                                                     \
        if (!(condition))                                                                    \
            return wb_fail(WB_ERR_UNSUPPORTED, "line %d: not %s (%s)", __LINE__, #condition, \
                           wb_last_error());                                                 \
    } while (0)

#define JOB_AWAIT(condition)                                   \
    for (const int64_t until_ = wb_now_ms() + JOB_PATIENCE_MS; \
         !(condition) && wb_now_ms() < until_;)                \
    wb_sleep_us(500)

#endif
