/* The Mamba-2 layer: its schema, and its five steps, which run on any backend's kernels. */
#include "core/compose.h"
#include "core/families/quantised.h"

#include <inttypes.h>

typedef lr_mamba2_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,           IN,            ACT,        {BATCH, TIME, MODEL_DIM}),
    WEIGHT_FIELD(args, in_weight, PROJECTED, MODEL_DIM),
    FIELD(args, in_bias,     IN | OPTIONAL, FLOAT,      {PROJECTED}),
    FIELD(args, conv_weight, IN,            FLOAT,      {CONV_DIM, TAPS},
          .values = LR_VALUES_UNIT_ROWS),
    FIELD(args, conv_bias,   IN | OPTIONAL, FLOAT,      {CONV_DIM}),
    FIELD(args, A,           IN,            FLOAT,      {HEADS}, .values = LR_VALUES_LOG_DECAY),
    FIELD(args, D,           IN,            FLOAT,      {HEADS}),
    FIELD(args, dt_bias,     IN,            FLOAT,      {HEADS}),
    FIELD(args, norm_weight, IN,            FLOAT,      {INNER}),
    WEIGHT_FIELD(args, out_weight, MODEL_DIM, INNER),
    FIELD(args, out_bias,    IN | OPTIONAL, FLOAT,      {MODEL_DIM}),
    RESULT_FIELD(args, BATCH, TIME, MODEL_DIM),
    STATE_FIELDS(args, conv_state, CONV_DIM, HISTORY),
    STATE_FIELDS(args, ssm_state, HEADS, HEAD_DIM, STATE_DIM),
    SEQUENCE_FIELDS(args),
    OPTION(args, groups,      COUNT,  NULL),
    OPTION(args, norm_groups, COUNT,  NULL),
    OPTION(args, eps,         NUMBER, NULL),
    OPTION(args, dt_min,      NUMBER, NULL),
    OPTION(args, dt_max,      NUMBER, NULL),
    OPTION(args, algorithm,   CHOICE, algorithm_names),
    OPTION(args, no_silu,     FLAG,   NULL),
    OPTION(args, no_softplus, FLAG,   NULL),
    SNAPSHOT_FIELDS(args),
    HISTORY_FIELDS(args),
    SCALE_FIELDS(args, in_),
    SCALE_FIELDS(args, out_),
    FIELD(args, squares, OUT | OPTIONAL, F32, {BATCH, TIME}, .purpose = LR_PURPOSE_SQUARES),
    OPTION(args, norm_ranks,  COUNT,  NULL),
};
/* clang-format on */

static lr_status check_shared_norm(const sizes *s, const args *a) {
    if (!a->norm_ranks)
        return a->squares.dtype ? FAIL(LR_ERROR_INVALID, "squares is set, but norm_ranks is 0")
                                : LR_OK;
    if (s->of[NORM_GROUPS] != 1)
        return FAIL(LR_ERROR_INVALID,
                    "norm_ranks is set, but the norm has %" PRId64 " groups instead of one",
                    s->of[NORM_GROUPS]);
    if (!a->squares.dtype)
        return FAIL(LR_ERROR_INVALID,
                    "squares is absent, but a shard with norm_ranks requires it: sum it over the "
                    "ranks with out, and then call lr_mamba2_finish");
    if (a->out.dtype == LR_F16)
        return FAIL(LR_ERROR_INVALID, "out is f16, but with norm_ranks it is not yet normalised, "
                                      "and may pass f16's range: make it f32");
    return LR_OK;
}

