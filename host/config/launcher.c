#include "config/launcher.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

/* Slurm numbers its batch, extern and interactive steps from here up, or below zero. */
#define FIRST_SPECIAL_STEP 0xfffffff0LL

struct wb_launcher {
    const char *name;
    bool (*is_present)(void);
    const char *rank, *nranks, *older_nranks, *local_rank;
    wb_status (*identify)(wb_launch_root *root); /* NULL if no name is the same on all hosts */
    wb_status (*find_root)(const wb_launch *launch, wb_launch_root *root);
    uint64_t (*mark)(const wb_launch *launch); /* NULL if the job's name tells jobs apart */
};

static const char *text_of(const char *variable)
{
    const char *text = getenv(variable);
    return text ? text : "";
}

static bool is_set(const char *variable)
{
    return *text_of(variable);
}

/* The variable to read. If neither is set it is the preferred one, so that the error names that. */
static const char *either(const char *preferred, const char *other)
{
    return other && !is_set(preferred) && is_set(other) ? other : preferred;
}

static wb_status require(const char *variable)
{
    return is_set(variable) ? WB_OK : wb_fail(WB_ERR_ARG, "%s is not set", variable);
}

static wb_status read_number(const char *variable, int min, int max, int *number)
{
    WB_TRY(require(variable));
    const char *text = text_of(variable);
    char *end;
    const long long value = strtoll(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || value < min || value > max)
        return wb_fail(WB_ERR_ARG, "%s is \"%.64s\", not a number from %d to %d", variable, text,
                       min, max);
    *number = (int)value;
    return WB_OK;
}

static void identify_by(const char *variable, wb_launch_root *root)
{
    root->job = wb_hash_text(wb_hash_text(root->job, variable), text_of(variable));
}

/* For launchers that never say where rank 0 is. */
static wb_status require_one_host(const wb_launch *launch, const char *local_size_variable)
{
    int local_size;
    WB_TRY(read_number(local_size_variable, 1, launch->nranks, &local_size));
    if (local_size < launch->nranks)
        return wb_fail(WB_ERR_ARG, "the job spans hosts (%s is %d of %d ranks)",
                       local_size_variable, local_size, launch->nranks);
    return WB_OK;
}

/* Scripts and operators also use RANK and WORLD_SIZE for nodes, but then set no LOCAL_RANK. */
static bool torchrun_is_present(void)
{
    return is_set("TORCHELASTIC_RUN_ID") ||
           (is_set("RANK") && is_set("WORLD_SIZE") && is_set("LOCAL_RANK") &&
            is_set("MASTER_ADDR") && is_set("MASTER_PORT"));
}

/* Nodes may spell MASTER_ADDR differently and count restarts differently, so neither is part of the
 * job's name. */
static wb_status torchrun_job(wb_launch_root *root)
{
    WB_TRY(read_number("MASTER_PORT", 1, 65535, &root->launcher_port));
    identify_by("MASTER_PORT", root);
    identify_by("TORCHELASTIC_RUN_ID", root);
    return WB_OK;
}

static wb_status torchrun_root(const wb_launch *launch, wb_launch_root *root)
{
    WB_TRY(torchrun_job(root));
    int local_size = 0;
    if (is_set("LOCAL_WORLD_SIZE"))
        WB_TRY(read_number("LOCAL_WORLD_SIZE", 1, launch->nranks, &local_size));
    if (local_size == launch->nranks)
        return WB_OK;
    root->variable = "MASTER_ADDR";
    WB_TRY(require("MASTER_ADDR"));
    if (snprintf(root->host, sizeof root->host, "%s", text_of("MASTER_ADDR")) >= WB_HOST_NAME_BYTES)
        return wb_fail(WB_ERR_ARG, "MASTER_ADDR is longer than %d bytes", WB_HOST_NAME_BYTES - 1);
    return WB_OK;
}

/* A real torchrun agent gives all its ranks the same MASTER_ADDR. A script that imitates torchrun
 * may not, so its ranks get no mark. */
static uint64_t torchrun_mark(const wb_launch *launch)
{
    if (!is_set("TORCHELASTIC_RUN_ID") || require_one_host(launch, "LOCAL_WORLD_SIZE") != WB_OK)
        return 0;
    return wb_hash_text(wb_kernel_id(), text_of("MASTER_ADDR"));
}

static bool open_mpi_is_present(void)
{
    return is_set("OMPI_COMM_WORLD_RANK") || is_set("OMPI_COMM_WORLD_SIZE");
}

static wb_status open_mpi_job(wb_launch_root *root)
{
    const char *job = either("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid");
    WB_TRY(require(job));
    identify_by(job, root);
    return WB_OK;
}

static wb_status open_mpi_root(const wb_launch *launch, wb_launch_root *root)
{
    WB_TRY(require_one_host(launch, "OMPI_COMM_WORLD_LOCAL_SIZE"));
    WB_TRY(open_mpi_job(root));
    /* Open MPI 4's job numbers differ in only 16 bits, so add its server's address, which is
     * unique. */
    identify_by("PMIX_SERVER_URI2", root);
    return WB_OK;
}

static const char *slurm_step_variable(void)
{
    return either("SLURM_STEP_ID", "SLURM_STEPID");
}

/* A batch script or salloc's shell has the allocation's SLURM_NTASKS, but is one process. */
static bool slurm_is_present(void)
{
    const long long step = strtoll(text_of(slurm_step_variable()), NULL, 10);
    return is_set(slurm_step_variable()) && step >= 0 && step < FIRST_SPECIAL_STEP;
}

