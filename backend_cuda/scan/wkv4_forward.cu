// wkv4's forward pass (Peng et al., arXiv:2305.13048). It is bound by memory: k and v are read
// once, or twice in a split sequence, and training writes one checkpoint for each run.
//
// The first pass is the split reduction, which summarises segments from an empty state. In the
// second, each segment merges the summaries before it and then writes its outputs. That takes no
// longer than a separate launch for carry propagation would.
#include "backend_cuda/scan/wkv4.cuh"

namespace {

// This many runs in flight cover the latency, even with one warp on a scheduler.
constexpr int STAGES = 4;
constexpr int AT_ONCE = 8; // summaries whose loads are in flight together

DEVICE Sums merge_earlier(const wkv_call &c, const WkvTask &task) {
    const int64_t end = task.segment.boundary(c.split);
    Sums sums;
    for (int64_t boundary = boundaries_of(c.sequences, c.split, task.segment.sequence).first;
         boundary < end; boundary += AT_ONCE) {
        Sums summaries[AT_ONCE];
        UNROLLED (i, AT_ONCE)
            summaries[i] = *task.in_row(c, c.boundaries, min64(boundary + i, end - 1));
        UNROLLED (i, AT_ONCE)
            if (boundary + i < end)
                merge(sums, summaries[i], float(c.split.length), task.log_decay);
    }
    return sums;
}

template <class T>
__global__ void __launch_bounds__(WARP, WKV_WARPS)
    wkv_forward_kernel(const __grid_constant__ wkv_call c, bool second_pass) {
    __shared__ RunTile tiles[STAGES][WKV_V + 1];
    __shared__ RunTile outputs[1];

    const WkvTask task(c);
    const Segment &segment = task.segment;
    const bool in_place = c.state_in.data && c.state_in.data == c.state_out.data;
    const bool is_scanned = segment.is_scanned(second_pass, in_place);
    if (!segment.takes_part(second_pass, in_place))
        return;
    RunQueue<T, STAGES, WKV_V + 1> queue(c, task, tiles, 0, 1);
    TileCopier<1> writer;
    writer.open(c.outputs, task);
    Sums sums;
    if (segment.first)
        sums = task.load_state(c);
    else if (is_scanned && task.lane_exists())
        sums = merge_earlier(c, task);

    const int runs = task.runs;
    for (int run = 0; run < runs; run++) {
        const int tokens = task.tokens(run);
        Run inputs[WKV_V + 1];
        auto &[k, v] = inputs;
        queue.take(tokens, inputs, run + STAGES);
        if (is_scanned && c.outputs[0].data) {
            Run out;
            UNROLLED (t, RUN) {
                const Weights w = task.read(sums, k[t]);
                out[t] = fmaf(w.past, sums.num, w.now * v[t]) *
                         reciprocal(fmaf(w.past, sums.den, w.now));
                task.step(sums, k[t], v[t]);
            }
            write_run(c.outputs[0], outputs[0], out);
            writer.flush(c.outputs, outputs, task, run);
        } else {
            UNROLLED (t, RUN)
                task.step(sums, k[t], v[t]);
        }
        sums.age -= float(RUN - tokens);
        if (is_scanned && c.checkpoints && (run + 1 < runs || !segment.last) && task.lane_exists())
            *task.in_row(c, c.checkpoints, task.checkpoint(run + 1)) = sums;
    }

    if (segment.last) {
        float max;
        const float factor = task.round_max(sums, max);
        task.store_rows(c.state_out, c.sequences.slots_out,
                        {factor * sums.num, factor * sums.den, max});
    } else if (!second_pass && task.lane_exists()) {
        *task.in_row(c, c.boundaries, segment.boundary(c.split)) = sums;
    }
}

} // namespace

cudaError_t launch_wkv_forward(const wkv_call *c, cudaStream_t stream) {
    const auto kernel =
        with_float_type(c->act, [](auto type) { return wkv_forward_kernel<decltype(type)>; });
    const dim3 grid = grid_of(c->split.ids * c->slices);
    const cudaError_t error =
        c->split.row_parts > 1 ? launch(kernel, grid, WARP, 0, stream, *c, false) : cudaSuccess;
    return error != cudaSuccess ? error : launch(kernel, grid, WARP, 0, stream, *c, true);
}
