/* Making a rank that is a process run short of file descriptors. */
#ifndef WB_TEST_DESCRIPTORS_H
#define WB_TEST_DESCRIPTORS_H

#include <sys/resource.h>
#include <unistd.h>

#include "support/world.h"

/* If `runs_short`, lets it open at most `spare` more. Returns the limit to restore. */
static inline struct rlimit limit_descriptors(bool runs_short, int spare)
{
    struct rlimit usual;
    expect(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    const int lowest_free = dup(STDOUT_FILENO);
    expect(lowest_free >= 0 && close(lowest_free) == 0);
    const struct rlimit tight = {(rlim_t)lowest_free + (rlim_t)spare, usual.rlim_max};
    expect(!runs_short || setrlimit(RLIMIT_NOFILE, &tight) == 0);
    return usual;
}

#endif
