// Turns offsets and slots into work, for every op.
//
// Tokens are numbered through the whole batch. To bound the work of one launch, the host cuts those
// numbers into windows and launches once for each. At most one sequence crosses from a window into
// the next, and its state waits in the workspace.
#include "backend_opencl/common/calls.h"
#include "backend_opencl/common/faults.cl"
#include "backend_opencl/primitives/prelude.cl"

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
    const long length =
        s.offsets.dtype ? ((const global long *)workspace)[s.ends + sequence] - number : s.time;
    const span tokens = {s.offsets.dtype ? 0 : sequence, s.offsets.dtype ? number : 0, length,
                         number};
    return tokens;
}

// Chunks get distinct ids without a prefix sum, at the price of a gap after some sequences.
INLINE long first_chunk_id(long number, long sequence, long chunk) {
    return number / chunk + sequence;
}

// Returns the last sequence whose first chunk has this id or a smaller one, or 0 if there is none.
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

// A sequence's range in this launch's window: the steps [first, end) that start there.
typedef struct {
    long first;
    long end;
    bool is_due; // the launch has work for the sequence, if only to pass its state through
    bool opens;
    bool closes;
} window_range;

INLINE window_range range_in_window(sequences_layout s, span tokens, int step_tokens) {
    const long steps = (tokens.length + step_tokens - 1) / step_tokens;
    const long from = s.window * s.window_tokens - tokens.number;
    const long to = s.window + 1 == s.windows ? LONG_MAX / 2 : from + s.window_tokens;
    window_range work;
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
    int dtype; // if 0, it loads as zeros and is not stored
} state_view;

// Slots, and where to report one that is past its pool.
typedef struct {
    const global void *data;
    global uint *fault;
    int fault_kind;
} slot_list;

#define SLOT_PARAMETERS                                                                            \
    const global void *slots_in, const global void *slots_out, global uint *faults
#define SLOTS_IN ((slot_list){slots_in, faults, BAD_SLOT_IN})
#define SLOTS_OUT ((slot_list){slots_out, faults, BAD_SLOT_OUT})

INLINE state_view in_pool(global void *data, layout pool, slot_list slots, layout slots_layout,
                          long sequence, int head) {
    const long row = slots_layout.dtype ? index_at(slots.data, slots_layout, sequence) : sequence;
    if (row >= pool.rows && pool.dtype && slots_layout.dtype)
        record_fault(slots.fault, sequence, slots.fault_kind);
    const bool exists = row >= 0 && row < pool.rows;
    const state_view view = {data, position(pool, exists ? row : 0, head, 0), pool.strides[2],
                             pool.strides[3], exists ? pool.dtype : 0};
    return view;
}

// Returns the state that `window` leaves for the next one.
INLINE state_view in_window_state(sequences_layout s, global void *workspace, long window, int head,
                                  int keys, int columns) {
    const long at = s.window_states + (window & 1) * s.state_floats + (long)head * keys * columns;
    const state_view view = {workspace, at, columns, 1, F32};
    return view;
}
