/* Asking the processor and the system which instructions may run. */
#include "backends/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* The compiler's own tests include whether the system saves the registers, but older compilers
 * have no names for F16C and AVX-VNNI. */
uint64_t pm_cpu_features(void) {
    enum { LEAF_1_ECX_F16C = 1 << 29, LEAF_7_1_EAX_VNNI = 1 << 4 };
    unsigned a, b, c, d;
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__get_cpuid(1, &a, &b, &c, &d) || !(c & LEAF_1_ECX_F16C))
        return 0;
    uint64_t features = PM_FEATURE_AVX2;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & LEAF_7_1_EAX_VNNI))
        features |= PM_FEATURE_AVX_VNNI;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        features |= PM_FEATURE_AVX512_VNNI;
    return features;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

uint64_t pm_cpu_features(void) {
    enum { DOTPROD_IN_HWCAP = 1 << 20, I8MM_IN_HWCAP2 = 1 << 13 };
    return (getauxval(AT_HWCAP) & DOTPROD_IN_HWCAP ? PM_FEATURE_DOTPROD : 0) |
           (getauxval(AT_HWCAP2) & I8MM_IN_HWCAP2 ? PM_FEATURE_I8MM : 0);
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

uint64_t pm_cpu_features(void) {
    return (has("hw.optional.arm.FEAT_DotProd") ? PM_FEATURE_DOTPROD : 0) |
           (has("hw.optional.arm.FEAT_I8MM") ? PM_FEATURE_I8MM : 0);
}

#else
uint64_t pm_cpu_features(void) { return 0; }
#endif
