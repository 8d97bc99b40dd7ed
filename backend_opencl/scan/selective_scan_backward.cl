// The selective scan's backward pass. A work-group takes its runs from the last to the first. For
// each element of the state it recomputes the run from its checkpoint, in registers, and then goes
// back through it with g, the gradient of h:
//
//     g += d_y C;   d_input += g B;   d_B = g input;   d_C = d_y h
//     g *= decay;   d_step += g h_before A;   d_A += g h_before step
//
// d_B and d_C are summed over the work-group's items through local memory, and over the work-groups
// by common/partial_sums.cl. Each tensor and checkpoint is read once, and each gradient is written
// once.
#include "backend_opencl/scan/selective_scan.cl"

#define LN_2 0.693147181f

enum { X, DT, Z, D_OUT, TILES };

// Turns this item's line of d_out into d_y, and of z into the factor that takes y to d_z.
INLINE run through_gate(local float (*tiles)[TILE_FLOATS], scan_call c) {
    run d_y = own_run(tiles[D_OUT]);
    if (!c.z.dtype)
        return d_y;
    run gate = own_run(tiles[Z]);
    UNROLLED (i, RUN) {
        const float open = sigmoid(gate.at[i]);
        const float d_open = d_y.at[i] * open;
        d_y.at[i] = d_open * gate.at[i];
        gate.at[i] = fma(d_y.at[i], 1 - open, d_open);
    }
    write_line(tiles[Z] + OWN * LINE_PITCH, gate);
    return d_y;
}

INLINE void fetch_activation(local float *tile, const global void *data, layout l, group_task t,
                             int index) {
    const share s = share_of(l, t, index);
    if (l.dtype)
        commit_load(tile, request(tile, data, ACT, s), ACT);
}

// The backward split reduction: finds the gradient that a segment's own tokens send to the boundary
// before it.
SCAN_KERNEL void scan_reduce(SCAN_PARAMETERS) {
    UNIFORM(scan_call, c, given);
    local float tiles[TILES][TILE_FLOATS] ROWS;
    local float rows[PROJECTION_FLOATS] ROWS;
    local float rates[COLUMN_FLOATS];
    local float gradient[COLUMN_FLOATS];

    UNIFORM(task, own, find_task(c, workspace, first_group));
    UNIFORM(group_task, t, own.work);
    if (!t.segment.exists || t.segment.first)
        return;
    const float bias = load_parameter(dt_bias, c.dt_bias, t);
    states_view start =
        in_state(state_out, c.state_out, SLOTS_OUT, c.segments.sequences.slots_out, t);
    start.dtype = t.segment.last ? start.dtype : 0;
    load_column(gradient, start, c.states);
    load_rates(rates, A, c, t);

    float total_step = 0;
    for (int index = t.runs - 1; index >= 0; index--) {
        const pending_load dt_load = request(tiles[DT], dt, ACT, share_of(c.dt, t, index));
        fetch_gradient(tiles[D_OUT], out, c.out, t, index);
        fetch_activation(tiles[Z], z, c.z, t, index);
        fetch_projections(rows, B, C, c, own, index);
        commit_load(tiles[DT], dt_load, ACT);
        local_barrier();
        const run step = own_steps(tiles[DT], c, bias, tokens_in(t, index));
        const run d_y = through_gate(tiles, c);
        total_step += sum_of(step);
        ROLLED (n, c.states) {
            const run read = read_line(rows + n * PROJECTION_PITCH + RUN);
            const float rate = rates[CELL(n)];
            float g = gradient[CELL(n)];
            UNROLLED (back, RUN) {
                const int i = RUN - 1 - back;
                g = fma(d_y.at[i], read.at[i], g) * power_of_two(step.at[i] * rate);
            }
            gradient[CELL(n)] = g;
        }
        local_barrier();
    }
    store_summary(workspace, boundary_after(c.segments, t.segment) - 1, c, t, gradient, rates,
                  total_step);
    local_barrier();
}

// A run as the loop over the state sees it.
typedef struct {
    run step;
    run input; // step x
    run d_y;
    run y; // this and the rest are sums over the state
    run d_input;
    run d_step; // through the decay, over ln(2)
} tokens_back;

