/* One job serves MoE batches while its ranks are killed at random instants and replaced. Some are
 * killed in a regroup, or on their way in. One rank is spared, and watches what its process holds.
 * Each of a world's ranks starts the lives of one rank of the job, one after another: as child
 * processes, or on the model adapter in its own thread, where an abort stands in for the kill.
 *
 * test_elastic [KILLS [SEED [TEST]]]. The seed fixes whom the reaper picks and when, but not the
 * races. */
#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "moe/moe_inputs.h"
#include "support/resources.h"
#include "support/seeded_runs.h"
#include "support/worlds.h"

enum { RANKS = 4, EXPERTS = 8, TOP_K = 3, HIDDEN = 64, SMALL = 20, LARGE = 60 };
enum { MOST_ROWS = RANKS * LARGE * TOP_K, HANDLE_BYTES = 1 << 16 };
enum { DESCRIPTORS, THREADS, SHARED_BYTES, HEAP_BYTES, ADAPTER_OBJECTS, HOLDINGS };
enum { HEAP_SLACK = 16384, HANG_SECONDS = 240 };

typedef struct seat {
    atomic_int lives, invited; /* the life that runs, and the last that has an invitation */
    atomic_int doomed;         /* the life that is to be killed */
    atomic_int whole_batches;  /* that it has served with all ranks there */
    wb_id invitation;
} seat;

/* Shared with the ranks. */
typedef struct job {
    int spared;
    wb_id id; /* rank 0's first life makes it */
    atomic_bool has_id, is_over;
    seat seats[RANKS];
    _Atomic uint64_t kills, kills_of_rank_0, refusals, right_tokens, failed_tokens;
    size_t early[HOLDINGS], late[HOLDINGS]; /* the least in the first and the last third */
} job;

typedef struct life {
    _Alignas(128) char handle[HANDLE_BYTES];
    world_rank *rank;
    job *job;
    int number;
    wb_moe *moe;
    uint64_t random;
    wb_id given[RANKS]; /* the last invitation for each seat */
    int given_to[RANKS];
    atomic_bool has_ended;
    _Alignas(16) uint16_t x[LARGE][HIDDEN], rows[MOST_ROWS][HIDDEN], out[LARGE][HIDDEN];
    int64_t ids[LARGE][TOP_K];
} life;

static seeded_runs runs = {.count = 12, .first_seed = 1};

static uint16_t narrow(float value)
{
    return (uint16_t)((float_bits){.real = value}.bits >> 16);
}

/* Expert e adds e, and all sums are exact in BF16. Returns how many tokens are NaN. */
static int check_sums(const life *self, int tokens)
{
    int failed = 0;
    for (int token = 0; token < tokens; token++) {
        const bool has_failed = isnan(widen(self->out[token][0]));
        const int64_t *ids = self->ids[token];
        for (int i = 0; i < HIDDEN; i++)
            expect(has_failed
                       ? isnan(widen(self->out[token][i]))
                       : widen(self->out[token][i]) ==
                             TOP_K * widen(self->x[token][i]) + (float)(ids[0] + ids[1] + ids[2]));
        failed += has_failed;
    }
    self->job->right_tokens += (uint64_t)(tokens - failed);
    self->job->failed_tokens += (uint64_t)failed;
    return failed;
}

