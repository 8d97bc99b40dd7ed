#include "core/families/recurrence.h"

#include "core/families/decay.h"

#include <math.h>

static recurrence_tensors delta_tensors(const lr_gated_delta_args *a) {
    return (recurrence_tensors){a->q,
                                a->k,
                                a->v,
                                a->out,
                                a->state_in,
                                a->state_out,
                                .log_decay = a->dt.dtype ? a->dt : a->log_decay,
                                .beta = a->beta,
                                .A = a->A_log,
                                .dt_bias = a->dt_bias};
}

static recurrence_tensors linear_tensors(const lr_gated_linear_args *a, bool keyed) {
    recurrence_tensors t = {a->q,
                            a->k,
                            a->v,
                            a->out,
                            a->state_in,
                            a->state_out,
                            .A = a->A_log,
                            .dt_bias = a->dt_bias,
                            .a = a->a,
                            .b = a->b,
                            .bonus = a->bonus};
    *(keyed ? &t.log_decay : &t.beta) = a->dt.dtype ? a->dt : a->log_decay;
    return t;
}

static lr_tensor keys_first(const lr_tensor *pool) {
    lr_tensor swapped = *pool;
    for (int axis = 2; axis < 4; axis++) {
        swapped.shape[axis] = pool->shape[5 - axis];
        swapped.strides[axis] = pool->strides[5 - axis];
    }
    return swapped;
}

static recurrence_tensors ssd_tensors(const lr_ssd_args *a) {
    return (recurrence_tensors){a->C,
                                a->B,
                                a->x,
                                a->out,
                                keys_first(&a->state_in),
                                keys_first(&a->state_out),
                                .beta = a->dt,
                                .A = a->A,
                                .dt_bias = a->dt_bias,
                                .D = a->D,
                                .z = a->z};
}

static recurrence describe_delta(const job *j) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    return (recurrence){delta_tensors(a),
                        delta_tensors(&j->grads.gated_delta),
                        .algorithm = a->algorithm,
                        .scale = a->scale,
                        .decay_floor = a->decay_floor,
                        .beta_max = a->beta_max,
                        .raw_decay = a->dt.dtype,
                        .delta_rule = true,
                        .keyed = is_keyed(j),
                        .l2norm = a->qk_l2norm};
}

static recurrence describe_linear(const job *j) {
    const lr_gated_linear_args *a = &j->args.gated_linear;
    const bool keyed = is_keyed(j);
    return (recurrence){linear_tensors(a, keyed),
                        linear_tensors(&j->grads.gated_linear, keyed),
                        .algorithm = a->algorithm,
                        .scale = a->scale,
                        .decay_floor = a->decay_floor,
                        .raw_decay = a->dt.dtype,
                        .keyed = keyed,
                        .unit_beta = !keyed};
}

static recurrence describe_ssd(const job *j) {
    const lr_ssd_args *a = &j->args.ssd;
    return (recurrence){ssd_tensors(a),
                        ssd_tensors(&j->grads.ssd),
                        .algorithm = a->algorithm,
                        .scale = 1,
                        .dt_min = a->dt_min,
                        .dt_max = a->dt_max != 0 ? a->dt_max : INFINITY,
                        .softplus = a->dt_softplus};
}

bool is_keyed(const job *j) {
    const lr_gated_linear_args *linear = &j->args.gated_linear;
    if (j->op->id == OP_gated_delta)
        return decays_by_key(j->op, &j->size, DECAY_OF(&j->args.gated_delta));
    return j->op->id == OP_gated_linear && (linear->a.dtype || linear->bonus.dtype ||
                                            decays_by_key(j->op, &j->size, DECAY_OF(linear)));
}

recurrence describe_recurrence(const job *j) {
    recurrence r = j->op->id == OP_gated_delta ? describe_delta(j)
                   : j->op->id == OP_ssd       ? describe_ssd(j)
                                               : describe_linear(j);
    r.snapshot_pool = job_snapshot_pool(j, &r.args.state_out);
    if (j->op->id == OP_ssd && j->round.snapshot_pool.dtype)
        r.snapshot_pool = keys_first(&r.snapshot_pool);
    if (r.snapshot_pool.dtype && !j->sequences.snapshot_tokens->dtype)
        r.algorithm = LR_ALGORITHM_RECURRENT;
    r.heads = (int32_t)r.args.v.shape[2];
    r.group = (int32_t)(r.heads / r.args.k.shape[2]);
    r.key_dim = (int32_t)r.args.k.shape[3];
    r.value_dim = (int32_t)r.args.v.shape[3];
    r.wants_keys = r.grads.q.dtype || r.grads.k.dtype || r.grads.a.dtype || r.grads.b.dtype;
    r.wants_gates = r.grads.log_decay.dtype || r.grads.beta.dtype || r.grads.A.dtype ||
                    r.grads.dt_bias.dtype || r.grads.bonus.dtype;
    return r;
}

int64_t carried_state_bytes(const recurrence *r) {
    return (int64_t)r->heads * r->key_dim * r->value_dim * (int64_t)sizeof(float);
}

lr_tensor carried_states(const job *j, const recurrence *r, int64_t offset) {
    lr_tensor like = r->args.state_in.dtype ? r->args.state_in : r->args.state_out;
    like.rank = 4;
    memcpy(like.shape + 1, (int64_t[]){r->heads, r->key_dim, r->value_dim}, 3 * sizeof(int64_t));
    return in_workspace(j, offset,
                        wide_pool_like(&like, j->size.of[SEQUENCES], j->workspace.memory));
}

job forward_of(const job *j, int32_t algorithm) {
    job forward = *j;
    forward.backward = false;
    forward.grads = (any_args){0};
    forward.saved = (lr_tensor){0};
    if (j->op->id == OP_ssd) {
        forward.args.ssd.z = (lr_tensor){0};
        forward.args.ssd.algorithm = algorithm;
    } else if (j->op->id == OP_gated_linear) {
        forward.args.gated_linear.algorithm = algorithm;
    } else {
        forward.args.gated_delta.algorithm = algorithm;
    }
    return forward;
}
