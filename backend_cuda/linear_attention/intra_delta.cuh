// The chunked gated delta rule on tensor cores: its equations, and the results of its intra-chunk
// pass. This is the WY form of Yang et al. (arXiv:2406.06484), with the decays of Gated DeltaNet
// (arXiv:2412.06464).
//
// Within a chunk, G is the running sum of log_decay, and Gamma_ij = exp(G_i - G_j) for i >= j:
//
//     T = (I + strict_lower(diag(beta) K K^T o Gamma))^-1 diag(beta)
//     P = lower(Q K^T o Gamma)
//     U = T (V - diag(exp G) K S)
//     O = diag(exp G) Q S + P U
//     S <- exp(G_last) S + K^T diag(exp(G_last - G)) U
//
// T and P do not depend on S, so the intra-chunk pass computes them for all chunks at once. The
// state pass then runs the last three lines, one chunk after another. Q and K are never rewritten:
// `scale` and the l2 norm are multiplied into T, P and the three diagonals.
//
// In an ill-conditioned chunk (core/families/conditioning.h), T is exact to f32. Four operands are
// then held as two 16-bit terms each: T, the S of K S, the residual that T multiplies, and the U of
// the update.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_INTRA_DELTA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_INTRA_DELTA_CUH

#include "backend_cuda/linear_attention/intra_triangles.cuh"
#include "backend_cuda/linear_attention/segment_states.cuh"

struct Diagonals {
    float recall[CHUNK];     // -exp(G), on K S
    float query[CHUNK];      // exp(G), on Q S
    float key_write[CHUNK];  // exp(G_last - G), on U
    alignas(32) float decay; // exp(G_last)
    // The low terms of T, or null if the chunk is well conditioned.
    const LaneOrdered<RIGHT> *t_low;
};

// The intra-chunk results that every state pass keeps in shared memory.
struct Coefficients {
    LaneOrdered<RIGHT> t[TRIANGLE];
    Diagonals diagonals;
};

// All intra-chunk results for one chunk of one head.
struct Intra {
    Coefficients coefficients;
    LaneOrdered<LEFT> p[TRIANGLE];
    LaneOrdered<RIGHT> t_low[TRIANGLE];
};
static_assert(sizeof(Intra) == DELTA_INTRA_BYTES);

DEVICE Intra &intra_of(const attention_call &c, int64_t chunk, int head) {
    return static_cast<Intra *>(c.intra_results)[chunk * c.heads + head];
}

// Returns a block of the residual (V - diag(exp G) K S)^T, from the blocks of V^T and (K S)^T.
template <class T>
DEVICE Accumulator subtract(const Fragment &v, const ColumnFactors &factor,
                            const Accumulator &recalled) {
    Accumulator x = unpack<T>(v);
    UNROLLED (e, 8)
        x.x[e] = fmaf(factor[e], recalled.x[e], x.x[e]);
    return x;
}

// Returns the number of columns of [N | M] that a segment needs. A first segment needs no M.
DEVICE int summary_width(const attention_call &c, const scheduled_segment &segment) {
    return c.summary_columns + (segment.first ? 0 : c.keys);
}

DEVICE StateView summary_end(const attention_call &c, const WorkTile &work_tile,
                             const scheduled_segment &segment) {
    return state_view(c.summaries, segment.summary, work_tile.head, c.keys, work_tile.first_column,
                      summary_width(c, segment));
}

#endif
