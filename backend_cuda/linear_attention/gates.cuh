// From dt to a token's step and decay, for every form of the Mamba-2 scan.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_GATES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_GATES_CUH

#include "backend_cuda/linear_attention/ssd.h"
#include "backend_cuda/primitives/functions.cuh"

// All zeros for a token that does not exist, which then changes nothing.
struct Step {
    float delta;
    float log_decay;
};

struct HeadRates {
    PendingLoad A;
    PendingLoad bias;

    HeadRates() = default;

    DEVICE HeadRates(const ssd_call &c, int head)
        : A(request_if(true, element_at(c.A, head, 0, 0), c.A.dtype)),
          bias(request_if(true, element_at(c.dt_bias, head, 0, 0), c.dt_bias.dtype)) {}

    // The clamp keeps a NaN, which fminf and fmaxf would not.
    DEVICE Step step(const ssd_call &c, PendingLoad dt, bool exists = true) const {
        const float raw = dt.value(c.dt.dtype) + bias.value(c.dt_bias.dtype);
        const float free = c.softplus ? softplus(raw) : raw;
        const float delta = free < c.dt_min ? c.dt_min : free > c.dt_max ? c.dt_max : free;
        return exists ? Step{delta, delta * finite_decay(A.value(c.A.dtype))} : Step{};
    }
};

// D, for one column.
DEVICE PendingLoad request_skip(const ssd_call &c, int head, int column) {
    return request_if(column < c.head_dim, element_at(c.D, head, column, 0), c.D.dtype);
}

#endif
