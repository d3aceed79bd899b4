#include "rdma/port_choice.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "rdma/pairing.h"

/* Lists all the machine's GPUs in `seats`, not only the job's: a process may see just its own, and
 * another job may have the rest. Returns this rank's index there. */
static int fill_seats(const char *pci, int local_rank, wb_place *seats, int *count)
{
    *count = wb_machine_gpus(seats);
    for (int gpu = 0; *pci && gpu < *count; gpu++)
        if (strcmp(seats[gpu].pci, pci) == 0)
            return gpu;
    for (int rank = 0; rank <= local_rank; rank++)
        seats[(*count)++] = WB_NOWHERE;
    return *count - 1;
}

typedef struct seating {
    wb_place *seats;
    int *chosen; /* each seat's port */
    int count, mine;
} seating;

/* Free both arrays whatever the outcome. */
static wb_status deal(seating *s, const wb_port_list *list, bool mlx5_only, const char *pci,
                      int local_rank)
{
    const size_t room = WB_MAX_MACHINE_GPUS + (size_t)local_rank + 1;
    *s = (seating){.seats = calloc(room, sizeof *s->seats),
                   .chosen = calloc(room, sizeof *s->chosen)};
    if (!s->seats || !s->chosen)
        return wb_fail_nomem("the choice of a port");
    s->mine = fill_seats(pci, local_rank, s->seats, &s->count);
    return wb_ports_assign(s->seats, s->count, list, mlx5_only, s->chosen);
}

wb_status wb_port_for(const wb_port_list *list, bool mlx5_only, const char *pci, int local_rank,
                      const wb_listed_port **port)
{
    seating s;
    const wb_status status = deal(&s, list, mlx5_only, pci, local_rank);
    if (status == WB_OK)
        *port = &list->ports[s.chosen[s.mine]];
    free(s.seats);
    free(s.chosen);
    return status;
}

/* Rules out the ports that have been dealt, except to GPUs that are farther from them than ours is
 * from `first`. Returns whether a port as good as `first` is left. */
static bool retire_dealt(wb_port_list *list, const seating *s, const wb_listed_port *first)
{
    const wb_distance near = wb_distance_between(&s->seats[s->mine], &first->place);
    for (int seat = 0; seat < s->count; seat++)
        if (wb_distance_between(&s->seats[seat], &list->ports[s->chosen[seat]].place) <= near)
            list->ports[s->chosen[seat]].verdict = WB_PORT_FILTERED;
    bool left = false;
    for (wb_listed_port *port = list->ports; port < list->ports + list->count; port++) {
        if (port->port.address.gid_kind != first->port.address.gid_kind)
            port->verdict = WB_PORT_FILTERED;
        left |= port->verdict == WB_PORT_USABLE &&
                wb_distance_between(&s->seats[s->mine], &port->place) == near;
    }
    return left;
}

/* Deals round after round to all the machine's GPUs, so that neighbours get different ports. */
wb_status wb_ports_beside(wb_port_list *list, const char *pci, int local_rank, int most,
                          const wb_listed_port **ports, int *count)
{
    seating s;
    wb_status status = deal(&s, list, false, pci, local_rank);
    *count = 1;
    while (status == WB_OK && *count < most && retire_dealt(list, &s, ports[0]) &&
           (status = wb_ports_assign(s.seats, s.count, list, false, s.chosen)) == WB_OK)
        ports[(*count)++] = &list->ports[s.chosen[s.mine]];
    free(s.seats);
    free(s.chosen);
    return status;
}

static void log_choice(int rank, const char *pci, const wb_listed_port *listed)
{
    const wb_port *port = &listed->port;
    const wb_place gpu = wb_place_of_pci(pci);
    char gid[INET6_ADDRSTRLEN];
    wb_log(WB_LOG_INFO, "rank %d (%s%s) uses %s:%d, GID %d (%s; %s), PCI distance: %s", rank,
           *pci ? "GPU " : "CPU", pci, port->adapter, port->number, port->gid_index,
           wb_gid_text(port->address.gid, gid), wb_gid_kind_name(listed->port.address.gid_kind),
           wb_distance_name(wb_distance_between(&gpu, &listed->place)));
}

