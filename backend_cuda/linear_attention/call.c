/* Turns a recurrence into the call that the kernels take. */
#include "backend_cuda/linear_attention/variants.h"

static attention_views make_views(const recurrence_tensors *t) {
    return (attention_views){
        make_view(&t->q),         make_view(&t->k),        make_view(&t->v),
        make_view(&t->out),       make_view(&t->state_in), make_view(&t->state_out),
        make_view(&t->log_decay), make_view(&t->beta),     make_view(&t->A),
        make_view(&t->dt_bias),   make_view(&t->D),        make_view(&t->z),
        make_view(&t->a),         make_view(&t->b),        make_view(&t->bonus)};
}

attention_call describe_call(const job *j, const recurrence *r) {
    attention_call c = {
        .args = make_views(&r->args),
        .heads = r->heads,
        .group = r->group,
        .key_dim = r->key_dim,
        .value_dim = r->value_dim,
        .keys = padded_keys(r),
        .scale = r->scale,
        .dt_min = r->dt_min,
        .dt_max = r->dt_max,
        .decay_floor = r->decay_floor,
        .beta_max = r->beta_max,
        .raw_decay = r->raw_decay,
        .delta_rule = r->delta_rule,
        .keyed = r->keyed,
        .unit_beta = r->unit_beta,
        .l2norm = r->l2norm,
        .softplus = r->softplus,
        .backward = j->backward,
        .batch = j->size.of[BATCH],
        .transition = make_view(&j->transition),
    };
    if (j->backward)
        c.grads = make_views(&r->grads);
    return c;
}
