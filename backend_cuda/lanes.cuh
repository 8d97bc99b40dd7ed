// Sums across the lanes of a warp.
#ifndef BACKEND_CUDA_LANES_CUH
#define BACKEND_CUDA_LANES_CUH

#include "backend_cuda/element.cuh"

DEVICE float sum_over_warp(float x) {
    UNROLLED (round, 5)
        x += __shfl_xor_sync(ALL_LANES, x, 1 << round);
    return x;
}

// Each of WIDTH adjacent lanes has WIDTH values, in two halves, and gets the sum over those lanes
// of the one at its own index. Every step halves the values, so it takes one shuffle for each.
template <int WIDTH>
DEVICE float sum_across_lanes(const float *low, const float *high) {
    const bool upper = lane_index() & WIDTH / 2;
    float kept[WIDTH / 2];
    UNROLLED (i, WIDTH / 2)
        kept[i] = (upper ? high[i] : low[i]) +
                  __shfl_xor_sync(ALL_LANES, upper ? low[i] : high[i], WIDTH / 2);
    if constexpr (WIDTH == 2)
        return kept[0];
    else
        return sum_across_lanes<WIDTH / 2>(kept, kept + WIDTH / 4);
}

#endif
