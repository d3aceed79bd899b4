/* The files by which libibverbs finds the adapters, and the PCI tree around them. */
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nic.h"

/* libibverbs remembers the path, so every start in a process uses the same one. */
static char root[] = "/tmp/warpbell-model-XXXXXX";
static bool root_is_named;

static void require(bool done, const char *path)
{
    if (done)
        return;
    fprintf(stderr, "model adapter: cannot make %s: %s\n", path, strerror(errno));
    abort();
}

static void make_parents(char *path)
{
    for (char *slash = strchr(path + sizeof root, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        require(mkdir(path, 0700) == 0 || errno == EEXIST, path);
        *slash = '/';
    }
}

static void write_file(const char *folder, const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s", root, folder, name);
    make_parents(path);
    FILE *file = fopen(path, "we");
    require(file && fprintf(file, "%s\n", text) > 0 && fclose(file) == 0, path);
}

static void link_to_device(const char *folder, const char *name, const char *pci_path)
{
    char path[PATH_MAX], target[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s", root, folder, name);
    snprintf(target, sizeof target, "%s/devices/%s", root, pci_path);
    make_parents(path);
    require(symlink(target, path) == 0, path);
}

void model_add_pci_device(const char *path, unsigned vendor, unsigned class_code, int numa_node)
{
    char folder[PATH_MAX], text[16];
    snprintf(folder, sizeof folder, "devices/%s", path);
    snprintf(text, sizeof text, "0x%04x", vendor);
    write_file(folder, "vendor", text);
    snprintf(text, sizeof text, "0x%06x", class_code);
    write_file(folder, "class", text);
    snprintf(text, sizeof text, "%d", numa_node);
    write_file(folder, "numa_node", text);
    link_to_device("bus/pci/devices", basename(path), path);
}

static void describe_port(const nic_adapter *adapter, const char *folder)
{
    const model_profile *profile = &adapter->profile;
    char name[32], text[32];
    for (int index = 0; index < MODEL_PKEYS; index++) {
        snprintf(name, sizeof name, "ports/1/pkeys/%d", index);
        snprintf(text, sizeof text, "0x%04x", nic_pkey_at(adapter, (uint64_t)index));
        write_file(folder, name, text);
    }
    write_file(folder, "ports/1/rate",
               profile->quarter_speed  ? "100 Gb/sec (4X EDR)"
               : profile->double_speed ? "800 Gb/sec (4X XDR)"
                                       : "400 Gb/sec (4X NDR)");
    snprintf(text, sizeof text, "Global tclass=%d", profile->port_traffic_class);
    if (profile->port_traffic_class)
        write_file(folder, "tc/1/traffic_class", text);
}

void nic_sysfs_create(int adapters)
{
    require(root_is_named ? mkdir(root, 0700) == 0 : mkdtemp(root) != NULL, root);
    root_is_named = true;
    write_file("class/infiniband_verbs", "abi_version", "6");
    for (int i = 0; i < adapters; i++) {
        char name[32], folder[64];
        snprintf(name, sizeof name, "mlx5_%d", i);
        snprintf(folder, sizeof folder, "class/infiniband_verbs/uverbs%d", i);
        write_file(folder, "ibdev", name);
        write_file(folder, "abi_version", "1");
        write_file(folder, "dev", "0:0"); /* with any other, a failed open waits for /dev/char */
        snprintf(folder, sizeof folder, "class/infiniband/%s", name);
        write_file(folder, "node_type", "1: CA");
        describe_port(&nic.adapters[i], folder);
        const model_profile *profile = &nic.adapters[i].profile;
        if (profile->pci_path) {
            model_add_pci_device(profile->pci_path, 0x15b3, 0x020700, profile->numa_node);
            link_to_device(folder, "device", profile->pci_path);
        }
        write_file(folder, "device/modalias",
                   "pci:v000015B3d00001021sv000015B3sd00000041bc02sc07i00");
    }
    const char *current = getenv("SYSFS_PATH");
    if (!current || strcmp(current, root) != 0)
        require(setenv("SYSFS_PATH", root, 1) == 0, "SYSFS_PATH");
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void nic_sysfs_remove(void)
{
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    unsetenv("SYSFS_PATH");
}
