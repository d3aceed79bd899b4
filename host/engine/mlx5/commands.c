/* Each table of fields has the name of a struct in the drivers' mlx5_ifc.h (`qpc` is
 * mlx5_ifc_qpc_bits), and each field has its name and offset there. Linux's header lacks a few,
 * which are in UCX's ib_mlx5_ifc.h. */
#include "engine/mlx5/commands.h"

#include <endian.h>
#include <string.h>

#include "base/error.h"

/* Bit 0 is the most significant bit of the command's or the reply's first byte. */
typedef struct field {
    uint16_t bit, width;
} field;

/* The bit at which each inner struct begins in its command or reply. */
enum {
    CQC = 0x80,       /* create_cq_in.cq_context */
    QPC = 0xc0,       /* create_qp_in.qpc, and the same in the commands that change a QP's state */
    ADS = QPC + 0xc0, /* qpc.primary_address_path */
    QPC_EXT = 0x880,  /* query_qp_out.qpc_data_extension */
    CAP = 0x80        /* query_hca_cap_out.capability */
};

/* The headers of commands and of replies. create_qp_out.qpn lies where create_cq_out.cqn does. */
static const field opcode = {0x0, 16}, op_mod = {0x30, 16}, qpn_in = {0x48, 24};
static const field status = {0x0, 8}, syndrome = {0x20, 32}, cqn_or_qpn_out = {0x48, 24};
static const field qpc_ext_in = {0x40, 1}, opt_param_mask = {0x80, 32};

static const struct {
    field port_select_mode, lag_state;
} lagc = {
    .port_select_mode = {0x55, 3},
    .lag_state = {0x5d, 3},
};

static const struct {
    field vendor_error_syndrome, syndrome;
} cqe_error_syndrome = {
    .vendor_error_syndrome = {QPC_EXT + 0x70, 8},
    .syndrome = {QPC_EXT + 0x78, 8},
};

static const struct {
    field dbr_umem_valid, cc, oi, dbr_umem_id, uar_page, c_eqn, dbr_addr;
} cqc = {
    .dbr_umem_valid = {CQC + 0x6, 1},
    .cc = {CQC + 0xb, 1}, /* collapsed: every CQE overwrites entry 0 */
    .oi = {CQC + 0xe, 1}, /* ignore overrun */
    .dbr_umem_id = {CQC + 0x20, 32},
    .uar_page = {CQC + 0x68, 24},
    .c_eqn = {CQC + 0xb8, 8},
    .dbr_addr = {CQC + 0x1c0, 64}, /* an offset in the umem */
};

static const struct {
    field cq_umem_offset, cq_umem_id, cq_umem_valid;
} create_cq_in = {
    .cq_umem_offset = {0x280, 64},
    .cq_umem_id = {0x2c0, 32},
    .cq_umem_valid = {0x2e0, 1},
};

static const struct {
    field lag_tx_port_affinity, pm_state, pd, mtu, log_msg_max, log_sq_size, ts_format,
        counter_set_id, uar_page, remote_qpn, log_sra_max, retry_count, rnr_retry, cqn_snd,
        log_rra_max, atomic_mode, rre, rwe, rae, min_rnr_nak, cqn_rcv, dbr_addr, rq_type,
        dbr_umem_valid, dbr_umem_id;
} qpc = {
    .lag_tx_port_affinity = {QPC + 0x4, 4},
    .pm_state = {QPC + 0x13, 2}, /* path migration */
    .pd = {QPC + 0x28, 24},
    .mtu = {QPC + 0x40, 3},
    .log_msg_max = {QPC + 0x43, 5},
    .log_sq_size = {QPC + 0x51, 4},
    .ts_format = {QPC + 0x58, 2},
    .counter_set_id = {QPC + 0x60, 8},
    .uar_page = {QPC + 0x68, 24},
    .remote_qpn = {QPC + 0xa8, 24},
    .log_sra_max = {QPC + 0x388, 3}, /* reads and atomics in flight, as requester */
    .retry_count = {QPC + 0x38d, 3},
    .rnr_retry = {QPC + 0x390, 3},
    .cqn_snd = {QPC + 0x3e8, 24},
    .log_rra_max = {QPC + 0x488, 3}, /* the same, as responder */
    .atomic_mode = {QPC + 0x48c, 4},
    .rre = {QPC + 0x490, 1}, /* remote read enable */
    .rwe = {QPC + 0x491, 1}, /* remote write enable */
    .rae = {QPC + 0x492, 1}, /* remote atomic enable */
    .min_rnr_nak = {QPC + 0x4a3, 5},
    .cqn_rcv = {QPC + 0x4e8, 24},
    .dbr_addr = {QPC + 0x500, 64}, /* an offset in the umem */
    .rq_type = {QPC + 0x565, 3},
    .dbr_umem_valid = {QPC + 0x683, 1},
    .dbr_umem_id = {QPC + 0x720, 32},
};

