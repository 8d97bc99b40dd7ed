// The chunked Mamba-2 scan at f32 accuracy, for f32 inputs and for the widest states. It follows
// the equations of ssd_chunked.cuh with chunks of one block, and with decays as products of steps,
// which lose nothing to a strong one.
//
// Prepare gives a warp one chunk of one group, and writes a Record for each of its heads. The walk
// is precise_walk.cuh's. Each of its blocks reads B, C and the records once.
#include "backend_cuda/linear_attention/gates.cuh"
#include "backend_cuda/linear_attention/tf32x3_state.cuh"

namespace {

struct alignas(PIECE) Intra {
    float p[CHUNK][CHUNK];  // (C B^T o Gamma) diag(delta)
    float query[CHUNK];     // exp(G)
    float key_write[CHUNK]; // exp(G_last - G) delta
};
static_assert(sizeof(Intra) == SSD_TF32X3_INTRA_BYTES);

constexpr int INTRA_WARPS = 4;

// Lane j of a half-warp makes column j of P, given that of C B^T.
DEVICE void write_intra(Step step, const float (&gram)[CHUNK], Intra *to) {
    const int j = lane_index() % CHUNK;
    const float own_decay = decay_factor(step.log_decay);
    float from_start = 1;
    float weight = 0;
    UNROLLED (i, CHUNK) {
        const float decay = __shfl_sync(ALL_LANES, own_decay, i, CHUNK);
        from_start *= i <= j ? decay : 1;
        weight = i == j ? step.delta : weight * decay;
        if (to)
            to->p[i][j] = i < j ? 0 : gram[i] * weight;
    }
    if (to) {
        to->query[j] = from_start;
        to->key_write[j] = weight;
    }
}

template <class T>
DEVICE void multiply_projections(const ssd_call &c, const span &tokens, int group,
                                 float (&column)[CHUNK]) {
    __shared__ float grams[INTRA_WARPS][CHUNK][CHUNK];
    auto &own = grams[warp_index()];
    Accumulator sum = {};
#pragma unroll 2
    for (int key = 0; key < c.state_dim; key += BLOCK)
        add(sum, product(split(load_keys<T>(c.C, tokens, group, key, c.state_dim)),
                         split(load_keys<T>(c.B, tokens, group, key, c.state_dim))));
    UNROLLED (e, 8)
        own[row_of(e)][column_of(e)] = sum.x[e];
    __syncwarp();
    UNROLLED (i, CHUNK)
        column[i] = own[i][lane_index() % CHUNK];
}

template <class T>
__global__ void __launch_bounds__(INTRA_WARPS *WARP)
    tf32x3_intra_kernel(const __grid_constant__ ssd_call c) {
    pdl_wait();
    const int groups = c.heads / c.group;
    const int64_t item = block_index() * INTRA_WARPS + warp_index();
    const int64_t chunk = item / groups;
    const int group = int(item % groups);
    const span tokens =
        chunk < c.work.chunk_bound ? chunk_at(c.sequences, c.work, unsigned(chunk)) : span{};
    if (tokens.begin == tokens.end)
        return;
    float gram[CHUNK];
    multiply_projections<T>(c, tokens, group, gram);

    const int64_t t = tokens.begin + lane_index() % CHUNK;
    Intra *intra_results = static_cast<Intra *>(c.intra_results) + chunk * c.heads;
    for (int pair = 0; pair < c.group; pair += 2) {
        const int member = pair + lane_index() / CHUNK;
        const int head = group * c.group + min(member, c.group - 1);
        const PendingLoad dt =
            request_if(t < tokens.end, element_at(c.dt, tokens.row, t, head), c.dt.dtype);
        write_intra(HeadRates(c, head).step(c, dt, t < tokens.end), gram,
                    member < c.group ? intra_results + head : nullptr);
    }
}

// A block of z that has tokens as rows.
template <class T>
DEVICE void request_gate(const ssd_call &c, const span &tokens, int head, int column,
                         uint32_t (&bits)[8]) {
    UNROLLED (e, 8) {
        const int64_t t = tokens.begin + row_of(e);
        const T *from = element_at<T>(c.z, tokens.row, t, head) + column + column_of(e);
        bits[e] = load_if<sizeof(T)>((t < tokens.end) & (column + column_of(e) < c.head_dim),
                                     reinterpret_cast<const char *>(from));
    }
}

template <class T, int KEYS>
__global__ void __launch_bounds__(Tf32x3Pass<T, KEYS, Intra>::THREADS, 1)
    tf32x3_state_pass_kernel(const __grid_constant__ ssd_call c) {
    pdl_wait();
    Tf32x3Pass<T, KEYS, Intra> state_pass;
    if (!state_pass.find_work(c, c.head_dim))
        return;
    const int column = state_pass.column + state_pass.strip;
    Accumulator D;
    UNROLLED (e, 8)
        D.x[e] = request_skip(c, state_pass.head, column + column_of(e)).value(c.D.dtype);

    state_pass.run(
        c, {c.C, c.B, c.x, c.state_dim, c.head_dim},
        [&](const auto &stage, const span &tokens, auto write) {
            uint32_t z[8] = {};
            if (state_pass.first_key == 0 && c.z.data)
                request_gate<T>(c, tokens, state_pass.head, column, z);
            Accumulator recalled = {};
            UNROLLED (d, state_pass.WARP_KEY_BLOCKS)
                add(recalled, product(state_pass.keys(stage.q, d), split(state_pass.state[0][d])));
            state_pass.share(0, recalled);
            const Accumulator x_transposed = state_pass.values(stage);
            state_pass.update(stage.k, scaled(x_transposed, ColumnFactors(stage.intra.key_write)),
                              stage.intra.query[CHUNK - 1]);
            __syncthreads();
            if (state_pass.first_key)
                return;

            Accumulator out = state_pass.outputs(stage, 0, x_transposed);
            const Accumulator x = load_block(&stage.v[0][state_pass.strip], COUNT_OF(stage.v[0]));
            UNROLLED (e, 8) {
                out.x[e] = fmaf(D.x[e], x.x[e], out.x[e]);
                if (c.z.data)
                    out.x[e] *= silu(PendingLoad{z[e], z[e]}.value(c.z.dtype));
            }
            write(out);
        });
}

} // namespace

cudaError_t launch_ssd_tf32x3(const ssd_call *c, int64_t sequence_bound, cudaStream_t stream) {
    const dim3 intra_grid =
        grid_of(ceil_div(c->work.chunk_bound * (c->heads / c->group), INTRA_WARPS));
    return with_tf32x3_instance(c->x.dtype, c->keys, [&](auto type, auto keys) {
        using T = decltype(type);
        CUDA_TRY(launch_under(c->work.condition, tf32x3_intra_kernel<T>, intra_grid,
                              INTRA_WARPS * WARP, 0, stream, *c));
        return Tf32x3Pass<T, keys, Intra>::start(tf32x3_state_pass_kernel<T, keys>, *c,
                                                 sequence_bound, c->head_dim, stream);
    });
}
