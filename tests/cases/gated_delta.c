#include "cases.h"

/* Slow decay, key_dim unlike value_dim and four heads, or carries and transposes could hide. */
#define SMALL "key_heads=2 heads=4 key_dim=20 value_dim=12 "
#define NARROW "key_heads=1 heads=2 key_dim=16 value_dim=8 "
#define SLIM STATES "key_heads=1 heads=1 key_dim=4 value_dim=2 "
#define QWEN "key_heads=2 heads=4 key_dim=128 value_dim=128 qk_l2norm "
#define RAW "dt=-6:-2 A_log=-3:0 dt_bias beta=-3:3 beta_max=1 "
#define KDA "keyed " RAW "qk_l2norm "
#define KIMI KDA "key_heads=2 heads=2 key_dim=128 value_dim=128 dt=bf16 "
#define ONLY_STATE_GRADIENT                                                                        \
    "grad.q=none grad.k=none grad.v=none grad.log_decay=none grad.beta=none "
/* The CPU's tasks take several heads, and part of one. */
#define BROAD STATES "packed=1+40+0+3 key_heads=7 heads=21 key_dim=24 value_dim=136 qk_l2norm "

/* clang-format off */
/* Keys that are alike, or beta above 1, in the two types whose chunks can be ill-conditioned. */
#define ALIKE(name, words) {name, FULL, "bf16 " STATES words, 0}, {name, FULL, "f16 " STATES words, 0}

