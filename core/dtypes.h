/* The element types. This table is the only place that knows their sizes. */
#ifndef CORE_DTYPES_H
#define CORE_DTYPES_H

#include "core/arithmetic.h"

#include <assert.h>
#include <linrec/linrec.h>
#include <stdbool.h>

/* X(type, name, bits) */
/* clang-format off */
#define DTYPES(X)                                                                                  \
    X(LR_F32, "f32", 32) X(LR_F16, "f16", 16) X(LR_BF16, "bf16", 16)                               \
    X(LR_I32, "i32", 32) X(LR_I64, "i64", 64) X(LR_BYTE, "byte", 8)                                \
    X(LR_F8_E4M3, "f8_e4m3", 8) X(LR_I8, "i8", 8)
/* clang-format on */

#define DTYPE_BYTES(type, name, bits) type##_BYTES = (bits) / 8,
enum { DTYPES(DTYPE_BYTES) };

static inline bool is_float(int32_t dtype) {
    return dtype == LR_F32 || dtype == LR_F16 || dtype == LR_BF16;
}

static inline bool is_index(int32_t dtype) {
    return dtype == LR_I32 || dtype == LR_I64;
}

ANYWHERE bool is_quantised(int32_t dtype) {
    return dtype == LR_F8_E4M3 || dtype == LR_I8;
}

/* Returns the size of a float type in one comparison, for kernels. */
ANYWHERE int float_bytes(int32_t dtype) {
    static_assert(LR_F16_BYTES == LR_BF16_BYTES, "only f32 differs from the others");
    return dtype == LR_F32 ? LR_F32_BYTES : LR_F16_BYTES;
}

#endif
