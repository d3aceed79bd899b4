/* What `warpbell info` finds out about this host, and its two ways of printing it. */
#ifndef WB_CLI_INFO_H
#define WB_CLI_INFO_H

#include <stdio.h>

#include "base/error.h"
#include "platform/gpu_list.h"
#include "rdma/port_list.h"

typedef struct info_gpu {
    int ordinal;      /* -1 for one that only sysfs shows */
    const char *name; /* NULL likewise */
    char pci[16];
    wb_place place;
    const wb_listed_port *port;   /* NULL if none is usable */
    const wb_listed_port *second; /* NULL unless the odd channels take another */
} info_gpu;

typedef struct host_info {
    wb_settings settings;
    wb_gpu_list visible;
    int gpu_count;
    info_gpu gpus[2 * WB_MAX_MACHINE_GPUS];
    wb_port_list ports;
    const wb_listed_port *cpu_port; /* of the host's first CPU rank */

    /* Empty when all is well. */
    char settings_problem[WB_ERROR_BYTES], gpu_problem[WB_ERROR_BYTES];
    char port_problem[WB_ERROR_BYTES];
} host_info;

void info_gather(host_info *info);
void info_free(host_info *info);

void info_print_text(const host_info *info, FILE *to);
void info_print_json(const host_info *info, FILE *to);

#endif
