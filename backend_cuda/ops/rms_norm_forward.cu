// The gated norm. It is bound by memory.
//
// A team holds its row in registers between the sum and the scaling, so each tensor is read or
// written once. Of a row in pieces, all but the last are read again.
#include "backend_cuda/functions.cuh"
#include "backend_cuda/ops/rms_norm_rows.cuh"

namespace {

constexpr int QUADS = 4; // of a lane, in each piece
using Part = RowPart<QUADS>;

// Gives y = x silu(gate), and the sum of squares of what is normalised.
template <class X>
DEVICE float load_piece(const norm_call &c, const Part &part, int piece, Quad<float> (&y)[QUADS]) {
    Loaded<X> x[QUADS];
    Loaded<X> gate[QUADS];
    part.load<X>(x, c.x, part.in_token(c.x), c.x.strides[3], piece);
    part.load<X>(gate, c.gate, part.in_token(c.gate), c.gate.strides[3], piece);
    float squares = 0;
    UNROLLED (q, QUADS) {
        const Quad<float> plain = widened(x[q]);
        const Quad<float> z = widened(gate[q]);
        UNROLLED (i, 4) {
            y[q].x[i] = c.gate.data ? plain.x[i] * silu(z.x[i]) : plain.x[i];
            const float normalised = c.gate_first ? y[q].x[i] : plain.x[i];
            squares = fmaf(normalised, normalised, squares);
        }
    }
    return squares;
}

// W is the type of the weight.
template <class W>
DEVICE void apply_weight(const norm_call &c, const Part &part, int piece, Quad<float> (&y)[QUADS]) {
    Loaded<W> loaded[QUADS];
    part.load<W>(loaded, c.weight, part.group * c.weight.strides[0], c.weight.strides[1], piece);
    UNROLLED (q, QUADS) {
        const Quad<float> weight = widened(loaded[q]);
        UNROLLED (i, 4)
            y[q].x[i] *= weight.x[i];
    }
}

// X is the type of x and gate. It is Loose unless every tensor is made of aligned quads.
template <class X>
__global__ void __launch_bounds__(MOST_THREADS, IS_LOOSE<X> ? 1 : 2)
    norm_kernel(const __grid_constant__ norm_call c, int team, int pieces) {
    const Part part(c, team, !IS_LOOSE<X>, 1);
    Quad<float> y[QUADS];
    float squares[1] = {};
    int piece = 0;
#pragma unroll 1
    do
        squares[0] += load_piece<X>(c, part, piece, y);
    while (++piece < pieces);
    sum_over_team(squares, team, 0);
    const float scale = rsqrtf(squares[0] / float(c.width) + c.eps);

    while (piece-- > 0) {
        if (piece < pieces - 1)
            load_piece<X>(c, part, piece, y);
        UNROLLED (e, 4 * QUADS)
            y[e / 4].x[e % 4] *= scale;
        if (c.weight.data)
            with_float_type(c.weight.dtype, [&](auto type) {
                apply_weight<Like<X, decltype(type)>>(c, part, piece, y);
            });
        if (c.out.dtype == LR_F32)
            part.store<Like<X, float>>(y, c.out, piece);
        else
            part.store<X>(y, c.out, piece);
    }
}

} // namespace

cudaError_t launch_rms_norm(const norm_call *c, cudaStream_t stream) {
    const Teams teams(*c, QUADS, 1);
    const int32_t act = c->x.dtype;
    const bool quads = c->width % 4 == 0 && has_quads(c->x, 3, act) && has_quads(c->gate, 3, act) &&
                       has_quads(c->weight, 1, c->weight.dtype) &&
                       has_quads(c->out, 3, c->out.dtype);
    return with_float_type(act, [&](auto type) {
        using T = decltype(type);
        return launch(quads ? norm_kernel<T> : norm_kernel<Loose<T>>, teams.grid, teams.threads, 0,
                      stream, *c, teams.lanes, teams.pieces);
    });
}
