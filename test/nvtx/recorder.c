/* Stands in for a profiler: NVTX loads it from NVTX_INJECTION64_PATH. It writes each range as
 * "domain:name(...)", with the ranges inside it between the brackets. For one thread. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

EXPORTED char recorded_ranges[4096];

static void record(const char *text)
{
    const size_t used = strlen(recorded_ranges);
    snprintf(recorded_ranges + used, sizeof recorded_ranges - used, "%s", text);
}

static nvtxDomainHandle_t create_domain(const char *name)
{
    return (nvtxDomainHandle_t)strdup(name);
}

static int push_range(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range)
{
    record(domain ? (const char *)domain : "default");
    record(":");
    record(range->messageType == NVTX_MESSAGE_TYPE_ASCII ? range->message.ascii : "?");
    record("(");
    return 0;
}

static int pop_range(nvtxDomainHandle_t domain)
{
    record(domain ? ")" : "default)");
    return 0;
}

EXPORTED int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table)
{
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable slots;
    unsigned count;
    if (!callbacks || !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &slots, &count))
        return 0;
    *slots[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *slots[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push_range;
    *slots[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop_range;
    return 1;
}
