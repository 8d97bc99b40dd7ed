// The selective scan with one state element, on short sequences that lie along time, as in VMamba's
// later stages.
//
// Their rows start anywhere in a sector, so going a run at a time would read most sectors twice.
// Here a tile holds whole rows instead. A warp owns 32 channels of one sequence and takes a few in
// each turn, with `row_lanes` lanes to a channel and one run to a lane. Every run is an affine map
// h -> decay h + added, and a scan across the lanes gives each run its first state. Each tensor is
// read or written once, and the backward pass needs no checkpoints.
#include "backend_cuda/scan/selective_scan.cuh"

namespace {

struct Affine {
    float decay = 1;
    float added = 0;

    DEVICE void then(float next_decay, float next_added) {
        added = fmaf(next_decay, added, next_added);
        decay *= next_decay;
    }
};

// Returns the value that reaches this lane's run, when `first` enters the row's first run, or with
// BACK its last.
template <bool BACK>
DEVICE float scan_across_lanes(Affine own, float first, int row_lanes) {
    const auto neighbour = [&](float value, int distance) {
        return BACK ? __shfl_down_sync(ALL_LANES, value, distance)
                    : __shfl_up_sync(ALL_LANES, value, distance);
    };
    const int place = (BACK ? ~lane_index() : lane_index()) & (row_lanes - 1);
    if (place == 0)
        own.added = fmaf(own.decay, first, own.added);
    for (int distance = 1; distance < row_lanes; distance *= 2) {
        Affine earlier = {neighbour(own.decay, distance), neighbour(own.added, distance)};
        earlier.then(own.decay, own.added);
        if (place >= distance)
            own = earlier;
    }
    const float entering = neighbour(own.added, 1);
    return place ? entering : first;
}

// Each lane keeps the values of the channel with its own index, until that channel's turn comes.
struct Channel {
    float rate;
    float skip;
    float bias;
    float state;
    float d_state;

    DEVICE Channel from_lane(int lane) const {
        const auto get = [&](float value) { return __shfl_sync(ALL_LANES, value, lane); };
        return {get(rate), get(skip), get(bias), get(state), get(d_state)};
    }
};

// A task and its tiles, in shared memory.
template <class T, int COUNT>
struct Turns {
    RunTile inputs[COUNT];
    RunTile lines[2]; // B and C
    ScanTask task;

    DEVICE static int place(const scan_call &c) {
        return lane_index() & (c.row_lanes - 1);
    }

    // Returns the channel, among the task's, that this lane works on in the turn that starts at
    // `first`.
    DEVICE static int own(const scan_call &c, int first) {
        return first + (lane_index() >> (__ffs(c.row_lanes) - 1));
    }

    DEVICE static int at_a_turn(const scan_call &c) {
        return WARP >> (__ffs(c.row_lanes) - 1);
    }

    DEVICE static int tokens(const scan_call &c) {
        return min(max(int(c.sequences.time) - place(c) * RUN, 0), RUN);
    }

    DEVICE Place turn(const scan_call &c, int first) const {
        return {task.id, 0, task.channel + first, int(c.sequences.time),
                min(task.channels - first, at_a_turn(c))};
    }

    DEVICE char *in_pool(const view &pool, const index_view &slots, int channel) const {
        const int64_t row = pool_row(pool, slots, task.id);
        return row >= 0 && channel < task.channels
                   ? element_at(pool, row, task.channel + channel, 0)
                   : nullptr;
    }

    // Starts loading B, C and the first turn.
    DEVICE Channel open(const scan_call &c) {
        fetch_any(c.inputs, inputs, COUNT, turn(c, 0));
        fetch_any(c.lines, lines, 2, {task.id, 0, task.group, int(c.sequences.time), at_a_turn(c)});
        const char *state = in_pool(c.state_in, c.sequences.slots_in, lane_index());
        const char *d_state = in_pool(c.d_state_out, c.sequences.slots_out, lane_index());
        const auto request = [&](const view &v) {
            return request_if(task.lane_exists(), element_at(v, task.channel + lane_index(), 0, 0),
                              v.dtype);
        };
        const PendingLoad all[] = {request(c.A), request(c.D), request(c.dt_bias),
                                   request_if(state, state, c.state_in.dtype),
                                   request_if(d_state, d_state, c.d_state_out.dtype)};
        return {finite_decay(all[0].value(c.A.dtype) * LOG2_E), all[1].value(c.D.dtype),
                all[2].value(c.dt_bias.dtype), all[3].value(c.state_in.dtype),
                all[4].value(c.d_state_out.dtype)};
    }

