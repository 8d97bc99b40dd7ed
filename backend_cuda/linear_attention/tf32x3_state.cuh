// The 3xTF32 state pass, which takes a state through chunks of 16 tokens at f32 accuracy. Both ops
// and both directions use it.
//
// A block takes some columns of one head of one sequence. A warp holds 64 keys of 16 columns of
// S^T. The warps that share columns add up their parts of a product with S through shared memory.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_TF32X3_STATE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_TF32X3_STATE_CUH

#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"
#include "backend_cuda/linear_attention/tf32x3_intra.cuh"

// Intra holds the results of the intra-chunk pass for one chunk of one head.
template <class T, int KEYS, class Intra>
struct Tf32x3Pass {
    static constexpr int WARP_KEY_BLOCKS = 4;
    static constexpr int WARP_KEYS = WARP_KEY_BLOCKS * BLOCK;
    static constexpr int KEY_WARPS = KEYS / WARP_KEYS;
    static constexpr int WARPS = KEY_WARPS < 4 ? 4 : KEY_WARPS;
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int COLUMNS = WARPS / KEY_WARPS * BLOCK;
    static constexpr int ROW_BYTES = KEYS * sizeof(T);
    static constexpr int STAGES = ROW_BYTES <= 512 ? 3 : ROW_BYTES <= 1024 ? 2 : 1; // in 99 KiB

    struct Stage {
        T q[CHUNK][KEYS + PADDING];
        T k[CHUNK][KEYS + PADDING];
        T v[CHUNK][COLUMNS + PADDING];
        Intra intra;
    };

    // The block's shared memory.
    struct Shared {
        Stage stages[STAGES];
        LaneOrderedSum parts[2][WARPS];
    };

    const int warp = warp_index();
    const int first_key = warp % KEY_WARPS * WARP_KEYS;
    const int strip = warp / KEY_WARPS * BLOCK; // this warp's first column within the block
    scheduled_segment segment;
    int head;
    int column; // the block's first column
    Accumulator state[1][WARP_KEY_BLOCKS];

    static DEVICE Shared &shared() {
        extern __shared__ __align__(128) char memory[];
        return *reinterpret_cast<Shared *>(memory);
    }

    static dim3 grid(const attention_call &c, int64_t sequences) {
        return grid_of(sequences * c.heads * ceil_div(c.value_dim, COLUMNS));
    }

    // Finds this block's segment, head and columns, and returns false if it has none.
    DEVICE bool find_work(const attention_call &c) {
        const int64_t slices = ceil_div(c.value_dim, COLUMNS);
        const int64_t index = block_index() / slices / c.heads;
        if (index >= counts_of(c.sequences, c.work).segments)
            return false;
        segment = segment_at(c.sequences, c.work, false, unsigned(index));
        head = int(block_index() / slices % c.heads);
        column = int(block_index() % slices) * COLUMNS;
        return true;
    }

    // Returns block d of this warp's keys, from a tile of q or k.
    DEVICE Split keys(const T (&tile)[CHUNK][KEYS + PADDING], int d) const {
        return split(load_block(&tile[0][first_key + d * BLOCK], KEYS + PADDING));
    }

    // Returns this warp's columns of V^T.
    DEVICE Accumulator values(const Stage &stage) const {
        return load_block_transposed(&stage.v[0][strip], COLUMNS + PADDING);
    }

    DEVICE void share(int which, const Accumulator &part) const {
        shared().parts[which][warp].store(part);
    }

    // Adds up the parts that the warps with these columns shared before the last barrier.
    DEVICE Accumulator total(int which) const {
        Accumulator sum = {};
        UNROLLED (part, KEY_WARPS)
            add(sum, shared().parts[which][warp / KEY_WARPS * KEY_WARPS + part].load());
        return sum;
    }

    // Computes S <- decay S + K^T U from U^T. `tile` is k, or q in the backward pass.
    DEVICE void update(const T (&tile)[CHUNK][KEYS + PADDING], const Accumulator &u, float decay) {
        const Split written = split(u);
        UNROLLED (d, WARP_KEY_BLOCKS) {
            const T *k = &tile[0][first_key + d * BLOCK];
            const Accumulator step =
                product(written, split(load_block_transposed(k, KEYS + PADDING)));
            UNROLLED (e, 8)
                state[0][d].x[e] = fmaf(decay, state[0][d].x[e], step.x[e]);
        }
    }

    // Returns diag(query) Q S + P U, from the shared parts of Q S and from U^T.
    DEVICE Accumulator outputs(const Stage &stage, int which, const Accumulator &u) const {
        Accumulator out = scaled(total(which), RowFactors(stage.intra.query));
        add(out, product(split(load_block(stage.intra.p[0], CHUNK)), split(u)));
        return out;
    }

    // Loads the state, calls `step(stage, tokens, write)` for each chunk, and stores the state. For
    // each 16 columns, one warp must pass the chunk's outputs to `write`.
    template <class attention_call, class Step>
    DEVICE void run(const attention_call &c, Step step) {
        const auto in_pool = [&](const view &pool, const index_view &slots) {
            return state_view(pool, pool_row(pool, slots, segment.sequence), head, c.key_dim,
                              column, c.value_dim);
        };
        load_state(state, in_pool(c.args.state_in, c.sequences.slots_in), first_key, strip);
        BlockWriter<T, 1, 1> writer(c.args.out, segment.tokens, head, column + strip, c.value_dim);
        run_stages(
            int(ceil_div(segment.tokens.end - segment.tokens.begin, CHUNK)), STAGES,
            [&](int chunk, int stage) {
                start_loading(c, c.args.v, cut(segment.tokens, chunk, CHUNK),
                              segment.first_chunk + chunk, shared().stages[stage]);
            },
            [&](int chunk, int stage) {
                step(shared().stages[stage], cut(segment.tokens, chunk, CHUNK),
                     [&](const Accumulator &out) {
                         const Accumulator blocks[1][1] = {{out}};
                         writer.store_next(blocks);
                     });
            });
        store_state(state, in_pool(c.args.state_out, c.sequences.slots_out), first_key, strip);
    }

    DEVICE void start_loading(const attention_call &c, const view &v, const span &tokens,
                              int64_t intra, Stage &to) const {
        fill_rows<THREADS>(to.q, c.args.q, tokens, head / c.group, 0, c.key_dim);
        fill_rows<THREADS>(to.k, c.args.k, tokens, head / c.group, 0, c.key_dim);
        fill_rows<THREADS>(to.v, v, tokens, head, column, c.value_dim);
        copy_bytes<sizeof(Intra), THREADS>(
            &to.intra, static_cast<Intra *>(c.intra_results) + intra * c.heads + head, threadIdx.x);
    }
};

#endif
