/* The matrix product on the CPU, in two forms. An output's sum does not depend on the number of
 * tasks, so threads change no bits.
 *
 *   dots     serves a few tokens. It streams each row of the weight once, in place.
 *   blocks   is a blocked GEMM. It packs a block of the weight into panels that stay in the
 *            second-level cache, and multiplies each tile of tokens by them.
 *
 * With bf16 dot products, a vector holds twice as many inputs. */
#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/panel.h"
#include "backend_cpu/runtime/threads.h"

enum { WIDENED, SCRATCH };

enum {
    /* Up to this many tokens, packing costs more than it saves. */
    FEW_TOKENS = 24,
    DOT_OUTPUTS = 4,
    /* AVX2's registers hold DOT_OUTPUTS by DOT_TOKENS sums. */
    DOT_TOKENS = 3,
    DOT_TASK_OUTPUTS = 64,

    /* The depth of a block, in 32-bit words. */
    DEPTH = 256,
    /* A block's panels take 192 KiB. */
    BLOCK_OUTPUTS = 192,
    /* This is a whole number of tiles, and enough to make packing cheap. */
    TASK_TOKENS = 528,
};

typedef struct {
    float panels[BLOCK_OUTPUTS * DEPTH];
    float sums[TASK_TOKENS * BLOCK_OUTPUTS];
    float x[TALL_ROWS][DEPTH];
} block_scratch;

typedef struct {
    const lr_linear_args *args;
    bool bf16_dots;
    int64_t tokens;
    int64_t inputs;
    int64_t outputs;
    /* For dots, x as f32 or packed bf16, with each token padded to whole vectors. */
    float *widened;
    block_scratch *scratch;
    int64_t task_outputs;
} linear_call;

/* Tasks are as wide as they can be while they still divide evenly among the threads. */
static int64_t choose_task_outputs(const job *j, int64_t tokens) {
    const int64_t outputs = j->size.of[OUTPUTS];
    const int64_t down = max64(ceil_div(tokens, TASK_TOKENS), 1);
    const int64_t across =
        round_up(ceil_div(outputs, BLOCK_OUTPUTS), ceil_div(j->device->threads, down));
    return round_up(ceil_div(outputs, across), PANEL);
}

/* The workspace must not shrink as the tokens grow, so a call with many still reserves what a few
 * would need. */
lr_status FOR_ISA(linear_plan)(const job *j, plan *p) {
    const int64_t tokens = j->size.of[BATCH] * j->size.of[TIME];
    const int64_t task_outputs = choose_task_outputs(j, tokens);
    STORE_CHOICE(p, task_outputs);
    p->name = tokens <= FEW_TOKENS ? "dots" : "blocks";
    plan_dense_rows(j, j->act, p);
    p->region[WIDENED] = plan_reserve(
        p, min64(tokens, FEW_TOKENS) * round_up(j->size.of[INPUTS], LANES), sizeof(float));
    p->region[SCRATCH] =
        plan_reserve(p, tokens <= FEW_TOKENS ? 0 : j->device->threads, sizeof(block_scratch));
    return LR_OK;
}

/* Returns element `column` of a token. Tokens are numbered through the whole batch. */
INLINE void *token_at(const lr_tensor *view, int64_t token, int64_t column) {
    return element_at(view, token / view->shape[1], token % view->shape[1], column);
}

static vec load_bias(const lr_tensor *bias, int64_t first, int64_t count) {
    return bias->dtype ? vec_gather(view_start(bias), bias->dtype, first * bias->strides[0],
                                    bias->strides[0], count)
                       : (vec){0};
}

/* Returns the 32-bit words that hold `inputs` inputs, padded to whole vectors. */
INLINE int64_t depth_of(bool bf16_dots, int64_t inputs) {
    return ceil_div(inputs, LANES << bf16_dots) * LANES;
}

INLINE vec load_inputs(bool bf16_dots, const void *row, int32_t dtype, int64_t at, int64_t count) {
    return bf16_dots ? vec_load_words(row, at, count) : vec_gather(row, dtype, at, 1, count);
}

INLINE void load_token(bool bf16_dots, float *to, const void *row, int32_t dtype, int64_t inputs) {
    for (int64_t at = 0; at < inputs; at += LANES << bf16_dots)
        vec_store(to + (at >> bf16_dots), load_inputs(bf16_dots, row, dtype, at, inputs - at));
}

/* ---- Dots ---- */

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

