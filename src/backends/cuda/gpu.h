/* A GPU as the code that never calls the driver sees it. */
#ifndef PM_CUDA_GPU_H
#define PM_CUDA_GPU_H

#include "backends/backend.h"

/* The head of an open device: what routes and launches need to know of it. Its base.limits hold
 * the most shared memory that a block can opt in to, and the longest grid along x. */
typedef struct pm_cuda_gpu {
    pm_device base;
    uint32_t architecture; /* 90 for compute capability 9.0 */
    uint32_t multiprocessors, threads_per_multiprocessor, shared_per_multiprocessor;
    double clock_hertz, memory_bytes_per_second;
    uint64_t features;          /* the pm_feature bits in use */
    struct pm_cuda_tile *tiles; /* the routes' parameters */
} pm_cuda_gpu;

/* routes.c. Sets the routes and the rates, once the rest of `gpu` is known. Close them even after
 * a failure. */
pm_status pm_cuda_routes_open(pm_cuda_gpu *gpu, pm_error *error);
void pm_cuda_routes_close(pm_cuda_gpu *gpu);

/* pack.c */
extern const pm_layout pm_cuda_layout;

#endif
