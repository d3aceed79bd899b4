#include "bootstrap/secret.h"

#include <fcntl.h>
#include <limits.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <nettle/version.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

enum { LONGEST_KEY_FILE = 4096 };

wb_secret wb_secret_mac(const void *key, size_t key_bytes, const void *data, size_t bytes)
{
    struct hmac_sha256_ctx hmac;
    uint8_t digest[SHA256_DIGEST_SIZE];
    hmac_sha256_set_key(&hmac, key_bytes, key);
    hmac_sha256_update(&hmac, bytes, data);
#if NETTLE_VERSION_MAJOR < 4
    hmac_sha256_digest(&hmac, sizeof digest, digest);
#else
    hmac_sha256_digest(&hmac, digest);
#endif
    wb_secret mac;
    memcpy(&mac, digest, sizeof mac);
    return mac;
}

bool wb_secrets_match(const wb_secret *a, const wb_secret *b)
{
    return memeql_sec(a, b, sizeof *a);
}

/* Ranks on many hosts may race here. link(2) is atomic, on NFS too, and never replaces a file, so
 * they all end up with the first complete one. */
static wb_status make_key_file(const char *path)
{
    unsigned long long key[2];
    WB_TRY(wb_random(key, sizeof key));
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    const int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return wb_fail_errno(errno, "%s cannot be made", path);
    const sigset_t held = wb_hold_write_signals();
    const bool made = dprintf(fd, "%016llx%016llx\n", key[0], key[1]) > 0 && !fsync(fd) &&
                      (!link(draft, path) || errno == EEXIST);
    const int error = errno;
    wb_discard_write_signals(&held);
    close(fd);
    unlink(draft);
    return made ? WB_OK : wb_fail_errno(error, "%s cannot be made", path);
}

static wb_status read_key(int fd, const char *path, wb_secret *key)
{
    struct stat file;
    if (fstat(fd, &file))
        return wb_fail_errno(errno, "%s cannot be read", path);
    if (!S_ISREG(file.st_mode) || file.st_size > LONGEST_KEY_FILE)
        return wb_fail(WB_ERR_ARG, "%s is not a file of at most %d bytes", path, LONGEST_KEY_FILE);
    if (file.st_uid != geteuid())
        return wb_fail(WB_ERR_ARG, "%s belongs to another user", path);
    if (file.st_mode & (S_IRWXG | S_IRWXO))
        return wb_fail(WB_ERR_ARG,
                       "%s is open to other users (mode %03o, not 600); delete it to get a new one",
                       path, file.st_mode & 0777);
    unsigned char text[LONGEST_KEY_FILE];
    const ssize_t bytes = read(fd, text, sizeof text);
    if (bytes < 0)
        return wb_fail_errno(errno, "%s cannot be read", path);
    size_t length = 0; /* without the white space and byte order mark that editors add */
    for (ssize_t i = 0; i < bytes; i++)
        if (text[i] > ' ' && text[i] <= '~')
            text[length++] = text[i];
    if (length < WB_SHORTEST_SECRET)
        return wb_fail(WB_ERR_ARG, "%s holds fewer than %d characters; delete it to get a new one",
                       path, WB_SHORTEST_SECRET);
    *key = wb_secret_mac(text, length, WB_KEY_FILE, sizeof WB_KEY_FILE);
    return WB_OK;
}

static wb_status load_key(wb_secret *key)
{
    const char *home = getenv("HOME");
    char path[PATH_MAX], texts[4096];
    struct passwd entry, *user = NULL;
    /* Services, and srun with --export=NONE, start with no HOME at all. */
    if (!home && getpwuid_r(geteuid(), &entry, texts, sizeof texts, &user) == 0 && user)
        home = user->pw_dir;
    if (!home || *home != '/' ||
        snprintf(path, sizeof path, "%s/" WB_KEY_FILE, home) >= (int)sizeof path)
        return wb_fail(WB_ERR_ARG, "has no place, since HOME is not set to a folder");
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK; /* a FIFO must not hang us */
    int fd = open(path, flags);
    if (fd < 0 && errno == ENOENT) {
        WB_TRY(make_key_file(path));
        fd = open(path, flags);
    }
    if (fd < 0)
        return wb_fail_errno(errno, "%s cannot be read", path);
    const wb_status status = read_key(fd, path, key);
    close(fd);
    return status;
}

wb_status wb_secret_of_job(uint64_t job, const char *token, wb_secret *secret)
{
    *secret = wb_secret_mac(token, strlen(token), &job, sizeof job);
    if (strlen(token) >= WB_SHORTEST_SECRET)
        return WB_OK;
    wb_secret key;
    if (load_key(&key) != WB_OK)
        return wb_fail(WB_ERR_ARG,
                       "this job needs a secret, but WB_TOKEN is %s and the key file %s. Set "
                       "WB_TOKEN to the same %d or more random characters on every rank",
                       *token ? "too short" : "not set", wb_last_error(), WB_SHORTEST_SECRET);
    *secret = wb_secret_mac(&key, sizeof key, secret, sizeof *secret);
    return WB_OK;
}
