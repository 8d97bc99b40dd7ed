// The gated delta rule, a token at a time. This is the decode kernel.
//
//     u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = scale S^T q
//
// A warp holds its part of the state as squares.cuh says. The state is read once and written once;
// nothing else of any size moves.
#include "backend_cuda/linear_attention/decode_tiles.cuh"
#include "backend_cuda/linear_attention/gated_delta.h"

namespace {

constexpr int TILES = MOST_TILES;
constexpr int LANE_KEYS = 4 * TILES;
using Grid = DecodeGrid<TILES>;

// One token's inputs as they come from memory.
template <class T>
struct Token {
    Vec4<T> q[TILES];
    Vec4<T> k[TILES];
    Vec4<T> v;
    PendingLoad log_decay;
    PendingLoad beta;
};

template <Order ORDER, class T>
DEVICE Token<T> load_token(const delta_call &c, const Place &place, const span &rest, int head) {
    const bool exists = rest.begin < rest.end;
    const int key_dim = exists ? c.key_dim : 0;
    const T *q = element_at<T>(c.q, rest.row, rest.begin, head / c.group);
    const T *k = element_at<T>(c.k, rest.row, rest.begin, head / c.group);
    const T *v = element_at<T>(c.v, rest.row, rest.begin, head);
    Token<T> x;
    UNROLLED (n, TILES) {
        x.q[n] = load_activation<ORDER>(q + place.first_key(n), key_dim - place.first_key(n));
        x.k[n] = load_activation<ORDER>(k + place.first_key(n), key_dim - place.first_key(n));
    }
    x.v = load_activation<ORDER>(v + place.column, exists ? c.value_dim - place.column : 0);
    x.beta = request_if(exists, element_at(c.beta, rest.row, rest.begin, head), c.beta.dtype);
    x.log_decay =
        request_if(exists, element_at(c.log_decay, rest.row, rest.begin, head), c.log_decay.dtype);
    return x;
}

// As out = decay S^T q + (q . k) u, with the old S, one exchange between lanes serves the step.
// Every sum is an explicit fmaf, so that all instances give the same bits.
template <class T>
DEVICE void step(const delta_call &c, const Place &place, const Token<T> &token,
                 RegisterTile (&state)[TILES], float (&out)[4]) {
    enum { BY_K = 0, BY_Q = 4, KK = 8, QQ, QK, SUMS };
    float sum[SUMS] = {};
    UNROLLED (i, LANE_KEYS) {
        const float k = float(token.k[i / 4].x[i % 4]);
        const float q = float(token.q[i / 4].x[i % 4]);
        UNROLLED (column, 4) {
            sum[BY_K + column] = fmaf(k, state[i / 4][i % 4][column], sum[BY_K + column]);
            sum[BY_Q + column] = fmaf(q, state[i / 4][i % 4][column], sum[BY_Q + column]);
        }
        sum[KK] = fmaf(k, k, sum[KK]);
        sum[QQ] = fmaf(q, q, sum[QQ]);
        sum[QK] = fmaf(q, k, sum[QK]);
    }
    place.sum_over_keys(sum);

    const float k_norm = c.l2norm ? rsqrtf(sum[KK] + 1e-6F) : 1;
    const float q_norm = c.l2norm ? c.scale * rsqrtf(sum[QQ] + 1e-6F) : c.scale;
    const float decay = decay_factor(token.log_decay.value(c.log_decay.dtype));
    const float beta = token.beta.value(c.beta.dtype);
    float u[4]; // times k's norm
    UNROLLED (column, 4) {
        const float residual = fmaf(-decay * k_norm, sum[BY_K + column], float(token.v.x[column]));
        u[column] = beta * k_norm * residual;
        out[column] = q_norm * fmaf(sum[QK], u[column], decay * sum[BY_Q + column]);
    }

    UNROLLED (i, LANE_KEYS)
        UNROLLED (column, 4) {
            float &s = state[i / 4][i % 4][column];
            s = fmaf(float(token.k[i / 4].x[i % 4]), u[column], decay * s);
        }
}

template <Order ORDER, class T>
DEVICE void run_sequence(const delta_call &c, const Place &place, int64_t sequence, int head) {
    const int64_t row_in = pool_row(c.state_in, c.sequences.slots_in, sequence);
    const int64_t row_out = pool_row(c.state_out, c.sequences.slots_out, sequence);
    span rest = sequence_span(c.sequences, sequence);
    if (rest.end - rest.begin >= c.work.shortest)
        return;

    Token<T> token = load_token<ORDER, T>(c, place, rest, head);
    RegisterTile state[TILES];
    load_tiles<ORDER>(state, state_view(c.state_in, row_in, head, c.key_dim, 0, c.value_dim),
                      place);
#pragma unroll 1
    while (rest.begin < rest.end) {
        float out[4];
        step(c, place, token, state, out);
        store_output<ORDER, T>(c.out, rest, head, place, c.value_dim, out);
        if (++rest.begin < rest.end)
            token = load_token<ORDER, T>(c, place, rest, head);
    }
    store_tiles<ORDER>(state, state_view(c.state_out, row_out, head, c.key_dim, 0, c.value_dim),
                       place);
}

template <Order ORDER, class T>
__global__ void __launch_bounds__(Grid::THREADS,
                                  ORDER == IRREGULAR || sizeof(T) == 4 ? 1 : DECODE_BLOCKS)
    decode_kernel(const __grid_constant__ delta_call c, const Grid grid) {
    grid.take<ORDER>(c, [&](const Place &place, int64_t sequence, int head) {
        run_sequence<ORDER, T>(c, place, sequence, head);
    });
}

} // namespace

cudaError_t launch_delta_recurrent(const delta_call *c, cudaStream_t stream) {
    Grid grid(c->sequences.count, c->heads, c->key_dim, c->value_dim);
    const Order order = order_of(c->key_dim, c->value_dim, {&c->q, &c->k, &c->v, &c->out},
                                 c->state_in, c->state_out);
    return with_float_type(c->q.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel = order == ALONG_COLUMNS ? decode_kernel<ALONG_COLUMNS, T>
                            : order == ALONG_KEYS  ? decode_kernel<ALONG_KEYS, T>
                                                   : decode_kernel<IRREGULAR, T>;
        return grid.run(kernel, *c, stream);
    });
}
