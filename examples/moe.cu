/* A mixture-of-experts dispatch and combine on the device API, as a start for one of your own.
 * libwarpbell_moe (docs/moe.md) is the tuned one.
 *
 *   moe                       four ranks as threads
 *   warpbell run -n 3 moe     a rank a process (add --mps if they share a GPU)
 *   mpirun -n 3 moe           the same, as under torchrun or srun
 *
 * A token crosses to a rank once, with its choices. That rank runs the chosen experts that live
 * there and returns their weighted sum. Nothing is cleared between rounds: signals only rise, and
 * every rank answers every other in every round, which frees the memory that the next one writes.
 *
 * One source serves GPU ranks and CPU ranks: compile it with nvcc, or as C with `cc -x c`. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <warpbell.h>
#include <warpbell/device.h>

enum { THREAD_RANKS = 4, LOCAL_EXPERTS = 4, TOP_K = 4, MAX_TOKENS = 32, HIDDEN = 512, ROUNDS = 20 };

typedef struct token {
    int32_t expert[TOP_K]; /* -1: none */
    float weight[TOP_K];
    float x[HIDDEN];
} token;

/* The buffer is one of these for each rank. Rank a writes to mailbox a of rank b. */
typedef struct mailbox {
    char dispatched[WB_SIGNAL_BYTES], combined[WB_SIGNAL_BYTES]; /* set to the round */
    token tokens[MAX_TOKENS];                                    /* that rank's, for our experts */
    float sums[MAX_TOKENS][HIDDEN];                              /* its answers to our tokens */
    uint64_t count, padding[3];                                  /* of `tokens`; signals align */
    float staged[MAX_TOKENS][HIDDEN];                            /* our answers on their way out */
    int32_t row_of[MAX_TOKENS]; /* each of our tokens' row in `sums`, or -1 */
} mailbox;

/* A put's source must be in a buffer, so the input is in one too. */
typedef struct batch {
    token in[MAX_TOKENS];
    float out[MAX_TOKENS][HIDDEN];
} batch;

typedef struct layer {
    wb_ctx ctx;
    wb_buffer mailboxes, io; /* a mailbox for each rank; a batch */
    uint64_t round;          /* from 1 */
    int tokens;
} layer;

/* Stands in for an expert's network. */
WB_DEVICE_FN float run_expert(int expert, float x)
{
    return x * (float)(expert % 7 + 1) + (float)expert;
}

WB_DEVICE_FN mailbox *mailbox_of(layer l, int rank)
{
    return (mailbox *)wb_local(wb_at(l.mailboxes, 0)) + rank;
}

WB_DEVICE_FN bool lives_on(int expert, int rank)
{
    return expert >= 0 && expert / LOCAL_EXPERTS == rank;
}

/* One block serves one peer; on a CPU rank a block is one thread. */
WB_DEVICE_FN wb_status dispatch(layer l, int peer, int thread)
{
    const wb_link link = wb_link_to(l.ctx, peer, 0);
    const token *in = ((batch *)wb_local(wb_at(l.io, 0)))->in;
    const mailbox *there = mailbox_of(l, wb_rank(l.ctx)); /* as a wb_ref, a place on any rank */
    int count = 0;
    for (int t = 0; t < l.tokens; t++) {
        bool wanted = false;
        for (int k = 0; k < TOP_K; k++)
            wanted |= lives_on(in[t].expert[k], peer);
        if (thread == 0)
            mailbox_of(l, peer)->row_of[t] = wanted ? count : -1;
        if (!wanted)
            continue;
        const wb_status status = wb_put(link, wb_ref_of(l.mailboxes, &there->tokens[count++]),
                                        wb_ref_of(l.io, &in[t]), sizeof(token), WB_BLOCK);
        if (status != WB_OK)
            return status;
    }
    /* The signal lands after all of the above. If it cannot, the wait on this link fails too. */
    if (thread == 0 && !wb_put64(link, wb_ref_of(l.mailboxes, &there->count), (uint64_t)count))
        wb_signal(link, wb_ref_of(l.mailboxes, there->dispatched), WB_SET, l.round);
    return WB_OK;
}

