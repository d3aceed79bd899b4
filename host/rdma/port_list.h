/* Every port of every RDMA adapter of this host, and whether it can serve. */
#ifndef WB_HOST_RDMA_PORT_LIST_H
#define WB_HOST_RDMA_PORT_LIST_H

#include "config/settings.h"
#include "platform/topology.h"
#include "rdma/gids.h"

enum { WB_PKEY_FULL_MEMBER = 0x8000 };

/* What a peer needs to reach a port. */
typedef struct wb_port_address {
    uint8_t gid[16];
    uint16_t lid;
    uint16_t pkey;    /* 0 on RoCE, and where sysfs does not show it */
    uint8_t mtu;      /* as enum ibv_mtu */
    uint8_t gid_kind; /* a wb_gid_kind */
    bool roce, grh_required;
} wb_port_address;

typedef struct wb_port {
    char adapter[IBV_SYSFS_NAME_MAX];
    int number;
    int gid_index, pkey_index;
    bool foreign_gid;
    int own_traffic_class; /* that the site has given the whole port, or -1 */
    int numa_node;         /* -1 if unknown */
    wb_port_address address;
} wb_port;

typedef enum wb_port_verdict {
    WB_PORT_USABLE,
    WB_PORT_CLOSED, /* cannot be opened or queried */
    WB_PORT_DOWN,
    WB_PORT_UNMANAGED, /* the link is up, and no subnet manager has activated it */
    WB_PORT_NO_GID,
    WB_PORT_BAD_GID_INDEX,
    WB_PORT_BAD_PKEY_INDEX,
    WB_PORT_FILTERED
} wb_port_verdict;

typedef struct wb_listed_port {
    wb_port port; /* number 0 stands for an adapter that was not opened; gid_index may be -1 */
    wb_place place;
    bool mlx5;
    const char *state; /* "active", "down", ...; NULL if the port was not queried */
    int megabits;      /* the link's rate, in Mbit/s */
    wb_gid_table gids;
    wb_port_verdict verdict;
    char reason[192]; /* "down"; empty if usable */
} wb_listed_port;

typedef struct wb_port_list {
    int count;
    wb_listed_port *ports; /* by adapter name, then number */
} wb_port_list;

/* Lists the ports. Adapters that WB_HCA rules out are opened only with `open_all`. Free the list
 * whatever the outcome. */
wb_status wb_port_list_read(const wb_settings *settings, bool open_all, wb_port_list *list);
void wb_port_list_free(wb_port_list *list);

/* Says, for a list that has no port to choose, what is wrong with each and what would cure it. */
wb_status wb_port_list_explain(const wb_port_list *list, bool mlx5_only);

#endif
