// The gates: turns each op's own inputs into a token's log_decay and beta, for every form and both
// passes.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_GATES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_GATES_CUH

#include "backend_cuda/linear_attention/call.h"
#include "backend_cuda/primitives/functions.cuh"

// One token's gates. They are all zero for a token that does not exist, which then changes nothing.
struct TokenGates {
    float log_decay;
    float beta;
    float slope; // the derivative of beta by the caller's value
    float A;
    // The derivatives of log_decay, as in Decay.
    float by_dt;
    float by_A_log;
};

// The log_decay of any op but ssd, with its derivatives.
struct Decay {
    float log;
    float by_dt; // or by log_decay itself
    float by_A_log;
};

DEVICE float negated_rate(float A_log) {
    return finite_decay(-exponential(A_log));
}

// These take dt + dt_bias. Values are kept finite, so that a gradient of 0 stays 0.
DEVICE Decay decay_by_softplus(float raw, float negated_rate) {
    const float log_decay = finite_decay(negated_rate * softplus(raw));
    return {log_decay, negated_rate * sigmoid(raw), log_decay};
}

DEVICE Decay decay_by_sigmoid(float raw, float negated_rate, float floor) {
    const float x = finite_decay(-finite_decay(negated_rate * raw));
    const float by_x = floor * sigmoid_slope(x);
    return {floor * sigmoid(x), -by_x * negated_rate, by_x * x};
}

// Calls `take(i, decay)` for each of COUNT values of log_decay, or of dt + dt_bias. The branch is
// outside the loop, so that their chains of special functions overlap.
template <int COUNT, class Take>
DEVICE void for_each_decay(const attention_call &c, const float *given, float negated_rate,
                           Take take) {
    if (!c.raw_decay) {
        UNROLLED (i, COUNT)
            take(i, Decay{given[i], 1, 0});
    } else if (c.decay_floor == 0) {
        UNROLLED (i, COUNT)
            take(i, decay_by_softplus(given[i], negated_rate));
    } else {
        UNROLLED (i, COUNT)
            take(i, decay_by_sigmoid(given[i], negated_rate, c.decay_floor));
    }
}

DEVICE float delta_beta(const attention_call &c, PendingLoad given) {
    const float beta = given.value(c.args.beta.dtype);
    return c.beta_max != 0 ? c.beta_max * sigmoid(beta) : beta;
}

DEVICE float beta_slope(const attention_call &c, PendingLoad given) {
    return c.beta_max != 0 ? c.beta_max * sigmoid_slope(given.value(c.args.beta.dtype)) : 1;
}

// Starts loading one token's element of a gate [batch, time, heads].
DEVICE PendingLoad request_gate(const view &gate, const span &tokens, int64_t i, int head) {
    const int64_t t = tokens.begin + i;
    return request_if(t < tokens.end, element_at(gate, tokens.row, t, head), gate.dtype);
}

// The parameters that turn one head's dt into its gates. Except for ssd, A is A_log.
struct HeadRates {
    PendingLoad A;
    PendingLoad bias;

    HeadRates() = default;
    DEVICE HeadRates(const attention_call &c, int head)
        : A(request_if(true, element_at(c.args.A, head, 0, 0), c.args.A.dtype)),
          bias(request_if(true, element_at(c.args.dt_bias, head, 0, 0), c.args.dt_bias.dtype)) {}

    DEVICE Decay decay(const attention_call &c, float given) const {
        if (!c.raw_decay)
            return {given, 1, 0};
        const float raw = given + bias.value(c.args.dt_bias.dtype);
        const float rate = negated_rate(A.value(c.args.A.dtype));
        return c.decay_floor == 0 ? decay_by_softplus(raw, rate)
                                  : decay_by_sigmoid(raw, rate, c.decay_floor);
    }

    DEVICE Decay decay(const attention_call &c, PendingLoad given) const {
        return decay(c, given.value(c.args.log_decay.dtype));
    }

    // Returns the additive update's gates. The clamp keeps a NaN, which fminf and fmaxf would not.
    DEVICE TokenGates step(const attention_call &c, PendingLoad dt, bool exists = true) const {
        if (c.unit_beta) {
            const Decay own = decay(c, dt.value(c.args.beta.dtype));
            return exists ? TokenGates{own.log, 1, 0, 0, own.by_dt, own.by_A_log} : TokenGates{};
        }
        const float raw = dt.value(c.args.beta.dtype) + bias.value(c.args.dt_bias.dtype);
        const float free = c.softplus ? softplus(raw) : raw;
        const float delta = free < c.dt_min ? c.dt_min : free > c.dt_max ? c.dt_max : free;
        const bool clamped = free < c.dt_min || free > c.dt_max;
        const float slope = clamped ? 0 : c.softplus ? sigmoid(raw) : 1;
        const float rate = A.value(c.args.A.dtype);
        return exists ? TokenGates{delta * finite_decay(rate), delta, slope, rate} : TokenGates{};
    }
};

// Loads the gates of token i of a span, for either op.
DEVICE TokenGates load_token_gates(const attention_call &c, const span &tokens, int i, int head) {
    const HeadRates rates(c, head);
    const PendingLoad beta = request_gate(c.args.beta, tokens, i, head);
    const bool exists = tokens.begin + i < tokens.end;
    if (!c.delta_rule)
        return rates.step(c, beta, exists);
    const Decay decay = rates.decay(c, request_gate(c.args.log_decay, tokens, i, head));
    return exists ? TokenGates{decay.log, delta_beta(c, beta), beta_slope(c, beta),
                               0,         decay.by_dt,         decay.by_A_log}
                  : TokenGates{};
}

// Returns G, to base 2, from a chunk's log_decay with two tokens to a lane.
DEVICE float2 running_log2_decay(float2 steps) {
    const float first = bounded_log2(steps.x);
    const float second = bounded_log2(steps.y);
    float sum = first + second;
    UNROLLED (level, 5) {
        const float below = __shfl_up_sync(ALL_LANES, sum, 1 << level);
        sum += lane_index() >= 1 << level ? below : 0;
    }
    return {sum - second, sum};
}

// Starts loading ssd's D for one column.
DEVICE PendingLoad request_skip(const attention_call &c, int head, int column) {
    return request_if(column < c.value_dim, element_at(c.args.D, head, column, 0), c.args.D.dtype);
}

#endif
