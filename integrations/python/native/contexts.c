#include "native.h"

static PyObject *describe_device(const pm_device_info *device) {
    return Py_BuildValue(
        "{s:O&,s:O&,s:O&,s:O&,s:O&,s:O&,s:K,s:i,s:I,s:O,s:O&}", "id", text_or_none, device->id,
        "backend", text_or_none, device->backend, "name", text_or_none, device->name, "driver",
        text_or_none, device->driver, "features", text_or_none, device->features, "note",
        text_or_none, device->note, "memory_bytes", device->memory_bytes, "kind", (int)device->kind,
        "subgroup_size", device->subgroup_size, "usable", device->usable ? Py_True : Py_False,
        "architecture", text_or_none, device->architecture);
}

PLAIN_FUNCTION(list_devices) {
    library_call call = {0};
    pm_context_options options = PM_INIT(pm_context_options);
    call_attach_log(&options, false);
    pm_device_list *list = NULL;
    bool listed = CALL(&call, pm_device_list_create(&options, &list, &call.error));
    PyObject *devices = listed ? PyList_New(0) : NULL;
    for (size_t i = 0; devices && i < pm_device_list_count(list); i++) {
        pm_device_info device = PM_INIT(pm_device_info);
        if (!CALL(&call, pm_device_list_get(list, i, &device, &call.error)) ||
            !list_append_new(devices, describe_device(&device)))
            Py_CLEAR(devices);
    }
    pm_device_list_release(list);
    return devices;
}

FUNCTION(open_context) {
    pm_context_options options = PM_INIT(pm_context_options);
    int tuned, debug;
    if (!PyArg_ParseTuple(arguments, "zzzKz#pp:Context", &options.device, &options.disable,
                          &options.limits, &options.threads, &options.cache, &(Py_ssize_t){0},
                          &tuned, &debug))
        return NULL;
    options.flags = tuned ? 0 : PM_CONTEXT_UNTUNED;
    call_attach_log(&options, debug);
    library_call call = {0};
    pm_context *context = NULL;
    pm_device_info device = PM_INIT(pm_device_info);
    bool opened = CALL(&call, pm_context_open(&options, &context, &call.error)) &&
                  CALL(&call, pm_context_device(context, &device, &call.error));
    PyObject *capsule = handle_adopt(opened, CONTEXT, context, device.kind != PM_DEVICE_CPU);
    return capsule ? Py_BuildValue("NN", capsule, describe_device(&device)) : NULL;
}

PyMethodDef context_functions[] = {ENTRY(list_devices), ENTRY(open_context), {0}};
