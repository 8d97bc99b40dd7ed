#include "core/context.h"

#include "core/devices.h"
#include "core/settings.h"

#include <inttypes.h>
#include <stdlib.h>

int32_t lr_version(void) {
    return LR_VERSION;
}

static lr_status accept_flags(const char *name, uint32_t flags, uint32_t known, const void *queue) {
    if (flags & ~known)
        return FAIL(LR_ERROR_UNSUPPORTED, "%s.flags is %#x, which has an unknown bit", name, flags);
    if (queue && !(flags & LR_USE_QUEUE))
        return FAIL(LR_ERROR_INVALID, "%s.queue is set, but its flags lack LR_USE_QUEUE", name);
    return LR_OK;
}

static lr_status refuse_queue(const backend *b) {
    return FAIL(LR_ERROR_INVALID, "LR_USE_QUEUE is set, but the %s backend has no queues", b->name);
}

static lr_status open_context(const lr_context_options *options, lr_context *context) {
    TRY(setting_switch("LINREC_LOG", &context->log));
    TRY(setting_switch("LINREC_CHECK", &context->check_indices));
    if (options->flags & LR_CHECK_INDICES)
        context->check_indices = true;

    int index;
    TRY(select_device(options, &context->backend, &index));
    if (options->flags & LR_USE_QUEUE && context->backend->memory == LR_MEMORY_HOST)
        return refuse_queue(context->backend);
    TRY(context->backend->open(index, options, &context->device));
    write_selector(context->backend, context->device->index, context->selector);
    return LR_OK;
}

lr_status lr_context_create(const lr_context_options *options, lr_context **context) {
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the place for the new context is null");
    *context = NULL;
    lr_context_options ours = {0};
    if (options)
        TRY(struct_read("options", options, &ours, sizeof ours,
                        SIZE_THROUGH(lr_context_options, threads)));
    TRY(accept_flags("options", ours.flags, LR_USE_QUEUE | LR_CHECK_INDICES, ours.queue));
    if (ours.threads < 0)
        return FAIL(LR_ERROR_INVALID, "options.threads is %d, but must not be negative",
                    ours.threads);

    lr_context *created = calloc(1, sizeof *created);
    if (!created)
        return FAIL(LR_ERROR_MEMORY, "no memory for a context");
    const lr_status status = open_context(&ours, created);
    if (status == LR_OK)
        *context = created;
    else
        free(created);
    return status;
}

lr_status lr_tensor_alloc(lr_context *context, int32_t dtype, int32_t rank, const int64_t *shape,
                          lr_tensor *tensor) {
    if (!context || !tensor)
        return FAIL(LR_ERROR_INVALID, "the context or the tensor is null");
    lr_tensor dense;
    TRY(refuse_inherited(context->backend));
    TRY(lr_tensor_wrap(NULL, context->backend->memory, dtype, rank, shape, &dense));
    if (view_bytes(&dense))
        TRY(context->backend->allocate(context->device, view_bytes(&dense), &dense.data));
    *tensor = dense;
    return LR_OK;
}

void lr_tensor_free(lr_context *context, lr_tensor *tensor) {
    if (!context || !tensor)
        return;
    if (tensor->dtype && tensor->data && !is_inherited(context->backend))
        context->backend->release(context->device, tensor->data);
    *tensor = (lr_tensor){0};
}

void lr_context_destroy(lr_context *context) {
    if (!context)
        return;
    for (int i = 0; i < context->workspace_count; i++)
        lr_tensor_free(context, &context->workspaces[i]);
    if (!is_inherited(context->backend))
        context->backend->close(context->device);
    free(context);
}

lr_status lr_context_describe(const lr_context *context, lr_context_info *info) {
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the context is null");
    const lr_context_info ours = {
        .backend = context->backend->name,
        .selector = context->selector,
        .description = context->device->description,
        .queue = context->device->queue,
        .memory = context->backend->memory,
        .threads = context->device->threads,
        .vector_bits = context->device->vector_bits,
    };
    return struct_write("info", info, &ours, sizeof ours, SIZE_THROUGH(lr_context_info, reserved));
}

