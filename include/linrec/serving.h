/* For inference engines: a cache of requests' states, and tensor-parallel shards of a Mamba-2
 * layer.
 *
 * A function that refuses has changed nothing. docs/serving.md has the whole story. */
#ifndef LINREC_SERVING_H
#define LINREC_SERVING_H

#include <linrec/ops.h>
#include <linrec/reflect.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The state cache ---- */

/* It owns the pools of all layers, and gives each live request one slot in every pool. It is part
 * of its context: use the two from one thread at a time, and destroy the cache first. */
typedef struct lr_cache lr_cache;

typedef struct lr_cache_options {
    uint64_t size;
    int64_t slots;    /* the most live requests */
    int64_t max_rows; /* of a batch, padding included; 0: slots */
    /* Names the model, in up to 127 bytes, or is NULL. Exports carry it, and only a cache with the
     * same tag imports those. */
    const char *model_tag;
    int64_t max_snapshots; /* that one row of a batch may name */
} lr_cache_options;

LR_API lr_status lr_cache_create(lr_context *context, const lr_cache_options *options,
                                 lr_cache **cache);

/* NULL is allowed. */
LR_API void lr_cache_destroy(lr_cache *cache);

/* Allocates the pools of the next layer, numbered from 0, before any request is live. `args` is a
 * descriptor of `op` as for a query, of which only the sizes count. `dtypes` has a type for each of
 * the op's states in turn, or is NULL for f32. */
LR_API lr_status lr_cache_add_layer(lr_cache *cache, const lr_op *op, const void *args,
                                    const int32_t *dtypes);

typedef struct lr_batch {
    uint64_t size;
    const uint64_t *ids; /* [count]: any values, none twice */
    /* [count]: each request's tokens, packed along time. NULL: each is a row of the batch axis. */
    const int64_t *lengths;
    int64_t count;
    int64_t rows; /* count and then padding, which touches no slot; 0: count */
    /* [count, max_snapshots], or NULL for none. Each snapshot is a request, which gets the row's
     * state after that many of its tokens. It may be live, but no id may come twice in a batch. */
    const uint64_t *snapshot_ids;
    /* The same shape. A row's counts increase, up to its length, and a count of 0 names no
     * snapshot. NULL: 1, 2, ..., as far as the row has tokens, which is the fastest for drafts. */
    const int64_t *snapshot_tokens;
} lr_batch;

/* Gives each id that is not live a slot with an empty state, and writes the batch's offsets and
 * slots to the device, always at the same addresses. That is enqueued without a wait, but it cannot
 * be captured. The batch holds until the next. */
LR_API lr_status lr_cache_prepare(lr_cache *cache, const lr_batch *batch, const lr_call *call);

/* Sets the states, offsets, slots and snapshots of a descriptor of the layer's op, for the batch.
 * They stay good for later batches with as many rows and the same members NULL, and so does a graph
 * captured with them. A call with fewer rows or tokens than the batch is refused. */
LR_API lr_status lr_cache_bind(const lr_cache *cache, int32_t layer, void *args);

/* It may come in the middle of a step. If the slot gets a new owner before the next batch, the
 * released request's row becomes padding. */
LR_API lr_status lr_cache_release(lr_cache *cache, uint64_t id);

/* Makes a request that is not live, with a copy of another's state. The copy is enqueued. */
LR_API lr_status lr_cache_fork(lr_cache *cache, uint64_t from, uint64_t to, const lr_call *call);

/* Gives the slot of `from` to `to`, without a copy. `from` is then no longer live, and the slot
 * that `to` had, if it was live, is free. With a snapshot as `from`, this rolls a request back. */
LR_API lr_status lr_cache_move(lr_cache *cache, uint64_t from, uint64_t to);

/* A request's state as lr_cache_info.state_bytes plain bytes on the host, at any alignment. Any
 * cache with the same layers and model_tag can import them, on any backend, as a request that is
 * not live. Damaged bytes are refused. Both wait. */
LR_API lr_status lr_cache_export(const lr_cache *cache, uint64_t id, void *bytes, uint64_t capacity,
                                 const lr_call *call);
LR_API lr_status lr_cache_import(lr_cache *cache, uint64_t id, const void *bytes, uint64_t length,
                                 const lr_call *call);

/* 1 if the request is live. */
LR_API int32_t lr_cache_has(const lr_cache *cache, uint64_t id);

typedef struct lr_cache_info {
    uint64_t size;
    int64_t slots;
    int64_t live;
    int64_t layers;
    uint64_t state_bytes; /* of an export */
} lr_cache_info;

LR_API lr_status lr_cache_describe(const lr_cache *cache, lr_cache_info *info);

/* ---- Tensor parallel ---- */

/* Makes the descriptor of one rank's part of a layer, with weights of its own in the context's
 * memory and no activations or states. The sum of all ranks' `out` is the layer's, unless the shard
 * has norm_ranks. Only the weights and options of `whole` count, and those may be on the host. Set
 * `shard->size` first. A copy within the device is enqueued. */
LR_API lr_status lr_mamba2_shard(lr_context *context, const lr_mamba2_args *whole, int32_t rank,
                                 int32_t ranks, lr_mamba2_args *shard, const lr_call *call);

/* A layer whose norm has one group gives shards with norm_ranks, which also write `squares`. Once
 * `out` and `squares` each hold their sum over the ranks, this computes in place
 *
 *     out = out rsqrt(squares + eps) + out_bias
 *
 * It takes the descriptor that lr_mamba2 took. Without norm_ranks it does nothing. */
LR_API lr_status lr_mamba2_finish(lr_context *context, const lr_mamba2_args *shard,
                                  const lr_call *call);

/* Frees a shard's weights. */
LR_API void lr_mamba2_shard_free(lr_context *context, lr_mamba2_args *shard);

#ifdef __cplusplus
}
#endif
#endif
