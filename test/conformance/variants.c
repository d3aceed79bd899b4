#include "conformance/variants.h"

#define MODEL(name) "mlx5/" name, "mlx5", .model = true
#define VERBS(name) "verbs/" name, "verbs", .model = true

/* For profiles that change only set-up, and only order. */
#define SOME "@(*word*|gets*)"
#define ORDER "@(*covers*|*after*|*implies*)"

const variant variants[] = {
    {"mapped/threads", NULL, .gigabytes = true},
    {"mapped/processes", NULL, .processes = true},
    {"copy/threads", "copy", .gigabytes = true},
    {"copy/processes", "copy", .processes = true},
    {"copy/chaos", "copy", .setting = "WB_CHAOS=7"},
    {"fabric/threads", "fabric", .gigabytes = true},
    {"fabric/processes", "fabric", .processes = true},
    {"fabric/staged", "fabric", .setting = "WB_FABRIC_RMA=0", .cpu_only = true},
    {"fabric/chaos", "fabric", .setting = "WB_CHAOS=8"},
    {MODEL("infiniband"), .gigabytes = true, .in_order = true},
    {MODEL("routed-infiniband"), .profile.grh_required = true, .cpu_only = true},
    {MODEL("roce-1024"), .profile = {.roce = true, .mtu = 1024}},
    {MODEL("unequal-mtus"), .profile.roce = true, .odd_ranks_mtu = 1024, .cpu_only = true},
    {MODEL("no-dedicated-uar"), .profile.no_dedicated_uar = true},
    {MODEL("no-blueflame-uar"), .profile.no_blueflame_uar = true, .cpu_only = true},
    {MODEL("one-shared-uar"), .profile = {.no_dedicated_uar = true, .no_blueflame_uar = true}},
    {MODEL("unmappable-uar"), .unmappable_doorbells = 1},
    {MODEL("few-uar-pages"), .profile.max_uar_pages = 2},
    {MODEL("peermem-only"), .profile.no_dmabuf = true},
    {MODEL("dmabuf-only"), .profile.no_peermem = true},
    {MODEL("big-endian-results"), .profile.big_endian_atomic_results = true, .cpu_only = true},
    {MODEL("no-masked-atomics"), .profile.no_masked_atomics = true, .cpu_only = true},
    {MODEL("real-time-clock"), .profile.real_time_clock_only = true, .cpu_only = true},
    {MODEL("real-time-clock-roce"), .profile = {.roce = true, .real_time_clock_only = true},
     .cpu_only = true},
    {MODEL("relaxed-only-keys"), .profile.relaxed_only_keys = true},
    {MODEL("unordered-gpu-writes"), .profile.unordered_gpu_writes = true},
    {MODEL("host-queues"), .profile = {.no_umem_dmabuf = true, .no_peermem = true},
     .host_queues = true},
    {VERBS("infiniband"), .in_order = true},
    {VERBS("other-maker"), .profile.other_maker = true},
    {VERBS("unequal-mtus"), .only = SOME, .profile.roce = true, .odd_ranks_mtu = 1024,
     .cpu_only = true},
    {VERBS("no-devx"), .only = ORDER,
     .profile = {.no_devx = true, .grh_required = true, .relaxed_only_keys = true},
     .cpu_only = true},
    {VERBS("peermem-only"), .only = SOME, .profile.no_dmabuf = true},
    {VERBS("dmabuf-only"), .only = SOME, .profile.no_peermem = true},
    {VERBS("small-limits"), .profile = {.max_qp_wr = 16,
                                        .max_cqe = 7,
                                        .max_reads = 2,
                                        .max_message = 1 << 16,
                                        .no_inline = true,
                                        .other_maker = true}},
    {VERBS("relaxed-only-keys"), .only = ORDER, .profile.relaxed_only_keys = true},
    {VERBS("unordered-gpu-writes"), .profile.unordered_gpu_writes = true},
    {VERBS("chaos"), .setting = "WB_CHAOS=7"},
    {0},
};
