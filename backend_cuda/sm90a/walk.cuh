// The block that carries a state of 128 keys through chunks on Hopper, in either direction.
//
// One or two warpgroups each hold 64 columns of the state, transposed, and make all their products.
// A third keeps the stages filled. They meet only at each stage's two signals:
//
//   filled   the chunk's q, k, values and record have arrived
//   spent    its results have replaced its values, for the loading warpgroup to write out
//
// A block comes back for more errands until none are left. A `Walker` says what they are:
//
//   T, Call, BACKWARD, SUMMARISES
//   find(c, shape, item, errand)        fills in an errand, if there is such an item
//   route(c), parts(c, chunk, head)     where a chunk's inputs and results are
//   step(stage, state, outlet)          takes the state through one chunk
#ifndef BACKEND_CUDA_SM90A_WALK_CUH
#define BACKEND_CUDA_SM90A_WALK_CUH

#include "backend_cuda/schedule.cuh"
#include "backend_cuda/sm90a/warpgroup.cuh"
#include "backend_cuda/state_blocks.cuh"
#include "backend_cuda/stored.cuh"
#include "backend_cuda/triangles.cuh"

constexpr int HALVES = 2; // panels across the keys, and across the most columns of a block
constexpr int WALK_THREADS = (HALVES + 1) * GROUP_THREADS;
constexpr int WALK_STAGES = 3;
constexpr int LOADING_REGISTERS = 56;
constexpr int WALKING_REGISTERS = 224;
static_assert(CHUNK == PANEL && SM90A_KEYS == HALVES * PANEL);

// Warpgroups that walk.
__host__ DEVICE int groups_of(int shape) {
    return shape == WIDE ? HALVES : 1;
}

struct Errand {
    Leg leg; // it may have no chunks
    StateView from;
    StateView to;
    StateView copy; // of the state that it starts from
    bool from_identity;
    bool exists;
};

// Null for what a walk does without.
struct Route {
    const view *q;
    const view *k;
    const view *values;
    const view *results;
};

struct RecordParts {
    const void *solve; // T or X, as blocks that have their rows in order
    const void *p;
    const void *diagonals;
};

// A chunk's rows of one tensor. A loading thread has the same pieces whichever way they move.
struct Panels {
    static constexpr int PIECES = HALVES * Panel::PIECES;
    static constexpr int ROWS_AT_ONCE = GROUP_THREADS / PIECES;
    Panel half[HALVES];

    DEVICE uint32_t place(int row, int piece) const {
        return half[piece / Panel::PIECES].place(row, piece % Panel::PIECES);
    }

    DEVICE void fill(const Rows &rows, int thread) {
        if (rows.has_whole_pieces() && rows.count == CHUNK)
            RowStream<CHUNK, PIECES, GROUP_THREADS>(rows, thread).copy_next(*this, thread);
        else
            copy_rows<CHUNK, PIECES, GROUP_THREADS>(
                rows, thread, [this](int row, int piece) { return place(row, piece); });
    }

    // The rows have whole pieces.
    DEVICE void drain(const Rows &rows, int thread) const {
        const int row = thread / PIECES;
        const int piece = thread % PIECES;
        if (piece * PIECE >= rows.bytes)
            return;
        uint4 pieces[CHUNK / ROWS_AT_ONCE];
        UNROLLED (pass, COUNT_OF(pieces))
            pieces[pass] = *static_cast<const uint4 *>(
                __cvta_shared_to_generic(place(row + pass * ROWS_AT_ONCE, piece)));
        char *to = const_cast<char *>(rows.first) + row * rows.pitch + piece * PIECE;
        __builtin_assume(__isGlobal(to));
        UNROLLED (pass, COUNT_OF(pieces)) {
            if (row + pass * ROWS_AT_ONCE < rows.count)
                *reinterpret_cast<uint4 *>(to) = pieces[pass];
            to += ROWS_AT_ONCE * rows.pitch;
        }
    }
};

// Its blocks above the diagonal are cleared once.
struct TrianglePanel : Panel {
    DEVICE void clear() {
        for (int at = int(threadIdx.x) * PIECE; at < int(sizeof bytes); at += WALK_THREADS * PIECE)
            *reinterpret_cast<uint4 *>(bytes + at) = {};
    }

