/* Finds WQEs that no CQE will ever cover (rule 27). */
#include <stdlib.h>

#include "wqe.h"

static const uint8_t *block_at(const nic_qp *qp, const uint8_t *ring, uint64_t index)
{
    return ring + index % qp->depth * NIC_BLOCK_BYTES;
}

static uint64_t count_unsignalled_tail(const nic_qp *qp, const uint8_t *ring)
{
    uint64_t count = 0;
    for (uint64_t index = qp->sq.reported; index < qp->sq.rung;) {
        const uint8_t *control = block_at(qp, ring, index);
        count = nic_is_signalled(control) ? 0 : count + 1;
        index += nic_blocks_of(control);
    }
    return count;
}

/* A slot left from an earlier lap has another index. */
static uint64_t count_unrung(const nic_qp *qp, const uint8_t *ring)
{
    uint64_t count = 0;
    for (uint64_t index = qp->sq.rung; index < qp->sq.reported + qp->depth; index++) {
        const uint8_t *control = block_at(qp, ring, index);
        count += nic_load_be(control + 1, 2) == (uint16_t)index &&
                 nic_load_be(control + 4, 3) == qp->object.id;
    }
    return count;
}

static void catch_up(nic_qp *qp)
{
    if (!qp->sq.dbrec_wanted)
        return;
    nic_read_dbrec(qp);
    nic_memory_sync();
    nic_follow_dbrec(qp);
}

model_stranded model_find_stranded(int adapter)
{
    model_stranded found = {0};
    nic_lock();
    nic_poll_doorbells();
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp)) {
        catch_up(qp);
        if (qp->state != NIC_RTS || (adapter != -1 && adapter != qp->object.adapter->index))
            continue;
        uint8_t *ring = nic_allocate(qp->ring.bytes);
        nic_memory_read(ring, qp->ring);
        nic_memory_sync();
        found.unrung += count_unrung(qp, ring);
        found.unsignalled += count_unsignalled_tail(qp, ring);
        free(ring);
    }
    nic_unlock();
    return found;
}
