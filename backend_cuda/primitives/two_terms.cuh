// Operands that are held as the sum of two 16-bit terms, which doubles their precision.
//
// The delta rule needs them in ill-conditioned chunks (core/families/conditioning.h). There its
// sums cancel, and the rounding errors of single terms would not.
#ifndef BACKEND_CUDA_PRIMITIVES_TWO_TERMS_CUH
#define BACKEND_CUDA_PRIMITIVES_TWO_TERMS_CUH

#include "backend_cuda/primitives/tile.cuh"

struct TwoTerms {
    Fragment high; // the rounded value
    Fragment low;  // what that rounding lost
};

template <class T>
DEVICE TwoTerms pack_two_terms(const Accumulator &a, float factor = 1) {
    const Fragment high = pack<T>(a, factor);
    Accumulator rest = unpack<T>(high);
    UNROLLED (e, 8)
        rest.x[e] = fmaf(a.x[e], factor, -rest.x[e]);
    return {high, pack<T>(rest)};
}

// One term or two, for code that serves both precisions.
template <bool TWO>
using Terms = std::conditional_t<TWO, TwoTerms, Fragment>;

template <class T, bool TWO>
DEVICE Terms<TWO> pack_terms(const Accumulator &a, float factor = 1) {
    if constexpr (TWO)
        return pack_two_terms<T>(a, factor);
    else
        return pack<T>(a, factor);
}

// c += a b^T
template <class T>
DEVICE void multiply(Accumulator &c, const TwoTerms &a, const Fragment &b) {
    multiply<T>(c, a.low, b);
    multiply<T>(c, a.high, b);
}

// The product of the two low terms is below the precision of either side.
template <class T>
DEVICE void multiply(Accumulator &c, const TwoTerms &a, const TwoTerms &b) {
    multiply<T>(c, a.high, b.low);
    multiply<T>(c, a, b.high);
}

DEVICE TwoTerms transpose(const TwoTerms &terms) {
    return {transpose(terms.high), transpose(terms.low)};
}

#endif
