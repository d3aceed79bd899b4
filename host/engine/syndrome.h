/* Why a WQE failed, in mlx5's numbers. The proxy reports in the same ones. */
#ifndef WB_HOST_ENGINE_SYNDROME_H
#define WB_HOST_ENGINE_SYNDROME_H

typedef enum wb_syndrome {
    WB_SYNDROME_NONE = 0,
    WB_SYNDROME_LOCAL_LENGTH = 0x01,
    WB_SYNDROME_BAD_WQE = 0x02,
    WB_SYNDROME_LOCAL_PROTECTION = 0x04,
    WB_SYNDROME_FLUSHED = 0x05,
    WB_SYNDROME_BAD_RESPONSE = 0x10,
    WB_SYNDROME_LOCAL_ACCESS = 0x11,
    WB_SYNDROME_REMOTE_INVALID_REQUEST = 0x12,
    WB_SYNDROME_REMOTE_ACCESS = 0x13,
    WB_SYNDROME_REMOTE_OPERATION = 0x14,
    WB_SYNDROME_RETRIES_EXHAUSTED = 0x15,
    WB_SYNDROME_RNR_RETRIES_EXHAUSTED = 0x16,
    WB_SYNDROME_REMOTE_ABORT = 0x22,
    WB_SYNDROME_PROVIDER = 0x7e, /* ours: a libfabric error that does not point at the peer */
    WB_SYNDROME_ADAPTER = 0x7f   /* ours: a verbs failure that has no number above */
} wb_syndrome;

/* Adds " remote access error (syndrome 0x13, vendor 0x88)" or the like to wb_last_error(). */
void wb_syndrome_append(unsigned syndrome, unsigned vendor);

#endif
