/* MRs and umems, by address or by dma-buf. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu.h"
#include "request.h"

enum { ADAPTER_PAGE = 4096 };

static const uint64_t dmabuf_magic = 0x6675622d616d6421;

/* The content of a descriptor from model_export_dmabuf(). */
typedef struct dmabuf_file {
    uint64_t magic, address, bytes;
} dmabuf_file;

typedef struct exported_range {
    struct exported_range *next;
    nic_span memory;
} exported_range;

static exported_range *exports;

static void forget_exports_in(nic_span memory)
{
    for (exported_range **link = &exports, *range; (range = *link);) {
        if (nic_overlap(range->memory, memory)) {
            *link = range->next;
            free(range);
        } else {
            link = &range->next;
        }
    }
}

void nic_forget_exports(void)
{
    forget_exports_in((nic_span){.bytes = UINT64_MAX});
}

static bool was_exported(nic_span memory)
{
    for (const exported_range *range = exports; range; range = range->next)
        if (nic_overlap(range->memory, memory))
            return true;
    return false;
}

/* A rank exports the same pages again for each link that it remakes, so a range is listed once. */
static void remember_export(nic_span memory)
{
    for (const exported_range *range = exports; range; range = range->next)
        if (range->memory.address == memory.address && range->memory.bytes == memory.bytes)
            return;
    exported_range *range = nic_allocate(sizeof *range);
    *range = (exported_range){exports, memory};
    exports = range;
}

int model_export_dmabuf(void *address, size_t bytes)
{
    dmabuf_file file = {dmabuf_magic, (uintptr_t)address, bytes};
    int fd = memfd_create("model-dmabuf", MFD_CLOEXEC);
    if (fd < 0)
        return -1;
    if (write(fd, &file, sizeof file) != sizeof file) {
        close(fd);
        return -1;
    }
    if (!nic_running())
        return fd;
    nic_lock();
    remember_export((nic_span){.address = file.address, .bytes = bytes});
    nic_unlock();
    return fd;
}

void model_memory_freed(const void *address, size_t bytes)
{
    if (!nic_running())
        return;
    nic_span memory = {.address = (uintptr_t)address, .bytes = bytes};
    nic_lock();
    const nic_object *queue = nic_queue_in(memory);
    if (queue)
        nic_trap(6, "memory at %p is freed under queue 0x%x", address, queue->id);
    for (nic_mr *mr = nic_first(NIC_MR); mr; mr = nic_after(mr))
        if (nic_overlap(mr->memory, memory))
            nic_trap(6, "memory at %p is freed under key 0x%x", address, mr->lkey);
    forget_exports_in(memory);
    nic_unlock();
}

/* Gives up the lock for a moment, so look objects up only afterwards. */
static nic_span classify(uint64_t address, uint64_t bytes)
{
    nic_unlock();
    bool on_gpu = nic_gpu_owns(address);
    nic_lock();
    return (nic_span){address, bytes, on_gpu};
}

static bool is_mapped(nic_span memory)
{
    uint64_t lead = memory.address % (uint64_t)sysconf(_SC_PAGESIZE);
    return msync((void *)(memory.address - lead), lead + memory.bytes, MS_ASYNC) == 0;
}

static int pin_address(const nic_request *request, uint64_t address, uint64_t bytes,
                       nic_span *memory)
{
    if (bytes == 0 || address + bytes < address)
        return EINVAL;
    *memory = classify(address, bytes);
    if (request->context->object.adapter->profile.no_peermem &&
        (memory->on_gpu || was_exported(*memory)))
        return EFAULT;
    return memory->on_gpu || is_mapped(*memory) ? 0 : EFAULT;
}

/* A real dma-buf does not say where it is mapped, so it is taken only with a GPU `pointer`. */
static int pin_dmabuf(const nic_request *request, int fd, uint64_t offset, uint64_t bytes,
                      uint64_t pointer, nic_span *memory)
{
    if (request->context->object.adapter->profile.no_dmabuf)
        return EOPNOTSUPP;
    dmabuf_file file;
    ssize_t got = pread(fd, &file, sizeof file, 0);
    if (got < 0 && errno == EBADF)
        return EBADF;
    if (got != sizeof file || file.magic != dmabuf_magic) {
        *memory = classify(pointer, bytes);
        return memory->on_gpu ? 0 : EOPNOTSUPP;
    }
    if (bytes == 0 || !nic_fits((nic_span){.bytes = file.bytes}, offset, bytes))
        return EINVAL;
    *memory = classify(file.address + offset, bytes);
    return 0;
}

static bool refuses_strict_key(const nic_request *request, uint64_t access)
{
    return request->context->object.adapter->profile.relaxed_only_keys &&
           !(access & IB_UVERBS_ACCESS_RELAXED_ORDERING);
}