static const struct {
    field wq_umem_offset, wq_umem_id, wq_umem_valid;
} create_qp_in = {
    .wq_umem_offset = {0x800, 64},
    .wq_umem_id = {0x840, 32},
    .wq_umem_valid = {0x860, 1},
};

static const struct {
    field pkey_index, grh, rlid, ack_timeout, src_addr_index, hop_limit, tclass, rgid_rip, dscp,
        udp_sport, eth_prio, sl, vhca_port_num, rmac_47_32, rmac_31_0;
} ads = {
    .pkey_index = {ADS + 0x10, 16},
    .grh = {ADS + 0x28, 1},
    .rlid = {ADS + 0x30, 16},
    .ack_timeout = {ADS + 0x40, 5},
    .src_addr_index = {ADS + 0x48, 8}, /* the GID index */
    .hop_limit = {ADS + 0x58, 8},
    .tclass = {ADS + 0x64, 8},
    .rgid_rip = {ADS + 0x80, 128},
    .dscp = {ADS + 0x10a, 6},
    .udp_sport = {ADS + 0x110, 16},
    .eth_prio = {ADS + 0x121, 3},
    .sl = {ADS + 0x124, 4},
    .vhca_port_num = {ADS + 0x128, 8},
    .rmac_47_32 = {ADS + 0x130, 16},
    .rmac_31_0 = {ADS + 0x140, 32},
};

static const struct {
    field log_max_qp_sz, qpc_extension, log_max_ra_req_qp, log_max_ra_res_qp, log_max_msg,
        dp_ordering_ooo_rw_rc, init2_lag_tx_port_affinity, roce, atomic, cq_oi, qp_error_syndrome,
        lag_tx_port_affinity, num_lag_ports, dp_ordering_ooo_all_rc,
        mkc_order_write_after_write_ro_only, sq_ts_format;
} cmd_hca_cap = {
    .log_max_qp_sz = {CAP + 0x88, 8},
    .qpc_extension = {CAP + 0x122, 1},
    .log_max_ra_req_qp = {CAP + 0x14a, 6},
    .log_max_ra_res_qp = {CAP + 0x15a, 6},
    .log_max_msg = {CAP + 0x1c3, 5},
    .dp_ordering_ooo_rw_rc = {CAP + 0x1ca, 1},
    .init2_lag_tx_port_affinity = {CAP + 0x1f8, 1},
    .roce = {CAP + 0x21d, 1},
    .atomic = {CAP + 0x21e, 1},
    .cq_oi = {CAP + 0x220, 1},
    .qp_error_syndrome = {CAP + 0x273, 1},
    .lag_tx_port_affinity = {CAP + 0x278, 1},
    .num_lag_ports = {CAP + 0x27c, 4},
    .dp_ordering_ooo_all_rc = {CAP + 0x334, 1},
    .mkc_order_write_after_write_ro_only = {CAP + 0x3a9, 1},
    .sq_ts_format = {CAP + 0x440, 2},
};

static const struct {
    field atomic_req_8B_endianness_mode, atomic_operations, atomic_size_qp;
} atomic_caps = {
    .atomic_req_8B_endianness_mode = {CAP + 0x40, 2},
    .atomic_operations = {CAP + 0x90, 16},
    .atomic_size_qp = {CAP + 0xb0, 16},
};

