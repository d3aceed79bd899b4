#include "platform/topology.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VENDOR_NVIDIA = 0x10de, CLASS_VGA = 0x0300, CLASS_3D = 0x0302 };

static const char *sysfs_root(void)
{
    const char *root = secure_getenv("SYSFS_PATH");
    return root && *root ? root : "/sys";
}

/* The number that follows `label` at the start of the file; -1 if there is none. */
static long read_labelled(const char *folder, const char *name, const char *label)
{
    char path[PATH_MAX], text[64] = "", *end;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    const bool has_text = fgets(text, sizeof text, file) != NULL;
    fclose(file);
    if (!has_text || strncmp(text, label, strlen(label)) != 0)
        return -1;
    const long number = strtol(text + strlen(label), &end, 0);
    return end != text + strlen(label) ? number : -1;
}

static long read_number(const char *folder, const char *name)
{
    return read_labelled(folder, name, "");
}

/* Whether a path's component is `prefix`, a PCI domain, ':' and `rest` more characters. */
static bool is_pci_name(const char *name, const char *prefix, size_t rest)
{
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return false;
    name += strlen(prefix);
    const size_t domain = strspn(name, "0123456789abcdef");
    return domain >= 4 && name[domain] == ':' && strcspn(name + domain + 1, "/") == rest;
}

static wb_place place_behind(const char *link)
{
    wb_place place = WB_NOWHERE;
    char folder[PATH_MAX];
    if (!realpath(link, folder))
        return place;
    const char *bridge = NULL;
    char *device = NULL; /* the last PCI function: a subfunction's folder lies below it */
    for (char *slash = folder; (slash = strchr(slash, '/')); slash++) {
        if (!bridge && is_pci_name(slash + 1, "pci", strlen("3a")))
            bridge = slash + 1;
        else if (bridge && is_pci_name(slash + 1, "", strlen("3b:00.0")))
            device = slash + 1;
    }
    if (!device)
        return place;
    device[strcspn(device, "/")] = '\0';
    snprintf(place.pci, sizeof place.pci, "%s", device);
    snprintf(place.path, sizeof place.path, "%s", bridge);
    const long node = read_number(folder, "numa_node");
    place.numa_node = node >= 0 && node <= INT_MAX ? (int)node : -1;
    return place;
}

wb_place wb_place_of_pci(const char *address)
{
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/bus/pci/devices/%s", sysfs_root(), address);
    return place_behind(link);
}

wb_place wb_place_of_adapter(const char *name)
{
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/class/infiniband/%s/device", sysfs_root(), name);
    return place_behind(link);
}

int wb_port_traffic_class(const char *adapter, int port)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/class/infiniband/%s/tc/%d", sysfs_root(), adapter, port);
    const long number = read_labelled(folder, "traffic_class", "Global tclass=");
    return number >= 0 && number <= UINT8_MAX ? (int)number : -1;
}

int wb_port_gigabits(const char *adapter, int port)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/class/infiniband/%s/ports/%d", sysfs_root(), adapter, port);
    const long number = read_number(folder, "rate");
    return number >= 0 && number <= INT_MAX / 1000 ? (int)number : -1;
}

static bool is_gpu(const char *devices, const char *address)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/%s", devices, address);
    if (read_number(folder, "vendor") != VENDOR_NVIDIA)
        return false;
    const long kind = read_number(folder, "class") / 256;
    return kind == CLASS_VGA || kind == CLASS_3D;
}

/* Not alphasort, whose order depends on each process's locale. */
static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

int wb_machine_gpus(wb_place gpus[WB_MAX_MACHINE_GPUS])
{
    char devices[PATH_MAX];
    snprintf(devices, sizeof devices, "%s/bus/pci/devices", sysfs_root());
    struct dirent **entries = NULL;
    const int listed = scandir(devices, &entries, NULL, by_name);
    int count = 0;
    for (int i = 0; i < listed; i++) {
        if (count < WB_MAX_MACHINE_GPUS && is_gpu(devices, entries[i]->d_name))
            gpus[count++] = wb_place_of_pci(entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    return count;
}

static int count_slashes(const char *text, size_t length)
{
    int count = 0;
    for (size_t i = 0; i < length && text[i]; i++)
        count += text[i] == '/';
    return count;
}

wb_distance wb_distance_between(const wb_place *a, const wb_place *b)
{
    size_t same = 0;
    while (a->path[same] && a->path[same] == b->path[same])
        same++;
    const int shared = count_slashes(a->path, same); /* the host bridge, the root port, ... */
    if (shared >= 2) {
        /* Below one switch there is only its downstream port, and then the device. */
        const bool direct = count_slashes(a->path + same, SIZE_MAX) <= 1 &&
                            count_slashes(b->path + same, SIZE_MAX) <= 1;
        return direct ? WB_SAME_SWITCH : WB_SEVERAL_SWITCHES;
    }
    const bool nodes_known = a->numa_node >= 0 && b->numa_node >= 0;
    if (nodes_known && a->numa_node != b->numa_node) /* even on a VM's single bus */
        return WB_ACROSS_NODES;
    return shared ? WB_SAME_HOST_BRIDGE : nodes_known ? WB_SAME_NODE : WB_DISTANCE_UNKNOWN;
}

const char *wb_distance_name(wb_distance distance)
{
    static const char *const names[] = {
        [WB_SAME_SWITCH] = "same switch",           [WB_SEVERAL_SWITCHES] = "several switches",
        [WB_SAME_HOST_BRIDGE] = "same host bridge", [WB_SAME_NODE] = "same NUMA node",
        [WB_ACROSS_NODES] = "across NUMA nodes",    [WB_DISTANCE_UNKNOWN] = "unknown",
    };
    return names[distance];
}

int wb_gpu_numa_node(const wb_gpu_identity *gpu)
{
    return wb_place_of_pci(gpu->pci).numa_node;
}

bool wb_host_has_adapters(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/class/infiniband", sysfs_root());
    DIR *folder = opendir(path);
    bool found = false;
    for (const struct dirent *entry; folder && !found && (entry = readdir(folder));)
        found = entry->d_name[0] != '.';
    if (folder)
        closedir(folder);
    return found;
}
