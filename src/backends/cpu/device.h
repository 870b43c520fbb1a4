#ifndef PM_BACKENDS_CPU_DEVICE_H
#define PM_BACKENDS_CPU_DEVICE_H

#include "backends/cpu/kernels.h"

typedef struct pm_cpu_scratch {
    uint64_t size;
    _Alignas(PM_LINE_BYTES) uint8_t bytes[];
} pm_cpu_scratch;

typedef struct pm_cpu_device {
    pm_device head;
    pm_cpu_kernels kernels;
    /* How long a program last waited for a thread that had no core, and until when that counts. */
    _Atomic double stall_seconds, stall_expiry;
    /* The last discarded program's, or NULL. Faulting in new pages can take as long as a product.
     */
    _Atomic(pm_cpu_scratch *) spare_scratch;
} pm_cpu_device;

static inline const pm_cpu_kernels *pm_kernels_of(const pm_device *device) {
    return &((const pm_cpu_device *)device)->kernels;
}

void pm_cpu_list_routes(pm_device *device);

/* Programs run while they are submitted. */
pm_status pm_cpu_compile(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error);
pm_status pm_cpu_submit(pm_device *device, pm_program *program, pm_error *error);
pm_status pm_cpu_wait(pm_device *device, pm_program *program, double *seconds, pm_error *error);
void pm_cpu_discard(pm_device *device, pm_program *program);

/* Aligned to PM_WEIGHT_ALIGNMENT, or NULL. free() takes it back. */
void *pm_cpu_allocate(uint64_t size);

#endif
