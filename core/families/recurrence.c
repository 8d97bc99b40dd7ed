#include "core/families/recurrence.h"

static recurrence_tensors delta_tensors(const lr_gated_delta_args *a) {
    return (recurrence_tensors){
        a->q,           a->k, a->v, a->out, a->state_in, a->state_out, .log_decay = a->log_decay,
        .beta = a->beta};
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

recurrence describe_recurrence(const job *j) {
    const lr_gated_delta_args *delta = &j->args.gated_delta;
    const lr_ssd_args *ssd = &j->args.ssd;
    recurrence r;
    if (j->op->id == OP_gated_delta)
        r = (recurrence){delta_tensors(delta),
                         delta_tensors(&j->grads.gated_delta),
                         .algorithm = delta->algorithm,
                         .scale = delta->scale,
                         .delta_rule = true,
                         .l2norm = delta->qk_l2norm};
    else
        r = (recurrence){ssd_tensors(ssd),
                         ssd_tensors(&j->grads.ssd),
                         .algorithm = ssd->algorithm,
                         .scale = 1,
                         .dt_min = ssd->dt_min,
                         .dt_max = ssd->dt_max,
                         .softplus = ssd->dt_softplus};
    r.heads = (int32_t)r.args.v.shape[2];
    r.group = (int32_t)(r.heads / r.args.k.shape[2]);
    r.key_dim = (int32_t)r.args.k.shape[3];
    r.value_dim = (int32_t)r.args.v.shape[3];
    r.wants_keys = r.grads.q.dtype || r.grads.k.dtype;
    r.wants_gates =
        r.grads.log_decay.dtype || r.grads.beta.dtype || r.grads.A.dtype || r.grads.dt_bias.dtype;
    return r;
}

job forward_of(const job *j, int32_t algorithm) {
    job forward = *j;
    forward.backward = false;
    forward.grads = (any_args){0};
    forward.saved = (lr_tensor){0};
    if (j->op->id == OP_ssd) {
        forward.args.ssd.z = (lr_tensor){0};
        forward.args.ssd.algorithm = algorithm;
    } else {
        forward.args.gated_delta.algorithm = algorithm;
    }
    return forward;
}
