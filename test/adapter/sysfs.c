/* The files by which libibverbs finds the adapters. */
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

static void write_file(const char *folder, const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/class/%s/%s", root, folder, name);
    for (char *slash = strchr(path + sizeof root, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        require(mkdir(path, 0700) == 0 || errno == EEXIST, path);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    require(file && fprintf(file, "%s\n", text) > 0 && fclose(file) == 0, path);
}

void nic_sysfs_create(int adapters)
{
    require(root_is_named ? mkdir(root, 0700) == 0 : mkdtemp(root) != NULL, root);
    root_is_named = true;
    write_file("infiniband_verbs", "abi_version", "6");
    for (int i = 0; i < adapters; i++) {
        char name[32], folder[64];
        snprintf(name, sizeof name, "mlx5_%d", i);
        snprintf(folder, sizeof folder, "infiniband_verbs/uverbs%d", i);
        write_file(folder, "ibdev", name);
        write_file(folder, "abi_version", "1");
        write_file(folder, "dev", "0:0"); /* with any other, a failed open waits for /dev/char */
        snprintf(folder, sizeof folder, "infiniband/%s", name);
        write_file(folder, "node_type", "1: CA");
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
