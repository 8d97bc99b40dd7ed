/* The causal convolution on the CPU. A task takes a slab of channels over a run of tokens, with its
 * vectors along whichever axis x has adjacent. Both ways add the taps to the bias oldest first, and
 * so give the same bits. The first run of a sequence both reads and writes its state, so an update
 * in place needs no order between tasks. */
#include "backend_cpu/kernels.h"
#include "backend_cpu/rows.h"
#include "backend_cpu/simd/functions.h"

enum { BOUNDS, SCRATCH };

enum {
    SLAB = 512, /* channels: the usual filter's weights and inputs stay in the first-level cache */
    RUN_TOKENS = 512, /* long enough that loading the weights does not count */
    USUAL_TAPS = 4,
    PREFETCHED_AHEAD = 2, /* rows */
};

/* A slab's parameters and last inputs, as f32. The padding keeps lines out of each other's sets. */
typedef float line[SLAB + CACHE_LINE / sizeof(float)];

typedef struct {
    line bias;
    line weight[MAX_TAPS];
    line history[MAX_TAPS]; /* oldest first, and one to spare */
} slab;

typedef struct {
    const job *job;
    const int64_t *bounds;
    slab *scratch;
    segmentation split;
    int64_t slabs;
} conv_call;

typedef struct {
    const lr_causal_conv_args *args;
    segment run;
    int64_t first; /* channel */
    int64_t channels;
    int taps;
    slab *slab;
} conv_task;

lr_status FOR_ISA(causal_conv_plan)(const job *j, plan *p) {
    p->name = "runs";
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, j->device->threads, sizeof(slab));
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
    load_line(task->slab->bias, parameter_row(task, &a->bias, 0), task->channels);
    for (int tap = 0; tap < task->taps; tap++)
        load_line(task->slab->weight[tap], parameter_row(task, &a->weight, tap), task->channels);
    for (int i = 0; i < history; i++)
        load_line(task->slab->history[i],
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
                 tokens + i < history ? float_row(task->slab->history[tokens + i])
                                      : across(task, &a->x, end - history + i),
                 task->channels);
}

/* One token or one channel, and one to prefetch. */
typedef struct {
    row x;
    row out;
    row later_x;
    row later_out;
    bool silu;
} rows;

/* ---- With vectors along the channels ---- */

/* `inputs` are lines of the history, oldest first. The token goes into the last. */
INLINE void convolve_across(int32_t dense, int taps, const slab *s, float *const *inputs, rows r,
                            int64_t first, int64_t end) {
    for (int64_t c = first; c < end; c += LANES) {
        row_prefetch(r.later_x, dense, c);
        row_prefetch(r.later_out, dense, c);
        const vec x = row_load(r.x, dense, c, end);
        vec sum = vec_load(s->bias + c);
        for (int tap = 0; tap < taps - 1; tap++)
            sum = vec_fma(vec_load(s->weight[tap] + c), vec_load(inputs[tap] + c), sum);
        sum = vec_fma(vec_load(s->weight[taps - 1] + c), x, sum);
        vec_store(inputs[taps - 1] + c, x);
        row_store(r.out, dense, c, end, r.silu ? vec_silu(sum) : sum);
    }
}

INLINE void run_across(const conv_task *task, int taps) {
    const lr_causal_conv_args *a = task->args;
    const span tokens = task->run.tokens;
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        float *inputs[MAX_TAPS];
        for (int tap = 0; tap < taps; tap++)
            inputs[tap] = task->slab->history[(t - tokens.begin + tap) % taps];
        const int64_t later = least(t + PREFETCHED_AHEAD, tokens.end - 1);
        const rows now = {across(task, &a->x, t), across(task, &a->out, t),
                          across(task, &a->x, later), across(task, &a->out, later), a->silu};
        OVER_ROW(convolve_across, now.x.dtype, now.x.step == 1 && is_dense(now.out, now.x.dtype),
                 task->channels, taps, task->slab, inputs, now);
    }
}

/* ---- With vectors along time ---- */

INLINE void widen(int32_t dense, float *to, row from, row later, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; t += LANES) {
        row_prefetch(later, dense, t);
        vec_store(to + t, row_load(from, dense, t, end));
    }
}

INLINE void convolve_along(int32_t dense, int taps, const float *weight, float bias,
                           const float *inputs, rows r, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; t += LANES) {
        row_prefetch(r.later_out, dense, t);
        vec sum = vec_splat(bias);
        for (int tap = 0; tap < taps; tap++)
            sum = vec_fma(vec_splat(weight[tap]), vec_load(inputs + t + tap), sum);
        row_store(r.out, dense, t, end, r.silu ? vec_silu(sum) : sum);
    }
}

INLINE void run_along(const conv_task *task, int taps) {
    const lr_causal_conv_args *a = task->args;
    const int64_t tokens = task->run.tokens.end - task->run.tokens.begin;
    for (int64_t c = 0; c < task->channels; c++) {
        float weight[MAX_TAPS];
        float inputs[MAX_TAPS + RUN_TOKENS];
        for (int tap = 0; tap < taps; tap++)
            weight[tap] = task->slab->weight[tap][c];
        for (int i = 0; i < taps - 1; i++)
            inputs[i] = task->slab->history[i][c];
        const int64_t later = least(c + PREFETCHED_AHEAD, task->channels - 1);
        const rows now = {along(task, &a->x, c), along(task, &a->out, c), along(task, &a->x, later),
                          along(task, &a->out, later), a->silu};
        OVER_ROW(widen, now.x.dtype, true, tokens, inputs + taps - 1, now.x, now.later_x);
        OVER_ROW(convolve_along, now.out.dtype, now.out.step == 1, tokens, taps, weight,
                 task->slab->bias[c], inputs, now);
    }
}

static void run_task(const void *shared, int64_t index, int thread) {
    const conv_call *call = shared;
    const job *j = call->job;
    conv_task task = {
        .args = &j->args.causal_conv,
        .run = find_segment(j, call->bounds, &call->split, index / call->slabs),
        .first = index % call->slabs * SLAB,
        .taps = (int)j->size.of[TAPS],
        .slab = call->scratch + thread,
    };
    if (!task.run.exists)
        return;
    task.channels = least(SLAB, j->size.of[CHANNELS] - task.first);
    load_slab(&task);
    if (task.run.first)
        store_state(&task, sequence_span(j, call->bounds, task.run.sequence).end);

    const int64_t *strides = task.args->x.strides;
    if (strides[1] == 1 && strides[2] != 1 && task.run.tokens.end - task.run.tokens.begin >= LANES)
        task.taps == USUAL_TAPS ? run_along(&task, USUAL_TAPS) : run_along(&task, task.taps);
    else
        task.taps == USUAL_TAPS ? run_across(&task, USUAL_TAPS) : run_across(&task, task.taps);
}

lr_status FOR_ISA(causal_conv_forward)(const job *j, const plan *p) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    const conv_call call = {j, bounds, job_region(j, p, SCRATCH), job_runs(j, RUN_TOKENS),
                            divide_up(j->size.of[CHANNELS], SLAB)};
    resolve_offsets(j, bounds);
    parallel_for(j->device->threads, call.split.ids * call.slabs, is_decode_step(j), run_task,
                 &call);
    return LR_OK;
}
