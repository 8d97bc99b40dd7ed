#include "cases.h"

#define SMALL "heads=3 head_dim=8 "
#define FOX "heads=4 head_dim=128 "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, SMALL "batch=2 time=35", 0},
    {"odd-sizes",       TINY, STATES "packed=21+2 heads=5 head_dim=19 transposed", 0},
    {"sizes-of-one",    TINY, STATES "time=21 heads=1 head_dim=1", 0},
    {"time-fastest",    TINY, SMALL STATES "batch=2 time=11 time-fastest", 0},
    {"other-types",     TINY, SMALL "packed=20+1+0 out=f32 prev_weight=bf16 curr_weight=f16 state_in=f16 "
                             "state_out=bf16 grad.x=f32 seq_offsets=i64", 0},
    {"narrow-grad",     TINY, SMALL "time=20 grad.out=bf16 grad.x=f16", 0},
    {"wide-out",        TINY, SMALL "time=20 out=f32", 0},
    {"wide-out-odd",    TINY, SMALL "time=20 head_dim=7 out=f32", 0},
    {"no-state-in",     TINY, SMALL "batch=2 time=3 grad.state_in grad.state_out", 0},
    SEQUENCE_CASES(SMALL),

    {"fox",             FULL, FOX STATES "batch=2 time=200", 0},
    {"fox-pool",        FULL, FOX RAGGED "shuffled state=bf16", 0},
    {"every-length",    PATHS, SMALL STATES "packed=7+8+9+15+16+17+31+32+33+63+64+65+127+128+129", 0},
    {"head-60",         FULL, STATES RAGGED "heads=7 head_dim=60", 0},
    {"head-64",         FULL, STATES RAGGED "heads=3 head_dim=64", 0},
    {"head-512",        PATHS, STATES RAGGED "heads=2 head_dim=512", 0},
    {"head-5003",       FULL, STATES "packed=2+11 heads=2 head_dim=5003", 0},
    {"long-pool",       FULL, FOX "packed=1500+5+700 shuffled", 0},
    {"many-sequences",  FULL, SMALL STATES "packed=300x1+200x13+100x0+70", 0},

    /* More sequences, and more heads, than a CUDA grid's axis. */
    {"grid",            HUGE, "f32 " SMALL STATES "batch=66000 time=1", 0},
    {"many-heads",      HUGE, "f16 " STATES "time=3 heads=66000 head_dim=4", 0},
    {"longest",         VAST, "bf16 " STATES "heads=1 head_dim=4 time=4200000", 0},
    {"most-prompts",    VAST, "f32 " STATES "heads=1 head_dim=4 " MOST_PROMPTS, 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES "packed=2+18+1", 0},
    {"model",           FULL, FOX STATES "packed=3+140+1+0+70", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table token_shift_cases = {"token_shift", cases, samples, false};
