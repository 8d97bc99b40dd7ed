// The delta rule's whole forward pass in one launch, for a few short prompts. The time of such a
// call goes to launches and to fetching instructions that run only once, so this kernel reads the
// offsets itself and keeps its loops small. intra_delta.cuh has the equations.
//
// A block takes 64 columns of one head through one sequence. It divides each chunk into four steps
// of 16 tokens, so that T and P are single blocks. Four consumer warps each take a strip of the
// state through the steps. Ahead of them, the four warps of a producer warpgroup each load one step
// of a chunk, and compute its T and P. That lasts longer, so where there is room for a third
// pipeline stage, two such warpgroups take the chunks in turn.
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/gates.cuh"
#include "backend_cuda/linear_attention/intra_delta.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"

namespace {

using T = bf16;
constexpr int STEPS = CHUNK_BLOCKS;
constexpr int STRIPS = SMALL_COLUMNS / BLOCK;
constexpr int MOST_PRODUCER_GROUPS = 2;

constexpr __host__ DEVICE int count_threads(int producer_groups) {
    return (STRIPS + producer_groups * STEPS) * WARP;
}

template <int KEYS>
struct Step {
    Tile<BLOCK, KEYS> q;
    Tile<BLOCK, KEYS> k;
    Tile<BLOCK, SMALL_COLUMNS> v;
    LaneOrdered<RIGHT> t;
    LaneOrdered<RIGHT> t_low;
    LaneOrdered<LEFT> p;
    // The diagonals, as in Diagonals. Until the triangles are known, they hold G and the norms.
    float recall[BLOCK];
    float query[BLOCK];
    float key_write[BLOCK];
    float beta[BLOCK];
    float decay;
    bool is_ill;
};

// A sequence, as the schedule kernel would have listed it.
struct Prompt {
    int64_t sequence = blockIdx.z;
    span tokens;
    int64_t first_chunk;

    // A lane takes each offset.
    DEVICE explicit Prompt(const sequences &s)
        : tokens{sequence, 0, s.time}, first_chunk(sequence * ceil_div(s.time, CHUNK)) {
        static_assert(MOST_SMALL_SEQUENCES < WARP);
        if (!s.bounds)
            return;
        const int lane = lane_index();
        const int64_t given = load_index(s.offsets, min64(lane, s.count));
        int bound = int(clamped(given, 0, s.time));
        UNROLLED (level, 5)
            bound = max(bound, __shfl_up_sync(ALL_LANES, bound, 1 << level));
        if (RARELY(bound != given && lane <= s.count))
            report_index(s.offsets, lane);
        const int next = __shfl_down_sync(ALL_LANES, bound, 1);
        tokens = {0, __shfl_sync(ALL_LANES, bound, int(sequence)),
                  __shfl_sync(ALL_LANES, next, int(sequence))};
        first_chunk =
            __reduce_add_sync(ALL_LANES, lane < sequence ? int(ceil_div(next - bound, CHUNK)) : 0);
    }

    DEVICE int chunks() const {
        return int(ceil_div(tokens.end - tokens.begin, CHUNK));
    }
};

// Prepares one step.
template <int KEYS>
class Producer {
    const attention_call &c;
    const span &all;
    const span tokens;
    Step<KEYS> &step;
    const int head = int(blockIdx.y);
    float G = 0; // of this lane's token, to base 2

    // A sequence that the decode kernel would have taken keeps nearly that kernel's accuracy, by
    // counting as ill-conditioned.
    DEVICE void write_triangles() const {
        const float *log2_decay = step.recall;
        float *q_norm = step.query;
        float *k_norm = step.key_write;
        Accumulator l = {};
        Accumulator p = {};
        Accumulator squares = {};
        UNROLLED (d, KEYS / BLOCK) {
            const Fragment q = step.q.template load<LEFT>(0, d);
            const Fragment k = step.k.template load<RIGHT>(0, d);
            multiply<T>(l, step.k.template load<LEFT>(0, d), k);
            multiply<T>(p, q, k);
            multiply<T>(squares, q, step.q.template load<RIGHT>(0, d));
        }
        write_norms(diagonal_of(squares), 0, c.l2norm, L2_EPSILON, c.scale, q_norm);
        write_norms(diagonal_of(l), 0, c.l2norm, L2_EPSILON, 1, k_norm);
        __syncwarp();

        weigh_block(p, 0, 0, RowFactors(q_norm), k_norm, log2_decay);
        step.p.store(pack<T>(p));
        weigh_block(l, 0, 0, RowFactors(k_norm), k_norm, log2_decay);
        l = scaled(l, RowFactors(step.beta));
        Conditioning sums = {};
        sums.add(l, true);
        sums = sums.over_warp();
        const bool is_ill = is_ill_conditioned(sums.below, sums.diagonal, sums.reflection, BLOCK) ||
                            all.end - all.begin < BREAK_EVEN;
        const Accumulator x = RARELY(is_ill) ? invert_block<true>(l) : invert_block<false>(l);
        const TwoTerms t = pack_two_terms<T>(scaled(x, ColumnFactors(step.beta)));
        step.t.store(t.high);
        step.t_low.store(t.low);
        if (lane_index() == 0)
            step.is_ill = is_ill;
    }

