/* What ThreadSanitizer must be told about libmlx5, which it does not instrument. */
#include <infiniband/verbs.h>

#include "nic.h"

#ifdef __SANITIZE_THREAD__

static struct ibv_context_ops real;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    nic_lock();
    int result = real.post_send(qp, work, refused);
    nic_unlock();
    return result;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    int count = real.poll_cq(cq, most, completions);
    if (count > 0) {
        nic_lock();
        nic_unlock();
    }
    return count;
}

/* It sees neither libmlx5's doorbell nor its load of a CQE. The model's lock stands in for both. */
void nic_show_order_to_sanitizer(const struct ibv_cq *cq)
{
    struct ibv_context_ops *ops = &cq->context->ops;
    if (!real.post_send)
        real = *ops;
    ops->post_send = post_send;
    ops->poll_cq = poll_cq;
}

#else

void nic_show_order_to_sanitizer(const struct ibv_cq *cq)
{
    (void)cq;
}

#endif
