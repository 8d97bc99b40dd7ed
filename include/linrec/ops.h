/* The ops: one descriptor each, under its equations.
 *
 * Axes are logical; memory order comes from strides. `?` marks an optional field. Activations (act)
 * share one of f32, f16 and bf16, and `out` has that type or f32. Every other float tensor has a
 * float type of its own, and index tensors are int32 or int64.
 *
 * An op that carries state has these fields:
 *
 *   seq_offsets?  [sequences + 1]  packs sequences along time; absent: each batch row is one
 *   state_in?     [slots, ...]     absent: every sequence starts empty
 *   state_out?    [slots, ...]     may be the same view as state_in
 *   slots_in?     [sequences]      the row to start from; negative: none; absent: its own index
 *   slots_out?    [sequences]      the row to store to;   negative: none; absent: its own index
 *
 *   snapshot_slots?   [sequences, snapshots]  further rows of state_out that get a state
 *   snapshot_tokens?  [sequences, snapshots]  after how many tokens; absent: 1, 2, ...
 *
 * A snapshot is skipped if its slot is negative, or if its count is below 1, past the sequence's
 * length, or not above every count before it.
 *
 * lr_NAME_backward takes the forward call's descriptor, of which it reads only the inputs, and a
 * second one that holds gradients: grads.out and grads.state_out come in, and the rest go out. A
 * gradient has its field's shape and any float type. An absent one is skipped, or zero if it comes
 * in. Options and index tensors are zero in `grads`. Slots, snapshots, longer histories and
 * in-place states are refused.
 *
 * docs/ops.md has the whole contract. */
#ifndef LINREC_OPS_H
#define LINREC_OPS_H

#include <linrec/linrec.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LR_ALGORITHM_AUTO = 0,
    LR_ALGORITHM_RECURRENT = 1,
    LR_ALGORITHM_CHUNKED = 2,
    LR_ALGORITHM_INVARIANT = 3 /* a sequence's bits do not depend on the others in its call */
};

/* The gated delta rule (Qwen3-Next, Qwen3.5, Kimi Linear). For each token and head:
 *
 *     S <- diag(exp(log_decay)) S
 *     S <- S + beta k (v - S^T k)^T
 *     out = scale S^T q
 *
 * Head h uses key head h / (heads / key_heads). The decay has one value for each head, or with a
 * key axis one for each row of S. In the place of log_decay, a call may give the raw projection dt:
 *
 *     log_decay = -exp(A_log) softplus(dt + dt_bias)
 *     log_decay = decay_floor sigmoid(exp(A_log) (dt + dt_bias))      with decay_floor */
typedef struct lr_gated_delta_args {
    uint64_t size;
    lr_tensor q;         /* act [batch, time, key_heads, key_dim] */
    lr_tensor k;         /* act [batch, time, key_heads, key_dim] */
    lr_tensor v;         /* act [batch, time, heads, value_dim] */
    lr_tensor log_decay; /* ?   [batch, time, heads] or [..., key_dim], at most 0 */
    lr_tensor beta;      /*     [batch, time, heads], in [0, 2] */
    lr_tensor out;       /*     [batch, time, heads, value_dim] */
    lr_tensor state_in;  /* ?   [slots, heads, key_dim, value_dim] */
    lr_tensor state_out; /* ?   [slots, heads, key_dim, value_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    float scale;       /* 0: key_dim^-0.5 */
    int32_t qk_l2norm; /* 1: first multiply q and k by rsqrt(sum of squares + 1e-6) */
    int32_t algorithm; /* LR_ALGORITHM_* */
    int32_t reserved;
    lr_tensor dt;      /* ?   like log_decay; without either there is no decay */
    lr_tensor A_log;   /* ?   [heads]; needs dt */
    lr_tensor dt_bias; /* ?   [heads], or [heads, key_dim] if dt has that axis; needs dt */
    float decay_floor; /* at most 0; needs dt */
    float beta_max;    /* up to 2. Unless it is 0, beta stands for beta_max sigmoid(beta) */
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
} lr_gated_delta_args;

LR_API lr_status lr_gated_delta(lr_context *context, const lr_gated_delta_args *args,
                                const lr_call *call);
LR_API lr_status lr_gated_delta_query(lr_context *context, const lr_gated_delta_args *args,
                                      lr_query *query);
