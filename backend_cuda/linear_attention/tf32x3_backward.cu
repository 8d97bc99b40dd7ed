// Prepare and walk for the backward pass, at f32 accuracy. They follow recurrence_chunked.cuh with
// steps of one block, four to each chunk of `gradients`, and with decays as products.
//
// Prepare gives a block one chunk of one key head, and a warp one step of it. The walk is
// precise_walk.cuh's, and takes both directions in one launch: forwards for the history, and
// backwards for dS, W and dv.
#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/linear_attention/tf32x3_state.cuh"
#include "backend_cuda/primitives/stored.cuh"

namespace {

constexpr int STEPS = TILE_CHUNK / CHUNK;

struct alignas(PIECE) Intra {
    float x[CHUNK][CHUNK];
    float p[CHUNK][CHUNK];
    float recall[CHUNK];    // -exp(G), on k
    float query[CHUNK];     // exp(G), on q
    float key_write[CHUNK]; // exp(G_last - G), on k
    float beta[CHUNK];
    float decay[8];
};
static_assert(sizeof(Intra) == RECURRENCE_TF32X3_INTRA_BYTES);

// ---- Prepare ----

// Lane j of the first half-warp makes column j of X and P.
DEVICE void write_intra(const recurrence_call &c, TokenGates own, float q_norm, float k_norm,
                        Grams &shared, Intra &to) {
    constexpr unsigned LANES = (1U << CHUNK) - 1;
    const int j = lane_index();
    const float decay = decay_factor(own.log_decay);
    float from_start = 1;
    float gamma = 0;
    UNROLLED (i, CHUNK) {
        const float step = __shfl_sync(LANES, decay, i);
        const float k_factor = __shfl_sync(LANES, own.beta * k_norm, i);
        const float q_factor = __shfl_sync(LANES, q_norm, i);
        from_start *= i <= j ? step : 1;
        gamma = i == j ? 1 : gamma * step;
        shared.l[i][j] = c.delta_rule ? shared.kk[i][j] * k_factor * k_norm * gamma : 0;
        to.p[i][j] = i < j ? 0 : shared.qk[i][j] * q_factor * k_norm * gamma;
    }
    to.recall[j] = -from_start * k_norm;
    to.query[j] = from_start * q_norm;
    to.key_write[j] = gamma * k_norm;
    to.beta[j] = c.delta_rule ? own.beta : own.beta / k_norm;
    const float whole = __shfl_sync(LANES, from_start, CHUNK - 1);
    if (j < COUNT_OF(to.decay))
        to.decay[j] = whole;
    __syncwarp(LANES);
    solve_column(shared.l, 1, to.x);
    __syncwarp(LANES);
}

template <class T>
__global__ void __launch_bounds__(STEPS *WARP)
    tf32x3_intra_kernel(const __grid_constant__ recurrence_call c) {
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
    find_grams<T>({c.args.q, c.args.k, c.args.v, c.key_dim, c.value_dim}, cut(tokens, step, CHUNK),
                  key_head, own);
    if (j < CHUNK) {
        q_norm[token] = c.l2norm ? c.scale * rsqrtf(own.q_squares[j] + L2_EPSILON) : c.scale;
        k_norm[token] = normalises_keys(c) ? rsqrtf(own.kk[j][j] + key_epsilon(c)) : 1;
    }
    __syncthreads();

    Intra *intra_results = static_cast<Intra *>(c.intra_results) + (chunk * STEPS + step) * c.heads;
    for (int head = key_head * c.group; head < (key_head + 1) * c.group; head++) {
        if (head % STEPS == step)
            GatePair(c, tokens, head).store(c, q_norm, k_norm, gates_of(c, chunk, head));
        if (j < CHUNK)
            write_intra(c, load_token_gates(c, tokens, token, head), q_norm[token], k_norm[token],
                        own, intra_results[head]);
        __syncwarp();
    }
}

// ---- Walk ----

template <int KEYS>
struct BackwardPass : Tf32x3Pass<float, KEYS, Intra> {
    using Base = Tf32x3Pass<float, KEYS, Intra>;
    using Stage = typename Base::Stage;

    // This warp's strip of a chunk, or null if the array does not have it.
    DEVICE Stored<float> *strip_in(const recurrence_call &c, void *array, int step,
                                   int blocks) const {
        const int own = (this->column + this->strip) / BLOCK;
        return c.d_states && array && own < c.checkpoints.strips
                   ? stored_strip<float>(c, array, this->segment.first_chunk + step / STEPS,
                                         this->head, own, blocks)
                   : nullptr;
    }

    DEVICE void keep_state(const recurrence_call &c, void *array, int step) const {
        if (Stored<float> *to = strip_in(c, array, step, KEYS / BLOCK))
            UNROLLED (d, Base::WARP_KEY_BLOCKS)
                to[this->first_key / BLOCK + d].store(this->state[0][d]);
    }

