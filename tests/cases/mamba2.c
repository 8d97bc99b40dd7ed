#include "cases.h"

/* Its steps have cases of their own. These are for how they are joined. */
#undef STATES
#define STATES "conv_state_in conv_state_out ssm_state_in ssm_state_out "
#define BIASES "in_bias conv_bias out_bias "
#define SMALL BIASES "model_dim=12 heads=4 head_dim=8 groups=1 state_dim=12 width=4 "
#define NEMOTRON "conv_bias model_dim=96 heads=4 head_dim=64 groups=2 state_dim=128 width=4 "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, "model_dim=12 heads=4 head_dim=4 groups=2 state_dim=8 width=4 batch=2 time=19", 0},
    {"options",         TINY, "f32 " SMALL STATES "packed=18+1 no_silu no_softplus dt_min=0.1 dt_max=0.8 "
                              "eps=0.5 norm_groups=4 algorithm=recurrent", 0},
    {"odd-sizes",       TINY, "f32 " SMALL STATES "packed=18+1 model_dim=7 heads=3 head_dim=5 state_dim=3", 0},
    {"other-types",     TINY, "f16 " SMALL "packed=18+1 out=f32 in_bias=f16 norm_weight=bf16 A=bf16 "
                              "conv_state_out=bf16 ssm_state_out", 0},
    {"quantised",       TINY, SMALL STATES "packed=18+1 in_weight=f8_e4m3 in_weight_scale in_scale_rows=8 "
                              "in_scale_columns=5 out_weight=i8 out_weight_scale out_scale_rows=1", 0},
    {"shared-norm",     TINY, SMALL STATES "time=30 seq_offsets=3,5,22 norm_ranks=4 squares out=f32", 0},
    {"shared-norm-rows", TINY, "bf16 " SMALL "batch=2 time=9 norm_ranks=2 squares time-fastest", 0},
    SEQUENCE_CASES(SMALL),
    HISTORY_CASES(SMALL),

    {"nemotron",        FULL, NEMOTRON STATES "batch=2 time=100", 0},
    {"nemotron-pool",   FULL, NEMOTRON RAGGED "shuffled A=-16:-1 dt_bias=-7:-2", 0},
    {"nemotron-decode", FULL, NEMOTRON "batch=9 time=1 shuffled state=bf16", 0},
    /* The scan's output passes f16's range, and the norm brings it back. */
    {"large-scan",      FULL, "f16 " NEMOTRON "time=100 conv_bias=20:30 ssm_state_out", 0},
    {"one-norm",        FULL, NEMOTRON STATES RAGGED "norm_groups=1 time-fastest", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES "packed=2+18+1", 0},
    {"model",           FULL, "bf16 " NEMOTRON STATES "packed=3+70+1+0+20 out_bias", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table mamba2_cases = {"mamba2", cases, samples, true};
