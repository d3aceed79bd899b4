/* GPUNetIO, the engine of NCCL's device API, on queues that are filled in by hand. */
#ifndef WB_TEST_GPUNETIO_H
#define WB_TEST_GPUNETIO_H

#include "bench/posters.h"

#if __has_include(<nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>)
#define HAVE_GPUNETIO 1

#include <cuda.h> /* GPUNetIO takes slower paths unless it sees CUDA_VERSION */

#include <nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>

/* In its faster form: sharing across the GPU as ours does, but with the doorbell mode fixed. */
constexpr auto SHARING = DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_GPU;
constexpr auto HANDLER = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;

struct gpunetio_poster {
    doca_gpu_dev_verbs_qp *qps;

    __device__ doca_gpu_dev_verbs_qp *queue(uint32_t nth) const
    {
        return qps + nth;
    }

    __device__ bool put(doca_gpu_dev_verbs_qp *qp, size_t offset, bool) const
    {
        doca_gpu_dev_verbs_put<SHARING, HANDLER>(qp, {0x10000000 + offset, 1},
                                                 {0x20000000 + offset, 2}, PUT_BYTES);
        return true;
    }
};

/* Its best mode, which needs a caller who knows which put is its last to a queue. */
struct gpunetio_late_doorbell : gpunetio_poster {
    __device__ bool put(doca_gpu_dev_verbs_qp *qp, size_t offset, bool last) const
    {
        const uint64_t index = doca_gpu_dev_verbs_reserve_wq_slots<SHARING>(qp, 1);
        doca_gpu_dev_verbs_wqe_prepare_write(
            qp, doca_gpu_dev_verbs_get_wqe_ptr(qp, index), index,
            DOCA_GPUNETIO_IB_MLX5_OPCODE_RDMA_WRITE, DOCA_GPUNETIO_IB_MLX5_WQE_CTRL_CQ_UPDATE, 0,
            0x10000000 + offset, 1, 0x20000000 + offset, 2, PUT_BYTES);
        doca_gpu_dev_verbs_mark_wqes_ready<SHARING>(qp, index, index);
        if (last)
            doca_gpu_dev_verbs_submit<SHARING, DOCA_GPUNETIO_VERBS_SYNC_SCOPE_GPU, HANDLER>(
                qp, index + 1);
        return true;
    }
};

struct gpunetio_queues {
    static constexpr size_t RING_BYTES = DEEPEST * 64, QUEUE_BYTES = 2 * RING_BYTES + 4096;
    doca_gpu_dev_verbs_qp *qps;
    uint8_t *memory, *doorbells;

    gpunetio_queues()
    {
        expect_cuda(cudaMalloc(&qps, MOST_QUEUES * sizeof *qps));
        expect_cuda(cudaMalloc(&memory, MOST_QUEUES * QUEUE_BYTES));
        expect_cuda(cudaMallocHost(&doorbells, MOST_QUEUES * 4096));
    }

    /* Each has a doorbell page of its own, unless they are to share `doorbell`. */
    void empty(uint32_t count, uint64_t *doorbell = nullptr) const
    {
        std::vector<doca_gpu_dev_verbs_qp> copies(count);
        for (uint32_t i = 0; i < count; i++) {
            doca_gpu_dev_verbs_qp &qp = copies[i];
            qp.sq_num = 7;
            qp.sq_num_shift8 = qp.sq_num << 8;
            qp.sq_num_shift8_be = __builtin_bswap32(qp.sq_num_shift8);
            qp.sq_num_shift8_be_3ds = __builtin_bswap32(qp.sq_num_shift8 | 3);
            qp.sq_wqe_num = DEEPEST;
            qp.sq_wqe_mask = DEEPEST - 1;
            qp.sq_wqe_daddr = memory + i * QUEUE_BYTES;
            qp.sq_dbrec = (__be32 *)(qp.sq_wqe_daddr + 2 * RING_BYTES);
            qp.sq_db = doorbell ? doorbell : (uint64_t *)(doorbells + i * 4096);
            qp.cq_sq.cqe_daddr = qp.sq_wqe_daddr + RING_BYTES;
            qp.cq_sq.cqe_num = DEEPEST;
            qp.cq_sq.cqe_mask = DEEPEST - 1;
            qp.nic_handler = HANDLER;
        }
        copy_now(qps, copies.data(), count * sizeof *qps);
    }

    void expect_rung(row shape) const
    {
        std::vector<doca_gpu_dev_verbs_qp> copies(shape.queues);
        copy_now(copies.data(), qps + shape.first_queue, shape.queues * sizeof *qps);
        for (const doca_gpu_dev_verbs_qp &qp : copies)
            expect(qp.sq_wqe_pi == shape.puts() / shape.queues);
    }
};
#endif

inline void say_if_gpunetio_is_missing()
{
#ifndef HAVE_GPUNETIO
    printf("GPUNetIO skipped: NCCL's headers were not found. Build with NCCL_HOME set to NCCL 2.28 "
           "or later.\n");
#endif
}

#endif
