// The gates: turns each op's own inputs into what the kernels multiply by, for every form and both
// passes.
#include "backend_opencl/linear_attention/calls.h"
#include "backend_opencl/primitives/functions.cl"

INLINE float norm_factor(bool l2norm, float squares) {
    return l2norm ? rsqrt(squares + 1e-6f) : 1.0f;
}

typedef struct {
    float delta; // ssd's step size, which is its beta
    float log_decay;
    float slope; // the derivative of delta by dt
} ssd_step;

// `raw` is dt + dt_bias. The clamp keeps a NaN, which fmin and fmax would not.
INLINE ssd_step find_step(float raw, float A, bool uses_softplus, float low, float high) {
    const float free = uses_softplus ? softplus(raw) : raw;
    const float delta = free < low ? low : free > high ? high : free;
    const float slope = free < low || free > high ? 0.0f : uses_softplus ? sigmoid(raw) : 1.0f;
    const ssd_step step = {delta, delta * finite_decay(A), slope};
    return step;
}

// Does the same from the bits that a kernel has loaded.
INLINE ssd_step step_from_bits(attention_call c, uint dt, uint dt_bias, uint A) {
    const float raw = bits_to_float(dt, c.beta.dtype) + bits_to_float(dt_bias, c.dt_bias.dtype);
    return find_step(raw, bits_to_float(A, c.A.dtype), c.softplus, c.dt_min, c.dt_max);
}
