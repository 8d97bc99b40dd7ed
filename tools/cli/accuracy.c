#include "accuracy.h"

#include <inttypes.h>
#include <linrec/ops.h>
#include <math.h>
#include <stdlib.h>

/* A token or a head may have this many times the bound of its tensor. The error of fewer elements
 * than SMALLEST_PART is left to chance, so it is spread over that many. */
enum { PART_FACTOR = 8, SMALLEST_PART = 16 };

typedef struct {
    double wrong;
    double wanted;
} squares;

static void add_element(squares *sums, float got, float want) {
    if (!isfinite(want) && (got == want || (isnan(got) && isnan(want))))
        return;
    sums->wrong += ((double)got - want) * ((double)got - want);
    sums->wanted += (double)want * want;
}

static squares sum_squares(const float *got, const float *want, int64_t count) {
    squares sums = {0};
    for (int64_t i = 0; i < count; i++)
        add_element(&sums, got[i], want[i]);
    return sums;
}

static double error_of(squares sums) {
    return !isfinite(sums.wrong) ? INFINITY : sums.wrong > 0 ? sqrt(sums.wrong / sums.wanted) : 0;
}

double relative_error(const float *got, const float *want, int64_t count) {
    return error_of(sum_squares(got, want, count));
}

/* ---- The delta rule, where keys are alike or beta is above 1 ---- */

static bool has_beta_above_one(const problem *p) {
    const operand *beta = find_operand(p, "beta");
    const float most = find_operand(p, "beta_max")->option.number;
    for (int64_t i = 0, count = operand_elements(beta); i < count; i++) {
        const float given = ((const float *)beta->values)[i];
        if ((most != 0 ? most / (1 + expf(-given)) : given) > 1)
            return true;
    }
    return false;
}

/* By the mean square of the cosines between a key and the next of its head. */
static bool has_similar_keys(const operand *k) {
    const int64_t width = k->shape[3];
    const int64_t next = k->shape[2] * width;
    const int64_t pairs = (operand_elements(k) - next) / width;
    double sum = 0;
    for (int64_t pair = 0; pair < pairs; pair++) {
        const float *key = (const float *)k->values + pair * width;
        double own = 0;
        double other = 0;
        double both = 0;
        for (int64_t i = 0; i < width; i++) {
            own += (double)key[i] * key[i];
            other += (double)key[next + i] * key[next + i];
            both += (double)key[i] * key[next + i];
        }
        sum += own * other > 0 ? both * both / (own * other) : 0;
    }
    return pairs > 0 && sum >= 0.85 * 0.85 * (double)pairs;
}

/* On the bounds of chunks in 16 bits. */
static double conditioning_factor(const problem *p) {
    if (p->act == LR_F32)
        return 1;
    if (p->op == lr_op_find("gated_linear"))
        return find_operand(p, "a")->dtype && has_similar_keys(find_operand(p, "a")) ? 2 : 1;
    if (p->op != lr_op_find("gated_delta"))
        return 1;
    return has_beta_above_one(p) ? 3 : has_similar_keys(find_operand(p, "k")) ? 2 : 1;
}

static bool is_gate_gradient(const problem *p, const operand *x) {
    return x->is_gradient && x->info.type == LR_TYPE_FLOAT &&
           !has_role(field_of(p, x), LR_FIELD_STATE);
}

/* There a gate's gradient is what remains of terms of the size of v . grad.v, which cancel. This is
 * the sum of their squares, or 0 for any other output. */
static double cancelled_squares(const problem *p, const operand *x, const results *want) {
    if (!is_gate_gradient(p, x) || conditioning_factor(p) == 1)
        return 0;
    const operand *v = find_operand(p, "v");
    const float *d_v = want->of[find_operand(p, "grad.v") - p->operands];
    const int64_t rows = d_v ? operand_elements(v) / v->shape[3] : 0;
    double sum = 0;
    for (int64_t row = 0; row < rows; row++) {
        double term = 0;
        for (int64_t i = row * v->shape[3]; i < (row + 1) * v->shape[3]; i++)
            term += (double)((const float *)v->values)[i] * d_v[i];
        sum += term * term;
    }
    return sum;
}

/* ---- Whole outputs ---- */

static squares output_squares(const problem *p, const operand *x, const float *got,
                              const results *want) {
    squares sums = sum_squares(got, want->of[x - p->operands], operand_elements(x));
    sums.wanted = fmax(sums.wanted, cancelled_squares(p, x, want));
    return sums;
}

/* Rows (num, den, max) as all the num / den, then all the max + log(den). An empty one has none. */
static float *unscale(const operand *x, const float *values, int64_t count) {
    const int64_t width = x->shape[2];
    float *plain = allocate(2 * count, sizeof *plain);
    for (int64_t i = 0; i < count; i++) {
        const float *num = values + i / width * 3 * width + i % width;
        const bool empty = num[width] == 0;
        plain[i] = empty ? 0 : num[0] / num[width];
        plain[count + i] = empty ? -INFINITY : num[2 * width] + logf(num[width]);
    }
    return plain;
}

