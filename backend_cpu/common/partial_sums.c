/* Reduces partial gradients in a fixed order, so that the number of threads changes no bits. */
#include "backend_cpu/common/partial_sums.h"

#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/runtime/view.h"
#include "core/element.h"

/* A task sums this many adjacent elements of one row. */
enum { BLOCK = 256 };

/* For i in [first, end), to[i / time, i % time, group, row] is the sum over p of
 * parts[group][p][row][i]. */
typedef struct {
    const lr_tensor *to;
    const float *parts;
    int64_t count;
    int64_t pitch;
    int64_t first;
    int64_t end;
} reduction;

static void reduce_block(const void *shared, int64_t index, int thread) {
    (void)thread;
    const reduction *f = shared;
    const int64_t *shape = f->to->shape;
    const int64_t row = index % shape[3];
    const int64_t group = index / shape[3] % shape[2];
    const int64_t first = f->first + index / shape[3] / shape[2] * BLOCK;
    const int64_t width = min64(f->end - first, BLOCK);
    const float *parts = f->parts + group * f->count * f->pitch + row * shape[0] * shape[1] + first;
    float sums[BLOCK] = {0};
    for (int64_t part = 0; part < f->count; part++)
        for (int64_t i = 0; i < width; i++)
            sums[i] += parts[part * f->pitch + i];

    int64_t batch_row = first / shape[1];
    int64_t t = first % shape[1];
    for (int64_t i = 0; i < width; i++) {
        store_float(element_at(f->to, batch_row, t, group), f->to->dtype, row * f->to->strides[3],
                    sums[i]);
        if (++t == shape[1]) {
            t = 0;
            batch_row++;
        }
    }
}

static void run_reduction(const job *j, const reduction *f) {
    const int64_t blocks = ceil_div(f->end - f->first, BLOCK) * f->to->shape[2] * f->to->shape[3];
    parallel_for(j->device->threads, f->to->dtype ? blocks : 0, true, reduce_block, f);
}

void reduce_parameter(const job *j, const lr_tensor *to, const float *parts, int64_t count,
                      int64_t pitch) {
    const lr_tensor as_tokens = {
        .data = view_start(to),
        .dtype = to->dtype,
        .shape = {1, to->shape[0], 1, max64(to->shape[1], 1)},
        .strides = {0, to->strides[0], 0, to->strides[1]},
    };
    run_reduction(j, &(reduction){&as_tokens, parts, count, pitch, 0, to->shape[0]});
}

void reduce_tokens(const job *j, const int64_t *bounds, const lr_tensor *to, const float *parts,
                   int64_t count, int64_t pitch) {
    const bool packed = j->sequences.offsets->dtype;
    run_reduction(
        j, &(reduction){to, parts, count, pitch, packed ? bounds[0] : 0,
                        packed ? bounds[j->size.of[SEQUENCES]] : to->shape[0] * to->shape[1]});
}
