/* The causal convolution's backward pass on the CPU.
 *
 * A task recomputes each sum before the activation, and from it that sum's gradient g. An input's
 * gradient is complete once g is known for the last sum that uses the input, so the task reads taps
 * - 1 tokens into the next run. Each run leaves a partial gradient of the filter. */
#include "backend_cpu/common/partial_sums.h"
#include "backend_cpu/ops/causal_conv_bands.h"

typedef struct {
    conv_task task;
    const lr_causal_conv_args *grads;
    /* The gradients of the bias and the weight. Its history holds the latest g. */
    slab d;
    /* The number of tokens from the run's start to the sequence's end. */
    int64_t rest;
} back_task;

/* Turns the gradient of out, in `g`, into that of the sums. */
INLINE void undo_activation(bool silu, const vec *sums, int count, vec *g) {
    if (!silu)
        return;
    silu_pair pairs[AT_ONCE];
    vec_silu_and_slope_each(sums, count, pairs);
    UNROLLED (i, count)
        g[i] *= pairs[i].slope;
}

/* ---- Vectors along the channels ---- */

/* The rows of one token. d_x belongs to the token taps - 1 earlier. */
typedef struct {
    row x;
    row d_out;
    row d_x;
    /* The entry of grads.state_out that holds that earlier token, if any. */
    row outgoing;
    int64_t x_pitch;
    int64_t d_out_pitch;
    int64_t d_x_pitch;
    bool silu;
    /* The token lies within the task's run. */
    bool is_own;
} rows;

INLINE void add_to_filter(int taps, int tokens, slab d, int64_t c, const vec *x, const vec *g) {
    vec d_bias = vec_load(d.bias + c);
    UNROLLED (t, tokens)
        d_bias += g[t];
    vec_store(d.bias + c, d_bias);
    OVER_TAPS (tap, taps) {
        vec sum = vec_load(d.weight + tap * d.pitch + c);
        UNROLLED (t, tokens)
            sum = vec_fma(g[t], x[t + tap], sum);
        vec_store(d.weight + tap * d.pitch + c, sum);
    }
}

INLINE void backward_across(int32_t dense, int taps, int tokens, slab s, slab d, rows r,
                            int64_t first, int64_t end) {
    for (int64_t c = first; c < end; c += LANES) {
        vec x[MAX_TAPS - 1 + AT_ONCE];
        vec g[MAX_TAPS - 1 + AT_ONCE];
        vec sums[AT_ONCE];
        OVER_TAPS (i, taps - 1) {
            x[i] = vec_load(s.history + i * s.pitch + c);
            g[i] = vec_load(d.history + i * s.pitch + c);
        }
        UNROLLED (t, tokens) {
            row_prefetch_soon(row_below(r.x, dense, t * r.x_pitch), dense, c + CHANNELS_AHEAD);
            row_prefetch_soon(row_below(r.d_out, dense, t * r.d_out_pitch), dense,
                              c + CHANNELS_AHEAD);
            row_prefetch_soon(row_below(r.d_x, dense, t * r.d_x_pitch), dense, c + CHANNELS_AHEAD);
            x[taps - 1 + t] = row_load(row_below(r.x, dense, t * r.x_pitch), dense, c, end);
            g[taps - 1 + t] = row_load(row_below(r.d_out, dense, t * r.d_out_pitch), dense, c, end);
            sums[t] = vec_load(s.bias + c);
        }
        OVER_TAPS (tap, taps)
            UNROLLED (t, tokens)
                sums[t] = vec_fma(vec_load(s.weight + tap * s.pitch + c), x[t + tap], sums[t]);
        undo_activation(r.silu, sums, tokens, g + taps - 1);

        if (r.is_own)
            add_to_filter(taps, tokens, d, c, x, g + taps - 1);
        UNROLLED (t, tokens)
            sums[t] = (vec){0};
        OVER_TAPS (j, taps)
            UNROLLED (t, tokens)
                sums[t] =
                    vec_fma(vec_load(s.weight + (taps - 1 - j) * s.pitch + c), g[t + j], sums[t]);
        if (tokens == 1 && r.outgoing.data)
            sums[0] += row_load(r.outgoing, 0, c, end);
        UNROLLED (t, tokens)
            row_store(row_below(r.d_x, dense, t * r.d_x_pitch), dense, c, end, sums[t]);
        OVER_TAPS (i, taps - 1) {
            vec_store(s.history + i * s.pitch + c, x[tokens + i]);
            vec_store(d.history + i * s.pitch + c, g[tokens + i]);
        }
    }
}

