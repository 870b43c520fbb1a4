#include "parallel_copy.h"

#ifdef _OPENMP
#include <omp.h>
#endif

void copy_in_parallel(char *to, const char *from, uint64_t size, int threads) {
    enum { TASK_BYTES = 128 << 10 };
    (void)threads;
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) if (size >= 8 * (uint64_t)TASK_BYTES)                   \
    num_threads(threads > 0 ? threads : omp_get_max_threads())
#endif
    for (uint64_t at = 0; at < size; at += TASK_BYTES)
        memcpy(to + at, from + at, min_u64(size - at, TASK_BYTES));
}
