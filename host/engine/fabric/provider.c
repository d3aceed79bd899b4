#include "engine/fabric/provider.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "engine/fabric/adapter_choice.h"
#include "engine/fabric/mr_cache.h"
#include "engine/fabric/wire.h"
#include "rdma/port_choice.h"

#define HEADERS_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define OLDEST_API_VERSION FI_VERSION(1, 11)

/* Whether the core provider, which comes before any ';', is in the comma-separated list. */
static bool is_one_of(const struct fi_info *info, const char *whole_names)
{
    char core[32];
    const char *name = info->fabric_attr->prov_name;
    snprintf(core, sizeof core, "%.*s", (int)strcspn(name, ";"), name);
    return wb_name_filter_accepts(whole_names, core, 0);
}

static bool uses_sockets(const struct fi_info *info)
{
    return is_one_of(info, "=tcp,net,sockets,udp");
}

static bool is_in_software(const struct fi_info *info)
{
    return uses_sockets(info) || is_one_of(info, "=shm,sm2");
}

static bool user_names_provider(void)
{
    const char *names = getenv("FI_PROVIDER");
    return names && *names && *names != '^';
}

/* Asked for less than 1.18, efa turns off device RDMA, and with it GPU memory, on P4 and P5. */
static uint32_t api_version(void)
{
    const uint32_t installed = wb_libfabric.fi_version();
    const uint32_t wanted =
        HEADERS_VERSION < WB_CUDA_OPTION_VERSION ? WB_CUDA_OPTION_VERSION : HEADERS_VERSION;
    return installed < wanted ? installed : wanted;
}

/* The hints state no ordering, and every mode that the engine can follow. */
static struct fi_info *ask_for(uint64_t capabilities)
{
    struct fi_info *hints = wb_libfabric.fi_dupinfo(NULL), *offers = NULL;
    if (!hints)
        return NULL;
    hints->caps = capabilities;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->ep_attr->max_msg_size = WB_EAGER_MSG_BYTES;
    hints->tx_attr->op_flags = capabilities & FI_RMA ? FI_DELIVERY_COMPLETE : 0;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                  FI_MR_ENDPOINT | FI_MR_HMEM;
    if (wb_libfabric.fi_getinfo(api_version(), NULL, NULL, 0, hints, &offers) != 0)
        offers = NULL;
    wb_libfabric.fi_freeinfo(hints);
    return offers;
}

static const struct fi_info *first_offer(const struct fi_info *offer, bool software)
{
    for (; offer; offer = offer->next) {
        const char *fabric = offer->fabric_attr->name;
        if (fabric && strcmp(fabric, "efa-direct") == 0) /* its messages are one packet at most */
            continue;
        /* libfabric offers this when ofi_rxm cannot start, and jobs on it stand still. */
        if (strcmp(offer->fabric_attr->prov_name, "verbs;ofi_rxd") == 0)
            continue;
        if (is_in_software(offer) == software &&
            (!software || user_names_provider() || is_one_of(offer, "=tcp")))
            return offer;
    }
    return NULL;
}

/* These providers take a connection from anyone, so only a key that cannot be guessed keeps
 * strangers out of a buffer. */
static bool keeps_strangers_out(const struct fi_info *info)
{
    const struct fi_domain_attr *domain = info->domain_attr;
    return !(uses_sockets(info) || is_one_of(info, "=verbs")) ||
           (!(domain->mr_mode & FI_MR_PROV_KEY) && domain->mr_key_size >= sizeof(uint64_t));
}

static bool is_efa_without_cuda_calls(const struct fi_info *info)
{
    return is_one_of(info, "=efa") && api_version() < WB_CUDA_OPTION_VERSION;
}

static const char *why_no_rma(const struct fi_info *offer)
{
    if (!keeps_strangers_out(offer))
        return "takes connections from anyone, and has keys that can be guessed";
    if (is_efa_without_cuda_calls(offer))
        return "offers no RMA on GPU memory: install libfabric 1.18 or later, or set "
               "FI_EFA_USE_DEVICE_RDMA=1";
    return "offers no RMA on GPU memory: libfabric must be built with CUDA, and must find "
           "libcudart.so under that very name";
}

