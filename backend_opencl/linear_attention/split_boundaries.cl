// Where the boundaries of a split sequence lie in the workspace. Each holds a head's N, and then
// its M.
#include "backend_opencl/common/sequences.cl"
#include "backend_opencl/linear_attention/calls.h"

// Returns the size of one head's boundary.
INLINE long boundary_floats(pass_layout c) {
    return (long)(c.transfer_at + max(c.transfer, 1)) * c.key_dim;
}

// Returns the boundary after the segment that starts with `chunk`. Whole segments do not overlap,
// so no two share a boundary.
INLINE long boundary_at(pass_layout c, span tokens, long chunk, int head) {
    const long token =
        tokens.number + chunk * c.chunk - c.sequences.window * c.sequences.window_tokens;
    const long index = token / (c.part_chunks * c.chunk) * c.heads + head;
    return c.boundaries + index * boundary_floats(c);
}
