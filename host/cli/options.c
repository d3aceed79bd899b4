/* The options of the subcommands that print a report. */
#include <getopt.h>
#include <string.h>

#include "cli/cli.h"

/* The option that `word`, the next argument, spells out in full, or else '?'. Left to itself,
 * getopt_long would also take "--js" and "-hx". */
static int next_option(int argc, char **argv, const char *word)
{
    static const struct option long_options[] = {
        {"json", no_argument, NULL, 'j'}, {"help", no_argument, NULL, 'h'}, {0}};
    int index = -1;
    const int option = getopt_long(argc, argv, "+:h", long_options, &index);
    const size_t length =
        index < 0 ? strlen("-h") : strlen("--") + strlen(long_options[index].name);
    return strlen(word) == length ? option : '?';
}

bool parse_report_options(int argc, char **argv, const char *usage, const char *help, bool *json,
                          int *exit_status)
{
    *json = false;
    optind = 0; /* starts getopt afresh */
    for (int i = 1; i < argc; i = optind) {
        switch (next_option(argc, argv, argv[i])) {
        case 'j':
            *json = true;
            break;
        case 'h':
            printf("%s%s", usage, help);
            *exit_status = 0;
            return false;
        default:
            complain("%s does not take \"%s\"", argv[0], argv[i]);
            fputs(usage, stderr);
            *exit_status = EXIT_USAGE;
            return false;
        }
    }
    return true;
}
