// Both passes of the token shift. They are bound by memory, and each tensor is read or written
// once.
//
// Adjacent lanes own one head, or 128 elements of it, over a run of tokens. A lane takes four
// elements, and issues all of the run's loads before it uses any. The first run of a sequence both
// reads and writes its state, so an update in place needs no order between blocks.
#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/ops/token_shift.h"
#include "backend_cuda/primitives/lanes.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int TOKENS = SHIFT_TOKENS;

// Returns a p + b q.
DEVICE Vec4<float> mix(float a, const Vec4<float> &p, float b, const Vec4<float> &q) {
    Vec4<float> sum;
    UNROLLED (i, 4)
        sum.x[i] = fmaf(a, p.x[i], b * q.x[i]);
    return sum;
}

DEVICE float dot(const Vec4<float> &p, const Vec4<float> &q) {
    float sum = 0;
    UNROLLED (i, 4)
        sum = fmaf(p.x[i], q.x[i], sum);
    return sum;
}

struct Task {
    Segment segment;
    int tokens; // 0 for a lane that has no head
    int head;
    int slice;
    int column;
    int apart; // the distance between this lane's elements
    int count;

    DEVICE explicit Task(const shift_call &c) {
        const int64_t warp = block_index() * (THREADS / WARP) + warp_index();
        const int64_t id = warp / c.warps;
        segment = find_segment(c.sequences, c.split, id);
        const int64_t within = warp - id * c.warps;
        slice = c.slices > 1 ? int(within % c.slices) : 0;
        head = c.slices > 1 ? int(within / c.slices)
                            : (int(within) * WARP + lane_index()) >> (__ffs(c.row_lanes) - 1);
        // Where rows cannot be aligned, adjacent lanes take adjacent elements instead of vec4s.
        const bool interleaved = c.head_dim % 4;
        column = slice * WARP * 4 + (lane_index() & (c.row_lanes - 1)) * (interleaved ? 1 : 4);
        apart = interleaved ? c.row_lanes : 1;
        tokens = head < c.heads ? int(segment.tokens.end - segment.tokens.begin) : 0;
        count = head < c.heads ? (c.head_dim - column + apart - 1) >> (__ffs(apart) - 1) : 0;
    }

    // Refers to this lane's part of token t of the run.
    DEVICE Vec4Ref in_token(const view &v, int64_t t) const {
        const int size = float_bytes(v.dtype);
        return {element_at(v, segment.tokens.row, segment.tokens.begin + t, head, column),
                apart * v.strides[3] * size, v.strides[1] * size, v.dtype, v.data ? count : 0};
    }

    DEVICE Vec4Ref in_pool(const view &pool, const index_view &slots) const {
        const int64_t row = pool_row(pool, slots, segment.sequence);
        return {element_at(pool, row, head, column),
                apart * pool.strides[2] * float_bytes(pool.dtype), 0, pool.dtype,
                row >= 0 ? count : 0};
    }

    DEVICE char *weight_at(const view &v, int t) const {
        return element_at(v, segment.tokens.row, segment.tokens.begin + t, head, slice);
    }

    // Starts loading the token before the run, and then the run.
    template <class X>
    DEVICE void load_tokens(const view &v, Loaded<X> (&x)[1 + TOKENS]) const {
        Vec4Ref from = in_token(v, -1);
        UNROLLED (t, 1 + TOKENS)
            x[t] = from.next(t ? t <= tokens : !segment.first).load<X>();
    }
};

// One head's weights for the tokens [first, end) of the run.
struct Weights {
    uint32_t bits[TOKENS];
    int32_t dtype;

    DEVICE Weights(const Task &task, const view &v, int first, int end) : dtype(v.dtype) {
        const auto request = [&](auto type) {
            char *from = task.weight_at(v, first);
            UNROLLED (t, TOKENS) {
                bits[t] = load_if<sizeof type>(first + t < end, from);
                from += v.strides[1] * int64_t(sizeof type);
            }
        };
        dtype == LR_F32 ? request(float()) : request(uint16_t());
    }

    DEVICE float operator[](int t) const {
        return PendingLoad{bits[t], bits[t]}.value(dtype);
    }
};

// X is the type of x, and Y of out.
template <class X, class Y>
__global__ void __launch_bounds__(THREADS)
    shift_forward_kernel(const __grid_constant__ shift_call c) {
    const shift_views &a = c.args;
    const Task task(c);
    if (!task.segment.exists)
        return;
    Loaded<X> x[1 + TOKENS];
    task.load_tokens<X>(a.x, x);
    const Weights curr(task, a.curr_weight, 0, task.tokens);
    const Weights prev(task, a.prev_weight, 0, task.tokens);

    Vec4<float> before = widened(x[0]);
    if (task.segment.first) {
        const span all = sequence_span(c.sequences, task.segment.sequence);
        const int64_t length = all.end - all.begin;
        before = task.in_pool(a.state_in, c.sequences.slots_in).load<Any>();
        Vec4<float> last = before;
        if (length)
            last = widened(task.in_token(a.x, length - 1).load<X>());
        task.in_pool(a.state_out, c.sequences.slots_out).store<Any>(last);
    }
    Vec4Ref out = task.in_token(a.out, 0);
    UNROLLED (t, TOKENS) {
        const Vec4<float> now = widened(x[1 + t]);
        out.next(t < task.tokens).store<Y>(mix(curr[t], now, prev[t], before));
        before = now;
    }
}

