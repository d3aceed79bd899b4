/* Firmware commands: big-endian words in which bit 0 is the top bit of byte 0. */
#ifndef WB_TEST_ADAPTER_COMMAND_H
#define WB_TEST_ADAPTER_COMMAND_H

#include "nic.h"

enum { NIC_MAX_COMMAND_BYTES = 272, NIC_MAX_REPLY_BYTES = 4112 };

typedef enum nic_status {
    NIC_OK = 0,
    NIC_BAD_PARAMETER = 0x03,
    NIC_BAD_RESOURCE = 0x05,
    NIC_OVER_LIMIT = 0x08,
    NIC_NO_RESOURCES = MODEL_FAILED_STATUS,
    NIC_BAD_QP_STATE = 0x10,
    NIC_BAD_INPUT_LENGTH = 0x50,
    NIC_BAD_OUTPUT_LENGTH = 0x51,
} nic_status;

typedef struct nic_command {
    const char *name;
    nic_context *context;
    nic_qp *qp;          /* of a modify or query */
    nic_object *created; /* by a create */
    size_t out_bytes;    /* that the caller has room for */
    uint8_t in[NIC_MAX_COMMAND_BYTES], out[NIC_MAX_REPLY_BYTES];
} nic_command;

/* Taking a field clears it, so whatever is left at the end lies outside the known fields. */
uint64_t nic_take(nic_command *command, unsigned bit, unsigned width);
void nic_reply(nic_command *command, unsigned bit, unsigned width, uint64_t value);

/* Traps, puts the rule's number in the syndrome and returns `status`. */
nic_status nic_refuse(nic_command *command, int rule, nic_status status, const char *reason);

/* queue_commands.c */
unsigned nic_log_max_reads(const nic_adapter *adapter);
nic_status nic_create_cq(nic_command *command);
nic_status nic_create_qp(nic_command *command);
nic_status nic_qp_to_init(nic_command *command);
nic_status nic_qp_to_rtr(nic_command *command);
nic_status nic_qp_to_rts(nic_command *command);
nic_status nic_qp_stay_in_rts(nic_command *command);
nic_status nic_qp_to_error(nic_command *command);
nic_status nic_qp_to_reset(nic_command *command);
nic_status nic_query_qp(nic_command *command);

#endif
