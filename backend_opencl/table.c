/* The opencl backend: its entry for each op, and the functions that core calls. */
#include "backend_opencl/common/copy.h"
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/common/sequences.h"
#include "backend_opencl/common/tables.h"
#include "backend_opencl/linear_attention/passes.h"
#include "backend_opencl/ops/passes.h"
#include "backend_opencl/runtime/device.h"
#include "backend_opencl/scan/passes.h"

#define ATTENTION                                                                                  \
    {                                                                                              \
        .forward = {opencl_attention_plan_forward, opencl_attention_forward},                      \
        .backward = {opencl_attention_plan_backward, opencl_attention_backward}                    \
    }

static const kernel *kernels(const device *d) {
    static const kernel table[OP_COUNT] = {
        [OP_gated_delta] = ATTENTION,
        [OP_gated_linear] = ATTENTION,
        [OP_ssd] = ATTENTION,
        [OP_selective_scan] = {.forward = {opencl_selective_scan_plan, opencl_selective_scan_run},
                               .backward = {opencl_selective_scan_plan, opencl_selective_scan_run}},
        [OP_wkv4] = {.forward = {opencl_wkv4_plan, opencl_wkv4_forward},
                     .backward = {opencl_wkv4_plan, opencl_wkv4_backward}},
        [OP_token_shift] = {.forward = {opencl_token_shift_plan, opencl_token_shift_forward},
                            .backward = {opencl_token_shift_plan, opencl_token_shift_backward}},
        [OP_causal_conv] = {.forward = {opencl_causal_conv_plan, opencl_causal_conv_forward},
                            .backward = {opencl_causal_conv_plan, opencl_causal_conv_backward},
                            .store_history = opencl_causal_conv_history},
        [OP_rms_norm] = {.forward = {opencl_rms_norm_plan, opencl_rms_norm_forward},
                         .backward = {opencl_rms_norm_plan, opencl_rms_norm_backward}},
        [OP_linear] = {.forward = {opencl_linear_plan, opencl_linear_forward}},
        [OP_mamba2] = {.rescale = opencl_rescale},
    };
    (void)d;
    return table;
}

const backend opencl_backend = {
    .name = "opencl",
    .memory = LR_MEMORY_OPENCL,
    .count = opencl_count,
    .summarize = opencl_summarize,
    .open = opencl_open,
    .close = opencl_close,
    .kernels = kernels,
    .allocate = opencl_allocate,
    .release = opencl_release,
    .copy = opencl_copy,
    .cut_sequences = opencl_cut_sequences,
    .clear_outside = opencl_clear_outside,
    .add_floats = opencl_add_floats,
    .transfer = opencl_transfer,
    .upload = opencl_upload,
    .take_fault = opencl_take_fault,
    .synchronize = opencl_synchronize,
    .accept_queue = opencl_accept_queue,
    .accept_view = opencl_accept_view,
};
