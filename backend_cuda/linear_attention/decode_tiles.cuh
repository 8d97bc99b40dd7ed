// How the decode kernel holds a head's state [keys, columns] in a warp's registers.
//
// A warp owns all keys of some columns, so it needs no barrier and no shared memory. A lane holds
// TILES register tiles of 4 keys by the same 4 columns. A tile moves as four vec4s in either memory
// order. The order changes only which lane holds which tile, and never the order of a sum.
//
// With columns adjacent, a warp reads half of each 128-byte line. Giving it whole rows would need
// sums across warps, and gains only 4%.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_DECODE_TILES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_DECODE_TILES_CUH

#include "backend_cuda/common/sequences.cuh"
#include "backend_cuda/linear_attention/call.h"
#include "backend_cuda/primitives/cp_async.cuh"

#include <initializer_list>

// A block's warps together use whole cache lines in either memory order. Eight such blocks keep 128
// KiB of state in flight on a multiprocessor. Calls too small to fill those are spread better by
// blocks of one warp.
constexpr int BLOCK_TILES = 8; // of one lane, summed over the block's warps
constexpr int DECODE_BLOCKS = 8;
constexpr int MOST_TILES = 4;

// A decode step is so short that every instruction counts. The usual case, in which every vec4 is
// whole and aligned, therefore has a kernel instance for each memory order of the pools.
enum Order { ALONG_COLUMNS, ALONG_KEYS, IRREGULAR };

using RegisterTile = float[4][4]; // [key][column]

// This lane's place among the `key_lanes` lanes that share its columns.
struct Place {
    int key_lanes;
    int key_lane;
    int spacing; // between those lanes in the warp
    int column;

    // Returns the place in the warp that has this index among its head's. Neighbouring lanes take
    // tiles that are neighbours in memory.
    template <Order ORDER>
    static DEVICE Place of(int log2_key_lanes, int warp) {
        const int key_lanes = 1 << log2_key_lanes;
        const int column_lanes = WARP >> log2_key_lanes;
        const int lane = lane_index();
        const int first_vec4 = warp * column_lanes;
        return ORDER == ALONG_KEYS ? Place{key_lanes, lane & (key_lanes - 1), 1,
                                           4 * (first_vec4 + (lane >> log2_key_lanes))}
                                   : Place{key_lanes, lane * key_lanes / WARP, column_lanes,
                                           4 * (first_vec4 + (lane & (column_lanes - 1)))};
    }

    DEVICE int first_key(int tile) const {
        return 4 * (tile * key_lanes + key_lane);
    }

    template <int COUNT>
    DEVICE void sum_over_keys(float (&x)[COUNT]) const {
#pragma unroll 1
        for (int step = spacing; step < key_lanes * spacing; step *= 2)
            UNROLLED (i, COUNT)
                x[i] += __shfl_xor_sync(ALL_LANES, x[i], step);
    }
};

// Loads a vec4 of an activation, of which `count` elements exist.
template <Order ORDER, class T>
DEVICE Vec4<T> load_activation(const T *from, int count) {
    if constexpr (ORDER == IRREGULAR)
        return load_vec4(from, count, sizeof(T));
    return load_vec4_if(count > 0, from);
}

template <Order ORDER, class T>
DEVICE void store_activation(T *to, int count, const float (&x)[4]) {
    if constexpr (ORDER == IRREGULAR)
        store_vec4(to, count, sizeof(T), x);
    else if (count > 0)
        store_vec4(to, 4, sizeof(Vec4<T>), x);
}

template <Order ORDER>
DEVICE float &in_vec4(RegisterTile &x, int which, int i) {
    return ORDER == ALONG_KEYS ? x[i][which] : x[which][i];
}

