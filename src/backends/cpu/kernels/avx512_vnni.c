/* AVX-512 with BW, VL and VNNI. One vector is a whole band. */
#include "backends/cpu/kernels.h"

#if defined(__AVX512VNNI__) && defined(__AVX512BW__) || defined(PM_EMULATED)
#define LANES 16
#define DOT_KIND PM_DOT_UNSIGNED
#define INTEGER_TOKENS 8
#define FLOAT_TOKENS 8

#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/integers.h"

#include <immintrin.h>

INLINE words load_bytes(const void *at) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }

INLINE words load_shorts(const void *at) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at));
}

INLINE floats load_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE floats multiply_add(floats a, floats b, floats sum) { return _mm512_fmadd_ps(a, b, sum); }

INLINE ints larger(ints a, ints b) { return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t largest_lane(ints values) { return _mm512_reduce_max_epi32((__m512i)values); }

INLINE words look_up(const uint8_t *table, words codes) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (words)_mm512_shuffle_epi8(entries, (__m512i)codes);
}

INLINE words dot(words sum, words w, words x) {
    return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

bool pm_install_avx512_vnni(pm_cpu_kernels *kernels) {
    install_integers(kernels, 40);
    install_floats(kernels, 12);
    return true;
}
#else
PM_NOT_COMPILED(pm_install_avx512_vnni)
#endif
