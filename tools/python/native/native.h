/* linrec._native: the C API for Python, by reflection. _native.pyi describes its functions. */
#ifndef TOOLS_PYTHON_NATIVE_H
#define TOOLS_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <linrec/reflect.h>
#include <stdbool.h>

/* Raises the library's last error, unless the status is LR_OK. */
bool succeeded(lr_status status);

/* Converters for PyArg_ParseTuple's O&: to an lr_context *, and to an lr_tensor (None: absent). */
int read_context(PyObject *capsule, void *context);
int read_view(PyObject *view, void *tensor);

PyObject *view_of(const lr_tensor *tensor);

/* Appends an item and gives up the reference to it. On a failure the list becomes NULL. */
void append(PyObject **list, PyObject *item);

PyObject *py_allocate(PyObject *module, PyObject *args);
PyObject *py_free(PyObject *module, PyObject *args);
PyObject *py_copy(PyObject *module, PyObject *args);
PyObject *py_read_dlpack(PyObject *module, PyObject *capsule);

PyObject *py_ops(PyObject *module, PyObject *unused);
PyObject *py_query(PyObject *module, PyObject *args);
PyObject *py_validate(PyObject *module, PyObject *args);
PyObject *py_run(PyObject *module, PyObject *args);
PyObject *py_summarise(PyObject *module, PyObject *args);

#endif
