/* Included first, it lets the VNNI kernels run on AVX2, through SIMDe. */
#ifndef PM_TESTS_CPU_FOREIGN_VNNI_H
#define PM_TESTS_CPU_FOREIGN_VNNI_H

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __m512i simde__m512i

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

/* Those that older versions of SIMDe lack, each as two halves. */
typedef union halves {
    simde__m512i whole;
    __m256i half[2];
    int lanes[16];
} halves;

#define JOINED(low, high) ((halves){.half = {(__m256i)(low), (__m256i)(high)}}.whole)
#define BY_HALVES(widen, v)                                                                        \
    JOINED(widen(_mm256_castsi256_si128(v)), widen(_mm256_extracti128_si256(v, 1)))

static inline int largest_of(halves values) {
    int most = values.lanes[0];
    for (int i = 1; i < 16; i++) most = values.lanes[i] > most ? values.lanes[i] : most;
    return most;
}

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_reduce_max_epi32
#define _mm512_cvtepu8_epi32(v)                                                                    \
    JOINED(_mm256_cvtepu8_epi32(v), _mm256_cvtepu8_epi32(_mm_srli_si128(v, 8)))
#define _mm512_cvtepu16_epi32(v) BY_HALVES(_mm256_cvtepu16_epi32, v)
#define _mm512_cvtph_ps(v) ((simde__m512)BY_HALVES(_mm256_cvtph_ps, v))
#define _mm512_reduce_max_epi32(v) largest_of((halves){v})

#endif