  public:
    DEVICE Producer(const attention_call &call, const span &sequence, int index, Step<KEYS> &to)
        : c(call), all(sequence), tokens(cut(sequence, index, BLOCK)), step(to) {}

    DEVICE void start() {
        const int key_head = head / c.group;
        const int column = int(blockIdx.x) * SMALL_COLUMNS;
        const int own = lane_index();
        step.k.template fill<WARP>(token_rows<T>(c.args.k, tokens, key_head, 0, c.key_dim), own);
        step.q.template fill<WARP>(token_rows<T>(c.args.q, tokens, key_head, 0, c.key_dim), own);
        step.v.template fill<WARP>(token_rows<T>(c.args.v, tokens, head, column, c.value_dim), own);
        const TokenGates gates = load_token_gates(c, tokens, own, head);
        G = running_log2_decay({0, gates.log_decay}).y;
        if (own < BLOCK) {
            step.recall[own] = G;
            step.beta[own] = gates.beta;
        }
    }

    DEVICE void finish() const {
        const int own = lane_index();
        const float last = __shfl_sync(ALL_LANES, G, BLOCK - 1);
        wait_all_copies();
        write_triangles();
        __syncwarp();
        if (own < BLOCK) {
            step.recall[own] = -power_of_two(G) * step.key_write[own];
            step.query[own] *= power_of_two(G);
            step.key_write[own] *= power_of_two(last - G);
        }
        if (own == 0)
            step.decay = power_of_two(last);
    }
};

template <int KEYS>
class Consumer {
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;

    const attention_call &c;
    const Prompt &prompt;
    const int strip; // within the block
    const int head = int(blockIdx.y);
    const int column = int(blockIdx.x) * SMALL_COLUMNS + strip * BLOCK;
    BlockWriter<T, 1, 1> writer = {c.args.out, prompt.tokens, head, column, c.value_dim};
    Accumulator state[1][KEY_BLOCKS]; // transposed

    DEVICE StateView in_pool(const view &pool, const index_view &slots) const {
        return state_view(pool, pool_row(pool, slots, prompt.sequence), head, c.key_dim, column,
                          c.value_dim);
    }

    // Returns this strip's blocks of a chunk's checkpoints, or null if they are not kept.
    DEVICE Stored<T> *kept(void *array, int chunk, int blocks) const {
        return array && column / BLOCK < c.checkpoints.strips
                   ? stored_strip<T>(c, array, prompt.first_chunk + chunk, head, column / BLOCK,
                                     blocks)
                   : nullptr;
    }

    // Writes the step's outputs, and returns U^T.
    template <bool TWO_TERMS>
    DEVICE Fragment take_step(const Step<KEYS> &step) {
        Accumulator recalled = {};
        Accumulator out[1][1] = {};
        UNROLLED (d, KEY_BLOCKS) {
            const TwoTerms s = pack_two_terms<T>(state[0][d]);
            const Fragment k = step.k.template load<RIGHT>(0, d);
            multiply<T>(recalled, s.high, k);
            if (TWO_TERMS)
                multiply<T>(recalled, s.low, k);
            multiply<T>(out[0][0], step.q.template load<LEFT>(0, d), s.high);
            UNROLLED (e, 8)
                state[0][d].x[e] *= step.decay;
        }
        const auto residual = pack_terms<T, TWO_TERMS>(subtract<T>(
            step.v.template load_transposed<LEFT>(0, strip), ColumnFactors(step.recall), recalled));
        Accumulator u = {};
        if constexpr (TWO_TERMS)
            multiply<T>(u, residual, TwoTerms{step.t.load(), step.t_low.load()});
        else
            multiply<T>(u, residual, step.t.load());
        const auto written = pack_terms<T, TWO_TERMS>(scaled(u, ColumnFactors(step.key_write)));
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(state[0][d], written, step.k.template load_transposed<RIGHT>(0, d));

        const Fragment solved = pack<T>(u);
        out[0][0] = scaled(out[0][0], RowFactors(step.query));
        multiply<T>(out[0][0], step.p.load(), solved);
        writer.store_next(out);
        return solved;
    }

