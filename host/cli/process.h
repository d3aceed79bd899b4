/* Starting, finding and ending this process's descendants. */
#ifndef WB_CLI_PROCESS_H
#define WB_CLI_PROCESS_H

#include <sys/types.h>

#include <warpbell.h>

#define PROCESS_POLL_US 10000

typedef struct process_list {
    int count;
    pid_t pids[2 * WB_MAX_RANKS]; /* any beyond these turn up in a later listing */
} process_list;

/* Runs argv[0] from PATH with `input` as its stdin, and no signal blocked. It is killed if this
 * process dies. A `detached` child is out of the terminal's reach. Returns -1, with errno, if the
 * program could not be run. */
pid_t process_start(char *const *argv, int input, bool detached);

/* What a shell would make of a wait status: the exit status, or 128 + the signal. */
int process_exit_status(int how);

/* Leaves out the `spared` (which may be NULL) and their descendants. */
void process_list_descendants(const process_list *spared, process_list *found);

/* Gives the descendants `grace_ms` to end, then sends TERM, then KILL. Bounded. Reaps them. */
void process_end_descendants(const process_list *spared, int grace_ms);

#endif
