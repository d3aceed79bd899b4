/* Making a rank's memory reachable for an adapter: as a dma-buf, or else by its address, which for
 * GPU memory needs the nvidia-peermem module. */
#ifndef WB_HOST_RDMA_REGISTRATION_H
#define WB_HOST_RDMA_REGISTRATION_H

#include "platform/platform.h"
#include "rdma/loader.h"

typedef struct wb_registration {
    char *address;
    size_t bytes;
    int dmabuf;             /* -1: by address */
    uint64_t dmabuf_offset; /* of `address` */
} wb_registration;

/* Returns the new object, or NULL with errno set. */
typedef void *(*wb_registrar)(void *owner, const wb_registration *registration);

/* Calls `registrar` with a dma-buf or with the address, whichever works, and returns its object. */
wb_status wb_register_with(wb_registrar registrar, void *owner, const wb_platform *platform,
                           char *address, size_t bytes, void **object);

/* Where keys are made. They are strict, since any buffer may hold signals, and those must not pass
 * their payload. But an adapter that has only relaxed keys refuses to make any other. */
typedef struct wb_domain {
    struct ibv_pd *pd;
    bool relaxed_only;
} wb_domain;

static inline unsigned wb_domain_ordering(const wb_domain *domain)
{
    return domain->relaxed_only ? IBV_ACCESS_RELAXED_ORDERING : 0;
}

/* Registers a buffer for every kind of access. WQEs name a byte in it by its pointer. */
wb_status wb_register_buffer(const wb_domain *domain, const wb_platform *platform, char *address,
                             size_t bytes, struct ibv_mr **mr);

void wb_deregister(struct ibv_mr **region); /* unless it is NULL, which it then becomes */

#endif
