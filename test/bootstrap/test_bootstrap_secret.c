/* Where a job's secret comes from, and what a program that lacks it can learn or do. */
#include <fcntl.h>
#include <poll.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bootstrap/internal.h"
#include "support/bootstrap_job.h"
#include "support/cmocka_all.h"
#include "support/command.h"
#include "support/worlds.h"

#define KEY "0123456789abcdef"
#define TOKEN "WB_TOKEN=long enough to be a secret"
#define SRUN                                                                          \
    "SLURM_JOB_ID=77", "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID=1", \
        "SLURM_STEP_NODELIST=127.0.0.[1-2]"
#define TORCHRUN                                                                   \
    "TORCHELASTIC_RUN_ID=none", "RANK=1", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", \
        "MASTER_PORT=29500"
#define OPEN_MPI                                                                        \
    "OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_LOCAL_SIZE=1", \
        "PMIX_NAMESPACE=5"
#define ADDRESS "WB_ADDRESS=127.0.0.1:7" /* never dialled */
#define BY_HAND ADDRESS, "WB_RANK=1", "WB_NRANKS=2"

static char home[PATH_MAX], key_file[PATH_MAX + 32];

static int make_home(void **state)
{
    (void)state;
    snprintf(home, sizeof home, "/tmp/warpbell-home-XXXXXX");
    if (!mkdtemp(home))
        return -1;
    snprintf(key_file, sizeof key_file, "%s/" WB_KEY_FILE, home);
    return setenv("HOME", home, 1);
}

/* Fails if anything but the key file was left there. */
static int remove_home(void **state)
{
    (void)state;
    remove(key_file);
    return rmdir(home);
}

static void write_key(const char *text, mode_t mode)
{
    remove(key_file);
    const int fd = open(key_file, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    assert_int_equal(fchmod(fd, mode), 0);
    close(fd);
}

static wb_status find_rendezvous(const char *const *entries, wb_rendezvous *rendezvous)
{
    clearenv();
    setenv("HOME", home, 1);
    for (; *entries; entries++)
        putenv((char *)*entries);
    wb_settings settings;
    assert_int_equal(wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings), WB_OK);
    const wb_status status =
        wb_rendezvous_find(&(wb_options)WB_OPTIONS_INIT, &settings, 0, rendezvous);
    clearenv();
    return status;
}

static uint64_t secret_of(const char *const *entries)
{
    wb_rendezvous rendezvous;
    if (find_rendezvous(entries, &rendezvous) != WB_OK)
        fail_msg("%s", wb_last_error());
    return rendezvous.secret.words[0];
}
#define SECRET(...) secret_of(STRINGS(__VA_ARGS__))

static void assert_refused(const char *const *entries, const char *cause)
{
    wb_rendezvous rendezvous;
    assert_int_equal(find_rendezvous(entries, &rendezvous), WB_ERR_ARG);
    assert_contains(wb_last_error(), cause);
    assert_contains(wb_last_error(), "WB_TOKEN");
}

/* RFC 4231, test case 2. */
static void the_mac_is_hmac_sha_256(void **state)
{
    (void)state;
    const wb_secret mac = wb_secret_mac("Jefe", 4, "what do ya want for nothing?", 28);
    assert_memory_equal(&mac, "\x5b\xdc\xc1\x46\xbf\x60\x75\x4e\x6a\x04\x24\x26\x08\x95\x75\xc7",
                        sizeof mac);
}

static void without_a_long_token_the_key_file_decides(void **state)
{
    (void)state;
    const char *const *const jobs[] = {STRINGS(SRUN), STRINGS(TORCHRUN, "WB_TOKEN= "),
                                       STRINGS(OPEN_MPI, ADDRESS), STRINGS(SRUN, BY_HAND),
                                       STRINGS(BY_HAND, "WB_TOKEN=sesame")};
    for (size_t i = 0; i < WB_COUNT(jobs); i++) {
        const uint64_t first = secret_of(jobs[i]);
        assert_int_equal(secret_of(jobs[i]), first);
        struct stat file;
        assert_int_equal(stat(key_file, &file), 0);
        assert_int_equal(file.st_mode & 0777, 0600);
        assert_int_equal(remove(key_file), 0);
        assert_int_not_equal(secret_of(jobs[i]), first);
    }
}