// Recomputes one element through the run, and leaves this item's d_C in `line`.
INLINE void element_forth(tokens_back *r, const local float *row, float rate, float h, run *decay,
                          run *before, local float *line) {
    const run b = read_line(row);
    const run read = read_line(row + RUN);
    run d_c;
    UNROLLED (i, RUN) {
        decay->at[i] = power_of_two(r->step.at[i] * rate);
        before->at[i] = h;
        h = fma(decay->at[i], h, r->input.at[i] * b.at[i]);
        r->y.at[i] = fma(h, read.at[i], r->y.at[i]);
        d_c.at[i] = r->d_y.at[i] * h;
    }
    write_line(line, d_c);
}

// Takes one element back through the run. It leaves this item's d_B in `line`, and returns its d_A.
INLINE float element_back(tokens_back *r, const local float *row, float rate, run decay, run before,
                          local float *gradient, local float *line) {
    const run b = read_line(row);
    const run read = read_line(row + RUN);
    float g = *gradient;
    float d_rate = 0;
    run d_b;
    UNROLLED (back, RUN) {
        const int i = RUN - 1 - back;
        g = fma(r->d_y.at[i], read.at[i], g);
        r->d_input.at[i] = fma(g, b.at[i], r->d_input.at[i]);
        d_b.at[i] = g * r->input.at[i];
        g *= decay.at[i];
        const float d_log_decay = g * before.at[i];
        r->d_step.at[i] = fma(d_log_decay, rate, r->d_step.at[i]);
        d_rate = fma(d_log_decay, r->step.at[i], d_rate);
    }
    *gradient = g;
    write_line(line, d_b);
    return d_rate;
}

// Item i sums element i of the lines, which is one token of d_B or d_C for state n.
INLINE void store_projection(global float *workspace, const local float *lines, scan_call c,
                             task own, int index, int n) {
    const int token = OWN & (RUN - 1);
    if (c.projections < 0 || OWN >= 2 * RUN || token >= tokens_in(own.work, index))
        return;
    float sums[2] = {0, 0};
    STEPPED (pair, RUN_CHANNELS / 2)
        UNROLLED (i, 2)
            sums[i] += lines[(2 * pair + i) * PROJECTION_PITCH + OWN];
    const long row = (long)(2 * own.slice + (OWN >= RUN)) * c.states + n;
    workspace[c.projections + row * c.tokens + own.work.segment.tokens.number + index * RUN +
              token] = sums[0] + sums[1];
}

// Returns the derivative of softplus from its value, as 1 - exp(-value).
INLINE float softplus_slope(float value) {
    const float series = value * fma(value, fma(value, 1.0f / 6, -0.5f), 1.0f);
    return value < 1.0f / 32 ? series : 1 - exponential(-value);
}