// Calls `move(tile, vec4, address, exists)` for each vec4 of this lane, in a pool of type T.
template <Order ORDER, int TILES, class T, class Move>
DEVICE void for_each_vec4(const StateView &s, const Place &place, Move move) {
    const int64_t key_stride = ORDER == ALONG_KEYS ? 1 : s.key_stride;
    const int64_t column_stride = ORDER == ALONG_KEYS ? s.column_stride : 1;
    T *corner = reinterpret_cast<T *>(s.data) + place.first_key(0) * key_stride +
                place.column * column_stride;
    UNROLLED (n, TILES) {
        UNROLLED (which, 4)
            move(n, which, corner + which * (ORDER == ALONG_KEYS ? column_stride : key_stride),
                 s.holds(place.first_key(n), place.column));
        corner += 4 * place.key_lanes * key_stride;
    }
}

template <Order ORDER, int TILES>
DEVICE void prefetch_tiles(const StateView &s, const Place &place) {
    const int64_t pitch =
        (ORDER == ALONG_KEYS ? s.column_stride : s.key_stride) * float_bytes(s.dtype);
#pragma unroll 1
    for (int n = 0; n < TILES && s.holds(place.first_key(n), place.column); n++)
        UNROLLED (which, 4)
            prefetch_to_l2(s.at(place.first_key(n), place.column) + which * pitch);
}

// These two are not inlined, because each is called 64 times.
static __device__ __noinline__ float load_element(StateView s, int key, int column) {
    return request_if(s.holds(key, column), s.at(key, column), s.dtype).value(s.dtype);
}

static __device__ __noinline__ void store_element(StateView s, int key, int column, float x) {
    if (s.holds(key, column))
        store_float(s.at(key, column), s.dtype, x);
}

template <Order ORDER, int TILES>
DEVICE void load_tiles(RegisterTile (&state)[TILES], const StateView &s, const Place &place) {
    if constexpr (ORDER == IRREGULAR) {
        UNROLLED (n, TILES)
            UNROLLED (e, 16)
                state[n][e / 4][e % 4] =
                    load_element(s, place.first_key(n) + e / 4, place.column + e % 4);
    } else {
        with_float_type(s.data ? s.dtype : LR_F32, [&](auto type) {
            using T = decltype(type);
            Vec4<T> loaded[TILES][4];
            for_each_vec4<ORDER, TILES, T>(s, place,
                                           [&](int n, int which, const T *from, bool exists) {
                                               loaded[n][which] = load_vec4_if(exists, from);
                                           });
            UNROLLED (n, TILES)
                UNROLLED (e, 16)
                    in_vec4<ORDER>(state[n], e / 4, e % 4) = float(loaded[n][e / 4].x[e % 4]);
        });
    }
}

template <Order ORDER, int TILES>
DEVICE void store_tiles(RegisterTile (&state)[TILES], const StateView &s, const Place &place) {
    if constexpr (ORDER == IRREGULAR) {
        UNROLLED (n, TILES)
            UNROLLED (e, 16)
                store_element(s, place.first_key(n) + e / 4, place.column + e % 4,
                              state[n][e / 4][e % 4]);
    } else {
        with_float_type(s.dtype, [&](auto type) {
            using T = decltype(type);
            for_each_vec4<ORDER, TILES, T>(s, place, [&](int n, int which, T *to, bool exists) {
                float x[4];
                UNROLLED (i, 4)
                    x[i] = in_vec4<ORDER>(state[n], which, i);
                store_activation<ORDER>(to, exists, x);
            });
        });
    }
}

// Stores this lane's columns of a token's output, which is of type T or f32.
template <Order ORDER, class T>
DEVICE void store_output(const view &out, const span &rest, int head, const Place &place,
                         int columns, const float (&values)[4]) {
    char *to = element_at(out, rest.row, rest.begin, head, place.column);
    const int count = place.key_lane ? 0 : columns - place.column;
    if (out.dtype == LR_F32)
        store_activation<ORDER>(reinterpret_cast<float *>(to), count, values);
    else
        store_activation<ORDER>(reinterpret_cast<T *>(to), count, values);
}

