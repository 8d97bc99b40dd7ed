// The convolution of a fused mixer step. A lane takes four channels through one sequence, reads
// them from wherever q, k and v lie, and does all that concerns their state.
#include "backend_cuda/common/tables.cuh"
#include "backend_cuda/linear_attention/mixer.h"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/filter.cuh"

namespace {

constexpr int THREADS = 128;
// With 8 blocks on each multiprocessor, 64 of Qwen's sequences are one wave. That is worth a few
// spilled registers.
constexpr int RESIDENT = 8;
constexpr int LOOKBACK = MIXER_TAPS - 1;

template <class T>
DEVICE Vec4Ref in_tokens(const view &v, const span &tokens, int head, int column) {
    return {reinterpret_cast<char *>(element_at<T>(v, tokens.row, tokens.begin, head) + column),
            sizeof(T), v.strides[1] * int64_t(sizeof(T)), v.dtype, 4};
}

template <class T>
DEVICE Vec4Ref find_inputs(const mixer_conv_call &c, const span &tokens, int channel) {
    const int part = min(channel / c.key_channels, 2);
    const int within = channel - part * c.key_channels;
    const int width = part < 2 ? c.key_dim : c.shared_values;
    return in_tokens<T>(part == 0   ? c.q
                        : part == 1 ? c.k
                                    : c.v,
                        tokens, within / width, within % width);
}

// The reference is empty if `row` is negative.
DEVICE Vec4Ref in_pool(const view &pool, int64_t row, int channel, int64_t column) {
    const int size = float_bytes(pool.dtype);
    return {element_at(pool, row, channel, column), pool.strides[1] * size, pool.strides[2] * size,
            pool.dtype, row < 0 ? 0 : 4};
}

// Brings the lane's inputs into L2 while the kernel before this one is still running.
template <class T>
DEVICE void prefetch_inputs(const mixer_conv_call &c, int64_t sequence, int channel) {
    const index_tables &t = c.tables.of;
    const int64_t row = likely_entry(t.slots_in, sequence, sequence);
    const int64_t token = likely_entry(t.offsets, sequence, 0);
    prefetch_to_l2(element_at(c.weight, channel, 0, 0));
    if (token >= 0 && token < t.size.time)
        prefetch_to_l2(find_inputs<T>(c, {t.offsets.dtype ? 0 : sequence, token}, channel).at);
    if (row >= 0 && row < t.size.rows_in)
        UNROLLED (column, LOOKBACK)
            prefetch_to_l2(element_at(c.state_in, row, channel, column));
}

template <class T>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    conv_kernel(const __grid_constant__ mixer_conv_call c) {
    const index_tables *t = &c.tables.of;
    const int64_t sequence = blockIdx.y;
    const int channel = 4 * int(blockIdx.x * THREADS + threadIdx.x);
    const int weight_size = float_bytes(c.weight.dtype);
    const Vec4Ref weight = {element_at(c.weight, channel, 0, 0), c.weight.strides[0] * weight_size,
                            c.weight.strides[1] * weight_size, c.weight.dtype, 4};
    if (channel < c.channels)
        prefetch_inputs<T>(c, sequence, channel);
    // In this order, the next kernel may read whatever the kernels before this one have written.
    pdl_wait();
    pdl_trigger();

    int fault = 0;
    const int64_t row_in = start_row(t, sequence, &fault);
    const int64_t row_out = final_row(t, sequence, &fault);
    const int64_t oldest = first_column(t, sequence);
    const span tokens = bounded_span(c.tables, sequence);
    const int64_t length = tokens.end - tokens.begin;
    if (channel >= c.channels)
        return;
    const Vec4Ref state = in_pool(c.state_in, row_in, channel, oldest);
    Vec4Ref x = find_inputs<T>(c, tokens, channel);
    Vec4Ref out = in_tokens<T>(c.convolved, tokens, 0, channel);
    Loaded<T> next = x.next(length > 0).template load<T>();
    Table<MIXER_TAPS> filter;
    Table<LOOKBACK> last_inputs;
    filter.load(weight, MIXER_TAPS);
    last_inputs.load(state, LOOKBACK);

    // The final row gets the lookback before this token, and then each input from there on.
    const int64_t first_extra = length - extra_columns(t, sequence, length);
#pragma unroll 1
    for (int64_t i = 0;; i++) {
        const int64_t draft = i ? draft_row(t, sequence, i - 1, &fault) : -1;
#pragma unroll 1
        for (int final = 0; final < 2; final++) {
            const int64_t row = final ? row_out : draft;
            if (row >= 0 && (final ? i == first_extra : draft != row_out))
                last_inputs.store(in_pool(c.state_out, row, channel, 0), LOOKBACK);
        }
        if (i == length)
            break;
        const Vec4<float> now = widened(next);
        next = x.next(i + 1 < length).template load<T>();
        out.next(true).template store<T>(convolve(filter, MIXER_TAPS, true, {}, last_inputs, now));
        if (i >= first_extra)
            in_pool(c.state_out, row_out, channel, LOOKBACK + i - first_extra).store<Any>(now);
    }
    report_fault(c.tables, sequence, fault);
}

} // namespace

cudaError_t launch_mixer_conv(const mixer_conv_call *c, cudaStream_t stream) {
    const dim3 grid(unsigned(ceil_div(c->channels, 4 * THREADS)),
                    unsigned(c->tables.of.size.sequences));
    return with_float_type(c->q.dtype, [&](auto type) {
        return launch_dependent(conv_kernel<decltype(type)>, grid, THREADS, 0, stream, *c);
    });
}
