// The gated norm. It is bound by memory.
//
// A team of lanes owns a row, which is one group of one token: part of a warp, or a whole block. It
// holds the row in registers between the sum and the scaling, so each tensor is read or written
// once. A row too wide for that is taken in pieces, and all but the last are read again.
#include "backend_cuda/four.cuh"
#include "backend_cuda/functions.cuh"
#include "backend_cuda/ops/rms_norm.h"

namespace {

constexpr int QUADS = 4; // of a lane, in each piece
constexpr int MOST_THREADS = 512;
constexpr int NARROW_THREADS = 128; // of a block whose teams are within warps

// A lane's part of one row. Which elements it has depends on the width alone, and so do the bits.
struct Part {
    int64_t row;
    int64_t token;
    int group;
    int width; // 0 past the last row
    int team;
    int member;
    int apart; // where rows cannot be aligned, adjacent lanes take adjacent elements, not quads

    DEVICE Part(const norm_call &c, int lanes, bool quads) : team(lanes) {
        const int shift = team > WARP ? 31 : __ffs(team) - 1;
        const int64_t index =
            block_index() * (team > WARP ? 1 : blockDim.x >> shift) + (threadIdx.x >> shift);
        const int64_t number = index / c.groups;
        row = number / c.time;
        token = number - row * c.time;
        group = int(index - number * c.groups);
        width = index < c.rows ? c.width : 0;
        member = int(threadIdx.x & ((1U << shift) - 1));
        apart = quads || c.width % 4 == 0 ? 1 : team;
    }

    // Quad `index` of this lane, in a row that starts at `start`.
    DEVICE Four quad(const view &v, char *start, int64_t stride, int index) const {
        const int column = 4 * team * index + (apart == 1 ? 4 : 1) * member;
        const int64_t step = stride * float_bytes(v.dtype);
        const int count = apart == 1 ? width - column : (width - column + apart - 1) / apart;
        return {start + column * step, apart * step, 0, v.dtype, v.data ? count : 0};
    }

    DEVICE Four in_token(const view &v, int index) const {
        return quad(v, element_at(v, row, token, group), v.strides[3], index);
    }

    DEVICE Four in_weight(const view &v, int index) const {
        return quad(v, element_at(v, group, 0, 0), v.strides[1], index);
    }
};

// Gives y = x silu(gate), and the sum of squares of what is normalised.
template <class X>
DEVICE float load_piece(const norm_call &c, const Part &part, int piece, Quad<float> (&y)[QUADS]) {
    Loaded<X> x[QUADS];
    Loaded<X> gate[QUADS];
    UNROLLED (q, QUADS) {
        x[q] = part.in_token(c.x, piece * QUADS + q).load<X>();
        gate[q] = part.in_token(c.gate, piece * QUADS + q).load<X>();
    }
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

DEVICE float sum_over_team(float x, int team) {
    __shared__ float of_warp[MOST_THREADS / WARP];
    for (int distance = min(team, WARP) / 2; distance; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    if (team <= WARP)
        return x;
    if (lane_index() == 0)
        of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < team / WARP; warp++)
        sum += of_warp[warp];
    return sum;
}

// W is the type of the weight.
template <class W>
DEVICE void apply_weight(const norm_call &c, const Part &part, int piece, Quad<float> (&y)[QUADS]) {
    Loaded<W> loaded[QUADS];
    UNROLLED (q, QUADS)
        loaded[q] = part.in_weight(c.weight, piece * QUADS + q).load<W>();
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
    const Part part(c, team, !IS_LOOSE<X>);
    Quad<float> y[QUADS];
    float squares = 0;
    for (int piece = 0; piece < pieces; piece++)
        squares += load_piece<X>(c, part, piece, y);
    const float scale = rsqrtf(sum_over_team(squares, team) / float(c.width) + c.eps);

    for (int piece = pieces - 1; piece >= 0; piece--) {
        if (piece < pieces - 1)
            load_piece<X>(c, part, piece, y);
        UNROLLED (e, 4 * QUADS)
            y[e / 4].x[e % 4] *= scale;
        if (c.weight.data)
            with_float_type(c.weight.dtype, [&](auto type) {
                apply_weight<Like<X, decltype(type)>>(c, part, piece, y);
            });
        UNROLLED (q, QUADS) {
            const Four to = part.in_token(c.out, piece * QUADS + q);
            c.out.dtype == LR_F32 ? to.store<Like<X, float>>(y[q]) : to.store<X>(y[q]);
        }
    }
}

} // namespace

cudaError_t launch_rms_norm(const norm_call *c, cudaStream_t stream) {
    const int64_t lanes = divide_up(c->width, 4 * QUADS);
    const int pieces = int(divide_up(lanes, MOST_THREADS));
    const int team =
        int(lanes <= WARP ? double_up(lanes, 1) : round_up(divide_up(lanes, pieces), WARP));
    const int threads = team > WARP ? team : NARROW_THREADS;
    const int32_t act = c->x.dtype;
    const bool quads = c->width % 4 == 0 && has_quads(c->x, 3, act) && has_quads(c->gate, 3, act) &&
                       has_quads(c->weight, 1, c->weight.dtype) &&
                       has_quads(c->out, 3, c->out.dtype);
    return with_float_type(act, [&](auto type) {
        using T = decltype(type);
        return launch(quads ? norm_kernel<T> : norm_kernel<Loose<T>>,
                      grid_of(divide_up(c->rows, threads / team)), threads, 0, stream, *c, team,
                      pieces);
    });
}
