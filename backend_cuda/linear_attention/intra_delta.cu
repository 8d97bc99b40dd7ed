// Prepare: T, P and the diagonals of every chunk (see gated_delta_chunked.cuh).
//
// A block takes one chunk of two heads that share a key head. One warp makes each head's T and one
// its P, wholly in registers. Row norms are the diagonals of Q Q^T and K K^T, so the l2 norm costs
// no pass. It reads q, k and the gates once, and writes one Record a chunk and head.
#include "backend_cuda/linear_attention/gates_delta.cuh"

namespace {

constexpr int HEADS = 2;
constexpr int THREADS = 2 * HEADS * WARP;
static_assert(THREADS / WARP == CHUNK_BLOCKS, "each warp finds the norms of one block of rows");

template <int KEYS>
struct Shared {
    Tile<CHUNK, KEYS> q;
    Tile<CHUNK, KEYS> k;
    float q_norm[CHUNK]; // with `scale`
    float k_norm[CHUNK];
    float log2_decay[HEADS][CHUNK]; // G, to base 2
    float beta[HEADS][CHUNK];
};

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 4)
    intra_kernel(const __grid_constant__ delta_call c, int group_blocks) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<KEYS> *>(memory);
    pdl_trigger();
    pdl_wait_in_last_block();
    const unsigned chunk_blocks = c.heads / c.group * group_blocks;
    const unsigned chunk = blockIdx.x / chunk_blocks;
    const span tokens = listed_chunk(c.sequences, c.work, chunk);
    if (tokens.begin == tokens.end)
        return;
    const int key_head = int(blockIdx.x % chunk_blocks) / group_blocks;
    shared.q.template fill<THREADS>(token_rows<T>(c.q, tokens, key_head, 0, c.key_dim),
                                    threadIdx.x);
    shared.k.template fill<THREADS>(token_rows<T>(c.k, tokens, key_head, 0, c.key_dim),
                                    threadIdx.x);
    commit_copies();

    // T is more work than P, so the roles rotate to load a multiprocessor's four schedulers evenly.
    const int warp = warp_index();
    const int role = int(warp + blockIdx.x + chunk) % (2 * HEADS);
    const bool makes_t = role < HEADS;
    const int member = int(blockIdx.x % group_blocks) * HEADS + role % HEADS;
    const bool has_head = member < c.group;
    const int head = key_head * c.group + member;
    float *log2_decay = shared.log2_decay[role % HEADS];
    float *beta = shared.beta[role % HEADS];
    if (has_head && makes_t)
        reinterpret_cast<float2 *>(beta)[lane_index()] = load_gates(c.beta, tokens, head);
    else if (has_head)
        reinterpret_cast<float2 *>(log2_decay)[lane_index()] =
            running_log2_decay(load_gates(c.log_decay, tokens, head));
    wait_copies<0>();
    __syncthreads();

    find_norms<T, KEYS>(shared.q, warp, c.l2norm, L2_EPSILON, c.scale, shared.q_norm);
    find_norms<T, KEYS>(shared.k, warp, c.l2norm, L2_EPSILON, 1, shared.k_norm);
    __syncthreads();
    if (!has_head)
        return;

    Accumulator product[TRIANGLE] = {};
    multiply_by_keys<T>(product, makes_t ? shared.k : shared.q, shared.k);
    const auto row_factor = [&](int i) {
        return makes_t ? beta[i] * shared.k_norm[i] : shared.q_norm[i];
    };
    weigh(product, row_factor, shared.k_norm, log2_decay);

    Intra &intra = intra_of(c, chunk, head);
    const auto store = [&](auto *to, int i, int j, const Fragment &block) {
        if (c.sm90a)
            TriangleLines<true>::store(to, i, j, block);
        else
            to[lower(i, j)].store(block);
    };
    if (makes_t) {
        const bool ill = is_ill_conditioned(product);
        write_decay(intra.coefficients.diagonals, log2_decay, ill ? intra.t_low : nullptr);
        if (RARELY(ill))
            invert<true>(product, [&](int i, int j, const Accumulator &x) {
                const TwoTerms t = pack_two_terms<T>(scaled(x, ColumnFactors(beta + j * BLOCK)));
                store(intra.coefficients.t, i, j, t.high);
                intra.t_low[lower(i, j)].store(t.low);
            });
        else
            invert<false>(product, [&](int i, int j, const Accumulator &x) {
                store(intra.coefficients.t, i, j,
                      pack<T>(scaled(x, ColumnFactors(beta + j * BLOCK))));
            });
        return;
    }
    UNROLLED (i, CHUNK_BLOCKS)
        UNROLLED (j, i + 1)
            store(intra.p, i, j, pack<T>(product[lower(i, j)]));
    write_diagonals(intra.coefficients.diagonals, log2_decay, shared.q_norm, shared.k_norm);
}

} // namespace

cudaError_t launch_delta_intra(const delta_call *call, cudaStream_t stream) {
    // Each block has a record in the workspace, so no device has the memory to overflow the grid.
    const int group_blocks = int(ceil_div(call->group, HEADS));
    const auto blocks =
        unsigned(call->work.chunk_bound * (call->heads / call->group) * group_blocks);
    return with_instance(*call, [&](auto type, auto keys) {
        return launch_under(call->work.condition, intra_kernel<decltype(type), keys>, blocks,
                            THREADS, sizeof(Shared<keys>), stream, *call, group_blocks);
    });
}
