// Joins the parts that legs.cl has summarised: seam after seam, N becomes M S + N. A work-group
// takes LANES columns of one head of one sequence, and an item a key of them.

#define MOST_KEYS 512

PLAIN_KERNEL void join_seams(const walk_layout c, global float *workspace, long first_group) {
    local float before[MOST_KEYS][LANES] ROWS;

    long group = first_group + (long)get_group_id(0);
    const int first_column = (int)take_digit(&group, c.slices) * LANES;
    const int head = (int)take_digit(&group, c.heads);
    const span tokens = sequence_span(c.sequences, workspace, c.sequences.first + group);
    const stint work = window_stint(c.sequences, tokens, c.chunk);
    if (work.first + 2 * c.part_chunks >= work.end)
        return;
    const int last = min(c.value_dim - first_column, LANES) - 1;
    const int corner = first_column * c.key_dim;

    long chunk = work.first;
    do {
        const global float *earlier = workspace + seam_at(c, tokens, chunk, head) + corner;
        chunk += c.part_chunks;
        global float *seam = workspace + seam_at(c, tokens, chunk, head);
        const global float *m = seam + c.transfer_at * c.key_dim;
        for (int key = (int)get_local_id(0); key < c.key_dim; key += PLAIN_ITEMS)
            STEPPED (i, LANES)
                before[key][i] = earlier[min(i, last) * c.key_dim + key];
        meet();

        for (int key = (int)get_local_id(0); key < c.key_dim; key += PLAIN_ITEMS) {
            sixteen state = scale16(read_row(before[key]), c.transfer ? 0.0f : m[0]);
            for (int first = 0; first < c.transfer; first += LANES)
                STEPPED (i, LANES) {
                    const int old = min(first + i, c.transfer - 1);
                    const float factor = m[old * c.key_dim + key];
                    state = add16(state, first + i == old ? factor : 0.0f, read_row(before[old]));
                }
            UNROLLED (i, LANES)
                if (i <= last)
                    seam[corner + i * c.key_dim + key] += state.at[i];
        }
        meet();
    } while (chunk + 2 * c.part_chunks < work.end);
}
