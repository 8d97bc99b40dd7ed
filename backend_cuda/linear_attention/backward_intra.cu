// Prepare, for the backward pass: the Gates and Record of every chunk (see recurrence_chunked.cuh).
//
// A block takes one chunk of some heads that share q and k, and each of its four warps makes one
// triangle: X and P of two heads, or for ssd P of four. It reads q, k and the gates once.
#include "backend_cuda/linear_attention/backward_intra.cuh"

namespace {

constexpr int WARPS = CHUNK_BLOCKS;
constexpr int THREADS = WARPS * WARP;

template <int KEYS>
struct Shared {
    Tile<CHUNK, KEYS> q;
    Tile<CHUNK, KEYS> k;
    float q_norm[CHUNK];
    float k_norm[CHUNK];
    float log2_decay[WARPS][CHUNK];
    float beta[WARPS][CHUNK];
};

__host__ DEVICE int block_heads(const recurrence_call &c) {
    return c.delta_rule ? WARPS / 2 : WARPS;
}

DEVICE void write_diagonals(const recurrence_call &c, const GatePair &gates, const float *q_norm,
                            const float *k_norm, Diagonals &to) {
    const int last = __shfl_sync(ALL_LANES, gates.level[1], WARP - 1);
    const int first = __shfl_sync(ALL_LANES, gates.level[0], 0);
    UNROLLED (i, 2) {
        const int token = 2 * lane_index() + i;
        const float from_start = decay_over(gates.level[i] - first);
        to.key_write[token] = decay_over(last - gates.level[i]) * k_norm[token];
        to.query[token] = from_start * q_norm[token];
        to.recall[token] = -from_start * k_norm[token] * gates.beta[i];
        to.beta[token] = c.delta_rule ? gates.beta[i] : gates.beta[i] / k_norm[token];
    }
    if (lane_index() == 0) {
        to.first_decay = exponential(gates.first_log_decay);
        to.later_decay = decay_over(last - first);
    }
}

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 4)
    intra_kernel(const __grid_constant__ recurrence_call c, int group_blocks) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<KEYS> *>(memory);
    pdl_trigger();
    const unsigned chunk_blocks = c.heads / c.group * group_blocks;
    const unsigned chunk = blockIdx.x / chunk_blocks;
    const span tokens = chunk_at(c.sequences, c.work, chunk);
    if (tokens.begin == tokens.end)
        return;
    const int key_head = int(blockIdx.x % chunk_blocks) / group_blocks;
    shared.q.template fill<THREADS>(token_rows<T>(c.args.q, tokens, key_head, 0, c.key_dim),
                                    threadIdx.x);
    shared.k.template fill<THREADS>(token_rows<T>(c.args.k, tokens, key_head, 0, c.key_dim),
                                    threadIdx.x);
    commit_copies();

    // X is more work than P, so the roles rotate to load a multiprocessor's four schedulers evenly.
    const int warp = warp_index();
    const int role = int(warp + blockIdx.x + chunk) % WARPS;
    const bool makes_x = role >= block_heads(c);
    const int member = int(blockIdx.x % group_blocks) * block_heads(c) + role % block_heads(c);
    const int head = key_head * c.group + min(member, c.group - 1);
    const GatePair gates(c, tokens, head);
    UNROLLED (i, 2) {
        shared.log2_decay[warp][2 * lane_index() + i] = level_to_log2(gates.level[i]);
        shared.beta[warp][2 * lane_index() + i] = gates.beta[i];
    }
    wait_copies<0>();
    __syncthreads();

    find_norms<T, KEYS>(shared.q, warp, c.l2norm, L2_EPSILON, c.scale, shared.q_norm);
    find_norms<T, KEYS>(shared.k, warp, normalises_keys(c), key_epsilon(c), 1, shared.k_norm);
    __syncthreads();
    if (member >= c.group)
        return;

    Intra &intra = intra_of(c, chunk, head);
    if (!makes_x) {
        gates.store(c, shared.q_norm, shared.k_norm, gates_of(c, chunk, head));
        write_diagonals(c, gates, shared.q_norm, shared.k_norm, intra.diagonals);
    }
    Accumulator product[TRIANGLE] = {};
    multiply_by_keys<T>(product, makes_x ? shared.k : shared.q, shared.k);
    const auto row_factor = [&](int i) {
        return makes_x ? shared.beta[warp][i] * shared.k_norm[i] : shared.q_norm[i];
    };
    weigh(product, row_factor, shared.k_norm, shared.log2_decay[warp]);
    const auto store = [&](LaneOrdered<RIGHT> *to, int i, int j, const Fragment &block) {
        if (KEYS == SM90A_KEYS && c.sm90a_state_pass)
            TriangleLines<false>::store(to, i, j, block);
        else
            to[lower(i, j)].store(transpose(block));
    };
    if (!makes_x) {
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (j, i + 1)
                store(intra.p, i, j, pack<T>(product[lower(i, j)]));
        return;
    }
    LaneOrdered<RIGHT> *x_low =
        is_ill_conditioned(product) ? low_terms_of(c, chunk, head) : nullptr;
    if (lane_index() == 0)
        intra.diagonals.x_low = x_low;
    if (RARELY(x_low))
        invert<true>(product, [&](int i, int j, const Accumulator &block) {
            const TwoTerms x = pack_two_terms<T>(block);
            store(intra.x, i, j, x.high);
            x_low[lower(i, j)].store(transpose(x.low));
        });
    else
        invert<false>(
            product, [&](int i, int j, const Accumulator &x) { store(intra.x, i, j, pack<T>(x)); });
}

} // namespace

cudaError_t launch_recurrence_intra(const recurrence_call *c, cudaStream_t stream) {
    // Each block has a record in the workspace, so no device has the memory to overflow the grid.
    const int group_blocks = int(ceil_div(c->group, block_heads(*c)));
    const auto blocks = unsigned(c->work.chunk_bound * (c->heads / c->group) * group_blocks);
    return with_instance(*c, [&](auto type, auto keys) {
        return launch(intra_kernel<decltype(type), keys>, blocks, THREADS, sizeof(Shared<keys>),
                      stream, *c, group_blocks);
    });
}
