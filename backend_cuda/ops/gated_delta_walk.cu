// Walk: carries the state through a segment's chunks and writes their outputs (see
// gated_delta_chunked.cuh).
//
// A block takes some value columns of one head, and comes back for more until none are left. Its
// warps work in pairs on the same columns:
//
//   state warp    holds S^T in f32 registers and runs the serial chain: K S, U, the update
//   output warp   follows half a chunk behind with Q S and P U, and writes O
//
// The state warp hands over S and U through shared memory, as fragments. The last four warps also
// keep the stages filled. Two barriers cut a chunk in halves:
//
//                 state warp               output warp             loading warp
//   first half    hands over S; K S        the last chunk's P U    starts a later chunk
//   second half   U, handed over; update   writes that O; Q S
//
// Each block reads q, k, its columns of v and the records once, and writes its columns of out.
// For training, the output warp also copies what it is handed to the history.
#include "backend_cuda/ops/gated_delta_steps.cuh"
#include "backend_cuda/output.cuh"
#include "backend_cuda/stored.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int LOADING_THREADS = 4 * WARP;

// Narrow blocks give each warp a scheduler, for the shortest chain. Wide ones share their loads
// among four pairs, and a fragment of K among two strips where the registers allow.
template <class T_, int KEYS_, int SHAPE_>
struct Shape {
    using T = T_;
    static constexpr int KEYS = KEYS_;
    static constexpr int SHAPE = SHAPE_;
    static constexpr int PAIRS = SHAPE == WIDE ? 4 : 2;
    static constexpr int STRIPS = SHAPE == WIDE && KEYS == 128 ? 2 : 1; // of 16 columns, in a warp
    static constexpr int COLUMNS = PAIRS * STRIPS * BLOCK;
    using Stage = OutputStage<KEYS, COLUMNS>;

    struct Handover {
        Parked<LEFT> state[STRIPS][KEYS / BLOCK];
        Parked<LEFT> u[STRIPS][CHUNK_BLOCKS];
    };

    static DEVICE Handover &handover(int pair) {
        extern __shared__ __align__(128) char memory[];
        return reinterpret_cast<Handover *>(memory)[pair];
    }

    static DEVICE Stage &stage(int index) {
        return reinterpret_cast<Stage *>(&handover(PAIRS))[index];
    }
};

// What the block is doing now. It lives in shared memory, to leave the registers to the state.
struct Errand {
    Leg leg; // no chunks: no work is left
    StateView from;
    StateView to;
};

DEVICE void find_errand(const delta_call &c, int shape, int columns, unsigned item,
                        Errand &errand) {
    const unsigned slices = c.work.pacing.walks[shape].slices;
    const unsigned index = item / slices / c.heads;
    errand.leg.chunks = 0;
    if (index >= counts_of(c.sequences, c.work).segments)
        return;
    const segment piece = segment_at(c.sequences, c.work, false, index);
    const Leg leg =
        Leg::of<CHUNK>(piece, int(item / slices % c.heads), int(item % slices) * columns);
    errand.leg = leg;
    errand.from = walk_start(c, leg, piece);
    errand.to = walk_end(c, leg, piece);
}

template <class S>
DEVICE void carry_state(const Errand &errand, int stages, int pair) {
    using T = typename S::T;
    auto &handover = S::handover(pair);
    StateWarp<T, S::KEYS, S::STRIPS> warp;
    // Each `uniform` is a new value to the compiler, which so keeps no addresses through the loop.
    load_state(warp.state, errand.from, uniform(0), uniform(pair) * S::STRIPS * BLOCK);
    int at = 0;
    for (int left = errand.leg.chunks; left > 0; left--) {
        const auto &stage = S::stage(at);
        at = next_stage(at, stages);
        meet();
        if (S::SHAPE == NARROW && stages == 1)
            meet();
        Accumulator recalled[S::STRIPS][CHUNK_BLOCKS] = {};
        warp.recall(stage, recalled,
                    [&](int m, int d, const Fragment &s) { handover.state[m][d].store(s); });
        meet();
        warp.advance(stage, pair * S::STRIPS, recalled, [&](int m, int i, const Accumulator &u) {
            handover.u[m][i].store(pack<T>(u));
        });
    }
    meet();
    store_state(warp.state, errand.to, uniform(0), uniform(pair) * S::STRIPS * BLOCK);
}

// Its blocks have tokens as rows.
template <class S>
struct OutputWarp {
    using T = typename S::T;

    const typename S::Handover &handover;
    const Record *record;
    Fragment p[TRIANGLE]; // straight from the record: only this warp reads it, and only once
    Accumulator out[CHUNK_BLOCKS][S::STRIPS];

    DEVICE void fetch_p(int heads) {
        UNROLLED (block, TRIANGLE)
            p[block] = record->p[block].load();
        record += heads;
    }

    // out = diag(exp G) Q S
    DEVICE void recall(const typename S::Stage &stage) {
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (m, S::STRIPS)
                out[i][m] = {};
        UNROLLED (d, S::KEYS / BLOCK) {
            Fragment state[S::STRIPS];
            UNROLLED (m, S::STRIPS)
                state[m] = handover.state[m][d].load();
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
                const Fragment u = handover.u[m][j].load();
                UNROLLED (i, CHUNK_BLOCKS)
                    if (i >= j)
                        multiply<T>(out[i][m], p[lower(i, j)], u);
            }
    }
};

