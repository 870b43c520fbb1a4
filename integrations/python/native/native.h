/* packmul._native: the C API as plain functions. Shapes, defaults and classes are Python's job;
 * packmul/_native.pyi gives the signatures. */
#ifndef PYTHON_NATIVE_H
#define PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "packmul.h"

#include <stdlib.h>
#include <string.h>

/* ---- gate.c: letting go of the GIL ---------------------------------------------------------- */

/* Between the two, a thread counts as inside the library, and a fork or an exit waits for it. */
PyThreadState *gate_leave_python(void);
void gate_enter_python(PyThreadState *thread);
/* How many forks lie between the first process and this one. */
unsigned gate_generation(void);
void gate_wait_until_empty(void);

/* ---- call.c: errors, messages and progress -------------------------------------------------- */

typedef struct library_call {
    PyThreadState *thread;
    PyObject *progress;  /* NULL or None: nobody is told */
    PyObject *not_found; /* the exception for PM_ERROR_NOT_FOUND; NULL: ValueError */
    pm_error error;
} library_call;

/* Evaluates a pm_status without the GIL. False means that an exception is set. */
#define CALL(call, status) ((call)->thread = gate_leave_python(), call_finish(call, status))
bool call_finish(library_call *call, pm_status status);
/* A pm_progress_fn over a library_call. It also runs signal handlers, so Ctrl-C cancels. */
bool call_progress(void *call, uint64_t done, uint64_t total);
/* Sends the library's messages to Python's logger. */
void call_attach_log(pm_context_options *options, bool debug);
/* For Py_BuildValue's "O&": UTF-8 that may be invalid, or NULL for None. */
PyObject *text_or_none(const void *text);
/* Takes the reference to `item`, which may be NULL after a failure. */
bool list_append_new(PyObject *list, PyObject *item);

/* ---- handles.c: the library's handles as capsules ------------------------------------------- */

typedef enum handle_kind { CONTEXT, MODEL, WEIGHT, BUFFER, RECORDING, PREPARED } handle_kind;

typedef struct handle {
    void *pointer;
    handle_kind kind;
    bool on_gpu;
    unsigned generation;
} handle;

/* A capsule that owns `pointer`. Unless `succeeded`, it releases `pointer` and returns NULL. */
PyObject *handle_adopt(bool succeeded, handle_kind kind, void *pointer, bool on_gpu);
/* For PyArg_ParseTuple's "O&", into a handle whose kind is set. None gives a NULL pointer, which
 * the library reports where it needs one. */
int handle_parse(PyObject *capsule, void *target);

/* ---- The module's functions ----------------------------------------------------------------- */

extern PyMethodDef gate_functions[], call_functions[], context_functions[], file_functions[],
    format_functions[], weight_functions[], buffer_functions[], product_functions[],
    tuning_functions[], dlpack_functions[];

/* These parse for "O&" too. A description is (format, count, m, k, global_scale,
 * matrix_scales, column_order), of which the last two are bytes with the whole array or none. */
int description_parse(PyObject *tuple, void *target);

/* A weight's data, scales and offsets, from three contiguous buffers. */
typedef struct source_arrays {
    Py_buffer data, scales, offsets;
} source_arrays;

#define SOURCE_ARRAYS(arrays) &(arrays).data, &(arrays).scales, &(arrays).offsets
pm_source arrays_as_source(const source_arrays *arrays);
pm_target arrays_as_target(const source_arrays *arrays);
void arrays_release(source_arrays *arrays);

/* Packs `source`, or else the tensor of a file, and returns (weight, storage). `allocate` is None,
 * or takes a number of bytes and returns the CUDA tensor that is to hold the weight. */
typedef struct weight_origin {
    const pm_source *source;
    const pm_file *file;
    const char *tensor;
} weight_origin;

PyObject *weight_create(library_call *call, const handle *context, PyObject *allocate,
                        const pm_weight_desc *desc, weight_origin origin);

static inline PyObject *none_if(bool succeeded) { return succeeded ? Py_NewRef(Py_None) : NULL; }

/* The module itself is never needed. */
#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *arguments)
#define PLAIN_FUNCTION(name)                                                                       \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
#define ENTRY(name)                                                                                \
    { #name, name, METH_VARARGS, NULL }

#endif
