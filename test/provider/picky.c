/* The picky provider's offers and objects. A call that the engine does not make is left NULL. */
#include "provider/picky.h"

#include <stdlib.h>

#ifdef WB_LIBFABRIC
#include <arpa/inet.h>

#include "comm/comm.h"
#include "engine/fabric/fabric.h"
#include "provider/picky_internal.h"

enum {
    MR_MODES = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT
};

picky_counters picky_counts;
static const char *_Atomic complaint;
static wb_libfabric_table real;
static atomic_uint_fast64_t next_seed;
static _Thread_local bool hidden;
static _Thread_local int enabled_endpoints;
static _Thread_local unsigned refused_endpoints;

int picky_complain(const char *rule)
{
    const char *none = NULL;
    atomic_compare_exchange_strong(&complaint, &none, rule);
    return -FI_EINVAL;
}

int picky_count_opening(int result)
{
    PICKY_COUNT(open_objects, result == 0);
    return result;
}

int picky_count_closing(int result)
{
    PICKY_COUNT(open_objects, -(result == 0));
    return result;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    picky_adapter *adapter = PICKY_ADAPTER(fid, ep);
    return fi_ep_bind(adapter->real_ep, other == &adapter->cq.fid ? &adapter->real_cq->fid : other,
                      flags);
}

static int control_endpoint(struct fid *fid, int command, void *arg)
{
    if (command == FI_ENABLE && picky_imitated.enable_error)
        return -picky_imitated.enable_error;
    if (command == FI_ENABLE && picky_imitated.most_endpoints &&
        ++enabled_endpoints > picky_imitated.most_endpoints)
        return -FI_EBUSY;
    if (command == FI_ENABLE) {
        const bool refused = refused_endpoints & 1;
        refused_endpoints >>= 1;
        if (refused)
            return -FI_EBUSY;
    }
    return fi_control(&PICKY_ADAPTER(fid, ep)->real_ep->fid, command, arg);
}

static int name_endpoint(struct fid *fid, void *name, size_t *bytes)
{
    return fi_getname(&PICKY_ADAPTER(fid, ep)->real_ep->fid, name, bytes);
}

static int close_endpoint(struct fid *fid)
{
    picky_adapter *adapter = PICKY_ADAPTER(fid, ep);
    const int result = fi_close(&adapter->real_ep->fid);
    picky_drop_traffic(adapter);
    return picky_count_closing(result);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context)
{
    static struct fi_ops ops = {sizeof ops, .close = close_endpoint, .bind = bind_endpoint,
                                .control = control_endpoint};
    static struct fi_ops_cm cm = {sizeof cm, .getname = name_endpoint};
    picky_adapter *adapter = PICKY_ADAPTER(domain, domain);
    adapter->capabilities = info->caps;
    adapter->op_flags = info->tx_attr->op_flags;
    adapter->ep = (struct fid_ep){{FI_CLASS_EP, context, &ops},
                                  &picky_endpoint_ops,
                                  .cm = &cm,
                                  .msg = &picky_msg_ops,
                                  .rma = &picky_rma_ops};
    *ep = &adapter->ep;
    return picky_count_opening(
        fi_endpoint(adapter->real_domain, adapter->real_info, &adapter->real_ep, NULL));
}

static int close_cq(struct fid *fid)
{
    return picky_count_closing(fi_close(&PICKY_ADAPTER(fid, cq)->real_cq->fid));
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq,
                   void *context)
{
    static struct fi_ops ops = {sizeof ops, .close = close_cq};
    picky_adapter *adapter = PICKY_ADAPTER(domain, domain);
    if (attributes->format != FI_CQ_FORMAT_MSG)
        return -FI_ENOSYS;
    if (attributes->size < PICKY_TX_SIZE + PICKY_RX_SIZE)
        return picky_complain("the completion queue could overrun");
    adapter->cq = (struct fid_cq){{FI_CLASS_CQ, context, &ops}, &picky_cq_ops};
    *cq = &adapter->cq;
    return picky_count_opening(fi_cq_open(adapter->real_domain,
                                          &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG},
                                          &adapter->real_cq, NULL));
}

/* The real one. If it is left open, so is the domain. */
static int open_av(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **av,
                   void *context)
{
    return fi_av_open(PICKY_ADAPTER(domain, domain)->real_domain, attributes, av, context);
}

