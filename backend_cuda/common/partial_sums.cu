// Adds up partial gradients in a fixed order, so that no kernel needs float atomics and every run
// gives the same bits.
//
// A block owns adjacent elements of one row. When there are many parts, each of its warps takes
// every WAYS-th part of the same 32 elements. If that gives too few blocks, as with a narrow norm's
// weight, a first launch shares the parts out as well, and leaves its sums in the first of them.
#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/primitives/element.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MANY_WAYS = THREADS / WARP;
constexpr int MANY_PARTS = 32;
// These set the order of the sums, so they do not depend on the device.
constexpr int ENOUGH_BLOCKS = 512;
constexpr int SHARE_PARTS = 128; // the fewest that are worth a block of the first launch

// The grid's third axis has the shares.
template <int WAYS>
__global__ void __launch_bounds__(THREADS)
    partial_sums_kernel(const __grid_constant__ partial_sums f) {
    constexpr int WIDTH = THREADS / WAYS;
    __shared__ float sums[WAYS][WIDTH];
    pdl_trigger();
    const int way = int(threadIdx.x / WIDTH);
    const int column = int(threadIdx.x % WIDTH);
    const int64_t rest = block_index() / f.rows;
    const int64_t row = block_index() - rest * f.rows;
    const int64_t group = rest % f.groups;
    const int64_t i = rest / f.groups * WIDTH + column;
    pdl_wait();
    if (!holds(f.condition))
        return;
    const bool wanted = f.first ? i >= *f.first && i < *f.end : i < f.length;

    float *parts = f.parts + group * f.group_pitch + row * f.length + i;
    float sum = 0;
#pragma unroll 8
    for (int64_t part = blockIdx.z + way * gridDim.z; wanted && part < f.count;
         part += WAYS * gridDim.z)
        sum += parts[part * f.part_pitch];
    if constexpr (WAYS > 1) {
        sums[way][column] = sum;
        __syncthreads();
        UNROLLED (other, WAYS - 1)
            sum += sums[other + 1][column];
    }
    if (!wanted || way)
        return;
    if (gridDim.z > 1)
        parts[blockIdx.z * f.part_pitch] = sum;
    else
        store_float(element_at(f.to, i / f.time, i % f.time, group, row), f.to.dtype, sum);
}

int64_t count_blocks(const partial_sums &f, int ways) {
    return ceil_div(f.length, THREADS / ways) * f.groups * f.rows;
}

template <int WAYS>
cudaError_t launch_in_ways(const partial_sums &f, int64_t shares, cudaStream_t stream) {
    dim3 grid = grid_of(count_blocks(f, WAYS));
    grid.z = unsigned(shares);
    return launch_dependent(partial_sums_kernel<WAYS>, grid, THREADS, 0, stream, f);
}

} // namespace

cudaError_t launch_partial_sums(const partial_sums *f, cudaStream_t stream) {
    if (!f->to.dtype || !f->length)
        return cudaSuccess;
    partial_sums last = *f;
    const int64_t shares =
        min64(ENOUGH_BLOCKS / count_blocks(*f, MANY_WAYS), f->count / SHARE_PARTS);
    if (shares > 1) {
        CUDA_TRY(launch_in_ways<MANY_WAYS>(*f, shares, stream));
        last.count = shares;
    }
    return last.count >= MANY_PARTS ? launch_in_ways<MANY_WAYS>(last, 1, stream)
                                    : launch_in_ways<1>(last, 1, stream);
}
