// Passes the state's gradient through each packed sequence that has no tokens, and so no state
// pass. A block takes one head, and ends at once if its sequence is not empty.
#include "backend_cuda/linear_attention/call.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS)
    pass_empty_kernel(const __grid_constant__ attention_call c) {
    const int64_t sequence = block_index() / c.heads;
    const int head = int(block_index() - sequence * c.heads);
    pdl_wait();
    if (sequence >= c.sequences.count || c.sequences.bounds[sequence] < c.sequences.ends[sequence])
        return;
    const view &from = c.grads.state_out;
    const view &to = c.grads.state_in;
    const bool along_keys = to.strides[2] == 1;
    const int line = along_keys ? c.key_dim : c.value_dim;
#pragma unroll 4
    for (int i = int(threadIdx.x); i < c.key_dim * c.value_dim; i += THREADS) {
        const int key = along_keys ? i % line : i / line;
        const int column = along_keys ? i / line : i % line;
        store_float(element_at(to, sequence, head, key, column), to.dtype,
                    load_float(element_at(from, sequence, head, key, column), from.dtype));
    }
}

} // namespace

cudaError_t launch_pass_empty(const attention_call *c, cudaStream_t stream) {
    if (!c->sequences.bounds || !c->grads.state_in.dtype)
        return cudaSuccess;
    return launch_dependent(pass_empty_kernel, grid_of(c->sequences.count * c->heads), THREADS, 0,
                            stream, *c);
}
