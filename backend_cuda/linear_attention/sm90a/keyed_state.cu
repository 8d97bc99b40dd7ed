// The keyed form's state pass on Hopper, for KDA and GLA in bf16 with 128 keys.
//
// With mma.sync, each consumer warp reads a chunk's whole record from shared memory, whose
// bandwidth then sets the pace. wgmma reads it once for the warpgroup. The products with the
// triangles, and ill-conditioned chunks, stay with mma.sync, which keeps the state in the same
// registers.
#include "backend_cuda/linear_attention/keyed_state.cuh"
#include "backend_cuda/primitives/tma.cuh"

namespace {

using T = bf16;

constexpr int KEY_BLOCKS = SM90A_KEYED_KEYS / BLOCK;
constexpr int SLABS = SM90A_KEYED_KEYS / SLAB;
constexpr int STAGES = 6;
constexpr int EIGHT_ROWS = 8 * SLAB * sizeof(T);
static_assert(ROLE_THREADS == GROUP_THREADS && SLABS == GROUP_WARPS);

// At this alignment, an operand's swizzle is the 64-byte swizzle of wgmma.
template <class Update>
struct alignas(EIGHT_ROWS) AlignedSlab : KeyedSlab<T, Update> {};

// One term of a record. Its first slab follows it directly, as in global memory.
template <class Update>
struct Term {
    using Record = KeyedRecord<T, Update>;
    char padding[EIGHT_ROWS - sizeof(Record) % EIGHT_ROWS];
    Record record;
    AlignedSlab<Update> slabs[SLABS];
};

template <class Update>
struct Stage {
    Term<Update> terms[KeyedRecord<T, Update>::TERMS];
    Tile<CHUNK, COLUMNS> v;
    Tile<CHUNK, COLUMNS> out;
    Mbarrier full;
    Mbarrier empty;
};

// A position in the ring, with its stage's address. That takes too long to find at every step.
template <class Update>
struct RingPosition {
    Stage<Update> *stage;
    PipelineState<STAGES> position = {};

    DEVICE void advance() {
        position.advance();
        stage += position.stage ? 1 : 1 - STAGES;
    }
};

// Each warp has TMA load one slab, and the first also what comes before it.
template <class Update>
DEVICE void produce(const attention_call &c, const KeyedTask &task, RingPosition<Update> at) {
    using Record = KeyedRecord<T, Update>;
    constexpr int SLAB_BYTES = sizeof(KeyedSlab<T, Update>);
    const int slab = warp_index() % GROUP_WARPS;
    const int before = slab == 0 ? sizeof(Record) : 0;
    RecordStream<Record> records(c, task, Record::TERMS == 2);
    PieceStream values(c, task, task.values(c));
    PieceStream results(c, task, task.results(c));
    const auto load_term = [&](int term) {
        const char *from = records.record + term * Record::bytes(SM90A_KEYED_KEYS) +
                           sizeof(Record) + slab * SLAB_BYTES;
        at.stage->full.expect_bytes(before + SLAB_BYTES);
        tma_load_bytes(reinterpret_cast<char *>(&at.stage->terms[term].slabs[slab]) - before,
                       from - before, before + SLAB_BYTES, at.stage->full);
    };
#pragma unroll 1
    for (int step = 0; step < task.chunks + STAGES; step++, at.advance()) {
        producer_acquire(at.stage->empty, at.position);
        results.store_next(step - STAGES, at.stage->out);
        if (step >= task.chunks)
            continue;
        const bool has_low_terms = records.has_low_terms(step);
        if (lane_index() == 0) {
            load_term(0);
            if (RARELY(has_low_terms))
                load_term(Record::TERMS - 1);
        }
        records.advance();
        values.load_next<T>(step, at.stage->v);
        producer_commit(at.stage->full);
    }
}

// What a consumer loads a step ahead, so that the serial chain does not wait for it.
struct StepInputs {
    ColumnFactors decays[KEY_BLOCKS];
    bool is_ill_conditioned;

