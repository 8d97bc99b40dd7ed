#include "presets.h"

#include <stddef.h>

#define GDN "gated_delta qk_l2norm state_in state_out key_dim=128 value_dim=128 "
#define QWEN GDN "bf16 key_heads=16 heads=32 "
#define CPU_GDN GDN "f32 key_heads=16 heads=16 "
#define KDA GDN "keyed dt=-8:-6 A_log=-1:0 dt_bias beta=-3:3 beta_max=1 "
#define KIMI KDA "bf16 dt=bf16 key_heads=32 heads=32 "
#define GATED_LINEAR "gated_linear state_in state_out "
#define RWKV7 GATED_LINEAR "keyed a b dt=-8:-6 decay_floor=-0.6065 scale=1 key_dim=64 value_dim=64 "
#define SCAN "selective_scan D dt_bias dt_softplus "
#define MAMBA SCAN "z groups=1 state_dim=16 "
#define VMAMBA SCAN "batch=128 groups=4 time-fastest "
#define SSD "ssd D=shared dt_bias dt_softplus state_out head_dim=64 state_dim=128 "
#define NEMOTRON SSD "bf16 heads=128 groups=8 "
#define CPU_SSD SSD "f32 heads=48 groups=1 "
#define CONV "causal_conv width=4 bias silu "
#define NORM "rms_norm gate weight gate_first "
#define LAYER "mamba2 conv_bias conv_state_out ssm_state_out width=4 head_dim=64 state_dim=128 "
#define NEMOTRON_LAYER LAYER "bf16 model_dim=4096 heads=128 groups=8 "
#define CPU_LAYER LAYER "f32 model_dim=1536 heads=48 groups=1 "
#define MIXER "gated_delta_mixer conv_state_in conv_state_out ssm_state_in ssm_state_out width=4 "
#define QWEN_MIXER                                                                                 \
    MIXER "bf16 key_heads=16 heads=32 key_dim=128 value_dim=128 conv_state_in=bf16 "               \
          "conv_state_out=bf16 "
#define ONE_SNAPSHOT "packed=8192 slots=2 in_place snapshot_slots=1 snapshot_tokens=5000"
#define RAGGED "packed=3001+17+1900+1+700+65+2508"
#define LINEAR_IN "linear bf16 inputs=4096 outputs=18560 "
#define FP8 "weight=f8_e4m3 weight_scale=bf16 scale_rows=128 scale_columns=128 "
#define INT8 "weight=i8 weight_scale scale_rows=1 "
#define LINEAR_OUT "linear bf16 inputs=8192 outputs=4096 "

