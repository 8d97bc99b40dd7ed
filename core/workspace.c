#include "core/context.h"

#include <inttypes.h>

/* A caller's workspace may start anywhere, so the size leaves room to align it. */
int64_t workspace_needed(const plan *p) {
    return p->workspace_bytes ? p->workspace_bytes + WORKSPACE_ALIGNMENT : 0;
}

static lr_status accept_workspace(lr_context *context, const job *j, const lr_tensor *workspace,
                                  int64_t bytes) {
    TRY(accept_memory(context, "call.workspace", workspace));
    TRY(accept_data(context, "call.workspace", workspace));
    if (!view_is_dense(workspace))
        return FAIL(LR_ERROR_INVALID, "call.workspace is strided, but must be dense");
    if (view_bytes(workspace) < bytes)
        return FAIL(LR_ERROR_INVALID,
                    "call.workspace has %" PRId64 " bytes, but this call needs %" PRId64,
                    view_bytes(workspace), bytes);
    for (int i = 0; i < j->op->field_count; i++)
        if (!(j->op->fields[i].role & LR_FIELD_OPTION) &&
            views_overlap(workspace, job_tensor(j, i)))
            return FAIL(LR_ERROR_INVALID, "call.workspace overlaps %s", j->op->fields[i].name);
    return LR_OK;
}

static lr_status grow(lr_context *context, int64_t bytes) {
    lr_tensor *last = &context->workspaces[greatest(context->workspace_count - 1, 0)];
    if (view_bytes(last) >= bytes)
        return LR_OK;
    /* Doubling keeps the sum of all that are kept below the size of the last. */
    const bool keep = context->backend->capturing && context->workspace_count;
    const int64_t size = keep ? greatest(bytes, 2 * view_bytes(last)) : bytes;
    lr_tensor grown;
    const lr_status status = lr_tensor_alloc(context, LR_BYTE, 1, &size, &grown);
    if (status != LR_OK)
        return FAIL(status, "workspace: %s", lr_last_error());
    if (!keep) {
        lr_tensor_free(context, last);
        context->workspace_count = 0;
    }
    context->workspaces[context->workspace_count++] = grown;
    return LR_OK;
}

lr_status workspace_acquire(lr_context *context, const lr_call *call, int64_t bytes, job *j) {
    if (call->workspace.dtype) {
        TRY(accept_workspace(context, j, &call->workspace, bytes));
        j->workspace = call->workspace;
    } else if (bytes) {
        TRY(grow(context, bytes));
        j->workspace = context->workspaces[context->workspace_count - 1];
    }
    const uint64_t base =
        j->workspace.memory == LR_MEMORY_OPENCL ? 0 : (uintptr_t)j->workspace.data;
    j->workspace.offset += -(base + j->workspace.offset) % WORKSPACE_ALIGNMENT;
    return LR_OK;
}
