// What `prepare` leaves for the walk backwards, on tensor cores. With the matrices of
// gated_delta_chunked.cuh, and X = (I + strict_lower(diag(beta) K K^T o Gamma))^-1:
//
//     W = X^T (P^T dO + diag(exp(G_last - G)) K dS)
//     dS <- exp(G_last) dS + Q^T diag(exp G) dO - K^T diag(exp G) diag(beta) W
//
// For ssd X is the identity, and the last term is missing. The first token's decay is a factor of
// all of dS. It is applied last and in f32, so that however strong it is, no operand underflows for
// it. An ill-conditioned chunk holds X, and the other sides of the products with K and X, as two
// terms.
#ifndef BACKEND_CUDA_OPS_RECURRENCE_CHUNKED_CUH
#define BACKEND_CUDA_OPS_RECURRENCE_CHUNKED_CUH

#include "backend_cuda/ops/recurrence_gates.cuh"
#include "backend_cuda/triangles.cuh"

struct Diagonals {
    float carry[CHUNK];  // on K dS
    float query[CHUNK];  // on dO
    float recall[CHUNK]; // on W, for dS
    float beta[CHUNK];   // on W, for dv
    float first_decay;
    float later_decay;
    const Parked<RIGHT> *x_low; // the low terms of X; null if the chunk is well conditioned
    float unused[4];
};

// One chunk of one head. Its blocks are transposed, except for the sm_90a path.
struct Record {
    Parked<RIGHT> p[TRIANGLE];
    Diagonals diagonals;
    Parked<RIGHT> x[TRIANGLE];
};
static_assert(sizeof(Record) == RECURRENCE_RECORD_BYTES);

// Those of one chunk of one head, always transposed.
DEVICE Parked<RIGHT> *low_terms_of(const recurrence_call &c, int64_t chunk, int head) {
    static_assert(sizeof(Record::x) == RECURRENCE_LOW_TERMS_BYTES);
    return static_cast<Parked<RIGHT> *>(c.low_terms) + (chunk * c.heads + head) * TRIANGLE;
}

DEVICE Record &record_of(const recurrence_call &c, int64_t chunk, int head) {
    return static_cast<Record *>(c.records)[chunk * c.heads + head];
}

DEVICE StateView in_pool(const recurrence_call &c, const Leg &leg, const view &pool,
                         int64_t sequence) {
    return state_view(pool, pool.data ? sequence : -1, leg.head, c.key_dim, leg.first_column,
                      c.value_dim);
}

// The leg's part of a summary's first `columns`.
DEVICE StateView in_summary(const recurrence_call &c, const Leg &leg, int summary, int columns) {
    return state_view(c.summaries, summary, leg.head, c.keys, leg.first_column, columns);
}

// Calls `action` with a value of the activation type, and the padded keys as a constant.
template <class Action>
cudaError_t with_instance(const recurrence_call &c, Action action) {
    return with_keys(c.keys, [&](auto keys) {
        return with_narrow_type(c.args.q.dtype, [&](auto type) { return action(type, keys); });
    });
}

#endif
