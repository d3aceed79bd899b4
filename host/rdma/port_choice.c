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

wb_status wb_port_for(const wb_port_list *list, bool mlx5_only, const char *pci, int local_rank,
                      const wb_listed_port **port)
{
    const size_t room = WB_MAX_MACHINE_GPUS + (size_t)local_rank + 1;
    wb_place *seats = calloc(room, sizeof *seats);
    int *chosen = calloc(room, sizeof *chosen), count = 0;
    const int mine = seats ? fill_seats(pci, local_rank, seats, &count) : 0;
    const wb_status status = seats && chosen
                                 ? wb_ports_assign(seats, count, list, mlx5_only, chosen)
                                 : wb_fail_nomem("the choice of a port");
    if (status == WB_OK)
        *port = &list->ports[chosen[mine]];
    free(seats);
    free(chosen);
    return status;
}

static void log_choice(int rank, const char *pci, const wb_listed_port *listed)
{
    const wb_port *port = &listed->port;
    const wb_place gpu = wb_place_of_pci(pci);
    char gid[INET6_ADDRSTRLEN];
    wb_log(WB_LOG_INFO, "rank %d (%s%s) uses %s:%d, GID %d (%s; %s), PCI distance: %s", rank,
           *pci ? "GPU " : "CPU", pci, port->adapter, port->number, port->gid_index,
           wb_gid_text(port->address.gid, gid), wb_gid_kind_name(listed->gid_kind),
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