static const struct {
    field qp_ts_format, r_roce_max_src_udp_port, r_roce_min_src_udp_port;
} roce_cap = {
    .qp_ts_format = {CAP + 0x1e, 2},
    .r_roce_max_src_udp_port = {CAP + 0xc0, 16},
    .r_roce_min_src_udp_port = {CAP + 0xd0, 16},
};

/* Values of the fields above. */
enum {
    PM_STATE_MIGRATED = 3,
    OPTPAR_LAG_TX_AFF = 1 << 15,
    PORT_SELECT_QUEUE_AFFINITY = 0,
    RQ_TYPE_ZERO_LEN = 3,     /* no receive queue */
    ATOMIC_MODE_IB_COMP = 1,  /* InfiniBand's standard atomics only */
    ATOMIC_MODE_8B = 3,       /* also masked atomics of up to 8 bytes */
    ATOMIC_OPS_PLAIN = 1 | 2, /* compare-and-swap, and add */
    ATOMIC_OPS_MASKED = 4 | 8,
    ATOMIC_REQ_MODE_HOST_ENDIANNESS = 1
};

static void set_bytes(wb_command *command, field where, const void *bytes)
{
    memcpy((char *)command->words + where.bit / 8, bytes, where.width / 8);
}

static void set(wb_command *command, field where, uint64_t value)
{
    if (where.width == 64) {
        value = htobe64(value);
        set_bytes(command, where, &value);
        return;
    }
    const uint64_t mask = ((uint64_t)1 << where.width) - 1;
    command->words[where.bit / 32] |=
        htobe32((uint32_t)((value & mask) << (32 - where.width - where.bit % 32)));
}

static uint32_t get(const uint32_t *reply, field where)
{
    const uint64_t mask = ((uint64_t)1 << where.width) - 1;
    return (uint32_t)(be32toh(reply[where.bit / 32]) >> (32 - where.width - where.bit % 32) & mask);
}

static wb_command begin(const char *name, uint32_t code, uint32_t qpn)
{
    wb_command command = {.name = name, .bytes = sizeof command.words};
    set(&command, opcode, code);
    set(&command, qpn_in, qpn);
    return command;
}

wb_command wb_command_query_hca_cap(wb_capability_page page)
{
    wb_command command = begin("QUERY_HCA_CAP", 0x100, 0);
    command.bytes = WB_SHORT_COMMAND_BYTES;
    set(&command, op_mod, page * 2 + 1); /* the current values, not the highest possible */
    return command;
}

wb_command wb_command_query_lag(void)
{
    wb_command command = begin("QUERY_LAG", 0x842, 0);
    command.bytes = WB_SHORT_COMMAND_BYTES;
    return command;
}

wb_command wb_command_create_cq(const wb_cq_spec *spec)
{
    wb_command command = begin("CREATE_CQ", 0x400, 0);
    set(&command, cqc.cc, 1);
    set(&command, cqc.oi, 1); /* kernels never report a consumer index */
    set(&command, cqc.uar_page, spec->uar_page);
    set(&command, cqc.c_eqn, spec->c_eqn);
    set(&command, cqc.dbr_umem_valid, 1);
    set(&command, cqc.dbr_umem_id, spec->dbr_umem.id);
    set(&command, cqc.dbr_addr, spec->dbr_umem.offset);
    set(&command, create_cq_in.cq_umem_valid, 1);
    set(&command, create_cq_in.cq_umem_id, spec->cq_umem.id);
    set(&command, create_cq_in.cq_umem_offset, spec->cq_umem.offset);
    return command;
}

wb_command wb_command_create_qp(const wb_qp_spec *spec)
{
    wb_command command = begin("CREATE_QP", 0x500, 0);
    set(&command, qpc.pm_state, PM_STATE_MIGRATED);
    set(&command, qpc.pd, spec->pd);
    set(&command, qpc.log_sq_size, spec->log_sq_size);
    set(&command, qpc.ts_format, spec->default_ts_format);
    set(&command, qpc.uar_page, spec->uar_page);
    set(&command, qpc.cqn_snd, spec->cqn);
    set(&command, qpc.cqn_rcv, spec->cqn);
    set(&command, qpc.rq_type, RQ_TYPE_ZERO_LEN);
    set(&command, qpc.dbr_umem_valid, 1);
    set(&command, qpc.dbr_umem_id, spec->dbr_umem.id);
    set(&command, qpc.dbr_addr, spec->dbr_umem.offset);
    set(&command, create_qp_in.wq_umem_valid, 1);
    set(&command, create_qp_in.wq_umem_id, spec->wq_umem.id);
    set(&command, create_qp_in.wq_umem_offset, spec->wq_umem.offset);
    return command;
}