static const test_case cases[] = {
    {"plain",           TINY, SMALL "batch=2 time=35", 0},
    {"two-chunks",      TINY, NARROW STATES "time=133 qk_l2norm k=2:5", 0},
    {"decode-l2norm",   TINY, SMALL "batch=3 time=1 qk_l2norm shuffled", 0},
    {"decode-vectors",  TINY, NARROW "batch=2 time=2 key_dim=32 value_dim=32 in_place", 0},
    {"decode-by-keys",  TINY, NARROW "batch=2 time=2 key_dim=32 value_dim=16 in_place transposed", 0},
    {"recurrent",       TINY, NARROW STATES "packed=19+0+2 algorithm=recurrent", 0},
    {"chunked",         TINY, NARROW STATES "packed=1+0+18 algorithm=chunked transposed", 0},
    {"sizes-of-one",    TINY, "f32 " STATES "time=21 key_heads=1 heads=1 key_dim=1 value_dim=1", 0},
    {"one-value",       TINY, STATES "time=21 key_heads=1 heads=1 key_dim=16 value_dim=1", 0},
    {"one-key",         TINY, "bf16 " STATES "time=21 key_heads=1 heads=1 key_dim=1 value_dim=16", 0},
    {"one-key-l2norm",  TINY, "f32 " STATES "time=21 key_heads=1 heads=1 key_dim=1 value_dim=5 qk_l2norm", 0},
    {"odd-sizes",       TINY, STATES "packed=21+2 key_heads=1 heads=3 key_dim=7 value_dim=19", 0},
    {"many-keys",       TINY, "f32 " STATES "time=21 key_heads=1 heads=1 key_dim=130 value_dim=3", 0},
    {"no-decay",        TINY, NARROW "time=20 log_decay=none scale=0.5 state_out", 0},
    {"narrow-gates",    TINY, NARROW "packed=20+1 log_decay=bf16 beta=f16 out=f32 seq_offsets=i64", 0},
    {"narrow-states",   TINY, NARROW "packed=20+1+0 state_in=f16 state_out=bf16", 0},
    {"strong-decay",    TINY, NARROW STATES "packed=40+2 log_decay=-60:0", 0},
    {"total-decay",     TINY, NARROW STATES "packed=20+2 log_decay=-inf:-inf", 0},
    {"zero-keys",       TINY, NARROW STATES "packed=20+2 k=0:0 qk_l2norm", 0},
    {"raw-gates",       TINY, NARROW STATES RAW "packed=20+1+3", 0},
    {"raw-floor",       TINY, "bf16 " NARROW STATES RAW "packed=20+2 decay_floor=-0.5 beta_max=2 dt=bf16", 0},
    {"raw-bare",        TINY, "f32 " NARROW STATES "packed=20+2 dt=-9:-3", 0},
    {"raw-extremes",    TINY, "f32 " NARROW STATES RAW "packed=20+2 dt=-200:200 beta=-100:100", 0},
    {"invariant",       TINY, NARROW STATES "packed=69+3+0+30 algorithm=invariant", 0},
    {"invariant-rows",  TINY, "bf16 " NARROW "batch=2 time=67 algorithm=invariant shuffled transposed", 0},
    {"snapshots-16",    TINY, "bf16 " NARROW SNAPSHOTS "state=bf16", 0},
    {"drafts-16",       TINY, "bf16 " NARROW MIXED_DRAFTS "state=f16 key_dim=7", 0},
    SEQUENCE_CASES(NARROW),
    {"kda",             TINY, NARROW STATES KDA "packed=83+1+0+17", 0},
    {"kda-given",       TINY, SMALL "keyed batch=2 time=35 log_decay=-0.1:0", 0},
    {"kda-floor",       TINY, "bf16 " NARROW STATES KDA "packed=20+2 decay_floor=-5 dt_bias=shared beta_max=2", 0},
    {"kda-odd-sizes",   TINY, "f32 " STATES KDA "packed=21+2 key_heads=1 heads=3 key_dim=7 value_dim=19", 0},
    {"kda-one-key",     TINY, "f32 " STATES KDA "time=21 key_heads=1 heads=1 key_dim=1 value_dim=5", 0},
    {"kda-extremes",    TINY, "f32 " NARROW STATES KDA "packed=20+2 dt=-200:200 beta=-100:100", 0},
    {"kda-total-decay", TINY, "bf16 " NARROW STATES "keyed packed=20+2 log_decay=-inf:-inf", 0},
    {"kda-decode",      TINY, SMALL KDA "batch=3 time=1 shuffled", 0},
    {"kda-by-keys",     TINY, NARROW KDA "batch=2 time=2 in_place transposed", 0},
    {"kda-drafts",      TINY, NARROW KDA MIXED_DRAFTS, 0},
    {"kda-drafts-keys", TINY, NARROW KDA "packed=3+1+0+2 drafts=3 transposed", 0},
    {"kda-drafts-odd",  TINY, NARROW KDA MIXED_DRAFTS "key_dim=7", 0},
    {"kda-snapshots",   TINY, "bf16 " NARROW KDA SNAPSHOTS, 0},
    {"kda-invariant",   TINY, "bf16 " NARROW STATES KDA "packed=69+3+0+30 algorithm=invariant", 0},
    {"kda-recurrent",   TINY, "f16 " NARROW STATES KDA "packed=19+0+2 algorithm=recurrent", 0},
    {"kda-outside",     TINY, "bf16 " SMALL STATES KDA "time=30 seq_offsets=3,5,22 dt=time-fastest", 0},
    {"kda-alike",       PATHS, "bf16 " NARROW STATES "keyed packed=150+3 qk_l2norm k=cosine:0.99 beta=0:2", 0},

    {"qwen",            FULL, QWEN STATES "batch=2 time=200", 0},
    {"qwen-short",      FULL, QWEN STATES "batch=3 time=50", 0},
    {"qwen-pool",       FULL, QWEN RAGGED "shuffled", 0},
    {"qwen-by-keys",    FULL, QWEN RAGGED "shuffled transposed", 0},
    {"qwen-bf16-pool",  FULL, QWEN RAGGED "shuffled state=bf16", 0},
    {"qwen-f16-pool",   FULL, QWEN RAGGED "shuffled state=f16 transposed out=f32", 0},
    {"qwen-recurrent",  FULL, QWEN RAGGED "shuffled algorithm=recurrent", 0},
    {"qwen-raw",        FULL, QWEN STATES RAW "batch=2 time=200", 0},
    {"qwen-raw-packed", FULL, QWEN STATES RAW RAGGED "dt=bf16 beta=bf16", 0},
    {"qwen-drafts",     FULL, QWEN RAW "batch=5 time=4 drafts=4", 0},
    {"drafts-by-keys",  FULL, QWEN "packed=4+2+4 drafts=4 transposed", 0},
    {"qwen-snapshots", FULL, QWEN SNAPSHOTS "transposed", 0},
    {"qwen-invariant",  FULL, QWEN STATES "packed=1+133+0+700+64 algorithm=invariant", 0},
    {"snapshots-256",   FULL, "bf16 " QWEN SNAPSHOTS "key_dim=256", 0},
    {"every-length",    PATHS, SMALL STATES "packed=7+8+11+12+15+16+17+31+33+63+64+65+127+128+129", 0},
    {"head-60",         FULL, STATES RAGGED "key_heads=4 heads=4 key_dim=60 value_dim=100", 0},
    {"head-100",        FULL, STATES RAGGED "key_heads=2 heads=6 key_dim=100 value_dim=60 transposed", 0},
    {"head-odd",        FULL, STATES RAGGED "key_heads=1 heads=5 key_dim=67 value_dim=131", 0},
    {"head-256",        FULL, STATES RAGGED "key_heads=1 heads=4 key_dim=256 value_dim=80 qk_l2norm", 0},
    {"head-512",        FULL, STATES "packed=2+70 key_heads=1 heads=2 key_dim=512 value_dim=40", 0},
    {"value-512",       FULL, STATES "packed=2+70 key_heads=1 heads=2 key_dim=64 value_dim=512", 0},
    {"other-gradients", PATHS, SMALL STATES "packed=70+2 grad.out=f32 grad.q=f16 grad.k=bf16 grad.v=f32 "
                              "grad.beta=bf16", 0},
    {"beta-to-two",     FULL, SMALL STATES "time=200 beta=0:2", 0},
    {"alike",           PATHS, NARROW STATES "packed=150+3 qk_l2norm k=cosine:0.99 beta=0:2 log_decay=-0.1:0", 0},
    ALIKE("alike-0.5",      QWEN "time=300 k=cosine:0.5 beta=0.9:1"),
    ALIKE("alike-0.9",      QWEN "time=300 k=cosine:0.9 beta=0.99:0.99"),
    ALIKE("alike-0.99",     QWEN "time=700 heads=2 k=cosine:0.99 beta=0.99:0.99 log_decay=-0.01:-0.01"),
    ALIKE("alike-0.999",    QWEN "packed=600+3+90 heads=2 k=cosine:0.999 beta=0.99:0.99 log_decay=0:0"),
    ALIKE("alike-1",        QWEN "batch=2 time=300 k=cosine:1 beta=0:1 key_dim=64 value_dim=64"),
    ALIKE("reflect-0",      QWEN "time=1100 heads=2 beta=1.9:2 key_dim=64 value_dim=40"),
    ALIKE("reflect-0.9",    QWEN "time=700 heads=2 k=cosine:0.9 beta=1.95:1.95 log_decay=0:0"),
    ALIKE("reflect-0.999",  QWEN "time=2048 key_heads=1 heads=1 k=cosine:0.999 beta=1.99:1.99 log_decay=0:0"),
    ALIKE("reflect-1",      QWEN "packed=2048+70 key_heads=1 heads=1 k=cosine:1 beta=1.97:1.97 log_decay=0:0"),
    ALIKE("reflect-256",    QWEN "time=1400 key_heads=1 heads=2 key_dim=256 value_dim=72 k=cosine:0.99 beta=0:2"),
    /* Inputs and results fit f16, but what lies between them does not. */
    {"large-keys",      FULL, "f16 " QWEN STATES "time=200 k=9000:12000 v=-0.01:0.01 state_in=none "
                              "grad.k=f32", 0},
    {"small-keys",      FULL, "f16 " QWEN STATES "time=200 k=0.002:0.003 v=-900:900 grad.k=f32", 0},
    {"large-state",     FULL, "f16 " QWEN "packed=130+2+70 shuffled state_in=-2e5:2e5 scale=0.001", 0},
    {"small-beta",      FULL, "f16 " QWEN "time=200 state_out beta=0:1e-6 scale=1000 out=f32 grad.q=f32 "
                              "grad.k=f32 grad.v=f32", 0},
    {"small-gradients", FULL, "f16 " QWEN "packed=130+2+70 state_in grad.out=-2e-6:2e-6 grad.q=f32 "
                              "grad.k=f32 grad.v=f32", 0},
    {"large-gradients", FULL, "f16 " QWEN "time=200 grad.out=-6e4:6e4 v=-30:30 scale=1 grad.q=f32 "
                              "grad.k=f32 grad.v=f32", 0},
    {"wide-gradients",  PATHS, "f16 " QWEN "time=200 out=f32 grad.out=-1e6:1e6 scale=1e-4 q=50:60 k=50:60", 0},
    {"kimi",            FULL, KIMI STATES "batch=2 time=200", 0},
    {"kimi-pool",       FULL, KIMI RAGGED "shuffled transposed", 0},
    {"kimi-drafts",     FULL, KIMI "batch=5 time=4 drafts=4", 0},
    {"kimi-fast-decay", FULL, KIMI STATES "time=200 dt=-3:6 A_log=-1:3", 0},
    {"kimi-head-100",   FULL, KIMI STATES RAGGED "heads=6 key_dim=100 value_dim=60", 0},
    {"kimi-f32-results", FULL, "bf16 " KIMI STATES "packed=150+3 value_dim=72 out=f32 grad.v=f32", 0},
    {"kimi-head-256",   FULL, KIMI STATES "packed=2+70 key_dim=256 value_dim=80", 0},
    {"kimi-head-512",   FULL, KIMI STATES "packed=2+70 key_dim=500 value_dim=40", 0},
    {"kimi-large",      FULL, "f16 " QWEN STATES "keyed time=200 k=9000:12000 state_in=-2e5:2e5 scale=0.001 "
                              "grad.k=f32 grad.q=f32", 0},
    ALIKE("kimi-0.9",       QWEN "keyed time=300 k=cosine:0.9 beta=0.99:0.99"),
    {"kimi-0.999",      FULL, "bf16 " STATES QWEN "keyed packed=600+3+90 heads=2 k=cosine:0.999 beta=0.99:0.99", 0},
    {"kimi-reflect-0",  FULL, "bf16 " STATES QWEN "keyed time=1100 heads=2 beta=1.9:2 key_dim=64 value_dim=40", 0},
    {"kimi-reflect-1",  FULL, "bf16 " STATES QWEN "keyed packed=2048+70 key_heads=1 heads=1 k=cosine:1 "
                              "beta=1.97:1.97 log_decay=0:0", 0},
    {"sudden-decay",    FULL, QWEN STATES "time=200 log_decay=-8:0", 0},
    {"long",            FULL, QWEN "packed=1500+5+700 shuffled beta=0:0.1 value_dim=72", 0},
    {"long-narrow",     FULL, "f16 " STATES "batch=2 time=900 key_heads=1 heads=1 key_dim=72 value_dim=40 "
                              "beta=0:0.1", 0},
    {"long-unaligned",  PATHS, "bf16 " STATES "packed=900+330 key_heads=1 heads=2 key_dim=100 "
                              "value_dim=100 beta=0:0.1", 0},
    {"long-odd",        FULL, "f16 " STATES "time=700 key_heads=2 heads=2 key_dim=67 value_dim=36 "
                              "beta=0:0.1", 0},
    {"long-broad",      FULL, "bf16 " STATES "packed=1100+30 key_heads=1 heads=1 key_dim=128 "
                              "value_dim=190 beta=0:0.1 out=f32 grad.v=f32", 0},
    {"long-one-head",   PATHS, "f32 " STATES "packed=3+700+1+290 key_heads=1 heads=1 key_dim=20 value_dim=12 "
                              "beta=0:0.1 transposed", 0},
    {"long-split-back", FULL, "f16 " QWEN STATES "time=2000 key_heads=1 heads=1 beta=0:0.1", 0},
    {"long-64",         FULL, STATES "batch=2 time=1100 key_heads=2 heads=2 key_dim=64 value_dim=48 "
                              "beta=0:0.1", 0},
    {"long-256",        FULL, STATES "time=1400 key_heads=1 heads=1 key_dim=200 value_dim=24 "
                              "beta=0:0.1 transposed", 0},
    {"long-60",         FULL, "bf16 " STATES "packed=700+200 key_heads=1 heads=1 key_dim=60 value_dim=60 "
                              "beta=0:0.1", 0},
    {"long-132",        FULL, "f16 " STATES "packed=700+200 key_heads=1 heads=1 key_dim=132 value_dim=68 "
                              "beta=0:0.1", 0},
    {"long-state-gradient", FULL, "bf16 " QWEN STATES ONLY_STATE_GRADIENT "batch=3 time=1100 beta=0:0.1 "
                              "key_dim=100 value_dim=72", 0},
    {"long-state-gradient-64", FULL, "bf16 " SMALL STATES ONLY_STATE_GRADIENT "time=700 beta=0:0.1 transposed", 0},
    /* As many sequences as CUDA takes in one launch, and one more. */
    {"short-prompts",   FULL, "bf16 " QWEN STATES "packed=70+14x2+0+130+13x13+65 heads=2", 0},
    {"short-prompts-more", FULL, "bf16 " QWEN STATES "packed=70+15x2+0+130+13x13+65 heads=2", 0},
    {"few-prompts",     PATHS, NARROW FEW_PROMPTS(40, 8, 70), 0},
    /* More tokens than OpenCL takes in one launch. */
    {"two-windows",     PATHS, "f32 " NARROW STATES "heads=1 packed=65500+70+3", 0},
    {"many-sequences",  FULL, NARROW "packed=300x1+200x13+100x0+70 shuffled", 0},

    /* Enough heads that a GPU takes its widest blocks, and each block several of them. */
    {"wide-128",        WIDE, "bf16 " QWEN "packed=20x70+9x1+200 key_heads=8 heads=16 shuffled", 0},
    {"wide-rows",       WIDE, "f16 " QWEN STATES "batch=32 time=260 heads=8 key_dim=96 value_dim=104", 0},
    {"wide-unaligned",  WIDE, "bf16 " STATES "batch=60 time=200 key_heads=2 heads=4 key_dim=100 "
                              "value_dim=100 log_decay=bf16", 0},
    {"wide-ragged",     WIDE, "bf16 " QWEN STATES "packed=30x70+1+0+90 value_dim=150 out=f32", 0},
    {"wide-64",         WIDE, "f16 " STATES "batch=40 time=70 key_heads=8 heads=8 key_dim=64 "
                              "value_dim=64 transposed", 0},
    {"wide-256",        WIDE, "bf16 " STATES "batch=10 time=130 key_heads=4 heads=8 key_dim=256 "
                              "value_dim=100", 0},
    {"wide-256-whole",  WIDE, "f16 " QWEN STATES "batch=17 time=200 heads=8 key_dim=256", 0},
    {"wide-60",         WIDE, "bf16 " STATES "batch=60 time=260 key_heads=2 heads=4 key_dim=60 "
                              "value_dim=60", 0},
    {"wide-60-broad",   WIDE, "f16 " STATES "batch=60 time=200 key_heads=2 heads=4 key_dim=60 "
                              "value_dim=124", 0},
    {"wide-64-packed",  WIDE, "bf16 " QWEN STATES "packed=30x70+1+0+200 key_dim=64", 0},
    {"wide-split",      WIDE, "bf16 " QWEN STATES "time=6000 key_heads=2 heads=8 beta=0:0.1", 0},
    {"wide-alike",      WIDE, "bf16 " QWEN STATES "batch=17 time=200 heads=8 k=cosine:0.99 beta=0:2", 0},
    {"wide-alike-64",   WIDE, "f16 " QWEN STATES "batch=40 time=130 key_dim=64 value_dim=64 k=cosine:1", 0},
    {"wide-alike-ragged", WIDE, "bf16 " QWEN STATES "packed=35x70+1+200 k=cosine:0.999 beta=1:2", 0},
    /* Enough groups that Hopper fuses the backward state pass with the gradients. */
    {"wide-fused",      WIDE, "bf16 " QWEN STATES "batch=44 time=130 key_heads=3 heads=9 key_dim=100 "
                              "log_decay=-4:0 grad.q=f32", 0},
    {"wide-fused-packed", WIDE, "bf16 " QWEN STATES RAW "packed=190+1+0+130+5+192+150+129+70 key_heads=22 heads=44", 0},
    {"wide-fused-alone", WIDE, "bf16 " STATES "packed=88x70 key_heads=3 heads=3 key_dim=128 value_dim=128 "
                              "beta=0:0.1 grad.v=none", 0},
    {"wide-fused-alike", WIDE, "bf16 " QWEN STATES "batch=60 time=130 k=cosine:0.99 beta=0:2", 0},
    /* As many groups, but one long sequence keeps them from filling the device. */
    {"wide-fused-not",  WIDE, "bf16 " QWEN STATES "packed=500+60x2 key_heads=4 heads=4", 0},
    {"wide-decode",     WIDE, "bf16 " QWEN "batch=70 time=2 key_heads=8 heads=24 shuffled state=bf16 transposed", 0},
    {"wide-decode-packed", WIDE, "bf16 " QWEN "packed=90x1+30x0+20+3 heads=26 key_dim=72 value_dim=100 shuffled state=bf16", 0},
    {"wide-verify",     WIDE, "bf16 " QWEN "batch=40 time=11 heads=40 key_dim=64 value_dim=200 state=f16 shuffled", 0},
    {"wide-mixed",      WIDE, "bf16 " QWEN "packed=700+50x1+5 heads=32 shuffled", 0},
    {"wide-snapshots", WIDE, "bf16 " QWEN WIDE_SNAPSHOTS "key_heads=8 heads=72", 0},
    {"broad",           HUGE, BROAD, 0},
    /* More tokens than OpenCL takes in one launch, and more sequences than a CUDA grid's axis. */
    {"windows",         HUGE, "f32 " NARROW "packed=65530+20+65522+0+3+70000 shuffled", 0},
    {"windows-few",     HUGE, "f32 " NARROW FEW_PROMPTS(64920, 20, 66000), 0},
    {"windows-batch",   HUGE, "bf16 " NARROW STATES "batch=3 time=50001", 0},
    {"windows-steps",   HUGE, "f32 " NARROW STATES "heads=1 batch=2 time=40000 algorithm=recurrent", 0},
    {"kda-windows",     HUGE, "bf16 " NARROW STATES KDA "packed=65500+70+3", 0},
    {"grid",            HUGE, "f32 " NARROW STATES "heads=1 batch=66000 time=1", 0},
    {"longest",         VAST, "bf16 " SLIM "time=4200000 log_decay=-0.1:0", 0},
    {"longest",         VAST, "f32 " SLIM "packed=4200000 log_decay=-0.1:0", 0},
    {"most-prompts",    VAST, "bf16 " SLIM MOST_PROMPTS, 0},
    {"most-prompts",    VAST, "f32 " SLIM "batch=66000 time=13", 0},
    {"most-heads",      VAST, "f16 " SLIM "packed=13+1 key_heads=66000 heads=66000", 0},
    {"most-heads",      VAST, "f32 " SLIM "packed=13+1 heads=66000", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, NARROW STATES "packed=2+18+1 key_dim=12 qk_l2norm", 0},
    {"raw",             TINY, "f32 " NARROW STATES RAW "packed=2+18+1 key_dim=12", 0},
    {"kda",             TINY, NARROW STATES KDA "packed=2+18+1 key_dim=12", 0},
    {"kimi",            FULL, "bf16 " KIMI STATES "packed=3+140+1+0+70 value_dim=80", 0},
    {"model",           FULL, QWEN STATES "packed=3+140+1+0+70 value_dim=80", 0},
    /* Too many tokens for CUDA's single launch, which takes the sample above in bf16. */
    {"longer",          FULL, "bf16 " QWEN STATES "packed=3+500+1+0+70 value_dim=80", 0},
    {"broad",           HUGE, "f32 " BROAD, 0},
    /* Together these sequences take CUDA's kernel for large batches, but alone they do not. */
    {"crowded",         WIDE, "bf16 " QWEN STATES "packed=3+20+1+0+7 heads=200", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table gated_delta_cases = {"gated_delta", cases, samples, false};
