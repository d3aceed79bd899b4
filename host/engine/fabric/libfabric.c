#include "engine/fabric/libfabric.h"

#include <signal.h>

#include "base/error.h"
#include "base/os.h"

wb_libfabric_table wb_libfabric;

static wb_status load_status;
static char load_error[WB_ERROR_BYTES];

/* Distributions link libfabric with PSM, which installs handlers for these signals as it is loaded.
 * We put the program's own handlers back. */
static const int stolen_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};

static void load(void)
{
#define FABRIC_SYMBOL(name) WB_SYMBOL(wb_libfabric_table, name, false)
    static const wb_symbol symbols[] = {WB_SYMBOL(wb_libfabric_table, fi_open, true)
                                            WB_LIBFABRIC_FUNCTIONS(FABRIC_SYMBOL)};
    struct sigaction actions[WB_COUNT(stolen_signals)];
    for (size_t i = 0; i < WB_COUNT(stolen_signals); i++)
        sigaction(stolen_signals[i], NULL, &actions[i]);
    load_status = wb_library_load("libfabric.so.1", symbols, WB_COUNT(symbols), &wb_libfabric);
    snprintf(load_error, sizeof load_error, "%s", wb_last_error());
    for (size_t i = 0; i < WB_COUNT(stolen_signals); i++)
        sigaction(stolen_signals[i], &actions[i], NULL);
}

wb_status wb_libfabric_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return load_status ? wb_fail(load_status, "install libfabric: %s", load_error) : WB_OK;
}

/* Providers pin their own pools as they need them, so any call can run into the memlock limit. */
const char *wb_libfabric_hint(int error)
{
    return error == FI_ENOMEM ? " (see ulimit -l)" : "";
}

wb_status wb_libfabric_check(long result, const char *call)
{
    return result >= 0 ? WB_OK
                       : wb_fail(result == -FI_ENOMEM ? WB_ERR_NOMEM : WB_ERR_SYSTEM,
                                 "%s failed: %s%s", call, wb_libfabric.fi_strerror((int)-result),
                                 wb_libfabric_hint((int)-result));
}
