// Carry propagation for the scans: turns the summaries of a split sequence into its boundary
// states.
//
// A thread takes one element of one sequence's state across all boundaries. It reads each summary
// once, and overwrites it with the true value.
#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/scan/scan.h"

namespace {

constexpr int THREADS = 128;
constexpr int AT_ONCE = 8; // boundaries whose loads are in flight together

__global__ void __launch_bounds__(THREADS)
    carry_kernel(const __grid_constant__ sequences s, const __grid_constant__ segmentation split,
                 float *boundaries, int64_t width, bool backward) {
    const int64_t index = block_index() * THREADS + threadIdx.x;
    const Boundaries own = boundaries_of(s, split, index / width);
    if (own.count < 2)
        return;
    const int64_t step = (backward ? -2 : 2) * width;
    float *at =
        boundaries + (own.first + (backward ? own.count - 1 : 0)) * 2 * width + index % width;
    float value = *at;
    for (int64_t left = own.count - 1; left > 0; left -= AT_ONCE) {
        float added[AT_ONCE];
        float factor[AT_ONCE];
        UNROLLED (i, AT_ONCE) {
            added[i] = i < left ? at[(i + 1) * step] : 0;
            factor[i] = i < left ? at[(i + 1) * step + width] : 0;
        }
        UNROLLED (i, AT_ONCE) {
            at += step;
            value = fmaf(factor[i], value, added[i]);
            if (i < left)
                *at = value;
        }
    }
}

} // namespace

cudaError_t launch_carry(const sequences *s, const segmentation *split, float *boundaries,
                         int64_t width, bool backward, cudaStream_t stream) {
    return launch(carry_kernel, grid_of(ceil_div(s->count * width, THREADS)), THREADS, 0, stream,
                  *s, *split, boundaries, width, backward);
}
