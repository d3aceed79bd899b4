/* What the subcommands of `warpbell` share. */
#ifndef WB_CLI_H
#define WB_CLI_H

#include <stdbool.h>
#include <stdio.h>

#include "base/error.h"

#define EXIT_USAGE 2

/* Unlike the log, this prints whatever WB_LOG says. */
#define complain(...) \
    (wb_set_error(__VA_ARGS__), fprintf(stderr, "warpbell: %s\n", wb_last_error()))

/* For a subcommand that takes only --json and --help. False if it must end with `exit_status`. */
bool parse_report_options(int argc, char **argv, const char *usage, const char *help, bool *json,
                          int *exit_status);

/* argv[0] is the subcommand's name. Each returns the exit status. */
int check_main(int argc, char **argv);
int info_main(int argc, char **argv);
int run_main(int argc, char **argv);

#endif
