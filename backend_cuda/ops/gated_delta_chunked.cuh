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
#ifndef BACKEND_CUDA_OPS_GATED_DELTA_CHUNKED_CUH
#define BACKEND_CUDA_OPS_GATED_DELTA_CHUNKED_CUH

#include "backend_cuda/ops/gated_delta.h"
#include "backend_cuda/schedule.cuh"
#include "backend_cuda/triangles.cuh"

// The part of a record that a walk keeps in shared memory.
struct Coefficients {
    Parked<RIGHT> t[TRIANGLE];
    float recall[CHUNK]; // -exp(G), on K S
    float query[CHUNK];  // exp(G), on Q S
    float carry[CHUNK];  // exp(G_last - G), on U
    float decay[8];      // exp(G_last), over a whole sector
};

// One chunk of one head.
struct Record {
    Coefficients coefficients;
    Parked<LEFT> p[TRIANGLE];
};
static_assert(sizeof(Record) == DELTA_RECORD_BYTES);

DEVICE Record &record_of(const delta_call &c, int64_t chunk, int head) {
    return static_cast<Record *>(c.records)[chunk * c.heads + head];
}

// Calls `action` with a value of the activation type, and that constant.
template <class Action>
cudaError_t with_instance(const delta_call &c, Action action) {
    return with_keys(c.keys, [&](auto keys) {
        return c.q.dtype == LR_F16 ? action(f16(), keys) : action(bf16(), keys);
    });
}

#endif
