// The delta rule's intra-chunk pass: T, P and the diagonals of every chunk. intra_delta.cuh has the
// equations, and intra_block.cuh describes the block.
//
// A block takes two heads. One warp computes each head's T, and another its P.
#include "backend_cuda/linear_attention/gates_delta.cuh"
#include "backend_cuda/linear_attention/intra_block.cuh"

namespace {

constexpr int HEADS = INTRA_WARPS / 2;

template <class T, int KEYS>
__global__ void __launch_bounds__(INTRA_THREADS, 4)
    intra_kernel(const __grid_constant__ attention_call c, int group_blocks) {
    pdl_trigger();
    pdl_wait_in_last_block();
    const IntraBlock<T, KEYS, HEADS> block = {c, group_blocks};
    if (block.tokens.begin == block.tokens.end)
        return;
    block.start_loading();

    auto &shared = block.shared();
    const int role = block.role();
    const bool makes_t = role < HEADS;
    const int member = block.member(role, HEADS);
    const bool has_head = member < c.group;
    const int head = block.key_head * c.group + member;
    float *log2_decay = shared.log2_decay[role % HEADS];
    float *beta = shared.beta[role % HEADS];
    if (has_head && makes_t)
        reinterpret_cast<float2 *>(beta)[lane_index()] = load_betas(c, block.tokens, head);
    else if (has_head)
        reinterpret_cast<float2 *>(log2_decay)[lane_index()] =
            running_log2_decay(load_log_decays(c, block.tokens, head));
    block.measure_rows(c.l2norm, L2_EPSILON);
    if (!has_head)
        return;

    Accumulator product[TRIANGLE] = {};
    block.find_triangle(product, makes_t, role % HEADS);
    Intra &intra = intra_of(c, block.chunk, head);
    const auto store = [&](auto *to, int i, int j, const Fragment &values) {
        if (c.sm90a_state_pass)
            TriangleLines<true>::store(to, i, j, values);
        else
            to[lower(i, j)].store(values);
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

cudaError_t launch_delta_intra(const attention_call *c, cudaStream_t stream) {
    return with_instance(*c, [&](auto type, auto keys) {
        using T = decltype(type);
        return IntraBlock<T, keys, HEADS>::start(intra_kernel<T, keys>, *c, HEADS, stream);
    });
}
