// The chunked Mamba-2 scan on tensor cores: its equations, and the results of its intra-chunk pass.
// This is the SSD algorithm of Dao and Gu (arXiv:2405.21060). In the kernels, q, k, v and beta are
// the op's C, B, x and dt.
//
// Within a chunk, G is the running sum of delta A, and Gamma_ij = exp(G_i - G_j) for i >= j:
//
//     Y = diag(exp G) C S + (C B^T o Gamma) diag(delta) X
//     S <- exp(G_last) S + B^T diag(exp(G_last - G) delta) X
//
// The intra-chunk pass computes C B^T once for all heads of a group, and G for each head. The state
// pass then runs the two lines one chunk after another, with the state in registers throughout.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_INTRA_SSD_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_INTRA_SSD_CUH

#include "backend_cuda/linear_attention/gates.cuh"
#include "backend_cuda/linear_attention/intra_triangles.cuh"
#include "backend_cuda/linear_attention/segment_states.cuh"

// The Gram matrix C B^T times `scale`, on and below the diagonal. It stays f32, because it can pass
// f16's range until delta scales it.
struct Grams {
    LaneOrderedSum block[TRIANGLE];
};
static_assert(sizeof(Grams) == SSD_GRAM_BYTES);

// The gates of one chunk of one head.
struct Gates {
    float log2_decay[CHUNK]; // G, to base 2
    float source[CHUNK];     // G - log2(delta)
    float key_write[CHUNK];  // exp(G_last - G) delta
};
static_assert(sizeof(Gates) == SSD_INTRA_BYTES);

DEVICE Grams &grams_of(const attention_call &c, int64_t chunk, int group) {
    return static_cast<Grams *>(c.grams)[chunk * (c.heads / c.group) + group];
}

DEVICE Gates &gates_of(const attention_call &c, int64_t chunk, int head) {
    return static_cast<Gates *>(c.intra_results)[chunk * c.heads + head];
}

#endif
