// Activation functions on the special-function unit, each within a few units in the last place.
#ifndef BACKEND_CUDA_PRIMITIVES_FUNCTIONS_CUH
#define BACKEND_CUDA_PRIMITIVES_FUNCTIONS_CUH

#include "backend_cuda/primitives/element.cuh"

#include <cfloat>
#include <initializer_list>

constexpr float LOG2_E = 1.44269504F;
constexpr float LN_2 = 0.693147181F;
constexpr float L2_EPSILON = 1e-6F; // of qk_l2norm

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float exponential(float x) {
    return power_of_two(x * LOG2_E);
}

// Replaces -inf by the lowest float, so that multiplying a log decay by 0 gives 0.
DEVICE float finite_decay(float log_decay) {
    return log_decay < -FLT_MAX ? -FLT_MAX : log_decay;
}

// Decays are differences of running sums, in which one huge step would swallow those after it. A
// step of exp(-30) forgets just as well, so steps are bounded there. fmaxf would hide a NaN.
constexpr float STRONGEST_DECAY = -30;

DEVICE float bounded_log2(float log_decay) {
    return LOG2_E * (log_decay < STRONGEST_DECAY ? STRONGEST_DECAY : log_decay);
}

DEVICE float sigmoid(float x) {
    return reciprocal(1 + exponential(-x));
}

// Where the sigmoid is near 1, subtracting it from 1 would lose the derivative.
DEVICE float sigmoid_slope(float x) {
    const float small = sigmoid(-fabsf(x));
    return fmaf(-small, small, small);
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

// The value of silu and its derivative.
struct Silu {
    float value;
    float slope;

    DEVICE explicit Silu(float x) {
        const float s = sigmoid(x);
        value = x * s;
        slope = fmaf(value, 1 - s, s);
    }
};

// Computes max(x, 0) + log(1 + e) with e = exp(-|x|). The hardware's logarithm would lose a small e
// beside the 1, so this uses a minimax polynomial, with a relative error within 2.2e-7.
DEVICE float softplus(float x) {
    const float e = exponential(-fabsf(x));
    float series = -0.00877894588F;
    for (const float term : {0.0449866082F, -0.109022864F, 0.17847205F, -0.245368651F, 0.332840636F,
                             -0.499981803F, 1.0F})
        series = fmaf(series, e, term);
    return fmaf(series, e, fmaxf(x, 0));
}

// Returns the derivative of softplus from its value, as 1 - exp(-value).
DEVICE float softplus_slope(float value) {
    const float series = value * fmaf(value, fmaf(value, 1.0F / 6, -0.5F), 1);
    return value < 1.0F / 32 ? series : 1 - exponential(-value);
}

#endif
