/* `warpbell run`. The launcher forks a supervisor, which starts the ranks and adopts their orphans,
 * so someone is left to clean up when the launcher is killed. All stay in the caller's process
 * group, which keeps the terminal's input, Ctrl-C and Ctrl-Z working. */
#include <fcntl.h>
#include <getopt.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/cli.h"
#include "cli/mps.h"
#include "cli/process.h"

enum { LAST_WORDS_MS = 1000, WATCH_NS = 50000000, TOKEN_BYTES = 16 };
enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static const char usage[] = "usage: warpbell run -n N [--mps] [--] COMMAND [ARGUMENT...]\n";
static const char help[] =
    "\nStarts N ranks of COMMAND on this machine, and ends them all when one fails.\n\n"
    "  -n N    the number of ranks\n"
    "  --mps   run a private MPS daemon, so that ranks on one GPU don't take turns\n";

typedef struct local_job {
    char **argv;
    int nranks;
    bool wants_mps;
    sigset_t signals; /* those passed on, and SIGCHLD */
    pid_t launcher;
    pid_t ranks[WB_MAX_RANKS]; /* 0 when not running */
    int running;
    int status; /* of the first failure */
} local_job;

static bool set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    return setenv(name, text, 1) == 0;
}

/* The socket stays bound, not listening, until this process ends. Nobody else is given its port,
 * yet rank 0 may bind and listen there with SO_REUSEADDR. */
static bool reserve_address(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(fd, (struct sockaddr *)&address, length) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &length) != 0)
        return false;
    char text[32];
    snprintf(text, sizeof text, "127.0.0.1:%d", ntohs(address.sin_port));
    return setenv("WB_ADDRESS", text, 1) == 0 && setenv("WB_IFNAME", "lo", 1) == 0;
}

static bool make_token(void)
{
    unsigned char secret[TOKEN_BYTES];
    char text[2 * TOKEN_BYTES + 1];
    if (getrandom(secret, sizeof secret, 0) != sizeof secret)
        return false;
    for (size_t i = 0; i < sizeof secret; i++)
        snprintf(text + 2 * i, 3, "%02x", secret[i]);
    return setenv("WB_TOKEN", text, 1) == 0;
}

static int cannot(const char *what)
{
    complain("cannot %s: %s", what, strerror(errno));
    return EXIT_FAILURE;
}

static int start_ranks(local_job *job)
{
    const int no_input = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (no_input < 0)
        return cannot("open /dev/null");
    int status = 0;
    for (int rank = 0; rank < job->nranks && status == 0; rank++) {
        const bool numbered = set_number("WB_RANK", rank) && set_number("WB_NRANKS", job->nranks);
        const int input = rank == 0 ? STDIN_FILENO : no_input;
        const pid_t pid = numbered ? process_start(job->argv, input, false) : -1;
        if (pid > 0) {
            job->ranks[rank] = pid;
            job->running++;
        } else {
            status = errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
            complain("cannot run %s: %s", job->argv[0], strerror(errno));
        }
    }
    close(no_input);
    return status;
}

/* Reaps one child (`which` as for waitpid), and reports it if it is a rank that failed. */
static bool reap(local_job *job, pid_t which)
{
    int how;
    const pid_t pid = waitpid(which, &how, WNOHANG);
    for (int rank = 0; pid > 0 && rank < job->nranks; rank++) {
        if (job->ranks[rank] != pid)
            continue;
        job->ranks[rank] = 0;
        job->running--;
        if (WIFSIGNALED(how))
            complain("rank %d was killed by signal %d (%s)", rank, WTERMSIG(how),
                     strsignal(WTERMSIG(how)));
        else if (WEXITSTATUS(how) != 0)
            complain("rank %d exited with status %d", rank, WEXITSTATUS(how));
        if (job->status == 0)
            job->status = process_exit_status(how);
    }
    return pid > 0;
}

/* The terminal's keys signal the whole process group, so the ranks already have those. */
static bool should_pass_on(const siginfo_t *info)
{
    const bool has_key = info->si_signo == SIGINT || info->si_signo == SIGQUIT;
    return info->si_signo != SIGCHLD && !(has_key && info->si_code == SI_KERNEL);
}

static void signal_ranks(const local_job *job, int signal_number)
{
    for (int rank = 0; rank < job->nranks; rank++)
        if (job->ranks[rank])
            kill(job->ranks[rank], signal_number);
}

