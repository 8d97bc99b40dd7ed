// ssd's state pass: takes the state through a segment's chunks and writes their outputs.
// intra_ssd.cuh has the equations.
//
// A persistent block takes some columns of one head at a time. A chunk's two equations do not
// depend on each other, so each has four warps:
//
//   state warp    holds a quarter of S^T in f32 registers, and is also the producer
//   output warp   takes 16 tokens of each chunk, and gets S through shared memory, as fragments
//
// There is one barrier for each chunk. After it the state warps start loading a later chunk, update
// S and share it for the next chunk, while the output warps read the previous S. With room for only
// one pipeline stage there is also only one copy of S, and a chunk takes two barriers.
//
// Each block reads B, C, the intra-chunk results and its columns of x and z once, and writes its
// columns of out. For training, the state warps also copy S to the checkpoints. The output warps
// are the limit.
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/state_ssd.cuh"
#include "backend_cuda/primitives/stored.cuh"

namespace {

template <class T, int KEYS, int COLUMNS>
struct Shape : StateShape<T, KEYS, COLUMNS> {
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;
    static constexpr int STRIPS = COLUMNS / BLOCK;
    static constexpr bool OUTPUTS = true;

    using Exchange = LaneOrdered<RIGHT>[STRIPS][KEY_BLOCKS];

    struct Stage {
        Tile<CHUNK, KEYS> B;
        Tile<CHUNK, KEYS> C;
        Tile<CHUNK, COLUMNS> x;
        Gates gates;
        Tile<CHUNK, COLUMNS> z; // takes no room if there is no gate
    };

    static __host__ DEVICE int stage_bytes(bool gated) {
        return gated ? sizeof(Stage) : offsetof(Stage, z);
    }

    static int shared_bytes(int stages, bool gated) {
        return stages * stage_bytes(gated) + int(min64(stages, 2) * sizeof(Exchange));
    }

    static DEVICE Stage &stage(const attention_call &c, int index) {
        extern __shared__ __align__(128) char memory[];
        return *reinterpret_cast<Stage *>(memory + index * stage_bytes(c.args.z.dtype));
    }

    static DEVICE Exchange &exchange(const attention_call &c, int chunk) {
        return reinterpret_cast<Exchange *>(&stage(c, c.stages))[c.stages > 1 ? chunk & 1 : 0];
    }
};

// The block's current work tile and its states. It lives in shared memory, to leave the registers
// to the state.
struct TileWithStates {
    WorkTile work_tile; // has no chunks if no work is left
    StateView from;
    StateView to;
};

DEVICE void find_work_tile(const attention_call &c, unsigned item, TileWithStates &current) {
    const unsigned slices = c.summary_columns / c.columns;
    const unsigned index = item / slices / c.heads;
    current = {};
    if (!has_segment(c.sequences, c.work, index))
        return;
    const scheduled_segment segment = segment_at(c.sequences, c.work, false, index);
    const int head = int(item / slices % c.heads);
    const int column = int(item % slices) * c.columns;
    current.work_tile = WorkTile::of<CHUNK>(segment, head, column);
    current.from = start_state(c, current.work_tile, segment);
    current.to = end_state(c, current.work_tile, segment);
}

// A state warp that also copies its part of S to shared memory and to the checkpoints.
template <class S>
struct SharingWarp : StateWarp<S> {
    using T = typename S::T;
    using Base = StateWarp<S>;
    using Base::Base;
    using Base::first_block, Base::first_strip, Base::state, Base::KEY_BLOCKS, Base::STRIPS;

    DEVICE void share(typename S::Exchange &to) const {
        UNROLLED (m, STRIPS)
            UNROLLED (d, KEY_BLOCKS)
                to[first_strip + m][first_block + d].store(pack<T>(state[m][d]));
    }

    DEVICE void keep(const attention_call &c, const WorkTile &work_tile, int chunk) const {
        const int strip = work_tile.first_column / BLOCK + first_strip;
        if (!c.checkpoints.states || strip >= c.checkpoints.strips)
            return;
        Stored<T> *to = stored_strip<T>(c, c.checkpoints.states, work_tile.first_chunk + chunk,
                                        work_tile.head, strip, S::KEY_BLOCKS) +
                        first_block;
        UNROLLED (m, STRIPS)
            UNROLLED (d, KEY_BLOCKS)
                to[m * S::KEY_BLOCKS + d].store(pack<T>(state[m][d]));
    }
};

template <class S>
DEVICE void run_state_warp(const attention_call &c, const TileWithStates &current, int index) {
    static_assert(MAX_STAGES == 3, "the waits below count on it");
    Loader<S> loader(c, current.work_tile);
    SharingWarp<S> warp(index);
    // The compiler takes each `uniform` for a new value, and so keeps no addresses alive through
    // the loop.
    load_state(warp.state, current.from, uniform(warp.first_block) * BLOCK,
               uniform(warp.first_strip) * BLOCK);
    int filling = 0;
#pragma unroll 1
    for (int chunk = 1 - c.stages; chunk < current.work_tile.chunks; chunk++) {
        if (chunk >= 0) {
            if (c.stages == 1)
                block_barrier();
            warp.share(S::exchange(c, chunk));
            c.stages == 3 ? wait_copies<1>() : wait_copies<0>();
            if (c.stages > 1)
                block_barrier();
        }
        if (chunk + c.stages - 1 < current.work_tile.chunks)
            loader.start(chunk + c.stages - 1, S::stage(c, filling));
        commit_copies();
        filling = next_stage(filling, c.stages);
        if (c.stages == 1) {
            wait_copies<0>();
            block_barrier();
        }
        if (chunk >= 0) {
            warp.keep(c, current.work_tile, chunk);
            warp.update(S::stage(c, filling));
        }
    }
    store_state(warp.state, current.to, uniform(warp.first_block) * BLOCK,
                uniform(warp.first_strip) * BLOCK);
}

// The warp that computes block row i of a chunk's outputs. The blocks of a triangle's row are
// numbered back from the diagonal.
template <class S>
struct OutputWarp {
    using T = typename S::T;
    using Stage = typename S::Stage;

