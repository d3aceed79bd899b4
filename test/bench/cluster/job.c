#include "bench/cluster/job.h"

#include <math.h>
#include <string.h>

#include "bench/cluster/fail.h"

/* In rank order; the caller frees it. */
static void *gather(const job *self, const void *mine, size_t bytes)
{
    void *all = host_array((size_t)self->ranks, bytes);
    must(wb_comm_allgather(self->comm, mine, all, bytes));
    return all;
}

static double reduce(const job *self, double mine, double (*with)(double, double))
{
    double *all = gather(self, &mine, sizeof mine), result = all[0];
    for (int rank = 1; rank < self->ranks; rank++)
        result = with(result, all[rank]);
    free(all);
    return result;
}

static double add(double a, double b)
{
    return a + b;
}

double job_most(const job *self, double mine)
{
    return reduce(self, mine, fmax);
}

double job_total(const job *self, double mine)
{
    return reduce(self, mine, add);
}

static bool is_first_on_its_gpu(const job *self)
{
    const device_identity *mine = &self->device.identity;
    device_identity *all = gather(self, mine, sizeof *mine);
    bool first = mine->is_gpu;
    for (int rank = 0; rank < self->rank; rank++)
        first &= memcmp(all[rank].uuid, mine->uuid, sizeof mine->uuid) != 0;
    free(all);
    return first;
}

static void survey(job *self)
{
    int first_on_host, mapped = 0;
    wb_comm_host_ranks(self->comm, &first_on_host, 1);
    for (int peer = 0; peer < self->ranks; peer++)
        mapped += peer != self->rank && wb_comm_route(self->comm, peer) == WB_ROUTE_MAPPED;
    self->hosts = (int)job_total(self, first_on_host == self->rank);
    self->gpu_ranks = (int)job_total(self, self->device.identity.is_gpu);
    self->gpus = (int)job_total(self, is_first_on_its_gpu(self));
    self->mapped_pairs = (int)job_total(self, mapped);
}

job job_join(void)
{
    job self = {.device = open_cpu()};
    wb_options from_launcher = WB_OPTIONS_INIT;
#ifdef WB_CUDA
    must(wb_comm_create(&from_launcher, &self.comm));
    if (wb_comm_device(self.comm) != WB_DEVICE_CPU)
        self.device = open_gpu(wb_comm_device(self.comm));
#else
    from_launcher.device = WB_DEVICE_CPU;
    must(wb_comm_create(&from_launcher, &self.comm));
#endif
    self.rank = wb_comm_rank(self.comm);
    self.ranks = wb_comm_nranks(self.comm);
    must(wb_team_create(self.comm, NULL, WB_ALL_RANKS, &self.everyone));
    survey(&self);
    return self;
}

void job_leave(job *self)
{
    must(wb_team_destroy(self->comm, self->everyone));
    must(wb_comm_destroy(self->comm));
}

void job_print(const job *self)
{
    printf("Job: Warpbell %s, ranks %d, hosts %d, GPUs %d; rank 0 is on %s\n", wb_version(),
           self->ranks, self->hosts, self->gpus, self->device.identity.name);
    printf("Routes between ranks: %d mapped, %d queued; engine %s\n", self->mapped_pairs,
           self->ranks * (self->ranks - 1) - self->mapped_pairs, wb_comm_engine(self->comm));
    if (self->ranks == 1)
        puts("WARNING: a lone rank exchanges nothing. --help shows how to start more.");
    if (self->gpu_ranks < self->ranks)
        printf("WARNING: %d of %d ranks run on CPUs, so these are not a GPU's figures.\n",
               self->ranks - self->gpu_ranks, self->ranks);
    if (self->gpus < self->gpu_ranks)
        puts("WARNING: ranks share a GPU. Between those, this measures no wire and no NVLink.\n"
             "Start one rank for each GPU.");
}