static void jobs_at_one_address_have_secrets_of_their_own(void **state)
{
    (void)state;
    assert_int_equal(SECRET(SRUN, ADDRESS), SECRET(SRUN, ADDRESS, "SLURM_PROCID=0"));
    assert_int_not_equal(SECRET(SRUN, ADDRESS), SECRET(SRUN, ADDRESS, "SLURM_JOB_ID=78"));
    assert_int_not_equal(SECRET(SRUN, ADDRESS, TOKEN),
                         SECRET(SRUN, ADDRESS, TOKEN, "SLURM_STEP_ID=1"));
    assert_int_not_equal(SECRET(TORCHRUN, ADDRESS), SECRET(TORCHRUN, ADDRESS, "MASTER_ADDR=other"));
    assert_int_equal(SECRET(TORCHRUN, ADDRESS, TOKEN),
                     SECRET(TORCHRUN, ADDRESS, TOKEN, "MASTER_ADDR=other"));
    assert_int_equal(SECRET(OPEN_MPI, ADDRESS),
                     SECRET(OPEN_MPI, ADDRESS, "PMIX_SERVER_URI2=other"));
    assert_int_not_equal(SECRET(OPEN_MPI, ADDRESS), SECRET(OPEN_MPI, ADDRESS, "PMIX_NAMESPACE=6"));
    assert_int_not_equal(SECRET(BY_HAND, "WB_TOKEN=a"), SECRET(BY_HAND, "WB_TOKEN=b"));
    assert_refused(STRINGS(BY_HAND), "no launcher names");
    assert_refused(STRINGS(SRUN, BY_HAND, "WB_NRANKS=3"), "no launcher names");
    assert_refused(STRINGS(ADDRESS, "PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALNRANKS=1"),
                   "no launcher names");
}

enum { SHARED_PROXY = 500, OWN_PROXY }; /* descriptors, as in PMI_FD */

typedef struct launches {
    const char *const *common;
    const char *own[2];
    wb_status wanted;
    char address[32];
} launches;

static void meet_as_launched(world_rank *rank)
{
    const launches *plan = rank->setup->arg;
    int pair[2];
    expect(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && dup2(pair[0], OWN_PROXY) == OWN_PROXY);
    clearenv();
    for (const char *const *entry = plan->common; *entry; entry++)
        putenv((char *)*entry);
    putenv((char *)plan->own[rank->rank]);
    setenv("RANK", rank->rank ? "1" : "0", 1);
    setenv("PMI_RANK", rank->rank ? "1" : "0", 1);
    wb_options options = WB_OPTIONS_INIT;
    options.device = WB_DEVICE_CPU;
    options.address = plan->address;
    expect_error(wb_comm_create(&options, &rank->comm), plan->wanted,
                 plan->wanted ? "launched as different jobs" : "");
}

static void one_host_jobs_with_one_name_address_and_token_do_not_merge(void **state)
{
    (void)state;
    const char *const *mpich = STRINGS(TOKEN, "PMI_SIZE=2", "MPI_LOCALNRANKS=2");
    launches plans[] = {
        {mpich, {"PMI_FD=500", "PMI_FD=501"}, WB_ERR_MISMATCH, ""},
        {mpich, {"PMI_FD=500", "PMI_FD=500"}, WB_OK, ""},
        {mpich, {"PMI_FD=500", "PMI_FD=502"}, WB_OK, ""}, /* closed by MPI_Finalize */
        {STRINGS(TOKEN, "PMI_SIZE=2", "MPI_LOCALNRANKS=1"),
         {"PMI_FD=500", "PMI_FD=501"},
         WB_OK,
         ""},
        {STRINGS(TOKEN, TORCHRUN, "LOCAL_WORLD_SIZE=2"),
         {"MASTER_ADDR=a", "MASTER_ADDR=b"},
         WB_ERR_MISMATCH,
         ""},
        {STRINGS(TOKEN, TORCHRUN, "LOCAL_WORLD_SIZE=1"),
         {"MASTER_ADDR=a", "MASTER_ADDR=b"},
         WB_OK,
         ""},
    };
    int pair[2], port;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    assert_int_equal(dup2(pair[0], SHARED_PROXY), SHARED_PROXY);
    for (size_t i = 0; i < WB_COUNT(plans); i++) {
        const int holder = job_reserve_port(&port);
        snprintf(plans[i].address, sizeof plans[i].address, "127.0.0.1:%d", port);
        assert_world((world){.nranks = 2, .processes = true, .bare = true, .arg = &plans[i]},
                     meet_as_launched);
        close(holder);
    }
    close(SHARED_PROXY);
    close(pair[0]);
    close(pair[1]);
}

