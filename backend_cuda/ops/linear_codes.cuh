// The 8-bit codes of quantised weights, as pairs of a 16-bit type. Every code is exact in both f16
// and bf16, and the conversions need only sm_80's instructions.
#ifndef BACKEND_CUDA_OPS_LINEAR_CODES_CUH
#define BACKEND_CUDA_OPS_LINEAR_CODES_CUH

#include "backend_cuda/ops/linear.h"
#include "backend_cuda/primitives/tile.cuh"

// Returns a * b + c, on pairs of T.
template <class T>
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (std::is_same_v<T, f16>)
        asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    else
        asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

constexpr __host__ __device__ uint32_t twice(uint32_t half) {
    return half << 16 | half;
}

// Converts the lower or the upper two codes of a word. E4M3's NaN becomes 480: see nan_marks.
template <class T, int32_t CODE>
DEVICE uint32_t convert_pair(uint32_t word, int upper) {
    constexpr bool F16 = std::is_same_v<T, f16>;
    uint32_t extended; // each code with its sign, in 16 bits
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(upper ? 0xb3a2 : 0x9180));
    if constexpr (CODE == LR_I8) {
        // A code is its low 7 bits minus its top bit. Each goes into the mantissa of a number whose
        // last place is 1, and the subtraction cancels that number.
        constexpr uint32_t BASE = twice(F16 ? 0x6400 : 0x4300);
        return fma_pairs<T>((extended & twice(0x80)) | BASE, twice(F16 ? 0xbc00 : 0xbf80),
                            (extended & twice(0x7f)) | BASE);
    } else {
        // The bits are put in their places, and the product corrects the exponent's bias.
        const uint32_t placed = F16 ? extended << 7 & twice(0xbf80) : extended << 4 & twice(0x87f0);
        return fma_pairs<T>(placed, twice(F16 ? 0x5c00 : 0x7b80), twice(0x8000));
    }
}

// Returns a word that has a bit of NAN_MARKS for each code that is E4M3's NaN. A NaN spoils its
// whole row's sums, so a kernel only has to notice one.
constexpr uint32_t NAN_MARKS = 0x80808080;

template <int32_t CODE>
DEVICE uint32_t nan_marks(uint32_t word) {
    return CODE == LR_I8 ? 0 : (word & 0x7f7f7f7f) + 0x01010101;
}

// Calls `action` with the type of the codes as a constant.
template <class Action>
auto with_code_type(int32_t dtype, Action action) {
    return dtype == LR_I8 ? action(std::integral_constant<int32_t, LR_I8>())
                          : action(std::integral_constant<int32_t, LR_F8_E4M3>());
}

#endif
