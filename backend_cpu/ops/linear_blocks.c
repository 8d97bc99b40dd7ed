/* The matrix product for many tokens, as a blocked GEMM. It packs a block of the weight into panels
 * that stay in the second-level cache, and multiplies each tile of tokens by them. A quantised
 * weight is multiplied by its scales as it is packed. */
#include "backend_cpu/ops/linear.h"

enum {
    /* The depth of a block, in 32-bit words. */
    DEPTH = 256,
    /* A block's panels take this many KiB. Processors with 16 lanes have the larger caches. */
    BLOCK_OUTPUTS = LANES == 16 ? 256 : 192,
    /* This is a whole number of tiles and of AMX's blocks, and enough to make packing cheap. */
    TASK_TOKENS = 576,
};

typedef struct {
    float panels[BLOCK_OUTPUTS * DEPTH];
    float sums[TASK_TOKENS * BLOCK_OUTPUTS];
    float x[LANES == 16 ? AMX_BLOCK : TALL_ROWS][DEPTH];
    float widened[LANES][2 * DEPTH + CODES]; /* rows of a quantised weight */
} block_scratch;

typedef struct {
    linear_call call;
    block_scratch *scratch;
    int64_t task_outputs;
} blocks_call;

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

/* Rows past the last token repeat it. */
INLINE void load_tokens(int64_t first, int rows, bool packed, const block *b) {
    const lr_tensor *x = &b->call->args->x;
    for (int row = 0; row < rows; row++)
        load_token(packed, b->scratch->x[row],
                   token_at(x, b->token + min64(first + row, b->tokens - 1), b->input), x->dtype,
                   b->inputs);
}

/* Each block is summed on its own and then added to the total, which keeps a long sum accurate. */
INLINE void multiply_tokens(int64_t first, int rows, bool packed, const block *b) {
    const int64_t depth = depth_of(packed, b->inputs);
    block_scratch *s = b->scratch;
    load_tokens(first, rows, packed, b);
    for (int64_t column = 0; column < b->outputs; column += PANEL) {
        if (column / PANEL < rows)
            prefetch_token(b, first + rows + column / PANEL);
        tile sum = {0};
        tile_multiply_as(packed, &sum, rows, s->x[0], DEPTH, s->panels + column * depth, PANEL,
                         depth, PANEL_VECTORS);
        float *to = s->sums + first * BLOCK_OUTPUTS + column;
        UNROLLED (row, rows)
            UNROLLED (v, PANEL_VECTORS)
                if (b->input)
                    sum.at[row][v] += vec_load(to + row * BLOCK_OUTPUTS + v * LANES);
        tile_store(to, BLOCK_OUTPUTS, &sum, rows, PANEL_VECTORS);
    }
}

INLINE void multiply_tokens_on_amx(int64_t first, const block *b) {
    /* Each panel prefetches this many tokens, so that together they cover the next block. */
    enum { PREFETCHED_TOKENS = AMX_BLOCK * PANEL / BLOCK_OUTPUTS + 1 };
    block_scratch *s = b->scratch;
    product p = {.unit = UNIT_AMX,
                 .a = s->x[0],
                 .a_pitch = DEPTH,
                 .b = s->panels,
                 .b_pitch = PANEL,
                 .depth = depth_of(true, b->inputs),
                 .terms = 1};
    load_tokens(first, AMX_BLOCK, true, b);
    for (int64_t column = 0; column < b->outputs; column += PANEL, p.b += PANEL * p.depth) {
        for (int i = 0; i < PREFETCHED_TOKENS; i++)
            prefetch_token(b, first + AMX_BLOCK + column / PANEL * PREFETCHED_TOKENS + i);
        float *to = s->sums + first * BLOCK_OUTPUTS + column;
        if (b->input)
            multiply_add(p, AMX_BLOCK, to, BLOCK_OUTPUTS, to, 1);
        else
            multiply(p, AMX_BLOCK, to, BLOCK_OUTPUTS);
    }
}

/* Multiplies the block's part of one quantised row by its scales, and packs it if the unit needs
 * that. */
