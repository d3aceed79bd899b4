#include "conformance/variants.h"

#define MODEL(name) "mlx5/" name, "mlx5", .model = true

const variant variants[] = {
    {"mapped/threads", NULL, .gigabytes = true},
    {"mapped/processes", NULL, .processes = true},
    {"copy/threads", "copy", .gigabytes = true},
    {"copy/processes", "copy", .processes = true},
    {"copy/chaos", "copy", .setting = "WB_CHAOS=7"},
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
    {0},
};
