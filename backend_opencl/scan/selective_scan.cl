// What both passes of the selective scan share.
//
// A work-group owns RUN_CHANNELS channels of one group over one segment, with a channel to each
// item. It holds a run of tokens in registers, and takes the state's elements through the run one
// after another. Between runs they wait in columns of local memory, [SCAN_SLAB][RUN_CHANNELS].
#include "backend_opencl/scan/run_tiles.cl"

#define SCAN_PARAMETERS                                                                            \
    const scan_call given, const global void *x, const global void *dt, const global void *z,      \
        global void *A, const global void *B, const global void *C, const global void *D,          \
        const global void *dt_bias, global void *state_in, global void *out,                       \
        global void *state_out, global void *d_x, global void *d_dt, global void *d_z,             \
        global void *d_state_in, SLOT_PARAMETERS, global float *workspace, global float *saved,    \
        long first_group

#define COLUMN_FLOATS (SCAN_SLAB * RUN_CHANNELS)
#define CELL(n) ((n) * RUN_CHANNELS + OWN)

// Row n has a run of B and then one of C.
#define PROJECTION_PITCH (2 * RUN + 4)
#define PROJECTION_FLOATS (SCAN_SLAB * PROJECTION_PITCH)

typedef struct {
    group_task work;
    int slice;
    int group;
} task;

INLINE task find_task(scan_call c, const global void *workspace, long first_group) {
    long id = first_group + (long)get_group_id(0);
    task t;
    long group = take_digit(&id, c.slices);
    t.slice = (int)group;
    const int within = (int)take_digit(&group, c.group_slices) * RUN_CHANNELS;
    t.group = (int)group;
    t.work = make_group_task(c.segments, workspace, id, t.group * c.group_channels + within,
                             c.group_channels - within);
    return t;
}

// This item's elements of the state, in A or in a pool.
typedef struct {
    global void *data;
    long at;
    long step;
    int dtype; // if 0, they load as zeros and are not stored
} states_view;

INLINE states_view in_state(global void *data, layout pool, slot_list slots, layout slots_layout,
                            group_task t) {
    const state_view row =
        in_pool(data, pool, slots, slots_layout, t.segment.sequence, t.channel + OWN);
    const states_view view = {data, row.at, pool.strides[2], OWN < t.channels ? row.dtype : 0};
    return view;
}

// Returns the same from row `row` of an array [rows][channels] that starts at `array`.
INLINE states_view in_array(global float *data, long array, long row, scan_call c, group_task t) {
    const states_view view = {data, array + row * c.channels + t.channel + OWN, c.channels,
                              OWN < t.channels ? F32 : 0};
    return view;
}

INLINE void load_column(local float *column, states_view from, int states) {
    int n = 0;
    for (; from.dtype == F32 && n + 4 <= states; n += 4) {
        float four[4];
        UNROLLED (i, 4)
            four[i] = load_float(from.data, F32, from.at + (n + i) * from.step);
        UNROLLED (i, 4)
            column[CELL(n + i)] = four[i];
    }
    for (; n < states; n++)
        column[CELL(n)] =
            from.dtype ? load_float(from.data, from.dtype, from.at + n * from.step) : 0.0f;
}

INLINE void store_column(states_view to, const local float *column, int states) {
    ROLLED (n, to.dtype ? states : 0)
        store_float(to.data, to.dtype, to.at + n * to.step, column[CELL(n)]);
}

// Loads A times log2(e).
INLINE void load_rates(local float *rates, global void *A, scan_call c, group_task t) {
    const states_view from = {A, position(c.A, t.channel + OWN, 0, 0), c.A.strides[1],
                              OWN < t.channels ? c.A.dtype : 0};
    load_column(rates, from, c.states);
    ROLLED (n, c.states)
        rates[CELL(n)] = finite_decay(rates[CELL(n)] * LOG2_E);
}