const bench_case bench_cases[] = {
    {"gdn-prefill", QWEN "time=8192", false, false},
    {"gdn-batch", QWEN "batch=8 time=1024", false, false},
    {"gdn-long", GDN "bf16 time=32768 key_heads=2 heads=8", false, false},
    {"gdn-small", GDN "f16 batch=4 time=2048 key_heads=8 heads=8 key_dim=64 value_dim=64", false,
     false},
    {"gdn-ragged", QWEN RAGGED, false, false},
    {"gdn-packed-8x1024", QWEN "packed=8x1024", false, false},
    {"gdn-packed-32x256", QWEN "packed=32x256", false, false},
    {"gdn-128", QWEN "packed=128 shuffled", false, false},
    {"gdn-512", QWEN "packed=512 shuffled", false, false},
    {"gdn-tp8", QWEN "key_heads=2 heads=8 packed=4096", false, false},
    {"gdn-decode-1", QWEN "time=1 shuffled", false, true},
    {"gdn-decode-64", QWEN "batch=64 time=1 shuffled", false, true},
    {"gdn-decode-bf16", QWEN "batch=64 time=1 shuffled state=bf16 transposed", false, true},
    {"gdn-verify-8", QWEN "batch=64 time=8 shuffled", false, true},
    {"gdn-mixed", QWEN "packed=2048+63x1 shuffled", false, false},
    {"gdn-drafts-64", QWEN "batch=64 time=4 drafts=4", false, true},
    {"gdn-snapshot", QWEN ONE_SNAPSHOT, false, false},
    {"gdn-invariant", QWEN "time=8192 algorithm=invariant", false, false},
    {"kda-prefill", KIMI "time=8192", false, false},
    {"kda-decode-64", KIMI "batch=64 time=1 shuffled", false, true},
    {"gla",
     GATED_LINEAR
     "bf16 keyed dt=-8:-6 dt=bf16 time=8192 key_heads=16 heads=16 key_dim=128 value_dim=256",
     false, false},
    {"lightning", GATED_LINEAR "bf16 time=8192 key_heads=32 heads=32 key_dim=128 value_dim=128",
     false, false},
    {"rwkv7", RWKV7 "bf16 dt=bf16 batch=8 time=4096 key_heads=32 heads=32", false, false},
    {"mixer-decode-1", QWEN_MIXER "time=1 shuffled", false, true},
    {"mixer-decode-8", QWEN_MIXER "batch=8 time=1 shuffled", false, true},
    {"mixer-decode-64", QWEN_MIXER "batch=64 time=1 shuffled", false, true},
    {"ssd-prefill", NEMOTRON "time=8192", false, false},
    {"ssd-batch", SSD "bf16 batch=4 time=2048 heads=80 groups=1", false, false},
    {"ssd-ragged", NEMOTRON RAGGED, false, false},
    {"ssd-granite", SSD "bf16 time=4096 heads=48 groups=1", false, false},
    {"ssd-512", NEMOTRON "packed=512 shuffled", false, false},
    {"ssd-decode-1", NEMOTRON "time=1 shuffled", false, true},
    {"ssd-decode-64", NEMOTRON "batch=64 time=1 shuffled", false, true},
    {"ssd-decode-bf16", NEMOTRON "batch=64 time=1 shuffled state=bf16", false, true},
    {"ssd-drafts-64", NEMOTRON "batch=64 time=4 drafts=4", false, true},
    {"ssd-snapshot", NEMOTRON ONE_SNAPSHOT, false, false},
    {"ssd-invariant", NEMOTRON "time=8192 algorithm=invariant", false, false},
    {"scan-mamba", MAMBA "bf16 batch=8 time=2048 channels=4096 time-fastest", false, false},
    {"scan-long", MAMBA "bf16 time=8192 channels=1536 time-fastest", false, false},
    {"scan-decode-64", MAMBA "bf16 batch=64 time=1 channels=5120 shuffled", false, true},
    {"scan-vmamba-f32", VMAMBA "f32 time=3136 channels=384 state_dim=8", false, false},
    {"scan-vmamba", VMAMBA "bf16 out=f32 time=3136 channels=384 state_dim=1", false, false},
    {"scan-vmamba-short", VMAMBA "bf16 out=f32 time=196 channels=1536 state_dim=1", false, false},
    {"wkv-small", "wkv4 f32 batch=8 time=1024 channels=768", false, false},
    {"wkv-large", "wkv4 bf16 batch=8 time=4096 channels=2048", false, false},
    {"wkv-long", "wkv4 f32 time=16384 channels=2048", false, false},
    {"shift-f32", "token_shift f32 batch=4 time=2088 heads=12 head_dim=128", false, false},
    {"shift-bf16", "token_shift bf16 batch=8 time=4096 heads=16 head_dim=128", false, false},
    {"conv-prefill", CONV "bf16 time=8192 channels=10240", false, false},
    {"conv-time-fastest", CONV "bf16 batch=8 time=2048 channels=4096 time-fastest", false, false},
    {"conv-decode-64", CONV "bf16 batch=64 time=1 channels=10240 state=bf16 shuffled", false, true},
    {"norm", NORM "bf16 time=8192 groups=8 width=1024", false, false},
    {"norm-narrow", "rms_norm bf16 gate weight time=131072 groups=1 width=128", false, false},
    {"linear-in", LINEAR_IN "time=8192", false, false},
    {"linear-out", LINEAR_OUT "time=8192", false, false},
    {"linear-decode-1", LINEAR_IN "time=1", false, true},
    {"linear-decode-16", LINEAR_IN "time=16", false, true},
    {"linear-fp8-in", LINEAR_IN FP8 "time=8192", false, false},
    {"linear-fp8-decode-1", LINEAR_IN FP8 "time=1", false, true},
    {"linear-fp8-decode-16", LINEAR_IN FP8 "time=16", false, true},
    {"linear-i8-decode-1", LINEAR_IN INT8 "time=1", false, true},
    {"layer-prefill", NEMOTRON_LAYER "time=8192", false, false},
    {"layer-decode-64", NEMOTRON_LAYER "batch=64 time=1 shuffled", false, true},
    {"cpu-gdn", CPU_GDN "time=2048", true, false},
    {"cpu-gdn-bf16", CPU_GDN "bf16 time=2048", true, false},
    {"cpu-gdn-decode", CPU_GDN "time=1 shuffled", true, true},
    {"cpu-kda", KDA "f32 time=2048 key_heads=16 heads=16", true, false},
    {"cpu-ssd", CPU_SSD "time=2048", true, false},
    {"cpu-ssd-bf16", CPU_SSD "bf16 time=2048", true, false},
    {"cpu-ssd-decode", CPU_SSD "time=1 shuffled", true, true},
    {"cpu-scan", MAMBA "f32 time=2048 channels=1536", true, false},
    {"cpu-conv", CONV "f32 time=2048 channels=6144", true, false},
    {"cpu-conv-mixed", CONV "f32 time=2048 channels=6144 x=time-fastest", true, false},
    {"cpu-wkv", "wkv4 f32 time=2048 channels=768", true, false},
    {"cpu-shift", "token_shift f32 time=8192 heads=12 head_dim=128", true, false},
    {"cpu-norm", NORM "f32 time=2048 groups=1 width=4096", true, false},
    {"cpu-linear", "linear f32 time=512 inputs=2048 outputs=2048", true, false},
    {"cpu-linear-bf16", "linear bf16 time=512 inputs=2048 outputs=2048", true, false},
    {"cpu-linear-decode", LINEAR_IN "time=1", true, false},
    {"cpu-linear-fp8-decode", LINEAR_IN FP8 "time=1", true, false},
    {"cpu-linear-i8-decode", LINEAR_IN INT8 "time=1", true, false},
    {"cpu-layer", CPU_LAYER "time=512", true, false},
    {"cpu-layer-decode", NEMOTRON_LAYER "time=1 shuffled", true, false},
    {NULL, NULL, false, false},
};

