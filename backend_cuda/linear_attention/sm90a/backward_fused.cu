// The delta rule's backward state pass on Hopper, fused with the gradients. dS and w go from one to
// the other through shared memory, and are never stored.
//
// A persistent block takes a segment for one head of q and k. It goes back through the segment once
// for each head of that group, and the last of them writes dq and dk. For each chunk, the two
// consumer warpgroups take the step of backward_state.cuh, with half of the columns each. They then
// compute the gradients of backward_fused.cuh, with half of the keys each. Meanwhile the
// producer does all that concerns v, which therefore needs no shared memory.
//
// There is room for only one chunk's intra-chunk results and checkpoint. The step needs the former
// and the gradients the latter, so each is loaded while the other is in use.
#define RELOADED_LANES

#include "backend_cuda/linear_attention/sm90a/backward_fused.cuh"
#include "backend_cuda/linear_attention/sm90a/backward_state.cuh"

namespace {

using T = bf16;
using Pass = Backward<T, DELTA>;

constexpr int THREADS = SUMMING_THREADS + GROUP_THREADS;
constexpr int PRODUCER_REGISTERS = 56;
constexpr int STAGES = 2;

struct LoadedIntra {
    Triangle<PLAIN> solve;
    Triangle<PLAIN> p;
    Diagonals diagonals;
    Mbarrier full;
    Mbarrier empty;
};

struct Memory {
    GradientStage stages[STAGES];
    Exchange exchange;
    Checkpoint checkpoint;
    LoadedIntra intra;
    TileWithStates current;
    Mbarrier producer_barrier;
};
static_assert(sizeof(Memory) + alignof(Panel) <= SM90A_SHARED_BYTES);

// What the step reads, under the names that a PassStage has.
struct StepInputs {
    const Panels<HALVES> &q;
    const Panels<HALVES> &k;
    const Panels<HALVES> &values;
    const Triangle<PLAIN> &solve;
    const Triangle<PLAIN> &p;
    const Diagonals &diagonals;
};

// Takes the place of the step's Epilogue, and keeps its results for the gradients.
struct StepResults {
    Exchange &exchange;
    const int strip;

    DEVICE Packed load_values(const StepInputs &inputs) const {
        return inputs.values.panel[strip / GROUP_WARPS].load_strip(strip % GROUP_WARPS);
    }

    DEVICE void keep_state(int half, const Packed &d_state) const {
        UNROLLED (d, PANEL_BLOCKS)
            exchange.half[half].d_state.block[strip][d].store(d_state.block[d]);
    }

    DEVICE void keep_tokens(const Packed &w) const {
        exchange.w.panel[strip / GROUP_WARPS].store_strip(strip % GROUP_WARPS, w);
    }

    // The producer finds dv from w.
    DEVICE void write(const StepInputs &, const Sums &) const {}
};

__host__ DEVICE PassTensors loaded_tensors(const attention_call &c) {
    return {&c.args.q, &c.args.k, &c.grads.out, nullptr, nullptr, nullptr};
}

// Writes dv = beta w, and finds w . v. Each thread of the producer takes one piece of eight rows.
DEVICE void take_values(const GradientStage &stage, Exchange &exchange) {
    constexpr int PIECES = Panels<HALVES>::PIECES;
    constexpr int ROWS_APART = GROUP_THREADS / PIECES;
    constexpr int AT_ONCE = 4;
    const int piece = int(threadIdx.x % PIECES);
    const int half = piece / Panel::PIECES;
    const auto piece_of = [=](const Rows &rows, int t) {
        return reinterpret_cast<uint4 *>(const_cast<char *>(rows.first) + t * rows.pitch) + piece;
    };
#pragma unroll 1
    for (int top = int(threadIdx.x / PIECES); top < CHUNK; top += AT_ONCE * ROWS_APART) {
        uint4 v[AT_ONCE];
        float sums[AT_ONCE];
        UNROLLED (n, AT_ONCE) {
            const int t = top + n * ROWS_APART;
            v[n] = t < stage.places.v.count ? __ldcg(piece_of(stage.places.v, t)) : uint4{};
        }
        UNROLLED (n, AT_ONCE) {
            const int t = top + n * ROWS_APART;
            const Accumulator w = unpack<T>(from_words<LEFT>(*reinterpret_cast<const uint4 *>(
                exchange.w.panel[half].bytes + Panel::offset(t, piece % Panel::PIECES))));
            sums[n] = dot(w, unpack<T>(from_words<LEFT>(v[n])));
            const Fragment d_v = pack<T>(w, stage.gates.beta[t]);
            if (t < stage.places.d_v.count)
                __stcs(piece_of(stage.places.d_v, t),
                       uint4{d_v.pair[0], d_v.pair[1], d_v.pair[2], d_v.pair[3]});
        }
        float sum = sum_across_lanes<AT_ONCE>(sums, sums + AT_ONCE / 2);
        sum += __shfl_xor_sync(ALL_LANES, sum, AT_ONCE);
        if (piece % Panel::PIECES < AT_ONCE)
            exchange.w_by_v[half][top + piece % AT_ONCE * ROWS_APART] = sum;
    }
    exchange.values_done.arrive();
}

class FusedPass {
    const attention_call &c;
    const Maps &maps;
    Memory &memory;
    const WorkTile &work_tile = memory.current.work_tile;
    PipelineState<STAGES> position; // of the next chunk
    SyncPoint sync_point = {memory.producer_barrier};

