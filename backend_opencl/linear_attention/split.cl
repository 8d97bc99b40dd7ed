// The work tiles of a forward state pass, which is split in time when the heads are too few to fill
// the device. The split is exact.
//
// A sequence's range in a window is cut into segments. The first pass is the split reduction. It
// leaves the first segment's end state at the boundary after it, and summarises each middle segment
// as S <- M S + N. N is the end state from a start of zero. M is a scalar, or the end state from
// the identity with no values. split_carry.cl turns each N into the true boundary state, and the
// second pass writes the outputs. A state that is updated in place must be read one launch before
// it is written, so in that case the first segment already writes its outputs in the first pass.
//
// The reduction updates the state a second time, so with very few heads a split call stays well
// above its floor.
#include "backend_opencl/linear_attention/split_boundaries.cl"
#include "backend_opencl/linear_attention/tasks.cl"

typedef struct {
    task t;
    window_range whole;
    long first; // the first chunk
    long end;
    int is_due;
    int reduces; // it only finds a summary, and writes no outputs
} work_tile;

// With a work list, a launch counts the list's entries, and an empty entry gives a task with
// sequence -1.
INLINE task listed_task(pass_layout c, const global void *workspace, long group) {
    task t = task_of(c, group, c.slices);
    const long place = t.sequence;
    if (c.few)
        t.sequence = ((const global long *)workspace)[c.work_list + place];
    t.tokens = span_in_pass(c, workspace, max(t.sequence, 0L));
    // This is the same row, but computed from nothing that was loaded. Otherwise NVIDIA's compiler
    // makes ssd 5% slower.
    t.tokens.row = c.sequences.offsets.dtype ? 0 : place;
    return t;
}

INLINE work_tile find_work_tile(pass_layout c, const global void *workspace, long first_group) {
    long group = first_group + (long)get_group_id(0);
    const long part = take_digit(&group, c.parts);
    work_tile own;
    own.t = listed_task(c, workspace, group);
    own.whole = range_in_window(c.sequences, own.t.tokens, CHUNK);
    own.first = own.whole.first + part * c.part_chunks;
    own.end = min(own.first + c.part_chunks, own.whole.end);
    const bool early = part == 0 && (c.in_place || own.end == own.whole.end);
    own.reduces = !c.second_pass && !early && own.end < own.whole.end;
    const bool has_work = own.t.first_column < c.value_dim ? own.reduces || c.second_pass != early
                                                           : own.reduces && part > 0;
    own.is_due =
        own.t.sequence >= 0 && own.t.tokens.length >= c.shortest && own.first < own.end && has_work;
    return own;
}

// Returns the task as its outputs see it. A reduction has no tokens to write, which spares the
// state pass a branch.
INLINE task shown_task(work_tile own) {
    own.t.tokens.length = own.reduces ? 0 : own.t.tokens.length;
    return own.t;
}

INLINE state_view in_boundary(pass_layout c, task t, long chunk, global void *workspace) {
    const state_view boundary = {workspace, boundary_at(c, t.tokens, chunk, t.head), 1, c.key_dim,
                                 F32};
    return boundary;
}

// A summary starts from zero, or from the identity in M's columns.
INLINE state_view work_tile_start(pass_layout c, work_tile own, global void *pool, slot_list slots,
                                  global void *workspace) {
    state_view from = range_start(c, own.t, own.whole, pool, slots, workspace);
    if (own.first > own.whole.first) {
        from = in_boundary(c, own.t, own.first - c.part_chunks, workspace);
        from.dtype = own.reduces ? 0 : F32;
    }
    return from;
}

INLINE bool starts_as_one(pass_layout c, int key, int column) {
    return key == column - c.transfer_at;
}

INLINE state_view work_tile_end(pass_layout c, work_tile own, global void *pool, slot_list slots,
                                global void *workspace) {
    state_view to = range_end(c, own.t, own.whole, pool, slots, workspace);
    const bool is_last = own.end == own.whole.end;
    if (!is_last)
        to = in_boundary(c, own.t, own.first, workspace);
    to.dtype = c.second_pass && !is_last ? 0 : to.dtype;
    return to;
}

INLINE int stored_columns(pass_layout c, work_tile own) {
    return own.reduces ? c.transfer_at + c.transfer : c.value_dim;
}

// Stores the M of a summary, where that is a scalar.
INLINE void store_transfer(float m, pass_layout c, work_tile own, global float *workspace) {
    if (own.t.first_column == 0 && get_local_id(0) == 0)
        workspace[in_boundary(c, own.t, own.first, workspace).at +
                  (long)c.transfer_at * c.key_dim] = m;
}
