/* What the two passes of the causal convolution share on the CPU. A task takes a slab of channels
 * over a run of tokens. Its vectors lie along time if any activation's tokens are adjacent in
 * memory, and otherwise along the channels. */
#ifndef BACKEND_CPU_OPS_CAUSAL_CONV_H
#define BACKEND_CPU_OPS_CAUSAL_CONV_H

#include "backend_cpu/common/sequences.h"
#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/rows.h"
#include "backend_cpu/primitives/simd/functions.h"
#include "backend_cpu/runtime/threads.h"
#include "core/families/convolution.h"

enum { BOUNDS, SCRATCH, BANDS, FILTER_PARTS };

enum {
    /* A slab is as wide as this many floats allow, because memory is fastest along whole rows. They
     * stay in the second-level cache. */
    SLAB_FLOATS = 1 << 16,
    /* A run is long enough that loading the weights costs little. */
    RUN_TOKENS = 512,
    /* Along time a run is longer, so that memory can stream, unless it must fit in a band. */
    RUN_ALONG = 2048,
    USUAL_TAPS = 4,
    /* This many vectors of outputs are computed together, so that their latencies overlap. */
    AT_ONCE = 4,
    /* Other widths take more at once, and so load each tap less often. */
    WIDE_AT_ONCE = 8,
    /* The prefetch distance. */
    CHANNELS_AHEAD = 96,
    /* The channels that causal_conv_bands.h transposes at a time. Each token lies in another page,
     * so with fewer the copy would wait for the TLB. */
    BAND_CHANNELS = 256,
    /* A band's line has room for the tokens that are read past a run's end. */
    BAND_PITCH = RUN_TOKENS + MAX_TAPS,
};

/* Unrolls the loop fully for four taps. Without the limit, the compiler would write out all sixteen
 * for other widths. */
#define OVER_TAPS(index, count)                                                                    \
    _Pragma("GCC unroll 4") for (int index = 0; index < (count); index++)

/* The parameters and latest inputs of a task's channels, as lines of f32. */
typedef struct {
    float *bias;
    float *weight;  /* [taps] lines */
    float *history; /* [taps - 1] lines, oldest first */
    int64_t pitch;
} slab;

typedef struct {
    segmentation runs;
    int64_t slabs;
    int64_t slab_channels;
    bool along_time;
    int64_t thread_bands; /* in floats, or 0 if no activation needs a band */
} conv_layout;

typedef struct {
    const job *job;
    const int64_t *bounds;
    float *scratch;
    float *bands;
    float *filter_parts; /* [runs, taps + 1, channels], with the bias last */
    conv_layout layout;
} conv_call;

typedef struct {
    const lr_causal_conv_args *args;
    segment run;
    /* The task's first channel. */
    int64_t first;
    int64_t channels;
    int taps;
    slab slab;
    bool along_time;
    float *bands;
} conv_task;

/* The rows of x and out for one token or one channel, and the distances to the next. */
typedef struct {
    row x;
    row out;
    int64_t x_pitch;
    int64_t out_pitch;
    bool silu;
} conv_rows;

/* Takes a run's whole vectors of tokens, and returns how many tokens those are. */
int64_t FOR_ISA(convolve_strips)(const conv_task *task);

static inline int64_t band_floats(int64_t channels) {
    return min64(round_up(channels, LANES), BAND_CHANNELS) * BAND_PITCH;
}

static inline bool has_adjacent_channels(const lr_tensor *view) {
    return view->dtype && view->strides[2] == 1 && view->strides[1] != 1;
}

/* In the backward pass, a slab's lines are followed by their gradients. */
static inline int64_t count_lines(const job *j) {
    return (j->backward ? 4 : 2) * j->size.of[TAPS];
}

static inline int64_t widest_slab(const job *j) {
    return round_up(min64(j->size.of[CHANNELS], SLAB_FLOATS / count_lines(j)), CACHE_LINE);
}

