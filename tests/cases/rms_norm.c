#include "cases.h"

#define ALL "gate weight "
#define SMALL ALL "batch=2 time=5 groups=3 width=20 "

/* clang-format off */
static const test_case cases[] = {
    {"sigmoid",         TINY, SMALL "gate_sigmoid", 0},
    {"sigmoid-first",   TINY, SMALL "gate_sigmoid gate_first", 0},
    {"plain",           TINY, "batch=2 time=5 groups=3 width=20", 0},
    {"gate-last",       TINY, SMALL "weight=shared", 0},
    {"gate-first",      TINY, SMALL "gate_first", 0},
    {"no-gate-first",   TINY, "f32 " SMALL "gate=none gate_first", 0},
    {"odd-sizes",       TINY, SMALL "width=19", 0},
    {"sizes-of-one",    TINY, "f32 " ALL "time=1 groups=1 width=1", 0},
    {"time-fastest",    TINY, "bf16 " SMALL "time-fastest", 0},
    {"other-types",     TINY, "f16 " SMALL "out=f32 weight=bf16", 0},
    {"eps",             TINY, "f32 " SMALL "x=-0.001:0.001 eps=1e-6", 0},
    {"usual-eps",       TINY, "f32 " SMALL "x=-0.001:0.001", 0},
    {"zeros",           TINY, "f32 " SMALL "x=0:0", 0},
    /* Squares that pass f16's range. */
    {"large",           TINY, "f16 " SMALL "x=-60000:60000 gate=-100:100 gate_first", 0},
    {"no-tokens",       TINY, "f32 " SMALL "time=0", 0},
    {"no-batch",        TINY, "f32 " SMALL "batch=0", 0},

    {"qwen",            PATHS, ALL "batch=2 time=33 groups=4 width=128 weight=shared eps=1e-6", 0},
    {"nemotron",        FULL, ALL "time=33 groups=8 width=1024 gate_first", 0},
    {"width-515",       FULL, ALL "time=9 groups=2 width=515", 0},
    {"width-5120",      PATHS, ALL "time=9 groups=1 width=5120 gate_first", 0},
    {"width-8196",      PATHS, ALL "time=3 groups=2 width=8196", 0},
    {"width-70001",     FULL, ALL "time=2 groups=1 width=70001 gate_first", 0},

    /* More rows than a CUDA grid's second axis. */
    {"grid",            HUGE, "bf16 " ALL "batch=3 time=70000 groups=2 width=8", 0},
    {"longest",         VAST, "f32 " ALL "time=4200000 groups=1 width=4", 0},
    {"most-groups",     VAST, "f32 " ALL "time=3 groups=66000 width=4", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL "batch=1", 0},
    {"model",           FULL, ALL "time=20 groups=2 width=1040 gate_first weight=shared", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table rms_norm_cases = {"rms_norm", cases, samples, false};
