#ifndef PM_TESTS_CPU_KERNEL_CHECK_H
#define PM_TESTS_CPU_KERNEL_CHECK_H

#include "backends/cpu/kernels.h"

/* Checks every entry of the table against float64, prints each fault, and counts them. It needs
 * only the kernels and the C library, so that it also builds for other processors. */
size_t count_kernel_faults(const pm_cpu_kernels *kernels);

#endif