    // Reads x and dt, which are the last two inputs, and starts loading the next turn.
    DEVICE void take(const scan_call &c, int first, Run &x, Run &dt) {
        read_line<T>(inputs[COUNT - 2], x);
        read_line<T>(inputs[COUNT - 1], dt);
        __syncwarp();
        if (first + at_a_turn(c) < task.channels)
            fetch_any(c.inputs, inputs, COUNT, turn(c, first + at_a_turn(c)));
    }
};

// Fills in the decays and the states after each token, and returns the state before the run.
DEVICE float scan_line(const scan_call &c, const Channel &channel, const Run &x, const Run &step,
                       const Run &b, Run &decay, Run &h) {
    Affine run;
    UNROLLED (t, RUN) {
        decay[t] = power_of_two(step[t] * channel.rate);
        h[t] = step[t] * x[t] * b[t];
        run.then(decay[t], h[t]);
    }
    const float first = scan_across_lanes<false>(run, channel.state, c.row_lanes);
    UNROLLED (t, RUN)
        h[t] = fmaf(decay[t], t ? h[t - 1] : first, h[t]);
    return first;
}

template <class T>
__global__ void __launch_bounds__(WARP, 16)
    short_forward_kernel(const __grid_constant__ scan_call c) {
    __shared__ Turns<T, 2> rows;
    __shared__ RunTile out;
    share(rows.task, ScanTask::find(c));
    if (rows.task.id >= c.split.ids)
        return;
    const Channel kept = rows.open(c);
    for (int first = 0; first < rows.task.channels; first += rows.at_a_turn(c)) {
        const Channel channel = kept.from_lane(rows.own(c, first));
        Run x;
        Run step;
        Run line;
        Run decay;
        Run h;
        wait_all_copies();
        rows.take(c, first, x, step);
        make_steps(c, channel.bias, rows.tokens(c), step);
        read_line<T>(rows.lines[0], line);
        scan_line(c, channel, x, step, line, decay, h);
        read_line<T>(rows.lines[1], line);
        UNROLLED (t, RUN)
            x[t] = fmaf(h[t], line[t], channel.skip * x[t]);
        write_run(c.outputs[0], out, x);
        __syncwarp();
        flush_any(c.outputs, &out, 1, rows.turn(c, first));
        if (c.state_out.data && rows.place(c) == c.row_lanes - 1)
            if (char *to = rows.in_pool(c.state_out, c.sequences.slots_out, rows.own(c, first)))
                store_float(to, c.state_out.dtype, h[RUN - 1]);
    }
}

// Adds up the gradients of a channel's A, D and dt_bias over its lanes.
DEVICE void store_parameters(const scan_call &c, const ScanTask &task, int channel,
                             float (&sums)[3]) {
    for (int distance = 1; distance < c.row_lanes; distance *= 2)
        UNROLLED (i, 3)
            sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    const int place = lane_index() & (c.row_lanes - 1);
    const int row = place == 0 ? 0 : place == 1 ? PARTIAL_D : PARTIAL_BIAS;
    if (place < 3 && channel < task.channels)
        c.parameters[(task.id * PARTIAL_ROWS + row) * c.channels + task.channel + channel] =
            place == 0   ? sums[0]
            : place == 1 ? sums[1]
                         : sums[2];
}

// Adds up the gradient of B or C over the warp's channels, and stores it along time.
DEVICE void store_projection(const scan_call &c, const ScanTask &task, int which, Run &sums,
                             RunTile &tile) {
    for (int distance = c.row_lanes; distance < WARP; distance *= 2)
        UNROLLED (t, RUN)
            sums[t] += __shfl_xor_sync(ALL_LANES, sums[t], distance);
    auto *line = reinterpret_cast<float *>(tile.bytes);
    __syncwarp();
    UNROLLED (t, RUN)
        line[lane_index() * RUN + t] = sums[t];
    __syncwarp();
    float *to = c.projections + (2 * task.slice + which) * c.tokens + task.segment.number;
    for (int t = lane_index(); t < c.sequences.time; t += WARP)
        to[t] = line[t];
}

template <class T>
__global__ void __launch_bounds__(WARP, SCAN_WARPS)
    short_backward_kernel(const __grid_constant__ scan_call c) {
    __shared__ Turns<T, 3> rows;
    __shared__ RunTile outputs[2];
    share(rows.task, ScanTask::find(c));
    if (rows.task.id >= c.split.ids)
        return;
    const Channel kept = rows.open(c);
    Run d_b = {};
    Run d_c = {};
    for (int first = 0; first < rows.task.channels; first += rows.at_a_turn(c)) {
        const int own = rows.own(c, first);
        const Channel channel = kept.from_lane(own);
        Run d_y;
        Run x;
        Run step;
        Run line;
        Run decay;
        Run h;
        wait_all_copies();
        read_gradient(c.inputs[0], rows.inputs[0], d_y);
        rows.take(c, first, x, step);
        make_steps(c, channel.bias, rows.tokens(c), step);
        read_line<T>(rows.lines[0], line);
        const float before = scan_line(c, channel, x, step, line, decay, h);

        // Scan backwards for the gradient of each state, which overwrites the decays. That of each
        // log decay overwrites the states.
        Affine back;
        read_line<T>(rows.lines[1], line);
        UNROLLED (i, RUN) {
            const int t = RUN - 1 - i;
            line[t] *= d_y[t];
            back.then(decay[t], decay[t] * line[t]);
        }
        float g = scan_across_lanes<true>(back, channel.d_state, c.row_lanes);
        Run &d_h = decay;
        Run &d_log_decay = h;
        UNROLLED (i, RUN) {
            const int t = RUN - 1 - i;
            const float at_token = g + line[t];
            g = at_token * decay[t];
            d_c[t] = fmaf(d_y[t], h[t], d_c[t]);
            d_h[t] = at_token;
            d_log_decay[t] = g * (t ? h[t - 1] : before);
        }
        if (c.d_state_in.data && rows.place(c) == 0)
            if (char *to = rows.in_pool(c.d_state_in, c.sequences.slots_in, own))
                store_float(to, c.d_state_in.dtype, g);

        float sums[3] = {};
        Run &d_x = d_y;
        Run &d_dt = x;
        read_line<T>(rows.lines[0], line);
        UNROLLED (t, RUN) {
            const float d_input = d_h[t] * line[t];
            sums[0] = fmaf(d_log_decay[t], step[t], sums[0]);
            sums[1] = fmaf(d_y[t], x[t], sums[1]);
            d_b[t] = fmaf(d_h[t], step[t] * x[t], d_b[t]);
            d_x[t] = fmaf(d_input, step[t], channel.skip * d_y[t]);
            d_dt[t] = fmaf(d_input, x[t], LN_2 * channel.rate * d_log_decay[t]);
        }
        through_steps(c, step, rows.tokens(c), d_dt);
        sums[2] = sum_of(d_dt);
        write_run(c.outputs[SCAN_X], outputs[SCAN_X], d_x);
        write_run(c.outputs[SCAN_DT], outputs[SCAN_DT], d_dt);
        __syncwarp();
        flush_any(c.outputs, outputs, 2, rows.turn(c, first));
        store_parameters(c, rows.task, own, sums);
    }
    if (c.projections) {
        store_projection(c, rows.task, 0, d_b, outputs[0]);
        store_projection(c, rows.task, 1, d_c, outputs[1]);
    }
}

} // namespace

cudaError_t launch_scan_short(const scan_call *c, bool backward, cudaStream_t stream) {
    const auto kernel = with_float_type(c->B.dtype, [&](auto type) {
        return backward ? short_backward_kernel<decltype(type)>
                        : short_forward_kernel<decltype(type)>;
    });
    return launch(kernel, grid_of(c->split.ids * c->slices), WARP, 0, stream, *c);
}
