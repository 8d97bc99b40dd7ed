// The gates of the delta rule's forward pass: one warp turns a chunk's log_decay and beta into the
// diagonals of intra_delta.cuh.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_GATES_DELTA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_GATES_DELTA_CUH

#include "backend_cuda/linear_attention/gates.cuh"
#include "backend_cuda/linear_attention/intra_delta.cuh"

// This lane's two tokens of a gate. Past the end of the chunk they are 0, which leaves the state
// unchanged.
class GatePair {
    PendingLoad given[2];
    const int dtype;
    const int64_t left;

  public:
    DEVICE GatePair(const view &gate, const span &tokens, int head)
        : dtype(gate.dtype), left(tokens.end - tokens.begin - 2 * lane_index()) {
        UNROLLED (i, 2)
            given[i] = request_gate(gate, tokens, 2 * lane_index() + i, head);
    }

    DEVICE float2 as_given() const {
        return {given[0].value(dtype), given[1].value(dtype)};
    }

    template <class Activate>
    DEVICE float2 through(Activate activate) const {
        return {left > 0 ? activate(given[0]) : 0, left > 1 ? activate(given[1]) : 0};
    }
};

DEVICE float2 load_betas(const attention_call &c, const span &tokens, int head) {
    const GatePair pair(c.args.beta, tokens, head);
    if (c.beta_max == 0)
        return pair.as_given();
    return pair.through([&](PendingLoad x) { return delta_beta(c, x); });
}

DEVICE float2 load_log_decays(const attention_call &c, const span &tokens, int head) {
    const GatePair pair(c.args.log_decay, tokens, head);
    if (!c.raw_decay)
        return pair.as_given();
    const HeadRates rates(c, head);
    return pair.through([&](PendingLoad x) { return rates.decay(c, x).log; });
}

DEVICE void write_diagonals(Diagonals &to, const float *log2_decay, const float *q_norm,
                            const float *k_norm) {
    const float whole = log2_decay[CHUNK - 1];
    UNROLLED (pass, CHUNK / WARP) {
        const int i = pass * WARP + lane_index();
        const float from_start = power_of_two(log2_decay[i]);
        to.recall[i] = -from_start * k_norm[i];
        to.query[i] = from_start * q_norm[i];
        to.key_write[i] = power_of_two(whole - log2_decay[i]) * k_norm[i];
    }
}

// Writes the rest of the diagonals, once the chunk's conditioning is known. It writes a whole
// sector, so that L2 need not read the sector first.
DEVICE void write_decay(Diagonals &to, const float *log2_decay, const LaneOrdered<RIGHT> *t_low) {
    const auto address = reinterpret_cast<uint64_t>(t_low);
    static_assert(offsetof(Diagonals, t_low) - offsetof(Diagonals, decay) == sizeof address);
    if (lane_index() < 4)
        reinterpret_cast<uint64_t *>(&to.decay)[lane_index()] =
            lane_index() ? address : __float_as_uint(power_of_two(log2_decay[CHUNK - 1]));
}

#endif
