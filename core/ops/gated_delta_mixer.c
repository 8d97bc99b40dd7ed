/* All that lies between the projections of a gated-delta layer: its schema, and its three steps,
 * which run on any backend's kernels. */
#include "core/compose.h"
#include "core/families/mixer.h"

#include <math.h>

typedef lr_gated_delta_mixer_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, q,           IN, ACT,   {BATCH, TIME, KEY_HEADS, KEY_DIM}),
    FIELD(args, k,           IN, ACT,   {BATCH, TIME, KEY_HEADS, KEY_DIM}),
    FIELD(args, v,           IN, ACT,   {BATCH, TIME, KEY_HEADS, SHARED_VALUES}),
    FIELD(args, z,           IN, ACT,   {BATCH, TIME, KEY_HEADS, SHARED_VALUES}),
    FIELD(args, a,           IN | OPTIONAL, FLOAT, {BATCH, TIME, KEY_HEADS, SHARE}),
    FIELD(args, b,           IN, FLOAT, {BATCH, TIME, KEY_HEADS, SHARE}),
    FIELD(args, conv_weight, IN, FLOAT, {MIXED_DIM, TAPS}, .values = LR_VALUES_UNIT_ROWS),
    FIELD(args, A_log,       IN, FLOAT, {HEADS}),
    FIELD(args, dt_bias,     IN, FLOAT, {HEADS, KEY_DIM}, .shared_by = KEY_DIM),
    FIELD(args, norm_weight, IN, FLOAT, {VALUE_DIM}),
    RESULT_FIELD(args, BATCH, TIME, HEADS, VALUE_DIM),
    STATE_FIELDS(args, conv_state, MIXED_DIM, HISTORY),
    STATE_FIELDS(args, ssm_state, HEADS, KEY_DIM, VALUE_DIM),
    SEQUENCE_FIELDS(args),
    SNAPSHOT_FIELDS(args),
    HISTORY_FIELDS(args),
    INDEX_FIELD(args, conv_slots_in,  CONV_SLOTS_IN,  SEQUENCES),
    INDEX_FIELD(args, conv_slots_out, CONV_SLOTS_OUT, SEQUENCES),
    OPTION(args, scale,        NUMBER, NULL),
    OPTION(args, beta_max,     NUMBER, NULL),
    OPTION(args, eps,          NUMBER, NULL),
    OPTION(args, gate_sigmoid, FLAG,   NULL),
    OPTION(args, algorithm,    CHOICE, algorithm_names),
    OPTION(args, decay_floor,  NUMBER, NULL),
    FIELD(args, dt, IN | OPTIONAL, FLOAT, {BATCH, TIME, HEADS, KEY_DIM}),
};
/* clang-format on */

/* Each step checks the options that it is given. Fused kernels need their defaults too. */
static lr_status relate(sizes *s, void *descriptor) {
    args *a = descriptor;
    const int64_t *size = s->of;
    if (!a->a.dtype == !a->dt.dtype)
        return FAIL(LR_ERROR_INVALID, a->a.dtype ? "a and dt are both set, but only one may be"
                                                 : "a is required without dt, but absent");
    a->scale = a->scale == 0 ? (float)(1 / sqrt((double)size[KEY_DIM])) : a->scale;
    a->beta_max = a->beta_max == 0 ? 1 : a->beta_max;
    a->eps = a->eps == 0 ? USUAL_EPS : a->eps;
    TRY(derive_size(s, HEADS, size[KEY_HEADS] * size[SHARE], "q and b"));
    TRY(derive_size(s, SHARED_VALUES, size[SHARE] * size[VALUE_DIM], "b and norm_weight"));
    return derive_size(s, MIXED_DIM, size[KEY_HEADS] * (2 * size[KEY_DIM] + size[SHARED_VALUES]),
                       "q and v");
}

static token_work count_work(const sizes *s) {
    const int64_t *size = s->of;
    return (token_work){.operations = 2 * size[MIXED_DIM] * size[TAPS] +
                                      size[HEADS] * size[VALUE_DIM] * (6 * size[KEY_DIM] + 4)};
}

static void size_buffers(const job *j, buffer_size *of_buffer) {
    const int64_t *size = j->size.of;
    of_buffer[MIXER_CONVOLVED] = (buffer_size){size[MIXED_DIM], j->act};
    of_buffer[MIXER_GATHERED] = (buffer_size){size[MIXED_DIM], j->act};
    of_buffer[MIXER_A] = (buffer_size){size[HEADS], LR_F32};
    of_buffer[MIXER_B] = (buffer_size){size[HEADS], LR_F32};
    of_buffer[MIXER_RECALLED] = (buffer_size){size[HEADS] * size[VALUE_DIM], j->act};
}

static int64_t token_elements(const lr_tensor *view) {
    return view->shape[2] * view->shape[3];
}

/* Gives a tensor one axis for each token's elements: as a view if its strides allow, and otherwise
 * as a copy in the buffer. */
static lr_status flatten(stepper *s, const lr_tensor *view, lr_tensor buffer, lr_tensor *flat) {
    if (view_join(view, 2, flat))
        return LR_OK;
    const lr_tensor copy = view_rows(buffer, 0, view->shape[2], view->shape[3]);
    *flat = view_slab(&buffer, 0, token_elements(view));
    return take_copy(s, &copy, view);
}

