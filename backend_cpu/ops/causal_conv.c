/* The causal convolution on the CPU. A task takes a slab of channels over a run of tokens, with its
 * vectors along whichever axis x has adjacent. Both ways add the taps to the bias oldest first, and
 * so give the same bits. The first run of a sequence both reads and writes its state, so an update
 * in place needs no order between tasks. */
#include "backend_cpu/kernels.h"
#include "backend_cpu/rows.h"
#include "backend_cpu/simd/functions.h"

enum { BOUNDS, SCRATCH };

enum {
    /* A slab is as wide as this lets it be, since memory is fastest along whole rows. */
    SLAB_FLOATS = 1 << 16, /* which stay in the second-level cache */
    RUN_TOKENS = 512,      /* long enough that loading the weights does not count */
    USUAL_TAPS = 4,
    AT_ONCE = 4,         /* vectors of outputs, whose chains of operations then overlap */
    CHANNELS_AHEAD = 96, /* to prefetch */
};

/* Some channels' parameters and last inputs, as lines of f32. */
typedef struct {
    float *bias;
    float *weight;  /* [taps] lines */
    float *history; /* [taps - 1] lines, oldest first */
    int64_t pitch;
} slab;

typedef struct {
    const job *job;
    const int64_t *bounds;
    float *scratch;
    segmentation split;
    int64_t slabs;
    int64_t slab_channels;
} conv_call;

typedef struct {
    const lr_causal_conv_args *args;
    segment run;
    int64_t first; /* channel */
    int64_t channels;
    int taps;
    slab slab;
} conv_task;

static int64_t widest_slab(const job *j) {
    return round_up(least(j->size.of[CHANNELS], SLAB_FLOATS / (2 * j->size.of[TAPS])), CACHE_LINE);
}

/* The padding keeps lines out of each other's sets. */
static int64_t line_pitch(const job *j) {
    return widest_slab(j) + CACHE_LINE / (int64_t)sizeof(float);
}

static int64_t scratch_floats(const job *j) {
    return 2 * j->size.of[TAPS] * line_pitch(j);
}

lr_status FOR_ISA(causal_conv_plan)(const job *j, plan *p) {
    p->name = "runs";
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, j->device->threads * scratch_floats(j), sizeof(float));
    return LR_OK;
}

/* The task's channels of one token. */
INLINE row across(const conv_task *task, const lr_tensor *view, int64_t t) {
    return (row){element_at(view, task->run.tokens.row, t, task->first), view->dtype,
                 view->strides[2]};
}

/* The run's tokens of one of its channels. */
INLINE row along(const conv_task *task, const lr_tensor *view, int64_t c) {
    const span *tokens = &task->run.tokens;
    return (row){element_at(view, tokens->row, tokens->begin, task->first + c), view->dtype,
                 view->strides[1]};
}

static row parameter_row(const conv_task *task, const lr_tensor *view, int64_t tap) {
    return (row){view->dtype ? element_at(view, task->first, tap, 0) : NULL, view->dtype,
                 view->strides[0]};
}

static row state_row(const conv_task *task, const lr_tensor *pool, const lr_tensor *slots,
                     int64_t entry) {
    char *state = sequence_state(pool, slots, task->run.sequence);
    const int64_t index = task->first * pool->strides[1] + entry * pool->strides[2];
    return (row){state ? state + index * float_size(pool->dtype) : NULL, pool->dtype,
                 pool->strides[1]};
}

/* The rest of the last vector gets zeros. */
static void load_line(float *to, row from, int64_t channels) {
    for (int64_t c = 0; c < channels; c += LANES)
        vec_store(to + c, row_load(from, 0, c, channels));
}

static void load_slab(const conv_task *task) {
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

/* From the end of the sequence, and from the history where that is too short. */
static void store_state(const conv_task *task, int64_t end) {
    const lr_causal_conv_args *a = task->args;
    const int history = task->taps - 1;
    const int64_t tokens = end - task->run.tokens.begin;
    for (int i = 0; i < history; i++)
        copy_row(state_row(task, &a->state_out, &a->slots_out, i),
                 tokens + i < history
                     ? float_row(task->slab.history + (tokens + i) * task->slab.pitch)
                     : across(task, &a->x, end - history + i),
                 task->channels);
}

/* A token or a channel, and the distances to the next. */
typedef struct {
    row x;
    row out;
    int64_t x_pitch;
    int64_t out_pitch;
    bool silu;
} rows;

/* ---- With vectors along the channels ---- */

INLINE row row_below(row r, int64_t elements) {
    r.data = (char *)r.data + elements * float_size(r.dtype);
    return r;
}

INLINE void convolve_across(int32_t dense, int taps, int tokens, slab s, rows r, int64_t first,
                            int64_t end) {
    for (int64_t c = first; c < end; c += LANES) {
        vec window[MAX_TAPS - 1 + AT_ONCE];
        vec sum[AT_ONCE];
        for (int i = 0; i < taps - 1; i++)
            window[i] = vec_load(s.history + i * s.pitch + c);
        UNROLLED (t, tokens) {
            row_prefetch_soon(row_below(r.x, t * r.x_pitch), dense, c + CHANNELS_AHEAD);
            row_prefetch_soon(row_below(r.out, t * r.out_pitch), dense, c + CHANNELS_AHEAD);
            window[taps - 1 + t] = row_load(row_below(r.x, t * r.x_pitch), dense, c, end);
            sum[t] = vec_load(s.bias + c);
        }
        for (int tap = 0; tap < taps; tap++)
            UNROLLED (t, tokens)
                sum[t] = vec_fma(vec_load(s.weight + tap * s.pitch + c), window[t + tap], sum[t]);
        for (int i = 0; i < taps - 1; i++)
            vec_store(s.history + i * s.pitch + c, window[tokens + i]);
        if (r.silu)
            vec_silu_each(sum, tokens);
        UNROLLED (t, tokens)
            row_store(row_below(r.out, t * r.out_pitch), dense, c, end, sum[t]);
    }
}

INLINE void step_across(const conv_task *task, int taps, int64_t t, int tokens) {
    const lr_causal_conv_args *a = task->args;
    const rows r = {across(task, &a->x, t), across(task, &a->out, t), a->x.strides[1],
                    a->out.strides[1], a->silu};
    OVER_ROW(convolve_across, r.x.dtype, r.x.step == 1 && is_dense(r.out, r.x.dtype),
             task->channels, taps, tokens, task->slab, r);
}

INLINE void run_across(const conv_task *task, int taps) {
    int64_t t = task->run.tokens.begin;
    for (; t + AT_ONCE <= task->run.tokens.end; t += AT_ONCE)
        step_across(task, taps, t, AT_ONCE);
    for (; t < task->run.tokens.end; t++)
        step_across(task, taps, t, 1);
}

/* ---- With vectors along time ---- */

INLINE void widen(int32_t dense, float *to, row from, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; t += LANES)
        vec_store(to + t, row_load(from, dense, t, end));
}