WB_DEVICE_FN wb_status answer(layer l, int peer, int thread, int threads)
{
    const int rank = wb_rank(l.ctx);
    const wb_link link = wb_link_to(l.ctx, peer, 0);
    mailbox *here = mailbox_of(l, peer), *there = mailbox_of(l, rank);
    /* The peer dispatches only once it has summed our last answer: `staged` and `sums` are free. */
    const wb_status status =
        wb_wait(link, wb_ref_of(l.mailboxes, here->dispatched), l.round, NULL, WB_BLOCK);
    if (status != WB_OK)
        return status;
    const size_t count = here->count;
    for (size_t row = 0; row < count; row++)
        for (int h = thread; h < HIDDEN; h += threads) {
            const token *t = &here->tokens[row];
            float sum = 0;
            for (int k = 0; k < TOP_K; k++)
                if (lives_on(t->expert[k], rank))
                    sum += t->weight[k] * run_expert(t->expert[k], t->x[h]);
            here->staged[row][h] = sum;
        }
    return wb_put_signal(link, wb_ref_of(l.mailboxes, there->sums),
                         wb_ref_of(l.mailboxes, here->staged), count * sizeof here->staged[0],
                         wb_ref_of(l.mailboxes, there->combined), WB_SET, l.round, WB_BLOCK);
}

/* A rank's answer also says that it is done with our tokens, so the next round may replace them. */
WB_DEVICE_FN void combine(layer l, int block, int blocks, int thread, int threads)
{
    const int nranks = wb_nranks(l.ctx);
    batch *mine = (batch *)wb_local(wb_at(l.io, 0));
    for (int peer = 0; peer < nranks; peer++)
        if (wb_wait(wb_link_to(l.ctx, peer, 0),
                    wb_ref_of(l.mailboxes, mailbox_of(l, peer)->combined), l.round, NULL, WB_BLOCK))
            return;
    for (int t = block; t < l.tokens; t += blocks)
        for (int h = thread; h < HIDDEN; h += threads) {
            float sum = 0;
            for (int peer = 0; peer < nranks; peer++) {
                const mailbox *from = mailbox_of(l, peer);
                sum += from->row_of[t] < 0 ? 0 : from->sums[from->row_of[t]][h];
            }
            mine->out[t][h] = sum;
        }
}

/* Sends everything before it waits for anything. After a failure wb_comm_status says why. */
WB_DEVICE_FN void exchange(layer l, int block, int blocks, int thread, int threads)
{
    for (int peer = block; peer < wb_nranks(l.ctx); peer += blocks)
        if (dispatch(l, peer, thread))
            return;
    for (int peer = block; peer < wb_nranks(l.ctx); peer += blocks)
        if (answer(l, peer, thread, threads))
            return;
}

static void check(bool ok, const char *why)
{
    if (!ok) {
        fprintf(stderr, "moe: %s\n", why);
        _Exit(1);
    }
}

static void check_call(wb_status status)
{
    check(status == WB_OK, wb_last_error());
}

#ifdef __CUDACC__
enum { BLOCKS = 4, THREADS = 256 }; /* few, so that ranks which share a GPU are resident together */

static __global__ void __launch_bounds__(THREADS) exchange_kernel(layer l)
{
    exchange(l, blockIdx.x, gridDim.x, threadIdx.x, blockDim.x);
}

static __global__ void __launch_bounds__(THREADS) combine_kernel(layer l)
{
    combine(l, blockIdx.x, gridDim.x, threadIdx.x, blockDim.x);
}

static void check_cuda(cudaError_t error)
{
    check(error == cudaSuccess, cudaGetErrorString(error));
}
#endif

/* Fills host->out from host->in. */
static void run(wb_comm *comm, layer l, batch *host)
{
    batch *mine = (batch *)wb_buffer_ptr(comm, l.io);
    if (wb_comm_device(comm) == WB_DEVICE_CPU) {
        *mine = *host;
        exchange(l, 0, 1, 0, 1);
        combine(l, 0, 1, 0, 1);
        *host = *mine;
    } else {
#ifdef __CUDACC__
        const cudaStream_t stream = cudaStreamPerThread;
        check_cuda(cudaMemcpyAsync(mine, host, sizeof *host, cudaMemcpyDefault, stream));
        exchange_kernel<<<BLOCKS, THREADS, 0, stream>>>(l);
        combine_kernel<<<BLOCKS, THREADS, 0, stream>>>(l);
        check_cuda(cudaGetLastError());
        check_cuda(cudaStreamSynchronize(stream)); /* a copy that waited here could block peers' */
        check_cuda(cudaMemcpyAsync(host, mine, sizeof *host, cudaMemcpyDefault, stream));
        check_cuda(cudaStreamSynchronize(stream));
#endif
    }
    check_call(wb_comm_status(comm));
}

static int draw(uint64_t *seed, int below)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (int)(*seed >> 33) % below;
}

