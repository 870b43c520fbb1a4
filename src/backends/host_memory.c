#include "backends/host_memory.h"

#include <string.h>

pm_status pm_host_memory_write(pm_device *device, pm_memory *memory, uint64_t offset,
                               const void *data, uint64_t size, pm_error *error) {
    (void)device, (void)error;
    if (data)
        memmove((char *)memory->host + offset, data, size);
    else
        memset((char *)memory->host + offset, 0, size);
    return PM_OK;
}

pm_status pm_host_memory_read(pm_device *device, const pm_memory *memory, uint64_t offset,
                              void *data, uint64_t size, pm_error *error) {
    (void)device, (void)error;
    memmove(data, (const char *)memory->host + offset, size);
    return PM_OK;
}