LR_API lr_status lr_gated_delta_backward(lr_context *context, const lr_gated_delta_args *args,
                                         const lr_gated_delta_args *grads, const lr_call *call);
LR_API lr_status lr_gated_delta_backward_query(lr_context *context, const lr_gated_delta_args *args,
                                               const lr_gated_delta_args *grads, lr_query *query);

/* The summary of each row of the batch, for a sequence that spans devices. A row's tokens take a
 * state S to M S + N. This writes N to args->state_out, and M to `transition`, which is f32
 * [batch, heads, key_dim, key_dim]. `out` is ignored. state_in, offsets, slots and snapshots are
 * refused. The query gives the workspace. */
LR_API lr_status lr_gated_delta_summary(lr_context *context, const lr_gated_delta_args *args,
                                        const lr_tensor *transition, const lr_call *call);
LR_API lr_status lr_gated_delta_summary_query(lr_context *context, const lr_gated_delta_args *args,
                                              const lr_tensor *transition, lr_query *query);

/* Gated linear attention (GLA, lightning attention, RWKV-5, 6 and 7). For each token and head, with
 * S' the state before the token:
 *
 *     S <- diag(exp(log_decay)) S' + b (S'^T a)^T + k v^T
 *     out = scale S^T q
 *     out = scale (S' + diag(bonus) k v^T)^T q      with bonus
 *
 * The heads and the decay are as in gated_delta. */
typedef struct lr_gated_linear_args {
    uint64_t size;
    lr_tensor q;         /* act   [batch, time, key_heads, key_dim] */
    lr_tensor k;         /* act   [batch, time, key_heads, key_dim] */
    lr_tensor v;         /* act   [batch, time, heads, value_dim] */
    lr_tensor a;         /* act ? [batch, time, heads, key_dim]; needs b */
    lr_tensor b;         /* act ? [batch, time, heads, key_dim]; needs a */
    lr_tensor bonus;     /*     ? [heads, key_dim]; refused with a */
    lr_tensor log_decay; /*     ? [batch, time, heads] or [..., key_dim], at most 0 */
    lr_tensor dt;        /*     ? like log_decay; without either there is no decay */
    lr_tensor A_log;     /*     ? [heads]; needs dt */
    lr_tensor dt_bias;   /*     ? [heads], or [heads, key_dim] if dt has that axis; needs dt */
    lr_tensor out;       /*       [batch, time, heads, value_dim] */
    lr_tensor state_in;  /*     ? [slots, heads, key_dim, value_dim] */
    lr_tensor state_out; /*     ? [slots, heads, key_dim, value_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
    float scale;       /* 0: key_dim^-0.5 */
    float decay_floor; /* at most 0; needs dt */
    int32_t algorithm; /* LR_ALGORITHM_* */
    int32_t reserved;
} lr_gated_linear_args;

LR_API lr_status lr_gated_linear(lr_context *context, const lr_gated_linear_args *args,
                                 const lr_call *call);
LR_API lr_status lr_gated_linear_query(lr_context *context, const lr_gated_linear_args *args,
                                       lr_query *query);
LR_API lr_status lr_gated_linear_backward(lr_context *context, const lr_gated_linear_args *args,
                                          const lr_gated_linear_args *grads, const lr_call *call);
LR_API lr_status lr_gated_linear_backward_query(lr_context *context,
                                                const lr_gated_linear_args *args,
                                                const lr_gated_linear_args *grads, lr_query *query);

/* As lr_gated_delta_summary. */
LR_API lr_status lr_gated_linear_summary(lr_context *context, const lr_gated_linear_args *args,
                                         const lr_tensor *transition, const lr_call *call);
LR_API lr_status lr_gated_linear_summary_query(lr_context *context,
                                               const lr_gated_linear_args *args,
                                               const lr_tensor *transition, lr_query *query);

/* The Mamba-1 scan (Mamba, Jamba, VMamba). For each token and channel, with a vector h:
 *
 *     delta = softplus(dt + dt_bias)
 *     h <- exp(delta A) h + delta x B
 *     out = (h . C + D x) silu(z)
 *
 * Channel c uses group c / (channels / groups). */
