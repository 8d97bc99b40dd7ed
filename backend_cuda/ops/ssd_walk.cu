// Walk: carries the state through a segment's chunks and writes their outputs (see
// ssd_chunked.cuh).
//
// A block takes some columns of one head, and comes back for more until none are left. The two
// lines of a chunk do not wait for each other, so each has four warps:
//
//   state warp    holds a quarter of S^T in f32 registers, and keeps the stages filled
//   output warp   takes 16 tokens of each chunk, and gets S through shared memory, as fragments
//
// Two barriers cut a chunk in parts, and only the first reads shared memory:
//
//                 state warp                              output warp
//   first part    the update                              C S, the chunk's own tokens, D x
//   second part   hands over S; starts a later chunk      applies z; writes out
//
// To summarise a segment, the state warps walk it alone from an empty state.
//
// Each block reads B, C, the records and its columns of x and z once, and writes its columns of
// out.
#include "backend_cuda/ops/ssd_chunked.cuh"
#include "backend_cuda/output.cuh"
#include "backend_cuda/state_blocks.cuh"

namespace {

constexpr int ROLE_THREADS = CHUNK_BLOCKS * WARP;
constexpr int THREADS = 2 * ROLE_THREADS;

template <class T_, int KEYS_, int COLUMNS_>
struct Shape {
    using T = T_;
    static constexpr int KEYS = KEYS_;
    static constexpr int COLUMNS = COLUMNS_;
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;
    static constexpr int STRIPS = COLUMNS / BLOCK;

    using Handover = Parked<RIGHT>[STRIPS][KEY_BLOCKS];
    using GateTile = Tile<BLOCK, COLUMNS>;

    struct Stage {
        Tile<CHUNK, KEYS> B;
        Tile<CHUNK, KEYS> C;
        Tile<CHUNK, COLUMNS> x;
        Gates gates;
    };

    // Shared memory holds these three in turn.
    static DEVICE Handover &handover() {
        extern __shared__ __align__(128) char memory[];
        return *reinterpret_cast<Handover *>(memory);
    }

    static DEVICE Stage &stage(int index) {
        return reinterpret_cast<Stage *>(&handover() + 1)[index];
    }

    static DEVICE GateTile &z(int stages, int warp) {
        return reinterpret_cast<GateTile *>(&stage(stages))[warp];
    }

    static int shared_bytes(const ssd_call &c) {
        return int(sizeof(Handover) + c.stages * sizeof(Stage) +
                   (c.z.dtype ? CHUNK_BLOCKS * sizeof(GateTile) : 0));
    }
};

// What the block is doing now. It lives in shared memory, to leave the registers to the state.
struct Errand {
    Leg leg; // no chunks: no work is left
    StateView from;
    StateView to;
    float *decay; // where a summary's goes, or null
};

DEVICE void find_errand(const ssd_call &c, bool summarises, unsigned item, Errand &errand) {
    const unsigned slices = c.summary_columns / c.columns;
    const unsigned index = item / slices / c.heads;
    const schedule_counts &counts = counts_of(c.sequences, c.work);
    errand = {};
    if (index >= (summarises ? counts.summaries : counts.segments))
        return;
    const segment piece = segment_at(c.sequences, c.work, summarises, index);
    const int head = int(item / slices % c.heads);
    const int column = int(item % slices) * c.columns;
    const auto in_pool = [&](const view &pool, const view &slots) {
        return state_view(pool, pool_row(pool, slots, piece.sequence), head, c.state_dim, column,
                          c.head_dim);
    };
    errand.leg = Leg::of<CHUNK>(piece, head, column);
    if (summarises) {
        errand.to = in_summary(c, piece.summary, head, column, false);
        errand.decay = column ? nullptr : &c.summary_decays[piece.summary * c.heads + head];
        return;
    }
    errand.from = piece.first && piece.last
                      ? in_pool(c.state_in, c.sequences.slots_in)
                      : in_summary(c, piece.summary - !piece.first, head, column, piece.first);
    if (piece.last)
        errand.to = in_pool(c.state_out, c.sequences.slots_out);
}

// One of the threads that fill stages with a leg's chunks.
template <class S>
class Loader {
    using T = typename S::T;

