#include "support/other_secret.h"

#include <string.h>

#include "base/os.h"

/* An id begins with a checksum of the rest, and then has the secret. */
void change_secret(wb_id *id)
{
    id->opaque[sizeof(uint64_t)] ^= 1;
    const uint64_t checksum =
        wb_hash(0, id->opaque + sizeof checksum, sizeof *id - sizeof checksum);
    memcpy(id->opaque, &checksum, sizeof checksum);
}
