// ssd's intra-chunk pass: everything that the state pass needs and that does not depend on the
// state. intra_ssd.cuh has the equations.
//
// The first blocks each take one chunk of one group, with one warp for each block row of C B^T.
// They read B and C once. The other blocks take one chunk of some heads, with two tokens to a lane,
// and read dt.
#include "backend_cuda/linear_attention/intra_ssd.cuh"

namespace {

constexpr int THREADS = CHUNK_BLOCKS * WARP;
// This keeps enough loads in flight for the blocks to take one wave.
constexpr int WARP_HEADS = 4;
constexpr int BLOCK_HEADS = CHUNK_BLOCKS * WARP_HEADS;

template <int KEYS>
struct Projections {
    Tile<CHUNK, KEYS> B;
    Tile<CHUNK, KEYS> C;
};

template <class T, int KEYS>
DEVICE void multiply_projections(const attention_call &c, const span &tokens, int group,
                                 Grams &to) {
    extern __shared__ __align__(128) char memory[];
    auto &tiles = *reinterpret_cast<Projections<KEYS> *>(memory);
    tiles.B.template fill<THREADS>(token_rows<T>(c.args.k, tokens, group, 0, c.key_dim),
                                   threadIdx.x);
    tiles.C.template fill<THREADS>(token_rows<T>(c.args.q, tokens, group, 0, c.key_dim),
                                   threadIdx.x);
    wait_all_copies();
    __syncthreads();

    const int i = warp_index();
    Fragment C[KEYS / BLOCK];
    UNROLLED (d, KEYS / BLOCK)
        C[d] = tiles.C.template load<LEFT>(i, d);
#pragma unroll 1
    for (int j = 0; j <= i; j++) {
        Accumulator sum = {};
        UNROLLED (d, KEYS / BLOCK)
            multiply<T>(sum, C[d], tiles.B.template load<RIGHT>(j, d));
        to.block[lower(i, j)].store(scaled(sum, RowFactors(c.scale, c.scale)));
    }
}

DEVICE void write_gates(TokenGates even, TokenGates odd, Gates &to) {
    const int lane = lane_index();
    const float2 G = running_log2_decay({even.log_decay, odd.log_decay});
    const float last = __shfl_sync(ALL_LANES, G.y, WARP - 1);
    reinterpret_cast<float2 *>(to.log2_decay)[lane] = G;
    reinterpret_cast<float2 *>(to.source)[lane] = {G.x - __log2f(even.beta),
                                                   G.y - __log2f(odd.beta)};
    reinterpret_cast<float2 *>(to.key_write)[lane] = {even.beta * power_of_two(last - G.x),
                                                      odd.beta * power_of_two(last - G.y)};
}

DEVICE void sum_steps(const attention_call &c, const span &tokens, int64_t chunk, int first_head) {
    const int64_t t = tokens.begin + 2 * lane_index();
    HeadRates rates[WARP_HEADS];
    PendingLoad dt[WARP_HEADS][2];
    UNROLLED (h, WARP_HEADS) {
        const int head = min(first_head + h, c.heads - 1);
        rates[h] = HeadRates(c, head);
        UNROLLED (i, 2)
            dt[h][i] =
                request_if(t + i < tokens.end, element_at(c.args.beta, tokens.row, t + i, head),
                           c.args.beta.dtype);
    }
    UNROLLED (h, WARP_HEADS)
        if (first_head + h < c.heads)
            write_gates(rates[h].step(c, dt[h][0], t < tokens.end),
                        rates[h].step(c, dt[h][1], t + 1 < tokens.end),
                        gates_of(c, chunk, first_head + h));
}

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS)
    intra_kernel(const __grid_constant__ attention_call c, int groups, int head_blocks) {
    pdl_wait_in_last_block();
    const int64_t of_gates = block_index() - c.work.chunk_bound * groups;
    const int64_t item = of_gates < 0 ? block_index() : of_gates;
    const int each = of_gates < 0 ? groups : head_blocks;
    const int64_t chunk = item / each;
    const int part = int(item - chunk * each);
    const span tokens =
        chunk < c.work.chunk_bound ? listed_chunk(c.sequences, c.work, unsigned(chunk)) : span{};
    if (tokens.begin == tokens.end)
        return;
    if (of_gates < 0)
        multiply_projections<T, KEYS>(c, tokens, part, grams_of(c, chunk, part));
    else
        sum_steps(c, tokens, chunk, part * BLOCK_HEADS + warp_index() * WARP_HEADS);
}

} // namespace

cudaError_t launch_ssd_intra(const attention_call *c, cudaStream_t stream) {
    // The sm_90a state pass finds its own C B^T, and its split reduction needs only the gates.
    const int groups = c->sm90a_state_pass ? 0 : c->heads / c->group;
    const int head_blocks = int(ceil_div(c->heads, BLOCK_HEADS));
    return with_instance(*c, [&](auto type, auto keys) {
        return launch_under(c->work.condition, intra_kernel<decltype(type), keys>,
                            grid_of(c->work.chunk_bound * (groups + head_blocks)), THREADS,
                            sizeof(Projections<keys>), stream, *c, groups, head_blocks);
    });
}
