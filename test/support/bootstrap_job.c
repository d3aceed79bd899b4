#include "bootstrap_job.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bootstrap/internal.h"
#include "cmocka_all.h"

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int job_reserve_port(int *port)
{
    struct sockaddr_in address = loopback(0);
    socklen_t bytes = sizeof address;
    const int on = 1, fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, bytes), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &bytes), 0);
    *port = ntohs(address.sin_port);
    return fd;
}

int job_connect(int port)
{
    const struct sockaddr_in address = loopback(port);
    for (const int64_t until = wb_now_ms() + JOB_PATIENCE_MS; wb_now_ms() < until;) {
        const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(fd, (const struct sockaddr *)&address, sizeof address) == 0)
            return fd;
        close(fd);
        wb_sleep_us(500);
    }
    return -1;
}

bool job_prove(int fd, const wb_secret *secret, int listener)
{
    struct {
        uint64_t step, listener;
        wb_secret caller_nonce, listener_nonce;
    } transcript = {.step = WB_FRAME_HELLO, .listener = (uint64_t)listener};
    struct {
        wb_frame_header header;
        wb_handshake_step step;
    } frame = {{.type = WB_FRAME_HELLO, .bytes = sizeof frame.step},
               {.mac = wb_secret_mac(secret, sizeof *secret, &transcript, sizeof transcript)}};
    if (write(fd, &frame, sizeof frame) != sizeof frame ||
        recv(fd, &frame, sizeof frame, MSG_WAITALL) != sizeof frame)
        return false;
    transcript.step = frame.header.type = WB_FRAME_PROOF;
    transcript.listener_nonce = frame.step.nonce;
    frame.step.mac = wb_secret_mac(secret, sizeof *secret, &transcript, sizeof transcript);
    return write(fd, &frame, sizeof frame) == sizeof frame;
}

bootstrap_job *job_new(int nranks, job_body body)
{
    bootstrap_job *job =
        mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(job, MAP_FAILED);
    job->nranks = nranks;
    job->body = body;
    job->repeats = 1;
    job->port_holder = job_reserve_port(&job->port);
    for (int i = 0; i < nranks; i++) {
        job_rank *rank = &job->ranks[i];
        rank->job = job;
        rank->rank = i;
        rank->nranks = nranks;
        rank->options = (wb_options)WB_OPTIONS_INIT;
        rank->settings = (wb_settings){.rank = i,
                                       .nranks = nranks,
                                       .timeout_ms = JOB_PATIENCE_MS,
                                       .heartbeat_ms = JOB_PATIENCE_MS,
                                       .token = "open sesame, open"};
        snprintf(rank->settings.address, WB_SETTING_TEXT_BYTES, "127.0.0.1:%d", job->port);
    }
    return job;
}

void job_set_timeout(bootstrap_job *job, int timeout_ms)
{
    for (int i = 0; i < job->nranks; i++)
        job->ranks[i].settings.timeout_ms = timeout_ms;
}

static void count_loss(void *arg, int rank)
{
    ((job_rank *)arg)->losses[rank]++;
}

static void *run_rank(void *arg)
{
    job_rank *self = arg;
    for (int i = 0; i < self->job->repeats && self->status == WB_OK; i++) {
        self->status = wb_bootstrap_create(&self->options, &self->settings, count_loss, self,
                                           &self->bootstrap);
        if (self->status == WB_OK && self->job->body)
            self->status = self->job->body(self);
        wb_bootstrap_destroy(self->bootstrap);
    }
    snprintf(self->error, sizeof self->error, "%s", self->status ? wb_last_error() : "");
    return NULL;
}

void job_start(job_rank *rank)
{
    rank->started = true;
    if (!rank->forked) {
        assert_int_equal(pthread_create(&rank->thread, NULL, run_rank, rank), 0);
        return;
    }
    const pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_rank(rank);
        _exit(0);
    }
    assert_true(pid > 0);
    rank->pid = pid;
}

void job_join(job_rank *rank)
{
    int ending = 0;
    if (rank->pid)
        assert_int_equal(waitpid(rank->pid, &ending, 0), rank->pid);
    else if (rank->thread)
        pthread_join(rank->thread, NULL);
    assert_true(ending == 0 || (WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL));
    rank->pid = 0;
    rank->thread = 0;
}

void job_run(bootstrap_job *job)
{
    for (int forked = 1; forked >= 0; forked--) /* fork while there is one thread */
        for (int i = 0; i < job->nranks; i++)
            if (!job->ranks[i].started && job->ranks[i].forked == forked)
                job_start(&job->ranks[i]);
    for (int i = 0; i < job->nranks; i++)
        job_join(&job->ranks[i]);
}

void job_expect_rank(const job_rank *rank, wb_status status, const char *part)
{
    if (rank->status != status || !strstr(rank->error, part))
        fail_msg("rank %d ended with %s \"%s\", not %s \"%s\"", rank->rank,
                 wb_status_name(rank->status), rank->error, wb_status_name(status), part);
}

void job_expect(bootstrap_job *job, wb_status status, const char *part)
{
    job_run(job);
    for (int i = 0; i < job->nranks; i++)
        job_expect_rank(&job->ranks[i], status, part);
    job_free(job);
}

void job_free(bootstrap_job *job)
{
    close(job->port_holder);
    munmap(job, sizeof *job);
}

wb_status job_barrier(job_rank *self)
{
    return wb_bootstrap_agree(self->bootstrap, "barrier", WB_OK, NULL, NULL, 0, JOB_PATIENCE_MS);
}
