/* How a rank of the benchmark gives up. */
#ifndef WB_TEST_BENCH_CLUSTER_FAIL_H
#define WB_TEST_BENCH_CLUSTER_FAIL_H

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <warpbell.h>

enum { EXIT_USAGE = 2 };

/* With one write, so that ranks' lines do not mix, and without waiting for stuck kernels. */
__attribute__((noreturn, format(printf, 2, 3))) static inline void fail(int exit_status,
                                                                        const char *format, ...)
{
    char why[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why, sizeof why, format, arguments);
    va_end(arguments);
    fprintf(stderr, "warpbell-moe-bench: %s\n", why);
    _Exit(exit_status);
}

static inline void must(wb_status status)
{
    if (status != WB_OK)
        fail(EXIT_FAILURE, "%s", wb_last_error());
}

/* Zeroed. */
static inline void *host_array(size_t count, size_t bytes_each)
{
    void *array = calloc(count ? count : 1, bytes_each);
    if (!array)
        fail(EXIT_FAILURE, "the host has no room for %zu MiB more", count * bytes_each >> 20);
    return array;
}

#endif
