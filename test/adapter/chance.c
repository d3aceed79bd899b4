/* The seeded choices. Delays are counted in sweeps over all queues, so they cost little time. */
#include <time.h>

#include "nic.h"

enum { SHORT_DELAY = 8, LONG_DELAY = 128, LONG_DELAY_ODDS = 32, DELAY_ODDS = 8 };

/* SplitMix64. */
uint64_t nic_random_below(uint64_t limit)
{
    uint64_t bits = nic.random += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % limit;
}

bool nic_one_in(unsigned n)
{
    return nic.seeded && nic_random_below(n) == 0;
}

uint64_t nic_some_sweeps_later(void)
{
    return nic.sweep + 1 + nic_random_below(nic_one_in(LONG_DELAY_ODDS) ? LONG_DELAY : SHORT_DELAY);
}

uint64_t nic_now_or_later(void)
{
    return nic_one_in(DELAY_ODDS) ? nic_some_sweeps_later() : nic.sweep;
}

uint64_t nic_clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}
