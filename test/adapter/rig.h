/* Drives the model by hand through the real libraries, one step a call, so that a test can spoil
 * any step. Commands are written as whole words, independently of the model's bit offsets. */
#ifndef WB_TEST_ADAPTER_RIG_H
#define WB_TEST_ADAPTER_RIG_H

#include <infiniband/mlx5dv.h>

#include "adapter.h"

enum { RIG_LOG_DEPTH = 4, RIG_DEPTH = 1 << RIG_LOG_DEPTH, RIG_DATA_BYTES = 1 << 16 };
enum { RIG_SIGNALLED = 0x08, RIG_FENCE = 0x40, RIG_STRONG_ORDER = 0x60 };
enum { RIG_TIMED_OUT = -1, RIG_TIMEOUT_MS = 20000 };

/* Offsets in an end's umem. */
enum { RIG_CQ = 0, RIG_RING = 0x1000, RIG_CQ_DBREC = 0x2040, RIG_DBREC = 0x2080 };
enum { RIG_QUEUE_BYTES = 0x3000 };

/* One context with one QP and one MR. */
typedef struct rig_end {
    struct ibv_context *context;
    struct ibv_port_attr port;
    union ibv_gid gid;
    uint8_t gid_index;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct mlx5dv_devx_uar *uar;
    struct mlx5dv_devx_umem *umem;
    struct mlx5dv_devx_obj *cq, *qp;
    uint32_t pdn, eqn, cqn, qpn;
    uint8_t *queues, *data;
    uint64_t posted, last_wqe; /* block indices */
} rig_end;

typedef struct rig_command {
    uint8_t bytes[272];
    size_t length;
} rig_command;

typedef struct rig_wqe {
    uint8_t bytes[64];
} rig_wqe;

void rig_store(uint8_t *to, size_t bytes, uint64_t value); /* big-endian */
uint64_t rig_load(const uint8_t *from, size_t bytes);

/* rig.c. Opening makes all but the CQ and the QP. Closing takes an end in any state. */
bool rig_open(rig_end *end, int adapter);
bool rig_close(rig_end *end);
bool rig_create_queues(rig_end *end);
bool rig_connect(rig_end *end, const rig_end *peer);
bool rig_open_pair(rig_end *a, int adapter_a, rig_end *b, int adapter_b);

rig_command rig_create_cq_command(const rig_end *end);
rig_command rig_create_qp_command(const rig_end *end);
rig_command rig_init_command(const rig_end *end);
rig_command rig_rtr_command(const rig_end *end, const rig_end *peer);
rig_command rig_rts_command(const rig_end *end);
rig_command rig_error_command(const rig_end *end);

/* These return 0, the firmware's status, or a negated errno value. */
int rig_create_cq(rig_end *end, rig_command command);
int rig_create_qp(rig_end *end, rig_command command);
int rig_modify(rig_end *end, rig_command command);

int rig_qp_state(rig_end *end);
uint32_t rig_capability(rig_end *end, uint16_t op_mod, unsigned bit, unsigned width);

/* rig_queue.c. Addresses are offsets into an end's data. Each WQE asks for a completion. */
rig_wqe rig_nop(void);
rig_wqe rig_dump(const rig_end *end);
rig_wqe rig_write(const rig_end *end, size_t local, const rig_end *peer, size_t remote,
                  uint32_t bytes);
rig_wqe rig_read(const rig_end *end, size_t local, const rig_end *peer, size_t remote,
                 uint32_t bytes);
rig_wqe rig_write_inline(const rig_end *peer, size_t remote, const void *payload, uint32_t bytes);
rig_wqe rig_fetch_add(const rig_end *end, size_t result, const rig_end *peer, size_t remote,
                      uint64_t addend);
rig_wqe rig_masked_add32(const rig_end *end, size_t result, const rig_end *peer, size_t remote,
                         uint32_t addend);
rig_wqe rig_with_flags(rig_wqe wqe, uint8_t flags);

uint8_t *rig_place(rig_end *end, rig_wqe wqe); /* stamps index and qpn; returns its slot */
void rig_place_long(rig_end *end, const rig_wqe *blocks, size_t count);
void rig_write_dbrec(rig_end *end, uint64_t index);
void rig_ring(rig_end *end, uint64_t index);
void rig_post(rig_end *end, rig_wqe wqe); /* all three */

/* Waits for a CQE that covers all that was placed. Returns its syndrome or RIG_TIMED_OUT. */
int rig_wait(rig_end *end, int timeout_ms);
int rig_run(rig_end *end, rig_wqe wqe); /* posts and waits */

int64_t rig_now_ms(void);

#endif
