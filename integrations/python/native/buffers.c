#include "native.h"

FUNCTION(create_buffer) {
    handle context = {.kind = CONTEXT};
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&n", handle_parse, &context, &size)) return NULL;
    library_call call = {0};
    pm_buffer *buffer = NULL;
    bool created =
        CALL(&call, pm_buffer_create(context.pointer, (uint64_t)size, &buffer, &call.error));
    return handle_adopt(created, BUFFER, buffer, context.on_gpu);
}

FUNCTION(create_placeholder) {
    handle context = {.kind = CONTEXT};
    Py_ssize_t index;
    if (!PyArg_ParseTuple(arguments, "O&n", handle_parse, &context, &index)) return NULL;
    library_call call = {0};
    pm_buffer *buffer = NULL;
    bool created =
        CALL(&call, pm_buffer_placeholder(context.pointer, (size_t)index, &buffer, &call.error));
    return handle_adopt(created, BUFFER, buffer, context.on_gpu);
}

FUNCTION(write_buffer) {
    handle buffer = {.kind = BUFFER};
    Py_buffer host;
    if (!PyArg_ParseTuple(arguments, "O&y*", handle_parse, &buffer, &host)) return NULL;
    library_call call = {0};
    bool done =
        CALL(&call, pm_buffer_write(buffer.pointer, 0, host.buf, (size_t)host.len, &call.error));
    PyBuffer_Release(&host);
    return none_if(done);
}

FUNCTION(read_buffer) {
    handle buffer = {.kind = BUFFER};
    Py_buffer host;
    if (!PyArg_ParseTuple(arguments, "O&w*", handle_parse, &buffer, &host)) return NULL;
    library_call call = {0};
    bool done =
        CALL(&call, pm_buffer_read(buffer.pointer, 0, host.buf, (size_t)host.len, &call.error));
    PyBuffer_Release(&host);
    return none_if(done);
}

PyMethodDef buffer_functions[] = {
    ENTRY(create_buffer), ENTRY(create_placeholder), ENTRY(write_buffer), ENTRY(read_buffer), {0}};
