/* A port's GID table, and the entry to send from. */
#ifndef WB_HOST_RDMA_GIDS_H
#define WB_HOST_RDMA_GIDS_H

#include <netinet/in.h>

#include "rdma/loader.h"

#define WB_MAX_GIDS 256 /* a QP's path has 8 bits for the index */

/* Best first. Ports can only talk to each other through GIDs of one kind. */
typedef enum wb_gid_kind {
    WB_GID_INFINIBAND,
    WB_GID_IPV4,
    WB_GID_IPV6, /* global or unique-local */
    WB_GID_LINK_LOCAL_IPV6,
    WB_GID_LINK_LOCAL_IPV4,
    WB_GID_ROCE_V1, /* used only when asked for */
    WB_GID_KINDS
} wb_gid_kind;

typedef struct wb_gid {
    uint8_t raw[16];
    int index;
    wb_gid_kind kind;
    /* Its address is on no interface of this network namespace. A pod sees the host's and other
     * pods' entries too, and the vendor's driver refuses to send from them. */
    bool foreign;
} wb_gid;

typedef struct wb_gid_table {
    int length; /* gaps included */
    int count;
    wb_gid entries[WB_MAX_GIDS]; /* gaps left out */
} wb_gid_table;

/* An IPv4 address is given mapped into IPv6, as in a GID. */
wb_gid_kind wb_gid_kind_of_ip(const struct in6_addr *address);

/* Returns an errno value. */
int wb_gid_table_read(struct ibv_context *context, int port, int length, wb_gid_table *table);

/* The entry whose index is `wanted`, or the best for -1. NULL if there is none. */
const wb_gid *wb_gid_choose(const wb_gid_table *table, int wanted);

/* Parts of an InfiniBand GID. Routers forward by the forwarding LID, which is 0 if the port has
 * none. */
static inline uint16_t wb_gid_subnet(const uint8_t raw[16])
{
    return (uint16_t)(raw[6] << 8 | raw[7]);
}

static inline uint16_t wb_gid_forwarding_lid(const uint8_t raw[16])
{
    return (uint16_t)(raw[4] << 8 | raw[5]);
}

/* For the end of a sentence: what limits a foreign or link-local GID, else "". */
const char *wb_gid_caveat(wb_gid_kind kind, bool foreign);

const char *wb_gid_kind_name(wb_gid_kind kind);
const char *wb_gid_text(const uint8_t raw[16], char text[INET6_ADDRSTRLEN]);

#endif