// Calls `work` once its inputs are ready. Beside a state pass they already are, and only the first
// block waits, so that this kernel ends after that pass.
template <class Work>
DEVICE void after_previous_kernel(const attention_call &c, Work work) {
    if (!c.decodes_beside)
        pdl_wait();
    work();
    if (c.decodes_beside && !(blockIdx.x | blockIdx.y | blockIdx.z))
        pdl_wait();
}

// How a decode launch shares out sequences, heads and columns.
template <int TILES>
class DecodeGrid {
    static constexpr int LANE_KEYS = 4 * TILES;
    int64_t sequences;
    int heads;
    int keys;
    int columns;

  public:
    bool prefetches = false;
    int log2_key_lanes;
    unsigned head_warps;

    static constexpr int THREADS = BLOCK_TILES / TILES * WARP;

    DecodeGrid(int64_t sequence_count, int head_count, int key_count, int column_count)
        : sequences(sequence_count), heads(head_count), keys(key_count), columns(column_count),
          log2_key_lanes(__builtin_ctzll(double_up(keys, LANE_KEYS) / LANE_KEYS)),
          head_warps(unsigned(ceil_div(columns, 4 * WARP >> log2_key_lanes))) {}

    template <class Snapshots>
    cudaError_t run(void (*kernel)(attention_call, DecodeGrid, Snapshots),
                    const attention_call &call, const Snapshots &snapshots, cudaStream_t stream) {
        const int64_t each = int64_t(heads) * head_warps;
        const bool fills = sequences * each * TILES >=
                           call.work.costs.multiprocessors * DECODE_BLOCKS * MOST_TILES;
        // A larger call is bound by memory however early it starts.
        prefetches |= !fills;
        const int warps = fills ? THREADS / WARP : 1;
        return launch_dependent(kernel, grid_by_sequence(ceil_div(each, warps), sequences),
                                warps * WARP, 0, stream, call, *this, snapshots);
    }

    // Calls `work(place, sequence, head)` if this warp has work.
    template <Order ORDER, class Work>
    DEVICE void take(const attention_call &c, Work work) const {
        pdl_trigger();
        const unsigned warp = blockIdx.x * (blockDim.x / WARP) + warp_index();
        const int head = int(warp / head_warps);
        const int64_t sequence = block_sequence();
        if (head >= heads || sequence >= sequences)
            return;
        const Place place = Place::of<ORDER>(log2_key_lanes, int(warp % head_warps));
        if (ORDER != IRREGULAR && prefetches)
            prefetch_tiles<ORDER, TILES>(
                state_view(c.args.state_in,
                           likely_pool_row(c.args.state_in, c.sequences.slots_in, sequence), head,
                           keys, 0, columns),
                place);
        after_previous_kernel(c, [&] { work(place, sequence, head); });
    }
};

inline bool has_whole_vec4s(const view &v, int axis) {
    return !v.dtype || (v.strides[axis] == 1 && (axis == 3 || v.strides[3] != 1) &&
                        v.alignment >= 4 * lr_dtype_size(v.dtype));
}

using Views = std::initializer_list<const view *>;

inline bool all_have_whole_vec4s(Views views, int axis) {
    for (const view *v : views)
        if (!has_whole_vec4s(*v, axis))
            return false;
    return true;
}

inline Order order_of(int keys, int columns, Views activations, Views pools) {
    if (keys % 4 || columns % 4 || !all_have_whole_vec4s(activations, 3))
        return IRREGULAR;
    return all_have_whole_vec4s(pools, 3)   ? ALONG_COLUMNS
           : all_have_whole_vec4s(pools, 2) ? ALONG_KEYS
                                            : IRREGULAR;
}

inline Order order_of(const attention_call &c, const view &snapshot_pool) {
    const attention_views &a = c.args;
    return order_of(c.key_dim, c.value_dim, {&a.q, &a.k, &a.v, &a.z, &a.a, &a.b, &a.out},
                    {&a.state_in, &a.state_out, &snapshot_pool});
}

#endif