    const ssd_call &c;
    const Leg &leg;
    const bool outputs;
    const int thread = int(threadIdx.x);
    const int streamed; // chunks that are whole and aligned
    typename Tile<CHUNK, S::KEYS>::template Stream<ROLE_THREADS> B, C;
    typename Tile<CHUNK, S::COLUMNS>::template Stream<ROLE_THREADS> x;
    const Gates *gates;

    DEVICE Rows key_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, leg.head / c.group, 0, c.state_dim);
    }

    DEVICE Rows x_rows(const span &tokens) const {
        return token_rows<T>(c.x, tokens, leg.head, leg.first_column, c.head_dim);
    }

    DEVICE bool is_aligned() const {
        return min(min(c.B.alignment, c.C.alignment), c.x.alignment) == PIECE;
    }

    DEVICE void start_tiles(int chunk, typename S::Stage &to) {
        if (chunk < streamed) {
            x.copy_next(to.x, thread);
            B.copy_next(to.B, thread);
            if (outputs)
                C.copy_next(to.C, thread);
            return;
        }
        const span tokens = cut(leg.tokens, chunk, CHUNK);
        to.x.template fill_slowly<ROLE_THREADS>(x_rows(tokens), thread);
        to.B.template fill_slowly<ROLE_THREADS>(key_rows(c.B, tokens), thread);
        if (outputs)
            to.C.template fill_slowly<ROLE_THREADS>(key_rows(c.C, tokens), thread);
    }

  public:
    DEVICE Loader(const ssd_call &call, const Leg &walked, bool for_outputs)
        : c(call), leg(walked), outputs(for_outputs),
          streamed(is_aligned() ? int((leg.tokens.end - leg.tokens.begin) / CHUNK) : 0),
          B(key_rows(c.B, leg.tokens), thread), C(key_rows(c.C, leg.tokens), thread),
          x(x_rows(leg.tokens), thread), gates(&gates_of(c, leg.first_chunk, leg.head)) {}

    // Called with 0, 1, 2, ..., and on past the last chunk. Each call is one group of copies.
    DEVICE void start(int chunk, typename S::Stage &to) {
        if (chunk < leg.chunks) {
            start_tiles(chunk, to);
            copy_bytes<sizeof(Gates), ROLE_THREADS>(&to.gates, gates, thread);
        }
        gates += c.heads;
        commit_copies();
    }
};

// Half of the keys of half of the columns, which reads the least of B and x. Its blocks are
// transposed, with columns as rows.
template <class S>
struct StateWarp {
    using T = typename S::T;
    static constexpr int STRIPS = S::STRIPS / 2;
    static constexpr int KEY_BLOCKS = S::KEY_BLOCKS / 2;

    const int first_strip;
    const int first_block;
    Accumulator state[STRIPS][KEY_BLOCKS];

    DEVICE explicit StateWarp(int warp)
        : first_strip(warp / 2 * STRIPS), first_block(warp % 2 * KEY_BLOCKS) {}

    DEVICE void hand_over() const {
        UNROLLED (m, STRIPS)
            UNROLLED (d, KEY_BLOCKS)
                S::handover()[first_strip + m][first_block + d].store(pack<T>(state[m][d]));
    }

    DEVICE void update(const typename S::Stage &stage, float decay) {
        convert_state(state, [=](float x) { return x * decay; });
        UNROLLED (i, CHUNK_BLOCKS) {
            const ColumnFactors carry(stage.gates.carry + i * BLOCK);
            Fragment carried[STRIPS];
            UNROLLED (m, STRIPS)
                carried[m] = pack<T>(scaled(
                    unpack<T>(stage.x.template load_transposed<LEFT>(i, first_strip + m)), carry));
            UNROLLED (d, KEY_BLOCKS) {
                const Fragment B = stage.B.template load_transposed<RIGHT>(i, first_block + d);
                UNROLLED (m, STRIPS)
                    multiply<T>(state[m][d], carried[m], B);
            }
        }
    }
};

