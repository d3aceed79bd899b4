#include "support/crashes.h"

#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/os.h"

/* Not safe in a signal handler, but the process is lost anyway. */
static void print_stack_and_die(int number, siginfo_t *info, void *context)
{
    (void)context;
    void *frames[64];
    psiginfo(info, "A thread crashed");
    backtrace_symbols_fd(frames, backtrace(frames, WB_COUNT(frames)), STDERR_FILENO);
    raise(number);
}

void crashes_report(void)
{
    static const int caught_by_cmocka[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS};
    const struct sigaction action = {.sa_sigaction = print_stack_and_die,
                                     .sa_flags = SA_SIGINFO | SA_RESETHAND};
    for (size_t i = 0; i < WB_COUNT(caught_by_cmocka); i++)
        sigaction(caught_by_cmocka[i], &action, NULL);
}
