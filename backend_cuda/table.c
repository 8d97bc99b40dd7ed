/* The cuda backend: its entry for each op, and the functions that core calls. */
#include "backend_cuda/common/copy.h"
#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/linear_attention/passes.h"
#include "backend_cuda/ops/passes.h"
#include "backend_cuda/scan/passes.h"

/* Defines run_NAME, which calls enqueue_NAME with the job's device current. */
#define ON_DEVICE_WITH(name, type)                                                                 \
    static lr_status run_##name(const job *j, const type *second) {                                \
        device_guard guard;                                                                        \
        TRY(cuda_enter(j->device, &guard));                                                        \
        return cuda_leave(&guard, enqueue_##name(j, second), "launch a kernel");                   \
    }
#define ON_DEVICE(name) ON_DEVICE_WITH(name, plan)

ON_DEVICE(attention_forward)
ON_DEVICE(attention_backward)
ON_DEVICE(attention_summary)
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
ON_DEVICE_WITH(causal_conv_history, lr_tensor)
ON_DEVICE_WITH(rescale, lr_tensor)
ON_DEVICE_WITH(fused_mixer, lr_tensor)

#define ATTENTION                                                                                  \
    {.forward = {plan_attention_forward, run_attention_forward},                                   \
     .backward = {plan_attention_backward, run_attention_backward},                                \
     .can_summarise = attention_can_summarise,                                                     \
     .summary = {plan_attention_summary, run_attention_summary},                                   \
     .can_chain = attention_can_chain}

static const kernel *kernels(const device *d) {
    static const kernel table[OP_COUNT] = {
        [OP_gated_delta] = ATTENTION,
        [OP_gated_linear] = ATTENTION,
        [OP_ssd] = ATTENTION,
        [OP_selective_scan] = {.forward = {plan_selective_scan, run_selective_scan_forward},
                               .backward = {plan_selective_scan, run_selective_scan_backward}},
        [OP_wkv4] = {.forward = {plan_wkv4, run_wkv4_forward},
                     .backward = {plan_wkv4, run_wkv4_backward}},
        [OP_token_shift] = {.forward = {plan_token_shift, run_token_shift_forward},
                            .backward = {plan_token_shift, run_token_shift_backward}},
        [OP_causal_conv] = {.forward = {plan_causal_conv, run_causal_conv_forward},
                            .backward = {plan_causal_conv, run_causal_conv_backward},
                            .store_history = run_causal_conv_history},
        [OP_rms_norm] = {.forward = {plan_rms_norm, run_rms_norm_forward},
                         .backward = {plan_rms_norm, run_rms_norm_backward}},
        [OP_linear] = {.forward = {plan_linear, run_linear_forward}},
        [OP_mamba2] = {.rescale = run_rescale},
        [OP_gated_delta_mixer] = {.can_fuse = mixer_can_fuse, .run_fused = run_fused_mixer},
    };
    (void)d;
    return table;
}

static lr_status copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    return cuda_leave(&guard, launch_copy(to, from, queue), "launch a copy");
}

static lr_status cut_sequences(const job *j, const lr_tensor *intervals, bool drafts_first) {
    const device_tables tables = make_tables(j, -1);
    device_guard guard;
    TRY(cuda_enter(j->device, &guard));
    const cudaError_t error = launch_cut_sequences(&tables, view_start(intervals),
                                                   intervals->shape[0], drafts_first, j->queue);
    return cuda_leave(&guard, error, "launch a kernel");
}

static lr_status clear_outside(const job *j) {
    sequences bounded;
    device_guard guard;
    TRY(cuda_enter(j->device, &guard));
    return cuda_leave(&guard, enqueue_sequences(j, &(plan){0}, &bounded), "launch a kernel");
}

static lr_status add_floats(const job *j, int64_t offset, int64_t count) {
    float *arrays = workspace_at(j, offset);
    const partial_sums sums =
        matrix_partials((view){(char *)arrays, {0, 1}, .dtype = LR_F32}, 1, count, arrays, 2);
    device_guard guard;
    TRY(cuda_enter(j->device, &guard));
    return cuda_leave(&guard, launch_partial_sums(&sums, 1, j->queue), "launch a kernel");
}

static lr_status upload(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    const cudaError_t error = launch_upload(view_start(to), view_start(from), to->shape[0], queue);
    return cuda_leave(&guard, error, "launch a copy");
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
    .cut_sequences = cut_sequences,
    .clear_outside = clear_outside,
    .add_floats = add_floats,
    .transfer = cuda_transfer,
    .upload = upload,
    .take_fault = cuda_take_fault,
    .synchronize = cuda_synchronize,
    .capturing = cuda_capturing,
};
