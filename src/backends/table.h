/* The back ends of this library. */
#ifndef PM_BACKENDS_TABLE_H
#define PM_BACKENDS_TABLE_H

#include "backends/backend.h"

extern const pm_backend pm_cpu_backend, pm_cuda_backend, pm_metal_backend, pm_vulkan_backend;

enum { PM_BACKENDS = 4 };

/* Devices are listed in this order. `auto` tries the GPUs in it too, and the CPU last. */
extern const pm_backend *const pm_backends[PM_BACKENDS];

#endif
