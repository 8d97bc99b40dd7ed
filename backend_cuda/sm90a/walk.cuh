// The block that carries a state through chunks on Hopper, in either direction.
//
// One or two warpgroups each hold 64 columns of the state, transposed, and make all their products.
// Another keeps the stages filled, and writes out what they leave there. They meet only at each
// stage's signals. Rows that the copy engine cannot reach are too much for that one, so if only one
// warpgroup walks, the spare one helps.
//
// A block comes back for more errands until none are left. A `Walker` says what they are:
//
//   T, Call, Stage, BACKWARD, SUMMARISES, USUAL_WAY
//   find(c, shape, item, errand)   fills in an errand, if there is such an item
//   route(c)                       where the inputs and results are
//   Walker(c, head, column)        begins an errand, in the warp that has that column first
//   step(stage, state, outlet)     takes the state through one chunk
//   Supplier                       gives the stages their triangles and diagonals, as Fetcher does
#ifndef BACKEND_CUDA_SM90A_WALK_CUH
#define BACKEND_CUDA_SM90A_WALK_CUH

#include "backend_cuda/sm90a/outlet.cuh"
#include "backend_cuda/sm90a/porter.cuh"

// Warpgroups that walk.
__host__ DEVICE int groups_of(int shape) {
    return shape == WIDE ? MOST_GROUPS : 1;
}

struct Errand {
    Leg leg; // it may have no chunks
    StateView from;
    StateView to;
    StateView copy; // of the state that it starts from
    bool from_identity;
    bool exists;
};

struct RecordParts {
    const void *solve; // T or X, or null
    const void *p;
    const void *diagonals;
};

// Supplies what `prepare` has left in the records, which `Walker::parts(c, chunk, head)` finds.
template <class Walker>
struct Fetcher {
    using Stage = typename Walker::Stage;
    static constexpr int LOADING_REGISTERS = Stage::DEPTH > 2 ? 40 : 56;
    static constexpr int OWN_REGISTERS = 0; // it needs no warpgroup of its own

    // Where q and k report.
    static DEVICE Signal &arrival(Stage &stage) {
        return stage.filled;
    }

    // By the loading warpgroup, whose first warp is busy with the rows.
    static DEVICE void begin(const typename Walker::Call &c, const Leg &leg, int chunk,
                             Stage &stage) {
        if (threadIdx.x % WARP || threadIdx.x == 0)
            return;
        const RecordParts parts = Walker::parts(c, leg.first_chunk + chunk, leg.head);
        if (threadIdx.x == WARP) {
            stage.filled.expect_bytes(sizeof stage.diagonals);
            load_bytes(&stage.diagonals, parts.diagonals, sizeof stage.diagonals, stage.filled);
        } else if (threadIdx.x == 2 * WARP) {
            if (parts.solve)
                stage.solve.load(parts.solve, stage.filled);
        } else if (Walker::route(c).q) {
            stage.p.load(parts.p, stage.filled);
        }
    }

    // And once it has started those.
    static DEVICE void follow(const typename Walker::Call &, Stage &, unsigned /*round*/,
                              bool /*helped*/) {}
};

// The warp's 16 columns of a state, as state_blocks.cuh has them and as products do.
template <int DEPTH>
union WalkState {
    Accumulator blocks[1][DEPTH * PANEL_BLOCKS];
    Sums panel[DEPTH];
};

template <class Walker>
class Walk {
    using T = typename Walker::T;
    using Call = typename Walker::Call;
    using Stage = typename Walker::Stage;
    using Supplier = typename Walker::Supplier;
    using State = WalkState<Stage::DEPTH>;
    static constexpr int STAGES = 3 * sizeof(Stage) < SM90A_SHARED_BYTES ? 3 : 2;

    struct Shared {
        Stage stages[STAGES];
        Errand errand;
        Signal porters;
    };

    const Call &c;
    const Maps &maps;
    Shared &shared;
    const int shape;
    const bool helped = shape == NARROW && !maps.usable;
    Turn<STAGES> turn; // of the next chunk
    Meeting meeting = {shared.porters};

    static DEVICE Shared &shared_memory() {
        extern __shared__ __align__(alignof(Panel)) char panel_memory[];
        return *reinterpret_cast<Shared *>(panel_memory);
    }

    static DEVICE int chunk_of(int chunks, int step) {
        return step < 0 || step >= chunks ? -1 : Walker::BACKWARD ? chunks - 1 - step : step;
    }

    DEVICE void load(const Leg &leg) {
        const Porter<T, Call> porter(c, Walker::route(c), maps, leg, groups_of(shape));
        const int chunks = uniform(leg.chunks);
        Turn<STAGES> next = turn;
#pragma unroll 1
        for (int step = 0; step < chunks + STAGES; step++, next.advance()) {
            Stage &stage = shared.stages[next.stage];
            if (step == chunks)
                turn = next;
            if (step >= STAGES)
                stage.spent.await(next.round - 1);
            if (step < chunks)
                Supplier::begin(c, leg, chunk_of(chunks, step), stage);
            porter.exchange(stage, chunk_of(chunks, step - STAGES), chunk_of(chunks, step),
                            Supplier::arrival(stage), meeting, helped);
            if (step < chunks) {
                stage.filled.arrive_with_copies();
                Supplier::follow(c, stage, next.round, helped);
            }
        }
    }