static int close_domain(struct fid *fid)
{
    return picky_count_closing(fi_close(&PICKY_ADAPTER(fid, domain)->real_domain->fid));
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    static struct fi_ops ops = {sizeof ops, .close = close_domain};
    static struct fi_ops_domain openers = {sizeof openers, .av_open = open_av, .cq_open = open_cq,
                                           .endpoint = open_endpoint};
    (void)info;
    if (picky_would_patch_libc())
        return picky_complain("a domain would patch libc under the program's threads");
    picky_adapter *adapter = PICKY_ADAPTER(fabric, fabric);
    adapter->domain =
        (struct fid_domain){{FI_CLASS_DOMAIN, context, &ops}, &openers, &picky_mr_ops};
    *domain = &adapter->domain;
    return picky_count_opening(
        fi_domain(adapter->real_fabric, adapter->real_info, &adapter->real_domain, NULL));
}

static int close_fabric(struct fid *fid)
{
    picky_adapter *adapter = PICKY_ADAPTER(fid, fabric);
    const int result = fi_close(&adapter->real_fabric->fid);
    real.fi_freeinfo(adapter->real_info);
    free(adapter);
    return picky_count_closing(result);
}

static struct fi_info *tcp_on_loopback(void)
{
    struct fi_info *hints = real.fi_dupinfo(NULL), *offers = NULL;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup("tcp");
    if (real.fi_getinfo(FI_VERSION(1, 11), "127.0.0.1", NULL, FI_SOURCE, hints, &offers) != 0)
        picky_complain("libfabric has no tcp provider on loopback");
    real.fi_freeinfo(hints);
    return offers;
}

static int open_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
    static struct fi_ops ops = {sizeof ops, .close = close_fabric};
    static struct fi_ops_fabric openers = {sizeof openers, .domain = open_domain};
    if (strcmp(attributes->prov_name, picky_provider_name()) != 0)
        return real.fi_fabric(attributes, fabric, context);
    picky_adapter *adapter = malloc(sizeof *adapter);
    if (!adapter)
        abort();
    *adapter = (picky_adapter){.fabric = {{FI_CLASS_FABRIC, context, &ops}, &openers, 0},
                               .real_info = tcp_on_loopback(),
                               .random = next_seed++,
                               .faulty_address = FI_ADDR_NOTAVAIL};
    *fabric = &adapter->fabric;
    return picky_count_opening(
        real.fi_fabric(adapter->real_info->fabric_attr, &adapter->real_fabric, NULL));
}

static void rename_to(char **name, const char *text)
{
    free(*name);
    *name = strdup(text);
}

static struct fi_info *offer_adapter(const struct fi_info *tcp, int number,
                                     const struct fi_info *hints)
{
    char name[32];
    snprintf(name, sizeof name, PICKY_NAME "%d", number);
    struct fi_info *offer = real.fi_dupinfo(tcp);
    rename_to(&offer->fabric_attr->prov_name, picky_provider_name());
    rename_to(&offer->domain_attr->name, name);
    if (offer->nic)
        fi_close(&offer->nic->fid);
    offer->nic = NULL;
    offer->caps = hints->caps;
    offer->tx_attr->op_flags = hints->tx_attr->op_flags;
    offer->mode = FI_CONTEXT2;
    offer->domain_attr->mr_mode = MR_MODES;
    offer->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    offer->tx_attr->msg_order = offer->rx_attr->msg_order = 0;
    offer->tx_attr->comp_order = offer->rx_attr->comp_order = 0;
    offer->tx_attr->size = PICKY_TX_SIZE;
    offer->rx_attr->size = PICKY_RX_SIZE;
    return offer;
}

static struct fi_info *with_link_local_address(struct fi_info *offer)
{
    struct sockaddr_in6 *address = calloc(1, sizeof *address);
    if (!address)
        abort();
    address->sin6_family = AF_INET6;
    inet_pton(AF_INET6, "fe80::1", &address->sin6_addr);
    free(offer->src_addr);
    offer->src_addr = address;
    offer->src_addrlen = sizeof *address;
    offer->addr_format = FI_SOCKADDR_IN6;
    return offer;
}

