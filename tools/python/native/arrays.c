/* Views, which Python holds as (data, memory, dtype, shape, strides), and what makes them. */
#include "native.h"

/* Returns the rank. One past LR_MAX_RANK is left for the library to refuse. */
static Py_ssize_t read_extents(PyObject *tuple, int64_t *extents) {
    const Py_ssize_t rank = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < rank && i < LR_MAX_RANK; i++)
        extents[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    return rank;
}

int read_view(PyObject *view, void *tensor) {
    lr_tensor *t = tensor;
    *t = (lr_tensor){0};
    if (view == Py_None)
        return true;
    if (PyTuple_Size(view) != 5)
        return PyErr_BadArgument();
    t->data = PyLong_AsVoidPtr(PyTuple_GetItem(view, 0));
    t->memory = (int32_t)PyLong_AsLong(PyTuple_GetItem(view, 1));
    t->dtype = (int32_t)PyLong_AsLong(PyTuple_GetItem(view, 2));
    t->rank = (int32_t)read_extents(PyTuple_GetItem(view, 3), t->shape);
    read_extents(PyTuple_GetItem(view, 4), t->strides);
    return !PyErr_Occurred();
}

static PyObject *tuple_of(const int64_t *values, int32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *view_of(const lr_tensor *t) {
    return Py_BuildValue("NiiNN", PyLong_FromVoidPtr(t->data), t->memory, t->dtype,
                         tuple_of(t->shape, t->rank), tuple_of(t->strides, t->rank));
}

PyObject *py_allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    lr_context *context;
    lr_tensor like, made;
    if (!PyArg_ParseTuple(args, "O&O&", read_context, &context, read_view, &like) ||
        !succeeded(lr_tensor_alloc(context, like.dtype, like.rank, like.shape, &made)))
        return NULL;
    PyObject *view = view_of(&made);
    if (!view)
        lr_tensor_free(context, &made);
    return view;
}

PyObject *py_free(PyObject *Py_UNUSED(module), PyObject *args) {
    lr_context *context;
    lr_tensor tensor;
    if (!PyArg_ParseTuple(args, "O&O&", read_context, &context, read_view, &tensor))
        return NULL;
    lr_tensor_free(context, &tensor);
    Py_RETURN_NONE;
}

PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *args) {
    lr_context *context;
    lr_tensor to, from;
    if (!PyArg_ParseTuple(args, "O&O&O&", read_context, &context, read_view, &to, read_view, &from))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const lr_status status = lr_tensor_copy(context, &to, &from, NULL);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

/* ---- DLPack: the layouts of its DLTensor and DLManagedTensorVersioned ---- */

enum { DLPACK_CPU = 1, DLPACK_READ_ONLY = 1, DLPACK_IS_COPIED = 2 };
enum { DLPACK_INT = 0, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_FLOAT8_E4M3FN = 10 };

typedef struct {
    char *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t offset;
} dlpack_tensor;

typedef struct {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

static int32_t dtype_of(const dlpack_tensor *t) {
    static const struct {
        uint8_t code, bits;
    } types[] = {[LR_F32] = {DLPACK_FLOAT, 32},   [LR_F16] = {DLPACK_FLOAT, 16},
                 [LR_BF16] = {DLPACK_BFLOAT, 16}, [LR_I32] = {DLPACK_INT, 32},
                 [LR_I64] = {DLPACK_INT, 64},     [LR_F8_E4M3] = {DLPACK_FLOAT8_E4M3FN, 8},
                 [LR_I8] = {DLPACK_INT, 8}};
    for (int32_t dtype = LR_F32; dtype <= LR_I8; dtype++)
        if (t->lanes == 1 && t->code == types[dtype].code && t->bits == types[dtype].bits)
            return dtype;
    return 0;
}

/* The capsule is left unconsumed, so it keeps the array alive and frees it. */
PyObject *py_read_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const dlpack_versioned *versioned = PyCapsule_IsValid(capsule, "dltensor_versioned")
                                            ? PyCapsule_GetPointer(capsule, "dltensor_versioned")
                                            : NULL;
    if (versioned && versioned->major != 1)
        return PyErr_Format(PyExc_BufferError, "its DLPack is version %u, not 1", versioned->major);
    const dlpack_tensor *t =
        versioned ? &versioned->tensor : PyCapsule_GetPointer(capsule, "dltensor");
    if (!t)
        return NULL;
    if (t->device_type != DLPACK_CPU)
        return PyErr_Format(PyExc_BufferError, "only PyTorch's tensors may be on a GPU");
    const int32_t dtype = dtype_of(t);
    if (!dtype)
        return PyErr_Format(
            PyExc_BufferError,
            "the types are float32, float16, bfloat16, int32 and int64, and for weights "
            "float8_e4m3fn and int8");
    lr_tensor view;
    if (lr_tensor_wrap(t->data ? t->data + t->offset : NULL, LR_MEMORY_HOST, dtype, t->rank,
                       t->shape, &view))
        return PyErr_Format(PyExc_BufferError, "%s", lr_last_error());
    for (int32_t i = 0; t->strides && i < t->rank; i++)
        view.strides[i] = t->strides[i];
    const bool writable = !(versioned && versioned->flags & (DLPACK_READ_ONLY | DLPACK_IS_COPIED));
    return Py_BuildValue("NN", view_of(&view), PyBool_FromLong(writable));
}
