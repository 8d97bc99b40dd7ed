// The keyed form's state pass. A block takes up to 64 columns of one head through one sequence.
//
// Four consumer warps hold the state in registers, and run keyed_step.cuh. Four producer warps copy
// each chunk's record and values into a ring of stages. What could be too large for shared memory
// is read where it lies: a record in f32, and the low terms of more than MOST_WARP_KEYS keys.
//
// In a backward call, half of the blocks take dS backwards and write dv. The others recompute S.
// Both store their checkpoints and their tokens' rows for the gradient kernel.
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/keyed_step.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"

namespace {

constexpr int ROLE_THREADS = CONSUMER_WARPS * WARP;
constexpr int COLUMNS = CONSUMER_WARPS * BLOCK;
constexpr int MOST_WARP_KEYS = 128;
constexpr int PREFETCH_DISTANCE = 8; // chunks

using Exchange = LaneOrderedSum[CONSUMER_WARPS][2];

__host__ DEVICE int count_key_warps(int keys) {
    return (keys + MOST_WARP_KEYS - 1) / MOST_WARP_KEYS;
}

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

    static DEVICE Stage &at(const attention_call &c, char *memory, int index) {
        return *reinterpret_cast<Stage *>(memory + sizeof(Exchange) + index * bytes(c.keys));
    }
};

// A block's work, with its chunks in the order in which it takes them.
struct Task {
    scheduled_segment segment;
    int64_t first_chunk;
    int chunks;
    int head;
    int first_column;
    bool backward;

    DEVICE int chunk_of(int step) const {
        return backward ? chunks - 1 - step : step;
    }
};

// A step is as slow as its slowest warp, so a producer only adds to the addresses that it has.
template <class T, class Update>
DEVICE void produce(const attention_call &c, const Task &task, char *memory) {
    using Record = KeyedRecord<T, Update>;
    constexpr int ROW_THREADS = ROLE_THREADS / CHUNK;
    const int thread = int(threadIdx.x) - ROLE_THREADS;
    const int bytes = Record::bytes(c.keys);
    const int direction = task.backward ? -1 : 1;
    const int64_t record_step = int64_t(direction) * c.heads * (Record::TERMS * bytes);
    const char *record =
        reinterpret_cast<char *>(Record::of(c, task.first_chunk + task.chunk_of(0), task.head));

    const view &values = task.backward ? c.grads.out : c.args.v;
    const span &all = task.segment.tokens;
    const int end_column = min(task.first_column + c.columns, c.value_dim);
    const int row = thread / ROW_THREADS;
    const int column = task.first_column + thread % ROW_THREADS * (COLUMNS / ROW_THREADS);
    const bool by_pieces = !IS_F32<T> && values.alignment == PIECE && c.value_dim % 8 == 0;
    const int64_t value_step = direction * CHUNK * values.strides[1] * float_bytes(values.dtype);
    const char *value = element_at(
        values, all.row, all.begin + int64_t(task.chunk_of(0)) * CHUNK + row, task.head, column);
    const int whole_chunks = column < end_column ? int(ceil_div(all.end - all.begin - row, CHUNK))
                                                 : 0; // that have this row

    // A lane loads the flag of one step, a whole warp's steps before it is needed.
    const auto request_flag = [&](int step, int ahead) {
        ahead += lane_index();
        return load_if<1>(step + ahead < task.chunks && Stage<T, Update>::terms(c.keys) == 2,
                          record + ahead * record_step + offsetof(Record, is_ill_conditioned));
    };
    uint32_t later_flag = request_flag(0, 0);
    uint32_t flags = 0;

    const auto start = [&](int step, int index) {
        auto &stage = Stage<T, Update>::at(c, memory, index);
        if (step % WARP == 0) {
            flags = __ballot_sync(ALL_LANES, later_flag);
            later_flag = request_flag(step, WARP);
        }
        if constexpr (!IS_F32<T>)
            copy_bytes<ROLE_THREADS>(&stage + 1, record, bytes << (flags >> step % WARP & 1),
                                     thread);
        if (by_pieces)
            copy_async_if(task.chunk_of(step) < whole_chunks,
                          shared_address(stage.v.at(row, column - task.first_column)), value);
        else
            fill_tile<T, ROLE_THREADS>(stage.v, values, cut(all, task.chunk_of(step), CHUNK),
                                       task.head, task.first_column, end_column, thread);
        if (step + PREFETCH_DISTANCE < task.chunks && thread % ROW_THREADS == 0 &&
            task.chunk_of(step + PREFETCH_DISTANCE) < whole_chunks)
            prefetch_to_l2(value + PREFETCH_DISTANCE * value_step);
        record += record_step;
        value += value_step;
    };
    run_stages(task.chunks, c.stages, start, [](int, int) {});
}

