#include "cases.h"

/* Slow decay, head_dim unlike state_dim and four heads, or carries and transposes could hide. */
#define ALL "z D dt_bias dt_softplus "
#define SMALL ALL "heads=4 groups=2 head_dim=12 state_dim=20 "
#define NARROW ALL "heads=2 groups=1 head_dim=8 state_dim=16 "
#define SLIM ALL STATES "heads=1 groups=1 head_dim=2 state_dim=4 "
#define NEMOTRON "D=shared dt_bias dt_softplus heads=4 groups=2 head_dim=64 state_dim=128 "
/* The CPU's tasks take more heads than a vector has lanes. */
#define BROAD ALL STATES "packed=1+40+0+3 heads=106 groups=2 head_dim=6 state_dim=20 "

/* clang-format off */
static const test_case cases[] = {
    {"plain",           TINY, "heads=4 groups=2 head_dim=12 state_dim=20 batch=2 time=35", 0},
    {"two-chunks",      TINY, NARROW STATES "time=133 D=shared A=-0.1:0", 0},
    {"decode-vectors",  TINY, NARROW "batch=2 time=2 head_dim=16 state_dim=32 in_place", 0},
    {"decode-columns",  TINY, NARROW "batch=2 time=2 head_dim=32 in_place transposed", 0},
    {"recurrent",       TINY, NARROW STATES "packed=19+0+2 algorithm=recurrent", 0},
    {"chunked",         TINY, NARROW STATES "packed=1+0+18 algorithm=chunked transposed", 0},
    {"sizes-of-one",    TINY, "f32 " ALL STATES "time=21 heads=1 groups=1 head_dim=1 state_dim=1", 0},
    {"odd-sizes",       TINY, ALL STATES "packed=21+2 heads=3 groups=1 head_dim=19 state_dim=7", 0},
    {"other-types",     TINY, NARROW "packed=20+1+0 out=f32 dt=bf16 A=f16 D=bf16 dt_bias=f16 state_in=f16 "
                              "state_out=bf16 seq_offsets=i64", 0},
    {"clamp",           TINY, NARROW STATES "packed=20+2 dt_min=0.4 dt_max=0.9 A=-1:0", 0},
    {"strong-decay",    TINY, NARROW STATES "packed=40+2 A=-60:-20", 0},
    /* Half of these steps are clamped to 0, and then even this rate decays nothing. */
    {"total-decay",     TINY, NARROW STATES "packed=20+2 A=-inf:-inf dt_softplus=0 dt_bias=none", 0},
    {"softplus-high",   TINY, "bf16 " NARROW STATES "packed=20+2 dt=15:100 x=-0.1:0.1", 0},
    {"softplus-low",    TINY, "f32 " NARROW "packed=20+2 dt=-30:-12 D=none state_out", 0},
    {"wide-gate",       TINY, "f32 " NARROW "packed=20+2 z=-100:100", 0},
    {"invariant",       TINY, NARROW STATES "packed=69+3+0+30 algorithm=invariant z", 0},
    {"snapshots-16",    TINY, "bf16 " NARROW SNAPSHOTS "state=bf16", 0},
    SEQUENCE_CASES(NARROW),

    {"nemotron",        FULL, NEMOTRON STATES "batch=2 time=200", 0},
    {"nemotron-real",   FULL, NEMOTRON STATES "time=200 A=-16:-1 dt_bias=-7:-2 D=none z", 0},
    {"nemotron-pool",   FULL, NEMOTRON RAGGED "shuffled z", 0},
    {"pool-by-columns", FULL, NEMOTRON RAGGED "shuffled transposed", 0},
    {"bf16-pool",       FULL, NEMOTRON RAGGED "shuffled state=bf16", 0},
    {"f16-pool",        FULL, NEMOTRON RAGGED "shuffled state=f16 transposed out=f32", 0},
    {"long-recurrent",  FULL, NEMOTRON RAGGED "shuffled algorithm=recurrent", 0},
    /* C . B passes f16's range, though no step or state does. */
    {"large-overlaps",  FULL, "f16 " NEMOTRON "time=70 B=20:30 C=20:30 dt=-8:-7 D=none state_out", 0},
    /* Inputs and results fit f16, but what lies between them does not. */
    {"large-state",     FULL, "f16 " NEMOTRON "packed=900+3 shuffled heads=2 x=0:30 B=0:30 C=-0.002:0.002 "
                              "A=-0.002:-0.001", 0},
    {"large-weights",   FULL, "f16 " NEMOTRON STATES "time=70 B=20:30 C=20:30 x=-0.001:0.001 grad.x=f32 "
                              "grad.out=-0.01:0.01", 0},
    {"small-steps",     FULL, "f16 " NEMOTRON "time=200 dt=-16:-14 C=-900:900 D=none state_out grad.x=f32 "
                              "grad.B=f32 grad.C=f32", 0},
    {"small-gradients", FULL, "f16 " NEMOTRON "packed=130+2+70 state_in z grad.out=-2e-6:2e-6 grad.x=f32 "
                              "grad.B=f32 grad.C=f32 grad.z=f32", 0},
    {"large-gradients", FULL, "f16 " NEMOTRON "time=200 grad.out=-6e4:6e4 grad.x=f32 grad.B=f32 grad.C=f32", 0},
    {"closed-gate",     PATHS, "f16 " NEMOTRON "time=200 x=0:300 B=0:3 C=0:3 z=-17:-15 grad.x=f32 grad.B=f32 "
                              "grad.C=f32", 0},
    {"wide-gradients",  FULL, "f16 " NEMOTRON "time=200 out=f32 grad.out=-1e6:1e6 x=-0.01:0.01 "
                              "B=-0.003:0.003 C=-0.003:0.003 D=none", 0},
    {"nemotron-drafts", FULL, NEMOTRON "batch=5 time=4 drafts=4 z", 0},
    {"drafts-by-rows",  FULL, NEMOTRON "packed=4+2+4 drafts=4 transposed", 0},
    {"drafts-256",      FULL, NEMOTRON "batch=2 time=3 drafts=3 state_dim=256", 0},
    {"drafts-256-rows", FULL, NEMOTRON "batch=2 time=3 drafts=3 state_dim=256 transposed", 0},
    {"nemotron-snapshots", FULL, NEMOTRON SNAPSHOTS, 0},
    {"nemotron-invariant", FULL, NEMOTRON STATES "packed=1+133+0+700+64 algorithm=invariant", 0},
    {"wide-decode",     WIDE, "bf16 " NEMOTRON "batch=40 time=2 heads=80 shuffled state=bf16", 0},
    {"wide-decode-packed", WIDE, "bf16 " NEMOTRON "packed=50x1+30x0+20+3 heads=40 head_dim=68 state_dim=100 shuffled state=bf16", 0},
    {"wide-verify",     WIDE, "bf16 " NEMOTRON "batch=40 time=3 heads=80 D shuffled transposed", 0},
    {"wide-ragged",     WIDE, "bf16 " NEMOTRON STATES "packed=20x70+9x1+0+500 heads=16 head_dim=100", 0},
    {"wide-snapshots", WIDE, "bf16 " NEMOTRON WIDE_SNAPSHOTS "groups=2 heads=140", 0},
    {"every-length",    PATHS, SMALL STATES "packed=7+8+11+12+15+16+17+31+33+47+49+63+64+65+127+128+129", 0},
    {"no-gate",         PATHS, SMALL STATES "packed=70+0+130 z=none head_dim=40", 0},
    {"one-group",       PATHS, ALL STATES RAGGED "heads=21 groups=1 head_dim=40 state_dim=64", 0},
    {"own-groups",      FULL, ALL STATES RAGGED "heads=5 groups=5 head_dim=100 state_dim=100 transposed", 0},
    {"head-odd",        FULL, ALL STATES RAGGED "heads=3 groups=1 head_dim=131 state_dim=67", 0},
    {"ungated-odd",     FULL, "bf16 " ALL STATES RAGGED "z=none heads=3 groups=1 head_dim=131 state_dim=67", 0},
    {"ungated-long",    FULL, "bf16 " NEMOTRON "packed=2500+5+700 shuffled head_dim=72 A=-0.01:-0.004", 0},
    {"head-512",        FULL, ALL STATES "packed=2+70 heads=2 groups=1 head_dim=512 state_dim=16", 0},
    {"state-256",       FULL, ALL STATES RAGGED "heads=4 groups=2 head_dim=80 state_dim=256", 0},
    {"steps-256",       FULL, SMALL STATES "batch=2 time=2 state_dim=256 transposed", 0},
    {"steps-odd-256",   FULL, SMALL STATES "batch=2 time=2 state_dim=131", 0},
    {"state-512",       FULL, ALL STATES "packed=2+70 heads=2 groups=1 head_dim=40 state_dim=512", 0},
    {"long",            FULL, NEMOTRON "packed=1500+5+700 shuffled z head_dim=72 A=-0.01:-0.004", 0},
    {"long-one-head",   PATHS, "f32 " NARROW "packed=3+700+1+290 heads=1 A=-0.01:-0.004 shuffled", 0},
    {"long-no-gate",    PATHS, "bf16 " NEMOTRON STATES "packed=1900+0+70 heads=2 groups=1 head_dim=100 D "
                              "A=-0.01:-0.004", 0},
    {"long-64",         FULL, SMALL STATES "batch=2 time=1100 heads=2 A=-0.01:-0.004 transposed", 0},
    {"long-broad-64",   FULL, SMALL "time=4000 heads=1 groups=1 head_dim=64 A=-0.01:-0.004 state_out", 0},
    {"long-broad-256",  FULL, SMALL "time=1400 heads=1 groups=1 head_dim=64 state_dim=200 A=-0.01:-0.004", 0},
    {"long-256",        FULL, SMALL "time=1400 heads=1 groups=1 state_dim=200 A=-0.01:-0.004 state_out", 0},
    /* A memory of 1024 steps, for which the contract gives four times the bound. */
    {"slow",            FULL, "f32 " SMALL STATES "time=1024 A=-0.0001:0", 4},
    {"few-prompts",     PATHS, NARROW FEW_PROMPTS(40, 8, 70), 0},
    /* More tokens than OpenCL takes in one launch. */
    {"two-windows",     PATHS, "f32 " NARROW STATES "heads=1 packed=65500+70+3 A=-0.1:-0.01", 0},
    {"many-sequences",  FULL, NARROW "packed=300x1+200x13+100x0+70 shuffled", 0},

    /* Enough heads that each of a GPU's blocks takes several. */
    {"wide-128",        WIDE, "bf16 " NEMOTRON "packed=20x70+9x1+200 heads=16 z shuffled", 0},
    {"wide-split",      WIDE, "f16 " NEMOTRON STATES "time=6000 heads=8 A=-0.01:-0.001", 0},
    {"broad",           HUGE, BROAD, 0},
    /* More tokens than OpenCL takes in one launch, and more sequences than a CUDA grid's axis. */
    {"windows",         HUGE, "f32 " NARROW "packed=65530+20+65522+0+3+70000 shuffled A=-0.1:-0.01", 0},
    {"windows-few",     HUGE, "f32 " NARROW FEW_PROMPTS(64920, 20, 66000) "A=-0.1:-0.01", 0},
    {"windows-batch",   HUGE, "bf16 " NARROW STATES "batch=3 time=50001 A=-0.1:-0.01", 0},
    {"grid",            HUGE, "f32 " NARROW STATES "heads=1 batch=66000 time=1", 0},
    {"longest",         VAST, "bf16 " SLIM "time=4200000 A=-0.1:-0.01", 0},
    {"longest",         VAST, "f32 " SLIM "packed=4200000 A=-0.1:-0.01", 0},
    {"most-prompts",    VAST, "bf16 " SLIM MOST_PROMPTS, 0},
    {"most-prompts",    VAST, "f32 " SLIM "batch=66000 time=13", 0},
    {"most-heads",      VAST, "f16 " SLIM "packed=13+1 groups=66000 heads=66000", 0},
    {"most-heads",      VAST, "f32 " SLIM "packed=13+1 heads=66000", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, NARROW STATES "packed=2+18+1 state_dim=12 A=-0.5:0", 0},
    {"model",           FULL, NEMOTRON STATES "packed=3+140+1+0+70 head_dim=80 z", 0},
    {"ungated",         FULL, "bf16 " NEMOTRON STATES "packed=3+140+1+0+70 head_dim=80", 0},
    {"broad",           HUGE, "f32 " BROAD, 0},
    /* Together these sequences take CUDA's kernel for large batches, but alone they do not. */
    {"crowded",         WIDE, "bf16 " NEMOTRON STATES "packed=3+20+1+0+7 heads=400", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table ssd_cases = {"ssd", cases, samples, false};
