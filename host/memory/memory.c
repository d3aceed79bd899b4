#include "memory/memory.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static wb_memory *registry;
static uint64_t last_serial;

/* Takes over `mapping`, with no holder yet. The lock is held. */
static wb_status add(const wb_platform *platform, wb_mapping mapping, wb_memory_name name,
                     wb_memory **memory)
{
    *memory = malloc(sizeof **memory);
    if (!*memory) {
        platform->ops->unmap(&mapping);
        return wb_fail_nomem("a mapping");
    }
    **memory = (wb_memory){mapping, name, platform->ops, platform->device, 0, 0, registry};
    registry = *memory;
    return WB_OK;
}

/* Whether `mapping` can be reused for `range`. Borrowed memory is reused only for the very same
 * range. If a buffer on one part shared it, the other parts would stay mapped and named after the
 * caller had freed them. */
static bool serves(const wb_mapping *mapping, const wb_mapping *range)
{
    if (mapping->kind == WB_MAPPING_BORROWED)
        return mapping->base == range->base && mapping->bytes == range->bytes;
    return mapping->base <= range->base &&
           range->base + range->bytes <= mapping->base + mapping->bytes;
}

static wb_memory *find_owned(const wb_mapping *range)
{
    for (wb_memory *memory = registry; memory; memory = memory->next)
        if (memory->owners && memory->name.process == wb_process_id() &&
            serves(&memory->mapping, range))
            return memory;
    return NULL;
}

static wb_status own(const wb_platform *platform, wb_mapping mapping, wb_memory **memory)
{
    pthread_mutex_lock(&registry_lock);
    *memory = mapping.kind == WB_MAPPING_BORROWED ? find_owned(&mapping) : NULL;
    const wb_status status =
        *memory ? WB_OK
                : add(platform, mapping, (wb_memory_name){wb_process_id(), ++last_serial}, memory);
    if (status == WB_OK) {
        (*memory)->holders++;
        (*memory)->owners++;
    }
    pthread_mutex_unlock(&registry_lock);
    return status;
}

wb_status wb_memory_create(const wb_platform *platform, size_t bytes, wb_memory **memory)
{
    wb_mapping mapping;
    const wb_status status = platform->ops->allocate(platform, bytes, &mapping);
    if (status != WB_OK)
        return wb_fail(status, "cannot allocate %zu bytes: %s", bytes, wb_last_error());
    return own(platform, mapping, memory);
}

wb_status wb_memory_borrow(const wb_platform *platform, char *ptr, size_t bytes, wb_memory **memory)
{
    wb_mapping mapping;
    const wb_status status = platform->ops->borrow(platform, ptr, bytes, &mapping);
    if (status != WB_OK)
        return wb_fail(status, "cannot register the memory: %s", wb_last_error());
    return own(platform, mapping, memory);
}

wb_status wb_memory_renew(const wb_platform *platform, wb_memory *memory)
{
    pthread_mutex_lock(&registry_lock);
    const bool is_shared = memory->holders > 1;
    if (!is_shared)
        memory->name.serial = ++last_serial;
    pthread_mutex_unlock(&registry_lock);
    if (is_shared)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "another buffer or rank of this process uses its memory");
    return platform->ops->renew(platform, &memory->mapping);
}

static wb_memory *find_named(wb_memory_name name, int device)
{
    for (wb_memory *memory = registry; memory; memory = memory->next)
        if (memory->name.process == name.process && memory->name.serial == name.serial &&
            (memory->mapping.kind != WB_MAPPING_IPC ||
             memory->device == device)) /* An IPC mapping serves only the GPU that opened it */
            return memory;
    return NULL;
}

static wb_status fetch_descriptors(const wb_job *job, int peer, wb_memory_name name,
                                   wb_piece *pieces, int count)
{
    for (int i = 0; i < count; i++)
        if (pieces[i].kind == WB_PIECE_FD)
            WB_TRY(wb_bootstrap_fetch_fd(job->bootstrap, peer, wb_piece_key(name, i), &pieces[i].fd,
                                         wb_job_step_timeout_ms(job)));
    return count ? WB_OK : wb_fail(WB_ERR_PEER, "its owner has let go of it");
}

static void close_descriptors(wb_piece *pieces, int count)
{
    for (int i = 0; i < count; i++) {
        if (pieces[i].fd >= 0)
            close(pieces[i].fd);
        pieces[i].fd = -1;
    }
}

