/* The usual layouts of partial sums. */
#include "backend_cuda/common/partial_sums.h"

#include "core/view.h"

partial_sums token_partials(const sequences *s, int64_t tokens, view to, float *parts,
                            int64_t count, int64_t part_pitch) {
    return (partial_sums){
        .to = to,
        .parts = parts,
        .count = count,
        .part_pitch = part_pitch,
        .group_pitch = count * part_pitch,
        .length = tokens,
        .time = s->time,
        .groups = 1,
        .rows = 1,
        .first = s->bounds,
        .end = s->bounds ? s->bounds + s->count : NULL,
    };
}

partial_sums parameter_partials(const lr_tensor *gradient, float *parts, int64_t count,
                                int64_t part_pitch) {
    return (partial_sums){
        .to = {.data = view_start(gradient),
               .strides = {0, gradient->strides[0], 0, gradient->strides[1]},
               .dtype = gradient->dtype},
        .parts = parts,
        .count = count,
        .part_pitch = part_pitch,
        .length = gradient->shape[0],
        .time = gradient->shape[0],
        .groups = 1,
        .rows = (int32_t)max64(gradient->shape[1], 1),
    };
}

partial_sums matrix_partials(view to, int64_t rows, int64_t columns, float *parts, int64_t count) {
    return (partial_sums){.to = to,
                          .parts = parts,
                          .count = count,
                          .part_pitch = rows * columns,
                          .length = rows * columns,
                          .time = columns,
                          .groups = 1,
                          .rows = 1};
}
