// The keyed form's gradient kernel. A block takes one slab of one head, over the chunks between two
// checkpoints, and each of its warps takes one of those chunks.
//
// The block goes through the strips of columns. For each, a warp brings S forwards and dS backwards
// from the checkpoints to its own chunk, and adds to the gradients of its operands and triangles.
// Those then pass through shared memory to the sweep of keyed_sweep.cuh, and never reach global
// memory.
#include "backend_cuda/linear_attention/keyed_sweep.cuh"

namespace {

constexpr int THREADS = CHECKPOINT_CHUNKS * WARP;

template <class T, class Update>
struct Stage {
    KeyedStrip<T, Update> strip;
    Stored<T> state[SLAB_BLOCKS][2];
};

template <class T, class Update>
union Shared {
    static constexpr int STAGES = IS_F32<T> ? 2 : 3;
    struct {
        KeyedSlab<T, Update> slabs[CHECKPOINT_CHUNKS];
        Stage<T, Update> stages[STAGES];
    } products;
    SweepScratch<Update> sweeps[CHECKPOINT_CHUNKS];
};

// One warp's sums over the columns.
template <class T, class Update>
struct Products {
    using Slab = KeyedSlab<T, Update>;
    using Tokens = Stored<T>[Update::OPERANDS];
    using State = Accumulator[SLAB_BLOCKS]; // keys by columns

    Accumulator d_operand[Update::OPERANDS][SLAB_BLOCKS] = {};
    Accumulator d_triangle[Update::READERS][Update::WRITERS] = {};
    float d_decay[SLAB_BLOCKS][2] = {};

    // Takes S through a chunk by its writers, or dS by its readers.
    template <int FIRST, int COUNT>
    static DEVICE void pass_chunk(State &state, const Slab &slab, const Tokens &tokens) {
        UNROLLED (d, SLAB_BLOCKS) {
            state[d] = scaled(state[d], RowFactors(slab.decay + d * BLOCK));
            UNROLLED (n, COUNT)
                multiply<T>(state[d], slab.operand[FIRST + n].template load_transposed<LEFT>(0, d),
                            tokens[FIRST + n].load());
        }
    }

    DEVICE void add_strip(const Stage<T, Update> &stage, const Slab *slabs, int own, int chunks) {
        State state[2]; // S and dS
        UNROLLED (d, SLAB_BLOCKS)
            UNROLLED (backward, 2)
                state[backward][d] =
                    from_operand<T>(stage.state[d][backward].template load_transposed<LEFT>());
#pragma unroll 1
        for (int chunk = 0; chunk < own; chunk++)
            pass_chunk<Update::READERS, Update::WRITERS>(state[0], slabs[chunk],
                                                         stage.strip.tokens[chunk]);
#pragma unroll 1
        for (int chunk = chunks - 1; chunk > own; chunk--)
            pass_chunk<0, Update::READERS>(state[1], slabs[chunk], stage.strip.tokens[chunk]);

        Operand<T> rows[Update::OPERANDS];
        UNROLLED (n, Update::OPERANDS) {
            rows[n] = stage.strip.tokens[own][n].template load_transposed<LEFT>();
            UNROLLED (d, SLAB_BLOCKS)
                multiply<T>(d_operand[n][d], rows[n],
                            to_operand<T>(state[n >= Update::READERS][d]));
        }
        UNROLLED (reader, Update::READERS)
            UNROLLED (writer, Update::WRITERS)
                multiply<T>(d_triangle[reader][writer], rows[reader],
                            rows[Update::READERS + writer]);
        UNROLLED (d, SLAB_BLOCKS)
            UNROLLED (e, 8)
                d_decay[d][e / 2 % 2] =
                    fmaf(state[0][d].x[e], state[1][d].x[e], d_decay[d][e / 2 % 2]);
    }

