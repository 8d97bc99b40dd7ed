#include "cases.h"

#define SMALL "bias silu width=4 channels=12 "
#define MAMBA "bias silu width=4 channels=1100 "
#define EVERY_LENGTH "packed=1+2+3+4+7+8+9+14+15+16+17+31+32+33+63+64+65+127+128+129 "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, "width=4 channels=12 batch=2 time=70", 0},
    {"time-fastest",    TINY, SMALL STATES "packed=41+2+0+23 time-fastest", 0},
    {"mixed-orders",    TINY, "f32 " SMALL STATES "packed=37+2 channels=19 x=time-fastest", 0},
    {"strips",          TINY, "f32 " SMALL STATES "packed=37+2 channels=16 x=time-fastest", 0},
    {"odd-sizes",       TINY, SMALL STATES "packed=21+2 channels=19 transposed", 0},
    {"sizes-of-one",    TINY, "f32 " SMALL STATES "time=21 channels=1 width=1", 0},
    {"width-16",        TINY, "bf16 " SMALL "packed=37+3+15 width=16 shuffled", 0},
    {"width-16-time",   TINY, "bf16 " SMALL "packed=37+3+16 width=16 shuffled time-fastest", 0},
    {"other-types",     TINY, "f16 " SMALL "packed=20+1+0 out=f32 weight=bf16 bias=f16 state_in=f16 "
                              "state_out=bf16 seq_offsets=i64", 0},
    {"wide-sums",       TINY, "f32 " SMALL "time=20 x=-100:100", 0},
    {"huge-sums",       TINY, "f32 " SMALL "time=20 x=-1e30:1e30", 0},
    {"narrow-filter",   TINY, "bf16 " SMALL "time=20 weight=f16", 0},
    SEQUENCE_CASES(SMALL),
    HISTORY_CASES(SMALL),

    {"mamba",           FULL, MAMBA STATES "batch=2 time=200", 0},
    {"mamba-pool",      FULL, MAMBA RAGGED "shuffled state=bf16", 0},
    {"pool-by-channel", FULL, MAMBA RAGGED "shuffled state=f16 transposed weight=bf16", 0},
    {"mamba-decode",    FULL, MAMBA "batch=9 time=1 shuffled state=bf16", 0},
    {"mamba-time",      FULL, MAMBA STATES "batch=2 time=200 time-fastest", 0},
    {"wide-out-time",   FULL, "f16 " SMALL STATES "batch=2 time=202 time-fastest out=f32", 0},
    {"only-x-by-time",  PATHS, SMALL STATES RAGGED "x=time-fastest", 0},
    {"only-out-by-time", FULL, SMALL STATES RAGGED "out=time-fastest", 0},
    {"long-strips",     FULL, SMALL STATES "channels=208 packed=1100+5+150 x=time-fastest", 0},
    {"bands-in",        FULL, SMALL STATES "channels=600 packed=1100+5+530 out=time-fastest", 0},
    {"bands-out",       FULL, "bf16 " SMALL STATES "channels=600 packed=1100+5+530 width=16 x=time-fastest", 0},
    {"band-gradients",  FULL, "f32 " SMALL STATES "channels=70 time=600 grad.out=time-fastest", 0},
    {"every-length",    PATHS, SMALL EVERY_LENGTH "shuffled", 0},
    {"lengths-by-time", PATHS, SMALL EVERY_LENGTH "shuffled time-fastest", 0},
    {"width-1",         FULL, "f16 " SMALL EVERY_LENGTH "width=1 shuffled", 0},
    {"width-2",         FULL, "bf16 " SMALL EVERY_LENGTH "width=2 shuffled", 0},
    {"width-3-time",    FULL, "f32 " SMALL EVERY_LENGTH "width=3 shuffled time-fastest", 0},
    {"width-5",         PATHS, "f32 " SMALL EVERY_LENGTH "width=5 shuffled", 0},
    {"width-9-time",    FULL, "f16 " SMALL EVERY_LENGTH "width=9 shuffled time-fastest", 0},
    {"width-7-train",   FULL, SMALL STATES "batch=2 time=300 width=7", 0},
    {"width-7-time",    FULL, SMALL STATES "batch=2 time=300 width=7 time-fastest", 0},
    {"long-pool",       PATHS, SMALL "packed=4100+5+2049 shuffled", 0},
    {"long-by-time",    PATHS, SMALL "packed=4100+5+2049+1 shuffled time-fastest", 0},
    {"long-16",         FULL, "bf16 " SMALL "packed=4100+5+2049 width=16 shuffled", 0},
    {"long-16-time",    FULL, "bf16 " SMALL "packed=4100+5+2049+1 width=16 shuffled time-fastest", 0},
    {"wide-history",    FULL, "bf16 " MAMBA "channels=2500 packed=9+1+30 shuffled width=7 spare_columns=8 "
                              "history_start=8,0,3 history_extra=8,1,5", 0},
    {"many-channels",   FULL, "f32 " SMALL STATES "time=9 channels=17001", 0},
    {"many-sequences",  FULL, SMALL STATES "packed=300x1+200x13+100x0+70", 0},

    /* More sequences than a CUDA grid's axis. */
    {"grid",            HUGE, "f32 " SMALL STATES "batch=66000 time=1", 0},
    {"longest",         VAST, "bf16 " SMALL STATES "channels=4 time=4200000", 0},
    {"longest",         VAST, "f32 " SMALL STATES "channels=2 packed=4200000 time-fastest", 0},
    {"most-prompts",    VAST, "f32 " SMALL STATES "channels=4 " MOST_PROMPTS, 0},
    {"most-channels",   VAST, "f16 " SMALL STATES "channels=66000 time=40 time-fastest", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES "packed=2+18+1", 0},
    {"model",           FULL, MAMBA STATES "packed=3+140+1+0+70 channels=600", 0},
    {"width-6",         FULL, "f32 " SMALL STATES "packed=3+140+1+0+70 width=6", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table causal_conv_cases = {"causal_conv", cases, samples, false};
