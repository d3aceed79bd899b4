/* The DEVX commands that we issue, with only the fields that we use. Commands and fields have the
 * names that the drivers give them in mlx5_ifc.h. */
#ifndef WB_HOST_ENGINE_MLX5_COMMANDS_H
#define WB_HOST_ENGINE_MLX5_COMMANDS_H

#include "rdma/path.h"

enum {
    WB_SHORT_COMMAND_BYTES = 16,
    WB_CAPABILITY_REPLY_BYTES = 4112,
    WB_QP_REPLY_BYTES = 272,
    WB_EXTENDED_QP_REPLY_BYTES = 464
};

typedef struct wb_command {
    const char *name;
    size_t bytes;
    uint32_t words[68]; /* big-endian */
} wb_command;

/* A place in a umem, which is memory that is registered with the adapter to hold queues. */
typedef struct wb_umem_place {
    uint32_t id;
    uint64_t offset;
} wb_umem_place;

typedef struct wb_cq_spec {
    wb_umem_place cq_umem, dbr_umem;
    uint32_t uar_page, c_eqn;
} wb_cq_spec;

typedef struct wb_qp_spec {
    wb_umem_place wq_umem, dbr_umem;
    uint32_t log_sq_size, uar_page, pd, cqn;
    bool default_ts_format; /* as in wb_capabilities */
} wb_qp_spec;

typedef enum wb_capability_page {
    WB_CAPABILITIES_GENERAL = 0,
    WB_CAPABILITIES_ATOMIC = 3,
    WB_CAPABILITIES_ROCE = 4
} wb_capability_page;

typedef struct wb_capabilities {
    uint32_t log_max_qp_sz, log_max_msg;
    /* Reads and atomics in flight on a QP, as requester and as responder. Capped at 7, the most
     * that log_sra_max and log_rra_max hold. */
    uint32_t log_max_ra_req_qp, log_max_ra_res_qp;
    bool roce, atomic;
    bool cq_oi;                               /* a CQ can ignore overrun */
    bool mkc_order_write_after_write_ro_only; /* every memory key has relaxed ordering */
    bool default_ts_format; /* the clock is not only free-running, so QPs must not ask for that */
    /* A dp_ordering_ooo bit is set. Firmware and the network decide whether data is reordered. */
    bool places_out_of_order;
    bool plain_atomics, masked_atomics; /* of 64 bits, and of 32 */
    bool big_endian_results;            /* of the 64-bit atomics that it sends */
    bool keeps_first_syndrome;
    /* A bond's ports, and whether a QP can be given one on its way to RTR, and once in RTS. */
    uint32_t num_lag_ports;
    bool init2_lag_tx_port_affinity, lag_tx_port_affinity;
    uint32_t r_roce_min_src_udp_port, r_roce_max_src_udp_port;
} wb_capabilities;

wb_command wb_command_query_hca_cap(wb_capability_page page);
wb_command wb_command_query_lag(void);
wb_command wb_command_create_cq(const wb_cq_spec *spec); /* of one entry */
wb_command wb_command_create_qp(const wb_qp_spec *spec);
wb_command wb_command_rst2init_qp(uint32_t qpn, const wb_path *path, uint32_t counter_set,
                                  bool masked_atomics);
wb_command wb_command_init2rtr_qp(uint32_t qpn, uint32_t remote_qpn, const wb_path *path);
wb_command wb_command_rtr2rts_qp(uint32_t qpn, uint32_t log_sra_max);
wb_command wb_command_rts2rts_qp(uint32_t qpn, uint32_t bond_port);
wb_command wb_command_2err_qp(uint32_t qpn);
wb_command wb_command_query_qp(uint32_t qpn, bool extended);

/* Fills in the part of `caps` that `page` holds. Read the general page first: it resets the
 * rest. */
void wb_reply_capabilities(const uint32_t *reply, wb_capability_page page, wb_capabilities *caps);
/* The cqn or qpn in the reply to CREATE_CQ or CREATE_QP. */
uint32_t wb_reply_object_number(const uint32_t *reply);
/* From QUERY_LAG: whether the port is a bond on which each QP keeps to one of its ports. */
bool wb_reply_has_queue_affinity(const uint32_t *reply);
/* From QUERY_QP. The syndromes, of the QP's first error, need the extended form. */
uint32_t wb_reply_counter_set(const uint32_t *reply);
void wb_reply_first_syndromes(const uint32_t *reply, unsigned *standard, unsigned *vendor);

/* Sets the error message for a command that failed with the errno value `error`. If the firmware
 * refused the command, the message has its status and syndrome. */
wb_status wb_command_failed(const wb_command *command, const char *adapter, int error,
                            const uint32_t *reply);

#endif