// Sums a run's gradients of one weight over the head's lanes, and stores them.
DEVICE void store_weights(const shift_call &c, const Task &task, const view &to,
                          float (&sums)[TOKENS]) {
    if (!to.data)
        return;
    for (int distance = c.row_lanes / 2; distance; distance /= 2)
        UNROLLED (t, TOKENS)
            sums[t] += __shfl_xor_sync(ALL_LANES, sums[t], distance);
#pragma unroll 1
    for (int t = lane_index() & (c.row_lanes - 1); t < task.tokens; t += c.row_lanes) {
        float own = sums[0];
        UNROLLED (other, TOKENS)
            own = other == t ? sums[other] : own;
        store_float(task.weight_at(to, t), to.dtype, own);
    }
}

// Does the same for both weights at once, when a head has a lane for each sum.
DEVICE void store_both_weights(const shift_call &c, const Task &task, const float *d_curr,
                               const float *d_prev) {
    float sum = sum_across_lanes<2 * TOKENS>(d_curr, d_prev);
    if (c.row_lanes > 2 * TOKENS)
        sum += __shfl_xor_sync(ALL_LANES, sum, 2 * TOKENS);
    const int own = lane_index() & (c.row_lanes - 1);
    const view &to = own < TOKENS ? c.grads.curr_weight : c.grads.prev_weight;
    if (to.data && own < 2 * TOKENS && own % TOKENS < task.tokens)
        store_float(task.weight_at(to, own % TOKENS), to.dtype, sum);
}

// X is the type of x and of its gradient, and Y of out's.
template <class X, class Y>
__global__ void __launch_bounds__(THREADS, sizeof(Y) == 2 ? 5 : 4)
    shift_backward_kernel(const __grid_constant__ shift_call c) {
    const shift_views &a = c.args;
    const shift_views &g = c.grads;
    const Task task(c);
    if (!task.segment.exists)
        return;
    const int reach = task.tokens && !task.segment.last ? TOKENS + 1 : task.tokens;
    Loaded<X> x[1 + TOKENS];
    Loaded<Y> d_out[TOKENS + 1];
    task.load_tokens<X>(a.x, x);
    Vec4Ref from = task.in_token(g.out, 0);
    UNROLLED (t, TOKENS + 1)
        d_out[t] = from.next(t < reach).load<Y>();
    const Weights curr(task, a.curr_weight, 0, task.tokens);
    const Weights next(task, a.prev_weight, 1, reach);

    Vec4<float> d_state = {};
    if (task.segment.last)
        d_state = task.in_pool(g.state_out, c.sequences.slots_out).load<Any>();
    Vec4<float> before = widened(x[0]);
    if (task.segment.first) {
        Vec4<float> d_before = d_state;
        if (task.tokens)
            d_before = mix(load_float(task.weight_at(a.prev_weight, 0), a.prev_weight.dtype),
                           widened(d_out[0]), 0, {});
        task.in_pool(g.state_in, c.sequences.slots_in).store<Any>(d_before);
        before = task.in_pool(a.state_in, c.sequences.slots_in).load<Any>();
    }
    float d_curr[TOKENS];
    float d_prev[TOKENS];
    Vec4Ref d_x = task.in_token(g.x, 0);
    UNROLLED (t, TOKENS) {
        const Vec4<float> now = widened(x[1 + t]);
        const Vec4<float> d_now = widened(d_out[t]);
        d_curr[t] = dot(d_now, now);
        d_prev[t] = dot(d_now, before);
        Vec4<float> sum = mix(curr[t], d_now, next[t], widened(d_out[t + 1]));
        if (t + 1 == reach)
            sum = mix(1, sum, 1, d_state);
        d_x.next(t < task.tokens).store<X>(sum);
        before = now;
    }
    if (c.row_lanes >= 2 * TOKENS) {
        store_both_weights(c, task, d_curr, d_prev);
    } else {
        store_weights(c, task, g.curr_weight, d_curr);
        store_weights(c, task, g.prev_weight, d_prev);
    }
}

template <class X, class Y>
cudaError_t launch_typed(const shift_call &c, bool backward, cudaStream_t stream) {
    return launch(backward ? shift_backward_kernel<X, Y> : shift_forward_kernel<X, Y>,
                  grid_of(ceil_div(c.split.ids * c.warps, THREADS / WARP)), THREADS, 0, stream, c);
}

} // namespace

cudaError_t launch_token_shift(const shift_call *c, bool backward, cudaStream_t stream) {
    const int32_t act = c->args.x.dtype;
    const view &out = backward ? c->grads.out : c->args.out;
    const bool wide = out.dtype == LR_F32;
    const bool vec4s = c->head_dim % 4 == 0 && has_vec4s(c->args.x, 3, act) &&
                       has_vec4s(c->grads.x, 3, act) && has_vec4s(out, 3, wide ? LR_F32 : act);
    const bool one_type = out.dtype == act && (!c->grads.x.dtype || c->grads.x.dtype == act);
    return with_float_type(act, [&](auto type) {
        using T = decltype(type);
        if (vec4s)
            return wide ? launch_typed<T, float>(*c, backward, stream)
                        : launch_typed<T, T>(*c, backward, stream);
        return one_type ? launch_typed<Strided<T>, Strided<T>>(*c, backward, stream)
                        : launch_typed<Any, Any>(*c, backward, stream);
    });
}