wb_command wb_command_rst2init_qp(uint32_t qpn, const wb_path *path, uint32_t counter_set,
                                  bool masked_atomics)
{
    wb_command command = begin("RST2INIT_QP", 0x502, qpn);
    set(&command, qpc.pm_state, PM_STATE_MIGRATED);
    set(&command, ads.vhca_port_num, path->port);
    set(&command, ads.pkey_index, path->pkey_index);
    set(&command, qpc.counter_set_id, counter_set);
    set(&command, qpc.atomic_mode, masked_atomics ? ATOMIC_MODE_8B : ATOMIC_MODE_IB_COMP);
    set(&command, qpc.rre, 1);
    set(&command, qpc.rwe, 1);
    set(&command, qpc.rae, 1);
    return command;
}

static void set_bond_port(wb_command *command, uint32_t port)
{
    set(command, opt_param_mask, port ? OPTPAR_LAG_TX_AFF : 0);
    set(command, qpc.lag_tx_port_affinity, port);
}

wb_command wb_command_init2rtr_qp(uint32_t qpn, uint32_t remote_qpn, const wb_path *path)
{
    wb_command command = begin("INIT2RTR_QP", 0x503, qpn);
    set(&command, qpc.mtu, path->mtu);
    set(&command, qpc.log_msg_max, 30);
    set(&command, qpc.remote_qpn, remote_qpn);
    set(&command, qpc.log_rra_max, path->log_rra_max);
    set(&command, qpc.min_rnr_nak, WB_MIN_RNR_NAK);
    set(&command, ads.vhca_port_num, path->port);
    if (path->roce || path->routed) {
        set(&command, ads.src_addr_index, path->gid_index);
        set(&command, ads.hop_limit, WB_HOP_LIMIT);
        set_bytes(&command, ads.rgid_rip, path->gid);
    }
    if (path->over_udp) {
        set(&command, ads.dscp, path->traffic_class >> 2);
        set(&command, ads.udp_sport, path->udp_sport);
    } else if (path->roce || path->routed) {
        set(&command, ads.tclass, path->traffic_class);
    }
    if (path->roce) {
        set_bond_port(&command, path->bond_port);
        set(&command, ads.eth_prio, path->service_level);
        set_bytes(&command, ads.rmac_47_32, path->rmac);
        set_bytes(&command, ads.rmac_31_0, path->rmac + 2);
    } else {
        set(&command, ads.grh, path->routed);
        set(&command, ads.rlid, path->lid);
        set(&command, ads.sl, path->service_level);
    }
    return command;
}

wb_command wb_command_rtr2rts_qp(uint32_t qpn, uint32_t log_sra_max)
{
    wb_command command = begin("RTR2RTS_QP", 0x504, qpn);
    set(&command, ads.ack_timeout, WB_LOG_ACK_TIMEOUT);
    set(&command, qpc.log_sra_max, log_sra_max);
    set(&command, qpc.retry_count, WB_MOST_RETRIES);
    set(&command, qpc.rnr_retry, WB_MOST_RETRIES);
    return command;
}

wb_command wb_command_rts2rts_qp(uint32_t qpn, uint32_t bond_port)
{
    wb_command command = begin("RTS2RTS_QP", 0x505, qpn);
    set_bond_port(&command, bond_port);
    return command;
}

wb_command wb_command_2err_qp(uint32_t qpn)
{
    wb_command command = begin("2ERR_QP", 0x507, qpn);
    command.bytes = WB_SHORT_COMMAND_BYTES;
    return command;
}

wb_command wb_command_query_qp(uint32_t qpn, bool extended)
{
    wb_command command = begin("QUERY_QP", 0x50b, qpn);
    command.bytes = WB_SHORT_COMMAND_BYTES;
    set(&command, qpc_ext_in, extended);
    return command;
}

