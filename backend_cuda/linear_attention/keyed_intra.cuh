// What the keyed form's two intra-chunk kernels share: their chunks, and the end of a record.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_KEYED_INTRA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_KEYED_INTRA_CUH

#include "backend_cuda/linear_attention/keyed.cuh"
#include "backend_cuda/primitives/lanes.cuh"
#include "core/families/conditioning.h"

constexpr int INTRA_THREADS = 128;
constexpr int PASS_KEYS = 64; // that are taken at once

inline int64_t count_keyed_chunks(const attention_call &c) {
    return c.work.chunk_bound * (c.work.chunk_tokens / CHUNK);
}

// Returns the tokens of a chunk, which are none if it does not exist.
DEVICE span keyed_chunk_at(const attention_call &c, int64_t chunk) {
    const int shift = c.work.chunk_tokens == CHUNK ? 0 : 2;
    static_assert(CHECKPOINT_CHUNKS == 4);
    if (chunk >> shift >= c.work.chunk_bound)
        return {};
    return cut(listed_chunk(c.sequences, c.work, unsigned(chunk >> shift)),
               chunk & ((1 << shift) - 1), CHUNK);
}

template <class Update>
struct alignas(PIECE) IntraScratch {
    float triangle[Update::READERS][Update::WRITERS][CHUNK][CHUNK + 4];
    float factor[2][CHUNK];
    float beta[CHUNK];
};

DEVICE float sum_over_half_warp(float x) {
    UNROLLED (round, 4)
        x += __shfl_xor_sync(ALL_LANES, x, 1 << round);
    return x;
}

// Stores four adjacent elements of a tile. Unless `low` is 0, what rounding them loses goes that
// many bytes further on.
template <class T, class Filled>
DEVICE void store_terms(Filled &tile, int row, int column, int low, const float *values) {
    Vec4<T> vec4;
    UNROLLED (i, 4)
        vec4.x[i] = T(values[i]);
    *reinterpret_cast<Vec4<T> *>(tile.at(row, column)) = vec4;
    if (!IS_F32<T> && low) {
        UNROLLED (i, 4)
            vec4.x[i] = T(values[i] - float(vec4.x[i]));
        *reinterpret_cast<Vec4<T> *>(tile.at(row, column) + low) = vec4;
    }
}

// Replaces <a, b> by T, a row to a lane, and returns whether the chunk is ill-conditioned.
DEVICE bool invert(float (&triangle)[CHUNK][CHUNK + 4]) {
    const int i = lane_index() % CHUNK;
    const float own = triangle[i][i];
    float below = 0;
    float row[CHUNK];
    UNROLLED (j, CHUNK) {
        below = j < i ? fmaf(triangle[i][j], triangle[i][j], below) : below;
        row[j] = j == i ? 1 : 0;
    }
    UNROLLED (back, CHUNK)
        UNROLLED (j, CHUNK - 1 - back)
            row[j] = fmaf(row[CHUNK - 1 - back], triangle[CHUNK - 1 - back][j], row[j]);
    __syncwarp();
    UNROLLED (j, CHUNK)
        triangle[i][j] = row[j];
    __syncwarp();
    return is_ill_conditioned(sum_over_half_warp(below), sum_over_half_warp(own * own),
                              sum_over_half_warp(reflection_of(-own)), CHUNK);
}

// A half-warp stores the triangles and the factors, a row to a lane. It returns whether the chunk
// is ill-conditioned.
template <class T, class Update>
DEVICE bool finish_record(IntraScratch<Update> &shared, KeyedRecord<T, Update> &record, int low) {
    const int lane = lane_index() % CHUNK;
    bool is_ill = false;
    __syncwarp();
    if constexpr (Update::WRITERS == 2) // a does not see its own token's k
        shared.triangle[READER_A][WITH_V][lane][lane] = 0;
    if constexpr (Update::RECALLS)
        is_ill = invert(shared.triangle[READER_A][WITH_E]);
    UNROLLED (reader, Update::READERS)
        UNROLLED (writer, Update::WRITERS)
            UNROLLED (n, CHUNK / 4)
                store_terms<T>(record.triangle[reader][writer], lane, 4 * n, low,
                               &shared.triangle[reader][writer][lane][4 * n]);
    UNROLLED (which, 2)
        record.factor[which][lane] = shared.factor[which][lane];
    return is_ill;
}

// Takes every chunk in f32, and in bf16 those that are marked as ill-conditioned.
cudaError_t launch_exact_intra(const attention_call &c, cudaStream_t stream);

#endif