/* Computes DOT_OUTPUTS outputs. Any past the last one repeat it, and are not stored. */
INLINE void find_dots(bool bf16_dots, const linear_call *c, int32_t dtype, int64_t token,
                      int tokens, int64_t output) {
    const lr_linear_args *a = c->args;
    const int64_t pitch = depth_of(bf16_dots, c->inputs);
    const int64_t step = LANES << bf16_dots;
    const float *x = c->widened + token * pitch;
    const void *weights[DOT_OUTPUTS];
    UNROLLED (o, DOT_OUTPUTS)
        weights[o] = element_at(&a->weight, min64(output + o, c->outputs - 1), 0, 0);
    const int64_t next_rows = DOT_OUTPUTS * a->weight.strides[0];
    dot_sums sums = {{{0}}};
    int64_t at = 0;
    for (; at + step <= c->inputs; at += step) {
        UNROLLED (o, DOT_OUTPUTS)
            __builtin_prefetch((const char *)weights[o] + (next_rows + at) * float_bytes(dtype), 0,
                               2);
        add_products(bf16_dots, sums, tokens, x, pitch, weights, dtype, at, step);
    }
    if (at < c->inputs)
        add_products(bf16_dots, sums, tokens, x, pitch, weights, dtype, at, c->inputs - at);

    const int64_t count = min64(c->outputs - output, DOT_OUTPUTS);
    UNROLLED (t, tokens) {
        vec y = load_bias(&a->bias, output, count);
        UNROLLED (o, DOT_OUTPUTS)
            y[o] += vec_sum(sums[t][o]);
        vec_scatter(token_at(&a->out, token + t, output), a->out.dtype, 0, 1, count, y);
    }
}

INLINE void run_dots(bool bf16_dots, const linear_call *c, int32_t dtype, int64_t first) {
    for (int64_t output = first; output < min64(first + DOT_TASK_OUTPUTS, c->outputs);
         output += DOT_OUTPUTS) {
        int64_t token = 0;
        for (; token + DOT_TOKENS <= c->tokens; token += DOT_TOKENS)
            find_dots(bf16_dots, c, dtype, token, DOT_TOKENS, output);
        for (; token < c->tokens; token++)
            find_dots(bf16_dots, c, dtype, token, 1, output);
    }
}

static void dots_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const linear_call *c = shared;
    const int32_t dtype = c->args->weight.dtype;
    if (dtype == LR_F32)
        run_dots(false, c, LR_F32, index * DOT_TASK_OUTPUTS);
    else if (dtype == LR_F16)
        run_dots(false, c, LR_F16, index * DOT_TASK_OUTPUTS);
    else
        WITH_BF16_DOTS(run_dots, c->bf16_dots, c, LR_BF16, index * DOT_TASK_OUTPUTS);
}

/* ---- Blocks ---- */

typedef struct {
    const linear_call *call;
    block_scratch *scratch;
    int64_t token;
    int64_t tokens;
    int64_t output;
    int64_t outputs;
    /* The block's first input. */
    int64_t input;
    int64_t inputs;
} block;

/* Prefetches one token of the next tile. Tokens lie too far apart for the processor to foresee. */
INLINE void prefetch_token(const block *b, int64_t t) {
    const lr_tensor *x = &b->call->args->x;
    const char *row = token_at(x, b->token + min64(t, b->tokens - 1), b->input);
    for (int64_t at = 0; at < b->inputs * float_bytes(x->dtype); at += CACHE_LINE)
        __builtin_prefetch(row + at, 0, 2);
}

/* Each block is summed on its own and then added to the total, which keeps a long sum accurate.
 * Rows past the last token repeat it. */
INLINE void multiply_tile(int64_t first, int rows, bool bf16_dots, const block *b) {
    const lr_tensor *x = &b->call->args->x;
    const int64_t depth = depth_of(bf16_dots, b->inputs);
    block_scratch *s = b->scratch;
    for (int row = 0; row < rows; row++)
        load_token(bf16_dots, s->x[row],
                   token_at(x, b->token + min64(first + row, b->tokens - 1), b->input), x->dtype,
                   b->inputs);
    for (int64_t column = 0; column < b->outputs; column += PANEL) {
        if (column / PANEL < rows)
            prefetch_token(b, first + rows + column / PANEL);
        tile sum = {0};
        tile_multiply_as(bf16_dots, &sum, rows, s->x[0], DEPTH, s->panels + column * depth, PANEL,
                         depth, PANEL_VECTORS);
        float *to = s->sums + first * BLOCK_OUTPUTS + column;
        UNROLLED (row, rows)
            UNROLLED (v, PANEL_VECTORS)
                if (b->input)
                    sum.at[row][v] += vec_load(to + row * BLOCK_OUTPUTS + v * LANES);
        tile_store(to, BLOCK_OUTPUTS, &sum, rows, PANEL_VECTORS);
    }
}

