/* The gated norm's forward pass on the CPU. A task takes several rows. The first pass over a row
 * gates it into scratch memory, where the second pass finds it in the cache. Each pass prefetches
 * what the next one will touch, so that reads and writes overlap. */
#include "backend_cpu/ops/rms_norm.h"

enum { SCRATCH };

/* This is enough work to pay for a thread. */
enum { TASK_ELEMENTS = 1 << 14 };

typedef struct {
    const job *job;
    float *scratch;
    int64_t rows;
    int64_t task_rows;
} norm_call;

static int64_t count_rows(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME] * j->size.of[GROUPS];
}

static int64_t scratch_floats(const job *j) {
    return round_up(j->size.of[WIDTH], WORKSPACE_ALIGNMENT);
}

lr_status FOR_ISA(rms_norm_plan_forward)(const job *j, plan *p) {
    p->name = "rows";

    p->region[SCRATCH] = plan_reserve(p, min64(j->device->threads, count_rows(j)),
                                      scratch_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
}

/* Stores y, which is x times the gate's factor, and sums the squares of whichever of x and y is
 * normalised. */
INLINE void apply_gate(int32_t dense, operands r, const lr_rms_norm_args *a, float *y, vec *squares,
                       int64_t first, int64_t end) {
    vec sum = *squares;
    for (int64_t i = first; i < end; i += LANES) {
        row_prefetch(r.out, dense, i);
        const vec x = row_load(r.x, dense, i, end);
        const vec z = r.gate.data ? row_load(r.gate, dense, i, end) : (vec){0};
        const vec gated = !r.gate.data ? x : x * (a->gate_sigmoid ? vec_sigmoid(z) : vec_silu(z));
        vec_store(y + i, gated);
        sum = a->gate_first ? vec_fma(gated, gated, sum) : vec_fma(x, x, sum);
    }
    *squares = sum;
}

/* Here `dense` is the type of out, and also promises that the weight is dense. */
INLINE void apply_scale(int32_t dense, operands r, operands next, const float *y, float scale,
                        int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i += LANES) {
        row_prefetch(next.x, dense, i);
        row_prefetch(next.gate, dense, i);
        vec scaled = vec_load(y + i) * scale;
        if (r.weight.data)
            scaled *= dense ? vec_load_as(r.weight.data, r.weight.dtype, i)
                            : row_load(r.weight, 0, i, end);
        row_store(r.out, dense, i, end, scaled);
    }
}

static void run_task(const void *shared, int64_t index, int thread) {
    const norm_call *call = shared;
    const lr_rms_norm_args *a = &call->job->args.rms_norm;
    const int64_t width = a->x.shape[3];
    const int64_t end = min64((index + 1) * call->task_rows, call->rows);
    float *y = call->scratch + thread * scratch_floats(call->job);
    operands next = find_operands(call->job, a, index * call->task_rows);
    for (int64_t at = index * call->task_rows; at < end; at++) {
        const operands r = next;
        next = find_operands(call->job, a, min64(at + 1, call->rows - 1));
        vec squares = {0};
        OVER_ROW(apply_gate, r.x.dtype, is_dense(r.x, r.x.dtype) && is_absent_or_dense(r.gate),
                 width, r, a, y, &squares);
        const float scale = 1 / __builtin_sqrtf(vec_sum(squares) / (float)width + a->eps);
        OVER_ROW(apply_scale, r.out.dtype,
                 is_dense(r.out, r.out.dtype) && is_absent_or_dense(r.weight), width, r, next, y,
                 scale);
    }
}

lr_status FOR_ISA(rms_norm_forward)(const job *j, const plan *p) {
    const norm_call call = {j, job_region(j, p, SCRATCH), count_rows(j),
                            ceil_div(TASK_ELEMENTS, j->size.of[WIDTH])};
    parallel_for(j->device->threads, ceil_div(call.rows, call.task_rows), true, run_task, &call);
    return LR_OK;
}
