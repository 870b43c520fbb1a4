/* What a call hands back to Python: exceptions, log messages and progress. */
#include "native.h"

#include <stdatomic.h>

/* The library logs on any thread, perhaps under a lock, where waiting for the GIL could deadlock.
 * So messages wait here, newest first, until a call returns. */
typedef struct message {
    struct message *next;
    pm_log_level level;
    char text[];
} message;

static _Atomic(message *) waiting;
static PyObject *exception_class_of, *log_function;

static void keep_message(void *user, pm_log_level level, const char *text) {
    if (level == PM_LOG_DEBUG && !user) return;
    size_t size = strlen(text) + 1;
    message *kept = malloc(sizeof *kept + size);
    if (!kept) return;
    kept->level = level;
    memcpy(kept->text, text, size);
    kept->next = waiting;
    while (!atomic_compare_exchange_weak(&waiting, &kept->next, kept)) continue;
}

void call_attach_log(pm_context_options *options, bool debug) {
    options->log = keep_message;
    options->log_user = debug ? (void *)&waiting : NULL;
}

static bool deliver_messages(void) {
    message *oldest = NULL;
    for (message *next, *at = waiting ? atomic_exchange(&waiting, NULL) : NULL; at; at = next) {
        next = at->next;
        at->next = oldest;
        oldest = at;
    }
    for (message *next; oldest; oldest = next) {
        next = oldest->next;
        if (!PyErr_Occurred())
            Py_XDECREF(PyObject_CallFunction(log_function, "iO&", (int)oldest->level, text_or_none,
                                             oldest->text));
        free(oldest);
    }
    return !PyErr_Occurred();
}

static void raise_error(const library_call *call, pm_status status) {
    PyObject *type = status == PM_ERROR_NOT_FOUND && call->not_found
                         ? Py_NewRef(call->not_found)
                         : PyObject_CallFunction(exception_class_of, "i", (int)status);
    PyObject *text = type ? text_or_none(call->error.message) : NULL;
    if (text) PyErr_SetObject(type, text);
    Py_XDECREF(text);
    Py_XDECREF(type);
}

bool call_finish(library_call *call, pm_status status) {
    gate_enter_python(call->thread);
    /* A callback's exception stands in for the cancellation that it caused. */
    if (PyErr_Occurred() || !deliver_messages()) return false;
    if (status != PM_OK) raise_error(call, status);
    return status == PM_OK;
}

bool call_progress(void *user, uint64_t done, uint64_t total) {
    library_call *call = user;
    gate_enter_python(call->thread);
    if (!PyErr_Occurred() && PyErr_CheckSignals() == 0 && deliver_messages() && call->progress &&
        call->progress != Py_None)
        Py_XDECREF(PyObject_CallFunction(call->progress, "KK", done, total));
    bool going_on = !PyErr_Occurred();
    call->thread = gate_leave_python();
    return going_on;
}

PyObject *text_or_none(const void *text) {
    if (!text) Py_RETURN_NONE;
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogateescape");
}

bool list_append_new(PyObject *list, PyObject *item) {
    bool appended = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return appended;
}

FUNCTION(set_hooks) {
    PyObject *classify, *logger;
    if (!PyArg_ParseTuple(arguments, "OO", &classify, &logger)) return NULL;
    exception_class_of = Py_NewRef(classify);
    log_function = Py_NewRef(logger);
    Py_RETURN_NONE;
}

PyMethodDef call_functions[] = {ENTRY(set_hooks), {0}};
