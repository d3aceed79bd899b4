/* Ranges on a profiler's timeline, in the NVTX domain "Warpbell". For this library and those on top
 * of it. They do nothing unless a profiler is attached, or in a build without NVTX. */
#ifndef WARPBELL_TRACE_H
#define WARPBELL_TRACE_H

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Ranges nest within a thread. */
WB_EXPORT void wb_trace_push(const char *name);
WB_EXPORT void wb_trace_pop(void);

static inline void wb_trace_leave_scope(const char *const *name)
{
    (void)name;
    wb_trace_pop();
}

/* A range with the calling function's name, until it returns. */
#define WB_TRACE_CALL()                                                                         \
    const char *const wb_traced_call __attribute__((cleanup(wb_trace_leave_scope))) = __func__; \
    wb_trace_push(wb_traced_call)

#ifdef __cplusplus
}
#endif

#endif
