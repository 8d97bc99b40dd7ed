/* The cuda backend: its entry for each op, and the functions that core calls. */
#include "backend_cuda/common/copy.h"
#include "backend_cuda/linear_attention/passes.h"
#include "backend_cuda/ops/passes.h"
#include "backend_cuda/scan/passes.h"

/* Defines run_NAME, which calls enqueue_NAME with the job's device current. */
#define ON_DEVICE(name)                                                                            \
    static lr_status run_##name(const job *j, const plan *p) {                                     \
        device_guard guard;                                                                        \
        TRY(cuda_enter(j->device, &guard));                                                        \
        return cuda_leave(j->device, &guard, enqueue_##name(j, p), "launch a kernel");             \
    }

ON_DEVICE(attention_forward)
ON_DEVICE(attention_backward)
ON_DEVICE(selective_scan_forward)
ON_DEVICE(selective_scan_backward)
ON_DEVICE(wkv4_forward)
ON_DEVICE(wkv4_backward)
ON_DEVICE(token_shift_forward)
ON_DEVICE(token_shift_backward)
ON_DEVICE(causal_conv_forward)
ON_DEVICE(causal_conv_backward)
ON_DEVICE(rms_norm_forward)
ON_DEVICE(rms_norm_backward)
ON_DEVICE(linear_forward)

static const kernel *kernels(const device *d) {
    static const kernel table[OP_COUNT] = {
        [OP_gated_delta] = {{plan_attention_forward, run_attention_forward},
                            {plan_attention_backward, run_attention_backward}},
        [OP_ssd] = {{plan_attention_forward, run_attention_forward},
                    {plan_attention_backward, run_attention_backward}},
        [OP_selective_scan] = {{plan_selective_scan, run_selective_scan_forward},
                               {plan_selective_scan, run_selective_scan_backward}},
        [OP_wkv4] = {{plan_wkv4, run_wkv4_forward}, {plan_wkv4, run_wkv4_backward}},
        [OP_token_shift] = {{plan_token_shift, run_token_shift_forward},
                            {plan_token_shift, run_token_shift_backward}},
        [OP_causal_conv] = {{plan_causal_conv, run_causal_conv_forward},
                            {plan_causal_conv, run_causal_conv_backward}},
        [OP_rms_norm] = {{plan_rms_norm, run_rms_norm_forward},
                         {plan_rms_norm, run_rms_norm_backward}},
        [OP_linear] = {.forward = {plan_linear, run_linear_forward}},
    };
    (void)d;
    return table;
}

static lr_status copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    return cuda_leave(d, &guard, launch_copy(to, from, queue), "launch a copy");
}

static lr_status upload(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    const cudaError_t error = launch_upload(view_start(to), view_start(from), to->shape[0], queue);
    return cuda_leave(d, &guard, error, "launch a copy");
}

const backend cuda_backend = {
    .name = "cuda",
    .memory = LR_MEMORY_CUDA,
    .count = cuda_count,
    .summarize = cuda_summarize,
    .open = cuda_open,
    .close = cuda_close,
    .kernels = kernels,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .copy = copy,
    .transfer = cuda_transfer,
    .upload = upload,
    .take_fault = cuda_take_fault,
    .synchronize = cuda_synchronize,
    .capturing = cuda_capturing,
};
