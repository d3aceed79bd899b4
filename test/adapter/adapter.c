/* Starting and stopping, the adapters' thread, the lock, traps and counters. */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "gpu.h"
#include "nic.h"

enum { SWEEPS_PER_YIELD = 4, IDLE_SWEEPS_BEFORE_SLEEP = 4096, SLEEP_NS = 50000, TRAP_BYTES = 256 };

nic_state nic;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int lock_waiters;
static atomic_bool running;
static pthread_t thread;
static unsigned trap_count;
static char first_trap[TRAP_BYTES];

bool nic_running(void)
{
    return atomic_load_explicit(&running, memory_order_relaxed);
}

void nic_lock(void)
{
    atomic_fetch_add_explicit(&lock_waiters, 1, memory_order_relaxed);
    pthread_mutex_lock(&lock);
    atomic_fetch_sub_explicit(&lock_waiters, 1, memory_order_relaxed);
}

void nic_unlock(void)
{
    nic_memory_sync();
    pthread_mutex_unlock(&lock);
}

void *nic_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory) {
        perror("model adapter");
        abort();
    }
    return memory;
}

void nic_trap(int rule, const char *format, ...)
{
    char text[TRAP_BYTES];
    int prefix = snprintf(text, sizeof text, "rule %d: ", rule);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + prefix, sizeof text - (size_t)prefix, format, arguments);
    va_end(arguments);
    if (trap_count++ == 0)
        memcpy(first_trap, text, sizeof first_trap);
    fprintf(stderr, "model adapter: %s\n", text);
}

static void *run_adapters(void *unused)
{
    (void)unused;
    uint64_t quiet_sweeps = 0;
    while (nic_running()) {
        /* A mutex is not fair, and this thread would win it every time. */
        while (atomic_load_explicit(&lock_waiters, memory_order_relaxed) > 0)
            sched_yield();
        pthread_mutex_lock(&lock);
        nic_activity activity = nic_sweep();
        nic_unlock();

        quiet_sweeps = activity == NIC_WORKED ? 0 : quiet_sweeps + 1;
        if (quiet_sweeps > IDLE_SWEEPS_BEFORE_SLEEP)
            nanosleep(&(struct timespec){.tv_nsec = SLEEP_NS}, NULL);
        else if (activity == NIC_IDLE || quiet_sweeps % SWEEPS_PER_YIELD == SWEEPS_PER_YIELD - 1)
            sched_yield();
    }
    return NULL;
}

/* A forked child has no adapter thread, and may have inherited the lock held. */
static void leave_child_to_the_kernel(void)
{
    atomic_store(&running, false);
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, leave_child_to_the_kernel);
}

void model_start(const model_config *config)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    model_stop(); /* a failed test may have skipped it */
    if (config->adapters < 0 || config->adapters > MODEL_MAX_ADAPTERS) {
        fprintf(stderr, "model adapter: cannot make %d adapters\n", config->adapters);
        abort();
    }

    nic_lock();
    memset(&nic, 0, sizeof nic);
    nic.adapter_count = config->adapters;
    nic.seeded = config->seed != 0;
    nic.random = config->seed;
    nic.discard = config->discard;
    nic.sources_may_change = config->sources_may_change;
    nic.page_bytes = config->page_bytes;
    for (int i = 0; i < config->adapters; i++) {
        nic.adapters[i].index = i;
        nic.adapters[i].profile = config->profiles[i];
    }
    trap_count = 0;
    first_trap[0] = '\0';
    nic_sysfs_create(config->adapters);
    nic_unlock();

    atomic_store(&running, true);
    if (pthread_create(&thread, NULL, run_adapters, NULL) != 0) {
        fprintf(stderr, "model adapter: cannot start its thread\n");
        abort();
    }
}

void model_stop(void)
{
    if (!atomic_exchange(&running, false))
        return;
    pthread_join(thread, NULL);
    nic_lock();
    nic.discard = true; /* the memory behind leaked keys may be gone */
    while (nic.objects[NIC_CONTEXT])
        nic_close_context((nic_context *)nic.objects[NIC_CONTEXT]);
    nic_forget_exports();
    nic_sysfs_remove();
    nic_unlock();
    nic_gpu_release();
}

unsigned model_trap_count(void)
{
    nic_lock();
    unsigned count = trap_count;
    nic_unlock();
    return count;
}

const char *model_first_trap(void)
{
    return model_trap_count() > 0 ? first_trap : "";
}

model_counters model_read_counters(int adapter)
{
    enum { FIELDS = sizeof(model_counters) / sizeof(uint64_t) };
    uint64_t sums[FIELDS] = {0}, fields[FIELDS];
    nic_lock();
    for (int i = 0; i < nic.adapter_count; i++) {
        if (adapter != -1 && adapter != i)
            continue;
        memcpy(fields, &nic.adapters[i].counters, sizeof fields);
        for (int field = 0; field < FIELDS; field++)
            sums[field] += fields[field];
    }
    nic_unlock();
    model_counters counters;
    memcpy(&counters, sums, sizeof counters);
    return counters;
}

void model_peek(void *to, const void *from, size_t bytes)
{
    nic_lock();
    memcpy(to, from, bytes);
    nic_unlock();
}

void model_pause(int adapter, bool paused)
{
    nic_lock();
    nic.adapters[adapter].paused = paused;
    nic_unlock();
}

void model_set_discard(bool discard)
{
    nic_lock();
    nic.discard = discard;
    nic_unlock();
}

void model_fail_wqe(int adapter, uint64_t nth, uint8_t syndrome)
{
    nic_lock();
    nic.adapters[adapter].wqes_until_failure = nth;
    nic.adapters[adapter].failure_syndrome = syndrome;
    nic_unlock();
}

void model_fail_call(int adapter, uint64_t nth)
{
    model_fail_call_with(adapter, nth, EPERM);
}

void model_fail_call_with(int adapter, uint64_t nth, int error)
{
    nic_lock();
    nic.adapters[adapter].calls_until_failure = nth;
    nic.adapters[adapter].failure_errno = error;
    nic_unlock();
}

int nic_injected_error(nic_adapter *adapter)
{
    adapter->counters.calls++;
    bool fails = adapter->calls_until_failure > 0 && --adapter->calls_until_failure == 0;
    return fails ? adapter->failure_errno : 0;
}

void model_ignore_doorbells(int adapter, unsigned contexts)
{
    nic_lock();
    nic.adapters[adapter].contexts_to_deafen = contexts;
    nic_unlock();
}
