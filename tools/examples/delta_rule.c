#include <linrec/ops.h>
#include <stdio.h>
#include <stdlib.h>

static void check(lr_status status) {
    if (status != LR_OK) {
        fprintf(stderr, "%s\n", lr_last_error());
        exit(1);
    }
}

/* Two tokens of one head, copied to the context's device. */
static lr_tensor upload(lr_context *ctx, int32_t rank, float *values, lr_tensor *host) {
    const int64_t shape[] = {1, 2, 1, 2}; /* batch, time, heads, head size */
    lr_tensor device;
    check(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, rank, shape, host));
    check(lr_tensor_alloc(ctx, LR_F32, rank, shape, &device));
    check(lr_tensor_copy(ctx, &device, host, NULL));
    return device;
}

int main(void) {
    lr_context *ctx;
    check(lr_context_create(NULL, &ctx)); /* LINREC_BACKEND, or else the best device */

    /* Store (3, 4) under one key and (5, 6) under another, and ask twice for the first. */
    float q[] = {1, 0, 1, 0}, k[] = {1, 0, 0, 1}, v[] = {3, 4, 5, 6}, beta[] = {1, 1}, out[4] = {0};
    lr_tensor host;
    lr_gated_delta_args args = {.size = sizeof args, .scale = 1};
    args.q = upload(ctx, 4, q, &host);
    args.k = upload(ctx, 4, k, &host);
    args.v = upload(ctx, 4, v, &host);
    args.beta = upload(ctx, 3, beta, &host);
    args.out = upload(ctx, 4, out, &host);

    check(lr_gated_delta(ctx, &args, NULL));
    check(lr_tensor_copy(ctx, &host, &args.out, NULL));
    printf("%g %g %g %g\n", out[0], out[1], out[2], out[3]); /* 3 4 3 4 */

    lr_tensor *tensors[] = {&args.q, &args.k, &args.v, &args.beta, &args.out};
    for (int i = 0; i < 5; i++)
        lr_tensor_free(ctx, tensors[i]);
    lr_context_destroy(ctx);
    return 0;
}
