/* Compiled kernels on disk, one in each file. Nothing here fails: what is missing is compiled. */
#ifndef PM_CUDA_CACHE_H
#define PM_CUDA_CACHE_H

#include "backends/cuda/nvrtc.h"

/* A folder holds what one file of NVRTC made of one build's sources for one architecture. */
typedef struct pm_cuda_cache {
    pm_path folder;  /* empty if there is none */
    uint64_t origin; /* a hash of those three */
    const pm_logger *log;
} pm_cuda_cache;

/* Returns whether kernels have been saved in it before, which shows that this NVRTC works. */
bool pm_cuda_cache_open(pm_cuda_cache *cache, const pm_settings *settings, const char *nvrtc,
                        uint32_t architecture);
/* False if there is no whole and undamaged copy. */
bool pm_cuda_cache_load(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel,
                        pm_cuda_image *image);
/* Readers see the file whole or not at all. */
void pm_cuda_cache_save(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel,
                        const pm_cuda_image *image);

uint64_t pm_cuda_kernel_hash(const pm_cuda_kernel *kernel);

#endif
