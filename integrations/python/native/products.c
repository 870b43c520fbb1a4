/* Products, gathers and recordings. */
#include "native.h"

/* Rows of numbers: a NumPy matrix whose rows are contiguous and ascend; (buffer, pm_dtype, row
 * length); (host address, pm_dtype, row length, rows); or None. */
typedef struct operand {
    Py_buffer array;
    void *host;
    pm_buffer *buffer;
    pm_dtype type;
    uint64_t length, rows, pitch; /* the last in elements, from one row to the next */
} operand;

enum { X, Y, BIAS, GATE_BIAS, RESIDUAL, IDS, OPERANDS };

/* How many rows lie between tokens, between inner batches and between outer batches. */
typedef struct row_steps {
    uint64_t token, inner, outer;
} row_steps;

static bool read_tuple(PyObject *tuple, operand *self) {
    PyObject *memory;
    int type;
    if (!PyArg_ParseTuple(tuple, "OiK|K", &memory, &type, &self->length, &self->rows)) return false;
    self->type = type;
    self->pitch = self->length;
    if (PyLong_Check(memory)) {
        self->host = PyLong_AsVoidPtr(memory);
        return !PyErr_Occurred();
    }
    handle buffer = {.kind = BUFFER};
    if (!handle_parse(memory, &buffer)) return false;
    self->buffer = buffer.pointer;
    return true;
}

static bool read_operand(PyObject *object, operand *self) {
    if (object == Py_None) return true;
    if (PyTuple_Check(object)) return read_tuple(object, self);
    Py_buffer *array = &self->array;
    if (PyObject_GetBuffer(object, array, PyBUF_RECORDS_RO) != 0) return false;
    self->host = array->buf;
    self->type = array->itemsize == 4 ? PM_F32 : strchr(array->format, 'H') ? PM_BF16 : PM_F16;
    self->rows = array->shape[0];
    self->length = array->shape[1];
    self->pitch = self->rows > 1 ? (uint64_t)(array->strides[0] / array->itemsize) : self->length;
    return true;
}

static bool read_operands(PyObject *tuple, operand operands[OPERANDS]) {
    for (Py_ssize_t i = 0; i < OPERANDS; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!item || !read_operand(item, &operands[i])) return false;
    }
    return true;
}

static pm_status wrap_operands(pm_context *context, operand operands[OPERANDS], pm_error *error) {
    pm_status status = PM_OK;
    for (operand *self = operands; self < operands + OPERANDS && status == PM_OK; self++) {
        if (!self->host) continue;
        uint64_t elements = (self->rows - 1) * self->pitch + self->length;
        uint64_t bytes = elements * (self->type == PM_F32 ? 4 : 2);
        status = pm_buffer_wrap(context, self->host, bytes, &self->buffer, error);
    }
    return status;
}

static void release_operands(operand operands[OPERANDS]) {
    for (operand *self = operands; self < operands + OPERANDS; self++) {
        if (self->host) pm_buffer_release(self->buffer);
        if (self->array.obj) PyBuffer_Release(&self->array);
    }
}

static pm_view view_of(const operand *self, row_steps steps) {
    return (pm_view){.buffer = self->buffer,
                     .row_stride = steps.token * self->pitch,
                     .batch_stride = {steps.inner * self->pitch, steps.outer * self->pitch},
                     .type = self->type};
}

typedef struct product_request {
    handle context, recording;
    pm_product product;
    operand operands[OPERANDS];
    row_steps x_steps, y_steps, bias_steps, gate_bias_steps;
} product_request;

static pm_status run_product(product_request *request, pm_error *error) {
    operand *operands = request->operands;
    pm_status status = wrap_operands(request->context.pointer, operands, error);
    if (status != PM_OK) return status;
    pm_product *product = &request->product;
    product->x = view_of(&operands[X], request->x_steps);
    product->y = view_of(&operands[Y], request->y_steps);
    product->residual = view_of(&operands[RESIDUAL], request->y_steps);
    product->bias = view_of(&operands[BIAS], request->bias_steps);
    product->gate_bias = view_of(&operands[GATE_BIAS], request->gate_bias_steps);
    product->experts = (pm_indices){operands[IDS].buffer, .row_stride = operands[IDS].pitch};
    return request->recording.pointer
               ? pm_record_product(request->recording.pointer, product, error)
               : pm_multiply(request->context.pointer, product, error);
}

