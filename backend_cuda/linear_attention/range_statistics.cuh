// Statistics of consecutive tokens of one head, from which the range check estimates the operands
// of the f16 kernels (see range_check.h).
//
// The names are those of core/families/recurrence.h. q and k are taken after their norms and
// `scale`, and "raw" ones as the caller has them. A write is beta k v^T, which a token adds to S,
// or q d_out^T, which it adds to dS.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_RANGE_STATISTICS_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_RANGE_STATISTICS_CUH

#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/linear_attention/range_check.h"

// The arguments of both kernels of the check.
struct range_call {
    attention_call pass;
    void *statistics;
    int32_t *exceeded;
    bool wrote_gates;
};

// The size of one row of a tensor, or of a whole state.
struct Size {
    float squares;
    float largest;

    DEVICE void add(float x) {
        squares = fmaf(x, x, squares);
        largest = fmaxf(largest, fabsf(x));
    }

    // Combines the sizes of WIDTH adjacent lanes.
    template <int WIDTH>
    DEVICE void gather() {
#pragma unroll
        for (int distance = 1; distance < WIDTH; distance *= 2) {
            squares += __shfl_xor_sync(ALL_LANES, squares, distance);
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        }
    }
};

struct TokenRows {
    Size q;
    Size k;
    Size v;
    Size d_out;      // after ssd's gate
    float longest_q; // in the chunk, with `scale`
};

struct RangeFields {
    enum Field {
        // Sums of squares: the norms of q and k, and the mean elements of the others.
        Q,
        RAW_Q,
        K,
        RAW_K,
        BETA,
        V,
        U,
        WRITES,
        D_OUT,
        D_WRITES,
        // Other sums:
        TOKENS,
        LOG_DECAY,
        GROWTH_OF_SQUARES, // the most that the writes can add to the square of S
        GROWTH,            // or, where that has no bound, to S
        // The sum of the logarithms of the steps that lengthen S. The fields after it are maxima.
        LOG_EXPANSION,
        STEADY,  // the size of S at which a token's decay takes as much as its write adds
        OPERAND, // the largest operand that does not depend on S
        GAIN,    // the largest factor on S in an operand that does
        NON_FINITE_INPUT,
        NON_FINITE_RESULT,
        // WRITES and RAW_K as they have decayed at the end, and D_WRITES and RAW_Q at the start:
        LAST_WRITES,
        LAST_RAW_K,
        FIRST_D_WRITES,
        FIRST_RAW_Q,
        FIELDS
    };
};

struct alignas(16) RangeStatistics : RangeFields {
    float of[FIELDS];

    DEVICE void append(const RangeStatistics &later) {
        const float own_decay = exponential(2 * of[LOG_DECAY]);
        const float later_decay = exponential(2 * later.of[LOG_DECAY]);
        UNROLLED (i, FIELDS)
            of[i] = i < STEADY           ? of[i] + later.of[i]
                    : i < LAST_WRITES    ? fmaxf(of[i], later.of[i])
                    : i < FIRST_D_WRITES ? fmaf(of[i], later_decay, later.of[i])
                                         : fmaf(later.of[i], own_decay, of[i]);
    }

    // Combines the statistics of all lanes in their order, and leaves the result in the first lane.
    DEVICE void gather() {
#pragma unroll 1
        for (int distance = 1; distance < WARP; distance *= 2) {
            RangeStatistics later;
            UNROLLED (i, FIELDS)
                later.of[i] = __shfl_down_sync(ALL_LANES, of[i], distance);
            append(later);
        }
    }

