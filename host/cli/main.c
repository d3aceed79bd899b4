/* The `warpbell` command: picks a subcommand. */
#include <string.h>

#include "base/os.h"
#include "cli/cli.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *help;
} subcommands[] = {
    {"check", check_main, "try the prerequisites, then verify and time every pair of ranks"},
    {"info", info_main, "list the GPUs, RDMA ports, their pairing and the settings"},
    {"run", run_main, "start the ranks of a job on this machine"},
};

static void print_usage(FILE *to)
{
    fputs("usage: warpbell SUBCOMMAND [ARGUMENT...]\n"
          "       warpbell --help | --version\n\n",
          to);
    for (size_t i = 0; i < WB_COUNT(subcommands); i++)
        fprintf(to, "  %-8s%s\n", subcommands[i].name, subcommands[i].help);
    fputs("\nEach subcommand takes --help.\n", to);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return 0;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("warpbell %s\n", wb_version());
        return 0;
    }
    for (size_t i = 0; i < WB_COUNT(subcommands); i++)
        if (strcmp(argv[1], subcommands[i].name) == 0)
            return subcommands[i].run(argc - 1, argv + 1);
    complain("\"%s\" is not a subcommand", argv[1]);
    print_usage(stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    const int status = dispatch(argc, argv);
    if (status != 0 || (fflush(stdout) == 0 && !ferror(stdout)))
        return status;
    complain("cannot write the output: %s", strerror(errno));
    return 1;
}
