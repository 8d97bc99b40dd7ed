// The gated norm's forward pass. It is bound by memory.
//
// A row's lanes hold it in registers between the sum and the scaling, so each tensor is read or
// written once. If a row takes several slices, all but the last are read twice.
#include "backend_cuda/ops/rms_norm_rows.cuh"
#include "backend_cuda/primitives/functions.cuh"

namespace {

constexpr int VEC4S = 4; // that a lane has in each slice
using Part = RowPart<VEC4S>;

// Computes y, which is x times the gate's factor, for one slice, and returns this lane's sum of the
// squares that the norm takes.
template <class X>
DEVICE float load_slice(const norm_call &c, const Part &part, int slice, Vec4<float> (&y)[VEC4S]) {
    Loaded<X> x[VEC4S];
    Loaded<X> gate[VEC4S];
    part.load<X>(x, c.x, part.in_token(c.x), c.x.strides[3], slice);
    part.load<X>(gate, c.gate, part.in_token(c.gate), c.gate.strides[3], slice);
    float squares = 0;
    UNROLLED (q, VEC4S) {
        const Vec4<float> plain = widened(x[q]);
        const Vec4<float> z = widened(gate[q]);
        UNROLLED (i, 4) {
            const float factor = (c.gate_sigmoid ? 1 : z.x[i]) * sigmoid(z.x[i]);
            y[q].x[i] = c.gate.data ? plain.x[i] * factor : plain.x[i];
            const float normalised = c.gate_first ? y[q].x[i] : plain.x[i];
            squares = fmaf(normalised, normalised, squares);
        }
    }
    return squares;
}

// W is the type of the weight.
template <class W>
DEVICE void apply_weight(const norm_call &c, const Part &part, int slice, Vec4<float> (&y)[VEC4S]) {
    Loaded<W> loaded[VEC4S];
    part.load<W>(loaded, c.weight, part.group * c.weight.strides[0], c.weight.strides[1], slice);
    UNROLLED (q, VEC4S) {
        const Vec4<float> weight = widened(loaded[q]);
        UNROLLED (i, 4)
            y[q].x[i] *= weight.x[i];
    }
}

// X is the type of x and gate. It is Strided unless every tensor consists of aligned vec4s.
template <class X>
__global__ void __launch_bounds__(MOST_THREADS, IS_STRIDED<X> ? 1 : 2)
    norm_kernel(const __grid_constant__ norm_call c, int row_lanes, int slices) {
    const Part part(c, row_lanes, !IS_STRIDED<X>, 1);
    Vec4<float> y[VEC4S];
    float squares[1] = {};
    int slice = 0;
#pragma unroll 1
    do
        squares[0] += load_slice<X>(c, part, slice, y);
    while (++slice < slices);
    sum_over_row(squares, row_lanes, 0);
    const float scale = rsqrtf(squares[0] / float(c.width) + c.eps);

    while (slice-- > 0) {
        if (slice < slices - 1)
            load_slice<X>(c, part, slice, y);
        UNROLLED (e, 4 * VEC4S)
            y[e / 4].x[e % 4] *= scale;
        if (c.weight.data)
            with_float_type(c.weight.dtype, [&](auto type) {
                apply_weight<Like<X, decltype(type)>>(c, part, slice, y);
            });
        if (c.out.dtype == LR_F32)
            part.store<Like<X, float>>(y, c.out, slice);
        else
            part.store<X>(y, c.out, slice);
    }
}

} // namespace

cudaError_t launch_rms_norm(const norm_call *c, cudaStream_t stream) {
    const RowGrid rows(*c, VEC4S, 1);
    const int32_t act = c->x.dtype;
    const bool vec4s = c->width % 4 == 0 && has_vec4s(c->x, 3, act) && has_vec4s(c->gate, 3, act) &&
                       has_vec4s(c->weight, 1, c->weight.dtype) &&
                       has_vec4s(c->out, 3, c->out.dtype);
    return with_float_type(act, [&](auto type) {
        using T = decltype(type);
        return launch(vec4s ? norm_kernel<T> : norm_kernel<Strided<T>>, rows.grid, rows.threads, 0,
                      stream, *c, rows.lanes, rows.slices);
    });
}
