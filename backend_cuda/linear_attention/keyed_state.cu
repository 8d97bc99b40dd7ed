// The keyed form's state pass on mma.sync. keyed_state.cuh describes a block's task.
//
// Four consumer warps hold the state in registers, and run keyed_step.cuh. Four producer warps copy
// each chunk's record and values into a ring of stages, and write out the previous chunk's results.
// What could be too large for shared memory is read where it lies: a record in f32, and the low
// terms of more than MOST_WARP_KEYS keys.
#include "backend_cuda/linear_attention/keyed_state.cuh"

#include "backend_cuda/linear_attention/epilogue.cuh"

namespace {

constexpr int MOST_WARP_KEYS = 128;

__host__ DEVICE int count_key_warps(int keys) {
    return (keys + MOST_WARP_KEYS - 1) / MOST_WARP_KEYS;
}

// The start of shared memory, which the stages follow.
struct alignas(128) Shared {
    LaneOrderedSum readings[CONSUMER_WARPS][2];
    Stored<float> out[2][CONSUMER_WARPS]; // transposed, for even and for odd steps
};

// In bf16, the chunk's record follows, and then perhaps its low terms.
template <class T, class Update>
struct Stage {
    using Record = KeyedRecord<T, Update>;
    TileOf<T, CHUNK, COLUMNS> v;

    static __host__ DEVICE int terms(int keys) {
        return IS_F32<T> ? 0 : keys <= MOST_WARP_KEYS ? Record::TERMS : 1;
    }

    static __host__ DEVICE int bytes(int keys) {
        return int(sizeof(Stage)) + terms(keys) * Record::bytes(keys);
    }

    static DEVICE Stage &at(const attention_call &c, Shared &shared, int index) {
        return *reinterpret_cast<Stage *>(reinterpret_cast<char *>(&shared + 1) +
                                          index * bytes(c.keys));
    }
};

// The part of the state that a consumer warp holds, and whose results one producer warp writes.
// `key_warps` adjacent warps share a strip of columns.
template <int KEY_BLOCKS>
struct WarpShare {
    const int key_warps;
    const int warp = warp_index() % CONSUMER_WARPS;
    const int strip = warp / key_warps;
    const int first_block = warp % key_warps * KEY_BLOCKS;

    DEVICE explicit WarpShare(int keys)
        : key_warps(KEY_BLOCKS * BLOCK < MOST_WARP_KEYS ? 1 : count_key_warps(keys)) {}

