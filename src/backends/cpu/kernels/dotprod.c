/* NEON with the dot product extension. */
#include "backends/cpu/kernels.h"

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#include "backends/cpu/kernels/neon.h"

#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/int8.h"

bool pm_install_dotprod(pm_cpu_kernels *kernels) {
    install_integers(kernels, 12);
    install_floats(kernels, 4);
    return true;
}
#else
PM_NOT_COMPILED(pm_install_dotprod)
#endif
