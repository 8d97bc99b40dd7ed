/* lr_tensor_copy, within a device's memory or between it and the host's. */
#include "core/context.h"
#include "core/host.h"

#include <inttypes.h>

static lr_status accept_side(lr_context *context, const char *name, const lr_tensor *theirs,
                             lr_tensor *view) {
    if (!theirs || !theirs->dtype)
        return FAIL(LR_ERROR_INVALID, "%s is null or absent", name);
    *view = *theirs;
    TRY(view_accept(name, view));
    if (view->memory != LR_MEMORY_HOST)
        TRY(accept_memory(context, name, view));
    return accept_data(context, name, view);
}

static lr_status accept_pair(const lr_tensor *to, const lr_tensor *from) {
    if (to->rank != from->rank)
        return FAIL(LR_ERROR_INVALID, "to.rank is %d, but from.rank is %d", to->rank, from->rank);
    for (int axis = 0; axis < to->rank; axis++)
        if (to->shape[axis] != from->shape[axis])
            return FAIL(LR_ERROR_INVALID,
                        "to.shape[%d] is %" PRId64 ", but from.shape[%d] is %" PRId64, axis,
                        to->shape[axis], axis, from->shape[axis]);
    if (to->dtype != from->dtype && !(is_float(to->dtype) && is_float(from->dtype)) &&
        !(is_index(to->dtype) && is_index(from->dtype)))
        return FAIL(LR_ERROR_INVALID, "%s does not convert to %s", lr_dtype_name(from->dtype),
                    lr_dtype_name(to->dtype));
    if (view_overlaps_itself(to))
        return FAIL(LR_ERROR_INVALID, "to overlaps itself");
    if (views_overlap(to, from))
        return FAIL(LR_ERROR_INVALID, "to overlaps from");
    return LR_OK;
}

/* Copies between host and device. A transfer takes only dense bytes, so `host_side` and
 * `device_side` are either the caller's own views or dense temporaries. */
static lr_status copy_through(lr_context *context, void *queue, const lr_tensor *to,
                              const lr_tensor *from, const lr_tensor *host_side,
                              const lr_tensor *device_side) {
    const backend *b = context->backend;
    device *d = context->device;
    if (to->memory == LR_MEMORY_HOST) {
        if (device_side != from)
            TRY(b->copy(d, queue, device_side, from));
        TRY(b->transfer(d, queue, host_side, device_side));
        return host_side == to ? LR_OK : host_copy(d, queue, to, host_side);
    }
    if (host_side != from)
        TRY(host_copy(d, queue, host_side, from));
    TRY(b->transfer(d, queue, device_side, host_side));
    if (device_side == to)
        return LR_OK;
    TRY(b->copy(d, queue, to, device_side));
    return b->synchronize(d, queue);
}

static lr_status copy_across(lr_context *context, void *queue, const lr_tensor *to,
                             const lr_tensor *from) {
    const lr_tensor *host_side = to->memory == LR_MEMORY_HOST ? to : from;
    const lr_tensor *device_side = host_side == to ? from : to;
    lr_tensor host_dense = view_dense(LR_MEMORY_HOST, device_side->dtype, to->rank, to->shape);
    lr_tensor device_dense = {0};
    lr_status status = LR_OK;
    if (!view_is_dense(host_side) || host_side->dtype != device_side->dtype) {
        status = host_allocate(NULL, view_bytes(&host_dense), &host_dense.data);
        host_side = &host_dense;
    }
    if (status == LR_OK && !view_is_dense(device_side)) {
        status = lr_tensor_alloc(context, device_side->dtype, to->rank, to->shape, &device_dense);
        device_side = &device_dense;
    }
    if (status == LR_OK)
        status = copy_through(context, queue, to, from, host_side, device_side);
    host_release(NULL, host_dense.data);
    lr_tensor_free(context, &device_dense);
    return status;
}

static lr_status copy(lr_context *context, const lr_tensor *their_to, const lr_tensor *their_from,
                      const lr_call *their_call) {
    lr_call call;
    lr_tensor to;
    lr_tensor from;
    TRY(accept_call(context, their_call, &call));
    TRY(accept_side(context, "to", their_to, &to));
    TRY(accept_side(context, "from", their_from, &from));
    if (views_equal(&to, &from))
        return LR_OK;
    TRY(accept_pair(&to, &from));
    if (!lr_tensor_elements(&to))
        return LR_OK;
    if (to.memory != from.memory) {
        TRY(copy_across(context, call.queue, &to, &from));
        return report_index_fault(context, call.queue, true);
    }
    TRY(report_index_fault(context, call.queue, false));
    if (to.memory == LR_MEMORY_HOST)
        return host_copy(NULL, NULL, &to, &from);
    return context->backend->copy(context->device, call.queue, &to, &from);
}

lr_status lr_tensor_copy(lr_context *context, const lr_tensor *to, const lr_tensor *from,
                         const lr_call *call) {
    const lr_status status = copy(context, to, from, call);
    return status == LR_OK ? LR_OK : FAIL(status, "copy: %s", lr_last_error());
}