    // Returns the position in the buffers that hold only one chunk.
    static DEVICE PipelineState<1> single(const PipelineState<STAGES> &ring) {
        return {0, unsigned(ring.stage)};
    }

    DEVICE void load_intra(int64_t chunk) const {
        LoadedIntra &to = memory.intra;
        const Intra &from = intra_of(c, chunk, work_tile.head);
        to.solve.load(from.x, to.full);
        to.p.load(from.p, to.full);
        to.full.expect_bytes(sizeof to.diagonals);
        tma_load_bytes(&to.diagonals, &from.diagonals, sizeof to.diagonals, to.full);
        to.full.arrive();
    }

    DEVICE void load_checkpoint(int64_t chunk) const {
        Checkpoint &to = memory.checkpoint;
        const Stored<T> *state =
            stored_strip<T>(c, c.checkpoints.states, chunk, work_tile.head, 0, STRIPS);
        to.full.expect_bytes(sizeof to.state + sizeof to.u);
        tma_load_bytes(&to.u,
                       stored_strip<T>(c, c.checkpoints.u, chunk, work_tile.head, 0, PANEL_BLOCKS),
                       sizeof to.u, to.full);
#pragma unroll 1
        for (int n = 0; n < STRIPS * HALVES; n++)
            tma_load_bytes(to.state[n % HALVES].block[n / HALVES], state + n * PANEL_BLOCKS,
                           sizeof to.u.block[0], to.full);
        to.full.arrive();
    }

    // The sums over a group's heads take the room that dS has when it is stored.
    DEVICE ChunkPlaces find_places(int chunk) const {
        static_assert(sizeof(KeySums) == 2 * sizeof(Checkpoint::state));
        const int64_t index = work_tile.first_chunk + chunk;
        const int key_head = work_tile.head / c.group;
        const int member = work_tile.head - key_head * c.group;
        KeySums *sums = static_cast<KeySums *>(c.d_states) + index * (c.heads / c.group) + key_head;
        const span tokens = cut(work_tile.tokens, chunk, CHUNK);
        return {tokens,
                token_rows<T>(c.args.v, tokens, work_tile.head, 0, c.value_dim),
                c.grads.v.data ? token_rows<T>(c.grads.v, tokens, work_tile.head, 0, c.value_dim)
                               : Rows{},
                member ? sums : nullptr,
                member + 1 < c.group ? sums : nullptr,
                terms_of(c, index, work_tile.head),
                key_head,
                {c.key_parts[0], c.key_parts[1]}};
    }

    DEVICE void load_gates_and_places(int chunk, GradientStage &to) const {
        to.full.expect_bytes(sizeof to.gates);
        tma_load_bytes(&to.gates, &gates_of(c, work_tile.first_chunk + chunk, work_tile.head),
                       sizeof to.gates, to.full);
        to.places = find_places(chunk);
    }

    // One warp brings into L2 what threads load straight into their registers. Any sooner than at
    // the start of that chunk, L2 would drop it again.
    static DEVICE void prefetch(const ChunkPlaces &places) {
        for (int t = lane_index(); t < places.v.count; t += WARP)
            tma_prefetch_bytes(places.v.first + t * places.v.pitch, places.v.bytes);
        if (lane_index() == 0 && places.earlier)
            tma_prefetch_bytes(places.earlier, sizeof *places.earlier);
    }

    // An iteration loads chunk `next` as the consumers release each buffer, and finds dv for their
    // current chunk. The first warp is busy with the rows, so the others issue the other copies.
    DEVICE void produce() {
        const int chunks = uniform(work_tile.chunks);
#pragma unroll 1
        for (int next = chunks - 1; next >= -1; next--) {
            GradientStage &stage = memory.stages[position.stage];
            const GradientStage &current = memory.stages[1 - position.stage];
            const bool loads = next >= 0;
            const bool has_current = next + 1 < chunks;
            producer_acquire(stage.empty, position);
            if (has_current && threadIdx.x >= 3 * WARP)
                prefetch(current.places);
            if (loads) {
                Producer<T>(c, loaded_tensors(c), maps, work_tile, HALVES)
                    .store_and_load(stage, -1, next, stage.full, sync_point, false);
                if (threadIdx.x == 3 * WARP)
                    load_gates_and_places(next, stage);
                producer_commit(stage.full);
            }
            producer_acquire(memory.intra.empty, single(position));
            if (loads && threadIdx.x == WARP)
                load_intra(work_tile.first_chunk + next);
            __syncwarp();
            if (has_current)
                take_values(current, memory.exchange);
            if (loads && threadIdx.x == 2 * WARP) {
                producer_acquire(memory.checkpoint.empty, single(position));
                load_checkpoint(work_tile.first_chunk + next);
            }
            __syncwarp();
            if (loads)
                position.advance();
        }
    }

