/* Reads and writes a request's attributes, and finds its handler. */
#include "request.h"

#include <errno.h>
#include <string.h>

typedef int (*handler)(const nic_request *request);

static const struct {
    uint16_t object, method;
    handler answer;
} methods[] = {
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, nic_get_context},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, nic_query_port},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, nic_query_gid},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, nic_query_gid_table},
    {UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, nic_open_verbs_events},
    {MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD, MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC,
     nic_open_devx_events},
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT, nic_subscribe},
    {UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, nic_register_dmabuf_mr},
    {UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, nic_create_verbs_cq},
    {UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, nic_create_verbs_qp},
    {MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, nic_alloc_uar},
    {MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, nic_register_umem},
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_QUERY_EQN, nic_query_eqn},
};

/* These fail the way firmware does, so they consult nic_injected_error() themselves. */
static const struct {
    uint16_t object, method;
    handler answer;
} firmware_methods[] = {
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER, nic_devx_general},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, nic_devx_create},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY, nic_devx_modify},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY, nic_devx_query},
};

static const struct {
    uint64_t command;
    handler answer;
} write_commands[] = {
    {IB_USER_VERBS_CMD_QUERY_DEVICE, nic_query_device},
    {IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE, nic_query_device},
    {IB_USER_VERBS_CMD_ALLOC_PD, nic_alloc_pd},
    {IB_USER_VERBS_CMD_REG_MR, nic_register_mr},
    {IB_USER_VERBS_CMD_CREATE_AH, nic_create_ah},
    {IB_USER_VERBS_CMD_MODIFY_QP, nic_modify_verbs_qp},
    {IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP, nic_modify_verbs_qp},
};

static const struct {
    uint16_t object, method, handle;
    nic_kind kind;
} destroy_methods[] = {
    {UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, UVERBS_ATTR_DESTROY_PD_HANDLE, NIC_PD},
    {UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, UVERBS_ATTR_DESTROY_MR_HANDLE, NIC_MR},
    {UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY, UVERBS_ATTR_DESTROY_AH_HANDLE, NIC_AH},
    {MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE,
     NIC_UAR},
    {MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG, MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE,
     NIC_UMEM},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY, MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE,
     NIC_QP},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY, MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE,
     NIC_CQ},
};

struct ib_uverbs_attr *nic_attribute(const nic_request *request, uint16_t id)
{
    for (unsigned i = 0; i < request->header->num_attrs; i++)
        if (request->header->attrs[i].attr_id == id)
            return &request->header->attrs[i];
    return NULL;
}

uint64_t nic_number(const nic_request *request, uint16_t id)
{
    const struct ib_uverbs_attr *attribute = nic_attribute(request, id);
    if (!attribute)
        return 0;
    return attribute->len == sizeof(uint32_t) ? (uint32_t)attribute->data : attribute->data;
}

size_t nic_input(const nic_request *request, uint16_t id, void *to, size_t bytes)
{
    const struct ib_uverbs_attr *attribute = nic_attribute(request, id);
    memset(to, 0, bytes);
    if (!attribute)
        return 0;
    bool is_inline = attribute->len <= sizeof attribute->data;
    memcpy(to, is_inline ? (const void *)&attribute->data : (const void *)attribute->data,
           attribute->len < bytes ? attribute->len : bytes);
    return attribute->len;
}

void nic_output(const nic_request *request, uint16_t id, const void *from, size_t bytes)
{
    struct ib_uverbs_attr *attribute = nic_attribute(request, id);
    if (!attribute)
        return;
    memset((void *)attribute->data, 0, attribute->len);
    memcpy((void *)attribute->data, from, attribute->len < bytes ? attribute->len : bytes);
    attribute->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

void nic_output_handle(const nic_request *request, uint16_t id, uint64_t handle)
{
    struct ib_uverbs_attr *attribute = nic_attribute(request, id);
    if (attribute)
        attribute->data = handle;
}

static bool calls(const nic_request *request, uint16_t object, uint16_t method)
{
    return request->header->object_id == object && request->header->method_id == method;
}

static int answer_or_fail(const nic_request *request, handler answer)
{
    int error = nic_injected_error(request->context->object.adapter);
    return error ? error : answer(request);
}

static int answer_write_command(const nic_request *request)
{
    uint64_t command = nic_number(request, UVERBS_ATTR_WRITE_CMD);
    /* This answer to libibverbs' probe makes it send every command by ioctl, none by write. */
    if (command == IB_USER_VERBS_CMD_QUERY_DEVICE && !nic_attribute(request, UVERBS_ATTR_CORE_OUT))
        return ENOSPC;
    for (size_t i = 0; i < NIC_COUNT(write_commands); i++)
        if (write_commands[i].command == command)
            return answer_or_fail(request, write_commands[i].answer);
    return EOPNOTSUPP;
}

int nic_answer(const nic_request *request)
{
    if (calls(request, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE))
        return answer_write_command(request);
    for (size_t i = 0; i < NIC_COUNT(methods); i++)
        if (calls(request, methods[i].object, methods[i].method))
            return answer_or_fail(request, methods[i].answer);
    for (size_t i = 0; i < NIC_COUNT(firmware_methods); i++)
        if (calls(request, firmware_methods[i].object, firmware_methods[i].method))
            return firmware_methods[i].answer(request);

    if (calls(request, UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY))
        return nic_destroy_verbs_cq(request);
    if (calls(request, UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY))
        return nic_destroy_verbs_qp(request);
    int error = EPROTONOSUPPORT;
    for (size_t i = 0; i < NIC_COUNT(destroy_methods); i++) {
        if (!calls(request, destroy_methods[i].object, destroy_methods[i].method))
            continue;
        uint64_t handle = nic_number(request, destroy_methods[i].handle);
        nic_object *object = nic_find_handle(request->context, destroy_methods[i].kind, handle);
        if (object)
            return nic_destroy(object);
        error = ENOENT;
    }
    return error;
}
