/* Which of one provider's offers a rank takes. `offer` is the provider's first in libfabric's list.
 */
#ifndef WB_HOST_ENGINE_FABRIC_ADAPTER_CHOICE_H
#define WB_HOST_ENGINE_FABRIC_ADAPTER_CHOICE_H

#include "engine/fabric/libfabric.h"
#include "memory/symmetric.h"

typedef struct wb_chosen_offers {
    const struct fi_info *offers[WB_MAX_RANK_ADAPTERS];
    int count;
    int numa_node; /* of the first */
} wb_chosen_offers;

/* For a provider on sockets. It takes the interface on which the ranks met, since that is known to
 * reach the other ranks. */
wb_status wb_choose_interface(const wb_job *job, const struct fi_info **offer);

/* By the rules for RDMA ports: WB_HCA, then the nearest, with GPUs spread over equals. Takes from 1
 * to `most` adapters. */
wb_status wb_choose_adapters(const wb_job *job, const struct fi_info *offer, int most,
                             wb_chosen_offers *chosen);

/* "rxe0 (192.0.2.1)", or the adapter's name alone if it has no IP address. */
void wb_describe_adapter(const struct fi_info *offer, char *text, size_t bytes);

#endif
