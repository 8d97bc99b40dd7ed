/* Activation functions of vectors. Each is within a few units in the last place, and passes a NaN
 * through. */
#ifndef BACKEND_CPU_PRIMITIVES_SIMD_FUNCTIONS_H
#define BACKEND_CPU_PRIMITIVES_SIMD_FUNCTIONS_H

#include "backend_cpu/primitives/simd/simd.h"

#include <float.h>

#define LOG2_E 1.44269504F
#define LN_2 0.693147181F

/* Evaluates a polynomial by Horner's rule. The terms start with the highest power. */
INLINE vec vec_polynomial(vec x, const float *terms, int count) {
    vec sum = vec_splat(terms[0]);
    UNROLLED (i, count - 1)
        sum = vec_fma(sum, x, vec_splat(terms[i + 1]));
    return sum;
}

INLINE vec vec_abs(vec x) {
    return (vec)((vec_u32)x & 0x7fffffff);
}

/* A minimax polynomial of 2^x for |x| up to 1/2. It is within 1.3e-7, and closer still near 0,
 * where a decay's error would add up over a long memory. */
static const float EXP2_TERMS[] = {0.00131949333F, 0.00967101019F, 0.0555094009F,
                                   0.240222524F,   0.693146865F,   1};

/* Adding this leaves the nearest whole number in the low bits. */
#define ROUNDER 0x1.8p23F

/* An exponent, split into a fraction of at most 1/2 and a whole number in the form that vec_scale
 * takes. */
typedef struct {
    vec fraction;
    vec whole;
} exponent;

#ifdef HAS_SCALE
INLINE exponent split_exponent(vec x) {
    const vec fraction = vec_fraction(x);
    return (exponent){fraction, x - fraction};
}

INLINE vec add_scaled(vec sum, vec x, exponent e) {
    return sum + vec_scale(x, e.whole);
}
#else
/* The ends of the clamp give 0 and infinity. */
INLINE exponent split_exponent(vec x) {
    x = vec_at_most(vec_at_least(x, vec_splat(-127)), vec_splat(128));
    const vec biased = x + (ROUNDER + 127);
    return (exponent){x - (biased - (ROUNDER + 127)), (vec)((vec_u32)biased << 23)};
}

INLINE vec vec_scale(vec x, vec whole) {
    return x * whole;
}

INLINE vec add_scaled(vec sum, vec x, exponent e) {
    return vec_fma(x, e.whole, sum);
}
#endif

INLINE vec vec_exp2(vec x) {
    const exponent e = split_exponent(x);
    return vec_scale(vec_polynomial(e.fraction, EXP2_TERMS, 6), e.whole);
}

/* Computes 2^(a b[i]) for up to four b, where each |a b| is known to be below MODERATE. That takes
 * two thirds of vec_exp2's time. The four are interleaved by hand, because one alone is too long a
 * dependency chain for the processor to overlap with the next. */
enum { MODERATE = 125 };

INLINE void vec_exp2_moderate(vec a, const vec *b, int count, vec *powers) {
    vec rounded[4];
    vec fraction[4];
    UNROLLED (i, count)
        rounded[i] = vec_fma(a, b[i], vec_splat(ROUNDER));
    UNROLLED (i, count) {
        fraction[i] = vec_fma(a, b[i], ROUNDER - rounded[i]);
        powers[i] = vec_splat(EXP2_TERMS[0]);
    }
    UNROLLED (term, 5)
        UNROLLED (i, count)
            powers[i] = vec_fma(powers[i], fraction[i], vec_splat(EXP2_TERMS[term + 1]));
    UNROLLED (i, count)
        powers[i] = (vec)((vec_u32)powers[i] + ((vec_u32)rounded[i] << 23));
}

INLINE vec vec_exp_of_minus_abs(vec x) {
    return vec_exp2(vec_abs(x) * -LOG2_E);
}

INLINE vec vec_sigmoid(vec x) {
    return 1 / (1 + vec_exp2(x * -LOG2_E));
}

/* Computes 1 + exp(-x) for up to four vectors, which are interleaved for the same reason. */
INLINE void vec_logistic_divisors(const vec *x, int count, vec *divisors) {
    exponent parts[4];
    vec power[4];
    UNROLLED (i, count) {
        parts[i] = split_exponent(x[i] * -LOG2_E);
        power[i] = vec_splat(EXP2_TERMS[0]);
    }
    UNROLLED (term, 5)
        UNROLLED (i, count)
            power[i] = vec_fma(power[i], parts[i].fraction, vec_splat(EXP2_TERMS[term + 1]));
    UNROLLED (i, count)
        divisors[i] = add_scaled(vec_splat(1), power[i], parts[i]);
}

/* Replaces x by x sigmoid(x). */
INLINE void vec_silu_each(vec *x, int count) {
    vec divisors[4];
    vec_logistic_divisors(x, count, divisors);
    UNROLLED (i, count)
        x[i] /= divisors[i];
}

typedef struct {
    vec value;
    vec slope;
} silu_pair;

INLINE void vec_silu_and_slope_each(const vec *x, int count, silu_pair *pairs) {
    vec divisors[4];
    vec_logistic_divisors(x, count, divisors);
    UNROLLED (i, count) {
        const vec sigmoid = 1 / divisors[i];
        pairs[i].value = x[i] * sigmoid;
        pairs[i].slope = vec_fma(pairs[i].value, 1 - sigmoid, sigmoid);
    }
}

INLINE silu_pair vec_silu_and_slope(vec x) {
    silu_pair pair;
    vec_silu_and_slope_each(&x, 1, &pair);
    return pair;
}

INLINE vec vec_silu(vec x) {
    vec_silu_each(&x, 1);
    return x;
}

/* Computes max(x, 0) + log(1 + exp(-|x|)), with a minimax polynomial whose relative error is within
 * 2.2e-7. */
INLINE vec vec_softplus(vec x) {
    static const float terms[] = {-0.00877894588F, 0.0449866082F, -0.109022864F, 0.17847205F,
                                  -0.245368651F,   0.332840636F,  -0.499981803F, 1};
    const vec e = vec_exp_of_minus_abs(x);
    return vec_fma(vec_polynomial(e, terms, 8), e, vec_at_least(x, vec_splat(0)));
}

/* Replaces -inf by the least float, so that a log decay can be multiplied by 0. */
INLINE vec vec_finite_decay(vec log_decay) {
    return vec_at_least(log_decay, vec_splat(-FLT_MAX));
}

#endif