// Copies a pair's fragments of one chunk to the history.
template <class T, int STRIPS, int BLOCKS>
DEVICE void keep(const delta_call &c, const Leg &leg, int chunk, int pair, void *array,
                 const Parked<LEFT> (&from)[STRIPS][BLOCKS]) {
    const int strip = leg.first_column / BLOCK + pair * STRIPS;
    if (!array || strip >= c.history.strips)
        return;
    Stored<T> *to = stored_strip<T>(c, array, leg.first_chunk + chunk, leg.head, strip, BLOCKS);
    UNROLLED (m, STRIPS)
        UNROLLED (block, BLOCKS)
            to[m * BLOCKS + block].store(from[m][block].load());
}

// Every warp but the state warps. It starts `stages - 1` chunks early to fill the pipeline, and
// ends half a chunk late to write the last outputs.
template <class S, bool LOADS, bool OUTPUTS>
DEVICE void support(const delta_call &c, const Leg &leg, int stages, int pair) {
    using T = typename S::T;
    static_assert(DELTA_MAX_STAGES == 3, "the waits below count on it");
    const int chunks = leg.chunks;
    Loader<T, S::KEYS, S::COLUMNS, LOADING_THREADS, true> loader(
        c, leg, int(threadIdx.x) - (THREADS - LOADING_THREADS));
    BlockWriter<T, CHUNK_BLOCKS, S::STRIPS> writer(
        c.out, leg.tokens, leg.head, leg.first_column + pair * S::STRIPS * BLOCK, c.value_dim);
    OutputWarp<S> output = {S::handover(pair), &record_of(c, leg.first_chunk, leg.head)};
    int filling = 0;
    int at = 0;
#pragma unroll 1
    for (int chunk = 1 - stages; chunk <= chunks; chunk++) {
        const bool walking = chunk >= 0 && chunk < chunks;
        if (LOADS && chunk >= 0)
            stages == 3 ? await_copies<1>() : await_copies<0>();
        if (chunk >= 0)
            meet();
        if (OUTPUTS && chunk > 0) {
            output.add_chunk();
            keep<T>(c, leg, chunk - 1, pair, c.history.u, output.handover.u);
        }
        if (OUTPUTS && walking)
            output.fetch_p(c.heads);
        if (LOADS)
            loader.start(chunk + stages - 1, S::stage(filling));
        filling = next_stage(filling, stages);
        if (S::SHAPE == NARROW && walking && stages == 1) {
            await_copies<0>();
            meet();
        }
        if (walking)
            meet();
        if (OUTPUTS && chunk > 0)
            writer.store_next(output.out);
        if (OUTPUTS && walking) {
            output.recall(S::stage(at));
            at = next_stage(at, stages);
            keep<T>(c, leg, chunk, pair, c.history.states, output.handover.state);
        }
    }
}

// Every warp calls this with its own role. The last thread finds the work: it has registers to
// spare.
template <class S, bool FINDS, class Role>
DEVICE void for_each_errand(const delta_call &c, Errand &errand, Role role) {
    const bool finds = FINDS && threadIdx.x == THREADS - 1;
    for (unsigned item = blockIdx.x;;) {
        if (finds)
            find_errand(c, S::SHAPE, S::COLUMNS, item, errand);
        meet();
        if (!errand.leg.chunks)
            return;
        role();
        if (finds)
            item = next_item(c.sequences, c.work, item);
        meet();
    }
}

template <class S>
DEVICE void take_roles(const delta_call &c, Errand &errand) {
    constexpr bool OUTPUT_WARPS_LOAD = 2 * S::PAIRS == WARPS;
    const int warp = warp_index();
    const int stages = c.stages[S::SHAPE];
    if (warp < S::PAIRS)
        for_each_errand<S, false>(c, errand, [&] { carry_state<S>(errand, stages, warp); });
    else if (OUTPUT_WARPS_LOAD || warp < 2 * S::PAIRS)
        for_each_errand<S, OUTPUT_WARPS_LOAD>(c, errand, [&] {
            support<S, OUTPUT_WARPS_LOAD, true>(c, errand.leg, stages, warp - S::PAIRS);
        });
    else
        for_each_errand<S, true>(c, errand,
                                 [&] { support<S, true, false>(c, errand.leg, stages, 0); });
}

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 1) walk_kernel(const __grid_constant__ delta_call c) {
    __shared__ Errand errand;
    if (shape_of(c.sequences, c.work) == WIDE)
        take_roles<Shape<T, KEYS, WIDE>>(c, errand);
    else
        take_roles<Shape<T, KEYS, NARROW>>(c, errand);
}

template <class S>
block_needs needs_of() {
    const float strip_us = 0.4F + 0.006F * S::KEYS;
    return {S::COLUMNS, sizeof(typename S::Stage), S::PAIRS * sizeof(typename S::Handover),
            S::SHAPE == WIDE ? 1.45F * S::STRIPS * strip_us : strip_us};
}

} // namespace

block_needs delta_walk_needs(int keys, int shape) {
    return with_keys(keys, [&](auto padded) {
        return shape == WIDE ? needs_of<Shape<bf16, padded, WIDE>>()
                             : needs_of<Shape<bf16, padded, NARROW>>();
    });
}

cudaError_t launch_delta_walk(const delta_call *call, int shared_bytes, cudaStream_t stream) {
    const auto blocks = unsigned(call->work.pacing.multiprocessors);
    return with_instance(*call, [&](auto type, auto keys) {
        return launch(walk_kernel<decltype(type), keys>, blocks, THREADS, shared_bytes, stream,
                      *call);
    });
}
