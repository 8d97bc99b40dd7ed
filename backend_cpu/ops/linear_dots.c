/* The matrix product for a few tokens. It streams each row of the weight once, in place, past the
 * tokens, which stay in the cache. A quantised row is summed one block of inputs at a time, and
 * each sum is then multiplied by that block's scale. */
#include "backend_cpu/ops/linear.h"
#include "backend_cpu/primitives/simd/e4m3_pairs.h"

enum {
    DOT_OUTPUTS = 4,
    /* AVX2's registers hold DOT_OUTPUTS by DOT_TOKENS sums. */
    DOT_TOKENS = 3,
    TASK_OUTPUTS = 64,
};

typedef struct {
    linear_call call;
    float *x; /* as f32 or packed bf16, with zeros after each token */
    int64_t pitch;
    e4m3_table table; /* filled only for bf16 dot products with FP8 */
} dots_call;

typedef vec dot_sums[DOT_TOKENS][DOT_OUTPUTS];

INLINE void add_products(bool bf16_dots, dot_sums sums, int tokens, const float *x, int64_t pitch,
                         const void *const *weights, int32_t dtype, int64_t at, int64_t count) {
    UNROLLED (o, DOT_OUTPUTS) {
        const vec weight = load_inputs(bf16_dots, weights[o], dtype, at, count);
        UNROLLED (t, tokens)
            sums[t][o] = vec_add_products(bf16_dots, vec_load(x + t * pitch + (at >> bf16_dots)),
                                          weight, sums[t][o]);
    }
}

/* These two sum DOT_OUTPUTS rows of the weight. Any past the last row repeat it. */
INLINE void sum_floats(bool bf16_dots, dot_sums sums, const dots_call *d, int32_t dtype,
                       const float *x, int tokens, int64_t output) {
    const linear_call *c = &d->call;
    const lr_tensor *weight = &c->args->weight;
    const int64_t step = LANES << bf16_dots;
    const void *rows[DOT_OUTPUTS];
    UNROLLED (o, DOT_OUTPUTS)
        rows[o] = element_at(weight, min64(output + o, c->outputs - 1), 0, 0);
    const int64_t next_rows = DOT_OUTPUTS * weight->strides[0];
    int64_t at = 0;
    for (; at + step <= c->inputs; at += step) {
        UNROLLED (o, DOT_OUTPUTS)
            __builtin_prefetch((const char *)rows[o] + (next_rows + at) * float_bytes(dtype), 0, 2);
        add_products(bf16_dots, sums, tokens, x, d->pitch, rows, dtype, at, step);
    }
    if (at < c->inputs)
        add_products(bf16_dots, sums, tokens, x, d->pitch, rows, dtype, at, c->inputs - at);
}

INLINE void add_codes(dot_sums sums, int tokens, const float *x, int64_t pitch,
                      const int8_t *const *rows, int32_t dtype, int64_t at, int64_t count) {
    UNROLLED (o, DOT_OUTPUTS) {
        const vec_pair weight = vec_load_some_codes(rows[o] + at, dtype, count);
        UNROLLED (t, tokens)
            UNROLLED (v, 2)
                sums[t][o] =
                    vec_fma(vec_load(x + t * pitch + at + v * LANES), weight.at[v], sums[t][o]);
    }
}

/* Adds a cache line of each row. FP8 is first stored as f16. Converting that from memory needs no
 * shuffle to extract the upper half of a register. */
INLINE void add_line(dot_sums sums, int tokens, const float *x, int64_t pitch,
                     const int8_t *const *rows, int32_t dtype, int64_t at) {
    if (dtype == LR_I8) {
#pragma GCC unroll 1
        for (int i = 0; i < CACHE_LINE; i += CODES)
            add_codes(sums, tokens, x, pitch, rows, dtype, at + i, CODES);
        return;
    }
    f16_pair staged[DOT_OUTPUTS][CACHE_LINE / CODES];
    const void *lines[DOT_OUTPUTS];
    UNROLLED (o, DOT_OUTPUTS) {
        UNROLLED (i, CACHE_LINE / CODES)
            staged[o][i] = vec_load_e4m3_as_f16(rows[o] + at + i * CODES);
        lines[o] = staged[o];
    }
#pragma GCC unroll 2
    for (int i = 0; i < CACHE_LINE; i += LANES)
        add_products(false, sums, tokens, x + at, pitch, lines, LR_F16, i, LANES);
}

/* Adds up to a cache line of each row of FP8, to tokens of bf16. */
INLINE void add_pairs(dot_sums sums, int tokens, const float *x, const dots_call *d,
                      const int8_t *const *rows, int64_t at, int64_t count) {
    UNROLLED (o, DOT_OUTPUTS) {
        const vec_pair weight = vec_look_up_some_e4m3(&d->table, rows[o] + at, count);
        UNROLLED (t, tokens)
            UNROLLED (v, 2) {
                const vec inputs = vec_load_words(x + t * d->pitch, at + v * CODES, CODES);
                sums[t][o] = vec_dot_bf16(inputs, weight.at[v], sums[t][o]);
            }
    }
}

/* A place in the next DOT_OUTPUTS rows of codes. They arrive sooner if they are prefetched one
 * after another than side by side. */
typedef struct {
    const int8_t *row;
    int64_t at;
} cursor;

INLINE void prefetch_codes(cursor *next, const lr_tensor *weight) {
    UNROLLED (line, DOT_OUTPUTS) {
        __builtin_prefetch(next->row + next->at, 0, 2);
        next->at += CACHE_LINE;
    }
    if (next->at >= weight->shape[1]) {
        next->at -= weight->shape[1];
        next->row += weight->strides[0];
    }
}

