// The two rescalings of a Mamba-2 shard's `out` where ranks share a norm group: one before the
// all-reduce and one after it. A block owns a token, and is bound by memory.
#include "backend_cuda/ops/rms_norm_rows.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int AT_ONCE = 8; // the loads that a thread has in flight

// Calls `use(index, value)` for this thread's elements of a row, with a second row's beside them.
template <class Use>
DEVICE void for_each_element(const view &v, int64_t row, int64_t token, const view &beside,
                             int width, Use use) {
    for (int first = int(threadIdx.x); first < width; first += AT_ONCE * THREADS) {
        PendingLoad own[AT_ONCE];
        PendingLoad other[AT_ONCE];
        UNROLLED (n, AT_ONCE) {
            const int i = first + n * THREADS;
            own[n] = request_if(i < width, element_at(v, row, token, i), v.dtype);
            other[n] = request_if(i < width, element_at(beside, i, 0, 0), beside.dtype);
        }
        UNROLLED (n, AT_ONCE)
            if (first + n * THREADS < width)
                use(first + n * THREADS, own[n].value(v.dtype), other[n].value(beside.dtype));
    }
}

__global__ void __launch_bounds__(THREADS) rescale_kernel(const __grid_constant__ rescale_call c) {
    if (block_index() >= c.tokens)
        return;
    const int64_t row = block_index() / c.time;
    const int64_t token = block_index() - row * c.time;
    float *squares = element_at<float>(c.squares, row, token, 0);
    float factor;
    if (c.norm_input.data) {
        float sum[1] = {};
        for_each_element(c.norm_input, row, token, view{}, c.inner,
                         [&](int, float y, float) { sum[0] = fmaf(y, y, sum[0]); });
        sum_over_row(sum, THREADS, 0);
        const float mean = sum[0] / float(c.inner);
        if (threadIdx.x == 0)
            *squares = mean / float(c.ranks);
        factor = sqrtf(mean + c.eps);
    } else {
        factor = rsqrtf(*squares + c.eps);
    }
    for_each_element(c.out, row, token, c.bias, c.model_dim, [&](int i, float value, float bias) {
        store_float(element_at(c.out, row, token, i), c.out.dtype, fmaf(value, factor, bias));
    });
}

} // namespace

cudaError_t launch_rescale(const rescale_call *c, cudaStream_t stream) {
    return launch(rescale_kernel, grid_of(c->tokens), THREADS, 0, stream, *c);
}
