// The selective scan's backward pass. A warp takes its runs from the last to the first. For each
// element of the state it recomputes the run from its checkpoint, in registers, and then goes back
// through it with g, the gradient of h:
//
//     g += d_y C;   d_input += g B;   d_B = g input;   d_C = d_y h
//     g *= decay;   d_step += g h_before A;   d_A += g h_before step
//
// d_B and d_C are sums over channels. A butterfly leaves each lane with one of the run's 32 values,
// and common/partial_sums.cu adds those up over the warps. Each tensor and checkpoint is read once,
// and each gradient is written once.
#include "backend_cuda/primitives/lanes.cuh"
#include "backend_cuda/scan/selective_scan_runs.cuh"

namespace {

enum { GRADIENT = STATE + 1, D_RATE, COLUMNS };
using Row = StateRow<COLUMNS>;

template <class T, bool GATED, bool SKEWS>
using Inputs = Source<T, 1 + SCAN_Z + GATED, SKEWS>;

// Reads a run that has arrived, and starts loading the run before it.
template <class T, bool GATED, bool SKEWS>
DEVICE void take_run(const scan_call &c, Inputs<T, GATED, SKEWS> &source, Row *rows, int run,
                     uint32_t &element, Run &d_out, Run &x, Run &dt, Run &z) {
    source.wait(c, run);
    read_gradient(c.inputs[0], source.tiles[0], d_out);
    source.read(c, 1 + SCAN_X, x);
    source.read(c, 1 + SCAN_DT, dt);
    if constexpr (GATED)
        source.read(c, 1 + SCAN_Z, z);
    source.projections.distribute(c, rows, element);
    if (run)
        element = source.request(c, run - 1);
}

// A run as the loop over the state sees it.
struct Tokens {
    Run step;
    Run input; // step x
    Run d_y;
    Run y; // this and the rest are sums over the state
    Run d_input;
    Run d_step; // through the decay, over ln(2)
};

// Takes one element of the state back through a run, and returns this lane's element of (d_B, d_C).
template <bool GATED>
DEVICE float element_back(Row &row, Tokens &run) {
    const float rate = row.of[RATE][lane_index()];
    const float first = row.of[STATE][lane_index()];
    Run b;
    Run read;
    Run decay;
    Run h;
    read_projection(row.projections[0], b);
    UNROLLED (t, RUN) {
        decay[t] = power_of_two(run.step[t] * rate);
        h[t] = fmaf(decay[t], t ? h[t - 1] : first, run.input[t] * b[t]);
    }

    float g = row.of[GRADIENT][lane_index()];
    float d_rate = 0;
    Run d_b;
    Run d_c;
    read_projection(row.projections[1], read);
    UNROLLED (back, RUN) {
        const int t = RUN - 1 - back;
        g = fmaf(run.d_y[t], read[t], g);
        if constexpr (GATED)
            run.y[t] = fmaf(h[t], read[t], run.y[t]);
        run.d_input[t] = fmaf(g, b[t], run.d_input[t]);
        d_b[t] = g * run.input[t];
        d_c[t] = run.d_y[t] * h[t];
        g *= decay[t];
        const float d_log_decay = g * (t ? h[t - 1] : first);
        run.d_step[t] = fmaf(d_log_decay, rate, run.d_step[t]);
        d_rate = fmaf(d_log_decay, run.step[t], d_rate);
    }
    row.of[GRADIENT][lane_index()] = g;
    row.of[D_RATE][lane_index()] += d_rate;
    return sum_across_lanes<WARP>(d_b, d_c);
}

// Turns d_out into d_y, and z into the factor that takes y to d_z.
DEVICE void through_gate(Run &d_out, Run &z) {
    UNROLLED (t, RUN) {
        const float open = sigmoid(z[t]);
        const float d_open = d_out[t] * open;
        d_out[t] = d_open * z[t];
        z[t] = fmaf(d_out[t], 1 - open, d_open);
    }
}

DEVICE void load_gradient(const scan_call &c, const ScanTask &task, Row *rows, bool from_boundary) {
    if (task.segment.last)
        load_state(c, task, rows, GRADIENT, c.d_state_out);
    else
        fetch_column(c, task, rows, GRADIENT, c.boundaries,
                     2 * task.segment.boundary(c.split) * c.states, from_boundary);
}

// The backward split reduction: finds the gradient that a segment's own tokens send to the boundary
// before it.
template <class T, bool SKEWS>
__global__ void __launch_bounds__(WARP, SCAN_WARPS)
    scan_reduce_kernel(const __grid_constant__ scan_call c) {
    __shared__ Inputs<T, true, SKEWS> source;
    extern __shared__ Row rows[];
    share(source.task, ScanTask::find(c));
    const ScanTask &task = source.task;
    if (!task.segment.exists || task.segment.first)
        return;

    const int runs = task.runs;
    source.open(c);
    uint32_t element = source.request(c, runs - 1);
    const float bias = load_parameter(c.dt_bias, task.channel + lane_index(), task.lane_exists());
    load_gradient(c, task, rows, false);
    load_rates(c, task, rows);

    float total_step = 0;
    for (int run = runs - 1; run >= 0; run--) {
        Run d_y;
        Run step;
        Run z;
        Run x;
        take_run<T, true, SKEWS>(c, source, rows, run, element, d_y, x, step, z);
        make_steps(c, bias, task.tokens(run), step);
        total_step += sum_of(step);
        if (c.inputs[1 + SCAN_Z].data)
            through_gate(d_y, z);
        for_each_state(c, [&](int n) {
            const float rate = rows[n].of[RATE][lane_index()];
            float g = rows[n].of[GRADIENT][lane_index()];
            Run read;
            read_projection(rows[n].projections[1], read);
            UNROLLED (back, RUN) {
                const int t = RUN - 1 - back;
                g = fmaf(d_y[t], read[t], g) * power_of_two(step[t] * rate);
            }
            rows[n].of[GRADIENT][lane_index()] = g;
        });
    }
    store_summary(c, task, rows, GRADIENT, task.segment.boundary(c.split) - 1, total_step);
}

// Starts loading the state before a run.
DEVICE void request_checkpoint(const scan_call &c, const ScanTask &task, Row *rows, int run) {
    if (run == 0 && task.segment.first)
        load_state(c, task, rows, STATE, c.state_in);
    else
        fetch_column(c, task, rows, STATE, c.checkpoints, task.checkpoint(run) * c.states);
}

template <bool GATED>
DEVICE void elements_back(const scan_call &c, const ScanTask &task, int index, Row *rows,
                          Tokens &run) {
    const int own = lane_index() % RUN;
    const int64_t first_row = int64_t(2 * task.slice + lane_index() / RUN) * c.states;
    float *partial =
        c.projections + first_row * c.tokens + task.segment.number + int64_t(index) * RUN + own;
    const bool keeps = c.projections && own < task.tokens(index);
#pragma unroll 1
    for (Row *row = rows; row < rows + c.states; row++, partial += c.tokens)
        store_if<4>(keeps, reinterpret_cast<char *>(partial),
                    __float_as_uint(element_back<GATED>(*row, run)));
    __syncwarp();
}

DEVICE void store_parameters(const scan_call &c, const ScanTask &task, const Row *rows,
                             float d_skip, float d_bias) {
    if (!task.lane_exists())
        return;
    for (int n = 0; n < c.states; n++)
        *task.in_row(c, c.parameters, task.id * PARTIAL_ROWS + n) =
            rows[n].of[D_RATE][lane_index()];
    *task.in_row(c, c.parameters, task.id * PARTIAL_ROWS + PARTIAL_D) = d_skip;
    float *bias = task.in_row(c, c.parameters, task.id * PARTIAL_ROWS + PARTIAL_BIAS);
    *bias = d_bias + (c.first_slab ? 0 : *bias);
}

template <class T, bool GATED, bool SKEWS>
__global__ void __launch_bounds__(WARP, GATED ? SCAN_GATED_BACKWARD_WARPS : SCAN_WARPS)
    scan_backward_kernel(const __grid_constant__ scan_call c) {
    __shared__ Inputs<T, GATED, SKEWS> source;
    __shared__ Sink<SCAN_Z + GATED> sink;
    extern __shared__ Row rows[];

    share(source.task, ScanTask::find(c));
    const ScanTask &task = source.task;
    for (int n = 0; n < c.states; n++)
        rows[n].of[D_RATE][lane_index()] = 0;
    if (!task.segment.exists) {
        if (task.id < c.split.ids)
            store_parameters(c, task, rows, 0, 0);
        return;
    }
    const int runs = task.runs;
    uint32_t element = 0;
    source.open(c);
    sink.open(c, task);
    if (runs) {
        element = source.request(c, runs - 1);
        request_checkpoint(c, task, rows, runs - 1);
    }
    const float skip = load_parameter(c.D, task.channel + lane_index(), task.lane_exists());
    const float bias = load_parameter(c.dt_bias, task.channel + lane_index(), task.lane_exists());
    load_gradient(c, task, rows, true);
    load_rates(c, task, rows);

    float d_skip = 0;
    float d_bias = 0;
    for (int index = runs - 1; index >= 0; index--) {
        Tokens run;
        Run x;
        Run z;
        take_run<T, GATED, SKEWS>(c, source, rows, index, element, run.d_y, x, run.step, z);
        make_steps(c, bias, task.tokens(index), run.step);
        if constexpr (GATED)
            through_gate(run.d_y, z);
        UNROLLED (t, RUN) {
            run.input[t] = run.step[t] * x[t];
            run.y[t] = skip * x[t];
            run.d_input[t] = 0;
            run.d_step[t] = 0;
        }
        elements_back<GATED>(c, task, index, rows, run);
        if (index)
            request_checkpoint(c, task, rows, index - 1);

        Run d_x;
        Run d_dt;
        float run_skip = 0;
        UNROLLED (t, RUN) {
            run_skip = fmaf(run.d_y[t], x[t], run_skip);
            d_x[t] = fmaf(run.d_input[t], run.step[t], skip * run.d_y[t]);
            d_dt[t] = fmaf(run.d_input[t], x[t], LN_2 * run.d_step[t]);
        }
        through_steps(c, run.step, task.tokens(index), d_dt);
        d_skip += run_skip;
        d_bias += sum_of(d_dt);
        sink.emit(c, task, index, SCAN_X, d_x);
        sink.emit(c, task, index, SCAN_DT, d_dt);
        if constexpr (GATED) {
            UNROLLED (t, RUN)
                z[t] *= run.y[t];
            sink.emit(c, task, index, SCAN_Z, z);
        }
    }

    wait_all_copies();
    if (task.segment.first)
        store_state(c, task, rows, GRADIENT, c.d_state_in);
    store_parameters(c, task, rows, d_skip, d_bias);
}

} // namespace

cudaError_t launch_scan_backward(const scan_call *c, bool reduces, cudaStream_t stream) {
    const auto kernel = with_source(*c, [&](auto type, auto skews) {
        using T = decltype(type);
        const auto scan = c->inputs[1 + SCAN_Z].data ? scan_backward_kernel<T, true, skews>
                                                     : scan_backward_kernel<T, false, skews>;
        return reduces ? scan_reduce_kernel<T, skews> : scan;
    });
    return launch(kernel, grid_of(c->split.ids * c->slices), WARP, c->states * int(sizeof(Row)),
                  stream, *c);
}
