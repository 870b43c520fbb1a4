/* An open CUDA device, and the parts of the back end that call the driver. */
#ifndef PM_CUDA_DEVICE_H
#define PM_CUDA_DEVICE_H

#include "backends/cuda/cache.h"
#include "backends/cuda/driver.h"
#include "backends/gpu/tracing.h"

#include <pthread.h>

typedef struct pm_cuda_module pm_cuda_module;

enum { PM_CUDA_BUCKETS = 256 };

/* The kernels that are loaded, and what makes more of them. */
typedef struct pm_cuda_modules {
    pthread_mutex_t lock; /* of the table and its modules' states */
    pthread_cond_t settled;
    pm_cuda_module *table[PM_CUDA_BUCKETS];
    pm_cuda_cache cache;
    pthread_mutex_t nvrtc_lock;
    pm_path nvrtc_path;
    pm_nvrtc nvrtc; /* loaded when a kernel is not in the cache */
    bool has_nvrtc;
} pm_cuda_modules;

typedef struct pm_cuda_card {
    pm_cuda_gpu gpu;
    pm_cu_driver driver;
    int handle; /* its CUdevice */
    pm_cu_context context;
    bool retains_context;       /* false for an engine's */
    uint32_t most_shared_bytes; /* of a block, whatever the settings' limit */
    /* Neither stream waits for the other or for the default one. */
    pm_cu_stream queue, transfers;
    pthread_mutex_t queue_lock; /* keeps a replay and its events together */
    pm_cuda_modules modules;
    pm_pack_table *_Atomic pack_tables;
} pm_cuda_card;

/* modules.c. `nvrtc_path` is set before the opening, and the context is current at the closing. */

pm_status pm_cuda_modules_open(pm_cuda_card *card, pm_error *error);
void pm_cuda_modules_close(pm_cuda_card *card);
/* Gives the function of each of the schedule's dispatches, fully loaded. They last as long as the
 * device. */
pm_status pm_cuda_functions_for(pm_cuda_card *card, const pm_gpu_schedule *schedule,
                                pm_cu_function *functions, pm_error *error);
pm_status pm_cuda_function_for(pm_cuda_card *card, const pm_cuda_kernel *kernel,
                               pm_cu_function *function, pm_error *error);

static inline const pm_cuda_dispatch *pm_cuda_dispatch_of(const pm_gpu_dispatch *scheduled) {
    return &((const pm_cuda_launch *)scheduled->step->launch)->phases[scheduled->phase];
}

/* The rest are functions of pm_backend. */

/* memory.c */
pm_status pm_cuda_allocate(pm_device *device, uint64_t size, pm_memory **memory, pm_error *error);
void pm_cuda_free(pm_device *device, pm_memory *memory);
pm_status pm_cuda_write(pm_device *device, pm_memory *memory, uint64_t offset, const void *data,
                        uint64_t size, pm_error *error);
pm_status pm_cuda_read(pm_device *device, const pm_memory *memory, uint64_t offset, void *data,
                       uint64_t size, pm_error *error);
void *pm_cuda_pin(pm_device *device, uint64_t size);
void pm_cuda_unpin(pm_device *device, void *host);
pm_status pm_cuda_import_memory(pm_device *device, pm_native_memory native, uint64_t size,
                                pm_memory **memory, pm_error *error);
pm_native_memory pm_cuda_export_memory(const pm_memory *memory);

/* packer.c */
pm_status pm_cuda_enqueue_packing(pm_device *device, const pm_device_packing *work, void *stream,
                                  pm_error *error);

/* program.c */
pm_status pm_cuda_compile(pm_device *device, const pm_job *jobs, size_t count,
                          pm_program **compiled, pm_error *error);
pm_status pm_cuda_enqueue_program(pm_device *device, const pm_program *program,
                                  const pm_location *bindings, void *stream, pm_error *error);
void pm_cuda_discard(pm_device *device, pm_program *compiled);
pm_status pm_cuda_capture(pm_device *device, const pm_program *program, const pm_location *bindings,
                          pm_replay **captured, pm_error *error);
pm_status pm_cuda_submit(pm_device *device, pm_replay *replay, pm_error *error);
pm_status pm_cuda_wait(pm_device *device, pm_replay *replay, double *seconds, pm_error *error);
void pm_cuda_discard_replay(pm_device *device, pm_replay *replay);

#endif
