// The backward intra-chunk pass and state pass at f32 accuracy. They follow the equations of
// backward_intra.cuh in steps of 16 tokens, four to each chunk of the gradient kernel.
//
// The intra-chunk kernel gives a block one chunk of one key head, and each warp one step of it. The
// state pass takes both directions in one launch: forwards for the checkpoints, and backwards for
// dS, W and dv.
#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/linear_attention/tf32x3_state.cuh"

namespace {

constexpr int STEPS = TILE_CHUNK / CHUNK;

template <class T>
__global__ void __launch_bounds__(STEPS *WARP)
    tf32x3_intra_kernel(const __grid_constant__ attention_call c) {
    pdl_wait();
    __shared__ __align__(16) Grams grams[STEPS];
    __shared__ float q_norm[TILE_CHUNK];
    __shared__ float k_norm[TILE_CHUNK];
    const int key_heads = c.heads / c.group;
    const int key_head = int(blockIdx.x % key_heads);
    const int64_t chunk = blockIdx.x / key_heads;
    const span tokens = chunk_at(c.sequences, c.work, unsigned(chunk));
    if (tokens.begin == tokens.end)
        return;
    const int step = warp_index();
    const int j = lane_index();
    const int token = step * CHUNK + j;
    Grams &own = grams[step];
    find_grams<T>(c, cut(tokens, step, CHUNK), key_head, own);
    if (j < CHUNK) {
        q_norm[token] = c.l2norm ? c.scale * rsqrtf(own.q_squares[j] + L2_EPSILON) : c.scale;
        k_norm[token] = normalises_keys(c) ? rsqrtf(own.kk[j][j] + key_epsilon(c)) : 1;
    }
    __syncthreads();

    Tf32x3Intra *intra_results =
        static_cast<Tf32x3Intra *>(c.intra_results) + (chunk * STEPS + step) * c.heads;
    for (int head = key_head * c.group; head < (key_head + 1) * c.group; head++) {
        if (head % STEPS == step)
            GatePair(c, tokens, head).store(c, q_norm, k_norm, gates_of(c, chunk, head));
        if (j < CHUNK)
            write_intra(c, load_token_gates(c, tokens, token, head), q_norm[token], k_norm[token],
                        1, own, intra_results[head]);
        __syncwarp();
    }
}

template <int KEYS>
struct BackwardPass : Tf32x3Pass<float, KEYS, Tf32x3Intra> {
    using Base = Tf32x3Pass<float, KEYS, Tf32x3Intra>;
    using Stage = typename Base::Stage;

    // Returns this warp's strip of a chunk, or null if the array does not have it.
    DEVICE Stored<float> *strip_in(const attention_call &c, void *array, int step,
                                   int blocks) const {
        const int own = (this->column + this->strip) / BLOCK;
        return c.d_states && array && own < c.checkpoints.strips
                   ? stored_strip<float>(c, array, this->segment.first_chunk + step / STEPS,
                                         this->head, own, blocks)
                   : nullptr;
    }

    DEVICE void keep_state(const attention_call &c, void *array, int step) const {
        if (Stored<float> *to = strip_in(c, array, step, KEYS / BLOCK))
            UNROLLED (d, Base::WARP_KEY_BLOCKS)
                to[this->first_key / BLOCK + d].store(this->state[0][d]);
    }

    DEVICE void keep_tokens(const attention_call &c, void *array, int step,
                            const Accumulator &block) const {
        if (Stored<float> *to = strip_in(c, array, step, STEPS); to && this->first_key == 0)
            to[step % STEPS].store(block);
    }

    // Returns (diag(factors) K S)^T.
    DEVICE Accumulator recall(const Stage &stage, const float *factors) const {
        Accumulator part = {};
        UNROLLED (d, Base::WARP_KEY_BLOCKS)
            add(part, product(split(this->state[0][d]), this->keys(stage.k, d)));
        this->share(0, part);
        __syncthreads();
        return scaled(this->total(0), ColumnFactors(factors));
    }

    DEVICE void step_forwards(const attention_call &c, const Stage &stage, int step) {
        const Tf32x3Intra &intra = stage.intra;
        if (step % STEPS == 0)
            keep_state(c, c.checkpoints.states, step);
        Accumulator u = this->values(stage);
        if (c.delta_rule)
            add(u, recall(stage, intra.recall));
        u = scaled(u, ColumnFactors(intra.beta));
        if (c.delta_rule) {
            u = product(split(u), split(load_block(intra.solve[0], CHUNK)));
            keep_tokens(c, c.checkpoints.u, step, u);
        }
        this->update(stage.k, scaled(u, ColumnFactors(intra.key_write)), intra.decay[0]);
    }

