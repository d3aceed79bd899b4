#include "comm/stop_watch.h"

/* A thread wakes every tick. A long gap means a stop; a short one is only scheduling delay. */
enum { TICK_US = 1000, SHORTEST_STOP_MS = 100 };

static void *count_gaps(void *arg)
{
    wb_stop_watch *watch = arg;
    for (bool last = false; !last;) {
        wb_sleep_us(TICK_US);
        last = !watch->running;
        const int64_t gap_ms = wb_now_ms() - watch->seen_ms;
        watch->seen_ms += gap_ms;
        if (gap_ms >= SHORTEST_STOP_MS)
            watch->stopped_ms += gap_ms;
    }
    return NULL;
}

wb_status wb_stop_watch_start(wb_stop_watch *watch)
{
    *watch = (wb_stop_watch){.running = true, .seen_ms = wb_now_ms()};
    const wb_status status = wb_thread_start(&watch->thread, "wb-stops", count_gaps, watch);
    if (status != WB_OK)
        watch->running = false;
    return status;
}

int64_t wb_stop_watch_end(wb_stop_watch *watch)
{
    if (atomic_exchange(&watch->running, false))
        pthread_join(watch->thread, NULL);
    return watch->stopped_ms;
}
