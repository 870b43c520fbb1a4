/* Checks the kernels that the dispatch picks, less the features in the first argument, and prints
 * the features used. Both are pm_feature bits. test_foreign.py builds and runs it. */
#include "../kernel_check.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef PM_EMULATED
uint64_t pm_cpu_features(void) {
    return PM_FEATURE_AVX2 | PM_FEATURE_AVX_VNNI | PM_FEATURE_AVX512_VNNI;
}
#endif

int main(int argc, char **argv) {
    pm_cpu_kernels kernels;
    uint64_t used = pm_cpu_choose_kernels(argc > 1 ? strtoull(argv[1], NULL, 10) : 0, &kernels);
    printf("%" PRIu64 "\n", used);
    return count_kernel_faults(&kernels) != 0;
}