static nic_mr *create_mr(const nic_request *request, uint64_t pd_handle, nic_span memory,
                         uint64_t iova, uint32_t access)
{
    nic_object *pd = nic_find_handle(request->context, NIC_PD, pd_handle);
    bool peer_may_write = access & (IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_ATOMIC);
    if (!pd || (peer_may_write && !(access & IB_UVERBS_ACCESS_LOCAL_WRITE)))
        return NULL;
    nic_mr *mr = nic_create(request->context, NIC_MR, sizeof *mr);
    nic_depend(&mr->object, pd);
    mr->pd = pd;
    mr->memory = memory;
    mr->iova = iova;
    mr->access = access;
    nic_adapter *adapter = mr->object.adapter;
    adapter->counters.relaxed_registrations += (access & IB_UVERBS_ACCESS_RELAXED_ORDERING) != 0;
    if (adapter->profile.force_relaxed_keys)
        mr->access |= IB_UVERBS_ACCESS_RELAXED_ORDERING;
    mr->lkey = mr->object.id << 8 | 0x5a;
    mr->rkey = mr->object.id << 8 | 0xc3;
    return mr;
}

int nic_register_mr(const nic_request *request)
{
    struct ib_uverbs_reg_mr wanted;
    nic_input(request, UVERBS_ATTR_CORE_IN, &wanted, sizeof wanted);
    if ((wanted.start ^ wanted.hca_va) % ADAPTER_PAGE != 0)
        return EINVAL;
    if (refuses_strict_key(request, wanted.access_flags))
        return EOPNOTSUPP;
    nic_span memory;
    int error = pin_address(request, wanted.start, wanted.length, &memory);
    if (error)
        return error;
    nic_mr *mr = create_mr(request, wanted.pd_handle, memory, wanted.hca_va, wanted.access_flags);
    if (!mr)
        return EINVAL;
    mr->object.adapter->counters.plain_registrations++;
    struct ib_uverbs_reg_mr_resp reply = {
        .mr_handle = mr->object.handle, .lkey = mr->lkey, .rkey = mr->rkey};
    nic_output(request, UVERBS_ATTR_CORE_OUT, &reply, sizeof reply);
    return 0;
}

int nic_register_dmabuf_mr(const nic_request *request)
{
    uint64_t offset = nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_OFFSET);
    uint64_t iova = nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_IOVA);
    if ((offset ^ iova) % ADAPTER_PAGE != 0)
        return EINVAL;
    if (refuses_strict_key(request, nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)))
        return EOPNOTSUPP;
    nic_span memory;
    int error = pin_dmabuf(request, (int)nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_FD), offset,
                           nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_LENGTH), iova, &memory);
    if (error)
        return error;
    nic_mr *mr =
        create_mr(request, nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE), memory, iova,
                  (uint32_t)nic_number(request, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS));
    if (!mr)
        return EINVAL;
    mr->object.adapter->counters.dmabuf_registrations++;
    nic_output_handle(request, UVERBS_ATTR_REG_DMABUF_MR_HANDLE, mr->object.handle);
    nic_output(request, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &mr->lkey, sizeof mr->lkey);
    nic_output(request, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &mr->rkey, sizeof mr->rkey);
    return 0;
}

int nic_register_umem(const nic_request *request)
{
    uint64_t address = nic_number(request, MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR);
    uint64_t bytes = nic_number(request, MLX5_IB_ATTR_DEVX_UMEM_REG_LEN);
    uint64_t page_sizes = nic_number(request, MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP);
    if (!request->context->devx || page_sizes < ADAPTER_PAGE ||
        page_sizes < (uint64_t)nic.page_bytes)
        return EINVAL;
    if (!(nic_number(request, MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS) & IB_UVERBS_ACCESS_LOCAL_WRITE))
        nic_trap(4, "the umem at 0x%" PRIx64 " is not writable", address);

    bool is_dmabuf = nic_attribute(request, MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD);
    if (is_dmabuf && request->context->object.adapter->profile.no_umem_dmabuf)
        return EOPNOTSUPP;
    int fd = (int)nic_number(request, MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD);
    nic_span memory;
    int error = is_dmabuf ? pin_dmabuf(request, fd, address, bytes, 0, &memory)
                          : pin_address(request, address, bytes, &memory);
    if (error)
        return error;

    nic_umem *umem = nic_create(request->context, NIC_UMEM, sizeof *umem);
    umem->memory = memory;
    umem->offset_unit = (UINT64_C(1) << (63 - __builtin_clzll(page_sizes))) / 64;
    model_counters *counters = &umem->object.adapter->counters;
    counters->umem_bytes += bytes;
    counters->dmabuf_registrations += is_dmabuf;
    counters->plain_registrations += !is_dmabuf;
    nic_output_handle(request, MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE, umem->object.handle);
    nic_output(request, MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, &umem->object.id, sizeof(uint32_t));
    return 0;
}