/* One sequence, or 256. A CPU's cases are wide enough that none starts within its cache. */
#define GROWING(name, for_cpu, words)                                                              \
    {name "-tokens", words " time=8192", for_cpu, false}, {                                        \
        name "-sequences", words " packed=256x32", for_cpu, false                                  \
    }

const bench_case scaling_cases[] = {
    GROWING("gdn", false, GDN "bf16 key_heads=8 heads=8 key_dim=64 value_dim=64"),
    GROWING("ssd", false, SSD "bf16 heads=8 groups=1 state_dim=64"),
    GROWING("scan", false, MAMBA "bf16 channels=512"),
    GROWING("wkv", false, "wkv4 f32 channels=512"),
    GROWING("shift", false, "token_shift f32 heads=4 head_dim=128"),
    GROWING("conv", false, CONV "f32 channels=512"),
    {"norm-tokens", NORM "f32 groups=1 width=512 time=8192", false, false},
    {"linear-tokens", "linear bf16 inputs=512 outputs=512 time=8192", false, false},
    GROWING("cpu-gdn", true, GDN "key_heads=12 heads=12 key_dim=64 value_dim=64"),
    GROWING("cpu-ssd", true, SSD "z heads=16 groups=1 state_dim=32"),
    GROWING("cpu-scan", true, MAMBA "channels=768"),
    GROWING("cpu-wkv", true, "wkv4 channels=1024"),
    GROWING("cpu-shift", true, "token_shift heads=16 head_dim=128"),
    GROWING("cpu-conv", true, CONV "channels=2048"),
    {"cpu-norm-tokens", NORM "groups=1 width=1536 time=8192", true, false},
    {"cpu-linear-tokens", "linear inputs=512 outputs=512 time=8192", true, false},
    {NULL, NULL, false, false},
};

#define SQUARE(size) "key_dim=" #size " value_dim=" #size
#define GDN_SIZES                                                                                  \
    SQUARE(60), SQUARE(80), SQUARE(96), SQUARE(100), SQUARE(256), "key_dim=64", "key_dim=256"
#define SSD_SIZES                                                                                  \
    "head_dim=60", "head_dim=80", "head_dim=96", "head_dim=100", "head_dim=256", "state_dim=64",   \
        "state_dim=256"
#define GPU_FORMS "transposed", "f16", "f32"
#define CPU_FORMS "transposed", "f16", "bf16"
#define GPU_ROWS "batch=64 time=17", "batch=64 time=65", "batch=16 time=512"
#define CPU_ROWS "batch=64 time=17", "batch=32 time=65", "batch=4 time=512"
#define GPU_LENGTHS "time=8191", "packed=3001+17+1900+1+700+65+2508", "packed=8191+63x1 shuffled"
#define CPU_LENGTHS "time=8191", "packed=901+17+400+1+150+65+514", "packed=2047+63x1 shuffled"

