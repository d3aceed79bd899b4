/* libibverbs and libmlx5, opened on first use: a job whose peers are all mapped needs neither. */
#ifndef WB_HOST_RDMA_LOADER_H
#define WB_HOST_RDMA_LOADER_H

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include "base/library.h"

/* The headers wrap these in macros that call the library directly. */
#undef ibv_get_device_list
#undef ibv_query_port

/* clang-format off */
#define WB_VERBS_FUNCTIONS(F) \
    F(ibv_get_device_list) \
    F(ibv_free_device_list) \
    F(ibv_open_device) \
    F(ibv_close_device) \
    F(ibv_query_device) \
    F(ibv_query_port) \
    F(_ibv_query_gid_ex) \
    F(ibv_query_pkey) \
    F(ibv_get_async_event) \
    F(ibv_ack_async_event) \
    F(ibv_alloc_pd) \
    F(ibv_dealloc_pd) \
    F(ibv_reg_mr_iova2) \
    F(ibv_reg_dmabuf_mr) \
    F(ibv_dereg_mr) \
    F(ibv_create_cq) \
    F(ibv_destroy_cq) \
    F(ibv_create_qp) \
    F(ibv_modify_qp) \
    F(ibv_destroy_qp) \
    F(ibv_create_ah) \
    F(ibv_destroy_ah)

#define WB_MLX5_FUNCTIONS(F) \
    F(mlx5dv_is_supported) \
    F(mlx5dv_open_device) \
    F(mlx5dv_init_obj) \
    F(mlx5dv_devx_general_cmd) \
    F(mlx5dv_devx_obj_create) \
    F(mlx5dv_devx_obj_modify) \
    F(mlx5dv_devx_obj_query) \
    F(mlx5dv_devx_obj_destroy) \
    F(mlx5dv_devx_qp_query) \
    F(mlx5dv_devx_create_event_channel) \
    F(mlx5dv_devx_destroy_event_channel) \
    F(mlx5dv_devx_subscribe_devx_event) \
    F(mlx5dv_devx_get_event) \
    F(mlx5dv_devx_query_eqn) \
    F(mlx5dv_devx_alloc_uar) \
    F(mlx5dv_devx_free_uar) \
    F(mlx5dv_devx_umem_reg_ex) \
    F(mlx5dv_devx_umem_dereg)
/* clang-format on */

typedef struct wb_verbs_library {
    WB_VERBS_FUNCTIONS(WB_FUNCTION_POINTER)
} wb_verbs_library;

typedef struct wb_mlx5_library {
    WB_MLX5_FUNCTIONS(WB_FUNCTION_POINTER)
} wb_mlx5_library;

extern wb_verbs_library wb_verbs;
extern wb_mlx5_library wb_mlx5;

wb_status wb_verbs_load(void);
wb_status wb_mlx5_load(void); /* both libraries */

/* Opens the adapter of that name with `opener`. Returns an errno value if *context stays NULL. */
int wb_verbs_open_named(const char *name, struct ibv_context *(*opener)(struct ibv_device *device),
                        struct ibv_context **context);

/* ibv_query_port as the header would call it. Returns an errno value. */
int wb_verbs_query_port(struct ibv_context *context, int port, struct ibv_port_attr *attributes);

#endif
