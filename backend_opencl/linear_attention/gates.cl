// The gates: turns each op's own inputs into what the kernels multiply by, for every form and both
// passes.
#include "backend_opencl/linear_attention/calls.h"
#include "backend_opencl/primitives/functions.cl"

INLINE float norm_factor(bool l2norm, float squares) {
    return l2norm ? rsqrt(squares + 1e-6f) : 1.0f;
}

// The log_decay of any op but ssd, with its derivatives.
typedef struct {
    float log;
    float by_dt; // or by log_decay itself
    float by_A_log;
} delta_decay;

// `given` is log_decay, or dt + dt_bias. Values are kept finite, so that a gradient of 0 stays 0.
INLINE delta_decay find_decay(float given, float A_log, gate_options o) {
    delta_decay decay = {given, 1, 0};
    if (!o.raw_decay)
        return decay;
    const float rate = -finite_decay(-exponential(A_log));
    if (o.decay_floor == 0) {
        decay.log = decay.by_A_log = finite_decay(-rate * softplus(given));
        decay.by_dt = -rate * sigmoid(given);
        return decay;
    }
    const float x = finite_decay(-finite_decay(-rate * given));
    const float by_x = o.decay_floor * sigmoid_slope(x);
    decay.log = o.decay_floor * sigmoid(x);
    decay.by_dt = by_x * rate;
    decay.by_A_log = by_x * x;
    return decay;
}

typedef struct {
    float delta; // ssd's step size, which is its beta
    float log_decay;
    float slope; // the derivative of delta by dt
} ssd_step;

// `raw` is dt + dt_bias. The clamp keeps a NaN, which fmin and fmax would not.
INLINE ssd_step find_step(float raw, float A, gate_options o) {
    if (o.step == STEP_OF_ONE) {
        const ssd_step unit = {1, find_decay(raw, A, o).log, 0};
        return unit;
    }
    const float free = o.step ? softplus(raw) : raw;
    const float delta = free < o.dt_min ? o.dt_min : free > o.dt_max ? o.dt_max : free;
    const float slope = free < o.dt_min || free > o.dt_max ? 0.0f : o.step ? sigmoid(raw) : 1.0f;
    const ssd_step step = {delta, delta * finite_decay(A), slope};
    return step;
}

// Does the same from the bits that a kernel has loaded.
INLINE ssd_step step_from_bits(attention_call c, uint dt, uint dt_bias, uint A) {
    const float raw = bits_to_float(dt, c.beta.dtype) + bits_to_float(dt_bias, c.dt_bias.dtype);
    return find_step(raw, bits_to_float(A, c.A.dtype), c.options);
}

INLINE float find_beta(float given, gate_options o) {
    return o.beta_max != 0 ? o.beta_max * sigmoid(given) : given;
}

INLINE float beta_slope(float given, gate_options o) {
    return o.beta_max != 0 ? o.beta_max * sigmoid_slope(given) : 1.0f;
}

// These two give the delta rule's gates from the bits that a kernel has loaded.
INLINE float log_decay_from_bits(attention_call c, uint given, uint dt_bias, uint A_log) {
    const float sum =
        bits_to_float(given, c.log_decay.dtype) + bits_to_float(dt_bias, c.dt_bias.dtype);
    return find_decay(sum, bits_to_float(A_log, c.A.dtype), c.options).log;
}

INLINE float beta_from_bits(attention_call c, uint given) {
    return find_beta(bits_to_float(given, c.beta.dtype), c.options);
}
