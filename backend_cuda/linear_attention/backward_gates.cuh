// A chunk's gates, as every backward kernel sees them.
//
// q and k are never rewritten, and their norms are applied as factors. ssd's keys are normalised
// too, and its beta makes up for that, because C . B can pass f16's range before the step size
// scales it.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_GATES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_GATES_CUH

#include "backend_cuda/common/schedule.cuh"
#include "backend_cuda/linear_attention/gates.cuh"

// The gates of one chunk of one head.
struct alignas(16) Gates {
    // The running sum of log_decay, to base 2. It is in fixed point, so that a difference is as
    // accurate after strong steps as before them.
    int level[TILE_CHUNK];
    float beta[TILE_CHUNK];
    float q_norm[TILE_CHUNK]; // with `scale`
    float k_norm[TILE_CHUNK];
};
static_assert(sizeof(Gates) == BACKWARD_GATES_BYTES);

// The bits of the fraction. A chunk of the strongest steps sums to -2771.
constexpr int LEVEL_BITS = 19;

DEVICE float level_to_log2(int level) {
    return float(level) * (1.0F / (1 << LEVEL_BITS));
}

DEVICE float decay_over(int levels) {
    return power_of_two(level_to_log2(levels));
}

// What the gradient kernel leaves for one chunk of one head, from one slab of keys.
struct GateTerms {
    enum { THROUGH, AFTER, BETA, KINDS };
    // A token's THROUGH term belongs to the gradient of every decay up to and including its own.
    // Its AFTER term belongs to every later decay's.
    float of[KINDS][TILE_CHUNK];
};
static_assert(sizeof(GateTerms) == BACKWARD_TERMS_BYTES);

DEVICE Gates &gates_of(const attention_call &c, int64_t chunk, int head) {
    return static_cast<Gates *>(c.gates)[chunk * c.heads + head];
}

DEVICE GateTerms *terms_of(const attention_call &c, int64_t chunk, int head) {
    return reinterpret_cast<GateTerms *>(c.gate_terms) + (chunk * c.heads + head) * c.slabs;
}

DEVICE float *skips_of(const attention_call &c, int64_t chunk, int head) {
    return c.skip_sums + (chunk * c.heads + head) * c.value_dim;
}

DEVICE bool normalises_keys(const attention_call &c) {
    return c.l2norm || !c.delta_rule;
}

DEVICE float key_epsilon(const attention_call &c) {
    return c.delta_rule ? L2_EPSILON : 1;
}

// The gates of this lane's two tokens of a chunk, which are 2 lane and 2 lane + 1.
struct GatePair {
    int level[2];
    float beta[2];
    float first_log_decay = 0; // without the bound of STRONGEST_DECAY

    DEVICE GatePair(const attention_call &c, const span &tokens, int head) {
        constexpr int GUARD_BITS = 20; // so that rounding does not add up along the chunk
        int64_t steps[2];
        UNROLLED (i, 2) {
            const TokenGates own = load_token_gates(c, tokens, 2 * lane_index() + i, head);
            steps[i] =
                int64_t(bounded_log2(own.log_decay) * float(1LL << (LEVEL_BITS + GUARD_BITS)));
            beta[i] = isnan(own.log_decay) ? own.log_decay : own.beta;
            first_log_decay = i ? first_log_decay : own.log_decay;
        }
        int64_t sum = steps[0] + steps[1];
        UNROLLED (round, 5) {
            const int64_t below = __shfl_up_sync(ALL_LANES, sum, 1 << round);
            sum += lane_index() >> round ? below : 0;
        }
        level[0] = int((sum - steps[1]) >> GUARD_BITS);
        level[1] = int(sum >> GUARD_BITS);
    }

    DEVICE void store(const attention_call &c, const float *q_norm, const float *k_norm,
                      Gates &to) const {
        UNROLLED (i, 2) {
            const int token = 2 * lane_index() + i;
            to.level[token] = level[i];
            to.beta[token] = c.delta_rule ? beta[i] : beta[i] / k_norm[token];
            to.q_norm[token] = q_norm[token];
            to.k_norm[token] = k_norm[token];
        }
    }
};

#endif
