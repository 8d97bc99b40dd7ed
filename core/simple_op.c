#include "core/simple_op.h"

#include "core/history.h"
#include "core/rounds.h"

lr_status plan_simple(lr_context *context, request *r) {
    if (needs_rounds(&r->job))
        return plan_rounds(context, r);
    return (needs_history(context, &r->job) ? plan_history : plan_request)(context, r);
}

lr_status run_simple(lr_context *context, request *r) {
    if (needs_rounds(&r->job))
        return run_rounds(context, r);
    return (needs_history(context, &r->job) ? run_history : run_request)(context, r);
}
