// The gated norm, backwards. With y what is normalised, r its factor and d the gradient of r y:
//
//     dy = r (d - y r^2 mean(d y))
//
// A team takes a run of tokens of one group, and keeps its part of the weight's gradient in
// registers. It is bound by memory: x, gate and dO are read once, and dx and dgate written once. Of
// a row in pieces, all but the last are read again.
#include "backend_cuda/async.cuh"
#include "backend_cuda/functions.cuh"
#include "backend_cuda/ops/rms_norm_rows.cuh"

namespace {

constexpr int QUADS = 2; // of a lane, in each piece
using Part = RowPart<QUADS>;
using Values = Quad<float>[QUADS];

enum { SQUARES, ALONG };

template <class X>
struct Arrivals {
    Loaded<X> x[QUADS];
    Loaded<X> gate[QUADS];
    Loaded<X> d_out[QUADS];

    DEVICE void request(const norm_call &c, const norm_gradients &g, const Part &part, int piece) {
        part.load<X>(x, c.x, part.in_token(c.x), c.x.strides[3], piece);
        part.load<X>(gate, c.gate, part.in_token(c.gate), c.gate.strides[3], piece);
        part.load<X>(d_out, g.out, part.in_token(g.out), g.out.strides[3], piece);
    }
};

// One element, up to the sums.
struct Element {
    float y;
    float d_weighted; // the gradient of r y weight
    float before;     // the factor on x
    float through;    // what takes dy to dgate with gate_first, and otherwise r

    Element() = default;

    DEVICE Element(const norm_call &c, float x, float z, float d_out, float weight) {
        const Silu gate(z);
        const float factor = c.gate.data ? gate.value : 1;
        before = c.gate_first ? factor : 1;
        y = x * before;
        d_weighted = c.gate_first ? d_out : d_out * factor;
        through = x * gate.slope * (c.gate_first ? 1 : d_out * weight);
    }
};

struct Piece {
    Values weight;
    Values d_weight = {};
    Element of[4 * QUADS];

    DEVICE void load_weight(const norm_call &c, const Part &part, int piece) {
        part.load<Any>(weight, c.weight, part.group * c.weight.strides[0], c.weight.strides[1],
                       piece);
        UNROLLED (e, 4 * QUADS)
            weight[e / 4].x[e % 4] = c.weight.data ? weight[e / 4].x[e % 4] : 1;
    }

    template <class X>
    DEVICE void take(const norm_call &c, const Arrivals<X> &in, float (&sums)[2]) {
        UNROLLED (e, 4 * QUADS) {
            const float w = weight[e / 4].x[e % 4];
            of[e] = Element(c, widened(in.x[e / 4]).x[e % 4], widened(in.gate[e / 4]).x[e % 4],
                            widened(in.d_out[e / 4]).x[e % 4], w);
            sums[SQUARES] = fmaf(of[e].y, of[e].y, sums[SQUARES]);
            sums[ALONG] = fmaf(of[e].d_weighted * w, of[e].y, sums[ALONG]);
        }
    }

    template <class X>
    DEVICE void finish(const norm_call &c, const norm_gradients &g, const Part &part, int piece,
                       const float (&sums)[2]) {
        const float mean = 1 / float(c.width);
        const float r = rsqrtf(fmaf(sums[SQUARES], mean, c.eps));
        // In a row of one element the two terms cancel, and only eps is left.
        const float along = c.width == 1 ? 0 : sums[ALONG] * mean * r * r;
        const float outer = c.width == 1 ? c.eps * r * r * r : r;
        Values d_x;
        Values d_gate;
        UNROLLED (q, QUADS)
            UNROLLED (i, 4) {
                const Element &e = of[4 * q + i];
                const float d_y = outer * fmaf(-along, e.y, e.d_weighted * weight[q].x[i]);
                d_x[q].x[i] = d_y * e.before;
                d_gate[q].x[i] = e.through * (c.gate_first ? d_y : r);
                d_weight[q].x[i] = fmaf(e.d_weighted * e.y, r, d_weight[q].x[i]);
            }
        part.store<X>(d_x, g.x, piece);
        part.store<X>(d_gate, g.gate, piece);
    }

