#include "native.h"

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "packmul._native",
                                     .m_size = -1};
    PyMethodDef *const tables[] = {
        gate_functions,   call_functions,   context_functions, file_functions,   format_functions,
        weight_functions, buffer_functions, product_functions, tuning_functions, dlpack_functions};
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    int status = PyModule_AddStringConstant(module, "version", pm_version());
    for (size_t i = 0; i < sizeof tables / sizeof tables[0] && status == 0; i++)
        status = PyModule_AddFunctions(module, tables[i]);
    if (status != 0) Py_CLEAR(module);
    /* A driver's destructors must not run while a daemon thread is still inside the driver. */
    if (module) Py_AtExit(gate_wait_until_empty);
    return module;
}
