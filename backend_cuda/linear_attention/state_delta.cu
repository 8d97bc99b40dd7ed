// The delta rule's state pass on sm_80: takes the state through a segment's chunks and writes their
// outputs. intra_delta.cuh has the equations.
//
// A persistent block takes some value columns of one head at a time. Its warps work in pairs on the
// same columns:
//
//   state warp    holds S^T in f32 registers and runs the serial chain: K S, U, the update
//   output warp   follows half a chunk behind with Q S and P U, and writes O
//
// The state warp passes S and U to the output warp through shared memory, as fragments. The last
// four warps are also the producers. Two barriers divide each chunk into halves:
//
//                 state warp               output warp             producer
//   first half    shares S; K S            the last chunk's P U    starts a later chunk
//   second half   U, shared; the update    writes that O; Q S
//
// Each block reads q, k, its columns of v and the intra-chunk results once, and writes its columns
// of out. For training, the output warp also copies S and U to the checkpoints. The limit is the
// latency of one warp's serial chain.
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/state_delta.cuh"
#include "backend_cuda/primitives/stored.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int LOADING_THREADS = 4 * WARP;

// A narrow block gives each warp its own scheduler, which makes the serial chain shortest. A wide
// block shares its loads among four pairs, and each fragment of K between two strips where the
// registers allow.
template <class T_, int KEYS_, int SHAPE_>
struct Shape {
    using T = T_;
    static constexpr int KEYS = KEYS_;
    static constexpr int SHAPE = SHAPE_;
    static constexpr int PAIRS = SHAPE == WIDE ? 4 : 2;
    static constexpr int STRIPS = SHAPE == WIDE && KEYS == 128 ? 2 : 1; // of 16 columns, in a warp
    static constexpr int COLUMNS = PAIRS * STRIPS * BLOCK;
    using Stage = OutputStage<KEYS, COLUMNS>;

    struct Exchange {
        LaneOrdered<LEFT> state[STRIPS][KEYS / BLOCK];
        LaneOrdered<LEFT> u[STRIPS][CHUNK_BLOCKS];
    };

    static DEVICE Exchange &exchange(int pair) {
        extern __shared__ __align__(128) char memory[];
        return reinterpret_cast<Exchange *>(memory)[pair];
    }

    static DEVICE Stage &stage(int index) {
        return reinterpret_cast<Stage *>(&exchange(PAIRS))[index];
    }
};

// The block's current work tile and its states. It lives in shared memory, to leave the registers
// to the state.
struct TileWithStates {
    WorkTile work_tile; // has no chunks if no work is left
    StateView from;
    StateView to;
};

DEVICE void find_work_tile(const attention_call &c, int shape, int columns, unsigned item,
                           TileWithStates &current) {
    const unsigned slices = c.work.costs.state_pass[shape].slices;
    const unsigned index = item / slices / c.heads;
    current.work_tile.chunks = 0;
    if (!has_segment(c.sequences, c.work, index))
        return;
    const scheduled_segment segment = segment_at(c.sequences, c.work, false, index);
    const WorkTile work_tile =
        WorkTile::of<CHUNK>(segment, int(item / slices % c.heads), int(item % slices) * columns);
    current.work_tile = work_tile;
    current.from = start_state(c, work_tile, segment);
    current.to = end_state(c, work_tile, segment);
}

template <class S>
DEVICE void run_state_warp(const TileWithStates &current, int stages, int pair) {
    using T = typename S::T;
    auto &exchange = S::exchange(pair);
    StateWarp<T, S::KEYS, S::STRIPS> warp;
    // The compiler takes each `uniform` for a new value, and so keeps no addresses alive through
    // the loop.
    load_state(warp.state, current.from, uniform(0), uniform(pair) * S::STRIPS * BLOCK);
    int at = 0;
    for (int left = current.work_tile.chunks; left > 0; left--) {
        const auto &stage = S::stage(at);
        at = next_stage(at, stages);
        block_barrier();
        if (S::SHAPE == NARROW && stages == 1)
            block_barrier();
        Accumulator recalled[S::STRIPS][CHUNK_BLOCKS] = {};
        warp.recall(stage, recalled,
                    [&](int m, int d, const Fragment &s) { exchange.state[m][d].store(s); });
        block_barrier();
        warp.advance(stage, pair * S::STRIPS, recalled, [&](int m, int i, const Accumulator &u) {
            exchange.u[m][i].store(pack<T>(u));
        });
    }
    block_barrier();
    store_state(warp.state, current.to, uniform(0), uniform(pair) * S::STRIPS * BLOCK);
}