/* Replaces the C library's, so that the user's real home stays untouched. */
int getpwuid_r(uid_t uid, struct passwd *resultbuf, char *buffer, size_t buflen,
               struct passwd **result)
{
    (void)uid, (void)buffer, (void)buflen;
    *resultbuf = (struct passwd){.pw_dir = home};
    *result = resultbuf;
    return 0;
}

static void without_home_the_users_own_folder_serves(void **state)
{
    (void)state;
    assert_int_equal(SECRET(SRUN, "HOME"), SECRET(SRUN)); /* putenv unsets a bare name */
}

static void only_a_job_that_needs_the_key_file_needs_a_home(void **state)
{
    (void)state;
    assert_refused(STRINGS(SRUN, "HOME="), "HOME is not set");
    assert_refused(STRINGS(SRUN, "HOME=/nonexistent"), "cannot be made");
    assert_refused(STRINGS(BY_HAND, "WB_TOKEN=sesame", "HOME=/nonexistent"), "too short");
    assert_int_equal(SECRET(SRUN, TOKEN, "HOME="), SECRET(SRUN, TOKEN));
    assert_int_equal(SECRET(SRUN, "SLURM_STEP_NODELIST=a", "HOME="),
                     SECRET(SRUN, "SLURM_STEP_NODELIST=a"));
    assert_int_equal(access(key_file, F_OK), -1);
}

static void a_key_file_may_be_typed_but_must_be_private_and_long(void **state)
{
    (void)state;
    write_key(KEY, 0400);
    const uint64_t plain = SECRET(SRUN);
    const char *const typed[] = {KEY "\n", KEY "\r\n", "\n  " KEY " \n\n",
                                 "\xef\xbb\xbf" KEY "\r\n"};
    for (size_t i = 0; i < WB_COUNT(typed); i++) {
        write_key(typed[i], 0600);
        assert_int_equal(SECRET(SRUN), plain);
    }
    write_key("", 0600);
    assert_refused(STRINGS(SRUN), "fewer than 16 characters");
    write_key("secret                \n", 0600);
    assert_refused(STRINGS(SRUN), "fewer than 16 characters");
    write_key(KEY, 0640);
    assert_refused(STRINGS(SRUN), "open to other users");
    write_key(KEY, 0600);
    if (chown(key_file, geteuid() + 1, (gid_t)-1) == 0)
        assert_refused(STRINGS(SRUN), "another user");
    remove(key_file);
    assert_int_equal(mkfifo(key_file, 0600), 0);
    assert_refused(STRINGS(SRUN), "is not a file");
}

static void ranks_that_race_to_make_the_key_file_agree(void **state)
{
    (void)state;
    for (int i = 0; i < 5; i++) {
        remove(key_file);
        bootstrap_job *job = job_new(8, job_barrier);
        for (int rank = 0; rank < job->nranks; rank++)
            strcpy(job->ranks[rank].settings.token, "short");
        job_expect(job, WB_OK, "");
    }
}

static void a_rank_with_another_key_is_refused_before_its_deadline(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, NULL);
    for (int rank = 0; rank < 2; rank++)
        strcpy(job->ranks[rank].settings.token, "short");
    job->ranks[0].settings.timeout_ms = 4000;
    job_start(&job->ranks[0]);
    close(job_connect(job->port));
    write_key(KEY, 0600);
    job_run(job);
    job_expect_rank(&job->ranks[1], WB_ERR_MISMATCH, "WB_TOKEN");
    job_expect_rank(&job->ranks[0], WB_ERR_TIMEOUT, "WB_TOKEN");
    job_free(job);
}

typedef struct step {
    wb_frame_header header;
    wb_handshake_step payload;
} step;

