// The gated norm's backward pass. With y the normalised input, r its factor and d the gradient of r
// y:
//
//     dy = r (d - y r^2 mean(d y))
//
// A row's lanes take a run of tokens of one group, and keep their part of the weight's gradient in
// registers. It is bound by memory: x, gate and dO are read once, and dx and dgate are written
// once. If a row takes several slices, all but the last are read twice.
#include "backend_cuda/ops/rms_norm_rows.cuh"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/functions.cuh"

namespace {

constexpr int VEC4S = 2; // that a lane has in each slice
using Part = RowPart<VEC4S>;
using Values = Vec4<float>[VEC4S];

enum { SQUARES, ALONG };

template <class X>
struct Inputs {
    Loaded<X> x[VEC4S];
    Loaded<X> gate[VEC4S];
    Loaded<X> d_out[VEC4S];

    DEVICE void request(const norm_call &c, const norm_gradients &g, const Part &part, int slice) {
        part.load<X>(x, c.x, part.in_token(c.x), c.x.strides[3], slice);
        part.load<X>(gate, c.gate, part.in_token(c.gate), c.gate.strides[3], slice);
        part.load<X>(d_out, g.out, part.in_token(g.out), g.out.strides[3], slice);
    }
};

// What can be computed for one element before the row's sums are known.
struct Element {
    float y;
    float d_weighted; // the gradient of r y weight
    float before;     // the factor on x
    // The factor that gives dgate: from dy with gate_first, and otherwise from r.
    float through;

    Element() = default;

    DEVICE Element(const norm_call &c, float x, float z, float d_out, float weight) {
        const float e = exponential(-z);
        const float s = reciprocal(1 + e);
        const float complement = z > 0 ? e * s : 1 - s; // which does not cancel where s is near 1
        const float value = c.gate_sigmoid ? s : z * s;
        const float slope = fmaf(value, complement, c.gate_sigmoid ? 0 : s);
        const float factor = c.gate.data ? value : 1;
        before = c.gate_first ? factor : 1;
        y = x * before;
        d_weighted = c.gate_first ? d_out : d_out * factor;
        through = x * slope * (c.gate_first ? 1 : d_out * weight);
    }
};

struct Slice {
    Values weight;
    Values d_weight = {};
    Element of[4 * VEC4S];

    DEVICE void load_weight(const norm_call &c, const Part &part, int slice) {
        part.load<Any>(weight, c.weight, part.group * c.weight.strides[0], c.weight.strides[1],
                       slice);
        UNROLLED (e, 4 * VEC4S)
            weight[e / 4].x[e % 4] = c.weight.data ? weight[e / 4].x[e % 4] : 1;
    }

    template <class X>
    DEVICE void take(const norm_call &c, const Inputs<X> &in, float (&sums)[2]) {
        UNROLLED (e, 4 * VEC4S) {
            const float w = weight[e / 4].x[e % 4];
            of[e] = Element(c, widened(in.x[e / 4]).x[e % 4], widened(in.gate[e / 4]).x[e % 4],
                            widened(in.d_out[e / 4]).x[e % 4], w);
            sums[SQUARES] = fmaf(of[e].y, of[e].y, sums[SQUARES]);
            sums[ALONG] = fmaf(of[e].d_weighted * w, of[e].y, sums[ALONG]);
        }
    }

    template <class X>
    DEVICE void finish(const norm_call &c, const norm_gradients &g, const Part &part, int slice,
                       const float (&sums)[2]) {
        const float mean = 1 / float(c.width);
        const float r = rsqrtf(fmaf(sums[SQUARES], mean, c.eps));
        // In a row of one element the two terms cancel, and only eps is left.
        const float along = c.width == 1 ? 0 : sums[ALONG] * mean * r * r;
        const float outer = c.width == 1 ? c.eps * r * r * r : r;
        Values d_x;
        Values d_gate;
        UNROLLED (q, VEC4S)
            UNROLLED (i, 4) {
                const Element &e = of[4 * q + i];
                const float d_y = outer * fmaf(-along, e.y, e.d_weighted * weight[q].x[i]);
                d_x[q].x[i] = d_y * e.before;
                d_gate[q].x[i] = e.through * (c.gate_first ? d_y : r);
                d_weight[q].x[i] = fmaf(e.d_weighted * e.y, r, d_weight[q].x[i]);
            }
        part.store<X>(d_x, g.x, slice);
        part.store<X>(d_gate, g.gate, slice);
    }

