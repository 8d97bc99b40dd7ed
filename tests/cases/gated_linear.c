#include "cases.h"

#define SMALL "key_heads=2 heads=4 key_dim=20 value_dim=12 "
#define NARROW "key_heads=1 heads=2 key_dim=16 value_dim=8 "
#define LARGE "key_heads=2 heads=2 key_dim=128 value_dim=256 "
#define RAW "dt=-6:-2 A_log=-3:0 dt_bias "
#define GLA "keyed log_decay=-0.05:0 "
#define RWKV6 GLA "bonus "
#define RWKV7 "keyed a b dt=-6:-2 decay_floor=-0.6065 "
#define RWKV "key_heads=4 heads=4 key_dim=64 value_dim=64 scale=1 "

/* clang-format off */
static const test_case cases[] = {
    /* These take ssd's kernels. */
    {"by-head",         TINY, SMALL STATES "packed=70+1+0+17", 0},
    {"by-head-raw",     TINY, NARROW STATES RAW "packed=20+2 scale=-0.5", 0},
    {"by-head-floor",   TINY, "bf16 " NARROW RAW "batch=2 time=20 decay_floor=-0.5 dt=bf16", 0},
    {"no-decay",        TINY, "f32 " NARROW STATES "packed=20+2 log_decay=none", 0},
    {"by-head-total",   TINY, "bf16 " NARROW STATES "packed=20+2 log_decay=-inf:-inf", 0},
    {"by-head-drafts",  TINY, "bf16 " NARROW MIXED_DRAFTS, 0},
    {"by-head-snapshots", TINY, "bf16 " NARROW SNAPSHOTS, 0},

    {"gla",             TINY, SMALL STATES GLA "packed=83+1+0+17", 0},
    {"gla-raw",         TINY, "f32 " NARROW RAW "keyed batch=2 time=35", 0},
    {"gla-total-decay", TINY, "bf16 " NARROW STATES "keyed packed=20+2 log_decay=-inf:-inf", 0},
    {"rwkv6",           TINY, NARROW STATES RWKV6 "packed=40+1+2 transposed", 0},
    {"rwkv6-by-head",   TINY, "f32 " NARROW STATES RAW "bonus packed=20+2", 0},
    {"rwkv6-drafts",    TINY, NARROW RWKV6 "packed=3+1+0+2 drafts=3 transposed state=bf16", 0},
    {"rwkv7",           TINY, SMALL STATES RWKV7 "packed=83+1+0+17", 0},
    {"rwkv7-by-head",   TINY, "bf16 " NARROW STATES "a b packed=20+2", 0},
    {"rwkv7-no-decay",  TINY, "f32 " NARROW "a b time=20 log_decay=none", 0},
    {"rwkv7-odd-sizes", TINY, STATES RWKV7 "packed=21+2 key_heads=1 heads=3 key_dim=7 value_dim=19", 0},
    {"rwkv7-invariant", TINY, "bf16 " NARROW STATES RWKV7 "packed=69+3+0+30 algorithm=invariant", 0},
    {"rwkv7-recurrent", TINY, "bf16 " NARROW STATES RWKV7 "packed=19+0+2 algorithm=recurrent", 0},
    {"rwkv7-chunked",   TINY, "bf16 " NARROW STATES RWKV7 "packed=1+0+18 algorithm=chunked out=f32", 0},
    SEQUENCE_CASES(NARROW RWKV7),
    {"rwkv7-alike",     PATHS, "bf16 " NARROW STATES RWKV7 "packed=150+3 a=cosine:0.99 a=1:1 k=cosine:0.99", 0},

    {"lightning",       FULL, STATES "batch=2 time=200 key_heads=4 heads=4 key_dim=128 value_dim=128", 0},
    {"lightning-long",  FULL, "bf16 " STATES "packed=1500+5 key_heads=1 heads=1 key_dim=64 value_dim=64", 0},
    {"gla-model",       FULL, LARGE STATES GLA RAGGED, 0},
    {"gla-fast-decay",  FULL, LARGE STATES "keyed time=200 log_decay=-12:0 log_decay=bf16", 0},
    {"gla-256",         FULL, LARGE STATES GLA "packed=2+70 key_dim=256 value_dim=80", 0},
    {"rwkv6-model",     FULL, RWKV STATES RWKV6 RAGGED, 0},
    {"rwkv6-128",       FULL, "bf16 " RWKV STATES RWKV6 "packed=2+150 key_dim=128 value_dim=67", 0},
    {"rwkv7-model",     FULL, RWKV STATES RWKV7 "batch=2 time=200 dt=bf16", 0},
    {"rwkv7-pool",      FULL, RWKV RWKV7 RAGGED "shuffled transposed", 0},
    {"rwkv7-128",       FULL, RWKV STATES RWKV7 "packed=2+70 key_dim=100 value_dim=128", 0},
    {"rwkv7-512",       FULL, RWKV STATES RWKV7 "packed=2+70 heads=4 key_heads=1 key_dim=512 value_dim=40", 0},
    {"rwkv7-0.9",       FULL, "bf16 " RWKV STATES RWKV7 "time=700 a=cosine:0.9 a=1:1 b=0.9:1 k=cosine:0.9", 0},
    {"rwkv7-1",         FULL, "bf16 " RWKV STATES RWKV7 "time=700 a=cosine:1 a=1:1 k=cosine:1 dt=-9:-8", 0},
    {"other-gradients", FULL, SMALL STATES RWKV7 "packed=70+2 grad.out=f32 grad.q=f16 grad.k=bf16 grad.a=f32 "
                              "grad.b=bf16 grad.dt=f16", 0},
    {"many-sequences",  FULL, NARROW RWKV7 "packed=300x1+200x13+100x0+70 shuffled", 0},

    {"wide",            WIDE, "bf16 " RWKV STATES RWKV7 "batch=20 time=130 heads=16", 0},
    {"windows",         HUGE, "f32 " NARROW STATES RWKV6 "heads=1 packed=65500+70+3", 0},
    {NULL, TINY, NULL, 0},
};

static const test_case samples[] = {
    {"small",           TINY, SMALL STATES RWKV7 "packed=2+18+1 key_dim=12 decay_floor=-5 A_log=0:0.2 dt_bias", 0},
    {"bonus",           TINY, "f32 " NARROW STATES RWKV6 "packed=2+18+1 key_dim=12", 0},
    {"by-head",         TINY, "f32 " NARROW STATES RAW "packed=2+18+1 key_dim=12", 0},
    {"model",           FULL, "bf16 " RWKV STATES RWKV7 "packed=3+140+1+0+70", 0},
    {NULL, TINY, NULL, 0},
};
/* clang-format on */

const case_table gated_linear_cases = {"gated_linear", cases, samples, false};