    // A warp takes a column of blocks, and a lane one row of a quarter in each.
    DEVICE void fill(const void *blocks, int thread) {
        const int j = thread / WARP;
        const int quarter = thread % WARP / 8;
        const char *from = static_cast<const char *>(blocks) + thread * PIECE;
        UNROLLED (i, CHUNK_BLOCKS)
            if (j <= i)
                copy_async<PIECE>(
                    place(i * BLOCK + quarter % 2 * 8 + thread % 8, 2 * j + quarter / 2),
                    from + lower(i, 0) * WARP * PIECE);
    }
};

template <class Diagonals>
struct WalkStage {
    Panels q;
    Panels k;
    Panels values;
    TrianglePanel solve;
    TrianglePanel p;
    Diagonals diagonals;
    Signal filled;
    Signal spent;
};

// The warp's 16 columns of a state, as state_blocks.cuh has them and as products do.
union WalkState {
    Accumulator blocks[1][HALVES * PANEL_BLOCKS];
    Sums half[HALVES];
};

template <class Walker>
class Walk {
    using T = typename Walker::T;
    using Call = typename Walker::Call;
    using Stage = WalkStage<typename Walker::Diagonals>;

    struct Shared {
        Stage stages[WALK_STAGES];
        Errand errand;
    };

    const Call &c;
    Shared &shared;
    const int shape;
    unsigned turns = 0; // of the stages before this errand, as far as their parity goes

    static DEVICE Shared &shared_memory() {
        extern __shared__ __align__(alignof(Panel)) char panel_memory[];
        return *reinterpret_cast<Shared *>(panel_memory);
    }

    DEVICE Stage &stage_of(int step) const {
        return shared.stages[(turns + step) % WALK_STAGES];
    }

    DEVICE unsigned round_of(int step) const {
        return (turns + step) / WALK_STAGES;
    }

    static DEVICE int chunk_of(const Leg &leg, int step) {
        return Walker::BACKWARD ? leg.chunks - 1 - step : step;
    }

    DEVICE Rows key_rows(const view *tensor, const Leg &leg, int chunk) const {
        return token_rows<T>(*tensor, cut(leg.tokens, chunk, CHUNK), leg.head / c.group, 0,
                             c.key_dim);
    }

    DEVICE Rows value_rows(const view *tensor, const Leg &leg, int chunk) const {
        return token_rows<T>(*tensor, cut(leg.tokens, chunk, CHUNK), leg.head, leg.first_column,
                             min(c.value_dim, leg.first_column + groups_of(shape) * PANEL));
    }

    // Whether results leave through the stages. Others are stored an element at a time.
    static DEVICE bool drains(const Call &c) {
        const view *results = Walker::route(c).results;
        return results && results->data && results->dtype != LR_F32 &&
               results->alignment == PIECE && c.value_dim * sizeof(T) % PIECE == 0;
    }

    DEVICE void load(const Leg &leg) const {
        const int thread = int(threadIdx.x % GROUP_THREADS);
        const Route route = Walker::route(c);
#pragma unroll 1
        for (int step = 0; step < leg.chunks + WALK_STAGES; step++) {
            Stage &stage = stage_of(step);
            const int chunk = chunk_of(leg, step);
            if (step >= WALK_STAGES)
                stage.spent.await(round_of(step - WALK_STAGES));
            if (step >= WALK_STAGES && drains(c))
                stage.values.drain(
                    value_rows(route.results, leg, chunk_of(leg, step - WALK_STAGES)), thread);
            if (step >= leg.chunks)
                continue;
            const RecordParts parts = Walker::parts(c, leg.first_chunk + chunk, leg.head);
            stage.k.fill(key_rows(route.k, leg, chunk), thread);
            stage.values.fill(value_rows(route.values, leg, chunk), thread);
            stage.solve.fill(parts.solve, thread);
            copy_bytes<sizeof stage.diagonals, GROUP_THREADS>(&stage.diagonals, parts.diagonals,
                                                              thread);
            if (route.q) {
                stage.q.fill(key_rows(route.q, leg, chunk), thread);
                stage.p.fill(parts.p, thread);
            }
            stage.filled.arrive_with_copies();
        }
    }

  public:
    // Where one warp's results of one chunk go.
    struct Outlet {
        const Call &c;
        const Leg &leg;
        int chunk;
        int strip; // in the block

        // Copies blocks of a strip that has `count` to an array like a history's, if there is one.
        DEVICE void keep(void *array, int count, int first, const Packed &packed) const {
            const int own = leg.first_column / BLOCK + strip;
            if (Walker::SUMMARISES || !array || own >= c.history.strips)
                return;
            Stored<T> *to =
                stored_strip<T>(c, array, leg.first_chunk + chunk, leg.head, own, count);
            __builtin_assume(__isGlobal(to));
            UNROLLED (i, PANEL_BLOCKS)
                to[first + i].store(packed.block[i]);
        }

