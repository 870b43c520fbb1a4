#ifndef PM_BACKENDS_CPU_DEVICE_H
#define PM_BACKENDS_CPU_DEVICE_H

#include "backends/cpu/kernels.h"

typedef struct pm_cpu_device {
    pm_device head;
    pm_cpu_kernels kernels;
    /* How long a program last waited for a thread that had no core, and until when that counts. */
    _Atomic double stall_seconds, stall_expiry;
} pm_cpu_device;

static inline const pm_cpu_kernels *pm_kernels_of(const pm_device *device) {
    return &((const pm_cpu_device *)device)->kernels;
}

void pm_cpu_list_routes(pm_device *device);

pm_status pm_cpu_compile(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error);
/* It computes before it returns. */
pm_status pm_cpu_enqueue(pm_device *device, const pm_program *program, const pm_location *bindings,
                         void *queue, pm_error *error);
void pm_cpu_discard(pm_device *device, pm_program *program);

#endif
