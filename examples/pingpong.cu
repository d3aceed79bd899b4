/* Two ranks bounce a message with put-and-signal, and check every payload.
 *
 *   pingpong                       two ranks as threads
 *   warpbell run -n 2 pingpong     a rank a process (add --mps if they share a GPU)
 *   mpirun -n 2 pingpong           the same, as under torchrun or srun
 *
 * One source serves GPU ranks and CPU ranks: compile it with nvcc, or as C with `cc -x c`. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <warpbell.h>
#include <warpbell/device.h>

#define MAX_BYTES ((size_t)4 << 20)

/* The buffer: a signal, a flag for wrong data, then the message to send and the one received. */
#define SIGNAL 0
#define WRONG WB_SIGNAL_BYTES
#define OUTBOX 4096
#define INBOX (OUTBOX + MAX_BYTES)

typedef struct ping_pong {
    wb_ctx ctx;
    wb_buffer buffer;
    size_t bytes;
    uint64_t first, count; /* rounds */
} ping_pong;

WB_DEVICE_FN uint64_t payload(uint64_t round, int sender, size_t word)
{
    return (round * 2 + (uint64_t)sender) * 0x9e3779b97f4a7c15u + word;
}

/* One block plays; on a CPU rank that is one thread. After a failure wb_comm_status says why. */
WB_DEVICE_FN void play(ping_pong game, size_t thread, size_t threads)
{
    const int rank = wb_rank(game.ctx), peer = rank ^ 1;
    const wb_link link = wb_link_to(game.ctx, peer, 0);
    const wb_ref signal = wb_at(game.buffer, SIGNAL);
    const wb_ref outbox = wb_at(game.buffer, OUTBOX), inbox = wb_at(game.buffer, INBOX);
    uint64_t *out = (uint64_t *)wb_local(outbox), *in = (uint64_t *)wb_local(inbox);

    for (uint64_t round = game.first; round < game.first + game.count; round++)
        for (int sender = rank & ~1; sender <= (rank | 1); sender++) {
            if (sender == rank) { /* the peer's last answer has freed the outbox */
                for (size_t word = thread; word < game.bytes / 8; word += threads)
                    out[word] = payload(round, sender, word);
                if (wb_put_signal(link, inbox, outbox, game.bytes, signal, WB_SET, round, WB_BLOCK))
                    return;
            } else {
                if (wb_wait(link, signal, round, NULL, WB_BLOCK))
                    return;
                for (size_t word = thread; word < game.bytes / 8; word += threads)
                    if (in[word] != payload(round, sender, word))
                        *(uint64_t *)wb_local(wb_at(game.buffer, WRONG)) = 1;
            }
        }
    wb_flush(link, WB_BLOCK);
}

#ifdef __CUDACC__
static __global__ void __launch_bounds__(512) play_kernel(ping_pong game)
{
    play(game, threadIdx.x, blockDim.x);
}
#endif

static void check(bool ok, const char *why)
{
    if (!ok) {
        fprintf(stderr, "pingpong: %s\n", why);
        _Exit(1);
    }
}

static void check_call(wb_status status)
{
    check(status == WB_OK, wb_last_error());
}

/* Returns the seconds that the rounds took. */
static double run(wb_comm *comm, ping_pong game)
{
    struct timespec start, end;
    const uint64_t *wrong_word = (uint64_t *)((char *)wb_buffer_ptr(comm, game.buffer) + WRONG);
    uint64_t wrong = 0;
    check_call(wb_comm_barrier(comm));
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (wb_comm_device(comm) == WB_DEVICE_CPU) {
        play(game, 0, 1);
        wrong = *wrong_word;
    } else {
#ifdef __CUDACC__
        cudaSetDevice(wb_comm_device(comm));
        play_kernel<<<1, game.bytes <= 1024 ? 32 : 512, 0, cudaStreamPerThread>>>(game);
        cudaStreamSynchronize(cudaStreamPerThread);
        cudaMemcpyAsync(&wrong, wrong_word, sizeof wrong, cudaMemcpyDefault, cudaStreamPerThread);
        cudaStreamSynchronize(cudaStreamPerThread);
        check(cudaPeekAtLastError() == cudaSuccess, cudaGetErrorString(cudaPeekAtLastError()));
#endif
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    check_call(wb_comm_status(comm));
    check(!wrong, "a payload arrived damaged");
    return (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) * 1e-9;
}

static wb_comm *join(wb_options *options)
{
#ifdef __CUDACC__
    if (options->id) /* as threads, both ranks take the first GPU: that works on every host */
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
    check(wb_comm_nranks(comm) % 2 == 0, "ranks play in pairs: start an even number");
    const bool prints = wb_comm_rank(comm) == 0;
    if (prints)
        printf("%s ranks, route %s, engine %s\n%10s %16s\n",
               wb_comm_device(comm) == WB_DEVICE_CPU ? "CPU" : "GPU",
               wb_comm_route(comm, 1) == WB_ROUTE_MAPPED ? "mapped" : "queued",
               wb_comm_engine(comm), "bytes", "round trip, us");

    ping_pong game = {wb_comm_ctx(comm), NULL, 0, 1, 0};
    check_call(wb_alloc(comm, INBOX + MAX_BYTES, &game.buffer));
    run(comm, game); /* no rounds: loading a kernel must not wait for the peer's spinning one */
    static const size_t sizes[] = {8, 64, 1024, 7168, 65536, 1 << 20, MAX_BYTES};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++, game.first += game.count) {
        game.bytes = sizes[i];
        game.count = game.bytes <= 65536 ? 500 : 20;
        const double seconds = run(comm, game);
        if (prints)
            printf("%10zu %16.2f\n", game.bytes, seconds * 1e6 / (double)game.count);
    }
    check_call(wb_free(comm, game.buffer));
    wb_comm_destroy(comm);
    if (prints)
        printf("Every payload was right. Times include writing and checking it.\n");
}

static void *run_thread(void *options)
{
    run_rank(join((wb_options *)options));
    return NULL;
}

int main(void)
{
    /* Before CUDA starts, so that no thread's launch is held up by the other's waiting kernel. */
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    wb_options first = WB_OPTIONS_INIT;
    wb_comm *comm = join(&first);
    if (wb_comm_nranks(comm) > 1) { /* a launcher started several of us */
        run_rank(comm);
        return 0;
    }
    wb_comm_destroy(comm);

    wb_id id;
    setenv("WB_IFNAME", "lo", 0);
    check_call(wb_id_create(&id));
    first.id = &id;
    first.nranks = 2;
    first.rank = 0;
    wb_options second = first;
    second.rank = 1;
    pthread_t thread;
    check(pthread_create(&thread, NULL, run_thread, &second) == 0, "cannot start a thread");
    run_thread(&first);
    return pthread_join(thread, NULL);
}
