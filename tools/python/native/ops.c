/* The ops: their schemas, descriptors from lists, queries and calls. */
#include "native.h"

enum { MOST_DESCRIPTOR_BYTES = 4096 };

typedef struct {
    uint64_t words[MOST_DESCRIPTOR_BYTES / sizeof(uint64_t)];
} descriptor;

static PyObject *strings_of(const char *const *strings, int32_t most) {
    PyObject *list = PyList_New(0);
    for (int32_t i = 0; list && strings && i < most && strings[i]; i++)
        append(&list, PyUnicode_FromString(strings[i]));
    return list;
}

static PyObject *fields_of(const lr_op *op) {
    PyObject *fields = PyList_New(0);
    lr_op_info info = {.size = sizeof info};
    lr_op_describe(op, &info);
    for (int32_t i = 0; fields && i < info.field_count; i++) {
        lr_field_info f = {.size = sizeof f};
        lr_op_field(op, i, &f);
        append(&fields,
               Py_BuildValue("siiiNN", f.name, f.role, f.type, f.purpose,
                             strings_of(f.axes, f.rank), strings_of(f.choices, INT32_MAX)));
    }
    return Py_BuildValue("sNN", info.name, PyBool_FromLong(info.has_backward), fields);
}

PyObject *py_ops(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *ops = PyList_New(0);
    for (int32_t i = 0; ops && lr_op_at(i); i++)
        append(&ops, fields_of(lr_op_at(i)));
    return ops;
}

static bool read_field(const lr_field_info *field, PyObject *value, void *place) {
    if (!(field->role & LR_FIELD_OPTION))
        return read_view(value, place);
    return PyArg_Parse(value, field->type == LR_TYPE_NUMBER ? "f" : "i", place);
}

/* `values` has an item for each of the op's fields, in their order. None leaves a field zero. */
static bool fill(const lr_op *op, PyObject *values, descriptor *d) {
    lr_op_info info = {.size = sizeof info};
    if (!succeeded(lr_op_describe(op, &info)))
        return false;
    if (info.args_size > sizeof *d || PyList_Size(values) != info.field_count)
        return PyErr_BadArgument();
    memset(d, 0, info.args_size);
    d->words[0] = info.args_size;
    for (int32_t i = 0; i < info.field_count; i++) {
        PyObject *value = PyList_GetItem(values, i);
        if (value == Py_None)
            continue;
        lr_field_info field = {.size = sizeof field};
        lr_op_field(op, i, &field);
        if (!read_field(&field, value, (char *)d + field.offset))
            return false;
    }
    return true;
}

/* The arguments that a query and a call share. */
typedef struct {
    lr_context *context;
    const lr_op *op;
    bool backward;
    descriptor args, grads;
} request;

static bool read_request(request *r, int index, PyObject *values, PyObject *gradients) {
    r->op = lr_op_at(index);
    r->backward = gradients != Py_None;
    return fill(r->op, values, &r->args) && (!r->backward || fill(r->op, gradients, &r->grads));
}

PyObject *py_query(PyObject *Py_UNUSED(module), PyObject *args) {
    request r;
    int index;
    PyObject *values, *gradients;
    if (!PyArg_ParseTuple(args, "O&iOO", read_context, &r.context, &index, &values, &gradients) ||
        !read_request(&r, index, values, gradients))
        return NULL;
    lr_query query = {.size = sizeof query};
    if (!succeeded(r.backward ? lr_op_backward_query(r.context, r.op, &r.args, &r.grads, &query)
                              : lr_op_query(r.context, r.op, &r.args, &query)))
        return NULL;
    PyObject *outputs = PyList_New(0);
    for (int64_t i = 0; outputs && i < query.output_count; i++)
        append(&outputs, view_of(&query.outputs[i]));
    return Py_BuildValue("NKK", outputs, (unsigned long long)query.workspace_bytes,
                         (unsigned long long)query.saved_bytes);
}

PyObject *py_validate(PyObject *Py_UNUSED(module), PyObject *args) {
    request r;
    int index;
    PyObject *values;
    const lr_call call = {.size = sizeof call, .flags = LR_VALIDATE_ONLY};
    if (!PyArg_ParseTuple(args, "O&iO", read_context, &r.context, &index, &values) ||
        !read_request(&r, index, values, Py_None) ||
        !succeeded(lr_op_forward(r.context, r.op, &r.args, &call)))
        return NULL;
    Py_RETURN_NONE;
}

static bool read_queue(PyObject *queue, lr_call *call) {
    if (queue != Py_None) {
        call->flags = LR_USE_QUEUE;
        call->queue = PyLong_AsVoidPtr(queue);
    }
    return !PyErr_Occurred();
}

PyObject *py_run(PyObject *Py_UNUSED(module), PyObject *args) {
    request r;
    int index;
    PyObject *values, *gradients, *queue;
    lr_call call = {.size = sizeof call};
    if (!PyArg_ParseTuple(args, "O&iOOOO&O&", read_context, &r.context, &index, &values, &gradients,
                          &queue, read_view, &call.workspace, read_view, &call.saved) ||
        !read_request(&r, index, values, gradients) || !read_queue(queue, &call))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const lr_status status = r.backward ? lr_op_backward(r.context, r.op, &r.args, &r.grads, &call)
                                        : lr_op_forward(r.context, r.op, &r.args, &call);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

PyObject *py_summarise(PyObject *Py_UNUSED(module), PyObject *args) {
    request r;
    int index;
    PyObject *values, *queue, *workspace;
    lr_tensor transition;
    lr_call call = {.size = sizeof call};
    lr_query query = {.size = sizeof query};
    if (!PyArg_ParseTuple(args, "O&iOO&OO", read_context, &r.context, &index, &values, read_view,
                          &transition, &queue, &workspace) ||
        !read_request(&r, index, values, Py_None) || !read_queue(queue, &call) ||
        !read_view(workspace, &call.workspace) ||
        !succeeded(lr_op_summary_query(r.context, r.op, &r.args, &transition, &query)))
        return NULL;
    if (workspace == Py_None)
        return PyLong_FromUnsignedLongLong(query.workspace_bytes);
    PyThreadState *thread = PyEval_SaveThread();
    const lr_status status = lr_op_summary(r.context, r.op, &r.args, &transition, &call);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? PyLong_FromLong(0) : NULL;
}
