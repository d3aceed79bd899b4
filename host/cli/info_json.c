/* `warpbell info` for programs. What is unknown or unset is null. */
#include "cli/info.h"
#include "cli/json.h"

static void text_or_null(json_writer *json, const char *key, const char *text)
{
    json_string(json, key, *text ? text : NULL);
}

static void index_or_null(json_writer *json, const char *key, int index)
{
    if (index >= 0)
        json_integer(json, key, index);
    else
        json_null(json, key);
}

static void write_choice(json_writer *json, const char *key, const wb_listed_port *listed)
{
    if (!listed) {
        json_null(json, key);
        return;
    }
    json_begin_object(json, key);
    json_string(json, "adapter", listed->port.adapter);
    json_integer(json, "port", listed->port.number);
    json_integer(json, "gid_index", listed->port.gid_index);
    json_end_object(json);
}

static void write_gpu(json_writer *json, const info_gpu *gpu, const wb_port_list *list)
{
    json_begin_object(json, NULL);
    index_or_null(json, "device", gpu->ordinal);
    json_string(json, "name", gpu->name);
    json_string(json, "pci", gpu->pci);
    index_or_null(json, "numa_node", gpu->place.numa_node);
    json_begin_object(json, "distances");
    for (int i = 0; i < list->count; i++)
        if (list->ports[i].port.number <= 1)
            json_string(json, list->ports[i].port.adapter,
                        wb_distance_name(wb_distance_between(&gpu->place, &list->ports[i].place)));
    json_end_object(json);
    write_choice(json, "uses", gpu->port);
    write_choice(json, "also_uses", gpu->second);
    json_end_object(json);
}

static void write_port(json_writer *json, const wb_listed_port *listed)
{
    const wb_port *port = &listed->port;
    const bool known = listed->state != NULL;
    json_begin_object(json, NULL);
    json_string(json, "adapter", port->adapter);
    index_or_null(json, "port", port->number ? port->number : -1);
    json_bool(json, "mlx5", listed->mlx5);
    text_or_null(json, "pci", listed->place.pci);
    index_or_null(json, "numa_node", port->numa_node);
    json_string(json, "state", listed->state);
    json_string(json, "link", !known ? NULL : port->address.roce ? "Ethernet" : "InfiniBand");
    index_or_null(json, "megabits_per_second", known ? listed->megabits : -1);
    index_or_null(json, "mtu", known ? 128 << port->address.mtu : -1);
    index_or_null(json, "lid", port->address.lid ? port->address.lid : -1);
    index_or_null(json, "pkey", port->address.pkey ? port->address.pkey : -1);
    index_or_null(json, "pkey_index", port->address.pkey ? port->pkey_index : -1);
    index_or_null(json, "own_traffic_class", port->own_traffic_class);
    text_or_null(json, "skipped", listed->reason);
    index_or_null(json, "gid_index", port->gid_index);
    json_begin_array(json, "gids");
    for (int i = 0; i < listed->gids.count; i++) {
        const wb_gid *gid = &listed->gids.entries[i];
        char text[INET6_ADDRSTRLEN];
        json_begin_object(json, NULL);
        json_integer(json, "index", gid->index);
        json_string(json, "gid", wb_gid_text(gid->raw, text));
        json_string(json, "kind", wb_gid_kind_name(gid->kind));
        json_bool(json, "foreign", gid->foreign);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
}

static void write_settings(json_writer *json, const wb_settings *settings)
{
    json_begin_object(json, "settings");
    for (int i = 0; i < WB_SETTING_COUNT; i++) {
        const wb_setting_info setting = wb_settings_describe(settings, i);
        json_begin_object(json, setting.name);
        text_or_null(json, "value", setting.value);
        json_string(json, "origin", setting.origin_name);
        json_end_object(json);
    }
    json_end_object(json);
}

void info_print_json(const host_info *info, FILE *to)
{
    json_writer *json = &(json_writer){.to = to};
    const int driver = info->visible.driver_version;
    json_begin_object(json, NULL);
    json_string(json, "version", wb_version());
    json_bool(json, "built_with_cuda", wb_built_with_cuda());
    index_or_null(json, "cuda_driver_version", driver ? driver : -1);
    json_begin_array(json, "gpus");
    for (int i = 0; i < info->gpu_count; i++)
        write_gpu(json, &info->gpus[i], &info->ports);
    json_end_array(json);
    json_begin_array(json, "ports");
    for (int i = 0; i < info->ports.count; i++)
        write_port(json, &info->ports.ports[i]);
    json_end_array(json);
    write_choice(json, "first_cpu_rank_uses", info->cpu_port);
    write_settings(json, &info->settings);
    json_begin_object(json, "problems");
    text_or_null(json, "gpus", info->gpu_problem);
    text_or_null(json, "ports", info->port_problem);
    text_or_null(json, "settings", info->settings_problem);
    json_end_object(json);
    json_end_object(json);
}
