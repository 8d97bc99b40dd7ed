// The backward state pass on tensor cores: its equations, and the results of its intra-chunk pass.
// With the matrices of intra_delta.cuh, and X = (I + strict_lower(diag(beta) K K^T o Gamma))^-1:
//
//     W = X^T (P^T dO + diag(exp(G_last - G)) K dS)
//     dS <- exp(G_last) dS + Q^T diag(exp G) dO - K^T diag(exp G) diag(beta) W
//
// For ssd, X is the identity and the last term is missing. The first token's decay is a factor of
// all of dS. It is applied last and in f32, so that no operand underflows however strong it is. In
// an ill-conditioned chunk, X and the operands that multiply K and X are held as two terms.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_INTRA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_INTRA_CUH

#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/linear_attention/intra_triangles.cuh"

struct Diagonals {
    float key_write[CHUNK]; // on K dS
    float query[CHUNK];     // on dO
    float recall[CHUNK];    // on W, for dS
    float beta[CHUNK];      // on W, for dv
    float first_decay;
    float later_decay;
    // The low terms of X, or null if the chunk is well conditioned.
    const LaneOrdered<RIGHT> *x_low;
    float unused[4];
};

// The intra-chunk results for one chunk of one head. The blocks are transposed, except for the
// sm_90a kernels.
struct Intra {
    LaneOrdered<RIGHT> p[TRIANGLE];
    Diagonals diagonals;
    LaneOrdered<RIGHT> x[TRIANGLE];
};
static_assert(sizeof(Intra) == BACKWARD_INTRA_BYTES);

// Returns the low terms of X for one chunk of one head. They are always transposed.
DEVICE LaneOrdered<RIGHT> *low_terms_of(const attention_call &c, int64_t chunk, int head) {
    static_assert(sizeof(Intra::x) == BACKWARD_LOW_TERMS_BYTES);
    return static_cast<LaneOrdered<RIGHT> *>(c.low_terms) + (chunk * c.heads + head) * TRIANGLE;
}

DEVICE Intra &intra_of(const attention_call &c, int64_t chunk, int head) {
    return static_cast<Intra *>(c.intra_results)[chunk * c.heads + head];
}

DEVICE StateView in_pool(const attention_call &c, const WorkTile &work_tile, const view &pool,
                         int64_t sequence) {
    return state_view(pool, pool.data ? sequence : -1, work_tile.head, c.key_dim,
                      work_tile.first_column, c.value_dim);
}

// Returns the summary that the split reduction writes for a segment, or -1 if it skips the segment.
DEVICE int backward_summary(const attention_call &c, const scheduled_segment &segment) {
    if (c.work.summarises)
        return segment.mirror + int(segment.sequence);
    return segment.first ? -1 : segment.mirror;
}

// Returns the work tile's part of the first `columns` columns of a summary.
DEVICE StateView in_summary(const attention_call &c, const WorkTile &work_tile, int summary,
                            int columns) {
    return state_view(c.summaries, summary, work_tile.head, c.keys, work_tile.first_column,
                      columns);
}

#endif
