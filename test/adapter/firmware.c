/* Receives DEVX commands, checks their form (rule 1) and reports the capabilities. */
#include <errno.h>

#include "command.h"
#include "request.h"

enum { REPLY_HEADER_BYTES = 16 };
enum { PAGE_GENERAL = 0, PAGE_ATOMIC = 3, PAGE_ROCE = 4 };

typedef enum devx_call { GENERAL, CREATE, MODIFY, QUERY } devx_call;

uint64_t nic_take(nic_command *command, unsigned bit, unsigned width)
{
    uint64_t value = 0;
    for (unsigned at = bit; at < bit + width; at++) {
        uint8_t mask = 0x80 >> at % 8;
        value = value << 1 | ((command->in[at / 8] & mask) != 0);
        command->in[at / 8] &= (uint8_t)~mask;
    }
    return value;
}

void nic_reply(nic_command *command, unsigned bit, unsigned width, uint64_t value)
{
    for (unsigned at = bit + width; at-- > bit; value >>= 1)
        command->out[at / 8] |= (uint8_t)((value & 1) << (7 - at % 8));
}

nic_status nic_refuse(nic_command *command, int rule, nic_status status, const char *reason)
{
    nic_trap(rule, "%s: %s", command->name, reason);
    nic_reply(command, 0x20, 32, (uint64_t)rule);
    return status;
}

static unsigned clock_formats(const model_profile *profile)
{
    return profile->real_time_clock_only ? 1 : 2;
}

static void describe_general(nic_command *command, const model_profile *profile)
{
    const unsigned log_reads = nic_log_max_reads(command->context->object.adapter);
    nic_reply(command, 0x108, 8, NIC_LOG_MAX_DEPTH);                /* log_max_qp_sz */
    nic_reply(command, 0x11b, 5, 17);                               /* log_max_qp */
    nic_reply(command, 0x148, 8, NIC_LOG_MAX_CQ_SIZE);              /* log_max_cq_sz */
    nic_reply(command, 0x15b, 5, 24);                               /* log_max_cq */
    nic_reply(command, 0x1ca, 6, log_reads);                        /* log_max_ra_req_qp */
    nic_reply(command, 0x1da, 6, log_reads);                        /* log_max_ra_res_qp */
    nic_reply(command, 0x236, 2, profile->roce);                    /* port_type */
    nic_reply(command, 0x238, 8, 1);                                /* num_ports */
    nic_reply(command, 0x243, 5, NIC_LOG_MAX_MESSAGE);              /* log_max_msg */
    nic_reply(command, 0x27c, 4, 1);                                /* cqe_version */
    nic_reply(command, 0x29d, 1, profile->roce);                    /* roce */
    nic_reply(command, 0x29e, 1, 1);                                /* atomic */
    nic_reply(command, 0x2a0, 1, 1);                                /* cq_oi */
    nic_reply(command, 0x2bf, 1, 1);                                /* rc */
    nic_reply(command, 0x2e0, 1, !profile->no_blueflame_uar);       /* bf */
    nic_reply(command, 0x2eb, 5, 9);                                /* log_bf_reg_size */
    nic_reply(command, 0x310, 16, NIC_MAX_WQE_BYTES);               /* max_wqe_sz_sq */
    nic_reply(command, 0x429, 1, profile->relaxed_only_keys);       /* mkc_order_..._ro_only */
    nic_reply(command, 0x4c0, 2, clock_formats(profile));           /* sq_ts_format */
    nic_reply(command, 0x1a2, 1, 1);                                /* qpc_extension */
    nic_reply(command, 0x2f3, 1, !profile->forgets_first_syndrome); /* qp_error_syndrome */
    nic_reply(command, 0x278, 1, profile->roce);                    /* init2_lag_tx_port_affinity */
    nic_reply(command, 0x2f8, 1,
              profile->roce && !profile->early_bond_port); /* lag_tx_port_affinity */
    nic_reply(command, 0x2fc, 4, profile->bond_ports ? profile->bond_ports : 2); /* num_lag_ports */
    nic_reply(command, 0x24a, 1, profile->placement == MODEL_OUT_OF_ORDER);
    nic_reply(command, 0x3b4, 1, profile->placement == MODEL_OUT_OF_ORDER_BY_SECOND_BIT);
}

static void describe_atomics(nic_command *command, const model_profile *profile)
{
    nic_reply(command, 0xc0, 2, !profile->big_endian_atomic_results);      /* endianness mode */
    nic_reply(command, 0xc6, 1, !profile->big_endian_atomic_results);      /* mode 1 supported */
    nic_reply(command, 0x110, 16, profile->no_masked_atomics ? 0x3 : 0xf); /* atomic_operations */
    nic_reply(command, 0x130, 16, profile->no_masked_atomics ? 8 : 4 | 8); /* atomic_size_qp */
}

static void describe_roce(nic_command *command, const model_profile *profile)
{
    const unsigned first = profile->first_udp_port ? profile->first_udp_port : NIC_MIN_UDP_PORT,
                   last = profile->last_udp_port ? profile->last_udp_port : 0xffff;
    nic_reply(command, 0x84, 1, 1);                      /* sw_r_roce_src_udp_port */
    nic_reply(command, 0x9e, 2, clock_formats(profile)); /* qp_ts_format */
    nic_reply(command, 0x130, 16, 4791);                 /* r_roce_dest_udp_port */
    nic_reply(command, 0x140, 16, last);                 /* r_roce_max_src_udp_port */
    nic_reply(command, 0x150, 16, first);                /* r_roce_min_src_udp_port */
}

