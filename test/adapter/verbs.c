/* The kernel's answers about device and port, and its simple objects: PD, AH and UAR. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "request.h"

enum { PORT_ACTIVE = 4, LINK_UP = 5, LINK_INFINIBAND = 1, LINK_ETHERNET = 2, ATOMIC_HCA = 1 };
enum { MTU_4096 = 5, WIDTH_4X = 2, SPEED_EDR = 32, SPEED_NDR = 128 };
enum { PORT_DOWN = 1, PORT_INIT = 2, LINK_POLLING = 2 };

static nic_adapter *adapter_of(const nic_request *request)
{
    return request->context->object.adapter;
}

int nic_get_context(const nic_request *request)
{
    struct mlx5_ib_alloc_ucontext_req_v2 wanted;
    nic_input(request, UVERBS_ATTR_UHW_IN, &wanted, sizeof wanted);
    bool devx = wanted.flags & MLX5_IB_ALLOC_UCTX_DEVX;
    if (devx && adapter_of(request)->profile.no_devx)
        return EPERM;
    request->context->devx = devx;

    uint32_t vectors = 1;
    uint64_t support = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
    struct mlx5_ib_alloc_ucontext_resp reply = {
        .qp_tab_size = 1 << 24,
        .bf_reg_size = 512,
        .tot_bfregs = 0, /* makes libmlx5 ask for UAR objects */
        .cache_line_size = 64,
        .max_sq_desc_sz = NIC_MAX_WQE_BYTES,
        .max_rq_desc_sz = 512,
        .max_send_wqebb = 1 << NIC_LOG_MAX_DEPTH,
        .max_recv_wr = 1 << NIC_LOG_MAX_DEPTH,
        .num_ports = 1,
        .response_length = sizeof reply,
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
    };
    nic_output(request, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &vectors, sizeof vectors);
    nic_output(request, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &support, sizeof support);
    nic_output(request, UVERBS_ATTR_UHW_OUT, &reply, sizeof reply);
    return 0;
}

nic_limits nic_verbs_limits(const nic_adapter *adapter)
{
    const model_profile *profile = &adapter->profile;
    return (nic_limits){
        .max_qp_wr = profile->max_qp_wr ? profile->max_qp_wr : 1 << NIC_LOG_MAX_DEPTH,
        .max_cqe = profile->max_cqe ? profile->max_cqe : (1 << NIC_LOG_MAX_CQ_SIZE) - 1,
        .max_reads = profile->max_reads ? profile->max_reads : 1 << NIC_LOG_MAX_READS,
        .max_message = profile->max_message ? profile->max_message : 1 << NIC_LOG_MAX_MESSAGE};
}

/* The plain reply is a prefix of the extended one. */
int nic_query_device(const nic_request *request)
{
    const nic_limits limits = nic_verbs_limits(adapter_of(request));
    struct ib_uverbs_ex_query_device_resp reply = {
        .base = {.fw_ver = UINT64_C(28) << 32 | 39 << 16 | 1002,
                 .max_mr_size = UINT64_MAX,
                 .page_size_cap = ~UINT64_C(0xfff),
                 .vendor_id = adapter_of(request)->profile.other_maker ? 0x1018 : 0x2c9,
                 .vendor_part_id = 0x1021,
                 .max_qp = 1 << 17,
                 .max_qp_wr = limits.max_qp_wr,
                 .max_sge = 30,
                 .max_sge_rd = 30,
                 .max_cq = 1 << 24,
                 .max_cqe = limits.max_cqe,
                 .max_mr = 1 << 24,
                 .max_pd = 1 << 23,
                 .max_qp_rd_atom = limits.max_reads,
                 .max_res_rd_atom = 1 << 21,
                 .max_qp_init_rd_atom = limits.max_reads,
                 .atomic_cap = adapter_of(request)->profile.no_atomics ? 0 : ATOMIC_HCA,
                 .max_ah = INT32_MAX,
                 .max_pkeys = MODEL_PKEYS,
                 .phys_port_cnt = 1},
        .response_length = sizeof reply,
    };
    nic_guid(adapter_of(request), (uint8_t *)&reply.base.node_guid);
    reply.base.sys_image_guid = reply.base.node_guid;
    struct mlx5_ib_query_device_resp driver_reply = {.response_length = sizeof driver_reply};
    nic_output(request, UVERBS_ATTR_CORE_OUT, &reply, sizeof reply);
    nic_output(request, UVERBS_ATTR_UHW_OUT, &driver_reply, sizeof driver_reply);
    return 0;
}

int nic_query_port(const nic_request *request)
{
    const nic_adapter *adapter = adapter_of(request);
    const model_profile *profile = &adapter->profile;
    if (nic_number(request, UVERBS_ATTR_QUERY_PORT_PORT_NUM) != 1)
        return EINVAL;
    struct ib_uverbs_query_port_resp reply = {
        .max_msg_sz = nic_verbs_limits(adapter).max_message,
        .gid_tbl_len = NIC_GID_TABLE_LENGTH,
        .pkey_tbl_len = profile->roce ? 1 : MODEL_PKEYS,
        .lid = nic_lid(adapter),
        .sm_lid = !profile->roce,
        .state = profile->port_down        ? PORT_DOWN
                 : profile->port_unmanaged ? PORT_INIT
                                           : PORT_ACTIVE,
        .max_mtu = MTU_4096,
        .active_mtu = (uint8_t)nic_mtu_code(adapter),
        .active_width = WIDTH_4X,
        .active_speed = profile->quarter_speed ? SPEED_EDR : SPEED_NDR,
        .phys_state = profile->port_down ? LINK_POLLING : LINK_UP,
        .link_layer = profile->roce ? LINK_ETHERNET : LINK_INFINIBAND,
        .flags = profile->roce || profile->grh_required ? IB_UVERBS_QPF_GRH_REQUIRED : 0,
    };
    nic_output(request, UVERBS_ATTR_QUERY_PORT_RESP, &reply, sizeof reply);
    return 0;
}

