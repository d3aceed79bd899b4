/* `warpbell info` for people. */
#include "cli/info.h"

/* Settings are users' text, which must not drive the terminal. */
static void print_plainly(FILE *to, const char *text, int width)
{
    for (; *text; text++, width--)
        fputc((unsigned char)*text < ' ' || *text == 0x7f ? '?' : *text, to);
    fprintf(to, "%*s", width > 0 ? width : 0, "");
}

static void print_heading(FILE *to, const char *heading, const char *problem)
{
    fprintf(to, "\n%s\n", heading);
    if (*problem)
        fprintf(to, "  %s\n", problem);
}

static void print_node(FILE *to, int node)
{
    if (node >= 0)
        fprintf(to, "NUMA node %d", node);
    else
        fputs("NUMA node unknown", to);
}

static void print_gpus(const host_info *info, FILE *to)
{
    print_heading(to, "GPUs", info->gpu_problem);
    for (const info_gpu *gpu = info->gpus; gpu < info->gpus + info->gpu_count; gpu++) {
        fprintf(to, "  %s  ", gpu->pci);
        print_node(to, gpu->place.numa_node);
        if (gpu->name)
            fprintf(to, "  device %d, %s\n", gpu->ordinal, gpu->name);
        else
            fputs("  not visible to this process\n", to);
    }
}

static void print_port(const wb_listed_port *listed, FILE *to)
{
    const wb_port *port = &listed->port;
    fprintf(to, "  %s", port->adapter);
    if (port->number)
        fprintf(to, ":%d", port->number);
    fprintf(to, "  %s  ", listed->place.pci[0] ? listed->place.pci : "no PCI address");
    print_node(to, port->numa_node);
    if (listed->state)
        fprintf(to, "  %s, %s, %g Gb/s, MTU %d", listed->state,
                port->address.roce ? "Ethernet" : "InfiniBand", listed->megabits / 1000.0,
                128 << port->address.mtu);
    if (port->address.lid)
        fprintf(to, ", LID %d", port->address.lid);
    if (port->address.pkey)
        fprintf(to, ", partition 0x%04x at index %d", port->address.pkey, port->pkey_index);
    if (port->own_traffic_class >= 0)
        fprintf(to, ", its own traffic class %d", port->own_traffic_class);
    fputs(listed->mlx5 ? "\n" : "  (not a ConnectX)\n", to);
    if (listed->verdict != WB_PORT_USABLE) {
        fputs("    skipped: ", to);
        print_plainly(to, listed->reason, 0);
        fputc('\n', to);
    }
    for (int i = 0; i < listed->gids.count; i++) {
        const wb_gid *gid = &listed->gids.entries[i];
        char text[INET6_ADDRSTRLEN];
        fprintf(to, "    GID %-3d %-30s %s%s%s\n", gid->index, wb_gid_text(gid->raw, text),
                wb_gid_kind_name(gid->kind), gid->index == port->gid_index ? "  (chosen)" : "",
                gid->foreign ? "  (not in this network namespace)" : "");
    }
}

static void print_distances(const host_info *info, const info_gpu *gpu, FILE *to)
{
    const wb_listed_port *ports = info->ports.ports;
    const char *label = gpu->pci;
    for (wb_distance distance = WB_SAME_SWITCH; distance <= WB_DISTANCE_UNKNOWN; distance++) {
        bool any = false;
        for (int i = 0; i < info->ports.count; i++) {
            if (ports[i].port.number > 1 ||
                wb_distance_between(&gpu->place, &ports[i].place) != distance)
                continue;
            if (!any)
                fprintf(to, "  %-12s  %s:", label, wb_distance_name(distance));
            fprintf(to, " %s", ports[i].port.adapter);
            any = true;
            label = "";
        }
        if (any)
            fputc('\n', to);
    }
}

static void print_pair(const char *who, const wb_place *place, const wb_listed_port *listed,
                       FILE *to)
{
    if (listed)
        fprintf(to, "  %-12s  -> %s:%d, GID %d, distance: %s\n", who, listed->port.adapter,
                listed->port.number, listed->port.gid_index,
                wb_distance_name(wb_distance_between(place, &listed->place)));
}

static void print_settings(const host_info *info, FILE *to)
{
    print_heading(to, "Settings", info->settings_problem);
    for (int i = 0; i < WB_SETTING_COUNT; i++) {
        const wb_setting_info setting = wb_settings_describe(&info->settings, i);
        fprintf(to, "  %-20s", setting.name);
        print_plainly(to, *setting.value ? setting.value : "(unset)", 20);
        fputs("  ", to);
        print_plainly(to, setting.origin_name, 0);
        fputc('\n', to);
    }
}

void info_print_text(const host_info *info, FILE *to)
{
    const int driver = info->visible.driver_version;
    fprintf(to, "warpbell %s, built %s CUDA", wb_version(),
            wb_built_with_cuda() ? "with" : "without");
    if (driver)
        fprintf(to, "; the driver supports CUDA %d.%d", driver / 1000, driver % 1000 / 10);
    fputc('\n', to);
    print_gpus(info, to);

    print_heading(to, "RDMA ports", info->ports.count ? "" : "none");
    for (int i = 0; i < info->ports.count; i++)
        print_port(&info->ports.ports[i], to);
    if (info->gpu_count && info->ports.count)
        print_heading(to, "PCI distances", "");
    for (int i = 0; i < info->gpu_count; i++)
        print_distances(info, &info->gpus[i], to);

    print_heading(to, "Pairing", info->port_problem);
    for (const info_gpu *gpu = info->gpus; gpu < info->gpus + info->gpu_count; gpu++) {
        print_pair(gpu->pci, &gpu->place, gpu->port, to);
        print_pair("and", &gpu->place, gpu->second, to);
    }
    print_pair("CPU rank 0", &WB_NOWHERE, info->cpu_port, to);
    print_settings(info, to);
}
