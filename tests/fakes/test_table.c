/* A backend may land an op one pass at a time. This program's only backend is the reference, with
 * the passes of `linear` and the backward pass of `rms_norm` left null. */
#include "core/devices.h"

#include <stdio.h>

extern const backend reference_backend;

static backend partial;
static kernel table[OP_COUNT];
const backend *const backends[] = {&partial, NULL};

static const kernel *kernels(const device *d) {
    (void)d;
    return table;
}

static int failures;

static void expect(lr_status got, lr_status want, const char *message) {
    if (got != want || (got != LR_OK && strcmp(lr_last_error(), message) != 0)) {
        fprintf(stderr, "status %d, \"%s\", instead of %d, \"%s\"\n", got, lr_last_error(), want,
                message);
        failures++;
    }
}

static lr_tensor one_element(float *at, int32_t rank) {
    lr_tensor view;
    expect(lr_tensor_wrap(at, LR_MEMORY_HOST, LR_F32, rank, (int64_t[]){1, 1, 1, 1}, &view), LR_OK,
           "");
    return view;
}

int main(void) {
    partial = reference_backend;
    partial.kernels = kernels;
    table[OP_rms_norm].forward = reference_backend.kernels(NULL)[OP_rms_norm].forward;
    lr_context *context;
    const lr_context_options options = {.size = sizeof options, .backend = "reference"};
    if (lr_context_create(&options, &context) != LR_OK)
        return 2;

    float x = 3;
    float out = 7;
    const lr_linear_args product = {.size = sizeof product,
                                    .x = one_element(&x, 3),
                                    .weight = one_element(&x, 2),
                                    .out = one_element(&out, 3)};
    const lr_rms_norm_args norm = {
        .size = sizeof norm, .x = one_element(&x, 4), .out = one_element(&out, 4)};
    const lr_rms_norm_args grads = {.size = sizeof grads, .x = norm.out, .out = norm.x};
    expect(lr_linear(context, &product, NULL), LR_ERROR_UNSUPPORTED,
           "linear: the reference backend has no forward pass for linear");
    expect(lr_rms_norm_backward(context, &norm, &grads, NULL), LR_ERROR_UNSUPPORTED,
           "rms_norm: the reference backend has no backward pass for rms_norm");
    failures += out != 7;
    expect(lr_rms_norm(context, &norm, NULL), LR_OK, "");
    failures += !(out > 0.99F && out <= 1);
    lr_context_destroy(context);
    return failures != 0;
}