wb_status wb_memory_open(const wb_job *job, const wb_platform *platform, int peer,
                         wb_memory_name name, wb_piece *pieces, int count, wb_memory **memory)
{
    wb_status status = WB_OK;
    for (int i = 0; i < count; i++)
        pieces[i].fd = -1;
    pthread_mutex_lock(&registry_lock);
    *memory = find_named(name, platform->device);
    if (!*memory) {
        /* Fetch without the lock, so that a silent peer does not hold up this process's other
         * ranks. One of them may map the memory meanwhile, so look again. */
        pthread_mutex_unlock(&registry_lock);
        status = fetch_descriptors(job, peer, name, pieces, count);
        pthread_mutex_lock(&registry_lock);
        *memory = find_named(name, platform->device);
    }
    wb_mapping mapping;
    if (!*memory && status == WB_OK &&
        (status = platform->ops->import(pieces, count, &mapping)) == WB_OK)
        status = add(platform, mapping, name, memory);
    if (*memory) {
        (*memory)->holders++;
        status = platform->ops->grant(platform, &(*memory)->mapping);
    }
    pthread_mutex_unlock(&registry_lock);
    close_descriptors(pieces, count);
    if (status == WB_OK)
        return WB_OK;
    wb_memory_close(*memory);
    *memory = NULL;
    return wb_fail(status, "cannot map rank %d's memory: %s", peer, wb_last_error());
}

wb_status wb_memory_export(const wb_platform *platform, const wb_memory *memory, wb_pieces *pieces)
{
    *pieces = (wb_pieces){0};
    for (size_t at = 0; at < memory->mapping.bytes; at += pieces->each[pieces->count++].bytes) {
        wb_piece *grown = realloc(pieces->each, ((size_t)pieces->count + 1) * sizeof *grown);
        if (!grown)
            return wb_fail_nomem("the memory's pieces");
        pieces->each = grown;
        const wb_status status =
            platform->ops->export_piece(platform, &memory->mapping, at, &grown[pieces->count]);
        if (status != WB_OK)
            return wb_fail(status, "the memory cannot be shared with other processes: %s",
                           wb_last_error());
    }
    return WB_OK;
}

void wb_pieces_release(wb_pieces *pieces)
{
    close_descriptors(pieces->each, pieces->count);
    free(pieces->each);
}

wb_status wb_memory_share_own(const wb_memory *memory, wb_helper *helper, int tag)
{
    wb_platform on_this_host = *helper->platform;
    on_this_host.uses_fabric_handles = false;
    wb_pieces pieces;
    wb_status status = wb_memory_export(&on_this_host, memory, &pieces);
    if (status == WB_OK)
        status = wb_helper_share(helper, tag, &memory->mapping, pieces.each, pieces.count);
    wb_pieces_release(&pieces);
    return status;
}

wb_status wb_memory_share_peers(const wb_memory *memory, wb_helper *helper, int tag,
                                const wb_job *job, int peer, wb_piece *pieces, int count)
{
    if (memory->name.process == wb_process_id())
        return wb_memory_share_own(memory, helper, tag);
    wb_status status = fetch_descriptors(job, peer, memory->name, pieces, count);
    if (status == WB_OK)
        status = wb_helper_share(helper, tag, &memory->mapping, pieces, count);
    close_descriptors(pieces, count);
    return status;
}

void wb_memory_hold(wb_memory *memory)
{
    pthread_mutex_lock(&registry_lock);
    memory->holders++;
    pthread_mutex_unlock(&registry_lock);
}

static void let_go(wb_memory *memory, bool as_owner)
{
    if (!memory)
        return;
    pthread_mutex_lock(&registry_lock);
    memory->owners -= as_owner;
    const bool last = --memory->holders == 0;
    if (last) {
        wb_memory **link = &registry;
        while (*link != memory)
            link = &(*link)->next;
        *link = memory->next;
    }
    pthread_mutex_unlock(&registry_lock);
    if (last) {
        memory->ops->unmap(&memory->mapping);
        free(memory);
    }
}

void wb_memory_forget_all(void)
{
    pthread_mutex_init(&registry_lock, NULL); /* a thread that the child lacks may hold it */
    registry = NULL;
}

void wb_memory_release(wb_memory *memory)
{
    let_go(memory, true);
}

void wb_memory_close(wb_memory *memory)
{
    let_go(memory, false);
}