    // Reading `lane_zero` stops the compiler from hoisting what depends on the strip, which spills.
    static DEVICE int own_strip() {
        return uniform(int(threadIdx.x + lane_zero) / WARP) - GROUP_WARPS;
    }

    DEVICE void consume() {
        ConsumerState<HALVES> state;
        load_state(state.blocks, memory.current.from, uniform(0), own_strip() * BLOCK);
#pragma unroll 1
        for (int left = uniform(work_tile.chunks); left > 0; left--, position.advance()) {
            GradientStage &stage = memory.stages[position.stage];
            LoadedIntra &intra = memory.intra;
            const StepInputs inputs = {stage.q,     stage.k, stage.values,
                                       intra.solve, intra.p, intra.diagonals};
            consumer_wait(stage.full, position);
            intra.full.wait(single(position).phase);
            Pass(c, 0, 0).step(inputs, state.panel, StepResults{memory.exchange, own_strip()});
            consumer_release(intra.empty);
            const int strip = own_strip();
            memory.checkpoint.full.wait(single(position).phase);
            fence_async_proxy();
            named_barrier<SUMMING_THREADS>();

            ChunkGradients(c, stage, memory.checkpoint, memory.exchange, strip)
                .run(single(position).phase);
            consumer_release(stage.empty);
        }
        store_state(state.blocks, memory.current.to, uniform(0), own_strip() * BLOCK);
    }

    template <bool FINDS, class Role>
    DEVICE void for_each_work_tile(Role role) {
        const bool finds = FINDS && threadIdx.x == 0;
        for (unsigned item = blockIdx.x * c.group;;) {
            if (finds) {
                memory.current = {};
                memory.current.exists = Pass::find(c, WIDE, item, memory.current);
            }
            block_barrier();
            const bool exists = uniform(memory.current.exists);
            if (exists)
                role();
            if (finds && exists && ++item % c.group == 0)
                item = next_item<false>(c.sequences, c.work, item / c.group - 1) * c.group;
            block_barrier();
            if (!exists)
                return;
        }
    }

    DEVICE void open() {
        memory.intra.solve.clear();
        memory.intra.p.clear();
        if (threadIdx.x < STAGES) {
            memory.stages[threadIdx.x].full.init(GROUP_THREADS);
            memory.stages[threadIdx.x].empty.init(SUMMING_THREADS);
        }
        if (threadIdx.x == 0) {
            maps.prefetch(loaded_tensors(c));
            memory.intra.full.init(1);
            memory.intra.empty.init(SUMMING_THREADS);
            memory.checkpoint.full.init(1);
            memory.checkpoint.empty.init(SUMMING_THREADS);
            memory.exchange.values_done.init(GROUP_THREADS);
            memory.producer_barrier.init(GROUP_THREADS);
            lane_zero = int(blockIdx.y); // which the compiler cannot know to be 0
        }
        fence_async_proxy();
        block_barrier();
    }

  public:
    DEVICE FusedPass(const attention_call &call, const Maps &described, Memory &shared)
        : c(call), maps(described), memory(shared) {}

    DEVICE void run() {
        open();
        if (warp_index() < GROUP_WARPS) {
            shrink_to<PRODUCER_REGISTERS>();
            for_each_work_tile<true>([&] { produce(); });
        } else {
            grow_to<spare_registers(THREADS, PRODUCER_REGISTERS) / HALVES>();
            for_each_work_tile<false>([&]() INLINED { consume(); });
        }
    }
};

__global__ void __launch_bounds__(THREADS, 1)
    sm90a_backward_fused_kernel(const __grid_constant__ attention_call c,
                                const __grid_constant__ Maps maps) {
    extern __shared__ __align__(alignof(Panel)) char bytes[];
    FusedPass(c, maps, *reinterpret_cast<Memory *>(bytes)).run();
}

} // namespace

cudaError_t launch_backward_fused_sm90a(const attention_call *c, cudaStream_t stream) {
    Maps maps = {};
    maps.describe(*c, loaded_tensors(*c));
    return launch(sm90a_backward_fused_kernel, unsigned(c->work.costs.multiprocessors), THREADS,
                  sizeof(Memory), stream, *c, maps);
}
