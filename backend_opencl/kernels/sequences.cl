// Turns offsets and slots into work, for every op.
//
// Tokens are numbered through the whole batch. To bound the work of one launch, the host cuts those
// numbers into windows and launches once for each. At most one sequence crosses from a window into
// the next, and its state waits in the workspace's carry.

typedef struct {
    long row;   // in the batch
    long begin; // within the row
    long length;
    long number; // of its first token
} span;

INLINE long first_number(sequences_layout s, const global void *workspace, long sequence) {
    return s.offsets.dtype ? ((const global long *)workspace)[s.bounds + sequence]
                           : sequence * s.time;
}

INLINE span sequence_span(sequences_layout s, const global void *workspace, long sequence) {
    const long number = first_number(s, workspace, sequence);
    const long length = first_number(s, workspace, sequence + 1) - number;
    const span tokens = {s.offsets.dtype ? 0 : sequence, s.offsets.dtype ? number : 0, length,
                         number};
    return tokens;
}

// Chunks get distinct ids without a prefix sum, at the price of a gap after some sequences.
INLINE long first_chunk_id(long number, long sequence, long chunk) {
    return number / chunk + sequence;
}

// The last sequence whose first chunk has this id or a smaller one; 0 if there is none.
INLINE long sequence_of_chunk(sequences_layout s, const global void *workspace, long id,
                              long chunk) {
    long low = 0;
    for (long high = s.count - 1; low < high;) {
        const long middle = (low + high + 1) / 2;
        if (first_chunk_id(first_number(s, workspace, middle), middle, chunk) <= id)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

// The steps [first, end) of a sequence that start in this launch's window.
typedef struct {
    long first;
    long end;
    bool is_due; // the launch has work for the sequence, if only to pass its state through
    bool opens;
    bool closes;
} stint;

INLINE stint window_stint(sequences_layout s, span tokens, int step_tokens) {
    const long steps = (tokens.length + step_tokens - 1) / step_tokens;
    const long from = s.window * s.window_tokens - tokens.number;
    const long to = s.window + 1 == s.windows ? LONG_MAX / 2 : from + s.window_tokens;
    stint work;
    work.first = (max(from, 0L) + step_tokens - 1) / step_tokens;
    work.end = min((max(to, 0L) + step_tokens - 1) / step_tokens, steps);
    work.is_due = steps ? work.first < work.end : from <= 0 && to > 0;
    work.opens = work.first == 0;
    work.closes = work.end == steps;
    return work;
}

// One head's state, [keys, columns], wherever it is stored.
typedef struct {
    global void *data;
    long at;
    long key_stride;
    long column_stride;
    int dtype; // 0: it loads as zeros, and is not stored
} state_view;

// Slots, and where to report one that is past its pool.
typedef struct {
    const global void *data;
    global long *fault;
    int fault_kind;
} slot_list;

#define SLOT_PARAMETERS                                                                            \
    const global void *slots_in, const global void *slots_out, global long *faults
#define SLOTS_IN ((slot_list){slots_in, faults, BAD_SLOT_IN})
#define SLOTS_OUT ((slot_list){slots_out, faults, BAD_SLOT_OUT})

INLINE state_view in_pool(global void *data, layout pool, slot_list slots, layout slots_layout,
                          long sequence, int head) {
    const long row = slots_layout.dtype ? index_at(slots.data, slots_layout, sequence) : sequence;
    if (row >= pool.rows && pool.dtype && slots_layout.dtype)
        *slots.fault = sequence * INDEX_FAULT_KINDS + slots.fault_kind;
    const bool exists = row >= 0 && row < pool.rows;
    const state_view view = {data, position(pool, exists ? row : 0, head, 0), pool.strides[2],
                             pool.strides[3], exists ? (int)pool.dtype : 0};
    return view;
}

// What `window` leaves for the next one.
INLINE state_view in_carry(sequences_layout s, global void *workspace, long window, int head,
                           int keys, int columns) {
    const long at = s.carry + (window & 1) * s.state_floats + (long)head * keys * columns;
    const state_view view = {workspace, at, columns, 1, F32};
    return view;
}

// Of one head.
INLINE long seam_floats(walk_layout c) {
    return (long)(c.transfer_at + max(c.transfer, 1)) * c.key_dim;
}

// What legs.cl leaves after the part that starts with `chunk`. Whole parts do not overlap, so no
// two share a seam.
INLINE long seam_at(walk_layout c, span tokens, long chunk, int head) {
    const long token =
        tokens.number + chunk * c.chunk - c.sequences.window * c.sequences.window_tokens;
    const long index = token / (c.part_chunks * c.chunk) * c.heads + head;
    return c.seams + index * seam_floats(c);
}

// A team holds a 16x16 square of a state: each lane has one column, with keys from 16 TEAM on. In
// memory its lanes go along whichever axis is adjacent, so the square passes through local memory,
// SQUARE_PITCH floats for each item. The odd pitch spreads both directions over the banks.
#define SQUARE_PITCH (LANES + 1)

INLINE int square_cell(int key, int column) {
    return (TEAM * LANES + column) * SQUARE_PITCH + key;
}

// The elements that one lane moves.
typedef struct {
    long at;
    long step;
    int count;
    bool by_keys; // the lanes differ in their key
} square_run;

INLINE square_run lane_run(state_view s, int keys, int first_column, int columns) {
    const bool by_keys = s.key_stride == 1;
    const int key = TEAM * LANES + (by_keys ? LANE : 0);
    const int column = first_column + (by_keys ? 0 : LANE);
    const int count = min(by_keys ? columns - column : keys - key, LANES);
    const square_run run = {s.at + key * s.key_stride + column * s.column_stride,
                            by_keys ? s.column_stride : s.key_stride,
                            (s.dtype != 0) & (key < keys) & (column < columns) ? count : 0,
                            by_keys};
    return run;
}

INLINE int run_cell(square_run run, int i) {
    return (run.by_keys ? square_cell(LANE, 0) : square_cell(0, LANE)) +
           i * (run.by_keys ? SQUARE_PITCH : 1);
}

INLINE void load_floats(local float *scratch, state_view s, square_run run, int count) {
    STEPPED (i, LANES)
        scratch[run_cell(run, i)] =
            i < count ? load_float(s.data, F32, run.at + i * run.step) : 0.0f;
}

INLINE void store_floats(state_view s, square_run run, int count, const local float *scratch) {
    STEPPED (i, LANES) {
        const float value = scratch[run_cell(run, i)];
        if (i < count)
            store_float(s.data, F32, run.at + i * run.step, value);
    }
}

// Whole runs, the usual ones, go without a test for each element.
INLINE sixteen load_square(state_view s, int keys, int first_column, int columns,
                           local float *scratch) {
    const square_run run = lane_run(s, keys, first_column, columns);
    if ((s.dtype == F32) & (run.count == LANES)) {
        load_floats(scratch, s, run, LANES);
    } else if (s.dtype == F32) {
        load_floats(scratch, s, run, run.count);
    } else {
        ROLLED (i, LANES)
            scratch[run_cell(run, i)] =
                i < run.count ? load_float(s.data, s.dtype, run.at + i * run.step) : 0.0f;
    }
    meet();
    return *(const local sixteen *)(scratch + square_cell(0, LANE));
}

INLINE void store_square(sixteen x, state_view s, int keys, int first_column, int columns,
                         local float *scratch) {
    meet();
    *(local sixteen *)(scratch + square_cell(0, LANE)) = x;
    meet();
    const square_run run = lane_run(s, keys, first_column, columns);
    if ((s.dtype == F32) & (run.count == LANES)) {
        store_floats(s, run, LANES, scratch);
    } else if (s.dtype == F32) {
        store_floats(s, run, run.count, scratch);
    } else {
        ROLLED (i, run.count)
            store_float(s.data, s.dtype, run.at + i * run.step, scratch[run_cell(run, i)]);
    }
    meet(); // PoCL 3.1 sends every item down the first one's branch if no barrier joins them again
}
