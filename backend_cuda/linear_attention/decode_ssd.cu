// The Mamba-2 scan, a token at a time. This is the decode kernel.
//
//     S <- decay S + B (delta x)^T;   out = (S^T C + D x) silu(z)
//
// A warp holds its part of the state as squares.cuh says. The state is read once and written once;
// nothing else of any size moves.
#include "backend_cuda/linear_attention/decode_tiles.cuh"
#include "backend_cuda/linear_attention/gates.cuh"

namespace {

template <int TILES>
constexpr int RESIDENT = TILES == MOST_TILES ? 6 : 4; // blocks; more would spill

// One token's inputs as they come from memory.
template <class T, int TILES>
struct Token {
    Vec4<T> B[TILES];
    Vec4<T> C[TILES];
    Vec4<T> x;
    Vec4<T> z;
    PendingLoad dt;
};

template <Order ORDER, class T, int TILES>
DEVICE Token<T, TILES> load_token(const ssd_call &c, const Place &place, const span &rest,
                                  int head) {
    const bool exists = rest.begin < rest.end;
    const int keys = exists ? c.state_dim : 0;
    const int columns = exists ? c.head_dim - place.column : 0;
    const T *B = element_at<T>(c.B, rest.row, rest.begin, head / c.group);
    const T *C = element_at<T>(c.C, rest.row, rest.begin, head / c.group);
    Token<T, TILES> token;
    UNROLLED (n, TILES) {
        token.B[n] = load_activation<ORDER>(B + place.first_key(n), keys - place.first_key(n));
        token.C[n] = load_activation<ORDER>(C + place.first_key(n), keys - place.first_key(n));
    }
    token.x = load_activation<ORDER>(element_at<T>(c.x, rest.row, rest.begin, head) + place.column,
                                     columns);
    token.z = load_activation<ORDER>(element_at<T>(c.z, rest.row, rest.begin, head) + place.column,
                                     c.z.data ? columns : 0);
    token.dt = request_if(exists, element_at(c.dt, rest.row, rest.begin, head), c.dt.dtype);
    return token;
}

// Every sum is an explicit fmaf, so that all instances give the same bits.
template <class T, int TILES>
DEVICE void advance(const Token<T, TILES> &token, Step step, RegisterTile (&state)[TILES],
                    float (&out)[4]) {
    const float decay = decay_factor(step.log_decay);
    float written[4];
    UNROLLED (column, 4) {
        written[column] = step.delta * float(token.x.x[column]);
        out[column] = 0;
    }
    UNROLLED (i, 4 * TILES)
        UNROLLED (column, 4) {
            float &s = state[i / 4][i % 4][column];
            s = fmaf(float(token.B[i / 4].x[i % 4]), written[column], decay * s);
            out[column] = fmaf(float(token.C[i / 4].x[i % 4]), s, out[column]);
        }
}

template <Order ORDER, class T, int TILES>
DEVICE void run_sequence(const ssd_call &c, const Place &place, int64_t sequence, int head) {
    const int64_t row_in = pool_row(c.state_in, c.sequences.slots_in, sequence);
    const int64_t row_out = pool_row(c.state_out, c.sequences.slots_out, sequence);
    span rest = sequence_span(c.sequences, sequence);
    if (rest.end - rest.begin >= c.work.shortest)
        return;

    Token<T, TILES> token = load_token<ORDER, T, TILES>(c, place, rest, head);
    const HeadRates rates(c, head);
    PendingLoad D[4];
    UNROLLED (i, 4)
        D[i] = request_skip(c, head, place.column + i);
    RegisterTile state[TILES];
    load_tiles<ORDER>(state, state_view(c.state_in, row_in, head, c.state_dim, 0, c.head_dim),
                      place);
#pragma unroll 1
    while (rest.begin < rest.end) {
        float out[4];
        advance(token, rates.step(c, token.dt), state, out);
        place.sum_over_keys(out);
        UNROLLED (i, 4) {
            out[i] = fmaf(D[i].value(c.D.dtype), float(token.x.x[i]), out[i]);
            if (c.z.data)
                out[i] *= silu(float(token.z.x[i]));
        }
        store_output<ORDER, T>(c.out, rest, head, place, c.head_dim, out);
        if (++rest.begin < rest.end)
            token = load_token<ORDER, T, TILES>(c, place, rest, head);
    }
    store_tiles<ORDER>(state, state_view(c.state_out, row_out, head, c.state_dim, 0, c.head_dim),
                       place);
}

template <Order ORDER, class T, int TILES>
__global__ void __launch_bounds__(DecodeGrid<TILES>::THREADS,
                                  ORDER == IRREGULAR || sizeof(T) == 4 ? 1 : RESIDENT<TILES>)
    decode_kernel(const __grid_constant__ ssd_call c, const DecodeGrid<TILES> grid) {
    grid.template take<ORDER>(c, [&](const Place &place, int64_t sequence, int head) {
        run_sequence<ORDER, T, TILES>(c, place, sequence, head);
    });
}

template <int TILES>
cudaError_t launch_tiles(const ssd_call &c, cudaStream_t stream) {
    DecodeGrid<TILES> grid(c.sequences.count, c.heads, c.state_dim, c.head_dim);
    const Order order = order_of(c.state_dim, c.head_dim, {&c.x, &c.z, &c.B, &c.C, &c.out},
                                 c.state_in, c.state_out);
    return with_float_type(c.x.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel = order == ALONG_COLUMNS ? decode_kernel<ALONG_COLUMNS, T, TILES>
                            : order == ALONG_KEYS  ? decode_kernel<ALONG_KEYS, T, TILES>
                                                   : decode_kernel<IRREGULAR, T, TILES>;
        return grid.run(kernel, c, stream);
    });
}

} // namespace

// Fewer squares shorten a lone step, as long as a warp still has whole sectors of each key's row.
// They set the order of the sums, so the choice may depend on nothing but the state's size.
cudaError_t launch_ssd_recurrent(const ssd_call *c, cudaStream_t stream) {
    return c->state_dim <= 128 ? launch_tiles<MOST_TILES / 2>(*c, stream)
                               : launch_tiles<MOST_TILES>(*c, stream);
}