static int accept_hello(int listener, step *hello)
{
    assert_int_equal(poll(&(struct pollfd){listener, POLLIN, 0}, 1, JOB_PATIENCE_MS), 1);
    const int fd = accept(listener, NULL, NULL);
    assert_int_equal(recv(fd, hello, sizeof *hello, MSG_WAITALL), sizeof *hello);
    assert_int_equal(hello->header.type, WB_FRAME_HELLO);
    return fd;
}

/* The other end must hang up without another byte. */
static void assert_rejected(int fd, step forged, wb_frame_type type)
{
    forged.header.type = type;
    assert_int_equal(write(fd, &forged, sizeof forged), sizeof forged);
    assert_true(read(fd, &forged, 1) <= 0);
    close(fd);
}

static void a_false_rank_0_learns_nothing_that_admits_it(void **state)
{
    (void)state;
    bootstrap_job *job = job_new(2, job_barrier);
    wb_secret secret;
    assert_int_equal(wb_secret_at_address(&job->ranks[1].settings, &secret), WB_OK);
    assert_int_equal(listen(job->port_holder, 4), 0);
    job_start(&job->ranks[1]);
    step hellos[2], challenge;
    for (int i = 0; i < 2; i++) {
        const int fd = accept_hello(job->port_holder, &hellos[i]);
        assert_null(memmem(&hellos[i], sizeof(step), &secret, sizeof secret.words[0]));
        assert_rejected(fd, hellos[i], WB_FRAME_CHALLENGE);
    }
    assert_memory_not_equal(&hellos[0].payload.mac, &hellos[1].payload.mac, sizeof secret);
    assert_int_equal(shutdown(job->port_holder, SHUT_RDWR), 0);

    bootstrap_job *real = job_new(2, job_barrier); /* it has the same secret */
    job_start(&real->ranks[0]);
    for (int i = 0; i < 2; i++) {
        const int fd = job_connect(real->port);
        assert_int_equal(write(fd, hellos, sizeof(step)), sizeof(step));
        assert_int_equal(recv(fd, &challenge, sizeof challenge, MSG_WAITALL), sizeof challenge);
        assert_rejected(fd, i ? challenge : hellos[0], WB_FRAME_PROOF);
    }
    job_expect(real, WB_OK, "");
    job_expect(job, WB_OK, "");
}

static int false_peer;

static wb_status send_to_a_false_peer(job_rank *self)
{
    wb_bootstrap *b = self->bootstrap;
    if (self->rank == 0) {
        socklen_t bytes = sizeof(wb_address);
        pthread_mutex_lock(&b->lock);
        getsockname(false_peer, &b->directory->contacts[1].address.any, &bytes);
        pthread_mutex_unlock(&b->lock);
        JOB_CHECK(wb_bootstrap_send(b, 1, 0, "private", 7, 500) == WB_ERR_TIMEOUT);
    }
    return job_barrier(self);
}

static void a_program_at_a_peers_port_gets_no_message(void **state)
{
    (void)state;
    int port;
    false_peer = job_reserve_port(&port);
    assert_int_equal(listen(false_peer, 4), 0);
    bootstrap_job *job = job_new(2, send_to_a_false_peer);
    job_start(&job->ranks[0]);
    job_start(&job->ranks[1]);
    step hello;
    const int fd = accept_hello(false_peer, &hello);
    assert_rejected(fd, hello, WB_FRAME_CHALLENGE);
    job_expect(job, WB_OK, "");
    close(false_peer);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, make_home, remove_home)
    const struct CMUnitTest tests[] = {
        TEST(the_mac_is_hmac_sha_256),
        TEST(without_a_long_token_the_key_file_decides),
        TEST(jobs_at_one_address_have_secrets_of_their_own),
        TEST(one_host_jobs_with_one_name_address_and_token_do_not_merge),
        TEST(only_a_job_that_needs_the_key_file_needs_a_home),
        TEST(without_home_the_users_own_folder_serves),
        TEST(a_key_file_may_be_typed_but_must_be_private_and_long),
        TEST(ranks_that_race_to_make_the_key_file_agree),
        TEST(a_rank_with_another_key_is_refused_before_its_deadline),
        TEST(a_false_rank_0_learns_nothing_that_admits_it),
        TEST(a_program_at_a_peers_port_gets_no_message),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
