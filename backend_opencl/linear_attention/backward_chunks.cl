// What the backward kernels share that take a long chunk, of LONG_CHUNK tokens, at once. They read
// every type at run time.
#include "backend_opencl/common/sequences.cl"
#include "backend_opencl/linear_attention/gates.cl"

typedef struct {
    span tokens; // of the chunk alone; none if its id is in a gap
    long id;
} long_chunk;

INLINE long_chunk find_long_chunk(sequences_layout s, const global void *workspace, long id) {
    const long sequence = sequence_of_chunk(s, workspace, id, LONG_CHUNK);
    long_chunk own = {sequence_span(s, workspace, sequence), id};
    const long first = (id - first_chunk_id(own.tokens.number, sequence, LONG_CHUNK)) * LONG_CHUNK;
    own.tokens.begin += first;
    own.tokens.number += first;
    own.tokens.length = first < 0 ? 0 : clamp(own.tokens.length - first, 0L, (long)LONG_CHUNK);
    return own;
}

// Returns the position of one head of the chunk's first token.
INLINE long chunk_at(layout l, long_chunk own, int head) {
    return position(l, own.tokens.row, own.tokens.begin, head);
}

// The terms of the gates' gradients for one chunk of one head, in rows of LONG_CHUNK. A token's
// term belongs to every decay up to and including its own. In a slab's BY_U row it belongs to every
// later decay instead.
enum { TRIANGLE_ROWS = 2, BY_OUT = 0, BY_U, BY_W, SLAB_ROWS };

INLINE long terms_at(chunk_call c, long_chunk own, int head, int row) {
    return c.terms +
           ((own.id * c.heads + head) * (TRIANGLE_ROWS + SLAB_ROWS * c.slabs) + row) * LONG_CHUNK;
}

INLINE long gates_at(chunk_call c, long_chunk own, int i, int head) {
    return c.gates + 2 * ((own.tokens.number + i) * c.heads + head);
}

INLINE long key_part_at(chunk_call c, int is_k, long number, int key_head, int share) {
    return c.key_parts +
           (((is_k * c.tokens + number) * (c.heads / c.group) + key_head) * c.shares + share) *
               c.key_dim;
}

// In a running sum, one huge step would swallow those after it. A step of exp(-30) forgets just as
// well.
#define STRONGEST_DECAY -30.0f

INLINE float bounded_decay(float log_decay) {
    return log_decay < STRONGEST_DECAY ? STRONGEST_DECAY : log_decay;
}