/* Other pages read as zeros: libmlx5 asks for some of its own. */
static nic_status query_capabilities(nic_command *command)
{
    const model_profile *profile = &command->context->object.adapter->profile;
    uint64_t page = nic_take(command, 0x30, 16) / 2;
    if (page == PAGE_ROCE && !profile->roce)
        return nic_refuse(command, 5, NIC_BAD_PARAMETER, "an InfiniBand port has no RoCE page");
    if (page == PAGE_GENERAL)
        describe_general(command, profile);
    else if (page == PAGE_ATOMIC)
        describe_atomics(command, profile);
    else if (page == PAGE_ROCE)
        describe_roce(command, profile);
    return NIC_OK;
}

static nic_status query_bond(nic_command *command)
{
    const model_profile *profile = &command->context->object.adapter->profile;
    nic_reply(command, 0x55, 3, profile->bond_hashes);     /* port_select_mode */
    nic_reply(command, 0x5d, 3, profile->bond_ports != 0); /* lag_state */
    return NIC_OK;
}

typedef struct command_form {
    uint16_t opcode, in_bytes, out_bytes;
    devx_call call;
    const char *name;
    nic_status (*run)(nic_command *command);
} command_form;

static const command_form forms[] = {
    {0x100, 16, 4112, GENERAL, "QUERY_HCA_CAP", query_capabilities},
    {0x842, 16, 16, GENERAL, "QUERY_LAG", query_bond},
    {0x400, 272, 16, CREATE, "CREATE_CQ", nic_create_cq},
    {0x500, 272, 16, CREATE, "CREATE_QP", nic_create_qp},
    {0x502, 272, 16, MODIFY, "RST2INIT", nic_qp_to_init},
    {0x503, 272, 16, MODIFY, "INIT2RTR", nic_qp_to_rtr},
    {0x504, 272, 16, MODIFY, "RTR2RTS", nic_qp_to_rts},
    {0x505, 272, 16, MODIFY, "RTS2RTS", nic_qp_stay_in_rts},
    {0x507, 16, 16, MODIFY, "2ERR", nic_qp_to_error},
    {0x50a, 16, 16, MODIFY, "2RST", nic_qp_to_reset},
    {0x50b, 16, 272, QUERY, "QUERY_QP", nic_query_qp},
};

static const command_form *find_form(uint64_t opcode, devx_call call)
{
    for (size_t i = 0; i < NIC_COUNT(forms); i++)
        if (forms[i].opcode == opcode && forms[i].call == call)
            return &forms[i];
    return NULL;
}

static void trap_on_unknown_bits(const nic_command *command)
{
    for (unsigned bit = 0; bit < 8 * sizeof command->in; bit++) {
        if (command->in[bit / 8] & 0x80 >> bit % 8) {
            nic_trap(1, "%s: bit 0x%x is in no field of this command", command->name, bit);
            return;
        }
    }
}

static nic_status run(nic_command *command, const command_form *form, size_t in_bytes,
                      size_t out_bytes)
{
    if (in_bytes != form->in_bytes)
        return nic_refuse(command, 1, NIC_BAD_INPUT_LENGTH, "wrong input length");
    if (out_bytes < form->out_bytes)
        return nic_refuse(command, 1, NIC_BAD_OUTPUT_LENGTH, "the reply does not fit");
    if (form->call == MODIFY) {
        nic_poll_doorbells(); /* they belong to the state that is about to end */
        nic_forget_peers();
    }
    command->out_bytes = out_bytes;
    nic_status status = form->run(command);
    if (status == NIC_OK)
        trap_on_unknown_bits(command);
    return status;
}

static int receive(const nic_request *request, devx_call call, uint16_t handle_id, uint16_t in_id,
                   uint16_t out_id)
{
    nic_command command = {.context = request->context};
    size_t in_bytes = nic_input(request, in_id, command.in, sizeof command.in);
    const struct ib_uverbs_attr *out = nic_attribute(request, out_id);
    /* No trap: libmlx5 itself tries a command on every context it opens. */
    if (!request->context->devx || !out || out->len < REPLY_HEADER_BYTES)
        return EINVAL;
    unsigned opcode = (unsigned)nic_take(&command, 0, 16);
    const command_form *form = find_form(opcode, call);
    if (!form) {
        nic_trap(1, "opcode 0x%x is unknown, or sent through the wrong call", opcode);
        return EINVAL;
    }
    command.name = form->name;
    if (call == MODIFY || call == QUERY) {
        command.qp = nic_find_handle(request->context, NIC_QP, nic_number(request, handle_id));
        if (!command.qp || command.qp->object.id != nic_take(&command, 0x48, 24)) {
            nic_trap(1, "%s: the qpn is not the handle's own", form->name);
            return EINVAL;
        }
    }

    int injected = nic_injected_error(request->context->object.adapter);
    if (injected && injected != EREMOTEIO)
        return injected;
    nic_status status = NIC_NO_RESOURCES;
    if (injected)
        nic_reply(&command, 0x20, 32, MODEL_FAILED_SYNDROME);
    else
        status = run(&command, form, in_bytes, out->len);
    nic_reply(&command, 0, 8, status);
    if (command.created) {
        nic_reply(&command, 0x48, 24, command.created->id);
        nic_output_handle(request, handle_id, command.created->handle);
    }
    nic_output(request, out_id, command.out, sizeof command.out);
    return status == NIC_OK ? 0 : EREMOTEIO;
}

int nic_devx_general(const nic_request *request)
{
    return receive(request, GENERAL, 0, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN,
                   MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT);
}

int nic_devx_create(const nic_request *request)
{
    return receive(request, CREATE, MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE,
                   MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT);
}

int nic_devx_modify(const nic_request *request)
{
    return receive(request, MODIFY, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE,
                   MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT);
}

int nic_devx_query(const nic_request *request)
{
    return receive(request, QUERY, MLX5_IB_ATTR_DEVX_OBJ_QUERY_HANDLE,
                   MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT);
}
