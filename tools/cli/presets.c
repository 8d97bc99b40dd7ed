#include "presets.h"

#include <stddef.h>

#define GDN "gated_delta qk_l2norm state_in state_out key_dim=128 value_dim=128 "
#define QWEN GDN "bf16 key_heads=16 heads=32 "
#define CPU_GDN GDN "f32 key_heads=16 heads=16 "

const bench_case bench_cases[] = {
    {"gdn-prefill", QWEN "time=8192", false, false},
    {"gdn-batch", QWEN "batch=8 time=1024", false, false},
    {"gdn-long", GDN "bf16 time=32768 key_heads=2 heads=8", false, false},
    {"gdn-small", GDN "f16 batch=4 time=2048 key_heads=8 heads=8 key_dim=64 value_dim=64", false,
     false},
    {"gdn-decode-1", QWEN "time=1 shuffled", false, true},
    {"gdn-decode-64", QWEN "batch=64 time=1 shuffled", false, true},
    {"gdn-mixed", QWEN "packed=2048+63x1 shuffled", false, false},
    {"cpu-gdn", CPU_GDN "time=2048", true, false},
    {"cpu-gdn-decode", CPU_GDN "time=1 shuffled", true, true},
    {NULL, NULL, false, false},
};

const char *const selftest_cases[] = {
    GDN "packed=1+150+0+3+70 key_heads=2 heads=4 value_dim=96 shuffled",
    GDN "batch=2 time=67 key_heads=4 heads=4 key_dim=100 value_dim=60 transposed",
    GDN "batch=3 time=1 key_heads=2 heads=4 shuffled transposed",
    NULL,
};
