/* A model ConnectX behind the real libibverbs and libmlx5. Linking it in replaces the kernel's side
 * of the verbs interface; until model_start() every call goes to the real kernel. One process holds
 * the whole fabric, so ranks are threads. */
#ifndef WB_TEST_ADAPTER_H
#define WB_TEST_ADAPTER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODEL_MAX_ADAPTERS 16
#define MODEL_PKEYS 4

/* How an adapter places the WRITEs that it receives. With adaptive routing, one that is not
 * strongly ordered passes earlier ones, on any key. Either of two capability bits admits that. */
typedef enum model_placement {
    MODEL_IN_ORDER,
    MODEL_OUT_OF_ORDER,
    MODEL_OUT_OF_ORDER_BY_SECOND_BIT
} model_placement;

/* All zero is a ConnectX-7 on InfiniBand at MTU 4096 that can do everything. */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the fields are grouped by subject
typedef struct model_profile {
    int mtu;                /* bytes */
    unsigned max_uar_pages; /* per context, with the one libmlx5 takes at open; 0 is no limit */
    uint8_t placement;      /* a model_placement */
    bool roce;
    bool grh_required;
    bool no_dedicated_uar, no_blueflame_uar;
    bool no_dmabuf, no_peermem; /* the two ways to register GPU memory */
    bool no_umem_dmabuf;        /* a dma-buf serves MRs only, as before Linux 6.1 */
    bool big_endian_atomic_results, no_masked_atomics;
    bool real_time_clock_only;
    bool relaxed_only_keys;    /* a strict key is refused */
    bool force_relaxed_keys;   /* every key is relaxed, and nothing admits it */
    bool unordered_gpu_writes; /* payload is held back until a DUMP or READ on that adapter */
    bool no_devx;              /* the process lacks the permission */
    bool forgets_first_syndrome;
    uint8_t bond_ports;   /* RoCE; 0 is no bond */
    bool bond_hashes;     /* or else each QP keeps to one port */
    bool late_bond_port;  /* firmware takes a QP's port in INIT2RTR, but heeds only RTS2RTS */
    bool early_bond_port; /* it takes the port in INIT2RTR alone */
    uint16_t first_udp_port, last_udp_port; /* that RoCE may send from; 0 is no limit */
    uint8_t port_traffic_class;
    uint8_t foreign_gids; /* a bit for each entry that the vendor's driver will not send from */
    uint16_t pkeys[MODEL_PKEYS]; /* InfiniBand; all zero is 0xffff alone */

    /* What plain verbs is told and held to, and DEVX too for reads; 0 is a ConnectX-7's. Powers of
     * two, max_cqe less one. */
    uint32_t max_qp_wr, max_cqe, max_reads, max_message;
    bool no_atomics, no_inline;
    bool other_maker; /* in the vendor id alone */

    uint8_t network; /* adapters reach each other only if this is equal */
    bool port_down, port_unmanaged;
    bool quarter_speed, double_speed;

    uint16_t forwarding_lid; /* InfiniBand; if not 0: in GID 1, and all that other subnets reach */

    int numa_node;        /* only with a pci_path */
    const char *pci_path; /* as for model_add_pci_device; NULL: sysfs has no PCI tree for it */
    /* NULL, or the whole RoCE table: "v1 fe80::1", "v2 ::ffff:10.0.0.1", "" for a gap, then NULL.
     */
    const char *const *gids;
    /* InfiniBand; 0 is fe80::. Its low 16 bits name the subnet. Paths between subnets need a GRH.
     */
    uint64_t subnet_prefix;
} model_profile;

typedef struct model_config {
    int adapters; /* named mlx5_0, mlx5_1, ..., one port each */
    model_profile profiles[MODEL_MAX_ADAPTERS];
    uint64_t seed; /* 0: execute at once and in order; else delay and reorder all that may be */
    bool discard;  /* check and complete WQEs, but move no data */
    bool sources_may_change; /* without a trap, as those of puts to a lost rank do */
    int page_bytes; /* if not 0, of a kernel that registers no smaller page; getpagesize gives it */
} model_config;

/* Makes a sysfs tree, points SYSFS_PATH at it and starts the adapters' thread. libibverbs reads
 * that variable once, so the first start must come before the process first lists devices. */
void model_start(const model_config *config);
void model_stop(void);

/* Adds a device to the running model's sysfs. `path` runs from the host bridge to the device, as in
 * "pci0000:3a/0000:3a:00.0/0000:3b:00.0". */
