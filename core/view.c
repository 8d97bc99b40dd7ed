#include "core/view.h"

#include "core/arithmetic.h"
#include "core/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DTYPE_ENTRY(type, name, bits) [type] = {name, type##_BYTES},
static const struct {
    const char *name;
    int32_t bytes;
} dtypes[] = {DTYPES(DTYPE_ENTRY)};

int32_t lr_dtype_size(int32_t dtype) {
    return dtype > 0 && dtype < COUNT_OF(dtypes) ? dtypes[dtype].bytes : 0;
}

const char *lr_dtype_name(int32_t dtype) {
    return lr_dtype_size(dtype) ? dtypes[dtype].name : NULL;
}

int64_t lr_tensor_elements(const lr_tensor *tensor) {
    if (!tensor || !tensor->dtype)
        return 0;
    int64_t elements = 1;
    for (int axis = 0; axis < tensor->rank && axis < LR_MAX_RANK; axis++)
        elements = capped_product(elements, tensor->shape[axis]);
    return elements;
}

lr_tensor wide_pool_like(const lr_tensor *pool, int64_t rows, int32_t memory) {
    const int last = pool->rank - 1;
    lr_tensor like = *pool;
    like.shape[0] = rows;
    like = view_dense(memory, LR_F32, pool->rank, like.shape);
    if (pool->strides[last - 1] == 1 && pool->strides[last] != 1) {
        like.strides[last - 1] = 1;
        like.strides[last] = pool->shape[last - 1];
    }
    return like;
}

lr_tensor view_rows(lr_tensor view, int64_t first, int64_t count, int64_t width) {
    view = view_slab(&view, first, count * width);
    const int last = view.rank++ - 1;
    view.shape[last] = count;
    view.shape[last + 1] = width;
    view.strides[last + 1] = view.strides[last];
    view.strides[last] *= width;
    return view;
}

lr_tensor view_repeated(const lr_tensor *row, const lr_tensor *like, int64_t width) {
    lr_tensor view = *row;
    view.rank = like->rank;
    for (int axis = 0; axis < view.rank; axis++) {
        const bool is_last = axis == view.rank - 1;
        view.shape[axis] = is_last ? width : like->shape[axis];
        view.strides[axis] = is_last;
    }
    return view;
}

bool view_join(const lr_tensor *view, int axis, lr_tensor *joined) {
    const int64_t outer = view->shape[axis];
    const int64_t inner = view->shape[axis + 1];
    if (outer > 1 && inner > 1 && view->strides[axis] != inner * view->strides[axis + 1])
        return false;
    lr_tensor own = *view;
    own.shape[axis] = outer * inner;
    own.strides[axis] = view->strides[axis + (inner > 1)];
    own.rank--;
    for (int later = axis + 1; later < view->rank; later++) {
        own.shape[later] = later < own.rank ? view->shape[later + 1] : 0;
        own.strides[later] = later < own.rank ? view->strides[later + 1] : 0;
    }
    *joined = own;
    return true;
}

int64_t view_bytes(const lr_tensor *view) {
    return capped_product(lr_tensor_elements(view), lr_dtype_size(view->dtype));
}

/* Refuses extents and strides that 64-bit offsets cannot hold, even beside an extent of 0. */
static lr_status accept_axes(const char *name, lr_tensor *view) {
    int64_t elements = 1;
    int64_t reach = 0;
    for (int axis = 0; axis < LR_MAX_RANK; axis++) {
        const int64_t extent = axis < view->rank ? view->shape[axis] : 0;
        if (extent < 0)
            return FAIL(LR_ERROR_INVALID, "%s.shape[%d] is %" PRId64 ", but must not be negative",
                        name, axis, extent);
        view->shape[axis] = extent;
        if (extent <= 1) {
            view->strides[axis] = 0;
            continue;
        }
        elements = capped_product(elements, extent);
        reach += capped_product(extent - 1, llabs(max64(view->strides[axis], -MAX_BYTES)));
    }
    if (max64(elements, reach) >= MAX_BYTES / lr_dtype_size(view->dtype) ||
        view->offset >= MAX_BYTES)
        return FAIL(LR_ERROR_UNSUPPORTED, "%s spans more than the limit of 2^56 bytes", name);
    return LR_OK;
}

lr_status view_accept(const char *name, lr_tensor *view) {
    if (!view->dtype) {
        *view = (lr_tensor){0};
        return LR_OK;
    }
    if (!lr_dtype_size(view->dtype))
        return FAIL(LR_ERROR_INVALID, "%s.dtype is %d, which is no element type", name,
                    view->dtype);
    if (view->memory < LR_MEMORY_HOST || view->memory > LR_MEMORY_OPENCL)
        return FAIL(LR_ERROR_INVALID, "%s.memory is %d, which is no kind of memory", name,
                    view->memory);
    if (view->rank < 0 || view->rank > LR_MAX_RANK)
        return FAIL(LR_ERROR_INVALID, "%s.rank is %d, but must be from 0 to %d", name, view->rank,
                    LR_MAX_RANK);
    if (view->reserved32 || view->reserved[0] || view->reserved[1])
        return FAIL(LR_ERROR_INVALID, "%s has reserved words that are not zero", name);
    return accept_axes(name, view);
}

