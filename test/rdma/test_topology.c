/* Places and distances in the PCI tree, and keeping threads and memory on a NUMA node. */
#include <numa.h>
#include <numaif.h>
#include <sched.h>

#include "base/os.h"
#include "platform/numa_node.h"
#include "platform/topology.h"
#include "support/cmocka_all.h"
#include "support/machines.h"

#define SWITCH "pci0000:10/0000:10:01.0/0000:11:00.0/"

static void distances_follow_the_tree(void **state)
{
    (void)state;
    static const struct {
        const char *path;
        int node;
        wb_distance distance;
    } others[] = {
        {SWITCH "0000:12:01.0/0000:14:00.0", 0, WB_SAME_SWITCH},
        {SWITCH "0000:12:02.0/0000:15:00.0/0000:16:00.0/0000:17:00.0", 0, WB_SEVERAL_SWITCHES},
        {"pci0000:10/0000:10:01.1/0000:18:00.0", 0, WB_SAME_HOST_BRIDGE},
        {"pci0000:10/0000:10:05.0", -1, WB_SAME_HOST_BRIDGE},
        {"pci0000:10/0000:10:06.0", 1, WB_ACROSS_NODES},
        {"pci0000:1f/0000:1f:01.0/0000:20:00.0", 0, WB_SAME_NODE},
        {"pci0000:80/0000:80:01.0/0000:81:00.0", 1, WB_ACROSS_NODES},
        {"LNXSYSTM:00/VMBUS:01/47505500-0001/pci0101:00/0101:00:00.0", 0, WB_SAME_NODE},
        {"pci0000:90/0000:90:01.0/0000:91:00.0", -1, WB_DISTANCE_UNKNOWN},
    };
    model_start(&(model_config){0});
    model_add_pci_device(SWITCH "0000:12:00.0/0000:13:00.0", NVIDIA, CLASS_3D, 0);
    const wb_place gpu = wb_place_of_pci("0000:13:00.0");
    for (size_t i = 0; i < WB_COUNT(others); i++) {
        model_add_pci_device(others[i].path, 0x15b3, 0x020700, others[i].node);
        const wb_place other = wb_place_of_pci(basename(others[i].path));
        assert_string_equal(other.pci, basename(others[i].path));
        assert_int_equal(wb_distance_between(&gpu, &other), others[i].distance);
        assert_int_equal(wb_distance_between(&other, &gpu), others[i].distance);
    }
    assert_int_equal(wb_distance_between(&gpu, &WB_NOWHERE), WB_DISTANCE_UNKNOWN);
    assert_int_equal(wb_distance_between(&WB_NOWHERE, &WB_NOWHERE), WB_DISTANCE_UNKNOWN);
}

static void only_nvidia_gpus_are_listed_and_in_order(void **state)
{
    (void)state;
    machine m;
    eight_rails(&m);
    machine_start(&m);
    model_add_pci_device("pci0000:00/0000:00:02.0", 0x1a03, 0x030000, 0); /* the BMC's display */
    model_add_pci_device("pci0000:00/0000:00:03.0", NVIDIA, 0x068000, 0); /* an NVSwitch */
    model_add_pci_device("pci0000:f0/0000:f0:01.0", NVIDIA, 0x030000, 1);
    model_add_pci_device("pci0000:f0/0000:f0:01.1", NVIDIA, 0x040300, 1); /* its sound */
    wb_place gpus[WB_MAX_MACHINE_GPUS];
    assert_int_equal(wb_machine_gpus(gpus), 9);
    for (int i = 0; i < 8; i++)
        assert_string_equal(gpus[i].path, m.gpu_paths[i]);
    assert_string_equal(gpus[8].pci, "0000:f0:01.0");
    assert_int_equal(wb_gpu_numa_node(&(wb_gpu_identity){.pci = "0000:13:00.0"}), 0);
    assert_int_equal(wb_gpu_numa_node(&(wb_gpu_identity){.pci = "0000:a3:00.0"}), 1);
    assert_int_equal(wb_gpu_numa_node(&(wb_gpu_identity){.pci = "0000:ee:00.0"}), -1);
    assert_int_equal(wb_gpu_numa_node(&(wb_gpu_identity){0}), -1);
}

