/* The gated norm's backward pass on the CPU. Let y be the row that is normalised, r its factor, and
 * d the gradient of r y. Then:
 *
 *     dy = r (d - y r^2 mean(d y))
 *
 * A task takes a run of tokens, and leaves a partial gradient of the weight. The first pass over a
 * row finds the sums and saves its factors in scratch memory, where the second pass finds them in
 * the cache. Each pass prefetches what the next one will touch. */
#include "backend_cpu/common/partial_sums.h"
#include "backend_cpu/ops/rms_norm.h"

enum { SCRATCH, WEIGHT_PARTS };

/* One partial gradient for this many tokens adds under 1% to the traffic. */
enum { RUN_TOKENS = 64 };

typedef struct {
    const job *job;
    float *scratch;
    float *weight_parts; /* [runs, groups, width], or NULL */
} norm_call;

/* What the first pass saves of one vector of a row. */
typedef struct {
    vec y;
    vec d;
    /* The weight's gradient, divided by r. */
    vec d_weight;
    /* The factor that turns x into y. */
    vec before;
    /* The gate's gradient is this times dy if gate_first is set, and otherwise this times r. */
    vec through;
} element;

static int64_t count_runs(const job *j) {
    return ceil_div(j->size.of[BATCH] * j->size.of[TIME], RUN_TOKENS);
}

static int64_t scratch_bytes(const job *j) {
    return round_up(ceil_div(j->size.of[WIDTH], LANES) * (int64_t)sizeof(element),
                    WORKSPACE_ALIGNMENT);
}

lr_status FOR_ISA(rms_norm_plan_backward)(const job *j, plan *p) {
    p->name = "rows";
    p->region[SCRATCH] =
        plan_reserve(p, min64(j->device->threads, count_runs(j)), scratch_bytes(j));
    p->region[WEIGHT_PARTS] =
        plan_reserve(p, j->grads.rms_norm.weight.dtype ? count_runs(j) : 0,
                     j->size.of[GROUPS] * j->size.of[WIDTH] * (int64_t)sizeof(float));
    return LR_OK;
}

/* A row's arguments and gradients. The weight's gradient is the task's partial one. */
typedef struct {
    operands in;
    operands d;
    bool gate_first;
    bool gate_sigmoid;
} row_pair;

INLINE void find_sums(int32_t dense, row_pair r, element *elements, vec *sums, int64_t first,
                      int64_t end) {
    vec squares = sums[0];
    vec along = sums[1];
    for (int64_t i = first; i < end; i += LANES) {
        if (r.d.x.data)
            row_prefetch(r.d.x, dense, i);
        if (r.d.gate.data)
            row_prefetch(r.d.gate, dense, i);
        const vec x = row_load(r.in.x, dense, i, end);
        const vec d_out = row_load(r.d.out, dense, i, end);
        const vec weight = !r.in.weight.data ? vec_splat(1)
                           : dense           ? vec_load_as(r.in.weight.data, r.in.weight.dtype, i)
                                             : row_load(r.in.weight, 0, i, end);
        const silu_pair gate = r.in.gate.data
                                   ? activate(row_load(r.in.gate, dense, i, end), r.gate_sigmoid)
                                   : (silu_pair){vec_splat(1), {0}};
        const vec before = r.gate_first ? gate.value : vec_splat(1);
        const vec d_weighted = r.gate_first ? d_out : d_out * gate.value;
        const vec y = x * before;
        const vec d = d_weighted * weight;
        elements[i / LANES] =
            (element){y, d, d_weighted * y, before,
                      r.gate_first ? x * gate.slope : x * gate.slope * d_out * weight};
        squares = vec_fma(y, y, squares);
        along = vec_fma(d, y, along);
    }
    sums[0] = squares;
    sums[1] = along;
}

/* The factors of dy = (d - along y) outer. */
typedef struct {
    float r;
    float along;
    float outer;
} factors;

