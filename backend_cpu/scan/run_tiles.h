/* A tile is a few rows of adjacent channels, held as f32 with one channel in each lane. Its rows
 * are the tokens of a run, or a state's elements. Only run_tiles.c deals with a tensor's type and
 * memory order. */
#ifndef BACKEND_CPU_SCAN_RUN_TILES_H
#define BACKEND_CPU_SCAN_RUN_TILES_H

#include "backend_cpu/primitives/simd/functions.h"
#include "backend_cpu/runtime/device.h"
#include "backend_cpu/runtime/view.h"

enum {
    /* A run of this many tokens is a cache line along time, and lies between two checkpoints. */
    RUN = 16,
    /* These make four cache lines along the channels. */
    TILE_CHANNELS = 64,
    TILE_VECTORS = TILE_CHANNELS / LANES,
};

typedef vec tile_row[TILE_VECTORS];

/* Where a tile lies in a tensor. */
typedef struct {
    /* A null tile loads as zeros, and ignores stores. */
    void *data;
    int32_t dtype;
    int64_t rows;
    int64_t channels;
    int64_t row_step;
    int64_t channel_step;
} tile_view;

/* The last vector of each row is padded with zeros. */
void FOR_ISA(load_tile)(tile_view from, tile_row *to);
void FOR_ISA(store_tile)(tile_view to, const tile_row *from);
#define load_tile FOR_ISA(load_tile)
#define store_tile FOR_ISA(store_tile)

/* A slice is the channels of one tile. */
typedef struct {
    int64_t first;
    int64_t count;
} slice;

INLINE int slice_vectors(slice channels) {
    return (int)ceil_div(channels.count, LANES);
}

/* Channels are independent, so a pass that does not sum over them narrows its slices until every
 * thread has one. If time is the adjacent axis, all channels may fall in one set of the cache, so
 * slices are narrower still. */
static inline int64_t slice_width(const job *j, const lr_tensor *input, int64_t channels,
                                  int64_t side_by_side) {
    const int64_t share = ceil_div(channels, ceil_div(j->device->threads, side_by_side));
    return min64(round_up(share, LANES),
                 view_has_dense_rows(input) ? TILE_CHANNELS : TILE_CHANNELS / 2);
}

static inline tile_view make_tile(void *origin, int32_t dtype, int64_t rows, int64_t row_step,
                                  slice channels, int64_t channel_step) {
    char *data = origin && rows > 0
                     ? (char *)origin + channels.first * channel_step * float_bytes(dtype)
                     : NULL;
    return (tile_view){data, dtype, max64(rows, 0), channels.count, row_step, channel_step};
}

/* Returns run `run` of `tokens` in a tensor [batch, time, channels]. A run outside them has no
 * rows. */
static inline tile_view run_tile(const lr_tensor *view, span tokens, int64_t run, slice channels) {
    const int64_t begin = tokens.begin + run * RUN;
    const int64_t rows = run < 0 ? 0 : min64(tokens.end - begin, RUN);
    return make_tile(view->dtype && rows > 0 ? element_at(view, tokens.row, begin, 0) : NULL,
                     view->dtype, rows, view->strides[1], channels, view->strides[2]);
}

/* Returns a slice of a parameter [channels] or [channels, rows]. */
static inline tile_view parameter_tile(const lr_tensor *view, slice channels) {
    return make_tile(view_start(view), view->dtype, max64(view->shape[1], 1), view->strides[1],
                     channels, view->strides[0]);
}

/* Returns a slice of block `index` of an array [blocks][rows][width] in the workspace. */
static inline tile_view array_tile(float *array, int64_t index, int64_t rows, int64_t width,
                                   slice channels) {
    return make_tile(array + index * rows * width, LR_F32, rows, width, channels, 1);
}

/* Prefetches one of the RUN parts of a tile. Its cache lines are too far apart for the processor's
 * own prefetcher, and the processor drops a flood of requests. Each request also waits for its
 * page's translation, so the requests for several tensors should be made together. */
INLINE void prefetch_part(const tile_view *s, int64_t part) {
    enum { LINES = TILE_CHANNELS / RUN };
    const int64_t size = float_bytes(s->dtype);
    const bool by_time = s->channel_step != 1;
    if (!s->data || (!by_time && part >= s->rows))
        return;
    UNROLLED (line, LINES) {
        const int64_t channel = by_time ? part * LINES + line : line * RUN;
        if (channel < s->channels)
            __builtin_prefetch((char *)s->data + (channel * s->channel_step +
                                                  (by_time ? s->rows - 1 : part) * s->row_step) *
                                                     size,
                               0, 2);
    }
}

#endif