lr_tensor view_dense(int32_t memory, int32_t dtype, int32_t rank, const int64_t *shape) {
    lr_tensor view = {.memory = memory, .dtype = dtype, .rank = rank};
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        view.shape[axis] = shape[axis];
        view.strides[axis] = stride;
        stride = capped_product(stride, max64(shape[axis], 1));
    }
    return view;
}

bool view_is_dense(const lr_tensor *view) {
    const lr_tensor dense = view_dense(view->memory, view->dtype, view->rank, view->shape);
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] > 1 && view->strides[axis] != dense.strides[axis])
            return false;
    return true;
}

void view_reach(const lr_tensor *view, int64_t *low, int64_t *high) {
    const int64_t element = lr_dtype_size(view->dtype);
    *low = 0;
    *high = element;
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t span = (view->shape[axis] - 1) * view->strides[axis] * element;
        *(span < 0 ? low : high) += span;
    }
}

bool view_has_dense_rows(const lr_tensor *view) {
    const int last = view->rank - 1;
    return last < 0 || view->shape[last] <= 1 || view->strides[last] == 1;
}

int view_alignment(const lr_tensor *view, int axis) {
    uint64_t bits = 16 | view->offset;
    if (view->memory != LR_MEMORY_OPENCL)
        bits = 16 | ((uintptr_t)view->data + view->offset);
    for (int other = 0; other < view->rank; other++)
        if (other != axis && view->shape[other] > 1)
            bits |= (uint64_t)(view->strides[other] * lr_dtype_size(view->dtype));
    return (int)(bits & -bits);
}

lr_status lr_tensor_wrap(void *data, int32_t memory, int32_t dtype, int32_t rank,
                         const int64_t *shape, lr_tensor *view) {
    if (!view || (rank > 0 && !shape))
        return FAIL(LR_ERROR_INVALID, "the tensor or its shape is null");
    if (!dtype)
        return FAIL(LR_ERROR_INVALID, "dtype is 0, which marks an absent tensor");
    lr_tensor checked = {.memory = memory, .dtype = dtype, .rank = rank};
    for (int axis = 0; axis < rank && axis < LR_MAX_RANK; axis++)
        checked.shape[axis] = shape[axis];
    TRY(view_accept("tensor", &checked));
    *view = view_dense(memory, dtype, rank, checked.shape);
    view->data = data;
    return LR_OK;
}

static lr_status accept_source(const lr_tensor *tensor, const lr_tensor *view, lr_tensor *source) {
    if (!tensor || !view || !tensor->dtype)
        return FAIL(LR_ERROR_INVALID, "the tensor or its view is null or absent");
    *source = *tensor;
    return view_accept("tensor", source);
}

lr_status lr_tensor_slice(const lr_tensor *tensor, int32_t axis, int64_t begin, int64_t end,
                          lr_tensor *view) {
    lr_tensor source;
    TRY(accept_source(tensor, view, &source));
    if (axis < 0 || axis >= source.rank)
        return FAIL(LR_ERROR_INVALID, "slice: axis is %d, but the rank is %d", axis, source.rank);
    if (begin < 0 || begin > end || end > source.shape[axis])
        return FAIL(LR_ERROR_INVALID,
                    "slice: [%" PRId64 ", %" PRId64 ") is not within shape[%d], which is %" PRId64,
                    begin, end, axis, source.shape[axis]);
    const int64_t step = source.strides[axis] * lr_dtype_size(source.dtype);
    int64_t offset = (int64_t)source.offset + (begin < end ? begin * step : 0);
    if (offset < 0) { /* a negative stride leads to before `data` */
        if (source.memory == LR_MEMORY_OPENCL || !source.data)
            return FAIL(LR_ERROR_INVALID, "slice: the view would start before its buffer");
        source.data = (char *)source.data + offset;
        offset = 0;
    }
    source.offset = (uint64_t)offset;
    source.shape[axis] = end - begin;
    *view = source;
    return LR_OK;
}

lr_status lr_tensor_permute(const lr_tensor *tensor, const int32_t *order, lr_tensor *view) {
    lr_tensor source;
    TRY(accept_source(tensor, view, &source));
    if (!order)
        return FAIL(LR_ERROR_INVALID, "permute: order is null");
    lr_tensor result = source;
    bool taken[LR_MAX_RANK] = {false};
    for (int axis = 0; axis < source.rank; axis++) {
        const int32_t from = order[axis];
        if (from < 0 || from >= source.rank || taken[from])
            return FAIL(LR_ERROR_INVALID,
                        "permute: order[%d] is %d, but order must name each of %d axes once", axis,
                        from, source.rank);
        taken[from] = true;
        result.shape[axis] = source.shape[from];
        result.strides[axis] = source.strides[from];
    }
    *view = result;
    return LR_OK;
}

lr_tensor view_slab(const lr_tensor *view, int64_t first, int64_t count) {
    lr_tensor slab = *view;
    if (view->dtype) {
        const int last = view->rank - 1;
        lr_tensor_slice(view, last, first, min64(first + count, view->shape[last]), &slab);
    }
    return slab;
}
