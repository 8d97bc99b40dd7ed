// How the warps that find dq and dk add up the terms of the gates' gradients. Each has 16 tokens
// and half of the keys.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_TERMS_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_TERMS_CUH

#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/linear_attention/intra_triangles.cuh"

constexpr int SUMMING_WARPS = 2 * CHUNK_BLOCKS;
constexpr int SUMMING_THREADS = SUMMING_WARPS * WARP;

// A value for each of this lane's two rows of a block.
struct RowSums {
    float of[2] = {};

    DEVICE void add_products(const Accumulator &a, const Accumulator &b) {
        UNROLLED (e, 8)
            of[e / 2 % 2] = fmaf(a.x[e], b.x[e], of[e / 2 % 2]);
    }

    // Adds up the lanes of each row, and writes the block's 16 sums.
    DEVICE void store(float *to) {
        UNROLLED (r, 2) {
            of[r] += __shfl_xor_sync(ALL_LANES, of[r], 1);
            of[r] += __shfl_xor_sync(ALL_LANES, of[r], 2);
            if (lane_index() % 4 == 0)
                to[row_of(2 * r)] = of[r];
        }
    }
};

// Of two lanes that are `distance` apart, the lower gets their sum of `low`, and the other of
// `high`.
DEVICE float trade_and_add(float low, float high, int distance) {
    const bool upper = lane_index() & distance;
    return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
}

// Writes the 16 column sums of a block.
DEVICE void store_column_sums(const Accumulator &a, float *to) {
    float sum = trade_and_add(trade_and_add(a.x[0] + a.x[2], a.x[4] + a.x[6], 16),
                              trade_and_add(a.x[1] + a.x[3], a.x[5] + a.x[7], 16), 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 4);
    if (!(lane_index() & 4))
        to[column_of(0) + lane_index() / 16 * 8 + lane_index() / 8 % 2] = sum;
}

// Each warp's part of the GateTerms.
struct alignas(8) TermParts {
    float by_row[2][GateTerms::KINDS][CHUNK];
    float by_column[2][CHUNK_BLOCKS][CHUNK];
    float traces[SUMMING_WARPS];
};

// Writes the chunk's GateTerms. The sum over j < t <= i equals the row sums minus the column sums,
// both from t on. The trace <S, dS> belongs to every decay.
template <bool DELTA_RULE>
DEVICE void write_terms(const TermParts &parts, const Gates &gates, unsigned thread,
                        GateTerms &to) {
    const int kind = int(thread / CHUNK);
    const int token = int(thread % CHUNK);
    if (kind >= GateTerms::KINDS)
        return;
    float columns = 0;
    UNROLLED (half, DELTA_RULE ? 2 : 1)
        UNROLLED (i, CHUNK_BLOCKS)
            columns += i >= token / BLOCK ? parts.by_column[half][i][token] : 0;
    float sum = parts.by_row[0][kind][token] + parts.by_row[1][kind][token];
    if (kind == GateTerms::THROUGH)
        sum -= DELTA_RULE ? columns : columns * gates.beta[token];
    if (kind == GateTerms::BETA && !DELTA_RULE)
        sum += columns;
    if (kind == GateTerms::THROUGH && token == CHUNK - 1)
        UNROLLED (warp, SUMMING_WARPS)
            sum = fmaf(decay_over(gates.level[token]), parts.traces[warp], sum);
    to.of[kind][token] = sum;
}

#endif
