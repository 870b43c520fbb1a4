/* Products and gathers: run at once, recorded, or prepared for an engine's memory and stream. */
#include "native.h"

/* Rows of numbers: a NumPy matrix whose rows are contiguous and ascend; (buffer, pm_dtype,
 * pitch) with an optional offset in bytes; or None. */
typedef struct operand {
    Py_buffer array;
    void *host;
    pm_buffer *buffer;
    pm_dtype type;
    uint64_t length, rows, pitch; /* the last in elements, from one row to the next */
    uint64_t offset;
} operand;

enum { X, Y, BIAS, GATE_BIAS, RESIDUAL, IDS, OPERANDS };

/* How many rows lie between tokens, between inner batches and between outer batches. */
typedef struct row_steps {
    uint64_t token, inner, outer;
} row_steps;

static bool read_tuple(PyObject *tuple, operand *self) {
    handle buffer = {.kind = BUFFER};
    int type;
    if (!PyArg_ParseTuple(tuple, "O&iK|K", handle_parse, &buffer, &type, &self->pitch,
                          &self->offset))
        return false;
    self->type = type;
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
                     .offset = self->offset,
                     .row_stride = steps.token * self->pitch,
                     .batch_stride = {steps.inner * self->pitch, steps.outer * self->pitch},
                     .type = self->type};
}

typedef struct product_request {
    pm_product product;
    operand operands[OPERANDS];
    row_steps x_steps, y_steps, bias_steps, gate_bias_steps;
} product_request;

/* `request` starts as zeros. Its operands must be released even if this fails. */
static bool read_product(PyObject *tuple, product_request *request) {
    handle weight = {.kind = WEIGHT}, gate = {.kind = WEIGHT};
    pm_product *product = &request->product;
    row_steps *x = &request->x_steps, *y = &request->y_steps;
    PyObject *operands;
    int precision, invariant, rounding;
    if (!PyArg_ParseTuple(tuple, "O&O&O(KKKKKKKKK)KKip(ifi):matmul", handle_parse, &weight,
                          handle_parse, &gate, &operands, &product->n, &product->batch[0],
                          &product->batch[1], &x->token, &x->inner, &x->outer, &y->token, &y->inner,
                          &y->outer, &request->bias_steps.token, &request->gate_bias_steps.token,
                          &precision, &invariant, &rounding, &product->input_scale,
                          &product->input_zero_point))
        return false;
    product->struct_size = sizeof *product;
    product->weight = weight.pointer;
    product->gate = gate.pointer;
    product->precision = precision;
    product->input_rounding = rounding;
    product->flags = invariant ? PM_PRODUCT_BATCH_INVARIANT : 0;
    return read_operands(operands, request->operands);
}

/* Once the operands have their buffers. */
static const pm_product *with_views(product_request *request) {
    const operand *operands = request->operands, *ids = &operands[IDS];
    pm_product *product = &request->product;
    product->x = view_of(&operands[X], request->x_steps);
    product->y = view_of(&operands[Y], request->y_steps);
    product->residual = view_of(&operands[RESIDUAL], request->y_steps);
    product->bias = view_of(&operands[BIAS], request->bias_steps);
    product->gate_bias = view_of(&operands[GATE_BIAS], request->gate_bias_steps);
    product->experts = (pm_indices){ids->buffer, ids->offset, ids->pitch};
    return product;
}

static pm_status run_product(pm_context *context, pm_recording *recording, product_request *request,
                             pm_error *error) {
    pm_status status = wrap_operands(context, request->operands, error);
    if (status != PM_OK) return status;
    return recording ? pm_record_product(recording, with_views(request), error)
                     : pm_multiply(context, with_views(request), error);
}

FUNCTION(multiply) {
    handle context = {.kind = CONTEXT}, recording = {.kind = RECORDING};
    PyObject *product;
    if (!PyArg_ParseTuple(arguments, "O&O&O!", handle_parse, &context, handle_parse, &recording,
                          &PyTuple_Type, &product))
        return NULL;
    product_request request = {0};
    library_call call = {0};
    bool done = read_product(product, &request) &&
                CALL(&call, run_product(context.pointer, recording.pointer, &request, &call.error));
    release_operands(request.operands);
    return none_if(done);
}

static pm_status submit_and_wait(pm_recording *recording, double *seconds, pm_error *error) {
    pm_status status = pm_recording_submit(recording, error);
    return status == PM_OK ? pm_recording_wait(recording, seconds, error) : status;
}

typedef struct gather_request {
    pm_gather gather;
    operand operands[OPERANDS];
} gather_request;

/* As read_product(). */
static bool read_gather(PyObject *tuple, gather_request *request) {
    handle weight = {.kind = WEIGHT};
    PyObject *ids, *y;
    if (!PyArg_ParseTuple(tuple, "O&OOK", handle_parse, &weight, &ids, &y, &request->gather.n))
        return false;
    request->gather.struct_size = sizeof request->gather;
    request->gather.weight = weight.pointer;
    return read_operand(ids, &request->operands[IDS]) && read_operand(y, &request->operands[Y]);
}

