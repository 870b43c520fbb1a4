#include "driver.h"

#include <dlfcn.h>

struct driver cu;

pm_status driver_status(int result, const char *what, pm_error *error) {
    enum { CUDA_ERROR_OUT_OF_MEMORY = 2 };
    if (result == 0) return PM_OK;
    const char *text = NULL;
    cu.GetErrorString(result, &text);
    pm_status status =
        result == CUDA_ERROR_OUT_OF_MEMORY ? PM_ERROR_DEVICE_MEMORY : PM_ERROR_DRIVER;
    return FAIL(error, status, "CUDA failed to %s: %s (%d)", what, text ? text : "unknown error",
                result);
}

pm_status driver_open(pm_error *error) {
    /* It stays loaded, as llama.cpp's back end keeps it too. */
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
#define AS_LOOK_UP(name, suffix, ...)                                                              \
    if (!host_look_up(library, "cu" #name suffix, (void *)&cu.name))                               \
        return FAIL(error, PM_ERROR_NO_DEVICE, "libcuda.so.1 is missing, or has no cu" #name);
    DRIVER_FUNCTIONS(AS_LOOK_UP)
#define AS_OPTIONAL(name, suffix, ...) host_look_up(library, "cu" #name suffix, (void *)&cu.name);
    NEWER_DRIVER_FUNCTIONS(AS_OPTIONAL)
    return driver_status(cu.Init(0), "start", error);
}
