/* One verbs ioctl: a method and a list of attributes. Handlers return 0 or an errno value. */
#ifndef WB_TEST_ADAPTER_REQUEST_H
#define WB_TEST_ADAPTER_REQUEST_H

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "nic.h"

typedef struct nic_request {
    nic_context *context;
    struct ib_uverbs_ioctl_hdr *header;
} nic_request;

/* request.c: a missing input reads as zeros, and a missing output is skipped. */
int nic_answer(const nic_request *request);
struct ib_uverbs_attr *nic_attribute(const nic_request *request, uint16_t id);
uint64_t nic_number(const nic_request *request, uint16_t id); /* also handles and descriptors */
size_t nic_input(const nic_request *request, uint16_t id, void *to, size_t bytes);
void nic_output(const nic_request *request, uint16_t id, const void *from, size_t bytes);
void nic_output_handle(const nic_request *request, uint16_t id, uint64_t handle);

/* verbs.c */
int nic_get_context(const nic_request *request);
int nic_query_device(const nic_request *request);
int nic_query_port(const nic_request *request);
int nic_query_gid(const nic_request *request);
int nic_query_gid_table(const nic_request *request);
int nic_query_eqn(const nic_request *request);
int nic_alloc_pd(const nic_request *request);
int nic_create_ah(const nic_request *request);
int nic_alloc_uar(const nic_request *request);

/* events.c */
int nic_open_verbs_events(const nic_request *request);
int nic_open_devx_events(const nic_request *request);
int nic_subscribe(const nic_request *request);

/* verbs_queues.c */
int nic_create_verbs_cq(const nic_request *request);
int nic_create_verbs_qp(const nic_request *request);
int nic_modify_verbs_qp(const nic_request *request);
int nic_destroy_verbs_cq(const nic_request *request);
int nic_destroy_verbs_qp(const nic_request *request);

/* registration.c */
int nic_register_mr(const nic_request *request);
int nic_register_dmabuf_mr(const nic_request *request);
int nic_register_umem(const nic_request *request);

/* firmware.c */
int nic_devx_general(const nic_request *request);
int nic_devx_create(const nic_request *request);
int nic_devx_modify(const nic_request *request);
int nic_devx_query(const nic_request *request);

#endif
