// Carry propagation: takes the summaries of split.cl in order, and replaces each N by the boundary
// state M S + N.
#include "backend_opencl/linear_attention/split_boundaries.cl"

// The boundaries of one head of one sequence, which are `pitch` apart.
typedef struct {
    long at; // of the first, which already has its true state
    long pitch;
    int count; // of those after it
    int slice;
} boundaries;

INLINE boundaries find_boundaries(pass_layout c, const global void *workspace, long first_group) {
    long group = first_group + (long)get_group_id(0);
    const int slice = (int)take_digit(&group, c.slices);
    const int head = (int)take_digit(&group, c.heads);
    const span tokens = sequence_span(c.sequences, workspace, c.sequences.first + group);
    const window_range work = range_in_window(c.sequences, tokens, c.chunk);
    const boundaries own = {boundary_at(c, tokens, work.first, head), c.heads * boundary_floats(c),
                            (int)(max(work.end - work.first - 1, 0L) / c.part_chunks) - 1, slice};
    return own;
}

#define IN_FLIGHT 8 // boundaries whose loads are in flight together

// Where M is a scalar, an item takes one element of the state.
PLAIN_KERNEL void carry_by_scalar(const pass_layout c, global float *workspace, long first_group) {
    const boundaries own = find_boundaries(c, workspace, first_group);
    const int element = own.slice * PLAIN_ITEMS + (int)get_local_id(0);
    if (own.count < 1 || element >= c.value_dim * c.key_dim)
        return;
    global float *boundary = workspace + own.at;
    float state = boundary[element];
    for (int left = own.count; left > 0; left -= IN_FLIGHT) {
        float m[IN_FLIGHT];
        float n[IN_FLIGHT];
        UNROLLED (i, IN_FLIGHT) {
            const global float *later = boundary + min(i + 1, left) * own.pitch;
            m[i] = later[c.transfer_at * c.key_dim];
            n[i] = later[element];
        }
        UNROLLED (i, IN_FLIGHT) {
            boundary += own.pitch;
            state = fma(m[i], state, n[i]);
            if (i < left)
                boundary[element] = state;
        }
    }
}

#define MOST_KEYS 512

// Where M is a matrix, a work-group takes LANES columns, and an item one key of them.
PLAIN_KERNEL void carry_by_matrix(const pass_layout c, global float *workspace, long first_group) {
    local float before[MOST_KEYS][LANES] ROWS;

    const boundaries own = find_boundaries(c, workspace, first_group);
    if (own.count < 1)
        return;
    const int last = min(c.value_dim - own.slice * LANES, LANES) - 1;
    const int corner = own.slice * LANES * c.key_dim;
    global float *boundary = workspace + own.at;
    int left = own.count;
    do {
        for (int key = (int)get_local_id(0); key < c.key_dim; key += PLAIN_ITEMS)
            STEPPED (i, LANES)
                before[key][i] = boundary[corner + min(i, last) * c.key_dim + key];
        local_barrier();

        boundary += own.pitch;
        const global float *m = boundary + c.transfer_at * c.key_dim;
        for (int key = (int)get_local_id(0); key < c.key_dim; key += PLAIN_ITEMS) {
            vec16 state = {{0}};
            for (int first = 0; first < c.key_dim; first += LANES)
                STEPPED (i, LANES) {
                    const int old = min(first + i, c.key_dim - 1);
                    const float factor = m[old * c.key_dim + key];
                    state = add16(state, first + i == old ? factor : 0.0f, read_row(before[old]));
                }
            UNROLLED (i, LANES)
                if (i <= last)
                    boundary[corner + i * c.key_dim + key] += state.at[i];
        }
        local_barrier();
    } while (--left > 0);
}
