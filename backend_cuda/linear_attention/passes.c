/* The passes of gated_delta and ssd, each with the check and the fallback of range.h for f16. */
#include "backend_cuda/linear_attention/range_check.h"

#include "backend_cuda/runtime/device.h"

/* The last of a plan's regions, since the op's own are numbered from the first. */
enum { SUMMARIES = MAX_REGIONS - 2, EXCEEDED };

static bool is_delta(const job *j) {
    return j->op->id == OP_gated_delta;
}

static void plan_pass(const job *j, plan *p) {
    (is_delta(j) ? plan_delta_pass : plan_ssd_pass)(j, p);
}

static cudaError_t enqueue_pass(const job *j, const plan *p, range_check check) {
    if (j->backward)
        return enqueue_recurrence_backward(j, p, check);
    return (is_delta(j) ? enqueue_delta_forms : enqueue_ssd_forms)(j, p, check);
}

/* Whether the pass may have chunks for the f16 kernels. */
static bool needs_check(const job *j) {
    if (j->act != LR_F16)
        return false;
    const recurrence r = describe_recurrence(j);
    if (j->backward)
        return !is_tf32x3_backward(j, &r) && job_chunk_bound(j, TILE_CHUNK, 1);
    return (is_delta(j) ? delta_schedule(j) : ssd_schedule(j)).chunk_tokens == TILE_CHUNK;
}

/* Its tensors stay f16, which the kernels at f32 accuracy can read and write. */
static job fallback_of(const job *j) {
    job fallback = *j;
    fallback.act = LR_F32;
    fallback.saved = (lr_tensor){0};
    return fallback;
}

static plan plan_fallback(const job *fallback) {
    plan p = {0};
    plan_pass(fallback, &p);
    return p;
}

static lr_status plan_checked(const job *j, plan *p) {
    plan_pass(j, p);
    if (!needs_check(j))
        return LR_OK;
    const job fallback = fallback_of(j);
    p->workspace_bytes = max64(p->workspace_bytes, plan_fallback(&fallback).workspace_bytes);
    p->region[SUMMARIES] = plan_reserve(p, job_chunk_bound(j, TILE_CHUNK, 1),
                                        j->size.of[HEADS] * RANGE_STATISTICS_BYTES);
    p->region[EXCEEDED] = plan_reserve(p, 1, sizeof(int32_t));
    return LR_OK;
}

static cudaError_t enqueue_checked(const job *j, const plan *p) {
    if (!needs_check(j) || (!j->backward && takes_only_steps(j, describe_recurrence(j).algorithm)))
        return enqueue_pass(j, p, (range_check){0});
    range_check check = {job_region(j, p, SUMMARIES), job_region(j, p, EXCEEDED), false};
    CUDA_TRY(enqueue_pass(j, p, check));
    const job fallback = fallback_of(j);
    const plan own = plan_fallback(&fallback);
    check.is_fallback = true;
    return enqueue_pass(&fallback, &own, check);
}

cudaError_t enqueue_range_check(const job *j, range_check check, const recurrence_call *c) {
    if (!check.exceeded || check.is_fallback)
        return cudaSuccess;
    const range_call call = {*c, check.summaries, check.exceeded, j->backward,
                             describe_recurrence(j).wants_gates};
    return launch_range_check(&call, j->queue);
}

cudaError_t guard_forward(const job *j, range_check check, const sequences *s, schedule *work) {
    if (!check.exceeded)
        return cudaSuccess;
    const recurrence r = describe_recurrence(j);
    recurrence_call c = describe_recurrence_call(j, &r);
    c.sequences = *s;
    c.work = *work;
    work->condition = (condition){check.exceeded, check.is_fallback};
    return enqueue_range_check(j, check, &c);
}

#define CHECKED_PASSES(name)                                                                       \
    lr_status cuda_##name##_plan(const job *j, plan *p) {                                          \
        return plan_checked(j, p);                                                                 \
    }                                                                                              \
    cudaError_t enqueue_##name##_forward(const job *j, const plan *p) {                            \
        return enqueue_checked(j, p);                                                              \
    }                                                                                              \
    cudaError_t enqueue_##name##_backward(const job *j, const plan *p) {                           \
        return enqueue_checked(j, p);                                                              \
    }

CHECKED_PASSES(gated_delta)
CHECKED_PASSES(ssd)
