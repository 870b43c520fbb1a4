/* The packer of every GPU back end. layout.h describes what it writes. */
#ifndef PM_BACKENDS_GPU_PACK_H
#define PM_BACKENDS_GPU_PACK_H

#include "backends/backend.h"

extern const pm_layout pm_gpu_layout;

#endif
