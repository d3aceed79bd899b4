/* PCI trees of real shapes, for the model's sysfs. */
#ifndef WB_TEST_MACHINES_H
#define WB_TEST_MACHINES_H

#include <stdio.h>
#include <string.h>

#include "adapter/adapter.h"

enum { NVIDIA = 0x10de, CLASS_3D = 0x030200, STORAGE_A = 1, STORAGE_B = 7 };

typedef struct machine {
    model_config config;
    char adapter_paths[MODEL_MAX_ADAPTERS][128];
    int gpus;
    char gpu_paths[8][128];
    int gpu_nodes[8];
} machine;

/* In `slot` of the one switch under host bridge `bus`. */
static inline void path_behind_switch(char path[128], int bus, int slot)
{
    snprintf(path, 128,
             "pci0000:%02x/0000:%02x:01.0/0000:%02x:00.0/0000:%02x:%02x.0/0000:%02x:00.0", bus, bus,
             bus + 1, bus + 2, slot, bus + 3 + slot);
}

static inline void add_adapter(machine *m, int bus, int slot, int node)
{
    const int i = m->config.adapters++;
    path_behind_switch(m->adapter_paths[i], bus, slot);
    m->config.profiles[i] = (model_profile){.pci_path = m->adapter_paths[i], .numa_node = node};
}

static inline void add_gpu(machine *m, int bus, int slot, int node)
{
    path_behind_switch(m->gpu_paths[m->gpus], bus, slot);
    m->gpu_nodes[m->gpus++] = node;
}

/* A switch for each GPU and its adapter, and on each socket a storage adapter by itself. */
static inline void eight_rails(machine *m)
{
    *m = (machine){0};
    for (int i = 0; i < 10; i++) {
        add_adapter(m, 0x10 * (i + 1), 1, i / 5);
        if (i != STORAGE_A && i != STORAGE_B)
            add_gpu(m, 0x10 * (i + 1), 0, i / 5);
    }
}

/* Two switches, each with two GPUs and two adapters. */
static inline void two_to_a_switch(machine *m)
{
    *m = (machine){0};
    for (int i = 0; i < 4; i++) {
        add_gpu(m, 0x10 * (i / 2 + 1), i % 2, i / 2);
        add_adapter(m, 0x10 * (i / 2 + 1), 2 + i % 2, i / 2);
    }
}

static inline const char *gpu_address(const machine *m, int gpu)
{
    return strrchr(m->gpu_paths[gpu], '/') + 1;
}

static inline void machine_start(const machine *m)
{
    model_start(&m->config);
    for (int gpu = m->gpus - 1; gpu >= 0; gpu--)
        model_add_pci_device(m->gpu_paths[gpu], NVIDIA, CLASS_3D, m->gpu_nodes[gpu]);
}

static inline int machine_stop(void **state)
{
    (void)state;
    model_stop();
    return 0;
}

#define MACHINE_TEST(name) cmocka_unit_test_teardown(name, machine_stop)

#endif
