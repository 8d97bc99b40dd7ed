// The gated delta rule, a token at a time. This is the decode kernel.
//
//     u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = scale S^T q
//
// A warp owns all keys of some columns of one head, so it needs no barrier and no shared memory. A
// lane holds four 4x4 squares of the state: 16 keys of 4 columns. A square moves as four runs of
// four in either memory order, and the order changes only which lane holds what, never a sum. The
// state is read once and written once; nothing else of any size moves.
#include "backend_cuda/ops/gated_delta.h"
#include "backend_cuda/sequences.cuh"

#include <initializer_list>

namespace {

// Two warps together use whole cache lines of either memory order. Eight such blocks keep 128 KiB
// of state in flight on a multiprocessor. Until those are full, single warps spread the work
// better.
constexpr int WARPS = 2;
constexpr int RESIDENT = 8;
constexpr int SQUARES = 4;
constexpr int LANE_KEYS = 4 * SQUARES;

// A decode step is so short that every instruction counts. So the usual case, in which all runs of
// four are whole and aligned, has an instance for each memory order of the pools.
enum Runs { ALONG_COLUMNS, ALONG_KEYS, IRREGULAR };

using Square = float[4][4]; // [key][column]

// This lane's place among the `key_lanes` lanes that share its columns.
struct Place {
    int key_lanes;
    int key_lane;
    int spacing; // in the warp, between those lanes
    int column;

    DEVICE int first_key(int square) const {
        return 4 * (square * key_lanes + key_lane);
    }

