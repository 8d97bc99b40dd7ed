// Walk: carries the state through a segment's chunks and writes their outputs (see
// ssd_chunked.cuh).
//
// A block takes some columns of one head, and comes back for more until none are left. The two
// lines of a chunk do not wait for each other, so each has four warps:
//
//   state warp    holds a quarter of S^T in f32 registers, and keeps the stages filled
//   output warp   takes 16 tokens of each chunk, and gets S through shared memory, as fragments
//
// The warps meet once a chunk. Then the state warps start loading a later chunk, update S and hand
// it over for the next, while the output warps read the S from before. With room for only one stage
// there is also only one S, and they meet twice.
//
// Each block reads B, C, the records and its columns of x and z once, and writes its columns of
// out. For training, the state warps also copy what they hand over to the history.
#include "backend_cuda/ops/ssd_state.cuh"
#include "backend_cuda/output.cuh"
#include "backend_cuda/stored.cuh"

namespace {

template <class T, int KEYS, int COLUMNS>
struct Shape : StateShape<T, KEYS, COLUMNS> {
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;
    static constexpr int STRIPS = COLUMNS / BLOCK;
    static constexpr bool OUTPUTS = true;

    using Handover = Parked<RIGHT>[STRIPS][KEY_BLOCKS];

    struct Stage {
        Tile<CHUNK, KEYS> B;
        Tile<CHUNK, KEYS> C;
        Tile<CHUNK, COLUMNS> x;
        Gates gates;
        Tile<CHUNK, COLUMNS> z; // takes no room if there is no gate
    };

    static __host__ DEVICE int stage_bytes(const ssd_call &c) {
        return c.z.dtype ? sizeof(Stage) : offsetof(Stage, z);
    }

    static int shared_bytes(const ssd_call &c) {
        return c.stages * stage_bytes(c) + int(least(c.stages, 2) * sizeof(Handover));
    }

    static DEVICE Stage &stage(const ssd_call &c, int index) {
        extern __shared__ __align__(128) char memory[];
        return *reinterpret_cast<Stage *>(memory + index * stage_bytes(c));
    }

    static DEVICE Handover &handover(const ssd_call &c, int chunk) {
        return reinterpret_cast<Handover *>(&stage(c, c.stages))[c.stages > 1 ? chunk & 1 : 0];
    }
};

// What the block is doing now. It lives in shared memory, to leave the registers to the state.
struct Errand {
    Leg leg; // no chunks: no work is left
    StateView from;
    StateView to;
};

DEVICE void find_errand(const ssd_call &c, unsigned item, Errand &errand) {
    const unsigned slices = c.summary_columns / c.columns;
    const unsigned index = item / slices / c.heads;
    errand = {};
    if (index >= counts_of(c.sequences, c.work).segments)
        return;
    const segment piece = segment_at(c.sequences, c.work, false, index);
    const int head = int(item / slices % c.heads);
    const int column = int(item % slices) * c.columns;
    const auto in_pool = [&](const view &pool, const index_view &slots) {
        return state_view(pool, pool_row(pool, slots, piece.sequence), head, c.state_dim, column,
                          c.head_dim);
    };
    errand.leg = Leg::of<CHUNK>(piece, head, column);
    errand.from = piece.first && piece.last
                      ? in_pool(c.state_in, c.sequences.slots_in)
                      : in_summary(c, piece.summary - !piece.first, head, column, piece.first);
    if (piece.last)
        errand.to = in_pool(c.state_out, c.sequences.slots_out);
}

// A state warp, which also gives out copies of its part.
template <class S>
struct SharingWarp : StateWarp<S> {
    using T = typename S::T;
    using Base = StateWarp<S>;
    using Base::Base;
    using Base::first_block, Base::first_strip, Base::state, Base::KEY_BLOCKS, Base::STRIPS;

    DEVICE void hand_over(typename S::Handover &to) const {
        UNROLLED (m, STRIPS)
            UNROLLED (d, KEY_BLOCKS)
                to[first_strip + m][first_block + d].store(pack<T>(state[m][d]));
    }

