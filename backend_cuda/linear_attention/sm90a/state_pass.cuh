// The warp-specialised block that runs a state pass on Hopper, in either direction.
//
// One or two consumer warpgroups each hold 64 columns of the state, transposed, and issue all their
// own GEMMs. A producer warpgroup fills the pipeline stages, and writes out the results that the
// consumers leave in them. The roles synchronise only on each stage's full and empty mbarriers.
// Rows that TMA cannot address are too much work for one producer, so if there is only one
// consumer, the spare warpgroup helps.
//
// The block is persistent, and loops over work tiles. A Consumer defines the pass:
//
//   T, Stage, BACKWARD, REDUCES, CHAINS, USUAL_PATH
//   find(c, shape, item, tile)     fills in a work tile, and returns whether the item exists
//   tensors(c)                     says where the inputs and results are
//   Consumer(c, head, column)      begins a work tile, in the warp whose first column that is
//   step(stage, state, epilogue)   takes the state through one chunk
//   IntraProducer                  gives the stages their triangles and diagonals, as IntraLoader
//   does
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_STATE_PASS_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_STATE_PASS_CUH

#include "backend_cuda/linear_attention/sm90a/epilogue.cuh"
#include "backend_cuda/linear_attention/sm90a/producer.cuh"

// Returns the number of consumer warpgroups for a block shape.
__host__ DEVICE int groups_of(int shape) {
    return shape == WIDE ? MOST_GROUPS : 1;
}

struct TileWithStates {
    WorkTile work_tile; // may have no chunks
    StateView from;
    StateView to;
    StateView copy; // where to keep a copy of the start state
    bool from_identity;
    bool exists;
};

struct IntraParts {
    const void *solve; // T or X, or null
    const void *p;
    const void *diagonals;
};

// The IntraProducer that loads the results of a separate intra-chunk pass, which
// `Consumer::parts(c, chunk, head)` finds.
template <class Consumer>
struct IntraLoader {
    using Stage = typename Consumer::Stage;
    static constexpr int PRODUCER_REGISTERS = Stage::DEPTH > 2 ? 40 : 56;
    static constexpr int OWN_REGISTERS = 0; // it needs no warpgroup of its own
    // Whether the spare warpgroup of a narrow block computes every other chunk's results.
    static constexpr bool TAKES_TURNS = false;

    // Returns the mbarrier on which q and k arrive.
    static DEVICE Mbarrier &arrival(Stage &stage) {
        return stage.full;
    }

    // The producer warpgroup calls this before it loads the rows, and may use the stage once it has
    // called `acquire`. Its first warp is busy with the rows, so the others issue these copies.
    template <class Acquire>
    static DEVICE void begin(const attention_call &c, const WorkTile &work_tile, int chunk,
                             Stage &stage, Acquire acquire) {
        acquire();
        if (threadIdx.x % WARP || threadIdx.x == 0)
            return;
        const IntraParts parts = Consumer::parts(c, work_tile.first_chunk + chunk, work_tile.head);
        if (threadIdx.x == WARP) {
            stage.full.expect_bytes(sizeof stage.diagonals);
            tma_load_bytes(&stage.diagonals, parts.diagonals, sizeof stage.diagonals, stage.full);
        } else if (threadIdx.x == 2 * WARP) {
            if (parts.solve)
                stage.solve.load(parts.solve, stage.full);
        } else if (Consumer::tensors(c).q) {
            stage.p.load(parts.p, stage.full);
        }
    }

    // The producer warpgroup calls this after it has started loading the rows.
    static DEVICE void follow(const attention_call &, Stage &, unsigned /* phase */,
                              bool /*helped*/) {}
};

// A warp's 16 columns of a state, in the shapes that state_blocks.cuh and wgmma each want.
template <int DEPTH>
union ConsumerState {
    Accumulator blocks[1][DEPTH * PANEL_BLOCKS];
    Sums panel[DEPTH];
};

template <class Consumer>
class StatePass {
    using T = typename Consumer::T;
    using Stage = typename Consumer::Stage;
    using IntraProducer = typename Consumer::IntraProducer;
    using State = ConsumerState<Stage::DEPTH>;
    static constexpr int STAGES =
        Stage::MOST_STAGES * sizeof(Stage) < SM90A_SHARED_BYTES ? Stage::MOST_STAGES : 2;

    struct Shared {
        Stage stages[STAGES];
        TileWithStates current;
        Mbarrier producer_barrier;
    };

