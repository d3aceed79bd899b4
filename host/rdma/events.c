#include "rdma/events.h"

#include <poll.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"

enum { EQE_BYTES = 64, EQE_TYPE_AT = 1 };

static const struct qp_event_kind {
    enum ibv_event_type type;
    uint16_t mlx5_type;
    const char *text;
} qp_kinds[] = {
    {IBV_EVENT_QP_FATAL, 0x05, "reported a fatal error of the queue pair"},
    {IBV_EVENT_QP_REQ_ERR, 0x10, "found a request of the peer invalid"},
    {IBV_EVENT_QP_ACCESS_ERR, 0x11, "refused the peer access to memory"},
};

static const char *const port_texts[] = {
    [IBV_EVENT_DEVICE_FATAL] = "had a fatal error, see dmesg",
    [IBV_EVENT_PORT_ERR] = "has gone down since the job began",
    [IBV_EVENT_LID_CHANGE] = "got another LID",
    [IBV_EVENT_PKEY_CHANGE] = "had its partitions changed",
};

typedef struct wb_qp_event {
    struct wb_qp_event *next;
    uint32_t qpn;
    const char *text;
} wb_qp_event;

void wb_events_open(wb_events *events, struct ibv_context *context, const wb_port *port, bool devx)
{
    pthread_mutex_init(&events->lock, NULL);
    events->context = context;
    events->port = port;
    if (devx)
        events->devx_channel = wb_mlx5.mlx5dv_devx_create_event_channel(context, 0);
}

void wb_events_close(wb_events *events)
{
    if (events->devx_channel)
        wb_mlx5.mlx5dv_devx_destroy_event_channel(events->devx_channel);
    for (wb_qp_event *event; (event = events->of_queue_pairs); free(event))
        events->of_queue_pairs = event->next;
}

void wb_events_subscribe(const wb_events *events, struct mlx5dv_devx_obj *qp, uint32_t qpn)
{
    uint16_t types[WB_COUNT(qp_kinds)];
    for (size_t i = 0; i < WB_COUNT(types); i++)
        types[i] = qp_kinds[i].mlx5_type;
    if (events->devx_channel)
        (void)wb_mlx5.mlx5dv_devx_subscribe_devx_event(events->devx_channel, qp, sizeof types,
                                                       types, qpn);
}

static bool is_readable(int fd)
{
    struct pollfd wanted = {fd, POLLIN, 0};
    return poll(&wanted, 1, 0) == 1 && wanted.revents & POLLIN;
}

static void remember(wb_events *events, uint32_t qpn, const struct qp_event_kind *kind)
{
    wb_qp_event *event = malloc(sizeof *event);
    if (!event)
        return;
    *event = (wb_qp_event){events->of_queue_pairs, qpn, kind->text};
    events->of_queue_pairs = event;
}

static void read_verbs_events(wb_events *events)
{
    struct ibv_async_event event;
    while (is_readable(events->context->async_fd) &&
           wb_verbs.ibv_get_async_event(events->context, &event) == 0) {
        const enum ibv_event_type type = event.event_type;
        for (size_t i = 0; i < WB_COUNT(qp_kinds); i++)
            if (qp_kinds[i].type == type)
                remember(events, event.element.qp->qp_num, &qp_kinds[i]);
        if (type < WB_COUNT(port_texts) && port_texts[type] &&
            (type == IBV_EVENT_DEVICE_FATAL || event.element.port_num == events->port->number))
            events->of_port |= 1u << type;
        wb_verbs.ibv_ack_async_event(&event);
    }
}

static void read_devx_events(wb_events *events)
{
    union {
        struct mlx5dv_devx_async_event_hdr header;
        char room[sizeof(struct mlx5dv_devx_async_event_hdr) + EQE_BYTES];
    } event;
    while (events->devx_channel && is_readable(events->devx_channel->fd) &&
           wb_mlx5.mlx5dv_devx_get_event(events->devx_channel, &event.header, sizeof event) ==
               sizeof event)
        for (size_t i = 0; i < WB_COUNT(qp_kinds); i++)
            if (qp_kinds[i].mlx5_type == event.header.out_data[EQE_TYPE_AT])
                remember(events, (uint32_t)event.header.cookie, &qp_kinds[i]);
}

void wb_events_explain(wb_events *events, uint32_t qpn)
{
    const wb_port *port = events->port;
    pthread_mutex_lock(&events->lock);
    read_verbs_events(events);
    read_devx_events(events);
    for (const wb_qp_event *event = events->of_queue_pairs; event; event = event->next)
        if (event->qpn == qpn)
            wb_extend_error("; %s %s", port->adapter, event->text);
    for (size_t type = 0; type < WB_COUNT(port_texts); type++)
        if (events->of_port >> type & 1)
            wb_extend_error("; %s port %d %s", port->adapter, port->number, port_texts[type]);
    pthread_mutex_unlock(&events->lock);
}
