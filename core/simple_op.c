#include "core/simple_op.h"

#include "core/history.h"
#include "core/rounds.h"
#include "core/training_rounds.h"

lr_status plan_simple(lr_context *context, request *r) {
    if (needs_rounds(&r->job))
        return plan_rounds(context, r);
    if (needs_history(context, &r->job))
        return plan_history(context, r);
    return (may_train_in_rounds(context, &r->job) ? plan_training : plan_request)(context, r);
}

lr_status run_simple(lr_context *context, request *r) {
    if (needs_rounds(&r->job))
        return run_rounds(context, r);
    if (needs_history(context, &r->job))
        return run_history(context, r);
    return (may_train_in_rounds(context, &r->job) ? run_training : run_request)(context, r);
}