typedef struct lr_selective_scan_args {
    uint64_t size;
    lr_tensor x;         /* act   [batch, time, channels] */
    lr_tensor dt;        /* act   [batch, time, channels] */
    lr_tensor A;         /*       [channels, state_dim], the rate itself, at most 0 */
    lr_tensor B;         /* act   [batch, time, groups, state_dim] */
    lr_tensor C;         /* act   [batch, time, groups, state_dim] */
    lr_tensor D;         /*     ? [channels] */
    lr_tensor z;         /* act ? [batch, time, channels]; absent: no gate */
    lr_tensor dt_bias;   /*     ? [channels] */
    lr_tensor out;       /*       [batch, time, channels] */
    lr_tensor state_in;  /*     ? [slots, channels, state_dim] */
    lr_tensor state_out; /*     ? [slots, channels, state_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t dt_softplus; /* 0: delta = dt + dt_bias */
    int32_t reserved;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
} lr_selective_scan_args;

LR_API lr_status lr_selective_scan(lr_context *context, const lr_selective_scan_args *args,
                                   const lr_call *call);
LR_API lr_status lr_selective_scan_query(lr_context *context, const lr_selective_scan_args *args,
                                         lr_query *query);
LR_API lr_status lr_selective_scan_backward(lr_context *context, const lr_selective_scan_args *args,
                                            const lr_selective_scan_args *grads,
                                            const lr_call *call);
LR_API lr_status lr_selective_scan_backward_query(lr_context *context,
                                                  const lr_selective_scan_args *args,
                                                  const lr_selective_scan_args *grads,
                                                  lr_query *query);

/* RWKV-4 time mixing. For each token and channel:
 *
 *     out = (a + exp(bonus + k) v) / (b + exp(bonus + k))
 *     a <- exp(log_decay) a + exp(k) v
 *     b <- exp(log_decay) b + exp(k)
 *
 * A state's rows are (num, den, max), with a = num exp(max) and b = den exp(max), so that any
 * finite key works. It is empty where den is 0. */
typedef struct lr_wkv4_args {
    uint64_t size;
    lr_tensor k;         /* act [batch, time, channels] */
    lr_tensor v;         /* act [batch, time, channels] */
    lr_tensor log_decay; /*     [channels]: -exp of a checkpoint's time_decay */
    lr_tensor bonus;     /*     [channels]: its time_first */
    lr_tensor out;       /*     [batch, time, channels] */
    lr_tensor state_in;  /* ?   [slots, 3, channels], f32 */
    lr_tensor state_out; /* ?   [slots, 3, channels], f32 */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
} lr_wkv4_args;

LR_API lr_status lr_wkv4(lr_context *context, const lr_wkv4_args *args, const lr_call *call);
LR_API lr_status lr_wkv4_query(lr_context *context, const lr_wkv4_args *args, lr_query *query);
LR_API lr_status lr_wkv4_backward(lr_context *context, const lr_wkv4_args *args,
                                  const lr_wkv4_args *grads, const lr_call *call);
LR_API lr_status lr_wkv4_backward_query(lr_context *context, const lr_wkv4_args *args,
                                        const lr_wkv4_args *grads, lr_query *query);

/* A data-dependent mix with the previous token (Forgetting Transformer):
 *
 *     out[t] = curr_weight[t] x[t] + prev_weight[t] x[t - 1]
 *
 * The state is the last token seen. */
