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
    int left; // elements from its first to the row's end; none past the last row
    int first;
    int team;
    bool interleaved; // where rows cannot be aligned, adjacent lanes take adjacent elements, not
                      // quads

    DEVICE Part(const norm_call &c, int lanes, bool quads)
        : team(lanes), interleaved(!quads && c.width % 4) {
        const int shift = team > WARP ? 31 : __ffs(team) - 1;
        const int64_t index =
            block_index() * (team > WARP ? 1 : blockDim.x >> shift) + (threadIdx.x >> shift);
        const int64_t number = index / c.groups;
        row = number < c.time ? 0 : number / c.time;
        token = number - row * c.time;
        group = int(index - number * c.groups);
        first = int(threadIdx.x & ((1U << shift) - 1)) * (interleaved ? 1 : 4);
        left = index < c.rows ? c.width - first : 0;
    }

    // Calls `move(q, four)` for each quad of a piece, in a row of type T whose first element is
    // `start`. This kernel is so short that arithmetic on addresses could bound it.
    template <class T, class Move>
    DEVICE void for_each_quad(const view &v, int64_t start, int64_t stride, int piece,
                              Move move) const {
        const int size = IS_LOOSE<T> ? float_bytes(v.dtype) : int(sizeof(T));
        const int64_t step = IS_LOOSE<T> ? stride * size : size;
        const int apart = interleaved ? team : 1;
        int column = 4 * team * QUADS * piece;
        char *at = v.data + start * size + (first + column) * step;
        UNROLLED (q, QUADS) {
            const int count = v.data ? left - column : 0;
            move(q, Four{at, apart * step, 0, v.dtype, (count + apart - 1) / apart});
            at += 4 * team * step;
            column += 4 * team;
        }
    }

    DEVICE int64_t in_token(const view &v) const {
        return row * v.strides[0] + token * v.strides[1] + group * v.strides[2];
    }

    template <class T>
    DEVICE void load(Loaded<T> (&to)[QUADS], const view &v, int64_t start, int64_t stride,
                     int piece) const {
        for_each_quad<T>(v, start, stride, piece,
                         [&](int q, const Four &from) { to[q] = from.load<T>(); });
    }

    template <class T>
    DEVICE void store(const Quad<float> (&from)[QUADS], const view &v, int piece) const {
        for_each_quad<T>(v, in_token(v), v.strides[3], piece,
                         [&](int q, const Four &to) { to.store<T>(from[q]); });
    }
};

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
#pragma unroll 1
    for (int warp = 0; warp < team / WARP; warp++)
        sum += of_warp[warp];
    return sum;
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
    const Part part(c, team, !IS_LOOSE<X>);
    Quad<float> y[QUADS];
    float squares = 0;
    int piece = 0;
#pragma unroll 1
    do
        squares += load_piece<X>(c, part, piece, y);
    while (++piece < pieces);
    const float scale = rsqrtf(sum_over_team(squares, team) / float(c.width) + c.eps);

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
