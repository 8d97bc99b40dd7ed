// Widens rows of a quantised weight into a panel for cuBLAS: each code is multiplied by its scale
// in f32, and rounded once. A thread moves 8 adjacent codes, and the kernel is bound by memory.
#include "backend_cuda/ops/linear_codes.cuh"

#include <cfloat>

namespace {

constexpr int THREADS = 256;
constexpr int CODES = 8;       // of a thread, in each row
constexpr int THREAD_ROWS = 4; // whose loads are in flight together

DEVICE float scale_at(const quantised_weight &w, int row_block, int column_block) {
    return w.scale.data ? load_float(element_at(w.scale, row_block, column_block, 0), w.scale.dtype)
                        : 1;
}

// The largest code, 448, times the largest scale over alpha is then at most 57344.
__global__ void __launch_bounds__(1024)
    find_alpha_kernel(const __grid_constant__ quantised_weight w, gemm_factors *factors) {
    __shared__ unsigned largest;
    if (threadIdx.x == 0)
        largest = 0;
    __syncthreads();
    const int64_t across = ceil_div(w.columns, w.block_columns);
    float own = 0;
    for (int64_t i = threadIdx.x; i < w.scale.rows * across; i += blockDim.x) {
        const float size = fabsf(scale_at(w, int(i / across), int(i % across)));
        own = size <= FLT_MAX ? fmaxf(own, size) : own;
    }
    atomicMax(&largest, __float_as_uint(own));
    __syncthreads();
    if (threadIdx.x == 0)
        *factors = {fmaxf(__uint_as_float(largest) / 128, FLT_MIN), 0};
}

DEVICE uint2 load_codes(const quantised_weight &w, int row, int column) {
    const char *from = w.codes.data + row * w.codes.strides[0] + column * w.codes.strides[1];
    if (w.codes.strides[1] == 1 && w.codes.alignment >= CODES && column + CODES <= w.columns)
        return *reinterpret_cast<const uint2 *>(from);
    uint64_t bytes = 0;
    for (int i = 0; i < min(CODES, w.columns - column); i++)
        bytes |= uint64_t(uint8_t(from[i * w.codes.strides[1]])) << 8 * i;
    return {uint32_t(bytes), uint32_t(bytes >> 32)};
}

template <int32_t CODE>
DEVICE Accumulator to_floats(uint2 codes) {
    Fragment pairs;
    UNROLLED (i, 4)
        pairs.pair[i] = convert_pair<bf16, CODE>(i / 2 ? codes.y : codes.x, i % 2);
    Accumulator values = unpack<bf16>(pairs);
    if ((nan_marks<CODE>(codes.x) | nan_marks<CODE>(codes.y)) & NAN_MARKS)
        values.x[0] = NAN;
    return values;
}

// A panel's rows are padded to whole pieces.
template <class T>
__global__ void __launch_bounds__(THREADS)
    widen_kernel(const __grid_constant__ quantised_weight w, int first, const gemm_factors *factors,
                 const __grid_constant__ view panel, int across) {
    const int64_t index = block_index() * THREADS + threadIdx.x;
    const int top = int(index / across) * THREAD_ROWS;
    const int column = int(index % across) * CODES;
    const float shrink = factors ? 1 / factors->alpha : 1;
    const int block = column / w.block_columns;
    const bool one_scale = column + CODES <= (block + 1) * w.block_columns;
    uint2 codes[THREAD_ROWS];
    float scales[THREAD_ROWS];
    UNROLLED (r, THREAD_ROWS) {
        const int row = first + int(min64(top + r, panel.rows - 1));
        codes[r] = load_codes(w, row, column);
        scales[r] = scale_at(w, row / w.block_rows, block);
    }
    UNROLLED (r, THREAD_ROWS) {
        if (top + r >= panel.rows)
            return;
        const Accumulator values =
            w.codes.dtype == LR_I8 ? to_floats<LR_I8>(codes[r]) : to_floats<LR_F8_E4M3>(codes[r]);
        struct alignas(PIECE) {
            T x[CODES];
        } widened;
        UNROLLED (i, CODES) {
            if (RARELY(!one_scale))
                scales[r] = scale_at(w, (first + top + r) / w.block_rows,
                                     min(column + i, w.columns - 1) / w.block_columns);
            widened.x[i] = T(values.x[i] * (scales[r] * shrink));
        }
        *reinterpret_cast<decltype(widened) *>(element_at<T>(panel, top + r, 0, 0) + column) =
            widened;
    }
}

} // namespace

cudaError_t launch_find_alpha(const quantised_weight *w, gemm_factors *factors,
                              cudaStream_t stream) {
    return launch(find_alpha_kernel, 1, 1024, 0, stream, *w, factors);
}

cudaError_t launch_widen(const quantised_weight *w, int64_t first, const gemm_factors *factors,
                         view panel, cudaStream_t stream) {
    const int64_t across = ceil_div(w->columns, CODES);
    const dim3 grid = grid_of(ceil_div(across * ceil_div(panel.rows, THREAD_ROWS), THREADS));
    return with_float_type(panel.dtype, [&](auto type) {
        return launch(widen_kernel<decltype(type)>, grid, THREADS, 0, stream, *w, int(first),
                      factors, panel, int(across));
    });
}