    DEVICE void keep_tokens(const recurrence_call &c, void *array, int step,
                            const Accumulator &block) const {
        if (Stored<float> *to = strip_in(c, array, step, STEPS); to && this->first_key == 0)
            to[step % STEPS].store(block);
    }

    // (diag(factors) K S)^T
    DEVICE Accumulator recall(const Stage &stage, const float *factors) const {
        Accumulator part = {};
        UNROLLED (d, Base::WARP_KEY_BLOCKS)
            add(part, product(split(this->state[0][d]), this->keys(stage.k, d)));
        this->share(0, part);
        __syncthreads();
        return scaled(this->total(0), ColumnFactors(factors));
    }

    DEVICE void step_forwards(const recurrence_call &c, const Stage &stage, int step) {
        const Intra &intra = stage.intra;
        if (step % STEPS == 0)
            keep_state(c, c.checkpoints.states, step);
        Accumulator u = this->values(stage);
        if (c.delta_rule)
            add(u, recall(stage, intra.recall));
        u = scaled(u, ColumnFactors(intra.beta));
        if (c.delta_rule) {
            u = product(split(u), split(load_block(intra.x[0], CHUNK)));
            keep_tokens(c, c.checkpoints.u, step, u);
        }
        this->update(stage.k, scaled(u, ColumnFactors(intra.key_write)), intra.decay[0]);
    }

    // The stage's v is dO.
    DEVICE void step_backwards(const recurrence_call &c, const Stage &stage, int step,
                               const Accumulator &D) {
        const Intra &intra = stage.intra;
        if (step % STEPS == STEPS - 1)
            keep_state(c, c.d_states, step);
        const Accumulator d_out = this->values(stage);
        Accumulator d_u = recall(stage, intra.key_write);
        add(d_u, product(split(d_out), split(load_block_transposed(intra.p[0], CHUNK))));
        const Split x = split(load_block_transposed(intra.x[0], CHUNK));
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
    tf32x3_state_pass_kernel(const __grid_constant__ recurrence_call c) {
    pdl_wait();
    BackwardPass<KEYS> state_pass;
    if (!state_pass.find_work(c, c.value_dim))
        return;
    const bool forwards = blockIdx.z;
    const auto in_pool = [&](const view &pool) {
        return state_view(pool, pool.data ? state_pass.segment.sequence : -1, state_pass.head,
                          c.key_dim, state_pass.column, c.value_dim);
    };
    load_state(state_pass.state, in_pool(forwards ? c.args.state_in : c.grads.state_out),
               state_pass.first_key, state_pass.strip);
    Accumulator D;
    UNROLLED (e, 8) {
        const int column = state_pass.column + state_pass.strip + column_of(e);
        D.x[e] = request_if(column < c.value_dim, element_at(c.args.D, state_pass.head, column, 0),
                            c.args.D.dtype)
                     .value(c.args.D.dtype);
    }

    const span &tokens = state_pass.segment.tokens;
    const int steps = int(ceil_div(tokens.end - tokens.begin, TILE_CHUNK)) * STEPS;
    const PassOperands in = {c.args.q, c.args.k, forwards ? c.args.v : c.grads.out, c.key_dim,
                             c.value_dim};
    run_stages(
        steps, state_pass.STAGES,
        [&](int count, int at) {
            const int step = forwards ? count : steps - 1 - count;
            state_pass.start_loading(c, in, cut(tokens, step, CHUNK),
                                     state_pass.segment.first_chunk * STEPS + step,
                                     state_pass.shared().stages[at]);
        },
        [&](int count, int at) {
            if (forwards)
                state_pass.step_forwards(c, state_pass.shared().stages[at], count);
            else
                state_pass.step_backwards(c, state_pass.shared().stages[at], steps - 1 - count, D);
        });
    if (!forwards)
        store_state(state_pass.state, in_pool(c.grads.state_in), state_pass.first_key,
                    state_pass.strip);
}

template <int KEYS>
cudaError_t launch_state_pass(const recurrence_call &c, cudaStream_t stream) {
    using W = BackwardPass<KEYS>;
    dim3 grid = grid_of(c.sequences.count * c.heads * ceil_div(c.value_dim, W::COLUMNS));
    grid.z = c.d_states ? 2 : 1;
    return launch_under(c.work.condition, tf32x3_state_pass_kernel<KEYS>, grid, W::THREADS,
                        sizeof(typename W::Shared), stream, c);
}

} // namespace

cudaError_t launch_recurrence_tf32x3(const recurrence_call *c, cudaStream_t stream) {
    const bool narrow = c->args.q.dtype == LR_F16;
    CUDA_TRY(launch_under(
        c->work.condition, narrow ? tf32x3_intra_kernel<f16> : tf32x3_intra_kernel<float>,
        unsigned(c->work.chunk_bound * (c->heads / c->group)), STEPS * WARP, 0, stream, *c));
    if (c->keys > MAX_TILE_KEYS)
        return launch_state_pass<2 * MAX_TILE_KEYS>(*c, stream);
    return with_keys(c->keys, [&](auto keys) { return launch_state_pass<keys>(*c, stream); });
}
