/* The causal convolution on the CPU. Across the channels and along time, it adds the taps to the
 * bias oldest first, and so gives the same bits. The first run of a sequence both reads and writes
 * its state, so an update in place needs no order between tasks. */
#include "backend_cpu/ops/causal_conv.h"

lr_status FOR_ISA(causal_conv_plan)(const job *j, plan *p) {
    p->name = "runs";
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, j->device->threads * scratch_floats(j), sizeof(float));
    const int64_t runs = j->size.of[BATCH] * j->size.of[TIME] / RUN_TOKENS + j->size.of[SEQUENCES];
    p->region[FILTER_PARTS] =
        plan_reserve(p, wants_filter(j) ? runs : 0, filter_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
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

INLINE void convolve_across(int32_t dense, int taps, int tokens, slab s, rows r, int64_t first,
                            int64_t end) {
    for (int64_t c = first; c < end; c += LANES) {
        vec window[MAX_TAPS - 1 + AT_ONCE];
        vec sum[AT_ONCE];
        OVER_TAPS (i, taps - 1)
            window[i] = vec_load(s.history + i * s.pitch + c);
        UNROLLED (t, tokens) {
            row_prefetch_soon(row_below(r.x, t * r.x_pitch), dense, c + CHANNELS_AHEAD);
            row_prefetch_soon(row_below(r.out, t * r.out_pitch), dense, c + CHANNELS_AHEAD);
            window[taps - 1 + t] = row_load(row_below(r.x, t * r.x_pitch), dense, c, end);
            sum[t] = vec_load(s.bias + c);
        }
        OVER_TAPS (tap, taps)
            UNROLLED (t, tokens)
                sum[t] = vec_fma(vec_load(s.weight + tap * s.pitch + c), window[t + tap], sum[t]);
        OVER_TAPS (i, taps - 1)
            vec_store(s.history + i * s.pitch + c, window[tokens + i]);
        if (r.silu)
            vec_silu_each(sum, tokens);
        UNROLLED (t, tokens)
            row_store(row_below(r.out, t * r.out_pitch), dense, c, end, sum[t]);
    }
}

static rows rows_across(const conv_task *task, int64_t t) {
    const lr_causal_conv_args *a = task->args;
    return (rows){across(task, &a->x, t), across(task, &a->out, t), a->x.strides[1],
                  a->out.strides[1], a->silu};
}

INLINE void step_across(const conv_task *task, int taps, int64_t t, int tokens) {
    const rows r = rows_across(task, t);
    OVER_ROW(convolve_across, r.x.dtype, r.x.step == 1 && is_dense(r.out, r.x.dtype),
             task->channels, taps, tokens, task->slab, r);
}

/* ---- The same for other filters than the usual, whose inputs do not fit the registers. Each
 * vector of channels has its bias, taps and window of inputs together, so that they stream as one.
 * ---- */

static void move_windows(const conv_task *task, vec *windows, bool back) {
    const int lines = 2 * task->taps;
    for (int64_t c = 0; c < task->channels; c += LANES, windows += lines + WIDE_AT_ONCE)
        for (int line = 0; line < lines; line++)
            if (back)
                vec_store(task->slab.bias + line * task->slab.pitch + c, windows[line]);
            else
                windows[line] = vec_load(task->slab.bias + line * task->slab.pitch + c);
}

/* Each input is loaded once for all `count` taps. */
INLINE void add_taps(vec *sums, const vec *weights, const vec *inputs, int count) {
    UNROLLED (i, WIDE_AT_ONCE + count - 1) {
        const vec input = inputs[i];
        UNROLLED (tap, count)
            if (i >= tap && i - tap < WIDE_AT_ONCE)
                sums[i - tap] = vec_fma(weights[tap], input, sums[i - tap]);
    }
}

INLINE void convolve_windows(int32_t dense, int taps, vec *windows, rows r, int64_t first,
                             int64_t end) {
    for (int64_t c = first; c < end; c += LANES) {
        vec *weights = windows + c / LANES * (2 * taps + WIDE_AT_ONCE) + 1;
        vec *inputs = weights + taps;
        vec sums[WIDE_AT_ONCE];
        UNROLLED (t, WIDE_AT_ONCE) {
            row_prefetch(row_below(r.x, t * r.x_pitch), dense, c + CHANNELS_AHEAD);
            row_prefetch(row_below(r.out, t * r.out_pitch), dense, c + CHANNELS_AHEAD);
            inputs[taps - 1 + t] = row_load(row_below(r.x, t * r.x_pitch), dense, c, end);
            sums[t] = weights[-1];
        }
        int tap = 0;
        for (; tap < taps % 4; tap++)
            add_taps(sums, weights + tap, inputs + tap, 1);
        for (; tap < taps; tap += 4)
            add_taps(sums, weights + tap, inputs + tap, 4);
        UNROLLED (i, MAX_TAPS - 1)
            if (i < taps - 1)
                inputs[i] = inputs[i + WIDE_AT_ONCE];
        UNROLLED (four, WIDE_AT_ONCE / 4)
            if (r.silu)
                vec_silu_each(sums + 4 * four, 4);
        UNROLLED (t, WIDE_AT_ONCE)
            row_store(row_below(r.out, t * r.out_pitch), dense, c, end, sums[t]);
    }
}

static void run_across(const conv_task *task) {
    int64_t t = task->run.tokens.begin;
    const int64_t end = task->run.tokens.end;
    if (task->taps == USUAL_TAPS) {
        for (; t + AT_ONCE <= end; t += AT_ONCE)
            step_across(task, USUAL_TAPS, t, AT_ONCE);
        for (; t < end; t++)
            step_across(task, USUAL_TAPS, t, 1);
    } else if (t + WIDE_AT_ONCE <= end) {
        vec *windows = (vec *)(task->slab.bias + 2 * task->taps * task->slab.pitch);
        move_windows(task, windows, false);
        for (; t + WIDE_AT_ONCE <= end; t += WIDE_AT_ONCE) {
            const rows r = rows_across(task, t);
            OVER_ROW(convolve_windows, r.x.dtype, r.x.step == 1 && is_dense(r.out, r.x.dtype),
                     task->channels, task->taps, windows, r);
        }
        move_windows(task, windows, true);
    }
    for (; t < end; t++)
        step_across(task, task->taps, t, 1);
}

/* ---- With vectors along time ---- */

/* One channel's filter, and its inputs from the history on. */
typedef struct {
    float bias;
    float weight[MAX_TAPS];
    float inputs[MAX_TAPS + RUN_TOKENS];
} channel;

INLINE void convolve_vectors(int32_t dense, int taps, int vectors, const channel *own, rows r,
                             int64_t t, int64_t end) {
    vec sum[WIDE_AT_ONCE];
    UNROLLED (v, vectors) {
        row_prefetch(row_below(r.x, r.x_pitch), dense, t + v * LANES);
        row_prefetch(row_below(r.out, r.out_pitch), dense, t + v * LANES);
        sum[v] = vec_splat(own->bias);
    }
    OVER_TAPS (tap, taps)
        UNROLLED (v, vectors)
            sum[v] = vec_fma(vec_splat(own->weight[tap]),
                             vec_load(own->inputs + t + v * LANES + tap), sum[v]);
    UNROLLED (four, (vectors + 3) / 4)
        if (r.silu)
            vec_silu_each(sum + 4 * four, vectors < 4 ? vectors : 4);
    UNROLLED (v, vectors)
        row_store(r.out, dense, t + v * LANES, end, sum[v]);
}

INLINE void convolve_along(int32_t dense, int taps, const channel *own, rows r, int64_t first,
                           int64_t end) {
    for (; dense && first + WIDE_AT_ONCE * LANES <= end; first += WIDE_AT_ONCE * LANES)
        convolve_vectors(dense, taps, WIDE_AT_ONCE, own, r, first, end);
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
    const conv_task task = find_task(call, index, thread);
    if (!task.run.exists)
        return;
    load_slab(&task);
    if (task.run.first)
        store_state(&task, sequence_span(j, call->bounds, task.run.sequence).end);

    if (goes_along(&task))
        run_along(&task);
    else
        run_across(&task);
}

lr_status FOR_ISA(causal_conv_forward)(const job *j, const plan *p) {
    const conv_call call = start_call(j, p);
    parallel_for(j->device->threads, call.split.ids * call.slabs, is_decode_step(j), run_task,
                 &call);
    return LR_OK;
}