/* In a row of one element the two terms cancel, and only eps is left. */
static factors find_factors(const job *j, const vec *sums) {
    const float width = (float)j->size.of[WIDTH];
    const float eps = j->args.rms_norm.eps;
    const float r = 1 / __builtin_sqrtf(vec_sum(sums[0]) / width + eps);
    return width == 1 ? (factors){r, 0, eps * r * r * r}
                      : (factors){r, vec_sum(sums[1]) / width * r * r, r};
}

INLINE void store_gradients(int32_t dense, row_pair r, row_pair next, const element *elements,
                            factors f, int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i += LANES) {
        row_prefetch(next.in.x, dense, i);
        row_prefetch(next.d.out, dense, i);
        row_prefetch(next.in.gate, dense, i);
        const element *e = &elements[i / LANES];
        const vec d_y = vec_fma(vec_splat(-f.along), e->y, e->d) * f.outer;
        if (r.d.x.data)
            row_store(r.d.x, dense, i, end, d_y * e->before);
        if (r.d.gate.data)
            row_store(r.d.gate, dense, i, end, e->through * (r.gate_first ? d_y : vec_splat(f.r)));
        if (r.d.weight.data)
            row_store(r.d.weight, dense ? LR_F32 : 0, i, end,
                      vec_fma(e->d_weight, vec_splat(f.r),
                              row_load(r.d.weight, dense ? LR_F32 : 0, i, end)));
    }
}

static row_pair find_pair(const job *j, int64_t index, float *part) {
    row_pair r = {find_operands(j, &j->args.rms_norm, index),
                  find_operands(j, &j->grads.rms_norm, index), j->args.rms_norm.gate_first,
                  j->args.rms_norm.gate_sigmoid};
    r.d.weight = float_row(part ? part + index % j->size.of[GROUPS] * j->size.of[WIDTH] : NULL);
    return r;
}

static bool is_pair_dense(const row_pair *r) {
    const int32_t act = r->in.x.dtype;
    return is_dense(r->in.x, act) && is_dense(r->d.out, act) && is_absent_or_dense(r->in.gate) &&
           is_absent_or_dense(r->in.weight) && (!r->d.x.data || is_dense(r->d.x, act)) &&
           (!r->d.gate.data || is_dense(r->d.gate, act));
}

static void run_task(const void *shared, int64_t index, int thread) {
    const norm_call *call = shared;
    const job *j = call->job;
    const int64_t groups = j->size.of[GROUPS];
    const int64_t width = j->size.of[WIDTH];
    const int64_t end =
        min64((index + 1) * RUN_TOKENS, j->size.of[BATCH] * j->size.of[TIME]) * groups;
    element *elements = (element *)((char *)call->scratch + thread * scratch_bytes(j));
    float *part = call->weight_parts ? call->weight_parts + index * groups * width : NULL;
    if (part)
        memset(part, 0, (size_t)(groups * width) * sizeof *part);
    row_pair next = find_pair(j, index * RUN_TOKENS * groups, part);
    const bool dense = is_pair_dense(&next);
    for (int64_t at = index * RUN_TOKENS * groups; at < end; at++) {
        const row_pair r = next;
        next = find_pair(j, min64(at + 1, end - 1), part);
        vec sums[2] = {{0}};
        OVER_ROW(find_sums, j->act, dense, width, r, elements, sums);
        const factors f = find_factors(j, sums);
        OVER_ROW(store_gradients, j->act, dense, width, r, next, elements, f);
    }
}

lr_status FOR_ISA(rms_norm_backward)(const job *j, const plan *p) {
    lr_tensor weight = j->grads.rms_norm.weight;
    const norm_call call = {j, job_region(j, p, SCRATCH),
                            weight.dtype ? job_region(j, p, WEIGHT_PARTS) : NULL};
    parallel_for(j->device->threads, count_runs(j), true, run_task, &call);
    /* The number of groups that share one weight. */
    const int64_t groups = weight.rank == 2 ? 1 : j->size.of[GROUPS];
    if (weight.rank == 2)
        TRY(lr_tensor_permute(&weight, (int32_t[]){1, 0}, &weight));
    reduce_parameter(j, &weight, call.weight_parts, count_runs(j) * groups,
                     j->size.of[GROUPS] / groups * j->size.of[WIDTH]);
    return LR_OK;
}