static const pm_gather *gather_with_views(gather_request *request) {
    const operand *ids = &request->operands[IDS];
    request->gather.ids = (pm_indices){ids->buffer, .offset = ids->offset};
    request->gather.y = view_of(&request->operands[Y], (row_steps){.token = 1});
    return &request->gather;
}

static pm_status run_gather(pm_context *context, pm_recording *recording, gather_request *request,
                            pm_error *error) {
    pm_status status = wrap_operands(context, request->operands, error);
    if (status != PM_OK) return status;
    if (recording) return pm_record_gather(recording, gather_with_views(request), error);
    status = pm_recording_create(context, &recording, error);
    if (status == PM_OK) status = pm_record_gather(recording, gather_with_views(request), error);
    if (status == PM_OK) status = submit_and_wait(recording, NULL, error);
    pm_recording_release(recording);
    return status;
}

FUNCTION(gather) {
    handle context = {.kind = CONTEXT}, recording = {.kind = RECORDING};
    PyObject *tuple;
    if (!PyArg_ParseTuple(arguments, "O&O&O!", handle_parse, &context, handle_parse, &recording,
                          &PyTuple_Type, &tuple))
        return NULL;
    gather_request request = {0};
    library_call call = {0};
    bool done = read_gather(tuple, &request) &&
                CALL(&call, run_gather(context.pointer, recording.pointer, &request, &call.error));
    release_operands(request.operands);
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

/* ---- Prepared products, whose operands are all placeholders ---- */

/* Returns it with the bytes of its workspace. */
static PyObject *adopt_prepared(bool created, pm_prepared *prepared, const handle *context) {
    PyObject *capsule = handle_adopt(created, PREPARED, prepared, context->on_gpu);
    return capsule ? Py_BuildValue("NK", capsule, pm_prepared_workspace(prepared)) : NULL;
}

FUNCTION(prepare_products) {
    enum { MOST = 4 };
    handle context = {.kind = CONTEXT};
    PyObject *tuples[MOST] = {0};
    if (!PyArg_ParseTuple(arguments, "O&O|OOO", handle_parse, &context, &tuples[0], &tuples[1],
                          &tuples[2], &tuples[3]))
        return NULL;
    product_request requests[MOST] = {0};
    const pm_product *products[MOST];
    size_t count = 0;
    bool done = true;
    for (; done && count < MOST && tuples[count]; count++) {
        done = read_product(tuples[count], &requests[count]);
        products[count] = with_views(&requests[count]);
    }
    library_call call = {0};
    pm_prepared *prepared = NULL;
    done = done && CALL(&call, pm_prepared_create(context.pointer, products, count, &prepared,
                                                  &call.error));
    for (size_t i = 0; i < count; i++) release_operands(requests[i].operands);
    return adopt_prepared(done, prepared, &context);
}

FUNCTION(prepare_gather) {
    handle context = {.kind = CONTEXT};
    PyObject *tuple;
    if (!PyArg_ParseTuple(arguments, "O&O!", handle_parse, &context, &PyTuple_Type, &tuple))
        return NULL;
    gather_request request = {0};
    library_call call = {0};
    pm_prepared *prepared = NULL;
    bool done = read_gather(tuple, &request) &&
                CALL(&call, pm_prepared_create_gather(context.pointer, gather_with_views(&request),
                                                      &prepared, &call.error));
    release_operands(request.operands);
    return adopt_prepared(done, prepared, &context);
}

/* The views hold what an address has beyond the alignment. The caller vouches for the sizes. */
static pm_span span_at(uint64_t address) {
    return (pm_span){.offset = address - address % PM_SPAN_ALIGNMENT, .size = UINT64_MAX};
}

FUNCTION(enqueue) {
    handle prepared = {.kind = PREPARED};
    PyObject *stream, *addresses;
    uint64_t workspace_address;
    if (!PyArg_ParseTuple(arguments, "O&OKO!", handle_parse, &prepared, &stream, &workspace_address,
                          &PyList_Type, &addresses))
        return NULL;
    pm_span spans[PM_MAX_PLACEHOLDERS], workspace = span_at(workspace_address);
    Py_ssize_t count = Py_MIN(PyList_Size(addresses), PM_MAX_PLACEHOLDERS);
    for (Py_ssize_t i = 0; i < count; i++)
        spans[i] = span_at(PyLong_AsUnsignedLongLongMask(PyList_GetItem(addresses, i)));
    void *queue = PyLong_AsVoidPtr(stream);
    library_call call = {0};
    return none_if(!PyErr_Occurred() &&
                   CALL(&call, pm_prepared_enqueue(prepared.pointer, spans, (size_t)count,
                                                   &workspace, queue, &call.error)));
}

PyMethodDef product_functions[] = {
    ENTRY(multiply),         ENTRY(gather),         ENTRY(create_recording), ENTRY(run_recording),
    ENTRY(prepare_products), ENTRY(prepare_gather), ENTRY(enqueue),          {0}};
