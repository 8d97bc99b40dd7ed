#include "accuracy.h"

#include <linrec/ops.h>
#include <math.h>
#include <stdlib.h>

double relative_error(const float *got, const float *want, int64_t count) {
    double wrong = 0;
    double size = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(want[i]) && (got[i] == want[i] || (isnan(got[i]) && isnan(want[i]))))
            continue;
        wrong += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    if (!isfinite(wrong))
        return INFINITY;
    return wrong > 0 ? sqrt(wrong / size) : 0;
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

double output_error(const operand *x, const float *got, const float *want) {
    if (x->info.values != LR_VALUES_SCALED_SUMS)
        return relative_error(got, want, operand_elements(x));
    const int64_t count = operand_elements(x) / 3;
    float *a = unscale(x, got, count);
    float *b = unscale(x, want, count);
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
    const bool parameter =
        x->info.type == LR_TYPE_FLOAT && !has_role(field_of(p, x), LR_FIELD_STATE);
    const double *of_type = bounds[!x->is_gradient ? 0 : parameter ? 2 : 1];
    return p->slack * fmax(of_type[p->act], of_type[x->dtype]);
}

verdict judge(const problem *p, const results *got, const results *want) {
    verdict worst = {"", -1, 1};
    EACH_OPERAND (x, p) {
        const ptrdiff_t i = x - p->operands;
        if (!is_output(x))
            continue;
        const verdict v = {x->name, output_error(x, got->of[i], want->of[i]), error_bound(p, x)};
        if (v.error / v.bound > worst.error / worst.bound)
            worst = v;
    }
    return worst;
}