// The output warp, whose blocks have tokens as rows.
template <class S>
struct OutputWarp {
    using T = typename S::T;

    const typename S::Exchange &exchange;
    const Intra *intra;
    // P comes straight from global memory, since only this warp reads it, and only once.
    Fragment p[TRIANGLE];
    Accumulator out[CHUNK_BLOCKS][S::STRIPS];

    DEVICE void fetch_p(int heads) {
        UNROLLED (block, TRIANGLE)
            p[block] = intra->p[block].load();
        intra += heads;
    }

    // out = diag(exp G) Q S
    DEVICE void recall(const typename S::Stage &stage) {
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (m, S::STRIPS)
                out[i][m] = {};
        UNROLLED (d, S::KEYS / BLOCK) {
            Fragment state[S::STRIPS];
            UNROLLED (m, S::STRIPS)
                state[m] = exchange.state[m][d].load();
            UNROLLED (i, CHUNK_BLOCKS) {
                const Fragment q = stage.q.template load<LEFT>(i, d);
                UNROLLED (m, S::STRIPS)
                    multiply<T>(out[i][m], q, state[m]);
            }
        }
        UNROLLED (i, CHUNK_BLOCKS) {
            const RowFactors factor(stage.coefficients.diagonals.query + i * BLOCK);
            UNROLLED (m, S::STRIPS)
                out[i][m] = scaled(out[i][m], factor);
        }
    }

    // out += P U
    DEVICE void add_chunk() {
        UNROLLED (j, CHUNK_BLOCKS)
            UNROLLED (m, S::STRIPS) {
                const Fragment u = exchange.u[m][j].load();
                UNROLLED (i, CHUNK_BLOCKS)
                    if (i >= j)
                        multiply<T>(out[i][m], p[lower(i, j)], u);
            }
    }
};

// Copies a pair's fragments of one chunk to the checkpoints.
template <class T, int STRIPS, int BLOCKS>
DEVICE void keep(const attention_call &c, const WorkTile &work_tile, int chunk, int pair,
                 void *array, const LaneOrdered<LEFT> (&from)[STRIPS][BLOCKS]) {
    const int strip = work_tile.first_column / BLOCK + pair * STRIPS;
    if (!array || strip >= c.checkpoints.strips)
        return;
    Stored<T> *to =
        stored_strip<T>(c, array, work_tile.first_chunk + chunk, work_tile.head, strip, BLOCKS);
    UNROLLED (m, STRIPS)
        UNROLLED (block, BLOCKS)
            to[m * BLOCKS + block].store(from[m][block].load());
}

