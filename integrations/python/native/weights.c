#include "native.h"

/* Returns the tensor from `allocate`, which `buffer` then covers. */
static PyObject *allocate_storage(library_call *call, pm_context *context, PyObject *allocate,
                                  const pm_weight_desc *desc, pm_buffer **buffer) {
    uint64_t bytes;
    if (!CALL(call, pm_weight_size(context, desc, &bytes, &call->error))) return NULL;
    PyObject *tensor = PyObject_CallFunction(allocate, "K", bytes);
    PyObject *number = tensor ? PyObject_CallMethod(tensor, "data_ptr", NULL) : NULL;
    uint64_t address = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(number);
    if (PyErr_Occurred() ||
        !CALL(call, pm_cuda_wrap_buffer(context, address, bytes, buffer, &call->error)))
        Py_CLEAR(tensor);
    return tensor;
}

PyObject *weight_create(library_call *call, const handle *context, PyObject *allocate,
                        const pm_weight_desc *desc, weight_origin origin) {
    pm_weight_options options = PM_INIT(pm_weight_options);
    options.progress = call_progress;
    options.progress_user = call;
    PyObject *storage = allocate == Py_None ? Py_NewRef(Py_None)
                                            : allocate_storage(call, context->pointer, allocate,
                                                               desc, &options.storage);
    pm_weight *weight = NULL;
    bool created =
        storage &&
        CALL(call, origin.file ? pm_weight_load(context->pointer, origin.file, origin.tensor,
                                                &options, &weight, &call->error)
                               : pm_weight_create(context->pointer, desc, origin.source, &options,
                                                  &weight, &call->error));
    pm_buffer_release(options.storage);
    PyObject *capsule = handle_adopt(created, WEIGHT, weight, context->on_gpu);
    PyObject *both = capsule ? Py_BuildValue("NO", capsule, storage) : NULL;
    Py_XDECREF(storage);
    return both;
}

FUNCTION(create_weight) {
    handle context = {.kind = CONTEXT};
    PyObject *allocate;
    pm_weight_desc desc;
    source_arrays arrays = {0};
    if (!PyArg_ParseTuple(arguments, "O&OO&|(y*y*y*)", handle_parse, &context, &allocate,
                          description_parse, &desc, SOURCE_ARRAYS(arrays)))
        return NULL;
    pm_source source = arrays_as_source(&arrays);
    weight_origin origin = {.source = arrays.data.obj ? &source : NULL};
    PyObject *weight = weight_create(&(library_call){0}, &context, allocate, &desc, origin);
    arrays_release(&arrays);
    return weight;
}

FUNCTION(describe_weight) {
    handle context = {.kind = CONTEXT}, weight = {.kind = WEIGHT};
    if (!PyArg_ParseTuple(arguments, "O&O&", handle_parse, &context, handle_parse, &weight))
        return NULL;
    library_call call = {0};
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    uint64_t bytes;
    if (!CALL(&call, pm_weight_describe(weight.pointer, &desc, &call.error)) ||
        !CALL(&call, pm_weight_size(context.pointer, &desc, &bytes, &call.error)))
        return NULL;
    const char *scales = desc.matrix_scales ? (const char *)desc.matrix_scales : "";
    size_t size = desc.matrix_scales ? desc.count * sizeof(float) : 0;
    const char *order = desc.column_order ? (const char *)desc.column_order : "";
    size_t order_size = desc.column_order ? desc.count * desc.k * sizeof(uint32_t) : 0;
    return Py_BuildValue("(sKKKdy#y#)K", desc.format, desc.count, desc.m, desc.k, desc.global_scale,
                         scales, (Py_ssize_t)size, order, (Py_ssize_t)order_size, bytes);
}

FUNCTION(write_weight) {
    handle weight = {.kind = WEIGHT};
    uint64_t first, rows;
    source_arrays arrays;
    if (!PyArg_ParseTuple(arguments, "O&KK(y*y*y*)", handle_parse, &weight, &first, &rows,
                          SOURCE_ARRAYS(arrays)))
        return NULL;
    library_call call = {0};
    pm_source source = arrays_as_source(&arrays);
    bool done = CALL(&call, pm_weight_write(weight.pointer, first, rows, &source, &call.error));
    arrays_release(&arrays);
    return none_if(done);
}

FUNCTION(export_weight) {
    handle weight = {.kind = WEIGHT};
    uint64_t rows;
    source_arrays arrays;
    if (!PyArg_ParseTuple(arguments, "O&K(w*w*w*)", handle_parse, &weight, &rows,
                          SOURCE_ARRAYS(arrays)))
        return NULL;
    library_call call = {0};
    pm_target target = arrays_as_target(&arrays);
    bool done = CALL(&call, pm_weight_export(weight.pointer, 0, rows, &target, &call.error));
    arrays_release(&arrays);
    return none_if(done);
}

FUNCTION(unpack_weight) {
    handle weight = {.kind = WEIGHT};
    uint64_t first, rows;
    Py_buffer values;
    if (!PyArg_ParseTuple(arguments, "O&KKw*", handle_parse, &weight, &first, &rows, &values))
        return NULL;
    library_call call = {0};
    bool done = CALL(&call, pm_weight_unpack(weight.pointer, first, rows, values.buf, &call.error));
    PyBuffer_Release(&values);
    return none_if(done);
}

PyMethodDef weight_functions[] = {ENTRY(create_weight), ENTRY(describe_weight), ENTRY(write_weight),
                                  ENTRY(export_weight), ENTRY(unpack_weight),   {0}};
