/* The module, its exceptions, devices and contexts. */
#include "native.h"

static const char CONTEXT[] = "linrec.context";

static PyObject *library_error, *argument_error, *unsupported_error;

bool succeeded(lr_status status) {
    if (status == LR_OK)
        return true;
    PyErr_Format(status == LR_ERROR_INVALID       ? argument_error
                 : status == LR_ERROR_UNSUPPORTED ? unsupported_error
                 : status == LR_ERROR_MEMORY      ? PyExc_MemoryError
                                                  : library_error,
                 "%s", lr_last_error());
    return false;
}

void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

int read_context(PyObject *capsule, void *context) {
    return (*(void **)context = PyCapsule_GetPointer(capsule, CONTEXT)) != NULL;
}

static void destroy_context(PyObject *capsule) {
    lr_context_destroy(PyCapsule_GetPointer(capsule, CONTEXT));
}

static PyObject *py_context(PyObject *Py_UNUSED(module), PyObject *args) {
    lr_context_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "zi", &options.backend, &options.threads))
        return NULL;
    lr_context *context;
    if (!succeeded(lr_context_create(&options, &context)))
        return NULL;
    PyObject *capsule = PyCapsule_New(context, CONTEXT, destroy_context);
    if (!capsule) {
        lr_context_destroy(context);
        return NULL;
    }
    lr_context_info info = {.size = sizeof info};
    lr_context_describe(context, &info);
    return Py_BuildValue("Nsi", capsule, info.selector, info.memory);
}

static PyObject *py_devices(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *devices = PyList_New(0);
    lr_device_info info = {.size = sizeof info};
    for (int32_t i = 0; devices && lr_device_describe(i, &info) == LR_OK; i++)
        append(&devices, Py_BuildValue("sNs", info.selector, PyBool_FromLong(info.available),
                                       info.description));
    return devices;
}

/* A kind of linrec.Error that is one of Python's own kinds too. */
static PyObject *new_kind(const char *name, const char *doc, PyObject *builtin) {
    PyObject *bases = PyTuple_Pack(2, library_error, builtin);
    PyObject *kind = bases ? PyErr_NewExceptionWithDoc(name, doc, bases, NULL) : NULL;
    Py_XDECREF(bases);
    return kind;
}

static bool add_exceptions(PyObject *module) {
    library_error = PyErr_NewExceptionWithDoc(
        "linrec.Error", "A call failed. The message names the cause.", PyExc_RuntimeError, NULL);
    if (PyModule_AddObjectRef(module, "Error", library_error))
        return false;
    argument_error = new_kind("linrec.ArgumentError", "An argument is wrong. Nothing was written.",
                              PyExc_ValueError);
    if (PyModule_AddObjectRef(module, "ArgumentError", argument_error))
        return false;
    unsupported_error =
        new_kind("linrec.UnsupportedError", "A valid call is past a limit. Nothing was written.",
                 PyExc_NotImplementedError);
    return !PyModule_AddObjectRef(module, "UnsupportedError", unsupported_error);
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {{"devices", py_devices, METH_NOARGS, NULL},
                                      {"context", py_context, METH_VARARGS, NULL},
                                      {"allocate", py_allocate, METH_VARARGS, NULL},
                                      {"free", py_free, METH_VARARGS, NULL},
                                      {"copy", py_copy, METH_VARARGS, NULL},
                                      {"read_dlpack", py_read_dlpack, METH_O, NULL},
                                      {"ops", py_ops, METH_NOARGS, NULL},
                                      {"query", py_query, METH_VARARGS, NULL},
                                      {"validate", py_validate, METH_VARARGS, NULL},
                                      {"run", py_run, METH_VARARGS, NULL},
                                      {"summarise", py_summarise, METH_VARARGS, NULL},
                                      {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "linrec._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (!add_exceptions(module) || PyModule_AddIntConstant(module, "VERSION", lr_version())))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    /* Each thread has its own contexts, and the exceptions above never change. */
    if (module)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