/* Lengthens the last axis of `whole` by `part`, if that follows it in memory. */
static bool extend(lr_tensor *whole, const lr_tensor *part) {
    lr_tensor next = *whole;
    lr_tensor flat;
    next.offset += (uint64_t)(whole->shape[2] * whole->strides[2] * lr_dtype_size(whole->dtype));
    next.shape[2] = token_elements(part);
    whole->shape[2] += next.shape[2];
    return view_join(part, 2, &flat) && views_equal(&next, &flat);
}

/* The convolution takes q, k and v as one row. They already are in Qwen3.5's projection. */
static lr_status gather_row(stepper *s, const args *a, lr_tensor buffer, lr_tensor *row) {
    const lr_tensor *const parts[] = {&a->q, &a->k, &a->v};
    if (view_join(&a->q, 2, row) && extend(row, &a->k) && extend(row, &a->v))
        return LR_OK;
    *row = buffer;
    for (int64_t i = 0, first = 0; i < COUNT_OF(parts); first += token_elements(parts[i++])) {
        const lr_tensor copy = view_rows(buffer, first, parts[i]->shape[2], parts[i]->shape[3]);
        TRY(take_copy(s, &copy, parts[i]));
    }
    return LR_OK;
}

static lr_status convolve(const job *j, const lr_tensor *buffer, stepper *s) {
    const args *a = &j->args.gated_delta_mixer;
    const sequence_fields own = pool_sequences(j, MIXER_CONV_POOL);
    lr_causal_conv_args step = {
        .size = sizeof step,
        .weight = a->conv_weight,
        .out = buffer[MIXER_CONVOLVED],
        .state_in = a->conv_state_in,
        .state_out = a->conv_state_out,
        .seq_offsets = a->seq_offsets,
        .slots_in = *own.slots_in,
        .slots_out = *own.slots_out,
        .silu = true,
        .snapshot_slots = *own.snapshot_slots,
        .snapshot_tokens = *own.snapshot_tokens,
        .history_start = a->history_start,
        .history_extra = a->history_extra,
    };
    TRY(gather_row(s, a, buffer[MIXER_GATHERED], &step.x));
    return take_step(s, &causal_conv_op, &step);
}

static lr_status recall(const job *j, const lr_tensor *buffer, stepper *s) {
    const args *a = &j->args.gated_delta_mixer;
    const int64_t *size = j->size.of;
    const int64_t keys = size[KEY_HEADS] * size[KEY_DIM];
    lr_gated_delta_args step = {
        .size = sizeof step,
        .q = view_rows(buffer[MIXER_CONVOLVED], 0, size[KEY_HEADS], size[KEY_DIM]),
        .k = view_rows(buffer[MIXER_CONVOLVED], keys, size[KEY_HEADS], size[KEY_DIM]),
        .v = view_rows(buffer[MIXER_CONVOLVED], 2 * keys, size[HEADS], size[VALUE_DIM]),
        .out = view_rows(buffer[MIXER_RECALLED], 0, size[HEADS], size[VALUE_DIM]),
        .state_in = a->ssm_state_in,
        .state_out = a->ssm_state_out,
        .seq_offsets = a->seq_offsets,
        .slots_in = a->slots_in,
        .slots_out = a->slots_out,
        .scale = a->scale,
        .qk_l2norm = true,
        .algorithm = a->algorithm,
        .A_log = a->A_log,
        .dt = a->dt,
        .dt_bias = a->dt_bias,
        .decay_floor = a->decay_floor,
        .beta_max = a->beta_max,
        .snapshot_slots = a->snapshot_slots,
        .snapshot_tokens = a->snapshot_tokens,
    };
    if (!has_every_axis(j->op, &j->size, a, &a->dt_bias))
        step.dt_bias = view_without_last_axis(&a->dt_bias);
    if (a->a.dtype)
        TRY(flatten(s, &a->a, buffer[MIXER_A], &step.dt));
    TRY(flatten(s, &a->b, buffer[MIXER_B], &step.beta));
    return take_step(s, &gated_delta_op, &step);
}

/* The norm knows nothing of sequences, and would let a NaN in z through from outside them. */
static lr_status normalise(const job *j, const lr_tensor *buffer, stepper *s) {
    const args *a = &j->args.gated_delta_mixer;
    const int64_t *size = j->size.of;
    lr_tensor z;
    TRY(flatten(s, &a->z, buffer[MIXER_GATHERED], &z));
    const lr_rms_norm_args step = {
        .size = sizeof step,
        .x = view_rows(buffer[MIXER_RECALLED], 0, size[HEADS], size[VALUE_DIM]),
        .gate = view_rows(z, 0, size[HEADS], size[VALUE_DIM]),
        .weight = a->norm_weight,
        .out = a->out,
        .eps = a->eps,
        .gate_sigmoid = a->gate_sigmoid,
    };
    TRY(take_step(s, &rms_norm_op, &step));
    return take_clearing(s);
}

static lr_status take_steps(const job *j, const lr_tensor *buffer, stepper *s) {
    TRY(convolve(j, buffer, s));
    TRY(recall(j, buffer, s));
    return normalise(j, buffer, s);
}

static const composition steps = {MIXER_BUFFERS, size_buffers, take_steps};

const lr_op gated_delta_mixer_op = {
    .id = OP_gated_delta_mixer,
    .name = "gated_delta_mixer",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, dt),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .relate = relate,
    .count_work = count_work,
    .composition = &steps,
};

FORWARD_FUNCTIONS(gated_delta_mixer)