/* Returns whether nothing failed. */
static bool serve_batch(life *self, int step)
{
    const int tokens = step % 2 ? LARGE : SMALL, local = EXPERTS / RANKS;
    for (int token = 0; token < tokens; token++) {
        for (int i = 0; i < HIDDEN; i++)
            self->x[token][i] = narrow((float)draw(&self->random, 60));
        for (int k = 0; k < TOP_K; k++)
            self->ids[token][k] = (int64_t)draw(&self->random, EXPERTS);
    }
    int32_t counts[EXPERTS / RANKS];
    const wb_moe_shape shape = {tokens, .layout = WB_MOE_BY_EXPERT, .capacity = MOST_ROWS};
    const wb_moe_dispatch_args dispatch = {sizeof dispatch,        tokens,
                                           .x = self->x,           .topk_idx = self->ids[0],
                                           .handle = self->handle, .handle_bytes = HANDLE_BYTES,
                                           .recv_x = self->rows,   .recv_count = counts,
                                           .shape = shape};
    const wb_moe_combine_args combine = {sizeof combine,
                                         tokens,
                                         .x = self->rows,
                                         .handle = self->handle,
                                         .out = self->out,
                                         .shape = shape,
                                         .sum = step % 3 ? WB_MOE_EARLY : WB_MOE_PLAIN};
    expect_ok(wb_moe_dispatch(self->moe, &dispatch, WB_MOE_BOTH, NULL));
    for (int expert = 0, row = 0; expert < local; expert++)
        for (const int end = row + counts[expert]; row < end; row++)
            for (int i = 0; i < HIDDEN; i++)
                self->rows[row][i] =
                    narrow(widen(self->rows[row][i]) + (float)(self->rank->rank * local + expert));
    expect_ok(wb_moe_combine(self->moe, &combine, WB_MOE_BOTH, NULL));
    const wb_status status = wb_moe_status(self->moe, NULL);
    expect(check_sums(self, tokens) == 0 || status != WB_OK);
    return status == WB_OK;
}

static bool is_lowest(const world_rank *rank)
{
    int lowest = 0;
    while (wb_comm_route(rank->comm, lowest) == WB_ROUTE_NONE)
        lowest++;
    return lowest == rank->rank;
}

/* An invitation for a life that has ended would be waited for. */
static void renew_invitations(life *self)
{
    wb_comm *comm = self->rank->comm;
    for (int rank = 0; rank < RANKS; rank++) {
        seat *its = &self->job->seats[rank];
        const int waiting = its->lives;
        if (self->given_to[rank] != waiting)
            expect_ok(wb_comm_uninvite(comm, &self->given[rank]));
        if (!is_lowest(self->rank) || wb_comm_route(comm, rank) != WB_ROUTE_NONE ||
            its->invited == waiting)
            continue;
        expect_ok(wb_comm_invite(comm, &self->given[rank]));
        its->invitation = self->given[rank];
        its->invited = self->given_to[rank] = waiting;
    }
}

/* The kernel may merge neighbouring mappings of one file, so their number would vary. */
static size_t count_shared_bytes(void)
{
    size_t bytes = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512], *dash; maps && fgets(line, sizeof line, maps);) {
        const size_t start = strtoul(line, &dash, 16);
        if (strstr(line, "memfd:"))
            bytes += strtoul(dash + 1, NULL, 16) - start;
    }
    expect(maps && fclose(maps) == 0);
    return bytes;
}

static void weigh_holdings(const life *self)
{
    const struct mallinfo2 heap = mallinfo2();
    const size_t now[HOLDINGS] = {
        (size_t)count_entries("/proc/self/fd"), (size_t)count_entries("/proc/self/task"),
        count_shared_bytes(), heap.uordblks + heap.hblkhd,
        self->rank->setup->model ? model_read_counters(-1).live_objects : 0};
    /* Where ranks are threads, one that is going would lower the process's figures. */
    for (int rank = 0; rank < RANKS; rank++)
        if (self->job->seats[rank].doomed == self->job->seats[rank].lives ||
            !wb_comm_alive(self->rank->comm, rank))
            return;
    const uint64_t third = self->job->kills * 3 / runs.count;
    size_t *least = third ? self->job->late : self->job->early;
    for (int i = 0; i < HOLDINGS && third != 1 && self->job->kills > 1; i++)
        least[i] = least[i] && least[i] < now[i] ? least[i] : now[i];
}