const sweep sweeps[] = {
    {"gdn-prefill", {GDN_SIZES, GPU_FORMS, GPU_LENGTHS}},
    {"gdn-batch", {GDN_SIZES, GPU_ROWS, "batch=2 key_heads=64 heads=128"}},
    {"gdn-long", {"time=131072 heads=2"}},
    {"gdn-decode-64", {GDN_SIZES, GPU_FORMS, "time=4"}},
    {"ssd-prefill",
     {SSD_SIZES, GPU_FORMS, GPU_LENGTHS, "time=65536 heads=16 groups=1",
      "time=524288 heads=2 groups=1"}},
    {"ssd-batch", {SSD_SIZES, GPU_ROWS}},
    {"ssd-decode-64", {SSD_SIZES, GPU_FORMS, "time=4"}},
    {"scan-mamba", {"state_dim=64", "state_dim=256", "f16", "f32", GPU_ROWS}},
    {"scan-long", {GPU_LENGTHS}},
    {"conv-prefill", {"f16", "f32", GPU_ROWS, GPU_LENGTHS}},
    {"cpu-gdn",
     {GDN_SIZES, CPU_FORMS, CPU_ROWS, CPU_LENGTHS, "time=16384 key_heads=2 heads=2",
      "time=256 key_heads=128 heads=128"}},
    {"cpu-gdn-decode", {GDN_SIZES, CPU_FORMS, "time=4"}},
    {"cpu-ssd",
     {SSD_SIZES, CPU_FORMS, CPU_ROWS, CPU_LENGTHS, "time=49152 heads=2",
      "time=768 heads=128 groups=8"}},
    {"cpu-ssd-decode", {SSD_SIZES, CPU_FORMS, "time=4"}},
    {"cpu-scan", {"state_dim=64", "state_dim=256", "f16", "bf16", CPU_ROWS, CPU_LENGTHS}},
    {"cpu-conv", {"f16", "bf16", CPU_ROWS, CPU_LENGTHS}},
    {NULL, {NULL}},
};

const char *const selftest_cases[] = {
    GDN "packed=1+150+0+3+70 key_heads=2 heads=4 value_dim=96 shuffled",
    GDN "batch=2 time=67 key_heads=4 heads=4 key_dim=100 value_dim=60 transposed",
    GDN "batch=3 time=1 key_heads=2 heads=4 shuffled transposed",
    KDA "packed=1+150+0+3+70 key_heads=2 heads=2 value_dim=96",
    RWKV7 "packed=1+150+0+3+70 key_heads=2 heads=2",
    GATED_LINEAR "keyed bonus batch=2 time=67 key_heads=2 heads=2 key_dim=64 value_dim=60",
    GATED_LINEAR "batch=2 time=67 key_heads=2 heads=2 key_dim=64 value_dim=60",
    MAMBA "packed=1+150+0+3+70 channels=72 shuffled",
    MAMBA "batch=2 time=200 channels=96 groups=2 state_in state_out time-fastest",
    "wkv4 packed=1+150+0+3+70 channels=72 shuffled",
    "wkv4 batch=2 time=200 channels=100 state_in state_out",
    "token_shift packed=1+150+0+3+70 heads=3 head_dim=64 shuffled",
    "token_shift batch=2 time=67 heads=4 head_dim=37 state_in state_out",
    SSD "packed=1+150+0+3+70 heads=4 groups=2 z shuffled",
    SSD "batch=3 time=1 heads=4 groups=1 head_dim=60 shuffled transposed",
    CONV "packed=1+150+0+3+70 channels=72 shuffled",
    CONV "batch=2 time=67 channels=37 state_in state_out time-fastest",
    NORM "batch=2 time=9 groups=3 width=100",
    "linear bias batch=2 time=37 inputs=300 outputs=100",
    "linear time=2 inputs=300 outputs=100",
    "linear time=2 inputs=384 outputs=100 " FP8,
    "linear time=70 inputs=300 outputs=100 " INT8,
    LAYER "packed=1+70+0+3 model_dim=96 heads=4 groups=2 out_bias shuffled",
    MIXER "packed=1+70+0+3 key_heads=2 heads=4 key_dim=64 value_dim=32 shuffled",
    MIXER "packed=3+1+2 key_heads=2 heads=4 key_dim=64 value_dim=32 drafts=3",
    NULL,
};
