/* Calls whose workspace would pass the device's limit for one buffer, which run in portions. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

#define STATES "state_in state_out "
#define DELTA "gated_delta key_heads=1 heads=2 key_dim=16 value_dim=8 qk_l2norm "
#define SSD "ssd z D dt_bias dt_softplus heads=2 groups=1 head_dim=8 state_dim=16 "
#define SCAN "selective_scan z D dt_bias dt_softplus channels=6 groups=2 state_dim=3 "
#define LAYER                                                                                      \
    "mamba2 in_bias conv_bias model_dim=12 heads=4 head_dim=8 groups=1 state_dim=12 width=4 "
#define RAGGED "packed=1+0+900+3+0+70 "

enum { LIMIT = 64 << 10 };

/* clang-format off */
static const test_case cases[] = {
    {"gated_delta/portions/rows",       PATHS, DELTA "f32 " STATES "batch=3 time=401", 0},
    {"gated_delta/portions/no-states",  PATHS, DELTA "bf16 time=700 beta=0:0.1", 0},
    {"gated_delta/portions/packed",     PATHS, DELTA "f16 " STATES RAGGED "state=f16", 0},
    {"gated_delta/portions/slots",      PATHS, DELTA "f32 " RAGGED "shuffled transposed", 0},
    {"gated_delta/portions/forks",      PATHS, DELTA "f32 packed=400+1+0+2+400 in_place slots=7 "
                                               "slots_in=-1,4,0,0,0 slots_out=2,4,5,-1,6", 0},
    {"gated_delta/portions/outside",    PATHS, DELTA "f32 " STATES "time=1500 seq_offsets=600,605,1000", 0},
    {"gated_delta/portions/none",       PATHS, DELTA "f32 " STATES "time=1500 seq_offsets=7 slots=1 "
                                               "time-fastest", 0},
    {"gated_delta/portions/keyed",      PATHS, DELTA "f32 " STATES "keyed time=700 dt=-6:-4 dt_bias=shared", 0},
    {"gated_linear/portions/packed",    PATHS, "gated_linear f32 key_heads=1 heads=2 key_dim=16 value_dim=8 bonus "
                                               STATES "packed=1+0+700", 0},
    {"ssd/portions/rows",               PATHS, SSD "bf16 " STATES "batch=2 time=700 A=-0.05:0", 0},
    {"ssd/portions/packed",             PATHS, SSD "f32 " STATES RAGGED "D=shared grad.A=bf16", 0},
    {"selective_scan/portions/packed",  PATHS, SCAN "f32 " STATES "packed=1+0+9000+70 A=-0.05:0", 0},
    {"wkv4/portions/large-saved",       PATHS, "wkv4 f32 channels=100 batch=2 time=2000 " STATES, 0},
    {"wkv4/portions/packed",            PATHS, "wkv4 f32 channels=100 time-fastest " STATES RAGGED, 0},
    {"token_shift/portions/packed",     PATHS, "token_shift f32 heads=3 head_dim=8 " STATES "packed=9000x1+70", 0},
    {"causal_conv/portions/packed",     PATHS, "causal_conv f32 bias silu width=4 channels=400 " STATES RAGGED, 0},
    {"rms_norm/portions/rows",          PATHS, "rms_norm f32 gate weight batch=2 time=400 groups=3 width=400", 0},
    {"mamba2/portions/slots",           PATHS, LAYER "f32 " RAGGED "shuffled", 0},
    {"mamba2/portions/history",         PATHS, LAYER "f32 time=1000 seq_offsets=40,45,700 in_place "
                                               "spare_columns=3 history_start=1,3 history_extra=2,3", 0},
    {"gated_delta/portions/snapshots",  PATHS, DELTA "f32 packed=3+1500+700 in_place slots=8 "
                                               "snapshot_slots=3,-1/4,5/6,7 snapshot_tokens=2,0/1,1400/350,700", 0},
    {"gated_delta/portions/drafts",     PATHS, DELTA "bf16 batch=2 time=1200 drafts=3", 0},
    {"gated_delta_mixer/portions/drafts", PATHS, "gated_delta_mixer f32 width=4 key_heads=1 share=2 key_dim=16 "
                                               "value_dim=8 a=-6:-2 packed=2+600 drafts=2 spare_columns=2 "
                                               "conv_slots_in=0,1 conv_slots_out=0,1 history_extra=1,2", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

static const target limited = {"opencl", "opencl", "LINREC_OPENCL_WORKSPACE_KIB",
                               "64",     false,    NULL};

/* The keyed form needs more for one token, which has room for all the chunks of a checkpoint. */
static const target limited_keyed = {"opencl", "opencl", "LINREC_OPENCL_WORKSPACE_KIB",
                                     "512",    false,    NULL};

static int64_t workspace_of(lr_context *context, const problem *p) {
    placement outline;
    needs n;
    require(place_outline(context, p, &outline) && query_needs(&outline, &n));
    unplace(&outline);
    return n.workspace_bytes;
}

static void portions_match_the_reference(void **state) {
    const trial *t = *state;
    problem p;
    require(problem_from_words(&p, t->test_case->words, true));
    const bool keyed = is_keyed(&p);
    const target *on = keyed ? &limited_keyed : &limited;
    lr_context *context = new_context(on, 0);
    assert_int_equal(workspace_of(context, &p), keyed ? 8 * LIMIT : LIMIT);
    check_against_reference(context, &p);
    lr_context_destroy(context);
    problem_free(&p);
}

/* The fault is in the last sequence, and must be found before the first is written. */
static void a_bad_slot_is_refused_before_any_portion(void **state) {
    (void)state;
    problem p;
    require(problem_from_words(&p, DELTA STATES "packed=900+900 slots=2 slots_out=0,2", false));
    lr_context *context = new_context(&limited, 0);
    require_index_refusal(context, &p);
    lr_context_destroy(context);
    problem_free(&p);
}

void add_portion_tests(void) {
    trial t = {.target = target_named("opencl")};
    for (t.test_case = cases; t.test_case->name; t.test_case++)
        if (t.test_case->tier <= largest_tier(t.target))
            add_test(portions_match_the_reference, t, "%s", t.test_case->name);
    add_test(a_bad_slot_is_refused_before_any_portion, t, "gated_delta/portions/bad-slot");
}
