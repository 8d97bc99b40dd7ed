/* The cpu backend's entry for each op. This file is compiled once for each instruction set. */
#include "backend_cpu/linear_attention/passes.h"
#include "backend_cpu/ops/passes.h"
#include "backend_cpu/scan/passes.h"

#define ATTENTION                                                                                  \
    {                                                                                              \
        .forward = {FOR_ISA(attention_plan_forward), FOR_ISA(attention_forward)},                  \
        .backward = {FOR_ISA(attention_plan_backward), FOR_ISA(attention_backward)}                \
    }

const kernel FOR_ISA(kernels)[OP_COUNT] = {
    [OP_gated_delta] = ATTENTION,
    [OP_gated_linear] = ATTENTION,
    [OP_ssd] = ATTENTION,
    [OP_selective_scan] = {.forward = {FOR_ISA(selective_scan_plan),
                                       FOR_ISA(selective_scan_forward)},
                           .backward = {FOR_ISA(selective_scan_plan),
                                        FOR_ISA(selective_scan_backward)}},
    [OP_wkv4] = {.forward = {FOR_ISA(wkv4_plan), FOR_ISA(wkv4_forward)},
                 .backward = {FOR_ISA(wkv4_plan), FOR_ISA(wkv4_backward)}},
    [OP_token_shift] = {.forward = {FOR_ISA(token_shift_plan), FOR_ISA(token_shift_forward)},
                        .backward = {FOR_ISA(token_shift_plan), FOR_ISA(token_shift_backward)}},
    [OP_causal_conv] = {.forward = {FOR_ISA(causal_conv_plan), FOR_ISA(causal_conv_forward)},
                        .backward = {FOR_ISA(causal_conv_plan), FOR_ISA(causal_conv_backward)},
                        .store_history = FOR_ISA(causal_conv_history)},
    [OP_rms_norm] = {.forward = {FOR_ISA(rms_norm_plan_forward), FOR_ISA(rms_norm_forward)},
                     .backward = {FOR_ISA(rms_norm_plan_backward), FOR_ISA(rms_norm_backward)}},
    [OP_linear] = {.forward = {FOR_ISA(linear_plan), FOR_ISA(linear_forward)}},
    [OP_mamba2] = {.rescale = FOR_ISA(rescale)},
};
