/* The lifetime of contexts and of what is made in them. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nic.h"

static const char *const kind_names[NIC_KINDS] = {"context", "PD", "UAR", "umem",
                                                  "MR",      "AH", "CQ",  "QP"};

/* Ids are scattered over 17 to 24 bits and unique across kinds, so a mix-up never works (rule 3).
 */
static void *create_on(nic_adapter *adapter, nic_kind kind, size_t bytes)
{
    nic_object *object = nic_allocate(bytes);
    object->kind = kind;
    object->adapter = adapter;
    object->handle = ++nic.serial;
    object->id = 0x10000 + (uint32_t)(nic.serial * UINT64_C(40507) % 0xff0000);
    object->next = nic.objects[kind];
    nic.objects[kind] = object;
    adapter->counters.live_objects++;
    return object;
}

void *nic_create(nic_context *context, nic_kind kind, size_t bytes)
{
    nic_object *object = create_on(context->object.adapter, kind, bytes);
    object->context = context;
    return object;
}

void nic_depend(nic_object *object, nic_object *on)
{
    object->dependencies[object->dependency_count++] = on;
    on->users++;
}

void *nic_find_handle(const nic_context *context, nic_kind kind, uint64_t handle)
{
    for (nic_object *object = nic.objects[kind]; object; object = object->next)
        if (object->handle == handle && object->context == context)
            return object;
    return NULL;
}

void *nic_find_id(const nic_context *context, nic_kind kind, uint32_t id)
{
    for (nic_object *object = nic.objects[kind]; object; object = object->next)
        if (object->id == id && (!context || object->context == context))
            return object;
    return NULL;
}

const nic_object *nic_queue_in(nic_span memory)
{
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        if (nic_overlap(memory, qp->ring) || nic_overlap(memory, qp->dbrec))
            return &qp->object;
    for (nic_cq *cq = nic_first(NIC_CQ); cq; cq = nic_after(cq))
        if (nic_overlap(memory, cq->entries) || nic_overlap(memory, cq->dbrec))
            return &cq->object;
    return NULL;
}

static void release(nic_object *object)
{
    if (object->kind == NIC_QP) {
        nic_qp *qp = (nic_qp *)object;
        nic_poll_doorbells(); /* its last one must not be taken for an unknown QP's */
        nic_land_earlier_writes(qp, false);
        nic_forget_peers();
        free(qp->snapshot);
        free(qp->second_look);
    } else if (object->kind == NIC_MR) {
        nic_land_writes_into(object->adapter, ((nic_mr *)object)->memory);
    }
    for (unsigned i = 0; i < object->dependency_count; i++)
        object->dependencies[i]->users--;
    nic_object **link = &nic.objects[object->kind];
    while (*link != object)
        link = &(*link)->next;
    *link = object->next;
    free(object);
}

int nic_destroy(nic_object *object)
{
    if (object->users > 0) {
        nic_trap(6, "%s 0x%x is destroyed while in use", kind_names[object->kind], object->id);
        return EBUSY;
    }
    object->adapter->counters.live_objects--;
    release(object);
    return 0;
}

static size_t uar_file_bytes(void)
{
    return NIC_UAR_PAGES * (size_t)sysconf(_SC_PAGESIZE);
}

/* The descriptor is a memory file, so libmlx5's mmap of a UAR page needs no hook. */
int nic_open_context(nic_adapter *adapter)
{
    int fd = memfd_create("model-uverbs", MFD_CLOEXEC);
    if (fd < 0)
        return -1;
    void *pages = MAP_FAILED;
    if (ftruncate(fd, (off_t)uar_file_bytes()) == 0)
        pages = mmap(NULL, uar_file_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED) {
        close(fd);
        return -1;
    }
    nic_context *context = create_on(adapter, NIC_CONTEXT, sizeof *context);
    context->fd = fd;
    context->verbs_events = context->devx_events = -1;
    context->uar_pages = pages;
    nic_claim_fd(fd, true);
    return fd;
}

nic_context *nic_context_of(int fd)
{
    for (nic_context *context = nic_first(NIC_CONTEXT); context; context = nic_after(context))
        if (context->fd == fd)
            return context;
    return NULL;
}

/* Like the kernel, this frees what was left behind; but that stays counted, to show the leak. UAR
 * pages are libmlx5's to free, not its caller's. */
void nic_close_context(nic_context *context)
{
    model_counters *counters = &context->object.adapter->counters;
    for (int kind = NIC_KINDS - 1; kind > NIC_CONTEXT; kind--) {
        for (nic_object *object = nic.objects[kind], *next; object; object = next) {
            next = object->next;
            if (object->context != context)
                continue;
            counters->live_objects -= kind == NIC_UAR;
            release(object);
        }
    }
    counters->live_objects -= nic_running(); /* one still open at the stop is a leak too */
    nic_claim_fd(context->fd, false);
    if (context->verbs_events >= 0)
        close(context->verbs_events);
    if (context->devx_events >= 0)
        close(context->devx_events);
    munmap(context->uar_pages, uar_file_bytes());
    release(&context->object);
}
