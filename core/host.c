#include "core/host.h"

#include "core/element.h"
#include "core/families/intervals.h"

#include <inttypes.h>
#include <stdlib.h>

lr_status host_count(int *devices) {
    *devices = 1;
    return LR_OK;
}

void host_close(device *d) {
    free(d);
}

lr_status host_allocate(device *d, int64_t bytes, void **data) {
    (void)d;
    *data = allocate_aligned(WORKSPACE_ALIGNMENT, (size_t)bytes);
    if (!*data)
        return FAIL(LR_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes of host memory", bytes);
    return LR_OK;
}

void host_release(device *d, void *data) {
    (void)d;
    free_aligned(data);
}

/* `count` elements along one axis. */
static void copy_run(char *to, int32_t to_type, int64_t to_step, const char *from,
                     int32_t from_type, int64_t from_step, int64_t count) {
    if (to_type == from_type && to_step == 1 && from_step == 1) {
        memcpy(to, from, (size_t)(count * lr_dtype_size(to_type)));
    } else if (to_type == from_type && lr_dtype_size(to_type) == 2) {
        for (int64_t i = 0; i < count; i++)
            ((uint16_t *)to)[i * to_step] = ((const uint16_t *)from)[i * from_step];
    } else if (is_float(to_type)) {
        for (int64_t i = 0; i < count; i++)
            store_float(to, to_type, i * to_step, load_float(from, from_type, i * from_step));
    } else if (to_type == LR_I32) {
        for (int64_t i = 0; i < count; i++) /* saturating, so that a bad slot stays bad */
            ((int32_t *)to)[i * to_step] = (int32_t)max64(
                min64(load_index(from, from_type, i * from_step), INT32_MAX), INT32_MIN);
    } else if (to_type == LR_I64) {
        for (int64_t i = 0; i < count; i++)
            ((int64_t *)to)[i * to_step] = load_index(from, from_type, i * from_step);
    } else {
        for (int64_t i = 0; i < count; i++)
            to[i * to_step] = from[i * from_step];
    }
}

static void copy_view(const lr_tensor *to, const lr_tensor *from) {
    const int last = (int)max64(to->rank - 1, 0);
    const int64_t count = max64(to->shape[last], 1);
    const int64_t runs = lr_tensor_elements(to) / count;
    for (int64_t run = 0; run < runs; run++) {
        int64_t to_at = 0;
        int64_t from_at = 0;
        int64_t rest = run;
        for (int axis = last - 1; axis >= 0; axis--) {
            to_at += rest % to->shape[axis] * to->strides[axis];
            from_at += rest % to->shape[axis] * from->strides[axis];
            rest /= to->shape[axis];
        }
        copy_run((char *)view_start(to) + to_at * lr_dtype_size(to->dtype), to->dtype,
                 to->strides[last],
                 (const char *)view_start(from) + from_at * lr_dtype_size(from->dtype), from->dtype,
                 from->strides[last], count);
    }
}

int64_t host_index(const lr_tensor *view, int64_t at) {
    return load_index(view_start(view), view->dtype, at * view->strides[0]);
}

void host_clear(const lr_tensor *view) {
    if (lr_tensor_elements(view) && view_is_dense(view)) {
        memset(view_start(view), 0, (size_t)view_bytes(view));
        return;
    }
    float zero = 0;
    const lr_tensor zeros = {.data = &zero, .dtype = view->dtype}; /* every stride is 0 */
    copy_view(view, &zeros);
}

lr_status host_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    (void)d;
    (void)queue;
    if (from->dtype)
        copy_view(to, from);
    else
        host_clear(to);
    return LR_OK;
}

/* The host's indices have been checked, so there is no fault to report. */
lr_status host_cut_sequences(const job *j, const lr_tensor *intervals, bool drafts_first) {
    const index_tables tables = describe_indices(j, -1);
    for (int64_t sequence = 0; sequence < intervals->shape[1]; sequence++)
        cut_sequence(&tables, sequence, view_start(intervals), intervals->shape[0], drafts_first);
    return LR_OK;
}

static void clear_tokens(const lr_tensor *out, int64_t begin, int64_t end) {
    lr_tensor tokens;
    if (begin < end && lr_tensor_slice(out, 1, begin, end, &tokens) == LR_OK)
        host_clear(&tokens);
}

lr_status host_add_floats(const job *j, int64_t offset, int64_t count) {
    float *sums = workspace_at(j, offset);
    for (int64_t i = 0; i < count; i++)
        sums[i] += sums[count + i];
    return LR_OK;
}

lr_status host_clear_outside(const job *j) {
    const lr_tensor *offsets = j->sequences.offsets;
    const lr_tensor *outputs[MAX_FIELDS];
    for (int i = job_token_outputs(j, outputs); i-- > 0;) {
        clear_tokens(outputs[i], 0, host_index(offsets, 0));
        clear_tokens(outputs[i], host_index(offsets, j->size.of[SEQUENCES]), j->size.of[TIME]);
    }
    return LR_OK;
}
