#include "cases.h"

#define ALL "z D dt_bias dt_softplus "
#define SMALL ALL "channels=6 groups=2 state_dim=3 "
#define SLIM ALL STATES "channels=2 groups=1 state_dim=2 "
#define MAMBA ALL "channels=72 groups=1 state_dim=16 "
#define VMAMBA "D dt_bias dt_softplus channels=160 groups=4 time-fastest "
/* The CPU's tasks take several slices of channels. */
#define BROAD ALL STATES "packed=1+40+0+3 channels=1410 groups=2 state_dim=6 "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, "batch=2 time=35 channels=6 groups=2 state_dim=3 dt=0:1", 0},
    {"time-fastest",    TINY, SMALL STATES "batch=2 time=40 time-fastest", 0},
    {"dt-by-time",      TINY, SMALL STATES "packed=19+0+2 dt=time-fastest transposed", 0},
    {"sizes-of-one",    TINY, "f32 " ALL STATES "time=21 channels=1 groups=1 state_dim=1", 0},
    {"own-groups",      TINY, SMALL STATES "time=18 groups=6", 0},
    {"two-slabs",       TINY, "f32 " SMALL STATES "packed=18+1 channels=35 groups=1 state_dim=19", 0},
    {"split",           TINY, "bf16 " SMALL STATES "packed=2+200 groups=1 state_dim=2", 0},
    {"other-types",     TINY, SMALL "packed=20+1 out=f32 A=bf16 D=f16 dt_bias=bf16 state_in=f16 "
                             "state_out=bf16 grad.x=f32 grad.z=bf16 grad.B=f16 seq_offsets=i64", 0},
    {"narrow-grad",     TINY, SMALL "time=20 grad.out=bf16 grad.dt=f32", 0},
    {"strong-decay",    TINY, SMALL STATES "packed=40+2 A=-60:0", 0},
    {"total-decay",     TINY, SMALL STATES "packed=20+2 A=-inf:-inf", 0},
    {"softplus-high",   TINY, SMALL STATES "time=20 dt=15:100 x=-0.1:0.1", 0},
    {"softplus-low",    TINY, "f32 " SMALL "time=20 dt=-30:-12 D=none state_out", 0},
    {"wide-gate",       TINY, SMALL "time=20 z=-100:100", 0},
    {"no-state-in",     TINY, SMALL "batch=2 time=3 grad.state_in grad.state_out", 0},
    SEQUENCE_CASES(SMALL),

    {"mamba",           FULL, MAMBA STATES "batch=2 time=200 time-fastest A=-16:0 dt_bias=-7:-2", 0},
    {"mamba-mixed",     PATHS, MAMBA STATES "batch=2 time=96 channels=64 dt=time-fastest", 0},
    {"mamba-pool",      FULL, MAMBA RAGGED "shuffled", 0},
    {"mamba-bf16-pool", FULL, MAMBA RAGGED "shuffled state=bf16 transposed time-fastest", 0},
    {"mamba-decode",    FULL, MAMBA "batch=9 time=1 shuffled", 0},
    {"mamba-drafts",    FULL, MAMBA "batch=9 time=3 shuffled state=f16 out=f32 groups=2", 0},
    {"decode-128",      FULL, MAMBA "packed=3x1+0+0+3 shuffled state_dim=128 groups=3", 0},
    {"decode-training", FULL, MAMBA STATES "packed=40x0+35+1", 0},
    {"decode-wide",     PATHS, MAMBA STATES "batch=3 time=1 state_dim=131", 0},
    {"vmamba-1",        FULL, VMAMBA "batch=2 time=196 state_dim=1 out=f32", 0},
    {"vmamba-49",       FULL, VMAMBA "batch=3 time=49 state_dim=1 out=f32", 0},
    {"vmamba-784",      FULL, VMAMBA "batch=2 time=784 state_dim=1 out=f32 A=-1:0", 0},
    {"vmamba-512",      FULL, VMAMBA STATES "batch=2 time=512 state_dim=1 channels=36 A=-1:0", 0},
    {"vmamba-pool",     FULL, VMAMBA "batch=3 time=98 state_dim=1 shuffled state=bf16", 0},
    {"vmamba-mixed",    FULL, STATES "batch=2 time=33 channels=70 groups=2 state_dim=1 dt=0:1 "
                              "x=time-fastest dt=time-fastest grad.out=bf16", 0},
    {"one-state",       FULL, ALL STATES RAGGED "channels=128 groups=2 state_dim=1", 0},
    {"vmamba-8",        FULL, VMAMBA STATES "batch=2 time=98 state_dim=8", 0},
    {"every-length",    PATHS, SMALL STATES "packed=7+8+9+15+16+17+31+32+33+63+64+65+127+128+129", 0},
    {"state-64",        PATHS, ALL STATES RAGGED "channels=40 groups=1 state_dim=64 A=-1:0", 0},
    {"state-1024",      FULL, ALL STATES "packed=2+230 channels=5 groups=1 state_dim=1024", 0},
    {"long",            PATHS, MAMBA STATES "packed=1500+5+0+700 A=-0.1:-0.01", 0},
    {"long-odd-rows",   FULL, MAMBA STATES "batch=2 time=701 state_dim=19 time-fastest A=-0.1:-0.01", 0},
    {"skewed",          PATHS, VMAMBA STATES "packed=1+17+33+2+49+17+1+65+17+300 state_dim=3", 0},
    {"long-segments",   FULL, SMALL STATES "packed=5003+70 time-fastest A=-0.1:-0.01", 0},
    {"long-pool",       PATHS, MAMBA "packed=1500+5+700 shuffled A=-0.1:-0.01", 0},
    /* A memory of 1024 steps, for which the contract gives four times the bound. */
    {"slow",            FULL, "f32 " MAMBA STATES "batch=2 time=1024 A=-0.0001:0", 4},
    {"many-sequences",  FULL, SMALL STATES "packed=300x1+200x13+100x0+70", 0},

    /* Enough channels that no sequence is split, more tokens than OpenCL takes in one launch,
     * and more sequences than a CUDA grid's axis. */
    {"wide",            HUGE, "bf16 " MAMBA STATES "batch=5 time=210 channels=4096 state_dim=2", 0},
    {"windows",         HUGE, "f32 " SMALL STATES "packed=65530+20+0+70000 A=-0.1:-0.01", 0},
    /* Enough sequences that a warp of CUDA's decode kernel takes several. */
    {"wide-decode",     WIDE, "bf16 " MAMBA "batch=131 time=2 channels=2048 groups=4 shuffled", 0},
    {"wide-decode-packed", WIDE, "f16 " MAMBA "packed=200x1+90x0+5+1 channels=1500 groups=3 shuffled state=bf16", 0},
    {"grid",            HUGE, "f32 " SMALL STATES "batch=66000 time=1 groups=1", 0},
    {"broad",           HUGE, BROAD, 0},
    {"longest",         VAST, "f32 " SLIM "time=4200000 A=-0.1:-0.01", 0},
    {"most-prompts",    VAST, "bf16 " SLIM MOST_PROMPTS, 0},
    {"most-groups",     VAST, "f32 " SLIM "packed=13+1 channels=66000 groups=66000", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES "packed=2+18+1 A=-0.5:0", 0},
    {"model",           FULL, MAMBA STATES "packed=3+240+1+0+70 channels=80 groups=2", 0},
    {"broad",           HUGE, "f32 " BROAD, 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table selective_scan_cases = {"selective_scan", cases, samples, false};
