// The backward state pass on sm_80: takes dS from a segment's last chunk to its first.
// backward_intra.cuh has the equations.
//
// A block takes 64 columns of one head. A warp holds 16 of them in f32 registers, transposed, so
// that each GEMM's result is already the left operand of the next. Those warps also load, unless
// the block has a multiprocessor to itself. In that case four more warps are producers, which
// shortens the serial chain.
//
// The same kernel is the split reduction. It then starts from dS = 0 and writes nothing on the way.
// For gated_delta, further columns start as the identity and see dO = 0, as in
// split_reduce_delta.cu.
//
// Each block reads q, k, the intra-chunk results and its columns of dO once. It writes its columns
// of dv, of each chunk's dS, and for gated_delta of W. It is bound by those writes.
#include "backend_cuda/linear_attention/backward_intra.cuh"
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"
#include "backend_cuda/primitives/stored.cuh"

namespace {

constexpr int COLUMNS = BACKWARD_STATE_PASS_COLUMNS;
constexpr int THREADS = COLUMNS / BLOCK * WARP;
// With two stages and the usual 128 keys, two blocks fit a multiprocessor.
constexpr int STAGES = 2;

template <int KEYS>
struct Stage {
    Tile<CHUNK, KEYS> q;
    Tile<CHUNK, KEYS> k;
    Tile<CHUNK, COLUMNS> d_out;
    Intra intra;
};

// The parts of the equations that a block computes.
struct Parts {
    bool values; // the terms with dO
    bool w;
};

template <class T, int KEYS>
DEVICE void start_loading(const attention_call &c, const WorkTile &work_tile, Parts parts,
                          int chunk, Stage<KEYS> &to) {
    const int thread = int(threadIdx.x % THREADS);
    const span tokens = cut(work_tile.tokens, chunk, CHUNK);
    const int key_head = work_tile.head / c.group;
    const Intra &intra = intra_of(c, work_tile.first_chunk + chunk, work_tile.head);
    if (parts.w)
        to.k.template fill<THREADS>(token_rows<T>(c.args.k, tokens, key_head, 0, c.key_dim),
                                    thread);
    if (parts.values) {
        to.q.template fill<THREADS>(token_rows<T>(c.args.q, tokens, key_head, 0, c.key_dim),
                                    thread);
        to.d_out.template fill<THREADS>(
            token_rows<T>(c.grads.out, tokens, work_tile.head, work_tile.first_column, c.value_dim),
            thread);
    }
    copy_bytes<offsetof(Intra, x), THREADS>(&to.intra, &intra, thread);
    if (c.delta_rule)
        copy_bytes<sizeof intra.x, THREADS>(to.intra.x, intra.x, thread);
}

template <class T, int KEYS>
struct Strip {
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;
    using ByToken = Accumulator[CHUNK_BLOCKS];

    Accumulator state[1][KEY_BLOCKS];
    float whole_decay = 1;

    DEVICE void decay(float factor) {
        whole_decay *= factor;
        convert_state(state, [=](float x) { return x * factor; });
    }

    static DEVICE void add_recalled(const Stage<KEYS> &stage, int d, const Fragment &s,
                                    ByToken &w) {
        UNROLLED (i, CHUNK_BLOCKS)
            multiply<T>(w[i], s, stage.k.template load<RIGHT>(i, d));
    }

    // Computes w = (diag(key_write) K dS)^T, and copies dS to `kept` unless that is null.
    DEVICE void recall(const Stage<KEYS> &stage, ByToken &w, Stored<T> *kept,
                       bool two_terms) const {
        if (RARELY(two_terms))
            UNROLLED (d, KEY_BLOCKS)
                add_recalled(stage, d, pack_two_terms<T>(state[0][d]).low, w);
        UNROLLED (d, KEY_BLOCKS) {
            const Fragment packed = pack<T>(state[0][d]);
            if (kept)
                kept[d].store(packed);
            add_recalled(stage, d, packed, w);
        }
        UNROLLED (i, CHUNK_BLOCKS)
            w[i] = scaled(w[i], ColumnFactors(stage.intra.diagonals.key_write + i * BLOCK));
    }