lr_status accept_call(lr_context *context, const lr_call *theirs, lr_call *call) {
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the context is null");
    TRY(refuse_inherited(context->backend));
    *call = (lr_call){0};
    if (theirs)
        TRY(struct_read("call", theirs, call, sizeof *call, SIZE_THROUGH(lr_call, saved)));
    call->size = sizeof *call;
    TRY(accept_flags("call", call->flags, LR_USE_QUEUE | LR_CHECK_INDICES | LR_VALIDATE_ONLY,
                     call->queue));
    if (call->reserved)
        return FAIL(LR_ERROR_INVALID, "call.reserved is not zero");
    TRY(view_accept("call.workspace", &call->workspace));
    TRY(view_accept("call.saved", &call->saved));

    const backend *b = context->backend;
    if (b->memory == LR_MEMORY_HOST)
        return call->flags & LR_USE_QUEUE ? refuse_queue(b) : LR_OK;
    if (!(call->flags & LR_USE_QUEUE))
        call->queue = context->device->queue;
    else if (b->accept_queue)
        TRY(b->accept_queue(context->device, call->queue));
    call->flags |= LR_USE_QUEUE;
    return LR_OK;
}

lr_status accept_data(lr_context *context, const char *name, const lr_tensor *view) {
    if (!lr_tensor_elements(view))
        return LR_OK;
    if (!view->data)
        return FAIL(LR_ERROR_INVALID, "%s.data is null, but %s has elements", name, name);
    if (view_alignment(view, -1) < lr_dtype_size(view->dtype))
        return FAIL(LR_ERROR_INVALID, "%s is not aligned to its %d-byte elements", name,
                    lr_dtype_size(view->dtype));
    if (view->memory == context->backend->memory && context->backend->accept_view)
        return context->backend->accept_view(context->device, name, view);
    return LR_OK;
}

lr_status accept_memory(const lr_context *context, const char *name, const lr_tensor *view) {
    static const char *const kinds[] = {"host", "CUDA", "OpenCL"};
    if (view->memory == context->backend->memory || !lr_tensor_elements(view))
        return LR_OK;
    return FAIL(LR_ERROR_INVALID, "%s is in %s memory, but the %s backend takes %s memory", name,
                kinds[view->memory], context->backend->name, kinds[context->backend->memory]);
}

lr_status report_index_fault(const lr_context *context, void *queue, bool waited) {
    static const char *const names[] = {[BAD_OFFSET] = "seq_offsets",
                                        [BAD_SLOT_IN] = "slots_in",
                                        [BAD_SLOT_OUT] = "slots_out",
                                        [BAD_SNAPSHOT] = "an entry of snapshot_slots"};
    uint64_t fault = 0;
    if (context->backend->take_fault)
        TRY(context->backend->take_fault(context->device, queue, waited, &fault));
    const uint64_t kind = fault % INDEX_FAULT_KINDS;
    if (!kind)
        return LR_OK;
    return FAIL(LR_ERROR_INVALID,
                "in an earlier call, %s[%" PRIu64 "] was %s, so that call's results are wrong; "
                "LINREC_CHECK=1 refuses such a call before it runs",
                names[kind], fault / INDEX_FAULT_KINDS,
                kind == BAD_OFFSET ? "negative, below the offset before it, or past time"
                                   : "past the last slot of its pool");
}

lr_status lr_synchronize(lr_context *context, const lr_call *call) {
    lr_call ours;
    TRY(accept_call(context, call, &ours));
    const backend *b = context->backend;
    if (b->synchronize)
        TRY(b->synchronize(context->device, ours.queue));
    return report_index_fault(context, ours.queue, true);
}
