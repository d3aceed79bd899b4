/* The libfabric boundary. The other files of this folder are built only with its headers. */
#ifndef WB_HOST_ENGINE_FABRIC_LIBFABRIC_H
#define WB_HOST_ENGINE_FABRIC_LIBFABRIC_H

#include "base/library.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

/* The first version in which a provider may call CUDA, and can be told not to. It changed no
 * structure, so older headers serve for it. */
#define WB_CUDA_OPTION_VERSION FI_VERSION(1, 18)

/* All other calls go through the objects' own tables. */
#define WB_LIBFABRIC_FUNCTIONS(F) \
    F(fi_version) F(fi_getinfo) F(fi_dupinfo) F(fi_freeinfo) F(fi_fabric) F(fi_strerror)

typedef struct wb_libfabric_table {
    WB_LIBFABRIC_FUNCTIONS(WB_FUNCTION_POINTER)
    /* NULL before libfabric 1.13, whose headers lack it too. */
    int (*fi_open)(uint32_t version, const char *name, void *attributes, size_t bytes,
                   uint64_t flags, struct fid **object, void *context);
} wb_libfabric_table;

extern wb_libfabric_table wb_libfabric;

/* Fills wb_libfabric, once. */
wb_status wb_libfabric_load(void);

/* For the end of libfabric's text for a positive `error`; mostly "". */
const char *wb_libfabric_hint(int error);

wb_status wb_libfabric_check(long result, const char *call);
#define WB_FABRIC_CALL(function, ...) wb_libfabric_check(function(__VA_ARGS__), #function)

#endif
