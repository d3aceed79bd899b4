/* Where devices sit in the PCI tree. The root is $SYSFS_PATH, else /sys, as for libibverbs. */
#ifndef WB_HOST_PLATFORM_TOPOLOGY_H
#define WB_HOST_PLATFORM_TOPOLOGY_H

#include "platform/platform.h"

#define WB_MAX_MACHINE_GPUS 64

/* Nearest first. */
typedef enum wb_distance {
    WB_SAME_SWITCH,
    WB_SEVERAL_SWITCHES,
    WB_SAME_HOST_BRIDGE,
    WB_SAME_NODE,
    WB_ACROSS_NODES,
    WB_DISTANCE_UNKNOWN
} wb_distance;

typedef struct wb_place {
    char pci[16];   /* "0000:3b:00.0"; empty if unknown */
    char path[256]; /* from the host bridge down, "pci0000:3a/0000:3a:00.0/0000:3b:00.0" */
    int numa_node;  /* -1 if unknown */
} wb_place;

#define WB_NOWHERE ((wb_place){.numa_node = -1})

/* Both give WB_NOWHERE for what sysfs does not show. */
wb_place wb_place_of_pci(const char *address);
wb_place wb_place_of_adapter(const char *name);

/* What sysfs alone says about a port, or -1: the class that the vendor's driver gives all of its
 * verbs traffic, and its rate. */
int wb_port_traffic_class(const char *adapter, int port);
int wb_port_gigabits(const char *adapter, int port);

/* RDMA adapters of any kind, whether this process may use them or not. */
bool wb_host_has_adapters(void);

/* Every NVIDIA GPU, whether this process may use it or not, by address. Returns how many. */
int wb_machine_gpus(wb_place gpus[WB_MAX_MACHINE_GPUS]);

wb_distance wb_distance_between(const wb_place *a, const wb_place *b);
const char *wb_distance_name(wb_distance distance);

int wb_gpu_numa_node(const wb_gpu_identity *gpu); /* -1 if unknown */

#endif
