/* NVRTC, which compiles the embedded kernels. It is found and opened at run time. */
#ifndef PM_CUDA_NVRTC_H
#define PM_CUDA_NVRTC_H

#include "backends/cuda/launch.h"
#include "files/paths.h"

typedef struct _nvrtcProgram *pm_nvrtc_program; // NOLINT: This is the name in NVRTC's header.

/* The name without "nvrtc", and the parameters. Each returns an nvrtcResult. */
/* clang-format off */
#define PM_NVRTC_FUNCTIONS(X) \
    X(Version, int *major, int *minor) \
    X(GetNumSupportedArchs, int *count) \
    X(GetSupportedArchs, int *architectures) \
    X(CreateProgram, pm_nvrtc_program *program, const char *source, const char *name, \
      int header_count, const char *const *headers, const char *const *header_names) \
    X(DestroyProgram, pm_nvrtc_program *program) \
    X(CompileProgram, pm_nvrtc_program program, int option_count, const char *const *options) \
    X(GetProgramLogSize, pm_nvrtc_program program, size_t *size) \
    X(GetProgramLog, pm_nvrtc_program program, char *log) \
    X(GetCUBINSize, pm_nvrtc_program program, size_t *size) \
    X(GetCUBIN, pm_nvrtc_program program, char *cubin) \
    X(GetPTXSize, pm_nvrtc_program program, size_t *size) \
    X(GetPTX, pm_nvrtc_program program, char *ptx)

#define PM_NVRTC_DECLARE(name, ...) int (*name)(__VA_ARGS__);

typedef struct pm_nvrtc {
    int major, minor;
    /* "sm_90a" gives cubins. "compute_90" gives PTX, for a card that this NVRTC does not know. */
    char target[24];
    PM_NVRTC_FUNCTIONS(PM_NVRTC_DECLARE)
} pm_nvrtc;
/* clang-format on */

/* Finds an NVRTC whose code a driver of this version runs, or says what to install. The library has
 * 100 MB, so it is not loaded if its file can be found otherwise. */
pm_status pm_nvrtc_find(int driver_version, pm_path *path, pm_error *error);
/* Loads it, to compile for a card of this architecture. It stays loaded. */
pm_status pm_nvrtc_open(pm_nvrtc *nvrtc, const char *path, uint32_t architecture, pm_error *error);

/* A cubin, or PTX with its final zero. `bytes` starts as NULL; free it even after a failure. */
typedef struct pm_cuda_image {
    char *bytes;
    size_t size;
} pm_cuda_image;

pm_status pm_nvrtc_compile(const pm_nvrtc *nvrtc, const pm_cuda_kernel *kernel,
                           pm_cuda_image *image, pm_error *error);

/* A hash of the kernels' sources and of the code that compiles them. */
uint64_t pm_nvrtc_signature(void);

#endif
