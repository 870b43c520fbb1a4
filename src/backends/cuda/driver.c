#include "backends/cuda/driver.h"

#include <dlfcn.h>
#include <string.h>

enum { OLDEST_VERSION = 12000 };

#define SYMBOL(name, suffix, ...) {"cu" #name suffix, offsetof(pm_cu_driver, name)},

static const struct {
    const char *name;
    size_t offset;
} symbols[] = {PM_CU_FUNCTIONS(SYMBOL)};

static const char *describe(const pm_cu_driver *driver, int result) {
    const char *text = NULL;
    return driver->GetErrorString(result, &text) == 0 && text ? text : "unknown error";
}

pm_status pm_cu_driver_open(pm_cu_driver *driver, pm_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "NVIDIA's driver is not installed (%s)",
                       dlerror());
    bool is_whole = true;
    for (size_t i = 0; i < PM_COUNT(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        memcpy((char *)driver + symbols[i].offset, &function, sizeof function);
        is_whole = is_whole && function;
    }
    dlclose(library);
    int result = is_whole ? driver->Init(0) : 0;
    if (is_whole && result == 0) result = driver->DriverGetVersion(&driver->version);
    if (result != 0)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "NVIDIA's driver does not start: %s (error %d)",
                       describe(driver, result), result);
    if (is_whole && driver->version >= OLDEST_VERSION) return PM_OK;
    return PM_FAIL(error, PM_ERROR_NO_DEVICE,
                   "NVIDIA's driver is too old for CUDA 12; install version 525 or later");
}

static pm_status status_of(int result) {
    switch (result) {
    case PM_CUDA_ERROR_OUT_OF_MEMORY: return PM_ERROR_DEVICE_MEMORY;
    /* After one of these, every call in the context fails. */
    case PM_CUDA_ERROR_DEINITIALIZED:
    case PM_CUDA_ERROR_ECC_UNCORRECTABLE:
    case PM_CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case PM_CUDA_ERROR_CONTAINED:
    case PM_CUDA_ERROR_ILLEGAL_ADDRESS:
    case PM_CUDA_ERROR_LAUNCH_TIMEOUT:
    case PM_CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case PM_CUDA_ERROR_ASSERT:
    case PM_CUDA_ERROR_HARDWARE_STACK_ERROR:
    case PM_CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case PM_CUDA_ERROR_MISALIGNED_ADDRESS:
    case PM_CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case PM_CUDA_ERROR_INVALID_PC:
    case PM_CUDA_ERROR_LAUNCH_FAILED: return PM_ERROR_DEVICE_LOST;
    default: return PM_ERROR_DRIVER;
    }
}

pm_status pm_cu_status(const pm_cu_driver *driver, int result, const char *action,
                       pm_error *error) {
    if (result == 0) return PM_OK;
    return PM_FAIL(error, status_of(result), "CUDA cannot %s: %s (error %d)", action,
                   describe(driver, result), result);
}

pm_status pm_cu_enter(const pm_cu_driver *cu, pm_cu_context context, int *mode, pm_error *error) {
    PM_CU_TRY(CtxPushCurrent(context), "enter its context");
    *mode = PM_CU_STREAM_CAPTURE_MODE_RELAXED;
    pm_status status = PM_CU_CALL(ThreadExchangeStreamCaptureMode(mode), "set the capture mode");
    if (status != PM_OK) cu->CtxPopCurrent(&context);
    return status;
}

void pm_cu_leave(const pm_cu_driver *cu, int mode) {
    pm_cu_context ours;
    cu->ThreadExchangeStreamCaptureMode(&mode);
    cu->CtxPopCurrent(&ours);
}