/* Returns when the job is over, or this rank is out of it. */
static void serve(life *self)
{
    wb_comm *comm = self->rank->comm;
    for (int step = 0;; step++) {
        const int epoch = wb_comm_epoch(comm);
        int64_t started_ms = 0;
        expect(world_keep_waiting(&started_ms)); /* false once another rank has failed */
        if (serve_batch(self, step)) {
            if (self->rank->rank == self->job->spared)
                weigh_holdings(self);
            self->job->seats[self->rank->rank].whole_batches++;
        }
        renew_invitations(self);
        const int mine[2] = {wb_comm_applicants(comm), self->job->is_over};
        int all[RANKS][2] = {{0}}, newcomers = 0;
        const bool all_live = wb_comm_allgather(comm, mine, all, sizeof mine) == WB_OK;
        for (int rank = 0; all_live && rank < RANKS; rank++) {
            newcomers += all[rank][0];
            if (all[rank][1])
                return;
        }
        if (all_live && !newcomers)
            continue;
        const wb_status regrouped = wb_comm_regroup(comm, newcomers);
        expect(regrouped != WB_ERR_MISMATCH);
        self->job->refusals += regrouped != WB_OK;
        if (wb_comm_epoch(comm) == epoch)
            return;
        step = -1;
    }
}

static void *await_doom(void *arg)
{
    life *self = arg;
    for (; !self->has_ended; wb_sleep_us(100))
        if (self->job->seats[self->rank->rank].doomed == self->number) {
            if (self->rank->setup->processes)
                raise(SIGKILL);
            wb_comm_abort(self->rank->comm);
            break;
        }
    return NULL;
}

/* On a rank that has aborted, any call may fail. */
static void live(life *self)
{
    world_rank *rank = self->rank;
    seat *own = &self->job->seats[rank->rank];
    const wb_moe_config config = {
        sizeof config, EXPERTS, TOP_K, HIDDEN, LARGE, .small_tokens = SMALL, .ring_bytes = 30000};
    if (!self->number && rank->rank == 0) {
        expect_ok(wb_id_create(&self->job->id));
        self->job->has_id = true;
    }
    expect_eventually(self->job->has_id);
    const wb_id id = self->number ? own->invitation : self->job->id;
    wb_options options = rank->options;
    options.id = &id;
    expect_ok(wb_comm_create(&options, &rank->comm));
    expect_ok(wb_moe_create(rank->comm, &config, &self->moe));
    pthread_t reaper;
    expect(pthread_create(&reaper, NULL, await_doom, self) == 0);
    /* A door that is closed already is dialled until the deadline. */
    expect_ok(wb_comm_set_timeouts(rank->comm, self->number ? 3000 : 0, 0));
    if (!self->number || wb_comm_regroup(rank->comm, 1) == WB_OK) {
        expect_ok(wb_comm_set_timeouts(rank->comm, options.timeout_ms, 0));
        serve(self);
        expect(self->job->is_over || own->doomed == self->number);
    }
    self->has_ended = true;
    pthread_join(reaper, NULL);
    wb_moe_abandon(self->moe);
    wb_comm_destroy(rank->comm);
    rank->comm = NULL;
}

