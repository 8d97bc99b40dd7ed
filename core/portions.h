/* Runs a call whose workspace would pass the device's limit for one buffer, as several calls of the
 * same op.
 *
 * The call is halved until each portion fits: first by its sequences, and then in time. A sequence
 * that is cut carries its state in f32. Backwards, the first half runs forwards to find the state
 * at the cut, and the second half's gradient of that state then enters the first. The gradients of
 * parameters are summed on the host.
 *
 * Such a call reads its offsets back, and so waits for its queue. It frees buffers that enqueued
 * work still uses, which OpenCL allows. */
#ifndef CORE_PORTIONS_H
#define CORE_PORTIONS_H

#include "core/request.h"

/* Keeps a planned request within its device's limit, and decides whether it runs in portions. It
 * fails if even one token would not fit. The sizes stop growing at the limit, and `saved` at half
 * of it, from where neither pass uses that buffer. */
lr_status plan_portions(lr_context *context, const void *args, const void *grads, request *r);

/* `args` and `grads` are the caller's descriptors, from which `whole` was made. */
lr_status run_portions(lr_context *context, const void *args, const void *grads,
                       const lr_call *call, const request *whole);

#endif
