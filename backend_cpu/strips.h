/* Strips: a few rows of adjacent channels, as f32, for ops that give each channel a lane. The rows
 * are tokens or a state's elements. Type and memory order are matters for strips.c alone. */
#ifndef BACKEND_CPU_STRIPS_H
#define BACKEND_CPU_STRIPS_H

#include "backend_cpu/kernels.h"
#include "backend_cpu/simd/functions.h"

enum {
    RUN = 16,            /* tokens: a cache line along time, and the distance between checkpoints */
    STRIP_CHANNELS = 64, /* four cache lines along channels */
    STRIP_VECTORS = STRIP_CHANNELS / LANES,
};

typedef vec strip_row[STRIP_VECTORS];

/* Where a strip lies in a tensor. */
typedef struct {
    void *data; /* NULL: it loads as zeros, and is not stored */
    int32_t dtype;
    int64_t rows;
    int64_t channels;
    int64_t row_step;
    int64_t channel_step;
} strip;

/* The rest of the last vector loads as zeros. */
void FOR_ISA(load_strip)(strip from, strip_row *to);
void FOR_ISA(store_strip)(strip to, const strip_row *from);
#define load_strip FOR_ISA(load_strip)
#define store_strip FOR_ISA(store_strip)

/* The channels of one task. */
typedef struct {
    int64_t first;
    int64_t count;
} slice;

INLINE int slice_vectors(slice channels) {
    return (int)ceil_div(channels.count, LANES);
}

/* Channels do not depend on each other, so a pass that sums nothing over them narrows its slices to
 * use every thread. Along time their lines may all fall in one set of the cache, so few
 * are best. */
static inline int64_t slice_width(const job *j, const lr_tensor *input, int64_t channels,
                                  int64_t side_by_side) {
    const int64_t share = ceil_div(channels, ceil_div(j->device->threads, side_by_side));
    return min64(round_up(share, LANES),
                 view_has_dense_rows(input) ? STRIP_CHANNELS : STRIP_CHANNELS / 2);
}

static inline strip make_strip(void *origin, int32_t dtype, int64_t rows, int64_t row_step,
                               slice channels, int64_t channel_step) {
    char *data = origin && rows > 0
                     ? (char *)origin + channels.first * channel_step * float_size(dtype)
                     : NULL;
    return (strip){data, dtype, max64(rows, 0), channels.count, row_step, channel_step};
}

/* Run `run` of some tokens of a tensor [batch, time, channels]. Outside them it has no rows. */
static inline strip run_strip(const lr_tensor *view, span tokens, int64_t run, slice channels) {
    const int64_t begin = tokens.begin + run * RUN;
    const int64_t rows = run < 0 ? 0 : min64(tokens.end - begin, RUN);
    return make_strip(view->dtype && rows > 0 ? element_at(view, tokens.row, begin, 0) : NULL,
                      view->dtype, rows, view->strides[1], channels, view->strides[2]);
}

/* A parameter [channels] or [channels, rows]. */
static inline strip parameter_strip(const lr_tensor *view, slice channels) {
    return make_strip(view_start(view), view->dtype, max64(view->shape[1], 1), view->strides[1],
                      channels, view->strides[0]);
}

/* Block `index` of an array [blocks][rows][width] in the workspace. */
static inline strip array_strip(float *array, int64_t index, int64_t rows, int64_t width,
                                slice channels) {
    return make_strip(array + index * rows * width, LR_F32, rows, width, channels, 1);
}

/* Asks for part `part` of RUN of a run's cache lines. Those are far apart, which the processor's
 * own prefetcher does not follow, and it drops a flood of requests. But each waits
 * for its page, so those of several tensors should come together. */
INLINE void prefetch_part(const strip *s, int64_t part) {
    enum { LINES = STRIP_CHANNELS / RUN };
    const int64_t size = float_size(s->dtype);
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
