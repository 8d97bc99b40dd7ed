#include "cases.h"

/* Its steps have cases of their own. These are for how they are joined, and for the kernels that
 * fuse them in a decode step. */
#undef STATES
#define STATES "conv_state_in conv_state_out ssm_state_in ssm_state_out "
#define GATES "width=4 a=-6:-2 A_log=-3:0 "
#define SMALL GATES "key_heads=2 share=2 key_dim=16 value_dim=8 "
#define QWEN GATES "key_heads=2 share=2 key_dim=128 value_dim=128 "
#define KDA "keyed dt=-6:-2 gate_sigmoid "
/* As in vLLM, the convolution stays in the first row of a sequence's drafts. */
#define VLLM_DRAFTS                                                                                \
    "packed=4+2+0+4 in_place slots=13 spare_columns=3 slots_in=3,6,-1,9 slots_out=-1,-1,-1,-1 "    \
    "snapshot_slots=1,2,3,4/5,6,7,8/-1,-1,-1,-1/9,10,11,12 conv_slots_in=1,5,-1,9 "                \
    "conv_slots_out=1,5,-1,9 history_start=2,1,0,0 history_extra=3,1,0,3 transposed "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, SMALL "batch=2 time=19", 0},
    {"no-states",       TINY, "bf16 " SMALL "batch=2 time=1", 0},
    {"options",         TINY, "f32 " SMALL STATES "packed=18+1 scale=0.5 beta_max=2 eps=0.1 gate_sigmoid "
                              "algorithm=recurrent", 0},
    {"step-options",    TINY, "f32 " SMALL STATES "batch=2 time=1 scale=0.5 beta_max=2 eps=0.1 gate_sigmoid", 0},
    {"odd-sizes",       TINY, "f32 " SMALL STATES "packed=18+1 share=3 key_dim=7 value_dim=5 width=3", 0},
    {"step-share-1",    TINY, "bf16 " SMALL "batch=3 time=1 shuffled share=1 key_dim=20 value_dim=12", 0},
    {"step-share-3",    TINY, "bf16 " SMALL "batch=3 time=1 shuffled share=3 transposed state=bf16", 0},
    {"step-types",      TINY, "f16 " SMALL "packed=1+0+2 out=f32 a=f16 b=bf16 conv_weight=f16 norm_weight=bf16 "
                              "A_log=bf16 conv_state_in=f16 conv_state_out=bf16 ssm_state_in=bf16 "
                              "ssm_state_out", 0},
    {"step-outside",    TINY, "bf16 " SMALL STATES "time=5 seq_offsets=1,2,2,2,3,3", 0},
    {"bad-step",        TINY, "bf16 " SMALL STATES "time=5 seq_offsets=-1,3,2,4,9,1", 0},
    {"bad-step-slots",  TINY, "bf16 " SMALL STATES "batch=3 time=1 slots_in=3,1,-2 slots_out=0,7,1", 0},
    {"vllm-drafts",     TINY, SMALL VLLM_DRAFTS, 0},
    {"kda",             TINY, "bf16 " SMALL STATES KDA "packed=18+1 decay_floor=-5", 0},
    {"kda-step",        TINY, SMALL KDA "batch=3 time=1 shuffled", 0},
    {"kda-drafts",      TINY, SMALL KDA VLLM_DRAFTS "dt=bf16 dt_bias=shared decay_floor=-5", 0},
    SEQUENCE_CASES(SMALL),
    HISTORY_CASES(SMALL),

    {"qwen",            FULL, QWEN STATES "batch=2 time=100", 0},
    {"qwen-pool",       FULL, QWEN RAGGED "shuffled", 0},
    {"qwen-decode",     FULL, QWEN "batch=9 time=1 shuffled conv_state_in=bf16 conv_state_out=bf16", 0},
    {"qwen-by-keys",    FULL, QWEN "packed=40x1+3x0+3 shuffled transposed", 0},
    {"qwen-drafts",     FULL, QWEN VLLM_DRAFTS, 0},
    {"kimi-decode",     FULL, "bf16 " QWEN KDA "batch=9 time=1 shuffled share=1 dt=bf16", 0},
    {"step-256",        FULL, "bf16 " QWEN "batch=2 time=1 shuffled key_dim=256 value_dim=96", 0},
    {"step-wide",       FULL, "bf16 " QWEN "batch=2 time=2 drafts=2 key_dim=64 value_dim=512", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES "packed=2+18+1", 0},
    {"model",           FULL, "bf16 " QWEN STATES "packed=3+70+1+0+20 value_dim=64", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table gated_delta_mixer_cases = {"gated_delta_mixer", cases, samples, false};