template <class S>
DEVICE void carry_state(const ssd_call &c, const Errand &errand, bool outputs, int index) {
    static_assert(SSD_MAX_STAGES == 3, "the waits below count on it");
    Loader<S> loader(c, errand.leg, outputs);
    StateWarp<S> warp(index);
    // Each `uniform` is a new value to the compiler, which so keeps no addresses through the loop.
    load_state(warp.state, errand.from, uniform(warp.first_block) * BLOCK,
               uniform(warp.first_strip) * BLOCK);
    float whole_decay = 1;
    int at = 0;
#pragma unroll 1
    for (int chunk = -c.stages; chunk < errand.leg.chunks; chunk++) {
        auto &stage = S::stage(at);
        at = next_stage(at, c.stages);
        if (chunk >= 0) {
            if (outputs)
                warp.hand_over();
            c.stages == 3   ? await_copies<2>()
            : c.stages == 2 ? await_copies<1>()
                            : await_copies<0>();
            meet();
            const float decay = power_of_two(stage.gates.log2_decay[CHUNK - 1]);
            warp.update(stage, decay);
            whole_decay *= decay;
            meet();
        }
        loader.start(chunk + c.stages, stage);
    }
    store_state(warp.state, errand.to, uniform(warp.first_block) * BLOCK,
                uniform(warp.first_strip) * BLOCK);
    if (errand.decay && threadIdx.x == 0)
        *errand.decay = whole_decay;
}

// Row i of a chunk's blocks, which have tokens as rows.
template <class S>
struct OutputWarp {
    using T = typename S::T;
    using Stage = typename S::Stage;

    const int i;
    Accumulator overlap[CHUNK_BLOCKS]; // straight from the record: only this warp reads them
    float skip[S::STRIPS][4];          // D
    Accumulator out[1][S::STRIPS];

    DEVICE OutputWarp(const ssd_call &c, const Leg &leg, int row) : i(row) {
        Arriving D[S::STRIPS * 4];
        UNROLLED (e, S::STRIPS * 4)
            D[e] = request_skip(c, leg.head, leg.first_column + e / 2 * 8 + column_of(e % 2));
        UNROLLED (e, S::STRIPS * 4)
            skip[e / 4][e % 4] = D[e].value(c.D.dtype);
    }

    DEVICE void fetch(const Overlaps &from) {
        UNROLLED (j, CHUNK_BLOCKS)
            if (j <= i)
                overlap[j] = from.block[lower(i, 0) + j].load();
    }

    // out = diag(exp G) C S + D x
    DEVICE void recall(const Stage &stage) {
        UNROLLED (m, S::STRIPS)
            out[0][m] = {};
        UNROLLED (d, S::KEY_BLOCKS) {
            const Fragment C = stage.C.template load<LEFT>(i, d);
            UNROLLED (m, S::STRIPS)
                multiply<T>(out[0][m], C, S::handover()[m][d].load());
        }
        const RowFactors G(stage.gates.log2_decay + i * BLOCK);
        const float from_start[] = {power_of_two(G.of[0]), power_of_two(G.of[1])};
        UNROLLED (m, S::STRIPS) {
            const Accumulator x = unpack<T>(stage.x.template load<LEFT>(i, m));
            UNROLLED (e, 8)
                out[0][m].x[e] = fmaf(out[0][m].x[e], from_start[e / 2 % 2],
                                      skip[m][e / 4 * 2 + e % 2] * x.x[e]);
        }
    }

    // Block j of (C B^T o Gamma) diag(delta).
    DEVICE Fragment weights(const Gates &gates, int j) const {
        const RowFactors G_i(gates.log2_decay + i * BLOCK);
        const ColumnFactors G_j(gates.log2_decay + j * BLOCK);
        Accumulator w = scaled(overlap[j], ColumnFactors(gates.delta + j * BLOCK));
        UNROLLED (e, 8)
            w.x[e] =
                j < i || column_of(e) <= row_of(e) ? w.x[e] * power_of_two(G_i[e] - G_j[e]) : 0;
        return pack<T>(w);
    }

