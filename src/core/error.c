#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* No struct comes near this, so a larger tag is memory that was never initialized. */
enum { LARGEST_STRUCT = 4096 };

const char *pm_status_name(pm_status status) {
    switch (status) {
    case PM_OK: return "success";
    case PM_ERROR_ARGUMENT: return "invalid argument";
    case PM_ERROR_NOT_FOUND: return "not found";
    case PM_ERROR_IO: return "input or output failed";
    case PM_ERROR_BAD_FILE: return "damaged or unrecognized file";
    case PM_ERROR_UNSUPPORTED: return "not supported";
    case PM_ERROR_NO_DEVICE: return "no such device";
    case PM_ERROR_HOST_MEMORY: return "out of host memory";
    case PM_ERROR_DEVICE_MEMORY: return "out of device memory";
    case PM_ERROR_DEVICE_LOST: return "device lost";
    case PM_ERROR_DRIVER: return "driver failure";
    case PM_ERROR_CANCELLED: return "cancelled";
    }
    return "unknown status";
}

void pm_set_error(pm_error *error, pm_status status, const char *format, ...) {
    if (!error) return;
    /* Formatted apart, so that a message may quote the one that it replaces. */
    char message[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error->status = status;
    memcpy(error->message, message, strlen(message) + 1);
}

void pm_log(const pm_logger *logger, pm_log_level level, const char *format, ...) {
    if (!logger || !logger->write) return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    logger->write(logger->user, level, message);
}

static pm_status read_tag(const void *theirs, const char *type, size_t *size, pm_error *error) {
    if (!theirs) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the %s is NULL", type);
    memcpy(size, theirs, sizeof *size);
    if (*size <= sizeof *size || *size > LARGEST_STRUCT)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%s.struct_size is %zu: start the struct from PM_INIT(%s)", type, *size,
                       type);
    return PM_OK;
}

pm_status pm_struct_read(void *ours, size_t our_size, const void *theirs, const char *type,
                         pm_error *error) {
    size_t size;
    PM_TRY(read_tag(theirs, type, &size, error));
    for (size_t at = our_size; at < size; at++) {
        if (((const unsigned char *)theirs)[at] != 0)
            return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                           "the %s sets a field at byte %zu that this older packmul does not know",
                           type, at);
    }
    memset(ours, 0, our_size);
    memcpy(ours, theirs, size < our_size ? size : our_size);
    memcpy(ours, &our_size, sizeof our_size);
    return PM_OK;
}

pm_status pm_struct_write(void *theirs, const void *ours, size_t our_size, const char *type,
                          pm_error *error) {
    size_t size;
    PM_TRY(read_tag(theirs, type, &size, error));
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    memcpy(theirs, &size, sizeof size);
    return PM_OK;
}

pm_status pm_flags_check(uint64_t flags, uint64_t known, const char *type, pm_error *error) {
    if (!(flags & ~known)) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT, "flags is %#llx; the %s bits of packmul %s are %#llx",
                   (unsigned long long)flags, type, pm_version(), (unsigned long long)known);
}
