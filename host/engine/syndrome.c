#include "engine/syndrome.h"

#include "base/os.h"

const char *wb_syndrome_text(unsigned syndrome)
{
    static const char *const texts[] = {
        [WB_SYNDROME_LOCAL_LENGTH] = "local length error",
        [WB_SYNDROME_BAD_WQE] = "malformed work request",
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
    return syndrome < WB_COUNT(texts) && texts[syndrome] ? texts[syndrome] : "unknown error";
}