    // In this direction the stage's v holds dO.
    DEVICE void step_backwards(const attention_call &c, const Stage &stage, int step,
                               const Accumulator &D) {
        const Tf32x3Intra &intra = stage.intra;
        if (step % STEPS == STEPS - 1)
            keep_state(c, c.d_states, step);
        const Accumulator d_out = this->values(stage);
        Accumulator d_u = recall(stage, intra.key_write);
        add(d_u, product(split(d_out), split(load_block_transposed(intra.p[0], CHUNK))));
        const Split x = split(load_block_transposed(intra.solve[0], CHUNK));
        const Accumulator w = product(split(d_u), x);
        keep_tokens(c, c.w, step, w);
        this->update(stage.q, scaled(d_out, ColumnFactors(intra.query)), intra.decay[0]);
        if (c.delta_rule)
            this->update(stage.k,
                         scaled(scaled(w, ColumnFactors(intra.beta)), ColumnFactors(intra.recall)),
                         1);
        if (this->first_key || !c.grads.v.data)
            return;

        Accumulator d_v[1][1] = {{scaled(product(x, split(d_u)), RowFactors(intra.beta))}};
        add(d_v[0][0], scaled(load_block(&stage.v[0][this->strip], COUNT_OF(stage.v[0])), D.x));
        BlockWriter<float, 1, 1>(c.grads.v, cut(this->segment.tokens, step, CHUNK), this->head,
                                 this->column + this->strip, c.value_dim)
            .store_next(d_v);
    }
};

template <int KEYS>
__global__ void __launch_bounds__(BackwardPass<KEYS>::THREADS, 1)
    tf32x3_state_pass_kernel(const __grid_constant__ attention_call c) {
    pdl_wait();
    BackwardPass<KEYS> pass;
    if (!pass.find_work(c))
        return;
    const bool forwards = blockIdx.z;
    const auto in_pool = [&](const view &pool) {
        return state_view(pool, pool.data ? pass.segment.sequence : -1, pass.head, c.key_dim,
                          pass.column, c.value_dim);
    };
    load_state(pass.state, in_pool(forwards ? c.args.state_in : c.grads.state_out), pass.first_key,
               pass.strip);
    Accumulator D;
    UNROLLED (e, 8) {
        const int column = pass.column + pass.strip + column_of(e);
        D.x[e] = request_skip(c, pass.head, column).value(c.args.D.dtype);
    }

    const span &tokens = pass.segment.tokens;
    const int steps = int(ceil_div(tokens.end - tokens.begin, TILE_CHUNK)) * STEPS;
    const view &values = forwards ? c.args.v : c.grads.out;
    run_stages(
        steps, pass.STAGES,
        [&](int count, int at) {
            const int step = forwards ? count : steps - 1 - count;
            pass.start_loading(c, values, cut(tokens, step, CHUNK),
                               pass.segment.first_chunk * STEPS + step, pass.shared().stages[at]);
        },
        [&](int count, int at) {
            if (forwards)
                pass.step_forwards(c, pass.shared().stages[at], count);
            else
                pass.step_backwards(c, pass.shared().stages[at], steps - 1 - count, D);
        });
    if (!forwards)
        store_state(pass.state, in_pool(c.grads.state_in), pass.first_key, pass.strip);
}

template <int KEYS>
cudaError_t launch_state_pass(const attention_call &c, cudaStream_t stream) {
    using Pass = BackwardPass<KEYS>;
    dim3 grid = Pass::grid(c, c.sequences.count);
    grid.z = c.d_states ? 2 : 1;
    return launch_under(c.work.condition, tf32x3_state_pass_kernel<KEYS>, grid, Pass::THREADS,
                        sizeof(typename Pass::Shared), stream, c);
}

} // namespace

cudaError_t launch_backward_tf32x3_intra(const attention_call *c, cudaStream_t stream) {
    const bool narrow = c->args.q.dtype == LR_F16;
    return launch_under(
        c->work.condition, narrow ? tf32x3_intra_kernel<f16> : tf32x3_intra_kernel<float>,
        unsigned(c->work.chunk_bound * (c->heads / c->group)), STEPS * WARP, 0, stream, *c);
}

cudaError_t launch_backward_tf32x3_state_pass(const attention_call *c, cudaStream_t stream) {
    if (c->keys > MAX_TILE_KEYS)
        return launch_state_pass<2 * MAX_TILE_KEYS>(*c, stream);
    return with_keys(c->keys, [&](auto keys) { return launch_state_pass<keys>(*c, stream); });
}
