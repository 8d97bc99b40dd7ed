// Walk, backwards: carries dS from a segment's last chunk to its first (see
// recurrence_chunked.cuh).
//
// A block takes 64 columns of one head. A warp holds 16 of them in f32 registers, transposed, so
// that each result is the next product's left side as it stands. Those warps also load, unless the
// block has a multiprocessor to itself: then four more do, which shortens the serial chain.
//
// To summarise a segment it walks from dS = 0 and writes nothing on the way. For gated_delta,
// further columns start as the identity and see dO = 0, as in gated_delta_summarise.cu.
//
// Each block reads q, k, the records and its columns of dO once. It writes its columns of dv, and
// of dS for each chunk, with W for gated_delta.
#include "backend_cuda/ops/recurrence_chunked.cuh"
#include "backend_cuda/output.cuh"
#include "backend_cuda/state_blocks.cuh"
#include "backend_cuda/stored.cuh"

namespace {

constexpr int COLUMNS = RECURRENCE_WALK_COLUMNS;
constexpr int THREADS = COLUMNS / BLOCK * WARP;
constexpr int STAGES = 2; // and then two blocks fit a multiprocessor, at the usual 128 keys

template <int KEYS>
struct Stage {
    Tile<CHUNK, KEYS> q;
    Tile<CHUNK, KEYS> k;
    Tile<CHUNK, COLUMNS> d_out;
    Record record;
};

// Which parts of the equations a block has.
struct Parts {
    bool values; // the terms with dO
    bool w;
};

template <class T, int KEYS>
DEVICE void start_loading(const recurrence_call &c, const Leg &leg, Parts parts, int chunk,
                          Stage<KEYS> &to) {
    const int thread = int(threadIdx.x % THREADS);
    const span tokens = cut(leg.tokens, chunk, CHUNK);
    const int key_head = leg.head / c.group;
    const Record &record = record_of(c, leg.first_chunk + chunk, leg.head);
    if (parts.w)
        to.k.template fill<THREADS>(token_rows<T>(c.args.k, tokens, key_head, 0, c.key_dim),
                                    thread);
    if (parts.values) {
        to.q.template fill<THREADS>(token_rows<T>(c.args.q, tokens, key_head, 0, c.key_dim),
                                    thread);
        to.d_out.template fill<THREADS>(
            token_rows<T>(c.grads.out, tokens, leg.head, leg.first_column, c.value_dim), thread);
    }
    copy_bytes<offsetof(Record, x), THREADS>(&to.record, &record, thread);
    if (c.corrects)
        copy_bytes<sizeof record.x, THREADS>(to.record.x, record.x, thread);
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

    // w = (diag(carry) K dS)^T, with a copy of dS in `kept` unless that is null.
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
            w[i] = scaled(w[i], ColumnFactors(stage.record.diagonals.carry + i * BLOCK));
    }

    // dS += keys^T diag(factors) rows, given a block row of rows^T
    template <bool TWO_TERMS>
    DEVICE void add_row(const Tile<CHUNK, KEYS> &keys, const float *factors, int i,
                        const Accumulator &rows) {
        const auto left =
            pack_terms<T, TWO_TERMS>(scaled(rows, ColumnFactors(factors + i * BLOCK)));
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(state[0][d], left, keys.template load_transposed<RIGHT>(i, d));
    }

    // The terms with dO, in dS and in w.
    DEVICE void add_values(const Stage<KEYS> &stage, int strip, ByToken &w) {
        UNROLLED (i, CHUNK_BLOCKS) {
            const Fragment d_out = stage.d_out.template load_transposed<LEFT>(i, strip);
            UNROLLED (j, i + 1)
                multiply<T>(w[j], d_out, stage.record.p[lower(i, j)].load());
            add_row<false>(stage.q, stage.record.diagonals.query, i, unpack<T>(d_out));
        }
    }

    // Multiplies w by X, and takes it from dS.
    template <bool TWO_TERMS>
    DEVICE void correct(const Stage<KEYS> &stage, ByToken &w) {
        const Record &record = stage.record;
        UNROLLED (i, CHUNK_BLOCKS) {
            const auto packed = pack_terms<T, TWO_TERMS>(w[i]);
            w[i] = {};
            UNROLLED (j, i + 1) {
                if constexpr (TWO_TERMS)
                    multiply<T>(w[j], packed.high, record.diagonals.x_low[lower(i, j)].load());
                multiply<T>(w[j], packed, record.x[lower(i, j)].load());
            }
        }
        UNROLLED (i, CHUNK_BLOCKS)
            add_row<TWO_TERMS>(stage.k, record.diagonals.recall, i, w[i]);
    }
};

// dv = diag(beta) W + dO diag(D), with a copy of W in `kept` unless that is null.
template <class T, int KEYS>
DEVICE void write_values(const recurrence_call &c, const Leg &leg, int chunk,
                         const Stage<KEYS> &stage, const float *D, int strip,
                         const Accumulator (&w)[CHUNK_BLOCKS], Stored<T> *kept) {
    Accumulator d_v[CHUNK_BLOCKS][1];
    UNROLLED (i, CHUNK_BLOCKS) {
        const Fragment packed = pack<T>(w[i]);
        if (kept)
            kept[i].store(packed);
        d_v[i][0] = scaled(unpack<T>(transpose(packed)),
                           RowFactors(stage.record.diagonals.beta + i * BLOCK));
    }
    if (c.args.D.data)
        UNROLLED (i, CHUNK_BLOCKS)
            add(d_v[i][0], scaled(unpack<T>(stage.d_out.template load<LEFT>(i, strip)),
                                  ColumnFactors(D + strip * BLOCK)));
    if (c.grads.v.data)
        BlockWriter<T, CHUNK_BLOCKS, 1>(c.grads.v, cut(leg.tokens, chunk, CHUNK), leg.head,
                                        leg.first_column + strip * BLOCK, c.value_dim)
            .store_next(d_v);
}

