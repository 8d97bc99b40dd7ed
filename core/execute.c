#include "core/execute.h"

#include "core/compose.h"
#include "core/gradients.h"
#include "core/simple_op.h"
#include "core/workspace.h"

lr_status plan_any(lr_context *context, request *r) {
    TRY((r->job.op->composition ? plan_composed : plan_simple)(context, r));
    if (r->plan.workspace_bytes >= MAX_BYTES)
        return FAIL(LR_ERROR_UNSUPPORTED, "the workspace would pass the limit of 2^56 bytes");
    return LR_OK;
}

lr_status run_any(lr_context *context, const lr_call *call, request *r) {
    job *j = &r->job;
    if (has_work(j))
        TRY(workspace_acquire(context, call, workspace_needed(&r->plan), j));
    if (j->backward)
        TRY(clear_unused_gradients(context, j));
    if (r->plan.skips_empty)
        TRY(pass_empty_sequences(context, j));
    return (j->op->composition ? run_composed : run_simple)(context, r);
}
