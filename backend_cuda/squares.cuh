// A head's state [keys, columns] in a warp's registers, for kernels that take a token at a time.
//
// A warp owns all keys of some columns, so it needs no barrier and no shared memory. A lane holds
// SQUARES 4x4 squares of the same 4 columns. A square moves as four runs of four in either memory
// order, and the order changes only which lane holds what, never a sum.
#ifndef BACKEND_CUDA_SQUARES_CUH
#define BACKEND_CUDA_SQUARES_CUH

#include "backend_cuda/async.cuh"
#include "backend_cuda/sequences.cuh"

#include <initializer_list>

// A block's warps together use whole cache lines of either memory order. Eight such blocks keep 128
// KiB of state in flight on a multiprocessor. Until those are full, single warps spread the work
// better.
constexpr int BLOCK_SQUARES = 8; // of one lane from each warp
constexpr int SQUARE_BLOCKS = 8;
constexpr int MOST_SQUARES = 4;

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
template <Runs RUNS, int SQUARES, class T, class Move>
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

template <Runs RUNS, int SQUARES>
DEVICE void prefetch_squares(const StateView &s, const Place &place) {
    const int64_t pitch =
        (RUNS == ALONG_KEYS ? s.column_stride : s.key_stride) * float_bytes(s.dtype);
#pragma unroll 1
    for (int n = 0; n < SQUARES && s.holds(place.first_key(n), place.column); n++)
        UNROLLED (run, 4)
            prefetch_to_l2(s.at(place.first_key(n), place.column) + run * pitch);
}

// Out of line, because there are 64 calls of each.
static __device__ __noinline__ float load_element(StateView s, int key, int column) {
    return request_if(s.holds(key, column), s.at(key, column), s.dtype).value(s.dtype);
}

static __device__ __noinline__ void store_element(StateView s, int key, int column, float x) {
    if (s.holds(key, column))
        store_float(s.at(key, column), s.dtype, x);
}

template <Runs RUNS, int SQUARES>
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
            for_each_run<RUNS, SQUARES, T>(s, place,
                                           [&](int n, int run, const T *from, bool exists) {
                                               runs[n][run] = load_quad_if(exists, from);
                                           });
            UNROLLED (n, SQUARES)
                UNROLLED (e, 16)
                    in_run<RUNS>(state[n], e / 4, e % 4) = float(runs[n][e / 4].x[e % 4]);
        });
    }
}

template <Runs RUNS, int SQUARES>
DEVICE void store_squares(Square (&state)[SQUARES], const StateView &s, const Place &place) {
    if constexpr (RUNS == IRREGULAR) {
        UNROLLED (n, SQUARES)
            UNROLLED (e, 16)
                store_element(s, place.first_key(n) + e / 4, place.column + e % 4,
                              state[n][e / 4][e % 4]);
    } else {
        with_float_type(s.dtype, [&](auto type) {
            using T = decltype(type);
            for_each_run<RUNS, SQUARES, T>(s, place, [&](int n, int run, T *to, bool exists) {
                float x[4];
                UNROLLED (i, 4)
                    x[i] = in_run<RUNS>(state[n], run, i);
                store_run<RUNS>(to, exists, x);
            });
        });
    }
}

// Stores this lane's columns of a token's output, which is of type T or f32.
template <Runs RUNS, class T>
DEVICE void store_output(const view &out, const span &rest, int head, const Place &place,
                         int columns, const float (&values)[4]) {
    char *to = element_at(out, rest.row, rest.begin, head, place.column);
    const int count = place.key_lane ? 0 : columns - place.column;
    if (out.dtype == LR_F32)
        store_run<RUNS>(reinterpret_cast<float *>(to), count, values);
    else
        store_run<RUNS>(reinterpret_cast<T *>(to), count, values);
}

// How a launch shares out sequences, heads and columns.
template <int SQUARES>
class SquareGrid {
    static constexpr int LANE_KEYS = 4 * SQUARES;
    static constexpr int MAX_GRID_Y = 65535;
    int64_t sequences;
    int heads;
    int keys;
    int columns;
    int log2_key_lanes;
    unsigned head_warps;
    bool prefetches = false;

  public:
    static constexpr int THREADS = BLOCK_SQUARES / SQUARES * WARP;

    SquareGrid(int64_t sequence_count, int head_count, int key_count, int column_count)
        : sequences(sequence_count), heads(head_count), keys(key_count), columns(column_count),
          log2_key_lanes(__builtin_ctzll(double_up(keys, LANE_KEYS) / LANE_KEYS)),
          head_warps(unsigned(divide_up(columns, 4 * WARP >> log2_key_lanes))) {}

    template <class Call>
    cudaError_t run(void (*kernel)(Call, SquareGrid), const Call &call, cudaStream_t stream) {
        const int64_t each = int64_t(heads) * head_warps;
        const bool fills = sequences * each * SQUARES >=
                           call.work.pacing.multiprocessors * SQUARE_BLOCKS * MOST_SQUARES;
        prefetches = !fills; // a longer call is bound by memory whenever it starts
        const int warps = fills ? THREADS / WARP : 1;
        const dim3 grid(unsigned(divide_up(each, warps)), unsigned(least(sequences, MAX_GRID_Y)),
                        unsigned(divide_up(sequences, MAX_GRID_Y)));
        return launch_early(kernel, grid, warps * WARP, 0, stream, call, *this);
    }

    // Calls `work(place, sequence, head)` if this warp has any. Neighbouring lanes take
    // neighbouring squares along the runs.
    template <Runs RUNS, class Call, class Work>
    DEVICE void take(const Call &c, Work work) const {
        admit_successor();
        const unsigned warp = blockIdx.x * (blockDim.x / WARP) + warp_index();
        const int head = int(warp / head_warps);
        const int64_t sequence = int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
        if (head >= heads || sequence >= sequences)
            return;
        const int key_lanes = 1 << log2_key_lanes;
        const int column_lanes = WARP >> log2_key_lanes;
        const int lane = lane_index();
        const int first_quad = int(warp % head_warps) * column_lanes;
        const Place place = RUNS == ALONG_KEYS
                                ? Place{key_lanes, lane & (key_lanes - 1), 1,
                                        4 * (first_quad + (lane >> log2_key_lanes))}
                                : Place{key_lanes, lane * key_lanes / WARP, column_lanes,
                                        4 * (first_quad + (lane & (column_lanes - 1)))};
        if (RUNS != IRREGULAR && prefetches)
            prefetch_squares<RUNS, SQUARES>(
                state_view(c.state_in, likely_pool_row(c.state_in, c.sequences.slots_in, sequence),
                           head, keys, 0, columns),
                place);
        follow_predecessor();
        work(place, sequence, head);
    }
};

inline bool has_whole_runs(const view &v, int axis) {
    return !v.data || (v.strides[axis] == 1 && (axis == 3 || v.strides[3] != 1) &&
                       v.alignment >= 4 * lr_dtype_size(v.dtype));
}

inline Runs runs_of(int keys, int columns, std::initializer_list<const view *> activations,
                    const view &state_in, const view &state_out) {
    if (keys % 4 || columns % 4)
        return IRREGULAR;
    for (const view *activation : activations)
        if (!has_whole_runs(*activation, 3))
            return IRREGULAR;
    if (has_whole_runs(state_in, 3) && has_whole_runs(state_out, 3))
        return ALONG_COLUMNS;
    return has_whole_runs(state_in, 2) && has_whole_runs(state_out, 2) ? ALONG_KEYS : IRREGULAR;
}

#endif
