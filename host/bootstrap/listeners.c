/* Where a rank listens for the others. */
#include "bootstrap/internal.h"

static bool is_listed(const wb_addresses *list, const wb_address *address)
{
    for (int i = 0; i < list->count; i++)
        if (wb_addresses_have_one_ip(&list->each[i], address))
            return true;
    return false;
}

static void obey_filter(const wb_addresses *allowed, wb_address *address)
{
    if (address->any.sa_family != AF_UNSPEC && !is_listed(allowed, address))
        *address = allowed->each[0];
}

static bool is_on_several_networks(const wb_join *self)
{
    for (const wb_address *each = self->on_network; each < self->on_network + WB_MAX_ADDRESSES;
         each++)
        if (each->any.sa_family != AF_UNSPEC &&
            !wb_addresses_have_one_ip(each, &self->contact.address))
            return true;
    return false;
}

static wb_status listen_for(wb_bootstrap *b, wb_listener listener, bool everywhere, in_port_t *port)
{
    wb_address address = b->self.contact.address;
    *wb_address_port(&address) = 0;
    WB_TRY(everywhere ? wb_socket_listen_everywhere(0, &address, &b->listeners[listener])
                      : wb_socket_listen(&address, &b->listeners[listener]));
    *port = *wb_address_port(&address);
    return WB_OK;
}

wb_status wb_listeners_open(wb_bootstrap *b, const wb_settings *settings, wb_address source)
{
    wb_contact *contact = &b->self.contact;
    for (wb_listener listener = WB_LISTENER_MESSAGES; listener < WB_LISTENERS; listener++)
        wb_listener_close(b, listener);
    wb_addresses allowed;
    if (*settings->ifname)
        WB_TRY(wb_addresses_of_host(settings, &allowed));
    contact->address = source;
    if (b->rank != 0 && b->rendezvous.on_all_addresses &&
        wb_address_is_own(&b->dialled_rendezvous)) {
        /* Any of this host's addresses reaches rank 0, so `source` says nothing of other hosts. */
        contact->address = (wb_address){.any.sa_family = AF_INET};
    } else if (b->rank != 0 && *settings->ifname && !b->rendezvous.unix_name) {
        obey_filter(&allowed, &contact->address);
        for (int network = 0; network < WB_MAX_ADDRESSES; network++)
            obey_filter(&allowed, &b->self.on_network[network]);
    }
    return wb_listeners_open_at(b, contact->address,
                                wb_address_is_wildcard(&contact->address) ||
                                    is_on_several_networks(&b->self));
}

wb_status wb_listeners_open_at(wb_bootstrap *b, wb_address address, bool everywhere)
{
    wb_contact *contact = &b->self.contact;
    contact->address = address;
    b->listens_everywhere = everywhere;
    in_port_t neighbour_port;
    WB_TRY(listen_for(b, WB_LISTENER_NEIGHBOURS, everywhere, &neighbour_port));
    contact->neighbour_port = neighbour_port;
    WB_TRY(listen_for(b, WB_LISTENER_MESSAGES, everywhere, wb_address_port(&contact->address)));
    WB_TRY(wb_random(&contact->unix_name, sizeof contact->unix_name));
    return wb_socket_listen_unix(contact->unix_name, &b->listeners[WB_LISTENER_UNIX]);
}

wb_status wb_bootstrap_address(const wb_bootstrap *b, const wb_settings *settings,
                               wb_address *address)
{
    *address = b->directory->contacts[b->rank].address;
    if (!*settings->ifname)
        return WB_OK;
    wb_addresses allowed;
    WB_TRY(wb_addresses_of_host(settings, &allowed));
    obey_filter(&allowed, address);
    return WB_OK;
}
