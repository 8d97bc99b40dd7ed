// Loads and stores a transposed state that is held in accumulators. Block [m][d] has columns 16 m
// and up as its rows, and keys 16 d and up as its columns. Both memory orders move whole sectors.
//
// A lane moves over a hundred elements in code that runs only once, so its time is that of fetching
// the instructions. Whole f32 blocks therefore have paths of their own, with no predicates and few
// addresses.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_STATE_BLOCKS_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_STATE_BLOCKS_CUH

#include "backend_cuda/common/sequences.cuh"
#include "backend_cuda/primitives/tile.cuh"

// Calls `move(x, address, exists)` for each element of this lane.
template <int STRIPS, int KEY_BLOCKS, class Move>
DEVICE void for_any_elements(Accumulator (&state)[STRIPS][KEY_BLOCKS], const StateView &s,
                             int first_key, int first_column, Move move) {
    const int64_t one_key = s.key_stride * float_bytes(s.dtype);
    UNROLLED (m, STRIPS)
        UNROLLED (half, 2) {
            const int column = first_column + m * BLOCK + row_of(2 * half);
            const int key = first_key + column_of(0);
            const int keys_left = s.holds(0, column) ? s.keys - key : 0;
            char *address = s.at(key, column);
            UNROLLED (eighth, 2 * KEY_BLOCKS) {
                float *pair = state[m][eighth / 2].x + eighth % 2 * 4 + 2 * half;
                move(pair[0], address, 8 * eighth < keys_left);
                move(pair[1], address + one_key, 8 * eighth + 1 < keys_left);
                address += 8 * one_key;
            }
        }
}

// The fast path. If every element exists, is f32 and has an adjacent axis, this moves them all and
// returns true.
template <bool STORE, int STRIPS, int KEY_BLOCKS>
DEVICE bool move_whole(Accumulator (&state)[STRIPS][KEY_BLOCKS], const StateView &s, int first_key,
                       int first_column) {
    if (s.dtype != LR_F32 || s.alignment < int(sizeof(float2)) ||
        !s.holds(first_key + KEY_BLOCKS * BLOCK - 1, first_column + STRIPS * BLOCK - 1))
        return false;
    auto *at = reinterpret_cast<float *>(s.at(first_key + column_of(0), first_column + row_of(0)));
    __builtin_assume(__isGlobal(at));
    if (s.column_stride == 1) {
        UNROLLED (key, 4 * KEY_BLOCKS) {
            UNROLLED (row, 2 * STRIPS) {
                float &x = state[row / 2][key / 4].x[key / 2 % 2 * 4 + row % 2 * 2 + key % 2];
                STORE ? at[8 * row] = x : x = at[8 * row];
            }
            at += (key % 2 ? 7 : 1) * s.key_stride;
        }
        return true;
    }
    UNROLLED (row, 2 * STRIPS) {
        UNROLLED (eighth, 2 * KEY_BLOCKS) {
            float *x = state[row / 2][eighth / 2].x + eighth % 2 * 4 + row % 2 * 2;
            float2 &pair = *reinterpret_cast<float2 *>(at + 8 * eighth);
            if constexpr (STORE) {
                pair = {x[0], x[1]};
            } else {
                const float2 loaded = pair;
                x[0] = loaded.x;
                x[1] = loaded.y;
            }
        }
        at += 8 * s.column_stride;
    }
    return true;
}

template <int STRIPS, int KEY_BLOCKS, class Convert>
DEVICE void convert_state(Accumulator (&state)[STRIPS][KEY_BLOCKS], Convert convert) {
    UNROLLED (m, STRIPS)
        UNROLLED (d, KEY_BLOCKS)
            UNROLLED (e, 8)
                state[m][d].x[e] = convert(state[m][d].x[e]);
}

template <int STRIPS, int KEY_BLOCKS>
DEVICE void load_state(Accumulator (&state)[STRIPS][KEY_BLOCKS], const StateView s, int first_key,
                       int first_column) {
    if (!s.data) {
        UNROLLED (m, STRIPS)
            UNROLLED (d, KEY_BLOCKS)
                state[m][d] = {};
        return;
    }
    if (move_whole<false>(state, s, first_key, first_column))
        return;
    if (s.dtype == LR_F32) {
        for_any_elements(state, s, first_key, first_column, [](float &x, char *from, bool exists) {
            x = __uint_as_float(load_if<4>(exists, from));
        });
        return;
    }
    for_any_elements(state, s, first_key, first_column, [](float &x, char *from, bool exists) {
        x = __uint_as_float(load_if<2>(exists, from));
    });
    convert_state(state, [&](float x) { return widen(__float_as_uint(x), s.dtype); });
}

// Sets a strip to the rows of the identity from `first_row` on.
template <int KEY_BLOCKS>
DEVICE void set_identity(Accumulator (&strip)[KEY_BLOCKS], int first_row) {
    const int lead = first_row + row_of(0) - column_of(0);
    UNROLLED (d, KEY_BLOCKS)
        UNROLLED (e, 8)
            strip[d].x[e] = lead == d * BLOCK + column_step(e) - row_step(e) ? 1 : 0;
}

// Stores the state, and leaves the accumulators undefined.
template <int STRIPS, int KEY_BLOCKS>
DEVICE void store_state(Accumulator (&state)[STRIPS][KEY_BLOCKS], const StateView s, int first_key,
                        int first_column) {
    if (!s.data || move_whole<true>(state, s, first_key, first_column))
        return;
    if (s.dtype == LR_F16)
        convert_state(state, [](float x) { return __uint_as_float(pack_pair<f16>(x, 0)); });
    if (s.dtype == LR_BF16)
        convert_state(state, [](float x) { return __uint_as_float(pack_pair<bf16>(x, 0)); });
    for_any_elements(state, s, first_key, first_column, [&](float x, char *to, bool exists) {
        store_bits_if(exists, to, s.dtype, __float_as_uint(x));
    });
}

#endif
