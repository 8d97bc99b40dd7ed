#include "backend_cpu/reference/reference.h"

#include <string.h>

enum { SUMS };

lr_status reference_rms_norm_plan(const job *j, plan *p) {
    p->name = "float64 loops";
    p->region[SUMS] = plan_reserve(p, j->backward ? j->size.of[WIDTH] : 0, sizeof(double));
    return LR_OK;
}

/* One element: y is normalised, and then multiplied by the weight and by `after`. */
typedef struct {
    double y;
    double weight;
    double before;
    double after;
} element;

static element get_element(const lr_rms_norm_args *a, int64_t row, int64_t t, int64_t g,
                           int64_t i) {
    const double gate = a->gate_sigmoid && a->gate.dtype ? sigmoid(get(&a->gate, row, t, g, i))
                                                         : gate_factor(&a->gate, row, t, g, i);
    const double before = a->gate_first ? gate : 1;
    return (element){get(&a->x, row, t, g, i) * before,
                     a->weight.dtype ? get(&a->weight, g, i, 0, 0) : 1, before,
                     a->gate_first ? 1 : gate};
}

static double norm_factor(const lr_rms_norm_args *a, int64_t row, int64_t t, int64_t g) {
    double squares = 0;
    for (int64_t i = 0; i < a->x.shape[3]; i++) {
        const double y = get_element(a, row, t, g, i).y;
        squares += y * y;
    }
    return 1 / sqrt(squares / (double)a->x.shape[3] + a->eps);
}

static void forward_group(const lr_rms_norm_args *a, int64_t row, int64_t t, int64_t g) {
    const double scale = norm_factor(a, row, t, g);
    for (int64_t i = 0; i < a->x.shape[3]; i++) {
        const element e = get_element(a, row, t, g, i);
        put(&a->out, row, t, g, i, e.y * scale * e.weight * e.after);
    }
}

lr_status reference_rms_norm_forward(const job *j, const plan *p) {
    (void)p;
    for (int64_t row = 0; row < j->size.of[BATCH]; row++)
        for (int64_t t = 0; t < j->size.of[TIME]; t++)
            for (int64_t g = 0; g < j->size.of[GROUPS]; g++)
                forward_group(&j->args.rms_norm, row, t, g);
    return LR_OK;
}

static void backward_group(const lr_rms_norm_args *a, const lr_rms_norm_args *grads, int64_t row,
                           int64_t t, int64_t g, double *d_weight) {
    const int64_t width = a->x.shape[3];
    const double scale = norm_factor(a, row, t, g);
    double d_scale = 0;
    for (int64_t i = 0; i < width; i++) {
        const element e = get_element(a, row, t, g, i);
        d_scale += get(&grads->out, row, t, g, i) * e.y * e.weight * e.after;
    }
    for (int64_t i = 0; i < width; i++) {
        const element e = get_element(a, row, t, g, i);
        const double d_scaled = get(&grads->out, row, t, g, i) * scale;
        const double d_y =
            d_scaled * e.weight * e.after - e.y * d_scale * scale * scale * scale / (double)width;
        const double d_factor =
            a->gate_first ? d_y * get(&a->x, row, t, g, i) : d_scaled * e.y * e.weight;
        const double z = get(&a->gate, row, t, g, i);
        put(&grads->x, row, t, g, i, d_y * e.before);
        put(&grads->gate, row, t, g, i,
            d_factor * (a->gate_sigmoid ? sigmoid(z) * sigmoid(-z) : silu_slope(z)));
        d_weight[i] += d_scaled * e.y * e.after;
    }
}

lr_status reference_rms_norm_backward(const job *j, const plan *p) {
    const lr_rms_norm_args *grads = &j->grads.rms_norm;
    const bool shared = grads->weight.rank == 1;
    double *d_weight = job_region(j, p, SUMS);
    for (int64_t g = 0; g < j->size.of[GROUPS]; g++) {
        if (!g || !shared)
            memset(d_weight, 0, (size_t)j->size.of[WIDTH] * sizeof(double));
        for (int64_t row = 0; row < j->size.of[BATCH]; row++)
            for (int64_t t = 0; t < j->size.of[TIME]; t++)
                backward_group(&j->args.rms_norm, grads, row, t, g, d_weight);
        for (int64_t i = 0; i < j->size.of[WIDTH]; i++)
            put(&grads->weight, shared ? i : g, shared ? 0 : i, 0, 0, d_weight[i]);
    }
    return LR_OK;
}
