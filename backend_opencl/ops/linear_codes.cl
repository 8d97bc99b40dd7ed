// The 8-bit codes of quantised weights, and their scales.
#include "backend_opencl/ops/linear.cl"

// What convert_codes gives is still to be multiplied by this, which is folded into the scale.
INLINE float code_unit(int dtype) {
    return dtype == I8 ? 1.0f : 256.0f;
}

// Returns the E4M3 codes in the high bytes of a word's halves as two f16, which are 256 times too
// small. The addition carries into the exponent's top bit only for a NaN. Going through f16 keeps
// the subnormal codes on devices that flush f32's denormals.
INLINE uint e4m3_to_f16(uint word) {
    const uint magnitudes = word >> 1 & 0x3f803f80;
    return (word & 0x80008000) | magnitudes | (magnitudes + 0x00800080 & 0x40004000);
}

// An integer goes into the mantissa of 2^23, which is faster than a conversion on most GPUs.
INLINE vec4 convert_codes(uint word, int dtype) {
    const uint halves[2] = {e4m3_to_f16(word << 8), e4m3_to_f16(word)};
    vec4 four;
    UNROLLED (i, 4)
        four.at[i] = dtype == I8 ? as_float(((word ^ 0x80808080) >> 8 * i & 0xff) | 0x4b000000) -
                                       0x1.0001p23f
                                 : bits_to_float(halves[i % 2] >> 16 * (i / 2), F16);
    return four;
}

// Returns the factor on converted codes of one block.
INLINE float block_factor(const global void *scale, layout l, int dtype, int row_block,
                          int column_block) {
    return code_unit(dtype) *
           (l.dtype ? load_float(scale, l.dtype, position(l, row_block, column_block, 0)) : 1.0f);
}
