/* The causal convolution's forward pass on the CPU.
 *
 * Whether vectors lie along the channels or along time, the taps are added to the bias oldest
 * first, so both layouts give the same bits. A sequence's first run both reads and writes its
 * state, so an update in place needs no order between tasks. */
#include "backend_cpu/ops/causal_conv_bands.h"

static void choose_direction(const job *j, conv_layout *l) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const lr_causal_conv_args *grads = &j->grads.causal_conv;
    const lr_tensor *const activations[] = {&a->x, j->backward ? &grads->out : &a->out, &grads->x};
    const int count = j->backward ? 3 : 2;
    bool needs_bands = false;
    for (int i = 0; i < count; i++) {
        const lr_tensor *view = activations[i];
        l->along_time |= view->dtype && view->strides[1] == 1 && view->strides[2] != 1;
        needs_bands |= has_adjacent_channels(view);
    }
    l->along_time &= j->size.of[TIME] >= LANES;
    l->thread_bands = l->along_time && needs_bands ? count * band_floats(j->size.of[CHANNELS]) : 0;
}

/* Slabs are as wide as they can be while they still divide evenly among the threads. */
static conv_layout choose_layout(const job *j) {
    conv_layout l = {0};
    choose_direction(j, &l);
    l.runs = job_runs(j, runs_by_time(j) && !l.thread_bands ? RUN_ALONG : RUN_TOKENS);
    const int64_t channels = j->size.of[CHANNELS];
    const int64_t threads_each = ceil_div(j->device->threads, max64(l.runs.ids, 1));
    const int64_t slabs = round_up(ceil_div(channels, widest_slab(j)), threads_each);
    l.slab_channels = round_up(ceil_div(channels, slabs), CACHE_LINE);
    l.slabs = ceil_div(channels, l.slab_channels);
    return l;
}

lr_status FOR_ISA(causal_conv_plan)(const job *j, plan *p) {
    const conv_layout layout = choose_layout(j);
    STORE_CHOICE(p, layout);
    p->name = "runs";
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, j->device->threads * scratch_floats(j), sizeof(float));
    p->region[BANDS] = plan_reserve(p, j->device->threads * layout.thread_bands, sizeof(float));
    const int64_t runs = j->size.of[BATCH] * j->size.of[TIME] / RUN_TOKENS + j->size.of[SEQUENCES];
    p->region[FILTER_PARTS] =
        plan_reserve(p, wants_filter(j) ? runs : 0, filter_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
}

/* Stores the sequence's last inputs. If it is shorter than the state, the rest come from the
 * incoming state. */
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

/* ---- Vectors along the channels, with four taps ---- */