    DEVICE void keep(const ssd_call &c, const Leg &leg, int chunk) const {
        const int strip = leg.first_column / BLOCK + first_strip;
        if (!c.history.states || strip >= c.history.strips)
            return;
        Stored<T> *to = stored_strip<T>(c, c.history.states, leg.first_chunk + chunk, leg.head,
                                        strip, S::KEY_BLOCKS) +
                        first_block;
        UNROLLED (m, STRIPS)
            UNROLLED (d, KEY_BLOCKS)
                to[m * S::KEY_BLOCKS + d].store(pack<T>(state[m][d]));
    }
};

template <class S>
DEVICE void carry_state(const ssd_call &c, const Errand &errand, int index) {
    static_assert(SSD_MAX_STAGES == 3, "the waits below count on it");
    Loader<S> loader(c, errand.leg);
    SharingWarp<S> warp(index);
    // Each `uniform` is a new value to the compiler, which so keeps no addresses through the loop.
    load_state(warp.state, errand.from, uniform(warp.first_block) * BLOCK,
               uniform(warp.first_strip) * BLOCK);
    int filling = 0;
#pragma unroll 1
    for (int chunk = 1 - c.stages; chunk < errand.leg.chunks; chunk++) {
        if (chunk >= 0) {
            if (c.stages == 1)
                meet();
            warp.hand_over(S::handover(c, chunk));
            c.stages == 3 ? await_copies<1>() : await_copies<0>();
            if (c.stages > 1)
                meet();
        }
        if (chunk + c.stages - 1 < errand.leg.chunks)
            loader.start(chunk + c.stages - 1, S::stage(c, filling));
        commit_copies();
        filling = next_stage(filling, c.stages);
        if (c.stages == 1) {
            await_copies<0>();
            meet();
        }
        if (chunk >= 0) {
            warp.keep(c, errand.leg, chunk);
            warp.update(S::stage(c, filling));
        }
    }
    store_state(warp.state, errand.to, uniform(warp.first_block) * BLOCK,
                uniform(warp.first_strip) * BLOCK);
}

// Row i of a chunk's blocks, which have tokens as rows. Blocks of a triangle are numbered back from
// its diagonal.
template <class S>
struct OutputWarp {
    using T = typename S::T;
    using Stage = typename S::Stage;

    const int i;
    Accumulator overlap[CHUNK_BLOCKS] = {}; // straight from the record: only this warp reads them
    Fragment weights[CHUNK_BLOCKS];
    Accumulator out[1][S::STRIPS];

    DEVICE void fetch(const Overlaps &from) {
        UNROLLED (back, CHUNK_BLOCKS)
            if (back <= i)
                overlap[back] = from.block[lower(i, i) - back].load();
    }

    // weights = (C B^T o Gamma) diag(delta) + D I. Blocks before the chunk are made too, and never
    // used: without a branch this work fills the time that `recall` waits for shared memory.
    DEVICE void weigh(const Gates &gates, float D) {
        const RowFactors G(gates.log2_decay + i * BLOCK);
        UNROLLED (back, CHUNK_BLOCKS) {
            const ColumnFactors source(gates.source + max(i - back, 0) * BLOCK);
            Accumulator w;
            UNROLLED (e, 8) {
                w.x[e] = overlap[back].x[e] * power_of_two(G[e] - source[e]);
                if (!back && column_of(e) >= row_of(e))
                    w.x[e] = column_of(e) == row_of(e) ? w.x[e] + D : 0;
            }
            weights[back] = pack<T>(w);
        }
    }

    // out = diag(exp G) C S
    DEVICE void recall(const Stage &stage, const typename S::Handover &state) {
        UNROLLED (m, S::STRIPS)
            out[0][m] = {};
        UNROLLED (d, S::KEY_BLOCKS) {
            const Fragment C = stage.C.template load<LEFT>(i, d);
            UNROLLED (m, S::STRIPS)
                multiply<T>(out[0][m], C, state[m][d].load());
        }
        RowFactors from_start(stage.gates.log2_decay + i * BLOCK);
        UNROLLED (half, 2)
            from_start.of[half] = power_of_two(from_start.of[half]);
        UNROLLED (m, S::STRIPS)
            out[0][m] = scaled(out[0][m], from_start);
    }

