#include "engine/mlx5/commands.h"

#include <endian.h>
#include <string.h>

#include "base/error.h"

/* Bit 0 is the most significant bit of the command's or the reply's first byte. */
typedef struct field {
    uint16_t bit, width;
} field;

static const field opcode = {0x0, 16}, op_mod = {0x30, 16}, object_number = {0x48, 24};
static const field reply_status = {0x0, 8}, reply_syndrome = {0x20, 32};

static const struct {
    field record_valid, collapsed, ignore_overrun, record_umem, log_size, uar_page, eqn,
        record_offset, entries_offset, entries_umem, entries_valid;
} cq = {
    .record_valid = {0x86, 1},
    .collapsed = {0x8b, 1},
    .ignore_overrun = {0x8e, 1},
    .record_umem = {0xa0, 32},
    .log_size = {0xe3, 5},
    .uar_page = {0xe8, 24},
    .eqn = {0x138, 8},
    .record_offset = {0x240, 64},
    .entries_offset = {0x280, 64},
    .entries_umem = {0x2c0, 32},
    .entries_valid = {0x2e0, 1},
};

static const struct {
    field migration, pd, mtu, log_max_message, log_size, timestamps, uar_page, remote_qpn,
        log_reads_issued, retries, rnr_retries, send_cq, log_reads_served, atomic_mode,
        remote_access, rnr_delay, receive_cq, record_offset, receive_type, record_valid,
        record_umem, ring_offset, ring_umem, ring_valid;
} qp = {
    .migration = {0xd3, 2},
    .pd = {0xe8, 24},
    .mtu = {0x100, 3},
    .log_max_message = {0x103, 5},
    .log_size = {0x111, 4},
    .timestamps = {0x118, 2},
    .uar_page = {0x128, 24},
    .remote_qpn = {0x168, 24},
    .log_reads_issued = {0x448, 3},
    .retries = {0x44d, 3},
    .rnr_retries = {0x450, 3},
    .send_cq = {0x4a8, 24},
    .log_reads_served = {0x548, 3},
    .atomic_mode = {0x54c, 4},
    .remote_access = {0x550, 3}, /* read, write, atomic */
    .rnr_delay = {0x563, 5},
    .receive_cq = {0x5a8, 24},
    .record_offset = {0x5c0, 64},
    .receive_type = {0x625, 3},
    .record_valid = {0x743, 1},
    .record_umem = {0x7e0, 32},
    .ring_offset = {0x800, 64},
    .ring_umem = {0x840, 32},
    .ring_valid = {0x860, 1},
};

static const struct {
    field grh, lid, ack_timeout, gid_index, hop_limit, traffic_class, gid, dscp, udp_port, priority,
        service_level, port, mac;
} address = {
    .grh = {0x1a8, 1},
    .lid = {0x1b0, 16},
    .ack_timeout = {0x1c0, 5},
    .gid_index = {0x1c8, 8},
    .hop_limit = {0x1d8, 8},
    .traffic_class = {0x1e4, 8},
    .gid = {0x200, 128},
    .dscp = {0x28a, 6},
    .udp_port = {0x290, 16},
    .priority = {0x2a1, 3},
    .service_level = {0x2a4, 4},
    .port = {0x2a8, 8},
    .mac = {0x2b0, 48},
};

static const struct {
    field log_max_qp, log_max_cq, log_reads_issued, log_reads_served, log_max_message, roce, atomic,
        overrun_ignorable, relaxed_only_keys, out_of_order[2], timestamps;
    field atomic_operations, atomic_sizes;
    field roce_timestamps, max_udp_port, min_udp_port;
} capability = {
    .log_max_qp = {0x108, 8},
    .log_max_cq = {0x148, 8},
    .log_reads_issued = {0x1ca, 6},
    .log_reads_served = {0x1da, 6},
    .log_max_message = {0x243, 5},
    .roce = {0x29d, 1},
    .atomic = {0x29e, 1},
    .overrun_ignorable = {0x2a0, 1},
    .relaxed_only_keys = {0x429, 1},
    .out_of_order = {{0x24a, 1}, {0x3b4, 1}}, /* two modes of placement */
    .timestamps = {0x4c0, 2},
    .atomic_operations = {0x110, 16},
    .atomic_sizes = {0x130, 16},
    .roce_timestamps = {0x9e, 2},
    .max_udp_port = {0x140, 16},
    .min_udp_port = {0x150, 16},
};

enum {
    MIGRATED = 3,
    NO_RECEIVE_QUEUE = 3,
    STANDARD_ATOMICS = 1,
    MASKED_ATOMICS_TO_8_BYTES = 3,
    HAS_FETCH_ADD = 2,
    HAS_MASKED_ADD = 8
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
    set(&command, object_number, qpn);
    return command;
}

wb_command wb_command_query_capabilities(wb_capability_page page)
{
    wb_command command = begin("QUERY_HCA_CAP", 0x100, 0);
    command.bytes = WB_SHORT_COMMAND_BYTES;
    set(&command, op_mod, page * 2 + 1); /* the current values, not the highest possible */
    return command;
}

wb_command wb_command_create_cq(const wb_cq_spec *spec)
{
    wb_command command = begin("CREATE_CQ", 0x400, 0);
    set(&command, cq.collapsed, 1);
    set(&command, cq.ignore_overrun, 1); /* kernels never report a consumer index */
    set(&command, cq.log_size, spec->log_size);
    set(&command, cq.uar_page, spec->uar_page);
    set(&command, cq.eqn, spec->eqn);
    set(&command, cq.record_valid, 1);
    set(&command, cq.record_umem, spec->record.id);
    set(&command, cq.record_offset, spec->record.offset);
    set(&command, cq.entries_valid, 1);
    set(&command, cq.entries_umem, spec->entries.id);
    set(&command, cq.entries_offset, spec->entries.offset);
    return command;
}

