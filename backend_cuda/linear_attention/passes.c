/* Each pass of linear attention, with the range check and its fallback that f16 needs (see
 * range_check.h). */
#include "backend_cuda/linear_attention/passes.h"

#include "backend_cuda/linear_attention/backward.h"
#include "backend_cuda/linear_attention/checkpoints.h"

/* These are the last regions of a plan, since a pass numbers its own from the first. */
enum { STATISTICS = MAX_REGIONS - 2, EXCEEDED };

typedef struct {
    forward_plan usual;
    forward_plan fallback;
    bool checked;
} forward_choice;

typedef struct {
    backward_plan usual;
    backward_plan fallback;
    bool checked;
} backward_choice;

/* The fallback's tensors stay f16, which the 3xTF32 kernels can read and write. */
static job fallback_of(const job *j) {
    job fallback = *j;
    fallback.act = LR_F32;
    fallback.saved = (lr_tensor){0};
    return fallback;
}

/* The fallback runs after the usual kernels, so it shares their room. */
static void reserve_check(const job *j, const plan *fallback, plan *p) {
    p->workspace_bytes = max64(p->workspace_bytes, fallback->workspace_bytes);
    p->region[STATISTICS] = plan_reserve(p, job_chunk_bound(j, TILE_CHUNK, 1),
                                         j->size.of[HEADS] * RANGE_STATISTICS_BYTES);
    p->region[EXCEEDED] = plan_reserve(p, 1, sizeof(int32_t));
}

static range_check check_of(const job *j, const plan *p, bool is_fallback) {
    return (range_check){job_region(j, p, STATISTICS), job_region(j, p, EXCEEDED), is_fallback};
}

lr_status plan_attention_forward(const job *j, plan *p) {
    forward_choice choice = {.usual = plan_forward(j, p)};
    if (j->act == LR_F16 && choice.usual.may_take_tiles) {
        const job fallback = fallback_of(j);
        plan own = {0};
        choice.fallback = plan_forward(&fallback, &own);
        choice.checked = choice.usual.blocks.variant;
        reserve_check(j, &own, p);
    }
    STORE_CHOICE(p, choice);
    return LR_OK;
}

lr_status plan_attention_backward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    if (r.keyed)
        return plan_keyed_backward(j, p);
    backward_choice choice = {.usual = plan_backward(j, p)};
    choice.checked =
        j->act == LR_F16 && !is_tf32x3_backward(j, &r) && choice.usual.work.chunk_bound;
    if (choice.checked) {
        const job fallback = fallback_of(j);
        plan own = {0};
        choice.fallback = plan_backward(&fallback, &own);
        reserve_check(j, &own, p);
    }
    STORE_CHOICE(p, choice);
    return LR_OK;
}

cudaError_t enqueue_attention_forward(const job *j, const plan *p) {
    forward_choice choice;
    LOAD_CHOICE(p, choice);
    if (!choice.checked)
        return enqueue_forward(j, &choice.usual, (range_check){0});
    const job fallback = fallback_of(j);
    CUDA_TRY(enqueue_forward(j, &choice.usual, check_of(j, p, false)));
    return enqueue_forward(&fallback, &choice.fallback, check_of(j, p, true));
}

cudaError_t enqueue_attention_backward(const job *j, const plan *p) {
    if (is_keyed(j))
        return enqueue_keyed_backward(j, p);
    backward_choice choice;
    LOAD_CHOICE(p, choice);
    if (!choice.checked)
        return enqueue_backward(j, &choice.usual, (range_check){0});
    const job fallback = fallback_of(j);
    CUDA_TRY(enqueue_backward(j, &choice.usual, check_of(j, p, false)));
    return enqueue_backward(&fallback, &choice.fallback, check_of(j, p, true));
}