    template <class Update>
    DEVICE void load(const RingPosition<Update> &at, bool exists) {
        if (exists)
            at.stage->full.wait(at.position.phase);
        const Term<Update> &high = at.stage->terms[0];
        is_ill_conditioned = Update::RECALLS && high.record.is_ill_conditioned;
        UNROLLED (d, KEY_BLOCKS)
            decays[d] = decays_of(high.slabs, d);
    }
};

template <class Update, bool BACKWARD>
struct WarpgroupConsumer : KeyedConsumer<T, Update, KEY_BLOCKS, BACKWARD> {
    using Base = KeyedConsumer<T, Update, KEY_BLOCKS, BACKWARD>;
    using Slab = AlignedSlab<Update>;
    using Base::e, Base::out, Base::READ, Base::state, Base::WRITE;

    // The readers of this direction are adjacent in a slab, so one product takes them all.
    static constexpr int READERS = Update::RECALLS + Update::has(READ + WITH_V);
    static constexpr int FIRST_READER = Update::slot(READ + (Update::RECALLS ? WITH_E : WITH_V));

    static DEVICE uint64_t describe_operand(const Slab &slab, int slot) {
        return describe(&slab.operand[slot], IN_64_BYTES, EIGHT_ROWS, EIGHT_ROWS);
    }

    DEVICE void issue_read(const Slab *slabs, Fragment (&own)[KEY_BLOCKS],
                           Accumulator (&sums)[READERS]) {
        UNROLLED (d, KEY_BLOCKS)
            pin(own[d] = pack<T>(state[0][d]));
        wgmma_fence();
        const uint64_t first = describe_operand(slabs[0], FIRST_READER);
        UNROLLED (d, KEY_BLOCKS) {
            const int bytes = d / SLAB_BLOCKS * sizeof(Slab) + d % SLAB_BLOCKS * BLOCK * sizeof(T);
            issue_narrow_wgmma<bf16, READERS, TRANSPOSED>(sums, own[d], first + bytes / PIECE,
                                                          d ? FROM_SUMS : FROM_ZERO);
        }
        wgmma_commit();
    }

    DEVICE void issue_write(const Slab *slabs, int with, Fragment &tokens) {
        pin(tokens);
        wgmma_fence();
        const uint64_t first = describe_operand(slabs[0], Update::slot(WRITE + with));
        UNROLLED (s, SLABS)
            issue_narrow_wgmma<bf16, SLAB_BLOCKS, PLAIN>(state[0] + s * SLAB_BLOCKS, tokens,
                                                         first + s * sizeof(Slab) / PIECE);
        wgmma_commit();
    }

