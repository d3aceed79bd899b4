/* The rig's control path. */
#include "rig.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE = 4096, ROCE_V2_IPV4_GID = 3, REPLY_BYTES = 16, CAPABILITY_BYTES = 4112 };

void rig_store(uint8_t *to, size_t bytes, uint64_t value)
{
    for (size_t i = 0; i < bytes; i++)
        to[i] = (uint8_t)(value >> 8 * (bytes - 1 - i));
}

uint64_t rig_load(const uint8_t *from, size_t bytes)
{
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++)
        value |= (uint64_t)from[i] << 8 * (bytes - 1 - i);
    return value;
}

static struct ibv_context *open_adapter(int adapter)
{
    char name[32];
    snprintf(name, sizeof name, "mlx5_%d", adapter);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices)
        return NULL;
    struct ibv_context *context = NULL;
    struct mlx5dv_context_attr wanted = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    for (size_t i = 0; devices[i]; i++)
        if (strcmp(ibv_get_device_name(devices[i]), name) == 0)
            context = mlx5dv_open_device(devices[i], &wanted);
    ibv_free_device_list(devices);
    return context;
}

static bool is_roce(const rig_end *end)
{
    return end->port.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static bool register_memory(rig_end *end)
{
    end->queues = aligned_alloc(PAGE, RIG_QUEUE_BYTES);
    end->data = aligned_alloc(PAGE, RIG_DATA_BYTES);
    if (!end->queues || !end->data)
        return false;
    memset(end->data, 0, RIG_DATA_BYTES);
    memset(end->queues, 0, RIG_QUEUE_BYTES);
    memset(end->queues + RIG_CQ, 0xff, RIG_DEPTH * 64);
    struct mlx5dv_devx_umem_in umem = {.addr = end->queues,
                                       .size = RIG_QUEUE_BYTES,
                                       .access = IBV_ACCESS_LOCAL_WRITE,
                                       .pgsz_bitmap = PAGE};
    end->umem = mlx5dv_devx_umem_reg_ex(end->context, &umem);
    const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    end->mr = ibv_reg_mr(end->pd, end->data, RIG_DATA_BYTES, access);
    if (!end->mr && errno == EOPNOTSUPP)
        end->mr = ibv_reg_mr_iova2(end->pd, end->data, RIG_DATA_BYTES, (uintptr_t)end->data,
                                   access | IBV_ACCESS_RELAXED_ORDERING);
    return end->umem && end->mr;
}

bool rig_open(rig_end *end, int adapter)
{
    *end = (rig_end){.context = open_adapter(adapter)};
    if (!end->context || ibv_query_port(end->context, 1, &end->port) != 0)
        return false;
    end->gid_index = is_roce(end) ? ROCE_V2_IPV4_GID : 0;
    end->pd = ibv_alloc_pd(end->context);
    struct mlx5dv_pd numbers = {0};
    struct mlx5dv_obj object = {.pd = {end->pd, &numbers}};
    if (!end->pd || mlx5dv_init_obj(&object, MLX5DV_OBJ_PD) != 0 ||
        ibv_query_gid(end->context, 1, end->gid_index, &end->gid) != 0 ||
        mlx5dv_devx_query_eqn(end->context, 0, &end->eqn) != 0)
        return false;
    end->pdn = numbers.pdn;
    end->uar = mlx5dv_devx_alloc_uar(end->context, MLX5DV_UAR_ALLOC_TYPE_BF);
    if (!end->uar)
        end->uar = mlx5dv_devx_alloc_uar(end->context, MLX5DV_UAR_ALLOC_TYPE_NC);
    return end->uar && register_memory(end);
}

bool rig_close(rig_end *end)
{
    int errors = 0;
    if (end->qp)
        errors |= mlx5dv_devx_obj_destroy(end->qp);
    if (end->cq)
        errors |= mlx5dv_devx_obj_destroy(end->cq);
    if (end->uar)
        mlx5dv_devx_free_uar(end->uar);
    if (end->umem)
        errors |= mlx5dv_devx_umem_dereg(end->umem);
    if (end->mr)
        errors |= ibv_dereg_mr(end->mr);
    if (end->pd)
        errors |= ibv_dealloc_pd(end->pd);
    if (end->context)
        errors |= ibv_close_device(end->context);
    model_memory_freed(end->queues, RIG_QUEUE_BYTES);
    model_memory_freed(end->data, RIG_DATA_BYTES);
    free(end->queues);
    free(end->data);
    *end = (rig_end){0};
    return errors == 0;
}

static void set_word(rig_command *command, size_t byte, uint32_t word)
{
    rig_store(command->bytes + byte, 4, word);
}

static rig_command begin(uint32_t opcode, uint32_t qpn)
{
    rig_command command = {.length = sizeof command.bytes};
    set_word(&command, 0, opcode << 16);
    set_word(&command, 8, qpn);
    return command;
}

rig_command rig_create_cq_command(const rig_end *end)
{
    rig_command command = begin(0x400, 0);
    set_word(&command, 16, 0x02120000); /* collapsed, ignoring overrun */
    set_word(&command, 20, end->umem->umem_id);
    set_word(&command, 28, RIG_LOG_DEPTH << 24 | end->uar->page_id);
    set_word(&command, 36, end->eqn);
    set_word(&command, 76, RIG_CQ_DBREC);
    set_word(&command, 84, RIG_CQ);
    set_word(&command, 88, end->umem->umem_id);
    set_word(&command, 92, 0x80000000);
    return command;
}

rig_command rig_create_qp_command(const rig_end *end)
{
    rig_command command = begin(0x500, 0);
    set_word(&command, 24, 0x00001800); /* RC, migrated */
    set_word(&command, 28, end->pdn);
    set_word(&command, 32, RIG_LOG_DEPTH << 11 | 0x40); /* the device's default clock */
    set_word(&command, 36, end->uar->page_id);
    set_word(&command, 148, end->cqn);
    set_word(&command, 180, end->cqn);
    set_word(&command, 188, RIG_DBREC);
    set_word(&command, 196, 0x03000000); /* no receive queue */
    set_word(&command, 232, 0x10000000);
    set_word(&command, 252, end->umem->umem_id);
    set_word(&command, 260, RIG_RING);
    set_word(&command, 264, end->umem->umem_id);
    set_word(&command, 268, 0x80000000);
    return command;
}

rig_command rig_init_command(const rig_end *end)
{
    rig_command command = begin(0x502, end->qpn);
    set_word(&command, 24, 0x00001800);
    set_word(&command, 84, 0x00010000);  /* port 1 */
    set_word(&command, 168, 0x0003e000); /* masked atomics, all access */
    return command;
}

/* An unreachable peer leaves the MAC zero. */
static void resolve_mac(const rig_end *end, const rig_end *peer, uint8_t *mac)
{
    struct ibv_ah_attr wanted = {
        .grh = {.dgid = peer->gid, .sgid_index = end->gid_index, .hop_limit = 255},
        .is_global = 1,
        .port_num = 1};
    struct ibv_ah *ah = ibv_create_ah(end->pd, &wanted);
    if (!ah)
        return;
    struct mlx5dv_ah resolved = {0};
    struct mlx5dv_obj object = {.ah = {ah, &resolved}};
    if (mlx5dv_init_obj(&object, MLX5DV_OBJ_AH) == 0)
        memcpy(mac, resolved.av->rmac, sizeof resolved.av->rmac);
    ibv_destroy_ah(ah);
}

rig_command rig_rtr_command(const rig_end *end, const rig_end *peer)
{
    bool is_global = (end->port.flags | peer->port.flags) & IBV_QPF_GRH_REQUIRED;
    rig_command command = begin(0x503, end->qpn);
    set_word(&command, 32, (uint32_t)end->port.active_mtu << 29 | 30 << 24);
    set_word(&command, 44, peer->qpn);
    set_word(&command, 84, 0x00010000);
    set_word(&command, 168, 0x00800000); /* serves 16 READs */
    set_word(&command, 172, 0x0c000000);
    if (is_global) {
        set_word(&command, 56, (uint32_t)end->gid_index << 16 | 255);
        memcpy(command.bytes + 64, peer->gid.raw, sizeof peer->gid.raw);
    }
    if (is_roce(end)) {
        set_word(&command, 80, 0xc000); /* UDP source port */
        resolve_mac(end, peer, command.bytes + 86);
    } else {
        set_word(&command, 52, (uint32_t)is_global << 23 | peer->port.lid);
    }
    return command;
}

rig_command rig_rts_command(const rig_end *end)
{
    rig_command command = begin(0x504, end->qpn);
    set_word(&command, 56, 0xa0000000);  /* timeout 20 */
    set_word(&command, 136, 0x0087e000); /* issues 16 READs, 7 retries */
    return command;
}

rig_command rig_error_command(const rig_end *end)
{
    rig_command command = begin(0x507, end->qpn);
    command.length = 16;
    return command;
}

static int outcome(int error, const uint8_t *reply)
{
    return error == EREMOTEIO ? reply[0] : -error;
}

static int create(rig_end *end, rig_command *command, struct mlx5dv_devx_obj **object,
                  uint32_t *number)
{
    uint8_t reply[REPLY_BYTES] = {0};
    *object =
        mlx5dv_devx_obj_create(end->context, command->bytes, command->length, reply, sizeof reply);
    *number = (uint32_t)rig_load(reply + 9, 3);
    return *object ? 0 : outcome(errno, reply);
}

int rig_create_cq(rig_end *end, rig_command command)
{
    return create(end, &command, &end->cq, &end->cqn);
}

int rig_create_qp(rig_end *end, rig_command command)
{
    return create(end, &command, &end->qp, &end->qpn);
}

int rig_modify(rig_end *end, rig_command command)
{
    uint8_t reply[REPLY_BYTES] = {0};
    int error = mlx5dv_devx_obj_modify(end->qp, command.bytes, command.length, reply, sizeof reply);
    return outcome(error, reply);
}

bool rig_create_queues(rig_end *end)
{
    return rig_create_cq(end, rig_create_cq_command(end)) == 0 &&
           rig_create_qp(end, rig_create_qp_command(end)) == 0;
}

bool rig_connect(rig_end *end, const rig_end *peer)
{
    return rig_modify(end, rig_init_command(end)) == 0 &&
           rig_modify(end, rig_rtr_command(end, peer)) == 0 &&
           rig_modify(end, rig_rts_command(end)) == 0;
}

bool rig_open_pair(rig_end *a, int adapter_a, rig_end *b, int adapter_b)
{
    return rig_open(a, adapter_a) && rig_open(b, adapter_b) && rig_create_queues(a) &&
           rig_create_queues(b) && rig_connect(a, b) && rig_connect(b, a);
}

int rig_qp_state(rig_end *end)
{
    rig_command command = begin(0x50b, end->qpn);
    uint8_t reply[sizeof command.bytes] = {0};
    int error = mlx5dv_devx_obj_query(end->qp, command.bytes, 16, reply, sizeof reply);
    return error ? -error : reply[24] >> 4;
}

uint32_t rig_capability(rig_end *end, uint16_t op_mod, unsigned bit, unsigned width)
{
    rig_command command = begin(0x100, 0);
    uint8_t reply[CAPABILITY_BYTES] = {0};
    set_word(&command, 4, op_mod);
    if (mlx5dv_devx_general_cmd(end->context, command.bytes, 16, reply, sizeof reply) != 0)
        return UINT32_MAX;
    uint64_t word = rig_load(reply + bit / 32 * 4, 4);
    return (uint32_t)(word >> (32 - width - bit % 32) & ((UINT64_C(1) << width) - 1));
}
