#include "cases.h"

#define SMALL "bias inputs=40 outputs=24 "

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
    {"longest",         VAST, "bf16 bias time=4200000 inputs=4 outputs=4", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL "time=29", 0},
    {"few",             FULL, "bias time=5 inputs=600 outputs=100", 0},
    {"model",           FULL, "bias time=70 inputs=300 outputs=200", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table linear_cases = {"linear", cases, samples, true};
