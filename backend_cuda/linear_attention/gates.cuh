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
};

// Starts loading one token's element of a gate [batch, time, heads].
DEVICE PendingLoad request_gate(const view &gate, const span &tokens, int64_t i, int head) {
    const int64_t t = tokens.begin + i;
    return request_if(t < tokens.end, element_at(gate, tokens.row, t, head), gate.dtype);
}

// The parameters that turn one head's dt into ssd's step size, which is its beta.
struct HeadRates {
    PendingLoad A;
    PendingLoad bias;

    HeadRates() = default;
    DEVICE HeadRates(const attention_call &c, int head)
        : A(request_if(true, element_at(c.args.A, head, 0, 0), c.args.A.dtype)),
          bias(request_if(true, element_at(c.args.dt_bias, head, 0, 0), c.args.dt_bias.dtype)) {}

    // The clamp keeps a NaN, which fminf and fmaxf would not.
    DEVICE TokenGates step(const attention_call &c, PendingLoad dt, bool exists = true) const {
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
    const attention_views &a = c.args;
    const PendingLoad given = request_gate(a.beta, tokens, i, head);
    if (!c.delta_rule)
        return HeadRates(c, head).step(c, given, tokens.begin + i < tokens.end);
    const PendingLoad log_decay = request_gate(a.log_decay, tokens, i, head);
    return {log_decay.value(a.log_decay.dtype), given.value(a.beta.dtype), 1, 0};
}

// Starts loading ssd's D for one column.
DEVICE PendingLoad request_skip(const attention_call &c, int head, int column) {
    return request_if(column < c.value_dim, element_at(c.args.D, head, column, 0), c.args.D.dtype);
}

#endif