/* Each step checks the options that it is given. */
static lr_status relate(sizes *s, void *descriptor) {
    args *a = descriptor;
    const int64_t *size = s->of;
    if (!a->groups)
        return FAIL(LR_ERROR_INVALID, "groups is 0, but is required");
    if (a->algorithm == LR_ALGORITHM_INVARIANT)
        return FAIL(LR_ERROR_UNSUPPORTED, "algorithm is invariant, but the sums of this op's "
                                          "projections depend on the number of tokens");
    TRY(derive_size(s, GROUPS, a->groups, "the option"));
    TRY(derive_size(s, NORM_GROUPS, a->norm_groups ? a->norm_groups : a->groups, "the option"));
    TRY(derive_size(s, PROJECTED, size[INNER] + size[CONV_DIM] + size[HEADS],
                    "norm_weight, conv_weight and A"));
    TRY(divides(s, HEADS, INNER));
    TRY(divides(s, GROUPS, HEADS));
    TRY(divides(s, NORM_GROUPS, INNER));
    const int64_t projections = size[CONV_DIM] - size[INNER];
    if (projections <= 0 || projections % (2 * size[GROUPS]))
        return FAIL(
            LR_ERROR_INVALID,
            "conv_dim is %" PRId64
            " (from conv_weight), which is not inner + 2 * groups * state_dim with inner %" PRId64
            " (from norm_weight) and groups %d",
            size[CONV_DIM], size[INNER], a->groups);
    TRY(derive_size(s, HEAD_DIM, size[INNER] / size[HEADS], "norm_weight and A"));
    TRY(derive_size(s, STATE_DIM, projections / (2 * size[GROUPS]), "conv_weight and groups"));
    TRY(relate_scale("in_", &a->in_weight, &a->in_weight_scale, &a->in_scale_rows,
                     &a->in_scale_columns));
    TRY(relate_scale("out_", &a->out_weight, &a->out_weight_scale, &a->out_scale_rows,
                     &a->out_scale_columns));
    TRY(check_shared_norm(s, a));
    if (a->eps == 0)
        a->eps = USUAL_EPS;
    TRY(at_most(s, STATE_DIM, MAX_KEY_DIM));
    return at_most(s, HEAD_DIM, MAX_VALUE_DIM);
}

static token_work count_work(const sizes *s) {
    const int64_t *size = s->of;
    return (token_work){.operations = 2 * size[MODEL_DIM] * (size[PROJECTED] + size[INNER]) +
                                      2 * size[CONV_DIM] * size[TAPS] +
                                      4 * size[INNER] * (size[STATE_DIM] + 1)};
}

/* The buffers between the steps. The norm's result overwrites the convolution's. */
enum { PROJECTION, CONVOLVED, SCANNED, NORMALISED, BUFFERS };
_Static_assert((int)BUFFERS <= (int)MAX_BUFFERS_BETWEEN_STEPS, "a plan has a region for each");

/* The scan's output can pass f16's range until the norm has scaled it. So with f16 both give f32,
 * and the norm's result is rounded by a copy. */
static bool normalises_in_f32(const job *j) {
    return j->act == LR_F16;
}

static void size_buffers(const job *j, buffer_size *of_buffer) {
    const bool wide = normalises_in_f32(j);
    of_buffer[PROJECTION] = (buffer_size){j->size.of[PROJECTED], j->act};
    of_buffer[CONVOLVED] = (buffer_size){j->size.of[CONV_DIM], j->act};
    of_buffer[SCANNED] = (buffer_size){j->size.of[INNER], wide ? LR_F32 : j->act};
    of_buffer[NORMALISED] = (buffer_size){wide ? j->size.of[INNER] : 0, LR_F32};
}

