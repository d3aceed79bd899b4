#include "support/worlds.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

model_counters assert_world(world setup, void (*rank_main)(world_rank *rank))
{
    const world_outcome outcome = world_run(&setup, rank_main);
    if (*outcome.failure)
        fail_msg("%s", outcome.failure);
    return outcome.counters;
}

void assert_world_on_gpu(world setup, void (*rank_main)(world_rank *rank))
{
    if (!world_has_gpu()) {
        print_message("             on the GPU: skipped, there is none\n");
        return;
    }
    const char *as_processes = getenv("TEST_GPU_PROCESSES"); /* for compute-sanitizer */
    if (as_processes && strcmp(as_processes, "1") == 0 && setup.nranks > 1 && !setup.processes) {
        if (setup.model) {
            print_message("             on the GPU: skipped, the model adapter needs threads\n");
            return;
        }
        setup.processes = true;
    }
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        setup.gpu = true;
        const world_outcome outcome = world_run(&setup, rank_main);
        printf("             on the GPU: %s\n", *outcome.failure ? outcome.failure : "passed");
        fflush(NULL);
        _exit(*outcome.failure != 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
}

void assert_world_everywhere(world setup, void (*rank_main)(world_rank *rank))
{
    assert_world(setup, rank_main);
    assert_world_on_gpu(setup, rank_main);
}

void skip_unless_gpu(void)
{
    if (world_has_gpu())
        return;
    print_message("This test needs a GPU and a build with CUDA.\n");
    skip();
}

void skip_unless_libfabric(void)
{
    if (HAS_LIBFABRIC)
        return;
    print_message("This test needs a build with libfabric's headers.\n");
    skip();
}