wb_status wb_port_choose(const wb_job *job, bool mlx5_only, wb_port *port)
{
    if (mlx5_only)
        WB_TRY(wb_mlx5_load());
    const wb_facts *facts = &job->cluster.facts[job->rank];
    const char *pci = facts->is_gpu ? facts->gpu.pci : "";
    wb_port_list list;
    const wb_listed_port *chosen = NULL;
    wb_status status = wb_port_list_read(&job->settings, false, &list);
    if (status == WB_OK)
        status = wb_port_for(&list, mlx5_only, pci, facts->local_rank, &chosen);
    if (status == WB_OK) {
        *port = chosen->port;
        log_choice(job->rank, pci, chosen);
    }
    wb_port_list_free(&list);
    return status;
}

static const wb_listed_port *any_as_near(const wb_port_list *list, const wb_place *gpu,
                                         const wb_listed_port *first)
{
    for (const wb_listed_port *each = list->ports; each < list->ports + list->count; each++)
        if (each != first && each->verdict == WB_PORT_USABLE &&
            each->port.address.gid_kind == first->port.address.gid_kind &&
            wb_distance_between(gpu, &each->place) == wb_distance_between(gpu, &first->place))
            return each;
    return NULL;
}

/* Unasked, a GPU takes only a port that no other has, and only where the PCI tree is known. */
const wb_listed_port *wb_second_port_for(wb_port_list *list, const wb_settings *settings,
                                         bool mlx5_only, const char *pci, int local_rank,
                                         const wb_listed_port *first)
{
    const wb_place gpu = wb_place_of_pci(pci);
    const bool asked = settings->adapters == 2;
    if (settings->adapters == 1 || settings->channels == 1 ||
        (!asked && wb_distance_between(&gpu, &first->place) == WB_DISTANCE_UNKNOWN))
        return NULL;
    for (wb_listed_port *each = list->ports; each < list->ports + list->count; each++)
        if ((mlx5_only && !each->mlx5) || each->port.foreign_gid > first->port.foreign_gid ||
            (!asked && each->megabits < first->megabits))
            each->verdict = WB_PORT_FILTERED;
    const wb_listed_port *shared = asked ? any_as_near(list, &gpu, first) : NULL,
                         *ports[WBI_MAX_ADAPTERS] = {first};
    int count = 1;
    (void)wb_ports_beside(list, pci, local_rank, WBI_MAX_ADAPTERS, ports, &count);
    return count > 1 && ports[1] != first ? ports[1] : shared;
}

int wb_port_choose_second(const wb_job *job, bool mlx5_only, wb_port ports[WBI_MAX_ADAPTERS])
{
    const wb_facts *facts = &job->cluster.facts[job->rank];
    const char *pci = facts->is_gpu ? facts->gpu.pci : "";
    /* Before Hopper a wait would have to flush each adapter's writes. */
    if (job->most_adapters == 1 || (!facts->is_gpu && job->settings.adapters != 2) ||
        !job->platform.ops->orders_adapter_writes(&job->platform))
        return 1;
    wb_port_list list;
    const wb_listed_port *first = NULL, *second = NULL;
    if (wb_port_list_read(&job->settings, false, &list) == WB_OK &&
        wb_port_for(&list, mlx5_only, pci, facts->local_rank, &first) == WB_OK)
        second =
            wb_second_port_for(&list, &job->settings, mlx5_only, pci, facts->local_rank, first);
    if (second) {
        log_choice(job->rank, pci, second);
        ports[second < first] = first->port;
        ports[second > first] = second->port;
    }
    wb_port_list_free(&list);
    return second ? 2 : 1;
}

const char *wb_port_text(const wb_port *port, char text[WB_PORT_TEXT_BYTES])
{
    snprintf(text, WB_PORT_TEXT_BYTES, "%s port %d (%s, GID %d, MTU %d)", port->adapter,
             port->number, port->address.roce ? "RoCE" : "InfiniBand", port->gid_index,
             128 << port->address.mtu);
    return text;
}

bool wb_expects_mlx5(const wb_settings *settings, const wb_port_list *list)
{
    bool usable_connectx = false;
    for (int i = 0; i < list->count; i++)
        usable_connectx |= list->ports[i].mlx5 && list->ports[i].verdict == WB_PORT_USABLE;
    return settings->engine == WB_ENGINE_MLX5 ||
           (settings->engine != WB_ENGINE_VERBS && usable_connectx);
}
