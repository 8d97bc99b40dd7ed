/* The two rescalings of a Mamba-2 shard's `out` where ranks share a norm group: one before the
 * all-reduce and one after it. A task takes several tokens. */
#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/rows.h"
#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/runtime/view.h"

enum { TASK_TOKENS = 16 };

typedef struct {
    const lr_mamba2_args *args;
    const lr_tensor *norm_input;
    int64_t tokens;
} rescale_call;

static float mean_square(row y, int64_t width) {
    vec sum = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        const vec v = row_load(y, 0, i, width);
        sum = vec_fma(v, v, sum);
    }
    return vec_sum(sum) / (float)width;
}

static void rescale_token(const lr_mamba2_args *a, const lr_tensor *y, int64_t b, int64_t t) {
    float *squares = element_at(&a->squares, b, t, 0);
    row bias = {0};
    float factor;
    if (y->dtype) {
        const float mean = mean_square((row){element_at(y, b, t, 0), y->dtype, 1}, y->shape[2]);
        *squares = mean / (float)a->norm_ranks;
        factor = __builtin_sqrtf(mean + a->eps);
    } else {
        bias = (row){view_start(&a->out_bias), a->out_bias.dtype, a->out_bias.strides[0]};
        factor = 1 / __builtin_sqrtf(*squares + a->eps);
    }
    const row out = {element_at(&a->out, b, t, 0), a->out.dtype, a->out.strides[2]};
    const int64_t width = a->out.shape[2];
    for (int64_t i = 0; i < width; i += LANES)
        row_store(out, 0, i, width,
                  row_load(out, 0, i, width) * factor + row_load(bias, 0, i, width));
}

static void run_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const rescale_call *c = shared;
    const int64_t time = c->args->out.shape[1];
    for (int64_t at = index * TASK_TOKENS; at < min64((index + 1) * TASK_TOKENS, c->tokens); at++)
        rescale_token(c->args, c->norm_input, at / time, at % time);
}

lr_status FOR_ISA(rescale)(const job *j, const lr_tensor *norm_input) {
    const rescale_call c = {&j->args.mamba2, norm_input, j->size.of[BATCH] * j->size.of[TIME]};
    parallel_for(j->device->threads, ceil_div(c.tokens, TASK_TOKENS), true, run_task, &c);
    return LR_OK;
}
