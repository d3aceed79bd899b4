/* Asynchronous events (rule 30). Each event file is one end of a socket pair. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/socket.h>
#include <unistd.h>

#include "request.h"
#include "wqe.h"

enum { INVALID_REQUEST_EVENT = 0x10, ACCESS_EVENT = 0x11, EVENT_TYPES = 32 };

static int open_events(const nic_request *request, uint16_t attribute, int *kernels_end)
{
    int ends[2];
    if (*kernels_end >= 0)
        return EBUSY; /* the model has one of each kind for a context */
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    *kernels_end = ends[0];
    nic_output_handle(request, attribute, (uint64_t)ends[1]);
    return 0;
}

int nic_open_verbs_events(const nic_request *request)
{
    return open_events(request, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE,
                       &request->context->verbs_events);
}

int nic_open_devx_events(const nic_request *request)
{
    if (!request->context->devx ||
        nic_number(request, MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS))
        return EINVAL;
    return open_events(request, MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE,
                       &request->context->devx_events);
}

int nic_subscribe(const nic_request *request)
{
    uint16_t types[16];
    const size_t bytes =
        nic_input(request, MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST, types, sizeof types);
    nic_qp *qp = nic_find_handle(request->context, NIC_QP,
                                 nic_number(request, MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE));
    if (!qp || qp->object.verbs || request->context->devx_events < 0 || bytes > sizeof types)
        return EINVAL;
    for (size_t i = 0; i < bytes / sizeof *types; i++) {
        if (types[i] >= EVENT_TYPES)
            return EINVAL;
        qp->subscriptions |= 1u << types[i];
    }
    qp->cookie = nic_number(request, MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE);
    return 0;
}

static void post(int fd, const void *event, size_t bytes)
{
    if (fd >= 0)
        send(fd, event, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void post_to_verbs(const nic_context *context, uint64_t element, enum ibv_event_type type)
{
    const struct ib_uverbs_async_event_desc event = {.element = element, .event_type = type};
    post(context->verbs_events, &event, sizeof event);
}

void nic_refuse_request(nic_qp *responder, uint8_t syndrome)
{
    const bool access = syndrome == NIC_SYNDROME_REMOTE_ACCESS;
    const struct {
        uint64_t cookie;
        uint8_t entry[64];
    } event = {responder->cookie, {[1] = access ? ACCESS_EVENT : INVALID_REQUEST_EVENT}};
    responder->state = NIC_ERR;
    if (responder->object.verbs)
        post_to_verbs(responder->object.context, responder->cookie,
                      access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    else if (responder->subscriptions >> event.entry[1] & 1)
        post(responder->object.context->devx_events, &event, sizeof event);
}

void model_take_port_down(int adapter)
{
    nic_lock();
    nic.adapters[adapter].profile.port_down = true;
    nic_forget_peers();
    for (nic_context *context = nic_first(NIC_CONTEXT); context; context = nic_after(context))
        if (context->object.adapter->index == adapter)
            post_to_verbs(context, 1, IBV_EVENT_PORT_ERR);
    nic_unlock();
}
