// The block that both directions' intra-chunk kernels are made of.
//
// It takes one chunk of some heads that share q and k. Each of its four warps computes one triangle
// of one head, wholly in registers. The rows' norms are the diagonals of Q Q^T and K K^T, so the l2
// norm needs no pass of its own. The block reads q, k and the gates once, and is bound by latency.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_INTRA_BLOCK_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_INTRA_BLOCK_CUH

#include "backend_cuda/linear_attention/intra_triangles.cuh"

constexpr int INTRA_WARPS = CHUNK_BLOCKS; // each also finds the norms of one block of rows
constexpr int INTRA_THREADS = INTRA_WARPS * WARP;

// Shared memory, with GATES sets of gates.
template <int KEYS, int GATES>
struct IntraShared {
    Tile<CHUNK, KEYS> q;
    Tile<CHUNK, KEYS> k;
    float q_norm[CHUNK]; // with `scale`
    float k_norm[CHUNK];
    float log2_decay[GATES][CHUNK]; // G, to base 2
    float beta[GATES][CHUNK];
};

template <class T, int KEYS, int GATES>
struct IntraBlock {
    const attention_call &c;
    const int group_blocks; // the blocks that divide the heads of a group
    const unsigned chunk_blocks = c.heads / c.group * group_blocks;
    const unsigned chunk = blockIdx.x / chunk_blocks;
    const int key_head = int(blockIdx.x % chunk_blocks) / group_blocks;
    const span tokens = listed_chunk(c.sequences, c.work, chunk);

    static DEVICE IntraShared<KEYS, GATES> &shared() {
        extern __shared__ __align__(128) char memory[];
        return *reinterpret_cast<IntraShared<KEYS, GATES> *>(memory);
    }

    // An inverse is more work than P, so the roles rotate from block to block. That loads a
    // multiprocessor's four schedulers evenly.
    DEVICE int role() const {
        return int(warp_index() + blockIdx.x + chunk) % INTRA_WARPS;
    }

    // Returns the index within its group of a role's head, which may be past the last.
    DEVICE int member(int role, int block_heads) const {
        return int(blockIdx.x % group_blocks) * block_heads + role % block_heads;
    }

    DEVICE void start_loading() const {
        shared().q.template fill<INTRA_THREADS>(
            token_rows<T>(c.args.q, tokens, key_head, 0, c.key_dim), threadIdx.x);
        shared().k.template fill<INTRA_THREADS>(
            token_rows<T>(c.args.k, tokens, key_head, 0, c.key_dim), threadIdx.x);
        commit_copies();
    }

    // Waits for q and k, and finds the norms of their rows.
    DEVICE void measure_rows(bool normalises_keys, float key_epsilon) const {
        wait_copies<0>();
        __syncthreads();
        find_norms<T, KEYS>(shared().q, warp_index(), c.l2norm, L2_EPSILON, c.scale,
                            shared().q_norm);
        find_norms<T, KEYS>(shared().k, warp_index(), normalises_keys, key_epsilon, 1,
                            shared().k_norm);
        __syncthreads();
    }

    // Computes L = diag(beta) K K^T o Gamma if `of_keys` is set, and otherwise P = Q K^T o Gamma.
    DEVICE void find_triangle(Accumulator (&triangle)[TRIANGLE], bool of_keys, int gates) const {
        const auto &s = shared();
        multiply_by_keys<T>(triangle, of_keys ? s.k : s.q, s.k);
        const auto row_factor = [&](int i) {
            return of_keys ? s.beta[gates][i] * s.k_norm[i] : s.q_norm[i];
        };
        weigh(triangle, row_factor, s.k_norm, s.log2_decay[gates]);
    }

    // Each block has results in the workspace, so no device has the memory to overflow the grid.
    static cudaError_t start(void (*kernel)(attention_call, int), const attention_call &c,
                             int block_heads, cudaStream_t stream) {
        const int group_blocks = int(ceil_div(c.group, block_heads));
        const auto blocks = unsigned(c.work.chunk_bound * (c.heads / c.group) * group_blocks);
        return launch_under(c.work.condition, kernel, blocks, INTRA_THREADS,
                            sizeof(IntraShared<KEYS, GATES>), stream, c, group_blocks);
    }
};

#endif
