#include "support/verbs_driver.h"

#include <stdlib.h>

#include "comm/comm.h"
#include "engine/verbs/transport.h"

static struct ibv_context_ops real;
static unsigned refusal_percent, seed;
static bool rejecting;
static const struct ibv_cq *held;
static _Atomic uint64_t posts, refusals;

/* In each of the ways in which drivers say it. */
static int no_room(void)
{
    static const int results[] = {ENOMEM, -ENOMEM, EAGAIN, -1};
    errno = ENOMEM;
    return results[refusals++ % WB_COUNT(results)];
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    posts++;
    *refused = work;
    if (rejecting) {
        rejecting = false;
        return EINVAL;
    }
    struct ibv_send_wr **end = &work;
    while (*end && (unsigned)rand_r(&seed) % 100 >= refusal_percent)
        end = &(*end)->next;
    struct ibv_send_wr *rest = *end;
    *end = NULL;
    const int error = work ? real.post_send(qp, work, refused) : 0;
    *end = rest;
    if (error || !rest)
        return error;
    *refused = rest;
    return no_room();
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    return cq == held ? 0 : real.poll_cq(cq, most, completions);
}

static wb_verbs_proxy *engine_of(const world_rank *rank)
{
    expect(rank->comm->engine->ops == &wb_verbs_engine);
    return (wb_verbs_proxy *)rank->comm->engine;
}

void verbs_driver_watch(world_rank *rank)
{
    struct ibv_context_ops *ops = &engine_of(rank)->devices->context->ops;
    if (ops->post_send != post_send)
        real = *ops;
    ops->post_send = post_send;
    ops->poll_cq = poll_cq;
    refusal_percent = seed = 0;
    rejecting = false;
    held = NULL;
    posts = refusals = 0;
}

void verbs_driver_refuse_at_random(unsigned percent)
{
    refusal_percent = percent;
}

void verbs_driver_reject_next_post(void)
{
    rejecting = true;
}

void verbs_driver_hold_completions(world_rank *rank, int peer)
{
    const wb_verbs_proxy *verbs = engine_of(rank);
    held = verbs->links[verbs->proxy.first_queue[peer]].pair.cq;
}

uint64_t verbs_driver_posts(void)
{
    return posts;
}

uint64_t verbs_driver_refusals(void)
{
    return refusals;
}

bool verbs_driver_queue_has_failed(world_rank *rank, int peer)
{
    const wb_proxy *proxy = &engine_of(rank)->proxy;
    world_pause_engine(rank, true);
    const bool failed = proxy->queues[proxy->first_queue[peer]].syndrome;
    world_pause_engine(rank, false);
    return failed;
}

static wb_verbs_library real_verbs;
static wb_mlx5_library real_mlx5;

static bool disown(struct ibv_device *device)
{
    (void)device;
    return false;
}

static struct ibv_qp *create_without_inline_room(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    errno = EINVAL;
    return wanted->cap.max_inline_data ? NULL : real_verbs.ibv_create_qp(pd, wanted);
}

void verbs_driver_pose_as_another_maker(bool posing)
{
    if (wb_mlx5_load() != WB_OK)
        abort();
    if (!real_verbs.ibv_create_qp) {
        real_verbs = wb_verbs;
        real_mlx5 = wb_mlx5;
    }
    wb_mlx5.mlx5dv_is_supported = posing ? disown : real_mlx5.mlx5dv_is_supported;
    wb_verbs.ibv_create_qp = posing ? create_without_inline_room : real_verbs.ibv_create_qp;
}
