/* NVTX ranges. NVTX 3 is header-only: it loads a profiler's library at its first call, if any. */
#include <warpbell/trace.h>

#ifdef WB_NVTX
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>

static nvtxDomainHandle_t domain;

static void create_domain(void)
{
    domain = nvtxDomainCreateA("Warpbell");
}

static nvtxDomainHandle_t our_domain(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_domain);
    return domain;
}

void wb_trace_push(const char *name)
{
    const nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                         .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                         .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                         .message.ascii = name};
    nvtxDomainRangePushEx(our_domain(), &range);
}

void wb_trace_pop(void)
{
    nvtxDomainRangePop(our_domain());
}
#else
void wb_trace_push(const char *name)
{
    (void)name;
}

void wb_trace_pop(void)
{
}
#endif