INLINE void sum_codes(bool bf16_dots, dot_sums sums, const dots_call *d, int32_t dtype,
                      const float *x, int tokens, int64_t output) {
    const linear_call *c = &d->call;
    const lr_linear_args *a = c->args;
    const int8_t *rows[DOT_OUTPUTS];
    const void *scales[DOT_OUTPUTS];
    UNROLLED (o, DOT_OUTPUTS) {
        rows[o] = row_codes(a, min64(output + o, c->outputs - 1));
        scales[o] = row_scales(a, min64(output + o, c->outputs - 1));
    }
    cursor next = {rows[0] + DOT_OUTPUTS * a->weight.strides[0], 0};
    for (int64_t at = 0, block = 0; at < c->inputs; block++) {
        const int64_t end = min64(at + scale_columns(a), c->inputs);
        dot_sums part = {{{0}}};
        for (; at + CACHE_LINE <= end; at += CACHE_LINE) {
            prefetch_codes(&next, &a->weight);
            if (bf16_dots)
                add_pairs(part, tokens, x, d, rows, at, CACHE_LINE);
            else
                add_line(part, tokens, x, d->pitch, rows, dtype, at);
        }
        if (bf16_dots && at < end) {
            add_pairs(part, tokens, x, d, rows, at, end - at);
            at = end;
        }
        for (; at < end; at = min64(at + CODES, end))
            add_codes(part, tokens, x, d->pitch, rows, dtype, at, end - at);
        UNROLLED (o, DOT_OUTPUTS) {
            const vec factor = vec_splat(block_factor(a, scales[o], block));
            UNROLLED (t, tokens)
                sums[t][o] = vec_fma(part[t][o], factor, sums[t][o]);
        }
    }
}

INLINE void find_dots(bool bf16_dots, const dots_call *d, int32_t dtype, int64_t token, int tokens,
                      int64_t output) {
    const lr_linear_args *a = d->call.args;
    dot_sums sums = {{{0}}};
    if (is_quantised(dtype))
        sum_codes(bf16_dots, sums, d, dtype, d->x + token * d->pitch, tokens, output);
    else
        sum_floats(bf16_dots, sums, d, dtype, d->x + token * d->pitch, tokens, output);

    const int64_t count = min64(d->call.outputs - output, DOT_OUTPUTS);
    UNROLLED (t, tokens) {
        vec y = load_bias(&a->bias, output, count);
        UNROLLED (o, DOT_OUTPUTS)
            y[o] += vec_sum(sums[t][o]);
        vec_scatter(token_at(&a->out, token + t, output), a->out.dtype, 0, 1, count, y);
    }
}

INLINE void run_dots(bool bf16_dots, const dots_call *d, int32_t dtype, int64_t first) {
    const linear_call *c = &d->call;
    for (int64_t output = first; output < min64(first + TASK_OUTPUTS, c->outputs);
         output += DOT_OUTPUTS) {
        int64_t token = 0;
        for (; token + DOT_TOKENS <= c->tokens; token += DOT_TOKENS)
            find_dots(bf16_dots, d, dtype, token, DOT_TOKENS, output);
        for (; token < c->tokens; token++)
            find_dots(bf16_dots, d, dtype, token, 1, output);
    }
}

/* A few tokens would fill little of AMX's block, so there they take FMAs. So does int8, which is
 * cheaper to widen to f32. */
INLINE bool uses_bf16_dots(const linear_call *c) {
    return is_packed(c->unit) && !is_amx(c->unit) && c->args->weight.dtype != LR_I8;
}

static void run_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const dots_call *d = shared;
    const int32_t dtype = d->call.args->weight.dtype;
    if (dtype == LR_F8_E4M3 && uses_bf16_dots(&d->call))
        run_dots(true, d, LR_F8_E4M3, index * TASK_OUTPUTS);
    else if (dtype == LR_F8_E4M3)
        run_dots(false, d, LR_F8_E4M3, index * TASK_OUTPUTS);
    else if (dtype == LR_I8)
        run_dots(false, d, LR_I8, index * TASK_OUTPUTS);
    else if (dtype == LR_F32)
        run_dots(false, d, LR_F32, index * TASK_OUTPUTS);
    else if (dtype == LR_F16)
        run_dots(false, d, LR_F16, index * TASK_OUTPUTS);
    else if (uses_bf16_dots(&d->call))
        run_dots(true, d, LR_BF16, index * TASK_OUTPUTS);
    else
        run_dots(false, d, LR_BF16, index * TASK_OUTPUTS);
}

/* A block of codes may start anywhere, so its last load may reach CODES words past the token. */
static int64_t token_pitch(const linear_call *c) {
    return round_up(c->inputs, CODES) + CODES;
}

int64_t FOR_ISA(linear_dots_scratch)(const linear_call *c) {
    return c->tokens * token_pitch(c) * (int64_t)sizeof(float);
}

void FOR_ISA(linear_dots)(const linear_call *c, void *scratch) {
    const lr_tensor *x = &c->args->x;
    dots_call d = {.call = *c, .x = scratch, .pitch = token_pitch(c)};
    if (uses_bf16_dots(c) && is_quantised(c->args->weight.dtype))
        fill_e4m3_table(&d.table);
    for (int64_t t = 0; t < c->tokens; t++) {
        float *own = d.x + t * d.pitch;
        if (uses_bf16_dots(c)) {
            memset(own, 0, (size_t)d.pitch * sizeof *own);
            load_token(true, own, token_at(x, t, 0), x->dtype, c->inputs);
        } else {
            load_row(own, token_at(x, t, 0), x->dtype, c->inputs, d.pitch);
        }
    }
    parallel_for(c->threads, ceil_div(c->outputs, TASK_OUTPUTS), true, run_task, &d);
}
