// The 3xTF32 state pass, which takes a state through chunks of 16 tokens at f32 accuracy. Both ops
// and both directions use it.
//
// A block takes some columns of one head of one sequence. A warp holds 64 keys of 16 columns of
// S^T. The warps that share columns add up their parts of a product with S through shared memory.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_TF32X3_STATE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_TF32X3_STATE_CUH

#include "backend_cuda/common/schedule.cuh"
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"
#include "backend_cuda/primitives/tf32x3.cuh"

constexpr int CHUNK = TF32X3_CHUNK;
static_assert(CHUNK == BLOCK);

// Loads 16 keys of each token of a chunk straight from global memory. Their order within a row does
// not matter to a Gram matrix.
template <class T>
DEVICE Accumulator load_keys(const view &v, const span &tokens, int head, int key, int key_dim) {
    Accumulator a;
    const int first = key + lane_index() % 4 * 4;
    UNROLLED (half, 2) {
        const int64_t t = tokens.begin + row_of(2 * half);
        const auto *from = reinterpret_cast<const T *>(element_at(v, tokens.row, t, head)) + first;
        const Vec4<T> vec4 = load_vec4(from, t < tokens.end ? key_dim - first : 0, v.alignment);
        UNROLLED (i, 4)
            a.x[2 * half + i % 2 + i / 2 * 4] = float(vec4.x[i]);
    }
    return a;
}

// The activations that a state pass reads.
struct PassOperands {
    const view &q;
    const view &k;
    const view &v;
    int key_dim;
    int value_dim;
};

// The Gram matrices of one chunk, in one warp's shared memory.
struct Grams {
    float kk[CHUNK][CHUNK];
    float qk[CHUNK][CHUNK];
    float l[CHUNK][CHUNK]; // room for the triangle that is inverted
    float q_squares[CHUNK];
};

template <class T>
DEVICE void find_grams(const PassOperands &c, const span &tokens, int key_head, Grams &to) {
    Accumulator kk = {};
    Accumulator qk = {};
    float q_squares[2] = {};
#pragma unroll 2
    for (int key = 0; key < c.key_dim; key += BLOCK) {
        const Accumulator q = load_keys<T>(c.q, tokens, key_head, key, c.key_dim);
        const Split k = split(load_keys<T>(c.k, tokens, key_head, key, c.key_dim));
        add(kk, product(k, k));
        add(qk, product(split(q), k));
        UNROLLED (e, 8)
            q_squares[e / 2 % 2] += q.x[e] * q.x[e];
    }
    UNROLLED (e, 8) {
        to.kk[row_of(e)][column_of(e)] = kk.x[e];
        to.qk[row_of(e)][column_of(e)] = qk.x[e];
    }
    UNROLLED (half, 2) {
        q_squares[half] += __shfl_xor_sync(ALL_LANES, q_squares[half], 1);
        q_squares[half] += __shfl_xor_sync(ALL_LANES, q_squares[half], 2);
        if (lane_index() % 4 == 0)
            to.q_squares[row_of(2 * half)] = q_squares[half];
    }
    __syncwarp();
}

// Writes this lane's column of (I + strict_lower(l))^-1 times `factor`, by forward substitution.
DEVICE void solve_column(const float (&l)[CHUNK][CHUNK], float factor, float (&to)[CHUNK][CHUNK]) {
    float column[CHUNK];
    UNROLLED (i, CHUNK) {
        column[i] = i == lane_index() ? factor : 0;
        UNROLLED (m, i)
            column[i] -= l[i][m] * column[m];
        to[i][lane_index()] = column[i];
    }
}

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

    template <class Call>
    static cudaError_t start(void (*kernel)(Call), const Call &c, int64_t sequences, int value_dim,
                             cudaStream_t stream) {
        return launch_under(c.work.condition, kernel,
                            grid_of(sequences * c.heads * ceil_div(value_dim, COLUMNS)), THREADS,
                            sizeof(Shared), stream, c);
    }

    // Finds this block's segment, head and columns, and returns false if it has none.
    template <class Call>
    DEVICE bool find_work(const Call &c, int value_dim) {
        const int64_t slices = ceil_div(value_dim, COLUMNS);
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
    template <class Call, class Step>
    DEVICE void run(const Call &c, const PassOperands &in, Step step) {
        const auto in_pool = [&](const view &pool, const index_view &slots) {
            return state_view(pool, pool_row(pool, slots, segment.sequence), head, in.key_dim,
                              column, in.value_dim);
        };
        load_state(state, in_pool(c.state_in, c.sequences.slots_in), first_key, strip);
        BlockWriter<T, 1, 1> writer(c.out, segment.tokens, head, column + strip, in.value_dim);
        run_stages(
            int(ceil_div(segment.tokens.end - segment.tokens.begin, CHUNK)), STAGES,
            [&](int chunk, int stage) {
                start_loading(c, in, cut(segment.tokens, chunk, CHUNK), segment.first_chunk + chunk,
                              shared().stages[stage]);
            },
            [&](int chunk, int stage) {
                step(shared().stages[stage], cut(segment.tokens, chunk, CHUNK),
                     [&](const Accumulator &out) {
                         const Accumulator blocks[1][1] = {{out}};
                         writer.store_next(blocks);
                     });
            });
        store_state(state, in_pool(c.state_out, c.sequences.slots_out), first_key, strip);
    }

    template <class Call>
    DEVICE void start_loading(const Call &c, const PassOperands &in, const span &tokens,
                              int64_t intra, Stage &to) const {
        fill_rows<THREADS>(to.q, in.q, tokens, head / c.group, 0, in.key_dim);
        fill_rows<THREADS>(to.k, in.k, tokens, head / c.group, 0, in.key_dim);
        fill_rows<THREADS>(to.v, in.v, tokens, head, column, in.value_dim);
        copy_bytes<sizeof(Intra), THREADS>(
            &to.intra, static_cast<Intra *>(c.intra_results) + intra * c.heads + head, threadIdx.x);
    }
};

// Calls `action` with a value of the activation type, and the padded keys as a constant. bf16 takes
// this form only with more than MAX_TILE_KEYS keys.
template <class Action>
cudaError_t with_tf32x3_instance(int32_t dtype, int keys, Action action) {
    constexpr std::integral_constant<int, 2 * MAX_TILE_KEYS> MOST;
    if (dtype == LR_BF16)
        return action(bf16(), MOST);
    const auto with_any_keys = [&](auto type) {
        return keys == MOST ? action(type, MOST)
                            : with_keys(keys, [&](auto padded) { return action(type, padded); });
    };
    return dtype == LR_F16 ? with_any_keys(f16()) : with_any_keys(float());
}

#endif