    DEVICE void help(const Leg &leg) {
        const Porter<T, Call> porter(c, Walker::route(c), maps, leg, groups_of(shape));
        const int chunks = uniform(leg.chunks);
#pragma unroll 1
        for (int step = 0; step < chunks; step++, turn.advance()) {
            Stage &stage = shared.stages[turn.stage];
            if (step >= STAGES)
                stage.spent.await(turn.round - 1);
            porter.fill_keys(stage, chunk_of(chunks, step));
            Supplier::arrival(stage).arrive_with_copies();
            if (step + 2 < chunks)
                porter.prefetch(chunk_of(chunks, step + 2));
        }
    }

    DEVICE void supply(const Leg &leg) {
        const Supplier supplier;
#pragma unroll 1
        for (int left = uniform(leg.chunks); left > 0; left--, turn.advance())
            supplier.complete(c, shared.stages[turn.stage], turn.round);
    }

    template <Way WAY>
    DEVICE void take_steps(const Leg &leg, int strip, State &state) {
        Walker walker(c, leg.head, leg.first_column + strip * BLOCK);
        Outlet<Walker, WAY> outlet(c, leg, uniform(maps.drains), strip);
#pragma unroll 1
        for (int left = uniform(leg.chunks); left > 0; left--) {
            Stage &stage = shared.stages[turn.stage];
            stage.filled.await(turn.round);
            expose_to_products();
            walker.step(stage, state.panel, outlet);
            stage.spent.arrive();
            turn.advance();
            outlet.advance();
        }
    }

    DEVICE void carry(const Errand &errand, int strip) {
        State state;
        if (Walker::SUMMARISES && errand.from_identity)
            set_identity(state.blocks[0],
                         errand.leg.first_column + strip * BLOCK - c.summary_columns);
        else
            load_state(state.blocks, errand.from, uniform(0), uniform(strip) * BLOCK);
        if (Walker::SUMMARISES)
            move_whole<true>(state.blocks, errand.copy, 0, strip * BLOCK);
        const bool keeps = keeps_strip<Walker>(c, uniform(errand.leg.first_column) / BLOCK + strip);
        if (Walker::USUAL_WAY != ANY_WAY && maps.drains &&
            keeps == (Walker::USUAL_WAY == DRAINED_AND_KEPT))
            take_steps<Walker::USUAL_WAY>(errand.leg, strip, state);
        else
            take_steps<ANY_WAY>(errand.leg, strip, state);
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
            const bool exists = uniform(shared.errand.exists);
            if (exists)
                role();
            if (finds && exists)
                item = Walker::SUMMARISES ? item + gridDim.x : next_item(c.sequences, c.work, item);
            meet();
            if (!exists)
                return;
        }
    }

  public:
    static constexpr int THREADS =
        (1 + MOST_GROUPS + (Supplier::OWN_REGISTERS > 0)) * GROUP_THREADS;
    static constexpr int SHARED_BYTES = sizeof(Shared);
    static_assert(SHARED_BYTES <= SM90A_SHARED_BYTES);

    DEVICE Walk(const Call &call, const Maps &described)
        : c(call), maps(described), shared(shared_memory()),
          shape(Walker::SUMMARISES ? WIDE : shape_of(c.sequences, c.work)) {}

    DEVICE void run() {
        for (Stage &stage : shared.stages) {
            stage.solve.clear();
            stage.p.clear();
            if (threadIdx.x == 0)
                stage.open(THREADS - MOST_GROUPS * GROUP_THREADS, helped * GROUP_THREADS,
                           groups_of(shape) * GROUP_THREADS);
        }
        if (threadIdx.x == 0)
            shared.porters.expect(GROUP_THREADS);
        expose_to_products();
        follow_predecessor(); // never the schedule, whose shape has been read
        const int strip = warp_index() - GROUP_WARPS;
        if (strip < 0) {
            shrink_to<Supplier::LOADING_REGISTERS>();
            for_each_errand<true>([&] { load(shared.errand.leg); });
        } else if (!Supplier::OWN_REGISTERS || strip < MOST_GROUPS * GROUP_WARPS) {
            constexpr int TAKEN = Supplier::LOADING_REGISTERS + Supplier::OWN_REGISTERS;
            grow_to<spare_registers(THREADS, TAKEN) / MOST_GROUPS>();
            if (strip < groups_of(shape) * GROUP_WARPS)
                for_each_errand<false>([&]() INLINED { carry(shared.errand, strip); });
            else
                for_each_errand<false>([&] {
                    if (helped)
                        help(shared.errand.leg);
                });
        } else if constexpr (Supplier::OWN_REGISTERS > 0) {
            shrink_to<Supplier::OWN_REGISTERS>();
            for_each_errand<false>([&] { supply(shared.errand.leg); });
        }
    }
};

template <class Walker>
__global__ void __launch_bounds__(Walk<Walker>::THREADS, 1)
    sm90a_walk_kernel(const __grid_constant__ typename Walker::Call c,
                      const __grid_constant__ Maps maps) {
    Walk<Walker>(c, maps).run();
}

template <class Walker>
cudaError_t launch_walk(const typename Walker::Call &c, cudaStream_t stream) {
    // This comes first as it also makes the device's context current, which the maps need.
    allow_shared_memory(sm90a_walk_kernel<Walker>);
    CUDA_TRY(cudaGetLastError());
    Maps maps = {};
    CUDA_TRY(maps.describe(c, Walker::route(c)));
    return launch_early(sm90a_walk_kernel<Walker>, unsigned(c.work.pacing.multiprocessors),
                        Walk<Walker>::THREADS, Walk<Walker>::SHARED_BYTES, stream, c, maps);
}

#endif
