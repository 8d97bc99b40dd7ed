#include "backend_cuda/scan/scan.h"

#include "core/view.h"

run_view make_run_view(const lr_tensor *tensor) {
    if (!lr_tensor_elements(tensor))
        return (run_view){0};
    const int64_t size = float_bytes(tensor->dtype);
    run_view s = {
        .data = view_start(tensor),
        .row_bytes = tensor->strides[0] * size,
        .token_bytes = tensor->strides[1] * size,
        .channel_bytes = tensor->strides[2] * size,
        .dtype = tensor->dtype,
        .by_time = tensor->strides[1] == 1 && tensor->strides[2] != 1,
        .size_shift = __builtin_ctzll(size),
    };
    s.line_pitch = s.by_time ? s.channel_bytes : s.token_bytes;
    s.element_pitch = s.by_time ? s.token_bytes : s.channel_bytes;
    s.line_shift = s.size_shift + __builtin_ctz(s.by_time ? RUN : RUN_CHANNELS);
    s.run_pitch = RUN * s.token_bytes;
    const int alignment = s.element_pitch == size ? view_alignment(tensor, s.by_time ? 1 : 2) : 0;
    s.unit = alignment >= 4 * size ? alignment : 0;
    s.pass_pitch = (RUN_CHANNELS * s.unit >> s.line_shift) * s.line_pitch;
    s.skews = s.by_time && size == 2 && (uintptr_t)s.data % 16 == 0 && s.row_bytes >= 0 &&
              s.channel_bytes >= 0;
    return s;
}