    // Computes dS += keys^T diag(factors) rows, given block i of rows^T.
    template <bool TWO_TERMS>
    DEVICE void add_row(const Tile<CHUNK, KEYS> &keys, const float *factors, int i,
                        const Accumulator &rows) {
        const auto left =
            pack_terms<T, TWO_TERMS>(scaled(rows, ColumnFactors(factors + i * BLOCK)));
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(state[0][d], left, keys.template load_transposed<RIGHT>(i, d));
    }

    // Adds the terms with dO to dS and to w.
    DEVICE void add_values(const Stage<KEYS> &stage, int strip, ByToken &w) {
        UNROLLED (i, CHUNK_BLOCKS) {
            const Fragment d_out = stage.d_out.template load_transposed<LEFT>(i, strip);
            UNROLLED (j, i + 1)
                multiply<T>(w[j], d_out, stage.intra.p[lower(i, j)].load());
            add_row<false>(stage.q, stage.intra.diagonals.query, i, unpack<T>(d_out));
        }
    }

    // Multiplies w by X, and subtracts its term from dS.
    template <bool TWO_TERMS>
    DEVICE void apply_delta_rule(const Stage<KEYS> &stage, ByToken &w) {
        const Intra &intra = stage.intra;
        UNROLLED (i, CHUNK_BLOCKS) {
            const auto packed = pack_terms<T, TWO_TERMS>(w[i]);
            w[i] = {};
            UNROLLED (j, i + 1) {
                if constexpr (TWO_TERMS)
                    multiply<T>(w[j], packed.high, intra.diagonals.x_low[lower(i, j)].load());
                multiply<T>(w[j], packed, intra.x[lower(i, j)].load());
            }
        }
        UNROLLED (i, CHUNK_BLOCKS)
            add_row<TWO_TERMS>(stage.k, intra.diagonals.recall, i, w[i]);
    }
};

// Writes dv = diag(beta) W + dO diag(D), and copies W to `kept` unless that is null.
template <class T, int KEYS>
DEVICE void write_values(const attention_call &c, const WorkTile &work_tile, int chunk,
                         const Stage<KEYS> &stage, const float *D, int strip,
                         const Accumulator (&w)[CHUNK_BLOCKS], Stored<T> *kept) {
    Accumulator d_v[CHUNK_BLOCKS][1];
    UNROLLED (i, CHUNK_BLOCKS) {
        const Fragment packed = pack<T>(w[i]);
        if (kept)
            kept[i].store(packed);
        d_v[i][0] = scaled(unpack<T>(transpose(packed)),
                           RowFactors(stage.intra.diagonals.beta + i * BLOCK));
    }
    if (c.args.D.data)
        UNROLLED (i, CHUNK_BLOCKS)
            add(d_v[i][0], scaled(unpack<T>(stage.d_out.template load<LEFT>(i, strip)),
                                  ColumnFactors(D + strip * BLOCK)));
    if (c.grads.v.data)
        BlockWriter<T, CHUNK_BLOCKS, 1>(c.grads.v, cut(work_tile.tokens, chunk, CHUNK),
                                        work_tile.head, work_tile.first_column + strip * BLOCK,
                                        c.value_dim)
            .store_next(d_v);
}

__host__ DEVICE int count_slices(const attention_call &c, bool reduces) {
    return (c.summary_columns + (reduces && c.delta_rule ? c.keys : 0)) / COLUMNS;
}

template <class T, int KEYS>
__global__ void __launch_bounds__(2 * THREADS, 1)
    backward_state_kernel(const __grid_constant__ attention_call c, bool reduces, int stages) {
    extern __shared__ __align__(128) char memory[];
    __shared__ __align__(8) float D[COLUMNS];
    auto *stage_at = reinterpret_cast<Stage<KEYS> *>(memory);
    const int slices = count_slices(c, reduces);
    const int64_t index = block_index() / slices / c.heads;
    if (index >= counts_of(c.sequences, c.work).segments)
        return;
    const scheduled_segment segment = segment_at(c.sequences, c.work, false, unsigned(index));
    const WorkTile work_tile = WorkTile::of<CHUNK>(segment, int(block_index() / slices % c.heads),
                                                   int(block_index() % slices) * COLUMNS);
    const Parts parts = {work_tile.first_column < c.summary_columns, c.delta_rule || !reduces};
    const int summary = backward_summary(c, segment);
    if (reduces && (summary < 0 || (segment.last && !parts.values)))
        return;
    if (const int column = work_tile.first_column + int(threadIdx.x); threadIdx.x < COLUMNS)
        D[threadIdx.x] = request_skip(c, work_tile.head, column).value(c.args.D.dtype);

    const auto load = [&](int step, int at) {
        start_loading<T>(c, work_tile, parts, work_tile.chunks - 1 - step, stage_at[at]);
    };
    if (threadIdx.x >= THREADS) {
        run_stages(work_tile.chunks, stages, load, [](int, int) {});
        return;
    }

    const int own = warp_index();
    const int strip = work_tile.first_column / BLOCK + own;
    const bool keeps = !reduces && c.d_states && strip < c.checkpoints.strips;
    Strip<T, KEYS> warp;
    if (reduces && !segment.last)
        set_identity(warp.state[0], strip * BLOCK - c.summary_columns);
    else
        load_state(warp.state,
                   segment.last ? in_pool(c, work_tile, c.grads.state_out, segment.sequence)
                                : in_summary(c, work_tile, segment.mirror - 1, INT32_MAX),
                   0, own * BLOCK);

    run_stages(
        work_tile.chunks, stages,
        [&](int step, int at) {
            if (blockDim.x == THREADS)
                load(step, at);
        },
        [&](int step, int at) {
            const Stage<KEYS> &stage = stage_at[at];
            const int chunk = work_tile.chunks - 1 - step;
            const auto kept = [&](void *array, int blocks) {
                return keeps && array ? stored_strip<T>(c, array, work_tile.first_chunk + chunk,
                                                        work_tile.head, strip, blocks)
                                      : nullptr;
            };
            Accumulator w[CHUNK_BLOCKS] = {};
            const bool ill = c.delta_rule && stage.intra.diagonals.x_low;
            if (parts.w)
                warp.recall(stage, w, kept(c.d_states, KEYS / BLOCK), ill);
            warp.decay(stage.intra.diagonals.later_decay);
            if (parts.values)
                warp.add_values(stage, own, w);
            if (RARELY(ill))
                warp.template apply_delta_rule<true>(stage, w);
            else if (c.delta_rule)
                warp.template apply_delta_rule<false>(stage, w);
            warp.decay(stage.intra.diagonals.first_decay);
            if (!reduces)
                write_values<T>(c, work_tile, chunk, stage, D, own, w, kept(c.w, CHUNK_BLOCKS));
        });

    if (reduces || segment.first)
        store_state(warp.state,
                    reduces ? in_summary(c, work_tile, summary, INT32_MAX)
                            : in_pool(c, work_tile, c.grads.state_in, segment.sequence),
                    uniform(0), uniform(own) * BLOCK);
    if (reduces && work_tile.first_column == 0 && threadIdx.x == 0)
        c.summary_decays[summary * c.heads + work_tile.head] = warp.whole_decay;
}

cudaError_t launch_pass(const attention_call *c, bool reduces, cudaStream_t stream) {
    const int64_t segments = c->sequences.bounds ? c->sequences.count + c->work.costs.most_summaries
                                                 : c->work.known.segments;
    const int64_t blocks = segments * c->heads * count_slices(*c, reduces);
    return with_instance(*c, [&](auto type, auto keys) {
        constexpr int BYTES = sizeof(Stage<keys>);
        const int stages = int(min64((c->shared_bytes - COLUMNS * sizeof(float)) / BYTES, STAGES));
        return launch(backward_state_kernel<decltype(type), keys>, grid_of(blocks),
                      blocks > c->work.costs.multiprocessors ? THREADS : 2 * THREADS,
                      stages * BYTES, stream, *c, reduces, stages);
    });
}

} // namespace

cudaError_t launch_backward_reduce(const attention_call *c, cudaStream_t stream) {
    return launch_pass(c, true, stream);
}

cudaError_t launch_backward_state_pass(const attention_call *c, cudaStream_t stream) {
    return launch_pass(c, false, stream);
}