    const attention_call &c;
    const Maps &maps;
    Shared &shared;
    const int shape = prepare();
    const bool helped = shape == NARROW && !maps.usable;
    PipelineState<STAGES> position; // of the next chunk
    SyncPoint sync_point = {shared.producer_barrier};

    static DEVICE Shared &shared_memory() {
        extern __shared__ __align__(alignof(Panel)) char panel_memory[];
        return *reinterpret_cast<Shared *>(panel_memory);
    }

    static DEVICE int chunk_of(int chunks, int step) {
        return step < 0 || step >= chunks ? -1 : Consumer::BACKWARD ? chunks - 1 - step : step;
    }

    // A separate intra-chunk pass starts this kernel only once the schedule and the inputs are
    // ready. A block can then find its first work tile, and load its state, while that pass runs.
    DEVICE bool starts_early() const {
        return !IntraProducer::OWN_REGISTERS && !c.work.condition.flag;
    }

    // Does what depends on no other kernel, and returns the block shape.
    DEVICE int prepare() const {
        if (threadIdx.x == 0)
            maps.prefetch(Consumer::tensors(c));
#pragma unroll 1
        for (Stage &stage : shared.stages)
            stage.clear();
        if (!starts_early())
            pdl_wait();
        if (!Consumer::REDUCES && c.decodes_beside)
            pdl_trigger();
        return Consumer::REDUCES ? WIDE : shape_of(c.sequences, c.work);
    }

    DEVICE void produce(const WorkTile &work_tile) {
        const Producer<T> producer(c, Consumer::tensors(c), maps, work_tile, groups_of(shape));
        const int chunks = uniform(work_tile.chunks);
        PipelineState<STAGES> next = position;
        pdl_wait();
#pragma unroll 1
        for (int step = 0; step < chunks + STAGES; step++, next.advance()) {
            Stage &stage = shared.stages[next.stage];
            if (step == chunks)
                position = next;
            const auto acquire = [&] {
                if (step >= STAGES)
                    producer_acquire(stage.empty, next);
            };
            if (step < chunks)
                IntraProducer::begin(c, work_tile, chunk_of(chunks, step), stage, acquire);
            else
                acquire();
            producer.store_and_load(stage, chunk_of(chunks, step - STAGES), chunk_of(chunks, step),
                                    IntraProducer::arrival(stage), sync_point, helped);
            if (step < chunks) {
                producer_commit(stage.full);
                IntraProducer::follow(c, stage, next.phase, helped);
            }
        }
    }

    DEVICE void help(const WorkTile &work_tile) {
        const Producer<T> producer(c, Consumer::tensors(c), maps, work_tile, groups_of(shape));
        const int chunks = uniform(work_tile.chunks);
#pragma unroll 1
        for (int step = 0; step < chunks; step++, position.advance()) {
            Stage &stage = shared.stages[position.stage];
            if (step >= STAGES)
                producer_acquire(stage.empty, position);
            producer.fill_keys(stage, chunk_of(chunks, step));
            producer_commit(IntraProducer::arrival(stage));
            if (step + 2 < chunks)
                producer.prefetch(chunk_of(chunks, step + 2));
        }
    }

    DEVICE void compute_intra(const WorkTile &work_tile, int turn) {
        const IntraProducer intra;
        const bool alone = !IntraProducer::TAKES_TURNS || helped;
#pragma unroll 1
        for (int left = uniform(work_tile.chunks); left > 0; left--, position.advance())
            if (alone || left % 2 == turn)
                intra.complete(c, shared.stages[position.stage], position.phase);
    }

    template <EpiloguePath PATH>
    DEVICE void take_steps(const WorkTile &work_tile, int strip, State &state) {
        Consumer consumer(c, work_tile.head, work_tile.first_column + strip * BLOCK);
        Epilogue<Consumer, PATH> epilogue(c, work_tile, uniform(maps.drains), strip);
#pragma unroll 1
        for (int left = uniform(work_tile.chunks); left > 0; left--) {
            Stage &stage = shared.stages[position.stage];
            consumer_wait(stage.full, position);
            consumer.step(stage, state.panel, epilogue);
            consumer_release(stage.empty);
            position.advance();
            epilogue.advance();
        }
    }