static const float *widen_row(const block *b, int64_t output, float *to) {
    const lr_linear_args *a = b->call->args;
    const int8_t *codes = row_codes(a, output) + b->input;
    const void *scales = row_scales(a, output);
    for (int64_t at = 0, index = b->input / scale_columns(a); at < b->inputs; index++) {
        const int64_t end = min64((index + 1) * scale_columns(a) - b->input, b->inputs);
        const float factor = block_factor(a, scales, index);
        for (; at < end; at = min64(at + CODES, end)) {
            const vec_pair loaded = vec_load_some_codes(codes + at, a->weight.dtype, end - at);
            UNROLLED (v, 2)
                vec_store(to + at + v * LANES, loaded.at[v] * factor);
        }
    }
    if (is_packed(b->call->unit))
        pack_a(to, to, round_up(b->inputs, CODES));
    return to;
}

/* Packs the block of the weight into panels. Columns past the last output repeat it. */
INLINE void load_weights(bool packed, const block *b) {
    const lr_tensor *weight = &b->call->args->weight;
    const bool quantised = is_quantised(weight->dtype);
    const int32_t dtype = quantised ? LR_F32 : weight->dtype;
    const int64_t depth = depth_of(packed, b->inputs);
    for (int64_t column = 0; column < round_up(b->outputs, PANEL); column += LANES) {
        float *to = b->scratch->panels + column / PANEL * depth * PANEL + column % PANEL;
        const void *rows[LANES];
        for (int i = 0; i < LANES; i++) {
            const int64_t output = b->output + min64(column + i, b->outputs - 1);
            rows[i] = quantised ? widen_row(b, output, b->scratch->widened[i])
                                : element_at(weight, output, b->input, 0);
        }
        for (int64_t at = 0; at < b->inputs; at += LANES << packed) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = load_inputs(packed, rows[i], dtype, at, b->inputs - at);
            vec_transpose(square);
            UNROLLED (i, LANES)
                vec_store(to + ((at >> packed) + i) * PANEL, square[i]);
        }
    }
}

INLINE void multiply_blocks(product_unit unit, block *b) {
    const bool packed = is_packed(unit);
    const int64_t rows = round_up(b->tokens, row_multiple(unit));
    for (; b->input < b->call->inputs; b->input += DEPTH << packed) {
        b->inputs = min64(b->call->inputs - b->input, DEPTH << packed);
        load_weights(packed, b);
        if (is_amx(unit))
            for (int64_t first = 0; first < rows; first += AMX_BLOCK)
                multiply_tokens_on_amx(first, b);
        else
            OVER_TILES(multiply_tokens, rows, packed, b);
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

static void run_task(const void *shared, int64_t index, int thread) {
    const blocks_call *all = shared;
    const linear_call *c = &all->call;
    const int64_t across = ceil_div(c->outputs, all->task_outputs);
    block b = {.call = c,
               .scratch = all->scratch + thread,
               .token = index / across * TASK_TOKENS,
               .output = index % across * all->task_outputs};
    b.tokens = min64(c->tokens - b.token, TASK_TOKENS);
    b.outputs = min64(c->outputs - b.output, all->task_outputs);
    amx_configuration own;
    acquire_unit(c->unit, &own);
    WITH_UNIT(multiply_blocks, c->unit, &b);
    release_unit(c->unit, &own);
    store_sums(&b);
}

int64_t FOR_ISA(linear_blocks_scratch)(const linear_call *c) {
    return c->threads * (int64_t)sizeof(block_scratch);
}

/* Tasks are as wide as they can be while they still divide evenly among the threads. */
void FOR_ISA(linear_blocks)(const linear_call *c, void *scratch) {
    const int64_t down = ceil_div(c->tokens, TASK_TOKENS);
    const int64_t across =
        round_up(ceil_div(c->outputs, BLOCK_OUTPUTS), ceil_div(c->threads, down));
    const blocks_call all = {*c, scratch, round_up(ceil_div(c->outputs, across), PANEL)};
    parallel_for(c->threads, down * ceil_div(c->outputs, all.task_outputs), false, run_task, &all);
}
