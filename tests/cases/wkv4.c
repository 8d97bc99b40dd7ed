#include "cases.h"

#define SMALL "channels=6 "
#define MODEL "channels=100 "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, SMALL "batch=2 time=35", 0},
    {"time-fastest",    TINY, STATES "channels=35 batch=2 time=24 time-fastest transposed", 0},
    {"one-channel",     TINY, "f32 " STATES "time=21 channels=1", 0},
    {"split",           TINY, "bf16 " SMALL STATES "packed=2+200", 0},
    {"other-types",     TINY, SMALL STATES "packed=20+1 out=f32 log_decay=bf16 bonus=f16 grad.k=f32 "
                             "grad.v=bf16 grad.state_in=f16 grad.state_out=bf16", 0},
    {"strong-decay",    TINY, SMALL STATES "packed=40+2 log_decay=-8:0", 0},
    {"total-decay",     TINY, SMALL STATES "packed=20+2 log_decay=-inf:-inf", 0},
    {"growth",          TINY, SMALL STATES "packed=40+2 log_decay=0:0.3", 0},
    {"wide-keys",       TINY, SMALL STATES "packed=40+2 k=-120:120 log_decay=-3:0", 0},
    {"no-state-in",     TINY, SMALL "batch=2 time=3 grad.state_in grad.state_out", 0},
    SEQUENCE_CASES(SMALL),

    {"rwkv",            FULL, MODEL STATES "batch=2 time=300 log_decay=-0.5:0 k=-6:6", 0},
    {"rwkv-pool",       FULL, MODEL RAGGED "shuffled", 0},
    {"every-length",    PATHS, SMALL STATES "packed=7+8+9+15+16+17+31+32+33+63+64+65+127+128+129", 0},
    {"long",            PATHS, MODEL STATES "packed=5000+5+0+700", 0},
    {"long-pool",       PATHS, MODEL "packed=1500+5+700 shuffled", 0},
    {"long-wide-keys",  FULL, "f32 " MODEL STATES "batch=2 time=2000 k=-90:90 log_decay=-0.2:0", 0},
    {"long-growth",     FULL, "f32 " MODEL STATES "time=1000 log_decay=0:0.01", 0},
    {"many-sequences",  FULL, SMALL STATES "packed=300x1+200x13+100x0+70", 0},
    {"bands",           FULL, STATES "channels=2200 packed=40+0+3", 0},

    /* Enough channels that no sequence is split, more tokens than OpenCL takes in one launch,
     * and more sequences than a CUDA grid's axis. */
    {"wide",            HUGE, "bf16 " STATES "batch=8 time=210 channels=4096", 0},
    {"windows",         HUGE, "f32 " SMALL STATES "packed=65530+20+0+70000 log_decay=-0.1:-0.01", 0},
    {"grid",            HUGE, "f32 " SMALL STATES "batch=66000 time=1", 0},
    {"longest",         VAST, "f32 " STATES "channels=2 time=4200000 log_decay=-0.1:-0.01", 0},
    {"most-prompts",    VAST, "bf16 " STATES "channels=2 " MOST_PROMPTS, 0},
    {"most-channels",   VAST, "f32 " STATES "channels=2200000 time=2", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES "packed=2+18+1 log_decay=-0.5:0", 0},
    {"model",           FULL, MODEL STATES "packed=3+240+1+0+70", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table wkv4_cases = {"wkv4", cases, samples, false};
