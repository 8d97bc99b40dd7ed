// What the keyed form's state passes share: a block's task, and its way through global memory.
//
// A block takes up to 64 columns of one head through one sequence. In a backward call, half of the
// blocks take dS backwards and write dv. The others recompute S. Both store their checkpoints and
// their tokens' rows for the gradient kernel.
//
// A step is as slow as its slowest warp, so these classes only add to the addresses that they have.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_KEYED_STATE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_KEYED_STATE_CUH

#include "backend_cuda/linear_attention/keyed_step.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"

constexpr int ROLE_THREADS = CONSUMER_WARPS * WARP;
constexpr int COLUMNS = CONSUMER_WARPS * BLOCK;

__host__ DEVICE int count_directions(const attention_call &c) {
    return c.checkpoints.states ? 2 : 1;
}

inline dim3 keyed_state_grid(const attention_call &c) {
    return grid_of(c.sequence_bound * count_directions(c) * c.heads *
                   ceil_div(c.value_dim, c.columns));
}

// A block's work, with its chunks in the order in which it takes them.
struct KeyedTask {
    scheduled_segment segment;
    int64_t first_chunk;
    int chunks;
    int head;
    int first_column;
    bool backward;

    // Returns whether this block has a task.
    DEVICE bool find(const attention_call &c) {
        const int slices = int(ceil_div(c.value_dim, c.columns));
        const int64_t pass = block_index() / slices / c.heads;
        const int64_t index = pass / count_directions(c);
        if (index >= counts_of(c.sequences, c.work).segments)
            return false;
        segment = segment_at(c.sequences, c.work, false, unsigned(index));
        first_chunk = segment.first_chunk * (c.work.chunk_tokens / CHUNK);
        chunks = int(ceil_div(segment.tokens.end - segment.tokens.begin, CHUNK));
        head = int(block_index() / slices % c.heads);
        first_column = int(block_index() % slices) * c.columns;
        backward = c.backward && pass % count_directions(c) == 0;
        return true;
    }

    DEVICE int chunk_of(int step) const {
        return backward ? chunks - 1 - step : step;
    }

    DEVICE int direction() const {
        return backward ? -1 : 1;
    }

    DEVICE const view &values(const attention_call &c) const {
        return backward ? c.grads.out : c.args.v;
    }

    DEVICE const view &results(const attention_call &c) const {
        return backward ? c.grads.v : c.args.out;
    }

    DEVICE StateView first_state(const attention_call &c, int column) const {
        return in_pool(c, backward ? c.grads.state_out : c.args.state_in, c.sequences.slots_in,
                       column);
    }

    DEVICE StateView last_state(const attention_call &c, int column) const {
        return in_pool(c, backward ? c.grads.state_in : c.args.state_out, c.sequences.slots_out,
                       column);
    }

    DEVICE StateView in_pool(const attention_call &c, const view &pool, const index_view &slots,
                             int column) const {
        return state_view(pool, pool_row(pool, slots, segment.sequence), head, c.key_dim, column,
                          c.value_dim);
    }
};

// A producer warp's way through the records.
template <class Record>
class RecordStream {
    const int chunks; // 0 if no low terms are wanted
    const int64_t pitch;
    uint32_t flags = 0;
    uint32_t later_flag;

    // A lane loads the flag of one step, a whole warp's steps before it is needed.
    DEVICE uint32_t request_flag(int step, int ahead) const {
        ahead += lane_index();
        return load_if<1>(step + ahead < chunks,
                          record + ahead * pitch + offsetof(Record, is_ill_conditioned));
    }

  public:
    const char *record;

    DEVICE RecordStream(const attention_call &c, const KeyedTask &task, bool wants_low_terms)
        : chunks(wants_low_terms ? task.chunks : 0),
          pitch(int64_t(task.direction()) * c.heads * (Record::TERMS * Record::bytes(c.keys))),
          record(reinterpret_cast<char *>(
              Record::of(c, task.first_chunk + task.chunk_of(0), task.head))) {
        later_flag = request_flag(0, 0);
    }

    // Call this once in each step, before `advance`.
    DEVICE bool has_low_terms(int step) {
        if (Record::TERMS == 2 && RARELY(step % WARP == 0)) {
            flags = __ballot_sync(ALL_LANES, later_flag);
            later_flag = request_flag(step, WARP);
        }
        return flags >> step % WARP & 1;
    }

    DEVICE void advance() {
        record += pitch;
    }
};

