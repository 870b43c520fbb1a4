/* AVX-VNNI: the integer kernels, on top of AVX2's float ones. */
#include "backends/cpu/kernels.h"

#if defined(__AVXVNNI__) || defined(PM_EMULATED)
#define DOT_KIND PM_DOT_UNSIGNED

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/int8.h"

INLINE v_u32 dot_i8(v_u32 sum, v_u32 w, v_u32 x) {
    return (v_u32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}

bool pm_install_avx_vnni(pm_cpu_kernels *kernels) {
    install_integers(kernels, 28);
    return true;
}
#else
PM_NOT_COMPILED(pm_install_avx_vnni)
#endif
