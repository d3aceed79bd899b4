#include "engine/fabric/adapter_choice.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "rdma/port_choice.h"

enum { MOST_ADAPTERS = 64 };

static bool same_provider(const struct fi_info *a, const struct fi_info *b)
{
    return strcmp(a->fabric_attr->prov_name, b->fabric_attr->prov_name) == 0 &&
           a->ep_attr->protocol == b->ep_attr->protocol;
}

static bool listens_at(const struct fi_info *info, const wb_address *wanted)
{
    wb_address its = {0};
    if (!info->src_addr || info->src_addrlen > sizeof its)
        return false;
    memcpy(&its, info->src_addr, info->src_addrlen);
    return wb_addresses_have_one_ip(&its, wanted);
}

wb_status wb_choose_interface(const wb_job *job, const struct fi_info **offer)
{
    const char *provider = (*offer)->fabric_attr->prov_name;
    wb_address address;
    WB_TRY(wb_bootstrap_address(job->bootstrap, &job->settings, &address));
    for (const struct fi_info *each = *offer; each; each = each->next)
        if (same_provider(each, *offer) && listens_at(each, &address)) {
            *offer = each;
            return WB_OK;
        }
    char text[WB_SETTING_TEXT_BYTES];
    wb_address_format(&address, text);
    return wb_fail(WB_ERR_UNSUPPORTED,
                   "libfabric's %s provider does not offer the interface of %s, where the ranks "
                   "met: set WB_IFNAME to one that `fi_info` lists",
                   provider, text);
}

/* The offer's IP address in the form of a GID. False if it has another kind of address. */
static bool ip_of(const struct fi_info *offer, struct in6_addr *ip)
{
    wb_address address = {0};
    if ((offer->addr_format != FI_SOCKADDR && offer->addr_format != FI_SOCKADDR_IN &&
         offer->addr_format != FI_SOCKADDR_IN6) ||
        !offer->src_addr || offer->src_addrlen > sizeof address)
        return false;
    memcpy(&address, offer->src_addr, offer->src_addrlen);
    *ip = address.v6.sin6_addr;
    if (address.any.sa_family == AF_INET) {
        *ip = (struct in6_addr){.s6_addr = {[10] = 0xff, [11] = 0xff}};
        memcpy(&ip->s6_addr[12], &address.v4.sin_addr, sizeof address.v4.sin_addr);
    }
    return address.any.sa_family == AF_INET || address.any.sa_family == AF_INET6;
}

/* Addresses other than IP's are all of one kind, which is the last choice. */
static wb_listed_port as_port(const struct fi_info *offer)
{
    struct in6_addr ip;
    wb_listed_port listed = {.port.number = 1,
                             .place = WB_NOWHERE,
                             .port.address.gid_kind =
                                 ip_of(offer, &ip) ? wb_gid_kind_of_ip(&ip) : WB_GID_KINDS - 1};
    const struct fid_nic *nic = offer->nic;
    const bool named = nic && nic->device_attr && nic->device_attr->name;
    snprintf(listed.port.adapter, sizeof listed.port.adapter, "%s",
             named ? nic->device_attr->name : offer->domain_attr->name);
    if (nic && nic->bus_attr && nic->bus_attr->bus_type == FI_BUS_PCI) {
        const struct fi_pci_attr *pci = &nic->bus_attr->attr.pci;
        char address[sizeof listed.place.pci];
        snprintf(address, sizeof address, "%04x:%02x:%02x.%x", pci->domain_id, pci->bus_id,
                 pci->device_id, pci->function_id);
        listed.place = wb_place_of_pci(address);
    }
    return listed;
}

/* list->count if it is not listed. */
static int index_of(const wb_port_list *list, const char *adapter)
{
    int index = 0;
    while (index < list->count && strcmp(list->ports[index].port.adapter, adapter) != 0)
        index++;
    return index;
}

/* An adapter may have an offer for each of its addresses, of which the best counts. */
static void list_adapters(const struct fi_info *offer, const char *filter, wb_port_list *list,
                          const struct fi_info **offers)
{
    for (const struct fi_info *each = offer; each; each = each->next) {
        const wb_listed_port listed = as_port(each);
        const int index = index_of(list, listed.port.adapter);
        if (index == MOST_ADAPTERS || !same_provider(each, offer) ||
            !wb_name_filter_accepts(filter, listed.port.adapter, 1) ||
            (index < list->count &&
             list->ports[index].port.address.gid_kind <= listed.port.address.gid_kind))
            continue;
        offers[index] = each;
        list->ports[index] = listed;
        list->count += index == list->count;
    }
}

static wb_status choose_from(const wb_job *job, wb_port_list *list,
                             const struct fi_info *const *offers, int most,
                             wb_chosen_offers *chosen)
{
    const wb_facts *facts = &job->cluster.facts[job->rank];
    const char *pci = facts->is_gpu ? facts->gpu.pci : "";
    const wb_listed_port *ports[WB_MAX_RANK_ADAPTERS];
    WB_TRY(wb_port_for(list, false, pci, facts->local_rank, &ports[0]));
    WB_TRY(wb_ports_beside(list, pci, facts->local_rank, most, ports, &chosen->count));
    for (int i = 0; i < chosen->count; i++)
        chosen->offers[i] = offers[ports[i] - list->ports];
    chosen->numa_node = ports[0]->place.numa_node;
    return WB_OK;
}

wb_status wb_choose_adapters(const wb_job *job, const struct fi_info *offer, int most,
                             wb_chosen_offers *chosen)
{
    const struct fi_info *offers[MOST_ADAPTERS];
    wb_port_list list = {0, calloc(MOST_ADAPTERS, sizeof *list.ports)};
    if (!list.ports)
        return wb_fail_nomem("the list of adapters");
    list_adapters(offer, job->settings.hca, &list, offers);
    const wb_status status = list.count ? choose_from(job, &list, offers, most, chosen)
                                        : wb_fail(WB_ERR_UNSUPPORTED,
                                                  "%s (\"%s\") rules out every adapter "
                                                  "of libfabric's %s provider",
                                                  wb_settings_source(&job->settings, "WB_HCA"),
                                                  job->settings.hca, offer->fabric_attr->prov_name);
    wb_port_list_free(&list);
    return status;
}

void wb_describe_adapter(const struct fi_info *offer, char *text, size_t bytes)
{
    const char *name = offer->domain_attr->name;
    struct in6_addr ip;
    char address[INET6_ADDRSTRLEN];
    if (!ip_of(offer, &ip))
        snprintf(text, bytes, "%s", name);
    else
        snprintf(text, bytes, "%s (%s)", name,
                 IN6_IS_ADDR_V4MAPPED(&ip)
                     ? inet_ntop(AF_INET, &ip.s6_addr[12], address, sizeof address)
                     : inet_ntop(AF_INET6, &ip, address, sizeof address));
}
