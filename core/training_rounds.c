#include "core/training_rounds.h"

#include "core/portion.h"

/* The bounded offsets come first in the workspace, where clear_outside leaves them. */
enum { OFFSETS, SUMS, ROUND_WORKSPACE };

bool may_train_in_rounds(const lr_context *context, const job *j) {
    return context->backend->add_floats && j->op->has_backward && j->sequences.offsets &&
           j->sequences.offsets->dtype && j->size.of[SEQUENCES] > FEWEST_ROUND_SEQUENCES;
}

static bool has_rounds(const job *j) {
    return j->size.of[SEQUENCES] > round_sequences(j);
}

static int64_t parameter_floats(const job *j, const field *f) {
    const lr_tensor *gradient = job_gradient(j, (int)(f - j->op->fields));
    const int64_t floats = is_parameter(f) ? lr_tensor_elements(gradient) : 0;
    return round_up(floats, WORKSPACE_ALIGNMENT / sizeof(float));
}

static int64_t summed_floats(const job *j) {
    int64_t floats = 0;
    EACH_TENSOR (f, j->op)
        floats += parameter_floats(j, f);
    return floats;
}

static lr_tensor dense_at(const job *j, int64_t offset, int32_t dtype, const lr_tensor *like) {
    return in_workspace(j, offset, view_dense(j->workspace.memory, dtype, like->rank, like->shape));
}

/* Returns the job's gradients, with those of parameters in the workspace from `offset` on. */
static any_args summed_at(const job *j, int64_t offset) {
    any_args grads = j->grads;
    EACH_TENSOR (f, j->op) {
        if (parameter_floats(j, f))
            *tensor_in(&grads, f) = dense_at(j, offset, LR_F32, tensor_in(&grads, f));
        offset += parameter_floats(j, f) * (int64_t)sizeof(float);
    }
    return grads;
}

/* The whole call has been checked, so a round needs only the checks of a query. */
static lr_status plan_round(lr_context *context, const job *j, const any_args *args,
                            const any_args *grads, int64_t first, request *round) {
    const int64_t count = min64(round_sequences(j), j->size.of[SEQUENCES] - first);
    const portion own = take_sequences(j, (portion){.args = *args, .grads = *grads}, first, count);
    *round = request_within(j);
    round->job.backward = j->backward;
    round->job.round.continues = true;
    TRY(validate_request(context, &own.args, &own.grads, true, round));
    return plan_request(context, round);
}

static void reserve_rounds(const job *j, plan *p) {
    p->region[OFFSETS] = plan_reserve(p, job_bounds(j), sizeof(int64_t));
    p->region[SUMS] = plan_reserve(p, summed_floats(j), 2 * sizeof(float));
}

/* No round may stage a tensor of tokens by itself, since it would copy back those of the others. */
static lr_status plan_in_rounds(lr_context *context, request *r) {
    job staged = r->job;
    plan *p = &r->plan;
    request round;
    *p = (plan){.name = "in rounds"};
    r->in_rounds = true;
    reserve_rounds(&staged, p);
    TRY(plan_round(context, &staged, &staged.args, &staged.grads, 0, &round));
    for (int i = 0; i < staged.op->field_count; i++)
        for (int gradient = 0; gradient < 2 && staged.op->fields[i].axes[1] == TIME; gradient++)
            p->staged[gradient][i] = round.plan.staged[gradient][i];
    stage_reserve(&staged, p, &r->staged);
    stage_views(&staged, p, &r->staged);

    const any_args grads = summed_at(&staged, 0);
    TRY(plan_round(context, &staged, &staged.args, &grads, 0, &round));
    p->skips_empty = round.plan.skips_empty;
    p->saved_bytes = round.plan.saved_bytes;
    p->region[ROUND_WORKSPACE] = plan_reserve(p, 1, round.spare_saved);
    r->spare_saved = plan_reserve(p, staged.backward, p->saved_bytes);
    return LR_OK;
}

/* A call without rounds has their room too, so that its workspace does not shrink as time grows. */
lr_status plan_training(lr_context *context, request *r) {
    const job *j = &r->job;
    plan *p = &r->plan;
    TRY(plan_request(context, r));
    const bool has_slots = j->sequences.slots_in->dtype || j->sequences.slots_out->dtype;
    if (j->backward || (p->grows_with_sequences && !has_slots)) {
        if (has_rounds(j))
            return plan_in_rounds(context, r);
        plan unused = {.workspace_bytes = r->spare_saved};
        reserve_rounds(j, &unused);
        p->workspace_bytes = unused.workspace_bytes;
        r->spare_saved = plan_reserve(p, j->backward, p->saved_bytes);
    } else if (p->saved_bytes && has_rounds(j)) {
        request round;
        TRY(plan_round(context, j, &j->args, &j->grads, 0, &round));
        p->saved_bytes = round.plan.saved_bytes;
    }
    return LR_OK;
}

static lr_status run_round(lr_context *context, const request *r, const any_args *args,
                           const any_args *grads, int64_t first) {
    const job *j = &r->job;
    request round;
    TRY(plan_round(context, j, args, grads, first, &round));
    round.job.workspace = j->workspace;
    round.job.workspace.offset += (uint64_t)r->plan.region[ROUND_WORKSPACE];
    round.job.saved = j->saved;
    round.job.recomputes = j->backward && round.plan.saved_bytes;
    return run_request(context, &round);
}

static lr_status run_in_rounds(lr_context *context, const request *r) {
    const job *j = &r->job;
    const backend *b = context->backend;
    const int64_t floats = summed_floats(j);
    const int64_t sums = r->plan.region[SUMS];
    any_args args = j->args;
    TRY(b->clear_outside(j));
    EACH_TENSOR (f, j->op)
        if (f->purpose == LR_PURPOSE_SEQ_OFFSETS && b->memory != LR_MEMORY_HOST)
            *tensor_in(&args, f) = dense_at(j, 0, LR_I64, j->sequences.offsets);

    any_args totals = summed_at(j, sums);
    const any_args later = summed_at(j, sums + floats * (int64_t)sizeof(float));
    for (int64_t first = 0; first < j->size.of[SEQUENCES]; first += round_sequences(j)) {
        TRY(run_round(context, r, &args, first ? &later : &totals, first));
        if (first && floats)
            TRY(b->add_floats(j, sums, floats));
    }
    EACH_TENSOR (f, j->op)
        if (parameter_floats(j, f))
            TRY(b->copy(j->device, j->queue, job_gradient(j, (int)(f - j->op->fields)),
                        tensor_in(&totals, f)));
    return LR_OK;
}

lr_status run_training(lr_context *context, request *r) {
    job *j = &r->job;
    if (has_rounds(j) && !j->backward)
        j->saved = (lr_tensor){0};
    if (!r->in_rounds || !has_work(j))
        return run_request(context, r);
    log_request(context, r);
    find_saved(r);
    staged_originals originals;
    TRY(stage_inputs(context, j, &r->plan, &r->staged, &originals));
    TRY(run_in_rounds(context, r));
    return stage_outputs(context, j, &r->plan, &originals);
}
