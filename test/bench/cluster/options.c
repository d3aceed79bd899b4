#include "bench/cluster/options.h"

#include <getopt.h>
#include <string.h>

#include "bench/cluster/fail.h"

static const char HELP[] =
    "Usage: LAUNCHER warpbell-moe-bench [OPTION...]\n"
    "\n"
    "Times MoE dispatch and combine among a job's ranks, and checks the results.\n"
    "Start one rank for each GPU, with any of these:\n"
    "\n"
    "  warpbell run -n 8 warpbell-moe-bench\n"
    "  mpirun -n 8 warpbell-moe-bench\n"
    "  srun -N 2 --ntasks-per-node 8 warpbell-moe-bench\n"
    "  torchrun --nproc-per-node 8 --no-python warpbell-moe-bench\n"
    "\n"
    "  --experts N     of all ranks; default 256, rounded up to a multiple of the ranks\n"
    "  --top-k N       experts for each token; default 8\n"
    "  --hidden N      channels of a token; default 7168\n"
    "  --tokens N,...  of each rank, a line for each; default 1,16,128,1024,4096,\n"
    "                  or the first three if padded or on CPUs\n"
    "  --layout NAME   by-expert (default) or by-rank, summed early; or padded, weighted\n"
    "  --format NAME   of the dispatch: fp8 (default), bf16, or quantise, from BF16 to FP8\n"
    "  --sms N         the most that a rank uses; default its whole share of the GPU\n"
    "  --in-place      keep the inputs in symmetric buffers, for mapped ranks to read\n"
    "  --skew X        rank 0 draws about X times the mean rank's choices; default 1\n"
    "  --help\n"
    "\n"
    "The WB_ settings apply. WB_DEVICE=cpu, or the lack of a GPU, gives CPU ranks.\n";

static const struct option LONG_OPTIONS[] = {{"experts", required_argument, NULL, 'e'},
                                             {"top-k", required_argument, NULL, 'k'},
                                             {"hidden", required_argument, NULL, 'H'},
                                             {"tokens", required_argument, NULL, 't'},
                                             {"layout", required_argument, NULL, 'l'},
                                             {"format", required_argument, NULL, 'f'},
                                             {"sms", required_argument, NULL, 's'},
                                             {"in-place", no_argument, NULL, 'p'},
                                             {"skew", required_argument, NULL, 'x'},
                                             {"help", no_argument, NULL, 'h'},
                                             {0}};

enum { CHOICES = 3, MOST_HIDDEN = 1 << 20, MOST_SMS = 1024 };
enum { DEFAULT_EXPERTS = 256, DECODE_BATCHES = 3, DEFAULT_BATCHES = 5 };

typedef struct choice {
    const char *name;
    int value;
} choice;

static const choice LAYOUTS[CHOICES] = {
    {"by-expert", WB_MOE_BY_EXPERT}, {"by-rank", WB_MOE_BY_RANK}, {"padded", WB_MOE_PADDED}};
static const choice FORMATS[CHOICES] = {
    {"fp8", WB_MOE_OPAQUE}, {"bf16", WB_MOE_BF16}, {"quantise", WB_MOE_FP8}};

static int read_choice(const char *option, const char *word, const choice *choices)
{
    for (int i = 0; i < CHOICES; i++)
        if (!strcmp(word, choices[i].name))
            return choices[i].value;
    fail(EXIT_USAGE, "%s takes %s, %s or %s, not \"%s\"", option, choices[0].name, choices[1].name,
         choices[2].name, word);
}

static const char *name_of(int value, const choice *choices)
{
    while (choices->value != value)
        choices++;
    return choices->name;
}

static int read_count(const char *option, const char *word, int most)
{
    char *end;
    const long count = strtol(word, &end, 10);
    if (*end || count < 1 || count > most)
        fail(EXIT_USAGE, "%s takes a whole number from 1 to %d, not \"%s\"", option, most, word);
    return (int)count;
}

