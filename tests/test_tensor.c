/* Views, and copies within and across devices. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static lr_tensor wrap(void *data, int32_t dtype, int32_t rank, const int64_t *shape) {
    lr_tensor view;
    require_ok(lr_tensor_wrap(data, LR_MEMORY_HOST, dtype, rank, shape, &view));
    return view;
}

/* Converts on the device, which the host's side of a copy would otherwise do. */
static void convert(lr_context *context, void *to, int32_t to_type, const void *from,
                    int32_t from_type, int64_t count) {
    const lr_tensor host[] = {wrap((void *)from, from_type, 1, &count),
                              wrap(to, to_type, 1, &count)};
    lr_tensor device[2];
    for (int i = 0; i < 2; i++)
        require_ok(lr_tensor_alloc(context, host[i].dtype, 1, &count, &device[i]));
    require_ok(lr_tensor_copy(context, &device[0], &host[0], NULL));
    require_ok(lr_tensor_copy(context, &device[1], &device[0], NULL));
    require_ok(lr_tensor_copy(context, &host[1], &device[1], NULL));
    for (int i = 0; i < 2; i++)
        lr_tensor_free(context, &device[i]);
}

static void floats_round_to_nearest_even(void **state) {
    enum { COUNT = 10 };
    static const float wide[COUNT] = {1,         -0.0F,    0x1.002p0F, 0x1.006p0F, 0x1.01p0F,
                                      0x1.03p0F, 0x1p-24F, 65519,      65520,      -INFINITY};
    static const uint16_t f16[COUNT] = {0x3c00, 0x8000, 0x3c00, 0x3c02, 0x3c04,
                                        0x3c0c, 0x0001, 0x7bff, 0x7c00, 0xfc00};
    static const uint16_t bf16[COUNT] = {0x3f80, 0x8000, 0x3f80, 0x3f80, 0x3f80,
                                         0x3f82, 0x3380, 0x4780, 0x4780, 0xff80};
    lr_context *context = target_context(((const trial *)*state)->target);
    uint16_t got[COUNT];
    convert(context, got, LR_F16, wide, LR_F32, COUNT);
    assert_memory_equal(got, f16, sizeof got);
    convert(context, got, LR_BF16, wide, LR_F32, COUNT);
    assert_memory_equal(got, bf16, sizeof got);
}

static void narrow_floats_survive_a_round_trip(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    const int step = largest_tier(NULL) == TINY ? 251 : 1;
    const int count = 65536 / step;
    uint16_t *narrow = allocate(count, sizeof *narrow);
    uint16_t *back = allocate(count, sizeof *back);
    float *wide = allocate(count, sizeof *wide);
    for (int i = 0; i < count; i++)
        narrow[i] = (uint16_t)(i * step);
    for (int32_t dtype = LR_F16; dtype <= LR_BF16; dtype++) {
        const int infinity = dtype == LR_F16 ? 0x7c00 : 0x7f80;
        convert(context, wide, LR_F32, narrow, dtype, count);
        convert(context, back, dtype, wide, LR_F32, count);
        for (int i = 0; i < count; i++)
            if ((narrow[i] & 0x7fff) > infinity)
                assert_true(isnan(wide[i]) && (back[i] & 0x7fff) > infinity);
            else
                assert_int_equal(back[i], narrow[i]);
    }
    free(narrow);
    free(back);
    free(wide);
}

static void indices_saturate(void **state) {
    static const int64_t wide[] = {-7, INT64_C(1) << 32, INT64_MIN};
    static const int32_t narrow[] = {-7, INT32_MAX, INT32_MIN};
    int32_t got[3];
    convert(target_context(((const trial *)*state)->target), got, LR_I32, wide, LR_I64, 3);
    assert_memory_equal(got, narrow, sizeof got);
}

static void views_slice_and_permute(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    float values[2][3][4];
    float got[2][2][3];
    for (int i = 0; i < 24; i++)
        values[i / 12][i / 4 % 3][i % 4] = (float)i;
    const lr_tensor from = wrap(values, LR_F32, 3, (int64_t[]){2, 3, 4});
    const lr_tensor to = wrap(got, LR_F32, 3, (int64_t[]){2, 2, 3});
    lr_tensor device;
    lr_tensor view;
    require_ok(lr_tensor_alloc(context, LR_BF16, 3, from.shape, &device));
    require_ok(lr_tensor_copy(context, &device, &from, NULL));
    require_ok(lr_tensor_slice(&device, 2, 1, 3, &view));
    require_ok(lr_tensor_permute(&view, (int32_t[]){2, 0, 1}, &view));
    require_ok(lr_tensor_copy(context, &to, &view, NULL));
    for (int i = 0; i < 12; i++)
        assert_true(got[i / 6][i / 3 % 2][i % 3] == values[i / 3 % 2][i % 3][1 + i / 6]);

    require_refusal(lr_tensor_slice(&device, 2, 3, 5, &view), LR_ERROR_INVALID, "[3, 5)");
    require_refusal(lr_tensor_slice(&device, 3, 0, 1, &view), LR_ERROR_INVALID, "axis is 3");
    require_refusal(lr_tensor_permute(&device, (int32_t[]){0, 0, 1}, &view), LR_ERROR_INVALID,
                    "order[1]");
    require_refusal(lr_tensor_copy(context, &to, &device, NULL), LR_ERROR_INVALID, "shape[1]");
    view = from;
    view.dtype = LR_I32;
    require_refusal(lr_tensor_copy(context, &view, &device, NULL), LR_ERROR_INVALID, "convert");
    lr_tensor_free(context, &device);
    assert_int_equal(device.dtype, 0);
    require_refusal(lr_tensor_alloc(context, LR_F32, 2, (int64_t[]){INT32_MAX, INT32_MAX}, &device),
                    LR_ERROR_UNSUPPORTED, "limit");
}

static void interleaved_slices_do_not_overlap(void **state) {
    (void)state;
    float fused[3][4] = {{1, 2}, {3, 4}, {5, 6}};
    const lr_tensor whole = wrap(fused, LR_F32, 2, (int64_t[]){3, 4});
    lr_tensor part[3];
    for (int i = 0; i < 3; i++)
        require_ok(lr_tensor_slice(&whole, 1, i, i + 2, &part[i]));
    require_ok(lr_tensor_copy(reference_context(), &part[2], &part[0], NULL));
    assert_true(fused[2][2] == 5 && fused[2][3] == 6);
    require_refusal(lr_tensor_copy(reference_context(), &part[1], &part[0], NULL), LR_ERROR_INVALID,
                    "overlaps");
}

void add_tensor_tests(void) {
#define ADD(function, where) add_test(function, (trial){.target = (where)}, "tensor/" #function)
    ADD(interleaved_slices_do_not_overlap, NULL);
    for (const target *t = targets; t->name; t++) {
        if (t->setting)
            continue;
        ADD(floats_round_to_nearest_even, t);
        ADD(narrow_floats_survive_a_round_trip, t);
        ADD(indices_saturate, t);
        ADD(views_slice_and_permute, t);
    }
}