// Stores a column as a segment's summary, with the factors by which the segment's steps decay it.
INLINE void store_summary(global float *workspace, long boundary, scan_call c, group_task t,
                          const local float *column, const local float *rates, float total_step) {
    const states_view to = in_array(workspace, c.boundaries, 2 * boundary * c.states, c, t);
    ROLLED (n, to.dtype ? c.states : 0) {
        workspace[to.at + n * to.step] = column[CELL(n)];
        workspace[to.at + (c.states + n) * to.step] = power_of_two(total_step * rates[CELL(n)]);
    }
}

// Loads `turns` elements of B and of C into their rows. The items go along time.
INLINE void fetch_states(local float *rows, const global void *B, const global void *C, scan_call c,
                         task t, int index, int turns) {
    const int apart = RUN_CHANNELS / RUN;
    const int token = OWN & (RUN - 1);
    const int first = (uint)OWN / RUN;
    const int states = token < tokens_in(t.work, index) ? c.states : 0;
    const span tokens = t.work.segment.tokens;
    const long b_at = position(c.B, tokens.row, tokens.begin + index * RUN + token, t.group);
    const long c_at = position(c.C, tokens.row, tokens.begin + index * RUN + token, t.group);
    uint bits[SCAN_SLAB * RUN / RUN_CHANNELS][2];
    UNROLLED (i, turns) {
        const int n = first + i * apart;
        bits[i][0] = n < states ? load_bits(B, ACT, b_at + n * c.B.strides[3]) : 0;
        bits[i][1] = n < states ? load_bits(C, ACT, c_at + n * c.C.strides[3]) : 0;
    }
    UNROLLED (i, turns) {
        local float *cell = rows + (first + i * apart) * PROJECTION_PITCH + token;
        cell[0] = bits_to_float(bits[i][0], ACT);
        cell[RUN] = bits_to_float(bits[i][1], ACT);
    }
}

INLINE void fetch_projections(local float *rows, const global void *B, const global void *C,
                              scan_call c, task t, int index) {
    if (c.states <= RUN_CHANNELS / RUN)
        fetch_states(rows, B, C, c, t, index, 1);
    else
        fetch_states(rows, B, C, c, t, index, SCAN_SLAB * RUN / RUN_CHANNELS);
}

// Turns dt into step sizes. Past the end of the sequence they are 0, which leaves the state
// unchanged.
INLINE run own_steps(const local float *tile, scan_call c, float bias, int tokens) {
    run step = own_run(tile);
    UNROLLED (i, RUN)
        step.at[i] += bias;
    if (c.softplus) {
        UNROLLED (i, RUN)
            step.at[i] = softplus(step.at[i]);
    }
    UNROLLED (i, RUN)
        step.at[i] = i < tokens ? step.at[i] : 0.0f;
    return step;
}

INLINE float sum_of(run r) {
    float sum = 0;
    UNROLLED (i, RUN)
        sum += r.at[i];
    return sum;
}

// Puts an output into this item's line of a tile. With several slabs it adds the earlier slabs'
// share, and unless this is the last, stores the sum for the next.
INLINE void emit(local float *tile, run r, int output, global float *workspace, scan_call c,
                 group_task t, int index) {
    local float *line = tile + OWN * LINE_PITCH;
    write_line(line, r);
    if (c.first_slab && c.last_slab)
        return;
    const states_view slab_sums = in_array(
        workspace, c.slab_sums, output * c.tokens + t.segment.tokens.number + index * RUN, c, t);
    const int tokens = slab_sums.dtype ? tokens_in(t, index) : 0;
    STEPPED (i, RUN)
        line[i] +=
            i < tokens && !c.first_slab ? workspace[slab_sums.at + i * slab_sums.step] : 0.0f;
    STEPPED (i, RUN)
        if (i < tokens && !c.last_slab)
            workspace[slab_sums.at + i * slab_sums.step] = line[i];
}
