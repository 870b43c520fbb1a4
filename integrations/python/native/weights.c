#include "native.h"

static PyObject *create(const handle *context, const pm_weight_desc *desc,
                        const pm_source *source) {
    library_call call = {0};
    pm_weight_options options = PM_INIT(pm_weight_options);
    options.progress = call_progress;
    options.progress_user = &call;
    pm_weight *weight = NULL;
    bool created = CALL(
        &call, pm_weight_create(context->pointer, desc, source, &options, &weight, &call.error));
    return handle_adopt(created, WEIGHT, weight, context->on_gpu);
}

FUNCTION(create_weight) {
    handle context = {.kind = CONTEXT};
    pm_weight_desc desc;
    source_arrays arrays = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&|(y*y*y*)", handle_parse, &context, description_parse,
                          &desc, SOURCE_ARRAYS(arrays)))
        return NULL;
    pm_source source = arrays_as_source(&arrays);
    PyObject *weight = create(&context, &desc, arrays.data.obj ? &source : NULL);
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
    return Py_BuildValue("(sKKKdy#)K", desc.format, desc.count, desc.m, desc.k, desc.global_scale,
                         scales, (Py_ssize_t)size, bytes);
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
