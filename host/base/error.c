#include "base/error.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/os.h"

static _Thread_local char last_error[WB_ERROR_BYTES];
static atomic_int log_level = WB_LOG_WARN;

/* Users' text and peers' text end up here; neither may forge a line or drive a terminal. */
static void format_line(char line[WB_ERROR_BYTES], const char *format, va_list args)
{
    vsnprintf(line, WB_ERROR_BYTES, format, args);
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = '?';
}

static void set_error(const char *format, va_list args)
{
    char line[WB_ERROR_BYTES];
    format_line(line, format, args);
    memcpy(last_error, line, strlen(line) + 1);
}

void wb_set_error(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    set_error(format, args);
    va_end(args);
}

wb_status wb_error(wb_status status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    set_error(format, args);
    va_end(args);
    return status;
}

int wb_set_errno_error(int error, const char *format, ...)
{
    char line[WB_ERROR_BYTES], reason[128];
    va_list args;
    va_start(args, format);
    format_line(line, format, args);
    va_end(args);
    wb_set_error("%s: %s%s", line, strerror_r(error, reason, sizeof reason),
                 error == EMFILE ? " (see ulimit -n)" : "");
    return error;
}

const char *wb_last_error(void)
{
    return last_error;
}

void wb_outcome_set(wb_outcome *outcome, wb_status status)
{
    if (outcome->status != WB_OK || status == WB_OK)
        return;
    outcome->status = status;
    snprintf(outcome->sentence, sizeof outcome->sentence, "%s", wb_last_error());
}

wb_status wb_outcome_get(const wb_outcome *outcome)
{
    return outcome->status == WB_OK ? WB_OK : wb_fail(outcome->status, "%s", outcome->sentence);
}

wb_outcome wb_outcome_of(wb_status status)
{
    wb_outcome outcome = {0};
    wb_outcome_set(&outcome, status);
    return outcome;
}

const char *wb_status_name(wb_status status)
{
    static const char *const names[] = {
        [WB_OK] = "WB_OK",
        [WB_ERR_ARG] = "WB_ERR_ARG",
        [WB_ERR_NOMEM] = "WB_ERR_NOMEM",
        [WB_ERR_UNSUPPORTED] = "WB_ERR_UNSUPPORTED",
        [WB_ERR_SYSTEM] = "WB_ERR_SYSTEM",
        [WB_ERR_MISMATCH] = "WB_ERR_MISMATCH",
        [WB_ERR_TIMEOUT] = "WB_ERR_TIMEOUT",
        [WB_ERR_PEER] = "WB_ERR_PEER",
        [WB_ERR_ABORTED] = "WB_ERR_ABORTED",
    };
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown status";
}

void wb_log_set_level(wb_log_level level)
{
    atomic_store(&log_level, (int)level);
}

void wb_log(wb_log_level level, const char *format, ...)
{
    if ((int)level > atomic_load(&log_level))
        return;
    char line[WB_ERROR_BYTES];
    va_list args;
    va_start(args, format);
    format_line(line, format, args);
    va_end(args);
    const sigset_t held = wb_hold_write_signals();
    fprintf(stderr, "warpbell: %s%s\n", level == WB_LOG_WARN ? "warning: " : "", line);
    wb_discard_write_signals(&held);
}

void wb_warn_once(const char *format, ...)
{
    static _Atomic uint64_t warned[256];
    char line[WB_ERROR_BYTES];
    va_list args;
    va_start(args, format);
    format_line(line, format, args);
    va_end(args);
    const uint64_t hash = wb_hash_text(0xcbf29ce484222325u, line);
    for (size_t i = 0; i < WB_COUNT(warned); i++) {
        uint64_t earlier = 0;
        if (atomic_compare_exchange_strong(&warned[i], &earlier, hash))
            break;
        if (earlier == hash)
            return;
    }
    wb_log(WB_LOG_WARN, "%s", line);
}
