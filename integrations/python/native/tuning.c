#include "native.h"

typedef struct tuning {
    library_call call;
    PyObject *plans;
} tuning;

static void keep_plan(void *user, const pm_tune_result *plan) {
    tuning *self = user;
    gate_enter_python(self->call.thread);
    /* A failure leaves an exception, and the next report of progress cancels. */
    if (!PyErr_Occurred())
        list_append_new(self->plans, Py_BuildValue("nKKKsdsd", plan->shape, plan->n, plan->first_n,
                                                   plan->last_n, plan->route, plan->seconds,
                                                   plan->default_route, plan->default_seconds));
    self->call.thread = gate_leave_python();
}

/* Each item is (description, slots), and `common` has the other fields. */
static bool read_shapes(PyObject *items, pm_tune_shape common, pm_tune_shape *shapes,
                        const pm_tune_shape **pointers) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(items); i++) {
        pm_weight_desc desc;
        if (!PyArg_ParseTuple(PyTuple_GetItem(items, i), "O&K", description_parse, &desc,
                              &common.slots))
            return false;
        common.format = desc.format;
        common.count = desc.count;
        common.m = desc.m;
        common.k = desc.k;
        shapes[i] = common;
        pointers[i] = &shapes[i];
    }
    return true;
}

static bool tune_shapes(tuning *self, pm_context *context, PyObject *items, pm_tune_shape common,
                        double seconds) {
    size_t count = (size_t)PyTuple_Size(items);
    pm_tune_shape *shapes = PyMem_Calloc(count, sizeof *shapes);
    const pm_tune_shape **pointers = (const pm_tune_shape **)PyMem_Calloc(count, sizeof(void *));
    if (!shapes || !pointers) PyErr_NoMemory();
    const pm_tune_options options = {.struct_size = sizeof options,
                                     .seconds = seconds,
                                     .progress = call_progress,
                                     .progress_user = &self->call,
                                     .report = keep_plan,
                                     .report_user = self};
    bool done = shapes && pointers && read_shapes(items, common, shapes, pointers) &&
                CALL(&self->call, pm_tune(context, pointers, count, &options, &self->call.error));
    PyMem_Free(shapes);
    PyMem_Free((void *)pointers);
    return done;
}

FUNCTION(tune) {
    handle context = {.kind = CONTEXT};
    tuning self = {0};
    PyObject *items;
    Py_buffer tokens;
    int precision;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "O&O!y*idO:tune", handle_parse, &context, &PyTuple_Type,
                          &items, &tokens, &precision, &seconds, &self.call.progress))
        return NULL;
    pm_tune_shape common = PM_INIT(pm_tune_shape);
    common.token_count = (size_t)tokens.len / sizeof(uint64_t);
    common.tokens = common.token_count ? tokens.buf : NULL;
    common.precision = precision;
    self.plans = PyList_New(0);
    if (self.plans && !tune_shapes(&self, context.pointer, items, common, seconds))
        Py_CLEAR(self.plans);
    PyBuffer_Release(&tokens);
    return self.plans;
}

FUNCTION(export_plans) {
    handle context = {.kind = CONTEXT};
    if (!PyArg_ParseTuple(arguments, "O&", handle_parse, &context)) return NULL;
    library_call call = {0};
    char *text = NULL;
    bool done = CALL(&call, pm_plans_export(context.pointer, &text, &call.error));
    PyObject *plans = done ? text_or_none(text) : NULL;
    pm_text_release(text);
    return plans;
}

FUNCTION(import_plans) {
    handle context = {.kind = CONTEXT};
    const char *text;
    int any_device;
    if (!PyArg_ParseTuple(arguments, "O&sp:import_plans", handle_parse, &context, &text,
                          &any_device))
        return NULL;
    library_call call = {0};
    size_t count;
    uint64_t flags = any_device ? PM_IMPORT_ANY_DEVICE : 0;
    if (!CALL(&call, pm_plans_import(context.pointer, text, flags, &count, &call.error)))
        return NULL;
    return PyLong_FromSize_t(count);
}

PyMethodDef tuning_functions[] = {ENTRY(tune), ENTRY(export_plans), ENTRY(import_plans), {0}};