static lr_ssd_args scan_step(const job *j, const lr_tensor *buffer) {
    const args *a = &j->args.mamba2;
    const int64_t *size = j->size.of;
    const int64_t inner = size[INNER];
    return (lr_ssd_args){
        .size = sizeof(lr_ssd_args),
        .x = view_rows(buffer[CONVOLVED], 0, size[HEADS], size[HEAD_DIM]),
        .dt = view_slab(&buffer[PROJECTION], inner + size[CONV_DIM], size[HEADS]),
        .A = a->A,
        .B = view_rows(buffer[CONVOLVED], inner, size[GROUPS], size[STATE_DIM]),
        .C = view_rows(buffer[CONVOLVED], inner + size[GROUPS] * size[STATE_DIM], size[GROUPS],
                       size[STATE_DIM]),
        .D = a->D,
        .z = view_rows(buffer[PROJECTION], 0, size[HEADS], size[HEAD_DIM]),
        .dt_bias = a->dt_bias,
        .out = view_rows(buffer[SCANNED], 0, size[HEADS], size[HEAD_DIM]),
        .state_in = a->ssm_state_in,
        .state_out = a->ssm_state_out,
        .seq_offsets = a->seq_offsets,
        .slots_in = a->slots_in,
        .slots_out = a->slots_out,
        .dt_softplus = !a->no_softplus,
        .algorithm = a->algorithm,
        .dt_min = a->dt_min,
        .dt_max = a->dt_max,
        .snapshot_slots = a->snapshot_slots,
        .snapshot_tokens = a->snapshot_tokens,
    };
}

/* The scan applies the gate. The norm could do so, but would let a NaN from outside the sequences
 * through. */
static lr_status take_steps(const job *j, const lr_tensor *buffer, stepper *s) {
    const args *a = &j->args.mamba2;
    const int64_t inner = j->size.of[INNER];
    const int64_t groups = j->size.of[NORM_GROUPS];
    const lr_linear_args project = {
        .size = sizeof project,
        .x = a->x,
        .weight = a->in_weight,
        .bias = a->in_bias,
        .out = buffer[PROJECTION],
        .weight_scale = a->in_weight_scale,
        .scale_rows = a->in_scale_rows,
        .scale_columns = a->in_scale_columns,
    };
    const lr_causal_conv_args convolve = {
        .size = sizeof convolve,
        .x = view_slab(&buffer[PROJECTION], inner, j->size.of[CONV_DIM]),
        .weight = a->conv_weight,
        .bias = a->conv_bias,
        .out = buffer[CONVOLVED],
        .state_in = a->conv_state_in,
        .state_out = a->conv_state_out,
        .seq_offsets = a->seq_offsets,
        .slots_in = a->slots_in,
        .slots_out = a->slots_out,
        .silu = !a->no_silu,
        .snapshot_slots = a->snapshot_slots,
        .snapshot_tokens = a->snapshot_tokens,
        .history_start = a->history_start,
        .history_extra = a->history_extra,
    };
    const lr_ssd_args scan = scan_step(j, buffer);
    const lr_rms_norm_args normalise = {
        .size = sizeof normalise,
        .x = view_rows(buffer[SCANNED], 0, groups, inner / groups),
        .weight = view_rows(a->norm_weight, 0, groups, inner / groups),
        .out = view_rows(buffer[normalises_in_f32(j) ? NORMALISED : CONVOLVED], 0, groups,
                         inner / groups),
        .eps = a->eps,
    };
    const lr_linear_args finish = {
        .size = sizeof finish,
        .x = view_slab(&buffer[CONVOLVED], 0, inner),
        .weight = a->out_weight,
        .bias = a->norm_ranks ? (lr_tensor){0} : a->out_bias,
        .out = a->out,
        .weight_scale = a->out_weight_scale,
        .scale_rows = a->out_scale_rows,
        .scale_columns = a->out_scale_columns,
    };

    TRY(take_step(s, &linear_op, &project));
    TRY(take_step(s, &causal_conv_op, &convolve));
    TRY(take_step(s, &ssd_op, &scan));
    TRY(take_step(s, &rms_norm_op, &normalise));
    if (normalises_in_f32(j))
        TRY(take_copy(s, &finish.x, &buffer[NORMALISED]));
    TRY(take_step(s, &linear_op, &finish));
    return a->norm_ranks ? take_rescaling(s, &buffer[SCANNED]) : LR_OK;
}

static const composition steps = {BUFFERS, size_buffers, take_steps};

const lr_op mamba2_op = {
    .id = OP_mamba2,
    .name = "mamba2",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, no_softplus),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .relate = relate,
    .count_work = count_work,
    .composition = &steps,
};

FORWARD_FUNCTIONS(mamba2)