    // out += weights X
    DEVICE void add_chunk(const Stage &stage) {
        UNROLLED (back, CHUNK_BLOCKS)
            if (back <= i)
                UNROLLED (m, S::STRIPS)
                    multiply<T>(out[0][m], weights[back],
                                stage.x.template load_transposed<RIGHT>(i - back, m));
    }

    // out += X diag(D)
    DEVICE void add_skips(const Stage &stage, const float *D) {
        UNROLLED (m, S::STRIPS)
            add(out[0][m],
                scaled(unpack<T>(stage.x.template load<LEFT>(i, m)), ColumnFactors(D + m * BLOCK)));
    }

    DEVICE void apply_gate(const Stage &stage) {
        UNROLLED (m, S::STRIPS) {
            const Accumulator z = unpack<T>(stage.z.template load<LEFT>(i, m));
            UNROLLED (e, 8)
                out[0][m].x[e] *= silu(z.x[e]);
        }
    }
};

template <class S>
DEVICE void write_outputs(const ssd_call &c, const Leg &leg, int row) {
    __shared__ __align__(8) float D[SSD_WIDE];
    const int column = int(threadIdx.x) - ROLE_THREADS;
    const bool by_column = c.D.strides[1];
    const float own_D =
        request_skip(c, leg.head, leg.first_column + (by_column ? column : 0)).value(c.D.dtype);
    if (column < S::COLUMNS)
        D[column] = own_D;

    const span tokens = {leg.tokens.row, leg.tokens.begin + row * BLOCK, leg.tokens.end};
    BlockWriter<typename S::T, 1, S::STRIPS> writer(c.out, tokens, leg.head, leg.first_column,
                                                    c.head_dim);
    const Overlaps *overlaps = &overlaps_of(c, leg.first_chunk, leg.head / c.group);
    const int groups = c.heads / c.group;
    OutputWarp<S> warp = {row};
    warp.fetch(*overlaps);
    int at = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < leg.chunks; chunk++) {
        const auto &stage = S::stage(c, at);
        at = next_stage(at, c.stages);
        if (c.stages == 1)
            meet();
        meet();
        warp.weigh(stage.gates, by_column ? 0 : own_D);
        warp.recall(stage, S::handover(c, chunk));
        overlaps += groups;
        if (chunk + 1 < leg.chunks)
            warp.fetch(*overlaps);
        warp.add_chunk(stage);
        if (by_column)
            warp.add_skips(stage, D);
        if (c.z.dtype)
            warp.apply_gate(stage);
        writer.store_next(warp.out);
        writer.skip(CHUNK - BLOCK);
    }
}

template <class S>
__global__ void __launch_bounds__(THREADS, 1) walk_kernel(const __grid_constant__ ssd_call c) {
    __shared__ Errand errand;
    const int warp = warp_index();
    for (unsigned item = blockIdx.x;;) {
        if (threadIdx.x == 0)
            find_errand(c, item, errand);
        meet();
        if (!errand.leg.chunks)
            return;
        if (warp < CHUNK_BLOCKS)
            carry_state<S>(c, errand, warp);
        else
            write_outputs<S>(c, errand.leg, warp - CHUNK_BLOCKS);
        if (threadIdx.x == 0)
            item = next_item(c.sequences, c.work, item);
        meet();
    }
}

} // namespace

int ssd_walk_shared_bytes(const ssd_call *c) {
    return with_shape<Shape>(*c, [&](auto shape) { return shape.shared_bytes(*c); });
}

cudaError_t launch_ssd_walk(const ssd_call *c, cudaStream_t stream) {
    return with_shape<Shape>(*c, [&](auto shape) {
        return launch(walk_kernel<decltype(shape)>, unsigned(c->work.pacing.multiprocessors),
                      THREADS, shape.shared_bytes(*c), stream, *c);
    });
}