/* The padding keeps the lines in different sets of the cache. */
static inline int64_t line_pitch(const job *j) {
    return widest_slab(j) + CACHE_LINE / (int64_t)sizeof(float);
}

static inline int64_t scratch_floats(const job *j) {
    return count_lines(j) * line_pitch(j);
}

static inline slab slab_at(const job *j, float *lines) {
    const int64_t pitch = line_pitch(j);
    return (slab){lines, lines + pitch, lines + (1 + j->size.of[TAPS]) * pitch, pitch};
}

static inline conv_call start_call(const job *j, const plan *p) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    conv_call call = {j, bounds, job_region(j, p, SCRATCH), job_region(j, p, BANDS),
                      .filter_parts = job_region(j, p, FILTER_PARTS)};
    LOAD_CHOICE(p, call.layout);
    resolve_offsets(j, bounds);
    return call;
}

static inline conv_task find_task(const conv_call *call, int64_t index, int thread) {
    const job *j = call->job;
    const int64_t first = index % call->layout.slabs * call->layout.slab_channels;
    const segment run =
        find_segment(j, call->bounds, &call->layout.runs, index / call->layout.slabs);
    return (conv_task){
        .args = &j->args.causal_conv,
        .run = run,
        .first = first,
        .channels = min64(call->layout.slab_channels, j->size.of[CHANNELS] - first),
        .taps = (int)j->size.of[TAPS],
        .slab = slab_at(j, call->scratch + thread * scratch_floats(j)),
        .along_time = call->layout.along_time && run.tokens.end - run.tokens.begin >= LANES,
        .bands = call->bands + thread * call->layout.thread_bands,
    };
}

/* Returns the task's channels of one token. */
INLINE row across(const conv_task *task, const lr_tensor *view, int64_t t) {
    return (row){view->dtype ? element_at(view, task->run.tokens.row, t, task->first) : NULL,
                 view->dtype, view->strides[2]};
}

/* Returns the run's tokens of one of the task's channels. */
INLINE row along(const conv_task *task, const lr_tensor *view, int64_t c) {
    const span *tokens = &task->run.tokens;
    return (row){view->dtype ? element_at(view, tokens->row, tokens->begin, task->first + c) : NULL,
                 view->dtype, view->strides[1]};
}

static inline row parameter_row(const conv_task *task, const lr_tensor *view, int64_t tap) {
    return (row){view->dtype ? element_at(view, task->first, tap, 0) : NULL, view->dtype,
                 view->strides[0]};
}

static inline row state_row(const conv_task *task, const lr_tensor *pool, const lr_tensor *slots,
                            int64_t entry) {
    const row r = {sequence_state(pool, slots, task->run.sequence), pool->dtype, pool->strides[1]};
    return row_below(r, 0, task->first * pool->strides[1] + entry * pool->strides[2]);
}

/* The last vector is padded with zeros. */
static inline void load_line(float *to, row from, int64_t channels) {
    for (int64_t c = 0; c < channels; c += LANES)
        vec_store(to + c, row_load(from, 0, c, channels));
}

static inline void load_slab(const conv_task *task) {
    const lr_causal_conv_args *a = task->args;
    const int history = task->taps - 1;
    load_line(task->slab.bias, parameter_row(task, &a->bias, 0), task->channels);
    for (int tap = 0; tap < task->taps; tap++)
        load_line(task->slab.weight + tap * task->slab.pitch, parameter_row(task, &a->weight, tap),
                  task->channels);
    for (int i = 0; i < history; i++)
        load_line(task->slab.history + i * task->slab.pitch,
                  task->run.first ? state_row(task, &a->state_in, &a->slots_in, i)
                                  : across(task, &a->x, task->run.tokens.begin - history + i),
                  task->channels);
}

INLINE void widen(int32_t dense, float *to, row from, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; t += LANES)
        vec_store(to + t, row_load(from, dense, t, end));
}

#endif
