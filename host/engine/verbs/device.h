/* One port of any maker's adapter, opened with plain verbs. */
#ifndef WB_HOST_ENGINE_VERBS_DEVICE_H
#define WB_HOST_ENGINE_VERBS_DEVICE_H

#include "rdma/events.h"
#include "rdma/registration.h"

/* What ranks tell each other about their adapters. */
typedef struct wb_verbs_rank_info {
    wb_port_address address;
    uint8_t reads_served;
    bool relaxed_keys; /* even an atomic may pass earlier writes to it */
    uint32_t max_message;
} wb_verbs_rank_info;

typedef struct wb_verbs_device {
    wb_port port;
    struct ibv_context *context;
    wb_domain domain;
    wb_events events;
    wb_verbs_rank_info rank_info;
    uint8_t reads_issued;
    uint32_t max_queue; /* work requests that a send queue and its CQ both hold */
    int max_queue_pairs;
} wb_verbs_device;

/* `device` is zeroed. Close it whatever the outcome. WB_ERR_UNSUPPORTED: the engine cannot use this
 * kind of adapter. */
wb_status wb_verbs_device_open(wb_verbs_device *device, const wb_port *port);
void wb_verbs_device_close(wb_verbs_device *device);

#endif
