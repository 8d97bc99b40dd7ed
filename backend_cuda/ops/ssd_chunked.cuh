// The chunked Mamba-2 scan on tensor cores: what its kernels share.
//
// In a chunk, G is the running sum of delta A, and Gamma_ij = exp(G_i - G_j) for i >= j:
//
//     Y = diag(exp G) C S + (C B^T o Gamma) diag(delta) X
//     S <- exp(G_last) S + B^T diag(exp(G_last - G) delta) X
//
// `prepare` makes C B^T once for a group's heads, and G for each head. `walk` runs the two lines
// chunk after chunk, and never writes a state between them.
#ifndef BACKEND_CUDA_OPS_SSD_CHUNKED_CUH
#define BACKEND_CUDA_OPS_SSD_CHUNKED_CUH

#include "backend_cuda/ops/ssd_steps.cuh"
#include "backend_cuda/precise.cuh"
#include "backend_cuda/schedule.cuh"
#include "backend_cuda/triangles.cuh"

// C B^T on and below the diagonal. It stays f32, as it can pass f16's range until delta scales it.
struct Overlaps {
    ParkedSum block[TRIANGLE];
};
static_assert(sizeof(Overlaps) == SSD_OVERLAP_BYTES);

// One chunk of one head.
struct Gates {
    float log2_decay[CHUNK]; // G, to base 2
    float source[CHUNK];     // that, less log2(delta)
    float carry[CHUNK];      // exp(G_last - G) delta
};
static_assert(sizeof(Gates) == SSD_RECORD_BYTES);

DEVICE Overlaps &overlaps_of(const ssd_call &c, int64_t chunk, int group) {
    return static_cast<Overlaps *>(c.overlaps)[chunk * (c.heads / c.group) + group];
}

DEVICE Gates &gates_of(const ssd_call &c, int64_t chunk, int head) {
    return static_cast<Gates *>(c.records)[chunk * c.heads + head];
}

// Columns from `column` on of a summary's end state, or of the start state beside it.
DEVICE StateView in_summary(const ssd_call &c, int summary, int head, int column, bool start) {
    const int before = start ? c.summary_columns : 0;
    return state_view(c.summaries, summary, head, c.keys, before + column,
                      before + c.summary_columns);
}

// Calls `action` with a value of the activation type, and the padded state_dim as a constant.
template <class Action>
auto with_instance(const ssd_call &c, Action action) {
    return with_keys(c.keys, [&](auto keys) {
        return with_narrow_type(c.x.dtype, [&](auto type) { return action(type, keys); });
    });
}

#endif