// The loop of every warp but the state warps. It starts `stages - 1` chunks early to fill the
// pipeline, and ends half a chunk late to write the last outputs.
template <class S, bool LOADS, bool OUTPUTS>
DEVICE void support(const attention_call &c, const WorkTile &work_tile, int stages, int pair) {
    using T = typename S::T;
    static_assert(MAX_STAGES == 3, "the waits below count on it");
    const int chunks = work_tile.chunks;
    Loader<T, S::KEYS, S::COLUMNS, LOADING_THREADS, true> loader(
        c, work_tile, int(threadIdx.x) - (THREADS - LOADING_THREADS));
    BlockWriter<T, CHUNK_BLOCKS, S::STRIPS> writer(
        c.args.out, work_tile.tokens, work_tile.head,
        work_tile.first_column + pair * S::STRIPS * BLOCK, c.value_dim);
    OutputWarp<S> output = {S::exchange(pair), &intra_of(c, work_tile.first_chunk, work_tile.head)};
    int filling = 0;
    int at = 0;
#pragma unroll 1
    for (int chunk = 1 - stages; chunk <= chunks; chunk++) {
        const bool has_chunk = chunk >= 0 && chunk < chunks;
        if (LOADS && chunk >= 0)
            stages == 3 ? wait_copies<1>() : wait_copies<0>();
        if (chunk >= 0)
            block_barrier();
        if (OUTPUTS && chunk > 0) {
            output.add_chunk();
            keep<T>(c, work_tile, chunk - 1, pair, c.checkpoints.u, output.exchange.u);
        }
        if (OUTPUTS && has_chunk)
            output.fetch_p(c.heads);
        if (LOADS)
            loader.start(chunk + stages - 1, S::stage(filling));
        filling = next_stage(filling, stages);
        if (S::SHAPE == NARROW && has_chunk && stages == 1) {
            wait_copies<0>();
            block_barrier();
        }
        if (has_chunk)
            block_barrier();
        if (OUTPUTS && chunk > 0)
            writer.store_next(output.out);
        if (OUTPUTS && has_chunk) {
            output.recall(S::stage(at));
            at = next_stage(at, stages);
            keep<T>(c, work_tile, chunk, pair, c.checkpoints.states, output.exchange.state);
        }
    }
}

// Runs `role` on each of the block's work tiles. The last thread finds them, because it has
// registers to spare.
template <class S, bool FINDS, class Role>
DEVICE void for_each_work_tile(const attention_call &c, TileWithStates &current, Role role) {
    const bool finds = FINDS && threadIdx.x == THREADS - 1;
    for (unsigned item = blockIdx.x;;) {
        if (finds)
            find_work_tile(c, S::SHAPE, S::COLUMNS, item, current);
        block_barrier();
        if (!current.work_tile.chunks)
            return;
        role();
        if (finds)
            item = next_item(c.sequences, c.work, item);
        block_barrier();
    }
}

template <class S>
DEVICE void take_roles(const attention_call &c, TileWithStates &current) {
    constexpr bool OUTPUT_WARPS_LOAD = 2 * S::PAIRS == WARPS;
    const int warp = warp_index();
    const int stages = c.shape_stages[S::SHAPE];
    if (warp < S::PAIRS)
        for_each_work_tile<S, false>(c, current, [&] { run_state_warp<S>(current, stages, warp); });
    else if (OUTPUT_WARPS_LOAD || warp < 2 * S::PAIRS)
        for_each_work_tile<S, OUTPUT_WARPS_LOAD>(c, current, [&] {
            support<S, OUTPUT_WARPS_LOAD, true>(c, current.work_tile, stages, warp - S::PAIRS);
        });
    else
        for_each_work_tile<S, true>(
            c, current, [&] { support<S, true, false>(c, current.work_tile, stages, 0); });
}

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 1)
    state_pass_kernel(const __grid_constant__ attention_call c) {
    __shared__ TileWithStates current;
    if (shape_of(c.sequences, c.work) == WIDE)
        take_roles<Shape<T, KEYS, WIDE>>(c, current);
    else
        take_roles<Shape<T, KEYS, NARROW>>(c, current);
}

template <class S>
block_needs needs_of() {
    const float strip_us = 0.4F + 0.006F * S::KEYS;
    return {S::COLUMNS, sizeof(typename S::Stage), S::PAIRS * sizeof(typename S::Exchange),
            S::SHAPE == WIDE ? 1.45F * S::STRIPS * strip_us : strip_us};
}

} // namespace

block_needs delta_state_pass_needs(int keys, int shape) {
    return with_keys(keys, [&](auto padded) {
        return shape == WIDE ? needs_of<Shape<bf16, padded, WIDE>>()
                             : needs_of<Shape<bf16, padded, NARROW>>();
    });
}

cudaError_t launch_delta_state_pass(const attention_call *call, cudaStream_t stream) {
    const auto blocks = unsigned(call->work.costs.multiprocessors);
    return with_instance(*call, [&](auto type, auto keys) {
        return launch(state_pass_kernel<decltype(type), keys>, blocks, THREADS, call->shared_bytes,
                      stream, *call);
    });
}