INLINE void convolve_across(int32_t dense, int taps, int tokens, slab s, conv_rows r, int64_t first,
                            int64_t end) {
    for (int64_t c = first; c < end; c += LANES) {
        vec window[MAX_TAPS - 1 + AT_ONCE];
        vec sum[AT_ONCE];
        OVER_TAPS (i, taps - 1)
            window[i] = vec_load(s.history + i * s.pitch + c);
        UNROLLED (t, tokens) {
            row_prefetch_soon(row_below(r.x, dense, t * r.x_pitch), dense, c + CHANNELS_AHEAD);
            row_prefetch_soon(row_below(r.out, dense, t * r.out_pitch), dense, c + CHANNELS_AHEAD);
            window[taps - 1 + t] = row_load(row_below(r.x, dense, t * r.x_pitch), dense, c, end);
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
            row_store(row_below(r.out, dense, t * r.out_pitch), dense, c, end, sum[t]);
    }
}

static conv_rows rows_across(const conv_task *task, int64_t t) {
    const lr_causal_conv_args *a = task->args;
    return (conv_rows){across(task, &a->x, t), across(task, &a->out, t), a->x.strides[1],
                       a->out.strides[1], a->silu};
}

INLINE void step_across(const conv_task *task, int taps, int64_t t, int tokens) {
    const conv_rows r = rows_across(task, t);
    OVER_ROW(convolve_across, r.x.dtype, r.x.step == 1 && is_dense(r.out, r.x.dtype),
             task->channels, taps, tokens, task->slab, r);
}

/* ---- Vectors along the channels, with other widths ----
 *
 * These inputs do not fit in registers. A tile of them is copied to the first-level cache, behind
 * its history, and each sum then replaces the oldest input that it used. */

enum { TILE_TOKENS = 16, TILE_CHANNELS = 128, TAPS_AT_ONCE = 4 };

typedef float tile_line[TILE_CHANNELS];

/* Adds `taps` taps to the sums, and loads each input only once. */
INLINE void add_taps(int taps, const float *weights, int64_t pitch, const float *inputs,
                     vec *sums) {
    /* This stops the compiler from keeping the previous taps' inputs, which would spill the
     * sums. */
    __asm__("" : "+r"(inputs));
    vec weight[TAPS_AT_ONCE];
    UNROLLED (tap, taps)
        weight[tap] = vec_load(weights + tap * pitch);
    UNROLLED (i, WIDE_AT_ONCE + taps - 1) {
        const vec input = vec_load(inputs + i * TILE_CHANNELS);
        UNROLLED (tap, taps)
            if (i >= tap && i - tap < WIDE_AT_ONCE)
                sums[i - tap] = vec_fma(weight[tap], input, sums[i - tap]);
    }
}

INLINE void convolve_lines(int taps, slab s, int64_t c, float *inputs) {
    vec sums[WIDE_AT_ONCE];
    UNROLLED (t, WIDE_AT_ONCE)
        sums[t] = vec_load(s.bias + c);
    int tap = 0;
    for (; tap + TAPS_AT_ONCE <= taps; tap += TAPS_AT_ONCE)
        add_taps(TAPS_AT_ONCE, s.weight + tap * s.pitch + c, s.pitch, inputs + tap * TILE_CHANNELS,
                 sums);
    for (; tap < taps; tap++)
        add_taps(1, s.weight + tap * s.pitch + c, s.pitch, inputs + tap * TILE_CHANNELS, sums);
    UNROLLED (t, WIDE_AT_ONCE)
        vec_store(inputs + t * TILE_CHANNELS, sums[t]);
}

INLINE void copy_to_line(int32_t dense, float *line, row from, int64_t first, int64_t end) {
    UNROLLED (v, TILE_CHANNELS / LANES)
        if (first + v * LANES < end)
            vec_store(line + v * LANES, row_load(from, dense, first + v * LANES, end));
}

/* The next tile of x or out. It is prefetched at the pace of the work on the present tile. */
typedef struct {
    row line;
    int64_t pitch;
    int64_t done;
} upcoming;

INLINE upcoming next_tile(int32_t dense, row r, int64_t pitch, int tokens, int64_t end,
                          int64_t channels) {
    return (upcoming){row_below(r, dense, end < channels ? end : tokens * pitch), pitch, 0};
}

INLINE void prefetch_some(int32_t dense, upcoming *next, int vectors) {
    const int64_t per_line = CACHE_LINE / float_bytes(dense);
    const int64_t lines = vectors * LANES / per_line;
    UNROLLED (i, lines)
        row_prefetch(next->line, dense, next->done + i * per_line);
    next->done += vectors * LANES;
    if (next->done == TILE_CHANNELS)
        *next = (upcoming){row_below(next->line, dense, next->pitch), next->pitch, 0};
}

INLINE void finish_line(int32_t dense, row out, const float *sums, bool silu, upcoming *next,
                        int64_t first, int64_t end) {
    for (; first + AT_ONCE * LANES <= end; first += AT_ONCE * LANES, sums += AT_ONCE * LANES) {
        vec own[AT_ONCE];
        prefetch_some(dense, next, AT_ONCE);
        UNROLLED (v, AT_ONCE)
            own[v] = vec_load(sums + v * LANES);
        if (silu)
            vec_silu_each(own, AT_ONCE);
        UNROLLED (v, AT_ONCE)
            row_store(out, dense, first + v * LANES, end, own[v]);
    }
    for (; first < end; first += LANES, sums += LANES)
        row_store(out, dense, first, end, silu ? vec_silu(vec_load(sums)) : vec_load(sums));
}

INLINE void convolve_tiles(int32_t dense, int taps, int tokens, slab s, conv_rows r,
                           tile_line *lines, int64_t first, int64_t last) {
    for (; first < last; first += TILE_CHANNELS) {
        const int64_t end = min64(last, first + TILE_CHANNELS);
        upcoming x = next_tile(dense, r.x, r.x_pitch, tokens, end, last);
        upcoming out = next_tile(dense, r.out, r.out_pitch, tokens, end, last);
        for (int i = 0; i < taps - 1; i++)
            copy_to_line(LR_F32, lines[i], float_row(s.history + i * s.pitch), first, end);
        for (int t = 0; t < tokens; t++)
            copy_to_line(dense, lines[taps - 1 + t], row_below(r.x, dense, t * r.x_pitch), first,
                         end);
        for (int i = 0; i < taps - 1; i++)
            copy_to_line(LR_F32, s.history + i * s.pitch + first, float_row(lines[tokens + i]), 0,
                         end - first);
        for (int t = 0; t < tokens; t += WIDE_AT_ONCE) {
            for (int64_t c = first; c < end; c += LANES) {
                prefetch_some(dense, &x, WIDE_AT_ONCE);
                convolve_lines(taps, s, c, lines[t] + (c - first));
            }
            for (int i = t; i < t + WIDE_AT_ONCE; i++)
                finish_line(dense, row_below(r.out, dense, i * r.out_pitch), lines[i], r.silu, &out,
                            first, end);
        }
    }
}

static void step_by_tiles(const conv_task *task, int64_t t, int tokens) {
    _Alignas(vec) tile_line lines[MAX_TAPS - 1 + TILE_TOKENS];
    const conv_rows r = rows_across(task, t);
    OVER_ROW(convolve_tiles, r.x.dtype, r.x.step == 1 && is_dense(r.out, r.x.dtype), task->channels,
             task->taps, tokens, task->slab, r, lines);
}

static void run_across(const conv_task *task, int64_t t) {
    const int64_t end = task->run.tokens.end;
    if (task->taps == USUAL_TAPS) {
        for (; t + AT_ONCE <= end; t += AT_ONCE)
            step_across(task, USUAL_TAPS, t, AT_ONCE);
        for (; t < end; t++)
            step_across(task, USUAL_TAPS, t, 1);
    }
    while (t + WIDE_AT_ONCE <= end) {
        const int tokens = (int)min64((end - t) / WIDE_AT_ONCE * WIDE_AT_ONCE, TILE_TOKENS);
        step_by_tiles(task, t, tokens);
        t += tokens;
    }
    for (; t < end; t++)
        step_across(task, task->taps, t, 1);
}

/* ---- Vectors along time ---- */

/* One channel's filter and its inputs, which start with the history. */
typedef struct {
    float bias;
    float weight[MAX_TAPS];
    float inputs[MAX_TAPS + RUN_ALONG];
} channel;

INLINE void convolve_vectors(int32_t dense, int taps, int vectors, const channel *own, conv_rows r,
                             int64_t t, int64_t end) {
    vec sum[WIDE_AT_ONCE];
    UNROLLED (v, vectors) {
        row_prefetch(row_below(r.x, dense, r.x_pitch), dense, t + v * LANES);
        row_prefetch(row_below(r.out, dense, r.out_pitch), dense, t + v * LANES);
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

INLINE void convolve_along(int32_t dense, int taps, const channel *own, conv_rows r, int64_t first,
                           int64_t end) {
    for (; dense && first + WIDE_AT_ONCE * LANES <= end; first += WIDE_AT_ONCE * LANES)
        convolve_vectors(dense, taps, WIDE_AT_ONCE, own, r, first, end);
    for (; first < end; first += LANES)
        convolve_vectors(dense, taps, 1, own, r, first, end);
}

static void convolve_band(const conv_task *task, const band *x, const band *out) {
    channel own;
    for (int64_t c = x->first; c < x->first + x->channels; c++) {
        own.bias = task->slab.bias[c];
        for (int tap = 0; tap < task->taps; tap++)
            own.weight[tap] = task->slab.weight[tap * task->slab.pitch + c];
        for (int i = 0; i < task->taps - 1; i++)
            own.inputs[i] = task->slab.history[i * task->slab.pitch + c];
        const conv_rows r = {band_row(x, c), band_row(out, c), band_pitch(x), band_pitch(out),
                             task->args->silu};
        const bool dense = is_dense(r.x, r.x.dtype);
        prefetch_band(x, c, true);
        prefetch_band(out, c, false);
        OVER_ROW(widen, r.x.dtype, dense, x->tokens, own.inputs + task->taps - 1, r.x);
        OVER_ROW(convolve_along, r.out.dtype, dense && is_dense(r.out, r.out.dtype), x->tokens,
                 task->taps, &own, r);
    }
}

static void run_along(const conv_task *task) {
    const int64_t tokens = task->run.tokens.end - task->run.tokens.begin;
    for (int64_t first = 0; first < task->channels; first += BAND_CHANNELS) {
        const band x = find_band(task, &task->args->x, 0, first, tokens);
        const band out = find_band(task, &task->args->out, 1, first, tokens);
        FOR_ISA(load_band)(&x);
        convolve_band(task, &x, &out);
        FOR_ISA(store_band)(&out);
    }
}

static bool takes_strips(const conv_task *task) {
    const lr_causal_conv_args *a = task->args;
    return task->taps == USUAL_TAPS && task->channels % LANES == 0 && a->x.strides[1] == 1 &&
           has_adjacent_channels(&a->out) && a->x.dtype == a->out.dtype;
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

    if (task.along_time && takes_strips(&task))
        run_across(&task, task.run.tokens.begin + FOR_ISA(convolve_strips)(&task));
    else if (task.along_time)
        run_along(&task);
    else
        run_across(&task, task.run.tokens.begin);
}

lr_status FOR_ISA(causal_conv_forward)(const job *j, const plan *p) {
    const conv_call call = start_call(j, p);
    parallel_for(j->device->threads, call.layout.runs.ids * call.layout.slabs, is_decode_step(j),
                 run_task, &call);
    return LR_OK;
}