static bool can_serve(uint32_t version, const struct fi_info *hints)
{
    return !(hints->caps & ~picky_capabilities(version)) && hints->mode & FI_CONTEXT2 &&
           (hints->domain_attr->mr_mode & MR_MODES) == MR_MODES && !hints->tx_attr->msg_order &&
           !hints->rx_attr->msg_order;
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **offers)
{
    if (hidden)
        return real.fi_getinfo(version, node, service, flags, hints, offers);
    if (version > wb_libfabric.fi_version())
        return -FI_ENOSYS;
    struct fi_info *tcp = can_serve(version, hints) ? tcp_on_loopback() : NULL;
    if (!tcp)
        return -FI_ENODATA;
    /* verbs makes an offer for each address of an adapter, and every port has a link-local one. */
    const int adapters = picky_imitated.adapters ? picky_imitated.adapters : 2;
    const bool one_lacks_address = picky_imitated.second_adapter_lacks_address;
    for (int number = 0; one_lacks_address && number < adapters;
         number++, offers = &(*offers)->next)
        *offers = with_link_local_address(offer_adapter(tcp, number, hints));
    for (int number = 0; number < adapters - one_lacks_address; number++, offers = &(*offers)->next)
        *offers = offer_adapter(tcp, number, hints);
    real.fi_freeinfo(tcp);
    return 0;
}

static uint32_t get_version(void)
{
    return picky_imitated.major ? FI_VERSION(picky_imitated.major, picky_imitated.minor)
                                : real.fi_version();
}

void picky_imitate(picky_site site)
{
    picky_imitated = site;
}

world_outcome picky_world_run(const world *setup, uint64_t seed,
                              void (*rank_main)(world_rank *rank))
{
    picky_counts = (picky_counters){0};
    complaint = NULL;
    next_seed = seed * WORLD_MAX_RANKS;
    if (wb_libfabric_load() != WB_OK)
        picky_complain("libfabric cannot be loaded");
    real = wb_libfabric;
    wb_libfabric.fi_version = get_version;
    wb_libfabric.fi_getinfo = get_info;
    wb_libfabric.fi_fabric = open_fabric;
    picky_install_cache();
    world_outcome outcome = world_run(setup, rank_main);
    wb_libfabric = real;
    picky_imitated = (picky_site){0};
    if (picky_counts.open_objects)
        picky_complain("objects are left open");
    const size_t used = strlen(outcome.failure);
    if (complaint)
        snprintf(outcome.failure + used, sizeof outcome.failure - used, "the picky provider: %s\n",
                 (const char *)complaint);
    return outcome;
}

void picky_hide(void)
{
    hidden = true;
}

void picky_refuse_endpoints(unsigned bits)
{
    refused_endpoints = bits;
}

void picky_set_faults(world_rank *rank, picky_faults faults)
{
    wb_fabric *fabric = (wb_fabric *)rank->comm->engine;
    const wb_fabric_link *link = wb_job_queues(&rank->comm->job, faults.peer)
                                     ? &fabric->links[fabric->proxy.first_queue[faults.peer]]
                                     : NULL;
    world_pause_engine(rank, true);
    for (int i = faults.first_adapter; i < fabric->adapters; i++) {
        picky_adapter *adapter = PICKY_ADAPTER(fabric->endpoints[i].ep, ep);
        adapter->faults = faults;
        adapter->faulty_address = link ? link->addresses[i] : FI_ADDR_NOTAVAIL;
    }
    world_pause_engine(rank, false);
}

picky_counters picky_read_counters(void)
{
    picky_counters copy;
    for (size_t i = 0; i < sizeof copy / sizeof(uint64_t); i++)
        ((uint64_t *)&copy)[i] = __atomic_load_n((uint64_t *)&picky_counts + i, __ATOMIC_RELAXED);
    return copy;
}
#else
/* So that callers link. They have skipped before they come here. */
world_outcome picky_world_run(const world *setup, uint64_t seed,
                              void (*rank_main)(world_rank *rank))
{
    (void)setup, (void)seed, (void)rank_main;
    abort();
}

void picky_imitate(picky_site site)
{
    (void)site;
    abort();
}

void picky_hide(void)
{
    abort();
}

void picky_refuse_endpoints(unsigned bits)
{
    (void)bits;
    abort();
}

void picky_set_faults(world_rank *rank, picky_faults faults)
{
    (void)rank, (void)faults;
    abort();
}

picky_counters picky_read_counters(void)
{
    abort();
}

bool picky_has_monitor(void)
{
    abort();
}

bool picky_may_cache(const void *memory, size_t bytes)
{
    (void)memory, (void)bytes;
    abort();
}

const void *picky_latest_message(void)
{
    abort();
}
#endif
