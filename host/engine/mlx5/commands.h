/* The DEVX commands that we issue, with only the fields that we use. */
#ifndef WB_HOST_ENGINE_MLX5_COMMANDS_H
#define WB_HOST_ENGINE_MLX5_COMMANDS_H

#include "rdma/path.h"

enum { WB_SHORT_COMMAND_BYTES = 16, WB_CAPABILITY_REPLY_BYTES = 4112 };

typedef struct wb_command {
    const char *name;
    size_t bytes;
    uint32_t words[68]; /* big-endian */
} wb_command;

/* A place in registered queue memory. */
typedef struct wb_umem_place {
    uint32_t id;
    uint64_t offset;
} wb_umem_place;

typedef struct wb_cq_spec {
    wb_umem_place entries, record;
    uint32_t log_size, uar_page, eqn;
} wb_cq_spec;

typedef struct wb_qp_spec {
    wb_umem_place ring, record;
    uint32_t log_size, uar_page, pdn, cqn;
    bool default_timestamps; /* where the clock is not only free-running */
} wb_qp_spec;

typedef enum wb_capability_page {
    WB_CAPABILITIES_GENERAL = 0,
    WB_CAPABILITIES_ATOMIC = 3,
    WB_CAPABILITIES_ROCE = 4
} wb_capability_page;

typedef struct wb_capabilities {
    uint32_t log_max_queue, log_max_message;
    uint32_t log_reads_issued, log_reads_served;
    bool roce, atomic, overrun_ignorable, relaxed_only_keys, default_timestamps;
    bool places_out_of_order; /* it can; firmware and the fabric decide whether it does */
    bool fetch_add64, masked_add32;
    uint32_t min_udp_port, max_udp_port;
} wb_capabilities;

wb_command wb_command_query_capabilities(wb_capability_page page);
wb_command wb_command_create_cq(const wb_cq_spec *spec);
wb_command wb_command_create_qp(const wb_qp_spec *spec);
wb_command wb_command_reset_to_init(uint32_t qpn, uint32_t port, bool masked_atomics);
wb_command wb_command_init_to_rtr(uint32_t qpn, uint32_t remote_qpn, const wb_path *path);
wb_command wb_command_rtr_to_rts(uint32_t qpn, uint32_t log_reads_issued);
wb_command wb_command_to_error(uint32_t qpn);

/* Read the general page first. */
void wb_reply_capabilities(const uint32_t *reply, wb_capability_page page, wb_capabilities *caps);
uint32_t wb_reply_object_number(const uint32_t *reply);

/* The sentence for a command that failed with `error`. */
wb_status wb_command_failed(const wb_command *command, const char *adapter, int error,
                            const uint32_t *reply);

#endif
