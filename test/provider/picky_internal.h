/* What the picky provider's files share. */
#ifndef WB_TEST_PICKY_INTERNAL_H
#define WB_TEST_PICKY_INTERNAL_H

#include "engine/fabric/libfabric.h"
#include "provider/picky.h"

enum { PICKY_TX_SIZE = 32, PICKY_RX_SIZE = 8 };

typedef struct picky_entry picky_entry;

/* A rank's fabric, and the one object of each kind that the engine opens in it. */
typedef struct picky_adapter {
    struct fid_fabric fabric, *real_fabric;
    struct fid_domain domain, *real_domain;
    struct fid_cq cq, *real_cq;
    struct fid_ep ep, *real_ep;
    struct fi_info *real_info;

    uint64_t capabilities, op_flags; /* as the endpoint was opened */
    bool cuda_is_forbidden, has_written;

    uint64_t random, serial;
    picky_faults faults;
    fi_addr_t faulty_address;
    int transmits, receives; /* posted, and not yet reported */
    picky_entry *waiting, *under_way, *completions, *lingering;
} picky_adapter;

#define PICKY_ADAPTER(pointer, member) \
    ((picky_adapter *)((char *)(pointer)-offsetof(picky_adapter, member)))

typedef struct picky_region {
    struct fid_mr mr, *real;
    struct picky_region *next;
    picky_adapter *adapter;
    uint64_t address, bytes, access;
    bool bound, enabled, on_gpu;
    int users; /* its own rank's operations */
} picky_region;

/* picky.c */
extern picky_counters picky_counts;
#define PICKY_COUNT(counter, amount) \
    __atomic_fetch_add(&picky_counts.counter, (uint64_t)(amount), __ATOMIC_RELAXED)
int picky_complain(const char *rule); /* returns -FI_EINVAL */
int picky_count_opening(int result);  /* both return `result` */
int picky_count_closing(int result);

/* picky_models.c */
extern picky_site picky_imitated;
extern struct fi_ops_ep picky_endpoint_ops;
const char *picky_provider_name(void);
uint64_t picky_capabilities(uint32_t api_version);
/* Whether the provider would fetch the source of this write with cudaMemcpy. */
bool picky_would_call_cuda(const picky_region *source, size_t bytes);

/* picky_cache.c */
void picky_install_cache(void);
void picky_look_up_message(struct iovec message);
/* Whether opening a domain now would start the default monitor, unasked. */
bool picky_would_patch_libc(void);

/* picky_regions.c */
extern struct fi_ops_mr picky_mr_ops;
/* NULL unless the descriptor allows that access to the range. */
picky_region *picky_local_region(const picky_adapter *adapter, const void *descriptor,
                                 struct iovec range, uint64_t access);
/* Turns a virtual address into the tcp provider's offset, if the key allows that access. */
bool picky_translate(struct fi_rma_iov *remote, uint64_t access);

/* picky_traffic.c */
extern struct fi_ops_msg picky_msg_ops;
extern struct fi_ops_rma picky_rma_ops;
extern struct fi_ops_cq picky_cq_ops;
void picky_drop_traffic(picky_adapter *adapter);

#endif