    DEVICE void consume(const TileWithStates &current, int strip) {
        State state;
        if (!Consumer::REDUCES && c.work.costs.most_summaries)
            pdl_wait(); // for carry propagation
        if (Consumer::REDUCES && current.from_identity)
            set_identity(state.blocks[0],
                         current.work_tile.first_column + strip * BLOCK - c.summary_columns);
        else
            load_state(state.blocks, current.from, uniform(0), uniform(strip) * BLOCK);
        if (Consumer::REDUCES)
            move_whole<true>(state.blocks, current.copy, 0, strip * BLOCK);
        const bool keeps =
            keeps_strip<Consumer>(c, uniform(current.work_tile.first_column) / BLOCK + strip);
        if (Consumer::USUAL_PATH != ANY_PATH && maps.drains &&
            keeps == (Consumer::USUAL_PATH == DRAINED_AND_KEPT))
            take_steps<Consumer::USUAL_PATH>(current.work_tile, strip, state);
        else
            take_steps<ANY_PATH>(current.work_tile, strip, state);
        store_state(state.blocks, current.to, uniform(0), uniform(strip) * BLOCK);
    }

    // Runs `role` on each of the block's work tiles. Those of a split reduction are equally long,
    // so it deals them out in turn and leaves the schedule's counter to the state pass.
    template <bool FINDS, class Role>
    DEVICE void for_each_work_tile(Role role) {
        const bool finds = FINDS && threadIdx.x == 0;
        for (unsigned item = blockIdx.x;;) {
            if (finds) {
                shared.current = {};
                shared.current.exists = Consumer::find(c, shape, item, shared.current);
            }
            block_barrier();
            const bool exists = uniform(shared.current.exists);
            if (exists)
                role();
            if (finds && exists)
                item = Consumer::REDUCES ? item + gridDim.x
                                         : next_item<Consumer::CHAINS>(c.sequences, c.work, item);
            block_barrier();
            if (!exists)
                return;
        }
    }

  public:
    static constexpr int THREADS =
        (1 + MOST_GROUPS + (IntraProducer::OWN_REGISTERS > 0)) * GROUP_THREADS;
    static constexpr int SHARED_BYTES = sizeof(Shared);
    static_assert(SHARED_BYTES <= SM90A_SHARED_BYTES);

    DEVICE StatePass(const attention_call &call, const Maps &described)
        : c(call), maps(described), shared(shared_memory()) {}

    DEVICE void run() {
        if (threadIdx.x < STAGES)
            shared.stages[threadIdx.x].open(THREADS - MOST_GROUPS * GROUP_THREADS,
                                            helped * GROUP_THREADS,
                                            groups_of(shape) * GROUP_THREADS);
        if (threadIdx.x == 0)
            shared.producer_barrier.init(GROUP_THREADS);
        fence_async_proxy();
        const int strip = warp_index() - GROUP_WARPS;
        if (strip < 0) {
            shrink_to<IntraProducer::PRODUCER_REGISTERS>();
            for_each_work_tile<true>([&] { produce(shared.current.work_tile); });
            pdl_wait(); // so that this kernel ends after the previous one, even without work
        } else if (!IntraProducer::OWN_REGISTERS || strip < MOST_GROUPS * GROUP_WARPS) {
            constexpr int TAKEN = IntraProducer::PRODUCER_REGISTERS + IntraProducer::OWN_REGISTERS;
            grow_to<spare_registers(THREADS, TAKEN) / MOST_GROUPS>();
            if (strip < groups_of(shape) * GROUP_WARPS)
                for_each_work_tile<false>([&]() INLINED { consume(shared.current, strip); });
            else
                for_each_work_tile<false>([&] {
                    if (helped)
                        help(shared.current.work_tile);
                    else if constexpr (IntraProducer::TAKES_TURNS)
                        compute_intra(shared.current.work_tile, 1);
                });
        } else if constexpr (IntraProducer::OWN_REGISTERS > 0) {
            shrink_to<IntraProducer::OWN_REGISTERS>();
            for_each_work_tile<false>([&] { compute_intra(shared.current.work_tile, 0); });
        }
    }
};

template <class Consumer>
__global__ void __launch_bounds__(StatePass<Consumer>::THREADS, 1)
    sm90a_state_pass_kernel(const __grid_constant__ attention_call c,
                            const __grid_constant__ Maps maps) {
    StatePass<Consumer>(c, maps).run();
}

template <class Consumer>
cudaError_t launch_state_pass(const attention_call &c, cudaStream_t stream) {
    // This call comes first because it also makes the device's context current, which the tensor
    // maps need.
    allow_shared_memory(sm90a_state_pass_kernel<Consumer>);
    CUDA_TRY(cudaGetLastError());
    Maps maps = {};
    maps.describe(c, Consumer::tensors(c));
    return launch_dependent(sm90a_state_pass_kernel<Consumer>,
                            unsigned(c.work.costs.multiprocessors), StatePass<Consumer>::THREADS,
                            StatePass<Consumer>::SHARED_BYTES, stream, c, maps);
}

#endif
