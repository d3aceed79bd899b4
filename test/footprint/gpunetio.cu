/* warpbell.cu's kernel for GPUNetIO, the engine of NCCL's device API. */
#include <cuda.h> /* GPUNetIO takes slower paths unless it sees CUDA_VERSION */

#include <nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>

__global__ void put_and_signal(doca_gpu_dev_verbs_qp *qps, int peer, doca_gpu_dev_verbs_addr to,
                               doca_gpu_dev_verbs_addr from, size_t bytes,
                               doca_gpu_dev_verbs_addr signal, doca_gpu_dev_verbs_addr sink,
                               uint64_t value)
{
    doca_gpu_dev_verbs_put_signal<DOCA_GPUNETIO_VERBS_SIGNAL_OP_ADD,
                                  DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_GPU,
                                  DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB>(
        qps + peer, to, from, bytes, signal, sink, value);
}