/* One channel's filter, and its inputs from the history on. */
typedef struct {
    float bias;
    float weight[MAX_TAPS];
    float inputs[MAX_TAPS + RUN_TOKENS];
} channel;

INLINE void convolve_vectors(int32_t dense, int taps, int vectors, const channel *own, rows r,
                             int64_t t, int64_t end) {
    vec sum[AT_ONCE];
    UNROLLED (v, vectors) {
        row_prefetch(row_below(r.x, r.x_pitch), dense, t + v * LANES);
        row_prefetch(row_below(r.out, r.out_pitch), dense, t + v * LANES);
        sum[v] = vec_splat(own->bias);
    }
    for (int tap = 0; tap < taps; tap++)
        UNROLLED (v, vectors)
            sum[v] = vec_fma(vec_splat(own->weight[tap]),
                             vec_load(own->inputs + t + v * LANES + tap), sum[v]);
    if (r.silu)
        vec_silu_each(sum, vectors);
    UNROLLED (v, vectors)
        row_store(r.out, dense, t + v * LANES, end, sum[v]);
}

INLINE void convolve_along(int32_t dense, int taps, const channel *own, rows r, int64_t first,
                           int64_t end) {
    for (; dense && first + AT_ONCE * LANES <= end; first += AT_ONCE * LANES)
        convolve_vectors(dense, taps, AT_ONCE, own, r, first, end);
    for (; first < end; first += LANES)
        convolve_vectors(dense, taps, 1, own, r, first, end);
}

static void run_along(const conv_task *task) {
    const lr_causal_conv_args *a = task->args;
    const int64_t tokens = task->run.tokens.end - task->run.tokens.begin;
    channel own;
    for (int64_t c = 0; c < task->channels; c++) {
        own.bias = task->slab.bias[c];
        for (int tap = 0; tap < task->taps; tap++)
            own.weight[tap] = task->slab.weight[tap * task->slab.pitch + c];
        for (int i = 0; i < task->taps - 1; i++)
            own.inputs[i] = task->slab.history[i * task->slab.pitch + c];
        const rows r = {along(task, &a->x, c), along(task, &a->out, c), a->x.strides[2],
                        a->out.strides[2], a->silu};
        OVER_ROW(widen, r.x.dtype, true, tokens, own.inputs + task->taps - 1, r.x);
        OVER_ROW(convolve_along, r.out.dtype, r.out.step == 1, tokens, task->taps, &own, r);
    }
}

static void run_task(const void *shared, int64_t index, int thread) {
    const conv_call *call = shared;
    const job *j = call->job;
    float *lines = call->scratch + thread * scratch_floats(j);
    const int64_t pitch = line_pitch(j);
    conv_task task = {
        .args = &j->args.causal_conv,
        .run = find_segment(j, call->bounds, &call->split, index / call->slabs),
        .first = index % call->slabs * call->slab_channels,
        .taps = (int)j->size.of[TAPS],
        .slab = {lines, lines + pitch, lines + (1 + j->size.of[TAPS]) * pitch, pitch},
    };
    if (!task.run.exists)
        return;
    task.channels = least(call->slab_channels, j->size.of[CHANNELS] - task.first);
    load_slab(&task);
    if (task.run.first)
        store_state(&task, sequence_span(j, call->bounds, task.run.sequence).end);

    const int64_t *strides = task.args->x.strides;
    if (strides[1] == 1 && strides[2] != 1 && task.run.tokens.end - task.run.tokens.begin >= LANES)
        run_along(&task);
    else if (task.taps == USUAL_TAPS)
        run_across(&task, USUAL_TAPS);
    else
        run_across(&task, task.taps);
}

lr_status FOR_ISA(causal_conv_forward)(const job *j, const plan *p) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    conv_call call = {j, bounds, job_region(j, p, SCRATCH), job_runs(j, RUN_TOKENS), 0, 0};
    const int64_t channels = j->size.of[CHANNELS];
    const int64_t threads_each = divide_up(j->device->threads, greatest(call.split.ids, 1));
    const int64_t slabs = round_up(divide_up(channels, widest_slab(j)), threads_each);
    call.slab_channels = round_up(divide_up(channels, slabs), CACHE_LINE);
    call.slabs = divide_up(channels, call.slab_channels);
    resolve_offsets(j, bounds);
    parallel_for(j->device->threads, call.split.ids * call.slabs, is_decode_step(j), run_task,
                 &call);
    return LR_OK;
}