SCAN_KERNEL void scan_backward(SCAN_PARAMETERS) {
    UNIFORM(scan_call, c, given);
    local float tiles[TILES][TILE_FLOATS] ROWS; // the inputs, and then their gradients
    local float rows[PROJECTION_FLOATS] ROWS;
    local float lines[RUN_CHANNELS * PROJECTION_PITCH] ROWS;
    local float rates[COLUMN_FLOATS];
    local float state[COLUMN_FLOATS];
    local float gradient[COLUMN_FLOATS];
    local float d_rates[COLUMN_FLOATS];

    UNIFORM(task, own, find_task(c, workspace, first_group));
    UNIFORM(group_task, t, own.work);
    const float skip = load_parameter(D, c.D, t);
    const float bias = load_parameter(dt_bias, c.dt_bias, t);
    states_view start = in_array(workspace, c.boundaries,
                                 2 * boundary_after(c.segments, t.segment) * c.states, c, t);
    if (t.segment.last)
        start = in_state(state_out, c.state_out, SLOTS_OUT, c.segments.sequences.slots_out, t);
    start.dtype = t.segment.exists ? start.dtype : 0;
    load_column(gradient, start, c.states);
    load_rates(rates, A, c, t);
    ROLLED (n, c.states)
        d_rates[CELL(n)] = 0;

    float d_skip = 0;
    float d_bias = 0;
    for (int index = t.segment.exists ? t.runs - 1 : -1; index >= 0; index--) {
        const int tokens = tokens_in(t, index);
        const pending_load x_load = request(tiles[X], x, ACT, share_of(c.x, t, index));
        const pending_load dt_load = request(tiles[DT], dt, ACT, share_of(c.dt, t, index));
        fetch_gradient(tiles[D_OUT], out, c.out, t, index);
        commit_load(tiles[X], x_load, ACT);
        commit_load(tiles[DT], dt_load, ACT);
        fetch_activation(tiles[Z], z, c.z, t, index);
        fetch_projections(rows, B, C, c, own, index);
        states_view first =
            in_array(saved, c.checkpoints, checkpoint_of(t, index) * c.states, c, t);
        if (!index && t.segment.first)
            first = in_state(state_in, c.state_in, SLOTS_IN, c.segments.sequences.slots_in, t);
        load_column(state, first, c.states);
        local_barrier();

        tokens_back r;
        r.step = own_steps(tiles[DT], c, bias, tokens);
        r.d_y = through_gate(tiles, c);
        r.input = own_run(tiles[X]);
        UNROLLED (i, RUN) {
            r.y.at[i] = skip * r.input.at[i];
            r.input.at[i] *= r.step.at[i];
            r.d_input.at[i] = 0;
            r.d_step.at[i] = 0;
        }
        for (int n = 0; n < c.states; n++) {
            const local float *row = rows + n * PROJECTION_PITCH;
            local float *line = lines + OWN * PROJECTION_PITCH;
            run decay;
            run before;
            element_forth(&r, row, rates[CELL(n)], state[CELL(n)], &decay, &before, line + RUN);
            d_rates[CELL(n)] +=
                element_back(&r, row, rates[CELL(n)], decay, before, gradient + CELL(n), line);
            local_barrier();
            store_projection(workspace, lines, c, own, index, n);
            local_barrier();
        }

        const run own_x = own_run(tiles[X]);
        float run_skip = 0;
        UNROLLED (i, RUN) {
            const float d_step = fma(r.d_input.at[i], own_x.at[i], LN_2 * r.d_step.at[i]);
            const float slope = c.softplus ? softplus_slope(r.step.at[i]) : 1.0f;
            run_skip = fma(r.d_y.at[i], own_x.at[i], run_skip);
            r.d_step.at[i] = i < tokens ? d_step * slope : 0.0f;
            r.d_input.at[i] = fma(r.d_input.at[i], r.step.at[i], skip * r.d_y.at[i]);
        }
        d_skip += run_skip;
        d_bias += sum_of(r.d_step);
        emit(tiles[X], r.d_input, X, workspace, c, t, index);
        emit(tiles[DT], r.d_step, DT, workspace, c, t, index);
        if (c.d_z.dtype) {
            const run gate = own_run(tiles[Z]);
            UNROLLED (i, RUN)
                r.y.at[i] *= gate.at[i];
            emit(tiles[Z], r.y, Z, workspace, c, t, index);
        }
        local_barrier();
        if (c.last_slab) {
            flush(d_x, c.d_x, t, index, tiles[X]);
            flush(d_dt, c.d_dt, t, index, tiles[DT]);
            flush(d_z, c.d_z, t, index, tiles[Z]);
        }
        local_barrier();
    }

    if (t.segment.exists && t.segment.first)
        store_column(in_state(d_state_in, c.d_state_in, SLOTS_IN, c.segments.sequences.slots_in, t),
                     gradient, c.states);
    const states_view partial = in_array(workspace, c.parameters, t.id * SCAN_PARTIAL_ROWS, c, t);
    store_column(partial, d_rates, c.states);
    if (partial.dtype) {
        global float *scalars = workspace + partial.at + SCAN_SLAB * partial.step;
        scalars[0] = d_skip;
        scalars[partial.step] = d_bias + (c.first_slab ? 0.0f : scalars[partial.step]);
    }
    local_barrier();
}
