/* The 8-bit codes of quantised weights, two vectors at a time. */
#ifndef BACKEND_CPU_PRIMITIVES_SIMD_CODES_H
#define BACKEND_CPU_PRIMITIVES_SIMD_CODES_H

#include "backend_cpu/primitives/simd/simd.h"

enum { CODES = 2 * LANES };

typedef struct {
    vec at[2];
} vec_pair;

#ifndef HAS_BYTE_LOADS
INLINE vec_i16 vec_load_bytes_as_i16(const int8_t *from) {
    vec_i16 wide = {0};
    UNROLLED (i, CODES)
        wide[i] = from[i];
    return wide;
}

INLINE vec_mask vec_load_bytes_as_i32(const int8_t *from) {
    vec_mask wide = {0};
    UNROLLED (i, LANES)
        wide[i] = from[i];
    return wide;
}
#endif

/* Loaded codes are still to be multiplied by this, which the caller folds into their scale. */
INLINE float code_unit(int32_t dtype) {
    return dtype == LR_I8 ? 1 : 256;
}

typedef union {
    uint16_t __attribute__((vector_size(sizeof(vec)))) both;
    vec_u16 half[2];
} f16_pair;

/* An E4M3 code that is sign-extended and shifted by 7 is an f16, except that it has its sign in the
 * exponent's top bit too. Adding 1 to the code flips that bit only for a NaN, so the exclusive or
 * clears it in a number, and sets it in a NaN. No f32 denormal arises, which would be slow. */
INLINE f16_pair vec_load_e4m3_as_f16(const int8_t *from) {
    f16_pair f16;
    f16.both = (__typeof__(f16.both))vec_load_bytes_as_i16(from) << 7;
    f16.both ^= (f16.both + 0x80) & 0x4000;
    return f16;
}

INLINE vec_pair vec_load_codes(const int8_t *from, int32_t dtype) {
    if (dtype == LR_I8)
        return (vec_pair){{__builtin_convertvector(vec_load_bytes_as_i32(from), vec),
                           __builtin_convertvector(vec_load_bytes_as_i32(from + LANES), vec)}};
    const f16_pair f16 = vec_load_e4m3_as_f16(from);
    return (vec_pair){{vec_from_f16(f16.half[0]), vec_from_f16(f16.half[1])}};
}

/* The same for at most `count` codes. The other lanes load as 0. */
INLINE vec_pair vec_load_some_codes(const int8_t *from, int32_t dtype, int64_t count) {
    if (__builtin_expect(count >= CODES, 1))
        return vec_load_codes(from, dtype);
    int8_t few[CODES] = {0};
    memcpy(few, from, (size_t)count);
    return vec_load_codes(few, dtype);
}

#endif
