/* The step after the all-reduce, for shards that share one norm group. */
#include "core/request.h"

#include <linrec/serving.h>

static lr_status finish(lr_context *context, const lr_mamba2_args *shard, const lr_call *theirs) {
    lr_call call;
    TRY(accept_call(context, theirs, &call));
    request r = {.job = {.op = &mamba2_op, .queue = call.queue}};
    const job *j = &r.job;
    TRY(validate_request(context, shard, NULL, false, &r));
    if (call.flags & LR_VALIDATE_ONLY || !lr_tensor_elements(&j->args.mamba2.squares))
        return LR_OK;
    TRY(report_index_fault(context, j->queue, false));
    return context->backend->kernels(j->device)[OP_mamba2].rescale(j, &(lr_tensor){0});
}

lr_status lr_mamba2_finish(lr_context *context, const lr_mamba2_args *shard, const lr_call *call) {
    const lr_status status = finish(context, shard, call);
    return status == LR_OK ? LR_OK : FAIL(status, "mamba2 finish: %s", lr_last_error());
}
