/* Recomputes one chunk forwards for the backward pass. It finds e and the next checkpoint, and no
 * outputs.
 *
 *     e_i = v_i - a_i S^T k_i - sum_{j<i} g_ij (k_i . k_j) beta_j e_j
 *     S <- a_last S + sum_j c_j beta_j k_j e_j^T */
#include "backend_cpu/linear_attention/backward_chunk.h"

static void subtract_recalled(const chunk *c, square l, const float *state, float *e) {
    _Alignas(vec) float recalled[TOKEN_PANEL];
    multiply_keys(c, recalled, PANEL, c->task->k, state);
    for (int at = 0; at < TOKEN_PANEL; at += LANES)
        vec_store(e + at, vec_load(e + at) - vec_load(recalled + at) * c->from_start[at / PANEL]);
    substitute(e, l, false);
}

static void forward_head(const chunk *c, const float *before, float *after, float *e) {
    const back_task *task = c->task;
    _Alignas(vec) square l;
    _Alignas(vec) float carried[TOKEN_PANEL];
    float carry[CHUNK];
    for (int j = 0; j < CHUNK; j++)
        carry[j] = c->g[CHUNK - 1][j] * c->beta[j];
    for (int i = 0; i < CHUNK && task->r->delta_rule; i++)
        for (int j = 0; j < CHUNK; j += LANES)
            vec_store(&l[i][j],
                      vec_load(&c->kk[i][j]) * vec_load(&c->g[i][j]) * -vec_load(c->beta + j));

    for (int64_t column = 0; column < task->columns; column += PANEL, e += TOKEN_PANEL) {
        const int64_t at = column * task->keys;
        load_block(c, &task->r->args.v, column, e);
        if (task->r->delta_rule)
            subtract_recalled(c, l, before + at, e);
        if (!after)
            continue;
        scale_rows(carried, e, carry);
        WITH_UNIT(update_panel, task->unit, c->next, after + at, before + at, task->keys,
                  c->from_start[CHUNK - 1], task->k_operand, carried, CHUNK, CHUNK);
    }
}

void FOR_ISA(chunk_forward)(const back_task *task, int64_t begin, const float *before, float *after,
                            float *e) {
    chunk c;
    start_chunk(&c, task, begin, 1);
    task = take_k(&c);
    for (int64_t h = 0; h < task->heads; h++) {
        const int64_t at = h * task->keys * task->columns;
        load_gates(&c, task->first_head + h);
        forward_head(&c, before + at, after ? after + at : NULL, e + h * CHUNK * task->columns);
    }
}
