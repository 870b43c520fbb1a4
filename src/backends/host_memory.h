/* A back end's `write` and `read`, for memory that the host can reach. */
#ifndef PM_BACKENDS_HOST_MEMORY_H
#define PM_BACKENDS_HOST_MEMORY_H

#include "backends/backend.h"

pm_status pm_host_memory_write(pm_device *device, pm_memory *memory, uint64_t offset,
                               const void *data, uint64_t size, pm_error *error);
pm_status pm_host_memory_read(pm_device *device, const pm_memory *memory, uint64_t offset,
                              void *data, uint64_t size, pm_error *error);

#endif