    DEVICE void add_chunk(const Stage &stage) {
        UNROLLED (j, CHUNK_BLOCKS)
            if (j <= i) {
                const Fragment w = weights(stage.gates, j);
                UNROLLED (m, S::STRIPS)
                    multiply<T>(out[0][m], w, stage.x.template load_transposed<RIGHT>(j, m));
            }
    }

    DEVICE void apply_gate(const typename S::GateTile &tile) {
        await_all_copies();
        UNROLLED (m, S::STRIPS) {
            const Accumulator z = unpack<T>(tile.template load<LEFT>(0, m));
            UNROLLED (e, 8)
                out[0][m].x[e] *= silu(z.x[e]);
        }
        __syncwarp();
    }
};

template <class S>
DEVICE void write_outputs(const ssd_call &c, const Leg &leg, int row) {
    using T = typename S::T;
    span rest = {leg.tokens.row, leg.tokens.begin + row * BLOCK, leg.tokens.end};
    BlockWriter<T, 1, S::STRIPS> writer(c.out, rest, leg.head, leg.first_column, c.head_dim);
    OutputWarp<S> warp(c, leg, row);
    auto &z = S::z(c.stages, row);
    const Overlaps *overlaps = &overlaps_of(c, leg.first_chunk, leg.head / c.group);
    const int groups = c.heads / c.group;
    int at = 0;
#pragma unroll 1
    for (int left = leg.chunks; left > 0; left--) {
        warp.fetch(*overlaps);
        if (c.z.data)
            z.template fill<WARP>(
                token_rows<T>(c.z, cut(rest, 0, BLOCK), leg.head, leg.first_column, c.head_dim),
                lane_index());
        meet();
        warp.recall(S::stage(at));
        warp.add_chunk(S::stage(at));
        meet();
        if (c.z.data)
            warp.apply_gate(z);
        writer.store_next(warp.out);
        writer.skip(CHUNK - BLOCK);
        rest.begin += CHUNK;
        overlaps += groups;
        at = next_stage(at, c.stages);
    }
}

template <class S>
__global__ void __launch_bounds__(THREADS, 1)
    walk_kernel(const __grid_constant__ ssd_call c, bool summarises) {
    __shared__ Errand errand;
    const int warp = warp_index();
    for (unsigned item = blockIdx.x;;) {
        if (threadIdx.x == 0)
            find_errand(c, summarises, item, errand);
        meet();
        if (!errand.leg.chunks)
            return;
        if (warp < CHUNK_BLOCKS)
            carry_state<S>(c, errand, !summarises, warp);
        else
            write_outputs<S>(c, errand.leg, warp - CHUNK_BLOCKS);
        if (threadIdx.x == 0)
            item = summarises ? item + gridDim.x : next_item(c.sequences, c.work, item);
        meet();
    }
}

template <class Action>
auto with_shape(const ssd_call &c, Action action) {
    return with_instance(c, [&](auto type, auto keys) {
        using T = decltype(type);
        return c.columns == SSD_WIDE ? action(Shape<T, keys, SSD_WIDE>())
                                     : action(Shape<T, keys, SSD_NARROW>());
    });
}

} // namespace

int ssd_walk_shared_bytes(const ssd_call *c) {
    return with_shape(*c, [&](auto shape) { return shape.shared_bytes(*c); });
}

cudaError_t launch_ssd_walk(const ssd_call *c, bool summarises, cudaStream_t stream) {
    return with_shape(*c, [&](auto shape) {
        return launch(walk_kernel<decltype(shape)>, unsigned(c->work.pacing.multiprocessors),
                      summarises ? ROLE_THREADS : THREADS, shape.shared_bytes(*c), stream, *c,
                      summarises);
    });
}
