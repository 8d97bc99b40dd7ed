#include "backend_cpu/reference/reference.h"

lr_status reference_token_shift_plan(const job *j, plan *p) {
    (void)j;
    p->name = "float64 loops";
    return LR_OK;
}

/* Returns the token before t. For a sequence's first token, that is its state. */
static double previous(const lr_token_shift_args *a, const sequence *s, int64_t t, int64_t h,
                       int64_t i) {
    if (t > s->begin)
        return get(&a->x, s->row, t - 1, h, i);
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    return from < 0 ? 0 : get(&a->state_in, from, h, i, 0);
}

static void forward_head(const lr_token_shift_args *a, const sequence *s, int64_t h) {
    const int64_t to = pool_row(&a->state_out, &a->slots_out, s);
    for (int64_t t = s->begin; t < s->end; t++)
        for (int64_t i = 0; i < a->x.shape[3]; i++)
            put(&a->out, s->row, t, h, i,
                get(&a->curr_weight, s->row, t, h, 0) * get(&a->x, s->row, t, h, i) +
                    get(&a->prev_weight, s->row, t, h, 0) * previous(a, s, t, h, i));
    for (int64_t i = 0; to >= 0 && i < a->x.shape[3]; i++)
        put(&a->state_out, to, h, i, 0, previous(a, s, s->end, h, i));
}

lr_status reference_token_shift_forward(const job *j, const plan *p) {
    (void)p;
    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t h = 0; h < j->size.of[HEADS]; h++)
            forward_head(&j->args.token_shift, &s, h);
    return LR_OK;
}

/* Returns the gradient that token t sends to its predecessor. After the last token, the outgoing
 * state sends it. */
static double sent_back(const job *j, const sequence *s, int64_t t, int64_t h, int64_t i) {
    const lr_token_shift_args *g = &j->grads.token_shift;
    if (t == s->end)
        return get(&g->state_out, s->index, h, i, 0);
    return get(&j->args.token_shift.prev_weight, s->row, t, h, 0) * get(&g->out, s->row, t, h, i);
}

static void backward_head(const job *j, const sequence *s, int64_t h) {
    const lr_token_shift_args *a = &j->args.token_shift;
    const lr_token_shift_args *g = &j->grads.token_shift;
    for (int64_t t = s->begin; t < s->end; t++) {
        double d_curr = 0;
        double d_prev = 0;
        for (int64_t i = 0; i < j->size.of[HEAD_DIM]; i++) {
            const double d_out = get(&g->out, s->row, t, h, i);
            d_curr += d_out * get(&a->x, s->row, t, h, i);
            d_prev += d_out * previous(a, s, t, h, i);
            put(&g->x, s->row, t, h, i,
                get(&a->curr_weight, s->row, t, h, 0) * d_out + sent_back(j, s, t + 1, h, i));
        }
        put(&g->curr_weight, s->row, t, h, 0, d_curr);
        put(&g->prev_weight, s->row, t, h, 0, d_prev);
    }
    for (int64_t i = 0; i < j->size.of[HEAD_DIM]; i++)
        put(&g->state_in, s->index, h, i, 0, sent_back(j, s, s->begin, h, i));
}

lr_status reference_token_shift_backward(const job *j, const plan *p) {
    (void)p;
    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t h = 0; h < j->size.of[HEADS]; h++)
            backward_head(j, &s, h);
    return LR_OK;
}
