#include "platform/poller.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "platform/numa_node.h"

enum { STAY_HOT_US = 2000, SWEEPS_PER_YIELD = 64 };

/* Naps grow with the time without work, so the short gap between two steps of a model costs little.
 */
enum { IDLE_TIME_PER_NAP = 24, LONGEST_NAP_US = 600 };

/* A nap on a futex can be cut short, but costs more CPU time than a plain sleep. So the poller goes
 * back to plain sleeps this long after the last wake. */
enum { WAKEABLE_US = 200000 };

/* The call that sets `asleep` returns without napping. One more sweep then finds any work that came
 * while the word was clear, and so brought no wake. */
static void nap(const wb_poller *poller, int64_t now_us, int64_t idle_us, int64_t *woken_us)
{
    const int64_t share_us = idle_us / IDLE_TIME_PER_NAP;
    const int64_t nap_us = share_us < LONGEST_NAP_US ? share_us : LONGEST_NAP_US;
    if (poller->asleep && !atomic_exchange(poller->asleep, 1))
        *woken_us = now_us;
    else if (poller->is_always_woken)
        syscall(SYS_futex, poller->asleep, FUTEX_WAIT, 1, NULL);
    else if (poller->asleep && now_us - *woken_us < WAKEABLE_US)
        syscall(SYS_futex, poller->asleep, FUTEX_WAIT, 1,
                &(struct timespec){.tv_nsec = nap_us * 1000});
    else
        wb_sleep_us(nap_us);
}

void wb_poller_wake(atomic_uint *asleep)
{
    if (atomic_load(asleep) && atomic_exchange(asleep, 0))
        syscall(SYS_futex, asleep, FUTEX_WAKE, 1);
}

static void *poll_until_stopped(void *arg)
{
    wb_poller *poller = arg;
    wb_platform_adopt_thread(poller->platform);
    wb_numa_bind_thread(poller->numa_node);
    int64_t idle_since = 0, woken_us = 0;
    unsigned sweeps = 0;
    while (!poller->stopping) {
        bool busy = false;
        if (!poller->pausers) { /* with the mutex alone, this loop would starve the pausers */
            pthread_mutex_lock(&poller->sweeping);
            busy = poller->sweep(poller->arg);
            pthread_mutex_unlock(&poller->sweeping);
        }
        const int64_t now_us = busy ? 0 : wb_now_us();
        if (busy || !idle_since)
            idle_since = now_us;
        if (now_us - idle_since > STAY_HOT_US)
            nap(poller, now_us, now_us - idle_since, &woken_us);
        else if (!wb_platform_is_gpu(poller->platform) || ++sweeps % SWEEPS_PER_YIELD == 0)
            sched_yield(); /* a CPU rank's kernels may need this core */
    }
    poller->platform->ops->leave(poller->platform);
    return NULL;
}

wb_status wb_poller_start(wb_poller *poller, const char *name)
{
    pthread_mutex_init(&poller->sweeping, NULL);
    WB_TRY(wb_thread_start(&poller->thread, name, poll_until_stopped, poller));
    poller->running = true;
    return WB_OK;
}

void wb_poller_stop(wb_poller *poller)
{
    if (!poller->running)
        return;
    poller->stopping = true;
    if (poller->is_always_woken)
        wb_poller_wake(poller->asleep);
    pthread_join(poller->thread, NULL);
    pthread_mutex_destroy(&poller->sweeping);
    poller->running = false;
}

void wb_poller_pause(wb_poller *poller)
{
    poller->pausers++;
    pthread_mutex_lock(&poller->sweeping);
}

void wb_poller_resume(wb_poller *poller)
{
    pthread_mutex_unlock(&poller->sweeping);
    poller->pausers--;
}
