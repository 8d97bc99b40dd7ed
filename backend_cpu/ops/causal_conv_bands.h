/* When the convolution's vectors lie along time, it takes its channels a band at a time. An
 * activation whose channels are adjacent in memory is then transposed through scratch memory, so
 * that every tensor is read and written in whole cache lines, whatever the others' order. */
#ifndef BACKEND_CPU_OPS_CAUSAL_CONV_BANDS_H
#define BACKEND_CPU_OPS_CAUSAL_CONV_BANDS_H

#include "backend_cpu/ops/causal_conv.h"

/* A band is up to BAND_CHANNELS channels of one activation, from the start of the run on. */
typedef struct {
    const conv_task *task;
    const lr_tensor *view;
    int64_t first; /* among the task's channels */
    int64_t channels;
    int64_t tokens;
    float *lines; /* [channels, BAND_PITCH], or NULL if the activation is used where it is */
} band;

/* `index` tells apart the activations of one pass. */
static inline band find_band(const conv_task *task, const lr_tensor *view, int index, int64_t first,
                             int64_t tokens) {
    float *lines =
        has_adjacent_channels(view) ? task->bands + index * band_floats(task->channels) : NULL;
    return (band){task, view, first, min64(BAND_CHANNELS, task->channels - first), tokens, lines};
}

/* Returns the tokens of channel c of the task. */
INLINE row band_row(const band *b, int64_t c) {
    return b->lines ? float_row(b->lines + (c - b->first) * BAND_PITCH)
                    : along(b->task, b->view, c);
}

/* Returns one token of an activation that has lines, from channel c of the task on. */
INLINE row band_token(const band *b, int64_t t, int64_t c) {
    const span *run = &b->task->run.tokens;
    return (row){element_at(b->view, run->row, run->begin + t, b->task->first + c), b->view->dtype,
                 1};
}

/* Returns the distance from one row to the next. */
INLINE int64_t band_pitch(const band *b) {
    return b->lines ? BAND_PITCH : b->view->strides[2];
}

/* While channel c is computed, prefetches its share of the tokens that will be transposed next.
 * Those are the next band's for an input, and this band's for an output. */
INLINE void prefetch_band(const band *b, int64_t c, bool is_input) {
    const int64_t first = b->first + is_input * BAND_CHANNELS;
    if (!b->lines || first >= b->task->channels)
        return;
    const int64_t share = ceil_div(b->tokens, BAND_CHANNELS);
    const int64_t begin = (c - b->first) * share;
    for (int64_t t = begin; t < min64(begin + share, b->tokens); t++) {
        const row token = band_token(b, t, first);
        for (int64_t at = 0; at <= BAND_CHANNELS; at += CACHE_LINE / float_bytes(token.dtype))
            row_prefetch(token, token.dtype, at);
    }
}

/* These move a band between the activation and its lines, if it has any. */
void FOR_ISA(load_band)(const band *b);
void FOR_ISA(store_band)(const band *b);

#endif