    const int i;
    // These come straight from global memory, since only this warp reads them.
    Accumulator gram[CHUNK_BLOCKS] = {};
    Fragment weights[CHUNK_BLOCKS];
    Accumulator out[1][S::STRIPS];

    DEVICE void fetch(const Grams &from) {
        UNROLLED (back, CHUNK_BLOCKS)
            if (back <= i)
                gram[back] = from.block[lower(i, i) - back].load();
    }

    // Computes weights = (C B^T o Gamma) diag(delta) + D I. It also computes blocks that lie before
    // the chunk and are never used: without a branch, this work fills the time that `recall` waits
    // for shared memory.
    DEVICE void weigh(const Gates &gates, float D) {
        const RowFactors G(gates.log2_decay + i * BLOCK);
        UNROLLED (back, CHUNK_BLOCKS) {
            const ColumnFactors source(gates.source + max(i - back, 0) * BLOCK);
            Accumulator w;
            UNROLLED (e, 8) {
                w.x[e] = gram[back].x[e] * power_of_two(G[e] - source[e]);
                if (!back && column_of(e) >= row_of(e))
                    w.x[e] = column_of(e) == row_of(e) ? w.x[e] + D : 0;
            }
            weights[back] = pack<T>(w);
        }
    }

    // out = scale diag(exp G) C S
    DEVICE void recall(const Stage &stage, const typename S::Exchange &state, float scale) {
        UNROLLED (m, S::STRIPS)
            out[0][m] = {};
        UNROLLED (d, S::KEY_BLOCKS) {
            const Fragment C = stage.C.template load<LEFT>(i, d);
            UNROLLED (m, S::STRIPS)
                multiply<T>(out[0][m], C, state[m][d].load());
        }
        RowFactors from_start(stage.gates.log2_decay + i * BLOCK);
        UNROLLED (half, 2)
            from_start.of[half] = scale * power_of_two(from_start.of[half]);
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
DEVICE void write_outputs(const attention_call &c, const WorkTile &work_tile, int row) {
    __shared__ __align__(8) float D[SSD_WIDE];
    const int column = int(threadIdx.x) - ROLE_THREADS;
    const bool by_column = c.args.D.strides[1];
    const float own_D =
        request_skip(c, work_tile.head, work_tile.first_column + (by_column ? column : 0))
            .value(c.args.D.dtype);
    if (column < S::COLUMNS)
        D[column] = own_D;

    const span tokens = {work_tile.tokens.row, work_tile.tokens.begin + row * BLOCK,
                         work_tile.tokens.end};
    BlockWriter<typename S::T, 1, S::STRIPS> writer(c.args.out, tokens, work_tile.head,
                                                    work_tile.first_column, c.value_dim);
    const Grams *grams = &grams_of(c, work_tile.first_chunk, work_tile.head / c.group);
    const int groups = c.heads / c.group;
    OutputWarp<S> warp = {row};
    warp.fetch(*grams);
    int at = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < work_tile.chunks; chunk++) {
        const auto &stage = S::stage(c, at);
        at = next_stage(at, c.stages);
        if (c.stages == 1)
            block_barrier();
        block_barrier();
        warp.weigh(stage.gates, by_column ? 0 : own_D);
        warp.recall(stage, S::exchange(c, chunk), c.scale);
        grams += groups;
        if (chunk + 1 < work_tile.chunks)
            warp.fetch(*grams);
        warp.add_chunk(stage);
        if (by_column)
            warp.add_skips(stage, D);
        if (c.args.z.dtype)
            warp.apply_gate(stage);
        writer.store_next(warp.out);
        writer.skip(CHUNK - BLOCK);
    }
}

template <class S>
__global__ void __launch_bounds__(THREADS, 1)
    state_pass_kernel(const __grid_constant__ attention_call c) {
    __shared__ TileWithStates current;
    const int warp = warp_index();
    for (unsigned item = blockIdx.x;;) {
        if (threadIdx.x == 0)
            find_work_tile(c, item, current);
        block_barrier();
        if (!current.work_tile.chunks)
            return;
        if (warp < CHUNK_BLOCKS)
            run_state_warp<S>(c, current, warp);
        else
            write_outputs<S>(c, current.work_tile, warp - CHUNK_BLOCKS);
        if (threadIdx.x == 0)
            item = next_item(c.sequences, c.work, item);
        block_barrier();
    }
}

} // namespace

int ssd_state_pass_shared_bytes(int keys, int columns, int stages, bool gated) {
    return with_keys(keys, [&](auto padded) {
        return columns == SSD_WIDE ? Shape<bf16, padded, SSD_WIDE>::shared_bytes(stages, gated)
                                   : Shape<bf16, padded, SSD_NARROW>::shared_bytes(stages, gated);
    });
}

cudaError_t launch_ssd_state_pass(const attention_call *c, cudaStream_t stream) {
    return with_shape<Shape>(*c, [&](auto shape) {
        return launch(state_pass_kernel<decltype(shape)>, unsigned(c->work.costs.multiprocessors),
                      THREADS, c->shared_bytes, stream, *c);
    });
}
