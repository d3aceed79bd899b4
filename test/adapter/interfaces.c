/* Puts the addresses of the RoCE ports' own GIDs on interfaces, as the kernel would have them. */
#include <dlfcn.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "nic.h"

int nic_getifaddrs(struct ifaddrs **list) NIC_REPLACES("getifaddrs");
void nic_freeifaddrs(struct ifaddrs *list) NIC_REPLACES("freeifaddrs");

static char name[] = "model";

/* It is not running, so no rank tries to meet on it. */
typedef struct interface {
    struct ifaddrs listed;
    union {
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address;
} interface;

static void prepend(struct ifaddrs **list, const nic_gid *gid)
{
    interface *made = nic_allocate(sizeof *made);
    struct in6_addr ip;
    memcpy(&ip, gid->raw, sizeof ip);
    if (IN6_IS_ADDR_V4MAPPED(&ip))
        made->address.v4 =
            (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {ip.s6_addr32[3]}};
    else
        made->address.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_addr = ip};
    made->listed = (struct ifaddrs){
        .ifa_next = *list, .ifa_name = name, .ifa_addr = (struct sockaddr *)&made->address};
    *list = &made->listed;
}

int nic_getifaddrs(struct ifaddrs **list)
{
    const int result = ((__typeof__(getifaddrs) *)dlsym(RTLD_NEXT, "getifaddrs"))(list);
    if (result != 0 || !nic_running())
        return result;
    nic_gid gid;
    for (const nic_adapter *each = nic.adapters; each < nic.adapters + nic.adapter_count; each++)
        for (uint64_t index = 0; each->profile.roce && index < NIC_GID_TABLE_LENGTH; index++)
            if (nic_gid_at(each, index, &gid) && !nic_is_foreign_gid(each, index))
                prepend(list, &gid);
    return 0;
}

void nic_freeifaddrs(struct ifaddrs *list)
{
    for (struct ifaddrs *next; list && list->ifa_name == name; list = next) {
        next = list->ifa_next;
        free(list);
    }
    ((__typeof__(freeifaddrs) *)dlsym(RTLD_NEXT, "freeifaddrs"))(list);
}