    // Calls `finish` once `out` is ready, while the last product is under way.
    template <class Finish>
    DEVICE void step_on_wgmma(Term<Update> &term, const StepInputs &inputs, Fragment v,
                              Finish finish) {
        const Slab *slabs = term.slabs;
        Fragment own[KEY_BLOCKS];
        Accumulator sums[READERS];
        issue_read(slabs, own, sums);
        UNROLLED (d, KEY_BLOCKS)
            state[0][d] = scaled(state[0][d], inputs.decays[d]);
        pin(state[0]);
        wait_gemm<0>(sums);
        out = Update::has(READ + WITH_V) ? sums[READERS - 1] : Accumulator{};
        Base::solve(OneTerm<T>(), term.record, v, sums[0]);
        Fragment solved = pack<T>(e);
        if constexpr (Update::has(WRITE + WITH_V))
            issue_write(slabs, WITH_V, v);
        if constexpr (Update::RECALLS)
            issue_write(slabs, WITH_E, solved);
        finish();
        wait_gemm<0>(state[0]);
    }
};

// Serves the outputs that the producer cannot store in pieces.
DEVICE void store_elements(const attention_call &c, const KeyedTask &task, int step, int column,
                           const Accumulator &transposed) {
    const view &to = task.results(c);
    const span tokens = cut(task.segment.tokens, task.chunk_of(step), CHUNK);
    UNROLLED (i, 8) {
        const int64_t t = tokens.begin + column_of(i);
        const float x = transposed.x[i];
        store_bits_if(t < tokens.end && column + row_of(i) < c.value_dim,
                      element_at(to, tokens.row, t, task.head, column + row_of(i)), to.dtype,
                      to.dtype == LR_F32 ? __float_as_uint(x) : pack_pair<T>(x, 0));
    }
}

template <class Update, bool BACKWARD>
DEVICE void consume(const attention_call &c, const KeyedTask &task, RingPosition<Update> at) {
    const int strip = warp_index();
    const int column = task.first_column + strip * BLOCK;
    const bool by_elements = task.results(c).data && !PieceStream::has_pieces(c, task.results(c));
    const StripWriter<T, Update, BACKWARD> kept(c, task, column, 0);
    WarpgroupConsumer<Update, BACKWARD> warp = {};
    load_state(warp.state, task.first_state(c, column), 0, 0);
    if (task.chunks)
        kept.keep_state(0, warp.state[0]);
    StepInputs next;
    next.load(at, task.chunks);
#pragma unroll 1
    for (int step = 0; step < task.chunks; step++) {
        Stage<Update> &stage = *at.stage;
        const Fragment v = stage.v.template load_transposed<LEFT>(0, strip);
        const auto finish = [&] {
            store_transposed(stage.out, 0, strip, pack<T>(warp.out));
            at.advance();
            next.load(at, step + 1 < task.chunks);
        };
        if (!RARELY(next.is_ill_conditioned)) {
            warp.step_on_wgmma(stage.terms[0], next, v, finish);
        } else if constexpr (Update::RECALLS) {
            warp.step(BothTerms{reinterpret_cast<char *>(&stage.terms[0]),
                                reinterpret_cast<char *>(&stage.terms[1])},
                      stage.terms[0].record, stage.terms[0].slabs, v);
            finish();
        }
        consumer_release(stage.empty);
        if (!RARELY(by_elements || kept.keeps))
            continue;
        if (by_elements)
            store_elements(c, task, step, column, warp.out);
        kept.keep_tokens(step, warp.e, v);
        if (step + 1 < task.chunks)
            kept.keep_state(step + 1, warp.state[0]);
    }
    store_state(warp.state, task.last_state(c, column), 0, 0);
}

template <class Update>
__global__ void __launch_bounds__(2 * GROUP_THREADS, 1)
    sm90a_keyed_state_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(alignof(Panel)) char memory[];
    auto *stages = reinterpret_cast<Stage<Update> *>(memory);
    KeyedTask task;
    if (!task.find(c))
        return;
    if (threadIdx.x < STAGES) {
        stages[threadIdx.x].full.init(GROUP_THREADS);
        stages[threadIdx.x].empty.init(GROUP_THREADS);
    }
    fence_async_proxy();
    block_barrier();
    if (warp_index() >= GROUP_WARPS)
        produce<Update>(c, task, {stages});
    else if (task.backward)
        consume<Update, true>(c, task, {stages});
    else
        consume<Update, false>(c, task, {stages});
}

template <class Update>
cudaError_t launch_instance(const attention_call &c, cudaStream_t stream) {
    static_assert(STAGES * sizeof(Stage<Update>) <= SM90A_SHARED_BYTES);
    return launch(sm90a_keyed_state_kernel<Update>, keyed_state_grid(c), 2 * GROUP_THREADS,
                  STAGES * sizeof(Stage<Update>), stream, c);
}

} // namespace

cudaError_t launch_keyed_state_pass_sm90a(const attention_call *c, cudaStream_t stream) {
    return c->delta_rule ? launch_instance<KeyedUpdate<true, false>>(*c, stream)
                         : launch_instance<KeyedUpdate<false, true>>(*c, stream);
}
