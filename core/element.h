/* Single elements of host memory, of any type. The conversions round to nearest even and do not
 * depend on whether the processor flushes denormals. */
#ifndef CORE_ELEMENT_H
#define CORE_ELEMENT_H

#include <linrec/linrec.h>
#include <string.h>

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float from_bf16(uint16_t half) {
    return float_of((uint32_t)half << 16);
}

static inline uint16_t to_bf16(float value) {
    const uint32_t bits = bits_of(value);
    if (value != value)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

enum { F16_REBIAS = (127 - 15) << 23 }; /* between the two exponent fields */

static inline float from_f16(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    const uint32_t magnitude = half & 0x7fff;
    if (magnitude < 0x0400) /* denormal */
        return float_of(sign | bits_of((float)magnitude * 0x1p-24F));
    if (magnitude >= 0x7c00) /* infinite or NaN */
        return float_of(sign | 0x7f800000 | magnitude << 13);
    return float_of(sign | ((magnitude << 13) + F16_REBIAS));
}

static inline uint16_t to_f16(float value) {
    const uint32_t sign = bits_of(value) >> 16 & 0x8000;
    const uint32_t magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude >= bits_of(65520.0F))
        return (uint16_t)(sign | (value != value ? 0x7e00 : 0x7c00));
    if (magnitude < bits_of(0x1p-14F)) /* beside 0.5, f32's last place is a denormal f16's */
        return (uint16_t)(sign | (bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F)));
    return (uint16_t)(sign | (magnitude - F16_REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

/* E4M3 has the upper bits of an f16 whose exponent is 8 lower, and one NaN of each sign. */
static inline float from_e4m3(uint8_t code) {
    const int magnitude = (code & 0x7f) == 0x7f ? 0x7e00 : (code & 0x7f) << 7;
    return 256 * from_f16((uint16_t)((code & 0x80) << 8 | magnitude));
}

/* Returns an element of a quantised weight, before its scale. */
static inline float load_code(const void *base, int32_t dtype, int64_t index) {
    return dtype == LR_I8 ? (float)((const int8_t *)base)[index]
                          : from_e4m3(((const uint8_t *)base)[index]);
}

static inline float load_float(const void *base, int32_t dtype, int64_t index) {
    if (dtype == LR_F32)
        return ((const float *)base)[index];
    const uint16_t half = ((const uint16_t *)base)[index];
    return dtype == LR_F16 ? from_f16(half) : from_bf16(half);
}

static inline void store_float(void *base, int32_t dtype, int64_t index, float value) {
    if (dtype == LR_F32)
        ((float *)base)[index] = value;
    else
        ((uint16_t *)base)[index] = dtype == LR_F16 ? to_f16(value) : to_bf16(value);
}

static inline int64_t load_index(const void *base, int32_t dtype, int64_t index) {
    return dtype == LR_I32 ? ((const int32_t *)base)[index] : ((const int64_t *)base)[index];
}

#endif