void model_add_pci_device(const char *path, unsigned vendor, unsigned class_code, int numa_node);

/* A trap is a use that hardware would answer by hanging, corrupting or happening to work. */
unsigned model_trap_count(void);
const char *model_first_trap(void); /* "rule N: ...", or "" */

typedef struct model_counters {
    uint64_t doorbells, stale_doorbells;
    uint64_t writes, inline_writes, reads, atomics, masked_atomics, dumps; /* WQEs, disjoint */
    uint64_t bytes_written, error_completions;
    uint64_t qps_created;           /* a verbs QP counts once it has a path */
    uint64_t verbs_qps, verbs_wqes; /* the part of those QPs and WQEs that is not DEVX's */
    uint64_t completions;
    uint64_t gpu_rings, gpu_dbrecs, gpu_cqs; /* QPs created with that part in GPU memory */
    uint64_t dmabuf_registrations, plain_registrations; /* MRs and umems */
    uint64_t umem_bytes;                                /* of all that were ever registered */
    uint64_t relaxed_registrations;                     /* MRs that asked for relaxed ordering */
    uint64_t live_objects; /* contexts, PDs, MRs, AHs, UARs, umems, CQs and QPs */
    uint64_t calls;        /* requests of the kind that model_fail_call() can fail */
} model_counters;

/* Since model_start(), for one adapter, or summed over all for -1. An object that was left behind
 * in a closed context stays in live_objects. */
model_counters model_read_counters(int adapter);

/* How a QP that is ready to send would put its packets on the wire. */
typedef struct model_wire {
    int peer_adapter;
    uint8_t service_level, traffic_class, hop_limit;
    uint8_t ack_timeout, retries, rnr_retries, rnr_timer;
    uint8_t bond_port; /* from 1 */
    uint16_t udp_port, pkey;
    uint32_t mtu, reads_issued, reads_served;
    bool counted; /* in the port's hw_counters */
    bool masked_atomics;
    uint64_t cq_bytes;
} model_wire;

/* Describes one adapter's QPs to other adapters, oldest first, and returns how many. */
int model_read_wires(int adapter, model_wire *wires, int most);

/* As if its cable were pulled. */
void model_take_port_down(int adapter);

/* Changes model_config.discard, which no start-up probe survives. Call it while nobody posts. */
void model_set_discard(bool discard);

/* A paused adapter takes no WQE off its queues; it still answers its peers. */
void model_pause(int adapter, bool paused);

/* The `nth` WQE from now (1 is the next) that `adapter` executes fails with `syndrome`.
 * Every error's vendor syndrome is MODEL_VENDOR_SYNDROME plus the standard one. */
enum { MODEL_VENDOR_SYNDROME = 0x80 };
void model_fail_wqe(int adapter, uint64_t nth, uint8_t syndrome);

/* The `nth` request from now to `adapter` fails, once, with EPERM or with `error`; 0 cancels.
 * Opening the device counts; destroying never fails. With EREMOTEIO a DEVX command also returns
 * the status and syndrome below. */
enum { MODEL_FAILED_STATUS = 0x0f, MODEL_FAILED_SYNDROME = 0xfa11ed };
void model_fail_call(int adapter, uint64_t nth);
void model_fail_call_with(int adapter, uint64_t nth, int error);

/* The next `contexts` contexts to create their first QP on `adapter` are set up as usual, but none
 * of their doorbells is ever noticed or counted. */
void model_ignore_doorbells(int adapter, unsigned contexts);

/* WQEs on which a wait would never end. */
typedef struct model_stranded {
    uint64_t unrung;      /* written, but beyond the last doorbell */
    uint64_t unsignalled; /* rung, but neither they nor a rung successor ask for a CQE */
} model_stranded;

/* Looks at the QPs in RTS of one adapter, or of all for -1. Call it while nobody posts. It is no
 * trap, since only the caller knows whether anyone waits. */
model_stranded model_find_stranded(int adapter);

/* Copies host memory between two of the adapters' steps. A test that looks for a late write this
 * way does not race with it. */
void model_peek(void *to, const void *from, size_t bytes);

/* A descriptor that the model takes as a dma-buf of this host or GPU range. The caller owns it. */
int model_export_dmabuf(void *address, size_t bytes);

/* Call before freeing memory: traps if a live queue or key still lies in it. */
void model_memory_freed(const void *address, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