        DEVICE void write(Panel &values, const Sums &results) const {
            const view &to = *Walker::route(c).results;
            if (drains(c)) {
                values.store_strip(strip % GROUP_WARPS, pack<T>(results));
            } else if (to.data) {
                const span tokens = cut(leg.tokens, chunk, CHUNK);
                Accumulator blocks[1][PANEL_BLOCKS];
                UNROLLED (i, PANEL_BLOCKS)
                    blocks[0][i] = results[i];
                store_state(blocks,
                            {element_at(to, tokens.row, tokens.begin, leg.head, leg.first_column),
                             to.strides[1], 1, int(tokens.end - tokens.begin),
                             c.value_dim - leg.first_column, to.dtype, to.alignment},
                            0, strip * BLOCK);
            }
        }
    };

  private:
    DEVICE void carry(const Errand &errand, int strip) const {
        WalkState state;
        if (Walker::SUMMARISES && errand.from_identity)
            set_identity(state.blocks[0],
                         errand.leg.first_column + strip * BLOCK - c.summary_columns);
        else
            load_state(state.blocks, errand.from, uniform(0), uniform(strip) * BLOCK);
        if (Walker::SUMMARISES)
            move_whole<true>(state.blocks, errand.copy, 0, strip * BLOCK);
        Walker walker = {};
#pragma unroll 1
        for (int step = 0, steps = uniform(errand.leg.chunks); step < steps; step++) {
            Stage &stage = stage_of(step);
            stage.filled.await(round_of(step));
            expose_to_products();
            walker.step(stage, state.half,
                        Outlet{c, errand.leg, chunk_of(errand.leg, step), strip});
            stage.spent.arrive();
        }
        store_state(state.blocks, errand.to, uniform(0), uniform(strip) * BLOCK);
    }

    // A summary's errands are all as long, and leave the schedule's counter to the walk.
    template <bool FINDS, class Role>
    DEVICE void for_each_errand(Role role) {
        const bool finds = FINDS && threadIdx.x == 0;
        for (unsigned item = blockIdx.x;;) {
            if (finds) {
                shared.errand = {};
                shared.errand.exists = Walker::find(c, shape, item, shared.errand);
            }
            meet();
            if (!uniform(shared.errand.exists))
                return;
            role();
            turns = (turns + uniform(shared.errand.leg.chunks)) % (2 * WALK_STAGES);
            if (finds)
                item = Walker::SUMMARISES ? item + gridDim.x : next_item(c.sequences, c.work, item);
            meet();
        }
    }

  public:
    static constexpr int SHARED_BYTES = sizeof(Shared);
    static_assert(SHARED_BYTES <= SM90A_SHARED_BYTES);

    DEVICE explicit Walk(const Call &call)
        : c(call), shared(shared_memory()),
          shape(Walker::SUMMARISES ? WIDE : counts_of(c.sequences, c.work).shape) {}

    DEVICE void run() {
        for (Stage &stage : shared.stages) {
            stage.solve.clear();
            stage.p.clear();
            if (threadIdx.x == 0) {
                stage.filled.expect(GROUP_THREADS);
                stage.spent.expect(groups_of(shape) * GROUP_THREADS);
            }
        }
        const int strip = warp_index() - GROUP_WARPS;
        if (strip < 0) {
            shrink_to<LOADING_REGISTERS>();
            for_each_errand<true>([&] { load(shared.errand.leg); });
        } else {
            grow_to<WALKING_REGISTERS>();
            for_each_errand<false>([&] {
                if (strip < groups_of(shape) * GROUP_WARPS)
                    carry(shared.errand, strip);
            });
        }
    }
};

template <class Walker>
__global__ void __launch_bounds__(WALK_THREADS, 1)
    sm90a_walk_kernel(const __grid_constant__ typename Walker::Call c) {
    Walk<Walker>(c).run();
}

template <class Walker>
cudaError_t launch_walk(const typename Walker::Call &c, cudaStream_t stream) {
    return launch(sm90a_walk_kernel<Walker>, unsigned(c.work.pacing.multiprocessors), WALK_THREADS,
                  Walk<Walker>::SHARED_BYTES, stream, c);
}

#endif