static void a_machine_may_show_no_tree(void **state)
{
    (void)state;
    model_start(&(model_config){.adapters = 1});
    wb_place gpus[WB_MAX_MACHINE_GPUS];
    assert_int_equal(wb_machine_gpus(gpus), 0);
    const wb_place adapter = wb_place_of_adapter("mlx5_0");
    assert_string_equal(adapter.pci, "");
    assert_int_equal(adapter.numa_node, -1);
}

static cpu_set_t bound_from(cpu_set_t allowed, int node)
{
    cpu_set_t original, after;
    assert_int_equal(sched_getaffinity(0, sizeof original, &original), 0);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    wb_numa_bind_thread(node);
    assert_int_equal(sched_getaffinity(0, sizeof after, &after), 0);
    assert_int_equal(sched_setaffinity(0, sizeof original, &original), 0);
    return after;
}

static void a_thread_stays_inside_its_cpu_set(void **state)
{
    (void)state;
    cpu_set_t all, one;
    const int here = sched_getcpu();
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    CPU_ZERO(&one);
    CPU_SET(here, &one);
    for (int node = -1; node < 9; node++) {
        const cpu_set_t after = bound_from(one, node);
        assert_true(CPU_EQUAL(&after, &one));
    }
    const cpu_set_t unknown = bound_from(all, -1), absent = bound_from(all, 1 << 20);
    assert_true(CPU_EQUAL(&unknown, &all) && CPU_EQUAL(&absent, &all));
    if (numa_available() != 0)
        return;
    const int node = numa_node_of_cpu(here);
    const cpu_set_t near = bound_from(all, node);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        assert_int_equal(CPU_ISSET(cpu, &near) != 0,
                         CPU_ISSET(cpu, &all) && numa_node_of_cpu(cpu) == node);
}

static int policy_inside;

static int memory_policy(void)
{
    int mode = -1;
    get_mempolicy(&mode, NULL, 0, NULL, 0);
    return mode;
}

static wb_status note_policy(size_t bytes, void **memory)
{
    policy_inside = memory_policy();
    *memory = &policy_inside;
    return bytes ? WB_OK : WB_ERR_NOMEM;
}

static const wb_platform_ops noting_ops = {.allocate_pinned = note_policy};
static const wb_platform noting = {.ops = &noting_ops};

static void an_unknown_node_is_harmless(void **state)
{
    (void)state;
    static const int nodes[] = {-1, 1 << 20};
    for (size_t i = 0; i < WB_COUNT(nodes); i++) {
        void *memory = NULL;
        assert_int_equal(wb_numa_allocate_pinned(&noting, nodes[i], 64, &memory), WB_OK);
        assert_non_null(memory);
        assert_int_equal(policy_inside, memory_policy());
    }
}

static void the_callers_memory_policy_is_restored(void **state)
{
    (void)state;
    const unsigned long first_node = 1;
    if (numa_available() != 0 || set_mempolicy(MPOL_INTERLEAVE, &first_node, 2) != 0)
        skip(); /* containers often forbid these calls */
    for (size_t bytes = 0; bytes <= 1; bytes++) {
        void *memory;
        assert_int_equal(wb_numa_allocate_pinned(&noting, 0, bytes, &memory),
                         bytes ? WB_OK : WB_ERR_NOMEM);
        assert_int_equal(policy_inside, MPOL_PREFERRED);
        assert_int_equal(memory_policy(), MPOL_INTERLEAVE);
    }
    set_mempolicy(MPOL_DEFAULT, NULL, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MACHINE_TEST(distances_follow_the_tree),
        MACHINE_TEST(only_nvidia_gpus_are_listed_and_in_order),
        MACHINE_TEST(a_machine_may_show_no_tree),
        cmocka_unit_test(a_thread_stays_inside_its_cpu_set),
        cmocka_unit_test(an_unknown_node_is_harmless),
        cmocka_unit_test(the_callers_memory_policy_is_restored),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
