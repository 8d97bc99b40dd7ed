/* What every backend's `plan` needs: workspace regions, and bounds on the work that offsets hide
 * from the host. */
#include "core/backend.h"
#include "core/families/invariance.h"

int64_t plan_reserve(plan *p, int64_t count, int64_t bytes) {
    const int64_t offset = p->workspace_bytes;
    const int64_t added = round_up(capped_product(count, bytes), WORKSPACE_ALIGNMENT);
    p->workspace_bytes = min64(offset + added, MAX_BYTES);
    return offset;
}

static int32_t staged_type(const lr_tensor *view, bool written, int32_t dtype) {
    const bool has_type =
        view->dtype == dtype || is_quantised(view->dtype) || (written && view->dtype == LR_F32);
    if (!lr_tensor_elements(view) || (has_type && view_has_dense_rows(view)))
        return 0;
    return has_type ? view->dtype : written ? LR_F32 : dtype;
}

void plan_dense_rows(const job *j, int32_t dtype, plan *p) {
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        if (f->type != LR_TYPE_ACT && f->type != LR_TYPE_ACT_OR_F32)
            continue;
        const bool zeros =
            j->backward && f->role & OUT && !job_gradient(j, i)->dtype && j->size.of[TIME];
        const int32_t given = job_gradient(j, i)->dtype;
        const bool may_not_fit = f->role & OUT && dtype == LR_F16 && given != LR_F16;
        p->staged[0][i] = (int8_t)staged_type(job_tensor(j, i), f->role & OUT, dtype);
        p->staged[1][i] = (int8_t)(zeros ? dtype
                                         : staged_type(job_gradient(j, i), f->role & IN,
                                                       may_not_fit ? LR_F32 : dtype));
    }
}

int job_token_outputs(const job *j, const lr_tensor *outputs[MAX_FIELDS]) {
    int count = 0;
    for (int i = 0; i < j->op->field_count && !j->round.continues; i++) {
        const field *f = &j->op->fields[i];
        if (f->axes[1] != TIME || !(f->role & (j->backward ? IN : OUT)))
            continue;
        const lr_tensor *view = j->backward ? job_gradient(j, i) : job_tensor(j, i);
        if (view->dtype)
            outputs[count++] = view;
    }
    return count;
}

int64_t job_sequence_bound(const job *j, int64_t shortest) {
    return min64(j->size.of[SEQUENCES], j->size.of[BATCH] * (j->size.of[TIME] / shortest));
}

int64_t job_chunk_bound(const job *j, int64_t chunk_tokens, int64_t shortest) {
    const int64_t sequences = job_sequence_bound(j, shortest);
    if (j->sequences.offsets->dtype && sequences)
        return j->size.of[TIME] / chunk_tokens + sequences;
    return sequences * ceil_div(j->size.of[TIME], chunk_tokens);
}

int64_t shortest_chunked(int32_t algorithm, int64_t break_even) {
    if (algorithm == LR_ALGORITHM_AUTO)
        return break_even;
    if (algorithm == LR_ALGORITHM_INVARIANT)
        return INVARIANT_SHORTEST_CHUNKED;
    return algorithm == LR_ALGORITHM_CHUNKED ? 1 : INT64_MAX;
}

lr_tensor output_view(const job *j, int32_t memory, int index) {
    const field *f = &j->op->fields[index];
    const lr_tensor *given = job_tensor(j, index);
    if (given->dtype)
        return view_dense(memory, given->dtype, given->rank, given->shape);
    int64_t shape[LR_MAX_RANK];
    for (int axis = 0; axis < field_rank(f); axis++)
        shape[axis] = j->size.of[f->axes[axis] == SLOTS ? SEQUENCES : f->axes[axis]];
    const lr_tensor *pool = f->role & POOL ? job_tensor(j, index - 1) : NULL;
    const sequence_fields own = pool_sequences(j, index);
    if (pool && pool->dtype && (own.slots_out->dtype || own.snapshot_slots->dtype))
        shape[0] = pool->shape[0];
    return view_dense(memory, pool ? LR_F32 : j->act, field_rank(f), shape);
}
