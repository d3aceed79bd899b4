/* Fork handlers. A child must not act for its parent in the job, so its copies of the communicators
 * are marked as inherited, and the public calls refuse them. */
#include "comm/comm.h"
#include "memory/loan.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static wb_comm *started;

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    wb_loans_before_fork();
    wb_cpu_memory_before_fork();
}

static void after_fork(bool in_child)
{
    wb_cpu_memory_after_fork(in_child);
    wb_loans_after_fork(in_child);
    pthread_mutex_unlock(&lock);
}

static void in_parent(void)
{
    after_fork(false);
}

static void in_child(void)
{
    after_fork(true);
    wb_memory_forget_all();
    for (wb_comm *comm = started; comm; comm = comm->next) {
        /* By now the child has a private copy of a CPU rank's context. Abort that copy, so that
         * device calls in the child fail instead of seeming to work. */
        if (!comm->inherited && !wb_platform_is_gpu(&comm->job.platform))
            wb_context_abort(&comm->context);
        comm->inherited = true;
    }
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}

void wb_fork_guard(wb_comm *comm)
{
    pthread_mutex_lock(&lock);
    comm->next = started;
    started = comm;
    pthread_mutex_unlock(&lock);
}

void wb_fork_unguard(wb_comm *comm)
{
    pthread_mutex_lock(&lock);
    wb_comm **link = &started;
    while (*link != comm)
        link = &(*link)->next;
    *link = comm->next;
    pthread_mutex_unlock(&lock);
}
