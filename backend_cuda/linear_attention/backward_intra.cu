// The backward intra-chunk pass: the Gates, X, P and the diagonals of every chunk.
// backward_intra.cuh has the equations, and intra_block.cuh describes the block.
//
// A block computes X and P of two heads, or for ssd P of four.
#include "backend_cuda/linear_attention/backward_intra.cuh"
#include "backend_cuda/linear_attention/intra_block.cuh"

namespace {

__host__ DEVICE int block_heads(const attention_call &c) {
    return c.delta_rule ? INTRA_WARPS / 2 : INTRA_WARPS;
}

DEVICE void write_diagonals(const attention_call &c, const GatePair &gates, const float *q_norm,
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
__global__ void __launch_bounds__(INTRA_THREADS, 4)
    intra_kernel(const __grid_constant__ attention_call c, int group_blocks) {
    pdl_trigger();
    const IntraBlock<T, KEYS, INTRA_WARPS> block = {c, group_blocks};
    if (block.tokens.begin == block.tokens.end)
        return;
    block.start_loading();

    auto &shared = block.shared();
    const unsigned chunk = block.chunk;
    const int warp = warp_index();
    const int role = block.role();
    const bool makes_x = role >= block_heads(c);
    const int member = block.member(role, block_heads(c));
    const int head = block.key_head * c.group + min(member, c.group - 1);
    const GatePair gates(c, block.tokens, head);
    UNROLLED (i, 2) {
        shared.log2_decay[warp][2 * lane_index() + i] = level_to_log2(gates.level[i]);
        shared.beta[warp][2 * lane_index() + i] = gates.beta[i];
    }
    block.measure_rows(normalises_keys(c), key_epsilon(c));
    if (member >= c.group)
        return;

    Intra &intra = intra_of(c, chunk, head);
    if (!makes_x) {
        gates.store(c, shared.q_norm, shared.k_norm, gates_of(c, chunk, head));
        write_diagonals(c, gates, shared.q_norm, shared.k_norm, intra.diagonals);
    }
    Accumulator product[TRIANGLE] = {};
    block.find_triangle(product, makes_x, warp);
    const auto store = [&](LaneOrdered<RIGHT> *to, int i, int j, const Fragment &values) {
        if (KEYS == SM90A_BACKWARD_KEYS && c.sm90a_state_pass)
            TriangleLines<false>::store(to, i, j, values);
        else
            to[lower(i, j)].store(transpose(values));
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
        invert<true>(product, [&](int i, int j, const Accumulator &values) {
            const TwoTerms x = pack_two_terms<T>(values);
            store(intra.x, i, j, x.high);
            x_low[lower(i, j)].store(transpose(x.low));
        });
    else
        invert<false>(
            product, [&](int i, int j, const Accumulator &x) { store(intra.x, i, j, pack<T>(x)); });
}

} // namespace

cudaError_t launch_backward_intra(const attention_call *c, cudaStream_t stream) {
    return with_instance(*c, [&](auto type, auto keys) {
        using T = decltype(type);
        return IntraBlock<T, keys, INTRA_WARPS>::start(intra_kernel<T, keys>, *c, block_heads(*c),
                                                       stream);
    });
}
