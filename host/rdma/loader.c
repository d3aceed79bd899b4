#include "rdma/loader.h"

#include <string.h>

#include "base/error.h"
#include "base/os.h"

wb_verbs_library wb_verbs;
wb_mlx5_library wb_mlx5;

static wb_status load_once(const char *file, const wb_symbol *symbols, size_t count, void *table,
                           bool *loaded)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    const wb_status status = *loaded ? WB_OK : wb_library_load(file, symbols, count, table);
    *loaded = status == WB_OK;
    pthread_mutex_unlock(&lock);
    return status ? wb_fail(status, "%s; install rdma-core 44 or later", wb_last_error()) : WB_OK;
}

wb_status wb_verbs_load(void)
{
#define VERBS_SYMBOL(name) WB_SYMBOL(wb_verbs_library, name, false)
    static const wb_symbol symbols[] = {WB_VERBS_FUNCTIONS(VERBS_SYMBOL)};
    static bool loaded;
    return load_once("libibverbs.so.1", symbols, WB_COUNT(symbols), &wb_verbs, &loaded);
}

wb_status wb_mlx5_load(void)
{
#define MLX5_SYMBOL(name) WB_SYMBOL(wb_mlx5_library, name, false)
    static const wb_symbol symbols[] = {WB_MLX5_FUNCTIONS(MLX5_SYMBOL)};
    static bool loaded;
    WB_TRY(wb_verbs_load());
    return load_once("libmlx5.so.1", symbols, WB_COUNT(symbols), &wb_mlx5, &loaded);
}

int wb_verbs_open_named(const char *name, struct ibv_context *(*opener)(struct ibv_device *device),
                        struct ibv_context **context)
{
    struct ibv_device **devices = wb_verbs.ibv_get_device_list(NULL);
    int error = ENODEV;
    *context = NULL;
    for (int i = 0; devices && devices[i]; i++)
        if (strcmp(devices[i]->name, name) == 0) {
            *context = opener(devices[i]);
            error = errno;
        }
    if (devices)
        wb_verbs.ibv_free_device_list(devices);
    return error;
}

int wb_verbs_query_port(struct ibv_context *context, int port, struct ibv_port_attr *attributes)
{
    const struct verbs_context *extended = verbs_get_ctx_op(context, query_port);
    *attributes = (struct ibv_port_attr){0};
    if (extended)
        return extended->query_port(context, (uint8_t)port, attributes, sizeof *attributes);
    return wb_verbs.ibv_query_port(context, (uint8_t)port,
                                   (struct _compat_ibv_port_attr *)attributes);
}
