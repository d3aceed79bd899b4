/* A world's rank with a wb_moe, and arrays in its own memory that are held to the reference. */
#ifndef WB_TEST_MOE_RANK_H
#define WB_TEST_MOE_RANK_H

#include "moe/moe_reference.h"
#include "support/world.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOE_MAX_EXCHANGES 5

typedef struct moe_rank moe_rank;

/* The arrays and arguments of one dispatch and its combine. */
typedef struct moe_exchange {
    moe_rank *owner;
    moe_batch batch;
    moe_arrays own;          /* in the rank's memory */
    moe_arrays seen, wanted; /* on the host */
    wb_buffer buffer;        /* that holds `own`, or NULL */
    char *handles;           /* with room for rows, the handle lies at the end: overruns show */
    wb_moe_dispatch_args dispatch;
    wb_moe_combine_args combine;
} moe_exchange;

struct moe_rank {
    world_rank *rank;
    moe_shape shape;
    wb_moe *moe;
    void *stream;
    size_t handle_bytes;
    moe_exchange exchanges[MOE_MAX_EXCHANGES];
};

wb_moe_config moe_config_of(int experts, int top_k, int hidden, int max_tokens);

/* Collective. They do all the allocating and freeing, which may wait for other ranks' kernels. */
void moe_open(moe_rank *self, world_rank *rank, wb_moe_config config, int exchanges);
/* With room for `rows` rows in any layout, and with the arrays in symmetric buffers. */
void moe_open_for_rows(moe_rank *self, world_rank *rank, wb_moe_config config, int exchanges,
                       size_t rows);
void moe_close(moe_rank *self);
void moe_release_arrays(moe_rank *self); /* the local part of moe_close */

/* Writes inputs and the experts' results, poisons the outputs, and sets the arguments. */
void moe_load(moe_exchange *exchange, moe_batch batch);

wb_status moe_dispatch(moe_exchange *exchange, wb_moe_phases phases);
wb_status moe_combine(moe_exchange *exchange, wb_moe_phases phases);
wb_status moe_status(moe_rank *self);
void moe_mask(moe_rank *self, int rank);

/* Wait for the stream and check all arrays: after the dispatch alone, and after both calls. */
void moe_check_dispatched(moe_exchange *exchange);
void moe_check_combined(moe_exchange *exchange);

/* Loads, dispatches, combines and checks. */
void moe_round_trip(moe_exchange *exchange, moe_batch batch);

/* With all peers mapped and with all queued, on CPU ranks and on a GPU. */
void moe_assert_on_both_routes(int nranks, void (*rank_main)(world_rank *rank));

#ifdef __cplusplus
}
#endif

#endif
