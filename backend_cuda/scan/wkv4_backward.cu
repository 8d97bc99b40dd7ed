// wkv4's backward pass. A warp takes its runs from the last to the first. It recomputes each from
// its checkpoint, in registers, and goes back through it with the gradients of num and den. Those
// are scaled like the sums that they belong to, so every weight is at most 1 here too.
//
// k, v and the gradient of out are read once, or twice in a split sequence.
#include "backend_cuda/scan/wkv4.cuh"

namespace {

constexpr int STAGES = 3;

// What the backward step needs to know of a token.
struct Trace {
    Weights write;
    float num; // before the token
    float den;
    float d_num; // what its output adds to their gradients
    float d_den;
    float d_v; // through its output
    float d_bonus;
};

DEVICE Trace trace_token(const WkvTask &task, Sums &sums, float k, float v, float d_out) {
    const Weights read = task.read(sums, k);
    const float share = reciprocal(fmaf(read.past, sums.den, read.now));
    const float out = fmaf(read.past, sums.num, read.now * v) * share;
    const float d_num = d_out * share * read.past;
    const float d_v = d_out * share * read.now;
    const Sums before = sums;
    return {task.step(sums, k, v), before.num, before.den,     d_num,
            -d_num * out,          d_v,        d_v * (v - out)};
}

DEVICE Sums load_checkpoint(const wkv_call &c, const WkvTask &task, int64_t run) {
    if (run <= 0 && task.segment.first)
        return task.load_state(c);
    return task.lane_exists() ? *task.in_row(c, c.checkpoints, task.checkpoint(run)) : Sums();
}

// Returns one row of a boundary. The rows are the two gradients, and then their factors.
DEVICE float *in_boundary(const wkv_call &c, const WkvTask &task, int64_t boundary, int row) {
    return c.boundaries + (boundary * WKV_STATE_FLOATS + row) * c.channels + task.own;
}

DEVICE float2 load_gradients(const wkv_call &c, const WkvTask &task, bool from_boundary) {
    if (task.segment.last) {
        const float3 rows = task.load_rows(c.d_state_out, c.sequences.slots_out);
        return {rows.x, rows.y};
    }
    if (!from_boundary || !task.lane_exists())
        return {0, 0};
    const int64_t boundary = task.segment.boundary(c.split);
    return {*in_boundary(c, task, boundary, 0), *in_boundary(c, task, boundary, 1)};
}

DEVICE void store_parameters(const wkv_call &c, const WkvTask &task, float d_log_decay,
                             float d_bonus) {
    if (!task.lane_exists() || task.id >= c.split.ids)
        return;
    c.parameters[2 * task.id * c.channels + task.own] = d_log_decay;
    c.parameters[(2 * task.id + 1) * c.channels + task.own] = d_bonus;
}

// With REDUCE this is the split reduction, which finds only the gradients that a segment's own
// tokens send to the boundary before it.
template <class T, bool REDUCE>
__global__ void __launch_bounds__(WARP, WKV_WARPS)
    wkv_backward_kernel(const __grid_constant__ wkv_call c) {
    __shared__ RunTile tiles[STAGES][WKV_INPUTS];
    __shared__ RunTile outputs[2];

    const WkvTask task(c);
    const Segment &segment = task.segment;
    if (!segment.exists && !REDUCE)
        store_parameters(c, task, 0, 0);
    if (!segment.exists || (REDUCE && segment.first))
        return;
    const int runs = task.runs;
    RunQueue<T, STAGES, WKV_INPUTS> queue(c, task, tiles, runs - 1, -1);
    TileCopier<2> writer;
    writer.open(c.outputs, task);
    Sums start = load_checkpoint(c, task, runs - 1);
    auto [d_num, d_den] = load_gradients(c, task, !REDUCE);

    float d_log_decay = 0;
    float d_bonus = 0;
    float factor = 1;
    for (int run = runs - 1; run >= 0; run--) {
        const int tokens = task.tokens(run);
        Run inputs[WKV_INPUTS];
        auto &[k, v, d_out] = inputs;
        Sums sums = start;
        queue.take(tokens, inputs, run - STAGES);
        if (run)
            start = load_checkpoint(c, task, run - 1);

        Trace traces[RUN];
        UNROLLED (t, RUN)
            traces[t] = trace_token(task, sums, k[t], v[t], d_out[t]);
        if (segment.last && run + 1 == runs) {
            float max;
            sums.age -= float(RUN - tokens);
            const float rounding = task.round_max(sums, max);
            d_num *= rounding;
            d_den *= rounding;
        }

        Run d_k;
        Run d_v;
        float2 of_run = {0, 0};
        UNROLLED (back, RUN) {
            const int t = RUN - 1 - back;
            const Trace &token = traces[t];
            d_v[t] = fmaf(token.write.now, d_num, token.d_v);
            d_k[t] = fmaf(token.write.now, fmaf(d_num, v[t], d_den), token.d_bonus);
            d_num *= token.write.past;
            d_den *= token.write.past;
            if (t < tokens)
                of_run.x += fmaf(d_num, token.num, d_den * token.den);
            of_run.y += token.d_bonus;
            d_num += token.d_num;
            d_den += token.d_den;
            factor *= token.write.past;
        }
        d_log_decay += of_run.x;
        d_bonus += of_run.y;
        if constexpr (!REDUCE) {
            write_run(c.outputs[WKV_K], outputs[WKV_K], d_k);
            write_run(c.outputs[WKV_V], outputs[WKV_V], d_v);
            writer.flush(c.outputs, outputs, task, run);
        }
    }

    if constexpr (REDUCE) {
        const float rows[] = {d_num, d_den, factor, factor};
        UNROLLED (row, WKV_STATE_FLOATS)
            if (task.lane_exists())
                *in_boundary(c, task, segment.boundary(c.split) - 1, row) = rows[row];
    } else {
        if (segment.first)
            task.store_rows(c.d_state_in, c.sequences.slots_in,
                            {d_num, d_den, fmaf(start.num, d_num, start.den * d_den)});
        store_parameters(c, task, d_log_decay, d_bonus);
    }
}

} // namespace

cudaError_t launch_wkv_backward(const wkv_call *c, bool reduces, cudaStream_t stream) {
    const auto kernel = with_float_type(c->act, [&](auto type) {
        using T = decltype(type);
        return reduces ? wkv_backward_kernel<T, true> : wkv_backward_kernel<T, false>;
    });
    return launch(kernel, grid_of(c->split.ids * c->slices), WARP, 0, stream, *c);
}