template <class T, class Update, int KEY_BLOCKS, bool BACKWARD>
DEVICE void consume(const attention_call &c, const Task &task, char *memory) {
    using Record = KeyedRecord<T, Update>;
    using Consumer = KeyedConsumer<T, Update, KEY_BLOCKS, BACKWARD>;
    const int key_warps = KEY_BLOCKS * BLOCK < MOST_WARP_KEYS ? 1 : count_key_warps(c.keys);
    const int strip = warp_index() / key_warps;
    const int column = task.first_column + strip * BLOCK;
    Consumer warp = {key_warps, warp_index() % key_warps * KEY_BLOCKS,
                     *reinterpret_cast<Exchange *>(memory)};
    const auto in_pool = [&](const view &pool, const index_view &slots) {
        return state_view(pool, pool_row(pool, slots, task.segment.sequence), task.head, c.key_dim,
                          column, c.value_dim);
    };
    load_state(warp.state,
               in_pool(BACKWARD ? c.grads.state_out : c.args.state_in, c.sequences.slots_in),
               warp.first_block * BLOCK, 0);
    BlockWriter<T, 1, 1> writer(BACKWARD ? c.grads.v : c.args.out, task.segment.tokens, task.head,
                                column, warp.first_block ? 0 : c.value_dim);
    writer.skip(task.chunk_of(0) * CHUNK);
    const bool keeps = c.checkpoints.states && column < c.value_dim;
    using Strip = KeyedStrip<T, Update>;
    char *first_strip =
        reinterpret_cast<char *>(Strip::of(c, task.segment.first_chunk, task.head, column / BLOCK));
    const int64_t strip_step = c.heads * c.checkpoints.strips * Strip::bytes(c.keys);

    const auto work = [&](int step, int index) {
        const int64_t chunk = task.first_chunk + task.chunk_of(step);
        const int part = task.chunk_of(step) & (CHECKPOINT_CHUNKS - 1);
        auto &stage = Stage<T, Update>::at(c, memory, index);
        const auto kept = [&] {
            return reinterpret_cast<Strip *>(first_strip + unsigned(task.chunk_of(step)) /
                                                               CHECKPOINT_CHUNKS * strip_step);
        };
        if (keeps && (BACKWARD ? step == 0 || part == CHECKPOINT_CHUNKS - 1 : part == 0))
            UNROLLED (d, KEY_BLOCKS)
                kept()->state(warp.first_block + d, BACKWARD).store(warp.state[0][d]);

        Record &record =
            IS_F32<T> ? *Record::of(c, chunk, task.head) : *reinterpret_cast<Record *>(&stage + 1);
        const Operand<T> v = stage.v.template load_transposed<LEFT>(0, strip);
        if (Record::TERMS == 1 || !RARELY(record.is_ill_conditioned)) {
            warp.step(OneTerm<T>(), record, v);
        } else if constexpr (Record::TERMS == 2) {
            Record *high = stage.terms(c.keys) == 2 ? &record : Record::of(c, chunk, task.head);
            warp.step(BothTerms{reinterpret_cast<char *>(&record),
                                reinterpret_cast<char *>(high) + Record::bytes(c.keys)},
                      record, v);
        }

        writer.store_next(warp.out);
        writer.skip(BACKWARD ? -2 * CHUNK : 0);
        if (keeps && !warp.first_block)
            UNROLLED (with, 2)
                if (Update::has(Consumer::WRITE + with))
                    kept()->tokens[part][Update::slot(Consumer::WRITE + with)].store(
                        with == WITH_E ? warp.e : from_operand<T>(v));
    };
    run_stages(task.chunks, c.stages, [](int, int) {}, work);
    store_state(warp.state,
                in_pool(BACKWARD ? c.grads.state_in : c.args.state_out, c.sequences.slots_out),
                warp.first_block * BLOCK, 0);
}

__host__ DEVICE int count_directions(const attention_call &c) {
    return c.checkpoints.states ? 2 : 1;
}

template <class T, class Update, int KEY_BLOCKS>
__global__ void __launch_bounds__(2 * ROLE_THREADS,
                                  !IS_F32<T> && KEY_BLOCKS * BLOCK < MOST_WARP_KEYS ? 2 : 1)
    state_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(128) char memory[];
    const int slices = int(ceil_div(c.value_dim, c.columns));
    const int64_t pass = block_index() / slices / c.heads;
    const int64_t index = pass / count_directions(c);
    if (index >= counts_of(c.sequences, c.work).segments)
        return;
    const scheduled_segment segment = segment_at(c.sequences, c.work, false, unsigned(index));
    Task task = {segment,
                 segment.first_chunk * (c.work.chunk_tokens / CHUNK),
                 int(ceil_div(segment.tokens.end - segment.tokens.begin, CHUNK)),
                 int(block_index() / slices % c.heads),
                 int(block_index() % slices) * c.columns,
                 c.backward && pass % count_directions(c) == 0};
    if (warp_index() >= CONSUMER_WARPS)
        produce<T, Update>(c, task, memory);
    else if (task.backward)
        consume<T, Update, KEY_BLOCKS, true>(c, task, memory);
    else
        consume<T, Update, KEY_BLOCKS, false>(c, task, memory);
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
                            sizeof(Exchange), 0}};
    });
}

cudaError_t launch_keyed_state_pass(const attention_call *c, cudaStream_t stream) {
    const block_needs needs = measure_keyed(c).state_pass;
    const int64_t blocks =
        c->sequence_bound * count_directions(*c) * c->heads * ceil_div(c->value_dim, c->columns);
    return with_keyed_instance(*c, [&](auto type, auto update) {
        using T = decltype(type);
        using Update = decltype(update);
        return launch(c->keys < MOST_WARP_KEYS ? state_kernel<T, Update, MIN_TILE_KEYS / BLOCK>
                                               : state_kernel<T, Update, MOST_WARP_KEYS / BLOCK>,
                      grid_of(blocks), 2 * ROLE_THREADS,
                      needs.other_bytes + c->stages * needs.stage_bytes, stream, *c);
    });
}
