// The selective scan, forward. For each element n of the state, through a run:
//
//     h = exp2(step rate[n]) h + step x B[n];   y += h C[n]
//
// x, dt and z are read once, or twice in a split sequence, and training writes the state once a
// run.

#define TOGETHER (SUB_GROUPS ? 1 : 2) // Intel's GPUs have no registers for more

// Takes some elements of the state through a run, which hides each one's latencies.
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

STRIP_KERNEL void scan_forward(SCAN_PARAMETERS) {
    UNIFORM(scan_call, c, given);
    local float tiles[3][TILE_FLOATS] ROWS; // x and then out, dt, z
    local float rows[PROJECTION_FLOATS] ROWS;
    local float rates[COLUMN_FLOATS];
    local float state[COLUMN_FLOATS];

    const task own = find_task(c, workspace, first_group);
    const track t = own.track;
    if (!takes_part(t.segment, c.second_pass, c.in_place))
        return;
    const bool walks = walks_now(t.segment, c.second_pass, c.in_place);
    const bool emits = walks && c.out.dtype;
    const bool gated = emits && c.z.dtype;
    const long seam = seam_after(c.segments, t.segment);
    const float skip = load_parameter(D, c.D, t);
    const float bias = load_parameter(dt_bias, c.dt_bias, t);
    states_view start = in_array(workspace, c.seams, 2 * (seam - 1) * c.states, c, t);
    if (t.segment.first)
        start = in_state(state_in, c.state_in, SLOTS_IN, c.segments.sequences.slots_in, t);
    else if (!walks)
        start.dtype = 0;
    load_column(state, start, c.states);
    load_rates(rates, A, c, t);

    float total_step = 0;
    for (int index = 0; index < t.runs; index++) {
        const arriving x_strip = request(tiles[0], x, ACT, share_of(c.x, t, index));
        const arriving dt_strip = request(tiles[1], dt, ACT, share_of(c.dt, t, index));
        arriving z_strip;
        if (gated)
            z_strip = request(tiles[2], z, ACT, share_of(c.z, t, index));
        fetch_projections(rows, B, C, c, own, index);
        park(tiles[0], x_strip, ACT);
        park(tiles[1], dt_strip, ACT);
        if (gated)
            park(tiles[2], z_strip, ACT);
        if (walks && c.checkpoints >= 0 && (index || !t.segment.first))
            store_column(in_array(saved, c.checkpoints, checkpoint_of(t, index) * c.states, c, t),
                         state, c.states);
        meet();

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
        meet();
        if (emits && c.last_slab)
            flush(out, c.out, t, index, tiles[0]);
        meet();
    }

    if (t.segment.last)
        store_column(in_state(state_out, c.state_out, SLOTS_OUT, c.segments.sequences.slots_out, t),
                     state, c.states);
    else if (!c.second_pass)
        store_summary(workspace, seam, c, t, state, rates, total_step);
    meet();
}
