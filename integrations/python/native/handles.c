/* The library's handles keep each other alive, so capsules may be collected in any order. */
#include "native.h"

static const char *const NAMES[] = {
    [CONTEXT] = "packmul.context",     [MODEL] = "packmul.file",
    [WEIGHT] = "packmul.weight",       [BUFFER] = "packmul.buffer",
    [RECORDING] = "packmul.recording", [PREPARED] = "packmul.prepared"};

/* No GPU driver works across a fork, not even to free something. */
static bool is_stranded(const handle *self) {
    return self->on_gpu && self->generation != gate_generation();
}

static void release(handle_kind kind, void *pointer) {
    PyThreadState *thread = gate_leave_python();
    switch (kind) {
    case CONTEXT: pm_context_release(pointer); break;
    case MODEL: pm_file_release(pointer); break;
    case WEIGHT: pm_weight_release(pointer); break;
    case BUFFER: pm_buffer_release(pointer); break;
    case RECORDING: pm_recording_release(pointer); break;
    case PREPARED: pm_prepared_release(pointer); break;
    }
    gate_enter_python(thread);
}

static void destroy(PyObject *capsule) {
    handle *self = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
    if (!is_stranded(self)) release(self->kind, self->pointer);
    free(self);
}

PyObject *handle_adopt(bool succeeded, handle_kind kind, void *pointer, bool on_gpu) {
    handle *self = succeeded ? malloc(sizeof *self) : NULL;
    if (self) {
        *self = (handle){pointer, kind, on_gpu, gate_generation()};
        PyObject *capsule = PyCapsule_New(self, NAMES[kind], destroy);
        if (capsule) return capsule;
        free(self);
    } else if (succeeded) {
        PyErr_NoMemory();
    }
    release(kind, pointer);
    return NULL;
}

int handle_parse(PyObject *capsule, void *target) {
    if (capsule == Py_None) return true;
    handle *parsed = target;
    const handle *self = PyCapsule_GetPointer(capsule, NAMES[parsed->kind]);
    if (!self) return false;
    if (is_stranded(self)) {
        PyErr_SetString(PyExc_RuntimeError,
                        "this GPU context was opened before the process forked, and only the "
                        "parent can use it; start processes with multiprocessing's 'spawn' method");
        return false;
    }
    *parsed = *self;
    return true;
}
