#include "memory/loan.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

typedef struct loan_entry {
    struct loan_entry *next;
    wb_loan loan;
    uintptr_t start, end;
    int fd;
    bool recalled, far_peers;
} loan_entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static loan_entry *loans;
static wb_loan last_loan;

static void forget(loan_entry **link)
{
    loan_entry *ended = *link;
    *link = ended->next;
    if (ended->fd >= 0)
        close(ended->fd);
    free(ended);
}

/* Whether a peer that held a lease is still exiting, and so may have kernels running. A dying
 * process loses its address space, and with it the lease, before its files are closed. Only then
 * does the GPU's driver stop its kernels. */
static bool has_dying_holder(int fd)
{
    pid_t holders[256];
    ssize_t bytes;
    for (off_t at = 0; (bytes = pread(fd, holders, sizeof holders, at)) > 0; at += bytes)
        for (size_t i = 0; i < (size_t)bytes / sizeof *holders; i++)
            if (holders[i] && wb_is_exiting(holders[i]))
                return true;
    return false;
}

/* Sealing succeeds only when no lease is left. It also refuses a peer that comes for its lease
 * later. */
static bool has_ended(const loan_entry *entry)
{
    return entry->recalled && !entry->far_peers &&
           (entry->fd < 0 ||
            (fcntl(entry->fd, F_ADD_SEALS, F_SEAL_WRITE) == 0 && !has_dying_holder(entry->fd)));
}

static void forget_ended(void)
{
    for (loan_entry **link = &loans; *link;)
        if (has_ended(*link))
            forget(link);
        else
            link = &(*link)->next;
}

static loan_entry *find(wb_loan loan)
{
    loan_entry *entry = loans;
    while (entry && entry->loan != loan)
        entry = entry->next;
    return entry;
}

static wb_status make_lease_file(int ranks, int *fd)
{
    *fd = memfd_create("wb-lease", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0)
        return wb_fail_errno(errno, "cannot register the memory");
    const sigset_t held = wb_hold_write_signals();
    const int error = ftruncate(*fd, ranks * (off_t)sizeof(pid_t)) ? errno : 0;
    wb_discard_write_signals(&held);
    if (!error)
        return WB_OK;
    close(*fd);
    return wb_fail_errno(error, "cannot register the memory");
}

wb_status wb_loan_open(const char *ptr, size_t bytes, int leases, bool far_peers, int *fd,
                       wb_loan *loan)
{
    loan_entry *made = malloc(sizeof *made);
    if (!made)
        return wb_fail_nomem("the list of registered memory");
    *fd = -1;
    const wb_status status = leases ? make_lease_file(leases, fd) : WB_OK;
    if (status != WB_OK) {
        free(made);
        return status;
    }
    pthread_mutex_lock(&lock);
    *loan = ++last_loan;
    *made =
        (loan_entry){loans, *loan, (uintptr_t)ptr, (uintptr_t)ptr + bytes, *fd, false, far_peers};
    loans = made;
    pthread_mutex_unlock(&lock);
    return WB_OK;
}

void wb_loan_clear_far_peers(wb_loan loan)
{
    pthread_mutex_lock(&lock);
    loan_entry *entry = find(loan);
    if (entry)
        entry->far_peers = false;
    pthread_mutex_unlock(&lock);
}

void wb_loan_recall(wb_loan loan)
{
    pthread_mutex_lock(&lock);
    loan_entry *entry = find(loan);
    if (entry)
        entry->recalled = true;
    forget_ended();
    pthread_mutex_unlock(&lock);
}

/* The other calls find the newest entry of a number first. */
void wb_loan_inherit(wb_loan loan, wb_loan earlier)
{
    pthread_mutex_lock(&lock);
    for (loan_entry *entry = loans; entry; entry = entry->next)
        if (entry->loan == earlier)
            entry->loan = loan;
    pthread_mutex_unlock(&lock);
}

bool wb_loan_is_out(wb_loan loan)
{
    pthread_mutex_lock(&lock);
    forget_ended();
    const bool out = find(loan) != NULL;
    pthread_mutex_unlock(&lock);
    return out;
}

/* Holds the lock so that no fork comes between mmap and madvise, and inherits the lease. */
wb_status wb_lease_take(int fd, int number, void **lease)
{
    const size_t at = (size_t)number * sizeof(pid_t), within = at % (size_t)getpagesize();
    pthread_mutex_lock(&lock);
    char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)(at - within));
    const int error = errno;
    if (page != MAP_FAILED)
        madvise(page, 1, MADV_DONTFORK);
    pthread_mutex_unlock(&lock);
    if (page == MAP_FAILED)
        return wb_fail_errno(error, "cannot take a lease on it");
    *lease = page + within;
    *(pid_t *)*lease = getpid();
    return WB_OK;
}

/* If the owner is a rank of this process, the lock orders this rank's last writes before the
 * owner's reuse of the memory. */
void wb_lease_drop(void *lease)
{
    if (!lease)
        return;
    pthread_mutex_lock(&lock);
    *(pid_t *)lease = 0;
    munmap((char *)lease - (uintptr_t)lease % (size_t)getpagesize(), 1);
    forget_ended();
    pthread_mutex_unlock(&lock);
}

void wb_loans_before_fork(void)
{
    pthread_mutex_lock(&lock);
}

void wb_loans_after_fork(bool in_child)
{
    while (in_child && loans)
        forget(&loans);
    pthread_mutex_unlock(&lock);
}

static wb_status check_range(const void *ptr, size_t bytes)
{
    const uintptr_t start = (uintptr_t)ptr;
    wb_status status = WB_OK;
    pthread_mutex_lock(&lock);
    forget_ended();
    for (const loan_entry *entry = loans; entry && status != WB_ERR_ARG; entry = entry->next)
        if (start < entry->end && (entry->start <= start || entry->start - start < bytes))
            status = entry->recalled ? WB_ERR_TIMEOUT : WB_ERR_ARG;
    pthread_mutex_unlock(&lock);
    return status;
}

wb_status wb_reclaim(const void *ptr, size_t bytes, int timeout_ms)
{
    if (!ptr || !bytes || timeout_ms < 0)
        return wb_fail(WB_ERR_ARG, "wb_reclaim: needs memory, its size and a timeout of 0 or more");
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    wb_status status;
    while ((status = check_range(ptr, bytes)) == WB_ERR_TIMEOUT && wb_now_ms() < deadline_ms)
        wb_sleep_us(1000);
    if (status == WB_OK)
        return WB_OK;
    return wb_fail(status, "wb_reclaim: the memory at %p is still %s", ptr,
                   status == WB_ERR_ARG ? "registered" : "mapped by another rank");
}
