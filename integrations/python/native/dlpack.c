/* NumPy does all of DLPack's work, but has no bfloat16. So a capsule's bfloat16 is relabelled as
 * uint16 on its way in, and back on its way out. */
#include "native.h"

/* The leading fields of DLPack 1's structs. The older, unversioned one starts with its tensor. */
typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, bits;
} dl_tensor;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

enum { DL_UNSIGNED = 1, DL_BFLOAT = 4 };

/* NULL for anything else, which NumPy then refuses. */
static dl_tensor *tensor_in(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) return PyCapsule_GetPointer(capsule, "dltensor");
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) return NULL;
    dl_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    return managed->major == 1 ? &managed->tensor : NULL;
}

static PyObject *relabel(PyObject *arguments, uint8_t from, uint8_t to) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(arguments, "O", &capsule)) return NULL;
    dl_tensor *tensor = tensor_in(capsule);
    if (!tensor || tensor->type_code != from || tensor->bits != 16) Py_RETURN_FALSE;
    tensor->type_code = to;
    Py_RETURN_TRUE;
}

FUNCTION(hide_bfloat16) { return relabel(arguments, DL_BFLOAT, DL_UNSIGNED); }
FUNCTION(reveal_bfloat16) { return relabel(arguments, DL_UNSIGNED, DL_BFLOAT); }

PyMethodDef dlpack_functions[] = {ENTRY(hide_bfloat16), ENTRY(reveal_bfloat16), {0}};
