/* What a rank and its helper process say to each other. Set-up goes over a socket, a request and
 * its wb_outcome at a time. Copies and stores go through rings in shared memory. Addresses are the
 * rank's, and the helper translates them. */
#ifndef WB_HOST_PLATFORM_HELPER_PROTOCOL_H
#define WB_HOST_PLATFORM_HELPER_PROTOCOL_H

#include <stdatomic.h>
#include <sys/types.h>

#include "base/error.h"
#include "platform/platform.h"

typedef enum wb_helper_request_kind {
    WB_HELPER_START,    /* with the descriptor of the wb_helper_shared */
    WB_HELPER_PIECE,    /* of the next WB_HELPER_MAP_GPU; with its descriptor, if it has one */
    WB_HELPER_LEASE,    /* with the descriptor of a loan (memory/loan.h) */
    WB_HELPER_MAP_GPU,  /* the pieces so far */
    WB_HELPER_MAP_HOST, /* with the memory's descriptor */
    WB_HELPER_FORGET    /* all mappings and leases of the tag */
} wb_helper_request_kind;

typedef struct wb_helper_request {
    wb_helper_request_kind kind;
    int tag;
    uint64_t address, bytes;
    wb_piece piece;
    int lease_number;
    int streams;
    pid_t rank_process;
    wb_gpu_identity gpu;
} wb_helper_request;

typedef struct wb_helper_command {
    uint64_t to;
    union {
        uint64_t from, value;
    };
    uint32_t bytes;
    bool is_store, ends_list;
} wb_helper_command;

#define WB_HELPER_RING_COMMANDS 2048

/* One stream. The rank posts whole lists, each of copies or of stores. */
typedef struct wb_helper_ring {
    _Alignas(64) _Atomic uint64_t posted;
    _Alignas(64) _Atomic uint64_t taken;
    _Alignas(64) wb_helper_command commands[WB_HELPER_RING_COMMANDS];
} wb_helper_ring;

typedef struct wb_helper_shared {
    _Alignas(64) atomic_uint asleep; /* for wb_poller_wake */
    atomic_uint requests;            /* rises when there is something to read on the socket */
    _Alignas(64) atomic_bool failed; /* for good; `failure` was written first */
    char failure[WB_ERROR_BYTES];
    wb_helper_ring rings[];
} wb_helper_shared;

#endif