static uint32_t at_most(uint32_t value, uint32_t limit)
{
    return value < limit ? value : limit;
}

void wb_reply_capabilities(const uint32_t *reply, wb_capability_page page, wb_capabilities *caps)
{
    if (page == WB_CAPABILITIES_GENERAL) {
        *caps = (wb_capabilities){
            .log_max_qp_sz = get(reply, cmd_hca_cap.log_max_qp_sz),
            .log_max_msg = get(reply, cmd_hca_cap.log_max_msg),
            .log_max_ra_req_qp = at_most(get(reply, cmd_hca_cap.log_max_ra_req_qp), 7),
            .log_max_ra_res_qp = at_most(get(reply, cmd_hca_cap.log_max_ra_res_qp), 7),
            .roce = get(reply, cmd_hca_cap.roce),
            .atomic = get(reply, cmd_hca_cap.atomic),
            .cq_oi = get(reply, cmd_hca_cap.cq_oi),
            .mkc_order_write_after_write_ro_only =
                get(reply, cmd_hca_cap.mkc_order_write_after_write_ro_only),
            .places_out_of_order = get(reply, cmd_hca_cap.dp_ordering_ooo_rw_rc) ||
                                   get(reply, cmd_hca_cap.dp_ordering_ooo_all_rc),
            .default_ts_format = get(reply, cmd_hca_cap.sq_ts_format),
            .keeps_first_syndrome =
                get(reply, cmd_hca_cap.qpc_extension) && get(reply, cmd_hca_cap.qp_error_syndrome),
            .num_lag_ports = get(reply, cmd_hca_cap.num_lag_ports),
            .init2_lag_tx_port_affinity = get(reply, cmd_hca_cap.init2_lag_tx_port_affinity),
            .lag_tx_port_affinity = get(reply, cmd_hca_cap.lag_tx_port_affinity),
        };
    } else if (page == WB_CAPABILITIES_ATOMIC) {
        const uint32_t operations = get(reply, atomic_caps.atomic_operations);
        const uint32_t sizes = get(reply, atomic_caps.atomic_size_qp);
        caps->plain_atomics = (operations & ATOMIC_OPS_PLAIN) == ATOMIC_OPS_PLAIN && sizes & 8;
        caps->masked_atomics = (operations & ATOMIC_OPS_MASKED) == ATOMIC_OPS_MASKED && sizes & 4;
        caps->big_endian_results = get(reply, atomic_caps.atomic_req_8B_endianness_mode) !=
                                   ATOMIC_REQ_MODE_HOST_ENDIANNESS;
    } else {
        caps->default_ts_format = get(reply, roce_cap.qp_ts_format);
        caps->r_roce_min_src_udp_port = get(reply, roce_cap.r_roce_min_src_udp_port);
        caps->r_roce_max_src_udp_port = get(reply, roce_cap.r_roce_max_src_udp_port);
    }
}

uint32_t wb_reply_object_number(const uint32_t *reply)
{
    return get(reply, cqn_or_qpn_out);
}

bool wb_reply_has_queue_affinity(const uint32_t *reply)
{
    return get(reply, lagc.lag_state) &&
           get(reply, lagc.port_select_mode) == PORT_SELECT_QUEUE_AFFINITY;
}

uint32_t wb_reply_counter_set(const uint32_t *reply)
{
    return get(reply, qpc.counter_set_id);
}

void wb_reply_first_syndromes(const uint32_t *reply, unsigned *standard, unsigned *vendor)
{
    *standard = get(reply, cqe_error_syndrome.syndrome);
    *vendor = get(reply, cqe_error_syndrome.vendor_error_syndrome);
}

wb_status wb_command_failed(const wb_command *command, const char *adapter, int error,
                            const uint32_t *reply)
{
    if (error != EREMOTEIO)
        return wb_fail_errno(error, "%s on %s failed", command->name, adapter);
    return wb_fail(WB_ERR_SYSTEM, "%s's firmware refused %s with status 0x%x, syndrome 0x%x",
                   adapter, command->name, get(reply, status), get(reply, syndrome));
}
