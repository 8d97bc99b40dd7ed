/* The reference backend: its entry for each op, and the functions that core calls. */
#include "backend_cpu/reference/passes.h"

#include "core/host.h"

#include <stdlib.h>

static const char DESCRIPTION[] = "plain float64 loops, for checking results";

static void summarize(int index, device_summary *summary) {
    (void)index;
    summary->usable = true;
    append_text(summary->text, sizeof summary->text, "%s", DESCRIPTION);
}

static lr_status open_device(int index, const lr_context_options *options, device **opened) {
    (void)index;
    (void)options;
    device *d = calloc(1, sizeof *d);
    if (!d)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    d->threads = 1;
    append_text(d->description, sizeof d->description, "%s", DESCRIPTION);
    *opened = d;
    return LR_OK;
}

static const kernel *kernels(const device *d) {
    (void)d;
    static const kernel table[OP_COUNT] = {
        [OP_gated_delta] = {.forward = {reference_attention_plan, reference_attention_forward},
                            .backward = {reference_attention_plan_backward,
                                         reference_attention_backward}},
        [OP_gated_linear] = {.forward = {reference_attention_plan, reference_attention_forward},
                             .backward = {reference_attention_plan_backward,
                                          reference_attention_backward}},
        [OP_ssd] = {.forward = {reference_ssd_plan, reference_ssd_forward},
                    .backward = {reference_attention_plan_backward, reference_attention_backward}},
        [OP_selective_scan] = {.forward = {reference_selective_scan_plan,
                                           reference_selective_scan_forward},
                               .backward = {reference_selective_scan_plan,
                                            reference_selective_scan_backward}},
        [OP_wkv4] = {.forward = {reference_wkv4_plan, reference_wkv4_forward},
                     .backward = {reference_wkv4_plan, reference_wkv4_backward}},
        [OP_token_shift] = {.forward = {reference_token_shift_plan, reference_token_shift_forward},
                            .backward = {reference_token_shift_plan,
                                         reference_token_shift_backward}},
        [OP_causal_conv] = {.forward = {reference_causal_conv_plan, reference_causal_conv_forward},
                            .backward = {reference_causal_conv_plan,
                                         reference_causal_conv_backward}},
        [OP_rms_norm] = {.forward = {reference_rms_norm_plan, reference_rms_norm_forward},
                         .backward = {reference_rms_norm_plan, reference_rms_norm_backward}},
        [OP_linear] = {.forward = {reference_linear_plan, reference_linear_forward}},
        [OP_mamba2] = {.rescale = reference_rescale},
    };
    return table;
}

const backend reference_backend = {
    .name = "reference",
    .memory = LR_MEMORY_HOST,
    .count = host_count,
    .summarize = summarize,
    .open = open_device,
    .close = host_close,
    .kernels = kernels,
    .allocate = host_allocate,
    .release = host_release,
    .copy = host_copy,
    .cut_sequences = host_cut_sequences,
    .clear_outside = host_clear_outside,
};
