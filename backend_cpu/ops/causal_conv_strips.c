/* The convolution's forward pass with four taps, from x along time to out along the channels, as
 * ggml calls it.
 *
 * Squares of x are transposed in registers, which saves the pass through a band. They are taken a
 * strip of tokens and channels at a time, so that both tensors move in whole cache lines. */
#include "backend_cpu/ops/causal_conv.h"

enum { STRIP_TOKENS = 128, STRIP_CHANNELS = 64 };

INLINE void convolve_square(int32_t dense, slab s, conv_rows r, int64_t t, int64_t c) {
    enum { KEPT = USUAL_TAPS - 1 };
    vec window[KEPT + LANES];
    UNROLLED (i, KEPT)
        window[i] = vec_load(s.history + i * s.pitch + c);
    UNROLLED (i, LANES) {
        const row own = row_below(r.x, dense, (c + i) * r.x_pitch);
        row_prefetch_soon(own, dense, STRIP_CHANNELS * r.x_pitch + t);
        window[KEPT + i] = row_load(own, dense, t, 0);
    }
    vec_transpose(window + KEPT);
    UNROLLED (i, KEPT)
        vec_store(s.history + i * s.pitch + c, window[LANES + i]);
    UNROLLED (four, LANES / AT_ONCE) {
        vec sum[AT_ONCE];
        UNROLLED (i, AT_ONCE) {
            sum[i] = vec_load(s.bias + c);
            UNROLLED (tap, USUAL_TAPS)
                sum[i] = vec_fma(vec_load(s.weight + tap * s.pitch + c),
                                 window[four * AT_ONCE + i + tap], sum[i]);
        }
        if (r.silu)
            vec_silu_each(sum, AT_ONCE);
        UNROLLED (i, AT_ONCE) {
            const row own = row_below(r.out, dense, (t + four * AT_ONCE + i) * r.out_pitch);
            row_prefetch(own, dense, c + 2 * STRIP_CHANNELS);
            row_store(own, dense, c, 0, sum[i]);
        }
    }
}

INLINE void convolve_as(int32_t dense, const conv_task *task, int64_t tokens) {
    const lr_causal_conv_args *a = task->args;
    const span *run = &task->run.tokens;
    const conv_rows r = {{element_at(&a->x, run->row, run->begin, task->first), dense, 1},
                         {element_at(&a->out, run->row, run->begin, task->first), dense, 1},
                         a->x.strides[2],
                         a->out.strides[1],
                         a->silu};
    for (int64_t begin = 0; begin < tokens; begin += STRIP_TOKENS)
        for (int64_t first = 0; first < task->channels; first += STRIP_CHANNELS)
            for (int64_t t = begin; t < min64(begin + STRIP_TOKENS, tokens); t += LANES)
                for (int64_t c = first; c < min64(first + STRIP_CHANNELS, task->channels);
                     c += LANES)
                    convolve_square(dense, task->slab, r, t, c);
}

int64_t FOR_ISA(convolve_strips)(const conv_task *task) {
    const span *run = &task->run.tokens;
    const int64_t whole = (run->end - run->begin) / LANES * LANES;
    if (task->args->x.dtype == LR_F32)
        convolve_as(LR_F32, task, whole);
    else if (task->args->x.dtype == LR_F16)
        convolve_as(LR_F16, task, whole);
    else
        convolve_as(LR_BF16, task, whole);
    return whole;
}