// A producer thread's way through the values or the results. It has one piece of each chunk, if the
// tensor consists of pieces of bf16.
class PieceStream {
    static constexpr int ROW_THREADS = ROLE_THREADS / CHUNK;
    const attention_call &c;
    const KeyedTask &task;
    const view &tensor;
    const int thread = int(threadIdx.x % ROLE_THREADS);
    const int row = thread / ROW_THREADS;
    const int column = thread % ROW_THREADS * (COLUMNS / ROW_THREADS);
    const int end_column = min(task.first_column + c.columns, c.value_dim);
    const span &tokens = task.segment.tokens;
    const int chunks = // that have this piece
        task.first_column + column < end_column
            ? int(ceil_div(tokens.end - tokens.begin - row, CHUNK))
            : 0;
    const int64_t pitch = task.direction() * CHUNK * tensor.strides[1] * sizeof(bf16);
    const bool by_pieces = has_pieces(c, tensor);
    char *at =
        element_at(tensor, tokens.row, tokens.begin + int64_t(task.chunk_of(0)) * CHUNK + row,
                   task.head, task.first_column + column);

  public:
    DEVICE PieceStream(const attention_call &call, const KeyedTask &own, const view &streamed)
        : c(call), task(own), tensor(streamed) {}

    static DEVICE bool has_pieces(const attention_call &c, const view &v) {
        return v.data && v.dtype == LR_BF16 && v.alignment == PIECE && c.value_dim % 8 == 0;
    }

    // Starts loading a step's values, in any layout.
    template <class T>
    DEVICE void load_next(int step, TileOf<T, CHUNK, COLUMNS> &to) {
        constexpr int PREFETCH_DISTANCE = 8; // chunks
        if (IS_F32<T> || RARELY(!by_pieces))
            return fill_tile<T, ROLE_THREADS>(to, tensor, cut(tokens, task.chunk_of(step), CHUNK),
                                              task.head, task.first_column, end_column, thread);
        copy_async_if(task.chunk_of(step) < chunks, shared_address(to.at(row, column)), at);
        if (column == 0 && unsigned(task.chunk_of(step + PREFETCH_DISTANCE)) < unsigned(chunks))
            prefetch_to_l2(at + PREFETCH_DISTANCE * pitch);
        at += pitch;
    }

    // Stores a step's results, if the tensor has pieces. Steps before the first have none.
    DEVICE void store_next(int step, Tile<CHUNK, COLUMNS> &from) {
        if (by_pieces && step >= 0 && task.chunk_of(step) < chunks)
            *reinterpret_cast<uint4 *>(at) = *reinterpret_cast<uint4 *>(from.at(row, column));
        at += step >= 0 ? pitch : 0;
    }
};

// Stores what the gradient kernel needs of a consumer warp.
template <class T, class Update, bool BACKWARD>
class StripWriter {
    using Strip = KeyedStrip<T, Update>;
    const int chunks;
    const int first_block;
    char *const first;
    const int64_t pitch;

    DEVICE int chunk_of(int step) const {
        return BACKWARD ? chunks - 1 - step : step;
    }

    DEVICE Strip &strip_of(int step) const {
        return *reinterpret_cast<Strip *>(first +
                                          unsigned(chunk_of(step)) / CHECKPOINT_CHUNKS * pitch);
    }

    DEVICE int part_of(int step) const {
        return chunk_of(step) & (CHECKPOINT_CHUNKS - 1);
    }

  public:
    const bool keeps;

    DEVICE StripWriter(const attention_call &c, const KeyedTask &task, int column, int key_block)
        : chunks(task.chunks), first_block(key_block),
          first(reinterpret_cast<char *>(
              Strip::of(c, task.segment.first_chunk, task.head, column / BLOCK))),
          pitch(c.heads * c.checkpoints.strips * Strip::bytes(c.keys)),
          keeps(c.checkpoints.states && column < c.value_dim) {}

    // Takes the state before a step, and stores it if a checkpoint is due.
    template <int KEY_BLOCKS>
    DEVICE void keep_state(int step, const Accumulator (&state)[KEY_BLOCKS]) const {
        if (keeps &&
            (BACKWARD ? step == 0 || part_of(step) == CHECKPOINT_CHUNKS - 1 : part_of(step) == 0))
            UNROLLED (d, KEY_BLOCKS)
                strip_of(step).state(first_block + d, BACKWARD).store(state[d]);
    }

    DEVICE void keep_tokens(int step, const Accumulator &e, const Operand<T> &v) const {
        constexpr int WRITE = BACKWARD ? READER_A : WRITER_B;
        if (keeps && !first_block)
            UNROLLED (with, 2)
                if (Update::has(WRITE + with))
                    strip_of(step).tokens[part_of(step)][Update::slot(WRITE + with)].store(
                        with == WITH_E ? e : from_operand<T>(v));
    }
};

#endif