static void read_tokens(options *given, char *list)
{
    for (given->batches = 0; list;) {
        if (given->batches == MOST_BATCHES)
            fail(EXIT_USAGE, "--tokens takes at most %d numbers", MOST_BATCHES);
        given->tokens[given->batches++] =
            read_count("--tokens", strsep(&list, ","), WB_MOE_MAX_TOKENS);
    }
}

static double read_skew(const char *word)
{
    char *end;
    const double skew = strtod(word, &end);
    if (*end || !(skew >= 1))
        fail(EXIT_USAGE, "--skew takes a number from 1 up, not \"%s\"", word);
    return skew;
}

static void read_option(options *given, int letter, const char *word)
{
    switch (letter) {
    case 'e':
        given->routing.experts = read_count("--experts", optarg, WB_MOE_MAX_EXPERTS);
        break;
    case 'k':
        given->routing.top_k = read_count("--top-k", optarg, WB_MOE_MAX_TOP_K);
        break;
    case 'H':
        given->hidden = read_count("--hidden", optarg, MOST_HIDDEN);
        break;
    case 't':
        read_tokens(given, optarg);
        break;
    case 'l':
        given->layout = (wb_moe_layout)read_choice("--layout", optarg, LAYOUTS);
        break;
    case 'f':
        given->format = (wb_moe_format)read_choice("--format", optarg, FORMATS);
        break;
    case 's':
        given->sms = read_count("--sms", optarg, MOST_SMS);
        break;
    case 'p':
        given->in_place = true;
        break;
    case 'x':
        given->routing.skew = read_skew(optarg);
        break;
    case 'h':
        fputs(HELP, stdout);
        exit(EXIT_SUCCESS);
    case ':':
        fail(EXIT_USAGE, "%s needs a value", word);
    default:
        fail(EXIT_USAGE, "\"%s\" is not an option; --help lists them", word);
    }
}

options options_read(int argc, char **argv)
{
    options given = {.routing = {.top_k = 8, .skew = 1},
                     .hidden = 7168,
                     .tokens = {1, 16, 128, 1024, 4096},
                     .layout = WB_MOE_BY_EXPERT,
                     .format = WB_MOE_OPAQUE};
    while (optind < argc) {
        const char *word = argv[optind];
        read_option(&given, getopt_long(argc, argv, "+:h", LONG_OPTIONS, NULL), word);
    }
    const int multiple = given.format == WB_MOE_OPAQUE ? 16 : 8;
    if (given.hidden % multiple)
        fail(EXIT_USAGE, "--hidden %d is not a multiple of %d, which --format %s needs",
             given.hidden, multiple, name_of(given.format, FORMATS));
    return given;
}

void options_fit(options *given, int ranks, bool all_on_gpus)
{
    moe_routing *routing = &given->routing;
    routing->ranks = ranks;
    if (!routing->experts)
        routing->experts = (DEFAULT_EXPERTS + ranks - 1) / ranks * ranks;
    if (!given->batches)
        given->batches =
            all_on_gpus && given->layout != WB_MOE_PADDED ? DEFAULT_BATCHES : DECODE_BATCHES;

    if (routing->experts % ranks)
        fail(EXIT_USAGE, "--experts %d is not a multiple of the %d ranks", routing->experts, ranks);
    if (routing->top_k > routing->experts)
        fail(EXIT_USAGE, "--top-k %d is more than the %d experts", routing->top_k,
             routing->experts);
    if (routing->skew > ranks)
        fail(EXIT_USAGE, "--skew %g is more than the number of ranks, %d", routing->skew, ranks);
    if (routing->skew * routing->top_k > routing->experts)
        fail(EXIT_USAGE,
             "--skew %g would give rank 0 more of a token's %d choices than its %d experts",
             routing->skew, routing->top_k, routing->experts / ranks);
}

void options_print(const options *given)
{
    printf("Shape: --experts %d --top-k %d --hidden %d --layout %s --format %s --skew %g",
           given->routing.experts, given->routing.top_k, given->hidden,
           name_of(given->layout, LAYOUTS), name_of(given->format, FORMATS), given->routing.skew);
    if (given->sms)
        printf(" --sms %d", given->sms);
    puts(given->in_place ? " --in-place" : "");
}