FUNCTION(multiply) {
    product_request request = {
        .context.kind = CONTEXT, .recording.kind = RECORDING, .product = PM_INIT(pm_product)};
    handle weight = {.kind = WEIGHT}, gate = {.kind = WEIGHT};
    pm_product *product = &request.product;
    row_steps *x = &request.x_steps, *y = &request.y_steps;
    PyObject *operands;
    int precision, invariant, rounding;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O(KKKKKKKKK)KKip(ifi):matmul", handle_parse,
                          &request.context, handle_parse, &request.recording, handle_parse, &weight,
                          handle_parse, &gate, &operands, &product->n, &product->batch[0],
                          &product->batch[1], &x->token, &x->inner, &x->outer, &y->token, &y->inner,
                          &y->outer, &request.bias_steps.token, &request.gate_bias_steps.token,
                          &precision, &invariant, &rounding, &product->input_scale,
                          &product->input_zero_point))
        return NULL;
    product->weight = weight.pointer;
    product->gate = gate.pointer;
    product->precision = precision;
    product->input_rounding = rounding;
    product->flags = invariant ? PM_PRODUCT_BATCH_INVARIANT : 0;
    library_call call = {0};
    bool done = read_operands(operands, request.operands) &&
                CALL(&call, run_product(&request, &call.error));
    release_operands(request.operands);
    return none_if(done);
}

static pm_status submit_and_wait(pm_recording *recording, double *seconds, pm_error *error) {
    pm_status status = pm_recording_submit(recording, error);
    return status == PM_OK ? pm_recording_wait(recording, seconds, error) : status;
}

static pm_status run_gather(pm_context *context, pm_recording *recording, pm_gather gather,
                            operand operands[OPERANDS], pm_error *error) {
    pm_status status = wrap_operands(context, operands, error);
    if (status != PM_OK) return status;
    gather.ids.buffer = operands[IDS].buffer;
    gather.y = view_of(&operands[Y], (row_steps){.token = 1});
    if (recording) return pm_record_gather(recording, &gather, error);
    status = pm_recording_create(context, &recording, error);
    if (status == PM_OK) status = pm_record_gather(recording, &gather, error);
    if (status == PM_OK) status = submit_and_wait(recording, NULL, error);
    pm_recording_release(recording);
    return status;
}

FUNCTION(gather) {
    handle context = {.kind = CONTEXT}, recording = {.kind = RECORDING}, weight = {.kind = WEIGHT};
    pm_gather request = PM_INIT(pm_gather);
    PyObject *ids, *y;
    if (!PyArg_ParseTuple(arguments, "O&O&O&OOK", handle_parse, &context, handle_parse, &recording,
                          handle_parse, &weight, &ids, &y, &request.n))
        return NULL;
    request.weight = weight.pointer;
    library_call call = {0};
    operand operands[OPERANDS] = {0};
    bool done =
        read_operand(ids, &operands[IDS]) && read_operand(y, &operands[Y]) &&
        CALL(&call, run_gather(context.pointer, recording.pointer, request, operands, &call.error));
    release_operands(operands);
    return none_if(done);
}

FUNCTION(create_recording) {
    handle context = {.kind = CONTEXT};
    if (!PyArg_ParseTuple(arguments, "O&", handle_parse, &context)) return NULL;
    library_call call = {0};
    pm_recording *recording = NULL;
    bool created = CALL(&call, pm_recording_create(context.pointer, &recording, &call.error));
    return handle_adopt(created, RECORDING, recording, context.on_gpu);
}

FUNCTION(run_recording) {
    handle recording = {.kind = RECORDING};
    if (!PyArg_ParseTuple(arguments, "O&", handle_parse, &recording)) return NULL;
    library_call call = {0};
    double seconds = 0;
    if (!CALL(&call, submit_and_wait(recording.pointer, &seconds, &call.error))) return NULL;
    return PyFloat_FromDouble(seconds);
}

PyMethodDef product_functions[] = {
    ENTRY(multiply), ENTRY(gather), ENTRY(create_recording), ENTRY(run_recording), {0}};
