/* What the host API and the device API share. */
#ifndef WARPBELL_TYPES_H
#define WARPBELL_TYPES_H

/* Under CUDA no system header is included, so that NVRTC needs no include path but ours. */
#if defined(__CUDACC_RTC__)
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef int int32_t;
typedef long long int64_t;
#elif defined(__CUDACC__)
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
#else
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#endif

#define WB_VERSION_MAJOR 0
#define WB_VERSION_MINOR 1
#define WB_VERSION_PATCH 2

/* Rises whenever the memory behind the handles changes shape: kernels inline that shape. */
#define WB_LAYOUT_VERSION 4

#define WB_MAX_RANKS 16384
#define WB_MAX_CHANNELS 256
#define WB_MAX_MESSAGE_BYTES (1 << 30) /* of a wb_comm_send, or of an all-gather's `all` */
#define WB_SIGNAL_BYTES 32
#define WB_ANY_PEER (-1)

/* The size of an inbox for flagged packets that carry up to `bytes`. A multiple of 32. */
#define WB_INBOX_BYTES(bytes) (WB_SIGNAL_BYTES + ((size_t)(bytes) + 15 + !(bytes)) / 16 * 32)

#ifdef __CUDACC_RTC__
#define WB_EXPORT
#else
#define WB_EXPORT __attribute__((visibility("default")))
#endif

typedef enum wb_status {
    WB_OK = 0,
    WB_ERR_ARG = 1,
    WB_ERR_NOMEM = 2,
    WB_ERR_UNSUPPORTED = 3,
    WB_ERR_SYSTEM = 4,
    WB_ERR_MISMATCH = 5, /* ranks or versions disagree */
    WB_ERR_TIMEOUT = 6,
    WB_ERR_PEER = 7,
    WB_ERR_ABORTED = 8
} wb_status;

typedef enum wb_signal_op { WB_SET = 0, WB_ADD = 1 } wb_signal_op;

/* 64-bit handles. Pass them to kernels by value; each means something on its own rank only. */
typedef struct wb_ctx_handle *wb_ctx;
typedef struct wb_buffer_handle *wb_buffer;
typedef struct wb_team_handle *wb_team;

#endif
