/* A program written against release 0.1. It must build and pass with every later release, and so is
 * never edited. It calls every op, and opens the exported state that its argument names. */
#include <linrec/serving.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(holds)                                                                               \
    ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, lr_last_error()), exit(1)))

static lr_context *context;

/* The shape ends at the first 0. */
static lr_tensor view(float *values, const int64_t *shape) {
    int32_t rank = 0;
    while (shape[rank])
        rank++;
    lr_tensor t;
    CHECK(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, rank, shape, &t) == LR_OK);
    return t;
}
#define VIEW(values, ...) view(values, (const int64_t[]){__VA_ARGS__, 0})

static float ones[] = {1, 1, 1, 1}, zeros[4], x[] = {3, 4}, out[2], gradient[2];

static int is(const float *got, float first, float second) {
    return (got[0] - first) * (got[0] - first) + (got[1] - second) * (got[1] - second) < 1e-6F;
}

/* Each op takes the two tokens of x, and gives the gradient of their outputs' sum. */
#define TRAIN(op, input, first, second, first_gradient, second_gradient)                           \
    do {                                                                                           \
        lr_##op##_args grads = {.size = sizeof grads, .input = (op).input, .out = (op).out};       \
        lr_query query = {.size = sizeof query};                                                   \
        grads.input.data = gradient;                                                               \
        grads.out.data = ones;                                                                     \
        CHECK(lr_##op##_query(context, &(op), &query) == LR_OK && query.outputs[0].shape[1] == 2); \
        CHECK(lr_##op(context, &(op), NULL) == LR_OK && is(out, first, second));                   \
        CHECK(lr_##op##_backward(context, &(op), &grads, NULL) == LR_OK);                          \
        CHECK(is(gradient, first_gradient, second_gradient));                                      \
    } while (0)

static void train_each_op(void) {
    const lr_tensor x3 = VIEW(x, 1, 2, 1), out3 = VIEW(out, 1, 2, 1), one3 = VIEW(ones, 1, 2, 1);
    const lr_tensor x4 = VIEW(x, 1, 2, 1, 1), out4 = VIEW(out, 1, 2, 1, 1);
    const lr_tensor one4 = VIEW(ones, 1, 2, 1, 1), zero = VIEW(zeros, 1);

    const lr_gated_delta_args gated_delta = {.size = sizeof gated_delta,
                                             .q = one4,
                                             .k = one4,
                                             .v = x4,
                                             .beta = one3,
                                             .out = out4,
                                             .scale = 2,
                                             .algorithm = LR_ALGORITHM_CHUNKED};
    TRAIN(gated_delta, v, 6, 8, 2, 2);
    const lr_ssd_args ssd = {.size = sizeof ssd,
                             .x = x4,
                             .dt = one3,
                             .A = zero,
                             .B = one4,
                             .C = one4,
                             .out = out4,
                             .dt_max = 0.5F};
    TRAIN(ssd, x, 1.5F, 3.5F, 1, 0.5F);
    const lr_selective_scan_args selective_scan = {.size = sizeof selective_scan,
                                                   .x = x3,
                                                   .dt = one3,
                                                   .A = VIEW(zeros, 1, 1),
                                                   .B = one4,
                                                   .C = one4,
                                                   .out = out3};
    TRAIN(selective_scan, x, 3, 7, 2, 1);
    const lr_wkv4_args wkv4 = {
        .size = sizeof wkv4, .k = one3, .v = x3, .log_decay = zero, .bonus = zero, .out = out3};
    TRAIN(wkv4, v, 3, 3.5F, 1.5F, 0.5F);
    const lr_token_shift_args token_shift = {
        .size = sizeof token_shift, .x = x4, .prev_weight = one3, .curr_weight = one3, .out = out4};
    TRAIN(token_shift, x, 3, 7, 2, 1);
    const lr_causal_conv_args causal_conv = {.size = sizeof causal_conv,
                                             .x = x3,
                                             .weight = VIEW(ones, 1, 2),
                                             .bias = VIEW(ones, 1),
                                             .out = out3};
    TRAIN(causal_conv, x, 4, 8, 2, 1);
    const lr_rms_norm_args rms_norm = {.size = sizeof rms_norm, .x = x4, .out = out4, .eps = 16};
    TRAIN(rms_norm, x, 0.6F, 0.70711F, 0.128F, 0.08839F);

    const lr_linear_args linear = {
        .size = sizeof linear, .x = x3, .weight = VIEW(x, 1, 1), .out = out3};
    CHECK(lr_linear(context, &linear, NULL) == LR_OK && is(out, 9, 12));

    /* The norm of one positive number is 1. */
    static float column[] = {1, 1, 1, 1, 1};
    const lr_mamba2_args mamba2 = {.size = sizeof mamba2,
                                   .x = x3,
                                   .in_weight = VIEW(column, 5, 1),
                                   .conv_weight = VIEW(ones, 3, 1),
                                   .A = zero,
                                   .D = zero,
                                   .dt_bias = zero,
                                   .norm_weight = VIEW(ones, 1),
                                   .out_weight = VIEW(x, 1, 1),
                                   .out = out3,
                                   .groups = 1};
    CHECK(lr_mamba2(context, &mamba2, NULL) == LR_OK && is(out, 3, 3));
}

/* The state has had (3, 4) stored under the key (1, 0), and through the convolution. */
static void continue_request(const char *path) {
    static float key[] = {1, 0}, oldest_tap[] = {1, 0, 1, 0};
    lr_gated_delta_args rule = {.size = sizeof rule,
                                .q = VIEW(key, 1, 1, 1, 2),
                                .k = VIEW(zeros, 1, 1, 1, 2),
                                .v = VIEW(zeros, 1, 1, 1, 2),
                                .beta = VIEW(ones, 1, 1, 1),
                                .out = VIEW(out, 1, 1, 1, 2),
                                .scale = 1};
    lr_causal_conv_args conv = {.size = sizeof conv,
                                .x = VIEW(ones, 1, 1, 2),
                                .weight = VIEW(oldest_tap, 2, 2),
                                .out = VIEW(gradient, 1, 1, 2)};
    char bytes[1024];
    FILE *file = fopen(path, "rb");
    CHECK(file);
    const size_t length = fread(bytes, 1, sizeof bytes, file);
    fclose(file);

    lr_cache *cache;
    const lr_cache_options options = {.size = sizeof options, .slots = 2};
    const lr_batch batch = {.size = sizeof batch, .ids = (const uint64_t[]){7}, .count = 1};
    CHECK(lr_cache_create(context, &options, &cache) == LR_OK);
    CHECK(lr_cache_add_layer(cache, lr_op_find("gated_delta"), &rule, NULL) == LR_OK);
    CHECK(lr_cache_add_layer(cache, lr_op_find("causal_conv"), &conv, &(int32_t){LR_BF16}) ==
          LR_OK);
    CHECK(lr_cache_import(cache, 7, bytes, length, NULL) == LR_OK);
    CHECK(lr_cache_prepare(cache, &batch, NULL) == LR_OK);
    CHECK(lr_cache_bind(cache, 0, &rule) == LR_OK && lr_cache_bind(cache, 1, &conv) == LR_OK);
    CHECK(lr_gated_delta(context, &rule, NULL) == LR_OK && is(out, 3, 4));
    CHECK(lr_causal_conv(context, &conv, NULL) == LR_OK && is(gradient, 3, 4));
    CHECK(lr_cache_release(cache, 8) == LR_ERROR_INVALID);
    lr_cache_destroy(cache);
}

int main(int argc, char **argv) {
    const lr_context_options options = {.size = sizeof options, .backend = "cpu", .threads = 1};
    CHECK(argc == 2 && lr_version() >= LR_VERSION);
    CHECK(lr_context_create(&options, &context) == LR_OK);
    train_each_op();
    continue_request(argv[1]);
    lr_context_destroy(context);
    return 0;
}
