#include "quantised.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { E4M3_NAN = 0x7f };

int32_t parse_code_type(const char *text) {
    static const char *const names[][8] = {
        {"f8_e4m3", "f8", "fp8", "e4m3", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"},
        {"i8", "int8", "torch.int8"},
    };
    for (int i = 0; i < 2; i++)
        for (const char *const *name = names[i]; *name; name++)
            if (is_spelling_of(text, *name))
                return i ? LR_I8 : LR_F8_E4M3;
    return 0;
}

static float decode(int32_t dtype, uint8_t code) {
    if (dtype == LR_I8)
        return (int8_t)code;
    const int exponent = code >> 3 & 15;
    const float steps = (float)((exponent ? 8 : 0) + (code & 7));
    const float size =
        (code & 0x7f) == E4M3_NAN ? NAN : ldexpf(steps, (exponent ? exponent : 1) - 10);
    return code & 0x80 ? -size : size;
}

static uint8_t encode(int32_t dtype, float value) {
    if (dtype == LR_I8)
        return (uint8_t)(int)(value < -128 ? -128 : value < 127 ? rintf(value) : 127);
    const float size = fabsf(value) > 448 ? 448 : fabsf(value);
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const uint32_t code = isnan(size)      ? E4M3_NAN
                          : size < 0x1p-6F ? (uint32_t)rintf(size * 512)
                                           : normal;
    return (uint8_t)(code | (signbit(value) ? 0x80 : 0));
}

bool copy_values(lr_context *context, const lr_tensor *to, const lr_tensor *from) {
    const bool encodes = is_code_type(to->dtype);
    if (encodes == is_code_type(from->dtype))
        return ok(lr_tensor_copy(context, to, from, NULL));
    const int64_t count = lr_tensor_elements(to);
    const int32_t dtype = encodes ? to->dtype : from->dtype;
    float *values = encodes ? from->data : to->data;
    uint8_t *bytes = allocate(count, 1);
    lr_tensor codes = encodes ? *from : *to;
    codes.data = bytes;
    codes.dtype = dtype;

    for (int64_t i = 0; i < count && encodes; i++)
        bytes[i] = encode(dtype, values[i]);
    const bool done =
        ok(lr_tensor_copy(context, encodes ? to : &codes, encodes ? &codes : from, NULL));
    float table[256];
    for (int code = 0; code < 256; code++)
        table[code] = decode(dtype, (uint8_t)code);
    for (int64_t i = 0; i < count && !encodes; i++)
        values[i] = table[bytes[i]];
    free(bytes);
    return done;
}
