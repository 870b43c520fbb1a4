/* From a job to its kernels, grids and arguments. Nothing here calls the driver. */
#ifndef PM_CUDA_LAUNCH_H
#define PM_CUDA_LAUNCH_H

#include "backends/cuda/tile.h"

/* One compilation, whose entry point is `run`. Equal bytes mean the same kernel. */
typedef struct pm_cuda_kernel {
    char file[16];     /* in kernels/ */
    char defines[528]; /* NAME=VALUE, with a space after each */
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

extern const pm_gpu_launcher pm_cuda_launcher;

pm_cuda_dispatch pm_cuda_packing_dispatch(const pm_cuda_gpu *gpu, const pm_device_packing *work);

/* The arguments of all the phases of a step's launch. */
pm_cuda_arguments pm_cuda_bind(const pm_gpu_step *step, const pm_location *bindings);

#endif
