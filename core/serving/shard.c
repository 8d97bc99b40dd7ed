/* Tensor parallel: one rank's part of a Mamba-2 layer. A rank takes adjacent heads, the groups of B
 * and C that they use, and the norm's groups that they fill. */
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
    range ranges[5];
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
    if (!is_float(weight->dtype) || weight->rank != 2 || weight->shape[1] < 1)
        return FAIL(LR_ERROR_INVALID,
                    "in_weight must be a float tensor [inner + conv_dim + heads, model_dim]");
    *j = (job){.op = &mamba2_op, .args.mamba2 = *layer};
    j->args.mamba2.x =
        view_dense(weight->memory, weight->dtype, 3, (int64_t[]){1, 0, weight->shape[1]});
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
    if (size[NORM_GROUPS] % ranks)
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
    const selection selections[] = {
        {FIELD_AT(in_weight), 0, 5, {x, after(inner, x), after(inner, B), after(inner, C), dt}},
        {FIELD_AT(in_bias), 0, 5, {x, after(inner, x), after(inner, B), after(inner, C), dt}},
        {FIELD_AT(conv_weight), 0, 3, {x, B, C}},
        {FIELD_AT(conv_bias), 0, 3, {x, B, C}},
        {FIELD_AT(A), 0, 1, {heads}},
        {FIELD_AT(D), 0, 1, {heads}},
        {FIELD_AT(dt_bias), 0, 1, {heads}},
        {FIELD_AT(norm_weight), 0, 1, {x}},
        {FIELD_AT(out_weight), 1, 1, {x}},
        {FIELD_AT(out_bias), 0, rank == 0, {{0, size[MODEL_DIM]}}},
    };
    for (const selection *s = selections; s < selections + COUNT_OF(selections); s++)
        *tensor_at(shard, s->offset) = (lr_tensor){0};
    for (const selection *s = selections; s < selections + COUNT_OF(selections); s++)
        TRY(gather(context, tensor_at(&j->args.mamba2, s->offset), s, tensor_at(shard, s->offset),
                   call));
    return LR_OK;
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
    shard.norm_groups = (int32_t)(j.size.of[NORM_GROUPS] / ranks);
    lr_status status = gather_weights(context, &j, rank, ranks, &shard, call);
    if (status == LR_OK)
        status = struct_write("shard", theirs, &shard, sizeof shard, mamba2_op.first_args_size);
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
        if (is_weight(f))
            lr_tensor_free(context, tensor_at(shard, f->offset));
}