/* Small integers and eighths, so that sums are exact in any order. */
static void make_token(token *t, int experts, uint64_t *seed)
{
    for (int k = 0; k < TOP_K; k++) {
        t->expert[k] = draw(seed, experts + 1) - 1;
        t->weight[k] = (float)(draw(seed, 8) + 1) / 8;
    }
    for (int h = 0; h < HIDDEN; h++)
        t->x[h] = (float)(draw(seed, 256) - 128);
}

static void check_token(const token *t, const float *out)
{
    for (int h = 0; h < HIDDEN; h++) {
        float sum = 0;
        for (int k = 0; k < TOP_K; k++)
            sum += t->expert[k] < 0 ? 0 : t->weight[k] * run_expert(t->expert[k], t->x[h]);
        check(out[h] == sum, "a token's sum is wrong");
    }
}

static wb_comm *join(wb_options *options)
{
#ifdef __CUDACC__
    if (options->id) /* as threads, all ranks take the first GPU: that works on every host */
        cudaSetDevice(0);
    cudaGetLastError();
#else
    options->device = WB_DEVICE_CPU;
#endif
    wb_comm *comm;
    check_call(wb_comm_create(options, &comm));
    return comm;
}

static void run_rank(wb_comm *comm)
{
    const int rank = wb_comm_rank(comm), nranks = wb_comm_nranks(comm);
    if (rank == 0)
        printf("%d %s ranks, route %s, engine %s\n", nranks,
               wb_comm_device(comm) == WB_DEVICE_CPU ? "CPU" : "GPU",
               wb_comm_route(comm, nranks - 1) == WB_ROUTE_MAPPED ? "mapped" : "queued",
               wb_comm_engine(comm));

    layer l = {wb_comm_ctx(comm), NULL, NULL, 0, 0};
    check_call(wb_alloc(comm, (size_t)nranks * sizeof(mailbox), &l.mailboxes));
    check_call(wb_alloc(comm, sizeof(batch), &l.io));
    batch host = {{{{0}, {0}, {0}}}, {{0}}};
#ifdef __CUDACC__
    if (wb_comm_device(comm) != WB_DEVICE_CPU) { /* loading a kernel waits for spinning ones */
        cudaFuncAttributes loaded;
        check_cuda(cudaSetDevice(wb_comm_device(comm)));
        check_cuda(cudaFuncGetAttributes(&loaded, exchange_kernel));
        check_cuda(cudaFuncGetAttributes(&loaded, combine_kernel));
        check_cuda(cudaMemcpyAsync(wb_buffer_ptr(comm, l.io), &host, sizeof host, cudaMemcpyDefault,
                                   cudaStreamPerThread)); /* makes the stream */
        check_cuda(cudaStreamSynchronize(cudaStreamPerThread));
    }
#endif
    check_call(wb_comm_barrier(comm));

    uint64_t seed = (uint64_t)rank;
    for (l.round = 1; l.round <= ROUNDS; l.round++) {
        l.tokens = (rank + (int)l.round) % 5 * MAX_TOKENS / 4; /* from none to all */
        for (int t = 0; t < l.tokens; t++)
            make_token(&host.in[t], nranks * LOCAL_EXPERTS, &seed);
        run(comm, l, &host);
        for (int t = 0; t < l.tokens; t++)
            check_token(&host.in[t], host.out[t]);
    }
    check_call(wb_comm_barrier(comm)); /* every rank's kernels have ended */
    check_call(wb_free(comm, l.io));
    check_call(wb_free(comm, l.mailboxes));
    wb_comm_destroy(comm);
    if (rank == 0)
        printf("Every sum of %d rounds was right.\n", ROUNDS);
}

static void *run_thread(void *options)
{
    run_rank(join((wb_options *)options));
    return NULL;
}

int main(void)
{
    /* Before CUDA starts, so that no thread's launch is held up by another's waiting kernel. */
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    wb_options alone = WB_OPTIONS_INIT, options[THREAD_RANKS];
    wb_comm *comm = join(&alone);
    if (wb_comm_nranks(comm) > 1) { /* a launcher started several of us */
        run_rank(comm);
        return 0;
    }
    wb_comm_destroy(comm);

    wb_id id;
    pthread_t threads[THREAD_RANKS];
    setenv("WB_IFNAME", "lo", 0);
    check_call(wb_id_create(&id));
    for (int rank = 0; rank < THREAD_RANKS; rank++) {
        options[rank] = alone;
        options[rank].id = &id;
        options[rank].nranks = THREAD_RANKS;
        options[rank].rank = rank;
        check(!pthread_create(&threads[rank], NULL, run_thread, &options[rank]),
              "cannot start a thread");
    }
    for (int rank = 0; rank < THREAD_RANKS; rank++)
        pthread_join(threads[rank], NULL);
    return 0;
}
