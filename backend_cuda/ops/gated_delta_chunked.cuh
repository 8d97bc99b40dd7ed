// The chunked gated delta rule on tensor cores: what its kernels share.
//
// In a chunk, G is the running sum of log_decay, and Gamma_ij = exp(G_i - G_j) for i >= j:
//
//     T = (I + strict_lower(diag(beta) K K^T o Gamma))^-1 diag(beta)
//     P = lower(Q K^T o Gamma)
//     U = T (V - diag(exp G) K S)
//     O = diag(exp G) Q S + P U
//     S <- exp(G_last) S + K^T diag(exp(G_last - G)) U
//
// T and P do not depend on S, so `prepare` makes them for all chunks at once, and `walk` runs the
// last three lines chunk after chunk. Q and K stay as the caller has them: `scale` and the l2 norm
// are folded into T, P and the three diagonals.
//
// In an ill-conditioned chunk (core/conditioning.h), T is exact to f32. It, the S of K S, the
// residual that T multiplies and the U of the update are then each held as two terms.
#ifndef BACKEND_CUDA_OPS_GATED_DELTA_CHUNKED_CUH
#define BACKEND_CUDA_OPS_GATED_DELTA_CHUNKED_CUH

#include "backend_cuda/ops/gated_delta.h"
#include "backend_cuda/schedule.cuh"
#include "backend_cuda/triangles.cuh"

struct Diagonals {
    float recall[CHUNK];        // -exp(G), on K S
    float query[CHUNK];         // exp(G), on Q S
    float carry[CHUNK];         // exp(G_last - G), on U
    alignas(32) float decay;    // exp(G_last)
    const Parked<RIGHT> *t_low; // the low terms of T; null if the chunk is well conditioned
};

// The part of a record that every walk keeps in shared memory.
struct Coefficients {
    Parked<RIGHT> t[TRIANGLE];
    Diagonals diagonals;
};

// One chunk of one head.
struct Record {
    Coefficients coefficients;
    Parked<LEFT> p[TRIANGLE];
    Parked<RIGHT> t_low[TRIANGLE];
};
static_assert(sizeof(Record) == DELTA_RECORD_BYTES);

DEVICE Record &record_of(const delta_call &c, int64_t chunk, int head) {
    return static_cast<Record *>(c.records)[chunk * c.heads + head];
}

// A block of (V - diag(exp G) K S)^T, from those of V^T and (K S)^T.
template <class T>
DEVICE Accumulator subtract(const Fragment &v, const ColumnFactors &factor,
                            const Accumulator &recalled) {
    Accumulator x = unpack<T>(v);
    UNROLLED (e, 8)
        x.x[e] = fmaf(factor[e], recalled.x[e], x.x[e]);
    return x;
}

// ---- Where a leg's state lies ----

DEVICE StateView in_pool(const delta_call &c, const Leg &leg, const view &pool,
                         const index_view &slots, int64_t sequence) {
    return state_view(pool, pool_row(pool, slots, sequence), leg.head, c.key_dim, leg.first_column,
                      c.value_dim);
}

// The leg's columns of a summary's N, or of the start state that follows it.
DEVICE StateView in_summary(const delta_call &c, const Leg &leg, int summary, bool start) {
    const int before = start ? c.summary_columns : 0;
    return state_view(c.summaries, summary, leg.head, c.keys, before + leg.first_column,
                      before + c.summary_columns);
}

DEVICE StateView walk_start(const delta_call &c, const Leg &leg, const segment &piece) {
    return piece.first && piece.last
               ? in_pool(c, leg, c.state_in, c.sequences.slots_in, piece.sequence)
               : in_summary(c, leg, piece.summary - !piece.first, piece.first);
}

DEVICE StateView walk_end(const delta_call &c, const Leg &leg, const segment &piece) {
    return piece.last ? in_pool(c, leg, c.state_out, c.sequences.slots_out, piece.sequence)
                      : StateView{};
}

// The columns of [N | M] that a segment needs.
DEVICE int summary_width(const delta_call &c, const segment &piece) {
    return c.summary_columns + (piece.first ? 0 : c.keys);
}

DEVICE StateView summary_end(const delta_call &c, const Leg &leg, const segment &piece) {
    return state_view(c.summaries, piece.summary, leg.head, c.keys, leg.first_column,
                      summary_width(c, piece));
}

// Calls `action` with a value of the activation type, and the padded keys as a constant.
template <class Action>
cudaError_t with_instance(const delta_call &c, Action action) {
    return with_keys(c.keys, [&](auto keys) {
        return with_narrow_type(c.q.dtype, [&](auto type) { return action(type, keys); });
    });
}

#endif
