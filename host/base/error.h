/* The calling thread's last failure, and the log. Control characters in either become '?'. */
#ifndef WB_HOST_BASE_ERROR_H
#define WB_HOST_BASE_ERROR_H

#include <errno.h>

#include <warpbell.h>

#define WB_ERROR_BYTES 1024
#define WB_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

/* Replaces the sentence. wb_last_error() may be an argument, to put context in front of it. */
void wb_set_error(const char *format, ...) WB_PRINTF(1);

/* The same, followed by ": " and the text for `error`. Returns `error`. */
int wb_set_errno_error(int error, const char *format, ...) WB_PRINTF(2);

/* Adds to the end of the sentence. */
#define wb_extend_error(format, ...) wb_set_error("%s" format, wb_last_error(), __VA_ARGS__)

/* Macros, so that an analyser sees which status comes back. */
#define wb_fail(status, ...) (wb_set_error(__VA_ARGS__), (status))
#define wb_fail_errno(error, ...) \
    (wb_set_errno_error(error, __VA_ARGS__) == ENOMEM ? WB_ERR_NOMEM : WB_ERR_SYSTEM)
#define wb_fail_nomem(what) wb_fail(WB_ERR_NOMEM, "out of host memory for %s", what)

/* Returns from the calling function unless `call` gives WB_OK. */
#define WB_TRY(call)                     \
    do {                                 \
        const wb_status tried_ = (call); \
        if (tried_ != WB_OK)             \
            return tried_;               \
    } while (0)

/* A status with its sentence, kept safe from later calls that overwrite wb_last_error(). */
typedef struct wb_outcome {
    wb_status status;
    char sentence[WB_ERROR_BYTES];
} wb_outcome;

/* These take a failure's sentence from wb_last_error(). An outcome keeps its first failure. */
wb_outcome wb_outcome_of(wb_status status);
void wb_outcome_set(wb_outcome *outcome, wb_status status);

/* Returns the status. A failure's sentence becomes wb_last_error() again. */
wb_status wb_outcome_get(const wb_outcome *outcome);

typedef enum wb_log_level { WB_LOG_NONE, WB_LOG_WARN, WB_LOG_INFO, WB_LOG_DEBUG } wb_log_level;

void wb_log_set_level(wb_log_level level); /* for the whole process */
void wb_log(wb_log_level level, const char *format, ...) WB_PRINTF(2);

/* A warning that other ranks and later communicators of this process do not repeat. */
void wb_warn_once(const char *format, ...) WB_PRINTF(1);

#endif
