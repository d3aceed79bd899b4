/* The options of the subcommands that print a report. */
#include <string.h>

#include "cli/cli.h"

bool parse_report_options(int argc, char **argv, const char *usage, const char *help, bool *json,
                          int *exit_status)
{
    *json = false;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            printf("%s%s", usage, help);
            *exit_status = 0;
            return false;
        }
        if (strcmp(argv[i], "--json") != 0) {
            complain("%s does not take \"%s\"", argv[0], argv[i]);
            fputs(usage, stderr);
            *exit_status = EXIT_USAGE;
            return false;
        }
        *json = true;
    }
    return true;
}
