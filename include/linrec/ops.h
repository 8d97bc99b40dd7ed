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
 * docs/ops.md has the whole contract. */
#ifndef LINREC_OPS_H
#define LINREC_OPS_H

#include <linrec/linrec.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { LR_ALGORITHM_AUTO = 0, LR_ALGORITHM_RECURRENT = 1, LR_ALGORITHM_CHUNKED = 2 };

/* The gated delta rule (Qwen3-Next, Qwen3.5). For each token and head:
 *
 *     S <- exp(log_decay) S
 *     S <- S + beta k (v - S^T k)^T
 *     out = scale S^T q
 *
 * Head h uses key head h / (heads / key_heads). */
typedef struct lr_gated_delta_args {
    uint64_t size;
    lr_tensor q;         /* act [batch, time, key_heads, key_dim] */
    lr_tensor k;         /* act [batch, time, key_heads, key_dim] */
    lr_tensor v;         /* act [batch, time, heads, value_dim] */
    lr_tensor log_decay; /* ?   [batch, time, heads], at most 0; absent: no decay */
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
} lr_gated_delta_args;

LR_API lr_status lr_gated_delta(lr_context *context, const lr_gated_delta_args *args,
                                const lr_call *call);
LR_API lr_status lr_gated_delta_query(lr_context *context, const lr_gated_delta_args *args,
                                      lr_query *query);

#ifdef __cplusplus
}
#endif
#endif