    template <bool TWO_TERMS>
    DEVICE void take_steps(const Step<KEYS> (&steps)[STEPS], Stored<T> *updates) {
#pragma unroll 1
        for (int i = 0; i < STEPS; i++) {
            const Fragment u = take_step<TWO_TERMS>(steps[i]);
            if (updates)
                updates[i].store(u);
        }
    }

    DEVICE void clear_outputs(const span &tokens) const {
        BlockWriter<T, 1, 1> zeros(c.args.out, tokens, head, column, c.value_dim);
#pragma unroll 1
        for (int64_t t = tokens.begin; t < tokens.end; t += BLOCK)
            zeros.store_next({});
    }

  public:
    DEVICE Consumer(const attention_call &call, const Prompt &own, int index)
        : c(call), prompt(own), strip(index) {
        load_state(state, in_pool(c.args.state_in, c.sequences.slots_in), 0, 0);
    }

    DEVICE void take_chunk(int chunk, const Step<KEYS> (&steps)[STEPS]) {
        if (Stored<T> *to = kept(c.checkpoints.states, chunk, KEY_BLOCKS))
            UNROLLED (d, KEY_BLOCKS)
                to[d].store(state[0][d]);
        Stored<T> *updates = kept(c.checkpoints.u, chunk, STEPS);
        if (RARELY(__any_sync(ALL_LANES, steps[lane_index() % STEPS].is_ill)))
            take_steps<true>(steps, updates);
        else
            take_steps<false>(steps, updates);
    }

    // The first and the last sequence also zero the outputs that lie outside all of them.
    DEVICE void finish() {
        store_state(state, in_pool(c.args.state_out, c.sequences.slots_out), 0, 0);
        if (RARELY(prompt.sequence == 0 && prompt.tokens.begin))
            clear_outputs({0, 0, prompt.tokens.begin});
        if (RARELY(prompt.sequence + 1 == c.sequences.count &&
                   prompt.tokens.end < c.sequences.time))
            clear_outputs({0, prompt.tokens.end, c.sequences.time});
    }
};

// All warps pass one barrier for each chunk, which hands that chunk to the consumers and the one
// before it back to the producers.
template <int KEYS>
__global__ void __launch_bounds__(count_threads(MOST_PRODUCER_GROUPS), 1)
    small_delta_kernel(const __grid_constant__ attention_call c, int producer_groups) {
    extern __shared__ __align__(alignof(Step<KEYS>)) char bytes[];
    const auto stage_of = [&](int chunk) -> auto & {
        return reinterpret_cast<Step<KEYS>(*)[STEPS]>(bytes)[chunk % (producer_groups + 1)];
    };
    pdl_trigger();
    pdl_wait();
    const Prompt prompt(c.sequences);
    const int chunks = prompt.chunks();
    const int warp = warp_index();
    if (warp < STRIPS) {
        Consumer<KEYS> consumer(c, prompt, warp);
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            block_barrier();
            consumer.take_chunk(chunk, stage_of(chunk));
        }
        consumer.finish();
        return;
    }
    const int step = (warp - STRIPS) % STEPS;
#pragma unroll 1
    for (int chunk = (warp - STRIPS) / STEPS; chunk < chunks + producer_groups - 1;
         chunk += producer_groups) {
        Producer<KEYS> producer(c, prompt.tokens, chunk * STEPS + step, stage_of(chunk)[step]);
        if (chunk < chunks)
            producer.start();
        if (producer_groups > 1 && chunk > 0)
            block_barrier(); // for the other warpgroup's chunk
        if (chunk < chunks) {
            producer.finish();
            block_barrier();
        }
    }
}

} // namespace

cudaError_t launch_small_delta(const attention_call *c, cudaStream_t stream) {
    const dim3 grid(unsigned(ceil_div(c->value_dim, SMALL_COLUMNS)), c->heads,
                    unsigned(c->sequences.count));
    return with_keys(c->keys, [&](auto keys) {
        if constexpr (keys < MAX_TILE_KEYS) {
            constexpr int STAGE_BYTES = STEPS * sizeof(Step<keys>);
            const auto producer_groups =
                int(min64(c->shared_bytes / STAGE_BYTES - 1, MOST_PRODUCER_GROUPS));
            allow_shared_memory(small_delta_kernel<keys>);
            CUDA_TRY(cudaGetLastError());
            return launch_dependent(small_delta_kernel<keys>, grid, count_threads(producer_groups),
                                    (producer_groups + 1) * STAGE_BYTES, stream, *c,
                                    producer_groups);
        } else {
            return cudaErrorInvalidValue;
        }
    });
}
