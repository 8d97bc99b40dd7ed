// Sums across the lanes of a warp.
#ifndef BACKEND_CUDA_PRIMITIVES_LANES_CUH
#define BACKEND_CUDA_PRIMITIVES_LANES_CUH

#include "backend_cuda/primitives/element.cuh"

DEVICE float sum_over_warp(float x) {
    UNROLLED (round, 5)
        x += __shfl_xor_sync(ALL_LANES, x, 1 << round);
    return x;
}

// A transposing reduction. Each of WIDTH adjacent lanes holds WIDTH values, given as two halves,
// and lane i gets the sum of every lane's value i. Each round halves the values that a lane holds,
// so the whole takes about one shuffle a value.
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
