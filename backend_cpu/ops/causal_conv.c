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

/* WIDE_AT_ONCE tokens of some vectors of channels. Each step takes all of them before the next
 * starts, and so has the registers to itself. */
enum { TILE_VECTORS = 8, TILE_CHANNELS = TILE_VECTORS * LANES };

INLINE void fill_windows(int32_t dense, row x, vec *newest, int pitch, int64_t first, int64_t end) {
    for (int64_t c = first; c < end; c += LANES)
        newest[c / LANES * pitch] = row_load(x, dense, c, end);
}

static void convolve_window(vec *window, int taps, vec sums[WIDE_AT_ONCE][TILE_VECTORS],
                            int64_t v) {
    const vec *weights = window + 1;
    vec *inputs = window + 1 + taps;
    vec own[WIDE_AT_ONCE];
    UNROLLED (t, WIDE_AT_ONCE)
        own[t] = window[0];
    _Pragma("GCC unroll 2") for (int tap = 0; tap < taps; tap++) UNROLLED (t, WIDE_AT_ONCE) own[t] =
        vec_fma(weights[tap], inputs[tap + t], own[t]);
    UNROLLED (t, WIDE_AT_ONCE)
        sums[t][v] = own[t];
    UNROLLED (i, MAX_TAPS - 1)
        if (i < taps - 1)
            inputs[i] = inputs[i + WIDE_AT_ONCE];
}

INLINE void store_sums(int32_t dense, row out, const vec *sums, int64_t first, int64_t end) {
    for (int64_t c = first; c < end; c += LANES)
        row_store(out, dense, c, end, sums[c / LANES]);
}

INLINE void prefetch_next_tile(row r) {
    for (int64_t at = 0; at < TILE_CHANNELS * float_size(r.dtype) && r.step == 1; at += CACHE_LINE)
        __builtin_prefetch((char *)r.data + 2 * TILE_CHANNELS * float_size(r.dtype) + at, 0, 2);
}

static void convolve_tile(int taps, vec *windows, const rows *r, int64_t first, int64_t channels) {
    const int pitch = 2 * taps + WIDE_AT_ONCE;
    const int64_t vectors = divide_up(channels, LANES);
    vec sums[WIDE_AT_ONCE][TILE_VECTORS];
    windows += first / LANES * pitch;
    for (int t = 0; t < WIDE_AT_ONCE; t++) {
        const row x = row_below(r->x, 0, t * r->x_pitch + first * r->x.step);
        OVER_ROW(fill_windows, x.dtype, is_dense(x, x.dtype), channels, x, windows + 2 * taps + t,
                 pitch);
    }
    _Static_assert((int)TILE_VECTORS == (int)WIDE_AT_ONCE,
                   "each vector asks for one token's next tile");
    for (int v = 0; v < TILE_VECTORS; v++) {
        prefetch_next_tile(row_below(r->x, 0, v * r->x_pitch + first * r->x.step));
        convolve_window(windows + (v < vectors ? v : 0) * pitch, v < vectors ? taps : 0, sums, v);
    }
    for (int t = 0; t < WIDE_AT_ONCE; t++) {
        const row out = row_below(r->out, 0, t * r->out_pitch + first * r->out.step);
        prefetch_next_tile(out);
        for (int v = 0; v < TILE_VECTORS && r->silu; v += 4)
            vec_silu_each(sums[t] + v, 4);
        OVER_ROW(store_sums, out.dtype, out.step == 1, channels, out, sums[t]);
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
            for (int64_t c = 0; c < task->channels; c += TILE_CHANNELS)
                convolve_tile(task->taps, windows, &r, c, least(task->channels - c, TILE_CHANNELS));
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
    float inputs[MAX_TAPS + RUN_ALONG];
} channel;

INLINE void convolve_vectors(int32_t dense, int taps, int vectors, const channel *own, rows r,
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
        const bool dense = is_dense(r.x, r.x.dtype);
        OVER_ROW(widen, r.x.dtype, dense, tokens, own.inputs + task->taps - 1, r.x);
        OVER_ROW(convolve_along, r.out.dtype, dense && is_dense(r.out, r.out.dtype), tokens,
                 task->taps, &own, r);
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
