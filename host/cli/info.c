/* `warpbell info`. */
#include "cli/info.h"

#include <stdlib.h>
#include <string.h>

#include "base/name_filter.h"
#include "cli/cli.h"
#include "rdma/port_choice.h"

static const char usage[] = "usage: warpbell info [--json]\n";
static const char help[] =
    "\nLists this host's GPUs, RDMA ports and GIDs, the ports each GPU would use, and the "
    "settings.\n\n"
    "  --json  print one JSON object\n";

static bool note(wb_status status, char problem[WB_ERROR_BYTES])
{
    if (status != WB_OK && !*problem)
        snprintf(problem, WB_ERROR_BYTES, "%s", wb_last_error());
    return status == WB_OK;
}

static void add_gpu(host_info *info, int ordinal, const char *name, const char *pci)
{
    info_gpu *gpu = &info->gpus[info->gpu_count++];
    *gpu = (info_gpu){.ordinal = ordinal, .name = name, .place = wb_place_of_pci(pci)};
    snprintf(gpu->pci, sizeof gpu->pci, "%s", pci);
}

/* Hidden GPUs are listed too, since they take their share of the ports. */
static void gather_gpus(host_info *info)
{
    const wb_gpu_list *visible = &info->visible;
    note(wb_gpu_list_read(&info->visible), info->gpu_problem);
    for (int i = 0; i < visible->count; i++)
        add_gpu(info, i, visible->gpus[i].name, visible->gpus[i].pci);
    wb_place machine[WB_MAX_MACHINE_GPUS];
    const int count = wb_machine_gpus(machine);
    for (int m = 0; m < count; m++) {
        bool hidden = machine[m].pci[0];
        for (int i = 0; i < visible->count; i++)
            hidden &= strcmp(visible->gpus[i].pci, machine[m].pci) != 0;
        if (hidden)
            add_gpu(info, -1, NULL, machine[m].pci);
    }
}

static wb_status find_port(const host_info *info, bool mlx5, const char *pci, int local_rank,
                           const wb_listed_port **port)
{
    if (!info->settings.hca_by_local_rank)
        return wb_port_for(&info->ports, mlx5, pci, local_rank, port);
    wb_settings of_rank = info->settings;
    wb_settings_for_local_rank(&of_rank, local_rank);
    for (int i = 0; i < info->ports.count; i++) {
        wb_listed_port *listed = &info->ports.ports[i];
        if (wb_name_filter_accepts(of_rank.hca, listed->port.adapter, listed->port.number))
            return wb_port_for(&(wb_port_list){1, listed}, mlx5, pci, local_rank, port);
    }
    return wb_fail(WB_ERR_UNSUPPORTED, "%s gives local rank %d the port %s, which this host lacks",
                   wb_settings_source(&of_rank, "WB_HCA"), local_rank, of_rank.hca + 1);
}

/* The choice changes verdicts, so it gets a copy of the list. */
static void find_second_port(const host_info *info, bool mlx5, int local_rank, info_gpu *gpu)
{
    const wb_listed_port *ports = info->ports.ports;
    const size_t bytes = (size_t)info->ports.count * sizeof *ports;
    wb_listed_port *copied = malloc(bytes);
    wb_port_list copy = {info->ports.count, copied};
    if (copy.ports && gpu->port && !info->settings.hca_by_local_rank) {
        memcpy(copy.ports, ports, bytes);
        const wb_listed_port *second = wb_second_port_for(
            &copy, &info->settings, mlx5, gpu->pci, local_rank, copy.ports + (gpu->port - ports));
        gpu->second = second ? ports + (second - copy.ports) : NULL;
    }
    free(copied);
}

void info_gather(host_info *info)
{
    memset(info, 0, sizeof *info);
    note(wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &info->settings), info->settings_problem);
    gather_gpus(info);
    const wb_port_list *ports = &info->ports;
    if (!note(wb_port_list_read(&info->settings, true, &info->ports), info->port_problem))
        return;
    const bool mlx5 = wb_expects_mlx5(&info->settings, ports);
    if ((mlx5 && !note(wb_mlx5_load(), info->port_problem)) ||
        !note(find_port(info, mlx5, "", 0, &info->cpu_port), info->port_problem))
        return;
    for (int i = 0; i < info->gpu_count; i++) {
        note(find_port(info, mlx5, info->gpus[i].pci, i, &info->gpus[i].port), info->port_problem);
        find_second_port(info, mlx5, i, &info->gpus[i]);
    }
}

void info_free(host_info *info)
{
    wb_port_list_free(&info->ports);
}

int info_main(int argc, char **argv)
{
    bool json;
    int exit_status;
    if (!parse_report_options(argc, argv, usage, help, &json, &exit_status))
        return exit_status;
    static host_info info;
    info_gather(&info);
    (json ? info_print_json : info_print_text)(&info, stdout);
    info_free(&info);
    const bool written = fflush(stdout) == 0 && !ferror(stdout);
    if (!written)
        complain("cannot write the listing: %s", strerror(errno));
    if (*info.settings_problem)
        complain("%s", info.settings_problem);
    return !written || *info.settings_problem;
}