    // A token with a non-finite input contributes no sizes, and so cannot change how the other
    // sequences are computed.
    static DEVICE RangeStatistics of_token(const attention_call &c, const TokenRows &rows,
                                           const TokenGates &gates) {
        RangeStatistics s = {};
        const float log_decay = fmaxf(gates.log_decay, STRONGEST_DECAY);
        if (isnan(gates.log_decay) || !isfinite(rows.q.squares + rows.k.squares + rows.v.squares +
                                                rows.d_out.squares + gates.beta + log_decay)) {
            s.of[NON_FINITE_INPUT] = 1;
            return s;
        }
        constexpr float LEAST_BETA = 1e-12F; // so that its square is not taken for 0
        const float beta = gates.beta == 0 ? 0 : fmaxf(fabsf(gates.beta), LEAST_BETA);
        const float q_norm = c.l2norm ? c.scale * rsqrtf(rows.q.squares + L2_EPSILON) : c.scale;
        const float k_norm = c.l2norm ? rsqrtf(rows.k.squares + L2_EPSILON) : 1;
        s.of[Q] = rows.q.squares * q_norm * q_norm;
        s.of[RAW_Q] = rows.q.squares;
        s.of[K] = rows.k.squares * k_norm * k_norm;
        s.of[RAW_K] = rows.k.squares;
        s.of[BETA] = beta * beta;
        s.of[V] = rows.v.squares / float(c.value_dim);
        s.of[U] = s.of[BETA] * s.of[V];
        s.of[WRITES] = s.of[U] * s.of[K];
        s.of[D_OUT] = rows.d_out.squares / float(c.value_dim);
        s.of[D_WRITES] = s.of[Q] * s.of[D_OUT];
        s.of[TOKENS] = 1;
        s.of[LOG_DECAY] = fminf(log_decay, 0);
        s.of[LAST_WRITES] = s.of[WRITES];
        s.of[LAST_RAW_K] = s.of[RAW_K];
        s.of[FIRST_D_WRITES] = s.of[D_WRITES];
        s.of[FIRST_RAW_Q] = s.of[RAW_Q];
        s.bound_token(c, rows, gates.beta, log_decay, k_norm);
        return s;
    }

  private:
    // Bounds what one token can do to the size of S. For gated_delta that size is the norm of the
    // longest column, which a token with lambda = beta |k|^2 in [0, 2] can lengthen only by its
    // write. For ssd it is the largest element.
    DEVICE void bound_token(const attention_call &c, const TokenRows &rows, float beta,
                            float log_decay, float k_norm) {
        const float k = sqrtf(of[K]);
        const float lambda = c.delta_rule ? beta * of[K] : 0;
        const float write = fabsf(beta) * (c.delta_rule ? k : rows.k.largest) * rows.v.largest;
        if (lambda > 0 && lambda < 1.99F)
            of[GROWTH_OF_SQUARES] = write * write / (lambda * (2 - lambda));
        else
            of[GROWTH] = write;
        // These bounds use log x <= x - 1, and 1 / (1 - exp(-x)) <= 1 + 1 / x.
        const float log_factor = log_decay + fmaxf(fabsf(1 - lambda) - 1, 0);
        of[LOG_EXPANSION] = fmaxf(log_factor, 0);
        of[STEADY] = write == 0 ? 0 : log_factor < 0 ? write * (1 - 1 / log_factor) : INFINITY;

        const float on_residual = fmaxf(1, fabsf(beta) * fmaxf(1, k_norm));
        of[GAIN] = c.delta_rule ? on_residual * k : 0;
        const float weight =
            (c.l2norm ? fabsf(c.scale) : rows.longest_q) * k * (c.delta_rule ? 1 : fabsf(beta));
        of[OPERAND] = fmaxf(fmaxf(on_residual * rows.v.largest, weight), rows.d_out.largest);
        if (c.delta_rule) // T, and the columns of a summary that start as the identity
            of[OPERAND] = fmaxf(of[OPERAND], fmaxf(2 * fabsf(beta), 64 / k_norm));
    }
};
static_assert(sizeof(RangeStatistics) == RANGE_STATISTICS_BYTES);

DEVICE RangeStatistics &statistics_of(const range_call &c, int64_t chunk, int head) {
    return static_cast<RangeStatistics *>(c.statistics)[chunk * c.pass.heads + head];
}

cudaError_t launch_range_measure(const range_call &c, cudaStream_t stream);

#endif
