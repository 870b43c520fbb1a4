/* What the GPU back ends share: the packer, whose bytes layout.h describes, and limits on k. */
#ifndef PM_BACKENDS_GPU_PACK_H
#define PM_BACKENDS_GPU_PACK_H

#include "backends/backend.h"

/* Kernels find a place within a band by a 32-bit count of bytes. */
#define PM_GPU_LONGEST_K ((uint64_t)1 << 25)
/* A tiled kernel adds all of k into one f32 sum, whose error passes 1e-5 at about twice this
 * length. */
#define PM_GPU_LONGEST_SUM 65536

extern const pm_layout pm_gpu_layout;

#endif