    DEVICE void store(SweepScratch<Update> &to) const {
        UNROLLED (e, 8) {
            UNROLLED (n, Update::OPERANDS)
                UNROLLED (d, SLAB_BLOCKS) {
                    auto &rows = *(n < Update::READERS ? to.d_readers + n
                                                       : to.d_writers + (n - Update::READERS));
                    rows[row_of(e)][d * BLOCK + column_of(e)] = d_operand[n][d].x[e];
                }
            UNROLLED (reader, Update::READERS)
                UNROLLED (writer, Update::WRITERS)
                    to.d_triangles[column_of(e)][row_of(e)].of[reader][writer] =
                        d_triangle[reader][writer].x[e];
        }
        UNROLLED (n, 2 * SLAB_BLOCKS) {
            float sum = d_decay[n / 2][n % 2];
            UNROLLED (round, 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, 1 << round);
            if (lane_index() % 4 == 0)
                to.d_decay[8 * n + row_of(0)] = sum;
        }
    }
};

// The work of a block.
struct Task {
    int64_t checkpoint;
    int head;
    int slab;
    span tokens;
    int chunks;
};

template <class T, class Update>
DEVICE void find_products(const attention_call &c, const Task &task, Shared<T, Update> &shared) {
    auto &staged = shared.products;
    const int thread = int(threadIdx.x);
    const int own = warp_index();
#pragma unroll 1
    for (int chunk = 0; chunk < task.chunks; chunk++) {
        auto *record =
            KeyedRecord<T, Update>::of(c, task.checkpoint * CHECKPOINT_CHUNKS + chunk, task.head);
        copy_bytes<sizeof staged.slabs[0], THREADS>(&staged.slabs[chunk],
                                                    record->slabs() + task.slab, thread);
    }
    Products<T, Update> products;
    auto *first = KeyedStrip<T, Update>::of(c, task.checkpoint, task.head, 0);
    const char *tokens = reinterpret_cast<char *>(first) + thread * PIECE;
    const char *states = reinterpret_cast<char *>(&first->state(task.slab * SLAB_BLOCKS, false));
    const int token_bytes = task.chunks * int(sizeof first->tokens[0]) - thread * PIECE;
    const int64_t pitch = first->bytes(c.keys);
    const auto start = [&](int, int index) {
        auto &stage = staged.stages[index];
        UNROLLED (pass, int(sizeof stage.strip) / (THREADS * PIECE))
            copy_async_if(pass * THREADS * PIECE < token_bytes,
                          shared_address(&stage.strip) + (pass * THREADS + thread) * PIECE,
                          tokens + pass * THREADS * PIECE);
        copy_bytes<sizeof stage.state, THREADS>(stage.state, states, thread);
        tokens += pitch;
        states += pitch;
    };
    run_stages(int(c.checkpoints.strips), shared.STAGES, start, [&](int, int index) {
        if (own < task.chunks)
            products.add_strip(staged.stages[index], staged.slabs, own, task.chunks);
    });
    __syncthreads();
    products.store(shared.sweeps[own]);
}

// Adds up the sums of the block's chunks.
DEVICE void store_sums(const attention_call &c, const Task &task, ParameterSums sums) {
    __shared__ ParameterSums of_warp[CHECKPOINT_CHUNKS][WARP];
    const keyed_sums &to = c.sums;
    if (!to.by_head[0] && !to.by_head[1] && !to.by_key[0] && !to.by_key[1])
        return;
    of_warp[warp_index()][lane_index()] = sums;
    __syncthreads();
    if (warp_index())
        return;
    UNROLLED (other, CHECKPOINT_CHUNKS - 1) {
        const ParameterSums &more = of_warp[other + 1][lane_index()];
        sums = {sums.A_log + more.A_log, sums.dt_bias + more.dt_bias, sums.bonus + more.bonus};
    }
    const int key = task.slab * SLAB + lane_index();
    UNROLLED (n, 2) {
        const float total = sum_over_warp(n ? sums.dt_bias : sums.A_log);
        if (to.by_head[n] && lane_index() == 0)
            to.by_head[n][(task.checkpoint * c.slabs + task.slab) * c.heads + task.head] = total;
        if (to.by_key[n] && key < c.key_dim)
            to.by_key[n][(task.checkpoint * c.heads + task.head) * c.key_dim + key] =
                n ? sums.bonus : sums.dt_bias;
    }
}

template <class T, class Update>
__global__ void __launch_bounds__(THREADS, IS_F32<T> ? 2 : 3)
    gradients_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<T, Update> *>(memory);
    const auto slabs = unsigned(c.slabs);
    const auto heads = unsigned(c.heads);
    Task task = {blockIdx.x / slabs / heads, int(blockIdx.x / slabs % heads),
                 int(blockIdx.x % slabs)};
    task.tokens = listed_chunk(c.sequences, c.work, unsigned(task.checkpoint));
    task.chunks = int(ceil_div(task.tokens.end - task.tokens.begin, CHUNK));
    const int64_t chunk = task.checkpoint * CHECKPOINT_CHUNKS + warp_index();
    const span tokens = cut(task.tokens, warp_index(), CHUNK);
    const int t = lane_index() % CHUNK;
    const bool exists = tokens.begin < tokens.end;
    const PendingLoad beta = request_gate(c.args.beta, tokens, t, task.head);
    const float factor =
        exists ? KeyedRecord<T, Update>::of(c, chunk, task.head)->factor[lane_index() / CHUNK][t]
               : 0;
    if (task.chunks)
        find_products(c, task, shared);

    ParameterSums sums = {};
    if (exists) {
        SweepScratch<Update> &scratch = shared.sweeps[warp_index()];
        scratch.factor[lane_index() / CHUNK][t] = factor;
        scratch.beta[lane_index() / CHUNK][t] =
            lane_index() < CHUNK ? delta_beta(c, beta) : beta_slope(c, beta);
        __syncwarp();
        const int64_t number =
            ((int64_t(task.head) * c.slabs + task.slab) * c.batch + tokens.row) * c.sequences.time +
            tokens.begin;
        sums = KeySweep<T, Update>(c, scratch, tokens, task.head, task.slab * SLAB + lane_index())
                   .run(c.sums.by_token ? c.sums.by_token + number : nullptr);
    }
    store_sums(c, task, sums);
}

} // namespace

// Each block has many KiB in the workspace, so no device has the memory to overflow the grid.
cudaError_t launch_keyed_gradients(const attention_call *c, cudaStream_t stream) {
    return with_keyed_instance(*c, [&](auto type, auto update) {
        using T = decltype(type);
        using Update = decltype(update);
        return launch(gradients_kernel<T, Update>,
                      unsigned(c->work.chunk_bound * c->heads * c->slabs), THREADS,
                      sizeof(Shared<T, Update>), stream, *c);
    });
}