    template <int COUNT>
    DEVICE void sum_over_keys(float (&x)[COUNT]) const {
#pragma unroll 1
        for (int step = spacing; step < key_lanes * spacing; step *= 2)
            UNROLLED (i, COUNT)
                x[i] += __shfl_xor_sync(ALL_LANES, x[i], step);
    }
};

// A run of an activation, of which `count` elements exist.
template <Runs RUNS, class T>
DEVICE Quad<T> load_run(const T *from, int count) {
    if constexpr (RUNS == IRREGULAR)
        return load_quad(from, count, sizeof(T));
    return load_quad_if(count > 0, from);
}

template <Runs RUNS, class T>
DEVICE void store_run(T *to, int count, const float (&x)[4]) {
    if constexpr (RUNS == IRREGULAR)
        store_quad(to, count, sizeof(T), x);
    else if (count > 0)
        store_quad(to, 4, sizeof(Quad<T>), x);
}

template <Runs RUNS>
DEVICE float &in_run(Square &x, int run, int i) {
    return RUNS == ALONG_KEYS ? x[i][run] : x[run][i];
}

// Calls `move(square, run, address, exists)` for each run of this lane, in a pool of type T.
template <Runs RUNS, class T, class Move>
DEVICE void for_each_run(const StateView &s, const Place &place, Move move) {
    const int64_t key_stride = RUNS == ALONG_KEYS ? 1 : s.key_stride;
    const int64_t column_stride = RUNS == ALONG_KEYS ? s.column_stride : 1;
    T *corner = reinterpret_cast<T *>(s.data) + place.first_key(0) * key_stride +
                place.column * column_stride;
    UNROLLED (n, SQUARES) {
        UNROLLED (run, 4)
            move(n, run, corner + run * (RUNS == ALONG_KEYS ? column_stride : key_stride),
                 s.holds(place.first_key(n), place.column));
        corner += 4 * place.key_lanes * key_stride;
    }
}

// Out of line, because there are 64 calls of each.
__device__ __noinline__ float load_element(StateView s, int key, int column) {
    return request_if(s.holds(key, column), s.at(key, column), s.dtype).value(s.dtype);
}

__device__ __noinline__ void store_element(StateView s, int key, int column, float x) {
    if (s.holds(key, column))
        store_float(s.at(key, column), s.dtype, x);
}

template <Runs RUNS>
DEVICE void load_squares(Square (&state)[SQUARES], const StateView &s, const Place &place) {
    if constexpr (RUNS == IRREGULAR) {
        UNROLLED (n, SQUARES)
            UNROLLED (e, 16)
                state[n][e / 4][e % 4] =
                    load_element(s, place.first_key(n) + e / 4, place.column + e % 4);
    } else {
        with_float_type(s.data ? s.dtype : LR_F32, [&](auto type) {
            using T = decltype(type);
            Quad<T> runs[SQUARES][4];
            for_each_run<RUNS, T>(s, place, [&](int n, int run, const T *from, bool exists) {
                runs[n][run] = load_quad_if(exists, from);
            });
            UNROLLED (n, SQUARES)
                UNROLLED (e, 16)
                    in_run<RUNS>(state[n], e / 4, e % 4) = float(runs[n][e / 4].x[e % 4]);
        });
    }
}

template <Runs RUNS>
DEVICE void store_squares(Square (&state)[SQUARES], const StateView &s, const Place &place) {
    if constexpr (RUNS == IRREGULAR) {
        UNROLLED (n, SQUARES)
            UNROLLED (e, 16)
                store_element(s, place.first_key(n) + e / 4, place.column + e % 4,
                              state[n][e / 4][e % 4]);
    } else {
        with_float_type(s.dtype, [&](auto type) {
            using T = decltype(type);
            for_each_run<RUNS, T>(s, place, [&](int n, int run, T *to, bool exists) {
                float x[4];
                UNROLLED (i, 4)
                    x[i] = in_run<RUNS>(state[n], run, i);
                store_run<RUNS>(to, exists, x);
            });
        });
    }
}

// One token's inputs as they come from memory.
template <class T>
struct Token {
    Quad<T> q[SQUARES];
    Quad<T> k[SQUARES];
    Quad<T> v;
    Arriving log_decay;
    Arriving beta;
};

template <Runs RUNS, class T>
DEVICE Token<T> load_token(const delta_call &c, const Place &place, const span &rest, int head) {
    const bool exists = rest.begin < rest.end;
    const int key_dim = exists ? c.key_dim : 0;
    const T *q = element_at<T>(c.q, rest.row, rest.begin, head / c.group);
    const T *k = element_at<T>(c.k, rest.row, rest.begin, head / c.group);
    const T *v = element_at<T>(c.v, rest.row, rest.begin, head);
    Token<T> x;
    UNROLLED (n, SQUARES) {
        x.q[n] = load_run<RUNS>(q + place.first_key(n), key_dim - place.first_key(n));
        x.k[n] = load_run<RUNS>(k + place.first_key(n), key_dim - place.first_key(n));
    }
    x.v = load_run<RUNS>(v + place.column, exists ? c.value_dim - place.column : 0);
    x.beta = request_if(exists, element_at(c.beta, rest.row, rest.begin, head), c.beta.dtype);
    x.log_decay =
        request_if(exists, element_at(c.log_decay, rest.row, rest.begin, head), c.log_decay.dtype);
    return x;
}

// As out = decay S^T q + (q . k) u, with the old S, one exchange between lanes serves the step.
// Every sum is an explicit fmaf, so that all instances give the same bits.
template <class T>
DEVICE void step(const delta_call &c, const Place &place, const Token<T> &token,
                 Square (&state)[SQUARES], float (&out)[4]) {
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

template <Runs RUNS, class T>
DEVICE void run_sequence(const delta_call &c, const Place &place, int64_t sequence, int head) {
    const int64_t row_in = pool_row(c.state_in, c.sequences.slots_in, sequence);
    const int64_t row_out = pool_row(c.state_out, c.sequences.slots_out, sequence);
    span rest = sequence_span(c.sequences, sequence);
    if (rest.end - rest.begin >= c.work.shortest)
        return;

    Token<T> token = load_token<RUNS, T>(c, place, rest, head);
    Square state[SQUARES];
    load_squares<RUNS>(state, state_view(c.state_in, row_in, head, c.key_dim, 0, c.value_dim),
                       place);
#pragma unroll 1
    while (rest.begin < rest.end) {
        float out[4];
        step(c, place, token, state, out);
        char *to = element_at(c.out, rest.row, rest.begin, head, place.column);
        const int count = place.key_lane ? 0 : c.value_dim - place.column;
        if (c.out.dtype == LR_F32)
            store_run<RUNS>(reinterpret_cast<float *>(to), count, out);
        else
            store_run<RUNS>(reinterpret_cast<T *>(to), count, out);
        if (++rest.begin < rest.end)
            token = load_token<RUNS, T>(c, place, rest, head);
    }
    store_squares<RUNS>(state, state_view(c.state_out, row_out, head, c.key_dim, 0, c.value_dim),
                        place);
}

// Neighbouring lanes take neighbouring squares along the runs.
template <Runs RUNS, class T>
__global__ void __launch_bounds__(WARPS *WARP, RUNS == IRREGULAR || sizeof(T) == 4 ? 1 : RESIDENT)
    recurrent_kernel(const __grid_constant__ delta_call c, int log2_key_lanes,
                     unsigned head_warps) {
    const unsigned warp = blockIdx.x * (blockDim.x / WARP) + warp_index();
    const int head = int(warp / head_warps);
    const int64_t sequence = int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
    if (head >= c.heads || sequence >= c.sequences.count)
        return;
    const int key_lanes = 1 << log2_key_lanes;
    const int column_lanes = WARP >> log2_key_lanes;
    const int lane = lane_index();
    const int first_quad = int(warp % head_warps) * column_lanes;
    const Place place = RUNS == ALONG_KEYS ? Place{key_lanes, lane & (key_lanes - 1), 1,
                                                   4 * (first_quad + (lane >> log2_key_lanes))}
                                           : Place{key_lanes, lane * key_lanes / WARP, column_lanes,
                                                   4 * (first_quad + (lane & (column_lanes - 1)))};
    run_sequence<RUNS, T>(c, place, sequence, head);
}

bool has_whole_runs(const view &v, int axis) {
    return !v.data || (v.strides[axis] == 1 && (axis == 3 || v.strides[3] != 1) &&
                       v.alignment >= 4 * lr_dtype_size(v.dtype));
}

Runs runs_of(const delta_call &c) {
    if (c.key_dim % 4 || c.value_dim % 4)
        return IRREGULAR;
    for (const view *activation : {&c.q, &c.k, &c.v, &c.out})
        if (!has_whole_runs(*activation, 3))
            return IRREGULAR;
    if (has_whole_runs(c.state_in, 3) && has_whole_runs(c.state_out, 3))
        return ALONG_COLUMNS;
    return has_whole_runs(c.state_in, 2) && has_whole_runs(c.state_out, 2) ? ALONG_KEYS : IRREGULAR;
}

} // namespace

cudaError_t launch_delta_recurrent(const delta_call *call, cudaStream_t stream) {
    constexpr int MAX_GRID_Y = 65535;
    const int key_lanes = int(double_up(call->key_dim, LANE_KEYS)) / LANE_KEYS;
    const int64_t head_warps = divide_up(call->value_dim, 4 * WARP / key_lanes);
    const int64_t all_warps = call->sequences.count * call->heads * head_warps;
    const int warps = all_warps < call->work.pacing.multiprocessors * RESIDENT ? 1 : WARPS;
    const dim3 grid(unsigned(divide_up(call->heads * head_warps, warps)),
                    unsigned(least(call->sequences.count, MAX_GRID_Y)),
                    unsigned(divide_up(call->sequences.count, MAX_GRID_Y)));
    const Runs runs = runs_of(*call);
    return with_float_type(call->q.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel = runs == ALONG_COLUMNS ? recurrent_kernel<ALONG_COLUMNS, T>
                            : runs == ALONG_KEYS  ? recurrent_kernel<ALONG_KEYS, T>
                                                  : recurrent_kernel<IRREGULAR, T>;
        return launch(kernel, grid, warps * WARP, 0, stream, *call, __builtin_ctz(key_lanes),
                      unsigned(head_warps));
    });
}