wb_command wb_command_create_qp(const wb_qp_spec *spec)
{
    wb_command command = begin("CREATE_QP", 0x500, 0);
    set(&command, qp.migration, MIGRATED);
    set(&command, qp.pd, spec->pdn);
    set(&command, qp.log_size, spec->log_size);
    set(&command, qp.timestamps, spec->default_timestamps);
    set(&command, qp.uar_page, spec->uar_page);
    set(&command, qp.send_cq, spec->cqn);
    set(&command, qp.receive_cq, spec->cqn);
    set(&command, qp.receive_type, NO_RECEIVE_QUEUE);
    set(&command, qp.record_valid, 1);
    set(&command, qp.record_umem, spec->record.id);
    set(&command, qp.record_offset, spec->record.offset);
    set(&command, qp.ring_valid, 1);
    set(&command, qp.ring_umem, spec->ring.id);
    set(&command, qp.ring_offset, spec->ring.offset);
    return command;
}

wb_command wb_command_reset_to_init(uint32_t qpn, uint32_t port, bool masked_atomics)
{
    wb_command command = begin("RST2INIT_QP", 0x502, qpn);
    set(&command, qp.migration, MIGRATED);
    set(&command, address.port, port);
    set(&command, qp.atomic_mode, masked_atomics ? MASKED_ATOMICS_TO_8_BYTES : STANDARD_ATOMICS);
    set(&command, qp.remote_access, 7);
    return command;
}

wb_command wb_command_init_to_rtr(uint32_t qpn, uint32_t remote_qpn, const wb_path *path)
{
    wb_command command = begin("INIT2RTR_QP", 0x503, qpn);
    set(&command, qp.mtu, path->mtu);
    set(&command, qp.log_max_message, 30);
    set(&command, qp.remote_qpn, remote_qpn);
    set(&command, qp.log_reads_served, path->log_reads_served);
    set(&command, qp.rnr_delay, WB_RNR_DELAY);
    set(&command, address.port, path->port);
    if (path->roce || path->routed) {
        set(&command, address.gid_index, path->gid_index);
        set(&command, address.hop_limit, WB_HOP_LIMIT);
        set_bytes(&command, address.gid, path->gid);
    }
    if (path->roce) {
        set(&command, address.dscp, path->traffic_class >> 2);
        set(&command, address.udp_port, path->udp_port);
        set(&command, address.priority, path->service_level);
        set_bytes(&command, address.mac, path->mac);
    } else {
        set(&command, address.grh, path->routed);
        set(&command, address.traffic_class, path->routed ? path->traffic_class : 0);
        set(&command, address.lid, path->lid);
        set(&command, address.service_level, path->service_level);
    }
    return command;
}

wb_command wb_command_rtr_to_rts(uint32_t qpn, uint32_t log_reads_issued)
{
    wb_command command = begin("RTR2RTS_QP", 0x504, qpn);
    set(&command, address.ack_timeout, WB_LOG_ACK_TIMEOUT);
    set(&command, qp.log_reads_issued, log_reads_issued);
    set(&command, qp.retries, WB_MOST_RETRIES);
    set(&command, qp.rnr_retries, WB_MOST_RETRIES);
    return command;
}

wb_command wb_command_to_error(uint32_t qpn)
{
    wb_command command = begin("2ERR_QP", 0x507, qpn);
    command.bytes = WB_SHORT_COMMAND_BYTES;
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
            .log_max_queue =
                at_most(get(reply, capability.log_max_qp), get(reply, capability.log_max_cq)),
            .log_max_message = get(reply, capability.log_max_message),
            .log_reads_issued = at_most(get(reply, capability.log_reads_issued), 7),
            .log_reads_served = at_most(get(reply, capability.log_reads_served), 7),
            .roce = get(reply, capability.roce),
            .atomic = get(reply, capability.atomic),
            .overrun_ignorable = get(reply, capability.overrun_ignorable),
            .relaxed_only_keys = get(reply, capability.relaxed_only_keys),
            .places_out_of_order =
                get(reply, capability.out_of_order[0]) || get(reply, capability.out_of_order[1]),
            .default_timestamps = get(reply, capability.timestamps),
        };
    } else if (page == WB_CAPABILITIES_ATOMIC) {
        const uint32_t operations = get(reply, capability.atomic_operations);
        const uint32_t sizes = get(reply, capability.atomic_sizes);
        caps->fetch_add64 = operations & HAS_FETCH_ADD && sizes & 8;
        caps->masked_add32 = operations & HAS_MASKED_ADD && sizes & 4;
    } else {
        caps->default_timestamps = get(reply, capability.roce_timestamps);
        caps->min_udp_port = get(reply, capability.min_udp_port);
        caps->max_udp_port = get(reply, capability.max_udp_port);
    }
}

uint32_t wb_reply_object_number(const uint32_t *reply)
{
    return get(reply, object_number);
}

wb_status wb_command_failed(const wb_command *command, const char *adapter, int error,
                            const uint32_t *reply)
{
    if (error != EREMOTEIO)
        return wb_fail_errno(error, "%s on %s failed", command->name, adapter);
    return wb_fail(WB_ERR_SYSTEM, "%s's firmware refused %s with status 0x%x, syndrome 0x%x",
                   adapter, command->name, get(reply, reply_status), get(reply, reply_syndrome));
}