double output_error(const problem *p, const operand *x, const float *got, const results *want) {
    if (x->info.values != LR_VALUES_SCALED_SUMS)
        return error_of(output_squares(p, x, got, want));
    const int64_t count = operand_elements(x) / 3;
    float *a = unscale(x, got, count);
    float *b = unscale(x, want->of[x - p->operands], count);
    const double error =
        fmax(relative_error(a, b, count), relative_error(a + count, b + count, count));
    free(a);
    free(b);
    return error;
}

double error_bound(const problem *p, const operand *x) {
    const operand *algorithm = find_operand(p, "algorithm");
    const bool recurrent = algorithm && algorithm->option.choice == LR_ALGORITHM_RECURRENT;
    const double bounds[3][LR_BF16 + 1] = {
        {[LR_F32] = 2e-5, [LR_F16] = recurrent ? 0.002 : 0.005, [LR_BF16] = 0.01},
        {[LR_F32] = 2e-4, [LR_F16] = 0.007, [LR_BF16] = 0.02}, /* gradients */
        {[LR_F32] = 2e-4, [LR_F16] = 0.015, [LR_BF16] = 0.04}, /* those of gates and parameters */
    };
    const double *of_type = bounds[!x->is_gradient ? 0 : is_gate_gradient(p, x) ? 2 : 1];
    const double plain = fmax(of_type[p->act], of_type[x->dtype]);
    const double factor = recurrent && !x->is_gradient ? 1 : conditioning_factor(p);
    return fmax(p->slack * plain, fmin(factor * plain, 0.1));
}

/* ---- Tokens and heads ---- */

static void keep_worse(verdict *worst, const verdict *other) {
    if (other->error / other->bound > worst->error / worst->bound)
        *worst = *other;
}

static int64_t elements_from(const operand *x, int axis) {
    int64_t count = 1;
    for (; axis < x->info.rank; axis++)
        count *= x->shape[axis];
    return count;
}

/* The worst of the parts that have one index along axes `first` to `last`. Each is measured against
 * its own size or the whole output's, whichever is larger. */
static verdict judge_parts(const operand *x, const float *got, const float *want, squares whole,
                           int first, int last) {
    const int64_t count = operand_elements(x);
    const int64_t run = elements_from(x, last + 1);
    const int64_t parts = elements_from(x, first) / run;
    const double each = (double)count / (double)parts;
    squares *sums = allocate(parts, sizeof *sums);
    for (int64_t start = 0; start < count; start += run)
        for (int64_t i = start; i < start + run; i++)
            add_element(&sums[start / run % parts], got[i], want[i]);
    verdict worst = {.error = -1};
    int64_t index = 0;
    for (int64_t part = 0; part < parts; part++) {
        const double wanted = fmax(sums[part].wanted, whole.wanted / (double)parts);
        const double error =
            error_of((squares){sums[part].wrong, wanted * fmax(SMALLEST_PART / each, 1)});
        index = error > worst.error ? part : index;
        worst.error = fmax(error, worst.error);
    }
    free(sums);
    append(worst.name, sizeof worst.name, "%s, %s %" PRId64, x->name, first ? "head" : "token",
           index);
    return worst;
}

static bool counts_heads(const char *axis) {
    return !strcmp(axis, "heads") || !strcmp(axis, "key_heads") || !strcmp(axis, "groups");
}

static verdict judge_output(const problem *p, const operand *x, const float *got,
                            const results *want) {
    verdict worst = {.error = output_error(p, x, got, want), .bound = error_bound(p, x)};
    append(worst.name, sizeof worst.name, "%s", x->name);
    if (!operand_elements(x) || worst.error > worst.bound)
        return worst;
    const double part_bound = PART_FACTOR * worst.bound;
    const squares whole = output_squares(p, x, got, want);
    for (int axis = 1; axis < x->info.rank; axis++) {
        const bool tokens = axis == 1 && has_time(x);
        if (!tokens && !counts_heads(x->info.axes[axis]))
            continue;
        verdict part =
            judge_parts(x, got, want->of[x - p->operands], whole, tokens ? 0 : axis, axis);
        part.bound = part_bound;
        keep_worse(&worst, &part);
    }
    return worst;
}

verdict judge(const problem *p, const results *got, const results *want) {
    verdict worst = {"", -1, 1};
    EACH_OPERAND (x, p)
        if (is_output(x)) {
            const verdict own = judge_output(p, x, got->of[x - p->operands], want);
            keep_worse(&worst, &own);
        }
    return worst;
}
