#include "backend_cuda/linear_attention/mixer.h"

#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/linear_attention/passes.h"
#include "core/families/mixer.h"

static mixer_conv_call describe_convolution(const job *j) {
    const lr_gated_delta_mixer_args *a = &j->args.gated_delta_mixer;
    const int64_t *size = j->size.of;
    return (mixer_conv_call){
        .q = make_view(&a->q),
        .k = make_view(&a->k),
        .v = make_view(&a->v),
        .weight = make_view(&a->conv_weight),
        .state_in = make_view(&a->conv_state_in),
        .state_out = make_view(&a->conv_state_out),
        .tables = make_tables(j, MIXER_CONV_POOL),
        .key_dim = (int32_t)size[KEY_DIM],
        .shared_values = (int32_t)size[SHARED_VALUES],
        .key_channels = (int32_t)(size[KEY_HEADS] * size[KEY_DIM]),
        .channels = (int32_t)size[MIXED_DIM],
    };
}

static attention_call describe_rule(const job *j) {
    const lr_gated_delta_mixer_args *a = &j->args.gated_delta_mixer;
    const int64_t *size = j->size.of;
    return (attention_call){
        .args = {.out = make_view(&a->out),
                 .state_in = make_view(&a->ssm_state_in),
                 .state_out = make_view(&a->ssm_state_out),
                 .log_decay = make_view(a->dt.dtype ? &a->dt : &a->a),
                 .beta = make_view(&a->b),
                 .A = make_view(&a->A_log),
                 .dt_bias = make_view(&a->dt_bias),
                 .z = make_view(&a->z)},
        .heads = (int32_t)size[HEADS],
        .group = (int32_t)size[SHARE],
        .key_dim = (int32_t)size[KEY_DIM],
        .value_dim = (int32_t)size[VALUE_DIM],
        .scale = a->scale,
        .decay_floor = a->decay_floor,
        .beta_max = a->beta_max,
        .raw_decay = true,
        .delta_rule = true,
        .keyed = a->dt.dtype,
        .l2norm = true,
    };
}

/* The other algorithms promise the bits of the separate ops, which round before the norm. */
bool mixer_can_fuse(const job *j) {
    const int64_t *size = j->size.of;
    if (j->args.gated_delta_mixer.algorithm != LR_ALGORITHM_AUTO || size[TAPS] != MIXER_TAPS ||
        j->sequences.snapshot_tokens->dtype || !(is_decode_step(j) || is_draft_step(j)) ||
        !size[SEQUENCES] || size[SEQUENCES] > MIXER_MOST_SEQUENCES)
        return false;
    const mixer_conv_call conv = describe_convolution(j);
    const attention_call rule = describe_rule(j);
    return mixer_kernels_fit(&conv, &rule);
}

static view heads_view(lr_tensor convolved, int64_t first, int64_t heads, int64_t width) {
    const lr_tensor rows = view_rows(convolved, first, heads, width);
    return make_view(&rows);
}

cudaError_t enqueue_fused_mixer(const job *j, const lr_tensor *buffers) {
    const lr_gated_delta_mixer_args *a = &j->args.gated_delta_mixer;
    const int64_t *size = j->size.of;
    const lr_tensor convolved = buffers[MIXER_CONVOLVED];
    const mixer_step_call step = {make_view(&a->norm_weight), make_tables(j, MIXER_SSM_POOL),
                                  a->eps, a->gate_sigmoid};
    mixer_conv_call conv = describe_convolution(j);
    attention_call rule = describe_rule(j);
    conv.convolved = make_view(&convolved);
    rule.args.q = heads_view(convolved, 0, size[KEY_HEADS], size[KEY_DIM]);
    rule.args.k = heads_view(convolved, conv.key_channels, size[KEY_HEADS], size[KEY_DIM]);
    rule.args.v = heads_view(convolved, 2 * conv.key_channels, size[HEADS], size[VALUE_DIM]);
    CUDA_TRY(launch_mixer_conv(&conv, j->queue));
    return launch_mixer_step(&rule, &step, device_of(j)->multiprocessors, j->queue);
}