/* Token t is counted from the start of the run. */
static rows find_rows(const back_task *b, int64_t t) {
    const conv_task *task = &b->task;
    const lr_causal_conv_args *grads = b->grads;
    const int64_t begin = task->run.tokens.begin;
    const int64_t behind = t - (task->taps - 1);
    rows r = {.x_pitch = task->args->x.strides[1],
              .d_out_pitch = grads->out.strides[1],
              .d_x_pitch = grads->x.strides[1],
              .silu = task->args->silu,
              .is_own = begin + t < task->run.tokens.end};
    if (t < b->rest) {
        r.x = across(task, &task->args->x, begin + t);
        r.d_out = across(task, &grads->out, begin + t);
    } else {
        r.outgoing = state_row(task, &grads->state_out, &grads->slots_out, t - b->rest);
    }
    if (behind >= 0)
        r.d_x = across(task, &grads->x, begin + behind);
    else if (task->run.first)
        r.d_x = state_row(task, &grads->state_in, &grads->slots_in, t);
    return r;
}

/* Takes one token near either end of the run, where rows may be absent or of other types. */
static void step_at_edge(const back_task *b, const rows *r) {
    backward_across(0, b->task.taps, 1, b->task.slab, b->d, *r, 0, b->task.channels);
}

INLINE void run_across(const back_task *b, int taps) {
    const int64_t tokens = b->task.run.tokens.end - b->task.run.tokens.begin;
    const int32_t act = b->task.args->x.dtype;
    for (int64_t t = 0; t < tokens + taps - 1;) {
        const rows r = find_rows(b, t);
        const bool several = t >= taps - 1 && t + AT_ONCE <= tokens;
        if (several)
            OVER_ROW(backward_across, act,
                     is_dense(r.x, act) && is_dense(r.d_out, act) && is_dense(r.d_x, act),
                     b->task.channels, taps, AT_ONCE, b->task.slab, b->d, r);
        else
            step_at_edge(b, &r);
        t += several ? AT_ONCE : 1;
    }
}

/* ---- Vectors along time ---- */

/* One channel, from taps - 1 tokens before the run. The arrays hold zeros after its last token. */
typedef struct {
    float bias;
    float weight[MAX_TAPS];
    float x[RUN_ALONG + 2 * MAX_TAPS + AT_ONCE * LANES];
    float g[RUN_ALONG + 3 * MAX_TAPS + AT_ONCE * LANES];
    float d_x[RUN_ALONG + MAX_TAPS + AT_ONCE * LANES];
} channel;

/* Computes sums = first + sum_j weights[j step] from[j], for AT_ONCE vectors. */
INLINE void correlate(vec *sums, float first, const float *weights, int step, int taps,
                      const float *from) {
    UNROLLED (v, AT_ONCE)
        sums[v] = vec_splat(first);
    OVER_TAPS (j, taps)
        UNROLLED (v, AT_ONCE)
            sums[v] =
                vec_fma(vec_splat(weights[j * step]), vec_load(from + v * LANES + j), sums[v]);
}

static void find_sum_gradients(channel *own, int taps, int64_t tokens) {
    for (int64_t t = 0; t < tokens; t += AT_ONCE * LANES) {
        vec sums[AT_ONCE];
        vec g[AT_ONCE];
        correlate(sums, own->bias, own->weight, 1, taps, own->x + t);
        memcpy(g, own->g + taps - 1 + t, sizeof g);
        undo_activation(true, sums, AT_ONCE, g);
        memcpy(own->g + taps - 1 + t, g, sizeof g);
    }
}

/* Overwrites the values of g that lie after the run's tokens. */
static void add_filter_gradient(const back_task *b, channel *own, int64_t c, int64_t tokens) {
    float *g = own->g + b->task.taps - 1;
    memset(g + tokens, 0, MAX_TAPS * sizeof *g);
    for (int tap = -1; tap < b->task.taps; tap++) {
        vec sums[AT_ONCE] = {{0}};
        for (int64_t t = 0; t < tokens; t += AT_ONCE * LANES)
            UNROLLED (v, AT_ONCE)
                sums[v] = vec_fma(vec_load(g + t + v * LANES),
                                  tap < 0 ? vec_splat(1) : vec_load(own->x + t + v * LANES + tap),
                                  sums[v]);
        b->d.weight[tap * b->d.pitch + c] = vec_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
    }
}

INLINE void narrow(int32_t dense, row to, const float *from, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; t += LANES)
        row_store(to, dense, t, end, vec_load(from + t));
}

/* Returns one channel's entries in the gradient of a state. */
static row entries_of(const conv_task *task, const lr_tensor *pool, int64_t c) {
    return (row){pool->dtype ? element_at(pool, task->run.sequence, task->first + c, 0) : NULL,
                 pool->dtype, pool->strides[2]};
}

static void store_input_gradients(const back_task *b, channel *own, int64_t c, int64_t tokens,
                                  row d_x) {
    const conv_task *task = &b->task;
    const int history = task->taps - 1;
    for (int64_t t = 0; t < history + tokens; t += AT_ONCE * LANES) {
        vec sums[AT_ONCE];
        correlate(sums, 0, own->weight + history, -1, task->taps, own->g + t);
        memcpy(own->d_x + t, sums, sizeof sums);
    }
    const row outgoing = entries_of(task, &b->grads->state_out, c);
    for (int64_t i = 0; outgoing.data && b->rest + i < history + tokens; i++)
        own->d_x[b->rest + i] += load_float(outgoing.data, outgoing.dtype, i * outgoing.step);
    if (task->run.first)
        copy_row(entries_of(task, &b->grads->state_in, c), float_row(own->d_x), history);
    OVER_ROW(narrow, d_x.dtype, d_x.step == 1, tokens, d_x, own->d_x + history);
}

