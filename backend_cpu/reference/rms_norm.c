#include "backend_cpu/reference/reference.h"

lr_status reference_rms_norm_plan(const job *j, plan *p) {
    (void)j;
    p->name = "float64 loops";
    return LR_OK;
}

static void forward_group(const lr_rms_norm_args *a, int64_t row, int64_t t, int64_t g) {
    const int64_t width = a->x.shape[3];
    double squares = 0;
    for (int64_t i = 0; i < width; i++) {
        const double gate = a->gate_first ? gate_factor(&a->gate, row, t, g, i) : 1;
        const double y = get(&a->x, row, t, g, i) * gate;
        squares += y * y;
    }
    const double scale = 1 / sqrt(squares / (double)width + a->eps);
    for (int64_t i = 0; i < width; i++) {
        const double weight = a->weight.dtype ? get(&a->weight, g, i, 0, 0) : 1;
        put(&a->out, row, t, g, i,
            get(&a->x, row, t, g, i) * gate_factor(&a->gate, row, t, g, i) * scale * weight);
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
