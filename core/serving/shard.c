/* Tensor parallel: one rank's part of a Mamba-2 layer. A rank takes adjacent heads, the groups of B
 * and C that they use, and the norm's groups that they fill, or their part of its only group. */
#include "core/validate.h"

#include <inttypes.h>
#include <linrec/serving.h>

typedef struct {
    int64_t first;
    int64_t count;
} range;

/* A rank's indices along one axis of a weight. */
typedef struct {
    size_t offset; /* of the field */
    int axis;
    int count;
    const range *ranges;
} selection;

#define FIELD_AT(name) offsetof(lr_mamba2_args, name)

static lr_tensor *tensor_at(const lr_mamba2_args *args, size_t offset) {
    return (lr_tensor *)((const char *)args + offset);
}

static bool is_weight(const field *f) {
    return f->role & IN && !(f->role & POOL) && f->type != LR_TYPE_INDEX && f->axes[0] != BATCH;
}

/* Validates the layer for no tokens, which checks its weights and options and finds its sizes. */
static lr_status read_layer(lr_context *context, const lr_mamba2_args *theirs,
                            lr_mamba2_args *layer, job *j) {
    TRY(struct_read("whole", theirs, layer, sizeof *layer, mamba2_op.first_args_size));
    for (const field *f = mamba2_op.fields; f < mamba2_op.fields + mamba2_op.field_count; f++)
        if (f->role & (IN | OUT) && !is_weight(f))
            *tensor_at(layer, f->offset) = (lr_tensor){0};
    const lr_tensor *weight = &layer->in_weight;
    if (weight->rank != 2 || weight->shape[1] < 1 || !weight->dtype)
        return FAIL(LR_ERROR_INVALID,
                    "in_weight must be a tensor [inner + conv_dim + heads, model_dim]");
    if (layer->norm_ranks)
        return FAIL(LR_ERROR_INVALID, "norm_ranks is set, so this is a shard, not a whole layer");
    const int32_t act = is_float(weight->dtype)             ? weight->dtype
                        : is_float(layer->out_weight.dtype) ? layer->out_weight.dtype
                                                            : LR_F32;
    *j = (job){.op = &mamba2_op, .args.mamba2 = *layer};
    j->args.mamba2.x = view_dense(weight->memory, act, 3, (int64_t[]){1, 0, weight->shape[1]});
    return validate(context, j, true);
}

static lr_status check_split(const int64_t *size, int32_t rank, int32_t ranks) {
    if (rank < 0 || rank >= ranks)
        return FAIL(LR_ERROR_INVALID, "rank is %d of %d ranks, but must be from 0 to one less",
                    rank, ranks);
    if (size[HEADS] % ranks)
        return FAIL(LR_ERROR_INVALID, "%d ranks cannot share %" PRId64 " heads equally", ranks,
                    size[HEADS]);
    if (size[GROUPS] % ranks && ranks % size[GROUPS])
        return FAIL(LR_ERROR_INVALID,
                    "with %d ranks and %" PRId64
                    " groups, a rank's heads would fall unequally among the groups",
                    ranks, size[GROUPS]);
    if (size[NORM_GROUPS] > 1 && size[NORM_GROUPS] % ranks)
        return FAIL(LR_ERROR_INVALID,
                    "%d ranks would cut through the norm's groups, of which there are %" PRId64
                    ": a rank would normalise by its own part of one, and change the result",
                    ranks, size[NORM_GROUPS]);
    return LR_OK;
}

static lr_status gather(lr_context *context, const lr_tensor *whole, const selection *s,
                        lr_tensor *part, const lr_call *call) {
    lr_tensor like = *whole;
    like.shape[s->axis] = 0;
    for (int i = 0; i < s->count; i++)
        like.shape[s->axis] += s->ranges[i].count;
    if (!whole->dtype || !s->count)
        return LR_OK;
    TRY(lr_tensor_alloc(context, like.dtype, like.rank, like.shape, part));
    int64_t filled = 0;
    for (const range *r = s->ranges; r < s->ranges + s->count; filled += r++->count) {
        lr_tensor from;
        lr_tensor to;
        TRY(lr_tensor_slice(whole, s->axis, r->first, r->first + r->count, &from));
        TRY(lr_tensor_slice(part, s->axis, filled, filled + r->count, &to));
        TRY(lr_tensor_copy(context, &to, &from, call));
    }
    return LR_OK;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : a;
}

/* Returns the side of the largest blocks, each within one of the whole weight's, that can tile the
 * selected ranges once those are joined. */
static int64_t side_after_cuts(const selection *s, int64_t side) {
    const range *last = s->ranges + s->count - 1;
    for (const range *r = s->ranges; r <= last; r++)
        side = common_divisor(common_divisor(side, r->first), r < last ? r->count : 0);
    return side;
}

/* Gathers the scales of a weight's selection. `side` is the size of a block along its axis, and
 * shrinks where a cut falls inside one. */
