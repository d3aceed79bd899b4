/* Runs a program under a deadline and captures what it prints. */
#ifndef WB_TEST_COMMAND_H
#define WB_TEST_COMMAND_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COMMAND_OUTPUT_BYTES 32768
#define COMMAND_TIMED_OUT (-1)
#define COMMAND_NOT_STARTED (-2)

/* A list for `argv` or `env`. */
#define STRINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct command {
    int status; /* the exit status, 128 + a signal, or one of the two values above */
    char out[COMMAND_OUTPUT_BYTES], err[COMMAND_OUTPUT_BYTES]; /* cut to fit */
    pid_t pid;
    int out_fd, err_fd;
} command;

/* `env`, which may be NULL, changes the caller's environment for the program: "NAME=value" sets and
 * "NAME" removes. At the deadline the program's process group is killed. Returns the status. */
int command_run(command *c, const char *const *argv, const char *const *env, int timeout_ms);

/* The same in steps. `input` is the path for stdin, or NULL; a terminal becomes the program's
 * controlling terminal. */
void command_start(command *c, const char *const *argv, const char *const *env, const char *input);
bool command_await_output(command *c, const char *text, int timeout_ms);
int command_finish(command *c, int timeout_ms);

/* The path of a file such as "bin/warpbell", for a test one folder below the build folder. */
const char *build_path(char path[PATH_MAX], const char *relative);

#ifdef __cplusplus
}
#endif

#endif
