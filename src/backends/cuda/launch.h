/* From a job to its kernels, grids and arguments. Nothing here calls the driver. */
#ifndef PM_CUDA_LAUNCH_H
#define PM_CUDA_LAUNCH_H

#include "backends/cuda/kernels/interface.h"
#include "backends/gpu/schedule.h"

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

/* One compilation, whose entry point is `run`. Equal bytes mean the same kernel. */
typedef struct pm_cuda_kernel {
    char file[16];     /* in kernels/ */
    char defines[496]; /* NAME=VALUE, with a space after each */
} pm_cuda_kernel;

/* Grids, blocks and clusters have one axis. A grid past the limit on workgroups is launched in
 * parts of whole clusters, each with its arguments.first_block. Every kernel waits for the ones
 * before it in the stream, so each may be launched as a programmatic dependent. */
typedef struct pm_cuda_dispatch {
    pm_cuda_kernel kernel;
    uint32_t blocks, threads, shared_bytes;
    uint32_t cluster; /* 1: none */
    /* If it is not 0, the kernel takes a tensor map after its arguments. That describes
     * arguments.x16 as k columns by n * batch rows of 16 bits, with a box of 64 columns by this
     * many rows in the 128-byte swizzle, and zeros outside. */
    uint32_t box_tokens;
} pm_cuda_dispatch;

typedef struct pm_cuda_launch {
    pm_cuda_dispatch phases[PM_PHASES];
    pm_cuda_arguments arguments; /* without addresses */
    pm_scratch_sizes sizes;
} pm_cuda_launch;

/* Of the job's operands with their offsets, or 0 for an absent one, and of the step's scratch. */
typedef struct pm_cuda_addresses {
    uint64_t w, factors, x, y, bias, extra, ids, inputs, partials;
} pm_cuda_addresses;

extern const pm_gpu_launcher pm_cuda_launcher;

/* The arguments of all the launch's phases. */
pm_cuda_arguments pm_cuda_bind(const pm_cuda_launch *launch, const pm_cuda_addresses *addresses);

/* routes.c. Sets the routes and the rates, once the rest of `gpu` is known. Close them even after
 * a failure. */
pm_status pm_cuda_routes_open(pm_cuda_gpu *gpu, pm_error *error);
void pm_cuda_routes_close(pm_cuda_gpu *gpu);

/* pack.c */
extern const pm_layout pm_cuda_layout;

#endif
