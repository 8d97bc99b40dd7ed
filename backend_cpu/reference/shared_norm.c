#include "backend_cpu/reference/reference.h"

static void rescale_token(const lr_mamba2_args *a, const lr_tensor *y, int64_t row, int64_t t) {
    double mean = 0;
    for (int64_t i = 0; i < y->shape[2]; i++)
        mean += pow(get(y, row, t, i, 0), 2) / (double)y->shape[2];
    if (y->dtype)
        put(&a->squares, row, t, 0, 0, mean / a->norm_ranks);
    const double factor =
        y->dtype ? sqrt(mean + a->eps) : 1 / sqrt(get(&a->squares, row, t, 0, 0) + a->eps);
    for (int64_t i = 0; i < a->out.shape[2]; i++) {
        const double bias = y->dtype ? 0 : get(&a->out_bias, i, 0, 0, 0);
        put(&a->out, row, t, i, 0, get(&a->out, row, t, i, 0) * factor + bias);
    }
}

lr_status reference_rescale(const job *j, const lr_tensor *norm_input) {
    for (int64_t row = 0; row < j->size.of[BATCH]; row++)
        for (int64_t t = 0; t < j->size.of[TIME]; t++)
            rescale_token(&j->args.mamba2, norm_input, row, t);
    return LR_OK;
}