/* A key pressed while the job was starting missed the ranks that did not exist yet. */
static void pass_on_early_keys(const local_job *job)
{
    sigset_t keys;
    sigemptyset(&keys);
    sigaddset(&keys, SIGINT);
    sigaddset(&keys, SIGQUIT);
    for (int key; (key = sigtimedwait(&keys, NULL, &(struct timespec){0})) > 0;)
        signal_ranks(job, key);
}

static void handle_next_signal(local_job *job)
{
    siginfo_t info;
    if (sigtimedwait(&job->signals, &info, &(struct timespec){.tv_nsec = WATCH_NS}) < 0)
        return;
    if (info.si_signo == SIGCHLD) {
        reap(job, info.si_pid); /* the first to end, whom waitpid need not return first */
        while (reap(job, -1))
            continue;
    }
    if (should_pass_on(&info))
        signal_ranks(job, info.si_signo);
}

static void watch_ranks(local_job *job)
{
    pass_on_early_keys(job);
    while (job->running && job->status == 0 && getppid() == job->launcher)
        handle_next_signal(job);
    const int64_t deadline = wb_now_ms() + (job->status ? LAST_WORDS_MS : 0);
    while (job->running && wb_now_ms() < deadline)
        handle_next_signal(job);
}

static int supervise(local_job *job)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (!reserve_address())
        return cannot("reserve a loopback port");
    if (!make_token())
        return cannot("make the job's secret");

    static process_list daemons; /* they must outlast their clients */
    mps_daemon mps = {0};
    if (!job->wants_mps || mps_start(&mps)) {
        process_list_descendants(NULL, &daemons);
        job->status = start_ranks(job);
        if (job->status == 0)
            watch_ranks(job);
        process_end_descendants(&daemons, job->running ? 0 : LAST_WORDS_MS);
    } else {
        job->status = EXIT_FAILURE;
    }
    mps_stop(&mps);
    return job->status;
}

static int relay_signals(const local_job *job, pid_t supervisor)
{
    int how = 0;
    while (waitpid(supervisor, &how, WNOHANG) == 0) {
        siginfo_t info;
        if (sigwaitinfo(&job->signals, &info) > 0 && should_pass_on(&info))
            kill(supervisor, info.si_signo);
    }
    if (WIFSIGNALED(how))
        complain("the job's supervisor was killed by signal %d", WTERMSIG(how));
    return process_exit_status(how);
}

static int launch(local_job *job)
{
    /* With stdin closed, the next descriptor that we open would take its place. */
    if (fcntl(STDIN_FILENO, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
        return cannot("open /dev/null");

    static const int watched[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD};
    sigemptyset(&job->signals);
    for (size_t i = 0; i < WB_COUNT(watched); i++)
        sigaddset(&job->signals, watched[i]);
    sigset_t blocked = job->signals;
    sigaddset(&blocked, SIGPIPE); /* a closed stderr must not cut the clean-up short */
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGCHLD, SIG_DFL); /* an inherited SIG_IGN would discard exit statuses */

    job->launcher = getpid();
    const pid_t supervisor = fork();
    if (supervisor < 0)
        return cannot("start the job");
    return supervisor == 0 ? supervise(job) : relay_signals(job, supervisor);
}

static int usage_error(void)
{
    fputs(usage, stderr);
    return EXIT_USAGE;
}

int run_main(int argc, char **argv)
{
    static const struct option long_options[] = {
        {"mps", no_argument, NULL, 'm'}, {"help", no_argument, NULL, 'h'}, {0}};
    static local_job job;
    const char *count = NULL;
    argv[0] = "warpbell run"; /* for getopt's messages */
    for (int option; (option = getopt_long(argc, argv, "+n:h", long_options, NULL)) != -1;) {
        switch (option) {
        case 'n':
            count = optarg;
            break;
        case 'm':
            job.wants_mps = true;
            break;
        case 'h':
            printf("%s%s", usage, help);
            return 0;
        default:
            return usage_error();
        }
    }
    char *end = NULL;
    const long nranks = count ? strtol(count, &end, 10) : 0;
    if (nranks < 1 || nranks > WB_MAX_RANKS || *end) {
        complain("run needs -n with a number of ranks from 1 to %d", WB_MAX_RANKS);
        return usage_error();
    }
    if (optind == argc) {
        complain("run needs a command");
        return usage_error();
    }
    job.nranks = (int)nranks;
    job.argv = argv + optind;
    return launch(&job);
}