static void prefetch_next(const band *b, int64_t c, bool is_input) {
    prefetch_band(b, c, is_input);
    if (b->lines || c + 1 == b->task->channels)
        return;
    const row r = band_row(b, c + 1);
    for (int64_t t = 0; r.step == 1 && t < b->tokens; t += CACHE_LINE / float_bytes(r.dtype))
        row_prefetch(r, r.dtype, t);
}

static void load_channel(float *to, const band *from, int64_t c) {
    const row r = band_row(from, c);
    OVER_ROW(widen, r.dtype, is_dense(r, r.dtype), from->tokens, to, r);
}

static void backward_band(const back_task *b, const band *x, const band *d_out, const band *d_x,
                          bool wants_filter) {
    const conv_task *task = &b->task;
    const int history = task->taps - 1;
    channel own;
    memset(own.g, 0, (size_t)history * sizeof *own.g);
    for (int64_t c = x->first; c < x->first + x->channels; c++) {
        own.bias = task->slab.bias[c];
        for (int tap = 0; tap < task->taps; tap++)
            own.weight[tap] = task->slab.weight[tap * task->slab.pitch + c];
        for (int i = 0; i < history; i++)
            own.x[i] = task->slab.history[i * task->slab.pitch + c];
        memset(own.x + history + x->tokens, 0, AT_ONCE * LANES * sizeof *own.x);
        memset(own.g + history + x->tokens, 0, (MAX_TAPS + AT_ONCE * LANES) * sizeof *own.g);
        load_channel(own.x + history, x, c);
        load_channel(own.g + history, d_out, c);
        prefetch_next(x, c, true);
        if (task->args->silu)
            find_sum_gradients(&own, task->taps, x->tokens);
        prefetch_next(d_out, c, true);
        store_input_gradients(b, &own, c, d_x->tokens, band_row(d_x, c));
        prefetch_next(d_x, c, false);
        if (wants_filter)
            add_filter_gradient(b, &own, c, d_x->tokens);
    }
}

static void run_along(const back_task *b, bool wants_filter) {
    const conv_task *task = &b->task;
    const int64_t tokens = task->run.tokens.end - task->run.tokens.begin;
    const int64_t reach = min64(tokens + task->taps - 1, b->rest);
    for (int64_t first = 0; first < task->channels; first += BAND_CHANNELS) {
        const band x = find_band(task, &task->args->x, 0, first, reach);
        const band d_out = find_band(task, &b->grads->out, 1, first, reach);
        const band d_x = find_band(task, &b->grads->x, 2, first, tokens);
        FOR_ISA(load_band)(&x);
        FOR_ISA(load_band)(&d_out);
        backward_band(b, &x, &d_out, &d_x, wants_filter);
        FOR_ISA(store_band)(&d_x);
    }
}

static void run_task(const void *shared, int64_t index, int thread) {
    const conv_call *call = shared;
    const job *j = call->job;
    back_task b = {.task = find_task(call, index, thread), .grads = &j->grads.causal_conv};
    const int taps = b.task.taps;
    b.d = slab_at(j, b.task.slab.bias + scratch_floats(j) / 2);
    for (int line = 0; line < 2 * taps; line++)
        memset(b.d.bias + line * b.d.pitch, 0,
               (size_t)round_up(b.task.channels, LANES) * sizeof(float));
    if (b.task.run.exists) {
        b.rest = sequence_span(j, call->bounds, b.task.run.sequence).end - b.task.run.tokens.begin;
        load_slab(&b.task);
        if (b.task.along_time)
            run_along(&b, wants_filter(j));
        else if (taps == USUAL_TAPS)
            run_across(&b, USUAL_TAPS);
        else
            run_across(&b, taps);
    }
    float *part = call->filter_parts + index / call->layout.slabs * filter_floats(j) + b.task.first;
    for (int tap = 0; tap <= taps && wants_filter(j); tap++)
        memcpy(part + tap * j->size.of[CHANNELS],
               tap < taps ? b.d.weight + tap * b.d.pitch : b.d.bias,
               (size_t)b.task.channels * sizeof *part);
}

lr_status FOR_ISA(causal_conv_backward)(const job *j, const plan *p) {
    const conv_call call = start_call(j, p);
    const lr_causal_conv_args *grads = &j->grads.causal_conv;
    parallel_for(j->device->threads, call.layout.runs.ids * call.layout.slabs, false, run_task,
                 &call);
    reduce_parameter(j, &grads->weight, call.filter_parts, call.layout.runs.ids, filter_floats(j));
    reduce_parameter(j, &grads->bias, call.filter_parts + j->size.of[TAPS] * j->size.of[CHANNELS],
                     call.layout.runs.ids, filter_floats(j));
    return LR_OK;
}
