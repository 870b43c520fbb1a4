/* Formats and their arrays, on the host. */
#include "native.h"

int description_parse(PyObject *tuple, void *target) {
    pm_weight_desc *desc = target;
    *desc = (pm_weight_desc)PM_INIT(pm_weight_desc);
    const char *scales, *order;
    Py_ssize_t size, order_size;
    if (!PyArg_ParseTuple(tuple, "sKKKdy#y#", &desc->format, &desc->count, &desc->m, &desc->k,
                          &desc->global_scale, &scales, &size, &order, &order_size))
        return 0;
    if (size > 0) desc->matrix_scales = (const void *)scales;
    if (order_size > 0) desc->column_order = (const void *)order;
    return 1;
}

pm_target arrays_as_target(const source_arrays *arrays) {
    return (pm_target){.struct_size = sizeof(pm_target),
                       .data = arrays->data.buf,
                       .scales = arrays->scales.buf,
                       .offsets = arrays->offsets.buf,
                       .data_size = (size_t)arrays->data.len,
                       .scales_size = (size_t)arrays->scales.len,
                       .offsets_size = (size_t)arrays->offsets.len};
}

pm_source arrays_as_source(const source_arrays *arrays) {
    pm_target same = arrays_as_target(arrays);
    return (pm_source){sizeof(pm_source), same.data,        same.scales,      same.offsets,
                       same.data_size,    same.scales_size, same.offsets_size};
}

void arrays_release(source_arrays *arrays) {
    PyBuffer_Release(&arrays->data);
    PyBuffer_Release(&arrays->scales);
    PyBuffer_Release(&arrays->offsets);
}

PLAIN_FUNCTION(format_names) {
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names && pm_format_name(i); i++) {
        if (!list_append_new(names, PyUnicode_FromString(pm_format_name(i)))) Py_CLEAR(names);
    }
    return names;
}

FUNCTION(describe_format) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s:format_info", &name)) return NULL;
    library_call call = {0};
    pm_format_info info = PM_INIT(pm_format_info);
    if (!CALL(&call, pm_format_describe(name, &info, &call.error))) return NULL;
    return Py_BuildValue("sKIIi", info.name, info.k_multiple, info.bits, info.group,
                         info.ggml_type);
}

FUNCTION(source_sizes) {
    pm_weight_desc desc;
    if (!PyArg_ParseTuple(arguments, "O&", description_parse, &desc)) return NULL;
    library_call call = {0};
    pm_target sizes = PM_INIT(pm_target);
    if (!CALL(&call, pm_source_sizes(&desc, &sizes, &call.error))) return NULL;
    return Py_BuildValue("nnn", sizes.data_size, sizes.scales_size, sizes.offsets_size);
}

FUNCTION(quantize) {
    pm_weight_desc desc;
    Py_buffer values;
    source_arrays arrays;
    if (!PyArg_ParseTuple(arguments, "O&y*(w*w*w*)", description_parse, &desc, &values,
                          SOURCE_ARRAYS(arrays)))
        return NULL;
    library_call call = {0};
    pm_target target = arrays_as_target(&arrays);
    bool done = CALL(&call, pm_quantize(&desc, values.buf, &target, &call.error));
    PyBuffer_Release(&values);
    arrays_release(&arrays);
    return none_if(done);
}

FUNCTION(randomize) {
    pm_weight_desc desc;
    uint64_t seed;
    double rms;
    source_arrays arrays;
    if (!PyArg_ParseTuple(arguments, "O&Kd(w*w*w*):random", description_parse, &desc, &seed, &rms,
                          SOURCE_ARRAYS(arrays)))
        return NULL;
    library_call call = {0};
    pm_target target = arrays_as_target(&arrays);
    bool done = CALL(&call, pm_randomize(&desc, seed, rms, &target, &call.error));
    arrays_release(&arrays);
    return none_if(done);
}

FUNCTION(convert) {
    int from, to;
    Py_buffer source, target;
    if (!PyArg_ParseTuple(arguments, "iy*iw*", &from, &source, &to, &target)) return NULL;
    library_call call = {0};
    size_t count = (size_t)target.len / (to == PM_F32 ? 4 : 2);
    bool done = CALL(&call, pm_convert(from, source.buf, to, target.buf, count, &call.error));
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return none_if(done);
}

PyMethodDef format_functions[] = {ENTRY(format_names),
                                  ENTRY(describe_format),
                                  ENTRY(source_sizes),
                                  ENTRY(quantize),
                                  ENTRY(randomize),
                                  ENTRY(convert),
                                  {0}};
