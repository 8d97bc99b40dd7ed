// The chunked forward pass at f32 accuracy, for f32 inputs, for more than 256 keys, and as the
// fallback of f16.
//
// The intra-chunk kernels give a warp one chunk of one key head. The state passes are built on
// tf32x3_state.cuh, and each of their blocks reads q, k and the intra-chunk results once.
#include "backend_cuda/linear_attention/tf32x3_state.cuh"

namespace {

constexpr int INTRA_WARPS = 4;

// The chunk and key head of one warp of an intra-chunk kernel.
struct IntraTask {
    int64_t chunk;
    int key_head;
    span tokens;

    DEVICE explicit IntraTask(const attention_call &c) {
        const int key_heads = c.heads / c.group;
        const int64_t item = block_index() * INTRA_WARPS + warp_index();
        chunk = item / key_heads;
        key_head = int(item % key_heads);
        tokens =
            chunk < c.work.chunk_bound ? chunk_at(c.sequences, c.work, unsigned(chunk)) : span{};
    }
};

// ---- The delta rule ----

template <class T>
__global__ void __launch_bounds__(INTRA_WARPS *WARP)
    delta_intra_kernel(const __grid_constant__ attention_call c) {
    __shared__ __align__(16) Grams grams[INTRA_WARPS];
    pdl_wait();
    const IntraTask task(c);
    if (task.tokens.begin == task.tokens.end)
        return;
    Grams &own = grams[warp_index()];
    find_grams<T>(c, task.tokens, task.key_head, own);
    const int j = lane_index();
    if (j >= CHUNK)
        return;
    const float q_norm = c.l2norm ? c.scale * rsqrtf(own.q_squares[j] + L2_EPSILON) : c.scale;
    const float k_norm = c.l2norm ? rsqrtf(own.kk[j][j] + L2_EPSILON) : 1;
    auto *results = static_cast<Tf32x3Intra *>(c.intra_results) + task.chunk * c.heads;
    for (int head = task.key_head * c.group; head < (task.key_head + 1) * c.group; head++) {
        const TokenGates gates = load_token_gates(c, task.tokens, j, head);
        write_intra(c, gates, q_norm, k_norm, gates.beta, own, results[head]);
    }
}

template <class T, int KEYS>
__global__ void __launch_bounds__(Tf32x3Pass<T, KEYS, Tf32x3Intra>::THREADS, 1)
    delta_state_kernel(const __grid_constant__ attention_call c) {
    enum { BY_K, BY_Q };
    pdl_wait();
    Tf32x3Pass<T, KEYS, Tf32x3Intra> pass;
    if (!pass.find_work(c))
        return;
    pass.run(c, [&](const auto &stage, const span &, auto write) {
        Accumulator by_k = {}; // (K S)^T
        Accumulator by_q = {};
        UNROLLED (d, pass.WARP_KEY_BLOCKS) {
            const Split s = split(pass.state[0][d]);
            add(by_k, product(s, pass.keys(stage.k, d)));
            add(by_q, product(pass.keys(stage.q, d), s));
        }
        pass.share(BY_K, by_k);
        pass.share(BY_Q, by_q);
        __syncthreads();

        const Tf32x3Intra &intra = stage.intra;
        Accumulator residual = scaled(pass.total(BY_K), ColumnFactors(intra.recall));
        add(residual, pass.values(stage));
        const Accumulator u = product(split(residual), split(load_block(intra.solve[0], CHUNK)));
        pass.update(stage.k, scaled(u, ColumnFactors(intra.key_write)), intra.decay[0]);
        if (pass.first_key == 0)
            write(pass.outputs(stage, BY_Q, u));
    });
}

// ---- ssd, which needs no K K^T and no inverse, and so has results of half the size ----

struct alignas(PIECE) SsdIntra {
    float p[CHUNK][CHUNK];  // (C B^T o Gamma) diag(delta)
    float query[CHUNK];     // exp(G)
    float key_write[CHUNK]; // exp(G_last - G) delta
};
static_assert(sizeof(SsdIntra) == SSD_TF32X3_INTRA_BYTES);

// Lane j of a half-warp writes column j of P, given column j of C B^T.
DEVICE void write_ssd_intra(TokenGates step, const float (&gram)[CHUNK], SsdIntra *to) {
    const int j = lane_index() % CHUNK;
    const float own_decay = decay_factor(step.log_decay);
    float from_start = 1;
    float weight = 0;
    UNROLLED (i, CHUNK) {
        const float decay = __shfl_sync(ALL_LANES, own_decay, i, CHUNK);
        from_start *= i <= j ? decay : 1;
        weight = i == j ? step.beta : weight * decay;
        if (to)
            to->p[i][j] = i < j ? 0 : gram[i] * weight;
    }
    if (to) {
        to->query[j] = from_start;
        to->key_write[j] = weight;
    }
}

template <class T>
DEVICE void multiply_projections(const attention_call &c, const span &tokens, int group,
                                 float (&column)[CHUNK]) {
    __shared__ float grams[INTRA_WARPS][CHUNK][CHUNK];
    auto &own = grams[warp_index()];
    Accumulator sum = {};
#pragma unroll 2
    for (int key = 0; key < c.key_dim; key += BLOCK)
        add(sum, product(split(load_keys<T>(c.args.q, tokens, group, key, c.key_dim)),
                         split(load_keys<T>(c.args.k, tokens, group, key, c.key_dim))));
    UNROLLED (e, 8)
        own[row_of(e)][column_of(e)] = sum.x[e];
    __syncwarp();
    UNROLLED (i, CHUNK)
        column[i] = own[i][lane_index() % CHUNK];
}

// Each half of a warp takes one head at a time.
template <class T>
__global__ void __launch_bounds__(INTRA_WARPS *WARP)
    ssd_intra_kernel(const __grid_constant__ attention_call c) {
    pdl_wait();
    const IntraTask task(c);
    const span &tokens = task.tokens;
    if (tokens.begin == tokens.end)
        return;
    float gram[CHUNK];
    multiply_projections<T>(c, tokens, task.key_head, gram);
    const int j = lane_index() % CHUNK;
    auto *results = static_cast<SsdIntra *>(c.intra_results) + task.chunk * c.heads;
    for (int pair = 0; pair < c.group; pair += 2) {
        const int member = pair + lane_index() / CHUNK;
        const int head = task.key_head * c.group + min(member, c.group - 1);
        const PendingLoad dt = request_gate(c.args.beta, tokens, j, head);
        write_ssd_intra(HeadRates(c, head).step(c, dt, tokens.begin + j < tokens.end), gram,
                        member < c.group ? results + head : nullptr);
    }
}

// Starts loading a block of z, with tokens as rows.
template <class T>
DEVICE void request_z(const attention_call &c, const span &tokens, int head, int column,
                      uint32_t (&bits)[8]) {
    UNROLLED (e, 8) {
        const int64_t t = tokens.begin + row_of(e);
        const T *from = element_at<T>(c.args.z, tokens.row, t, head) + column + column_of(e);
        bits[e] = load_if<sizeof(T)>((t < tokens.end) & (column + column_of(e) < c.value_dim),
                                     reinterpret_cast<const char *>(from));
    }
}

template <class T, int KEYS>
__global__ void __launch_bounds__(Tf32x3Pass<T, KEYS, SsdIntra>::THREADS, 1)
    ssd_state_kernel(const __grid_constant__ attention_call c) {
    pdl_wait();
    Tf32x3Pass<T, KEYS, SsdIntra> pass;
    if (!pass.find_work(c))
        return;
    const int column = pass.column + pass.strip;
    Accumulator D;
    UNROLLED (e, 8)
        D.x[e] = request_skip(c, pass.head, column + column_of(e)).value(c.args.D.dtype);

    pass.run(c, [&](const auto &stage, const span &tokens, auto write) {
        uint32_t z[8] = {};
        if (pass.first_key == 0 && c.args.z.data)
            request_z<T>(c, tokens, pass.head, column, z);
        Accumulator recalled = {};
        UNROLLED (d, pass.WARP_KEY_BLOCKS)
            add(recalled, product(pass.keys(stage.q, d), split(pass.state[0][d])));
        pass.share(0, recalled);
        const Accumulator x_transposed = pass.values(stage);
        pass.update(stage.k, scaled(x_transposed, ColumnFactors(stage.intra.key_write)),
                    stage.intra.query[CHUNK - 1]);
        __syncthreads();
        if (pass.first_key)
            return;

        Accumulator out = pass.outputs(stage, 0, x_transposed);
        const Accumulator x = load_block(&stage.v[0][pass.strip], COUNT_OF(stage.v[0]));
        UNROLLED (e, 8) {
            out.x[e] = fmaf(D.x[e], x.x[e], c.scale * out.x[e]);
            if (c.args.z.data)
                out.x[e] *= silu(PendingLoad{z[e], z[e]}.value(c.args.z.dtype));
        }
        write(out);
    });
}

// Calls `action` with a value of the activation type, and the padded keys as a constant. bf16 takes
// this form only with more than MAX_TILE_KEYS keys.
template <class Action>
cudaError_t with_tf32x3_instance(const attention_call &c, Action action) {
    constexpr std::integral_constant<int, 2 * MAX_TILE_KEYS> MOST;
    if (c.args.q.dtype == LR_BF16)
        return action(bf16(), MOST);
    const auto with_any_keys = [&](auto type) {
        return c.keys == MOST
                   ? action(type, MOST)
                   : with_keys(c.keys, [&](auto padded) { return action(type, padded); });
    };
    return c.args.q.dtype == LR_F16 ? with_any_keys(f16()) : with_any_keys(float());
}

template <class Pass>
cudaError_t launch_pass(void (*kernel)(attention_call), const attention_call &c,
                        cudaStream_t stream) {
    return launch_under(c.work.condition, kernel, Pass::grid(c, c.sequence_bound), Pass::THREADS,
                        sizeof(typename Pass::Shared), stream, c);
}

} // namespace

cudaError_t launch_tf32x3_intra(const attention_call *c, cudaStream_t stream) {
    const auto kernel = with_float_type(c->args.q.dtype, [&](auto type) {
        return c->delta_rule ? delta_intra_kernel<decltype(type)>
                             : ssd_intra_kernel<decltype(type)>;
    });
    const int64_t warps = c->work.chunk_bound * (c->heads / c->group);
    return launch_under(c->work.condition, kernel, grid_of(ceil_div(warps, INTRA_WARPS)),
                        INTRA_WARPS * WARP, 0, stream, *c);
}

cudaError_t launch_tf32x3_state_pass(const attention_call *c, cudaStream_t stream) {
    return with_tf32x3_instance(*c, [&](auto type, auto keys) {
        using T = decltype(type);
        return c->delta_rule ? launch_pass<Tf32x3Pass<T, keys, Tf32x3Intra>>(
                                   delta_state_kernel<T, keys>, *c, stream)
                             : launch_pass<Tf32x3Pass<T, keys, SsdIntra>>(ssd_state_kernel<T, keys>,
                                                                          *c, stream);
    });
}