static bool describe_gid(const nic_adapter *adapter, uint64_t index,
                         struct ib_uverbs_gid_entry *entry)
{
    nic_gid gid;
    if (!nic_gid_at(adapter, index, &gid))
        return false;
    *entry = (struct ib_uverbs_gid_entry){
        .gid_index = (uint32_t)index,
        .port_num = 1,
        .gid_type = gid.type,
        .netdev_ifindex = adapter->profile.roce ? 100 + (uint32_t)adapter->index : 0,
    };
    memcpy(entry->gid, gid.raw, sizeof gid.raw);
    return true;
}

int nic_query_gid(const nic_request *request)
{
    uint64_t index = nic_number(request, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
    if (nic_number(request, UVERBS_ATTR_QUERY_GID_ENTRY_PORT) != 1 || index >= NIC_GID_TABLE_LENGTH)
        return EINVAL;
    struct ib_uverbs_gid_entry entry;
    if (!describe_gid(adapter_of(request), index, &entry))
        return ENODATA;
    nic_output(request, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry, sizeof entry);
    return 0;
}

int nic_query_gid_table(const nic_request *request)
{
    struct ib_uverbs_gid_entry entries[NIC_GID_TABLE_LENGTH];
    uint64_t count = 0;
    for (uint64_t index = 0; index < NIC_GID_TABLE_LENGTH; index++)
        count += describe_gid(adapter_of(request), index, &entries[count]);
    const struct ib_uverbs_attr *room =
        nic_attribute(request, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    if (!room || room->len < count * sizeof entries[0] ||
        nic_number(request, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE) != sizeof entries[0])
        return EINVAL;
    nic_output(request, room->attr_id, entries, count * sizeof entries[0]);
    nic_output(request, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &count, sizeof count);
    return 0;
}

int nic_query_eqn(const nic_request *request)
{
    if (!request->context->devx || nic_number(request, MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC) != 0)
        return EINVAL;
    uint32_t eqn = nic_eqn(adapter_of(request));
    nic_output(request, MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, &eqn, sizeof eqn);
    return 0;
}

int nic_alloc_pd(const nic_request *request)
{
    const nic_object *pd = nic_create(request->context, NIC_PD, sizeof *pd);
    nic_output(request, UVERBS_ATTR_CORE_OUT, &pd->handle, sizeof pd->handle);
    nic_output(request, UVERBS_ATTR_UHW_OUT, &pd->id, sizeof pd->id);
    return 0;
}

int nic_create_ah(const nic_request *request)
{
    struct ib_uverbs_create_ah wanted;
    nic_input(request, UVERBS_ATTR_CORE_IN, &wanted, sizeof wanted);
    nic_object *pd = nic_find_handle(request->context, NIC_PD, wanted.pd_handle);
    nic_gid source;
    if (!pd || wanted.attr.port_num != 1 ||
        !nic_gid_at(adapter_of(request), wanted.attr.grh.sgid_index, &source))
        return EINVAL;
    if (nic_is_foreign_gid(adapter_of(request), wanted.attr.grh.sgid_index))
        return ENODEV;
    struct mlx5_ib_create_ah_resp reply = {.response_length = sizeof reply};
    if (!nic_resolve_mac(&source, wanted.attr.grh.dgid, reply.dmac))
        return ETIMEDOUT;
    nic_object *ah = nic_create(request->context, NIC_AH, sizeof *ah);
    nic_depend(ah, pd);
    nic_output(request, UVERBS_ATTR_CORE_OUT, &ah->handle, sizeof ah->handle);
    nic_output(request, UVERBS_ATTR_UHW_OUT, &reply, sizeof reply);
    return 0;
}

int nic_alloc_uar(const nic_request *request)
{
    nic_context *context = request->context;
    const model_profile *profile = &adapter_of(request)->profile;
    bool uncached =
        nic_number(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE) == MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC;
    /* libmlx5 takes the first uncached page for the shared register, as it opens the device. */
    if (uncached ? context->has_shared_uar && profile->no_dedicated_uar : profile->no_blueflame_uar)
        return EOPNOTSUPP;
    if (context->uar_pages_used == NIC_UAR_PAGES ||
        (profile->max_uar_pages > 0 && context->uar_pages_used == profile->max_uar_pages))
        return ENOMEM;
    context->has_shared_uar |= uncached;

    uint32_t length = (uint32_t)sysconf(_SC_PAGESIZE);
    uint64_t offset = context->uar_pages_used++ * length;
    nic_uar *uar = nic_create(context, NIC_UAR, sizeof *uar);
    uar->page = context->uar_pages + offset;
    nic_output_handle(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, uar->object.handle);
    nic_output(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset, sizeof offset);
    nic_output(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &length, sizeof length);
    nic_output(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &uar->object.id, sizeof uar->object.id);
    return 0;
}