__host__ DEVICE int count_slices(const recurrence_call &c, bool summarises) {
    return (c.summary_columns + (summarises && c.corrects ? c.keys : 0)) / COLUMNS;
}

template <class T, int KEYS>
__global__ void __launch_bounds__(2 * THREADS, 1)
    walk_back_kernel(const __grid_constant__ recurrence_call c, bool summarises, int stages) {
    extern __shared__ __align__(128) char memory[];
    __shared__ __align__(8) float D[COLUMNS];
    auto *stage_at = reinterpret_cast<Stage<KEYS> *>(memory);
    const int slices = count_slices(c, summarises);
    const int64_t index = block_index() / slices / c.heads;
    if (index >= counts_of(c.sequences, c.work).segments)
        return;
    const segment piece = segment_at(c.sequences, c.work, false, unsigned(index));
    const Leg leg = Leg::of<CHUNK>(piece, int(block_index() / slices % c.heads),
                                   int(block_index() % slices) * COLUMNS);
    const Parts parts = {leg.first_column < c.summary_columns, c.corrects || !summarises};
    if (summarises && (piece.first || (piece.last && !parts.values)))
        return;
    if (const int column = leg.first_column + int(threadIdx.x); threadIdx.x < COLUMNS)
        D[threadIdx.x] = request_if(column < c.value_dim, element_at(c.args.D, leg.head, column, 0),
                                    c.args.D.dtype)
                             .value(c.args.D.dtype);

    const auto load = [&](int step, int at) {
        start_loading<T>(c, leg, parts, leg.chunks - 1 - step, stage_at[at]);
    };
    if (threadIdx.x >= THREADS) {
        run_stages(leg.chunks, stages, load, [](int, int) {});
        return;
    }

    const int own = warp_index();
    const int strip = leg.first_column / BLOCK + own;
    const bool keeps = !summarises && c.d_states && strip < c.history.strips;
    Strip<T, KEYS> warp;
    if (summarises && !piece.last)
        set_identity(warp.state[0], strip * BLOCK - c.summary_columns);
    else
        load_state(warp.state,
                   piece.last ? in_pool(c, leg, c.grads.state_out, piece.sequence)
                              : in_summary(c, leg, piece.mirror - 1, INT32_MAX),
                   0, own * BLOCK);

    run_stages(
        leg.chunks, stages,
        [&](int step, int at) {
            if (blockDim.x == THREADS)
                load(step, at);
        },
        [&](int step, int at) {
            const Stage<KEYS> &stage = stage_at[at];
            const int chunk = leg.chunks - 1 - step;
            const auto kept = [&](void *array, int blocks) {
                return keeps && array ? stored_strip<T>(c, array, leg.first_chunk + chunk, leg.head,
                                                        strip, blocks)
                                      : nullptr;
            };
            Accumulator w[CHUNK_BLOCKS] = {};
            const bool ill = c.corrects && stage.record.diagonals.x_low;
            if (parts.w)
                warp.recall(stage, w, kept(c.d_states, KEYS / BLOCK), ill);
            warp.decay(stage.record.diagonals.later_decay);
            if (parts.values)
                warp.add_values(stage, own, w);
            if (RARELY(ill))
                warp.template correct<true>(stage, w);
            else if (c.corrects)
                warp.template correct<false>(stage, w);
            warp.decay(stage.record.diagonals.first_decay);
            if (!summarises)
                write_values<T>(c, leg, chunk, stage, D, own, w, kept(c.w, CHUNK_BLOCKS));
        });

    if (summarises || piece.first)
        store_state(warp.state,
                    summarises ? in_summary(c, leg, piece.mirror, INT32_MAX)
                               : in_pool(c, leg, c.grads.state_in, piece.sequence),
                    uniform(0), uniform(own) * BLOCK);
    if (summarises && leg.first_column == 0 && threadIdx.x == 0)
        c.summary_decays[piece.mirror * c.heads + leg.head] = warp.whole_decay;
}

} // namespace

cudaError_t launch_recurrence_walk(const recurrence_call *c, bool summarises, cudaStream_t stream) {
    const int64_t segments = c->sequences.bounds
                                 ? c->sequences.count + c->work.pacing.most_summaries
                                 : c->work.known.segments;
    const int64_t blocks = segments * c->heads * count_slices(*c, summarises);
    return with_instance(*c, [&](auto type, auto keys) {
        constexpr int BYTES = sizeof(Stage<keys>);
        const int stages = int(least((c->shared_bytes - COLUMNS * sizeof(float)) / BYTES, STAGES));
        return launch(walk_back_kernel<decltype(type), keys>, grid_of(blocks),
                      blocks > c->work.pacing.multiprocessors ? THREADS : 2 * THREADS,
                      stages * BYTES, stream, *c, summarises, stages);
    });
}
