/* A kernel with one put and signal, whose peer, places and size the compiler does not know. */
#include <warpbell/device.h>

__global__ void put_and_signal(wb_ctx ctx, int peer, wb_buffer buffer, size_t to, size_t from,
                               size_t bytes, size_t signal, uint64_t value, wb_status *status)
{
    *status =
        wb_put_signal(wb_link_to(ctx, peer, (int)blockIdx.x), wb_at(buffer, to),
                      wb_at(buffer, from), bytes, wb_at(buffer, signal), OPERATION, value, SCOPE);
}