static void run_lives(world_rank *rank, job *shared)
{
    static life lives[RANKS];
    life *self = &lives[rank->rank];
    for (seat *own = &shared->seats[rank->rank]; !shared->is_over; own->lives++) {
        *self = (life){.rank = rank,
                       .job = shared,
                       .number = own->lives,
                       .random = (uint64_t)own->lives * RANKS + (uint64_t)rank->rank};
        int status = 0;
        expect_eventually(own->invited == self->number);
        const pid_t child = rank->setup->processes ? fork() : -1;
        if (child == 0)
            prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (child <= 0)
            live(self);
        if (child == 0)
            exit(0);
        expect(child < 0 || waitpid(child, &status, 0) == child);
        expect(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    }
}

static void doom_one(job *shared, uint64_t *random, uint64_t within_us)
{
    const int rank = (shared->spared + 1 + (int)draw(random, RANKS - 1)) % RANKS;
    seat *its = &shared->seats[rank];
    wb_sleep_us((long)draw(random, within_us));
    const int running = its->lives;
    if (atomic_exchange(&its->doomed, running) != running) {
        shared->kills++;
        shared->kills_of_rank_0 += rank == 0;
    }
}

static bool all_doomed_are_gone(const job *shared)
{
    for (int rank = 0; rank < RANKS; rank++)
        if (shared->seats[rank].doomed == shared->seats[rank].lives)
            return false;
    return true;
}

static void await_whole_batches(job *shared)
{
    expect_eventually(all_doomed_are_gone(shared));
    for (int rank = 0; rank < RANKS; rank++)
        shared->seats[rank].whole_batches = 0;
    for (int rank = 0; rank < RANKS; rank++)
        expect_eventually(shared->seats[rank].whole_batches > 3);
}

/* A second kill aims at the time that the last recovery took. */
static void reap(job *shared)
{
    uint64_t random = runs.first_seed;
    int64_t recovery_us = 10000;
    await_whole_batches(shared);
    while (shared->kills < runs.count) {
        alarm(HANG_SECONDS); /* a world's own would end a long run */
        doom_one(shared, &random, 3000);
        const int64_t began_us = wb_now_us();
        const bool strikes_again = draw(&random, 2);
        if (strikes_again)
            doom_one(shared, &random, (uint64_t)recovery_us);
        await_whole_batches(shared);
        recovery_us = strikes_again ? recovery_us : wb_now_us() - began_us;
    }
    shared->is_over = true;
}

static void take_a_seat_or_reap(world_rank *rank)
{
    rank->options.nranks = RANKS;
    expect_ok(wb_id_destroy(rank->options.id));
    if (rank->rank < RANKS)
        run_lives(rank, rank->setup->arg);
    else
        reap(rank->setup->arg);
}

static void assert_job_outlives_its_ranks(world setup)
{
    static const char *const names[HOLDINGS] = {"descriptors", "threads", "shared bytes",
                                                "bytes of heap", "objects in the adapter"};
    job *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared->spared = 1 + (int)(runs.first_seed % (RANKS - 1));
    for (int rank = 0; rank < RANKS; rank++)
        shared->seats[rank].doomed = -1;
    setup.nranks = RANKS + 1;
    setup.bare = true;
    setup.arg = shared;
    setup.settings[0] = "WB_LOG=none";
    assert_world(setup, take_a_seat_or_reap);
    print_message("             %" PRIu64 " kills, %" PRIu64 " of rank 0; %" PRIu64
                  " regroups returned an error; %" PRIu64 " tokens right, %" PRIu64 " NaN\n",
                  shared->kills, shared->kills_of_rank_0, shared->refusals, shared->right_tokens,
                  shared->failed_tokens);
    assert_true(shared->kills_of_rank_0 && shared->failed_tokens && shared->early[DESCRIPTORS]);
    for (int i = 0; i < HOLDINGS; i++) {
        print_message("             %s: %zu early, %zu late\n", names[i], shared->early[i],
                      shared->late[i]);
        assert_true(shared->late[i] <= shared->early[i] + (i == HEAP_BYTES ? HEAP_SLACK : 0));
    }
    munmap(shared, sizeof *shared);
}

static void mapped_ranks_come_and_go(void **state)
{
    (void)state;
    assert_job_outlives_its_ranks((world){.processes = true});
}

static void ranks_on_the_model_adapter_come_and_go(void **state)
{
    (void)state;
    static const model_config model = {.adapters = RANKS, .seed = 6, .sources_may_change = true};
    assert_job_outlives_its_ranks((world){.engine = "mlx5", .hosts = "aabbc", .model = &model});
}

static void ranks_on_fabric_come_and_go(void **state)
{
    (void)state;
    skip_unless_libfabric();
    assert_job_outlives_its_ranks((world){.processes = true, .engine = "fabric"});
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mapped_ranks_come_and_go),
        cmocka_unit_test(ranks_on_the_model_adapter_come_and_go),
        cmocka_unit_test(ranks_on_fabric_come_and_go),
    };
    /* malloc counts its arenas, and the free blocks in its threads' caches, as in use. */
    if (!getenv("GLIBC_TUNABLES") &&
        setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1", 1) == 0)
        execv("/proc/self/exe", argv);
    if (argc > 3)
        cmocka_set_test_filter(argv[--argc]);
    return read_seeded_runs(argc, argv, &runs) ? cmocka_run_group_tests(tests, NULL, NULL) : 2;
}