/* Packs the block of the weight into panels. Columns past the last output repeat it. */
INLINE void load_weights(bool bf16_dots, const block *b) {
    const lr_tensor *weight = &b->call->args->weight;
    const int64_t depth = depth_of(bf16_dots, b->inputs);
    for (int64_t column = 0; column < round_up(b->outputs, PANEL); column += LANES) {
        float *to = b->scratch->panels + column / PANEL * depth * PANEL + column % PANEL;
        const void *rows[LANES];
        for (int i = 0; i < LANES; i++)
            rows[i] =
                element_at(weight, b->output + min64(column + i, b->outputs - 1), b->input, 0);
        for (int64_t at = 0; at < b->inputs; at += LANES << bf16_dots) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = load_inputs(bf16_dots, rows[i], weight->dtype, at, b->inputs - at);
            vec_transpose(square);
            UNROLLED (i, LANES)
                vec_store(to + ((at >> bf16_dots) + i) * PANEL, square[i]);
        }
    }
}

INLINE void multiply_blocks(bool bf16_dots, block *b) {
    for (; b->input < b->call->inputs; b->input += DEPTH << bf16_dots) {
        b->inputs = min64(b->call->inputs - b->input, DEPTH << bf16_dots);
        load_weights(bf16_dots, b);
        OVER_TILES(multiply_tile, round_up(b->tokens, TILE_ROWS), bf16_dots, b);
    }
}

static void store_sums(const block *b) {
    const lr_linear_args *a = b->call->args;
    vec bias[BLOCK_OUTPUTS / LANES];
    for (int64_t at = 0; at < b->outputs; at += LANES)
        bias[at / LANES] = load_bias(&a->bias, b->output + at, b->outputs - at);
    for (int64_t t = 0; t < b->tokens; t++) {
        void *to = token_at(&a->out, b->token + t, b->output);
        for (int64_t at = 0; at < b->outputs; at += LANES)
            vec_scatter(to, a->out.dtype, at, 1, b->outputs - at,
                        vec_load(b->scratch->sums + t * BLOCK_OUTPUTS + at) + bias[at / LANES]);
    }
}

static void blocks_task(const void *shared, int64_t index, int thread) {
    const linear_call *c = shared;
    const int64_t across = ceil_div(c->outputs, c->task_outputs);
    block b = {.call = c,
               .scratch = c->scratch + thread,
               .token = index / across * TASK_TOKENS,
               .output = index % across * c->task_outputs};
    b.tokens = min64(c->tokens - b.token, TASK_TOKENS);
    b.outputs = min64(c->outputs - b.output, c->task_outputs);
    WITH_BF16_DOTS(multiply_blocks, c->bf16_dots, &b);
    store_sums(&b);
}

lr_status FOR_ISA(linear_forward)(const job *j, const plan *p) {
    const int threads = j->device->threads;
    linear_call c = {
        .args = &j->args.linear,
        .bf16_dots = uses_bf16_dots(j),
        .tokens = j->size.of[BATCH] * j->size.of[TIME],
        .inputs = j->size.of[INPUTS],
        .outputs = j->size.of[OUTPUTS],
        .widened = job_region(j, p, WIDENED),
        .scratch = job_region(j, p, SCRATCH),
    };
    if (c.tokens <= FEW_TOKENS) {
        const int64_t pitch = depth_of(c.bf16_dots, c.inputs);
        for (int64_t t = 0; t < c.tokens; t++)
            load_token(c.bf16_dots, c.widened + t * pitch, token_at(&c.args->x, t, 0), j->act,
                       c.inputs);
        parallel_for(threads, ceil_div(c.outputs, DOT_TASK_OUTPUTS), true, dots_task, &c);
        return LR_OK;
    }
    LOAD_CHOICE(p, c.task_outputs);
    const int64_t down = ceil_div(c.tokens, TASK_TOKENS);
    parallel_for(threads, down * ceil_div(c.outputs, c.task_outputs), false, blocks_task, &c);
    return LR_OK;
}
