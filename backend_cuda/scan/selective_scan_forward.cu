// The selective scan's forward pass (Gu and Dao, arXiv:2312.00752). For each element n of the
// state, and each token of a run:
//
//     h = exp2(step rate[n]) h + step x B[n];   y += h C[n]
//
// That is five instructions and one exponential, and nothing crosses lanes, so from 8 state
// elements up the exponential unit is the limit. x, dt and z are read once, or x and dt twice in a
// split sequence. Training writes one checkpoint for each run.
#include "backend_cuda/scan/selective_scan_runs.cuh"

namespace {

using Row = StateRow<2>;

constexpr int TOGETHER = 4; // elements of the state

// Takes ROWS elements of the state through a run together, which hides each one's latencies.
template <int TOKENS, int ROWS, bool READS>
DEVICE void scan_rows(Row *rows, const Run &step, const Run &input, Run &y) {
    float rate[ROWS];
    float h[ROWS];
    UNROLLED (n, ROWS) {
        rate[n] = rows[n].of[RATE][lane_index()];
        h[n] = rows[n].of[STATE][lane_index()];
    }
    UNROLLED (vec4, TOKENS / 4)
        UNROLLED (n, ROWS) {
            const auto b = reinterpret_cast<const Vec4<float> *>(rows[n].projections[0])[vec4];
            const auto read = reinterpret_cast<const Vec4<float> *>(rows[n].projections[1])[vec4];
            UNROLLED (i, 4) {
                const int t = 4 * vec4 + i;
                h[n] = fmaf(power_of_two(step[t] * rate[n]), h[n], input[t] * b.x[i]);
                if constexpr (READS)
                    y[t] = fmaf(h[n], read.x[i], y[t]);
            }
        }
    UNROLLED (n, ROWS)
        rows[n].of[STATE][lane_index()] = h[n];
}

template <int TOKENS, bool READS>
DEVICE void scan_run(const scan_call &c, Row *rows, const Run &step, const Run &input, Run &y) {
    int n = 0;
#pragma unroll 1
    for (; n + TOGETHER <= c.states; n += TOGETHER)
        scan_rows<TOKENS, TOGETHER, READS>(rows + n, step, input, y);
#pragma unroll 1
    for (; n < c.states; n++)
        scan_rows<TOKENS, 1, READS>(rows + n, step, input, y);
}

// Turns dt into steps and x into what they add to the state, and starts y with the skip.
DEVICE void open_run(const scan_call &c, float bias, float skip, int tokens, Run &step, Run &input,
                     Run &y) {
    make_steps(c, bias, tokens, step);
    UNROLLED (t, RUN) {
        y[t] = skip * input[t];
        input[t] *= step[t];
    }
}

template <int TOKENS>
DEVICE void close_run(const scan_call &c, const Run &gate, Run &y) {
    if (c.inputs[SCAN_Z].data)
        UNROLLED (t, TOKENS)
            y[t] *= gate[t] * sigmoid(gate[t]);
    UNROLLED (t, RUN - TOKENS) // so that nothing is computed for them
        y[TOKENS + t] = 0;
}

DEVICE void store_checkpoint(const scan_call &c, const ScanTask &task, const Row *rows, int run) {
    float *to = task.in_row(c, c.checkpoints, task.checkpoint(run) * c.states);
    for_each_state(c, [&](int n) {
        store_if<4>(task.lane_exists(), reinterpret_cast<char *>(to),
                    __float_as_uint(rows[n].of[STATE][lane_index()]));
        to += c.channels;
    });
}

template <class T, bool SKEWS>
__global__ void __launch_bounds__(WARP, SCAN_WARPS)
    scan_forward_kernel(const __grid_constant__ scan_call c, bool second_pass) {
    __shared__ Source<T, SCAN_TENSORS, SKEWS> source;
    __shared__ Sink<1> sink;
    extern __shared__ Row rows[];

    share(source.task, ScanTask::find(c));
    const ScanTask &task = source.task;
    const Segment &segment = task.segment;
    const bool in_place = c.state_in.data && c.state_in.data == c.state_out.data;
    const bool is_scanned = segment.is_scanned(second_pass, in_place);
    if (!segment.takes_part(second_pass, in_place))
        return;
    const bool emits = is_scanned && c.outputs[0].data;
    const int runs = task.runs;

    source.open(c);
    uint32_t element = runs ? source.request(c, 0) : 0;
    sink.open(c, task);
    const PendingLoad D = request_parameter(c.D, task.channel + lane_index(), task.lane_exists());
    const PendingLoad dt_bias =
        request_parameter(c.dt_bias, task.channel + lane_index(), task.lane_exists());
    if (segment.first)
        load_state(c, task, rows, STATE, c.state_in);
    else
        fetch_column(c, task, rows, STATE, c.boundaries,
                     2 * (segment.boundary(c.split) - 1) * c.states, is_scanned);
    load_rates(c, task, rows);
    const float skip = D.value(c.D.dtype);
    const float bias = dt_bias.value(c.dt_bias.dtype);

    float total_step = 0;
    for (int run = 0; run < runs; run++) {
        const int tokens = task.tokens(run);
        const bool more = run + 1 < runs;
        Run input;
        Run step;
        Run gate;
        Run y;
        source.wait(c, run);
        source.read(c, SCAN_X, input);
        source.read(c, SCAN_DT, step);
        if (c.inputs[SCAN_Z].data)
            source.read(c, SCAN_Z, gate);
        source.projections.distribute(c, rows, element);
        if (more)
            element = source.request(c, run + 1);

        if (emits && tokens <= DECODE_TOKENS) {
            open_run(c, bias, skip, tokens, step, input, y);
            scan_run<DECODE_TOKENS, true>(c, rows, step, input, y);
            close_run<DECODE_TOKENS>(c, gate, y);
        } else {
            open_run(c, bias, skip, tokens, step, input, y);
            if (emits) {
                scan_run<RUN, true>(c, rows, step, input, y);
                close_run<RUN>(c, gate, y);
            } else {
                scan_run<RUN, false>(c, rows, step, input, y);
                total_step += sum_of(step);
            }
        }
        if (is_scanned && c.checkpoints && (more || !segment.last))
            store_checkpoint(c, task, rows, run + 1);
        if (emits)
            sink.emit(c, task, run, 0, y);
    }

    wait_all_copies();
    if (segment.last)
        store_state(c, task, rows, STATE, c.state_out);
    else if (!second_pass)
        store_summary(c, task, rows, STATE, segment.boundary(c.split), total_step);
}

} // namespace

cudaError_t launch_scan_forward(const scan_call *c, bool second_pass, cudaStream_t stream) {
    const auto kernel = with_source(
        *c, [](auto type, auto skews) { return scan_forward_kernel<decltype(type), skews>; });
    return launch(kernel, grid_of(c->split.ids * c->slices), WARP, c->states * int(sizeof(Row)),
                  stream, *c, second_pass);
}