    // Moves the weight's partial gradient between the registers and the workspace.
    template <bool STORE>
    DEVICE void move_d_weight(const norm_call &c, const norm_gradients &g, const Part &part,
                              int slice) {
        const view parts = {reinterpret_cast<char *>(g.weight_parts), {}, 0, LR_F32};
        part.for_each_vec4<Any>(parts, part.index * c.width, 1, slice,
                                [&](int q, const Vec4Ref &at) {
                                    if constexpr (STORE)
                                        at.store<Strided<float>>(d_weight[q]);
                                    else
                                        d_weight[q] = widened(at.load<Strided<float>>());
                                });
    }
};

// X is the type of every activation and gradient, or Any unless all are aligned vec4s of one type.
template <class X>
__global__ void __launch_bounds__(MOST_THREADS)
    backward_kernel(const __grid_constant__ norm_call c, const __grid_constant__ norm_gradients g,
                    int row_lanes) {
    const Part first(c, row_lanes, !std::is_same_v<X, Any>, NORM_RUN);
    Part part = first;
    Part ahead = first;
    Inputs<X> in;
    Slice own;
    in.request(c, g, ahead, 0);
    own.load_weight(c, part, 0);
#pragma unroll 1
    for (int t = 0; t < NORM_RUN; t++) {
        float sums[2] = {};
        own.take(c, in, sums);
        ahead.next_token(c);
        if (t + 1 < NORM_RUN)
            in.request(c, g, ahead, 0);
        sum_over_row(sums, row_lanes, t % 2);
        own.finish<X>(c, g, part, 0, sums);
        part = ahead;
    }
    own.move_d_weight<true>(c, g, first, 0);
}

template <class X>
__global__ void __launch_bounds__(MOST_THREADS)
    backward_in_slices_kernel(const __grid_constant__ norm_call c,
                              const __grid_constant__ norm_gradients g, int row_lanes, int slices) {
    Part part(c, row_lanes, !std::is_same_v<X, Any>, NORM_RUN);
    Slice own;
    const auto take = [&](int slice, float (&sums)[2]) {
        Inputs<X> in;
        in.request(c, g, part, slice);
        own.load_weight(c, part, slice);
        own.take(c, in, sums);
    };
#pragma unroll 1
    for (int t = 0; t < NORM_RUN; t++) {
        float sums[2] = {};
        float unused[2] = {};
        for (int slice = 0; slice < slices; slice++)
            take(slice, sums);
        sum_over_row(sums, row_lanes, t % 2);
        for (int slice = slices - 1; slice >= 0; slice--) {
            if (slice < slices - 1)
                take(slice, unused);
            UNROLLED (q, VEC4S)
                own.d_weight[q] = {};
            if (t)
                own.move_d_weight<false>(c, g, part, slice);
            own.finish<X>(c, g, part, slice, sums);
            own.move_d_weight<true>(c, g, part, slice);
        }
        part.next_token(c);
    }
}

template <class X>
cudaError_t launch_as(const norm_call &c, const norm_gradients &g, cudaStream_t stream) {
    const RowGrid rows(c, VEC4S, NORM_RUN);
    if (rows.slices == 1)
        return launch(backward_kernel<X>, rows.grid, rows.threads, 0, stream, c, g, rows.lanes);
    return launch(backward_in_slices_kernel<X>, rows.grid, rows.threads, 0, stream, c, g,
                  rows.lanes, rows.slices);
}

} // namespace

cudaError_t launch_rms_norm_backward(const norm_call *c, const norm_gradients *grads,
                                     cudaStream_t stream) {
    bool vec4s = c->width % 4 == 0;
    for (const view *v : {&c->x, &c->gate, &grads->x, &grads->gate, &grads->out})
        vec4s &= has_vec4s(*v, 3, c->x.dtype);
    if (!vec4s)
        return launch_as<Any>(*c, *grads, stream);
    return with_float_type(
        c->x.dtype, [&](auto type) { return launch_as<decltype(type)>(*c, *grads, stream); });
}
