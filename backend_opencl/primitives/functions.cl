// Activation functions.
#include "backend_opencl/primitives/prelude.cl"

#define LOG2_E 1.44269504f

// Native functions may be far less accurate than f32, and on Intel's CPU runtime they are. NVIDIA's
// are accurate, but its native_exp2 spends three extra instructions on denormal results.
#ifdef __NV_CL_C_VERSION
#define reciprocal native_recip

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#else
#define reciprocal(x) (1 / (x))
#define power_of_two exp2
#endif

INLINE float exponential(float x) {
    return power_of_two(x * LOG2_E);
}

// Replaces -inf by the lowest float, so that multiplying a log decay by 0 gives 0.
INLINE float finite_decay(float log_decay) {
    return log_decay < -FLT_MAX ? -FLT_MAX : log_decay;
}

INLINE float sigmoid(float value) {
    return reciprocal(1 + exponential(-value));
}

// Where the sigmoid is near 1, subtracting it from 1 would lose the derivative.
INLINE float sigmoid_slope(float value) {
    const float small = sigmoid(-fabs(value));
    return fma(-small, small, small);
}

INLINE float silu(float value) {
    return value * sigmoid(value);
}

INLINE float silu_slope(float value) {
    const float s = sigmoid(value);
    return fma(value * s, 1 - s, s);
}

// Computes max(value, 0) + log(1 + e) with e = exp(-|value|), by a minimax polynomial with a
// relative error within 2.2e-7.
INLINE float softplus(float value) {
    const float e = exponential(-fabs(value));
    float series = fma(-0.00877894588f, e, 0.0449866082f);
    series = fma(fma(fma(series, e, -0.109022864f), e, 0.17847205f), e, -0.245368651f);
    series = fma(fma(fma(series, e, 0.332840636f), e, -0.499981803f), e, 1.0f);
    return fma(series, e, fmax(value, 0.0f));
}
