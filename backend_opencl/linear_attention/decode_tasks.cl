// What the decode kernels share.
#include "backend_opencl/linear_attention/state.cl"

// Returns where the state after token i goes.
INLINE state_view draft_state(draft_pool drafts, int count, task t, long i, global void *pool,
                              slot_list slots) {
    layout column = drafts.slots;
    column.offset += min(i, count - 1L) * column.strides[1];
    state_view to = in_pool(pool, drafts.pool, slots, column, t.sequence, t.head);
    to.dtype = i < count ? to.dtype : 0;
    // This adds 0. Otherwise each lane's addresses are kept through the loop, and Iris Xe spills.
    to.key_stride += i >> 62;
    return to;
}

// A sequence that has no chunks has no remainder either, and is then given a length that the kernel
// skips. An empty remainder belongs to the window of the token before it.
INLINE task narrowed_to_remainder(pass_layout c, task t) {
    const long chunked = invariant_chunked_tokens(t.tokens.length);
    if (c.range == REMAINDER) {
        t.tokens.begin += chunked;
        t.tokens.number += min(chunked, t.tokens.length - 1);
        t.tokens.length = chunked ? t.tokens.length - chunked : c.shortest;
    }
    return t;
}