static wb_status adopt(const wb_job *job, const struct fi_info *offer, bool rma,
                       wb_provider *provider)
{
    provider->in_software = is_in_software(offer);
    if (provider->in_software && job->settings.engine == WB_ENGINE_AUTO && !user_names_provider() &&
        wb_host_has_adapters())
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "it would use TCP although this host has RDMA adapters; WB_ENGINE=fabric "
                       "allows that");
    /* Software providers cache no registrations, nor does efa for a caller that makes its own. */
    if (!provider->in_software && !is_one_of(offer, "=efa"))
        WB_TRY(wb_mr_cache_replace_monitor());
    /* All of a host's EFA adapters are on one network. With other providers, an adapter that is
     * just as near may lead to storage. */
    const int most = rma && provider->on_gpu && is_one_of(offer, "=efa") ? WB_MAX_RANK_ADAPTERS : 1;
    wb_chosen_offers chosen = {{offer}, 1, provider->numa_node};
    WB_TRY(uses_sockets(offer)     ? wb_choose_interface(job, &chosen.offers[0])
           : provider->in_software ? WB_OK
                                   : wb_choose_adapters(job, offer, most, &chosen));
    provider->numa_node = chosen.numa_node;
    provider->rma = rma && keeps_strangers_out(chosen.offers[0]);
    if (!provider->rma && provider->on_gpu && !provider->in_software && job->settings.fabric_rma)
        provider->why_no_rma = why_no_rma(chosen.offers[0]);
    struct fi_info **end = &provider->info;
    for (int i = 0; i < chosen.count; i++, end = &(*end)->next) {
        if (!(*end = wb_libfabric.fi_dupinfo(chosen.offers[i])))
            return wb_fail_nomem("libfabric's description");
        /* Each write asks for this itself. As a default, it would have efa confirm every message.
         */
        (*end)->tx_attr->op_flags &= ~(uint64_t)FI_DELIVERY_COMPLETE;
    }
    return WB_OK;
}

wb_status wb_provider_choose(const wb_job *job, wb_provider *provider)
{
    const bool on_gpu = job->platform.ops->memory_kind(&job->platform) != WB_MEMORY_HOST;
    *provider = (wb_provider){.numa_node = wb_gpu_numa_node(&job->platform.gpu), .on_gpu = on_gpu};
    WB_TRY(wb_libfabric_load());
    if (wb_libfabric.fi_version() < OLDEST_API_VERSION)
        return wb_fail(WB_ERR_UNSUPPORTED, "libfabric.so.1 is older than 1.11");
    /* Best first: hardware before software, and RMA before messages alone. A GPU rank gets no RMA
     * from a software provider, whose blocking copies would wait behind the user's kernels. */
    for (int software = 0; software <= 1; software++)
        for (int rma = job->settings.fabric_rma && !(software && on_gpu); rma >= 0; rma--) {
            struct fi_info *offers =
                ask_for(FI_MSG | (rma ? FI_RMA : 0) | (rma && on_gpu ? FI_HMEM : 0));
            const struct fi_info *offer = first_offer(offers, software);
            const wb_status status = offer ? adopt(job, offer, rma, provider) : WB_OK;
            if (offers)
                wb_libfabric.fi_freeinfo(offers);
            if (offer)
                return status;
        }
    const char *asked = getenv("FI_PROVIDER");
    return wb_fail(
        WB_ERR_UNSUPPORTED,
        "libfabric has no provider of reliable messages here (FI_PROVIDER is \"%s\"): see "
        "`fi_info -t FI_EP_RDM`",
        asked ? asked : "");
}

void wb_provider_check_cuda_ban(wb_provider *provider, int result)
{
    if (result == 0 || is_efa_without_cuda_calls(provider->info))
        return;
    provider->rma = false;
    if (result != -FI_EOPNOTSUPP)
        provider->why_no_rma = "cannot be told to make no CUDA calls, which would wait behind "
                               "kernels: it must take FI_OPT_CUDA_API_PERMITTED, as cxi does from "
                               "libfabric 2.0 on";
    else if (is_one_of(provider->info, "=cxi")) /* it gives the same answer for both */
        provider->why_no_rma = "lacks GDRCopy (gdrdrv and libgdrapi) or CUDA: libfabric must be "
                               "built with both, and must find libcudart.so under that very name";
    else
        provider->why_no_rma = "would make CUDA calls, which wait behind kernels: it needs "
                               "GPUDirect RDMA, by dma-buf or a peer memory module";
}

void wb_provider_warn(const wb_provider *provider, const wb_settings *settings)
{
    const char *name = provider->info->fabric_attr->prov_name;
    const uint32_t version = wb_libfabric.fi_version();
    if (provider->why_no_rma)
        wb_warn_once("GPU data goes through pinned memory (WB_FABRIC_RMA=0 hides this), since "
                     "libfabric %u.%u's %s provider %s",
                     FI_MAJOR(version), FI_MINOR(version), name, provider->why_no_rma);
    const char *const ignored[] = {settings->gid_index >= 0 ? "WB_GID_INDEX" : NULL,
                                   settings->pkey_index > 0 ? "WB_PKEY_INDEX" : NULL,
                                   settings->traffic_class > 0 ? "WB_TRAFFIC_CLASS" : NULL,
                                   settings->service_level ? "WB_SERVICE_LEVEL" : NULL};
    for (size_t i = 0; i < WB_COUNT(ignored); i++)
        if (ignored[i] && !provider->in_software)
            wb_warn_once("the fabric engine ignores %s; `fi_info -e` lists the settings of "
                         "libfabric's %s provider",
                         wb_settings_source(settings, ignored[i]), name);
}