typedef struct lr_token_shift_args {
    uint64_t size;
    lr_tensor x;           /* act [batch, time, heads, head_dim] */
    lr_tensor prev_weight; /*     [batch, time, heads] */
    lr_tensor curr_weight; /*     [batch, time, heads] */
    lr_tensor out;         /*     [batch, time, heads, head_dim] */
    lr_tensor state_in;    /* ?   [slots, heads, head_dim] */
    lr_tensor state_out;   /* ?   [slots, heads, head_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
} lr_token_shift_args;

LR_API lr_status lr_token_shift(lr_context *context, const lr_token_shift_args *args,
                                const lr_call *call);
LR_API lr_status lr_token_shift_query(lr_context *context, const lr_token_shift_args *args,
                                      lr_query *query);
LR_API lr_status lr_token_shift_backward(lr_context *context, const lr_token_shift_args *args,
                                         const lr_token_shift_args *grads, const lr_call *call);
LR_API lr_status lr_token_shift_backward_query(lr_context *context, const lr_token_shift_args *args,
                                               const lr_token_shift_args *grads, lr_query *query);

/* The Mamba-2 scan (Nemotron-H, Granite 4). For each token and head:
 *
 *     delta = clamp(softplus(dt + dt_bias), dt_min, dt_max)
 *     S <- exp(delta A) S + delta x B^T
 *     out = (S C + D x) silu(z)
 *
 * Head h uses group h / (heads / groups). */
typedef struct lr_ssd_args {
    uint64_t size;
    lr_tensor x;         /* act   [batch, time, heads, head_dim] */
    lr_tensor dt;        /*       [batch, time, heads] */
    lr_tensor A;         /*       [heads], the rate itself, at most 0 */
    lr_tensor B;         /* act   [batch, time, groups, state_dim] */
    lr_tensor C;         /* act   [batch, time, groups, state_dim] */
    lr_tensor D;         /*     ? [heads, head_dim] or [heads] */
    lr_tensor z;         /* act ? [batch, time, heads, head_dim]; absent: no gate */
    lr_tensor dt_bias;   /*     ? [heads] */
    lr_tensor out;       /*       [batch, time, heads, head_dim] */
    lr_tensor state_in;  /*     ? [slots, heads, head_dim, state_dim] */
    lr_tensor state_out; /*     ? [slots, heads, head_dim, state_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t dt_softplus; /* 0: the clamp takes dt + dt_bias itself */
    int32_t algorithm;   /* LR_ALGORITHM_* */
    float dt_min;        /* at least 0; it always applies */
    float dt_max;        /* 0: none */
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
} lr_ssd_args;

LR_API lr_status lr_ssd(lr_context *context, const lr_ssd_args *args, const lr_call *call);
LR_API lr_status lr_ssd_query(lr_context *context, const lr_ssd_args *args, lr_query *query);
LR_API lr_status lr_ssd_backward(lr_context *context, const lr_ssd_args *args,
                                 const lr_ssd_args *grads, const lr_call *call);
LR_API lr_status lr_ssd_backward_query(lr_context *context, const lr_ssd_args *args,
                                       const lr_ssd_args *grads, lr_query *query);

/* As lr_gated_delta_summary. Here M is one number for each head, so `transition` is [batch, heads].
 */
LR_API lr_status lr_ssd_summary(lr_context *context, const lr_ssd_args *args,
                                const lr_tensor *transition, const lr_call *call);
LR_API lr_status lr_ssd_summary_query(lr_context *context, const lr_ssd_args *args,
                                      const lr_tensor *transition, lr_query *query);

/* Depthwise causal convolution. For each channel:
 *
 *     out[t] = silu(bias + sum over j of weight[j] x[t - (width - 1) + j])
 *
 * The state is the last width - 1 inputs, oldest first. The pools may have more columns than that.
 * A sequence then reads width - 1 of them, from history_start on, and stores its last
 * width - 1 + history_extra inputs from column 0. Both are clamped to what the row and the sequence
 * hold. A snapshot has width - 1 columns. Other columns keep their bits. */
typedef struct lr_causal_conv_args {
    uint64_t size;
    lr_tensor x;         /* act [batch, time, channels] */
    lr_tensor weight;    /*     [channels, width] */
    lr_tensor bias;      /* ?   [channels] */
    lr_tensor out;       /*     [batch, time, channels] */
    lr_tensor state_in;  /* ?   [slots, channels, width - 1] */
    lr_tensor state_out; /* ?   [slots, channels, width - 1] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t silu; /* 0: out is the sum itself */
    int32_t reserved;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
    lr_tensor history_start; /* ? [sequences]; absent: 0 */
    lr_tensor history_extra; /* ? [sequences]; absent: 0 */
} lr_causal_conv_args;

LR_API lr_status lr_causal_conv(lr_context *context, const lr_causal_conv_args *args,
                                const lr_call *call);
LR_API lr_status lr_causal_conv_query(lr_context *context, const lr_causal_conv_args *args,
                                      lr_query *query);
LR_API lr_status lr_causal_conv_backward(lr_context *context, const lr_causal_conv_args *args,
                                         const lr_causal_conv_args *grads, const lr_call *call);
LR_API lr_status lr_causal_conv_backward_query(lr_context *context, const lr_causal_conv_args *args,
                                               const lr_causal_conv_args *grads, lr_query *query);

/* Grouped, gated RMS normalisation. With norm(y) = y rsqrt(mean(y^2) + eps) over `width`:
 *
 *     out = norm(x) weight silu(gate)
 *     out = norm(x silu(gate)) weight      with gate_first */
typedef struct lr_rms_norm_args {
    uint64_t size;
    lr_tensor x;      /* act   [batch, time, groups, width] */
    lr_tensor gate;   /* act ? [batch, time, groups, width] */
    lr_tensor weight; /*     ? [groups, width] or [width] */
    lr_tensor out;    /*       [batch, time, groups, width] */
    float eps;        /* 0: 1e-5 */
    int32_t gate_first;
    int32_t gate_sigmoid; /* 1: sigmoid(gate) takes the place of silu(gate) */
    int32_t reserved;
} lr_rms_norm_args;

LR_API lr_status lr_rms_norm(lr_context *context, const lr_rms_norm_args *args,
                             const lr_call *call);
LR_API lr_status lr_rms_norm_query(lr_context *context, const lr_rms_norm_args *args,
                                   lr_query *query);
LR_API lr_status lr_rms_norm_backward(lr_context *context, const lr_rms_norm_args *args,
                                      const lr_rms_norm_args *grads, const lr_call *call);
LR_API lr_status lr_rms_norm_backward_query(lr_context *context, const lr_rms_norm_args *args,
                                            const lr_rms_norm_args *grads, lr_query *query);

/* out = x weight^T + bias. On CUDA it needs cuBLAS, which is opened on first use.
 *
 * A weight of type f8_e4m3 or i8 is quantised: each element stands for itself times the scale of
 * its block. The last block along an axis may be short. Activations are never quantised. */
typedef struct lr_linear_args {
    uint64_t size;
    lr_tensor x;            /* act [batch, time, inputs] */
    lr_tensor weight;       /* act [outputs, inputs], or quantised */
    lr_tensor bias;         /* ?   [outputs] */
    lr_tensor out;          /*     [batch, time, outputs] */
    lr_tensor weight_scale; /* ?   [row blocks, column blocks], for a quantised weight; absent: 1 */
    int32_t scale_rows;     /* of a block; 0: all the weight's */
    int32_t scale_columns;  /* the same */
} lr_linear_args;

LR_API lr_status lr_linear(lr_context *context, const lr_linear_args *args, const lr_call *call);
LR_API lr_status lr_linear_query(lr_context *context, const lr_linear_args *args, lr_query *query);

/* The whole Mamba-2 layer, for serving:
 *
 *     [z | xBC | dt] = linear(x)
 *     [x | B | C] = causal_conv(xBC, silu)
 *     out = linear(rms_norm(ssd(x, dt, A, B, C, D, z, dt_softplus), by group))
 *
 * inner is heads * head_dim, and conv_dim is inner + 2 * groups * state_dim. One set of offsets and
 * slots serves both states. Tokens outside every sequence give out_bias. Either weight may be
 * quantised, as in linear.
 *
 * With norm_ranks, the layer is one of that many shards that share the norm's only group. With m
 * the mean square of the shard's own part of the group, it writes
 *
 *     out = linear(...) sqrt(m + eps), without out_bias      squares = m / norm_ranks
 *
 * lr_mamba2_finish, in <linrec/serving.h>, turns the shards' sums into the layer's result. */
typedef struct lr_mamba2_args {
    uint64_t size;
    lr_tensor x;              /* act [batch, time, model_dim] */
    lr_tensor in_weight;      /* act [inner + conv_dim + heads, model_dim] */
    lr_tensor in_bias;        /* ?   [inner + conv_dim + heads] */
    lr_tensor conv_weight;    /*     [conv_dim, width] */
    lr_tensor conv_bias;      /* ?   [conv_dim] */
    lr_tensor A;              /*     [heads], the rate itself: -exp of a checkpoint's A_log */
    lr_tensor D;              /*     [heads] */
    lr_tensor dt_bias;        /*     [heads] */
    lr_tensor norm_weight;    /*     [inner] */
    lr_tensor out_weight;     /* act [model_dim, inner] */
    lr_tensor out_bias;       /* ?   [model_dim] */
    lr_tensor out;            /*     [batch, time, model_dim] */
    lr_tensor conv_state_in;  /* ?   [slots, conv_dim, width - 1] */
    lr_tensor conv_state_out; /* ?   [slots, conv_dim, width - 1] */
    lr_tensor ssm_state_in;   /* ?   [slots, heads, head_dim, state_dim] */
    lr_tensor ssm_state_out;  /* ?   [slots, heads, head_dim, state_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t groups;      /* required */
    int32_t norm_groups; /* 0: groups */
    float eps;           /* as in rms_norm */
    float dt_min;        /* these three as in ssd */
    float dt_max;
    int32_t algorithm;
    int32_t no_silu; /* in the convolution */
    int32_t no_softplus;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
    lr_tensor history_start; /* these two as in causal_conv */
    lr_tensor history_extra;
    lr_tensor in_weight_scale; /* these six as in linear */
    int32_t in_scale_rows;
    int32_t in_scale_columns;
    lr_tensor out_weight_scale;
    int32_t out_scale_rows;
    int32_t out_scale_columns;
    lr_tensor squares; /* ? f32 [batch, time]; required with norm_ranks, and refused without */
    int32_t norm_ranks;
    int32_t reserved;
} lr_mamba2_args;

LR_API lr_status lr_mamba2(lr_context *context, const lr_mamba2_args *args, const lr_call *call);
LR_API lr_status lr_mamba2_query(lr_context *context, const lr_mamba2_args *args, lr_query *query);

/* All that lies between the projections of a gated-delta layer (Qwen3.5, Kimi Linear), for serving:
 *
 *     [q | k | v] = causal_conv([q | k | v], silu)
 *     y = gated_delta(q, k, v, -exp(A_log) softplus(a + dt_bias), beta_max sigmoid(b), qk_l2norm)
 *     out = rms_norm(y, by head) norm_weight silu(z)
 *
 * share is heads / key_heads. conv_dim is 2 * key_heads * key_dim + heads * value_dim, and has all
 * of q, then k, then v. For a decay with a key axis, dt takes the place of a. Tokens outside every
 * sequence give 0. */
typedef struct lr_gated_delta_mixer_args {
    uint64_t size;
    lr_tensor q;              /* act [batch, time, key_heads, key_dim] */
    lr_tensor k;              /* act [batch, time, key_heads, key_dim] */
    lr_tensor v;              /* act [batch, time, key_heads, share * value_dim] */
    lr_tensor z;              /* act [batch, time, key_heads, share * value_dim] */
    lr_tensor a;              /* ?   [batch, time, key_heads, share] */
    lr_tensor b;              /*     [batch, time, key_heads, share] */
    lr_tensor conv_weight;    /*     [conv_dim, width] */
    lr_tensor A_log;          /*     [heads] */
    lr_tensor dt_bias;        /*     [heads], or with dt [heads, key_dim] */
    lr_tensor norm_weight;    /*     [value_dim] */
    lr_tensor out;            /*     [batch, time, heads, value_dim] */
    lr_tensor conv_state_in;  /* ?   [slots, conv_dim, width - 1] */
    lr_tensor conv_state_out; /* ?   [slots, conv_dim, width - 1] */
    lr_tensor ssm_state_in;   /* ?   [slots, heads, key_dim, value_dim] */
    lr_tensor ssm_state_out;  /* ?   [slots, heads, key_dim, value_dim] */
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    lr_tensor snapshot_slots;
    lr_tensor snapshot_tokens;
    lr_tensor history_start; /* these two as in causal_conv */
    lr_tensor history_extra;
    lr_tensor conv_slots_in;  /* ? [sequences]: the convolution's rows, in the place of slots_in */
    lr_tensor conv_slots_out; /* ? [sequences]: the same; the convolution then takes no snapshots */
    float scale;              /* as in gated_delta */
    float beta_max;           /* up to 2; 0: 1 */
    float eps;                /* these two as in rms_norm */
    int32_t gate_sigmoid;
    int32_t algorithm; /* LR_ALGORITHM_* */
    float decay_floor; /* as in gated_delta */
    lr_tensor dt;      /* ? [batch, time, heads, key_dim]; exactly one of a and dt is set */
} lr_gated_delta_mixer_args;

LR_API lr_status lr_gated_delta_mixer(lr_context *context, const lr_gated_delta_mixer_args *args,
                                      const lr_call *call);
LR_API lr_status lr_gated_delta_mixer_query(lr_context *context,
                                            const lr_gated_delta_mixer_args *args, lr_query *query);

#ifdef __cplusplus
}
#endif
#endif
