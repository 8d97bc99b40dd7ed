// The selective scan's forward pass (Gu and Dao, arXiv:2312.00752). For each element n of the
// state, and each token of a run:
//
//     h = exp2(step rate[n]) h + step x B[n];   y += h C[n]
//
// x, dt and z are read once, or twice in a split sequence. Training writes one checkpoint for each
// run.
#include "backend_opencl/scan/selective_scan.cl"

#define TOGETHER (SUB_GROUPS ? 1 : 2) // Intel's GPUs have no registers for more

// Takes several elements of the state through a run together, which hides each one's latencies.
INLINE run scan_rows(run y, run step, run input, const local float *rows, const local float *rates,
                     local float *state, int first, int together) {
    float h[TOGETHER];
    UNROLLED (more, together) {
        const int n = first + more;
        const run b = read_line(rows + n * PROJECTION_PITCH);
        const run read = read_line(rows + n * PROJECTION_PITCH + RUN);
        const float rate = rates[CELL(n)];
        h[more] = state[CELL(n)];
        UNROLLED (i, RUN) {
            h[more] = fma(power_of_two(step.at[i] * rate), h[more], input.at[i] * b.at[i]);
            y.at[i] = fma(h[more], read.at[i], y.at[i]);
        }
    }
    UNROLLED (more, together)
        state[CELL(first + more)] = h[more];
    return y;
}

INLINE run scan_run(run y, run step, run input, const local float *rows, const local float *rates,
                    local float *state, int states) {
    int n = 0;
    for (; TOGETHER > 1 && n + TOGETHER <= states; n += TOGETHER)
        y = scan_rows(y, step, input, rows, rates, state, n, TOGETHER);
    ROLLED (left, states - n)
        y = scan_rows(y, step, input, rows, rates, state, n + left, 1);
    return y;
}

SCAN_KERNEL void scan_forward(SCAN_PARAMETERS) {
    UNIFORM(scan_call, c, given);
    local float tiles[3][TILE_FLOATS] ROWS; // x and then out, dt, z
    local float rows[PROJECTION_FLOATS] ROWS;
    local float rates[COLUMN_FLOATS];
    local float state[COLUMN_FLOATS];

    const task own = find_task(c, workspace, first_group);
    const group_task t = own.work;
    if (!takes_part(t.segment, c.second_pass, c.in_place))
        return;
    const bool is_scanned = is_scanned_now(t.segment, c.second_pass, c.in_place);
    const bool emits = is_scanned && c.out.dtype;
    const bool gated = emits && c.z.dtype;
    const long boundary = boundary_after(c.segments, t.segment);
    const float skip = load_parameter(D, c.D, t);
    const float bias = load_parameter(dt_bias, c.dt_bias, t);
    states_view start = in_array(workspace, c.boundaries, 2 * (boundary - 1) * c.states, c, t);
    if (t.segment.first)
        start = in_state(state_in, c.state_in, SLOTS_IN, c.segments.sequences.slots_in, t);
    else if (!is_scanned)
        start.dtype = 0;
    load_column(state, start, c.states);
    load_rates(rates, A, c, t);

    float total_step = 0;
    for (int index = 0; index < t.runs; index++) {
        const pending_load x_load = request(tiles[0], x, ACT, share_of(c.x, t, index));
        const pending_load dt_load = request(tiles[1], dt, ACT, share_of(c.dt, t, index));
        pending_load z_load;
        if (gated)
            z_load = request(tiles[2], z, ACT, share_of(c.z, t, index));
        fetch_projections(rows, B, C, c, own, index);
        commit_load(tiles[0], x_load, ACT);
        commit_load(tiles[1], dt_load, ACT);
        if (gated)
            commit_load(tiles[2], z_load, ACT);
        if (is_scanned && c.checkpoints >= 0 && (index || !t.segment.first))
            store_column(in_array(saved, c.checkpoints, checkpoint_of(t, index) * c.states, c, t),
                         state, c.states);
        local_barrier();

        const run step = own_steps(tiles[1], c, bias, tokens_in(t, index));
        run input = own_run(tiles[0]);
        run y;
        UNROLLED (i, RUN) {
            y.at[i] = skip * input.at[i];
            input.at[i] *= step.at[i];
        }
        total_step += sum_of(step);
        y = scan_run(y, step, input, rows, rates, state, c.states);
        if (gated) {
            const run gate = own_run(tiles[2]);
            UNROLLED (i, RUN)
                y.at[i] *= gate.at[i] * sigmoid(gate.at[i]);
        }
        if (emits)
            emit(tiles[0], y, 0, workspace, c, t, index);
        local_barrier();
        if (emits && c.last_slab)
            flush(out, c.out, t, index, tiles[0]);
        local_barrier();
    }

    if (t.segment.last)
        store_column(in_state(state_out, c.state_out, SLOTS_OUT, c.segments.sequences.slots_out, t),
                     state, c.states);
    else if (!c.second_pass)
        store_summary(workspace, boundary, c, t, state, rates, total_step);
    local_barrier();
}
