/* AVX2 with FMA and F16C. */
#include "backends/cpu/kernels.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define DOT_KIND PM_DOT_PAIRS
#define ADD_HALVES(sums) ((words)_mm256_madd_epi16((__m256i)(sums), _mm256_set1_epi16(1)))
/* 0xd8 is the order 0, 2, 1, 3. */
#define NARROW_TO_SHORTS(a, b)                                                                     \
    ((words)_mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_shuffle_epi32((__m256i)(a), 0xd8),  \
                                                        _mm256_shuffle_epi32((__m256i)(b), 0xd8)), \
                                     0xd8))
#define SWAP_PAIRS(x) ((words)_mm256_shuffle_epi32((__m256i)(x), 0xb1))

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/integers.h"

INLINE words dot(words sum, words w, words x, bool wide) {
    __m256i total =
        wide ? _mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)w, (__m256i)x))
             : _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
    /* Or the compiler would do all the multiplications first, and run out of registers. */
    __asm__("" : "+x"(total));
    return (words)total;
}

bool pm_install_avx2(pm_cpu_kernels *kernels) {
    install_integers(kernels, 20);
    install_floats(kernels, 8);
    return true;
}
#else
PM_NOT_COMPILED(pm_install_avx2)
#endif
