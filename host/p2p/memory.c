#include "p2p/memory.h"

#include <stdlib.h>
#include <unistd.h>

#include "error.h"
#include "os.h"

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static wb_memory *registry;
static atomic_uint_fast64_t last_serial;

static wb_memory *find_and_hold(const wb_memory_name *name)
{
    for (wb_memory *memory = registry; memory; memory = memory->next)
        if (memory->name.process == name->process && memory->name.serial == name->serial) {
            memory->users++;
            return memory;
        }
    return NULL;
}

/* Takes over `mapping`. The lock is held. */
static wb_status add(const wb_platform_ops *ops, wb_mapping mapping, wb_memory_name name,
                     wb_memory **memory)
{
    *memory = malloc(sizeof **memory);
    if (!*memory) {
        ops->unmap(&mapping);
        return wb_fail_nomem("a mapping");
    }
    **memory = (wb_memory){mapping, name, ops, 1, registry};
    registry = *memory;
    return WB_OK;
}

wb_status wb_memory_create(const wb_platform *platform, size_t bytes, wb_memory **memory)
{
    wb_mapping mapping;
    wb_status status = platform->ops->allocate(platform, bytes, &mapping);
    if (status != WB_OK)
        return wb_fail(status, "cannot allocate %zu bytes: %s", bytes, wb_last_error());
    const wb_memory_name name = {wb_process_id(), ++last_serial, mapping.bytes};
    pthread_mutex_lock(&registry_lock);
    status = add(platform->ops, mapping, name, memory);
    pthread_mutex_unlock(&registry_lock);
    return status;
}

static wb_status import(const wb_job *job, const wb_platform *platform, int peer,
                        const wb_memory_name *name, wb_memory **memory)
{
    int fd;
    wb_mapping mapping;
    WB_TRY(wb_bootstrap_fetch_fd(job->bootstrap, peer, name->serial, &fd,
                                 wb_job_step_timeout_ms(job)));
    const wb_status status = platform->ops->import_fd(fd, name->bytes, &mapping);
    close(fd);
    return status != WB_OK ? status : add(platform->ops, mapping, *name, memory);
}

wb_status wb_memory_open(const wb_job *job, const wb_platform *platform, int peer,
                         const wb_memory_name *name, wb_memory **memory)
{
    pthread_mutex_lock(&registry_lock);
    *memory = find_and_hold(name);
    wb_status status = *memory ? WB_OK : import(job, platform, peer, name, memory);
    if (status == WB_OK)
        status = platform->ops->grant(platform, &(*memory)->mapping);
    pthread_mutex_unlock(&registry_lock);
    if (status == WB_OK)
        return WB_OK;
    wb_memory_release(*memory);
    *memory = NULL;
    return wb_fail(status, "cannot map rank %d's memory: %s", peer, wb_last_error());
}

void wb_memory_release(wb_memory *memory)
{
    if (!memory)
        return;
    pthread_mutex_lock(&registry_lock);
    const bool last = --memory->users == 0;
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