    // Between the registers and the team's partial gradient.
    template <bool STORE>
    DEVICE void move_d_weight(const norm_call &c, const norm_gradients &g, const Part &part,
                              int piece) {
        const view parts = {reinterpret_cast<char *>(g.weight_parts), {}, 0, LR_F32};
        part.for_each_quad<Any>(parts, part.index * c.width, 1, piece, [&](int q, const Four &at) {
            if constexpr (STORE)
                at.store<Loose<float>>(d_weight[q]);
            else
                d_weight[q] = widened(at.load<Loose<float>>());
        });
    }
};

// X is the type of every activation and gradient, or Any unless all are aligned quads of one.
template <class X>
__global__ void __launch_bounds__(MOST_THREADS)
    backward_kernel(const __grid_constant__ norm_call c, const __grid_constant__ norm_gradients g,
                    int team) {
    const Part first(c, team, !std::is_same_v<X, Any>, NORM_RUN);
    Part part = first;
    Part ahead = first;
    Arrivals<X> in;
    Piece own;
    in.request(c, g, ahead, 0);
    own.load_weight(c, part, 0);
#pragma unroll 1
    for (int t = 0; t < NORM_RUN; t++) {
        float sums[2] = {};
        own.take(c, in, sums);
        ahead.next_token(c);
        if (t + 1 < NORM_RUN)
            in.request(c, g, ahead, 0);
        sum_over_team(sums, team, t % 2);
        own.finish<X>(c, g, part, 0, sums);
        part = ahead;
    }
    own.move_d_weight<true>(c, g, first, 0);
}

template <class X>
__global__ void __launch_bounds__(MOST_THREADS)
    backward_in_pieces_kernel(const __grid_constant__ norm_call c,
                              const __grid_constant__ norm_gradients g, int team, int pieces) {
    Part part(c, team, !std::is_same_v<X, Any>, NORM_RUN);
    Piece own;
    const auto take = [&](int piece, float (&sums)[2]) {
        Arrivals<X> in;
        in.request(c, g, part, piece);
        own.load_weight(c, part, piece);
        own.take(c, in, sums);
    };
#pragma unroll 1
    for (int t = 0; t < NORM_RUN; t++) {
        float sums[2] = {};
        float unused[2] = {};
        for (int piece = 0; piece < pieces; piece++)
            take(piece, sums);
        sum_over_team(sums, team, t % 2);
        for (int piece = pieces - 1; piece >= 0; piece--) {
            if (piece < pieces - 1)
                take(piece, unused);
            UNROLLED (q, QUADS)
                own.d_weight[q] = {};
            if (t)
                own.move_d_weight<false>(c, g, part, piece);
            own.finish<X>(c, g, part, piece, sums);
            own.move_d_weight<true>(c, g, part, piece);
        }
        part.next_token(c);
    }
}

template <class X>
cudaError_t launch_as(const norm_call &c, const norm_gradients &g, cudaStream_t stream) {
    const Teams teams(c, QUADS, NORM_RUN);
    if (teams.pieces == 1)
        return launch(backward_kernel<X>, teams.grid, teams.threads, 0, stream, c, g, teams.lanes);
    return launch(backward_in_pieces_kernel<X>, teams.grid, teams.threads, 0, stream, c, g,
                  teams.lanes, teams.pieces);
}

} // namespace

cudaError_t launch_rms_norm_backward(const norm_call *c, const norm_gradients *grads,
                                     cudaStream_t stream) {
    bool quads = c->width % 4 == 0;
    for (const view *v : {&c->x, &c->gate, &grads->x, &grads->gate, &grads->out})
        quads &= has_quads(*v, 3, c->x.dtype);
    if (!quads)
        return launch_as<Any>(*c, *grads, stream);
    return with_float_type(
        c->x.dtype, [&](auto type) { return launch_as<decltype(type)>(*c, *grads, stream); });
}
