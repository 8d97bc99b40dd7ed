/* Speculative decoding, with drafts that are accepted at random, gives plain decoding's bits. */
#include "harness.h"

#include <stdlib.h>

enum { ROWS = 2, DRAFTS = 4, ROUNDS = 50, STREAM = ROUNDS * DRAFTS };

/* Row r owns the slots from r * DRAFTS on. */
typedef struct {
    lr_context *context;
    problem stream; /* every token of each row, and the states that they start from */
    results last;   /* of the last step, which hold its pools */
    float *out;     /* the outputs of the accepted tokens */
} decoder;

static void give_index(problem *p, const char *name, int64_t *values, int64_t columns) {
    operand *x = find_operand(p, name);
    x->dtype = LR_I64;
    x->values = values;
    x->shape[0] = ROWS;
    x->shape[1] = columns;
}

/* Runs a step on `width` tokens of the stream for each row, and keeps the first `kept` outputs. */
static void take_step(decoder *d, problem *p, int64_t tokens[ROWS][DRAFTS], int64_t width,
                      const int64_t *kept) {
    EACH_OPERAND (x, p) {
        if (is_pool(x) && !is_output(x) && d->last.of[x - p->operands + 1])
            x->values = d->last.of[x - p->operands + 1];
        if (!has_time(x))
            continue;
        const int64_t unit = unit_elements(x);
        const float *stream = x->values;
        x->shape[1] = width;
        x->values = stream ? allocate(operand_elements(x), sizeof(float)) : NULL;
        for (int64_t i = 0; stream && i < ROWS * width; i++)
            memcpy((float *)x->values + i * unit,
                   stream + (i / width * STREAM + tokens[i / width][i % width]) * unit,
                   (size_t)unit * sizeof(float));
    }
    results got;
    require(solve(d->context, p, &got));
    results_free(&d->last);
    d->last = got;
    const operand *out = find_operand(p, "out");
    const int64_t unit = unit_elements(out);
    for (int64_t row = 0; row < ROWS; row++)
        memcpy(d->out + (row * STREAM + tokens[row][0]) * unit,
               got.of[out - p->operands] + row * width * unit,
               (size_t)(kept[row] * unit) * sizeof(float));
    EACH_OPERAND (x, p)
        if (has_time(x))
            free(x->values);
}

static void decode_plainly(decoder *d, const int64_t *ends) {
    int64_t slots[ROWS] = {0, DRAFTS};
    for (int64_t t = 0; t < ends[0] || t < ends[1]; t++) {
        problem p = d->stream;
        give_index(&p, "slots_in", slots, 0);
        give_index(&p, "slots_out", slots, 0);
        take_step(d, &p, (int64_t[ROWS][DRAFTS]){{t}, {t}}, 1,
                  (int64_t[]){t < ends[0], t < ends[1]});
    }
}

/* With `in_row` a convolution rolls back within its row, as in vLLM, and not by snapshots. */
static void speculate(decoder *d, bool in_row, int64_t *ends) {
    int64_t table[ROWS * DRAFTS];
    int64_t own[ROWS] = {0, DRAFTS};
    int64_t none[ROWS] = {-1, -1};
    int64_t extra[ROWS] = {DRAFTS - 1, DRAFTS - 1};
    int64_t accepted[ROWS] = {1, 1};
    unsigned seed = 1;
    for (int round = 0; round < ROUNDS; round++) {
        int64_t tokens[ROWS][DRAFTS];
        int64_t column[ROWS];
        int64_t from[ROWS];
        for (int64_t row = 0; row < ROWS; row++) {
            column[row] = accepted[row] - 1;
            from[row] = own[row] + column[row];
            accepted[row] = 1 + rand_r(&seed) % DRAFTS;
            for (int64_t i = 0; i < DRAFTS; i++) {
                table[own[row] + i] = own[row] + i;
                tokens[row][i] = i < accepted[row] ? ends[row] + i : rand_r(&seed) % STREAM;
            }
            ends[row] += accepted[row];
        }
        problem p = d->stream;
        const bool only_history = in_row && !find_operand(&p, "conv_slots_in");
        give_index(&p, "slots_in", only_history ? own : from, 0);
        give_index(&p, "slots_out", only_history ? own : none, 0);
        if (!only_history)
            give_index(&p, "snapshot_slots", table, DRAFTS);
        if (in_row) {
            give_index(&p, "history_start", column, 0);
            give_index(&p, "history_extra", extra, 0);
        }
        if (in_row && !only_history) {
            give_index(&p, "conv_slots_in", own, 0);
            give_index(&p, "conv_slots_out", own, 0);
        }
        take_step(d, &p, tokens, DRAFTS, accepted);
    }
}

static void compare_with_plain_decoding(const trial *t, const char *more_words, bool in_row) {
    char words[256] = "";
    problem whole;
    append(words, sizeof words, "seq_offsets=none batch=%d time=%d in_place slots=%d %s", ROWS,
           STREAM, ROWS * DRAFTS, more_words);
    make_problem(t, words, &whole);
    const ptrdiff_t out = find_operand(&whole, "out") - whole.operands;
    decoder d[2];
    results outputs[2] = {0};
    for (int i = 0; i < 2; i++) {
        outputs[i].of[out] = allocate(operand_elements(&whole.operands[out]), sizeof(float));
        d[i] =
            (decoder){target_context(t->target), forward_part(&whole), .out = outputs[i].of[out]};
    }
    int64_t ends[ROWS] = {0};
    speculate(&d[0], in_row, ends);
    decode_plainly(&d[1], ends);

    problem judged = forward_part(&whole);
    EACH_OPERAND (x, &judged)
        if (is_pool(x))
            x->dtype = 0;
    require(t->table->multiplies ? within_bounds(&judged, &outputs[0], &outputs[1])
                                 : same_bits(&judged, &outputs[0], &outputs[1]));
    for (int i = 0; i < 2; i++) {
        results_free(&outputs[i]);
        results_free(&d[i].last);
    }
    problem_free(&whole);
}

static void by_snapshots(void **state) {
    compare_with_plain_decoding(*state, "", false);
}

static void by_history(void **state) {
    compare_with_plain_decoding(*state, "spare_columns=3", true);
}

static void with_invariant(void **state) {
    compare_with_plain_decoding(*state, "algorithm=invariant", false);
}

void add_speculation_tests(void) {
#define ADD(function) add_cases(function, "speculation/" #function, *table, (*table)->samples)
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        if (!problem_start(&p, (*table)->op) || !has_sequences(*table))
            continue;
        ADD(by_snapshots);
        if (find_operand(&p, "history_start") && !(*table)->multiplies)
            ADD(by_history);
        if (find_operand(&p, "algorithm") && !(*table)->multiplies)
            ADD(with_invariant);
    }
}
