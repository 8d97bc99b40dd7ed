// Adds up partial gradients in a fixed order, so that no kernel needs float atomics and every run
// gives the same bits.
//
// A block owns adjacent elements of one row. When there are many parts, each of its warps takes
// every WAYS-th part of the same 32 elements. Each part is read once.
#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/primitives/element.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MANY_PARTS = 32;

template <int WAYS>
__global__ void __launch_bounds__(THREADS)
    partial_sums_kernel(const __grid_constant__ partial_sums f) {
    constexpr int WIDTH = THREADS / WAYS;
    __shared__ float sums[WAYS][WIDTH];
    if (!holds(f.condition))
        return;
    const int way = int(threadIdx.x / WIDTH);
    const int column = int(threadIdx.x % WIDTH);
    const int64_t rest = block_index() / f.rows;
    const int64_t row = block_index() - rest * f.rows;
    const int64_t group = rest % f.groups;
    const int64_t i = rest / f.groups * WIDTH + column;
    const bool wanted = f.first ? i >= *f.first && i < *f.end : i < f.length;

    const float *parts = f.parts + group * f.count * f.part_pitch + row * f.length + i;
    float sum = 0;
#pragma unroll 8
    for (int64_t part = way; wanted && part < f.count; part += WAYS)
        sum += parts[part * f.part_pitch];
    if constexpr (WAYS > 1) {
        sums[way][column] = sum;
        __syncthreads();
        UNROLLED (other, WAYS - 1)
            sum += sums[other + 1][column];
    }
    if (wanted && way == 0)
        store_float(element_at(f.to, i / f.time, i % f.time, group, row), f.to.dtype, sum);
}

template <int WAYS>
cudaError_t launch_in_ways(const partial_sums &f, cudaStream_t stream) {
    const int64_t blocks = ceil_div(f.length, THREADS / WAYS) * f.groups * f.rows;
    return launch(partial_sums_kernel<WAYS>, grid_of(blocks), THREADS, 0, stream, f);
}

} // namespace

cudaError_t launch_partial_sums(const partial_sums *f, cudaStream_t stream) {
    if (!f->to.dtype || !f->length)
        return cudaSuccess;
    return f->count >= MANY_PARTS ? launch_in_ways<THREADS / WARP>(*f, stream)
                                  : launch_in_ways<1>(*f, stream);
}
