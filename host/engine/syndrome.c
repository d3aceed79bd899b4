#include "engine/syndrome.h"

#include "base/error.h"
#include "base/os.h"

void wb_syndrome_append(unsigned syndrome, unsigned vendor)
{
    static const char *const texts[] = {
        [WB_SYNDROME_LOCAL_LENGTH] = "local length error",
        [WB_SYNDROME_BAD_WQE] =
            "local queue pair error, as after a port goes down or a request is malformed",
        [WB_SYNDROME_LOCAL_PROTECTION] = "local protection error",
        [WB_SYNDROME_FLUSHED] = "flushed after an earlier error",
        [WB_SYNDROME_BAD_RESPONSE] = "bad response",
        [WB_SYNDROME_LOCAL_ACCESS] = "local access error",
        [WB_SYNDROME_REMOTE_INVALID_REQUEST] = "the peer found the request invalid",
        [WB_SYNDROME_REMOTE_ACCESS] = "remote access error",
        [WB_SYNDROME_REMOTE_OPERATION] = "remote operation error",
        [WB_SYNDROME_RETRIES_EXHAUSTED] = "retries exhausted, the peer does not answer",
        [WB_SYNDROME_RNR_RETRIES_EXHAUSTED] = "retries exhausted, the peer is not ready",
        [WB_SYNDROME_REMOTE_ABORT] = "aborted by the peer",
        [WB_SYNDROME_PROVIDER] = "libfabric reports an error",
        [WB_SYNDROME_ADAPTER] = "the adapter or its driver failed, see dmesg",
    };
    wb_extend_error(" %s (syndrome 0x%02x, vendor 0x%02x)",
                    syndrome < WB_COUNT(texts) && texts[syndrome] ? texts[syndrome]
                                                                  : "unknown error",
                    syndrome, vendor);
}
