#include "backend_cpu/reference/reference.h"

#include "core/element.h"

enum { TOKEN };

lr_status reference_linear_plan(const job *j, plan *p) {
    p->name = "float64 loops";
    p->region[TOKEN] = plan_reserve(p, j->size.of[INPUTS], sizeof(double));
    return LR_OK;
}

static double get_weight(const lr_linear_args *a, int64_t o, int64_t i) {
    const lr_tensor *w = &a->weight;
    if (!is_quantised(w->dtype))
        return get(w, o, i, 0, 0);
    const double code = load_code(view_start(w), w->dtype, o * w->strides[0] + i * w->strides[1]);
    return a->weight_scale.dtype
               ? code * get(&a->weight_scale, o / a->scale_rows, i / a->scale_columns, 0, 0)
               : code;
}

static void forward_token(const lr_linear_args *a, int64_t row, int64_t t, double *x) {
    const int64_t inputs = a->x.shape[2];
    for (int64_t i = 0; i < inputs; i++)
        x[i] = get(&a->x, row, t, i, 0);
    for (int64_t o = 0; o < a->out.shape[2]; o++) {
        double sum = get(&a->bias, o, 0, 0, 0);
        for (int64_t i = 0; i < inputs; i++)
            sum += x[i] * get_weight(a, o, i);
        put(&a->out, row, t, o, 0, sum);
    }
}

lr_status reference_linear_forward(const job *j, const plan *p) {
    for (int64_t row = 0; row < j->size.of[BATCH]; row++)
        for (int64_t t = 0; t < j->size.of[TIME]; t++)
            forward_token(&j->args.linear, row, t, job_region(j, p, TOKEN));
    return LR_OK;
}
