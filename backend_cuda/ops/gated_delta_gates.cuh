// From a chunk's gates to its diagonals (see gated_delta_chunked.cuh), by one warp.
#ifndef BACKEND_CUDA_OPS_GATED_DELTA_GATES_CUH
#define BACKEND_CUDA_OPS_GATED_DELTA_GATES_CUH

#include "backend_cuda/ops/gated_delta_chunked.cuh"

// This lane's two tokens of a gate. Past the chunk's end they are 0, which changes no state.
DEVICE float2 load_gates(const view &gate, const span &tokens, int head) {
    Arriving gates[2];
    UNROLLED (i, 2) {
        const int64_t t = tokens.begin + 2 * lane_index() + i;
        gates[i] = request_if(t < tokens.end, element_at(gate, tokens.row, t, head), gate.dtype);
    }
    return {gates[0].value(gate.dtype), gates[1].value(gate.dtype)};
}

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

DEVICE void write_diagonals(Diagonals &to, const float *log2_decay, const float *q_norm,
                            const float *k_norm) {
    const float whole = log2_decay[CHUNK - 1];
    UNROLLED (pass, CHUNK / WARP) {
        const int i = pass * WARP + lane_index();
        const float from_start = power_of_two(log2_decay[i]);
        to.recall[i] = -from_start * k_norm[i];
        to.query[i] = from_start * q_norm[i];
        to.carry[i] = power_of_two(whole - log2_decay[i]) * k_norm[i];
    }
}

// The rest of the diagonals, once the chunk's conditioning is known. It is a whole sector, so that
// the write reads nothing.
DEVICE void write_decay(Diagonals &to, const float *log2_decay, const Parked<RIGHT> *t_low) {
    const auto address = reinterpret_cast<uint64_t>(t_low);
    static_assert(offsetof(Diagonals, t_low) - offsetof(Diagonals, decay) == sizeof address);
    if (lane_index() < 4)
        reinterpret_cast<uint64_t *>(&to.decay)[lane_index()] =
            lane_index() ? address : __float_as_uint(power_of_two(log2_decay[CHUNK - 1]));
}

#endif
