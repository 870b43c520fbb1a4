#include "native.h"

static PyObject *describe_tensor(const pm_tensor_info *tensor) {
    PyObject *shape = PyTuple_New((Py_ssize_t)tensor->rank);
    for (uint64_t axis = 0; shape && axis < tensor->rank; axis++) {
        PyObject *extent = PyLong_FromUnsignedLongLong(tensor->shape[axis]);
        if (!extent || PyTuple_SetItem(shape, (Py_ssize_t)axis, extent) != 0) Py_CLEAR(shape);
    }
    return Py_BuildValue("{s:O&,s:O&,s:N,s:K,s:O&}", "name", text_or_none, tensor->name, "format",
                         text_or_none, tensor->format, "shape", shape, "file_bytes",
                         tensor->file_bytes, "problem", text_or_none, tensor->problem);
}

static PyObject *list_tensors(const pm_file *file) {
    PyObject *tensors = PyList_New(0);
    for (size_t i = 0; tensors && i < pm_file_tensor_count(file); i++) {
        pm_tensor_info tensor = PM_INIT(pm_tensor_info);
        pm_file_tensor(file, i, &tensor, NULL); /* It fails only for an index out of range. */
        if (!list_append_new(tensors, describe_tensor(&tensor))) Py_CLEAR(tensors);
    }
    return tensors;
}

FUNCTION(open_file) {
    const char *path;
    if (!PyArg_ParseTuple(arguments, "y", &path)) return NULL;
    library_call call = {.not_found = PyExc_FileNotFoundError};
    pm_file *file = NULL;
    bool opened = CALL(&call, pm_file_open(path, &file, &call.error));
    PyObject *capsule = handle_adopt(opened, MODEL, file, false);
    return capsule ? Py_BuildValue("NsN", capsule, pm_file_kind(file), list_tensors(file)) : NULL;
}

FUNCTION(find_tensor) {
    handle file = {.kind = MODEL};
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O&y", handle_parse, &file, &name)) return NULL;
    library_call call = {.not_found = PyExc_KeyError};
    size_t index;
    if (!CALL(&call, pm_file_find(file.pointer, name, &index, &call.error))) return NULL;
    return PyLong_FromSize_t(index);
}

FUNCTION(load_weight) {
    handle context = {.kind = CONTEXT}, file = {.kind = MODEL};
    PyObject *allocate;
    const char *name;
    library_call call = {.not_found = PyExc_KeyError};
    if (!PyArg_ParseTuple(arguments, "O&OO&yO", handle_parse, &context, &allocate, handle_parse,
                          &file, &name, &call.progress))
        return NULL;
    size_t index;
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    if (!CALL(&call, pm_file_find(file.pointer, name, &index, &call.error)) ||
        !CALL(&call, pm_file_source(file.pointer, index, &desc, NULL, &call.error)))
        return NULL;
    return weight_create(&call, &context, allocate, &desc,
                         (weight_origin){.file = file.pointer, .tensor = name});
}

PyMethodDef file_functions[] = {ENTRY(open_file), ENTRY(find_tensor), ENTRY(load_weight), {0}};
