// Splitting a walk in time, when the heads are too few to fill the device. It is exact.
//
// A sequence's stint in a window is cut into parts. A first pass leaves the first part's end state
// at the seam after it, and summarises each middle part as S <- M S + N: N is the end of a walk
// from zero, and M a number or the end of a walk from the identity that sees no values. seams.cl
// turns each N into the true state, and a second pass walks the parts. But a state that is updated
// in place must be read a launch before it is written, so then the first part is walked at once.

typedef struct {
    task t;
    stint whole;
    long first; // chunk
    long end;
    int is_due;
    int summarises; // it writes no outputs
} leg;

// With a roster, a launch counts its places, and the task of an empty one has sequence -1.
INLINE task listed_task(walk_layout c, const global void *workspace, long group) {
    task t = task_of(c, group, c.slices);
    const long place = t.sequence;
    if (c.few)
        t.sequence = ((const global long *)workspace)[c.roster + place];
    t.tokens = sequence_span(c.sequences, workspace, max(t.sequence, 0L));
    // The same row, but from nothing loaded: otherwise NVIDIA's compiler makes ssd 5% slower.
    t.tokens.row = c.sequences.offsets.dtype ? 0 : place;
    return t;
}

INLINE leg find_leg(walk_layout c, const global void *workspace, long first_group) {
    long group = first_group + (long)get_group_id(0);
    const long part = take_digit(&group, c.parts);
    leg own;
    own.t = listed_task(c, workspace, group);
    own.whole = window_stint(c.sequences, own.t.tokens, CHUNK);
    own.first = own.whole.first + part * c.part_chunks;
    own.end = min(own.first + c.part_chunks, own.whole.end);
    const bool early = part == 0 && (c.in_place || own.end == own.whole.end);
    own.summarises = !c.second_pass && !early && own.end < own.whole.end;
    const bool has_work = own.t.first_column < c.value_dim
                              ? own.summarises || c.second_pass != early
                              : own.summarises && part > 0;
    own.is_due =
        own.t.sequence >= 0 && own.t.tokens.length >= c.shortest && own.first < own.end && has_work;
    return own;
}

// The task as its outputs see it: a summary has no tokens. That spares the walk a branch.
INLINE task shown_task(leg own) {
    own.t.tokens.length = own.summarises ? 0 : own.t.tokens.length;
    return own.t;
}

INLINE state_view in_seam(walk_layout c, task t, long chunk, global void *workspace) {
    const state_view seam = {workspace, seam_at(c, t.tokens, chunk, t.head), 1, c.key_dim, F32};
    return seam;
}

INLINE sixteen open_leg(walk_layout c, leg own, int strip, global void *pool, slot_list slots,
                        global void *workspace, local float *scratch) {
    const int column = own.t.first_column + strip * LANES;
    state_view from = stint_start(c, own.t, own.whole, pool, slots, workspace);
    if (own.first > own.whole.first) {
        from = in_seam(c, own.t, own.first - c.part_chunks, workspace);
        from.dtype = own.summarises ? 0 : F32;
    }
    sixteen state = load_square(from, c.key_dim, column, c.value_dim, scratch);
    UNROLLED (key, LANES)
        state.at[key] = TEAM * LANES + key == column + LANE - c.transfer_at ? 1.0f : state.at[key];
    return state;
}

INLINE void close_leg(sixteen state, walk_layout c, leg own, int strip, global void *pool,
                      slot_list slots, global void *workspace, local float *scratch) {
    state_view to = stint_end(c, own.t, own.whole, pool, slots, workspace);
    const bool trails = own.end == own.whole.end;
    if (!trails)
        to = in_seam(c, own.t, own.first, workspace);
    to.dtype = c.second_pass && !trails ? 0 : to.dtype;
    store_square(state, to, c.key_dim, own.t.first_column + strip * LANES,
                 own.summarises ? c.transfer_at + c.transfer : c.value_dim, scratch);
}

// For a summary whose M is a number.
INLINE void store_transfer(float m, walk_layout c, leg own, global float *workspace) {
    if (own.t.first_column == 0 && ITEM == 0)
        workspace[in_seam(c, own.t, own.first, workspace).at + (long)c.transfer_at * c.key_dim] = m;
}
