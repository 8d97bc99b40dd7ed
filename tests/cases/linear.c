#include "cases.h"

#define SMALL "bias inputs=40 outputs=24 "
#define FP8 "weight=f8_e4m3 weight_scale "
#define INT8 "weight=i8 weight_scale "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, "batch=2 time=14 inputs=40 outputs=24", 0},
    {"one-token",       TINY, SMALL "time=1", 0},
    {"few-tokens",      TINY, SMALL "batch=7 time=1", 0},
    {"odd-sizes",       TINY, SMALL "time=27 inputs=19 outputs=35", 0},
    {"odd-and-few",     TINY, SMALL "time=2 inputs=19 outputs=35", 0},
    {"sizes-of-one",    TINY, "f32 bias time=1 inputs=1 outputs=1", 0},
    {"time-fastest",    TINY, "bf16 " SMALL "batch=2 time=14 time-fastest", 0},
    {"wide-out",        TINY, "f16 " SMALL "time=28 out=f32 bias=bf16", 0},
    {"narrow-bias",     TINY, "bf16 " SMALL "time=28 bias=bf16", 0},
    {"no-tokens",       TINY, "f32 " SMALL "batch=2 time=0", 0},
    {"no-batch",        TINY, "f32 " SMALL "batch=0 time=3", 0},

    /* Quantised weights: streamed past a few tokens where rows are aligned, or else widened. */
    {"fp8-one-token",   TINY, FP8 "bias time=1 inputs=48 outputs=35", 0},
    {"int8-few",        TINY, INT8 "batch=3 time=2 inputs=272 outputs=9 scale_rows=2 scale_columns=128 "
                              "weight_scale=bf16", 0},
    {"fp8-odd-blocks",  TINY, FP8 SMALL "time=4 inputs=19 outputs=35 scale_rows=4 scale_columns=3", 0},
    {"int8-by-row",     TINY, INT8 SMALL "time=67 scale_rows=1 out=f32 weight_scale=f16", 0},
    {"fp8-unscaled",    TINY, "bf16 weight=f8_e4m3 " SMALL "time=27 time-fastest", 0},
    {"fp8-subnormal",   TINY, "bf16 " FP8 "time=2 inputs=32 outputs=8 weight=1e-4:2e-4", 0},
    {"fp8-odd-lines",   TINY, "bf16 " FP8 "time=4 inputs=217 outputs=6 scale_columns=131", 0},
    {"int8-no-tokens",  TINY, "f32 " INT8 SMALL "time=0", 0},
    /* Here a code times its scale is outside f16's range, though x and out are within it. */
    {"fp8-tiny-scales", TINY, "f16 " FP8 "time=67 inputs=32 outputs=8 scale_rows=1 x=-4e4:4e4 "
                              "weight_scale=1e-7:2e-7", 0},
    {"fp8-huge-scales", TINY, "f16 " FP8 "time=67 inputs=32 outputs=8 x=-1e-3:1e-3 "
                              "weight_scale=1e6:2e6", 0},

    {"fp8-steps",       PATHS, FP8 "bias batch=13 time=1 inputs=2320 outputs=300 scale_rows=128 "
                               "scale_columns=128", 0},
    {"int8-step",       PATHS, INT8 "time=1 inputs=4112 outputs=70 scale_rows=1 out=f32", 0},
    {"fp8-prompt",      PATHS, FP8 "bias batch=2 time=75 inputs=600 outputs=404 scale_rows=128 "
                               "scale_columns=128 weight_scale=bf16", 0},
    {"int8-steps-50",   FULL, INT8 "bias batch=25 time=2 inputs=1104 outputs=70 scale_rows=1", 0},
    {"fp8-by-column",   FULL, FP8 "time=30 inputs=700 outputs=40 scale_columns=1", 0},
    {"prompt",          PATHS, "bias batch=2 time=75 inputs=600 outputs=404", 0},
    {"step",            PATHS, "bias time=1 inputs=2052 outputs=404", 0},
    {"steps-24",        PATHS, "batch=24 time=1 inputs=1100 outputs=70 out=f32", 0},
    {"steps-25",        FULL, "bias batch=25 time=1 inputs=1100 outputs=70", 0},
    {"steps-17",        FULL, "bias batch=17 time=1 inputs=257 outputs=193 out=f32", 0},
    {"many-tokens",     FULL, SMALL "time=1061", 0},
    {"long-sums",       FULL, "f32 time=28 inputs=16384 outputs=8 x=0:1", 0},

    /* Enough tiles that a GPU takes its largest, and more tokens than cuBLAS takes at once. */
    {"wide",            HUGE, "bf16 bias time=1601 inputs=36 outputs=1500", 0},
    {"wide-odd",        HUGE, "f32 bias time=1601 inputs=19 outputs=1501", 0},
    {"grid",            HUGE, "f16 bias time=530000 inputs=8 outputs=8", 0},
    {"fp8-panels",      HUGE, "f16 " FP8 "bias time=3 inputs=4099 outputs=4200 scale_rows=100", 0},
    {"longest",         VAST, "bf16 bias time=4200000 inputs=4 outputs=4", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL "time=29", 0},
    {"few",             FULL, "bias time=5 inputs=600 outputs=100", 0},
    {"fp8",             FULL, "bf16 " FP8 "bias time=70 inputs=300 outputs=200 scale_rows=128 "
                              "scale_columns=128", 0},
    {"model",           FULL, "bias time=70 inputs=300 outputs=200", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table linear_cases = {"linear", cases, samples, true};