    // The producers meet this barrier too. After a named one, racecheck would lose the order that
    // the block's barriers give.
    DEVICE void add_readings(Shared &shared, Accumulator &residual, Accumulator &out) const {
        if (key_warps == 1)
            return;
        shared.readings[warp][WITH_E].store(residual);
        shared.readings[warp][WITH_V].store(out);
        block_barrier();
        residual = out = {};
#pragma unroll 1
        for (int other = strip * key_warps; other < (strip + 1) * key_warps; other++) {
            add(residual, shared.readings[other][WITH_E].load());
            add(out, shared.readings[other][WITH_V].load());
        }
    }
};

template <class T, class Update, int KEY_BLOCKS>
DEVICE void produce(const attention_call &c, const KeyedTask &task, Shared &shared) {
    using Record = KeyedRecord<T, Update>;
    constexpr int LEAST_BYTES = Record::bytes(KEY_BLOCKS * BLOCK);
    const int thread = int(threadIdx.x) - ROLE_THREADS;
    RecordStream<Record> records(c, task, Stage<T, Update>::terms(c.keys) == 2);
    PieceStream values(c, task, task.values(c));
    const auto start = [&](int step, int index) {
        auto &stage = Stage<T, Update>::at(c, shared, index);
        if constexpr (!IS_F32<T>) {
            char *to = reinterpret_cast<char *>(&stage + 1);
            const int more = (Record::bytes(c.keys) << records.has_low_terms(step)) - LEAST_BYTES;
            copy_bytes<LEAST_BYTES, ROLE_THREADS>(to, records.record, thread);
            if (RARELY(more))
                copy_bytes<ROLE_THREADS>(to + LEAST_BYTES, records.record + LEAST_BYTES, more,
                                         thread);
            records.advance();
        }
        values.load_next<T>(step, stage.v);
    };

    const WarpShare<KEY_BLOCKS> share(c.keys);
    BlockWriter<T, 1, 1> writer(task.results(c), task.segment.tokens, task.head,
                                task.first_column + share.strip * BLOCK,
                                share.first_block ? 0 : c.value_dim);
    writer.skip(task.chunk_of(0) * CHUNK);
    const auto write_previous = [&](int step) {
        if (step == 0)
            return;
        writer.store_next({{shared.out[~step & 1][share.warp].transposed_values()}});
        writer.skip(task.backward ? -2 * CHUNK : 0);
    };
    run_stages(task.chunks, c.stages, start, [&](int step, int) {
        if (share.key_warps > 1)
            block_barrier(); // that of add_readings
        write_previous(step);
    });
    block_barrier();
    write_previous(task.chunks);
}

template <class T, class Update, int KEY_BLOCKS, bool BACKWARD>
DEVICE void consume(const attention_call &c, const KeyedTask &task, Shared &shared) {
    using Record = KeyedRecord<T, Update>;
    const WarpShare<KEY_BLOCKS> share(c.keys);
    const int column = task.first_column + share.strip * BLOCK;
    const StripWriter<T, Update, BACKWARD> kept(c, task, column, share.first_block);
    const auto add_theirs = [&](Accumulator &residual, Accumulator &out)
                                INLINED { share.add_readings(shared, residual, out); };
    KeyedConsumer<T, Update, KEY_BLOCKS, BACKWARD> warp = {};
    load_state(warp.state, task.first_state(c, column), share.first_block * BLOCK, 0);
    // Adding an empty product has ptxas keep the state in the registers that products write.
    // Otherwise it keeps those that were loaded, and moves the state back to them at every step.
    if constexpr (!IS_F32<T>)
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(warp.state[0][d], Fragment{}, Fragment{});
    follow_stages(task.chunks, c.stages, [&](int step, int index) {
        auto &stage = Stage<T, Update>::at(c, shared, index);
        Record &stored = *Record::of(c, task.first_chunk + task.chunk_of(step), task.head);
        Record &record = IS_F32<T> ? stored : *reinterpret_cast<Record *>(&stage + 1);
        auto *slabs = record.slabs() + share.first_block / SLAB_BLOCKS;
        kept.keep_state(step, warp.state[0]);
        const Operand<T> v = stage.v.template load_transposed<LEFT>(0, share.strip);
        if (Record::TERMS == 1 || !RARELY(record.is_ill_conditioned)) {
            warp.step(OneTerm<T>(), record, slabs, v, add_theirs);
        } else if constexpr (Record::TERMS == 2) {
            Record &high = stage.terms(c.keys) == 2 ? record : stored;
            warp.step(BothTerms{reinterpret_cast<char *>(&record),
                                reinterpret_cast<char *>(&high) + Record::bytes(c.keys)},
                      record, slabs, v, add_theirs);
        }
        shared.out[step & 1][share.warp].store(warp.out);
        kept.keep_tokens(step, warp.e, v);
    });
    block_barrier();
    store_state(warp.state, task.last_state(c, column), share.first_block * BLOCK, 0);
}

template <class T, class Update, int KEY_BLOCKS>
__global__ void __launch_bounds__(2 * ROLE_THREADS,
                                  !IS_F32<T> && KEY_BLOCKS * BLOCK < MOST_WARP_KEYS ? 2 : 1)
    state_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(128) char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    KeyedTask task;
    if (!task.find(c))
        return;
    if (warp_index() >= CONSUMER_WARPS)
        produce<T, Update, KEY_BLOCKS>(c, task, shared);
    else if (task.backward)
        consume<T, Update, KEY_BLOCKS, true>(c, task, shared);
    else
        consume<T, Update, KEY_BLOCKS, false>(c, task, shared);
}

} // namespace

keyed_needs measure_keyed(const attention_call *c) {
    return with_keyed_instance(*c, [&](auto type, auto update) {
        using T = decltype(type);
        using Update = decltype(update);
        using Record = KeyedRecord<T, Update>;
        return keyed_needs{Record::TERMS * Record::bytes(c->keys),
                           KeyedStrip<T, Update>::bytes(c->keys),
                           {COLUMNS / count_key_warps(c->keys), Stage<T, Update>::bytes(c->keys),
                            sizeof(Shared), 0}};
    });
}

cudaError_t launch_keyed_state_pass(const attention_call *c, cudaStream_t stream) {
    const block_needs needs = measure_keyed(c).state_pass;
    return with_keyed_instance(*c, [&](auto type, auto update) {
        using T = decltype(type);
        using Update = decltype(update);
        return launch(c->keys < MOST_WARP_KEYS ? state_kernel<T, Update, MIN_TILE_KEYS / BLOCK>
                                               : state_kernel<T, Update, MOST_WARP_KEYS / BLOCK>,
                      keyed_state_grid(*c), 2 * ROLE_THREADS,
                      needs.other_bytes + c->stages * needs.stage_bytes, stream, *c);
    });
}
