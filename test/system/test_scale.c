/* Many CPU ranks on one host, under the usual limit on descriptors. Times are only printed. */
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "support/cmocka_all.h"
#include "support/crashes.h"
#include "support/resources.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZED
#endif
#endif
#if defined(SANITIZED) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { RANKS = 64 };
#else
enum { RANKS = 256 };
#endif

enum { DESCRIPTORS = 1024, HANG_SECONDS = 240 };

typedef struct shared_state {
    atomic_bool has_id, has_failure;
    wb_id id;
    char failure[WB_ERROR_BYTES + 32];
    int64_t created_at[RANKS], allocated_at[RANKS];
} shared_state;

static wb_status live(shared_state *shared, int rank, wb_comm **comm)
{
    const struct rlimit files = {DESCRIPTORS, DESCRIPTORS}; /* hard, so that nothing can raise it */
    if (setrlimit(RLIMIT_NOFILE, &files))
        return wb_fail_errno(errno, "setrlimit");
    if (rank == 0) {
        WB_TRY(wb_id_create(&shared->id));
        shared->has_id = true;
    }
    while (!shared->has_id && !shared->has_failure)
        wb_sleep_us(1000);

    wb_options options = WB_OPTIONS_INIT;
    options.rank = rank;
    options.nranks = RANKS;
    options.device = WB_DEVICE_CPU;
    options.id = &shared->id;
    WB_TRY(wb_comm_create(&options, comm));
    shared->created_at[rank] = wb_now_ms();
    wb_buffer buffer;
    WB_TRY(wb_alloc(*comm, 4096, &buffer));
    shared->allocated_at[rank] = wb_now_ms();
    return wb_comm_barrier(*comm);
}

static void run_rank(shared_state *shared, int rank)
{
    crashes_report();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    wb_comm *comm = NULL;
    const wb_status status = live(shared, rank, &comm);
    if (status != WB_OK && !atomic_exchange(&shared->has_failure, true))
        snprintf(shared->failure, sizeof shared->failure, "rank %d: %s", rank, wb_last_error());
    wb_comm_destroy(comm);
    exit(status != WB_OK);
}

static double seconds_until_last(int64_t start, const int64_t times[RANKS])
{
    int64_t last = start;
    for (int rank = 0; rank < RANKS; rank++)
        last = times[rank] > last ? times[rank] : last;
    return (double)(last - start) / 1000;
}

static void many_ranks_start_within_the_usual_limit_on_descriptors(void **state)
{
    (void)state;
    shared_state *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    setenv("WB_IFNAME", "lo", 1);
    alarm(HANG_SECONDS);
    fflush(NULL);
    const int64_t start = wb_now_ms();
    for (int rank = 0; rank < RANKS; rank++) {
        const pid_t child = fork();
        assert_true(child >= 0);
        if (child == 0)
            run_rank(shared, rank);
    }
    int succeeded = 0;
    for (int status; wait(&status) > 0;)
        succeeded += status == 0;
    alarm(0);
    assert_string_equal(shared->failure, "");
    assert_int_equal(succeeded, RANKS);
    print_message(
        "%d ranks, from the first fork: created by %.2f s, allocated by %.2f s, ended by %.2f s\n",
        RANKS, seconds_until_last(start, shared->created_at),
        seconds_until_last(start, shared->allocated_at), (double)(wb_now_ms() - start) / 1000);
    munmap(shared, sizeof *shared);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(many_ranks_start_within_the_usual_limit_on_descriptors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
