#include "core/workspace.h"
#include "core/validate.h"

#include <inttypes.h>

/* A caller's workspace may start anywhere, so the size leaves room to align it. */
int64_t workspace_needed(const plan *p) {
    return p->workspace_bytes ? p->workspace_bytes + WORKSPACE_ALIGNMENT : 0;
}

static lr_status accept_buffer(lr_context *context, const job *j, const char *name,
                               const lr_tensor *buffer, int64_t bytes) {
    TRY(accept_memory(context, name, buffer));
    TRY(accept_data(context, name, buffer));
    if (!view_is_dense(buffer))
        return FAIL(LR_ERROR_INVALID, "%s is strided, but must be dense", name);
    if (view_bytes(buffer) < bytes)
        return FAIL(LR_ERROR_INVALID, "%s has %" PRId64 " bytes, but this call needs %" PRId64,
                    name, view_bytes(buffer), bytes);
    return refuse_overlap(j, name, buffer, NULL);
}

/* Returns the value that decides a view's alignment. A cl_mem itself is always aligned. */
static uint64_t address_of(const lr_tensor *view) {
    return view->offset + (view->memory == LR_MEMORY_OPENCL ? 0 : (uintptr_t)view->data);
}

/* Unlike a workspace, `saved` is not aligned here, because the caller may move its bytes between
 * the passes. */
lr_status accept_saved(lr_context *context, const lr_call *call, const plan *p, job *j) {
    if (call->saved.dtype && j->sequences.snapshot_slots->dtype)
        return FAIL(LR_ERROR_INVALID,
                    "call.saved is set, but a call with snapshots has no backward pass");
    if (!call->saved.dtype || !p->saved_bytes)
        return LR_OK;
    TRY(accept_buffer(context, j, "call.saved", &call->saved, p->saved_bytes));
    if (address_of(&call->saved) % SAVED_ALIGNMENT)
        return FAIL(LR_ERROR_INVALID, "call.saved is not aligned to %d bytes", SAVED_ALIGNMENT);
    if (views_overlap(&call->saved, &call->workspace))
        return FAIL(LR_ERROR_INVALID, "call.saved overlaps call.workspace");
    j->saved = call->saved;
    return LR_OK;
}

static lr_status grow(lr_context *context, int64_t bytes) {
    lr_tensor *last = &context->workspaces[max64(context->workspace_count - 1, 0)];
    if (view_bytes(last) >= bytes)
        return LR_OK;
    /* Doubling keeps the total size of the workspaces that are kept below the size of the last. */
    const bool keep = context->backend->capturing && context->workspace_count;
    const int64_t size = keep ? max64(bytes, 2 * view_bytes(last)) : bytes;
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
        TRY(accept_buffer(context, j, "call.workspace", &call->workspace, bytes));
        j->workspace = call->workspace;
    } else if (bytes) {
        TRY(grow(context, bytes));
        j->workspace = context->workspaces[context->workspace_count - 1];
    }
    j->workspace.offset += -address_of(&j->workspace) % WORKSPACE_ALIGNMENT;
    return LR_OK;
}