static lr_status gather_scales(lr_context *context, const lr_tensor *whole, int32_t whole_side,
                               const selection *s, lr_tensor *part, int32_t *side,
                               const lr_call *call) {
    if (!whole->dtype)
        return LR_OK;
    lr_tensor like = *whole;
    if (whole->shape[s->axis] == 1) {
        *side = 0;
        TRY(lr_tensor_alloc(context, like.dtype, 2, like.shape, part));
        return lr_tensor_copy(context, part, whole, call);
    }
    *side = (int32_t)side_after_cuts(s, whole_side);
    like.shape[s->axis] = 0;
    for (int i = 0; i < s->count; i++)
        like.shape[s->axis] += ceil_div(s->ranges[i].count, *side);
    TRY(lr_tensor_alloc(context, like.dtype, 2, like.shape, part));

    /* One copy repeats a block's scale, or takes a run of blocks if they have kept their size. */
    const bool repeats = *side < whole_side;
    int64_t filled = 0;
    for (const range *r = s->ranges; r < s->ranges + s->count; r++)
        for (int64_t at = r->first, end = at + r->count; at < end;) {
            const int64_t block = at / whole_side;
            const int64_t until = repeats ? min64((block + 1) * whole_side, end) : end;
            const int64_t count = ceil_div(until - at, *side);
            lr_tensor from;
            lr_tensor to;
            TRY(lr_tensor_slice(whole, s->axis, block, block + (repeats ? 1 : count), &from));
            from.shape[s->axis] = count;
            from.strides[s->axis] *= !repeats;
            TRY(lr_tensor_slice(part, s->axis, filled, filled + count, &to));
            TRY(lr_tensor_copy(context, &to, &from, call));
            filled += count;
            at = until;
        }
    return LR_OK;
}

static range after(int64_t before, range r) {
    return (range){before + r.first, r.count};
}

static lr_status gather_weights(lr_context *context, const job *j, int32_t rank, int32_t ranks,
                                lr_mamba2_args *shard, const lr_call *call) {
    const int64_t *size = j->size.of;
    const int64_t inner = size[INNER];
    const range heads = {rank * (size[HEADS] / ranks), size[HEADS] / ranks};
    const range x = {rank * (inner / ranks), inner / ranks};
    const range B = {inner + rank * size[GROUPS] / ranks * size[STATE_DIM],
                     shard->groups * size[STATE_DIM]};
    const range C = after(size[GROUPS] * size[STATE_DIM], B);
    const range dt = after(inner + size[CONV_DIM], heads);
    const range rows[] = {x, after(inner, x), after(inner, B), after(inner, C), dt};
    const selection in = {FIELD_AT(in_weight), 0, COUNT_OF(rows), rows};
    const selection out = {FIELD_AT(out_weight), 1, 1, &x};
    const selection selections[] = {
        in,
        {FIELD_AT(in_bias), 0, COUNT_OF(rows), rows},
        {FIELD_AT(conv_weight), 0, 3, (range[]){x, B, C}},
        {FIELD_AT(conv_bias), 0, 3, (range[]){x, B, C}},
        {FIELD_AT(A), 0, 1, &heads},
        {FIELD_AT(D), 0, 1, &heads},
        {FIELD_AT(dt_bias), 0, 1, &heads},
        {FIELD_AT(norm_weight), 0, 1, &x},
        out,
        /* The bias is added once: by rank 0 before the sum, or by every rank after it. */
        {FIELD_AT(out_bias), 0, rank == 0 || shard->norm_ranks, &(range){0, size[MODEL_DIM]}},
    };
    EACH_TENSOR (f, &mamba2_op)
        *tensor_at(shard, f->offset) = (lr_tensor){0};
    const lr_mamba2_args *whole = &j->args.mamba2;
    for (const selection *s = selections; s < selections + COUNT_OF(selections); s++)
        TRY(gather(context, tensor_at(whole, s->offset), s, tensor_at(shard, s->offset), call));
    TRY(gather_scales(context, &whole->in_weight_scale, whole->in_scale_rows, &in,
                      &shard->in_weight_scale, &shard->in_scale_rows, call));
    return gather_scales(context, &whole->out_weight_scale, whole->out_scale_columns, &out,
                         &shard->out_weight_scale, &shard->out_scale_columns, call);
}

static lr_status make_shard(lr_context *context, const lr_mamba2_args *whole, int32_t rank,
                            int32_t ranks, lr_mamba2_args *theirs, const lr_call *call) {
    lr_mamba2_args shard;
    job j;
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the context is null");
    TRY(read_layer(context, whole, &shard, &j));
    TRY(check_split(j.size.of, rank, ranks));
    shard.groups = (int32_t)max64(j.size.of[GROUPS] / ranks, 1);
    shard.norm_groups = (int32_t)max64(j.size.of[NORM_GROUPS] / ranks, 1);
    shard.norm_ranks = ranks > j.size.of[NORM_GROUPS] ? ranks : 0;
    /* A program from before these fields would lose them, and with them the right result. */
    const bool needs_new_fields =
        shard.norm_ranks || shard.in_weight_scale.dtype || shard.out_weight_scale.dtype;
    const size_t least_size = needs_new_fields ? sizeof shard : mamba2_op.first_args_size;
    shard.size = sizeof shard;
    lr_status status = gather_weights(context, &j, rank, ranks, &shard, call);
    if (status == LR_OK)
        status = struct_write("shard", theirs, &shard, sizeof shard, least_size);
    if (status != LR_OK)
        lr_mamba2_shard_free(context, &shard);
    return status;
}

lr_status lr_mamba2_shard(lr_context *context, const lr_mamba2_args *whole, int32_t rank,
                          int32_t ranks, lr_mamba2_args *shard, const lr_call *call) {
    const lr_status status = make_shard(context, whole, rank, ranks, shard, call);
    return status == LR_OK ? LR_OK : FAIL(status, "mamba2 shard: %s", lr_last_error());
}

void lr_mamba2_shard_free(lr_context *context, lr_mamba2_args *shard) {
    for (const field *f = mamba2_op.fields; shard && f < mamba2_op.fields + mamba2_op.field_count;
         f++)
        if (is_weight(f) && f->offset < shard->size)
            lr_tensor_free(context, tensor_at(shard, f->offset));
}
