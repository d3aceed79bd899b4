/* Secrets: where a job's comes from, and the MAC that proves one without showing it. */
#ifndef WB_HOST_BOOTSTRAP_SECRET_H
#define WB_HOST_BOOTSTRAP_SECRET_H

#include <warpbell.h>

#define WB_SHORTEST_SECRET 16       /* bytes of text */
#define WB_KEY_FILE ".warpbell-key" /* in the home folder */

typedef struct wb_secret {
    uint64_t words[2];
} wb_secret;

/* HMAC-SHA-256, cut to 128 bits. */
wb_secret wb_secret_mac(const void *key, size_t key_bytes, const void *data, size_t bytes);
bool wb_secrets_match(const wb_secret *a, const wb_secret *b); /* in constant time */

/* The secret of a job that meets at a TCP address. A token that is too short to be a secret only
 * names the job, and the user's key file, which is made on first use, supplies the rest. */
wb_status wb_secret_of_job(uint64_t job, const char *token, wb_secret *secret);

#endif