static wb_status slurm_job(wb_launch_root *root)
{
    const char *job = either("SLURM_JOB_ID", "SLURM_JOBID");
    WB_TRY(require(job));
    identify_by(job, root);
    identify_by(slurm_step_variable(), root);
    return WB_OK;
}

static wb_status slurm_root(const wb_launch *launch, wb_launch_root *root)
{
    (void)launch;
    const char *hosts = either("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST");
    WB_TRY(slurm_job(root));
    WB_TRY(require(hosts));
    wb_host_list list;
    if (!wb_host_list_parse(text_of(hosts), &list))
        return wb_fail(WB_ERR_ARG, "%s is \"%.200s\", not a host list such as gpu[01-03,07]", hosts,
                       text_of(hosts));
    root->variable = hosts;
    if (list.has_several)
        memcpy(root->host, list.first, sizeof root->host);
    return WB_OK;
}

/* `srun --mpi=pmi2` sets PMI_RANK too, but none of Hydra's own, and Slurm's variables say more. */
static bool hydra_is_present(void)
{
    return is_set("MPI_LOCALNRANKS") ||
           ((is_set("PMI_RANK") || is_set("PMI_SIZE")) && !slurm_is_present());
}

/* The process that made the ranks' PMI sockets, even if a wrapper script stands in between. */
static pid_t hydra_proxy(pid_t otherwise)
{
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    int fd;
    if (read_number("PMI_FD", 0, INT_MAX, &fd) == WB_OK &&
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0)
        return peer.pid;
    return otherwise;
}

static uint64_t hydra_mark(const wb_launch *launch)
{
    const pid_t proxy = hydra_proxy(0);
    if (proxy <= 0 || require_one_host(launch, "MPI_LOCALNRANKS") != WB_OK)
        return 0;
    return wb_hash(wb_kernel_id(), &proxy, sizeof proxy);
}

/* Hydra, MPICH's launcher, has no variable that names the job, so the pid of its proxy does. */
static wb_status hydra_root(const wb_launch *launch, wb_launch_root *root)
{
    WB_TRY(require_one_host(launch, "MPI_LOCALNRANKS"));
    const pid_t proxy = hydra_proxy(getppid()); /* MPI_Finalize closes the socket */
    if (proxy <= 0)
        return wb_fail(WB_ERR_ARG, "the process behind PMI_FD is outside this PID namespace");
    struct stat pids; /* containers that share the host's network repeat each other's pids */
    char text[64];
    snprintf(text, sizeof text, "%d in %llu", proxy,
             stat("/proc/self/ns/pid", &pids) ? 0 : (unsigned long long)pids.st_ino);
    root->job = wb_hash_text(root->job, text);
    return WB_OK;
}

/* Innermost first: a launcher is often started by one further down, as torchrun is by Slurm. */
static const wb_launcher launchers[] = {
    {"torchrun", torchrun_is_present, "RANK", "WORLD_SIZE", NULL, "LOCAL_RANK", torchrun_job,
     torchrun_root, torchrun_mark},
    {"Open MPI", open_mpi_is_present, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", NULL,
     "OMPI_COMM_WORLD_LOCAL_RANK", open_mpi_job, open_mpi_root, NULL},
    {"MPICH", hydra_is_present, "PMI_RANK", "PMI_SIZE", NULL, "MPI_LOCALRANKID", NULL, hydra_root,
     hydra_mark},
    {"Slurm", slurm_is_present, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS",
     "SLURM_LOCALID", slurm_job, slurm_root, NULL},
};

static wb_status read_ranks(const wb_launcher *launcher, wb_launch *launch)
{
    WB_TRY(read_number(either(launcher->nranks, launcher->older_nranks), 1, WB_MAX_RANKS,
                       &launch->nranks));
    WB_TRY(read_number(launcher->rank, 0, launch->nranks - 1, &launch->rank));
    if (is_set(launcher->local_rank))
        WB_TRY(read_number(launcher->local_rank, 0, WB_MAX_RANKS - 1, &launch->local_rank));
    return WB_OK;
}

wb_status wb_launch_read(wb_launch *launch)
{
    *launch = (wb_launch){0};
    for (const wb_launcher *each = launchers; each < launchers + WB_COUNT(launchers); each++) {
        if (!each->is_present())
            continue;
        wb_launch found = {each, each->name, .local_rank = -1};
        if (read_ranks(each, &found) != WB_OK)
            return wb_fail(WB_ERR_ARG,
                           "this process seems to run under %s, but %s; correct that, or set "
                           "WB_RANK and WB_NRANKS",
                           each->name, wb_last_error());
        *launch = found;
        break;
    }
    return WB_OK;
}

wb_status wb_launch_find_root(const wb_launch *launch, wb_launch_root *root)
{
    *root = (wb_launch_root){.job = wb_hash_text(0, launch->name)};
    if (launch->launcher->find_root(launch, root) == WB_OK)
        return WB_OK;
    return wb_fail(WB_ERR_ARG,
                   "%s does not say where rank 0 is, since %s: set WB_ADDRESS to rank 0's "
                   "host:port on every rank, or use the option allgather",
                   launch->name, wb_last_error());
}

bool wb_launch_identify(const wb_launch *launch, uint64_t *job)
{
    wb_launch_root root = {.job = wb_hash_text(0, launch->name)};
    if (!launch->launcher->identify || launch->launcher->identify(&root) != WB_OK)
        return false;
    *job = root.job;
    return true;
}

uint64_t wb_launch_mark(const wb_launch *launch)
{
    return launch->launcher && launch->launcher->mark ? launch->launcher->mark(launch) : 0;
}
